"""Follows classes, instances and functions through the program, until it is known what each call may run.

Neither the order of statements nor the caller of a function counts, so the answer errs towards "may".
"""

import ast
import builtins
import collections
from collections.abc import Iterator, Sequence
from pathlib import Path

from fx_passes._fix.program import libraries
from fx_passes._fix.program.classes import Hierarchy
from fx_passes._fix.program.dispatch import Dispatch, bind_arguments
from fx_passes._fix.program.heap import RESULT, Heap, Task, properties_in
from fx_passes._fix.program.units import CONSTRUCTORS, FUNCTIONS, Unit, words_of
from fx_passes._fix.program.values import ITEMS, NOTHING, Box, Instance, Mark, Method, Super, Value, Values
from fx_passes._fix.syntax import COMPREHENSIONS, arguments_of

_COLLECTIONS: tuple[type[ast.AST], ...] = (ast.List, ast.Tuple, ast.Set, ast.Dict, *COMPREHENSIONS)
_STEPS = (ast.stmt, ast.withitem, ast.comprehension, ast.NamedExpr, ast.Yield, ast.YieldFrom, ast.Lambda)
_NAMING: tuple[type[ast.AST], ...] = (ast.Import, ast.ImportFrom, ast.ClassDef, *FUNCTIONS)
_MEMBERS = ("children", "modules", "named_children", "named_modules", "get_submodule")


