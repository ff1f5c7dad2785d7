"""The rules about values, as tensor operations that suit whichever dtype arrives."""

from collections.abc import Iterator
from typing import Any, cast

import torch

from fx_passes._lowering.checks.elements import Elements
from fx_passes._lowering.emitter import Emitter
from fx_passes._lowering.proxy import Condition, Number, Proxy
from tensorlike._internal import End, ParsedSpec, Precision, Rules

_COMMON_FLOATS: tuple[torch.dtype, ...] = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def sole_float(specs: list[ParsedSpec]) -> torch.dtype | None:
    """The dtype that the Specs fix, if it is a common float: bounds can then be rounded in advance."""
    dtypes = [dtype for spec in specs for dtype in spec.torch_dtypes()]
    is_fixed = all(spec.dtypes for spec in specs) and len(dtypes) == 1
    return dtypes[0] if is_fixed and dtypes[0] in _COMMON_FLOATS else None


def preconditions(
    emit: Emitter, tensor: Proxy, rules: Rules, known: torch.dtype | None
) -> Iterator[tuple[str, Condition]]:
    """The bools that `masks` relies on, each after the words for it. `known` is the `sole_float`."""
    if known is None and (rules.ends() or rules.one_of is not None or rules.none_of is not None):
        yield "real values, since complex ones have no order", emit.negated(tensor.is_complex())
    for end in rules.ends():
        if isinstance(end.bound, tuple):
            shape = list(end.shape)
            sizes = (0,) * len(shape) + tensor.shape
            fits = [sizes[axis] == size for axis, size in enumerate(shape, -len(shape)) if size != 1]
            yield f"sizes that fit bounds of shape {shape}", emit.all_of(tensor.dim() >= len(shape), *fits)
        elif isinstance(end.bound, Proxy):
            bound = emit.as_tensor(end.bound)
            yield "a real bound", emit.negated(bound.is_complex())
            yield "a bound that is not empty", emit.any_of(bound.numel() != 0, tensor.numel() == 0)
    if rules.reads_rows():
        rank = tensor.dim()
        has_axis = emit.all_of(rank > rules.dim, rank >= -rules.dim, emit.negated(tensor.is_complex()))
        axis = "the axis" if isinstance(rules.dim, Proxy) else f"axis {rules.dim}"
        yield f"real rows along {axis}", has_axis


def interval(
    emit: Emitter, tensor: Proxy, rules: Rules, known: torch.dtype | None
) -> tuple[list[str], tuple[Proxy, Proxy], Rules] | None:
    """For the rules that make one closed interval: their words, two tensors that must be equal, and the rest.

    Clamping changes nothing inside it, and NaN equals nothing. That is far quicker than a mask for each rule.
    """
    ends = [end for end in rules.ends() if not end.strict and isinstance(end.bound, (int, float))]
    if isinstance(rules.atol, Proxy) or not (ends or (known and rules.finite is True)):
        return None
    found = Elements(emit, tensor, known).clamped(ends, rules.atol or 0, rules.finite is True)
    words = ["finite values"] * (rules.finite is True) + [
        f"values {end.words} {end.bound}"[:120] for end in ends
    ]
    done: dict[str, Any] = {"finite": False, **{end.name: None for end in ends}}
    return None if found is None else (words, found, rules._replace(**done))


def masks(
    emit: Emitter, tensor: Proxy, rules: Rules, known: torch.dtype | None
) -> Iterator[tuple[str, Proxy]]:
    """The tensors that must be true everywhere, each after the words for it."""
    values = Elements(emit, tensor, known)
    if rules.finite:
        yield "finite values", values.finite()
    atol: Number | None = rules.atol
    for end in rules.ends():
        slack = 0 if end.strict or atol is None else atol
        if isinstance(end.bound, Proxy) or isinstance(slack, Proxy):
            slack = emit.as_tensor(slack).double() if isinstance(slack, Proxy) else float(slack)
            yield f"values {end.words} the bound", values.within_traced(_bounds_of(emit, end), end, slack)
        else:
            yield f"values {end.words} {end.mapped(lambda part: part)}"[:120], values.within(end, slack)
    for words, members in (("among", rules.one_of), ("other than", rules.none_of)):
        if members is not None:
            found = values.among(members)
            yield f"values {words} {list(members)}"[:120], found if words == "among" else ~found
    if rules.mask:
        yield "a mask with a True in each row", tensor.any(rules.dim)
    if rules.one_hot or rules.probabilities or rules.log_probabilities:
        yield from _rows(emit, values, rules, float(atol) if isinstance(atol, int) else atol)


def _bounds_of(emit: Emitter, end: End) -> Elements:
    if isinstance(end.bound, Proxy):
        return Elements(emit, emit.as_tensor(end.bound))
    if isinstance(end.bound, int) and abs(end.bound) < 2**63:
        return Elements(emit, emit.constant(end.bound, torch.int64))
    return Elements(emit, emit.constant(end.mapped(float), torch.float64), torch.float64)


def _rows(
    emit: Emitter, elements: Elements, rules: Rules, atol: Number | None
) -> Iterator[tuple[str, Proxy]]:
    tensor = elements.tensor
    values = tensor.to(emit.choose(tensor.dtype == torch.float64, torch.float64, torch.float32))
    if rules.one_hot:
        slack = elements.by_dtype(lambda dtype: Precision.of(dtype).element) if atol is None else atol
        hot = (values - 1).abs() <= slack
        yield "one-hot rows of zeros and ones", hot | (values.abs() <= slack)
        yield "one-hot rows with a single 1", hot.sum(rules.dim) == 1
    if rules.probabilities:
        yield "probabilities of at least 0", values >= 0
        slack = _sum_tolerance(emit, elements, values, rules.dim) if atol is None else atol
        yield "probabilities that sum to 1", (values.sum(rules.dim) - 1).abs() <= slack
    if rules.log_probabilities:
        values, floor = values.exp(), Precision.TIGHTEST_FOR_LOGS
        slack = _sum_tolerance(emit, elements, values, rules.dim).clamp(min=floor) if atol is None else atol
        yield "log-probabilities whose exponentials sum to 1", (values.sum(rules.dim) - 1).abs() <= slack


def _sum_tolerance(emit: Emitter, elements: Elements, values: Proxy, dim: Proxy | int) -> Proxy:
    """The matcher's, in tensors, since comparing a symbolic length would fix it."""
    length = values.new_ones([]) * values.size(dim)
    drift = length * elements.by_dtype(lambda dtype: Precision.of(dtype).addition)
    is_last_axis = dim == -1
    if not isinstance(dim, int) or dim >= 0:
        is_last_axis = emit.any_of(is_last_axis, values.dim() - 1 == dim)
    reduced = (drift / Precision.PARTIAL_SUMS).clamp(min=Precision.ANY_AXIS_DRIFT)
    drift = emit.choose(is_last_axis, drift.minimum(reduced), drift)
    underflow = length * elements.by_dtype(lambda dtype: Precision.of(dtype).underflow)
    total = elements.by_dtype(lambda dtype: Precision.of(dtype).total)
    slack = (total + drift + underflow).clamp(Precision.TIGHTEST, Precision.LOOSEST)
    epsilon = elements.by_dtype(lambda dtype: Precision.of(dtype).logarithms)
    if isinstance(epsilon, float) and epsilon == 0:
        return slack
    roundings = cast(Proxy, Precision.log_roundings(cast(torch.Tensor, values), cast(int, dim)))
    return (roundings * epsilon).maximum(slack).clamp(max=Precision.LOOSEST)
