"""Compiled code does not check our functions on each call, and still checks all that is the user's."""

import sys

import pytest
import torch
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

import tensorlike as tl

SPEC = tl.Spec("n", finite=True)


def checks_of(function):
    torch.compile(function, fullgraph=True, backend="eager")(torch.ones(2))
    return str(_debug_get_cache_entry_list(function.__code__)[0].guard_manager).count("_MATCH")


def test_guards_leave_few_checks():
    assert checks_of(lambda x: tl.assert_matches(x, SPEC) + 1) - checks_of(lambda x: x + 1) < 16


def test_what_the_user_reads_is_still_checked(monkeypatch):
    def model(x):
        tl.assert_matches(x, SPEC)  # which reaches `torch`, `aminmax` and `len` first
        return torch.aminmax(x)[0] * torch.scale + len(x.shape)

    monkeypatch.setattr(torch, "scale", 1, raising=False)
    compiled, x = torch.compile(model, fullgraph=True, backend="eager"), torch.tensor([1.0, 2.0])
    assert compiled(x) == 2
    monkeypatch.setattr(torch, "scale", 10)
    assert compiled(x) == 11
    checks = str(_debug_get_cache_entry_list(model.__code__)[0].guard_manager)
    assert ".aminmax" in checks and "['len']" in checks
    monkeypatch.setattr(sys.modules[__name__], "SPEC", tl.Spec("n", high=1))
    with pytest.raises(tl.GuardError, match=r"\[1\] = 2"):
        compiled(x)
