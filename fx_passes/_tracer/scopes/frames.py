"""The objects through which a rewritten function reports its loops and statements."""

import builtins
import itertools
import operator
import sys
from collections.abc import Callable, Iterable
from types import CellType, FunctionType

from torch import Tensor

from fx_passes._runtime.targets import columns
from fx_passes._tracer.recording import patching
from fx_passes._tracer.rewriting.constructs import Construct
from fx_passes._tracer.scopes import iterables
from fx_passes._tracer.scopes.loops import Loop
from fx_passes._tracer.scopes.recorder import PathRecorder
from fx_passes._tracer.scopes.scope import Scope
from fx_passes._tracer.values.sequences import TracedSequence, sequence_for
from fx_passes._tracer.values.traced import is_really


class Opener:
    """Rewritten code holds one as a constant."""

    def __init__(self, constructs: list[Construct]) -> None:
        self.constructs = constructs

    def open(self, thunk: FunctionType) -> "Frame":
        cells = dict(zip(thunk.__code__.co_freevars, thunk.__closure__ or (), strict=True))
        return Frame(self.constructs, cells)


class Frame:
    """One call of a rewritten function."""

    def __init__(self, constructs: list[Construct], cells: dict[str, CellType]) -> None:
        self._constructs = constructs
        self._cells = cells
        self._scopes: dict[int, Scope] = {}

    def _recorder(self, number: int) -> PathRecorder | None:
        """None unless this run records the construct as a scope."""
        recorder = patching.recorder()
        if not isinstance(recorder, PathRecorder):
            return None
        plan = recorder.strategy.scopes.get(self._constructs[number].key)
        return recorder if plan is not None and plan.problem is None else None

    def lazy(self, function: Callable[..., Iterable[object]], /, *args: object, **kwargs: object) -> object:
        if function is range and (recorder := patching.recorder()) is not None:
            args = tuple(recorder.converted(operator.index, n) if is_really(n, Tensor) else n for n in args)
        return iterables.Lazy(function, args, kwargs)

    def is_builtin(self, function: object, name: str) -> bool:
        return function is getattr(builtins, name)

    def columns(self, function: Callable[..., object], rows: Iterable[object]) -> object:
        """`zip(*rows)`."""
        recorder = patching.recorder()
        if function is not zip or recorder is None or not is_really(rows, TracedSequence):
            return function(*rows)
        found, step = columns(rows.value), recorder.log.call(columns, rows.step)
        recorder.assumptions.equal(recorder.log.lookup(len, step), len(found))
        return iter(
            [sequence_for(recorder, each, recorder.log.item(step, at)) for at, each in enumerate(found)]
        )

    def iterate(self, number: int, source: object) -> object:
        recorder, construct = self._recorder(number), self._constructs[number]
        if recorder is None or not iterables.has_items(source):
            return iterables.made(source)
        is_counted = recorder.strategy.scopes[construct.key].counts_rounds and not is_really(source, Tensor)
        if not (is_counted or iterables.varies(recorder, source)):
            return iterables.made(source)
        items = iterables.items_of(recorder, source)
        self._scopes[number] = loop = Loop(recorder, construct, self._cells, sys._getframe(1), items)
        loop.lists = [(each, len(each)) for each in iterables.lists_in(source)]
        return loop

    def repeat(self, number: int) -> Iterable[object]:
        if (recorder := self._recorder(number)) is None:
            return itertools.repeat(None)
        self._scopes[number] = loop = Loop(recorder, self._constructs[number], self._cells, sys._getframe(1))
        return loop

    def enter(self, number: int) -> None:
        if (recorder := self._recorder(number)) is not None:
            self._scopes[number] = Scope(recorder, self._constructs[number], self._cells, sys._getframe(1))
            self._scopes[number].open()

    def leave(self, number: int) -> None:
        if number in self._scopes:
            self._scopes.pop(number).leave()
