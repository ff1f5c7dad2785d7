"""Evaluates expressions as the stock tracer would, and notes what its graph would silently lose."""

import ast
import functools
from collections.abc import Iterable
from typing import Protocol, TypeAlias

from fx_passes._fix.kinds import MEASURING_ATTRIBUTES
from fx_passes._fix.program import libraries
from fx_passes._fix.program.dispatch import bind_arguments, fits, unpacks
from fx_passes._fix.program.heap import properties_in
from fx_passes._fix.program.held import FOREIGN, INPUT, PERHAPS_AN_INPUT, STATE, UNKNOWN, Held, Proxied, Sure
from fx_passes._fix.program.outside import OutsideCall
from fx_passes._fix.program.solver import CallSolver
from fx_passes._fix.program.units import CONSTRUCTORS, Unit
from fx_passes._fix.program.values import NOTHING, Box, Instance, Mark, Value, Values, library_names
from fx_passes._fix.program.visits import Hazard, Stage, Visit
from fx_passes._fix.syntax import arguments_of, method_name


class Program(Protocol):
    """What the walk of one function asks about the rest of the program."""

    solver: CallSolver
    runs_asserts: bool
    methods_named: dict[str, list[Unit]]

    def changes(self, owners: Values, name: str) -> bool: ...
    def result_of(self, function: Unit) -> Held: ...
    def outcome_of(self, visit: Visit) -> tuple[Stage, Sure]: ...


