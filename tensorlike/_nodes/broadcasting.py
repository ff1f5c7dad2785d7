"""The node target of `strict_broadcasting`. Its name and arguments are a stored format."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from tensorlike._base import operators
from tensorlike._base.level import is_enforced
from tensorlike._base.origin import Origin, StoredOrigin
from tensorlike._base.stored import stored_in
from tensorlike._base.symbolic import confirmed
from tensorlike._base.targets import NodeTarget, recorded
from tensorlike._base.torch_private import is_recording_operators
from tensorlike._base.types import Size
from tensorlike._match.aten import keep_inputs_alike
from tensorlike._match.matcher import value_text
from tensorlike._spec.arrays import sizes_text
from tensorlike._spec.broadcasting import INDEXING, expanded_pair

_ADVICE = "if that is meant, give both the same rank, as in a[:, None] and b[None, :]"


@stored_in("tensorlike._nodes")
@NodeTarget("metadata")
def broadcasts(
    operands: tuple[object, ...], operation: str, origin: StoredOrigin, assumed: bool = False
) -> None:
    """Raises if `operation` would expand two tensors of different ranks. Other operands do not count."""
    if recorded(broadcasts, (operands, operation), origin, assumed) or not is_enforced(assumed):
        return
    _check(operands, operation, origin, assumed)
    if is_dynamo_compiling() or is_exporting():
        keep_inputs_alike(Origin.of(origin), "strict_broadcasting", assumed)
    elif is_recording_operators():  # make_fx and jit.trace forget the sizes that were compared
        tensors = [each for each in operands if isinstance(each, Tensor)]
        operators.call("check_broadcasting", tensors, (operation, tuple(origin), assumed))


def _check(operands: Sequence[object], operation: str, origin: StoredOrigin, assumed: bool) -> None:
    problem = expansion(operands, operation) if is_enforced(assumed) else None
    if problem is not None:
        raise Origin.of(origin).failure(problem, assumed)


def expansion(operands: Sequence[object], operation: str) -> str | None:
    """Words for what is wrong with these operands, if anything."""
    tensors = [each for each in operands if isinstance(each, Tensor) and not each.is_nested]
    if operation == INDEXING:  # a mask stands for as many indices as it has Trues
        tensors = [each for each in tensors if each.dtype not in (torch.bool, torch.uint8)]
    pair = expanded_pair([each.shape for each in tensors], _equals)
    if pair is None:
        return None
    first, second = tensors[pair[0]], tensors[pair[1]]
    rank = max(first.ndim, second.ndim)
    padded = [(1,) * (rank - each.ndim) + tuple(each.shape) for each in (first, second)]
    sizes = list(zip(padded[0], padded[1], strict=True))
    if any([not (_equals(a, 1) or _equals(b, 1) or confirmed(a == b)) for a, b in sizes]):
        return None  # they do not broadcast, as torch is about to say
    result = sizes_text([b if _equals(a, 1) else a for a, b in sizes])
    return f"{operation} expands both {value_text(first)} and {value_text(second)}, to {result}\n  {_ADVICE}"


def _equals(size: Size, number: int) -> bool:
    return confirmed(size == number)


operators.define("check_broadcasting", _check, reads_values=False)
