"""Tells what the model's own code changes from what the leaves and hooks that it calls do."""

import collections
import types
from collections.abc import Iterable

from fx_passes._live.places import ATTRIBUTE, ITEM, Place, child
from fx_passes._sandbox.state.entries import Change
from fx_passes._sandbox.state.objects import items_of, own_attribute, same_items

Slot = tuple[int, object]  # the id of a holder and a key, which is None for all of a list
UNKEYED: tuple[type[Iterable[object]], ...] = (list, collections.deque, set)


def slot_of(holder: object, key: object) -> Slot:
    return id(holder), None if isinstance(holder, UNKEYED) else key


def changed_place(parent: Place, change: Change) -> Place:
    """The place of a change, given that of its holder. A list or a set changes as a whole."""
    return parent if isinstance(change.holder, UNKEYED) else parent.step(change.how, change.key)


class Authors:
    """Who last changed each piece of state: the model (ours), or a leaf or hook (theirs).

    They run in turns. Only what a plain run has changed is looked at, so that a turn costs little.
    """

    def __init__(self, changes: Iterable[Change]) -> None:
        self.changes: dict[Slot, Change] = {
            slot_of(change.holder, change.key): change
            for change in changes
            if change.owner is None and change.how in (ATTRIBUTE, ITEM)
        }
        self.ours: dict[Slot, int] = {}  # the number of steps when the model had last changed it
        self.theirs: dict[Slot, int] = {}
        self._values: dict[Slot, dict[object, object]] = self._now()

    def _now(self) -> dict[Slot, dict[object, object]]:
        return {slot: _contents(change) for slot, change in self.changes.items()}

    def end(self, is_theirs: bool, moment: int) -> list[Change]:
        """Ends a turn, and gives what has changed in it."""
        before, self._values = self._values, self._now()
        changed = [slot for slot, value in self._values.items() if not same_items(value, before[slot])]
        (self.theirs if is_theirs else self.ours).update(dict.fromkeys(changed, moment))
        return [self.changes[slot] for slot in changed]

    def is_theirs(self, change: Change) -> bool:
        slot = slot_of(change.holder, change.key)
        return slot in self.theirs and slot not in self.ours

    def contested(self) -> list[Change]:
        """What both change, so that one assignment by the graph would lose something."""
        return [
            self.changes[slot]
            for slot in self.ours.keys() & self.theirs.keys()
            if slot[1] is None or self.ours[slot] <= self.theirs[slot]
        ]


def held(holder: object, how: str, key: object) -> object:
    """What the holder itself has under a key, in a slot or its `__dict__`, and not what its class has."""
    if how != ATTRIBUTE or isinstance(getattr(type(holder), str(key), None), types.MemberDescriptorType):
        return child(holder, how, key)
    return own_attribute(holder, str(key))


def _contents(change: Change) -> dict[object, object]:
    if isinstance(holder := change.holder, (list, collections.deque, set)) and change.how == ITEM:
        return items_of(holder)
    return {change.key: held(change.holder, change.how, change.key)}
