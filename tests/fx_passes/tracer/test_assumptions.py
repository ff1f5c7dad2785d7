from typing import Annotated

import numpy as np
import pytest
import torch
from beartype import beartype
from jaxtyping import Float, jaxtyped
from torch import Tensor

import tensorlike as tl
from fx_passes import list_guards, trace
from tensorlike.storage import assert_can_mut
from tests.fx_passes.tracer.support import Net, agrees, assumptions, each

ROWS = torch.ones(4, 6)


@pytest.mark.parametrize(
    ("condition", "same_way", "other_way"),
    [
        (lambda x: x.dim() == 2, torch.ones(9, 1), torch.ones(4, 6, 1)),
        (lambda x: len(x.shape) < 3, torch.ones(9), torch.ones(4, 6, 1)),
        (lambda x: x.ndim in (1, 2), torch.ones(2, 2), torch.ones(4, 6, 1)),
        (lambda x: x.shape[-1] == 6, torch.ones(1, 2, 6), torch.ones(4, 5)),
        (lambda x: x.shape[0] > 2, torch.ones(3), torch.ones(2, 6)),
        (lambda x: len(x) != 1, torch.ones(0), torch.ones(1, 6)),
        (lambda x: x.shape[0] % 2, torch.ones(8, 1), torch.ones(3, 6)),
        (lambda x: x.shape[0] < x.shape[1], torch.ones(1, 2), torch.ones(6, 6)),
        (lambda x: x.shape[1:] == (6,), torch.ones(9, 6), torch.ones(4, 6, 1)),
        (lambda x: 1 in x.shape, torch.ones(3, 2), torch.ones(3, 1)),
        (lambda x: x.numel(), torch.ones(1), torch.ones(0, 6)),
        (lambda x: x.dtype == torch.float32, torch.ones(1), ROWS.double()),
        (lambda x: x.is_floating_point(), ROWS.double(), ROWS.long()),
        (lambda x: torch.is_floating_point(x) is True, ROWS.double(), ROWS.long()),
        (lambda x: x.device.type == "cpu", ROWS.double(), ROWS.to("meta")),
        (lambda x: x.is_contiguous(), torch.ones(2), ROWS.T),
        (lambda x: x.requires_grad, torch.ones(2), ROWS.clone().requires_grad_()),
        (lambda x: x.layout == torch.strided, torch.ones(2), ROWS.to_sparse()),
        (lambda x: x.sum() > 0, torch.ones(2), -ROWS),
        (lambda x: x.max().item() < 2, torch.zeros(2), ROWS * 3),
        (lambda x: x.isnan().any(), torch.zeros(2), ROWS * torch.nan),
        (lambda x: torch.equal(x, x.abs()), torch.zeros(2), -ROWS),
        (lambda x: 0 in x, torch.ones(2), ROWS * 0),
        (lambda x: any((x < 0).flatten().tolist()), torch.ones(9), -ROWS),
        (lambda x: all(x.flatten().tolist()), torch.ones(9), ROWS.triu()),
        (lambda x: x.flatten()[:2].tolist()[1] > 0, torch.ones(9), -ROWS),
        (lambda x: isinstance(x, torch.FloatTensor), torch.ones(2), ROWS.double()),
        (lambda x: isinstance(x, torch.nn.Parameter), torch.ones(2), torch.nn.Parameter(ROWS)),
        (lambda x: x.float() is x, torch.ones(2), ROWS.double()),
        (lambda x: x.type() == "torch.FloatTensor", torch.ones(2), ROWS.double()),
    ],
)
@pytest.mark.filterwarnings("ignore:tracing pins")
def test_a_decision_admits_what_goes_the_same_way_and_nothing_else(condition, same_way, other_way):
    def function(x):
        return x * 2 if condition(x) else x * 3

    traced = trace(function, (ROWS,))
    torch.testing.assert_close(traced(same_way), function(same_way))
    with tl.set_level("off"), pytest.raises(tl.GuardError, match=r"test_assumptions\.py:\d+"):
        traced(other_way)


def test_the_users_own_assert_is_quoted():
    def function(value, target):
        assert value.shape == target.shape, f"got {value.shape} and {target.shape}"
        return value - target

    traced = trace(function, (ROWS, ROWS + 1))
    assert traced(torch.ones(2), torch.ones(2)).shape == (2,)
    with pytest.raises(tl.GuardError, match=r"assert value\.shape == target\.shape") as caught:
        traced(ROWS, torch.ones(4, 1))
    assert f"test_assumptions.py:{function.__code__.co_firstlineno + 1}" in str(caught.value)


