"""Finds the checks that are all that may keep the stock tracer from a model which it would get wrong."""

import ast
import collections
import re
from pathlib import Path
from typing import TypeAlias

from fx_passes._fix.program import libraries, roots
from fx_passes._fix.program.hazards import FunctionWalk
from fx_passes._fix.program.held import AN_INPUT, PERHAPS_AN_INPUT, UNKNOWN, Held, Sure
from fx_passes._fix.program.reach import inverted, reached
from fx_passes._fix.program.roots import TraceRoot
from fx_passes._fix.program.solver import CallSolver
from fx_passes._fix.program.units import CONSTRUCTORS, Unit
from fx_passes._fix.program.values import Box, Values, library_names
from fx_passes._fix.program.visits import Hazard, Stage, Visit

Callee: TypeAlias = Visit | None  # None may be any module, or a function that is handed around
Blame: TypeAlias = tuple[str, Hazard]

_HOOK: re.Pattern[str] = re.compile(r"register_\w*(forward|backward)\w*_hook")
_SCHEMA: re.Pattern[str] = re.compile(r"tensorlike\.([A-Z](?!\w*Error)|tensordict|adapters)")
_OPERATION_MODULES = ("torch", "numpy", "operator")  # whose `add` and `sort` change no module
_DEEPEST_RESULT, _DEEPEST_OUTCOME = 8, 5
_MOST_VISITS = 8  # of one function; for any more, each argument is taken to be perhaps an input


