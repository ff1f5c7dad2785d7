"""Rules about a tensor's values: whether they hold, and where they do not."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx import Proxy

from tensorlike._base.errors import BadElements, SpecError
from tensorlike._spec import bounds
from tensorlike._spec.arrays import summary
from tensorlike._spec.bounds import Bound, End, among, as_compared, comparable, outermost, within
from tensorlike._spec.dtypes import TORCH_NAMES
from tensorlike._spec.extremes import NestTest
from tensorlike._spec.precision import Precision
from tensorlike._spec.shapes import Axis, parse_size

_SHOWN = 5
_MOST_PLANS = 1024
_ONE: Tensor = torch.ones((), dtype=torch.float32, device="cpu")  # torch takes longer over a Python number
_ENDS = ("low", "high", "above", "below")
Limits: TypeAlias = tuple[float, float] | None  # the interval for the least and the greatest value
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


class _Finding(NamedTuple):
    """Where one rule holds, and the numbers to show for the other places."""

    expected: str
    holds: Tensor
    shown: Tensor
    unit: str = "values"
    verb: str = "="


class _Plan(NamedTuple):
    """How to decide some rules for one dtype."""

    rules: Rules
    limits: Limits
    nests: tuple[NestTest, ...]
    reads: tuple[bool, bool]  # whether the nests leave it to `limits` to hold the least, and the greatest
    tests: tuple[Callable[[Tensor], Tensor], ...]  # for the other rules; each gives one bool


# By the identity of the rules, since hashing them would read every bound of an image.
_plans: dict[tuple[int, torch.dtype], _Plan] = {}


def rules_hold(tensor: Tensor, rules: Rules) -> bool:
    """Reads the device once, however many rules there are."""
    if not tensor.is_cpu:
        numbers, limits = measures(tensor, rules)
        return measures_fit(numbers.tolist(), limits)
    tensor = tensor.detach() if tensor.requires_grad else tensor
    key = (id(rules), tensor.dtype)
    _, limits, nests, (reads_least, reads_most), tests = _plans.get(key) or _remembered_plan(rules, key)
    for nest in nests:
        if not nest.holds(tensor):
            return False
    for test in tests:
        if not test(tensor).item():
            return False
    if limits is None or not (reads_least or reads_most) or not tensor.numel():
        return True
    if not reads_most:
        return limits[0] <= comparable(tensor).amin().item()
    if not reads_least:
        return comparable(tensor).amax().item() <= limits[1]
    least, most = torch.aminmax(comparable(tensor))
    return limits[0] <= least.item() and most.item() <= limits[1]  # NaN reaches both, and fails both


def measures(tensor: Tensor, rules: Rules) -> tuple[Tensor, Limits]:
    """The few numbers that decide the rules, still on the device, and the limits for the first two."""
    tensor, key = tensor.detach(), (id(rules), tensor.dtype)
    _, limits, nests, _, tests = _plans.get(key) or _remembered_plan(rules, key)
    limits = limits if tensor.numel() else None
    numbers = list(torch.aminmax(comparable(tensor))) if limits else []
    verdicts = [nest(tensor) for nest in nests] + [test(tensor) for test in tests]
    numbers += [verdict.to(numbers[0].dtype if limits else torch.bool) for verdict in verdicts]
    return torch.stack(numbers) if numbers else torch.empty(0, device="cpu"), limits


def measures_fit(read: list[float], limits: Limits) -> bool:
    return limits[0] <= read[0] and read[1] <= limits[1] and all(read[2:]) if limits else all(read)


def violation(tensor: Tensor, rules: Rules) -> tuple[str, BadElements] | None:
    """Words for the first rule that is broken, and the count, first indices and first values as data."""
    if rules_hold(tensor, rules):
        return None
    tensor = tensor.detach()
    findings = itertools.chain(_limit_findings(tensor, rules), _mask_findings(tensor, rules))
    expected, holds, shown, unit, verb = next(found for found in findings if not found.holds.all())
    broken = ~holds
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


def _remembered_plan(rules: Rules, key: tuple[int, torch.dtype]) -> _Plan:
    if len(_plans) >= _MOST_PLANS:
        _plans.clear()
    # It holds these very rules, so that no others come to have their identity.
    plan = _plans[key] = _Plan(rules, *_plan(rules, key[1])[1:])
    return plan


@functools.lru_cache(maxsize=_MOST_PLANS)
def _plan(rules: Rules, dtype: torch.dtype) -> _Plan:
    (bounds.require_readable if rules == Rules(finite=True) else bounds.require_ordered)(dtype)
    found = list(_scalar_limits(rules, dtype))
    limits = (max(low for _, low, _ in found), min(high for _, _, high in found)) if found else None
    nests = [NestTest(end, dtype, rules.atol) for end in rules.ends() if isinstance(end.bound, tuple)]
    tests: list[Callable[[Tensor], Tensor]] = []
    if rules.mask:
        tests.append(lambda tensor: tensor.any(rules.dim).all())
    others: Rules = rules._replace(low=None, high=None, above=None, below=None, mask=False)
    if rules.log_probabilities and dtype in (torch.float32, torch.float64):
        others = others._replace(log_probabilities=False)
        tests.append(lambda tensor: _log_finding(tensor, Precision.of(dtype), rules).holds.all())
    if others.reads_rows() or others.one_of is not None or others.none_of is not None or dtype.is_complex:
        tests.append(lambda tensor: _all_hold(_mask_findings(tensor, others)))
    low, high = limits or (0, 0)
    reads = (
        not any(nest.implies(1, low) for nest in nests),
        not any(nest.implies(-1, high) for nest in nests),
    )
    return _Plan(rules, limits, tuple(nests), reads, tuple(tests))


def _all_hold(findings: Iterator[_Finding]) -> Tensor:
    return functools.reduce(torch.logical_and, [finding.holds.all() for finding in findings])


def _limit_findings(tensor: Tensor, rules: Rules) -> Iterator[_Finding]:
    for expected, low, high in _scalar_limits(rules, tensor.dtype):
        values = comparable(tensor)
        if values.is_floating_point():
            values = values.cpu().double()  # the limits are exact only in double precision
        yield _Finding(expected, (values >= low) & (values <= high), tensor)


def _mask_findings(tensor: Tensor, rules: Rules) -> Iterator[_Finding]:
    if tensor.is_complex():
        yield _Finding("finite values", tensor.isfinite(), tensor)
        return
    for name in _ENDS:
        if isinstance(bound := getattr(rules, name), tuple):
            end = End(name, bound)
            yield _Finding(f"values {end.words} {_listed(bound)}", within(tensor, end, rules.atol), tensor)
    if rules.one_of is not None:
        yield _Finding(f"values among {_listed(rules.one_of)}", among(tensor, rules.one_of), tensor)
    if rules.none_of is not None:
        yield _Finding(f"values other than {_listed(rules.none_of)}", ~among(tensor, rules.none_of), tensor)
    if rules.mask:
        found = tensor.any(rules.dim)
        yield _Finding("a mask with a True in each row", found, found, "rows", "is all")
    if rules.one_hot or rules.probabilities or rules.log_probabilities:
        yield from _row_findings(tensor, rules)


def _listed(numbers: tuple[Bound, ...]) -> str:
    text = str(numbers).replace(",)", ")").replace("(", "[").replace(")", "]")
    return text if len(text) <= 80 else text[:76] + " ..."


def _row_findings(tensor: Tensor, rules: Rules) -> Iterator[_Finding]:
    precision, dim = Precision.of(tensor.dtype), rules.dim
    values = tensor if tensor.dtype == torch.float64 else tensor.float()
    if rules.one_hot:
        atol = precision.element if rules.atol is None else float(rules.atol)
        hot = (values - 1).abs() <= atol
        yield _Finding("one-hot rows of zeros and ones", hot | (values.abs() <= atol), tensor)
        counts = hot.sum(dim)
        yield _Finding("one-hot rows with a single 1", counts == 1, counts, "rows", "has")
    if rules.probabilities:
        yield _Finding("probabilities of at least 0", values >= 0, tensor)
        yield _sum_finding("probabilities that sum", values, precision, rules, precision.TIGHTEST)
    if rules.log_probabilities:
        yield _log_finding(values, precision, rules)


def _log_finding(values: Tensor, precision: Precision, rules: Rules) -> _Finding:
    words = "log-probabilities whose exponentials sum"
    return _sum_finding(words, values.exp(), precision, rules, precision.TIGHTEST_FOR_LOGS)


def _sum_finding(words: str, values: Tensor, precision: Precision, rules: Rules, floor: float) -> _Finding:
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
    holds = (sums - _ONE).abs_() <= slack
    return _Finding(f"{words} to 1 within {atol:.3g}", holds, sums, "rows", "sums to")
