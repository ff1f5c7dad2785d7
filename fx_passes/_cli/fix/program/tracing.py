"""Finds the checks that are all that may keep the stock tracer from a model which it would get wrong."""

import ast
import collections
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fx_passes._cli.fix.program import libraries
from fx_passes._cli.fix.program.hazards import Walk
from fx_passes._cli.fix.program.held import (
    AN_INPUT,
    PERHAPS_AN_INPUT,
    UNKNOWN,
    Hazard,
    Held,
    Visit,
    visit_with,
)
from fx_passes._cli.fix.program.solver import Solver
from fx_passes._cli.fix.program.units import CONSTRUCTORS, Box, Instance, Mark, Method, Unit, Values

_HOOK: re.Pattern[str] = re.compile(r"register_\w*(forward|backward)\w*_hook")
_CHECKS = (ast.Assert, ast.Raise)
_DEEPEST_RESULT = 8
_MOST_VISITS = 8  # of one function; for any more, each argument is taken to be perhaps an input


class Root(NamedTuple):
    """What someone may hand to the stock tracer."""

    title: str
    visits: list[Visit]
    hazard: Hazard | None = None


class Tracing:
    def __init__(self, solver: Solver) -> None:
        self.solver = solver
        self._functions: list[Unit] = [unit for unit in solver.heap.units if unit.is_function]
        self._methods: dict[str, list[Unit]] = collections.defaultdict(list)
        for function in self._functions:
            if function.owner is not None:
                self._methods[function.name].append(function)
        self._changed: dict[str, set[Unit]] = collections.defaultdict(set)
        self._hooks: dict[Unit | Box, tuple[Hazard, list[Unit]]] = {}
        setups = self._setups()
        for unit in solver.heap.units:
            self._note_changes(unit, unit in setups)
        self._results: dict[Unit, Held] = {}
        self._depth = 0
        self._modules: list[Visit] = [visit for root in self._module_roots() for visit in root.visits]
        lost = [
            visit_with(each, AN_INPUT, True)
            for each in solver.lost_functions()
            if each.name not in CONSTRUCTORS
        ]
        # None stands for a callee that may be any.
        self._next: dict[Visit | None, list[Visit | None]] = {None: [*self._modules, *lost]}
        self._hazards: dict[Visit | None, Hazard] = {}
        roots = list(self._roots())
        checking = [each for each in self._functions if any(isinstance(n, _CHECKS) for n in each.nodes)]
        alone = [Root(each.title, [visit_with(each, AN_INPUT, each.owner is not None)]) for each in checking]
        self._explore([visit for root in roots + alone for visit in root.visits] + lost)
        self.exposed: dict[Unit, tuple[str, Hazard]] = {}
        self._expose(roots)
        for root in alone:
            if (hazard := self._hazards.get(root.visits[0])) is not None:
                self.exposed.setdefault(root.visits[0].function, (root.title, hazard))

    def changes(self, owners: Values, name: str) -> bool:
        """Whether the program changes this attribute or global, other than while it builds the owner."""
        changers, heap = self._changed.get(name, set()), self.solver.heap
        return bool(changers) and any(not changers.isdisjoint(heap.keepers(owner)) for owner in owners)

    def methods_named(self, name: str) -> list[Unit]:
        return self._methods.get(name, [])

    def result_of(self, function: Unit) -> Held:
        """What it returns for Proxies."""
        if function not in self._results and self._depth < _DEEPEST_RESULT:
            self._results[function] = UNKNOWN  # for a call of itself
            self._depth += 1
            self._results[function] = Walk(self, visit_with(function, AN_INPUT, True)).result or Held()
            self._depth -= 1
        return self._results.get(function, UNKNOWN)

    def _setups(self) -> set[Unit]:
        """The constructors, and the methods that only they call."""
        found = {function for function in self._functions if function.name in CONSTRUCTORS}
        while more := [
            function
            for function, callers in self.solver.callers.items()
            if function not in found and callers.keys() <= found
        ]:
            found.update(more)
        return found

    def _note_changes(self, unit: Unit, is_setup: bool) -> None:
        solver = self.solver
        for node in unit.nodes:
            changed: ast.expr | None = None
            match node:
                case ast.Attribute(ctx=ast.Store()):
                    changed = node
                case ast.Name(name, ast.Store()) if name in unit.borrowed:
                    changed = node
                case ast.Subscript(owner, _, ast.Store()):
                    changed = owner
                case ast.Call(ast.Attribute(owner, name), arguments) if _HOOK.fullmatch(name):
                    hooks = [hook for each in arguments for hook, _ in solver.functions_in(solver[each])]
                    hazard = Hazard(unit.file, node.lineno, f"may drop the hook of `{ast.unparse(owner)}`")
                    methods = solver.heap.methods(solver[owner], "forward")
                    boxes = [each for each in solver[owner] if isinstance(each, Box)]
                    self._hooks.update(
                        dict.fromkeys([*boxes, *(m.function for m in methods)], (hazard, hooks))
                    )
                case ast.Call(ast.Attribute(owner, name)) if name in libraries.MUTATORS or name.endswith("_"):
                    changed = (
                        owner.value if isinstance(owner, ast.Attribute) and owner.attr == "data" else owner
                    )
            if isinstance(changed, ast.Attribute) and not is_setup:
                self._changed[changed.attr].update(
                    k for v in solver[changed.value] for k in solver.heap.keepers(v, True)
                )
            elif isinstance(changed, ast.Name) and (home := unit.home_of(changed.id)) is not unit:
                is_module = any(
                    isinstance(each, Path) or each in ("torch", "numpy", "operator")
                    for each in solver[changed]
                )
                self._changed[changed.id].update([] if is_module else [home])

    def _module_roots(self) -> Iterator[Root]:
        heap = self.solver.heap
        for kind in heap.units:
            if not (kind.is_class and heap.hierarchy.may_be_module(kind)):
                continue
            callees = self.solver.runs(frozenset([Instance(kind, True)]))
            functions = [each.function if isinstance(each, Method) else each for each in callees]
            visits = [each for each in functions if isinstance(each, Unit) and each.is_function]
            unseen = sorted(
                each for each in callees if isinstance(each, str) and not libraries.is_vouched_for(each)
            )
            bases = [base for base in heap.hierarchy.outside_bases(kind) if base.endswith(".Function")]
            hazard = None
            if unseen or bases:  # which may call any of its methods
                problem = "would lose its backward" if bases else "may get what it inherits or holds wrong"
                hazard = Hazard(kind.file, getattr(kind.node, "lineno", 0), problem)
                inner = (
                    each
                    for member in heap.hierarchy.family(Instance(kind, True))
                    for each in member.inner.values()
                )
                visits += [each for each in inner if each.is_function and each.name not in CONSTRUCTORS]
            yield Root(
                kind.name,
                [visit_with(each, AN_INPUT, True) for each in sorted(visits, key=Unit.place)],
                hazard,
            )

    def _roots(self) -> Iterator[Root]:
        yield from self._module_roots()
        solver = self.solver
        for unit in solver.heap.units:
            if unit.is_function and unit.receiver is None and unit.arguments:
                yield Root(unit.title, [visit_with(unit, AN_INPUT, False)])
            for node in unit.nodes:
                match node:
                    case ast.Call() if (box := Box(unit, node, True)) in solver[node]:
                        yield self._sequence(box)
                    case ast.Assign(
                        [ast.Attribute(_, "traced_func_name") | ast.Name("traced_func_name")],
                        ast.Constant(str(name)),
                    ):
                        yield from (
                            Root(each.title, [visit_with(each, AN_INPUT, True)])
                            for each in self.methods_named(name)
                        )

    def _sequence(self, box: Box) -> Root:
        layers = frozenset([box])
        functions = sorted((function for function, _ in self.solver.functions_in(layers)), key=Unit.place)
        callees = self.solver.runs(layers)
        unseen = sorted(
            each for each in callees if isinstance(each, str) and not libraries.is_vouched_for(each)
        )
        hazard = (
            Hazard(box.unit.file, box.site.lineno, "may get a layer of another library wrong")
            if unseen
            else None
        )
        visits = [visit_with(each, AN_INPUT, True) for each in functions if each.name not in CONSTRUCTORS]
        visits += self._modules if Mark.OPEN in callees else []
        return Root(
            f"the Sequential of {box.unit.file.name}:{box.site.lineno}",
            visits,
            self._hooks.get(box, (hazard,))[0],
        )

    def _explore(self, pending: list[Visit]) -> None:
        """Walks all that the visits lead to, and gives each the nearest hazard that it leads to."""
        before: dict[Visit | None, list[Visit | None]] = collections.defaultdict(list)
        walked: collections.Counter[Unit] = collections.Counter()
        for visit in pending:  # which grows
            if visit not in self._next:
                walked[visit.function] += 1
                general = visit_with(visit.function, PERHAPS_AN_INPUT, True)
                if walked[visit.function] > _MOST_VISITS and visit != general:
                    self._next[visit] = [general]
                    pending.append(general)
                    continue
                walk = Walk(self, visit)
                hazard, hooks = self._hooks.get(visit.function, (None, []))
                visits = [*walk.visits, *(visit_with(hook, AN_INPUT, True) for hook in hooks)]
                self._next[visit] = [*visits, *[None] * walk.calls_any_module]
                pending += visits
                if found := [*walk.hazards, *filter(None, [hazard])]:
                    self._hazards[visit] = found[0]
        for source, targets in self._next.items():
            for target in targets:
                before[target].append(source)
        spreading = list(self._hazards)
        for target in spreading:  # which grows
            for source in before[target]:
                if source not in self._hazards:
                    self._hazards[source] = self._hazards[target]
                    spreading.append(source)

    def _expose(self, roots: list[Root]) -> None:
        """Breadth first from all the faulty roots, so that each check is told of the nearest."""
        reached: dict[Visit | None, tuple[str, Hazard]] = {}
        for root in roots:
            hazard = root.hazard or next(filter(None, map(self._hazards.get, root.visits)), None)
            for visit in root.visits:
                if hazard is not None:
                    reached.setdefault(visit, (root.title, hazard))
        pending = list(reached)
        for source in pending:  # which grows
            if source is not None:
                self.exposed.setdefault(source.function, reached[source])
            new = [target for target in self._next[source] if target not in reached]
            reached.update(dict.fromkeys(new, reached[source]))
            pending += new
