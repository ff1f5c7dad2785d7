"""Follows sequences whose length varies: what `unbind` and `split` give, and lists that a loop fills."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence

from fx_passes._analysis.joins import Join
from fx_passes._analysis.sizes.expressions import SYMPY, Size, is_size, plain
from fx_passes._analysis.sizes.facts import Dtypes, Items, KnownType, Rows, SomeFloat, TensorFacts
from fx_passes._analysis.sizes.symbols import Symbols
from fx_passes._graph.calls import TorchCall
from fx_passes._graph.wiring import JOINS

_FEW = 16  # results, which are then followed one by one
_CUTS: dict[str, tuple[str, ...]] = {
    "unbind": ("input", "dim"),
    "split": ("tensor", "split_size", "dim"),
    "chunk": ("input", "chunks", "dim"),
}


class Sequences:
    """Each method gives None where it cannot tell."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols

    def cut(self, call: TorchCall, args: Sequence[object], kwargs: Mapping[str, object]) -> Rows | None:
        """The pieces of a tensor, unless they are a known few."""
        if call.name not in _CUTS or call.space not in ("torch", "Tensor") or not args:
            return None
        given = {**dict(zip(_CUTS[call.name], args, strict=False)), **kwargs}
        tensor, dim, width = args[0], given.get("dim", 0), given.get("split_size", 1)
        if not isinstance(tensor, TensorFacts) or type(dim) is not int or not is_size(width):
            return None
        item = TensorFacts(KnownType.TENSOR, None, tensor.dtypes, shares_dtypes=True, device=tensor.device)
        if (shape := tensor.shape) is None:
            return Rows(self._symbols.fresh(), item)
        if not -len(shape) <= dim < len(shape):
            return None
        axis, size = dim % len(shape), self._symbols.solver.simplified(shape[dim])
        if call.name == "chunk" or (type(size) is int and type(width) is int and size <= _FEW * width):
            return None
        if call.name == "unbind":
            item.shape = shape[:axis] + shape[axis + 1 :]
            return Rows(size, item)
        item.shape = shape
        if type(width) is not int or width <= 0:
            return Rows(self._symbols.fresh(), item, frozenset([axis]))
        count = plain(SYMPY["Max"](1, SYMPY["FloorDiv"](size + width - 1, width)))
        return Rows(count, item, frozenset([axis]))

    def listed(self, items: Sequence[object]) -> Rows:
        rows = Rows(0, None)
        for item in items:
            rows = self.appended(rows, item)
        return rows

    def appended(self, rows: Rows, item: object) -> Rows:
        solver = self._symbols.solver
        one = Rows(1, item if isinstance(item, TensorFacts) else TensorFacts())
        return Join(self._symbols, solver, solver, {}).rows(rows, one, rows.length + 1)

    def read(self, target: object, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """The length of a sequence, an item, or the tensor that its items make up."""
        rows = args[0] if args else None
        if isinstance(rows, Items) and target is operator.getitem and type(args[1]) is not int:
            rows = self.listed(rows) if _is_index(args[1]) else None
        if not isinstance(rows, Rows):
            return None
        if target is len:
            return rows.length
        if target is operator.getitem and _is_index(args[1]):
            return self._item(rows)
        dim = args[1] if len(args) > 1 else kwargs.get("dim", 0)
        if target in JOINS and type(dim) is int and kwargs.keys() <= {"dim"}:
            return self._joined(rows, dim, target is JOINS[0])
        return None

    def _item(self, rows: Rows) -> TensorFacts | None:
        if rows.item is None:
            return None
        dtypes = Dtypes(rows.item.dtypes.options)
        shape = rows.item.shape and tuple(
            self._symbols.fresh() if axis in rows.ragged else size
            for axis, size in enumerate(rows.item.shape)
        )
        return dataclasses.replace(rows.item, shape=shape, dtypes=dtypes, members={}, identity=object())

    def _joined(self, rows: Rows, dim: int, stacks: bool) -> TensorFacts | None:
        item = self._item(rows)
        if item is None or item.shape is None or item.kind is not KnownType.TENSOR:
            return None
        shape: list[Size] = list(item.shape)
        if not -len(shape) - stacks <= dim < len(shape) + stacks:
            return None
        axis = dim % (len(shape) + stacks)
        if stacks:
            shape.insert(axis, rows.length)
        elif axis not in rows.ragged:
            shape[axis] *= rows.length
        dtypes = item.dtypes if item.dtypes.only else Dtypes()  # different ones are promoted
        return TensorFacts(KnownType.TENSOR, tuple(shape), dtypes, device=item.device)


def _is_index(value: object) -> bool:
    return is_size(value) or value == SomeFloat(True)
