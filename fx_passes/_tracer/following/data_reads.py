"""Follows the data that a run reads. A number becomes a stand-in, and anything else a fact."""

import abc
import collections
import contextvars
import enum
import io
import itertools
import logging
import os
import queue
import sys
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, cast

from torch import Tensor, nn

from fx_passes._live import facts
from fx_passes._live.places import ATTRIBUTE, ITEM, MISSING, Place, child, is_plain
from fx_passes._live.state import Tie
from fx_passes._sandbox.code.usage import ANY_USE, Use
from fx_passes._sandbox.state.objects import behind, can_be_patched, has_dict, items_of, users_classes
from fx_passes._sandbox.state.randomness import is_generator
from fx_passes._sandbox.state.structures import tuple_like
from fx_passes._tracer.following.planting import Planting
from fx_passes._tracer.recording import outside
from fx_passes._tracer.recording.draws import (
    can_be_drawn_from,
    is_numeric_array,
    stand_in_for_object,
)
from fx_passes._tracer.values.known import Known
from fx_passes._tracer.values.sequences import can_be_held
from fx_passes._tracer.values.traced import is_really, is_traced

# Above this, a container of plain values is compared as a whole, which is quicker than reading each.
_MOST_ENTRIES = 256
_ROOM = 16  # with less than this left in a deque, we could not tell which entries a run has added
_GROWS = ("append", "extend")
# What these hold decides nothing that a graph computes.
_BESIDE_THE_POINT: tuple[type[object], ...] = (
    Tie,
    logging.Logger,
    logging.LoggerAdapter,
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    threading.Thread,
    type(os.environ),  # which has a patch of its own
)
_MACHINERY = ("torch", "concurrent", "queue", "_queue", "_abc", "_thread", "re", "typing")


