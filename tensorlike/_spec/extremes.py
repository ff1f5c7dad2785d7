"""Holds a large tensor against bounds that broadcast with it, by its extremes.

Finding the least and the greatest value of each channel is many times faster than comparing each element.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tensorlike._spec.bounds import End, comparable, fits, limit_tensors, within

# Below this, one more operation costs more than it saves.
LARGE = 2048


def extremes(tensor: Tensor, shape: Sequence[int], end: End) -> Tensor:
    """For each element of a bound of this `shape`, the outermost of the values that it applies to, or NaN."""
    reduce: Callable[[Tensor, list[int], bool], Tensor] = torch.amin if end.inward > 0 else torch.amax
    sizes = [1] * (tensor.ndim - len(shape)) + list(shape)
    axes = [axis for axis, size in enumerate(tensor.shape) if sizes[axis] == 1 and size > 1]
    if axes and axes[-1] == tensor.ndim - 1 and tensor.is_contiguous():
        return reduce(tensor, axes, True)
    # torch is slow to reduce several axes at once unless the innermost is among them.
    for axis in sorted(axes, key=tensor.stride, reverse=True):
        tensor = reduce(tensor, [axis], True)
    return tensor


def nest_test(end: End, dtype: torch.dtype, atol: float | None) -> Callable[[Tensor], Tensor]:
    """A function that tells whether a nest of bounds admits every value of a tensor of `dtype`."""
    limits, possible = limit_tensors(end, dtype, atol)
    shape: torch.Size = limits.shape
    compact: Tensor = without_repeats(limits)
    is_simple: bool = possible is None

    def holds(tensor: Tensor) -> Tensor:
        if not (is_simple and fits(shape, tensor)):
            return within(tensor, end, atol).all()
        values = comparable(tensor)
        values = extremes(values, compact.shape, end) if values.numel() > LARGE else values
        edges = compact if values.is_cpu else compact.to(values.device, non_blocking=True)
        return (values >= edges if end.inward > 0 else values <= edges).all()

    return holds


def without_repeats(bound: Tensor) -> Tensor:
    """A bound that broadcasts to this one, with a size of 1 on each axis along which it does not change."""
    for axis in range(bound.ndim):
        first = bound.narrow(axis, 0, 1)
        bound = first if bool((bound == first).all()) else bound
    return bound.contiguous()
