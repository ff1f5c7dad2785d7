"""Stands one tensor in for the items that torch's operators add to a list, however many those are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor

from fx_passes._live.nodes import is_fake_run
from fx_passes._lowering.targets.export_flow.tensors import FLOW, item_of
from tensorlike._internal import stored_in


class Rows(NamedTuple):
    """An entry of a list. Each row is an item, or in a list that is only for `cat`, a slice of one."""

    tensor: Tensor
    axis: int | None  # of that `cat`
    has_blank_items: bool  # whether it may stand for items that have no slice


def as_rows(entries: Sequence[object], axis: int | None) -> Tensor:
    return torch.cat([_rows_of(each, axis) for each in entries])


def _rows_of(entry: object, axis: int | None) -> Tensor:
    if isinstance(entry, Rows):
        return entry.tensor
    if not isinstance(entry, Tensor):
        raise TypeError("it fills a list with something other than tensors")
    return entry.unsqueeze(0) if axis is None else entry.movedim(axis, 0)


@stored_in(FLOW)
def joined(how: str, items: Sequence[Any], dim: Any = 0) -> object:
    """`torch.stack`, `torch.cat`, `sum` or `len` of a list that may hold `Rows`, or its item at `dim`."""
    if how == "len":
        return sum([each.tensor.shape[0] if isinstance(each, Rows) else 1 for each in items])
    if how == "item":
        passed = items if isinstance(dim, SymInt) else items[: dim + 1] if dim >= 0 else items[dim:]
        return item_of(as_rows(items, None), dim) if _has_rows(passed) or passed is items else items[dim]
    if not _has_rows(items):
        return sum(items) if how == "sum" else getattr(torch, how)(items, dim)
    if how == "cat":
        parts = [_side_by_side(each, dim) if isinstance(each, Rows) else each for each in items]
        return torch.cat(parts, dim).contiguous()
    if how == "stack":
        return as_rows(items, None).movedim(0, dim).contiguous()
    return sum([_summed(each.tensor) if isinstance(each, Rows) else each for each in items])


def _has_rows(items: Sequence[object]) -> bool:
    return any([isinstance(each, Rows) for each in items])


@stored_in(FLOW)
def is_joinable(items: Sequence[object]) -> Tensor:
    """False if operators have filled the list, and it has no item: `stack` would raise, and `sum` give 0."""
    rows = [each.tensor.shape[0] for each in items if isinstance(each, Rows) and not each.has_blank_items]
    return torch.full([], sum(rows) if len(rows) == len(items) > 0 else 1) > 0


def _summed(rows: Tensor) -> Tensor:
    return rows.sum(0, dtype=rows.add(0).dtype)


def _side_by_side(rows: Rows, dim: int) -> Tensor:
    if rows.axis is not None:
        return rows.tensor.movedim(0, dim)
    axis = range(rows.tensor.dim() - 1)[dim]
    return rows.tensor.movedim(0, axis).flatten(axis, axis + 1)


@stored_in(FLOW)
def extend_unless_exporting(waiting: list[object], items: Sequence[object]) -> None:
    """For items on their way to a list of the model's, which an exported program lacks."""
    if not is_fake_run():
        waiting.extend(items)
