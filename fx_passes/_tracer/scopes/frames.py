"""The objects through which a rewritten function reports its loops and statements."""

import builtins
import itertools
import operator
import sys
from collections.abc import Callable, Iterable
from types import CellType, FrameType, FunctionType

from torch import Tensor

from fx_passes._runtime.targets import columns
from fx_passes._tracer.recording import patching
from fx_passes._tracer.rewriting.comprehensions import LAZY
from fx_passes._tracer.rewriting.constructs import Construct
from fx_passes._tracer.scopes import iterables
from fx_passes._tracer.scopes.generators import Taker, YieldingLoop, is_generator
from fx_passes._tracer.scopes.loops import Loop
from fx_passes._tracer.scopes.recorder import PathRecorder
from fx_passes._tracer.scopes.scope import Running, Scope
from fx_passes._tracer.values.sequences import TracedSequence, TracedTuple, can_be_traced, sequence_for
from fx_passes._tracer.values.traced import is_really, real_value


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
        self._scopes: dict[int, Scope | Taker] = {}

    def _recorder(self, number: int) -> PathRecorder | None:
        """None unless this run records the construct as a scope."""
        recorder = patching.recorder()
        if not isinstance(recorder, PathRecorder):
            return None
        plan = recorder.strategy.scopes.get(self._constructs[number].key)
        return recorder if plan is not None and plan.problem is None else None

    def lazy(self, function: Callable[..., Iterable[object]], /, *args: object, **kwargs: object) -> object:
        if not any(function is each for each in LAZY):  # it only has such a name
            return function(*map(iterables.made, args), **kwargs)
        if function is range and (recorder := patching.recorder()) is not None:
            args = tuple(recorder.converted(operator.index, n) if is_really(n, Tensor) else n for n in args)
        return iterables.Lazy(function, args, kwargs)

    def is_builtin(self, function: object, name: str) -> bool:
        return function is getattr(builtins, name)

    def is_list(self, value: object) -> bool:
        return can_be_traced(real_value(value))

    def columns(self, function: Callable[..., object], rows: Iterable[object], /, **options: bool) -> object:
        """`zip(*rows)`."""
        recorder = patching.recorder()
        if function is not zip or recorder is None or not is_really(rows, TracedSequence):
            return function(*rows, **options)
        found, step = columns(rows.value, **options), recorder.log.call(columns, rows.step)
        step.kwargs = {name: True for name, value in options.items() if value}
        recorder.assumptions.equal(recorder.log.lookup(len, step), len(found))
        return iter(
            [sequence_for(recorder, each, recorder.log.item(step, at)) for at, each in enumerate(found)]
        )

    def listed(self, copy: Callable[[object], object], source: object, is_wanted: bool) -> object:
        """What a builtin or a star is to take all the items of. `copy` is a loop that appends them."""
        is_long = (
            is_really(source, Tensor) or is_really(source, TracedTuple) or type(source) is iterables.Lazy
        )
        is_loop = is_generator(source) or (is_long and iterables.has_items(source))
        return copy(source) if is_wanted and is_loop else iterables.made(source)

    def joined(self, first: list[object], more: Iterable[object]) -> list[object]:
        """`[*first, *more]`."""
        items: list[object] = more.applied(list) if is_really(more, TracedSequence) else [*more]
        return items if type(first) is list and not first else first + items

    def as_tuple(self, items: list[object]) -> object:
        return items.applied(tuple) if is_really(items, TracedSequence) else tuple(items)

    def unpacked(self, source: Iterable[object], before: int, after: int) -> list[object]:
        """The values of the targets in `a, *rest, z = source`."""
        items = self.joined([], source)
        if items.__len__() < before + after:
            raise ValueError(
                f"not enough values to unpack (expected at least {before + after}, got {len(items)})"
            )
        ends = [items[position] for position in [*range(before), *range(-after, 0)]]
        return [*ends[:before], items[before : -after or None], *ends[before:]]

    def mapping(self, pairs: list[tuple[object, object]]) -> object:
        return pairs.applied(dict) if is_really(pairs, TracedSequence) else dict(pairs)

    def iterate(self, number: int, source: object) -> object:
        if is_generator(source):
            return self._taken(number, source, sys._getframe(1))
        recorder, construct = self._recorder(number), self._constructs[number]
        if recorder is None or not iterables.has_items(source):
            return iterables.made(source)
        is_counted = recorder.strategy.scopes[construct.key].counts_rounds and not is_really(source, Tensor)
        is_loop = is_counted or iterables.varies(recorder, source)
        if not is_loop or (running := self._running(recorder, number, sys._getframe(1))) is None:
            return iterables.made(source)
        loop = self._loop(recorder, number, running, iterables.items_of(recorder, source))
        loop.lists = [(each, len(each)) for each in iterables.lists_in(source)]
        return loop

    def repeat(self, number: int) -> Iterable[object]:
        recorder = self._recorder(number)
        if recorder is None or (running := self._running(recorder, number, sys._getframe(1))) is None:
            return itertools.repeat(None)
        return self._loop(recorder, number, running, None)

    def _running(self, recorder: PathRecorder, number: int, frame: FrameType) -> Running | None:
        """None for a loop that yields to anything but a `for` of a rewritten function."""
        running = Running(self._constructs[number], self._cells, [frame])
        if not running.construct.yields:
            return running
        if isinstance(taker := recorder.takers.get(frame), Taker):
            return running.within(taker.running)
        recorder.want_takers()
        return None

    def _loop(
        self, recorder: PathRecorder, number: int, running: Running, items: iterables.Items | None
    ) -> Loop:
        self._scopes[number] = loop = (YieldingLoop if running.construct.yields else Loop)(
            recorder, running, items
        )
        return loop

    def _taken(self, number: int, source: object, frame: FrameType) -> object:
        recorder = patching.recorder()
        if (
            not isinstance(recorder, PathRecorder)
            or (running := self._running(recorder, number, frame)) is None
        ):
            return iterables.made(source)
        self._scopes[number] = taker = Taker(recorder, running, source)
        return taker

    def enter(self, number: int) -> None:
        if (recorder := self._recorder(number)) is not None:
            running = Running(self._constructs[number], self._cells, [sys._getframe(1)])
            self._scopes[number] = scope = Scope(recorder, running)
            scope.open()

    def leave(self, number: int) -> None:
        if number in self._scopes:
            self._scopes.pop(number).leave()
