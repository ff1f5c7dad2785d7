"""Reads a tensor's values for a guard: now, or through an operator when a graph is being captured."""

import math
import string
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tensorlike._base import operators
from tensorlike._base.errors import GuardError
from tensorlike._base.level import VALUES, is_enforced
from tensorlike._base.origin import Origin, StoredOrigin
from tensorlike._base.symbolic import is_dynamic
from tensorlike._spec.arrays import as_tensor, describe, is_captured, readable, summary
from tensorlike._spec.rules import first_places, violation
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
    # Counted from the end, an axis keeps its number when vmap adds one in front.
    constants = (spec.text, dim - tensor.ndim if dim >= 0 else dim, tuple(origin), assumed)
    values: list[object] = [readable(tensor), *([] if size is None else [size])]
    if is_captured(tensor):
        operators.call("check_values", values, constants)
    else:
        _check_values(values, *constants)


def check_all(
    condition: Tensor, template: str, values: Sequence[object], origin: Origin, assumed: bool
) -> None:
    """Raises unless every element of `condition` is true."""
    constants = (template, tuple(origin), assumed)
    if is_captured(condition):
        operators.call("check_all", [_operand(value) for value in (condition, *values)], constants)
    else:
        _check_all([readable(condition), *values], *constants)


def _operand(value: object) -> object:
    """What an operator can carry of a value for a message."""
    if isinstance(value, Tensor) or (is_dynamo_compiling() and describe(value) is not None):
        return readable(as_tensor(value))
    is_huge = isinstance(value, int) and not is_dynamic(value) and not -(2**63) <= value < 2**63
    return f"{value}" if is_huge else value


def _check_values(values: list[object], spec: str, dim: int, origin: StoredOrigin, assumed: bool) -> None:
    tensor, rules = cast(Tensor, values[0]), parsed_spec(spec).rules
    if rules is not None and not tensor.is_meta and is_enforced(assumed, VALUES):
        index = max(0, math.ceil(cast(float, values[1]))) if len(values) > 1 else rules.index
        found = violation(tensor, rules._replace(dim=dim, index=index))
        if found is not None:
            error = Origin.of(origin).failure(found[0], assumed)
            if isinstance(error, GuardError):
                error._bad_elements = found[1]
            raise error


def _check_all(values: list[object], template: str, origin: StoredOrigin, assumed: bool) -> None:
    condition, shown = cast(Tensor, values[0]), values[1:]
    if condition.is_meta or not is_enforced(assumed, VALUES) or condition.all():
        return
    problem = filled(template, shown)
    if condition.numel() > 1:
        count, places = first_places(~condition.bool())
        first = ", ".join(str(list(place)) for place in places)
        problem += f"\n  false at {count} of {condition.numel()} elements, first at {first}"
    raise Origin.of(origin).failure(problem, assumed)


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


operators.define("check_values", _check_values, reads_values=True)
operators.define("check_all", _check_all, reads_values=True)
