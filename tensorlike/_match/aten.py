"""Keeps metadata guards in graphs of ATen operators, which take their example's metadata for granted.

`torch.compile` needs none of this: it recompiles, and so runs the guard again, when metadata changes.
"""

from typing import NamedTuple, TypeAlias, cast

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from tensorlike._base import operators
from tensorlike._base.level import is_enforced
from tensorlike._base.origin import Origin, StoredOrigin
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
from tensorlike._base.types import Sizes
from tensorlike._match.gradients import keep_gradient_check
from tensorlike._match.matcher import Binding, Scope, match_value, with_sizes
from tensorlike._spec.arrays import is_distributed
from tensorlike._spec.spec import ParsedSpec, Spec, parsed_spec

_KEPT_ALIKE = "tensorlike_kept_alike"
# What the operator is told of one check: the Spec, the names of the given sizes, the origin, and `assumed`.
_Constants: TypeAlias = tuple[str, tuple[str, ...], StoredOrigin, bool]


class _Check(NamedTuple):
    operands: list[object]  # the tensor and the given sizes
    constants: _Constants


class _RecordedScope(dict[str, Binding]):
    """A scope while make_fx is recording, with the checks that led to it."""

    def __init__(self, scope: Scope, history: list[_Check]) -> None:
        super().__init__(scope)
        self.history = history

    def copy(self) -> "_RecordedScope":
        return _RecordedScope(self, self.history)


def keep_in_graph(value: object, spec: ParsedSpec, scope: Scope, origin: Origin, assumed: bool) -> Scope:
    """Records that `value` met `spec`, if such a graph is being built. Returns the scope to go on with."""
    if not (is_exporting() if is_dynamo_compiling() else is_recording_operators()):
        return scope
    if not isinstance(value, torch.Tensor) or is_distributed(value):
        return scope
    if value.is_nested or value.layout != torch.strided or not is_enforced(assumed):
        return scope
    if spec.requires_grad is not None:
        keep_gradient_check(value, spec.requires_grad, origin, assumed)
    if is_exporting():
        # Export checks the sizes of its inputs itself. Its programs get torch's operators only.
        stated = (spec.says_shape(), len(spec.dtypes) > 0, spec.device is not None)
        if any(stated) or spec.rules is None:  # at least it must be a tensor
            assert_metadata(value, *stated)
        return scope
    # make_fx and AOTAutograd forget each size that a model or a guard fixes, so run the matcher again,
    # on this tensor and on those that bound its names.
    given = {name: _operand(binding[0]) for name, binding in scope.items() if binding[1] is None}
    check = _Check([value, *given.values()], (spec.text, tuple(given), tuple(origin), assumed))
    history = [*scope.history, check] if isinstance(scope, _RecordedScope) else [check]
    operands = [operand for each in history for operand in each.operands]
    operators.call("check_metadata", operands, tuple(each.constants for each in history))
    return _RecordedScope(scope, history)


def keep_inputs_alike(origin: Origin, template: str, assumed: bool) -> None:
    """Makes a captured graph reject inputs unlike the example, for a `check` that became a constant.

    The check holds for each call whose inputs are like the example in all that the tool took as constant.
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
    """Guards each input. With no `origin` it uses ATen's assertion, as export checks sizes itself."""
    inputs, key = captured_inputs(by_dynamo)
    for proxy in inputs:
        node = proxy.node
        example = node.meta.get(key)
        if not (isinstance(example, torch.Tensor) and is_fake(example) and example.layout == torch.strided):
            continue
        if not node.meta.get(_KEPT_ALIKE) and not node.name.startswith("tangents"):
            node.meta[_KEPT_ALIKE] = True
            if origin is None:
                assert_rank_and_dtype(proxy, example, key)
            else:
                kept = operators.call_on_node("check_metadata", proxy, _like(example, origin, assumed))
                kept.node.meta[key] = None


def _like(example: torch.Tensor, origin: Origin, assumed: bool) -> tuple[_Constants]:
    spec = Spec([size if type(size) is int else None for size in example.shape], dtype=example.dtype)
    return ((str(spec), (), tuple(origin), assumed),)


def _operand(size: Sizes) -> object:
    is_shape = isinstance(size, tuple) and not any(map(is_jit_size, size))
    return torch.Size(cast("tuple[int, ...]", size)) if is_shape else size


def _check_metadata(values: list[object], *checks: _Constants) -> None:
    operands = iter(values)
    scope: Scope = {}
    for text, names, origin, assumed in checks:
        tensor = next(operands)
        scope = with_sizes(scope, {name: next(operands) for name in names})
        metadata = parsed_spec(text)._replace(rules=None, requires_grad=None)
        scope = match_value(tensor, metadata, scope, Origin.of(origin), assumed)


operators.define("check_metadata", _check_metadata, reads_values=False)
