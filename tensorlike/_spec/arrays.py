"""The metadata and the values of a tensor or an array, in one form for every array library."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from tensorlike._base.errors import SpecError
from tensorlike._base.torch_private import compile_time, is_fake, is_intercepted, is_jit_tracing
from tensorlike._base.types import Size
from tensorlike._spec.dtypes import TORCH_DTYPES, TORCH_NAMES, short_name
from tensorlike.adapters._base import TensorAdapter
from tensorlike.adapters._registry import adapter_for, adapter_for_type


class Description(NamedTuple):
    library: str
    shape: Sequence[Size] | None  # None where there is no such thing: a strided nested tensor
    dtype: str
    device: str


_short_name: Callable[[str], str] = functools.lru_cache(maxsize=128)(short_name)


def describe(value: object) -> Description | None:
    """The metadata of a tensor or array, without reading its data; None for anything else."""
    if isinstance(value, torch.Tensor):
        ragged = value.is_nested and value.layout == torch.strided
        shape = None if ragged else value.shape
        return Description("torch", shape, TORCH_NAMES[value.dtype], str(value.device))
    if is_dynamo_compiling():  # which turns NumPy's arrays into tensors, and knows no others
        found = describe(as_tensor(value)) if library_of(type(value)) == "numpy" else None
        return None if found is None else Description("numpy", *found[1:])
    adapter = adapter_for_type(type(value))
    if adapter is None:
        return None
    dtype, device = _short_name(adapter.dtype_name(value)), adapter.get_device(value) or "cpu"
    return Description(adapter.library_name, tuple(adapter.shape(value)), dtype, str(device))


@compile_time()
def library_of(array_type: type[object]) -> str | None:
    """The library whose arrays an annotation names; None if it names no array type."""
    if issubclass(array_type, torch.Tensor):
        return "torch"
    adapter = adapter_for_type(array_type)
    return None if adapter is None else adapter.library_name


def as_tensor(value: object) -> torch.Tensor:
    """A torch tensor with the values of something that `describe` knows, for the value rules to read."""
    if isinstance(value, torch.Tensor):
        return value
    return torch.as_tensor(value) if is_dynamo_compiling() else adapter_for(value).to_torch(value)


def is_captured(tensor: torch.Tensor) -> bool:
    """Whether only an operator can read the values, because a graph or a transform stands in between."""
    return is_dynamo_compiling() or is_intercepted() or is_fake(tensor) or is_jit_tracing()


def is_distributed(tensor: torch.Tensor) -> bool:
    distributed = sys.modules.get("torch.distributed.tensor")
    return distributed is not None and isinstance(tensor, distributed.DTensor)


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor of all the values."""
    if tensor.is_nested or tensor.layout != torch.strided:
        kind, remedy = ("nested", "each of .unbind()") if tensor.is_nested else ("sparse", ".to_dense()")
        raise SpecError(f"value guards cannot read a {kind} tensor; check {remedy} or its .values()")
    if is_distributed(tensor):
        sharded: Any = tensor.detach()
        tensor = sharded.full_tensor()  # every process must reach the same verdict
    return tensor.dequantize() if tensor.is_quantized else tensor


class ArrayAsTensor:
    """Another library's array under a tensor's attributes, so that the generated fast paths serve it too.

    Raises `TypeError` for anything else, or if the array is not from `library`.
    """

    __slots__ = ("_adapter", "array", "shape")

    def __init__(self, array: object, library: str | None) -> None:
        adapter = adapter_for_type(type(array))
        if adapter is None or library not in (None, adapter.library_name):
            raise TypeError
        self._adapter: TensorAdapter[object] = adapter
        self.array: object = array
        self.shape: tuple[int, ...] = tuple(adapter.shape(array))

    @property
    def dtype(self) -> torch.dtype | str:
        name = _short_name(self._adapter.dtype_name(self.array))
        return TORCH_DTYPES.get(name, name)

    @property
    def device(self) -> str:
        return self._adapter.get_device(self.array) or "cpu"

    @property
    def is_cpu(self) -> bool:
        return self.device == "cpu"


def device_fits(device: str, wanted: str) -> bool:
    """`cuda` admits every index, and a device without an index is number 0."""
    kind, _, index = device.partition(":")
    wanted_kind, _, wanted_index = wanted.partition(":")
    return kind == wanted_kind and wanted_index in ("", index or "0")


def summary(dtype: str, shape: Sequence[Size] | None) -> str:
    """For instance `f32[32, 8]`."""
    return f"nested {dtype}" if shape is None else dtype + sizes_text(shape)


def sizes_text(sizes: Sequence[object]) -> str:
    return "[" + ", ".join([f"{size}" for size in sizes]) + "]"
