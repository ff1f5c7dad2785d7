"""One holder in a snapshot: how to read it, compare it and put it back."""

import collections
import functools
import itertools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from fx_passes._live.places import ATOMS, ATTRIBUTE, ITEM, MISSING, put
from fx_passes._sandbox.state.objects import Items, alike, same_items

Mutable = Items | list[object] | set[object] | collections.deque[object]

WHOLE = "whole"  # the `how` of a change in what is compared by value: a generator's state, an array


class Change(NamedTuple):
    """One item or attribute that differs from what a snapshot has saved."""

    label: str  # such as "self.block.steps"
    holder: object  # the module, container or object that changed
    how: str
    key: object
    before: object
    after: object
    owner: object  # the leaf or hook whose own business this state is; None if it is the model's
    is_global: bool = False  # whether only a global or a class leads to it

    def involves(self, kind: type[object]) -> bool:
        return isinstance(self.before, kind) or isinstance(self.after, kind)

    def assigns_tensor(self) -> bool:
        """Whether only None and tensors that are no parameters come and go."""
        values = [value for value in (self.before, self.after) if value is not None and value is not MISSING]
        are_tensors = bool(values) and all(isinstance(value, Tensor) for value in values)
        return are_tensors and self.after is not MISSING and not self.involves(nn.Parameter)

    def is_lasting(self) -> bool:
        """Whether the model now holds something else, and not just other tensors or an equal copy."""
        return self.owner is None and not alike(self.before, self.after)


class Way(NamedTuple):
    """How an object was reached. The fields are those of a `Change`."""

    label: str
    owner: object = None
    is_global: bool = False


class Entry(NamedTuple):
    """What one holder held when the snapshot was taken, and how to read and write it."""

    way: Way
    holder: object
    how: str  # ATTRIBUTE, ITEM, TARGET or WHOLE
    read: Callable[[], Items]
    write: Callable[[Items], object]
    saved: Items

    def label(self, key: object) -> str:
        if self.how == ATTRIBUTE or (self.how == ITEM and not self.way.label):
            return f"{self.way.label}.{key}".lstrip(".")
        is_keyed = self.how == ITEM and isinstance(self.holder, dict)
        return self.way.label + (f"[{key if type(key) in ATOMS else ...!r}]" if is_keyed else "")

    def changes(self, old: Items, new: Items) -> list[Change] | None:
        """The changes between two readings. None if they are the same; empty if only their order is not."""
        if alike(old, new) if self.how == WHOLE else same_items(new, old):
            return None
        pairs = ((key, old.get(key, MISSING), new.get(key, MISSING)) for key in {**old, **new})
        return [
            Change(self.label(key), self.holder, self.how, key, before, after, *self.way[1:])
            for key, before, after in pairs
            if before is not after
        ]

    def reordering(self) -> list[Change]:
        """The change in the order of a dict's keys, if assigning and deleting items would not make it."""
        if self.how != ITEM or not isinstance(self.holder, dict) or self.way.is_global:
            return []
        now = self.read()
        plain = [key for key in {**self.saved, **now} if key in now]
        is_moved = plain != list(now)
        return (
            [Change(self.way.label, self.holder, WHOLE, None, plain, list(now), *self.way[1:])]
            if is_moved
            else []
        )

    def accept(self, change: Change) -> None:
        self.saved[change.key] = change.after
        if change.after is MISSING and not isinstance(self.holder, types.CellType):
            del self.saved[change.key]

    def merge(self, old: Items, new: Items) -> list[Change]:
        """Saves what has happened between two readings, but not what had happened before the first."""
        changes = self.changes(old, new)
        if changes is None:
            return []
        if self.changes(self.saved, old) is None:
            merged = new
        elif self.how == ITEM and not isinstance(self.holder, dict):
            merged = dict(enumerate(_merged(*([*each.values()] for each in (self.saved, old, new)))))
        else:
            for change in changes:
                self.accept(change)
            return changes
        self.saved.clear()
        self.saved.update(merged)
        return changes


class Glance:
    """Tells at once that many dicts all hold what was saved of them, which after most runs they do."""

    def __init__(self) -> None:
        self._tables: list[Mapping[Any, object]] = []
        self._saved: list[Mapping[Any, object]] = []

    def add(self, table: Mapping[Any, object], saved: Items) -> None:
        self._tables.append(table)
        self._saved.append(saved)

    def copy(self) -> "Glance":
        other = Glance()
        other._tables, other._saved = [*self._tables], [*self._saved]
        return other

    def is_intact(self) -> bool:
        if [*map(len, self._tables)] != [*map(len, self._saved)]:
            return False
        # No Python code runs in this, so no thread can change a dict that it is going through.
        return all(map(operator.is_, _keys_and_values(self._tables), _keys_and_values(self._saved)))


def _keys_and_values(tables: list[Mapping[Any, object]]) -> Iterator[object]:
    values = map(operator.methodcaller("values"), filter(None, tables))
    return itertools.chain.from_iterable(itertools.chain(filter(None, tables), values))


def refill(container: Mutable, saved: Items) -> None:
    """Puts back what a container held. It never empties a dict, which another thread may be reading."""
    if isinstance(container, dict):
        base = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
        keys = [key for key in base.keys(container) if key in saved]
        for key in list(base.keys(container)):
            if key not in saved or keys != list(saved)[: len(keys)]:
                base.__delitem__(container, key)
        for key, value in saved.items():
            base.__setitem__(container, key, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved.values())


def reassign(holder: object, how: str, read: Callable[[], Items], saved: Items) -> None:
    """Puts back, one by one, the items or attributes that have changed."""
    now = read()
    for key in now.keys() | saved.keys():
        if now.get(key, MISSING) is not saved.get(key, MISSING):
            put(holder, how, key, saved.get(key, MISSING))


def by_value(value: Any) -> tuple[Callable[[], object], Callable[..., object]] | None:
    """How to get and set the state of an object that keeps it in C. None for any other."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if type(value) is itertools.count:
        return value.__repr__, lambda saved: None  # nothing sets it back
    numpy = sys.modules.get("numpy")
    if numpy is None or not type(value).__module__.startswith("numpy"):
        return None
    if isinstance(value, numpy.ndarray) and value.flags.writeable:
        return value.copy, functools.partial(numpy.copyto, value)
    if isinstance(value, numpy.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, numpy.random.Generator):
        bits = value.bit_generator
        return (lambda: bits.state), functools.partial(setattr, bits, "state")
    return None


def _merged(saved: list[object], old: list[object], new: list[object]) -> list[object]:
    """`saved` with the edits that lead from `old` to `new`."""
    if len(saved) == len(old) == len(new):
        places = zip(saved, old, new, strict=True)
        return [kept if before is after else after for kept, before, after in places]
    gone = _only_in(_only_in(old, new), _only_in(old, saved))
    return _only_in(saved, gone) + _only_in(new, old)


def _only_in(items: list[object], others: list[object]) -> list[object]:
    """The items that are left when each of `others` cancels one that is the same object."""
    left, found = collections.Counter(map(id, others)), []
    for item in items:
        left[id(item)] -= 1
        if left[id(item)] < 0:
            found.append(item)
    return found
