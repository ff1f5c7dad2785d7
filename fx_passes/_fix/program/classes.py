"""Which classes inherit from which, and where each finds an attribute."""

import ast
import functools
from collections.abc import Callable
from typing import TypeAlias

from fx_passes._fix.program import libraries
from fx_passes._fix.program.reach import inverted
from fx_passes._fix.program.units import Unit
from fx_passes._fix.program.values import Instance

Class: TypeAlias = Unit | str  # of the program, or of a library


class Hierarchy:
    def __init__(self, bases: dict[Unit, list[Class]]) -> None:
        self._bases = bases
        self._lines: dict[Unit, list[Class]] = {}
        lines = {kind: self.line(kind) for kind in bases}
        self.heirs: dict[Class, list[Unit]] = inverted(lines)  # each class among its own
        self.family: Callable[[Instance], frozenset[Unit]] = functools.cache(self._family)
        self.definers: Callable[[Instance, str, Unit | None], set[Class]] = functools.cache(self._definers)
        self.is_stored: Callable[[Instance, str], bool] = functools.cache(self._is_stored)
        self._stored: Callable[[Unit], set[str]] = functools.cache(_stored_by)

    def line(self, kind: Unit) -> list[Class]:
        """The class and its bases, in the order in which Python looks."""
        if kind not in self._lines:
            self._lines[kind] = [kind]  # a name may be reused, so that a class seems to be its own base
            bases = self._bases.get(kind, ())
            lines = [self.line(base) if isinstance(base, Unit) else [base] for base in bases]
            every = [member for line in lines for member in line if member is not kind]
            self._lines[kind] = [kind, *reversed(dict.fromkeys(reversed(every)))]
        return self._lines[kind]

    def outside_bases(self, kind: Unit) -> list[str]:
        return [base for base in self.line(kind) if isinstance(base, str)]

    def may_be_module(self, kind: Unit) -> bool:
        return any(map(libraries.may_be_module, self.outside_bases(kind)))

    def kinds(self, instance: Instance) -> list[Unit]:
        return [instance.kind] if instance.is_exact else self.heirs.get(instance.kind, [instance.kind])

    def _family(self, instance: Instance) -> frozenset[Unit]:
        """The classes whose methods may have had this instance as `self`."""
        lines = (self.line(kind) for kind in self.kinds(instance))
        return frozenset(member for line in lines for member in line if isinstance(member, Unit))

    def methods(self, instance: Instance) -> list[Unit]:
        """All that its family defines, whether overridden or not."""
        inner = (each for kind in self.family(instance) for each in kind.inner.values())
        return sorted(each for each in inner if each.is_function)

    def _is_stored(self, instance: Instance, name: str) -> bool:
        return any(name in self._stored(kind) for kind in self.family(instance))

    def _definers(self, instance: Instance, name: str, after: Unit | None) -> set[Class]:
        """The classes whose bodies give the instance `name`. With `after`, as `super()` does there."""
        found: set[Class] = set()
        for kind in self.kinds(instance):
            line = self.line(kind)
            line = line[line.index(after) + 1 :] if after is not None and after in line else line
            own = [member for member in line if isinstance(member, Unit)]
            definer = next((member for member in own if name in member.variables), None)
            if definer is not None:
                found.add(definer)
            elif not any(name in self._stored(member) for member in own):
                outside = (base for base in line if isinstance(base, str))
                found.update(base for base in outside if libraries.has_attribute(base, name))
        return found


def _stored_by(kind: Unit) -> set[str]:
    names = set()
    for node in (node for method in kind.inner.values() for node in method.nodes):
        match node:
            case ast.Attribute(_, name, ast.Store()):
                names.add(name)
            case ast.Call(ast.Attribute(), [ast.Constant(str(name)), _, *_]):  # such as `register_buffer`
                names.add(name)
    return names
