"""A loop as a scope. Its rounds are recorded as functions of the carried values, and merged into one body."""

import itertools
from collections.abc import Sized

from fx_passes._live.places import MISSING
from fx_passes._tracer.rewriting.jumps import RESULT
from fx_passes._tracer.scopes.iterables import Items
from fx_passes._tracer.scopes.recorder import Choice, ChoiceKey, PathRecorder
from fx_passes._tracer.scopes.scope import Running, Scope
from fx_passes._tracer.scopes.slots import Slot
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.steps import OPEN, ROUND, Role, Step
from fx_passes._tracer.values.strategy import Looseness, RestartError
from fx_passes._tracer.values.traced import is_number, real_value

_FIRST_ROUNDS = 2  # that are always recorded; so is the last, if it is known to be that
_MOST_FORCED_ROUNDS = 64  # of a loop that only a test ends, since forced values may never pass it


class Loop(Scope):
    """The iterator of a loop that the graph has. Without `items`, only a `break` ends it."""

    def __init__(self, recorder: PathRecorder, running: Running, items: Items | None) -> None:
        super().__init__(recorder, running)
        self._items = items
        self.lists: list[tuple[Sized, int]] = []  # that it goes through, and their lengths
        self._key: ChoiceKey = recorder.next_key()
        self._position = 0
        self._is_in_round = False
        self._length = 0  # of the log, when the round began
        self._indices: list[Step] = []  # of each recorded round
        self._unread: dict[
            Slot, list[Step]
        ] = {}  # the variables that a round need not read, with their items
        self._passed_on: dict[Slot, list[Step]] = {}  # those of them that this round has not set either
        self._values: dict[Slot, object] = self._read_slots()
        self._first: list[type[object]] = self._kinds()
        self._arguments: dict[Slot, list[object]] = self._packed(self._values)
        real, count = (None, None) if items is None else recorder.split(items.length)
        self._real: int | None = real
        self._count: int | None = recorder.forced.get(self._key, real)
        words = tuple(slot.word for slot, arguments in self._arguments.items() for _ in arguments)
        recorder.log.add(
            OPEN, self.construct.key, (count, tuple(itertools.chain(*self._arguments.values())), words)
        )
        recorder.open_scopes.append(self)

    def _kinds(self) -> list[type[object]]:
        """Of the values that may be of any kind. A function has no result until a round returns."""
        loose = {
            slot: value for slot, value in self._values.items() if self._looseness(slot) is Looseness.ALL
        }
        return [
            object if slot.name == RESULT and value is MISSING else type(real_value(value))
            for slot, value in loose.items()
        ]

    def __iter__(self) -> "Loop":
        return self

    def __next__(self) -> object:
        recorder, position, count = self.recorder, self._position, self._count
        self._position += 1
        is_guessing = bool(recorder.forced) and (count is None or bool(self.construct.turns.ends))
        is_over = (count is not None and position >= count) or (
            is_guessing and position >= _MOST_FORCED_ROUNDS
        )
        is_last = position + 1 == count or position in self.plan.last_rounds
        skips = self.plan.skips_rounds and position >= _FIRST_ROUNDS and not is_last
        if self._is_in_round and not (recorder.is_muted and skips and not is_over):
            self._end_round(True)
        if is_over:
            raise StopIteration
        if not self._is_in_round:
            self._begin_round()
            if skips:
                self._muting.enter_context(recorder.muted())
        index = min(position, (self._real or position + 1) - 1)
        if not recorder.is_muted:
            index = stand_in(recorder, index, self._indices[-1])
        return None if self._items is None else self._items.at(index)

    def _begin_round(self) -> None:
        recorder, self._is_in_round = self.recorder, True
        recorder.begin_round()
        self._length = len(recorder.log.steps)
        start = recorder.log.add(ROUND, self.construct.key)
        start.varies = True
        self._indices.append(index := recorder.log.item(start, 0))
        index.name = "the round"
        items = self._fill(self._values, start, 1, self.construct.live_inside)
        counters = [item for slot, steps in items.items() if is_number(self._values[slot]) for item in steps]
        recorder.rounds.update([index, *counters])
        dead = [slot for slot in items if slot.is_variable and slot.name not in self.construct.live_inside]
        self._unread = {slot: items[slot] for slot in dead}

    def _read_slots(self) -> dict[Slot, object]:
        values = super()._read_slots()
        self._passed_on = {slot: steps for slot, steps in self._unread.items() if values[slot] is MISSING}
        return values | {slot: self._values[slot] for slot in self._passed_on}

    def _packed(self, values: dict[Slot, object]) -> dict[Slot, list[object]]:
        arguments = super()._packed(self._own(values))
        return {
            slot: arguments[slot] if slot in arguments else list[object](self._passed_on[slot])
            for slot in values
        }

    def _own(self, values: dict[Slot, object]) -> dict[Slot, object]:
        return {slot: value for slot, value in values.items() if slot not in self._passed_on}

    def _end_round(self, goes_on: bool) -> None:
        if goes_on and any(len(each) != length for each, length in self.lists):
            self.give_up("it changes the length of the list that it goes through")
        if self.recorder.is_muted:
            self.unmute()
            self.plan.skips_rounds = False  # if what follows ends the run, the next one sees every round
            self._learn_changes()
            self._values = self._read_slots()
            self._check_layouts(self._own(self._values))
            self.plan.skips_rounds = True
            self.recorder.drop_round(self._length)
        else:
            self._values = self._close_round((goes_on,))
        self._is_in_round = False

    def counts(self, step: Step) -> bool:
        return step in self._indices or (step.role is Role.LOOKUP and any(map(self.counts, step.inputs())))

    def leave(self) -> None:
        if self._is_in_round and self.recorder.is_muted and not self.recorder.forced:
            self.plan.last_rounds.add(self._position - 1)
            raise RestartError
        if self._is_in_round:
            self._end_round(False)
        is_changed = self._kinds() != self._first and type(MISSING) not in self._first
        end = self._finish(self._values)
        choice = Choice(self._key, end, end, -1, (0, 2) if self._count == 1 else (0,), True)
        self.recorder.no_rounds = None if self._count is None else choice
        if is_changed:  # a shorter or a longer loop leaves values of another kind
            self.recorder.may_be_empty()
