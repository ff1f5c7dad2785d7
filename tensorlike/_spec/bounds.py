"""What a bound means for the values of each dtype, and comparisons that keep to that meaning exactly.

Integers are compared with a bound as Python compares numbers. For floats the bound is first rounded to
their dtype, unless it is out of that dtype's range, so that `x.clamp(max=0.1)` counts as at most 0.1.
"""

import functools
import itertools
import math
import numbers
import operator
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias, cast, overload

import torch
from torch import Tensor

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import MAX_AXIS_LENGTH, MAX_DIGITS, MAX_NUMBERS, quoted, require_few_numbers
from tensorlike._spec.dtypes import TORCH_NAMES
from tensorlike._spec.precision import Precision

# One number, or nested tuples of numbers that broadcast against the tensor.
Bound: TypeAlias = "float | tuple[Bound, ...]"
Nest: TypeAlias = "float | list[Nest]"

_READABLE: frozenset[torch.dtype] = frozenset(Precision.FLOATS).union(
    dtype for dtype, name in TORCH_NAMES.items() if re.fullmatch(r"bool|[iu](8|16|32|64)|c\d+", name)
)
_FIT_INT64: frozenset[torch.dtype] = frozenset(
    dtype for dtype in _READABLE if not (dtype.is_floating_point or dtype.is_complex or dtype == torch.uint64)
)
_TOO_LARGE: int = 10**MAX_AXIS_LENGTH
_TOO_LONG: int = 10**MAX_DIGITS
_UINT64_OFFSET: int = 2**63
_ADMITS: dict[str, Callable[..., bool | Tensor]] = {
    "low": operator.ge,
    "high": operator.le,
    "above": operator.gt,
    "below": operator.lt,
}


class End(NamedTuple):
    """One end of a range: the option of a Spec that states it, and the bound."""

    name: str
    bound: Bound = 0

    @property
    def inward(self) -> int:
        """1 for a lower end, else -1."""
        return 1 if self.name in ("low", "above") else -1

    @property
    def strict(self) -> bool:
        return self.name in ("above", "below")

    @property
    def words(self) -> str:
        return {"low": "of at least", "high": "of at most"}.get(self.name, self.name)

    @property
    def shape(self) -> tuple[int, ...]:
        return extent(self.bound)

    @overload
    def admits(self, value: float, limit: float) -> bool: ...
    @overload
    def admits(self, value: Tensor, limit: float | Tensor) -> Tensor: ...
    def admits(self, value: float | Tensor, limit: float | Tensor) -> bool | Tensor:
        return _ADMITS[self.name](value, limit)

    def mapped(self, convert: Callable[[float], Nest]) -> Nest:
        """The bound as nested lists, with each number converted."""
        if isinstance(bound := self.bound, tuple):
            return [End(self.name, part).mapped(convert) for part in bound]
        return convert(bound)


def _listed(value: object, name: str) -> object:
    """Python's numbers for any library's array."""
    to_list = getattr(value, "tolist", None)
    if to_list is None:
        return value
    require_few_numbers(getattr(value, "shape", ()), name)
    return to_list()


def whole_number(value: object, what: str) -> int:
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise SpecError(f"{what} must be an integer, got {quoted(value)}")
    try:
        number = operator.index(cast(int, value))
    except TypeError:  # an array of several numbers, or of floats
        raise SpecError(f"{what} must be an integer, got {quoted(value)}") from None
    if abs(number) >= _TOO_LARGE:
        raise SpecError(f"{what} is too large: {quoted(number)}")
    return number


def read_number(given: object, name: str) -> float:
    value = cast(float, _listed(given, name))
    if not issubclass(type(value), numbers.Real) or value != value:
        raise SpecError(f"{name} must be a real number, got {quoted(value)}")
    if isinstance(value, int) and abs(value) >= _TOO_LONG:
        raise SpecError(f"{name} can have at most {MAX_DIGITS:,} digits")
    # 1 and 1.0 are the same bound, so they get the same text.
    fits = abs(value) < (2**53 if isinstance(value, float) else math.inf)
    return int(value) if fits and value == int(value) else float(value)


def read_bound(value: object, name: str) -> Bound:
    value = _listed(value, name)
    if not isinstance(value, (tuple, list)):
        return read_number(value, name)
    parts = tuple(read_bound(part, name) for part in value)
    if len({extent(part) for part in parts}) != 1:
        raise SpecError(f"{name} must be a number or a rectangular, non-empty nest of numbers")
    return parts


def read_tolerance(value: object, name: str) -> float:
    atol = read_number(value, name)
    if not 0 <= atol <= sys.float_info.max:
        raise SpecError(f"{name} must be finite and at least 0, got {atol}")
    return atol


def read_members(values: object, name: str) -> tuple[float, ...]:
    values = _listed(values, name)
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise SpecError(f"{name} must be a collection of numbers, got {quoted(values)}")
    members = list(itertools.islice(values, MAX_NUMBERS + 1))  # an iterator may have no end
    require_few_numbers([len(members)], name)
    return tuple(sorted({read_number(value, f"each of {name}") for value in members}))


def read_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise SpecError(f"{name} must be True or False, got {quoted(value)}")
    return value


