"""What a guard has fixed, Python may branch and loop on under the stock tracer."""

import math
from typing import Annotated

import pytest
import torch
from torch import Tensor, ones
from torch.fx import symbolic_trace
from torch.fx.proxy import TraceError

import fx_passes
import tensorlike as tl
from tensorlike import GuardError, Spec
from tests.support import reloaded


def starred(x):
    *lead, width = x.shape
    return x.reshape(*lead, width // 2, 2)


def asserted(x):
    assert x.shape[-1] == 4
    assert x.dtype == torch.float32
    return x


BODIES = {
    "ndim": lambda x: x + 1 if x.ndim == 3 else x,
    "dim": lambda x: x.sum(tuple(range(1, x.dim()))),
    "len of shape": lambda x: x * len(x.shape),
    "len of size": lambda x: x * len(x.size()),
    "starred": starred,
    "branch": lambda x: x if x.shape[2] > 3 and x.size(1) != 3 else -x,
    "arithmetic": lambda x: x if (x.shape[1] * x.shape[2] + 1) % 3 == 0 else -x,
    "loop": lambda x: sum(x[:, :, index] for index in range(x.shape[-1])),
    "slice of shape": lambda x: x if x.shape[1:] == (2, 4) else -x,
    "conversions": lambda x: x * int(x.shape[1]) / math.sqrt(float(x.shape[2])),
    "index": lambda x: x * [0, 0, 5][x.shape[1]] * {4: 7}[x.shape[2]],
    "asserts": asserted,
}


@pytest.mark.parametrize("body", BODIES.values(), ids=list(BODIES))
def test_it_traces_only_with_the_guard_and_keeps_the_batch_dynamic(body):
    @tl.checked
    def forward(x: Annotated[Tensor, Spec("batch 2 4", dtype=torch.float32)]):
        return body(x)

    with pytest.raises((TraceError, TypeError, RuntimeError)):
        symbolic_trace(lambda x: body(x))
    traced = symbolic_trace(forward)
    for module in (traced, reloaded(traced)):
        for batch in (1, 5):
            x = torch.randn(batch, 2, 4)
            torch.testing.assert_close(module(x), body(x))


@pytest.mark.parametrize("body", BODIES.values(), ids=list(BODIES))
@pytest.mark.parametrize("sizes", [(5, 4), (5, 3, 4), (5, 2, 2), (5, 1, 2, 4)])
def test_without_the_check_the_graph_is_right_or_raises(body, sizes):
    traced = symbolic_trace(lambda x: body(tl.assert_matches(x, Spec("batch 2 4", dtype="f32"))))
    x = torch.randn(sizes)
    for module, level in ((fx_passes.strip_guards(traced), "values"), (traced, "off")):
        try:
            with tl.set_level(level):
                result = module(x)
        except (GuardError, IndexError):
            continue
        torch.testing.assert_close(result, body(x))


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("batch 4", lambda x: x if x.shape[0] > 1 else -x),
        ("... 4", lambda x: x if x.ndim > 1 else -x),
        ("4 | _ 4", lambda x: x if x.ndim > 1 else -x),
        ("#4", lambda x: x if x.shape[0] > 1 else -x),
        ("4", lambda x: (x.unsqueeze_(0), x if x.ndim == 1 else -x)),
    ],
)
def test_what_is_not_fixed_stays_unknown(shape, body):
    with pytest.raises(TraceError):
        symbolic_trace(lambda x: body(tl.assert_shape(x, shape)))


def test_a_change_of_rank_behind_the_tracers_back_is_caught():
    def forward(x):
        tl.assert_rank(x, 1)
        x.float().unsqueeze_(0)  # the same tensor, under another Proxy
        return x if x.ndim == 1 else -x

    with pytest.raises(GuardError, match="would go the other way"):
        symbolic_trace(forward)(ones(2))


def test_a_name_carries_a_size_to_another_tensor():
    def forward(x, y):
        dims = tl.Dims(heads=2)
        dims.check(x, "n heads")
        dims.check(y, "n 2*heads")
        assert x.shape[0] == y.shape[0]
        return [y[:, index] for index in range(y.shape[1] - dims["heads"])]

    assert len(symbolic_trace(forward)(ones(3, 2), ones(3, 4))) == 2


def test_a_size_that_is_only_passed_on_is_not_assumed():
    def forward(x, y):
        tl.assert_shape(x, "_ 4")
        tl.assert_shape(y, (x.shape[1],))
        tl.Dims().check(y, (x.shape[1],))
        return x.view(-1, x.shape[1])[:, torch.randperm(x.shape[1])]

    tl.assert_shape(ones(4), (4,))  # so that a cache holds an equal key
    traced = symbolic_trace(forward)
    assert not any(guard.assumed for guard in fx_passes.list_guards(traced))
    assert traced.graph.find_nodes(op="call_function", target=torch.randperm)
