"""One execution of a loop, or of a statement after which paths join.

In the log a scope is an OPEN step, its rounds, and an END step whose items are the results. A round ends with
a CLOSE step, and in a loop it begins with a ROUND step, whose items are the index and the carried values.
Whatever a round changes, in variables or in objects, is a slot, and passes through those steps. A change that
no slot covers is learnt for the next run, or else the scope is given up and recorded as if it were none.
"""

import contextlib
import itertools
import sys
from types import CellType, FrameType
from typing import NoReturn

from fx_passes._live.places import TARGET, child, is_plain, put
from fx_passes._sandbox.state.entries import WHOLE, Change
from fx_passes._sandbox.state.randomness import is_generator
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._torch_private.execution import unobserved
from fx_passes._tracer.following.routing import Follower
from fx_passes._tracer.rewriting.constructs import Construct
from fx_passes._tracer.scopes import slots
from fx_passes._tracer.scopes.recorder import PathRecorder
from fx_passes._tracer.scopes.slots import ALL, NUMBERS, TENSORS, Slot
from fx_passes._tracer.values.sequences import can_be_traced, sequence_for
from fx_passes._tracer.values.steps import CLOSE, END, OPEN, Step
from fx_passes._tracer.values.strategy import RestartError, ScopePlan, SlotName


