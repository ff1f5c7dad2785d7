"""Reads a tensor's values for a guard: now, or through an operator when a graph is being captured."""

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from tensorlike._base import operators
from tensorlike._base.deferring import defer, is_deferring, may_defer
from tensorlike._base.errors import GuardError
from tensorlike._base.level import VALUES, is_enforced
from tensorlike._base.origin import Origin, StoredOrigin
from tensorlike._base.symbolic import is_dynamic
from tensorlike._base.torch_private import dispatch_modes, is_transformed
from tensorlike._match.fused import is_fusable, surely_fits
from tensorlike._spec.arrays import as_tensor, describe, is_captured, readable, summary
from tensorlike._spec.dtypes import TORCH_NAMES
from tensorlike._spec.rules import Limits, Rules, first_places, measures, measures_fit, violation
from tensorlike._spec.spec import ParsedSpec, parsed_spec

CHECK_FAILED = "check failed"  # how the words of a `check` without a template begin
_FEW_ELEMENTS = 8


def _brief(value: object) -> object:
    """An array's dtype and shape, with its elements or their range. Anything else stays as it is."""
    found = describe(value)
    if found is None:
        return value
    tensor, text = readable(as_tensor(value)).detach(), summary(found.dtype, found.shape)
    if tensor.is_meta or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_complex():
        return text
    if tensor.numel() <= _FEW_ELEMENTS:
        return f"{text} = [{', '.join([f'{number:g}' for number in tensor.flatten().tolist()])}]"
    return f"{text}, from {tensor.double().min():g} to {tensor.double().max():g}"


_CONVERSIONS: dict[str, Callable[..., object]] = {"tuple": tuple, "list": list, "brief": _brief}


def check_values(
    tensor: Tensor, spec: ParsedSpec, origin: Origin, assumed: bool, size: object = None
) -> None:
    """Raises unless the value rules of `spec` hold. `size` is what the names in its `index` come to."""
    assert spec.rules is not None
    dim = spec.rules.dim
    if not spec.rules.fits_rank(tensor.ndim):
        raise origin.failure(f"expected rows along axis {dim}, got a tensor of rank {tensor.ndim}", assumed)
    constants = operator_constants(spec, tensor.ndim, origin, assumed)
    values: list[object] = [readable(tensor), *([] if size is None else [size])]
    if is_captured(tensor):
        record_values_check(values, constants)
    else:
        _check_values(values, *constants)


def operator_constants(
    spec: ParsedSpec, rank: int, origin: Origin, assumed: bool
) -> tuple[str, int, StoredOrigin, bool]:
    """Counted from the end, an axis keeps its number when vmap adds one in front."""
    assert spec.rules is not None
    return spec.text, spec.rules.dim - rank if spec.rules.dim >= 0 else spec.rules.dim, tuple(origin), assumed


def check_all(
    condition: Tensor, template: str, values: Sequence[object], origin: Origin, assumed: bool
) -> None:
    """Raises unless every element of `condition` is true."""
    constants = (template, tuple(origin), assumed)
    if is_captured(condition):
        operands = [_operand(value) for value in (condition, *values)]
        _record("check_all", condition.all() if is_fusable(condition) else None, operands, constants)
    else:
        _check_all([readable(condition), *values], *constants)


def record_values_check(values: list[Any], constants: tuple[Any, ...]) -> None:
    """For a tensor, with the size of its `index` if that has names, and its `operator_constants`."""
    verdict = surely_fits(constants[0], constants[1], *values) if is_fusable(values[0]) else None
    _record("check_values", verdict, values, constants)


def _record(name: str, verdict: Tensor | None, values: list[object], constants: tuple[object, ...]) -> None:
    if verdict is None:
        operators.call(name, values, constants)
    else:
        operators.call("check_in_doubt", [verdict, *values], (name, *constants))


def _operand(value: object) -> object:
    """What an operator can carry of a value for a message."""
    if isinstance(value, Tensor) or (is_dynamo_compiling() and describe(value) is not None):
        return readable(as_tensor(value))
    is_huge = isinstance(value, int) and not is_dynamic(value) and not -(2**63) <= value < 2**63
    return f"{value}" if is_huge else value


