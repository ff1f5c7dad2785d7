"""Follows the Python values that a run reads through code: classes, modules, globals and closures.

Objects of Python classes report their own reads (`attributes`). What cannot has stand-ins planted in it.
"""

import datetime
import functools
import gc
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.distributions import Transform

from fx_passes._live import facts
from fx_passes._live.places import ATTRIBUTE, ITEM, MISSING, TARGET, Place, child, is_plain
from fx_passes._sandbox.code.diagnostics import PASS_IT_IN
from fx_passes._sandbox.code.sites import is_installed, is_users_module
from fx_passes._sandbox.code.usage import ANY_USE, Use, asked_in
from fx_passes._sandbox.state.objects import is_record, users_classes
from fx_passes._tracer.following.data_reads import DataReads
from fx_passes._tracer.recording import outside
from fx_passes._tracer.rewriting.functions import Rewriter, functions_of
from fx_passes._tracer.rewriting.recompiling import nested
from fx_passes._tracer.values.known import Known
from fx_passes._tracer.values.traced import is_traced
from tensorlike._internal import Site, contract_of, signature_of

_ASKS_THE_TIME = ("now", "utcnow", "today")
_CACHED: type[object] = type(functools.cache(len))


class Reads(DataReads):
    def __init__(
        self,
        known: Known,
        rewriter: Rewriter,
        watch_attributes: Callable[[type[object]], None],
        twins: dict[int, object],
    ) -> None:
        super().__init__(known, watch_attributes, twins)
        self._rewriter = rewriter
        self._members: dict[int, list[str]] = {}  # that the run may use, by the id of a class
        self._visited: dict[int, object] = {}
        # Quicker to look up than code, and no rewriting changes them.
        self._first_lines: set[int] = {code.co_firstlineno for code in known.info.usage.lines}

    def start(self) -> None:
        info = self.known.info
        for place, value in info.starting_points():
            self.follow(place, value)
        self._function(info.function)
        usage = info.usage
        for code in [code for code in usage.lines if not self.known.recorder.strategy.is_stateful_hook(code)]:
            for namespace in usage.globals_of(code):
                self._globals_of(code, namespace)
            for module in usage.imports(code):
                self._module(module, ANY_USE)
        self._find_the_rest()
        self._watch_new_modules()

    def _globals_of(self, code: types.CodeType, namespace: dict[str, object]) -> None:
        for name, is_global, use, site in self.known.info.usage.accesses(code):
            if is_global and (name in namespace or use.is_assignment):
                with self._ahead_of(code, site):
                    self._global(namespace, name, use)
            elif name == "globals":
                with self._ahead_of(code, site):
                    for key in {*self._names(namespace, ANY_USE, may_be_any=False), *asked_in(code)}:
                        self._global(namespace, key, ANY_USE)

    def _find_the_rest(self) -> None:
        """Follows the closures and classes that the model reaches by a way that we do not see."""
        usage, seen = self.known.info.usage, list(self.known.snapshot.seen.values())
        functions = [each for each in seen if type(each) is types.FunctionType]
        is_hook = self.known.recorder.strategy.is_stateful_hook
        if closures := [code for code in usage.lines if set(code.co_freevars) - {"__class__"}]:
            ran = list(filter(self._has_run, functions))
            reached = {*map(self._rewriter.original_of, ran), *(function.__code__ for function in ran)}
            made = {inner for code in usage.executed for inner in nested(code) if inner is not code}
            # Few are out of the snapshot's reach, and the search for those is slow.
            lost = [code for code in closures if code not in made and code not in reached]
            found = self.known.recorder.strategy.closures
            found.update(
                dict.fromkeys(new := [code for code in lost if code not in found], functions_of(new))
            )
            functions += dict.fromkeys(function for code in lost for function in found[code])
        for function in functions:
            if function.__closure__ and not is_hook(function.__code__) and self._has_run(function):
                self._function(function)
        samples = {type(value): value for value in seen}
        for kind in [kind for kind, value in samples.items() if is_record(value)]:
            if not issubclass(kind, nn.Module) and any(
                self._has_run(member) for base in users_classes(kind) for member in vars(base).values()
            ):
                self._watch_attributes(kind)

    def _has_run(self, value: object) -> bool:
        if type(value) is not types.FunctionType or value.__code__.co_firstlineno not in self._first_lines:
            return False
        lines = self.known.info.usage.lines
        return value.__code__ in lines or self._rewriter.original_of(value) in lines

    def _code(self, place: Place, value: object, use: Use) -> bool:
        asks_the_time = _is_from_datetime(value) and any(key in _ASKS_THE_TIME for _, key in use.steps)
        if (asks_the_time or outside.is_clock(value)) and not self._only_shows():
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

    def _absent(self, value: type[object] | types.ModuleType | types.FunctionType, use: Use) -> None:
        """Assumes that a class, a module or a function goes on lacking the names that `getattr` may ask."""
        asked = () if use.steps else self.known.info.usage.asked
        if asked and _is_users_own(value):
            root = self.known.outside(value, value.__name__)
            for name in sorted(name for name in asked if not hasattr(value, name)):
                self.known.assume(root.attribute(name), facts.IS, MISSING)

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

    def _global(self, namespace: dict[str, object], name: str, use: Use) -> None:
        root = self.known.outside(namespace, "")
        self._entry(Place(root.root, ((ITEM, name),), name), namespace, ITEM, name, use)

    def follow_class(self, kind: type[object]) -> None:
        if id(kind) in self._visited:
            return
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

    def _follow_members(self, kind: type[object]) -> Iterator[str]:
        """Gives the names of those that the run may use."""
        root, mentioned = self.known.outside(kind, kind.__name__), self.known.info.usage.names
        for name, value in list(vars(kind).items()):
            if hasattr(type(value), "__get__"):
                if not hasattr(value, "is_hook") and self._function(value):
                    self.known.assume(root.member("__dict__", name), facts.IS, value)
                    yield name
            elif name in mentioned and not name.startswith("__"):
                self._entry(root.attribute(name), kind, ATTRIBUTE, name, ANY_USE)
                yield name

    def _function(self, value: object) -> bool:
        """Follows the closure of a function, or of what it wraps. Says whether any of that ran."""
        is_bare = type(value) is types.FunctionType and not value.__closure__ and not value.__dict__
        if is_bare and not self._has_run(value):
            return False
        functions = list(filter(self._has_run, _wrapped_in(value)))
        for function in filter(self._is_new, functions):
            cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
            for code in (
                {*nested(function.__code__), *nested(self._rewriter.original_of(function))} if cells else ()
            ):
                for name, is_global, use, site in self.known.info.usage.accesses(code):
                    if not is_global and name in cells and name != "__class__":
                        with self._ahead_of(code, site):
                            place = self.known.outside(cells[name], name).target()
                            self._entry(place, cells[name], TARGET, None, use)
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            if defaults and _is_users_own(function):
                root = self.known.outside(function, function.__name__)
                with self.known.log.at(Site()):  # nobody thinks of these as decisions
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
        """Follows the objects that `lru_cache` hands out again and again, such as settings."""
        root = self.known.outside(function, f"{function.__name__}()")
        if function.cache_info().currsize and not signature_of(function).parameters:
            results = [(root.target(), function())]
        else:
            held = [part for each in gc.get_referents(function) for part in (each, *gc.get_referents(each))]
            results = [(self.known.outside(part, root.label), part) for part in held if is_record(part)]
        for place, result in results:
            is_holder = is_record(result) or isinstance(result, (dict, list))
            if is_holder and not is_traced(result) and not isinstance(result, Tensor):
                self.follow(place, result)


def _wrapped_in(value: object, depth: int = 8) -> Iterator[types.FunctionType]:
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


def _is_users_own(value: object) -> bool:
    """Whether a class, a module or a function is the user's, and no library's."""
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    return module is None or (is_users_module(module) and not is_installed(vars(module)))


def _is_function(value: object) -> TypeGuard[types.FunctionType]:
    return type(value) is types.FunctionType


def _is_instance_of_users(value: object) -> bool:
    return isinstance(value, (nn.Module, weakref.ref, Transform)) or bool(users_classes(type(value)))
