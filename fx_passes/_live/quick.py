"""Generates the fast paths of `Watch` and `Reader`. Where one cannot be sure, it answers None."""

import collections
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from fx_passes._live.facts import APART, BETWEEN_PLACES, TESTS, Fact
from fx_passes._live.places import ATTRIBUTE, ITEM, MISSING, Place, child
from fx_passes._live.state import State
from fx_passes._torch_private import MEMBER_TABLES

_DICTS: tuple[type[object], ...] = (dict, collections.OrderedDict, types.MappingProxyType)


def unsure() -> None:
    return None


def checker(state: State, facts: Iterable[Fact]) -> Callable[[], bool | None]:
    writer = _Writer(state)
    for fact in facts:
        test, value = TESTS[fact.test], writer.variable(fact.place)
        if fact.test == APART:
            expected = f"[{', '.join(map(writer.variable, fact.others))}]"
        else:
            expected = (
                writer.variable(fact.other) if fact.test in BETWEEN_PLACES else writer.name(fact.expected)
            )
        own = writer.variable(fact.place.attribute("__dict__")) if "{own}" in test.surely else None
        surely = test.surely.format(value=value, own=own, expected=expected)
        writer.lines.append(f"if not ({surely} or {writer.name(test.passes)}({value}, {expected})): return")
    return writer.function("True")


def reader(state: State, places: dict[str, Place]) -> Callable[[], dict[str, object] | None]:
    writer = _Writer(state)
    entries = [f"{writer.name(key)}: {writer.variable(place)}" for key, place in places.items()]
    return writer.function("{" + ", ".join(entries) + "}")


class _Writer:
    """Users' names and values are globals of the function, and never text in it."""

    def __init__(self, state: State) -> None:
        self.lines: list[str] = []
        self._state = state
        self._globals: dict[str, Any] = {"MISSING": MISSING, "child": child}
        self._reached: dict[tuple[str, str, Any], tuple[str, Any]] = {}

    def name(self, value: object) -> str:
        name = f"c{len(self._globals)}"
        self._globals[name] = value
        return name

    def variable(self, place: Place) -> str:
        root = ("", "", place.root)
        if root not in self._reached:
            value = self._state.roots.get(place.root, MISSING)
            self._reached[root] = self.name(value), value
        variable, value = self._reached[root]
        for how, key in place.steps:
            variable, value = self._step(variable, value, how, key)
        return variable

    def _step(self, source: str, holder: Any, how: str, key: Any) -> tuple[str, Any]:
        if (source, how, key) not in self._reached:
            variable = f"v{len(self._reached)}"
            self._reached[source, how, key] = variable, child(holder, how, key)
            expression = self._expression(source, holder, how, key)
            self.lines.append(f"{variable} = {expression}")
        return self._reached[source, how, key]

    def _expression(self, source: str, holder: Any, how: str, key: Any) -> str:
        if how == ITEM and type(holder) in _DICTS:
            return f"{source}.get({self.name(key)}, MISSING)"
        if how == ITEM and type(holder) in (list, tuple) and child(holder, how, key) is not MISSING:
            return f"{source}[{self.name(key)}]"
        if how != ATTRIBUTE:
            return f"child({source}, {how!r}, {self.name(key)})"
        if key == "__dict__":
            return f"{source}.__dict__"
        if isinstance(holder, nn.Module):  # whose `__getattr__` slows every lookup down
            for table in MEMBER_TABLES:
                if key in vars(holder)[table]:
                    return f"{self._step(source, holder, how, table)[0]}[{self.name(key)}]"
            if key in vars(holder) and _is_ordinary(type(holder), key):
                return f"{self._step(source, holder, how, '__dict__')[0]}[{self.name(key)}]"
        return f"getattr({source}, {self.name(key)}, MISSING)"

    def function(self, result: str) -> Callable[[], Any]:
        body = "".join(f"        {line}\n" for line in [*self.lines, f"return {result}"])
        # Dynamo names a global anew in each compilation, and so would never learn that a number varies.
        roots = ", ".join(f"{name}={name}" for key, (name, _) in self._reached.items() if not key[0])
        changed = "(AttributeError, LookupError, TypeError)"
        exec(
            _compiled(f"def quick({roots}):\n    try:\n{body}    except {changed}:\n        return\n"),
            self._globals,
        )
        quick: Callable[[], Any] = self._globals["quick"]
        return quick


def _is_ordinary(kind: type[Any], name: str) -> bool:
    """Whether an instance's own entry is what a lookup gives."""
    is_hidden = inspect.isdatadescriptor(inspect.getattr_static(kind, name, None))
    return (
        inspect.getattr_static(kind, "__getattribute__") is vars(object)["__getattribute__"] and not is_hidden
    )


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> types.CodeType:
    return compile(source, "<tensorlike state>", "exec")