def _check_values(values: list[object], spec: str, dim: int, origin: StoredOrigin, assumed: bool) -> None:
    tensor: Any = values[0]
    rules = _rules_of(spec, dim, *values[1:])
    if rules is None or tensor.is_meta or not is_enforced(assumed, VALUES):
        return
    if is_deferring() and may_defer(Origin.of(origin), assumed):
        numbers, limits = measures(tensor, rules)
        defer(numbers, functools.partial(_late_problem, spec, limits, tensor.dtype), Origin.of(origin))
    elif (found := violation(tensor, rules)) is not None:
        error = Origin.of(origin).failure(found[0], assumed)
        if isinstance(error, GuardError):
            error._bad_elements = found[1]
        raise error


@functools.lru_cache(maxsize=1024)
def _rules_of(spec: str, dim: int, size: float | None = None) -> Rules | None:
    """The same object each time, by which its plan is found."""
    rules = parsed_spec(spec).rules
    return rules and rules._replace(dim=dim, index=rules.index if size is None else max(0, math.ceil(size)))


def _late_problem(spec: str, limits: Limits, dtype: torch.dtype, numbers: list[float]) -> str | None:
    if measures_fit(numbers, limits):
        return None
    has_range = limits is not None and dtype != torch.uint64  # whose extremes are shifted
    found = f", got values from {numbers[0]:.8g} to {numbers[1]:.8g}" if has_range else ""
    return f"expected {spec[:200]}{found}"


def _check_all(values: list[object], template: str, origin: StoredOrigin, assumed: bool) -> None:
    condition, shown = cast(Tensor, values[0]), values[1:]
    if condition.is_meta or not is_enforced(assumed, VALUES):
        return
    if may_defer(Origin.of(origin), assumed):
        kept = [_kept(value) for value in shown]
        verdict = condition.all().reshape(1)
        defer(verdict, lambda read: None if read[0] else filled(template, kept), Origin.of(origin))
        return
    if condition.all():
        return
    problem = filled(template, shown)
    if condition.numel() > 1:
        count, places = first_places(~condition.bool())
        first = ", ".join(str(list(place)) for place in places)
        problem += f"\n  false at {count} of {condition.numel()} elements, first at {first}"
    raise Origin.of(origin).failure(problem, assumed)


def _kept(value: object) -> object:
    """What a message can still show of a value after that has changed, without holding much memory."""
    if not isinstance(value, Tensor):
        return value
    is_small = value.numel() <= _FEW_ELEMENTS
    return value.detach().clone() if is_small else summary(TORCH_NAMES[value.dtype], value.shape)


class _Formatter(string.Formatter):
    """Adds `{:tuple}` and `{:list}`, since `tuple(x.shape)` would stop the stock tracer; and `{:brief}`."""

    def format_field(self, value: object, format_spec: str) -> str:
        convert = _CONVERSIONS.get(format_spec)
        return format(value, format_spec) if convert is None else str(convert(value))


def filled(template: str, values: Sequence[object]) -> str:
    """The message of a failed `check`. With no values the template is plain text, braces and all."""
    if not values:
        return template
    try:
        converts = any([f":{name}}}" in template for name in _CONVERSIONS])  # dynamo runs no Formatter
        return _Formatter().format(template, *values) if converts else template.format(*values)
    except (AttributeError, LookupError, TypeError, ValueError):  # a bad template must not hide the failure
        return f"{template} (with {', '.join([f'{value}' for value in values])})"


def _check_in_doubt(values: list[object], name: str, *constants: Any) -> None:
    """Runs one of the other two operators, unless compiled code has found that it would pass."""
    if is_deferring() or not cast(Tensor, values[0]).all():
        (_check_all if name == "check_all" else _check_values)(values[1:], *constants)


def _only_in_doubt(operator: Callable[..., None]) -> Callable[..., None]:
    """Spares a tensor that has passed the call of the operator, unless some tool is watching the calls."""

    def call(tensors: list[Tensor], sizes: list[int], text: str) -> None:
        verdict = tensors[0]
        is_watched = has_torch_function_unary(verdict) or dispatch_modes() or is_transformed()
        passed: object = type(verdict) is Tensor and not (is_watched or is_deferring()) and verdict.tolist()
        if passed is not True:  # under vmap it is a list
            operator(tensors, sizes, text)

    return call


operators.define("check_in_doubt", _check_in_doubt, reads_values=True, shortcut=_only_in_doubt)
operators.define("check_values", _check_values, reads_values=True)
operators.define("check_all", _check_all, reads_values=True)
