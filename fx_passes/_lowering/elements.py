"""The comparisons of `tensorlike._limits`, in straight-line code that suits whichever dtype arrives."""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fx_passes._lowering.emitter import Emitter
from tensorlike._internal import FLOATS, Bound, Side, held_by, limit_for, mapped

_LARGEST: float = sys.float_info.max
_LOW_HALF = 0xFFFFFFFF


def as_tensor(emit: Emitter, operand: Any) -> Any:
    """A traced tensor as it is, and a traced Python number as a tensor that holds it exactly."""
    if emit.target != "fx":
        return emit.call(scripted_tensor if emit.target == "script" else exported_tensor, operand)
    plain = emit.call(torch.as_tensor, operand)
    is_float = emit.all_of(emit.negated(emit.call(torch.is_tensor, operand)), plain.is_floating_point())
    return emit.call(torch.as_tensor, operand, dtype=emit.choose(is_float, torch.float64, None))


def scripted_tensor(operand: Any) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    if isinstance(operand, float):
        return torch.full([], operand, dtype=torch.float64)
    if isinstance(operand, int):
        return torch.full([], operand, dtype=torch.int64)
    raise TypeError("a bound must be a tensor, a float or an int")


def exported_tensor(operand: Any) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    dtype = torch.float64 if isinstance(operand, (float, torch.SymFloat)) else torch.int64
    return torch.full([], operand, dtype=dtype)


