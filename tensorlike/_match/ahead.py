"""Decides a guard on fixed sizes while dynamo compiles, without showing it the matcher.

On every call of compiled code, dynamo checks that each function and global which it has read is unchanged.
For the matcher that makes a hundred checks, which cost a small model a fifth of its time.
"""

from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_exporting

from tensorlike._base.errors import GuardError, SpecError
from tensorlike._base.level import VALUES, is_enforced
from tensorlike._base.origin import Origin
from tensorlike._base.torch_private import compile_time
from tensorlike._match.matcher import Scope, match_value
from tensorlike._match.values import operator_constants, record_values_check
from tensorlike._spec.spec import parsed_spec

_Metadata: TypeAlias = tuple[list[int], torch.dtype, torch.layout]
# The names afterwards; and for each value with rules, its position and the constants of the operator.
_Outcome: TypeAlias = tuple[tuple[Any, ...], tuple[tuple[int, tuple[object, ...]], ...]]


def match_ahead(values: tuple[Any, ...], clauses: tuple[Any, ...], assumed: bool) -> Scope | None:
    """The names that the values bind, if they surely fit. None leaves them to the matcher."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value  # dynamo has loaded it

    tensors = []
    for value in values:
        if not _is_plain(type(value)) or value.is_nested or value.is_quantized:
            return None
        for size in value.shape:
            if not has_static_value(size):
                return None
        tensors.append(([int(guard_scalar(size)) for size in value.shape], value.dtype, value.layout))
    outcome = _outcome(tensors, clauses, assumed)
    if outcome is None:
        return None
    for index, constants in outcome[1]:
        if is_enforced(assumed, VALUES):
            record_values_check([values[index]], constants)
    return {name: binding for name, binding in outcome[0]}  # noqa: C416  # `dict` would add checks


@compile_time()
def _is_plain(kind: type[object]) -> bool:
    return kind is Tensor and not is_exporting()


@compile_time()
def _outcome(tensors: list[_Metadata], clauses: tuple[Any, ...], assumed: bool) -> _Outcome | None:
    scope: Scope = {}
    reads = []
    for index, ((shape, dtype, layout), (pattern, *stored)) in enumerate(zip(tensors, clauses, strict=True)):
        if layout != torch.strided or not isinstance(pattern, str):
            return None
        spec, origin = parsed_spec(pattern), Origin.of(tuple(stored))
        if spec.device is not None or spec.requires_grad is not None or spec.index_axis() is not None:
            return None
        try:
            stand_in = torch.empty(shape, dtype=dtype, device="meta")
            scope = match_value(stand_in, spec._replace(rules=None), scope, Origin(origin.label), True)
        except (GuardError, SpecError):
            return None
        if spec.rules is not None:
            if not spec.rules.fits_rank(len(shape)):
                return None
            reads.append((index, operator_constants(spec, len(shape), origin, assumed)))
    return tuple(scope.items()), tuple(reads)
