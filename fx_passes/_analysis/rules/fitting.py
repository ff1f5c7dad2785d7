"""What the rules are written with: shapes, and questions about their sizes."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from fx_passes._analysis.sizes.algebra import Eq, Symbol
from fx_passes._analysis.sizes.expressions import Condition, Size, is_size, minus, symbols_in
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._analysis.sizes.symbols import Symbols

Sizes: TypeAlias = Sequence[Size]
# It takes a `Fitting` and the call's arguments, and gives the result's sizes, or a `Several`.
Rule: TypeAlias = Callable[..., "Sizes | Several"]


class NoRuleError(Exception):
    """The call is unusual, or it fails."""


class Shape(tuple[Size, ...]):
    """Stands for a tensor among the arguments of a rule."""


class Several:
    """The shapes of a call's results."""

    def __init__(self, shapes: Sequence[Sizes]) -> None:
        self.shapes = shapes


def given(is_usual: object) -> None:
    if not is_usual:
        raise NoRuleError


def shape_of(value: object) -> Shape:
    if not isinstance(value, Shape):
        raise NoRuleError
    return value


def whole(value: object) -> int:
    if type(value) is not int:
        raise NoRuleError
    return value


def axis_of(dim: object, rank: int) -> int:
    given(-rank <= whole(dim) < rank)
    return whole(dim) % rank


def listed(values: Sequence[object]) -> list[Size]:
    """Sizes that were given one by one, or as one sequence."""
    only = values[0] if len(values) == 1 else None
    if isinstance(only, (tuple, list)) and not isinstance(only, Shape):
        values = only
    sizes = [value for value in values if is_size(value)]
    given(len(sizes) == len(values))
    return sizes


@functools.lru_cache(maxsize=4096)
def _holds_from(least: int, difference: Size) -> bool:
    return SizeSolver(least=least).decide(difference >= 0) is True


class Fitting:
    """Answers one rule's questions, and gathers the `equalities` that the call needs."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._solver: SizeSolver = symbols.solver
        self.is_proof: bool = symbols.least == 0
        self.equalities: list[Condition] = []

    def unknown(self) -> Size:
        return self._symbols.new()

    def at_least(self, size: Size, bound: Size) -> bool:
        """Whether `size >= bound` surely holds."""
        difference = minus(size, bound)
        if isinstance(difference, int):
            return difference >= 0
        if _holds_from(0, difference):
            return True
        answer = self._solver.decide(difference >= 0)
        return _holds_from(self._symbols.least, difference) if answer is None else answer

    def is_large(self, size: Size) -> bool:
        """Whether an axis is surely neither 0 nor 1. Short of a proof, any that varies counts as such."""
        return self.at_least(size, 2) or not (self.is_proof or isinstance(size, int))

    def may_reach(self, size: Size, bound: Size) -> None:
        """Declines if `size >= bound` cannot hold."""
        difference = minus(size, bound)
        if isinstance(difference, int) or not self.is_proof:
            given(self._solver.decide(difference >= 0) is not False)

    def equal(self, one: Size, other: Size) -> Size:
        """The size of two axes that must agree."""
        if one == other:
            return one
        given(not (isinstance(one, int) and isinstance(other, int)))
        if not self.is_proof and (answer := self._solver.decide(condition := Eq(one, other))) is not True:
            pairs = ((one, other), (other, one))
            is_free = any(
                isinstance(a, Symbol) and a not in symbols_in(b) and self.is_large(b) for a, b in pairs
            )
            given(answer is None and is_free and self.equalities in ([], [condition]))
            self.equalities = [condition]
        return other if isinstance(other, int) else one

    def broadcast(self, *shapes: Sizes) -> list[Size]:
        columns = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        return [functools.reduce(self._broadcast, column) for column in columns][::-1]

    def _broadcast(self, one: Size, other: Size) -> Size:
        if one == other or 1 in (one, other):
            return other if one == 1 else one
        if self.is_large(one) and self.is_large(other):
            return self.equal(one, other)
        given(self.is_proof and not (isinstance(one, int) and isinstance(other, int)))
        fixed = [size for size in (one, other) if isinstance(size, int) or self.is_large(size)]
        return fixed[0] if fixed else one if self._solver.decide(Eq(one, other)) else self.unknown()

    def expands_to(self, shape: Sizes, target: Sizes) -> None:
        given(len(shape) <= len(target))
        for size, wanted in zip(reversed(shape), reversed(target), strict=False):
            if size != 1:
                self.equal(size, wanted)
