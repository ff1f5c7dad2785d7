"""Infers an outline from example batches."""

from collections.abc import Sequence

import torch

from tensorlike._base.collector import uncollected
from tensorlike._base.errors import SpecError
from tensorlike._schemas.entries import batch_size_of, entries, stack_members
from tensorlike._schemas.outline import Keys, Outline, make_outline, parse_path, path_text
from tensorlike._spec.arrays import as_tensor, describe, readable
from tensorlike._spec.spec import Spec
from tensorlike._trees.containers import MODULE, kind_of
from tensorlike._trees.walks import require_tree, walk


@uncollected
def infer(batches: Sequence[object], ranges: bool, free_batch: bool = True) -> Outline:
    """The outline that all of `batches` meet, by default at any batch size."""
    for batch in batches:
        require_tree(batch, "batch")
        walk(batch)  # refuses cycles
    ranks = {_batch_rank(batch) if free_batch else 0 for batch in batches}
    rank = min(ranks)
    names = ["batch"] if rank == 1 else [f"batch{axis}" for axis in range(rank)]
    outline = _infer(batches, (), names, ranges) or Outline()
    return outline._replace(batch_size=" ".join(names)) if rank and len(ranks) == 1 else outline


def _batch_rank(batch: object) -> int:
    """The number of batch axes: a TensorDict's own, or else one if all the tensors share their first."""
    batch_size = batch_size_of(batch)
    if batch_size is not None:
        return len(batch_size)
    if kind_of(batch) is MODULE:
        return 0
    firsts = {tuple(shape[:1]) for shape in _shapes(batch)}
    return len(firsts.pop()) if len(firsts) == 1 else 0


def _shapes(node: object) -> list[Sequence[object]]:
    children = entries(node)
    if children is not None:
        return [shape for child in children.values() for shape in _shapes(child)]
    found = [describe(member.stacked) for member in stack_members(node)]
    return [description.shape or () for description in found if description is not None]


def _infer(nodes: Sequence[object], at: Keys, batch: list[str], ranges: bool) -> Outline | None:
    groups = [children for node in nodes if (children := entries(node)) is not None]
    parts = [member for node in nodes if entries(node) is None for member in stack_members(node)]
    tensors = [member for member in parts if describe(member.value) is not None]
    optional = any(member.value is None for member in parts)
    if not groups and not tensors:
        return None
    if len(tensors) < sum(member.value is not None for member in parts) or (groups and tensors):
        raise SpecError(f"{path_text(at) or 'batch'} is not the same kind of thing in every batch")
    if tensors:
        low, high = _value_range([member.value for member in tensors]) if ranges else (None, None)
        shape, dtypes = _shape_and_dtypes([member.stacked for member in tensors], batch)
        return make_outline(Spec(shape, dtype=dtypes, low=low, high=high, optional=optional))
    keys = dict.fromkeys(key for children in groups for key in children)
    found = {key: _infer([each.get(key) for each in groups], (*at, str(key)), batch, ranges) for key in keys}
    placed = [(parse_path((key,)), outline) for key, outline in found.items() if outline is not None]
    return make_outline(placed, optional=optional) if placed else None


def _shape_and_dtypes(values: list[object], batch: list[str]) -> tuple[str, set[str]]:
    descriptions = [description for value in values if (description := describe(value)) is not None]
    dtypes = {description.dtype for description in descriptions}
    by_rank: dict[int, list[Sequence[object]]] = {}
    for description in descriptions:
        if description.shape is None:
            return "...", dtypes
        by_rank.setdefault(len(description.shape), []).append(description.shape[len(batch) :])
    alternatives = [[*batch, *map(_axis_text, zip(*shapes, strict=True))] for shapes in by_rank.values()]
    return " | ".join(map(" ".join, alternatives)), dtypes


def _axis_text(sizes: Sequence[object]) -> str:
    return str(sizes[0]) if all(isinstance(size, int) and size == sizes[0] for size in sizes) else "_"


def _value_range(values: list[object]) -> tuple[float | None, float | None]:
    """The `low` and `high` that were seen; nothing where torch finds none, or there is NaN."""
    tensors = [readable(tensor.detach()) for value in values if (tensor := as_tensor(value)).numel()]
    if not tensors or any(t.is_complex() or t.is_meta or t.dtype == torch.uint64 for t in tensors):
        return None, None
    wide = [tensor.double() if tensor.is_floating_point() else tensor.long() for tensor in tensors]
    if any(tensor.isnan().any() for tensor in wide):
        return None, None
    return min(t.min().item() for t in wide), max(t.max().item() for t in wide)