class Elements:
    """The elements of one tensor. `known` is its dtype, if that is a common float that a Spec has fixed."""

    def __init__(self, emit: Emitter, tensor: Any, known: torch.dtype | None = None) -> None:
        self._emit = emit
        self._known = known
        tensor = tensor.detach()
        if known is None:
            quantized = tensor.is_quantized
            unpacked = emit.choose(quantized, tensor, emit.constant(0.0, torch.float32)).dequantize()
            tensor = emit.choose(quantized, unpacked, tensor)
        self.tensor: Any = tensor
        self._floating: Any = True if known else tensor.is_floating_point()
        self._doubles: Any = tensor.double()

    def by_dtype(self, number_for: Callable[[torch.dtype], float]) -> Any:
        """The number for this tensor's dtype, where int64 stands for every integer dtype."""
        dtypes: list[torch.dtype] = [self._known] if self._known else [torch.int64, *FLOATS]
        table = [float(number_for(dtype)) for dtype in dtypes]
        return (
            table[0] if len(set(table)) == 1 else self._emit.call(operator.getitem, table, self._dtype_index)
        )

    @functools.cached_property
    def _dtype_index(self) -> Any:
        actual = self.tensor.dtype
        matches = [actual == dtype for dtype in FLOATS]
        if self._emit.target != "fx":
            matches = [self._emit.call(int, match) for match in matches]
        return functools.reduce(operator.add, [match * place for place, match in enumerate(matches, 1)])

    def finite(self) -> Any:
        if self._known:
            return self.tensor.isfinite()
        is_float8 = self._emit.all_of(self._floating, self.tensor.element_size() == 1)
        return self.tensor.to(self._emit.choose(is_float8, torch.float32, self.tensor.dtype)).isfinite()

    def within(self, bound: Bound, side: Side, atol: float) -> Any:
        """Marks the values that a number, or a nest of numbers, admits."""
        slack, known = -side.inward * atol, self._known
        if not isinstance(bound, tuple):
            if known and abs(limit := limit_for(bound, known, slack)) <= torch.finfo(known).max:
                return side.admits(self.tensor, limit)
            if _suits_doubles(limit_for(bound, torch.int64, slack)):
                return side.admits(self._doubles, self.by_dtype(lambda dtype: limit_for(bound, dtype, slack)))
        for_floats = self._rounded(self._constant(mapped(bound, lambda part: _double(part, side) + slack)))
        pairs = self._constant(mapped(bound, lambda part: _in_two_parts(limit_for(part, torch.int64, slack))))
        return self._either(side, for_floats, self._doubles - pairs.select(-1, 0), pairs.select(-1, 1))

    def within_traced(self, bound: "Elements", side: Side, atol: Any) -> Any:
        """`within`, for bounds that are the elements of another tensor. `atol` may be a tensor too."""
        limit, rest = (part.to(self.tensor.device) for part in (bound._doubles, bound._rest))
        if isinstance(atol, float) and not atol:
            return self._either(side, self._rounded(limit), self._doubles - limit, rest)
        slack = limit.new_zeros([]) - side.inward * atol
        exact, widened = self._doubles - limit - slack.trunc(), limit + slack
        gap = exact.where(limit == limit.floor(), self._doubles - widened)
        return self._either(side, self._rounded(widened), gap, rest)

    def _either(self, side: Side, limit_for_floats: Any, gap: Any, rest_of_limit: Any) -> Any:
        """`gap` is how far integers lie above their limit, but for what doubles have lost of the two."""
        return self._emit.choose(
            self._floating,
            side.admits(self._doubles, limit_for_floats),
            side.admits(gap, rest_of_limit - self._rest),
        )

    def among(self, members: tuple[float, ...]) -> Any:
        emit = self._emit
        # Each list starts with a filler, since TorchScript cannot type an empty one.
        listed = emit.choose(
            self._floating,
            self._rounded(self._constant([0.0, *held_by(torch.float64, members)])),
            emit.choose(
                self.tensor.dtype == torch.uint64,
                self._bits([0, *held_by(torch.uint64, members)]),
                self._bits([0, *held_by(torch.int64, members)]),
            ),
        )
        return emit.call(torch.isin, self.tensor.to(listed.dtype), listed[1:].to(self.tensor.device))

    def _bits(self, integers: list[Any]) -> Any:
        """As int64. They come in halves, since TorchScript cannot read the literal for the least one."""
        signed = [(number + 2**63) % 2**64 - 2**63 for number in integers]
        halves = self._emit.constant([[number >> 1, number & 1] for number in signed], torch.int64)
        return halves.select(1, 0) * 2 + halves.select(1, 1)

    @functools.cached_property
    def _rest(self) -> Any:
        """What 64-bit integers lose on their way to doubles."""
        emit, nothing = self._emit, self._doubles.new_zeros([])
        bits = emit.choose(self._floating, nothing, self.tensor).long()
        nearest = emit.choose(self._floating, nothing, self._doubles)
        lower = bits.bitwise_and(_LOW_HALF)
        wraps = (bits < 0).double() * emit.choose(self.tensor.dtype == torch.uint64, 2.0**64, 0.0)
        return (bits - lower).double() + wraps - nearest + lower

    def _rounded(self, limits: Any) -> Any:
        """The doubles as this dtype would store them, but for those out of its range."""
        least = self.by_dtype(lambda dtype: torch.finfo(dtype).min if dtype in FLOATS else 0)
        most = self.by_dtype(lambda dtype: torch.finfo(dtype).max if dtype in FLOATS else 0)
        return limits.to(self.tensor.dtype).double().where((limits >= least) & (limits <= most), limits)

    def _constant(self, numbers: Any) -> Any:
        return self._emit.constant(numbers, torch.float64).to(self.tensor.device)


def _suits_doubles(limit: float) -> bool:
    """Whether every integer lies on the same side of `limit` as the double nearest to it."""
    return abs(limit) < 2**53 or abs(limit) == math.inf


def _double(bound: float, side: Side) -> float:
    """A double that admits the same floats as `bound`, which may be an integer beyond them all."""
    if not _LARGEST < abs(bound) < math.inf:
        return float(bound)
    sign = 1 if bound > 0 else -1
    return sign * (_LARGEST if (side.inward == sign) == side.strict else math.inf)


def _in_two_parts(limit: float) -> list[float]:
    """The double nearest to a limit for integers, and the difference."""
    limit = min(max(limit, -(2**65)), 2**65)
    return [float(limit), float(limit - int(float(limit))) if isinstance(limit, int) else 0.0]
