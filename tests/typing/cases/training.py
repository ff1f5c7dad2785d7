"""The training guards, and sizes and bounds as NumPy and Gymnasium give them."""

from typing import Annotated

import gymnasium
import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.distributions import Normal

import tensorlike as tl


def with_numpy(
    x: Tensor, n: np.int64, tiny: np.float32, bounds: npt.NDArray[np.float32], nvec: npt.NDArray[np.int64]
) -> Tensor:
    tl.assert_shape(x, ("batch", n))
    tl.assert_rank(x, n)
    tl.assert_rank(x, (n, 2))
    tl.assert_in_range(x, bounds, tiny, atol=tiny)
    tl.assert_in_range(x, [tiny, n], n)
    tl.assert_one_hot(x, dim=n)
    tl.assert_probabilities(x, dim=n, atol=tiny)
    tl.assert_log_probabilities(x, dim=n, atol=tiny)
    tl.assert_mask(x, n)
    tl.assert_index(x, nvec)
    tl.Dims(n=n, frame=(n, n)).check(x, (n, ...))
    tl.Spec((n,), dtype=bounds.dtype, low=bounds, below=n, one_of=nvec, index=n, dim=n, atol=tiny)
    tl.Schema({"x": "[n]"}, batch_size=n).example(n=n)
    tl.assert_shape(x, ("batch", 1.5))  # error
    tl.assert_in_range(x, object())  # error
    return tl.assert_index(x, n)


def with_spaces(x: Tensor, box: gymnasium.spaces.Box) -> torch.nn.Module:
    tl.assert_matches(x, tl.Spec(("batch", *box.shape), low=box.low, high=box.high))
    n = gymnasium.spaces.Discrete(3).n
    tl.assert_index(tl.assert_shape(x, (None, n)), tl.Dims(n=n)["n"])
    tl.assert_in_range(x, box.low, box.high)
    return tl.GuardedPolicy(torch.nn.Identity(), gymnasium.make("CartPole-v1"))


def typed_sizes(x: Tensor) -> tuple[int, tuple[int, ...]]:
    dims = tl.Dims()
    dims.check(x, "*batch width")
    dims["width"].upper()  # error
    return dims["width"], dims.sizes("batch")


@tl.strict_broadcasting()
def loss(
    q: Annotated[Tensor, tl.Spec("batch", requires_grad=True)], target: Tensor, policy: Normal
) -> Tensor:
    with tl.strict_broadcasting(message="in the loss"):
        error = tl.assert_requires_grad(q) - tl.assert_detached(target)
        return error * tl.assert_distribution(policy, batch="batch", event="").loc


@tl.strict_broadcasting
def misuse(x: Tensor) -> Tensor:
    tl.assert_index(x, 1.5)  # error
    return loss(x, x, x)  # error
