"""Keeps metadata guards in graphs of ATen operators, which take their example's metadata for granted.

`torch.compile` needs none of this: it recompiles, and so runs the guard again, when metadata changes.
"""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from tensorlike._base import operators
from tensorlike._base.level import OFF, current_level
from tensorlike._base.origin import Origin
from tensorlike._base.symbolic import is_jit_size
from tensorlike._base.torch_private import (
    assert_metadata,
    assert_rank_and_dtype,
    captured_inputs,
    compile_time,
    is_fake,
    is_jit_tracing,
    is_recording_operators,
    jit_trace_inputs,
)
from tensorlike._match.matcher import HISTORY, Scope, match_value, with_sizes
from tensorlike._spec.reading import is_distributed
from tensorlike._spec.spec import ParsedSpec, Spec, parsed_spec

_KEPT_ALIKE = "tensorlike_kept_alike"


def keep_in_graph(value: Any, spec: ParsedSpec, scope: Scope, origin: Origin, assumed: bool) -> Scope:
    """Records that `value` met `spec`, if such a graph is being built. Returns the scope to go on with."""
    if not (is_exporting() if is_dynamo_compiling() else is_recording_operators()):
        return scope
    plain = isinstance(value, torch.Tensor) and not is_distributed(value)
    if (
        not plain
        or value.is_nested
        or value.layout != torch.strided
        or (current_level() == OFF and not assumed)
    ):
        return scope
    if is_exporting():
        # Export checks the sizes of its inputs itself. Its programs get torch's operators only.
        stated = (spec.says_shape(), len(spec.dtypes) > 0, spec.device is not None)
        if any(stated) or spec.rules is None:  # at least it must be a tensor
            assert_metadata(value, *stated)
        return scope
    # make_fx and AOTAutograd forget each size that a model or a guard fixes, so run the matcher again,
    # on this tensor and on those that bound its names.
    given = {name: binding[0] for name, binding in scope.items() if binding[1] is None and name != HISTORY}
    steps = (*scope.get(HISTORY, ((),))[0], (value, given, (spec.text, tuple(given), tuple(origin), assumed)))
    operands = [part for tensor, sizes, _ in steps for part in (tensor, *map(_operand, sizes.values()))]
    operators.call("check_metadata", operands, tuple(constants for _, _, constants in steps))
    return {**scope, HISTORY: (steps, None, None, None)}


def keep_inputs_alike(origin: Origin, template: str, assumed: bool) -> None:
    """For a `check` whose condition reached us as a plain bool, because the tool made a constant of it.

    It holds for each call whose inputs are like the example in all that the tool took as constant.
    """
    if is_dynamo_compiling():
        if is_exporting():
            _keep_alike_in_strict_export()
    elif is_recording_operators():
        words = f"the check {template!r} was decided for the example; capture again for this input"
        where = origin._replace(message=words, error=None)
        if not is_jit_tracing():
            _keep_alike(False, None if is_exporting() else where, assumed)
        for index, tensor in enumerate(jit_trace_inputs() if is_jit_tracing() else ()):
            operators.call("check_metadata", [tensor], _like(tensor, where.named(f"input {index}"), assumed))


@compile_time()
def _keep_alike_in_strict_export() -> None:
    _keep_alike(True, None, assumed=False)


def _keep_alike(by_dynamo: bool, origin: Origin | None, assumed: bool) -> None:
    """With no `origin` it uses torch's own assertion, for export, which checks the sizes itself."""
    inputs, key = captured_inputs(by_dynamo)
    for proxy in inputs:
        node = proxy.node
        example: Any = node.meta.get(key)
        is_plain = isinstance(example, torch.Tensor) and is_fake(example) and example.layout == torch.strided
        if is_plain and not node.meta.get(_KEPT_ALIKE) and not node.name.startswith("tangents"):
            node.meta[_KEPT_ALIKE] = True
            if origin is None:
                assert_rank_and_dtype(proxy, example, key)
            else:
                kept = operators.call_on_node("check_metadata", proxy, _like(example, origin, assumed))
                kept.node.meta[key] = None


def _like(example: torch.Tensor, origin: Origin, assumed: bool) -> tuple[Any, ...]:
    spec = Spec([size if type(size) is int else None for size in example.shape], dtype=example.dtype)
    return ((str(spec), (), tuple(origin), assumed),)


def _operand(size: Any) -> Any:
    return torch.Size(size) if isinstance(size, tuple) and not any(map(is_jit_size, size)) else size


def _check_metadata(values: list[Any], *steps: list[Any]) -> None:
    operands = iter(values)
    scope: Scope = {}
    for text, names, origin, assumed in steps:
        tensor = next(operands)
        scope = with_sizes(scope, {name: next(operands) for name in names})
        scope = match_value(tensor, parsed_spec(text)._replace(rules=None), scope, Origin(*origin), assumed)


operators.define("check_metadata", _check_metadata, reads_values=False)
