"""Keeps metadata guards in graphs of ATen operators, which take their example's metadata for granted.

`torch.compile` needs none of this: it recompiles, and so runs the guard again, when metadata changes.
"""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from tensorlike import _operators
from tensorlike._level import OFF, current_level
from tensorlike._match import HISTORY, Scope, match_value, with_sizes
from tensorlike._origin import Origin
from tensorlike._spec import Statement, statement
from tensorlike._torch_private import assert_metadata, is_recording_operators
from tensorlike._values import is_distributed


def keep_in_graph(value: Any, spec: Statement, scope: Scope, origin: Origin, assumed: bool) -> Scope:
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
        if any(stated):
            assert_metadata(value, *stated)
        return scope
    # make_fx and AOTAutograd forget each size that a model or a guard fixes, so run the matcher again,
    # on this tensor and on those that bound its names.
    given = {name: binding[0] for name, binding in scope.items() if binding[1] is None and name != HISTORY}
    steps = (*scope.get(HISTORY, ((),))[0], (value, given, (spec.text, tuple(given), tuple(origin), assumed)))
    operands = [part for tensor, sizes, _ in steps for part in (tensor, *map(_operand, sizes.values()))]
    _operators.call("check_metadata", operands, tuple(constants for _, _, constants in steps))
    return {**scope, HISTORY: (steps, None, None, None)}


def _operand(size: Any) -> Any:
    return torch.Size(size) if isinstance(size, tuple) else size


def _check_metadata(values: list[Any], *steps: list[Any]) -> None:
    operands = iter(values)
    scope: Scope = {}
    for text, names, origin, assumed in steps:
        tensor = next(operands)
        scope = with_sizes(scope, {name: next(operands) for name in names})
        scope = match_value(tensor, statement(text)._replace(rules=None), scope, Origin(*origin), assumed)


_operators.define("check_metadata", _check_metadata, reads_values=False)
