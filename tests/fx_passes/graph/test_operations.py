"""The table of facts about torch's operations, and the passes that go by it."""

import pytest
import torch
from torch import fx, nn

import fx_passes
import tensorlike as tl
from fx_passes._graph.operations import CONVERTERS, FACTORIES, MEASURES, traits_of
from tests.fx_passes.writes import writes


def test_the_listed_reads_and_factories_exist():
    assert all(hasattr(torch.Tensor, name) for name in MEASURES.keys() - {"len"})
    assert all(hasattr(torch, name) for name in FACTORIES | CONVERTERS)


@pytest.mark.parametrize(
    ("name", "column"),
    [("conv2d", "allocates"), ("mul_", "is_in_place"), ("t_", "reshapes"), ("embedding", "writes_quietly")],
)
def test_a_row_says_what_an_operation_does(name, column):
    assert getattr(traits_of(name), column)
    assert not getattr(traits_of("view"), column)
    assert not getattr(traits_of("__unknown__"), column)


@pytest.mark.parametrize(
    "draw", [lambda x: torch.binomial(x * 9, x / 2), lambda x: torch.rand_like(x), torch._standard_gamma]
)
def test_stripping_a_guard_keeps_the_draw_that_only_it_looks_at(draw):
    traced = fx.symbolic_trace(lambda x: (tl.assert_finite(draw(x)), torch.rand_like(x))[1])
    results = []
    for module in (traced, fx_passes.strip_guards(traced)):
        torch.manual_seed(0)
        results.append(module(torch.ones(4)))
    assert torch.equal(*results)


@pytest.mark.parametrize("read", ["dim", "ndimension", "numel", "nelement"])
def test_every_spelling_of_a_read_is_hoisted_past_a_use(read):
    def forward(x):
        doubled = x * 2
        tl.check(getattr(x, read)() == 1, "one")
        return doubled

    assert len(fx_passes.hoist_guards(fx.symbolic_trace(forward)).meta["hoist_guards"].hoisted) == 1


def test_a_layer_that_holds_the_users_function_may_return_anything():
    model, kept = nn.Sequential(nn.Conv1d(1, 1, 1), nn.ReLU()), -torch.ones(1, 2)
    assert writes(model, torch.ones(1, 2)) == [("relu", 0)]
    model[0]._conv_forward = lambda *_: kept
    assert writes(model, torch.ones(1, 2)) == []
    assert kept.tolist() == [[-1, -1]]
