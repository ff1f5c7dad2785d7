"""A loop as a scope, and the object through which a rewritten function reports its loops and statements."""

import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor

from fx_passes._live.places import MISSING
from fx_passes._tracer.recording import patching
from fx_passes._tracer.rewriting.constructs import Construct
from fx_passes._tracer.scopes.recorder import Choice, DeadEndError, PathRecorder
from fx_passes._tracer.scopes.scope import Scope
from fx_passes._tracer.scopes.slots import ALL, Slot
from fx_passes._tracer.values.scalars import Scalar, compute, stand_in
from fx_passes._tracer.values.sequences import TracedSequence, sequence_for
from fx_passes._tracer.values.steps import OPEN, ROUND, Role, Step
from fx_passes._tracer.values.strategy import RestartError
from fx_passes._tracer.values.traced import is_really, is_traced

_FIRST_ROUNDS = 2  # that are always recorded; so is the last, if it is known to be that
_MOST_FORCED_ROUNDS = 100_000


class _Lazy(NamedTuple):
    """A call of `range`, `zip`, `enumerate` or `reversed` that has not been made yet."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class _Items(NamedTuple):
    """What a loop goes through. The length and the positions may be stand-ins."""

    length: int
    at: Callable[[int], object]


def _made(source: Any) -> Any:
    return source.function(*map(_made, source.args), **source.kwargs) if type(source) is _Lazy else source


def _varies(recorder: PathRecorder, source: Any, counts_rounds: bool) -> bool:
    """Whether the graph can go through this, and its length may change from call to call."""
    if type(source) is not _Lazy:
        if is_really(source, Tensor):
            return recorder.step_of(source).varies and not recorder.is_models(source)
        return is_really(source, TracedSequence)
    if source.function is range:
        steps = [(each.argument(), each.value) for each in source.args if is_really(each, Scalar)]
        are_ints = all(isinstance(each, int) for each in source.args) and not source.kwargs
        sizes = [recorder.is_varying_size(step, value) for step, value in steps if isinstance(step, Step)]
        return are_ints and (counts_rounds or any(sizes))
    parts = source.args if source.function is zip else source.args[:1]
    is_known = source.function in (zip, enumerate, reversed) and bool(parts)
    return is_known and all(_varies(recorder, part, counts_rounds) for part in parts)


def _items_of(recorder: PathRecorder, source: Any) -> _Items:
    if is_really(source, Tensor):
        result, step, _ = recorder.call("call_method", "unbind", Tensor.unbind, (source,), {})
        source = sequence_for(recorder, result, step)
    if type(source) is not _Lazy:
        return _Items(source.__len__(), source.__getitem__)
    if source.function is range:
        start, stop, stride = (0, *source.args, 1) if len(source.args) == 1 else (*source.args, 1)[:3]
        if len(source.args) == 1:
            return _Items(stop, lambda index: index)
        stride = operator.index(stride)
        return _Items(
            compute(max, (stop - start + stride - (1 if stride > 0 else -1)) // stride, 0),
            lambda index: start + index * stride,
        )
    parts = [
        _items_of(recorder, part) for part in (source.args if source.function is zip else source.args[:1])
    ]
    length, at = parts[0]
    if source.function is reversed:
        return _Items(length, lambda index: at(length - 1 - index))
    if source.function is enumerate:
        first = source.args[1] if len(source.args) > 1 else source.kwargs.get("start", 0)
        return _Items(length, lambda index: (index + first if first else index, at(index)))
    for part in parts[1:]:
        if source.kwargs.get("strict") and part.length != length:
            raise ValueError("zip() arguments differ in length")
        length = compute(min, length, part.length)
    return _Items(length, lambda index: tuple(part.at(index) for part in parts))


class Loop(Scope):
    """Its rounds are recorded as functions of the carried values, and merged into one body later."""

    def begin(self, items: _Items | None) -> Iterator[object]:
        recorder, self._items, self._index = self.recorder, items, set[Step]()
        self._is_in_round, self._position, self._key = False, 0, recorder.next_key()
        self._passed_on: dict[Slot, list[Step]] = {}
        self._values: dict[Slot, object] = self._read_slots()
        self._first: list[type[object]] = self._kinds()
        self._arguments = self._packed(self._values)
        real, count = (None, None) if items is None else recorder.split(items.length)
        self._real: int | None = real
        self._count: int | None = recorder.forced.get(self._key, real)
        words = tuple(slot.word for slot, arguments in self._arguments.items() for _ in arguments)
        recorder.log.add(
            OPEN, self.construct.key, (count, tuple(itertools.chain(*self._arguments.values())), words)
        )
        recorder.open_scopes.append(self)
        return self

    def _kinds(self) -> list[type[object]]:
        loose = [value for slot, value in self._values.items() if self._looseness(slot) == ALL]
        return [type(value.value if is_traced(value) else value) for value in loose]

    def __iter__(self) -> "Loop":
        return self

    def __next__(self) -> object:
        recorder, position, count = self.recorder, self._position, self._count
        self._position += 1
        is_last = position + 1 == count or position in self.plan.last_rounds
        is_over = count is not None and position >= count
        if recorder.forced and position > _MOST_FORCED_ROUNDS:
            raise DeadEndError("a loop does not end")
        skips = self.plan.skips_rounds and not recorder.forced and position >= _FIRST_ROUNDS and not is_last
        if self._is_in_round and not (recorder.is_muted and skips and not is_over):
            self._end_round(True)
        if is_over:
            raise StopIteration
        if not self._is_in_round:
            self._begin_round()
            if skips:
                self._mute()
        index = min(position, (self._real or position + 1) - 1)
        if not recorder.is_muted:
            index = stand_in(recorder, index, self._index_step)
        return None if self._items is None else self._items.at(index)

    def _begin_round(self) -> None:
        recorder, self._is_in_round = self.recorder, True
        recorder.begin_round()
        self._length: int = len(recorder.log.steps)
        start = recorder.log.add(ROUND, self.construct.key)
        start.varies = True
        self._index_step: Step = recorder.log.item(start, 0)
        self._index_step.name = "the round"
        self._index.add(self._index_step)
        items = self._fill(self._values, start, 1, self.construct.live_inside)
        # A variable that the round does not read is empty meanwhile. If it stays so, its value is passed on.
        self._unread = {
            slot: steps
            for slot, steps in items.items()
            if isinstance(slot.name, str) and slot.name not in self.construct.live_inside
        }

    def _mute(self) -> None:
        self._muting.enter_context(self.recorder.muted())

    def _read_slots(self) -> dict[Slot, object]:
        values = super()._read_slots()
        if self._is_in_round:
            for slot in [slot for slot in self._unread if values[slot] is MISSING]:
                values[slot] = self._values[slot]
                self._passed_on[slot] = self._unread[slot]
        return values

    def _packed(self, values: dict[Slot, object]) -> dict[Slot, list[object]]:
        passed_on = self._passed_on if self._is_in_round else {}
        arguments = super()._packed({slot: value for slot, value in values.items() if slot not in passed_on})
        return {slot: arguments[slot] if slot in arguments else list(passed_on[slot]) for slot in values}

    def _end_round(self, goes_on: bool) -> None:
        recorder, self._passed_on = self.recorder, dict[Slot, list[Step]]()
        if recorder.is_muted:
            self.unmute()
            self.plan.skips_rounds = False  # if what follows ends the run, the next one sees every round
            self._learn_changes()
            self._values = self._read_slots()
            self._check_layouts(
                {slot: value for slot, value in self._values.items() if slot not in self._passed_on}
            )
            self.plan.skips_rounds = True
            recorder.drop_round(self._length)
        else:
            self._values = self._close_round((goes_on,))
        self._is_in_round = False

    def counts(self, step: Step) -> bool:
        return step in self._index or (step.role is Role.LOOKUP and any(map(self.counts, step.inputs())))

    def leave(self) -> None:
        if self._is_in_round and self.recorder.is_muted:
            self.plan.last_rounds.add(self._position - 1)
            raise RestartError
        if self._is_in_round:
            self._end_round(False)
        is_changed = self._kinds() != self._first and type(MISSING) not in self._first
        end = self._finish(self._values)
        if is_changed and self._count is not None:  # a shorter or a longer loop leaves values of another kind
            options = (0, 2) if self._count == 1 else (0,)
            self.recorder.choices.append(Choice(self._key, end, end, -1, options, True, []))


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
        recorder = patching.recorder()
        if not isinstance(recorder, PathRecorder):
            return None
        plan = recorder.strategy.scopes.get(self._constructs[number].key)
        return recorder if plan is not None and plan.problem is None else None

    def lazy(self, function: Any, /, *args: Any, **kwargs: Any) -> _Lazy:
        return _Lazy(function, args, kwargs)

    def iterate(self, number: int, source: Any) -> Iterable[object]:
        recorder, construct = self._recorder(number), self._constructs[number]
        if recorder is None or not _varies(
            recorder, source, recorder.strategy.scopes[construct.key].counts_rounds
        ):
            return _made(source)
        items = _items_of(recorder, source)
        self._scopes[number] = loop = Loop(recorder, construct, self._cells, sys._getframe(1))
        return loop.begin(items)

    def repeat(self, number: int) -> Iterable[object]:
        if (recorder := self._recorder(number)) is None:
            return itertools.repeat(None)
        self._scopes[number] = loop = Loop(recorder, self._constructs[number], self._cells, sys._getframe(1))
        return loop.begin(None)

    def enter(self, number: int) -> None:
        if (recorder := self._recorder(number)) is not None:
            self._scopes[number] = scope = Scope(
                recorder, self._constructs[number], self._cells, sys._getframe(1)
            )
            scope.open()

    def leave(self, number: int) -> None:
        if number in self._scopes:
            self._scopes.pop(number).leave()
