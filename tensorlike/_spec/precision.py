"""What each dtype can hold, and how far its rounding may move a result."""

import functools
import math
import re
import sys
from typing import ClassVar

import torch
from torch import Tensor

from tensorlike._spec.dtypes import TORCH_NAMES

_SMALLEST = 1e-30


class Precision:
    """The precision of one dtype. Its attributes say how far torch's arithmetic may leave a row off."""

    # torch names some dtypes, such as `int4` and `bits8`, whose elements it cannot read.
    FLOATS: ClassVar[tuple[torch.dtype, ...]] = tuple(
        dtype for dtype, name in TORCH_NAMES.items() if re.fullmatch(r"b?f\d+|float8_\w+", name)
    )
    # The default tolerance of a row's sum grows with its length, between these two.
    TIGHTEST: ClassVar[float] = 1e-5
    LOOSEST: ClassVar[float] = 0.25
    # `logits - logits.logsumexp()`, as `Categorical` has it, is this close in float32 for logits up to 2,000.
    TIGHTEST_FOR_LOGS: ClassVar[float] = 1e-4
    # Along the last axis, softmax keeps this many partial sums or more, and drifts that much less. Up to the
    # drift of 131,072 classes, a row is still allowed to have been summed along another axis, and transposed.
    PARTIAL_SUMS: ClassVar[int] = 8
    ANY_AXIS_DRIFT: ClassVar[float] = 2**-7

    element: float = 0.0  # for each 0 and 1 of a one-hot row
    total: float = 0.0  # for a sum, however short
    addition: float = 0.0  # for each term of softmax's denominator
    underflow: float = 0.0  # for each probability that is too small for the dtype
    logarithms: float = 0.0  # for each of `log_roundings`

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        if dtype.is_floating_point:
            info, width = torch.finfo(dtype), dtype.itemsize
            # Nothing is computed in 8 bits, so such values have been rounded just once, by an eighth at most.
            self.total = 0.125 if width == 1 else 2 * info.eps
            self.element = self.TIGHTEST if width == 1 else max(self.TIGHTEST, self.total)
            self.addition = torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps / 2
            self.underflow = 0.0 if width > 2 else info.tiny * info.eps / 2
            self.logarithms = info.eps if width == 2 else 0.0

    @staticmethod
    @functools.cache
    def of(dtype: torch.dtype) -> "Precision":
        return Precision(dtype)

    def whole_range(self) -> tuple[int, int]:
        dtype = self.dtype
        return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    def limit(self, bound: float, slack: float = 0) -> float:
        """The number with which this dtype's values are compared. `slack` is a tolerance, with its sign."""
        if abs(bound) > sys.float_info.max:  # infinite, or an integer that no float holds
            return bound
        if not self.dtype.is_floating_point:
            return int(bound) + int(slack) if bound == int(bound) else bound + slack
        limit, info = float(bound) + slack, torch.finfo(self.dtype)
        fits = info.min <= limit <= info.max
        return float(torch.tensor(limit, dtype=self.dtype, device="cpu")) if fits else limit

    def held(self, members: tuple[float, ...]) -> tuple[float, ...]:
        """The values of this dtype that count as one of `members`."""
        if not self.dtype.is_floating_point:
            least, most = self.whole_range()
            return tuple(int(each) for each in members if least <= each <= most and each == int(each))
        info = torch.finfo(self.dtype)
        held = [each for each in members if info.min <= each <= info.max or abs(each) == math.inf]
        return tuple(map(self.limit, held))

    def sum_tolerance(self, length: int, is_last_axis: bool) -> float:
        """How far from 1 a row of probabilities may sum, short of `log_roundings`."""
        drift = length * self.addition
        if is_last_axis:
            drift = min(drift, max(drift / self.PARTIAL_SUMS, self.ANY_AXIS_DRIFT))
        return min(max(self.total + drift + length * self.underflow, self.TIGHTEST), self.LOOSEST)

    @staticmethod
    def log_roundings(values: Tensor, dim: int) -> Tensor:
        """By how many epsilons rounding can move the sum of each row of `log_softmax().exp()`.

        Each log p is off by half a unit in its last place, and p by that share of itself. The log of the
        denominator, which is at most -log(sum(p * p)), is rounded too and moves every p alike. Rounding the
        denominator and each p makes one epsilon more.
        """
        each = (values * _last_place_of_log(values)).sum(dim)
        return (each + _last_place_of_log((values * values).sum(dim))) / 2 + 1


def _last_place_of_log(values: Tensor) -> Tensor:
    """In epsilons. The margin is for a logarithm that was a power of two before p was rounded."""
    size = (values.clamp(min=_SMALLEST).log() * -1.01).clamp(min=_SMALLEST)
    return ((size.log() / math.log(2)).floor() * math.log(2)).exp()