class CallSolver(Dispatch):
    def __init__(self, heap: Heap) -> None:
        super().__init__(heap)
        self.callers: dict[Unit, dict[Unit, None]] = collections.defaultdict(dict)
        self._fresh: dict[ast.AST, Values] = {}
        self._unit: Unit = heap.units[0]
        steps: list[Task] = [(u, node) for u in heap.units for node in u.nodes if isinstance(node, _STEPS)]
        naming = [(unit, node) for unit, node in steps if not unit.is_function or isinstance(node, _NAMING)]
        self._solve_imports(naming)
        self._settle(steps)
        opened: set[Unit] = set()
        unseen = {unit for unit in heap.units if unit.is_function and unit not in self.callers}
        while unseen := (unseen | set(self.lost_functions())) - opened:
            opened |= unseen
            for function in sorted(unseen):
                self._open(function)
            self._settle([])
        heap.settled = {}

    def _settle(self, steps: list[Task]) -> None:
        heap = self.heap
        heap.stale.update(dict.fromkeys(steps))
        while heap.stale:
            batch, heap.stale = heap.stale, {}
            for step in batch:
                heap.stale.pop(step, None)
                heap.reader, self._unit, self._fresh = step, step[0], {}
                self._step(step[1])
        heap.reader = None
        self._settled.clear()

    def _solve_imports(self, steps: list[Task]) -> None:
        """Solves enough to know the base classes, on which every look-up of an attribute depends."""
        heap = self.heap
        self._settle(steps)
        bases: dict[Unit, list[Unit | str]] = {}
        for kind in (unit for unit in heap.units if unit.is_class):
            given = (value for base in kind.bases for value in self[base])
            bases[kind] = [v for v in given if isinstance(v, str) or (isinstance(v, Unit) and v.is_class)]
        heap.hierarchy = Hierarchy(bases)
        for unit in heap.units:
            owner, receiver = unit.owner, unit.receiver
            if owner is not None and receiver is not None:
                heirs: Sequence[Value] = heap.hierarchy.heirs[owner]
                is_class = "classmethod" in unit.marks or unit.name in ("__new__", "__init_subclass__")
                heap.put(unit, receiver, frozenset(heirs if is_class else [Instance(owner, False)]))

    def _open(self, function: Unit) -> None:
        """Fills the parameters of a function whose callers are out of sight, from their annotations."""
        for argument in function.arguments if function.name != "forward" else ():
            if argument.arg != function.receiver and argument.arg not in function.plain:
                words = words_of(argument.annotation)
                named = (value for word in words for value in self.heap.get(function.home_of(word), word))
                kinds = [Instance(kind, False) for kind in named if isinstance(kind, Unit) and kind.is_class]
                self.heap.put(function, argument.arg, frozenset(kinds) or frozenset([Mark.OPEN]))

    def _step(self, node: ast.AST) -> None:
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(sources)) if len(targets) == len(sources):
                for target, value in zip(targets, sources, strict=True):
                    self._assign(target, self._values(value))
            case ast.Import() | ast.ImportFrom():
                for name, values in self._imported(node):
                    self._assign(ast.Name(name), values)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.Lambda():
                self._define(self._unit.inner[node])
            case ast.Assign(targets, value):
                for target in targets:
                    self._assign(target, self._values(value))
            case ast.AnnAssign(target, _, value) | ast.AugAssign(target, _, value):
                self._assign(target, self._values(value))
            case ast.NamedExpr(target, value) | ast.withitem(value, target):
                self._assign(target, self._values(value))
            case ast.For(target, value) | ast.AsyncFor(target, value) | ast.comprehension(target, value):
                self._assign(target, self._items(self._values(value)))
                for test in getattr(node, "ifs", ()):
                    self._values(test)
            case ast.Return(value) | ast.Yield(value) | ast.YieldFrom(value):
                self.heap.put(self._unit, RESULT, self._values(value))
            case _:
                self._parts(node)

    def _parts(self, node: ast.AST) -> list[Values]:
        return [self._values(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]

    def _imported(self, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Values]]:
        heap, file = self.heap, self._unit.file
        for alias in node.names:
            if isinstance(node, ast.Import):
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                yield alias.asname or name, frozenset(heap.modules.find(file, name)) or frozenset([name])
                continue
            places = heap.modules.find(file, node.module or "", node.level)
            owners: Values = frozenset(places) or frozenset(["." * node.level + (node.module or "")])
            if alias.name != "*":
                yield alias.asname or alias.name, heap.attribute(owners, alias.name)
                continue
            heap.put(self._unit, "*", owners.union(*(heap.of_module(place, "*") for place in places)))
            for top in filter(None, map(heap.top_at, places)):
                yield from ((name, heap.get(top, name)) for name in heap.names_in(top))

    def _define(self, unit: Unit) -> None:
        """Runs a definition. Its decorators are given it, as a registry is, and its name still means it."""
        given, itself = unit.signature, frozenset[Value]([unit])
        if not isinstance(unit.node, ast.Lambda):
            self._assign(ast.Name(unit.name), itself)
        for decorator in unit.decorators:
            for function, skipped in self.functions_in(self._values(decorator)):
                self.heap.put(function, "".join(function.positional[skipped : skipped + 1]), itself)
                self.callers[function][self._unit] = None
        for base in unit.bases:
            self._values(base)
        names = unit.positional[len(unit.positional) - len(given.defaults) :]
        names += [each.arg for each in given.kwonlyargs]
        for name, default in zip(names, [*given.defaults, *given.kw_defaults], strict=True):
            self.heap.put(unit, name, self._values(default))

    def _assign(self, target: ast.expr | None, values: Values) -> None:
        match target:
            case ast.Name(name):
                self.heap.put(self._unit.home_of(name), name, values)
            case ast.Attribute(owner, name):
                self.heap.store(self._values(owner), name, values)
            case ast.Subscript(owner):
                self._fill(owner, values)
            case ast.Starred(inner):
                self._assign(inner, values)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign(part, self._items(values))

    def _fill(self, container: ast.expr, values: Values) -> None:
        owners = self._values(container)
        if Mark.COLLECTION in owners or not owners:
            self._assign(container, values)
        filled = [each for each in owners if isinstance(each, Box) or Mark.COLLECTION not in owners]
        self.heap.store(filled, ITEMS, values)

    def _items(self, values: Values) -> Values:
        """What indexing or iteration gives. A collection is listed with its items, so these are among it."""
        heap = self.heap
        inner = (heap.get(box, ITEMS) for box in values if isinstance(box, Box))
        found = frozenset(each for each in values if not isinstance(each, Box) or Mark.COLLECTION in values)
        methods = heap.methods(values, "__getitem__", "__iter__", "__next__")
        own = heap.attribute(frozenset(each for each in values if isinstance(each, Instance)), ITEMS)
        return found.union(own, *inner, heap.results(methods)) - {Mark.COLLECTION}

    def _values(self, node: ast.AST | None) -> Values:
        if node is None or type(node) is ast.Constant:
            return NOTHING
        values = self._fresh.get(node)
        if values is None:
            values = self._fresh[node] = self.heap.bounded(self._evaluate(node))
            if values:
                self._known[node] = values
        return values

    def _evaluate(self, node: ast.AST) -> Values:
        match node:
            case ast.Name(name):
                return self._variable(name)
            case ast.Attribute(owner, name):
                members = self.heap.attribute(self._values(owner), name)
                for getter in properties_in(members):
                    self.callers[getter.function][self._unit] = None
                return self.heap.through_properties(members)
            case ast.Call():
                return self._call(node)
            case ast.Subscript(owner) | ast.Starred(owner):
                self._parts(node)
                return self._items(self._values(owner))
            case ast.Lambda():
                return frozenset([self._unit.inner[node]])
            case ast.List([]) | ast.Dict([]):
                return frozenset([Box(self._unit, node, False)])
            case ast.IfExp(test, body, orelse):
                self._values(test)
                return self._values(body) | self._values(orelse)
            case ast.Compare() | ast.JoinedStr():
                self._parts(node)
                return NOTHING
        marks = [Mark.COLLECTION] if isinstance(node, _COLLECTIONS) else []
        return NOTHING.union(marks, *self._parts(node))

    def _variable(self, name: str) -> Values:
        home = self._unit.home_of(name)
        values = self.heap.get(home, name)
        if name in home.variables or home.outer is not None:
            return values
        if hasattr(builtins, name):
            return values | {f"builtins.{name}"}
        starred = [source for source in self.heap.get(home, "*") if isinstance(source, str)]
        return values | self.heap.attribute(frozenset(libraries.offering(starred, name)), name)

    def _call(self, call: ast.Call) -> Values:
        heap = self.heap
        self._values(call.func)
        callees = self.callees_of(call)
        given = NOTHING.union(*map(self._values, arguments_of(call)))
        unpacked = [word.value for word in call.keywords if word.arg is None]
        found: set[Value] = set()
        for function, skipped in self.functions_in(callees):
            self.callers[function][self._unit] = None
            for argument, name in bind_arguments(call, function, skipped) if given else ():
                if name not in function.plain:
                    values = self._values(argument)
                    heap.put(function, name, self._items(values) if argument in unpacked else values)
            found |= NOTHING if function.name in CONSTRUCTORS else heap.get(function, RESULT)
        for callee in callees:
            if isinstance(callee, Unit) and callee.is_class:
                found.add(instance := Instance(callee, True))
                if not heap.methods([instance], "__init__"):
                    fields = [name for kind in heap.hierarchy.family(instance) for name in kind.variables]
                    for name in (ITEMS, *(name for name in fields if not heap.methods([instance], name))):
                        heap.store([instance], name, given)
            elif isinstance(callee, str) and "()" not in callee:
                found |= self._outside(callee, call, given)
            elif callee is Mark.OPEN:
                found |= given | {callee}
        is_own = any(isinstance(each, (Unit, Method)) for each in callees)
        if isinstance(call.func, ast.Attribute) and not is_own:
            found |= self._on_container(call, call.func, given)
        return frozenset(found)

    def _on_container(self, call: ast.Call, method: ast.Attribute, given: Values) -> Values:
        owners = self._values(method.value)
        is_module = any(isinstance(v, Path) or (isinstance(v, str) and "()" not in v) for v in owners)
        if is_module and Mark.COLLECTION not in owners:
            return NOTHING
        match call.args:
            case [ast.Constant(str(name)), _, *_] if method.attr in libraries.NAMING_METHODS:
                self.heap.store(owners, name, given)
        if method.attr in libraries.MUTATORS or method.attr == "__init__":
            self._fill(method.value, given)
        if method.attr in _MEMBERS:
            return owners | self.heap.contents(owners)
        if method.attr in ("get", "pop", "setdefault"):
            return self._items(owners) | given
        return owners if method.attr in libraries.GIVE_BACK else NOTHING

    def _outside(self, name: str, call: ast.Call, given: Values) -> Values:
        heap, unit = self.heap, self._unit
        first = self._values(call.args[0]) if call.args else NOTHING
        instances = [each for each in first if isinstance(each, Instance)]
        match name, call.args:
            case "builtins.super", _:
                methods = (each for each in (unit, unit.outer) if each is not None)
                return frozenset(Super(method.owner) for method in methods if method.owner is not None)
            case "builtins.getattr", [_, ast.Constant(str(attribute)), *default]:
                members = heap.through_properties(heap.attribute(first, attribute))
                return members.union(*map(self._values, default))
            case "builtins.getattr" | "builtins.vars", _:
                kinds = (kind for each in instances for kind in heap.hierarchy.family(each))
                names = {name for kind in kinds for name in kind.variables if not name.startswith("__")}
                return heap.contents(first).union(heap.methods(first, *names))
            case "builtins.setattr", [_, attribute, value]:
                key = str(attribute.value) if isinstance(attribute, ast.Constant) else ITEMS
                heap.store(first, key, self._values(value))
            case "builtins.type", _:
                return frozenset(kind for each in instances for kind in heap.hierarchy.kinds(each))
            case "functools.partial", [_, *rest]:
                deferred = ast.Call(call.func, rest, call.keywords)
                for function, skipped in self.functions_in(first):
                    for argument, parameter in bind_arguments(deferred, function, skipped):
                        heap.put(function, parameter, self._values(argument))
                return first
        if name in ("builtins.dict", "builtins.list", "builtins.set") and (call.args or call.keywords):
            return given | {Mark.COLLECTION}
        if name == "torch.nn.Sequential" or libraries.CONTAINERS.fullmatch(name):
            box = Box(unit, call, name == "torch.nn.Sequential")
            heap.put(box, ITEMS, given)
            return frozenset([box])
        if libraries.LOADERS.fullmatch(name):
            return frozenset([Mark.OPEN])
        return (given if libraries.passes_on(name) else NOTHING) | libraries.made_by(name)
