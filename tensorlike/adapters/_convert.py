"""What the adapters share: dtypes, fill values and data on their way from or to torch."""

import functools
from collections.abc import Hashable
from numbers import Number
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from tensorlike._base.errors import SpecError

if TYPE_CHECKING:
    from jax import Array
    from numpy import ndarray

_Array = TypeVar("_Array", "ndarray", "Array")


def torch_dtype(name: str) -> torch.dtype:
    """The dtype that torch calls `name`."""
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise SpecError(f"cannot read the values of an array of dtype {name}: torch has no such dtype")
    return dtype


@functools.lru_cache(maxsize=128)
def name_of(dtype: Hashable) -> str:
    """The name of a NumPy, JAX or MLX dtype, whatever its byte order. NumPy takes microseconds to make it."""
    return str(getattr(dtype, "name", dtype)).removeprefix("mlx.core.")


def widened(array: _Array) -> _Array:
    """A NumPy or JAX array of integers that have less than a byte each, which torch cannot read, as int8."""
    is_narrow = name_of(array.dtype).removeprefix("u") in ("int1", "int2", "int4")
    return array.astype("int8") if is_narrow else array


def to_numpy(tensor: Tensor) -> "ndarray":
    """The values of any dense tensor. The small floats that NumPy lacks become float32, which is exact."""
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.detach().float()
    return tensor.numpy(force=True)


def fill_value_for(value: object, dtype: Hashable) -> Any:
    """A number as torch would store it in `dtype`; anything else unchanged.

    Left alone, each library has its own answer to 300 in uint8 or -inf in int32, mostly a silent one.
    """
    # Zero fits everywhere, and a cache would confuse its two signs. NumPy's scalars count as `Number`.
    return _stored(value, dtype) if isinstance(value, (float, int, Number)) and value else value


@functools.lru_cache(maxsize=256, typed=True)
def _stored(value: float, dtype: Hashable) -> float:
    name = name_of(dtype)
    twin = getattr(torch, name, None)
    if not isinstance(twin, torch.dtype):
        return value
    try:
        stored = torch.full((2,), value, dtype=twin, device="cpu")  # one element skips the range check
    except (RuntimeError, OverflowError) as error:
        raise ValueError(f"{value!r} does not fit in {name}") from error
    return stored[0].item()
