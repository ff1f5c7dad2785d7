"""One execution of a loop, or of a statement after which paths join.

In the log a scope is an OPEN step, its rounds, and an END step whose items are the results. A round ends with
a CLOSE step, and in a loop it begins with a ROUND step, whose items are the index and the carried values.
Whatever a round changes, in variables or in objects, is a slot, and passes through those steps. A change that
no slot covers is learnt for the next run, or else the scope is given up and recorded as if it were none.
"""

import collections
import contextlib
import itertools
import sys
from types import CellType, FrameType, GeneratorType
from typing import NamedTuple, NoReturn

from fx_passes._live.places import MISSING, TARGET, Place, child, is_plain, put
from fx_passes._sandbox.state.entries import WHOLE, Change
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._torch_private.execution import unobserved
from fx_passes._tracer.following.routing import Follower
from fx_passes._tracer.rewriting.constructs import Construct
from fx_passes._tracer.rewriting.jumps import EXIT
from fx_passes._tracer.rewriting.liveness import Names
from fx_passes._tracer.scopes import slots
from fx_passes._tracer.scopes.recorder import PathRecorder
from fx_passes._tracer.scopes.slots import Slot
from fx_passes._tracer.values.sequences import can_be_traced, sequence_for
from fx_passes._tracer.values.steps import CLOSE, END, OPEN, Step
from fx_passes._tracer.values.strategy import Looseness, RestartError, ScopePlan, SlotName
from tensorlike import Dims
from tensorlike._internal import Bindings


class Running(NamedTuple):
    """A construct that is running, and the variables that it can reach."""

    construct: Construct
    cells: dict[str, CellType]
    frames: list[FrameType]

    def within(self, taker: "Running") -> "Running":
        """With the variables of the loop that takes its items, under other names."""
        own, other = self.construct, taker.construct

        def both(ours: Names, theirs: Names) -> Names:
            return ours | {name + "'" for name in theirs}

        construct = own._replace(
            assigned=both(own.assigned, other.assigned),
            named=both(own.named, other.named),
            live_inside=both(own.live_inside, other.live_inside),
            live_after=both(own.live_after, other.live_inside | other.live_after),
            turns=own.turns._replace(skips=own.turns.skips | other.turns.skips),
        )
        cells = self.cells | {name + "'": cell for name, cell in taker.cells.items()}
        return Running(construct, cells, self.frames + taker.frames)


