"""Writes a shape for each tensor of a function, from its calls. Every call that was seen fits the result.

Sizes that moved together get one name. One that never moved is a number, unless the model names it.
"""

import collections
import itertools
import math
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple, TypeAlias

from fx_passes._annotate.watching import UNEVEN

Series: TypeAlias = dict[int, int]  # a size, by the number of the call
Shapes: TypeAlias = dict[int, tuple[int, ...]]

_SIZE_WORDS: re.Pattern[str] = re.compile(
    r"dim|size|features|channels|width|height|len|hidden|classes|heads|(\b|_)(n|num|d)_"
)
# How many different values it takes to believe in arithmetic between sizes. A test's sizes may be in step.
_EVIDENCE_FOR_RESULTS, _EVIDENCE_FOR_ARGUMENTS = 3, 4


class SeenTensor(NamedTuple):
    """An argument or the result, or an item of one."""

    shapes: Shapes
    is_result: bool


class _Axis(NamedTuple):
    series: Series
    is_result: bool
    position: int  # negative after a variadic axis
    rank: int


def shape_texts(
    tensors: Mapping[Hashable, SeenTensor],
    numbers: Sequence[Mapping[str, int]],
    batches: Set[int],
    is_forward: bool,
) -> dict[Hashable, str]:
    """`numbers` has, for each call, the ints of the call and of its model by their text in a Spec."""
    layouts = _layouts(tensors)
    axes = [
        axis for layout in layouts.values() for shape in layout for axis in shape if isinstance(axis, _Axis)
    ]
    namer = _Namer(axes, numbers, _fixed_batch(axes, batches, is_forward))
    return {
        key: " | ".join(
            " ".join(namer.words[id(axis)] if isinstance(axis, _Axis) else axis for axis in shape)
            for shape in layout
        ).strip()
        for key, layout in layouts.items()
    }


def _layouts(tensors: Mapping[Hashable, SeenTensor]) -> dict[Hashable, list[list[_Axis | str]]]:
    """The alternatives of each tensor. Those whose ranks move together share a variadic axis instead."""
    splits = {key: _leading_parts(tensor.shapes) for key, tensor in tensors.items()}
    votes = collections.Counter(part for parts in splits.values() for part in parts)
    names: dict[Hashable, str] = {}
    layouts: dict[Hashable, list[list[_Axis | str]]] = {}
    for key, (shapes, is_result) in tensors.items():
        best = max(splits[key], key=votes.__getitem__, default=None)
        if best is not None and votes[best] > 1:
            name = names.setdefault(best, f"*batch{len(names) + 1 if names else ''}")
            tail = range(-splits[key][best], 0)
            layouts[key] = [[name, *(_axis(shapes, index, is_result) for index in tail)]]
            continue
        ranks = sorted({len(shape) for shape in shapes.values()})
        by_rank = {
            rank: {call: shape for call, shape in shapes.items() if len(shape) == rank} for rank in ranks
        }
        layouts[key] = [[_axis(by_rank[rank], index, is_result) for index in range(rank)] for rank in ranks]
    return layouts


def _leading_parts(shapes: Shapes) -> dict[Hashable, int]:
    """What a variadic axis might stand for in each call, with the number of axes after it; the best first."""
    ranks = {len(shape) for shape in shapes.values()}
    if len(ranks) == 1 or any(UNEVEN in shape for shape in shapes.values()):
        return {}
    tails = range(min(ranks) + 1)
    fixed = max(tail for tail in tails if len({shape[len(shape) - tail :] for shape in shapes.values()}) == 1)
    return {
        tuple((call, shape[: len(shape) - tail]) for call, shape in shapes.items()): tail
        for tail in sorted(tails, key=lambda tail: tail < fixed)
    }


def _axis(shapes: Shapes, index: int, is_result: bool) -> _Axis | str:
    series = {call: shape[index] for call, shape in shapes.items()}
    rank = len(next(iter(shapes.values())))
    return "_" if UNEVEN in series.values() else _Axis(series, is_result, index, rank)


def _count(series: Series) -> int:
    return len(set(series.values()))


