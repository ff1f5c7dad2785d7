"""`strict_broadcasting` as straight-line code: an operand is expanded if the result has more elements."""

import itertools

import torch

from fx_passes._lowering.checks.specs import ValueCheck
from fx_passes._lowering.emitter import Emitter
from fx_passes._lowering.proxy import Condition, Proxy
from tensorlike._internal import INDEXING


def check_broadcasting(check: ValueCheck, operands: list[Proxy], operation: str) -> None:
    emit = check.emit
    tensors = [emit.tensor_or_scalar(operand) for operand in operands]
    for tensor in tensors:
        emit.pin(tensor, rank=True)
    if operation == INDEXING:
        tensors = [_unless_a_mask(emit, tensor) for tensor in tensors]
    message = check.message(f"{operation} expands both of two operands whose ranks differ")
    has_whole = len(tensors) > 2 and _one_is_whole(emit, tensors)
    for first, second in itertools.combinations(tensors, 2):
        fits = emit.any_of(has_whole, _one_is_whole(emit, [first, second]))
        emit.require(emit.choose(first.dim() == second.dim(), True, fits), message)


def _one_is_whole(emit: Emitter, tensors: list[Proxy]) -> Condition:
    # Detached, or export would give the model the results in place of the operands that it gets back.
    count = emit.call(torch.broadcast_tensors, *(tensor.detach() for tensor in tensors))[0].numel()
    return emit.any_of(*(tensor.numel() >= count for tensor in tensors))


def _unless_a_mask(emit: Emitter, index: Proxy) -> Proxy:
    is_mask = emit.any_of(index.dtype == torch.bool, index.dtype == torch.uint8)
    return emit.choose(is_mask, emit.call(torch.zeros, []), index)
