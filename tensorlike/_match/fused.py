"""The rules about values as tensor operations, which `torch.compile` fuses with the model's own.

Like the other fast paths they answer only "surely fine", and leave each other tensor to the matcher.
"""

import math
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from tensorlike._base.symbolic import confirmed, is_dynamic, specialized
from tensorlike._base.torch_private import compile_time
from tensorlike._spec.bounds import End, limit_tensors
from tensorlike._spec.dtypes import torch_dtypes
from tensorlike._spec.extremes import REDUCIBLE, without_repeats
from tensorlike._spec.precision import Precision
from tensorlike._spec.rules import Rules
from tensorlike._spec.spec import parsed_spec

_WIDE_FLOATS: frozenset[torch.dtype] = torch_dtypes(("f32", "f64"))
_MOST_EDGES = 256  # each becomes a constant of the graph


class _Plan(NamedTuple):
    """Its edges are values of the tensor's dtype, so they also hold where a compiler puts off rounding."""

    low: float | None = None
    high: float | None = None
    nests: tuple[tuple[bool, tuple[int, ...], tuple[float, ...]], ...] = ()  # is it low, its shape, its edges
    mask: bool = False
    one_hot: bool = False
    sum_slack: float | None = None
    log_sum_slack: float | None = None


def is_fusable(tensor: Tensor) -> bool:
    """Reading a verdict would stall any other device, and an exported program keeps the stored operators."""
    return is_dynamo_compiling() and _is_plain(type(tensor)) and tensor.device.type == "cpu"


@compile_time()
def _is_plain(kind: type[object]) -> bool:
    return kind in (Tensor, torch.nn.Parameter) and not is_exporting()


def surely_fits(spec: str, dim: int, tensor: Tensor, size: object = None) -> Tensor | None:
    """One bool that is True only if the rules hold; None for rules that have no such form."""
    if not confirmed(tensor.numel() > 0) or not (size is None or isinstance(size, int)):
        return None
    fixed = tuple([None if is_dynamic(length) else cast(int, specialized(length)) for length in tensor.shape])
    plan = _plan(spec, dim, tensor.dtype, fixed)
    if plan is None:
        return None
    tensor = tensor.detach()
    parts: list[Tensor] = []
    if plan.low is not None or plan.high is not None:
        least, most = torch.aminmax(tensor)  # NaN reaches both
        parts += [] if plan.low is None else [least >= plan.low]
        parts += [] if plan.high is None else [most <= plan.high]
        parts += [] if size is None else [most.long() < size]
    for is_low, shape, numbers in plan.nests:
        edges = torch.tensor(numbers, dtype=tensor.dtype, device="cpu").view(shape)
        parts.append((tensor >= edges if is_low else tensor <= edges).all())
    if plan.mask:
        parts.append(tensor.any(dim).all())
    if plan.one_hot:
        hot = tensor == 1
        parts += [(hot | (tensor == 0)).all(), (hot.sum(dim) == 1).all()]
    if plan.sum_slack is not None:
        parts.append(((tensor.double().sum(dim) - 1).abs() <= plan.sum_slack).all())
    if plan.log_sum_slack is not None:
        parts.append(((tensor.exp().double().sum(dim) - 1).abs() <= plan.log_sum_slack).all())
    while len(parts) > 1:
        parts.append(parts.pop() & parts.pop())
    return parts[0] if parts else None


@compile_time()
def _plan(spec: str, dim: int, dtype: torch.dtype, shape: tuple[int | None, ...]) -> _Plan | None:
    rules = parsed_spec(spec).rules
    assert rules is not None
    if rules._replace(dim=-1) == Rules(mask=True):
        return _Plan(mask=True)
    if dtype not in REDUCIBLE or rules.one_of is not None or rules.none_of is not None:
        return None
    if rules.one_hot and (rules.atol or 0) >= 0.5:  # within which a 0 may count as a 1
        return None
    plan: _Plan | None = _Plan(one_hot=rules.one_hot)
    if rules.probabilities or rules.log_probabilities:
        plan = _with_sums(_Plan(one_hot=rules.one_hot), rules, dtype, shape[dim] or 0, dim == -1)
    ends = [(end, rules.atol) for end in rules.ends()]
    if rules.finite and dtype.is_floating_point:
        ends += [(End("low", torch.finfo(dtype).min), None), (End("high", torch.finfo(dtype).max), None)]
    if rules.probabilities or rules.index is not None:
        ends.append((End("low", 0), None))
    if isinstance(rules.index, int):
        ends.append((End("below", rules.index), None))
    for end, atol in ends:
        plan = plan and _with_end(plan, end, atol, dtype, shape)
    return plan


def _with_sums(plan: _Plan, rules: Rules, dtype: torch.dtype, length: int, is_last: bool) -> _Plan | None:
    """Half of the tolerance is left for the matcher's rounding, since it adds in another order."""

    def slack(floor: float) -> float:
        default = max(floor, Precision.of(dtype).sum_tolerance(length, is_last))
        return (default if rules.atol is None else rules.atol) / 2

    if dtype not in _WIDE_FLOATS or (rules.atol is not None and rules.atol < Precision.TIGHTEST):
        return None
    return plan._replace(
        sum_slack=slack(Precision.TIGHTEST) if rules.probabilities else None,
        log_sum_slack=slack(Precision.TIGHTEST_FOR_LOGS) if rules.log_probabilities else None,
    )


def _with_end(
    plan: _Plan, end: End, atol: float | None, dtype: torch.dtype, shape: tuple[int | None, ...]
) -> _Plan | None:
    limits, possible = limit_tensors(end, dtype, atol)
    sizes = zip(reversed(limits.shape), reversed(shape), strict=False)
    if possible is not None or limits.ndim > len(shape) or any(size not in (1, its) for size, its in sizes):
        return None
    edges = without_repeats(limits)
    if edges.numel() > _MOST_EDGES:
        return None
    if edges.numel() > 1:
        nest = (end.inward > 0, tuple(edges.shape), tuple(edges.flatten().tolist()))
        return plan._replace(nests=(*plan.nests, nest))
    if end.inward > 0:
        return plan._replace(low=max(edges.item(), -math.inf if plan.low is None else plan.low))
    return plan._replace(high=min(edges.item(), math.inf if plan.high is None else plan.high))
