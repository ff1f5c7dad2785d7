"""A masked greedy action selector, written once and run on torch, NumPy, JAX and MLX, and traced."""

import math
from typing import TypeVar

import jax
import mlx.core as mx
import numpy as np
import torch

import tensorlike as tl
from tensorlike.adapters import adapter_for

Array = TypeVar("Array", torch.Tensor, np.ndarray, jax.Array, mx.array)


def greedy_action(q_values: Array, forbidden: Array) -> Array:
    """For each row, the allowed action of the highest value; the first of them on a tie."""
    dims = tl.Dims()
    dims.check(q_values, "batch actions")
    dims.check(forbidden, "#batch actions")
    adapter = adapter_for(q_values)
    return adapter.argsort_descending(adapter.apply_mask(q_values, forbidden, -math.inf))[:, 0]


def main() -> None:
    q_values = [[0.1, 0.9, 0.5], [0.7, 0.2, 0.7]]
    forbidden = [[False, True, False], [False, False, False]]
    runs = {
        "torch": (greedy_action, torch.tensor),
        "torch, traced": (torch.fx.symbolic_trace(greedy_action), torch.tensor),
        "numpy": (greedy_action, np.array),
        "jax": (greedy_action, jax.numpy.array),
        "jax, jitted": (jax.jit(greedy_action), jax.numpy.array),
        "mlx": (greedy_action, mx.array),
    }
    for name, (select, array) in runs.items():
        print(f"{name:14} {select(array(q_values), array(forbidden)).tolist()}")


if __name__ == "__main__":
    main()
