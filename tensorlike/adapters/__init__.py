"""One interface to torch, NumPy, JAX and MLX arrays. Each library is imported on first use.

Of this package, it imports only the exceptions.
"""

from typing import TypeAlias

from tensorlike.adapters._base import TensorAdapter
from tensorlike.adapters._jax import JAXTensorAdapter
from tensorlike.adapters._mlx import MLXTensorAdapter
from tensorlike.adapters._numpy import NumpyTensorAdapter
from tensorlike.adapters._registry import adapter_for, register_adapter, tensor_adapters
from tensorlike.adapters._torch import TorchTensorAdapter

TensorAdapterImplementation: TypeAlias = (
    TorchTensorAdapter | NumpyTensorAdapter | JAXTensorAdapter | MLXTensorAdapter
)

__all__ = [
    "JAXTensorAdapter",
    "MLXTensorAdapter",
    "NumpyTensorAdapter",
    "TensorAdapter",
    "TensorAdapterImplementation",
    "TorchTensorAdapter",
    "adapter_for",
    "register_adapter",
    "tensor_adapters",
]
