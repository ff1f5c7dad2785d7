"""Rules about a tensor's values: whether they hold, and where they do not."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Proxy

from tensorlike._base.errors import BadElements, SpecError
from tensorlike._spec import bounds
from tensorlike._spec.arrays import summary
from tensorlike._spec.bounds import Bound, End, among, as_compared, comparable, outermost, within
from tensorlike._spec.dtypes import TORCH_NAMES
from tensorlike._spec.precision import Precision
from tensorlike._spec.shapes import Axis, parse_size

_SHOWN = 5
_ENDS = ("low", "high", "above", "below")
ROW_RULES = ("one_hot", "probabilities", "log_probabilities", "mask")


def _read_index(size: object, name: str) -> int | str:
    if isinstance(size, str):
        axis = parse_size(size)
        return axis.value if isinstance(axis.value, int) else axis.text
    count = bounds.whole_number(size, "the size for an index")
    if count < 0:
        raise SpecError(f"the size for an {name} cannot be negative, got {count}")
    return count


_READERS: dict[str, Callable[[object, str], object]] = {
    **dict.fromkeys(("finite", *ROW_RULES), bounds.read_flag),
    "index": _read_index,
    **dict.fromkeys(_ENDS, bounds.read_bound),
    **dict.fromkeys(("one_of", "none_of"), bounds.read_members),
    "dim": bounds.whole_number,
    "atol": bounds.read_tolerance,
}


class Rules(NamedTuple):
    """The options of a Spec that are about values."""

    finite: bool = False
    low: "Bound | None" = None
    high: "Bound | None" = None
    above: "Bound | None" = None
    below: "Bound | None" = None
    one_of: tuple[float, ...] | None = None
    none_of: tuple[float, ...] | None = None
    one_hot: bool = False
    probabilities: bool = False
    log_probabilities: bool = False
    mask: bool = False
    # A size, or the text of one such as `actions`, which the matcher replaces before values are read.
    index: int | str | None = None  # type: ignore[assignment]  # nothing calls `tuple.index` on rules
    dim: int = -1
    atol: float | None = None

    @staticmethod
    def read(options: Mapping[str, object]) -> "Rules":
        """Validates each option and puts it in canonical form. A Proxy stays as it is."""
        read: dict[str, Any] = {
            name: value if isinstance(value, Proxy) else _READERS[name](value, name)
            for name, value in options.items()
            if value is not Rules._field_defaults[name]
        }
        return Rules(**read)

    def require_consistent(self) -> None:
        if self.dim != -1 and not self.reads_rows():
            raise SpecError("dim applies only to one_hot, probabilities, log_probabilities and mask")
        is_approximate = self.one_hot or self.probabilities or self.log_probabilities
        if self.atol is not None and not is_approximate and self.low is None and self.high is None:
            raise SpecError("atol applies only to low, high, one_hot, probabilities and log_probabilities")
        ends: list[float] = [end for end in (self.low, self.high) if isinstance(end, (int, float))]
        if ends != sorted(ends):
            raise SpecError(f"the range is empty: low={self.low} is above high={self.high}")

    def ends(self) -> list[End]:
        return [End(name, bound) for name in _ENDS if (bound := getattr(self, name)) is not None]

    def reads_rows(self) -> bool:
        return self.one_hot or self.probabilities or self.log_probabilities or self.mask

    def index_axis(self) -> Axis | None:
        """The size for `index`, if it is made of names."""
        return parse_size(self.index) if isinstance(self.index, str) else None

    def fits_rank(self, rank: int) -> bool:
        """Whether the axis along which rows are read, if any are, exists."""
        return not self.reads_rows() or -rank <= self.dim < rank


class _Breach(NamedTuple):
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
        flags = [breach.broken.any() for breach in _mask_breaches(tensor, rules)]
        numbers += [flag.to(numbers[0].dtype) for flag in flags] if limits else flags
    if not numbers:
        return True
    read = [number.item() for number in numbers] if tensor.is_cpu else torch.stack(numbers).tolist()
    # NaN reaches both extremes and fails both comparisons.
    return limits[0] <= read[0] and read[1] <= limits[1] and not any(read[2:]) if limits else not any(read)


def violation(tensor: Tensor, rules: Rules) -> tuple[str, BadElements] | None:
    """Words for the first rule that is broken, and the count, first indices and first values as data."""
    if rules_hold(tensor, rules):
        return None
    tensor = tensor.detach()
    breaches = itertools.chain(_limit_breaches(tensor, rules), _mask_breaches(tensor, rules))
    expected, broken, shown, unit, verb = next(found for found in breaches if found.broken.count_nonzero())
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
    is_narrow = isinstance(number, float) and element.dtype != torch.float64
    return f"{number:.8g}" if is_narrow else str(number)


def _scalar_limits(rules: Rules, dtype: torch.dtype) -> Iterator[tuple[str, float, float]]:
    """Each rule that is a plain interval, with the first and the last value that it admits."""
    if dtype.is_complex:
        return
    if rules.finite and dtype.is_floating_point:
        yield "finite values", torch.finfo(dtype).min, torch.finfo(dtype).max
    if isinstance(size := rules.index, int):
        words = f"indices in 0..{size - 1}" if size else "no indices, since the size is 0"
        yield words, *_interval({"low": 0, "below": size}, dtype, None)
    ends = {name: bound for name, bound in rules.ends() if not isinstance(bound, tuple)}
    if "low" in ends or "high" in ends:
        both = {"low": ends.get("low", -math.inf), "high": ends.get("high", math.inf)}
        yield f"values in [{both['low']}, {both['high']}]", *_interval(both, dtype, rules.atol)
    for name, other, far in (("above", "high", math.inf), ("below", "low", -math.inf)):
        if name in ends:
            yield f"values {name} {ends[name]}", *_interval({name: ends[name], other: far}, dtype, None)


def _interval(ends: dict[str, float], dtype: torch.dtype, atol: float | None) -> tuple[float, float]:
    edges = {End(name).inward: outermost(bound, dtype, End(name), atol) for name, bound in ends.items()}
    first, last = edges[1], edges[-1]
    return (1, 0) if first is None or last is None else (as_compared(first, dtype), as_compared(last, dtype))


@functools.lru_cache(maxsize=1024)
def _plan(rules: Rules, dtype: torch.dtype) -> tuple[tuple[float, float] | None, bool]:
    """The interval in which the extremes must lie, and whether some rule needs more than those."""
    (bounds.require_readable if rules == Rules(finite=True) else bounds.require_ordered)(dtype)
    found = list(_scalar_limits(rules, dtype))
    limits = (max(low for _, low, _ in found), min(high for _, _, high in found)) if found else None
    listed = any(isinstance(part, tuple) for part in rules)
    return limits, listed or rules.reads_rows() or dtype.is_complex


def _limit_breaches(tensor: Tensor, rules: Rules) -> Iterator[_Breach]:
    for expected, low, high in _scalar_limits(rules, tensor.dtype):
        values = comparable(tensor)
        if values.is_floating_point():
            values = values.cpu().double()  # the limits are exact only in double precision
        yield _Breach(expected, ~((values >= low) & (values <= high)), tensor)


def _mask_breaches(tensor: Tensor, rules: Rules) -> Iterator[_Breach]:
    if tensor.is_complex():
        yield _Breach("finite values", ~tensor.isfinite(), tensor)
        return
    for name in _ENDS:
        if isinstance(bound := getattr(rules, name), tuple):
            end = End(name, bound)
            yield _Breach(f"values {end.words} {_listed(bound)}", ~within(tensor, end, rules.atol), tensor)
    if rules.one_of is not None:
        yield _Breach(f"values among {_listed(rules.one_of)}", ~among(tensor, rules.one_of), tensor)
    if rules.none_of is not None:
        yield _Breach(f"values other than {_listed(rules.none_of)}", among(tensor, rules.none_of), tensor)
    if rules.mask:
        found = tensor.any(rules.dim)
        yield _Breach("a mask with a True in each row", ~found, found, "rows", "is all")
    if rules.one_hot or rules.probabilities or rules.log_probabilities:
        yield from _row_breaches(tensor, rules)


def _listed(numbers: tuple[Bound, ...]) -> str:
    text = str(numbers).replace(",)", ")").replace("(", "[").replace(")", "]")
    return text if len(text) <= 80 else text[:76] + " ..."


def _row_breaches(tensor: Tensor, rules: Rules) -> Iterator[_Breach]:
    precision, dim = Precision.of(tensor.dtype), rules.dim
    values = tensor if tensor.dtype == torch.float64 else tensor.float()
    if rules.one_hot:
        atol = precision.element if rules.atol is None else float(rules.atol)
        hot = (values - 1).abs() <= atol
        yield _Breach("one-hot rows of zeros and ones", ~(hot | (values.abs() <= atol)), tensor)
        counts = hot.sum(dim)
        yield _Breach("one-hot rows with a single 1", counts != 1, counts, "rows", "has")
    if rules.probabilities:
        yield _Breach("probabilities of at least 0", ~(values >= 0), tensor)
        yield _sum_breach("probabilities that sum", values, precision, rules, precision.TIGHTEST)
    if rules.log_probabilities:
        words, floor = "log-probabilities whose exponentials sum", precision.TIGHTEST_FOR_LOGS
        yield _sum_breach(words, values.exp(), precision, rules, floor)


def _sum_breach(words: str, values: Tensor, precision: Precision, rules: Rules, floor: float) -> _Breach:
    """The rows that do not sum to 1. Unless the rules give one, the tolerance is at least `floor`."""
    dim = rules.dim
    sums = values.sum(dim)
    default = max(floor, precision.sum_tolerance(values.shape[dim], dim in (-1, values.ndim - 1)))
    atol = default if rules.atol is None else float(rules.atol)
    slack: float | Tensor = atol
    epsilon = precision.logarithms
    if epsilon and rules.atol is None:
        drift = precision.log_roundings(values, dim) * epsilon
        slack = drift.clamp(min=atol).clamp(max=precision.LOOSEST)
    return _Breach(f"{words} to 1 within {atol:.3g}", ~((sums - 1).abs() <= slack), sums, "rows", "sums to")
