"""Gives a tensor whose size changes a buffer of one size, since `while_loop` carries no other kind."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fx_passes._lowering.targets.export_flow import torch_private as operators
from fx_passes._lowering.targets.export_flow.torch_private import Trial


class Growth(NamedTuple):
    """An axis of a carried tensor that gains as much in each round, as that of a cache does."""

    leaf: int  # in the loop's packed state
    axis: int
    start: Any
    step: Any


class Room(NamedTuple):
    """The rows that a block adds at one end of a list."""

    shape: tuple[Any, ...]  # of one row
    dtype: torch.dtype
    device: torch.device
    most: Any  # how many it adds at most, or None
    is_exact: bool

    def rows(self, count: Any) -> Tensor:
        return torch.zeros([count, *self.shape], dtype=self.dtype, device=self.device)


def room_for(rows: Tensor, trial: Trial | None) -> Room:
    """Without a trial, the rows are those of a round that has run."""
    if trial is None:
        return Room(tuple(rows.shape[1:]), rows.dtype, rows.device, rows.shape[0], True)
    count, *shape = map(trial.size, rows.shape)
    if any(size is None for size in shape):
        raise TypeError("it fills a list with tensors of different shapes")
    return Room(tuple(shape), rows.dtype, rows.device, trial.bound(rows.shape[0]), count is not None)


def growths_between(before: object, after: object, trial: Trial) -> tuple[Growth, ...]:
    """Both are packed states, one round apart."""
    (old, outline), (new, other) = operators.tree_flatten(before), operators.tree_flatten(after)
    if outline != other or [(x.dim(), x.dtype) for x in old] != [(x.dim(), x.dtype) for x in new]:
        raise TypeError("a value changes its type, rank or dtype from round to round")
    return tuple(
        Growth(leaf, axis, trial.size(first), _step(trial.size(second - first)))
        for leaf, pair in enumerate(zip(old, new, strict=True))
        for axis, (first, second) in enumerate(zip(pair[0].shape, pair[1].shape, strict=True))
        if not _is_surely(first == second)
    )


def _step(size: Any) -> Any:
    if size is None or not _is_surely(size >= 0):
        raise TypeError(_UNEVEN)
    return size


_UNEVEN = "the shape of a value changes, and not by growing as much in each round"


def _is_surely(condition: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which loads sympy

    return statically_known_true(condition)


def padded(state: Any, growths: Sequence[Growth], done: Any, rounds: Any) -> Any:
    """The state after `done` rounds, at the size that it will have after all."""
    if not growths:
        return state
    leaves, outline = operators.tree_flatten(state)
    for leaf, axis, start, step in growths:
        tensor, length = leaves[leaf], start + step * done
        if not _is_surely(tensor.shape[axis] == length):
            raise TypeError(_UNEVEN)
        buffer = tensor.new_zeros([*tensor.shape[:axis], start + step * rounds, *tensor.shape[axis + 1 :]])
        leaves[leaf] = buffer.index_copy(axis, torch.arange(length, device=tensor.device), tensor)
    return operators.tree_unflatten(leaves, outline)


def cut(state: Any, growths: Sequence[Growth], done: Any) -> Any:
    """The reverse of `padded`."""
    if not growths:
        return state
    leaves, outline = operators.tree_flatten(state)
    for leaf, axis, start, step in growths:
        leaves[leaf] = leaves[leaf].index_select(
            axis, torch.arange(start + step * done, device=leaves[leaf].device)
        )
    return operators.tree_unflatten(leaves, outline)


def filled(buffer: Tensor, used: Tensor, rows: Tensor) -> Tensor:
    """A copy of `buffer` that has the rows after those that are used."""
    places = used + torch.arange(rows.shape[0])
    return buffer.index_copy(0, places.to(buffer.device), rows)
