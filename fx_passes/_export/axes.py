"""Finds the sizes that a file leaves open, and their names."""

import itertools
from collections.abc import Iterable
from typing import TypeAlias, cast

import torch
from torch.fx import GraphModule

from fx_passes._export.example import Inputs, name_of
from fx_passes._graph.blocks import controls_in
from fx_passes._lowering.torch_private import Path
from fx_passes._sandbox.harness import Harness

Axis: TypeAlias = tuple[Path, int]
Axes: TypeAlias = dict[str, list[Axis]]  # by the name of their size
_MOST_TRIES = 64  # for the axes of one size, to find those that grow together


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


def dynamic_axes(inputs: Inputs, harness: Harness) -> tuple[Axes, Axes]:
    """The sizes that a file must leave open, and the further ones that it may."""
    stated = _stated_axes(inputs, harness)
    further = _further_axes(inputs, stated, harness)
    if (larger := enlarged(inputs, stated | further, harness)) is not inputs:  # a 1 goes with any size
        stated = _stated_axes(larger, harness)
        further = _further_axes(larger, stated, harness)
    return stated, further


def _stated_axes(inputs: Inputs, harness: Harness) -> Axes:
    """Those that the guards leave open, and the batch."""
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
    return axes


def _further_axes(inputs: Inputs, stated: Axes, harness: Harness) -> Axes:
    """The other sizes of which no guard speaks, and that the module takes at any length: time, for one.

    An axis without which a stated size cannot grow is added to that.
    """
    left: list[Axis] = [
        (path, index)
        for path, tensor in inputs.tensors.items()
        for index in range(tensor.ndim)
        if not (path in inputs.facts and index in inputs.facts[path].axis_names(tensor.ndim))
        and not any((path, index) in group for group in stated.values())
    ]

    def free_with(group: list[Axis], size: int, most_first: bool) -> list[Axis]:
        alike = [axis for axis in left if size_of(inputs, axis) == size]
        counts = range(len(alike), 0, -1) if most_first else range(len(alike) + 1)
        subsets = (list(each) for count in counts for each in itertools.combinations(alike, count))
        candidates = [*itertools.islice(subsets, _MOST_TRIES), *([axis] for axis in alike)]
        found = next((each for each in candidates if _is_free(group + each, size, inputs, harness)), [])
        left[:] = [axis for axis in left if axis not in found]
        return found

    for group in stated.values():
        group += free_with(group, size_of(inputs, group[0]), most_first=False)
    sizes = dict.fromkeys(size_of(inputs, axis) for axis in left)
    if not any(control.is_loop for control in controls_in(cast(GraphModule, harness.model).graph)):
        sizes.pop(1, None)  # such an axis is there for its place, unless it is a sequence of one step
    groups = [
        group for size in sizes for group in _tied(free_with([], size, most_first=True), inputs, harness)
    ]
    further = {f"{name_of(group[0][0])}_{group[0][1]}": group for group in groups}
    return {name: group for name, group in further.items() if name not in stated}


def _is_free(group: list[Axis], size: int, inputs: Inputs, harness: Harness) -> bool:
    """A convolution with a stride may take one more pixel by chance."""
    return size > 0 and all(harness.accepts(resized(inputs, group, n).call) for n in (size + 1, 2 * size + 1))


def enlarged(inputs: Inputs, axes: Axes, harness: Harness) -> Inputs:
    """With more than one slice along each axis, since export would take a 1 for fixed."""
    for group in axes.values():
        if size_of(inputs, group[0]) == 1 and harness.accepts((larger := resized(inputs, group, 3)).call):
            inputs = larger
    return inputs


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
