"""The adapter for MLX."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tensorlike._base.errors import SpecError
from tensorlike.adapters._convert import fill_value_for, to_numpy, torch_dtype
from tensorlike.adapters._numpy import NumpyTensorAdapter
from tensorlike.adapters._numpy_style import _NumpyStyleAdapter

if TYPE_CHECKING:
    from mlx.core import Dtype, array


class MLXTensorAdapter(_NumpyStyleAdapter["array"]):
    """Operates on MLX arrays. They live in memory that the CPU can read, so their device is always "cpu".

    >>> tl.adapters.MLXTensorAdapter().full_like(torch.zeros(2), 7)
    array([7, 7], dtype=float32)
    """

    library_name: str = "mlx"
    _title: str = "MLX"

    def unsqueeze(self, tensor: "array") -> "array":
        return tensor[None]

    def squeeze(self, tensor: "array") -> "array":
        return tensor.squeeze(0) if tensor.ndim and tensor.shape[0] == 1 else tensor

    def full_like(self, tensor: "array | Tensor", fill_value: Any) -> "array":
        import mlx.core as mx

        like = tensor if isinstance(tensor, mx.array) else _from_torch(torch.empty(0, dtype=tensor.dtype))
        return mx.full(tensor.shape, _scalar(fill_value, like.dtype), like.dtype)

    def concatenate(self, tensors: "Sequence[array | Tensor]") -> "array":
        import mlx.core as mx

        return mx.concatenate(
            [t if isinstance(t, mx.array) else _from_torch(torch.as_tensor(t)) for t in tensors]
        )

    def boolean_ones_like(self, tensor: "array") -> "array":
        import mlx.core as mx

        return mx.ones(tensor.shape, mx.bool_)

    def apply_mask(self, tensor: "array", mask: "array", value: Any) -> "array":
        import mlx.core as mx

        return mx.where(mask, _scalar(value, tensor.dtype), tensor)

    def argsort_descending(self, tensor: "array") -> "array":
        import mlx.core as mx

        if tensor.size <= 1:
            return mx.zeros(tensor.shape, mx.uint32)
        # Negating fails on bool and wraps integers. Sorting the mirror image keeps ties in order.
        return tensor.shape[-1] - 1 - mx.argsort(tensor[..., ::-1], axis=-1)[..., ::-1]

    def to_torch(self, tensor: "array") -> Tensor:
        """Evaluates the array and shares its memory."""
        import mlx.core as mx
        import numpy as np

        dtype = torch_dtype(self.dtype_name(tensor))
        bits = tensor.view(mx.uint16) if tensor.dtype == mx.bfloat16 else tensor  # NumPy has no bfloat16
        try:
            mx.eval(bits)
        except ValueError as error:
            raise SpecError(
                "a value guard cannot run under mx.compile or mx.vmap, where an array has no values yet: "
                "check the arguments or the result outside, or trace inside `with set_level('metadata'):`"
            ) from error
        return NumpyTensorAdapter().to_torch(np.asarray(bits)).view(dtype)


def _scalar(value: object, dtype: "Dtype") -> "array":
    import mlx.core as mx

    fill = fill_value_for(value, dtype)
    if isinstance(fill, int) and fill >= 2**63:  # MLX reads a Python int as int64; the cast wraps it back
        return mx.array(fill - 2**64, mx.int64).astype(dtype)
    return mx.array(fill, dtype)


def _from_torch(tensor: Tensor) -> "array":
    """A copy in the same dtype. Left to itself, MLX would narrow float64."""
    import mlx.core as mx

    name = str(tensor.dtype).removeprefix("torch.")
    dtype = mx.bool_ if name == "bool" else getattr(mx, name, None)
    if dtype is None:
        raise TypeError(f"MLX has no dtype {name}")
    values: Any = to_numpy(tensor)  # MLX's annotations leave NumPy's arrays out
    return mx.array(values, dtype)
