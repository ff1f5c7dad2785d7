"""What is known of a value that is one of two: after a branch, or at the start of any round of a loop."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

from fx_passes._analysis.sizes.algebra import Eq, Symbol, expand
from fx_passes._analysis.sizes.expressions import (
    Size,
    is_size,
    minus,
    plain,
    plus,
    substituted,
    symbols_in,
    times,
)
from fx_passes._analysis.sizes.facts import Dtypes, Items, KnownType, Rows, SomeFloat, TensorFacts, mapped
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._analysis.sizes.symbols import Symbols

_Mutable: TypeAlias = TensorFacts | Dtypes


class Copies:
    """Copies of the facts that guards add to, so that what one path learns stays on that path."""

    def __init__(self) -> None:
        self.tensors: dict[TensorFacts, TensorFacts] = {}
        self.dtypes: dict[Dtypes, Dtypes] = {}

    def of(self, value: object) -> Any:
        return mapped(value, self._copy)

    def _copy(self, value: object) -> object:
        if isinstance(value, Dtypes):
            return self.dtypes.setdefault(value, dataclasses.replace(value))
        if isinstance(value, TensorFacts) and value not in self.tensors:
            dtypes, members = self.of((value.dtypes, value.members))
            self.tensors[value] = dataclasses.replace(value, dtypes=dtypes, members=members)
        return self.tensors[value] if isinstance(value, TensorFacts) else value

    @property
    def originals(self) -> dict[_Mutable, _Mutable]:
        pairs: list[tuple[_Mutable, _Mutable]] = [*self.tensors.items(), *self.dtypes.items()]
        return {copy: original for original, copy in pairs}


class Join:
    """Keeps what holds on both of two paths, each of which has its own solver."""

    def __init__(
        self, symbols: Symbols, one: SizeSolver, other: SizeSolver, originals: Mapping[_Mutable, _Mutable]
    ) -> None:
        self._symbols = symbols
        self._one = one
        self._other = other
        self._originals = originals
        self.is_lossy = False  # whether a path knew a shape or a dtype that the result lacks

    def values(self, a: object, b: object) -> Any:
        if isinstance(a, TensorFacts) and isinstance(b, TensorFacts):
            return self.tensors(a, b)
        if isinstance(a, Rows) and isinstance(b, Rows):
            return self.rows(a, b, self._size(a.length, b.length))
        if isinstance(a, Dtypes) and isinstance(b, Dtypes):
            return self._dtypes(a, b)
        if isinstance(a, tuple) and isinstance(b, tuple) and (type(a), len(a)) == (type(b), len(b)):
            parts = map(self.values, a, b)
            if isinstance(a, Items) and isinstance(b, Items):
                return Items.of(parts, a.fields if a.fields == b.fields else ())
            return tuple(parts)
        if is_size(a) and is_size(b):
            size = self._size(a, b)
            may_be_negative = not (self._one.decide(a >= 0) and self._other.decide(b >= 0))
            return SomeFloat(True) if may_be_negative and self._is_new(size, a, b) else size
        if type(a) is type(b) and not isinstance(a, (tuple, list, dict, slice)) and a == b:
            return a
        self.is_lossy |= not (type(a) is type(b) is bool)
        kinds = {_is_whole(a), _is_whole(b)}
        return SomeFloat(True in kinds) if kinds in ({True}, {False}) else TensorFacts()

    def tensors(self, a: TensorFacts, b: TensorFacts) -> TensorFacts:
        original = self._originals.get(a)
        if isinstance(original, TensorFacts) and original is self._originals.get(b):
            return original
        result = self._alike(a, b, self._shape(a.shape, b.shape))
        result.identity = a.identity if a.identity is b.identity else result.identity
        return result

    def _alike(self, a: TensorFacts, b: TensorFacts, shape: tuple[Size, ...] | None) -> TensorFacts:
        guards = {each.guarded_by for each in (a, b) if each.kind is not KnownType.TENSOR}
        return TensorFacts(
            min(a.kind, b.kind),
            shape,
            self._dtypes(a.dtypes, b.dtypes),
            shares_dtypes=True,
            device=a.device if a.device == b.device else None,
            met=tuple(spec for spec in a.met if spec in b.met),
            guarded_by=guards.pop() if len(guards) == 1 else None,
        )

    def refine(self, original: TensorFacts, a: TensorFacts, b: TensorFacts) -> None:
        """Adds to the facts about a value what both paths have learnt of it."""
        was_lossy = self.is_lossy
        both = self._alike(a, b, self._shape(a.shape, b.shape) if original.shape is None else original.shape)
        original.kind, original.shape, original.device = both.kind, both.shape, both.device
        original.met, original.guarded_by = both.met, both.guarded_by
        self.is_lossy = was_lossy or (a.shape is not None and b.shape is not None and self.is_lossy)

    def rows(self, a: Rows, b: Rows, length: Size) -> Rows:
        """A sequence whose items are those of either."""
        if a.item is None or b.item is None:
            only = b if a.item is None else a
            item = only.item and self._alike(only.item, only.item, only.item.shape)
            return Rows(length, item, only.ragged)
        ours, theirs = a.item.shape, b.item.shape
        if ours is None or theirs is None or len(ours) != len(theirs):
            return Rows(length, self._alike(a.item, b.item, None))
        sizes = [self._common(*pair) for pair in zip(ours, theirs, strict=True)]
        ragged = a.ragged | b.ragged | {axis for axis, size in enumerate(sizes) if size is None}
        return Rows(length, self._alike(a.item, b.item, tuple(size or 0 for size in sizes)), ragged)

    def _shape(self, a: tuple[Size, ...] | None, b: tuple[Size, ...] | None) -> tuple[Size, ...] | None:
        if a is not None and b is not None and len(a) == len(b):
            pairs = zip(self._one.simplified_shape(a), self._other.simplified_shape(b), strict=True)
            # A new symbol would be taken for a size that does not broadcast.
            are_small = [any(type(n) is int and n < self._symbols.least for n in pair) for pair in pairs]
            sizes = tuple(map(self._size, a, b))
            if not any(small and self._is_new(*s) for small, *s in zip(are_small, sizes, a, b, strict=True)):
                return sizes
        self.is_lossy |= a is not None or b is not None
        return None

    def _common(self, a: Size, b: Size) -> Size | None:
        """An expression that is `a` on the one path and `b` on the other."""
        if a == b:
            return a
        sizes = dict.fromkeys([a, b, self._one.simplified(a), self._other.simplified(b)])
        return next((s for s in sizes if self._one.decide(Eq(s, a)) and self._other.decide(Eq(s, b))), None)

    def _size(self, a: Size, b: Size) -> Size:
        if (size := self._common(a, b)) is not None:
            return size
        self.is_lossy, names = True, self._symbols.names
        return self._symbols.fresh(names.get(a) if names.get(a) == names.get(b) else None)

    def _is_new(self, size: Size, a: Size, b: Size) -> bool:
        return self._common(a, b) is None

    def _dtypes(self, a: Dtypes, b: Dtypes) -> Dtypes:
        original = self._originals.get(a, a)
        if isinstance(original, Dtypes) and original is self._originals.get(b, b):
            return original
        self.is_lossy |= a.options != b.options
        return Dtypes(a.options | b.options)


def _is_whole(value: object) -> bool | None:
    """None for what is no number."""
    if isinstance(value, SomeFloat):
        return value.is_whole
    return True if is_size(value) else False if type(value) is float else None


@dataclasses.dataclass
class Rounds:
    """What the guesses about one loop have settled on."""

    index: Symbol
    # The sizes and dtypes that are new in each round.
    free: set[Size | Dtypes] = dataclasses.field(default_factory=set)

    def at(self, guess: object, index: Size) -> Any:
        """A guess, which is written in terms of the round's index, for one round."""

        def changed(value: object) -> object:
            if isinstance(value, Rows):
                return dataclasses.replace(value, length=substituted(value.length, {self.index: index}))
            if isinstance(value, TensorFacts):
                return dataclasses.replace(value, shape=mapped(value.shape, changed), identity=object())
            return substituted(value, {self.index: index}) if is_size(value) else value

        return mapped(guess, changed)


