"""The interface that every adapter implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from tensorlike.adapters._convert import torch_dtype

Array = TypeVar("Array")


class TensorAdapter(ABC, Generic[Array]):
    """Operations on the arrays of one library, with the same meaning in every library.

    A subclass sets `library_name` and implements the twelve abstract methods. Guards also call `dtype_name`
    and `to_torch`, whose defaults suit most libraries.

    >>> def best(adapter: tl.adapters.TensorAdapter, scores):
    ...     return adapter.to_list(adapter.argsort_descending(scores))[0]
    >>> best(tl.adapters.adapter_for("torch"), torch.tensor([0.1, 0.7, 0.2]))
    1
    """

    library_name: str = ""

    @abstractmethod
    def shape(self, tensor: Array) -> list[int]:
        """The size of each axis."""

    @abstractmethod
    def unsqueeze(self, tensor: Array) -> Array:
        """`tensor` with a new leading axis of size 1."""

    @abstractmethod
    def squeeze(self, tensor: Array) -> Array:
        """`tensor` without its leading axis of size 1. For another size, NumPy and JAX raise."""

    @abstractmethod
    def to_list(self, tensor: Array) -> list[Any]:
        """The elements as nested lists of Python values; a 0-d array gives the bare value."""

    @abstractmethod
    def to_scalar(self, tensor: Array) -> Any:
        """The only element as a Python value. Raises unless there is exactly one."""

    @abstractmethod
    def full_like(self, tensor: Array | Tensor, fill_value: Any) -> Array:
        """A new array of this library, with the shape and dtype of `tensor`, which may be a torch tensor."""

    @abstractmethod
    def concatenate(self, tensors: Sequence[Array | Tensor]) -> Array:
        """A new array of this library that joins `tensors` along axis 0; they may be torch tensors."""

    @abstractmethod
    def get_device(self, tensor: Array) -> str:
        """Where `tensor` lives, spelt as torch does: "cpu", "cuda:1"."""

    @abstractmethod
    def to_device(self, tensor: Array, device: str) -> Array:
        """`tensor` on `device`; the same array if it is already there."""

    @abstractmethod
    def boolean_ones_like(self, tensor: Array) -> Array:
        """A boolean array with the shape of `tensor`, all True."""

    @abstractmethod
    def apply_mask(self, tensor: Array, mask: Array, value: Any) -> Array:
        """A new array of `tensor`'s dtype with `value` where `mask` is True. The two broadcast together."""

    @abstractmethod
    def argsort_descending(self, tensor: Array) -> Array:
        """The indices that sort the last axis, largest first. NaN leads, and ties keep their order."""

    def dtype_name(self, tensor: Array) -> str:
        """The element type, spelt as torch does: "float32", "bool". The default reads `tensor.dtype`."""
        array: Any = tensor
        return str(array.dtype).rpartition(".")[2]

    def to_torch(self, tensor: Array) -> Tensor:
        """The same values as a torch tensor, for reading only: it may share memory with `tensor`.

        The default goes through `to_list`. Override it, with DLPack for instance, to make value guards fast.
        """
        dtype = torch_dtype(self.dtype_name(tensor))
        return torch.tensor(self.to_list(tensor), dtype=dtype, device="cpu").reshape(self.shape(tensor))
