import operator
from typing import Annotated

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import fx_passes
import tensorlike as tl
from fx_passes._graph import operations
from tensorlike.storage import shares_storage
from tests.fx_passes.writes import writes

SAME_STORAGE = [
    lambda t: t.contiguous(),
    lambda t: t.to(torch.float32),
    lambda t: t.float(),
    lambda t: t.cpu(),
    lambda t: t.reshape(2, 3),
    lambda t: t.flatten(),
    lambda t: t.type_as(t),
    lambda t: t.conj(),
    lambda t: t.conj_physical(),
    lambda t: t.dequantize(),
    lambda t: t.to_dense(),
    lambda t: t.sum_to_size(2, 3),
    lambda t: t.real,
    lambda t: t.data,
    lambda t: t.T,
    lambda t: +t,
    lambda t: t[...],
    lambda t: t.chunk(1)[0],
    lambda t: (t.chunk(1) * 2)[1],
    lambda t: (t.chunk(1) + t.split(2))[0],
    lambda t: torch.einsum("ij->ij", t),
    lambda t: torch.atleast_2d(t),
    lambda t: torch.broadcast_tensors(t, t * 0)[0],
    lambda t: torch.ops.aten._unsafe_view.default(t, [6]),
    lambda t: F.dropout(t, training=False),
    lambda t: F.hardtanh(t, -99.0, 99.0, True),
    lambda t: t.mul_(1),
    lambda t: torch.mul(t, 1, out=t),
    nn.Identity(),
    nn.Dropout().eval(),
    nn.Flatten(),
    nn.Hardtanh(-99, 99, inplace=True),
]


class Through(nn.Module):
    def __init__(self, alias):
        super().__init__()
        self.alias = alias
        self.weight = nn.Parameter(torch.randn(2, 3))

    def forward(self, x):
        first, second = torch.exp(x), torch.exp(x)
        view = self.alias(second)
        return (
            torch.neg(self.alias(x)),
            torch.neg(self.alias(self.weight)),
            torch.neg(self.alias(first)) + 0 * first.sum(),
            torch.neg(second),
            view,
        )


@pytest.mark.parametrize("alias", SAME_STORAGE)
def test_what_may_return_its_input_never_exposes_it(alias):
    x = torch.randn(2, 3)
    assert shares_storage(alias(x), x)
    assert "neg" not in dict(writes(Through(alias), x))


def test_operands_that_overlap_each_other():
    x = torch.randn(3, 3)
    assert writes(lambda x: (y := torch.exp(x)) + y.t(), x) == []
    assert writes(lambda x: (y := torch.exp(x)) - y[0], x) == []
    assert writes(lambda x: (y := torch.exp(x)) * y, x) == [("mul", 0)]


def test_inputs_that_are_containers():
    x = torch.randn(2)
    assert writes(lambda a, b: torch.neg((a + b)[0]), [x], [x]) == []
    fx_passes.reuse_storage(fx.symbolic_trace(lambda a, b: torch.neg((a | b)["x"])))({"x": x}, {})
    tensordict = pytest.importorskip("tensordict").TensorDict({"x": torch.ones(2)})
    fx_passes.reuse_storage(fx.symbolic_trace(lambda td: torch.neg(td.select("x").clone(False)["x"])))(
        tensordict
    )
    assert tensordict["x"].tolist() == [1, 1]


def test_a_guard_on_a_container_does_not_make_it_a_tensor():
    @tl.checked
    def model(items: list[Annotated[torch.Tensor, tl.Spec("n")]]):
        return torch.neg((items + items)[0])

    assert writes(model, [torch.randn(2)]) == []


KEPT = []


@fx.wrap
def keep(x):
    KEPT.append(x)
    return KEPT[0]


def test_what_unknown_code_has_seen_or_returned():
    assert writes(lambda x: (torch.neg(keep(y := torch.exp(x))), torch.neg(y)), torch.randn(2)) == []
    for hooked in (0, 1):
        model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        model[hooked].register_forward_hook(lambda *_: None)
        assert writes(model, torch.randn(2)) == []


def test_the_listed_operations_exist():
    spaces = (torch, torch.Tensor, F)
    for name in [name for name in operations.RESULTS if operations.traits_of(name).allocates]:
        assert any(hasattr(space, name + suffix) for space in (*spaces, operator) for suffix in ("", "2d"))


@pytest.mark.parametrize(
    "idle",
    [
        lambda x: torch.cat([x]),
        lambda x: torch.stack([x])[0],
        lambda x: F.pad(x, (0, 0)),
        lambda x: F.interpolate(x, scale_factor=1),
        lambda x: F.adaptive_avg_pool2d(x, 2),
        lambda x: F.avg_pool2d(x, 1),
        lambda x: F.max_pool2d(x, 1),
        lambda x: x.flip(()),
        lambda x: x.roll(0),
        lambda x: x.repeat(1, 1, 1, 1),
        lambda x: x.sum(0, keepdim=True),
        lambda x: x.amax(0, keepdim=True),
        lambda x: x.max(0, keepdim=True)[0],
        lambda x: x.cumsum(0),
        lambda x: x.triu(-9),
        lambda x: x**1,
    ],
)
def test_an_allocating_operation_allocates_even_with_nothing_to_do(idle):
    x = torch.randn(1, 1, 2, 2)
    assert torch.equal(idle(x), x)
    assert writes(lambda x: torch.neg(idle(tl.assert_rank(x, 4))), x) == [("neg", 0)]