Variables: TypeAlias = dict[str, Held]
_COLLECTIONS = (ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
_REPORTERS = ("builtins.print", "warnings.", "logging.", "tensorlike.")
_REPORTS = ("debug", "info", "warning", "error")
_ASKS_A_PROXY = "would answer {} for a Proxy"


class Evaluation:
    """The half of `FunctionWalk` that is about expressions."""

    def __init__(self, program: Program, visit: Visit) -> None:
        self.hazard: Hazard | None = None  # the first, which is reason enough
        # Each callee, and whether the tracer may get there while it is running. None may be any callee.
        self.visits: dict[Visit | None, bool] = {}
        self.meets_a_guard = False
        self._stage: Stage = Stage.RUNNING
        self.result: Held | None = None
        self._program = program
        self._solver: CallSolver = program.solver
        self._unit: Unit = visit.function
        self._in_module: bool = visit.in_module
        self._is_checking = False  # what only decides whether to raise cannot change a result
        names = [each.arg for each in self._unit.arguments]
        self._variables: Variables = dict(zip(names, visit.given, strict=True))
        for name in (each.arg for each in self._unit.starred):
            self._variables[name] = self._variables[name]._replace(is_collection=True, sure=Sure.NOTHING)

    def _hazard(self, node: ast.AST, problem: str) -> None:
        if self.hazard is None:
            text = ast.unparse(node).partition("\n")[0]
            shown = text if len(text) <= 50 else text[:47] + "..."
            self.hazard = Hazard(self._unit.file, getattr(node, "lineno", 0), problem.format(f"`{shown}`"))

    def _reach(self, functions: Iterable[Unit], traced: Proxied = Proxied.MAYBE) -> None:
        for function in functions:
            self._visit(Visit.of(function, PERHAPS_AN_INPUT if traced else STATE, self._in_module))

    def _visit(self, visit: Visit | None) -> None:
        self.visits[visit] = self.visits.get(visit, False) or self._stage is Stage.RUNNING

    def _unsurely(self, nodes: Iterable[ast.AST]) -> list[Held]:
        """Evaluates what Python may skip."""
        stage, found = self._stage, []
        for node in nodes:
            found.append(self._held(node))
            self._stage = stage
        return found

    def _quietly(self, node: ast.expr) -> Held:
        was, self._is_checking = self._is_checking, True
        held = self._held(node)
        self._is_checking = was
        return held

    def _returns(self, held: Held) -> None:
        self.result = held if self.result is None else self.result.merged(held)

    def _assign(self, target: ast.expr, held: Held) -> None:
        match target:
            case ast.Name(name) if name not in self._unit.borrowed:
                self._share(held.holders - {name}, name)
                self._variables[name] = held._replace(holders=held.holders - {name})
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign(part.value if isinstance(part, ast.Starred) else part, held.item())
            case ast.Subscript(owner, index):
                self._held(index)
                self._mutate(target, owner, held)
            case ast.Attribute(ast.Name(self._unit.receiver)) if self._unit.name in CONSTRUCTORS:
                pass
            case _:
                self._hazard(target, "would store {} once, and never again")

    def _share(self, names: frozenset[str], holder: str) -> None:
        for name in names.intersection(self._variables):
            old = self._variables[name]
            self._variables[name] = old._replace(holders=old.holders | {holder})

    def _mutate(self, node: ast.expr, owner: ast.expr, added: Held) -> None:
        held = self._held(owner)
        if not held.is_collection and self._unit.name not in CONSTRUCTORS:
            self._hazard(node, "would lose the change that {} makes")
        elif isinstance(owner, ast.Name):
            self._share(added.holders, owner.id)
            traced = held.traced if held.traced == added.traced else Proxied.MAYBE
            self._variables[owner.id] = Held(traced, (held.holders | added.holders) - {owner.id}, True)

    def _item(self, container: ast.expr, index: Proxied = Proxied.NEVER) -> Held:
        held = self._held(container)
        methods = self._solver.heap.methods(self._solver[container], "__getitem__", "__iter__", "__next__")
        self._reach((each.function for each in methods), max(held.traced, index))
        return held.item()

    def _held(self, node: ast.AST | None) -> Held:
        if node is None:
            return Held()
        match node:
            case ast.Name(name):
                return self._variable(node, name)
            case ast.Attribute():
                return self._attribute(node)
            case ast.Call():
                return self._call(node, is_used=True)
            case ast.Subscript(owner, index):
                held = self._item(owner, traced := min(self._held(index).traced, Proxied.MAYBE))
                return held._replace(traced=max(held.traced, traced))
            case ast.Compare():
                return self._compared(node)
            case ast.NamedExpr(target, value):
                self._assign(target, self._held(value))
                return self._held(target)
            case ast.Lambda():
                self._reach([self._unit.inner[node]])
                return Held()
            case ast.IfExp(test, body, orelse):
                self._held(test)
                return Held.merged(*self._unsurely([body, orelse]))
            case ast.BoolOp(_, [first, *rest]):
                head = self._held(first)  # whose truth Python asks for
                sure = head.sure if head.sure >= Sure.DATA else Sure.NOTHING
                return Held.of_all([head, *self._unsurely(rest)])._replace(sure=sure)
            case ast.FormattedValue(value):
                self._doubt(node, self._held(value).traced, "would put the name of a Proxy into {}")
                return Held()
            case ast.Yield(value) | ast.YieldFrom(value):
                self._returns(self._held(value))
                return UNKNOWN
        stage = self._stage
        for loop in getattr(node, "generators", ()):
            self._assign(loop.target, self._item(loop.iter))
            for test in loop.ifs:
                self._held(test)
        parts = [self._held(part) for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        self._stage = stage if hasattr(node, "generators") else self._stage
        whole = Held.of_all(parts)
        if isinstance(node, (ast.BinOp, ast.UnaryOp)):
            if any(part.is_collection for part in parts):
                return Held(whole.traced, is_collection=True, is_mixed=True)
            is_text = any(isinstance(getattr(part, "value", 0), str) for part in ast.iter_child_nodes(node))
            sure = Sure.NOTHING if is_text else max(part.sure for part in parts)
            return Held(whole.traced, frozenset() if whole.traced else whole.holders & {FOREIGN}, sure=sure)
        return whole._replace(is_collection=isinstance(node, _COLLECTIONS))

    def _doubt(self, node: ast.AST, is_doubtful: object, problem: str = _ASKS_A_PROXY) -> None:
        """A hazard, unless the answer only decides whether to raise."""
        if is_doubtful and not self._is_checking:
            self._hazard(node, problem)

    def _variable(self, node: ast.AST, name: str) -> Held:
        if name in self._variables:
            held = self._variables[name]
            return held._replace(holders=held.holders | {name})
        home = self._unit.home_of(name)
        if self._program.changes(frozenset([home]), name):
            self._hazard(node, "would freeze {}, which the program changes")
        is_running = home.is_function and name != home.receiver and home.name not in CONSTRUCTORS
        return PERHAPS_AN_INPUT if is_running and not self._solver[node] - {Mark.OPEN} else STATE

    def _attribute(self, node: ast.Attribute) -> Held:
        owner, owners = self._held(node.value), self._solver[node.value]
        self._doubt(node, node.attr == "__class__" and owner.traced)
        if node.attr in ("training", "__dict__") or "os.environ" in self._solver[node]:
            self._hazard(node, "would freeze {}")
        elif not owner.traced and self._program.changes(owners, node.attr) and not self._is_member(node):
            self._hazard(node, "would freeze {}, which the program changes")
        if owner.traced is not Proxied.ALWAYS:
            getters = properties_in(self._solver.heap.attribute(owners, node.attr))
            self._reach(getter.function for getter in getters)
        if node.attr in MEASURING_ATTRIBUTES:
            traced = min(owner.traced, Proxied.MAYBE) if node.attr == "ndim" else owner.traced
            return Held(traced, sure=Sure.MEASURE if owner.sure else Sure.NOTHING)
        unboxed = self._solver.heap.unboxed(self._solver[node])
        if self._solver[node] == {libraries.PARAMETER}:
            return Held(Proxied.ALWAYS, owner.holders | {FOREIGN})
        may_be_parameter = node.attr in ("weight", "bias") or libraries.PARAMETER in unboxed
        held = owner.item()._replace(sure=Sure.NOTHING if node.attr.startswith("_") else owner.sure)
        return held._replace(traced=max(held.traced, Proxied.MAYBE)) if may_be_parameter else held

    def _is_member(self, node: ast.expr) -> bool:
        """Whether this is a layer or a parameter, which the graph looks up on each call."""
        return any(
            isinstance(value, Instance)
            or (isinstance(value, Box) and value.is_model)
            or str(value).startswith("torch.nn.")
            for value in self._solver.heap.unboxed(self._solver[node])
        )

    def _compared(self, node: ast.Compare) -> Held:
        sides = [node.left, *node.comparators]
        parts = [*map(self._held, sides[:2]), *self._unsurely(sides[2:])]
        traced = max(part.traced for part in parts)
        if any(isinstance(each, (ast.Is, ast.IsNot)) for each in node.ops):
            is_none = any(isinstance(side, ast.Constant) for side in sides)
            is_input = any(part.traced and INPUT in part.holders and not part.is_collection for part in parts)
            self._doubt(node, is_input if is_none else traced)
            return Held()
        if isinstance(node.ops[0], (ast.In, ast.NotIn)) and not isinstance(sides[1], (ast.Tuple, ast.List)):
            self._doubt(node, parts[0].traced)
            return Held(traced)
        return Held(traced, sure=max(parts[0].sure, parts[1].sure))

    def _call(self, call: ast.Call, is_used: bool) -> Held:
        solver, callees = self._solver, self._solver.callees_of(call)
        method, receiver = method_name(call), self._held(call.func)
        if receiver.traced is Proxied.ALWAYS and not receiver.is_collection:  # the call is only recorded
            callees = NOTHING
        elif not self._in_module:
            callees = frozenset(each for each in callees if not self._is_module(each))
        running = solver.runs(callees)
        names = library_names(running)
        is_report = any(name.startswith(_REPORTERS) for name in names) or (method in _REPORTS and not is_used)
        evaluate = self._quietly if is_report else self._held
        given = {each: evaluate(each) for each in arguments_of(call)}
        everything = Held.of_all([*given.values(), *([receiver] if method else [])])
        functions = sorted(solver.functions_in(callees))
        # A wrapper is reached from the function that it decorates, and runs no other that way.
        functions = [pair for pair in functions if self._unit not in solver.wrappers_of(pair[0])]
        entered = [self._enter(call, each, skipped, given, everything.traced) for each, skipped in functions]
        results = [result for result, _ in entered]
        self.meets_a_guard |= self._stage is Stage.RUNNING and any(map(libraries.is_guard, names))
        if Mark.OPEN in running:
            self._call_unseen(call, method, everything.traced)
        if names or not functions:
            results.append(self._call_outside(call, OutsideCall(call, names, receiver, given, is_used)))
        result = functools.reduce(Held.merged, results)
        if Mark.OPEN in running:
            result = result._replace(sure=Sure.NOTHING)
        elif not names:
            self._stage = max(self._stage, min((stage for _, stage in entered), default=Stage.RUNNING))
        shared = everything.holders if INPUT in result.holders else frozenset()
        return result._replace(holders=result.holders - {INPUT} | shared)

    def _is_module(self, value: Value) -> bool:
        is_instance = isinstance(value, Instance) and self._solver.heap.hierarchy.may_be_module(value.kind)
        return is_instance or isinstance(value, Box)

    def _enter(
        self, call: ast.Call, function: Unit, skipped: int, given: dict[ast.expr, Held], traced: Proxied
    ) -> tuple[Held, Stage]:
        """What a call gives, and how the tracer fares. Among the holders, INPUT stands for the arguments."""
        if "wrap" in function.marks and traced is Proxied.ALWAYS:  # `torch.fx.wrap` keeps the call whole
            return Held(traced, frozenset({INPUT})), Stage.RUNNING
        parameters: Variables = {}
        for argument, name in bind_arguments(call, function, skipped):
            held = given[argument]
            held = held._replace(holders=frozenset({INPUT if INPUT in held.holders else FOREIGN}))
            held = held._replace(sure=Sure.NOTHING) if unpacks(call) else held
            parameters[name] = parameters.get(name, held).merged(held)
        filled = tuple(parameters.get(each.arg, STATE) for each in function.arguments)
        self._visit(visit := Visit(function, filled, self._in_module))
        result, (stage, sure) = self._program.result_of(function), self._program.outcome_of(visit)
        if len(function.arguments) == (function.receiver is not None):  # it may return a parameter
            traced = Proxied.MAYBE
        return result._replace(traced=min(result.traced, traced), sure=sure), stage

    def _call_unseen(self, call: ast.Call, method: str, traced: Proxied) -> None:
        is_method = isinstance(call.func, ast.Attribute) and Mark.OPEN in self._solver[call.func.value]
        if not is_method or method == "forward":
            if self._in_module:
                self._visit(None)
            self._reach((each for each in self._looked_up() if fits(call, each, 1)), traced)
        elif self._in_module and (functions := self._program.methods_named.get(method)):
            self._reach((each for each in functions if fits(call, each, each.receiver is not None)), traced)
        else:
            self._hazard(call.func, "may get {} wrong, whose code fix cannot see")

    def _looked_up(self) -> list[Unit]:
        """The methods of its own class, if this function computes the name of an attribute of `self`."""
        unit, heap = self._unit, self._solver.heap
        for node in unit.nodes:
            match node, unit.owner:
                case ast.Call(ast.Name("getattr"), [ast.Name(unit.receiver), name, *_]), Unit() as owner:
                    if not isinstance(name, ast.Constant):
                        methods = heap.hierarchy.methods(Instance(owner, False))
                        return [each for each in methods if each.name not in CONSTRUCTORS]
        return []

    def _call_outside(self, call: ast.Call, outside: OutsideCall) -> Held:
        if problem := outside.problem():
            self._hazard(call, problem)
        self._doubt(call, outside.asks_a_proxy())
        if (owner := outside.mutated()) is not None:
            self._mutate(call, owner, outside.arguments)
        if outside.calls_back():
            given = NOTHING.union(*(self._solver[each] for each in arguments_of(call)))
            self._reach(self._solver.functions(given), outside.arguments.traced)
        return outside.result()._replace(sure=outside.sure())
