"""What each variable and attribute of the program may hold, at any time. Sets only ever grow."""

import ast
import collections
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import TypeAlias

from fx_passes._fix.program import libraries
from fx_passes._fix.program.classes import Hierarchy
from fx_passes._fix.program.files import SourceFiles
from fx_passes._fix.program.units import Unit
from fx_passes._fix.program.values import ITEMS, NOTHING, Box, Instance, Mark, Method, Super, Value, Values

Task: TypeAlias = tuple[Unit, ast.AST]  # a node that assigns or returns, and the unit that runs it

RESULT = "<result>"
# Past this a variable may hold anything, which keeps the time in proportion to the size of the program.
_MOST_VALUES, _MOST_VALUES_IF_LARGE, _LARGE = 32, 8, 2000
_ANYTHING: Values = frozenset({Mark.OPEN, libraries.UNKNOWN})
_PROPERTIES: frozenset[str] = frozenset({"property", "cached_property", "setter"})


class Heap:
    def __init__(self, modules: SourceFiles) -> None:
        self.modules = modules
        self.tops: dict[Path, Unit] = {file: Unit(tree, file, None) for file, tree in modules.trees.items()}
        self.units: list[Unit] = [unit for top in self.tops.values() for unit in top.walk()]
        self._most_values: int = _MOST_VALUES_IF_LARGE if len(self.units) > _LARGE else _MOST_VALUES
        self.hierarchy = Hierarchy({})
        self.reader: Task | None = None  # which is to be read again when what it has seen grows
        self.stale: dict[Task, None] = {}
        self.settled: dict[tuple[Values, str], Values] | None = None  # look-ups, once nothing grows
        self.lost: set[Value] = set()
        self._strays: set[str] = set()  # the attributes that are set on what may be any object
        self._cells: dict[tuple[Unit | Box, str], Values] = {}
        self._readers: dict[Hashable, dict[Task, None]] = collections.defaultdict(dict)
        self._globals: dict[Unit, list[str]] = collections.defaultdict(list)
        self._attributes: dict[str, dict[Unit, None]] = collections.defaultdict(dict)
        self._attributes_of: dict[Unit, dict[str, None]] = collections.defaultdict(dict)

    def get(self, holder: Unit | Box, name: str) -> Values:
        self._watch((holder, name))
        return self._cells.get((holder, name), NOTHING)

    def put(self, holder: Unit | Box, name: str, values: Values) -> None:
        old = self._cells.get((holder, name), NOTHING)
        if old is _ANYTHING:
            self._lose(values)
        elif not values <= old:
            self._cells[holder, name] = old | values if name == "*" else self.bounded(old | values)
            if not old and isinstance(holder, Unit) and holder.outer is None:
                self._globals[holder].append(name)
                self.stale.update(self._readers.get(holder, {}))
            self.stale.update(self._readers.get((holder, name), {}))

    def bounded(self, values: Values) -> Values:
        if len(values) <= self._most_values:
            return values
        self._lose(values)
        return _ANYTHING

    def _lose(self, values: Values) -> None:
        """From here on, anything that is OPEN may be one of these."""
        new = values - self.lost
        if not new:
            return
        self.lost |= new
        for box in (value for value in new if isinstance(value, Box)):
            self.put(box, ITEMS, _ANYTHING)
            self._lose(self._cells[box, ITEMS])
            self._cells[box, ITEMS] = _ANYTHING

    def _watch(self, key: Hashable) -> None:
        if (reader := self.reader) is not None:
            self._readers[key][reader] = None

    def store(self, owners: Iterable[Value], name: str, values: Values) -> None:
        """`owner.name = value`. The instances of one class are not told apart."""
        for owner in owners if values else ():
            kind = owner.kind if isinstance(owner, (Instance, Super)) else owner
            if isinstance(kind, Unit):
                if kind not in self._attributes[name]:
                    self._attributes[name][kind] = self._attributes_of[kind][name] = None
                    self.stale.update({**self._readers.get(name, {}), **self._readers.get(kind, {})})
                self.put(kind, f".{name}", values)
            elif owner is Mark.OPEN:
                self._lose(values)
                is_new = name != ITEMS and name not in self._strays
                if is_new and any(isinstance(each, Instance) for each in values):
                    self._strays.add(name)
                    self.stale.update(self._readers.get(name, {}))
            elif isinstance(owner, Box):
                self.put(owner, ITEMS, values)
            elif isinstance(owner, Path) and (top := self.top_at(owner)) is not None:
                self.put(top, name, values)

    def names_in(self, top: Unit) -> list[str]:
        """The globals of a module that hold anything, with those that a star has brought."""
        self._watch(top)
        return [name for name in self._globals[top] if name.isidentifier()]

    def top_at(self, place: Path) -> Unit | None:
        return self.tops.get(self.modules.files.get(place, place))

    def unboxed(self, values: Values) -> Values:
        """The values, with each container replaced by all that is in it."""
        boxes = [value for value in values if type(value) is Box]
        if not boxes and Mark.COLLECTION not in values:
            return values
        found = set(values)
        for box in boxes:  # which grows
            items = self.get(box, ITEMS)
            boxes += [item for item in items - found if isinstance(item, Box)]
            found |= items
        return frozenset(found.difference(boxes, [Mark.COLLECTION]))

    def attribute(self, owners: Values, name: str) -> Values:
        """What `owner.name` may be. A property stands for itself; see `through_properties`."""
        if (settled := self.settled) is None:
            return self._attribute(owners, name)
        if (owners, name) not in settled:
            settled[owners, name] = self._attribute(owners, name)
        return settled[owners, name]

    def _attribute(self, owners: Values, name: str) -> Values:
        found: set[Value] = set()
        for owner in self.unboxed(owners):
            if isinstance(owner, Instance):
                found |= self._of_instance(owner, name, None)
            elif isinstance(owner, Super):
                found |= self._of_instance(Instance(owner.kind, False), name, owner.kind)
            elif isinstance(owner, Unit) and owner.is_class:
                members = self._of_instance(Instance(owner, True), name, None)
                found.update(_unbound(member) for member in members)
            elif isinstance(owner, Path):
                found |= self.of_module(owner, name)
            elif isinstance(owner, str) and (inner := libraries.attribute_of(owner, name)) is not None:
                found.add(inner)
            elif owner is Mark.OPEN and name not in libraries.HARMLESS_METHODS:
                found.add(owner)
        if any(isinstance(owner, Box) and owner.is_model for owner in owners):  # whose layers may have names
            found |= NOTHING if name in libraries.GIVE_BACK else self.unboxed(owners)
        return frozenset(found)

    def through_properties(self, members: Values) -> Values:
        getters = properties_in(members)
        return members.difference(getters) | self.results(getters) if getters else members

    def results(self, methods: Iterable[Method]) -> Values:
        return NOTHING.union(*(self.get(method.function, RESULT) for method in methods))

    def of_module(self, place: Path, name: str) -> Values:
        top = self.top_at(place)
        inner = place / name
        return (NOTHING if top is None else self.get(top, name)) | ({inner} & self.modules.places)

    def _of_instance(self, instance: Instance, name: str, after: Unit | None) -> set[Value]:
        found: set[Value] = set()
        definers = self.hierarchy.definers(instance, name, after)
        for definer in definers:
            if isinstance(definer, str):
                found.add(f"{definer}.{name}")
            else:
                found.update(_bound(member) for member in self.get(definer, name))
        self._watch(name)
        if name in self._strays and not definers:
            found.add(Mark.OPEN)
        family = self.hierarchy.family(instance)
        for kind in family.intersection(self._attributes.get(name, ())) if after is None else ():
            found |= self.get(kind, f".{name}")
        is_own = definers or name.startswith("__") or self.hierarchy.is_stored(instance, name)
        if not is_own and name != ITEMS:
            found |= self._of_instance(instance, ITEMS, None)
            found |= self.results(self.methods({instance}, "__getattr__"))
        return found

    def methods(self, owners: Iterable[Value], *names: str) -> list[Method]:
        """The program's own methods of these names, on the instances among `owners`."""
        instances = frozenset(owner for owner in owners if isinstance(owner, Instance))
        members = (member for name in names if instances for member in self.attribute(instances, name))
        return [member for member in members if isinstance(member, Method)]

    def keepers(self, owner: Value, is_written: bool = False) -> Iterable[Unit]:
        """The units that keep the attributes of `owner`: one for a write, and for a read all that may."""
        if isinstance(owner, Instance):
            return [owner.kind] if is_written else self.hierarchy.family(owner)
        keeper = self.top_at(owner) if isinstance(owner, Path) else owner
        return [keeper] if isinstance(keeper, Unit) else []

    def contents(self, owners: Values) -> Values:
        """All that is stored on the owners under any name."""
        found: set[Value] = set()
        for owner in self.unboxed(owners):
            if isinstance(owner, Instance):
                for kind in self.hierarchy.family(owner):
                    self._watch(kind)
                    found.update(*(self.get(kind, f".{name}") for name in self._attributes_of.get(kind, ())))
            elif isinstance(owner, Path) and (top := self.top_at(owner)) is not None:
                found.update(*(self.get(top, name) for name in self.names_in(top)))
            elif isinstance(owner, str):
                inner = libraries.attribute_of(owner, "*") or owner
                found.add("torch.nn.Identity" if owner == "torch.nn" else inner)  # one layer for them all
            else:
                found.add(owner)
        return frozenset(found)


def properties_in(members: Values) -> list[Method]:
    return [each for each in members if isinstance(each, Method) and each.function.marks & _PROPERTIES]


def _bound(member: Value) -> Value:
    if isinstance(member, Unit) and member.is_function and "staticmethod" not in member.marks:
        return Method(member)
    return member


def _unbound(member: Value) -> Value:
    if isinstance(member, Method) and "classmethod" not in member.function.marks:
        return member.function
    return member
