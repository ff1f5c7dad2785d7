"""Finds a `view` or a `reshape` that stands where a transpose belongs."""

import itertools
import math
import operator
from collections.abc import Callable, MutableMapping, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from tensorlike._internal import Site

_RESHAPES = ("view", "reshape", "view_as", "reshape_as", "unflatten", "flatten")
_KEEP_PADDING: tuple[str, ...] = (*_RESHAPES, "__getitem__", "narrow", "contiguous")
_MAY_REORDER = ("__getitem__", "index_select", "gather", "take_along_dim", "sort", "cat", "stack")


class Scramble(NamedTuple):
    """A reshape whose result has the operand's sizes in another order."""

    site: Site
    before: tuple[int, ...]
    after: tuple[int, ...]


class Reshapes:
    """Sees every operation of one call."""

    def __init__(self) -> None:
        self.scrambles: dict[Site, Scramble] = {}
        # The sizes that a tensor's first axis was merged from, as for a layer that takes one batch axis.
        self._merged: MutableMapping[Tensor, tuple[int, ...]] = WeakIdKeyDictionary()
        # To pad and then reshape is the way to skew a matrix, as relative attention does.
        self._padded: MutableMapping[Tensor, None] = WeakIdKeyDictionary()

    def see(
        self, name: str, operands: Sequence[Tensor], results: Sequence[Tensor], site: Callable[[], Site]
    ) -> None:
        if not operands:
            return
        first, result = operands[0], results[0]
        if _pads(name, operands) or (name in _KEEP_PADDING and first in self._padded):
            self._padded[result] = None
        elif name in _RESHAPES and first.numel() == result.numel() > 1 and first.dtype == result.dtype:
            before = self._merged.get(first, tuple(first.shape[:1])) + tuple(first.shape[1:])
            after = tuple(result.shape)
            if _moves_an_axis(before, after):
                place = site()
                self.scrambles.setdefault(place, Scramble(place, before, after))
            elif after[0] in (ends := _ends(before))[1:]:
                self._merged[result] = before[: ends.index(after[0]) + 1]
        elif self._merged and name not in _MAY_REORDER and (sizes := self._merged.get(first)):
            for each in results:
                if each.shape[:1] == first.shape[:1]:
                    self._merged[each] = sizes


def _pads(name: str, operands: Sequence[Tensor]) -> bool:
    is_join = name in ("cat", "concat", "concatenate")
    return name == "pad" or (is_join and any(1 in each.shape and not each.any() for each in operands))


def _ends(shape: Sequence[int]) -> list[int]:
    """How many blocks the elements fall into, after each axis."""
    return [*itertools.accumulate(shape, operator.mul)]


def _moves_an_axis(before: Sequence[int], after: Sequence[int]) -> bool:
    """Whether it does more than split and merge neighbours, and yet its sizes are those that it found."""
    if all(max(pair) % min(pair) == 0 for pair in itertools.product(_ends(before), _ends(after))):
        return False
    old, new = _places(before), _places(after)
    is_moved = any(old[size].isdisjoint(new[size]) for size in old.keys() & new.keys() - {1})
    return is_moved or _are_products(after, before) or _are_products(before, after)


def _places(shape: Sequence[int]) -> dict[int, set[int]]:
    places: dict[int, set[int]] = {}
    for size, end in zip(shape, _ends(shape), strict=True):
        places.setdefault(size, set()).add(end)
    return places


def _are_products(coarse: Sequence[int], fine: Sequence[int]) -> bool:
    """Whether each size of one shape is a product of whole sizes of the other, in any order."""
    left = [*coarse]
    for size in sorted(fine, reverse=True):
        if (index := next((index for index, each in enumerate(left) if each % size == 0), None)) is not None:
            left[index] //= size
    return math.prod(left) == 1
