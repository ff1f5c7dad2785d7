"""Ranges with an end that is known only at run time: a tensor, or a symbolic size.

A captured graph compares in an operator, since a compiler would skip the rounding that a bound needs.
Exported programs store its name and arguments, so both are a stored format.
"""

import json
import sys
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from tensorlike._base import operators
from tensorlike._base.deferring import is_deferring
from tensorlike._base.errors import SpecError
from tensorlike._base.level import VALUES, current_level
from tensorlike._base.limits import require_few_numbers
from tensorlike._base.symbolic import is_dynamic, specialized
from tensorlike._base.torch_private import compile_time, is_intercepted
from tensorlike._spec import bounds
from tensorlike._spec.arrays import as_tensor, describe, is_captured, library_of, readable
from tensorlike._spec.bounds import End, read_bound, read_tolerance, require_ordered
from tensorlike._spec.extremes import LARGE, REDUCIBLE, extremes
from tensorlike.adapters import adapter_for

_LONGEST_LIST = 32


def varies(option: object) -> bool:
    """Whether a bound or a tolerance is known only at run time."""
    return isinstance(option, (Tensor, torch.SymInt, torch.SymFloat)) or is_dynamic(option)


def is_mutable(option: object) -> bool:
    """Whether it holds an array that can change and yet be hashed, as MLX's can."""
    if isinstance(option, tuple):
        return any(map(is_mutable, option))
    return library_of(type(option)) not in (None, "numpy")


