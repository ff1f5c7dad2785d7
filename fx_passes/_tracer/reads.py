"""Follows the Python values that a run reads, from the model, its classes, globals and closures.

A number becomes a stand-in for a read of its place. Anything else stays as it is, and becomes a fact. Objects
of Python classes report their own reads (`attributes`). What cannot, such as a dict or a module's globals,
has the stand-ins planted in it for the length of the run.
"""

import collections
import contextlib
import contextvars
import datetime
import enum
import functools
import gc
import inspect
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
from typing import Any

from torch import Tensor, nn
from torch.distributions import Transform

from fx_passes._live import facts
from fx_passes._live.places import ATTRIBUTE, ITEM, MISSING, TARGET, Place, child, is_plain, put
from fx_passes._live.state import Tie
from fx_passes._tracer.findings import PASS_IT_IN
from fx_passes._tracer.known import Known
from fx_passes._tracer.objects import (
    HEAP_TYPE,
    behind,
    has_dict,
    is_record,
    is_traced,
    items_of,
    users_classes,
)
from fx_passes._tracer.randomness import is_generator
from fx_passes._tracer.rewriting import Rewriter, functions_of, nested
from fx_passes._tracer.sites import Site, is_installed, is_users_module, shows_only
from fx_passes._tracer.structures import tuple_like
from fx_passes._tracer.usage import ANY_USE, Use, asked_in
from tensorlike._checked import contract_of

