"""The rules about values, as tensor operations that suit whichever dtype arrives."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Proxy

from fx_passes._lowering.emitter import Emitter
from tensorlike._dtypes import TORCH_DTYPES
from tensorlike._rules import Bound, Rules

# What was expected, and a bool or a mask that must be true everywhere.
Demand: TypeAlias = tuple[str, Any]

_INT64 = torch.iinfo(torch.int64)
# For each rule: its words, its comparison, the whole number that gives the same verdict, and atol's sign.
_LIMITS: dict[str, tuple[str, Callable[[Any, Any], Any], Callable[[float], int], int]] = {
    "low": ("of at least", operator.ge, math.ceil, -1),
    "high": ("of at most", operator.le, math.floor, 1),
    "above": ("above", operator.gt, math.floor, 0),
    "below": ("below", operator.lt, math.ceil, 0),
}


def sole_float(dtypes: Sequence[str]) -> torch.dtype | None:
    """The dtype that a Spec fixes, if it is a common float: its bounds can then be rounded in advance."""
    return (
        TORCH_DTYPES[dtypes[0]] if len(dtypes) == 1 and dtypes[0] in ("f16", "bf16", "f32", "f64") else None
    )


def preconditions(emit: Emitter, tensor: Any, rules: Rules, known: torch.dtype | None) -> Iterator[Demand]:
    """The bools that must hold before `masks` can be computed. `known` is the `sole_float`."""
    if known is None and any(getattr(rules, name) is not None for name in (*_LIMITS, "one_of", "none_of")):
        # These would change on their way to int64.
        readable = emit.all_of(emit.negated(tensor.is_complex()), tensor.dtype != torch.uint64)
        yield "a dtype other than complex or u64, which a lowered guard cannot compare", readable
    for bound in (rules.low, rules.high):
        if isinstance(bound, tuple):
            extent = list(torch.tensor(bound, dtype=torch.float64).shape)
            sizes = (0,) * len(extent) + tensor.shape
            fits = [sizes[axis] == size for axis, size in enumerate(extent, -len(extent)) if size != 1]
            yield f"sizes that fit bounds of shape {extent}", emit.all_of(tensor.dim() >= len(extent), *fits)
    if rules.one_hot or rules.probabilities:
        rank = tensor.dim()
        has_axis = emit.all_of(rank > rules.dim, rank >= -rules.dim, emit.negated(tensor.is_complex()))
        yield (
            "real rows along " + ("the axis" if isinstance(rules.dim, Proxy) else f"axis {rules.dim}"),
            has_axis,
        )


def masks(emit: Emitter, tensor: Any, rules: Rules, known: torch.dtype | None) -> Iterator[Demand]:
    tensor = tensor.detach()
    if rules.finite:
        yield "finite values", tensor.isfinite()
    floating = tensor.is_floating_point()
    values = tensor.to(emit.choose(floating, tensor.dtype, torch.int64))
    for name, (words, compare, whole, direction) in _LIMITS.items():
        bound = getattr(rules, name)
        if _is_traced(bound) or (bound is not None and _is_traced(rules.atol)):
            yield f"values {words} the bound", _within(emit, values, compare, bound, direction, rules.atol)
        elif bound is not None:
            slack = direction * (rules.atol or 0)
            expected = f"values {words} {_mapped(bound, lambda part: part)}"[:120]
            if (
                known is not None
                and not isinstance(bound, tuple)
                and abs(bound + slack) <= torch.finfo(known).max
            ):
                yield (
                    expected,
                    compare(tensor, torch.tensor(float(bound + slack), dtype=known, device="cpu").item()),
                )
                continue
            limit = emit.choose(
                floating,
                _rounded(emit, _mapped(bound, lambda part, slack=slack: float(part + slack)), values),
                emit.constant(_mapped(bound, _whole(whole, slack)), torch.int64),
            )
            yield expected, _compared(compare, values, limit)
    for words, members in (("among", rules.one_of), ("other than", rules.none_of)):
        if members is not None:
            found = _among(emit, values, floating, members)
            yield f"values {words} {list(members)}"[:120], found if words == "among" else ~found
    if rules.one_hot or rules.probabilities:
        yield from _rows(emit, tensor, rules)


def _is_traced(option: object) -> bool:
    return isinstance(option, Proxy)


def _mapped(bound: Bound, convert: Callable[..., Any]) -> Any:
    return [_mapped(part, convert) for part in bound] if isinstance(bound, tuple) else convert(bound)


def _whole(whole: Callable[[float], int], slack: float) -> Callable[[float], int]:
    # TorchScript cannot read the literal for the least int64.
    return lambda part: whole(min(max(part + slack, _INT64.min + 1), _INT64.max))


def _rounded(emit: Emitter, numbers: Any, like: Any) -> Any:
    """The numbers as the dtype of `like` would store them, but for those that would overflow."""
    exact = emit.constant(numbers, torch.float64)
    stored = exact.to(like.dtype).double()
    return exact.where(stored.isinf(), stored)


def _compared(compare: Callable[[Any, Any], Any], values: Any, limit: Any) -> Any:
    return compare(values.to(limit.dtype), limit.to(values.device))


def _within(
    emit: Emitter, values: Any, compare: Callable[[Any, Any], Any], bound: Any, direction: int, atol: Any
) -> Any:
    if isinstance(bound, tuple):
        bound = emit.constant(_mapped(bound, float), torch.float64).to(values.device)
    exact = values.to(emit.choose(values.is_floating_point(), values.dtype, torch.float64))
    if _is_traced(atol) or atol:
        return compare(exact, bound + direction * atol)
    # Beside a fractional bound, torch would round integers to float32.
    fractional = (values.new_zeros([]) + bound).is_floating_point()
    return compare(values.to(emit.choose(fractional, exact.dtype, values.dtype)), bound)


def _among(emit: Emitter, values: Any, floating: Any, members: tuple[float, ...]) -> Any:
    whole = [int(member) for member in members if abs(member) <= _INT64.max and member == int(member)]
    listed = emit.choose(
        floating,
        _rounded(emit, [0.0, *map(float, members)], values),  # TorchScript cannot type an empty list
        emit.constant([0, *whole], torch.int64),
    )
    return _compared(lambda left, right: emit.call(torch.isin, left, right), values, listed[1:])


def _rows(emit: Emitter, tensor: Any, rules: Rules) -> Iterator[Demand]:
    atol: Any = rules.atol
    if atol is None:
        atol = 1e-5
        for coarse in (torch.float16, torch.bfloat16):
            atol = emit.choose(tensor.dtype == coarse, 2 * torch.finfo(coarse).eps, atol)
    values = tensor.to(emit.choose(tensor.dtype == torch.float64, torch.float64, torch.float32))
    if rules.one_hot:
        hot = (values - 1).abs() <= atol
        yield "one-hot rows of zeros and ones", hot | (values.abs() <= atol)
        yield "one-hot rows with a single 1", hot.sum(rules.dim) == 1
    if rules.probabilities:
        yield "probabilities of at least 0", values >= 0
        yield "probabilities that sum to 1", (values.sum(rules.dim) - 1).abs() <= atol