class StockTracing:
    def __init__(self, solver: CallSolver, runs_asserts: bool) -> None:
        self.solver = solver
        self.runs_asserts = runs_asserts
        self._functions: list[Unit] = [unit for unit in solver.heap.units if unit.is_function]
        methods = {each: [each.name] for each in self._functions if each.owner is not None}
        self.methods_named: dict[str, list[Unit]] = inverted(methods)
        self._changed: dict[str, set[Unit]] = collections.defaultdict(set)
        self._hooks: dict[Unit | Box, tuple[Hazard, list[Unit]]] = {}
        self._has_schemas = False  # whose methods are guards, and are not followed
        self._wrapped: set[str] = set()  # the names given to `torch.fx.wrap`
        setups = self._setups()
        for unit in solver.heap.units:
            self._note_changes(unit, unit in setups)
        self._results: dict[Unit, Held] = {}
        self._walks: dict[Visit, FunctionWalk] = {}
        self._depth = 0
        modules = [root for root in roots.modules(solver) if not self._is_refused(root)]
        every = [*modules, *(root for root in roots.others(solver) if not self._is_refused(root))]
        anything = [visit for root in modules for visit in root.visits]
        anything += [Visit.of(each, AN_INPUT, True) for each in solver.handed_around]
        # What each leads to, and whether the tracer may get there while it is running.
        self._next: dict[Callee, dict[Callee, bool]] = {None: dict.fromkeys(anything, True)}
        self._hazards: dict[Callee, Hazard] = {}
        for root in every:  # so that none of these is replaced by the general visit
            for visit in filter(None, root.visits):
                self._walk(visit)
        self._explore([*(visit for root in every for visit in root.visits), *anything])
        self.exposed: dict[ast.AST, Blame] = self._exposed(every)

    def changes(self, owners: Values, name: str) -> bool:
        """Whether the program changes this attribute or global, other than while it builds the owner."""
        changers, heap = self._changed.get(name, set()), self.solver.heap
        return bool(changers) and any(not changers.isdisjoint(heap.keepers(owner)) for owner in owners)

    def result_of(self, function: Unit) -> Held:
        """What the function returns if it is given Proxies."""
        if function not in self._results and self._depth < _DEEPEST_RESULT:
            self._results[function] = UNKNOWN  # for a call of itself
            self._depth += 1
            self._results[function] = FunctionWalk(self, Visit.of(function, AN_INPUT, True)).result or Held()
            self._depth -= 1
        return self._results.get(function, UNKNOWN)

    def outcome_of(self, visit: Visit) -> tuple[Stage, Sure]:
        """How the tracer fares in the call, and what the result surely is."""
        is_opaque = visit.function.name in self._wrapped or visit.function.is_deferred
        if is_opaque or self._depth >= _DEEPEST_OUTCOME or not any(held.sure for held in visit.given):
            return Stage.RUNNING, Sure.NOTHING
        walk = self._walk(visit)
        return walk.ending, (walk.result or Held()).sure

    def _walk(self, visit: Visit) -> FunctionWalk:
        if visit not in self._walks:
            self._depth += 1
            self._walks[visit] = FunctionWalk(self, visit)
            self._depth -= 1
        return self._walks[visit]

    def _is_refused(self, root: TraceRoot) -> bool:
        return all(each is not None and self.outcome_of(each)[0] is Stage.REFUSED for each in root.visits)

    def _setups(self) -> set[Unit]:
        """The constructors, and the methods that only they call."""
        found = {function for function in self._functions if function.name in CONSTRUCTORS}
        callers = self.solver.callers
        while more := [each for each in callers if each not in found and callers[each].keys() <= found]:
            found.update(more)
        return found

    def _note_changes(self, unit: Unit, is_setup: bool) -> None:
        solver = self.solver
        for node in unit.nodes:
            changed: ast.expr | None = None
            if isinstance(node, ast.Call):
                self._has_schemas |= any(map(_SCHEMA.match, library_names(solver[node.func])))
            match node:
                case ast.Attribute(ctx=ast.Store()):
                    changed = node
                case ast.Name(name, ast.Store()) if name in unit.borrowed:
                    changed = node
                case ast.Subscript(owner, _, ast.Store()):
                    changed = owner
                case ast.Call(callee, [argument]) if "torch.fx.wrap" in solver[callee]:
                    self._wrapped.add(ast.unparse(argument).strip("'"))
                case ast.Call(ast.Attribute(owner, name), arguments) if _HOOK.fullmatch(name):
                    hooks = [hook for each in arguments for hook in solver.functions(solver[each])]
                    hazard = Hazard(unit.file, node.lineno, f"may drop the hook of `{ast.unparse(owner)}`")
                    forwards = [each.function for each in solver.heap.methods(solver[owner], "forward")]
                    boxes = [each for each in solver[owner] if isinstance(each, Box)]
                    self._hooks.update(dict.fromkeys([*boxes, *forwards], (hazard, hooks)))
                case ast.Call(ast.Attribute(ast.Attribute(owner, "data") | owner, name)):
                    changed = owner if name in libraries.MUTATORS or name.endswith("_") else None
            if isinstance(changed, ast.Attribute) and not is_setup:
                for value in solver[changed.value]:
                    self._changed[changed.attr].update(solver.heap.keepers(value, is_written=True))
            elif isinstance(changed, ast.Name) and (home := unit.home_of(changed.id)) is not unit:
                is_module = any(isinstance(v, Path) or v in _OPERATION_MODULES for v in solver[changed])
                self._changed[changed.id].update([] if is_module else [home])

    def _explore(self, pending: list[Callee]) -> None:
        """Walks all that the visits lead to."""
        walked: collections.Counter[Unit] = collections.Counter()
        for visit in pending:  # which grows
            if visit is None or visit in self._next:
                continue
            walked[visit.function] += 1
            general = Visit.of(visit.function, PERHAPS_AN_INPUT, visit.in_module)
            is_spare = walked[visit.function] > _MOST_VISITS and visit not in self._walks
            if is_spare and visit != general:
                self._next[visit] = {general: True}
            else:
                walk = self._walk(visit)
                hazard, hooks = self._hooks.get(visit.function, (None, []))
                self._next[visit] = walk.visits | {Visit.of(hook, AN_INPUT, True): True for hook in hooks}
                if found := walk.hazard or hazard:
                    self._hazards[visit] = found
            pending += self._next[visit]

    def _exposed(self, every: list[TraceRoot]) -> dict[ast.AST, Blame]:
        """The checks up to the first that surely stops the tracer, for each root that has a hazard.

        Where a guard may run before, Python may get past any test of a measure, so all the checks count.
        """
        early = {source: [each for each in ends if ends[each]] for source, ends in self._next.items()}
        culprits = reached(self._hazards, inverted(self._next).__getitem__)
        hazards = {visit: self._hazards[culprit] for visit, culprit in culprits.items()}
        guards: list[Callee] = [each for each, walk in self._walks.items() if walk.meets_a_guard]
        guarded = reached(guards, inverted(early).__getitem__)
        # By whether all the checks count, and whether only the root's own function does.
        starts: dict[tuple[bool, bool], dict[Callee, Blame]] = collections.defaultdict(dict)
        for root in every:
            own = self._hooks[root.box][0] if root.box in self._hooks else root.hazard
            if hazard := own or next(filter(None, map(hazards.get, root.visits)), None):
                is_guarded = self._has_schemas or any(visit in guarded for visit in root.visits)
                for visit in root.visits:
                    starts[is_guarded, root.is_shallow].setdefault(visit, (root.title, hazard))
        exposed: dict[ast.AST, Blame] = {}
        for (is_guarded, is_shallow), faulty in sorted(starts.items()):
            following = dict.fromkeys(faulty, ()) if is_shallow else self._next if is_guarded else early
            for visit, start in reached(faulty, following.__getitem__).items():
                if visit is not None and visit in self._walks:
                    for check in visit.function.nodes if is_guarded else self._walks[visit].first_checks:
                        exposed.setdefault(check, faulty[start])
        return exposed
