"""The adapter for NumPy."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from tensorlike._base.errors import SpecError
from tensorlike.adapters._base import TensorAdapter
from tensorlike.adapters._convert import (
    fill_value_for,
    name_of,
    require_cpu,
    require_installed,
    to_numpy,
    torch_dtype,
    widened,
)

if TYPE_CHECKING:
    from numpy import ndarray


class NumpyTensorAdapter(TensorAdapter["ndarray"]):
    """Operates on NumPy arrays. A NumPy scalar counts as a 0-d array."""

    library_name: str = "numpy"

    def __init__(self) -> None:
        require_installed("numpy")

    def shape(self, tensor: "ndarray") -> list[int]:
        return [*tensor.shape]

    def unsqueeze(self, tensor: "ndarray") -> "ndarray":
        return tensor[None]

    def squeeze(self, tensor: "ndarray") -> "ndarray":
        return tensor.squeeze(0)

    def to_list(self, tensor: "ndarray") -> list[Any]:
        values: list[Any] = tensor.tolist()
        return values

    def to_scalar(self, tensor: "ndarray") -> Any:
        return tensor.item()

    def full_like(self, tensor: "ndarray | Tensor", fill_value: Any) -> "ndarray":
        import numpy as np

        if isinstance(tensor, Tensor):
            tensor = to_numpy(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
        return np.full_like(tensor, fill_value_for(fill_value, tensor.dtype))

    def concatenate(self, tensors: "Sequence[ndarray | Tensor]") -> "ndarray":
        import numpy as np

        # Asking for a Tensor is the slower test, so it comes second.
        return np.concatenate(
            [t if type(t) is np.ndarray or not isinstance(t, Tensor) else to_numpy(t) for t in tensors]
        )

    def get_device(self, tensor: "ndarray") -> str:
        return "cpu"

    def to_device(self, tensor: "ndarray", device: str) -> "ndarray":
        require_cpu("NumPy", device)
        return tensor

    def boolean_ones_like(self, tensor: "ndarray") -> "ndarray":
        import numpy as np

        return np.ones(tensor.shape, bool)

    def apply_mask(self, tensor: "ndarray", mask: "ndarray", value: Any) -> "ndarray":
        import numpy as np

        typed = np.asarray(fill_value_for(value, tensor.dtype), tensor.dtype)
        where: Any = np.where  # pyre cannot read its overloads
        masked: ndarray = where(mask, typed, tensor)
        return masked

    def argsort_descending(self, tensor: "ndarray") -> "ndarray":
        import numpy as np

        if tensor.ndim == 0:
            return np.zeros((), np.intp)
        # Negating fails on bool and wraps integers. Sorting the mirror image keeps ties in order.
        order: ndarray = tensor.shape[-1] - 1 - tensor[..., ::-1].argsort(kind="stable")[..., ::-1]
        return order

    def dtype_name(self, tensor: "ndarray") -> str:
        return name_of(tensor.dtype)

    def to_torch(self, tensor: "ndarray") -> Tensor:
        """Shares memory, unless a stride or the byte order is one that torch cannot express."""
        import numpy as np

        if hasattr(tensor, "mask") and np.ma.is_masked(tensor):
            raise SpecError(
                "a value guard cannot tell whether masked elements count: "
                "check array.filled(...), array.compressed() or array.data"
            )
        array = widened(np.asarray(tensor))
        dtype = torch_dtype(self.dtype_name(array))
        size = array.itemsize
        if not (array.dtype.isnative and array.flags.aligned) or any(
            s < 0 or s % size for s in array.strides
        ):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        # torch knows neither ml_dtypes' bfloat16 nor NumPy's second name for uint64, so it gets the bits.
        bits = array.view(f"{'c' if dtype.is_complex else 'i'}{size}")
        # `from_numpy` warns of a read-only array, and DLPack does not.
        return (torch.from_numpy(bits) if bits.flags.writeable else from_dlpack(bits)).view(dtype)