class ArrayContents:
    """A NumPy array's values as they are now, as the key of a cache. Its hash reads only a few of them."""

    __slots__ = ("_data", "_form")

    def __init__(self, array: Any) -> None:
        require_few_numbers(array.shape, "a bound")
        # In the order of its memory, since any other takes ten times as long to copy.
        axes = range(array.ndim)
        order = () if array.flags.c_contiguous else sorted(axes, key=lambda axis: -array.strides[axis])
        array = array.transpose(order) if order else array
        self._data: bytes = array.tobytes()
        self._form: tuple[object, tuple[int, ...], tuple[int, ...]] = (array.dtype, array.shape, tuple(order))

    def __hash__(self) -> int:
        return hash(self._data[:: len(self._data) // 16 | 1])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ArrayContents):
            return NotImplemented
        return self._form == other._form and self._data == other._data

    def tolist(self) -> object:
        dtype, shape, order = self._form
        array = sys.modules["numpy"].frombuffer(self._data, dtype).reshape(shape)
        return (array.transpose([order.index(axis) for axis in sorted(order)]) if order else array).tolist()


def as_key(option: object, levels: int = 4) -> object:
    """An option in a form that can be hashed, if it is a NumPy array of numbers or a few short lists."""
    if type(option) is list and levels and len(option) <= _LONGEST_LIST:
        return tuple([part if type(part) in (int, float) else as_key(part, levels - 1) for part in option])
    is_array = type(option) is getattr(sys.modules.get("numpy"), "ndarray", None)
    return ArrayContents(option) if is_array and cast(Any, option).dtype.kind in "biuf" else option


def as_option(option: object) -> object:
    """Another library's array in a form that a graph can hold: Python's numbers, or for dynamo a tensor."""
    if isinstance(option, (tuple, list)):
        return tuple([as_option(part) for part in option])
    if isinstance(option, (Tensor, int, float, str)) or library_of(type(option)) is None:
        return option
    if is_dynamo_compiling():
        return as_tensor(option)
    require_few_numbers(adapter_for(option).shape(option), "a bound")
    return as_option(adapter_for(option).to_list(option))


def outside(tensor: Tensor, low: object, high: object, atol: object) -> Tensor:
    """Marks what is not between `low` and `high`, of which one may be None."""
    tensor, atol = _detached(tensor), _operand(atol)
    compare = _record if is_captured(tensor) or tensor.is_meta else _inside
    if low is None or high is None:
        name, end = ("high", high) if low is None else ("low", low)
        return ~compare(tensor, name, _operand(end), atol)
    return ~(compare(tensor, "low", _operand(low), atol) & compare(tensor, "high", _operand(high), atol))


def surely_inside(tensor: Tensor, low: object, high: object, atol: object) -> bool:
    """A quick way to tell that nothing of a large tensor is `outside`."""
    if is_captured(tensor) or not tensor.is_cpu or tensor.dtype not in REDUCIBLE:
        return False
    tensor = _detached(tensor)
    if tensor.numel() <= LARGE:
        return False
    for name, bound in (("low", _operand(low)), ("high", _operand(high))):
        if bound is not None:
            shape = bound.shape if isinstance(bound, Tensor) else bounds.extent(read_bound(bound, name))
            if not bounds.fits(shape, tensor):
                return False
            if not _inside(extremes(tensor, shape, End(name)), name, bound, _operand(atol)).all():
                return False
    return True


def surely_between(x: object, ends: Mapping[str, Tensor]) -> bool:
    """The fast path for ends that are tensors of the dtype of `x`, on the CPU."""
    if current_level() < VALUES or is_intercepted() or is_deferring():
        return False
    if not (isinstance(x, Tensor) and x.dtype in REDUCIBLE and _is_plain(x, x.dtype)):
        return False
    tensor = x.detach() if x.requires_grad else x
    for name, bound in ends.items():
        if not (_is_plain(bound, x.dtype) and bounds.fits(bound.shape, tensor)):
            return False
        values = extremes(tensor, bound.shape, End(name)) if tensor.numel() > LARGE else tensor
        if not End(name).admits(values, bound).all():
            return False
    return True


def _is_plain(tensor: Tensor, dtype: torch.dtype) -> bool:
    is_dense = type(tensor) in (Tensor, Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.dtype is dtype and tensor.is_cpu


def _detached(tensor: Tensor) -> Tensor:
    return readable(tensor.detach() if tensor.requires_grad else tensor)


def _operand(option: object) -> object:
    """A tensor for whatever may differ from call to call."""
    if isinstance(option, Tensor):
        return _detached(option)
    if isinstance(option, torch.SymInt) or is_dynamic(option):
        return torch.full((), cast(int, option), dtype=torch.int64, device="cpu")
    if isinstance(option, torch.SymFloat):
        return torch.full((), cast(float, option), dtype=torch.float64, device="cpu")
    if option is None or isinstance(option, (int, float, tuple, list)) or describe(option) is None:
        return option
    return as_tensor(option)


def _inside(tensor: Tensor, name: str, bound: object, atol: object) -> Tensor:
    require_ordered(tensor.dtype)
    tolerance = None if atol is None else read_tolerance(atol, "atol")
    if not isinstance(bound, Tensor):
        return bounds.within(tensor, End(name, read_bound(bound, name)), tolerance)
    if bound.is_complex():
        raise SpecError(f"{name} must be real, got a tensor of {bound.dtype}")
    require_ordered(bound.dtype)
    if bound.ndim and bound.shape != tensor.shape[-bound.ndim :]:
        sizes = zip(reversed(bound.shape), reversed(tensor.shape), strict=False)
        broadcasts = all(size == actual or 1 in (size, actual) for size, actual in sizes)
        if not broadcasts or (tensor.numel() and not bound.numel()):
            raise bounds.misfit(bound, tensor)
    return bounds.within_tensor(tensor, bound, End(name), tolerance)


def _record(tensor: Tensor, name: str, bound: object, atol: object) -> Tensor:
    operands = [option if isinstance(option, Tensor) else None for option in (bound, atol)]
    constants = [None if isinstance(option, Tensor) else specialized(option) for option in (bound, atol)]
    marks: Tensor = torch.ops.tensorlike.inside(tensor, *operands, _encoded(name, *constants))
    return marks


@compile_time()
def _encoded(name: str, bound: object, atol: object) -> str:
    bound = None if bound is None else read_bound(bound, name)
    return json.dumps([name, bound, None if atol is None else read_tolerance(atol, "atol")])


def _run(tensor: Tensor, bound: Tensor | None, atol: Tensor | None, text: str) -> Tensor:
    name, fixed_bound, fixed_atol = json.loads(text)
    given = fixed_bound if bound is None else bound, fixed_atol if atol is None else atol
    return _inside(tensor, name, *given).contiguous()  # as `_without_data` promises


def _without_data(tensor: Tensor, bound: Tensor | None, atol: Tensor | None, text: str) -> Tensor:
    shape = tensor.shape if bound is None else cast(Any, torch).broadcast_shapes(tensor.shape, bound.shape)
    return tensor.new_empty(shape, dtype=torch.bool)


def _batched(
    _: object,
    axes: tuple[int | None, ...],
    tensor: Tensor,
    bound: Tensor | None,
    atol: Tensor | None,
    text: str,
) -> tuple[Tensor, int]:
    if axes[2] is not None:
        raise SpecError("atol must be one number for all the samples of a vmap; widen the bounds instead")
    pairs = [(part, axis) for part, axis in zip((tensor, bound), axes, strict=False) if part is not None]
    fronted = [part[None] if axis is None else part.movedim(axis, 0) for part, axis in pairs]
    rank = max(part.ndim for part in fronted)
    aligned = [part[(slice(None), *[None] * (rank - part.ndim))] for part in fronted]
    return torch.ops.tensorlike.inside(aligned[0], None if bound is None else aligned[1], atol, text), 0


operators.declare(
    "inside(Tensor tensor, Tensor? bound, Tensor? atol, str text) -> Tensor", _run, _without_data, _batched
)