class Widening(Join):
    """Loosens a guess about the start of a round until it also covers what that round hands to the next.

    A size is first guessed to stay, then to grow by the same amount in each round, and then to be anything.
    `local` has the symbols that the round made.
    """

    def __init__(
        self, symbols: Symbols, solver: SizeSolver, copies: Copies, rounds: Rounds, local: set[Symbol]
    ) -> None:
        super().__init__(symbols, SizeSolver(), solver, copies.originals)
        self._rounds = rounds
        self._varying: set[object] = {rounds.index, *local, *rounds.free}

    def tensors(self, a: TensorFacts, b: TensorFacts) -> TensorFacts:
        return self._alike(a, b, self._shape(a.shape, b.shape))

    def rows(self, a: Rows, b: Rows, length: Size) -> Rows:
        joined = super().rows(a, b, length)
        sizes = () if joined.item is None else joined.item.shape or ()
        varying = {axis for axis, size in enumerate(sizes) if symbols_in(size) & self._varying}
        return dataclasses.replace(joined, ragged=joined.ragged | varying)

    def _common(self, a: Size, b: Size) -> Size | None:
        following = substituted(a, {self._rounds.index: self._rounds.index + 1})
        return a if following == b or self._other.decide(Eq(following, b)) else None

    def _size(self, a: Size, b: Size) -> Size:
        index = self._rounds.index
        if a in self._rounds.free or self._common(a, b) is not None:
            return a
        step = plain(expand(minus(b, a)))
        if not (symbols_in(step) | symbols_in(a)) & self._varying:
            return plain(expand(plus(a, times(step, index - 1))))
        self._rounds.free.add(size := self._symbols.fresh())
        return size

    def _is_new(self, size: Size, a: Size, b: Size) -> bool:
        return size in self._rounds.free

    def _dtypes(self, a: Dtypes, b: Dtypes) -> Dtypes:
        is_free = a in self._rounds.free or a.only is not None
        if self._originals.get(b, b) is a or (is_free and b.options <= a.options):
            return a
        self._rounds.free.add(dtypes := Dtypes(a.options | b.options))
        return dtypes


def outline(value: object) -> object:
    """Equal for two guesses that claim the same."""
    if isinstance(value, TensorFacts):
        is_array = value.kind >= KnownType.ARRAY or value.met
        return value.kind, value.shape, is_array and value.dtypes, value.device, value.met, value.guarded_by
    if isinstance(value, Rows):
        return value.length, outline(value.item), value.ragged
    return tuple(map(outline, value)) if isinstance(value, tuple) else (type(value), value)
