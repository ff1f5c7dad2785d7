"""An adapter keeps the type of its arrays. A checker must flag the lines marked as errors, and no others."""

from typing import TypeVar

import jax
import numpy as np
from torch import Tensor

from tensorlike.adapters import TensorAdapter, adapter_for

Array = TypeVar("Array")


def ranking(adapter: TensorAdapter[Array], values: Array) -> Array:
    return adapter.argsort_descending(adapter.unsqueeze(values))


def on_torch(x: Tensor) -> Tensor:
    adapter_for(x).squeeze(x).no_such_method()  # error
    adapter_for("torch").squeeze([1.0])  # error
    return ranking(adapter_for(x), x)


def on_numpy(x: np.ndarray, tensor: Tensor) -> np.ndarray:
    on_torch(adapter_for(x).full_like(tensor, 0))  # error
    return ranking(adapter_for("numpy"), x)


def on_jax(x: jax.Array) -> jax.Array:
    on_torch(adapter_for(x).unsqueeze(x))  # error
    return ranking(adapter_for(x), x)