class Scope:
    """A statement. Its one round ends where the paths through it join."""

    def __init__(self, recorder: PathRecorder, running: Running) -> None:
        construct, cells, frames = running
        follower = recorder.follower
        assert isinstance(follower, Follower)
        self.recorder = recorder
        self.construct: Construct = construct
        self.plan: ScopePlan = recorder.strategy.scopes[construct.key]
        self._follower: Follower = follower
        self._cells: dict[str, CellType] = cells
        self._muting: contextlib.ExitStack[bool | None] = contextlib.ExitStack()
        self._arguments: dict[Slot, list[object]] = {}  # by which the latest round passes its values on
        self._shared_entries = 0  # how many of the snapshot's do not come from an assigned variable
        self._hold_lists(frames)
        self.snapshot: Snapshot = self._snapshot()
        with recorder.pause():
            self._older: dict[int, tuple[str, object]] = self._find_older()
        self._moment: int = len(recorder.log.steps)
        live = construct.assigned & (construct.live_inside | construct.live_after)
        self.slots: list[Slot] = [
            Slot(name, cells[name], TARGET, None) for name in sorted(live & cells.keys())
        ]
        self.slots += map(self._find, self.plan.slots)

    def open(self) -> None:
        for slot in self.slots:  # a path that leaves one alone passes on what it was before
            if not slot.is_variable:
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
            snapshot = self.recorder.snapshot()
            known = len(snapshot.seen)
            snapshot.include((name, self._cells[name]) for name in sorted(names))
            self._shared_entries = len(snapshot.entries)
            # An object may change in a variable that is also assigned, as a list or an array does by `+=`.
            for name in sorted(
                construct.assigned & (construct.live_inside | construct.live_after) & self._cells.keys()
            ):
                value = child(self._cells[name], TARGET, None)
                is_list = can_be_traced(value) and (name in construct.live_inside or not construct.is_loop)
                snapshot.include((name, part) for part in ([value] if is_list else slots.opaque_in(value)))
        if any(map(_can_advance, list(snapshot.seen.values())[known:])):
            self.give_up("it uses an iterator that was made before it")
        return snapshot

    def _find(self, name: SlotName) -> Slot:
        if isinstance(name, Place):
            holder = self.recorder.info.state.at(name._replace(steps=name.steps[:-1]))
            return Slot(name, holder, *name.steps[-1], name)
        assert not isinstance(name, str)
        label, how, key = name
        holder = _holders_in(self.snapshot).get(label)
        if name in self.plan.items and (type(holder) is not list or child(holder, how, key) is MISSING):
            self.recorder.strategy.hold_lists_whole()
        if holder is None:
            self.give_up(f"{label} is not always there")
        return Slot(name, holder, how, key)

    def _hold_lists(self, frames: list[FrameType]) -> None:
        """Hands the lists that the scope changes over to the graph."""
        recorder = self.recorder
        if not self.plan.lists:
            return
        snapshot = self._snapshot()
        holders = _holders_in(snapshot)
        lists = {label: held for label in self.plan.lists if can_be_traced(held := holders.get(label))}
        if any(outer.learn_list(held) for outer in recorder.open_scopes for held in lists.values()):
            raise RestartError
        for label in lists:
            self._replace(lists[label], snapshot)
        held = None
        holders.clear()
        snapshot.forget()
        recorder.forget_snapshot()
        for frame in frames:
            frame.f_locals  # noqa: B018  # renews the copy of the variables that a trace function has left
        for label in lists:
            if sys.getrefcount(lists[label]) > sys.getrefcount({label: object()}[label]) + 1:
                self.give_up(f"something else holds the list {label}")

    def _replace(self, old: list[object] | collections.deque[object], snapshot: Snapshot) -> None:
        """Puts the stand-in for a copy of a list wherever that list is."""
        recorder, kind = self.recorder, type(old)
        real, items = recorder.split(list(old))
        limit = (old.maxlen,) if isinstance(old, collections.deque) else ()
        traced = sequence_for(recorder, kind(real, *limit), recorder.log.call(kind, items, *limit))
        places = [
            (e.holder, e.how, key) for e in snapshot.entries for key, part in e.saved.items() if part is old
        ]
        for place in [*places, *((cell, TARGET, None) for cell in self._cells.values())]:
            if child(*place) is old:
                put(*place, traced)

    def learn_list(self, value: object) -> bool:
        if any(slot.holder is value for slot in self.slots):
            self.recorder.strategy.hold_lists_whole()
        label = self._label_of(value)
        if label in self.plan.lists:
            self.give_up(f"{label} is not always the same list")
        self.plan.lists += [label] if label else []
        return label is not None

    def _label_of(self, holder: object) -> str | None:
        return next((label for label, each in _holders_in(self.snapshot).items() if each is holder), None)

    def _learn_changes(self) -> None:
        recorder, known = self.recorder, self.recorder.known
        with recorder.pause(), unobserved():
            every = self.snapshot.changes()
        resized = {id(c.holder) for c in every if c.before is MISSING or c.after is MISSING}
        if any(slot.name in self.plan.items and id(slot.holder) in resized for slot in self.slots):
            recorder.strategy.hold_lists_whole()
        with recorder.pause(), unobserved():
            changes = [change for change in every if not self._is_covered(change)]
        if self.snapshot.has_changed_attributes_of_tensors():
            self.give_up("it changes a Python attribute of a tensor")
        assigned = [place for place, moment in known.moments.items() if moment > self._moment]
        new: list[SlotName] = [
            place
            for place in assigned
            if place not in self.plan.slots and not can_be_traced(known.assignments[place][0])
        ]
        items = {id(c): name for c in changes if id(c.holder) not in resized and (name := self._item_of(c))}
        self.plan.items += items.values()
        new += items.values()
        others = [change for change in changes if id(change) not in items]
        for change in {id(c.holder) if can_be_traced(c.holder) else id(c): c for c in others}.values():
            place = known.place_of(change.holder)
            if can_be_traced(change.holder) and place is not None and place[:2] not in recorder.strategy.held:
                recorder.strategy.held.add(place[:2])
            elif can_be_traced(change.holder) and not recorder.is_models(change.holder):
                self.learn_list(change.holder)
            elif (name := self._name_of(change)) is None or name in self.plan.slots:
                self.give_up(f"it changes {change.label}")
            else:
                new.append(name)
        self.plan.slots += dict.fromkeys(new)
        if changes or new:
            raise RestartError

    def _item_of(self, change: Change) -> SlotName | None:
        """The slot for an item of a list, such as one layer's state. Compilers take those as variables."""
        recorder, items = self.recorder, change.holder
        if type(items) is not list or recorder.strategy.holds_lists_whole or recorder.is_models(items):
            return None
        is_older = any(entry.holder is items for entry in self.snapshot.entries[: self._shared_entries])
        label = self._label_of(items) if is_older and recorder.known.place_of(items) is None else None
        return None if label is None else (label, change.how, change.key)

    def _is_covered(self, change: Change) -> bool:
        holder = change.holder
        return (
            change.owner is not None
            or id(holder) in self.recorder.held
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
        label = None if self.recorder.is_models(change.holder) else self._label_of(change.holder)
        return None if label is None else (label, change.how, change.key)

    # The values in the slots

    def _value_in(self, slot: Slot) -> object:
        return self._follower.value_at(slot.holder, slot.how, slot.key, slot.place)

    def _looseness(self, slot: Slot) -> Looseness:
        return self.plan.looseness.get(slot.name, Looseness.TENSORS)

    def _check_layouts(self, values: dict[Slot, object]) -> None:
        """Loosens each slot whose value differs by more than it may from those seen before."""
        plan, loose, origins = self.plan, {}, self._origins(values)
        for slot, value in values.items():
            if slots.holds_itself(self.recorder, value):
                self._give_up_on(slot, "contains itself")
            looseness = self._looseness(slot)
            is_copied = looseness in (Looseness.LENGTH, Looseness.ALL)
            if is_copied and any(id(each) in origins for each in slots.mutable_in(value)):
                self._give_up_on(slot, "is one of several objects that have other names too")
            layout = slots.layout_of(self.recorder, value, looseness, origins)
            if looseness is Looseness.TENSORS and slots.has_traced_numbers(self.recorder, value):
                loose[slot.name] = Looseness.NUMBERS
            elif (known := plan.layouts.setdefault(slot.name, layout)) != layout:
                loose[slot.name] = slots.loosened(looseness, known, layout)
        for name, looseness in loose.items():
            plan.looseness[name] = looseness
            plan.layouts.pop(name, None)
        if loose:
            raise RestartError

    def _give_up_on(self, slot: Slot, problem: str) -> NoReturn:
        is_ours = isinstance(slot.holder, (Dims, Bindings))  # whose attributes mean nothing to the user
        self.give_up(
            "it binds a name of a Dims; bind that before it" if is_ours else f"{slot.word} {problem}"
        )

    def _origins(self, values: dict[Slot, object]) -> dict[int, str]:
        """By id, another name for each object in the slots that has one."""
        held = [(id(each), slot.word) for slot, value in values.items() for each in slots.mutable_in(value)]
        counts = collections.Counter(key for key, _ in held)
        shared = {key: word for key, word in reversed(held) if counts[key] > 1}
        return shared | {key: name for key, (name, _) in self._older.items()}

    def _find_older(self) -> dict[int, tuple[str, object]]:
        """By id, the objects that a slot cannot simply take over, with names that hold from run to run."""
        construct, cells = self.construct, self._cells
        shared = {id(entry.holder) for entry in self.snapshot.entries[: self._shared_entries]}
        found = [(label, each) for label, each in _holders_in(self.snapshot).items() if id(each) in shared]
        for name in sorted((construct.live_after | construct.live_inside) & cells.keys()):
            value = child(cells[name], TARGET, None)
            parts = slots.opaque_in(value) if name in construct.assigned else slots.mutable_in(value)
            found += [(f"{name} {position}", part) for position, part in enumerate(parts)]
        return {id(each): (name, each) for name, each in reversed(found)}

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
        recorder.log.add(CLOSE, self.construct.key, tuple(itertools.chain(flags, *self._arguments.values())))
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
                recorder.rounds.update([item] if str(slot.name).startswith(EXIT) else ())
                recorder.carried_from.update({item: argument} if isinstance(argument, Step) else {})
            if not slot.is_variable or slot.name in live:
                new = slots.unpacked(recorder, value, self._looseness(slot), iter(items[slot]).__next__)
                self._follower.assign(slot.holder, slot.how, slot.key, slot.place, new)
        return items

    def _finish(self, values: dict[Slot, object]) -> Step:
        recorder = self.recorder
        recorder.used_scopes.append(recorder.open_scopes.pop().plan)
        end = recorder.log.add(END, self.construct.key)
        self._fill(values, end, 0, self.construct.live_after)
        return end


def _can_advance(value: object) -> bool:
    return hasattr(type(value), "__next__") and not (type(value) is GeneratorType and value.gi_running)


def _holders_in(snapshot: Snapshot) -> dict[str, object]:
    """Its objects, by names that are the same from run to run. The items of a list share a label."""
    found: dict[str, object] = {}
    counts: collections.Counter[str] = collections.Counter()
    for entry in {id(entry.holder): entry for entry in snapshot.entries}.values():
        label = f"the variable {entry.way.label}" if type(entry.holder) is CellType else entry.way.label
        counts[label] += 1
        found[label if counts[label] == 1 else f"{label} (number {counts[label]})"] = entry.holder
    return found
