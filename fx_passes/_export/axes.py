"""Finds the sizes that a file leaves open, and their names."""

import itertools
from collections.abc import Iterable
from typing import TypeAlias

import torch

from fx_passes._export.example import Inputs, name_of
from fx_passes._lowering.torch_private import Path
from fx_passes._sandbox.harness import Harness

Axis: TypeAlias = tuple[Path, int]
Axes: TypeAlias = dict[str, list[Axis]]  # by the name of their size


def size_of(inputs: Inputs, axis: Axis) -> int:
    return inputs.tensors[axis[0]].shape[axis[1]]


def resized(inputs: Inputs, axes: Iterable[Axis], size: int) -> Inputs:
    """It repeats or drops slices, which keeps to most rules about values."""
    tensors = inputs.tensors
    for path, index in axes:
        tensor = tensors[path]
        if tensor.shape[index]:
            tensors[path] = tensor.index_select(
                index, torch.arange(size, device=tensor.device) % tensor.shape[index]
            )
    return inputs.with_tensors(tensors)


def dynamic_axes(inputs: Inputs, harness: Harness) -> tuple[Inputs, Axes]:
    """Also gives the example more than one slice along each, since export would take a 1 for fixed."""
    named: Axes = {}
    undescribed: list[Axis] = []
    for path, tensor in inputs.tensors.items():
        names = inputs.facts[path].axis_names(tensor.ndim) if path in inputs.facts else {}
        undescribed += [(path, index) for index in range(tensor.ndim) if index not in names]
        for index, name in sorted(names.items()):
            if name is not None:
                named.setdefault(name or f"{name_of(path)}_{index}", []).append((path, index))
    axes: Axes = {}
    for name, group in _with_batch(named, undescribed, inputs, harness).items():
        for count, tied in enumerate(_tied(group, inputs, harness), 1):
            axes[name if count == 1 else f"{name}_{count}"] = tied
    _join_those_that_go_together(axes, inputs, harness)
    for group in axes.values():
        if size_of(inputs, group[0]) == 1 and harness.accepts((larger := resized(inputs, group, 3)).call):
            inputs = larger
    return inputs, axes


def _with_batch(named: Axes, undescribed: list[Axis], inputs: Inputs, harness: Harness) -> Axes:
    """Takes the first axis of the first input for the batch, and with it one of that size in each other."""
    first = next(((path, 0) for path, tensor in inputs.tensors.items() if tensor.ndim), None)
    name = next((name for name, group in named.items() if first in group), "batch" * (first in undescribed))
    if first is None or not name:
        return named
    size, stated = size_of(inputs, first), named.get(name, [])
    alike = [axis for axis in undescribed if size_of(inputs, axis) == size and axis[0] not in dict(stated)]
    choices = [list(own) for _, own in itertools.groupby(alike, key=lambda axis: axis[0])]
    # The state of a recurrent layer has its batch in second place.
    for place in (0, 1) if choices else ():
        guessed = [own[0] if first in own else own[:2][-place] for own in choices]
        if harness.accepts(resized(inputs, stated + guessed, size + 1).call):
            return {**named, name: stated + guessed}
    return named


def _tied(group: list[Axis], inputs: Inputs, harness: Harness) -> list[list[Axis]]:
    """Splits off the axes that share a name by chance: two guards know nothing of each other's names."""
    by_size: dict[int, list[Axis]] = {}
    free: list[list[Axis]] = []
    for axis in group:
        size = size_of(inputs, axis)
        if len(group) > 1 and size != 1 and harness.accepts(resized(inputs, [axis], size + 1).call):
            free.append([axis])
        else:
            by_size.setdefault(size, []).append(axis)
    return sorted([*by_size.values(), *free], key=lambda tied: group.index(tied[0]))


def _join_those_that_go_together(axes: Axes, inputs: Inputs, harness: Harness) -> None:
    """An operation may need two sizes to be equal although their names differ. They keep the first name."""

    def can_grow(group: list[Axis]) -> bool:
        return harness.accepts(resized(inputs, group, size_of(inputs, group[0]) + 1).call)

    for first, second in itertools.combinations(list(axes), 2):
        if {first, second} <= axes.keys() and size_of(inputs, axes[first][0]) == size_of(
            inputs, axes[second][0]
        ):
            both = axes[first] + axes[second]
            if not can_grow(axes[second]) and can_grow(both):
                axes[first] = both
                del axes[second]
