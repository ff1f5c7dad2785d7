"""The adapter for NumPy."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from tensorlike._base.errors import SpecError
from tensorlike.adapters._convert import fill_value_for, to_numpy, torch_dtype, widened
from tensorlike.adapters._numpy_style import _NumpyStyleAdapter

if TYPE_CHECKING:
    from numpy import ndarray


class NumpyTensorAdapter(_NumpyStyleAdapter["ndarray"]):
    """Operates on NumPy arrays. A NumPy scalar counts as a 0-d array.

    >>> tl.adapters.NumpyTensorAdapter().full_like(torch.zeros(2), 7)
    array([7., 7.], dtype=float32)
    """

    library_name: str = "numpy"
    _title: str = "NumPy"

    def unsqueeze(self, tensor: "ndarray") -> "ndarray":
        return tensor[None]

    def squeeze(self, tensor: "ndarray") -> "ndarray":
        return tensor.squeeze(0)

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

    def boolean_ones_like(self, tensor: "ndarray") -> "ndarray":
        import numpy as np

        return np.ones(tensor.shape, bool)

    def apply_mask(self, tensor: "ndarray", mask: "ndarray", value: Any) -> "ndarray":
        import numpy as np

        typed = np.asarray(fill_value_for(value, tensor.dtype), tensor.dtype)
        where: Callable[..., ndarray] = np.where  # pyre cannot read its overloads
        return where(mask, typed, tensor)

    def argsort_descending(self, tensor: "ndarray") -> "ndarray":
        import numpy as np

        if tensor.ndim == 0:
            return np.zeros((), np.intp)
        # Negating fails on bool and wraps integers. Sorting the mirror image keeps ties in order.
        order: ndarray = tensor.shape[-1] - 1 - tensor[..., ::-1].argsort(kind="stable")[..., ::-1]
        return order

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
        has_odd_strides = any(stride < 0 or stride % size for stride in array.strides)
        if has_odd_strides or not (array.dtype.isnative and array.flags.aligned):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        # torch knows neither ml_dtypes' bfloat16 nor NumPy's second name for uint64, so it gets the bits.
        bits = array.view(f"{'c' if dtype.is_complex else 'i'}{size}")
        # `from_numpy` warns of a read-only array, and DLPack does not.
        return (torch.from_numpy(bits) if bits.flags.writeable else from_dlpack(bits)).view(dtype)
