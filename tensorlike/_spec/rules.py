"""Rules about a tensor's values: whether they hold, and where they do not."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlike._spec.arrays import summary
from tensorlike._spec.bounds import (
    SIDES,
    Bound,
    among,
    as_compared,
    comparable,
    outermost,
    require_ordered,
    require_readable,
    within,
)
from tensorlike._spec.dtypes import TORCH_NAMES

_SHOWN = 5
_SMALLEST = 1e-30
# The default tolerance of a row's sum grows with its length, between these two.
TIGHTEST = 1e-5
LOOSEST = 0.25
# Along the last axis, softmax keeps this many partial sums or more, and drifts that much less. Up to the
# drift of 131,072 classes, a row is still allowed to have been summed along another axis, and transposed.
PARTIAL_SUMS = 8
ANY_AXIS_DRIFT: float = 2**-7


class Rules(NamedTuple):
    finite: bool = False
    low: "Bound | None" = None
    high: "Bound | None" = None
    above: "Bound | None" = None
    below: "Bound | None" = None
    one_of: tuple[float, ...] | None = None
    none_of: tuple[float, ...] | None = None
    one_hot: bool = False
    probabilities: bool = False
    dim: int = -1
    atol: float | None = None


class _Finding(NamedTuple):
    """Where one rule is broken, and the numbers to show for those places."""

    expected: str
    broken: Tensor
    shown: Tensor
    unit: str = "values"
    verb: str = "="


def rules_hold(tensor: Tensor, rules: Rules) -> bool:
    """Reads the device once, however many rules there are."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    limits, needs_masks = _plan(rules, tensor.dtype)
    limits = limits if tensor.numel() else None
    numbers = list(torch.aminmax(comparable(tensor))) if limits else []
    if needs_masks:
        flags = [finding.broken.any() for finding in _mask_findings(tensor, rules)]
        numbers += [flag.to(numbers[0].dtype) for flag in flags] if limits else flags
    if not numbers:
        return True
    read = [number.item() for number in numbers] if tensor.is_cpu else torch.stack(numbers).tolist()
    # NaN reaches both extremes and fails both comparisons.
    return limits[0] <= read[0] and read[1] <= limits[1] and not any(read[2:]) if limits else not any(read)


def violation(tensor: Tensor, rules: Rules) -> tuple[str, tuple[Any, ...]] | None:
    """Words for the first rule that is broken, and the count, first indices and first values as data."""
    if rules_hold(tensor, rules):
        return None
    tensor = tensor.detach()
    findings = itertools.chain(_limit_findings(tensor, rules), _mask_findings(tensor, rules))
    expected, broken, shown, unit, verb = next(found for found in findings if found.broken.count_nonzero())
    count, places = first_places(broken)
    examples = ", ".join(f"{list(place)} {verb} {_number_text(shown[place])}" for place in places)
    words = (
        f"expected {expected}, got {count} of {broken.numel()} bad {unit} in "
        f"{summary(TORCH_NAMES[tensor.dtype], tensor.shape)}\n  first at {examples}"
    )
    return words, (count, tuple(places), tuple(shown[place].item() for place in places))