@each(
    lambda x: torch._assert(x.ndim == 2, f"the rank is {x.ndim}, the shape {x.shape}"),
    lambda x: torch._check(x.ndim == 2),
    lambda x: torch._check(x.ndim == 2, lambda: f"the shape is {x.shape}"),
    lambda x: torch._assert(x.sum() > 0, "empty"),
)
def test_torchs_assertions_keep_protecting(function):
    agrees(lambda x: (function(x), x + 1)[1], (ROWS,), (torch.ones(7, 2),), rejects=[(torch.zeros(3),)])


def test_nothing_is_assumed_twice_or_without_need():
    def function(x):
        for _ in range(3):
            assert x.dim() == 2 and len(x.shape) > 1
            assert x.size(1) == 6 and x.shape[-1] >= 2
            assert x.shape[0] > 2 and x.shape[0] > 1 and len(x) != 0
        return x.view(x.shape[0], -1)

    assert assumptions(trace(function, (ROWS,))) == ["x: [_ _]", "x: [_ 6]", "x.shape[0] > 2"]
    assert assumptions(trace(Net(lambda self, x: self.fc(x).view(len(x), -1)), (ROWS,))) == []


def test_a_dtype_or_device_that_is_only_passed_on_is_not_assumed():
    def function(x):
        ones = torch.ones(x.shape[1], dtype=x.dtype, device=x.device)
        return (
            (x > 0).to(x.dtype)
            + torch.nn.functional.softmax(ones, 0, dtype=x.dtype)
            + torch.arange(6).to(x.device, x.dtype)
        )

    traced = trace(function, (ROWS,))
    assert assumptions(traced) == []
    torch.testing.assert_close(traced(ROWS.double()), function(ROWS.double()))
    assert traced(ROWS.to("meta")).is_meta


def test_a_dtype_that_goes_to_python_code_is_assumed():
    def lowest(dtype):
        return torch.full((), torch.finfo(dtype).min, dtype=dtype)

    for function in (lambda x: lowest(x.dtype), lambda x: torch.full((), torch.finfo(x.dtype).min)):
        with pytest.raises(tl.GuardError, match="f32"):
            trace(function, (ROWS,))(ROWS.half())


def test_an_input_that_is_no_tensor_is_rejected():
    def function(x):
        return x * 2 if isinstance(x, Tensor) else x

    with pytest.raises(tl.GuardError, match="expected a tensor"):
        trace(function, (ROWS,))(np.ones(3))


def test_whether_two_inputs_are_one_object():
    def function(query, key):
        return query * 2 if query is key else query + key

    with pytest.raises(tl.GuardError):
        trace(function, (ROWS, ROWS))(ROWS, ROWS * 5)
    with pytest.raises(tl.GuardError):
        trace(function, (ROWS, ROWS * 5))(ROWS, ROWS)
    agrees(lambda a, b: a - 2 * b, (ROWS, ROWS), (ROWS, ROWS * 5))


def test_whether_gradients_are_on():
    traced = trace(lambda x: x * 2 if torch.is_grad_enabled() else x, (ROWS,))
    with torch.no_grad(), pytest.raises(tl.GuardError):
        traced(ROWS)


def test_jaxtyping_keeps_protecting():
    @jaxtyped(typechecker=beartype)
    def function(a: Float[Tensor, "*b n"], b: Float[Tensor, "n 2"]) -> Float[Tensor, "*b 2"]:
        return a @ b.expand(a.shape[-1], 2)

    examples = [(torch.randn(batch, n), torch.randn(n, 2)) for batch, n in ((4, 6), (3, 5))]
    agrees(function, *examples, rejects=[(ROWS, torch.ones(1, 2))])


@tl.checked
def guarded(x: Annotated[Tensor, tl.Spec("batch 6")], y: Annotated[Tensor, tl.Spec("batch")]):
    tl.check(x.shape[0] > 1, "only {} rows", x.shape[0])
    tl.assert_shape(y, (x.shape[0],))
    return tl.assert_finite(x).reshape(tl.Dims.current()["batch"], 3, 2)


def test_our_guards_stay_checks():
    traced = trace(guarded, (ROWS, torch.ones(4)))
    assert [g.kind for g in list_guards(traced) if not g.assumed] == ["metadata"] * 4 + ["value"]
    assert assumptions(traced) == []
    rejects = [(ROWS, torch.ones(3)), (ROWS / 0, torch.ones(4)), (ROWS[:1], torch.ones(1))]
    agrees(guarded, (ROWS, torch.ones(4)), (ROWS[:2], torch.ones(2)), rejects=rejects)
    with tl.set_level("off"):
        assert traced(ROWS / 0, torch.ones(4)).isinf().all()


def test_a_storage_guard_is_judged_by_the_graph_and_not_while_tracing():
    def function(x):
        return assert_can_mut(x).add_(1)

    viewed = torch.ones(4, 6)
    traced = trace(function, (viewed[:2],))
    assert [guard.kind for guard in list_guards(traced) if not guard.assumed] == ["storage"]
    assert traced(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(tl.GuardError, match="cannot be overwritten"):
        traced(viewed[:2])
