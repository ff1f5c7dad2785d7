"""Nothing is taken from the example without an assumption."""

import dataclasses
import functools
import math
import types

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.fx.proxy import TraceError
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import trace
from tests.fx_passes.tracer.support import each

pytestmark = pytest.mark.filterwarnings("ignore:tracing pins")


def rows(count, dtype=torch.float32):
    return (torch.arange(count * 3.0).reshape(count, 3) * 0.75).to(dtype)


@each(
    lambda x: x * int(max(len(x) / 8, 1)),
    lambda x: x * math.ceil(max(1, len(x) / 8)),
    lambda x: x * math.floor(min(len(x) / 2.5, 1) + len(x) // 8),
    lambda x: x.long() * float(min(0.5 * len(x), 3)),
    lambda x: x * int(2 ** (5 - len(x))),
    lambda x: x * int(x.max().item()),
    lambda x: x * math.trunc(x.max().item() * 3),
    lambda x: x * int(x[1].tolist()[0]),
)
def test_a_conversion_stays_where_the_example_needed_none(function):
    traced = trace(function, (rows(4, torch.int64),))
    for x in (rows(12), rows(2), rows(4)):
        assert_close(traced(x), function(x))


def copies_if_needed(x):
    y = x.float()
    return (y.clone() if y is x else y).mul_(2)


def same(a, b):
    return a is b


@each(
    lambda x: x * isinstance(x.sum().item(), int),
    lambda x: x * (type(x.sum().item() + 1) is int),
    lambda x: x * len(str(x[0, 0].item())),
    lambda x: x * (3 if 7 < x.max().item() < 9 and x.max().item() == 8 else 4),
    copies_if_needed,
    lambda x: x + (x.float() is x),
    lambda x: x + (id(x.to(torch.float32)) == id(x)),
    lambda x: x + same(x.type_as(torch.ones(1)), x),
)
@pytest.mark.parametrize("dtypes", [(torch.int64, torch.float32), (torch.float32, torch.int64)])
def test_what_python_asks_about_a_result_is_assumed(function, dtypes):
    traced, x = trace(function, (rows(4, dtypes[0]),)), rows(4, dtypes[1])
    assert_close(traced(rows(4, dtypes[0])), function(rows(4, dtypes[0])))
    with pytest.raises(tl.GuardError):
        traced(x)
    assert_close(x, rows(4, dtypes[1]))


def test_an_inner_autocast_inherits_on_each_call():
    def function(x):
        with torch.autocast("cpu"):
            return x @ x.T

    traced = trace(function, (rows(2),))
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast("cpu", dtype):
            assert traced(rows(2)).dtype == dtype


def in_double(x):
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        return x.view(2, -1) + torch.tensor(0.1)
    finally:
        torch.set_default_dtype(before)


def test_a_default_dtype_is_set_and_put_back():
    traced = trace(in_double, (rows(2),))
    assert_close(traced(rows(2, torch.int64)), in_double(rows(2, torch.int64)))
    with pytest.raises(RuntimeError):
        traced(rows(3))
    assert torch.get_default_dtype() is torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(tl.GuardError, match="get_default_dtype"):
            traced(rows(2))
        assert torch.get_default_dtype() is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_another_global_setting_is_refused_and_put_back():
    def function(x):
        torch.set_float32_matmul_precision("medium")
        return x

    with pytest.raises(TraceError, match="set_float32_matmul_precision"):
        trace(function, (rows(2),))
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(
    "share", [torch.from_numpy, torch.as_tensor, lambda array: torch.from_numpy(array[1:])]
)
def test_a_write_to_numpy_memory_is_refused(share):
    def function(x):
        scratch = np.zeros(3, np.float32)
        share(scratch).add_(x[0, 0])
        return x * float(scratch.sum())

    with pytest.raises(TraceError, match="NumPy"):
        trace(function, (rows(2),))


def test_a_write_to_a_buffer_that_is_read_through_numpy_is_refused():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))
            self.view = self.total.numpy()

        def forward(self, x):
            self.total.copy_(x[0] * 0)
            return x * float(self.view.sum())

    with pytest.raises(TraceError, match="NumPy"):
        trace(Model(), (rows(2),))


def test_an_array_that_only_its_tensor_holds_can_be_written():
    def function(x):
        return torch.from_numpy(np.ones(3, np.float32)).add_(x[0])

    traced = trace(function, (rows(2),))
    assert_close([traced(rows(2) + 1) for _ in range(2)], [function(rows(2) + 1)] * 2)