class _Namer:
    """Gives each axis its word."""

    def __init__(self, axes: list[_Axis], numbers: Sequence[Mapping[str, int]], batch: Series | None) -> None:
        self.words: dict[int, str] = {}
        self._numbers = numbers
        self._taken: set[str] = {name for call in numbers for name in call}
        self._known: list[tuple[_Axis, str]] = []  # the first axis that got each word
        self._axes = axes
        self._batch = batch
        # Arguments explain results, and an axis that is always there explains one that is sometimes.
        for axis in sorted(axes, key=lambda a: (a.is_result, -len(a.series), 1 in a.series.values())):
            word = self._same_as(axis)
            if word is None:
                word = self._given_name(axis) or self._new_word(axis)
                self._known.append((axis, word))
            self.words[id(axis)] = word

    def _covering(self, axis: _Axis) -> list[tuple[_Axis, str]]:
        return [(other, word) for other, word in self._known if axis.series.keys() <= other.series.keys()]

    def _same_as(self, axis: _Axis) -> str | None:
        equal = [each for each in self._covering(axis) if axis.series.items() <= each[0].series.items()]
        if (
            _count(axis.series) == 1 and 1 in axis.series.values()
        ):  # more likely a kept axis than a batch of 1
            equal = [
                each for each in equal if each[0].position == axis.position or _count(each[0].series) == 1
            ]
        return min(equal, key=lambda each: each[0].position != axis.position, default=(None, None))[1]

    def _given_name(self, axis: _Axis) -> str | None:
        """An argument, an attribute or a constructor's argument that always had this value."""
        first = next(iter(axis.series))
        names = [
            name
            for name in self._numbers[first]
            if all(self._numbers[call].get(name) == size for call, size in axis.series.items())
            if all(part.isidentifier() for part in name.strip("{}").split("."))
        ]
        # A name in braces is looked up on every call, whichever shape it has.
        names = [name for name in names if "{" not in name or len(axis.series) == len(self._numbers)]
        if _count(axis.series) > 1:
            return next(iter(names), None)
        # One value may be equal by chance, so the name must read like a size, and have no rival.
        names = [name for name in names if _SIZE_WORDS.search(name) and not re.match(r"\{\w+\}", name)]
        meanings = {name.strip("{}").removeprefix("self.") for name in names}
        return names[0] if len(meanings) == 1 and axis.series[first] > 1 else None

    def _new_word(self, axis: _Axis) -> str:
        if _count(axis.series) == 1 and axis.series != self._batch:
            call, size = next(iter(axis.series.items()))
            # The number would be wrong for a model that is built with other arguments.
            given = [each for name, each in self._numbers[call].items() if name[0] != "{" and each > 1]
            made = [size for a, b in itertools.permutations(given, 2) for size in (a + b, a * b, a / b)]
            return "_" if size > 1 and size in given + made else str(size)
        return next(self._relations(axis), None) or self._new_name(axis)

    def _relations(self, axis: _Axis) -> Iterator[str]:
        """The ways to write the size in terms of earlier ones."""
        series = axis.series
        terms = [
            ([other.series[call] for call in series], word)
            for other, word in self._covering(axis)
            if _count(other.series) > 1 and re.fullmatch(r"[\w{}.]+", word)
            if other.is_result <= axis.is_result and self._is_bound_before(word, other, axis)
        ]
        sizes = list(series.values())
        for values, word in terms:
            if not axis.is_result and all(
                size in (1, value) for size, value in zip(sizes, values, strict=True)
            ):
                yield f"#{word}"
        if _count(series) < (_EVIDENCE_FOR_RESULTS if axis.is_result else _EVIDENCE_FOR_ARGUMENTS):
            return
        for values, word in terms:
            step, factor = sizes[0] - values[0], max(sizes) // max(*values, 1)
            divisor = max(values) // max(sizes)
            if sizes == [value * factor for value in values]:
                yield f"{factor}*{word}"
            if sizes == [value + step for value in values]:
                yield f"{word}{step:+}"
            if divisor and sizes == [value // divisor for value in values]:
                yield f"{word}//{divisor}"
        for (left, one), (right, other) in itertools.combinations_with_replacement(terms, 2):
            for symbol, combine in (("+", sum), ("*", math.prod)):
                if sizes == [combine(pair) for pair in zip(left, right, strict=True)]:
                    yield f"{one}{symbol}{other}"

    def _is_bound_before(self, word: str, source: _Axis, axis: _Axis) -> bool:
        """Arithmetic can use only the names that the matcher has met."""
        order = [id(each) for each in self._axes]
        return "{" in word or order.index(id(source)) < order.index(id(axis))

    def _new_name(self, axis: _Axis) -> str:
        first = ["batch"] if axis.position == 0 and (not axis.is_result or not self._known) else []
        later = (f"n{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain(first, "nmk", later) if name not in self._taken)
        self._taken.add(name)
        return name


def _fixed_batch(axes: list[_Axis], batches: Set[int], is_forward: bool) -> Series | None:
    """The very first axis, if it is likely a batch although it never moved, and no width equals it."""
    first = next(iter(axes), None)
    if first is None or first.position != 0:
        return None
    is_input = is_forward and first.rank > 1 and not first.is_result
    if not is_input and not batches >= {*first.series.values()}:
        return None
    is_ambiguous = any(axis.position and axis.series.items() <= first.series.items() for axis in axes)
    return None if is_ambiguous else first.series