# Above this, a container of plain values is compared as a whole, which is quicker than reading each.
_MOST_ENTRIES = 256
_ASKS_THE_TIME = ("now", "utcnow", "today")
_CACHED: type[Any] = type(functools.cache(len))
_ROOM = 16  # with less than this left in a deque, we could not tell which entries a run has added
_GROWS = ("append", "extend")
# What these hold decides nothing that a graph computes.
_BESIDE_THE_POINT: tuple[type[Any], ...] = (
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


class Reads:
    def __init__(
        self,
        known: Known,
        rewriter: Rewriter,
        watch_attributes: Callable[[type[Any]], None],
        twins: dict[int, Any],
    ) -> None:
        self.known = known
        self._rewriter = rewriter
        self._twins = twins  # of the functions that are patched, for code that has imported them by name
        self._watch_attributes = watch_attributes
        self._planted: list[tuple[Place, Any, str, Any, Any, Any]] = []
        self._entries: dict[Place, tuple[Any, str, Any]] = {}  # of the containers that it has read
        self._intact: dict[Place, Any] = {}  # of those, what the run had left alone when other code began
        self._members: dict[int, list[str]] = {}  # that the run may use, by the id of a class
        self._visited: dict[int, object] = {}
        self._lengths: dict[int, int] = {}  # of lists, before the run adds to them
        self._can_replace = True
        self._context: contextvars.Context = contextvars.copy_context()  # before the run sets any variable
        self._ahead: types.CodeType | None = None  # the code whose lines we follow before they run

    def start(self) -> None:
        subject = self.known.subject
        for place, value in subject.starting_points():
            self.follow(place, value)
        self._function(subject.function)
        usage = subject.usage
        for code in [code for code in usage.lines if code not in subject.watchers_code()]:
            for namespace in usage.globals_of(code):
                self._globals_of(code, namespace)
            for module in usage.imports(code):
                self._module(module, ANY_USE)
        self._find_the_rest()

    def _globals_of(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        for name, is_global, use, site in self.known.subject.usage.accesses(code):
            if is_global and (name in namespace or use.is_assignment):
                with self._ahead_of(code, site):
                    self._global(namespace, name, use)
            elif name == "globals":
                with self._ahead_of(code, site):
                    for key in {*self._names(namespace, ANY_USE, may_be_any=False), *asked_in(code)}:
                        self._global(namespace, key, ANY_USE)

    @contextlib.contextmanager
    def _ahead_of(self, code: types.CodeType, site: Site) -> Iterator[None]:
        outer, self._ahead = self._ahead, code
        try:
            with self.known.tape.at(site):
                yield
        finally:
            self._ahead = outer

    def _find_the_rest(self) -> None:
        """What has run, or may be read, by a way that we do not see, as a hook does."""
        usage, seen = self.known.subject.usage, list(self.known.snapshot.seen.values())
        functions, watchers = list(filter(_is_function, seen)), self.known.subject.watchers_code()
        reached = set(map(self._rewriter.original_of, functions))
        made = {inner for code in usage.executed for inner in nested(code) if inner is not code}
        closures = [code for code in usage.lines if set(code.co_freevars) - {"__class__"}]
        # Few are out of the snapshot's reach, and the search for those is slow.
        functions += functions_of([code for code in closures if code not in made and code not in reached])
        for function in functions:
            if function.__closure__ and function.__code__ not in watchers and self._has_run(function):
                self._function(function)
        for kind in {type(value) for value in seen if is_record(value)}:
            if any(self._has_run(member) for base in users_classes(kind) for member in vars(base).values()):
                self._watch_attributes(kind)

    def _has_run(self, value: Any) -> bool:
        lines = self.known.subject.usage.lines
        return _is_function(value) and (value.__code__ in lines or self._rewriter.original_of(value) in lines)

    def follow(self, place: Place, value: Any, use: Use = ANY_USE) -> Any:
        """What the model gets for the value at `place`."""
        known = self.known
        if is_traced(value):
            if value.recorder is known.recorder:
                return value
            value = value.value  # an earlier run has left it
        if (shown := behind(value)) is not MISSING:
            known.assume(place, facts.IS, value)
            self.follow(known.outside(shown, place.label), shown)
            return value
        if facts.is_number(value) and not isinstance(value, enum.Enum):
            return known.number(place, value, self._can_replace)
        if value is MISSING or value is None or isinstance(value, (bool, enum.Enum)):
            known.assume(place, facts.IS, value)
        elif isinstance(value, Tensor):
            return known.tensor(place, value, self._can_replace)
        elif isinstance(value, tuple) and type(value).__module__ != "torch":
            return self._tuple(place, value)
        elif is_plain(value) or (type(value) is slice and is_plain((value.start, value.stop, value.step))):
            known.assume(place, facts.EQUALS, value)
        elif id(value) in self._twins and self._can_replace:
            return self._twins[id(value)]
        elif not self._code(place, value, use):
            self._object(place, value, use)
        return value

    def _tuple(self, place: Place, value: tuple[Any, ...]) -> Any:
        if is_plain(value) and (len(value) > _MOST_ENTRIES or all(type(part) is str for part in value)):
            self.known.assume(place, facts.EQUALS, value)
            return value
        self.known.assume(place, facts.CLASS, value)
        self.known.assume(place, facts.LENGTH, value)
        parts = [self.follow(place.item(index), part) for index, part in enumerate(value)]
        return value if all(a is b for a, b in zip(parts, value, strict=True)) else tuple_like(value, parts)

    # Code

    def _code(self, place: Place, value: Any, use: Use) -> bool:
        """Follows a module, a class or something to call. False if it is none of these."""
        asks_the_time = _is_from_datetime(value) and any(key in _ASKS_THE_TIME for _, key in use.steps)
        if asks_the_time and not self._only_shows():
            self.known.recorder.refuse("the clock would be read once and for all", PASS_IT_IN)
        if isinstance(value, types.ModuleType):
            if is_users_module(value) or place.is_models:
                self.known.assume(place, facts.IS, value)
                self._module(value, use)
            return True
        if isinstance(value, (type, types.FunctionType)):
            self._absent(value, use)
        if isinstance(value, type):
            self.follow_class(value)
        elif isinstance(value, (types.MethodType, functools.partial)):
            with self._replacing(False):
                for name in ("__self__", "func", "args", "keywords"):
                    if hasattr(value, name):
                        self.follow(place.attribute(name), getattr(value, name))
            self._function(value)
        elif isinstance(value, types.BuiltinMethodType):
            if isinstance(value.__self__, (dict, list, set)):
                self.follow(place.attribute("__self__"), value.__self__)
        elif isinstance(value, types.FunctionType) or (callable(value) and not _is_instance_of_users(value)):
            self._function(value)
        else:
            return False
        self.known.assume(place, facts.IS, value)
        return True

    def _absent(self, value: Any, use: Use) -> None:
        """What `getattr` may ask of a class, a module or a function, none of which reports its reads."""
        asked = () if use.steps else self.known.subject.usage.asked
        if asked and _is_users_own(value):
            root = self.known.outside(value, value.__name__)
            for name in sorted(name for name in asked if not hasattr(value, name)):
                self.known.assume(root.attribute(name), facts.IS, MISSING)

    def _only_shows(self) -> bool:
        return self._ahead is not None and shows_only(self._ahead, self.known.tape.site().line)

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._visited
        self._visited[id(value)] = value
        return is_new

    def _module(self, module: types.ModuleType, use: Use) -> None:
        if is_users_module(module) and (use.first(ATTRIBUTE) or self._is_new(module)):
            self._absent(module, use)
            for name in self._names(vars(module), use, may_be_any=not is_installed(vars(module))):
                if name in vars(module) or use.assigns:
                    self._global(vars(module), name, use.rest() if use.first(ATTRIBUTE) else ANY_USE)

    def _global(self, namespace: dict[str, Any], name: str, use: Use) -> None:
        root = self.known.outside(namespace, "")
        self._entry(Place(root.root, ((ITEM, name),), name), namespace, ITEM, name, use)

    def follow_class(self, kind: type[Any]) -> None:
        known, bases = self.known, users_classes(kind)
        for base in bases:
            if id(base) not in self._members:
                self._members[id(base)] = []  # a class may hold an instance of itself
                self._members[id(base)] = list(self._follow_members(base))
        if self._is_new(kind):
            for heir, base in itertools.combinations(bases, 2):  # which may come to have its own
                for name in [name for name in self._members[id(base)] if name not in vars(heir)]:
                    place = known.outside(heir, heir.__name__).member("__dict__", name)
                    known.assume(place, facts.IS, MISSING)

    def _follow_members(self, kind: type[Any]) -> Iterator[str]:
        """Gives the names of those that the run may use."""
        root, mentioned = self.known.outside(kind, kind.__name__), self.known.subject.usage.names
        for name, value in list(vars(kind).items()):
            if hasattr(type(value), "__get__"):
                if not hasattr(value, "is_hook") and self._function(value):
                    self.known.assume(root.member("__dict__", name), facts.IS, value)
                    yield name
            elif name in mentioned and not name.startswith("__"):
                self._entry(root.attribute(name), kind, ATTRIBUTE, name, ANY_USE)
                yield name

    def _function(self, value: Any) -> bool:
        """Follows the closure of a function, or of what it wraps. Says whether any of that ran."""
        functions = list(filter(self._has_run, _wrapped_in(value)))
        for function in filter(self._is_new, functions):
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            for code in (
                {*nested(function.__code__), *nested(self._rewriter.original_of(function))} if cells else ()
            ):
                for name, is_global, use, site in self.known.subject.usage.accesses(code):
                    if not is_global and name in cells and name != "__class__":
                        with self._ahead_of(code, site):
                            place = self.known.outside(cells[name], name).target()
                            self._entry(place, cells[name], TARGET, None, use)
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            if defaults and _is_users_own(function):
                root = self.known.outside(function, function.__name__)
                with self.known.tape.at(Site()):  # nobody thinks of these as decisions
                    for name in ("__defaults__", "__kwdefaults__"):
                        self.known.assume(root.attribute(name), facts.IS, getattr(function, name))
            with self._replacing(False):
                for default in defaults:
                    if not is_plain(default) and type(default) is not object:
                        self.follow(self.known.outside(default, f"a default of {function.__name__}"), default)
        if type(value) is _CACHED and _is_users_own(value) and self._is_new(value):
            self._cached(value)
        if _is_function(value) and vars(value):
            self._namespace(self.known.outside(value, value.__name__), value, ANY_USE, may_be_any=False)
        return bool(functions)

    def _cached(self, function: Any) -> None:
        """The objects that `lru_cache` hands out again and again, such as settings."""
        root = self.known.outside(function, f"{function.__name__}()")
        if function.cache_info().currsize and not inspect.signature(function).parameters:
            results = [(root.target(), function())]
        else:
            held = [part for each in gc.get_referents(function) for part in (each, *gc.get_referents(each))]
            results = [(self.known.outside(part, root.label), part) for part in held if is_record(part)]
        for place, result in results:
            is_holder = is_record(result) or isinstance(result, (dict, list))
            if is_holder and not is_traced(result) and not isinstance(result, Tensor):
                self.follow(place, result)

    # Data

    def _object(self, place: Place, value: Any, use: Use) -> None:
        known, kind = self.known, type(value)
        if isinstance(value, (weakref.ref, contextvars.ContextVar)):
            target = value() if isinstance(value, weakref.ref) else self._context.get(value, MISSING)
            with self._replacing(False):
                self.follow(place.target(), target)
        elif isinstance(value, (set, frozenset)):
            if not known.is_librarys(place):
                known.assume(known.holder(place, value), facts.EQUALS, value.copy())
        elif _is_array(value):
            known.array(place, value)
        elif isinstance(
            value, (nn.Module, dict, list, collections.deque, types.SimpleNamespace, threading.local)
        ):
            self._holder(known.holder(place, value), value, use)
        elif _is_stream(value, use):
            known.refuse_state(place, value)
        elif isinstance(value, (*_BESIDE_THE_POINT, io.IOBase)) or is_generator(value):
            pass
        elif _is_value(value):
            known.assume(place, facts.EQUALS if kind.__module__ == "numpy" else facts.EQUIVALENT, value)
        elif kind.__flags__ & HEAP_TYPE and (has_dict(value) or hasattr(kind, "__slots__")):
            if kind.__module__.partition(".")[0] not in _MACHINERY[1:]:
                self._holder(known.holder(place, value), value, use)
        elif kind is object or kind.__module__.partition(".")[0] in _MACHINERY:
            known.assume(place, facts.IS, value)
        else:
            known.refuse_state(place, value)

    def _holder(self, place: Place, value: Any, use: Use) -> None:
        kind = type(value)
        if isinstance(value, dict):
            is_item = use.first(ATTRIBUTE) and not hasattr(kind, use.steps[0][1]) and use.steps[0][1] in value
            use = Use(((ITEM, use.steps[0][1]), *use.steps[1:]), use.assigns) if is_item else use
            self.follow_dict(place, value, use, place.item)
        elif isinstance(value, (list, collections.deque)):
            self._list(place, value, use)
        elif kind is types.SimpleNamespace or kind is threading.local:
            self._namespace(place, value, use, self.known.subject.usage.is_dynamic)
        if kind.__flags__ & HEAP_TYPE and kind is not threading.local:
            self._watch_attributes(kind)
            self.follow_class(kind)

    def _names(self, attributes: Iterable[str], use: Use, may_be_any: bool) -> list[str]:
        usage = self.known.subject.usage
        if use.first(ATTRIBUTE) and use.steps[0][1] != "__dict__":
            return [use.steps[0][1]]
        is_any = may_be_any and usage.is_dynamic
        return [name for name in attributes if (is_any or name in usage.names) and not name.startswith("__")]

    def _namespace(self, place: Place, value: Any, use: Use, may_be_any: bool) -> None:
        is_one = use.first(ATTRIBUTE) and use.steps[0][1] != "__dict__"
        if may_be_any and not is_one:
            self.known.assume(
                place.attribute("__dict__")._replace(label=place.label), facts.KEYS, vars(value)
            )
        for name in self._names(vars(value), use, may_be_any):
            self._entry(place.attribute(name), value, ATTRIBUTE, name, use.rest() if is_one else ANY_USE)

    def follow_dict(
        self, place: Place, value: dict[Any, Any], use: Use, entry: Callable[[Any], Place | None]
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
                known.assume(place, facts.KEYS, [key for key in items if not known.is_added(entry(key))])
            for key in items:
                if (at := entry(key)) is not None:
                    self._entry(at, value, ITEM, key, ANY_USE)

    def _list(self, place: Place, value: Any, use: Use) -> None:
        known, length = self.known, self._lengths.setdefault(id(value), len(value))
        ways = known.list_uses.setdefault(id(value), set())
        has_room = length + _ROOM < (getattr(value, "maxlen", None) or sys.maxsize)
        grows = use.first(ATTRIBUTE) and use.steps[0][1] in _GROWS and has_room
        is_index = use.first(ITEM) and type(use.steps[0][1]) is int and not use.rest().is_assignment
        ways.add("grows" if grows else "index" if is_index else "whole")
        if ways == {"index"}:
            index = use.steps[0][1]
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

    def _entry(self, place: Place, holder: Any, how: str, key: Any, use: Use) -> None:
        """Follows what a holder has, and plants the stand-in there."""
        known = self.known
        if use.is_assignment:
            known.assigned(place, holder, how, key, has_happened=self._ahead is None)
            return
        value = child(holder, how, key)
        if place in known.settled and known.settled[place] is not value:
            return
        if is_plain(value) and self._only_shows():
            return
        with self._replacing(True):
            replacement = self.follow(place, value, use)
        known.settled[place], self._entries[place] = replacement, (holder, how, key)
        if replacement is not value:
            put(holder, how, key, replacement)
            self._planted.append((place, holder, how, key, value, replacement))

    def original_of(self, value: Any) -> Any:
        """What was there before `value` was planted, if it was."""
        return next((before for *_, before, planted in self._planted if planted is value), value)

    @contextlib.contextmanager
    def _replacing(self, can_replace: bool) -> Iterator[None]:
        """Where no stand-in can be put, as among the arguments of a partial, a number is assumed."""
        could, self._can_replace = self._can_replace, can_replace
        try:
            yield
        finally:
            self._can_replace = could

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """For code that runs as it is written."""
        settled = self.known.settled
        intact = [place for place, entry in self._entries.items() if child(*entry) is settled[place]]
        lifted = [each for each in self._planted if _swap(*each[1:4], each[5], each[4])]
        self._intact = {place: child(*self._entries[place]) for place in intact}
        try:
            yield
        finally:
            for each in lifted:
                _swap(*each[1:])

    def renew(self) -> None:
        """Plants numbers that the graph reads from now on, and follows whatever that code has replaced."""
        self._planted = [each for each in self._planted if each[0] not in self._intact]
        for place, before in self._intact.items():
            holder, how, key = self._entries[place]
            planted = self.known.settled[place]
            if child(holder, how, key) is before:
                continue
            _swap(holder, how, key, planted, before)
            del self.known.settled[place]
            self._entry(place, holder, how, key, ANY_USE)
            self.known.settled.setdefault(place, child(holder, how, key))

    def uproot(self) -> None:
        for place, holder, how, key, before, planted in reversed(self._planted):
            if not _swap(holder, how, key, planted, before) and child(holder, how, key) is before:
                self.known.assigned(place, holder, how, key, has_happened=True)  # with the same value

    def sweep(self) -> None:
        """Another thread may have moved a stand-in along a list."""
        originals = {id(planted): before for *_, before, planted in self._planted}
        for holder in {id(each[1]): each[1] for each in self._planted if isinstance(each[1], list)}.values():
            for index, value in enumerate(holder):
                if id(value) in originals:
                    holder[index] = originals[id(value)]


def _swap(holder: Any, how: str, key: Any, old: Any, new: Any) -> bool:
    is_there = child(holder, how, key) is old
    if is_there:
        put(holder, how, key, new)
    return is_there


def _wrapped_in(value: Any, depth: int = 8) -> Iterator[types.FunctionType]:
    """A function, and those that decorators and descriptors hold for it."""
    if isinstance(value, types.FunctionType):
        yield value
        cells = [child(cell, TARGET, None) for cell in value.__closure__ or ()]
        parts = [*filter(_is_function, cells), vars(value).get("__wrapped__")]
        parts.append(getattr(contract_of(value), "function", None))
    else:
        names = ("__func__", "__wrapped__", "fget", "fset", "func")
        parts = [
            getattr(value, name, None)
            for name in names
            if hasattr(type(value), name) or name in getattr(value, "__dict__", ())
        ]
    for part in parts if depth else ():
        if part is not None and part is not value:
            yield from _wrapped_in(part, depth - 1)


def _is_from_datetime(value: object) -> bool:
    return value is datetime or (isinstance(value, type) and issubclass(value, datetime.date))


def _is_users_own(value: Any) -> bool:
    """Whether a class, a module or a function is the user's, and no library's."""
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    return module is None or (is_users_module(module) and not is_installed(vars(module)))


def _is_function(value: object) -> bool:
    return type(value) is types.FunctionType


def _is_instance_of_users(value: object) -> bool:
    return isinstance(value, (nn.Module, weakref.ref, Transform)) or bool(users_classes(type(value)))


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
    kind: Any = type(value)
    return kind.__hash__ not in (None, object.__hash__) and not users_classes(kind)


def _is_stream(value: object, use: Use) -> bool:
    if isinstance(value, (queue.Queue, queue.SimpleQueue)):
        return use.first(ATTRIBUTE)
    return isinstance(value, Iterator) and not is_generator(value) and _gives_data(value)


def _gives_data(iterator: object) -> bool:
    return not isinstance(iterator, io.IOBase) or (
        not iterator.closed and iterator.readable() and not iterator.writable()
    )