def test_a_gradient_that_was_none():
    def function(x, y):
        (gradient,) = torch.autograd.grad(x.sum(), [y], allow_unused=True)
        return x if gradient is None else gradient

    x = torch.ones(2, requires_grad=True)
    with pytest.raises(tl.GuardError):
        trace(function, (x, x + 1))(x, x)


class Labels(Tensor):
    gain = 1.0


class Halving(Tensor):
    def exp(self):
        return self.as_subclass(Tensor) / 2


@functools.singledispatch
def brightened(x):
    return x + 1


brightened.register(Labels, lambda x: x)
KINDS = (Labels, list)


def matched(x):
    match x:
        case Labels():
            return x
    return x + 1


def carrying(kind=Labels, **attributes):
    x = rows(2).as_subclass(kind)
    vars(x).update(attributes)
    return x


@each(
    lambda x: x if isinstance(x, Labels) else x + 1,
    lambda x: x if isinstance(x * 2, KINDS) else x + 1,
    lambda x: x + 1 if type(x) is Tensor else x,
    lambda x: x + 1 if x.__class__.__name__ == "Tensor" else x,
    lambda x: x * getattr(x, "gain", 3),
    lambda x: x if hasattr(x, "gain") else x + 1,
    lambda x: brightened(x),
    matched,
)
@pytest.mark.parametrize("kinds", [(Tensor, Labels), (Labels, Tensor)])
def test_dispatch_on_a_subclass_is_assumed(function, kinds):
    traced = trace(function, (carrying(kinds[0]),))
    assert_close(traced(carrying(kinds[0])), function(carrying(kinds[0])))
    with pytest.raises(tl.GuardError):
        traced(carrying(kinds[1]))


def test_a_subclass_passes_through_a_model_that_does_not_ask():
    traced = trace(lambda x: x.exp() * 2 if isinstance(x, (Tensor, list)) else x, (rows(2),))
    assert type(traced(carrying())) is Labels
    assert_close(traced(carrying(Halving)), rows(2))


@pytest.mark.parametrize("kind", [Tensor, Labels])
def test_what_a_tensor_carries_is_read_on_each_call(kind):
    traced = trace(
        lambda x: x * x.gain + x.info["shift"], (carrying(kind, gain=2.0, info={"shift": 0}, name="a"),)
    )
    assert_close(traced(carrying(kind, gain=3.0, info={"shift": 1})).as_subclass(Tensor), rows(2) * 3 + 1)


def test_what_the_model_attaches_is_attached():
    def function(x):
        y = (x * 2).as_subclass(Labels)
        y.gain = len(x)
        return y

    result = trace(function, (rows(2),))(rows(5))
    assert (type(result), result.gain) == (Labels, 5)
    assert_close(result.as_subclass(Tensor), rows(5) * 2)


@dataclasses.dataclass
class Step:
    state: Tensor
    info: object = None
    extra: object = None
    discount = 0.5


@pytest.mark.parametrize("kind", [Step, types.SimpleNamespace])
def test_attributes_that_the_model_never_reads_do_not_matter(kind):
    example = kind(state=rows(2), info=np.ones(2), extra="first")
    traced = trace(lambda step: step.state * 2, (example,))
    other = kind(state=rows(3), info={"episode": 2}, extra=None)
    other.later = 1
    assert_close(traced(other), rows(3) * 2)


@pytest.mark.parametrize("kind", [Step, types.SimpleNamespace])
@each(
    lambda step: step.state * getattr(step, "weight", 1),
    lambda step: step.state * len(vars(step)),
)
def test_an_attribute_that_the_example_lacked(kind, function):
    traced, other = trace(function, (kind(state=rows(2)),)), kind(state=rows(2))
    other.weight = 3
    with pytest.raises(tl.GuardError, match="attribute"):
        traced(other)


def test_a_default_of_the_class_and_a_copy_of_the_input():
    traced = trace(
        lambda step: dataclasses.replace(step, state=step.state * step.discount), (Step(rows(2), 1),)
    )
    other = Step(rows(2), 2)
    other.discount = 3.0
    result = traced(other)
    assert result.info == 2
    assert_close(result.state, rows(2) * 3)


def test_a_layer_that_is_named_like_a_keyword_is_refused():
    heads = nn.ModuleDict({"in": nn.Tanh()})
    with pytest.raises(TraceError, match=r"'heads\.in'"):
        trace(lambda x: heads["in"](x), (rows(2),))
