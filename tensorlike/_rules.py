"""Rules about a tensor's values: whether they hold, and where they do not."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tensorlike._arrays import summary
from tensorlike._dtypes import TORCH_NAMES
from tensorlike._errors import SpecError

# One number, or nested tuples of numbers that broadcast against the tensor.
Bound: TypeAlias = "float | tuple[Bound, ...]"

_SHOWN = 5
_UINT64_OFFSET: int = 2**63


class Rules(NamedTuple):
    finite: bool = False
    low: "Bound | None" = None
    high: "Bound | None" = None
    above: float | None = None
    below: float | None = None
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
    limits = _limits(rules, tensor.dtype) if tensor.numel() else None
    numbers = list(torch.aminmax(_comparable(tensor))) if limits else []
    if _needs_masks(rules, tensor.dtype):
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


def outside(tensor: Tensor, low: Any, high: Any, atol: float | None) -> Tensor:
    """Marks what is not between two bounds that are known only at run time: tensors or symbolic sizes."""
    if not tensor.is_floating_point():
        # A narrower dtype would wrap the bounds, and a float32 bound would round the values.
        fractional = [
            end.is_floating_point() if isinstance(end, Tensor) else isinstance(end, float)
            for end in (low, high)
        ]
        tensor = tensor.double() if atol or any(fractional) else tensor.long()
    inside = tensor == tensor
    if low is not None:
        inside = inside & (tensor >= (low - atol if atol else low))
    if high is not None:
        inside = inside & (tensor <= (high + atol if atol else high))
    return ~inside


def _number_text(element: Tensor) -> str:
    number = element.item()
    if isinstance(number, float) and element.dtype != torch.float64:
        return f"{number:.8g}"
    return str(number)


def _comparable(tensor: Tensor) -> Tensor:
    """The same order of values in a dtype for which torch has comparisons."""
    dtype = tensor.dtype
    if dtype.is_floating_point:
        return tensor.float() if dtype.itemsize == 1 else tensor
    if dtype == torch.uint64:
        return tensor.view(torch.int64) ^ -_UINT64_OFFSET
    if dtype == torch.bool:
        return tensor.view(torch.uint8)
    return tensor.long() if dtype in (torch.uint16, torch.uint32) else tensor


def _whole_range(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _rounded(number: float, dtype: torch.dtype) -> float:
    """The bound as torch would store it, so that `x.clamp(max=0.1)` counts as at most 0.1."""
    if dtype.itemsize == 1 or abs(number) > torch.finfo(dtype).max:
        return number
    return float(torch.tensor(number, dtype=dtype, device="cpu"))


def _closed(number: float, dtype: torch.dtype, inward: int, strict: bool) -> float:
    """The outermost value of `dtype` that a bound admits. `inward` is 1 for a lower bound, else -1."""
    if dtype.is_floating_point:
        number = _rounded(number, dtype)
        return math.nextafter(number, inward * math.inf) if strict else number
    if math.isfinite(number):
        whole = math.ceil(number) if inward > 0 else math.floor(number)
        number = whole + inward * (strict and whole == number)
    return number - _UINT64_OFFSET if dtype == torch.uint64 else number


def _widened(bound: Any, by: float) -> Any:
    return tuple(_widened(part, by) for part in bound) if isinstance(bound, tuple) else bound + by


def _scalar(bound: Any, default: float) -> float:
    return bound if isinstance(bound, (int, float)) else default


def _scalar_limits(rules: Rules, dtype: torch.dtype) -> Iterator[tuple[str, float, float]]:
    """Each rule that is a plain interval, with the ends of that interval included."""
    if dtype.is_complex:
        return
    if rules.finite and dtype.is_floating_point:
        yield "finite values", torch.finfo(dtype).min, torch.finfo(dtype).max
    if isinstance(rules.low, (int, float)) or isinstance(rules.high, (int, float)):
        low, high, slack = _scalar(rules.low, -math.inf), _scalar(rules.high, math.inf), rules.atol or 0
        ends = _closed(low - slack, dtype, 1, False), _closed(high + slack, dtype, -1, False)
        yield f"values in [{low}, {high}]", *ends
    if rules.above is not None:
        yield f"values above {rules.above}", _closed(rules.above, dtype, 1, True), math.inf
    if rules.below is not None:
        yield f"values below {rules.below}", -math.inf, _closed(rules.below, dtype, -1, True)


@functools.lru_cache(maxsize=1024)
def _limits(rules: Rules, dtype: torch.dtype) -> tuple[float, float] | None:
    found = list(_scalar_limits(rules, dtype))
    return (max(low for _, low, _ in found), min(high for _, _, high in found)) if found else None


def _limit_findings(tensor: Tensor, rules: Rules) -> Iterator[_Finding]:
    for expected, low, high in _scalar_limits(rules, tensor.dtype):
        values = _comparable(tensor)
        if values.is_floating_point():
            values = values.cpu().double()  # the limits are exact only in double precision
        else:
            least, most = _whole_range(values.dtype)
            low, high = (1, 0) if low > most or high < least else (max(low, least), min(high, most))
        yield _Finding(expected, ~((values >= low) & (values <= high)), tensor)


@functools.lru_cache(maxsize=1024)
def _needs_masks(rules: Rules, dtype: torch.dtype) -> bool:
    if dtype.is_complex and rules != Rules(finite=True):
        raise SpecError("complex values have no order, so only finiteness can be checked; check .abs()")
    listed = any(isinstance(part, tuple) for part in (rules.low, rules.high, rules.one_of, rules.none_of))
    return listed or rules.one_hot or rules.probabilities or dtype.is_complex


def _mask_findings(tensor: Tensor, rules: Rules) -> Iterator[_Finding]:
    if tensor.is_complex():
        yield _Finding("finite values", ~tensor.isfinite(), tensor)
        return
    slack = rules.atol or 0
    for bound, inward, words in ((rules.low, 1, "at least"), (rules.high, -1, "at most")):
        if isinstance(bound, tuple):
            broken = _beyond(tensor, _widened(bound, -inward * slack), inward)
            yield _Finding(f"values of {words} {_listed(bound)}", broken, tensor)
    if rules.one_of is not None:
        yield _Finding(f"values among {_listed(rules.one_of)}", ~_among(tensor, rules.one_of), tensor)
    if rules.none_of is not None:
        yield _Finding(f"values other than {_listed(rules.none_of)}", _among(tensor, rules.none_of), tensor)
    if rules.one_hot or rules.probabilities:
        yield from _row_findings(tensor, rules)


def _listed(numbers: tuple[Bound, ...]) -> str:
    text = str(numbers).replace(",)", ")").replace("(", "[").replace(")", "]")
    return text if len(text) <= 80 else text[:76] + " ..."


def _beyond(tensor: Tensor, bound: Bound, inward: int) -> Tensor:
    values = _comparable(tensor)
    limit, impossible = _limit_tensor(bound, tensor.dtype, inward)
    sizes = zip(reversed(limit.shape), reversed(tensor.shape), strict=False)
    if limit.ndim > tensor.ndim or any(size not in (1, actual) for size, actual in sizes):
        raise SpecError(
            f"bounds of shape {list(limit.shape)} do not fit a tensor of shape {list(tensor.shape)}"
        )
    limit, impossible = (part.to(values.device, non_blocking=True) for part in (limit, impossible))
    return ~(values >= limit if inward > 0 else values <= limit) | impossible


@functools.lru_cache(maxsize=64)
def _limit_tensor(bound: Bound, dtype: torch.dtype, inward: int) -> tuple[Tensor, Tensor]:
    """Per-element limits in the dtype that is compared, and where no value of it can meet them."""
    compared = _comparable(torch.empty(0, dtype=dtype, device="cpu")).dtype
    info: Any = torch.finfo(compared) if dtype.is_floating_point else torch.iinfo(compared)

    def limit(part: Bound) -> Any:
        if isinstance(part, tuple):
            return [limit(inner) for inner in part]
        closed = _closed(part, dtype, inward, False)
        if dtype.is_floating_point and math.isinf(closed):
            return closed
        return min(max(closed, info.min), info.max)

    def impossible(part: Bound) -> Any:
        if isinstance(part, tuple):
            return [impossible(inner) for inner in part]
        return inward * limit(part) < inward * _closed(part, dtype, inward, False)

    limits = torch.tensor(limit(bound), dtype=compared, device="cpu")
    return limits, torch.tensor(impossible(bound), device="cpu")


def _among(tensor: Tensor, members: tuple[float, ...]) -> Tensor:
    values, dtype = _comparable(tensor), tensor.dtype
    if dtype.is_floating_point:
        largest = torch.finfo(dtype).max
        possible = [member for member in members if abs(member) <= largest or math.isinf(member)]
    else:
        least, most = _whole_range(dtype)
        possible = [_closed(m, dtype, 1, False) for m in members if least <= m <= most and m == int(m)]
    listed = torch.tensor(possible, dtype=values.dtype, device="cpu").to(values.device, non_blocking=True)
    # `torch.isin` sorts when there are many members, which reads an accelerator.
    return torch.isin(values, listed) if values.is_cpu else (values.unsqueeze(-1) == listed).any(-1)


def _row_findings(tensor: Tensor, rules: Rules) -> Iterator[_Finding]:
    atol = rules.atol
    if atol is None:
        atol = max(1e-5, 2 * torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else 0
    values = tensor if tensor.dtype == torch.float64 else tensor.float()
    if rules.one_hot:
        hot = (values - 1).abs() <= atol
        yield _Finding("one-hot rows of zeros and ones", ~(hot | (values.abs() <= atol)), tensor)
        counts = hot.sum(rules.dim)
        yield _Finding("one-hot rows with a single 1", counts != 1, counts, "rows", "has")
    if rules.probabilities:
        yield _Finding("probabilities of at least 0", ~(values >= 0), tensor)
        sums = values.sum(rules.dim)
        expected = f"probabilities that sum to 1 within {atol:.3g}"
        yield _Finding(expected, ~((sums - 1).abs() <= atol), sums, "rows", "sums to")
