"""Reads a tensor's values for a guard: now, or through an operator when a graph is being captured."""

import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.node import has_side_effect

from tensorlike._errors import SpecError
from tensorlike._level import VALUES, current_level
from tensorlike._origin import Origin, failure
from tensorlike._rules import first_places, violation
from tensorlike._spec import Statement, statement
from tensorlike._symbolic import specialized
from tensorlike._torch_private import compile_time, is_fake, is_intercepted


def check_values(tensor: Tensor, spec: Statement, origin: Origin, assumed: bool) -> None:
    """Raises unless the value rules of `spec` hold."""
    assert spec.rules is not None
    dim = spec.rules.dim
    if (spec.rules.one_hot or spec.rules.probabilities) and not -tensor.ndim <= dim < tensor.ndim:
        raise failure(origin, f"expected rows along axis {dim}, got a tensor of rank {tensor.ndim}", assumed)
    # Counted from the end, an axis keeps its number when vmap adds one in front.
    arguments = (
        _readable(tensor),
        spec.text,
        dim - tensor.ndim if dim >= 0 else dim,
        _encoded(*origin, assumed),
    )
    (torch.ops.tensorlike.check_values if _is_captured(tensor) else _check_values)(*arguments)


def check_all(condition: Tensor, template: str, values: Sequence[Any], origin: Origin, assumed: bool) -> None:
    """Raises unless every element of `condition` is true."""
    if not _is_captured(condition):
        _raise_unless_all(_readable(condition), template, values, origin, assumed)
        return
    # An operator takes tensors and sizes as operands; the rest of the values travel as text.
    tensors, sizes, layout = [], [], []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(_readable(value))
            layout.append(("tensor", None))
        elif isinstance(value, torch.Size):
            sizes.extend(value)
            layout.append(("shape", len(value)))
        elif isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
            sizes.append(value)
            layout.append(("size", None))
        else:
            constant = specialized(value) if isinstance(value, float) else f"{value}"
            layout.append(("constant", constant))
    text = _encoded(template, tuple(layout), *origin, assumed)
    torch.ops.tensorlike.check_all(_readable(condition), tensors, sizes, text)


def _is_captured(tensor: Tensor) -> bool:
    return is_dynamo_compiling() or is_intercepted() or is_fake(tensor)


def _readable(tensor: Tensor) -> Tensor:
    if tensor.is_nested or tensor.layout != torch.strided:
        kind, remedy = ("nested", "each of .unbind()") if tensor.is_nested else ("sparse", ".to_dense()")
        raise SpecError(f"value guards cannot read a {kind} tensor; check {remedy} or its .values()")
    tensor = tensor.detach()
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed is not None and isinstance(tensor, distributed.DTensor):
        whole: Tensor = tensor.full_tensor()  # every process must reach the same verdict
        return whole
    return tensor.dequantize() if tensor.is_quantized else tensor


@compile_time()
def _encoded(*parts: object) -> str:
    return json.dumps(parts)


def _check_values(tensor: Tensor, spec: str, dim: int, encoded: str) -> None:
    rules = statement(spec).rules
    if rules is None or tensor.is_meta:
        return
    *origin, assumed = json.loads(encoded)
    if assumed or current_level() >= VALUES:
        problem = violation(tensor, rules._replace(dim=dim))
        if problem is not None:
            raise failure(Origin(*origin), problem, assumed)


def _check_all(condition: Tensor, tensors: list[Tensor], sizes: list[int], encoded: str) -> None:
    template, layout, *origin, assumed = json.loads(encoded)
    next_tensor, next_size = iter(tensors).__next__, iter(sizes).__next__
    readers: dict[str, Callable[[Any], object]] = {
        "tensor": lambda _: next_tensor(),
        "size": lambda _: next_size(),
        "shape": lambda rank: torch.Size(next_size() for _ in range(rank)),
        "constant": lambda constant: constant,
    }
    if assumed or current_level() >= VALUES:
        values = [readers[kind](detail) for kind, detail in layout]
        _raise_unless_all(condition, template, values, Origin(*origin), assumed)


def _raise_unless_all(
    condition: Tensor, template: str, values: Sequence[Any], origin: Origin, assumed: bool
) -> None:
    if condition.is_meta or condition.all():
        return
    problem = filled(template, values)
    if condition.numel() > 1:
        count, places = first_places(condition.logical_not())
        first = ", ".join(str(list(place)) for place in places)
        problem += f"\n  false at {count} of {condition.numel()} elements, first at {first}"
    raise failure(origin, problem, assumed)


def filled(template: str, values: Sequence[Any]) -> str:
    """The message of a failed `check`. With no values the template is plain text, braces and all."""
    if not values:
        return template
    try:
        return template.format(*values)
    except (AttributeError, LookupError, TypeError, ValueError):  # a bad template must not hide the failure
        return f"{template} (with {', '.join([f'{value}' for value in values])})"


def _batch_first(tensor: Tensor, axis: int | None) -> Tensor:
    return tensor if axis is None else tensor.movedim(axis, 0)


def _check_values_batched(_: object, axes: tuple[Any, ...], tensor: Tensor, *rest: Any) -> tuple[None, None]:
    torch.ops.tensorlike.check_values(_batch_first(tensor, axes[0]), *rest)
    return None, None


def _check_all_batched(
    _: object, axes: tuple[Any, ...], condition: Tensor, tensors: list[Tensor], *rest: Any
) -> tuple[None, None]:
    moved = [_batch_first(tensor, axis) for tensor, axis in zip(tensors, axes[1], strict=True)]
    torch.ops.tensorlike.check_all(_batch_first(condition, axes[0]), moved, *rest)
    return None, None


# Exported programs store these operators' names and arguments.
_library = torch.library.Library("tensorlike", "DEF")


def _define(name: str, arguments: str, kernel: Callable[..., None], batched: Callable[..., Any]) -> None:
    _library.define(f"{name}({arguments}) -> ()", tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.impl(name, lambda *_: None, "Meta")
    torch.library.register_vmap(f"tensorlike::{name}", batched, lib=_library)
    packet = getattr(torch.ops.tensorlike, name)
    has_side_effect(packet)
    has_side_effect(packet.default)


_define("check_values", "Tensor tensor, str spec, int dim, str origin", _check_values, _check_values_batched)
_define(
    "check_all",
    "Tensor condition, Tensor[] tensors, SymInt[] sizes, str text",
    _check_all,
    _check_all_batched,
)
