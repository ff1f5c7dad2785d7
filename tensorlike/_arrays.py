"""What the matcher needs to know of a value, whichever array library it comes from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tensorlike._dtypes import TORCH_NAMES


class Description(NamedTuple):
    library: str
    shape: Sequence[Any] | None  # None where there is no such thing: a strided nested tensor
    dtype: str
    device: str


def describe(value: object) -> Description | None:
    """The metadata of a tensor or array, without reading its data; None for anything else."""
    if isinstance(value, torch.Tensor):
        ragged = value.is_nested and value.layout == torch.strided
        return Description(
            "torch", None if ragged else value.shape, TORCH_NAMES[value.dtype], str(value.device)
        )
    return None


def library_of(array_type: type) -> str | None:
    """The library whose arrays an annotation names; None if it names no array type."""
    return "torch" if issubclass(array_type, torch.Tensor) else None


def as_tensor(value: Any) -> torch.Tensor:
    """A torch tensor with the values of something that `describe` knows, for the value rules to read."""
    tensor: torch.Tensor = value
    return tensor


def device_fits(device: str, wanted: str) -> bool:
    """`cuda` admits every index, and a device without an index is number 0."""
    kind, _, index = device.partition(":")
    wanted_kind, _, wanted_index = wanted.partition(":")
    return kind == wanted_kind and wanted_index in ("", index or "0")


def summary(dtype: str, shape: Sequence[Any] | None) -> str:
    """For instance `f32[32, 8]`."""
    return f"nested {dtype}" if shape is None else dtype + sizes_text(shape)


def sizes_text(sizes: Sequence[Any]) -> str:
    return "[" + ", ".join([f"{size}" for size in sizes]) + "]"