def first_places(broken: Tensor) -> tuple[int, list[tuple[int, ...]]]:
    """How many elements of a mask are set, and the indices of the first few."""
    flat = broken.reshape(-1)
    count, found = int(flat.count_nonzero()), flat[:1024].nonzero()
    if len(found) < min(count, _SHOWN):  # listing every index is slow when most elements are bad
        found = flat.nonzero()
    strides = [math.prod(broken.shape[axis + 1 :]) for axis in range(broken.ndim)]
    return count, [
        tuple(index // stride % size for stride, size in zip(strides, broken.shape, strict=True))
        for (index,) in found[:_SHOWN].tolist()
    ]


def _number_text(element: Tensor) -> str:
    number = element.item()
    if isinstance(number, float) and element.dtype != torch.float64:
        return f"{number:.8g}"
    return str(number)


def _scalar_limits(rules: Rules, dtype: torch.dtype) -> Iterator[tuple[str, float, float]]:
    """Each rule that is a plain interval, with the first and the last value that it admits."""
    if dtype.is_complex:
        return
    if rules.finite and dtype.is_floating_point:
        yield "finite values", torch.finfo(dtype).min, torch.finfo(dtype).max
    ends = {name: end for name in SIDES if isinstance(end := getattr(rules, name), (int, float))}
    if "low" in ends or "high" in ends:
        both = {"low": ends.get("low", -math.inf), "high": ends.get("high", math.inf)}
        yield f"values in [{both['low']}, {both['high']}]", *_interval(both, dtype, rules.atol)
    for name, other, far in (("above", "high", math.inf), ("below", "low", -math.inf)):
        if name in ends:
            yield f"values {name} {ends[name]}", *_interval({name: ends[name], other: far}, dtype, None)


def _interval(ends: dict[str, float], dtype: torch.dtype, atol: float | None) -> tuple[float, float]:
    edges = {SIDES[name].inward: outermost(end, dtype, SIDES[name], atol) for name, end in ends.items()}
    first, last = edges[1], edges[-1]
    return (1, 0) if first is None or last is None else (as_compared(first, dtype), as_compared(last, dtype))


@functools.lru_cache(maxsize=1024)
def _plan(rules: Rules, dtype: torch.dtype) -> tuple[tuple[float, float] | None, bool]:
    """The interval in which the extremes must lie, and whether some rule needs more than those."""
    (require_readable if rules == Rules(finite=True) else require_ordered)(dtype)
    found = list(_scalar_limits(rules, dtype))
    limits = (max(low for _, low, _ in found), min(high for _, _, high in found)) if found else None
    listed = any(isinstance(part, tuple) for part in rules)
    return limits, listed or rules.one_hot or rules.probabilities or dtype.is_complex


def _limit_findings(tensor: Tensor, rules: Rules) -> Iterator[_Finding]:
    for expected, low, high in _scalar_limits(rules, tensor.dtype):
        values = comparable(tensor)
        if values.is_floating_point():
            values = values.cpu().double()  # the limits are exact only in double precision
        yield _Finding(expected, ~((values >= low) & (values <= high)), tensor)


def _mask_findings(tensor: Tensor, rules: Rules) -> Iterator[_Finding]:
    if tensor.is_complex():
        yield _Finding("finite values", ~tensor.isfinite(), tensor)
        return
    for name, side in SIDES.items():
        if isinstance(bound := getattr(rules, name), tuple):
            broken = ~within(tensor, bound, side, rules.atol)
            yield _Finding(f"values {side.words} {_listed(bound)}", broken, tensor)
    if rules.one_of is not None:
        yield _Finding(f"values among {_listed(rules.one_of)}", ~among(tensor, rules.one_of), tensor)
    if rules.none_of is not None:
        yield _Finding(f"values other than {_listed(rules.none_of)}", among(tensor, rules.none_of), tensor)
    if rules.one_hot or rules.probabilities:
        yield from _row_findings(tensor, rules)


def _listed(numbers: tuple[Bound, ...]) -> str:
    text = str(numbers).replace(",)", ")").replace("(", "[").replace(")", "]")
    return text if len(text) <= 80 else text[:76] + " ..."


class RowErrors(NamedTuple):
    """How far torch's own arithmetic in one dtype may leave a row from what it should be."""

    element: float = 0.0  # for each 0 and 1 of a one-hot row
    total: float = 0.0  # for a sum, however short
    addition: float = 0.0  # for each term of softmax's denominator
    underflow: float = 0.0  # for each probability that is too small for the dtype
    logarithms: float = 0.0  # for each of `log_roundings`


@functools.cache
def row_errors(dtype: torch.dtype) -> RowErrors:
    if not dtype.is_floating_point:
        return RowErrors()
    info = torch.finfo(dtype)
    # Nothing is computed in 8 bits, so such values have been rounded just once, by an eighth at most.
    element, total = (TIGHTEST, 0.125) if dtype.itemsize == 1 else (max(TIGHTEST, 2 * info.eps), 2 * info.eps)
    addition = torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps / 2
    underflow = 0.0 if dtype.itemsize > 2 else info.tiny * info.eps / 2
    return RowErrors(element, total, addition, underflow, info.eps if dtype.itemsize == 2 else 0.0)


def log_roundings(values: Any, dim: Any) -> Any:
    """By how many epsilons rounding can move the sum of each row of `log_softmax().exp()`.

    Each log p is off by half a unit in its last place, and p by that share of itself. The log of the
    denominator, which is at most -log(sum(p * p)), is rounded too and moves every p alike. Rounding the
    denominator and each p makes one epsilon more.
    """
    each = (values * _last_place_of_log(values)).sum(dim)
    return (each + _last_place_of_log((values * values).sum(dim))) / 2 + 1


def _last_place_of_log(values: Any) -> Any:
    """In epsilons. The margin is for a logarithm that was a power of two before p was rounded."""
    size = (values.clamp(min=_SMALLEST).log() * -1.01).clamp(min=_SMALLEST)
    return ((size.log() / math.log(2)).floor() * math.log(2)).exp()


@functools.lru_cache(maxsize=256)
def _sum_tolerance(dtype: torch.dtype, length: int, is_last_axis: bool) -> float:
    errors = row_errors(dtype)
    drift = length * errors.addition
    if is_last_axis:
        drift = min(drift, max(drift / PARTIAL_SUMS, ANY_AXIS_DRIFT))
    return min(max(errors.total + drift + length * errors.underflow, TIGHTEST), LOOSEST)


def _row_findings(tensor: Tensor, rules: Rules) -> Iterator[_Finding]:
    dtype, dim = tensor.dtype, rules.dim
    values = tensor if dtype == torch.float64 else tensor.float()
    if rules.one_hot:
        atol = row_errors(dtype).element if rules.atol is None else float(rules.atol)
        hot = (values - 1).abs() <= atol
        yield _Finding("one-hot rows of zeros and ones", ~(hot | (values.abs() <= atol)), tensor)
        counts = hot.sum(dim)
        yield _Finding("one-hot rows with a single 1", counts != 1, counts, "rows", "has")
    if rules.probabilities:
        yield _Finding("probabilities of at least 0", ~(values >= 0), tensor)
        sums = values.sum(dim)
        default = _sum_tolerance(dtype, tensor.shape[dim], dim in (-1, tensor.ndim - 1))
        atol = default if rules.atol is None else float(rules.atol)
        expected = f"probabilities that sum to 1 within {atol:.3g}"
        slack, epsilon = atol, row_errors(dtype).logarithms
        if epsilon and rules.atol is None:
            slack = (log_roundings(values, dim) * epsilon).clamp(min=atol).clamp(max=LOOSEST)
        yield _Finding(expected, ~((sums - 1).abs() <= slack), sums, "rows", "sums to")
