"""The adapter for JAX. Every method that returns an array also works under `jax.jit`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from tensorlike._base.errors import SpecError
from tensorlike.adapters._convert import fill_value_for, name_of, to_numpy, torch_dtype, widened
from tensorlike.adapters._numpy_style import _NumpyStyleAdapter

if TYPE_CHECKING:
    from jax import Array


class JAXTensorAdapter(_NumpyStyleAdapter["Array"]):
    """Operates on JAX arrays and on the tracers that stand for them under `jit`, `vmap` and `grad`.

    >>> tl.adapters.JAXTensorAdapter().full_like(torch.zeros(2), 7)
    Array([7., 7.], dtype=float32)
    """

    library_name: str = "jax"
    _title: str = "JAX"

    def unsqueeze(self, tensor: "Array") -> "Array":
        import jax

        return jax.lax.expand_dims(tensor, (0,))

    def squeeze(self, tensor: "Array") -> "Array":
        return tensor.squeeze(0) if tensor.shape else tensor

    def full_like(self, tensor: "Array | Tensor", fill_value: Any) -> "Array":
        import jax

        if isinstance(tensor, Tensor):
            tensor = _from_torch(torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu"))
        return jax.numpy.full_like(tensor, fill_value_for(fill_value, tensor.dtype))

    def concatenate(self, tensors: "Sequence[Array | Tensor]") -> "Array":
        import jax

        return jax.numpy.concatenate([_from_torch(t) if isinstance(t, Tensor) else t for t in tensors])

    def get_device(self, tensor: "Array") -> str:
        """The device's name. A sharded array gives only the kind, and a tracer the kind of JAX's default."""
        import jax

        if isinstance(tensor, jax.core.Tracer):
            return _kind(jax.default_backend())
        first, *others = tensor.devices()
        kind = _kind(first.platform)
        return kind if others or (kind, first.id) == ("cpu", 0) else f"{kind}:{first.id}"

    def to_device(self, tensor: "Array", device: str) -> "Array":
        import jax

        current = self.get_device(tensor)
        if device is None or str(device) in (current, current.partition(":")[0]):
            return tensor
        kind, _, index = str(device).partition(":")
        for candidate in jax.devices("gpu" if kind == "cuda" else kind):
            if not index or str(candidate.id) == index:
                moved: Array = jax.device_put(tensor, candidate)
                return moved
        raise ValueError(f"JAX has no device {device}")

    def boolean_ones_like(self, tensor: "Array") -> "Array":
        import jax

        return jax.numpy.ones_like(tensor, dtype=bool)

    def apply_mask(self, tensor: "Array", mask: "Array", value: Any) -> "Array":
        import jax
        import numpy as np

        dtype = tensor.dtype
        value = fill_value_for(value, dtype)
        # A NumPy scalar has the dtype without the cost of another dispatch.
        typed = value.astype(dtype) if isinstance(value, jax.Array) else np.asarray(value, dtype)
        return jax.numpy.where(mask, typed, tensor)

    def argsort_descending(self, tensor: "Array") -> "Array":
        import jax

        if not tensor.shape:
            return jax.numpy.zeros((), int)
        return jax.numpy.argsort(tensor, descending=True, stable=True)

    def dtype_name(self, tensor: "Array") -> str:
        name = name_of(tensor.dtype)
        return "prng_key" if name.startswith("key<") else name  # as jaxtyping calls every generator's keys

    def to_torch(self, tensor: "Array") -> Tensor:
        """Shares memory, unless the array is spread over several devices or lives where torch cannot read."""
        import jax

        torch_dtype(self.dtype_name(tensor))
        if isinstance(tensor, jax.core.Tracer):
            tensor = jax.lax.stop_gradient(tensor)  # under `grad` alone, this leaves the values
        if isinstance(tensor, jax.core.Tracer):
            raise SpecError(
                "a value guard cannot run under jax.jit, vmap or scan, where an array has no values yet: "
                "check the arguments or the result outside, or trace inside `with set_level('metadata'):`"
            )
        if not isinstance(tensor, jax.Array) or self.get_device(tensor) != "cpu" or len(tensor.devices()) > 1:
            tensor = jax.device_put(tensor, jax.devices("cpu")[0])
        return from_dlpack(widened(tensor))


def _kind(platform: str) -> str:
    return "cuda" if platform == "gpu" else platform


def _from_torch(tensor: Tensor) -> "Array":
    """A copy in the nearest dtype that JAX has: without `jax_enable_x64` that is at most 32 bits wide."""
    import jax

    values = to_numpy(tensor)
    dtype = jax.dtypes.canonicalize_dtype(str(tensor.dtype).removeprefix("torch."))
    narrowed = values.astype(dtype)
    if values.dtype.kind in "iu" and (narrowed != values).any():
        raise ValueError(f"a {tensor.dtype} tensor has values that do not fit in {dtype}: set jax_enable_x64")
    return jax.numpy.asarray(narrowed)
