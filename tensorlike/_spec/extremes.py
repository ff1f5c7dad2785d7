"""Holds a large tensor against bounds that broadcast with it, by its extremes.

Finding the least and the greatest value of each channel is many times faster than comparing each element.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tensorlike._spec.bounds import End, comparable, fits, limit_tensors, within
from tensorlike._spec.dtypes import torch_dtypes

# The dtypes whose extremes torch finds as they are.
REDUCIBLE: frozenset[torch.dtype] = torch_dtypes(
    ("u8", "i8", "i16", "i32", "i64", "bf16", "f16", "f32", "f64")
)
# Below this, one more operation costs more than it saves.
LARGE = 2048
_VECTORS = 128  # torch reduces columns in groups of up to so many, and the rest fifty times slower
_LONG_RUN = 1024  # of values with one bound, from which those are best reduced by themselves
_MOST_SWEEPS = 16
_FEW = 32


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


class _Sweep(NamedTuple):
    """How to reduce the memory of a dense tensor in one vectorised pass, and what must admit the result."""

    blocks: list[tuple[tuple[int, int, int], int]]  # each with three sizes, and its offset
    edges: Tensor
    few_edges: list[float] | None = None  # which Python compares sooner than torch does


class NestTest:
    """Tells whether a nest of bounds admits every value of a tensor of one dtype."""

    def __init__(self, end: End, dtype: torch.dtype, atol: float | None) -> None:
        self._end: End = end
        self._atol: float | None = atol
        limits, possible = limit_tensors(end, dtype, atol)
        self._shape: torch.Size = limits.shape
        self._edges: Tensor = without_repeats(limits)
        self._is_simple: bool = possible is None
        info = None if dtype.is_floating_point else torch.iinfo(limits.dtype)
        self._widest: tuple[float, float] = (-math.inf, math.inf) if info is None else (info.min, info.max)
        # As a `low` of 0 does for bytes.
        self._admits_all: bool = info is not None and bool((limits == self._widest[end.inward < 0]).all())
        self._sweeps: dict[tuple[torch.Size, tuple[int, ...]], _Sweep | None] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        """One bool, on the tensor's device."""
        if not (self._is_simple and fits(self._shape, tensor)):
            return within(tensor, self._end, self._atol).all()
        values = comparable(tensor)
        values = extremes(values, self._edges.shape, self._end) if values.numel() > LARGE else values
        edges = self._edges if values.is_cpu else self._edges.to(values.device, non_blocking=True)
        return (values >= edges if self._end.inward > 0 else values <= edges).all()

    def implies(self, inward: int, limit: float) -> bool:
        """Whether all that it admits is within a lower (1) or an upper (-1) `limit`."""
        least, most = (edge.item() for edge in torch.aminmax(self._edges))
        if inward != self._end.inward:
            least, most = self._widest
        return least >= limit if inward > 0 else most <= limit

    def holds(self, tensor: Tensor) -> bool:
        """The same, for a tensor on the CPU."""
        key = (tensor.shape, tensor.stride())
        if key not in self._sweeps:
            if len(self._sweeps) >= _MOST_SWEEPS:
                self._sweeps.clear()
            self._sweeps[key] = self._sweep(tensor)
        sweep = self._sweeps.get(key)
        if sweep is None or type(tensor) is not Tensor:
            return bool(self(tensor))
        is_low = self._end.inward > 0
        for sizes, offset in sweep.blocks:
            strides = (sizes[1] * sizes[2], sizes[2], 1)
            block = tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)
            axes = (0, 2) if sizes[2] > 1 else 0
            found = block.amin(axes) if is_low else block.amax(axes)
            if sweep.few_edges is not None:
                is_inside = all(map(operator.ge if is_low else operator.le, found.tolist(), sweep.few_edges))
            else:
                is_inside = (found.minimum(sweep.edges) if is_low else found.maximum(sweep.edges)).equal(
                    sweep.edges
                )
            if not is_inside:  # as NaN never is
                return False
        return True

    def _sweep(self, tensor: Tensor) -> _Sweep | None:
        if not (self._is_simple and fits(self._shape, tensor) and tensor.dtype == self._edges.dtype):
            return None
        if self._admits_all:
            return _Sweep([], self._edges)
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        total, edges = tensor.numel(), self._edges.expand(tensor.shape).permute(order)
        if total <= LARGE or not tensor.permute(order).is_contiguous():
            return None
        varying = [axis for axis in range(edges.ndim) if edges.shape[axis] > 1 and edges.stride(axis)]
        first, last = (varying[0], varying[-1] + 1) if varying else (0, 0)
        period, run = edges[(0,) * first], math.prod(edges.shape[last:])
        if run >= _LONG_RUN:
            edges = period.flatten()[::run]
            return _Sweep(
                [((total // period.numel(), len(edges), run), 0)],
                edges.contiguous(),
                edges.tolist() if len(edges) <= _FEW else None,
            )
        # Rows of whole periods, so that each column has one bound. A last row may overlap the one before.
        width = math.lcm(period.numel(), _VECTORS)
        width = width if 2 * width <= total else period.numel()
        if width == total:  # nothing to reduce
            return None
        blocks = [((total // width, width, 1), 0), ((1, width, 1), total - width)]
        return _Sweep(
            blocks[: 1 + bool(total % width)], period.flatten().repeat(width // period.numel())[:, None]
        )


def without_repeats(bound: Tensor) -> Tensor:
    """A bound that broadcasts to this one, with a size of 1 on each axis along which it does not change."""
    for axis in range(bound.ndim):
        first = bound.narrow(axis, 0, 1)
        bound = first if bool((bound == first).all()) else bound
    return bound.contiguous()
