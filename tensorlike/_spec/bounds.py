"""What a bound means for the values of each dtype, and comparisons that keep to that meaning exactly.

Integers are compared with a bound as Python compares numbers. For floats the bound is first rounded to
their dtype, unless it is out of that dtype's range, so that `x.clamp(max=0.1)` counts as at most 0.1.
"""

import functools
import math
import numbers
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor

from tensorlike._base.errors import SpecError
from tensorlike._spec.dtypes import TORCH_NAMES

# One number, or nested tuples of numbers that broadcast against the tensor.
Bound: TypeAlias = "float | tuple[Bound, ...]"

# torch names some dtypes, such as `int4` and `bits8`, whose elements it cannot read.
FLOATS: tuple[torch.dtype, ...] = tuple(
    dtype for dtype, name in TORCH_NAMES.items() if re.fullmatch(r"b?f\d+|float8_\w+", name)
)
_READABLE: frozenset[torch.dtype] = frozenset(FLOATS).union(
    dtype for dtype, name in TORCH_NAMES.items() if re.fullmatch(r"bool|[iu](8|16|32|64)|c\d+", name)
)
_FIT_INT64: frozenset[torch.dtype] = frozenset(
    dtype for dtype in _READABLE if not (dtype.is_floating_point or dtype.is_complex or dtype == torch.uint64)
)
_UINT64_OFFSET: int = 2**63


class Side(NamedTuple):
    """How a bound admits values. `inward` is 1 for a lower bound, else -1."""

    inward: int
    strict: bool
    words: str

    def admits(self, value: Any, limit: Any) -> Any:
        if self.inward > 0:
            return value > limit if self.strict else value >= limit
        return value < limit if self.strict else value <= limit


SIDES: dict[str, Side] = {
    "low": Side(1, False, "of at least"),
    "high": Side(-1, False, "of at most"),
    "above": Side(1, True, "above"),
    "below": Side(-1, True, "below"),
}


def read_number(value: Any, name: str) -> float:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not issubclass(type(value), numbers.Real) or value != value:
        raise SpecError(f"{name} must be a real number, got {value!r}")
    # 1 and 1.0 are the same bound, so they get the same text.
    fits = abs(value) < (2**53 if isinstance(value, float) else math.inf)
    return int(value) if fits and value == int(value) else float(value)


def read_bound(value: Any, name: str) -> Bound:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, (tuple, list)):
        return read_number(value, name)
    parts = tuple(read_bound(part, name) for part in value)
    if len({extent(part) for part in parts}) != 1:
        raise SpecError(f"{name} must be a number or a rectangular, non-empty nest of numbers")
    return parts


def read_tolerance(value: Any, name: str) -> float:
    atol = read_number(value, name)
    if not 0 <= atol <= sys.float_info.max:
        raise SpecError(f"{name} must be finite and at least 0, got {atol}")
    return atol


def extent(bound: Any) -> tuple[int, ...]:
    """The shape of a nest of numbers."""
    sizes = []
    while isinstance(bound, tuple):
        sizes.append(len(bound))
        bound = bound[0]
    return tuple(sizes)


def mapped(bound: Any, convert: Callable[[Any], Any]) -> Any:
    return [mapped(part, convert) for part in bound] if isinstance(bound, tuple) else convert(bound)


def require_readable(dtype: torch.dtype) -> None:
    if dtype not in _READABLE:
        raise SpecError(f"torch cannot read the values of dtype {TORCH_NAMES[dtype]}; unpack them first")


def require_ordered(dtype: torch.dtype) -> None:
    require_readable(dtype)
    if dtype.is_complex:
        raise SpecError("complex values have no order, so only finiteness can be checked; check .abs()")


def comparable(tensor: Tensor) -> Tensor:
    """The same order of values in a dtype for which torch has comparisons."""
    dtype = tensor.dtype
    if dtype.is_floating_point:
        return tensor.float() if dtype.itemsize == 1 else tensor
    if dtype == torch.uint64:
        return tensor.view(torch.int64) ^ -_UINT64_OFFSET
    if dtype == torch.bool:
        return tensor.view(torch.uint8)
    return tensor.long() if dtype in (torch.uint16, torch.uint32) else tensor


