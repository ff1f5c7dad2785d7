"""Getting at a tensor's values, wherever and however they are stored."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tensorlike._base.errors import SpecError
from tensorlike._base.torch_private import is_fake, is_intercepted, is_jit_tracing


def is_captured(tensor: Tensor) -> bool:
    """Whether only an operator can read the values, because a graph or a transform stands in between."""
    return is_dynamo_compiling() or is_intercepted() or is_fake(tensor) or is_jit_tracing()


def is_distributed(tensor: Tensor) -> bool:
    distributed = sys.modules.get("torch.distributed.tensor")
    return distributed is not None and isinstance(tensor, distributed.DTensor)


def readable(tensor: Tensor) -> Tensor:
    """A dense tensor of all the values."""
    if tensor.is_nested or tensor.layout != torch.strided:
        kind, remedy = ("nested", "each of .unbind()") if tensor.is_nested else ("sparse", ".to_dense()")
        raise SpecError(f"value guards cannot read a {kind} tensor; check {remedy} or its .values()")
    if is_distributed(tensor):
        sharded: Any = tensor.detach()
        tensor = sharded.full_tensor()  # every process must reach the same verdict
    return tensor.dequantize() if tensor.is_quantized else tensor