class DataReads(Planting):
    def __init__(
        self, known: Known, watch_attributes: Callable[[type[object]], None], twins: dict[int, object]
    ) -> None:
        super().__init__(known)
        self._twins = twins  # of the functions that are patched, for code that has imported them by name
        self._watch_attributes = watch_attributes
        self._count_seen = 0  # how many objects of the snapshot have been searched for modules
        self._lengths: dict[int, int] = {}  # of lists, before the run adds to them
        self._context: contextvars.Context = contextvars.copy_context()  # before the run sets any variable

    @abc.abstractmethod
    def _code(self, place: Place, value: object, use: Use) -> bool:
        """Follows a module, a class or something to call. False if it is none of these."""

    @abc.abstractmethod
    def follow_class(self, kind: type[object]) -> None:
        """Follows what the class gives its instances."""

    def follow(self, place: Place, value: object, use: Use = ANY_USE) -> object:
        known, kind = self.known, type(value)
        if issubclass(kind, nn.Module):
            self._holder(known.holder(place, value), value, use)
            return value
        if issubclass(kind, Tensor):
            return known.tensor(place, cast(Tensor, value), self._can_replace)
        if is_traced(value):
            if value.recorder is known.recorder:
                return value
            return self.follow(place, value.value, use)  # an earlier run has left it
        if (shown := behind(value)) is not MISSING:
            known.assume(place, facts.IS, value)
            self.follow(known.outside(shown, place.label), shown)
            return value
        if facts.is_number(value) and not isinstance(value, enum.Enum):
            return known.number(place, value, self._can_replace)
        if value is MISSING or value is None or isinstance(value, (bool, enum.Enum)):
            known.assume(place, facts.IS, value)
        elif isinstance(value, tuple) and type(value).__module__ != "torch":
            return self._tuple(place, value)
        elif is_plain(value) or (type(value) is slice and is_plain((value.start, value.stop, value.step))):
            known.assume(place, facts.EQUALS, value)
        elif id(value) in self._twins and self._can_replace:
            return self._twins[id(value)]
        elif (held := self._held(place, value)) is not None:
            return held
        elif not self._code(place, value, use):
            self._object(place, value, use)
        return value

    def _held(self, place: Place, value: object) -> object:
        """The stand-in for a container, an array or a generator that the graph itself works on; else None."""
        known, recorder = self.known, self.known.recorder
        is_held = (recorder.follows_paths and place[:2] in recorder.strategy.held) or id(
            value
        ) in recorder.held
        is_held = is_held and (can_be_held(value) or is_numeric_array(value))
        if not is_held and not (can_be_drawn_from(value) and self._can_replace):
            return None
        if not self._can_replace:
            known.refuse_state(place, value)
        place = known.holder(place, value)
        if id(value) not in recorder.held:
            known.whole.add(place)
            recorder.held[id(value)] = stand_in_for_object(recorder, value, known.read(place))
        return recorder.held[id(value)]

    def _tuple(self, place: Place, value: tuple[object, ...]) -> object:
        if is_plain(value) and (len(value) > _MOST_ENTRIES or all(type(part) is str for part in value)):
            self.known.assume(place, facts.EQUALS, value)
            return value
        self.known.assume(place, facts.CLASS, value)
        self.known.assume(place, facts.LENGTH, value)
        parts = [self.follow(place.item(index), part) for index, part in enumerate(value)]
        return value if all(a is b for a, b in zip(parts, value, strict=True)) else tuple_like(value, parts)

    def _object(self, place: Place, value: object, use: Use) -> None:
        known, kind = self.known, type(value)
        if outside.may_be_read_back(value, use, known.info.usage.names):
            known.refuse_state(place, value)
        if isinstance(value, (weakref.ref, contextvars.ContextVar)):
            target = value() if isinstance(value, weakref.ref) else self._context.get(value, MISSING)
            with self._replacing(False):
                self.follow(place.target(), target)
        elif isinstance(value, (set, frozenset)):
            if not known.is_librarys(place):
                known.assume(known.holder(place, value), facts.EQUALS, value.copy())
        elif _is_array(value):
            known.array(place, value)
        elif isinstance(value, (dict, list, collections.deque, types.SimpleNamespace, threading.local)):
            self._holder(known.holder(place, value), value, use)
        elif _is_stream(value, use):
            known.refuse_state(place, value)
        elif isinstance(value, logging.Logger) and _attribute_in(use) in ("level", "disabled"):
            if not known.is_librarys(place):
                known.assume(place.step(*use.steps[0]), facts.EQUALS, child(value, *use.steps[0]))
        elif isinstance(value, (*_BESIDE_THE_POINT, io.IOBase)) or is_generator(value):
            pass
        elif _is_value(value):
            known.assume(place, facts.EQUALS if kind.__module__ == "numpy" else facts.EQUIVALENT, value)
        elif can_be_patched(kind) and (has_dict(value) or hasattr(kind, "__slots__")):
            if kind.__module__.partition(".")[0] not in _MACHINERY[1:]:
                self._holder(known.holder(place, value), value, use)
        elif kind is object or kind.__module__.partition(".")[0] in _MACHINERY:
            known.assume(place, facts.IS, value)
        else:
            known.refuse_state(place, value)

    def _holder(self, place: Place, value: object, use: Use) -> None:
        kind = type(value)
        if is_really(value, dict):
            name = _attribute_in(use)
            if name is not None and not hasattr(kind, name) and name in value:  # as in an attribute dict
                use = Use(((ITEM, name), *use.steps[1:]), use.assigns)
            self.follow_dict(place, value, use, place.item)
        elif is_really(value, list) or is_really(value, collections.deque):
            self._list(place, value, use)
        elif kind is types.SimpleNamespace or kind is threading.local:
            self._namespace(place, value, use, self.known.info.usage.is_dynamic)
        if can_be_patched(kind) and kind is not threading.local:
            self._watch_attributes(kind)
            self.follow_class(kind)
        self._watch_new_modules()

    def _watch_new_modules(self) -> None:
        """The model may come to any module of the snapshot by a way that we do not see."""
        seen, root = self.known.snapshot.seen, self.known.info.root
        if len(seen) > self._count_seen:
            new = itertools.islice(reversed(seen.values()), len(seen) - self._count_seen)
            self._count_seen = len(seen)
            for kind in dict.fromkeys([type(value) for value in new if value is not root]):
                if issubclass(kind, nn.Module):
                    self._watch_attributes(kind)

    def _names(self, attributes: Iterable[str], use: Use, may_be_any: bool) -> list[str]:
        usage = self.known.info.usage
        if (name := _attribute_in(use)) is not None and name != "__dict__":
            return [name]
        is_any = may_be_any and usage.is_dynamic
        return [name for name in attributes if (is_any or name in usage.names) and not name.startswith("__")]

    def _namespace(self, place: Place, value: object, use: Use, may_be_any: bool) -> None:
        is_one = _attribute_in(use) not in (None, "__dict__")
        if may_be_any and not is_one:
            self.known.assume(
                place.attribute("__dict__")._replace(label=place.label), facts.KEYS, vars(value)
            )
        for name in self._names(vars(value), use, may_be_any):
            self._entry(place.attribute(name), value, ATTRIBUTE, name, use.rest() if is_one else ANY_USE)

    def follow_dict(
        self, place: Place, value: dict[object, object], use: Use, entry: Callable[[Any], Place | None]
    ) -> None:
        """`entry` gives the place of a key, or None to pass over it."""
        known = self.known
        if use.first(ITEM) and (use.rest().is_assignment or not known.is_wholly_read(value)):
            key = use.steps[0][1]
            if (at := entry(key)) is not None:
                self._entry(at, value, ITEM, key, use.rest())
        elif known.is_first_whole(value):
            items = items_of(value)
            if len(items) > _MOST_ENTRIES and all(map(is_plain, items.values())):
                known.assume(place, facts.EQUALS, value.copy())
                return
            if not known.is_librarys(place):  # whose registries and caches grow with unrelated work
                known.assume(
                    place, facts.KEYS, {key: None for key in items if not known.is_added(entry(key))}
                )
            for key in items:
                if (at := entry(key)) is not None:
                    self._entry(at, value, ITEM, key, ANY_USE)

    def _list(self, place: Place, value: list[object] | collections.deque[object], use: Use) -> None:
        known, length = self.known, self._lengths.setdefault(id(value), len(value))
        ways = known.list_uses.setdefault(id(value), set())
        has_room = length + _ROOM < (getattr(value, "maxlen", None) or sys.maxsize)
        grows = _attribute_in(use) in _GROWS and has_room
        is_index = use.first(ITEM) and type(use.steps[0][1]) is int and not use.rest().is_assignment
        ways.add("grows" if grows else "index" if is_index else "whole")
        if ways == {"index"}:
            index = int(use.steps[0][1])
            self._entry(
                place.item(index),
                value,
                ITEM,
                index % length if -length <= index < length else index,
                use.rest(),
            )
        elif ways != {"grows"} and known.is_first_whole(value):
            if length > _MOST_ENTRIES and all(map(is_plain, value)):
                known.assume(place, facts.EQUALS, value.copy())
                return
            known.assume(place, facts.LENGTH, range(length))
            for index in range(length):
                self._entry(place.item(index), value, ITEM, index, ANY_USE)


def _attribute_in(use: Use) -> str | None:
    return str(use.steps[0][1]) if use.first(ATTRIBUTE) else None


def _is_array(value: Any) -> bool:
    if type(value).__module__ == "numpy":
        return hasattr(value, "__len__") and hasattr(value, "tobytes") and not isinstance(value, Hashable)
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return True


def _is_value(value: object) -> bool:
    """Whether it is one of the standard library's or NumPy's immutable values, such as a path or a date."""
    kind = type(value)
    return cast(object, kind.__hash__) not in (None, object.__hash__) and not users_classes(kind)


def _is_stream(value: object, use: Use) -> bool:
    if isinstance(value, (queue.Queue, queue.SimpleQueue)):
        return use.first(ATTRIBUTE)
    return isinstance(value, Iterator) and not is_generator(value) and _gives_data(value)


def _gives_data(iterator: object) -> bool:
    return not isinstance(iterator, io.IOBase) or (
        not iterator.closed and iterator.readable() and not iterator.writable()
    )
