"""The matcher's comparisons with bounds, in straight-line code that suits whichever dtype arrives."""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from fx_passes._lowering.emitter import Emitter
from fx_passes._lowering.proxy import Condition, Number, Proxy
from tensorlike._internal import End, Precision

_LARGEST: float = sys.float_info.max
_LOW_HALF = 0xFFFFFFFF


class Elements:
    """The elements of one tensor. `known` is its dtype, if that is a common float that a Spec has fixed."""

    def __init__(self, emit: Emitter, tensor: Proxy, known: torch.dtype | None = None) -> None:
        self._emit = emit
        self._known = known
        self._given = tensor
        tensor = tensor.detach() if known else emit.dequantized(tensor.detach())
        self.tensor: Proxy = tensor
        self._floating: Condition = True if known else tensor.is_floating_point()
        self._doubles: Proxy = tensor.double()

    def by_dtype(self, number_for: Callable[[torch.dtype], float]) -> Number:
        """The number for this tensor's dtype, where int64 stands for every integer dtype."""
        dtypes: list[torch.dtype] = [self._known] if self._known else [torch.int64, *Precision.FLOATS]
        table = [float(number_for(dtype)) for dtype in dtypes]
        if len(set(table)) == 1:
            return table[0]
        return self._emit.call(operator.getitem, table, self._dtype_index)

    @functools.cached_property
    def _dtype_index(self) -> Proxy:
        actual = self.tensor.dtype
        matches = [self._emit.counted(actual == dtype) for dtype in Precision.FLOATS]
        return functools.reduce(operator.add, [match * place for place, match in enumerate(matches, 1)])

    def finite(self) -> Proxy:
        if self._known:
            return self.tensor.isfinite()
        is_float8 = self._emit.all_of(self._floating, self.tensor.element_size() == 1)
        return self.tensor.to(self._emit.choose(is_float8, torch.float32, self.tensor.dtype)).isfinite()

    def within(self, end: End, atol: float) -> Proxy:
        """Marks the values that a bound admits, which is a number or a nest of numbers."""
        bound, slack, known = end.bound, -end.inward * atol, self._known
        integers = Precision.of(torch.int64)
        if not isinstance(bound, tuple):
            if known and abs(limit := Precision.of(known).limit(bound, slack)) <= torch.finfo(known).max:
                return _admitted(end, self.tensor, limit)
            if _suits_doubles(integers.limit(bound, slack)):
                limits = self.by_dtype(lambda dtype: Precision.of(dtype).limit(bound, slack))
                return _admitted(end, self._doubles, limits)
        for_floats = self._rounded(self._constant(end.mapped(lambda part: _double(part, end) + slack)))
        pairs = self._constant(end.mapped(lambda part: _in_two_parts(integers.limit(part, slack))))
        return self._either(end, for_floats, self._doubles - pairs.select(-1, 0), pairs.select(-1, 1))

    def clamped(self, ends: list[End], atol: float, finite: bool) -> tuple[Proxy, Proxy] | None:
        """The values, and the same held within closed ends that are numbers; None unless that is exact."""
        known: torch.dtype | None = self._known
        by_side: dict[int, End] = {end.inward: end for end in ends}

        def limit(dtype: torch.dtype, inward: int) -> float:
            far = torch.finfo(known or torch.float64).max if finite else math.inf
            end = by_side.get(inward)
            stated = (
                -inward * far
                if end is None
                else Precision.of(dtype).limit(cast(float, end.bound), -inward * atol)
            )
            return max(stated, -far) if inward > 0 else min(stated, far)

        for dtype in [known] if known else [torch.int64, *Precision.FLOATS]:
            low, high = limit(dtype, 1), limit(dtype, -1)
            stated = [edge for inward, edge in ((1, low), (-1, high)) if inward in by_side]
            if low > high or not all(
                abs(edge) <= (torch.finfo(known).max if known else 2**53 - 1) for edge in stated
            ):
                return None
        values = self._given if known else self._doubles
        edges = [self.by_dtype(functools.partial(limit, inward=inward)) for inward in (1, -1)]
        return values, values.clamp(*edges)

    def within_traced(self, bound: "Elements", end: End, atol: Number) -> Proxy:
        """`within`, for bounds that are the elements of another tensor. `atol` may be a tensor too."""
        limit, rest = (part.to(self.tensor.device) for part in (bound._doubles, bound._rest))
        if isinstance(atol, float) and not atol:
            return self._either(end, self._rounded(limit), self._doubles - limit, rest)
        slack = limit.new_zeros([]) - atol * end.inward
        exact, widened = self._doubles - limit - slack.trunc(), limit + slack
        gap = exact.where(limit == limit.floor(), self._doubles - widened)
        return self._either(end, self._rounded(widened), gap, rest)

    def _either(self, end: End, limit_for_floats: Proxy, gap: Proxy, rest_of_limit: Proxy) -> Proxy:
        """`gap` is how far integers lie above their limit, but for what doubles have lost of the two."""
        return self._emit.choose(
            self._floating,
            _admitted(end, self._doubles, limit_for_floats),
            _admitted(end, gap, rest_of_limit - self._rest),
        )

    def among(self, members: tuple[float, ...]) -> Proxy:
        emit = self._emit
        # Each list starts with a filler, since TorchScript cannot type an empty one.
        listed = emit.choose(
            self._floating,
            self._rounded(self._constant([0.0, *Precision.of(torch.float64).held(members)])),
            emit.choose(
                self.tensor.dtype == torch.uint64,
                self._bits([0, *Precision.of(torch.uint64).held(members)]),
                self._bits([0, *Precision.of(torch.int64).held(members)]),
            ),
        )
        return emit.call(torch.isin, self.tensor.to(listed.dtype), listed[1:].to(self.tensor.device))

    def _bits(self, integers: list[float]) -> Proxy:
        """As int64. They come in halves, since TorchScript cannot read the literal for the least one."""
        signed = [(int(number) + 2**63) % 2**64 - 2**63 for number in integers]
        halves = self._emit.constant([[number >> 1, number & 1] for number in signed], torch.int64)
        return halves.select(1, 0) * 2 + halves.select(1, 1)

    @functools.cached_property
    def _rest(self) -> Proxy:
        """What 64-bit integers lose on their way to doubles."""
        emit, nothing = self._emit, self._doubles.new_zeros([])
        bits = emit.choose(self._floating, nothing, self.tensor).long()
        nearest = emit.choose(self._floating, nothing, self._doubles)
        lower = bits.bitwise_and(_LOW_HALF)
        wraps = (bits < 0).double() * emit.choose(self.tensor.dtype == torch.uint64, 2.0**64, 0.0)
        return (bits - lower).double() + wraps - nearest + lower

    def _rounded(self, limits: Proxy) -> Proxy:
        """The doubles as this dtype would store them, but for those out of its range."""
        least = self.by_dtype(lambda dtype: torch.finfo(dtype).min if dtype in Precision.FLOATS else 0)
        most = self.by_dtype(lambda dtype: torch.finfo(dtype).max if dtype in Precision.FLOATS else 0)
        return limits.to(self.tensor.dtype).double().where((limits >= least) & (limits <= most), limits)

    def _constant(self, numbers: object) -> Proxy:
        return self._emit.constant(numbers, torch.float64).to(self.tensor.device)


def _admitted(end: End, values: Proxy, limit: Number) -> Proxy:
    return cast(Proxy, end.admits(cast(Tensor, values), cast(Tensor, limit)))


def _suits_doubles(limit: float) -> bool:
    """Whether every integer lies on the same side of `limit` as the double nearest to it."""
    return abs(limit) < 2**53 or abs(limit) == math.inf


def _double(bound: float, end: End) -> float:
    """A double that admits the same floats as `bound`, which may be an integer beyond them all."""
    if not _LARGEST < abs(bound) < math.inf:
        return float(bound)
    sign = 1 if bound > 0 else -1
    return sign * (_LARGEST if (end.inward == sign) == end.strict else math.inf)


def _in_two_parts(limit: float) -> list[Any]:
    """The double nearest to a limit for integers, and the difference."""
    limit = min(max(limit, -(2**65)), 2**65)
    return [float(limit), float(limit - int(float(limit))) if isinstance(limit, int) else 0.0]