def extent(bound: Bound) -> tuple[int, ...]:
    """The shape of a nest of numbers."""
    sizes = []
    while isinstance(bound, tuple):
        sizes.append(len(bound))
        bound = bound[0]
    return tuple(sizes)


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


def outermost(bound: float, dtype: torch.dtype, end: End, atol: float | None = None) -> float | None:
    """The last integer of `dtype`, or the last double, that a bound admits; None if it admits none."""
    limit = Precision.of(dtype).limit(bound, 0 if end.strict else -end.inward * (atol or 0))
    edge: float
    if dtype.is_floating_point:
        edge = min(max(limit, -sys.float_info.max), sys.float_info.max) if isinstance(limit, int) else limit
        edge = edge if end.admits(edge, limit) else math.nextafter(edge, end.inward * math.inf)
        return edge if end.admits(edge, limit) else None
    least, most = Precision.of(dtype).whole_range()
    edge = int(min(max(limit, least), most))
    edge = edge if end.admits(edge, limit) else edge + end.inward
    return edge if end.admits(edge, limit) and least <= edge <= most else None


def as_compared(number: float, dtype: torch.dtype) -> float:
    """What `comparable` makes of a value of `dtype`."""
    return number - _UINT64_OFFSET if dtype == torch.uint64 else number


def within(tensor: Tensor, end: End, atol: float | None = None) -> Tensor:
    """Marks the values that a number, or a nest of numbers, admits."""
    limits, possible = limit_tensors(end, tensor.dtype, atol)
    if not fits(limits.shape, tensor):
        raise misfit(limits, tensor)
    values = comparable(tensor)
    limits = limits if values.is_cpu else limits.to(values.device, non_blocking=True)
    marks = values >= limits if end.inward > 0 else values <= limits
    return marks if possible is None else marks & possible.to(values.device, non_blocking=True)


def fits(shape: Sequence[int], tensor: Tensor) -> bool:
    """Whether a bound of this shape broadcasts to the tensor's."""
    sizes = zip(reversed(shape), reversed(tensor.shape), strict=False)
    return len(shape) <= tensor.ndim and all([size in (1, actual) for size, actual in sizes])


def misfit(bound: Tensor, tensor: Tensor) -> SpecError:
    return SpecError(f"bounds of shape {list(bound.shape)} do not fit a tensor of shape {list(tensor.shape)}")


@functools.lru_cache(maxsize=256)
def limit_tensors(end: End, dtype: torch.dtype, atol: float | None) -> tuple[Tensor, Tensor | None]:
    """The last value that each bound admits, in the dtype that is compared; if some admit none, which do."""
    compared = comparable(torch.empty(0, dtype=dtype, device="cpu")).dtype
    edge = functools.cache(lambda part: outermost(part, dtype, end, atol))
    has_edge = torch.tensor(end.mapped(lambda part: edge(part) is not None), device="cpu")
    possible = None if has_edge.all() else has_edge
    edges = end.mapped(lambda part: as_compared(edge(part) or 0, dtype))
    if not dtype.is_floating_point:
        return torch.tensor(edges, dtype=compared, device="cpu"), possible
    exact = torch.tensor(edges, dtype=torch.float64, device="cpu")
    nearest = exact.to(compared)
    inner = nearest.nextafter(torch.full_like(nearest, end.inward * math.inf))
    return nearest.where(end.inward * nearest.double() >= end.inward * exact, inner), possible


def within_tensor(tensor: Tensor, bound: Tensor, end: End, atol: float | None = None) -> Tensor:
    """`within`, for bounds that are the elements of a tensor."""
    dtype, slack = tensor.dtype, -end.inward * float(atol or 0)
    if not slack and (bound.dtype == dtype or {dtype, bound.dtype} <= _FIT_INT64):
        if bound.dtype != dtype:
            tensor, bound = tensor.long(), bound.long()
        return end.admits(comparable(tensor), comparable(bound.to(tensor.device)))
    device = torch.device("cpu") if tensor.is_mps else tensor.device  # which has no doubles
    values, bound = tensor.to(device), bound.to(device)
    if dtype.is_floating_point:
        limit, info = bound.double() + slack, torch.finfo(dtype)
        limit = limit.to(dtype).double().where((limit >= info.min) & (limit <= info.max), limit)
        marks = end.admits(values.double(), limit)
    else:
        (value, value_rest), (limit, limit_rest) = _in_two_parts(values), _in_two_parts(bound)
        whole = limit == limit.floor()
        gap = torch.where(whole, value - limit - math.modf(slack)[1], value - (limit + slack))
        marks = end.admits(gap, limit_rest - value_rest)
    return marks.to(tensor.device)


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
    held = _compared_members(tensor.dtype, members)
    listed = torch.tensor(held, dtype=values.dtype, device="cpu").to(values.device, non_blocking=True)
    # `torch.isin` sorts when there are many members, which reads an accelerator.
    return torch.isin(values, listed) if values.is_cpu else (values.unsqueeze(-1) == listed).any(-1)


@functools.lru_cache(maxsize=256)
def _compared_members(dtype: torch.dtype, members: tuple[float, ...]) -> list[float]:
    return [as_compared(member, dtype) for member in Precision.of(dtype).held(members)]
