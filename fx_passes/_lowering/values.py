"""The rules about values, as tensor operations that suit whichever dtype arrives."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Proxy

from fx_passes._lowering.elements import Elements, as_tensor
from fx_passes._lowering.emitter import Emitter
from tensorlike._internal import (
    ANY_AXIS_DRIFT,
    LOOSEST,
    PARTIAL_SUMS,
    SIDES,
    TIGHTEST,
    TORCH_DTYPES,
    Rules,
    extent,
    log_roundings,
    mapped,
    read_bound,
    read_tolerance,
    row_errors,
)

# What was expected, and a bool or a mask that must be true everywhere.
Demand: TypeAlias = tuple[str, Any]


def sole_float(dtypes: Sequence[str]) -> torch.dtype | None:
    """The dtype that a Spec fixes, if it is a common float: its bounds can then be rounded in advance."""
    return (
        TORCH_DTYPES[dtypes[0]] if len(dtypes) == 1 and dtypes[0] in ("f16", "bf16", "f32", "f64") else None
    )


def preconditions(emit: Emitter, tensor: Any, rules: Rules, known: torch.dtype | None) -> Iterator[Demand]:
    """The bools that must hold before `masks` can be computed. `known` is the `sole_float`."""
    if known is None and any(getattr(rules, name) is not None for name in (*SIDES, "one_of", "none_of")):
        yield "real values, since complex ones have no order", emit.negated(tensor.is_complex())
    for bound in (getattr(rules, name) for name in SIDES):
        if isinstance(bound, tuple):
            shape = list(extent(bound))
            sizes = (0,) * len(shape) + tensor.shape
            fits = [sizes[axis] == size for axis, size in enumerate(shape, -len(shape)) if size != 1]
            yield f"sizes that fit bounds of shape {shape}", emit.all_of(tensor.dim() >= len(shape), *fits)
        elif isinstance(bound, Proxy):
            end = as_tensor(emit, bound)
            yield "a real bound", emit.negated(end.is_complex())
            yield "a bound that is not empty", emit.any_of(end.numel() != 0, tensor.numel() == 0)
    if rules.one_hot or rules.probabilities:
        rank = tensor.dim()
        has_axis = emit.all_of(rank > rules.dim, rank >= -rules.dim, emit.negated(tensor.is_complex()))
        yield (
            "real rows along " + ("the axis" if isinstance(rules.dim, Proxy) else f"axis {rules.dim}"),
            has_axis,
        )


def masks(emit: Emitter, tensor: Any, rules: Rules, known: torch.dtype | None) -> Iterator[Demand]:
    values = Elements(emit, tensor, known)
    if rules.finite:
        yield "finite values", values.finite()
    atol = _traced_or(read_tolerance, rules.atol, "atol")
    for name, side in SIDES.items():
        bound = _traced_or(read_bound, getattr(rules, name), name)
        slack = 0 if side.strict or atol is None else atol
        if bound is None:
            continue
        if isinstance(bound, Proxy) or isinstance(slack, Proxy):
            slack = as_tensor(emit, slack).double() if isinstance(slack, Proxy) else float(slack)
            yield (
                f"values {side.words} the bound",
                values.within_traced(_elements_of(emit, bound), side, slack),
            )
        else:
            expected = f"values {side.words} {mapped(bound, lambda part: part)}"[:120]
            yield expected, values.within(bound, side, slack)
    for words, members in (("among", rules.one_of), ("other than", rules.none_of)):
        if members is not None:
            found = values.among(members)
            yield f"values {words} {list(members)}"[:120], found if words == "among" else ~found
    if rules.one_hot or rules.probabilities:
        yield from _rows(emit, values, rules, float(atol) if isinstance(atol, int) else atol)


def _traced_or(read: Callable[[Any, str], Any], option: Any, name: str) -> Any:
    return option if option is None or isinstance(option, Proxy) else read(option, name)


def _elements_of(emit: Emitter, option: Any) -> Elements:
    if isinstance(option, Proxy):
        return Elements(emit, as_tensor(emit, option))
    if isinstance(option, int) and abs(option) < 2**63:
        return Elements(emit, emit.constant(option, torch.int64))
    return Elements(emit, emit.constant(mapped(option, float), torch.float64), torch.float64)


def _rows(emit: Emitter, elements: Elements, rules: Rules, atol: Any) -> Iterator[Demand]:
    tensor = elements.tensor
    values = tensor.to(emit.choose(tensor.dtype == torch.float64, torch.float64, torch.float32))
    if rules.one_hot:
        slack = elements.by_dtype(lambda dtype: row_errors(dtype).element) if atol is None else atol
        hot = (values - 1).abs() <= slack
        yield "one-hot rows of zeros and ones", hot | (values.abs() <= slack)
        yield "one-hot rows with a single 1", hot.sum(rules.dim) == 1
    if rules.probabilities:
        yield "probabilities of at least 0", values >= 0
        slack = _sum_tolerance(emit, elements, values, rules.dim) if atol is None else atol
        yield "probabilities that sum to 1", (values.sum(rules.dim) - 1).abs() <= slack


def _sum_tolerance(emit: Emitter, elements: Elements, values: Any, dim: Any) -> Any:
    """The matcher's, in tensors, since comparing a symbolic length would fix it."""
    length = values.new_ones([]) * values.size(dim)
    drift = length * elements.by_dtype(lambda dtype: row_errors(dtype).addition)
    is_last_axis = dim == -1 if isinstance(dim, int) and dim < 0 else (dim == -1) | (values.dim() - 1 == dim)
    drift = emit.choose(is_last_axis, drift.minimum((drift / PARTIAL_SUMS).clamp(min=ANY_AXIS_DRIFT)), drift)
    underflow = length * elements.by_dtype(lambda dtype: row_errors(dtype).underflow)
    total = elements.by_dtype(lambda dtype: row_errors(dtype).total)
    slack = (total + drift + underflow).clamp(TIGHTEST, LOOSEST)
    epsilon = elements.by_dtype(lambda dtype: row_errors(dtype).logarithms)
    if isinstance(epsilon, float) and epsilon == 0:
        return slack
    return (log_roundings(values, dim) * epsilon).maximum(slack).clamp(max=LOOSEST)