def whole_range(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def limit_for(bound: float, dtype: torch.dtype, slack: float = 0) -> float:
    """The number with which values of `dtype` are compared. `slack` is a tolerance, with its sign."""
    if abs(bound) > sys.float_info.max:  # infinite, or an integer that no float holds
        return bound
    if not dtype.is_floating_point:
        return int(bound) + int(slack) if bound == int(bound) else bound + slack
    limit, info = float(bound) + slack, torch.finfo(dtype)
    return float(torch.tensor(limit, dtype=dtype, device="cpu")) if info.min <= limit <= info.max else limit


def outermost(bound: float, dtype: torch.dtype, side: Side, atol: float | None = None) -> float | None:
    """The last integer of `dtype`, or the last double, that a bound admits; None if it admits none."""
    limit = limit_for(bound, dtype, 0 if side.strict else -side.inward * (atol or 0))
    edge: float
    if dtype.is_floating_point:
        edge = min(max(limit, -sys.float_info.max), sys.float_info.max) if isinstance(limit, int) else limit
        edge = edge if side.admits(edge, limit) else math.nextafter(edge, side.inward * math.inf)
        return edge if side.admits(edge, limit) else None
    least, most = whole_range(dtype)
    edge = int(min(max(limit, least), most))
    edge = edge if side.admits(edge, limit) else edge + side.inward
    return edge if side.admits(edge, limit) and least <= edge <= most else None


def as_compared(number: float, dtype: torch.dtype) -> float:
    """What `comparable` makes of a value of `dtype`."""
    return number - _UINT64_OFFSET if dtype == torch.uint64 else number


def within(tensor: Tensor, bound: Bound, side: Side, atol: float | None = None) -> Tensor:
    """Marks the values that a number, or a nest of numbers, admits."""
    limits, possible = _limit_tensors(bound, tensor.dtype, side, atol)
    if isinstance(bound, tuple):
        sizes = zip(reversed(limits.shape), reversed(tensor.shape), strict=False)
        if limits.ndim > tensor.ndim or any(size not in (1, actual) for size, actual in sizes):
            raise misfit(limits, tensor)
    values = comparable(tensor)
    limits = limits if values.is_cpu else limits.to(values.device, non_blocking=True)
    marks = values >= limits if side.inward > 0 else values <= limits
    return marks if possible is None else marks & possible.to(values.device, non_blocking=True)


def misfit(bound: Tensor, tensor: Tensor) -> SpecError:
    return SpecError(f"bounds of shape {list(bound.shape)} do not fit a tensor of shape {list(tensor.shape)}")


@functools.lru_cache(maxsize=256)
def _limit_tensors(
    bound: Bound, dtype: torch.dtype, side: Side, atol: float | None
) -> tuple[Tensor, Tensor | None]:
    """The last value that each bound admits, in the dtype that is compared; if some admit none, which do."""
    compared = comparable(torch.empty(0, dtype=dtype, device="cpu")).dtype
    edge = functools.cache(lambda part: outermost(part, dtype, side, atol))
    has_edge = torch.tensor(mapped(bound, lambda part: edge(part) is not None), device="cpu")
    possible = None if has_edge.all() else has_edge
    edges = mapped(bound, lambda part: as_compared(edge(part) or 0, dtype))
    if not dtype.is_floating_point:
        return torch.tensor(edges, dtype=compared, device="cpu"), possible
    exact = torch.tensor(edges, dtype=torch.float64, device="cpu")
    nearest = exact.to(compared)
    inner = nearest.nextafter(torch.full_like(nearest, side.inward * math.inf))
    return nearest.where(side.inward * nearest.double() >= side.inward * exact, inner), possible


def within_tensor(tensor: Tensor, bound: Tensor, side: Side, atol: float | None = None) -> Tensor:
    """`within`, for bounds that are the elements of a tensor."""
    dtype, slack = tensor.dtype, -side.inward * float(atol or 0)
    if not slack and (bound.dtype == dtype or {dtype, bound.dtype} <= _FIT_INT64):
        if bound.dtype != dtype:
            tensor, bound = tensor.long(), bound.long()
        return cast(Tensor, side.admits(comparable(tensor), comparable(bound.to(tensor.device))))
    device = torch.device("cpu") if tensor.is_mps else tensor.device  # which has no doubles
    values, bound = tensor.to(device), bound.to(device)
    if dtype.is_floating_point:
        limit, info = bound.double() + slack, torch.finfo(dtype)
        limit = limit.to(dtype).double().where((limit >= info.min) & (limit <= info.max), limit)
        marks = side.admits(values.double(), limit)
    else:
        (value, value_rest), (limit, limit_rest) = _in_two_parts(values), _in_two_parts(bound)
        whole = limit == limit.floor()
        gap = torch.where(whole, value - limit - math.modf(slack)[1], value - (limit + slack))
        marks = side.admits(gap, limit_rest - value_rest)
    return cast(Tensor, marks).to(tensor.device)


def _in_two_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest doubles, and what 64-bit integers lose on their way to those."""
    nearest = tensor.double()
    if tensor.dtype not in (torch.int64, torch.uint64):
        return nearest, nearest.new_zeros(())
    bits = tensor.view(torch.int64)
    upper = bits >> 32 if tensor.dtype == torch.int64 else (bits >> 32) & 0xFFFFFFFF
    return nearest, upper.double() * 2.0**32 - nearest + (bits & 0xFFFFFFFF)


def among(tensor: Tensor, members: tuple[float, ...]) -> Tensor:
    values = comparable(tensor)
    held = [as_compared(member, tensor.dtype) for member in held_by(tensor.dtype, members)]
    listed = torch.tensor(held, dtype=values.dtype, device="cpu").to(values.device, non_blocking=True)
    # `torch.isin` sorts when there are many members, which reads an accelerator.
    return torch.isin(values, listed) if values.is_cpu else (values.unsqueeze(-1) == listed).any(-1)


@functools.lru_cache(maxsize=256)
def held_by(dtype: torch.dtype, members: tuple[float, ...]) -> tuple[float, ...]:
    """The values of `dtype` that count as one of `members`."""
    if not dtype.is_floating_point:
        least, most = whole_range(dtype)
        return tuple(int(member) for member in members if least <= member <= most and member == int(member))
    info = torch.finfo(dtype)
    held = [member for member in members if info.min <= member <= info.max or abs(member) == math.inf]
    return tuple(limit_for(member, dtype) for member in held)
