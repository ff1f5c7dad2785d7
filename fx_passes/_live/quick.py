"""Generates the fast paths of `Watch` and `Reader`. Where one cannot be sure, it answers None."""

import collections
import inspect
import types
from collections.abc import Callable, Iterable

from torch import nn

from fx_passes._live.facts import APART, BETWEEN_PLACES, TESTS, Fact
from fx_passes._live.places import ATTRIBUTE, ITEM, MISSING, Place, child
from fx_passes._live.state import State
from fx_passes._torch_private.modules import MEMBER_TABLES
from tensorlike._internal import CodeWriter

_DICTS: tuple[type[object], ...] = (dict, collections.OrderedDict, types.MappingProxyType)


def checker(state: State, facts: Iterable[Fact]) -> Callable[[], bool | None]:
    writer = _PlaceWriter(state)
    for fact in facts:
        test, value = TESTS[fact.test], writer.variable(fact.place)
        if fact.test == APART:
            expected = f"[{', '.join(map(writer.variable, fact.others))}]"
        elif fact.test in BETWEEN_PLACES:
            expected = writer.variable(fact.other)
        else:
            expected = writer.constant(fact.expected)
        own = writer.variable(fact.place.attribute("__dict__")) if "{own}" in test.surely else None
        surely = test.surely.format(value=value, own=own, expected=expected)
        writer.reject(f"not ({surely} or {writer.constant(test.passes)}({value}, {expected}))")
    return writer.returning("True")


def reader(state: State, places: dict[str, Place]) -> Callable[[], dict[str, object] | None]:
    writer = _PlaceWriter(state)
    entries = [f"{writer.constant(key)}: {writer.variable(place)}" for key, place in places.items()]
    return writer.returning("{" + ", ".join(entries) + "}")


class _PlaceWriter(CodeWriter):
    """Writes the walks to places, and takes no step twice."""

    def __init__(self, state: State) -> None:
        super().__init__(MISSING=MISSING, child=child)
        self._state = state
        self._roots: dict[str, str] = {}
        self._reached: dict[tuple[str, str, object], tuple[str, object]] = {}

    def variable(self, place: Place) -> str:
        value = self._state.roots.get(place.root, MISSING)
        variable = self._roots.get(place.root) or self._roots.setdefault(place.root, self.constant(value))
        for how, key in place.steps:
            variable, value = self._step(variable, value, how, key)
        return variable

    def _step(self, source: str, holder: object, how: str, key: object) -> tuple[str, object]:
        if (source, how, key) not in self._reached:
            variable = f"v{len(self._reached)}"
            self._reached[source, how, key] = variable, child(holder, how, key)
            self.line(f"{variable} = {self._expression(source, holder, how, key)}")
        return self._reached[source, how, key]

    def _expression(self, source: str, holder: object, how: str, key: object) -> str:
        if how == ITEM and type(holder) in _DICTS:
            return f"{source}.get({self.constant(key)}, MISSING)"
        if how == ITEM and type(holder) in (list, tuple) and child(holder, how, key) is not MISSING:
            return f"{source}[{self.constant(key)}]"
        if how != ATTRIBUTE or not isinstance(key, str):
            return f"child({source}, {how!r}, {self.constant(key)})"
        if key == "__dict__":
            return f"{source}.__dict__"
        if isinstance(holder, nn.Module):  # whose `__getattr__` slows every lookup down
            for table in MEMBER_TABLES:
                if key in vars(holder)[table]:
                    return f"{self._step(source, holder, how, table)[0]}[{self.constant(key)}]"
            if key in vars(holder) and _is_ordinary(type(holder), key):
                return f"{self._step(source, holder, how, '__dict__')[0]}[{self.constant(key)}]"
        return f"getattr({source}, {self.constant(key)}, MISSING)"

    def returning(self, result: str) -> types.FunctionType:
        # Dynamo names a global anew in each compilation, and so would never learn that a number varies.
        roots = [f"{name}={name}" for name in self._roots.values()]
        changed = (AttributeError, LookupError, TypeError)
        return self.function("quick", roots, result, "<tensorlike state>", catching=changed)


def _is_ordinary(kind: type[object], name: str) -> bool:
    """Whether an instance's own entry is what a lookup gives."""
    is_stock = inspect.getattr_static(kind, "__getattribute__") is vars(object)["__getattribute__"]
    return is_stock and not inspect.isdatadescriptor(inspect.getattr_static(kind, name, None))
