"""The symbols of one analysis: where each came from, and what the user calls it."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from torch.fx import Node

from fx_passes._analysis.sizes.algebra import Boolean, Expr, Symbol
from fx_passes._analysis.sizes.expressions import Size, Term, is_size, symbol, symbols_in, text_of
from fx_passes._analysis.sizes.facts import Dtypes, Items, KnownType, Rows, TensorFacts
from fx_passes._analysis.sizes.inferred import Inferred
from fx_passes._analysis.sizes.solver import SizeSolver

UNKNOWN_SIZE = "?"


class Source(NamedTuple):
    """The axis of a guarded value that a symbol stands for."""

    node: Node | None
    guard: Node | None
    label: str
    axis: int
    run: tuple[int, int] | None = None  # its place among the axes of a `*name`, and how many those are


class Symbols:
    """Makes the symbols, and writes sizes with the user's names. Those in `ones` are 1 from the start.

    `least` is the size from which the facts about a symbol hold.
    """

    def __init__(self, ones: frozenset[Size], least: int) -> None:
        self.least = least
        self.solver = SizeSolver()
        self.sources: dict[Size, Source] = {}
        self.names: dict[Size, str] = {}
        self.ones = ones
        self.count = 0
        self._shown: dict[Size, str] = {}
        self._uses: dict[str, int] = {}

    def new(self, source: Source | None = None, name: str | None = None) -> Size:
        made = self.fresh(name)
        if made in self.ones:
            return 1
        if source is not None:
            self.sources[made] = source
        return made

    def fresh(self, name: str | None = None) -> Symbol:
        self.count += 1
        made = symbol(f"n{self.count}")
        if name is not None:
            self.names[made] = name
        return made

    def since(self, count: int) -> set[Symbol]:
        """The symbols that were made after the first `count`."""
        return {symbol(f"n{number + 1}") for number in range(count, self.count)}

    @contextlib.contextmanager
    def using(self, solver: SizeSolver) -> Iterator[None]:
        """Goes by what is known on one path."""
        outer, self.solver = self.solver, solver
        try:
            yield
        finally:
            self.solver = outer

    def give_name(self, size: Size, name: str) -> None:
        """Names a symbol, unless it has a name already."""
        size = self.solver.simplified(size)
        if isinstance(size, Symbol):
            self.names.setdefault(size, name)

    def _name(self, size: Size) -> str:
        """A symbol's name. Sizes that merely have the same name may differ, so later ones get a number."""
        if size not in self.names:
            return f"{self.sources[size].label}.shape[{self.sources[size].axis}]"
        if size not in self._shown:
            name = self.names[size]
            count = self._uses[name] = self._uses.get(name, 0) + 1
            self._shown[size] = name if count == 1 else f"{name}_{count}"
        return self._shown[size]

    def forget_numbers(self) -> None:
        """Numbers the names afresh, now that more sizes are known to be equal."""
        self._shown, self._uses = {}, {}

    def text(self, expression: Term) -> str:
        expression = self.solver.simplified(expression)
        sources = [self.sources.get(size) for size in symbols_in(expression)]
        if any(source is not None and source.run is not None for source in sources):
            return UNKNOWN_SIZE
        is_named = all(size in self.names or size in self.sources for size in symbols_in(expression))
        return text_of(expression, self._name) if is_named else UNKNOWN_SIZE

    def shape(self, sizes: tuple[Size, ...]) -> tuple[int | str, ...] | None:
        """The sizes as they are shown. None if an operation took apart a `*name`, whose length is a guess."""
        sizes = self.solver.simplified_shape(sizes)
        runs = [source.run if (source := self.sources.get(size)) else None for size in sizes]
        shown: list[int | str] = []
        for axis, (size, run) in enumerate(zip(sizes, runs, strict=True)):
            if run is None:
                shown.append(size if type(size) is int else self.text(size))
                continue
            start, length = axis - run[0], run[1]
            if start < 0 or runs[start : start + length] != [(place, length) for place in range(length)]:
                return None
            if axis == start:
                shown.append(self.names[size])
        return tuple(shown)

    def inferred(self, value: object) -> Inferred:
        if isinstance(value, TensorFacts):
            shape = None if value.shape is None else self.shape(value.shape)
            return Inferred(value.dtypes.only if value.kind >= KnownType.ARRAY else None, shape)
        if isinstance(value, (tuple, list, dict)):
            parts = value.values() if isinstance(value, dict) else value
            is_shape = not isinstance(value, (Items, dict)) and all(map(is_size, parts))
            if is_shape and value:
                shape = self.shape(tuple(value))
                return Inferred(value=None if shape is None else str(Inferred(shape=shape)))
            return Inferred(items=tuple(map(self.inferred, parts)))
        if isinstance(value, Rows):
            return Inferred(
                value=f"{self.text(value.length)} x {self._item_text(value)}" if value.item else "[]"
            )
        if isinstance(value, Dtypes):
            return Inferred(value=None if value.only is None else str(value.only))
        if isinstance(value, Expr):
            return Inferred(value=self.text(value))
        if isinstance(value, Boolean):
            return Inferred(value=self.text(value))
        is_constant = isinstance(value, (int, float, str))
        return Inferred(value="" if value is None else repr(value) if is_constant else None)

    def _item_text(self, rows: Rows) -> str:
        item = self.inferred(rows.item)
        if item.shape is None or not rows.ragged:
            return str(item)
        shape = tuple(UNKNOWN_SIZE if axis in rows.ragged else size for axis, size in enumerate(item.shape))
        return str(Inferred(item.dtype, shape))

    def is_batch(self, size: Size) -> bool:
        return re.fullmatch(r"b|bs|\w*batch\w*", self.names.get(size, ""), re.IGNORECASE) is not None