class Scope:
    """A statement. Its one round ends where the paths through it join."""

    def __init__(
        self, recorder: PathRecorder, construct: Construct, cells: dict[str, CellType], frame: FrameType
    ) -> None:
        assert isinstance(recorder.follower, Follower)
        self.recorder = recorder
        self.construct = construct
        self.plan: ScopePlan = recorder.strategy.scopes[construct.key]
        self._follower: Follower = recorder.follower
        self._cells = cells
        self._muting = contextlib.ExitStack()
        self._hold_lists(frame)
        self.snapshot: Snapshot = self._snapshot()
        self._moment: int = len(recorder.log.steps)
        live = construct.assigned & (construct.live_inside | construct.live_after)
        self.slots: list[Slot] = [
            Slot(name, cells[name], TARGET, None) for name in sorted(live & cells.keys())
        ]
        self.slots += map(self._find, self.plan.slots)

    def open(self) -> None:
        for slot in self.slots:  # a path that leaves one alone passes on what it was before
            if not isinstance(slot.name, str):
                self._follower.value_at(slot.holder, slot.how, slot.key, slot.place)
        self.recorder.log.add(OPEN, self.construct.key)
        self.recorder.open_scopes.append(self)
        self.recorder.begin_round()

    def leave(self) -> None:
        self._finish(self._close_round(()))

    def counts(self, step: Step) -> bool:
        """Whether a number depends on which round this is."""
        return False

    def unmute(self) -> None:
        self._muting.close()

    def give_up(self, problem: str) -> NoReturn:
        self.plan.problem = problem
        raise RestartError

    # What the scope can reach

    def _snapshot(self) -> Snapshot:
        construct = self.construct
        names = (construct.named - construct.assigned) & self._cells.keys()
        with self.recorder.pause(), unobserved():
            snapshot = self.recorder.info.snapshot()
            known = len(snapshot.seen)
            snapshot.include((name, self._cells[name]) for name in sorted(names))
            # An object may change in a variable that is also assigned, as a list does by `+=`.
            held = [
                (name, child(self._cells[name], TARGET, None))
                for name in sorted(construct.assigned & self._cells.keys())
            ]
            snapshot.include(
                (name, value)
                for name, value in held
                if name in construct.live_inside and can_be_traced(value)
            )
        if any(hasattr(type(value), "__next__") for value in list(snapshot.seen.values())[known:]):
            self.give_up("it uses an iterator that was made before it")
        return snapshot

    def _find(self, name: SlotName) -> Slot:
        assert not isinstance(name, str)
        if not hasattr(name, "steps"):
            label, how, key = name
            entry = next((e for e in self.snapshot.entries if (e.way.label, e.how) == (label, how)), None)
            return (
                Slot(name, entry.holder, how, key) if entry else self.give_up(f"{label} is not always there")
            )
        holder = self.recorder.info.state.at(name._replace(steps=name.steps[:-1]))
        return Slot(name, holder, *name.steps[-1], name)

    def _hold_lists(self, frame: FrameType) -> None:
        """Hands the lists that the scope changes over to the graph."""
        recorder = self.recorder
        for label in self.plan.lists:
            snapshot = self._snapshot()
            held = [
                entry.holder
                for entry in snapshot.entries
                if entry.way.label == label and can_be_traced(entry.holder)
            ][:1]
            if not held:
                continue
            for outer in recorder.open_scopes:
                if outer.learn_list(held[0]):
                    raise RestartError
            real, items = recorder.split(list(held[0]))
            kind, limit = type(held[0]), (held[0].maxlen,) if type(held[0]) is not list else ()
            traced = sequence_for(recorder, kind(real, *limit), recorder.log.call(kind, items, *limit))
            places = [
                (e.holder, e.how, key)
                for e in snapshot.entries
                for key, part in e.saved.items()
                if part is held[0]
            ]
            for place in [*places, *((cell, TARGET, None) for cell in self._cells.values())]:
                if child(*place) is held[0]:
                    put(*place, traced)
            snapshot.forget()
            frame.f_locals  # noqa: B018  # renews the copy of the variables that a trace function has left
            if sys.getrefcount(held[0]) > sys.getrefcount([object()][0]) + 1:
                self.give_up(f"something else holds the list {label}")

    def learn_list(self, value: object) -> bool:
        labels = [entry.way.label for entry in self.snapshot.entries if entry.holder is value]
        if labels and labels[0] in self.plan.lists:
            self.give_up(f"two lists are called {labels[0]}")
        self.plan.lists += labels[:1]
        return bool(labels)

    def _learn_changes(self) -> None:
        recorder, known = self.recorder, self.recorder.known
        with recorder.pause(), unobserved():
            changes = [change for change in self.snapshot.changes() if not self._is_covered(change)]
        assigned = [place for place, moment in known.moments.items() if moment > self._moment]
        new = [
            place
            for place in assigned
            if place not in self.plan.slots and not can_be_traced(known.assignments[place][0])
        ]
        for change in {id(c.holder) if can_be_traced(c.holder) else id(c): c for c in changes}.values():
            place = known.place_of(change.holder)
            if (
                can_be_traced(change.holder)
                and place is not None
                and place[:2] not in recorder.strategy.held_lists
            ):
                recorder.strategy.held_lists.add(place[:2])
            elif can_be_traced(change.holder) and not recorder.is_models(change.holder):
                self.learn_list(change.holder)
            elif (name := self._name_of(change)) is None or name in self.plan.slots:
                self.give_up(f"it changes {change.label}")
            else:
                new.append(name)
        self.plan.slots += dict.fromkeys(new)
        if changes or new:
            raise RestartError

    def _is_covered(self, change: Change) -> bool:
        holder = change.holder
        return (
            change.owner is not None
            or id(holder) in self.recorder.held
            or (change.how == WHOLE and is_generator(holder))  # the run is refused if the graph does not draw
            or any(holder is self._cells.get(name) for name in self.construct.assigned)
            or any(holder is slot.holder and change.key == slot.key for slot in self.slots)
            or self._follower.reads.original_of(change.after) is change.before
        )

    def _name_of(self, change: Change) -> SlotName | None:
        if (
            change.how == WHOLE
            or isinstance(change.holder, set)
            or can_be_traced(change.holder)
            or not is_plain(change.key)
        ):
            return None
        if (place := self.recorder.known.place_of(change.holder)) is not None:
            return place.step(change.how, change.key)
        entry = next((entry for entry in self.snapshot.entries if entry.holder is change.holder), None)
        return (
            None
            if entry is None or self.recorder.is_models(change.holder)
            else (entry.way.label, change.how, change.key)
        )

    # The values in the slots

    def _value_in(self, slot: Slot) -> object:
        return self._follower.value_at(slot.holder, slot.how, slot.key, slot.place)

    def _looseness(self, slot: Slot) -> int:
        return self.plan.looseness.get(slot.name, TENSORS)

    def _check_layouts(self, values: dict[Slot, object]) -> None:
        """Loosens each slot whose value differs by more than it may from those seen before."""
        plan, loose = self.plan, {}
        for slot, value in values.items():
            looseness = self._looseness(slot)
            layout = slots.layout_of(self.recorder, value, looseness)
            has_numbers = looseness == TENSORS and slots.has_traced_numbers(self.recorder, value)
            if has_numbers or plan.layouts.setdefault(slot.name, layout) != layout:
                loose[slot.name] = min(looseness + 1, ALL) if not has_numbers else NUMBERS
                plan.layouts.pop(slot.name, None)
        plan.looseness.update(loose)
        if loose:
            raise RestartError

    def _read_slots(self) -> dict[Slot, object]:
        return {slot: self._value_in(slot) for slot in self.slots}

    def _packed(self, values: dict[Slot, object]) -> dict[Slot, list[object]]:
        self._check_layouts(values)
        return {
            slot: slots.packed(self.recorder, value, self._looseness(slot)) for slot, value in values.items()
        }

    def _close_round(self, flags: tuple[bool, ...]) -> dict[Slot, object]:
        recorder = self.recorder
        if recorder.open_scopes[-1] is not self:
            recorder.open_scopes[-1].give_up("an exception leaves it")
        self._learn_changes()
        values = self._read_slots()
        self._arguments = self._packed(values)
        recorder.pin_unused()
        recorder.log.add(CLOSE, self.construct.key, (*flags, *itertools.chain(*self._arguments.values())))
        recorder.end_round()
        return values

    def _fill(
        self, values: dict[Slot, object], source: Step, first: int, live: frozenset[str]
    ) -> dict[Slot, list[Step]]:
        """Gives the slots the items of `source`, and deletes the variables that nothing will read."""
        recorder, positions, items = self.recorder, itertools.count(first), {}
        source.varies = True
        for name in self.construct.assigned & self._cells.keys():
            self._cells[name].cell_contents = None
            del self._cells[name].cell_contents
        for slot, value in values.items():
            items[slot] = [recorder.log.item(source, next(positions)) for _ in self._arguments[slot]]
            for item, argument in zip(items[slot], self._arguments[slot], strict=True):
                item.name = slot.word
                recorder.carried_from.update({item: argument} if isinstance(argument, Step) else {})
            if not isinstance(slot.name, str) or slot.name in live:
                new = slots.unpacked(recorder, value, self._looseness(slot), iter(items[slot]).__next__)
                self._follower.assign(slot.holder, slot.how, slot.key, slot.place, new)
        return items

    def _finish(self, values: dict[Slot, object]) -> Step:
        recorder = self.recorder
        recorder.used_scopes.append(recorder.open_scopes.pop().plan)
        end = recorder.log.add(END, self.construct.key)
        self._fill(values, end, 0, self.construct.live_after)
        return end
