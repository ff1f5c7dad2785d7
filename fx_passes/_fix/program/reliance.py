"""Finds what relies on a check being as it is: compilers, handlers, and callers with other types."""

import ast
import collections
import re
from collections.abc import Iterable, Iterator

from fx_passes._fix.program import libraries
from fx_passes._fix.program.dispatch import bound
from fx_passes._fix.program.solver import Solver
from fx_passes._fix.program.units import CONSTRUCTORS, Instance, Mark, Unit, Value, Values

_COMPILER: re.Pattern[str] = re.compile(
    r"torch\.jit\.(script|script_method|script_if_tracing|export|ScriptModule)|(triton|numba)\..*jit"
)
_FOR_SCRIPTING: re.Pattern[str] = re.compile(
    r"torch\.jit\.(is_scripting|annotate|Final|Attribute|ignore|unused)"
)
_NOT_COMPILED: frozenset[str] = frozenset({"ignore", "unused"})
_EXPECTS_FAILURE: re.Pattern[str] = re.compile(r"raises|assertRaises\w*")


class Reliance:
    def __init__(self, solver: Solver) -> None:
        self._solver = solver
        self._callees: dict[Unit, list[Unit]] = collections.defaultdict(list)
        for function, callers in solver.callers.items():
            for caller in callers:
                self._callees[caller].append(function)
        units = solver.heap.units
        self._any: list[Unit] = [unit for unit in units if unit.name == "forward"] + solver.handed_around
        self.compiled: set[Unit] = self._reached(self._handed_to_compilers(), _NOT_COMPILED)
        # For each function, the exceptions whose words a caller reads, and where.
        self.inspected: dict[Unit, dict[str, str]] = collections.defaultdict(dict)
        for unit in units:
            for body, caught, line in _inspections(unit):
                calls = (node for part in body for node in ast.walk(part) if isinstance(node, ast.Call))
                called = [each for call in calls for each, _ in solver.functions_in(solver.callees_of(call))]
                is_own = any(
                    isinstance(node, (ast.Assert, ast.Raise)) for part in body for node in ast.walk(part)
                )
                for function in self._reached(called + [unit] * is_own):
                    self.inspected[function].update(dict.fromkeys(caught, f"{unit.file.name}:{line}"))

    def _run_by(self, callees: Values) -> list[Unit]:
        is_open = Mark.OPEN in self._solver.runs(callees)
        return [function for function, _ in self._solver.functions_in(callees)] + self._any * is_open

    def _reached(self, starts: Iterable[Unit], but: frozenset[str] = frozenset()) -> set[Unit]:
        found, pending = set(), list(starts)
        for unit in pending:  # which grows
            if unit not in found and not unit.marks & but:
                found.add(unit)
                pending += [*self._callees[unit], *unit.inner.values()]
                if unit.name in CONSTRUCTORS and unit.owner is not None:
                    pending.append(unit.owner)
        return found

    def _handed_to_compilers(self) -> Iterator[Unit]:
        solver = self._solver
        for unit in solver.heap.units:
            marks = [*getattr(unit.node, "decorator_list", ()), *getattr(unit.node, "bases", ())]
            if any(self._is(_COMPILER, getattr(mark, "func", mark)) for mark in marks):
                yield from self._scripted([Instance(unit, False)]) if unit.is_class else [unit]
                yield from [unit] if unit.is_class and not solver.heap.hierarchy.may_be_module(unit) else []
            for node in unit.nodes:
                if isinstance(node, ast.Call) and self._is(_COMPILER, node.func):
                    given = [*node.args[:1], *(word.value for word in node.keywords)]
                    yield from self._scripted([value for each in given for value in solver[each]])
                elif isinstance(node, ast.Attribute) and node.attr == "to_torchscript":
                    yield from self._scripted(list(solver[node.value]))
                elif isinstance(node, ast.Attribute) and self._is(_FOR_SCRIPTING, node):
                    kind = unit if unit.is_class else unit.owner
                    yield from (
                        self._scripted([unit if kind is None else Instance(kind, False)])
                        if unit.outer
                        else ()
                    )

    def _is(self, pattern: re.Pattern[str], node: ast.expr) -> bool:
        return any(isinstance(value, str) and pattern.fullmatch(value) for value in self._solver[node])

    def _scripted(self, pending: list[Value]) -> Iterator[Unit]:
        """TorchScript compiles each submodule, called or not, and each property."""
        heap, seen = self._solver.heap, set[Value]()
        for value in pending:  # which grows
            if value not in seen:
                seen.add(value)
                one = frozenset([value])
                yield from [value] if isinstance(value, Unit) else self._run_by(one)
                pending += (each for each in heap.contents(one) if isinstance(each, Instance))
                kinds = heap.hierarchy.family(value) if isinstance(value, Instance) else ()
                yield from (
                    each for kind in kinds for each in kind.inner.values() if "property" in each.marks
                )

    def other_types(self, function: Unit) -> dict[str, str]:
        """The parameters for which some caller passes what is no tensor, and where."""
        solver, found = self._solver, dict[str, str]()
        for caller in solver.callers.get(function, ()):
            for call in (node for node in caller.nodes if isinstance(node, ast.Call)):
                for skipped in (
                    n for each, n in solver.functions_in(solver.callees_of(call)) if each is function
                ):
                    for argument, name in bound(call, function, skipped):
                        is_plain = not isinstance(argument, ast.Starred) and all(
                            word.arg or word.value is not argument for word in call.keywords
                        )
                        if is_plain and any(map(self._is_no_tensor, solver[argument])):
                            found[name] = f"{caller.file.name}:{call.lineno}"
        return found

    def _is_no_tensor(self, value: Value) -> bool:
        if isinstance(value, Instance):
            return not any("Tensor" in base for base in self._solver.heap.hierarchy.outside_bases(value.kind))
        if isinstance(value, str):
            return value == libraries.OTHER_DATA
        return value is not Mark.OPEN


def _inspections(unit: Unit) -> Iterator[tuple[list[ast.stmt], set[str], int]]:
    """Each block whose failure is looked at closely enough to tell a guard's from the old one."""
    for node in (each for each in unit.nodes if isinstance(each, (ast.Try, ast.With))):
        for handler in getattr(node, "handlers", ()):
            if handler.name and _is_inspected(handler.name, ast.walk(handler)):
                yield node.body, _class_names(handler.type), handler.lineno
        for item in node.items if isinstance(node, ast.With) else ():
            match item.context_expr:
                case ast.Call(ast.Attribute(_, name) | ast.Name(name), [kind, *_]) as call if (
                    _EXPECTS_FAILURE.fullmatch(name)
                ):
                    texts = [str(part.value) for part in ast.walk(call) if isinstance(part, ast.Constant)]
                    is_anchored = any(text.startswith("^") or text.endswith("$") for text in texts)
                    name = getattr(item.optional_vars, "id", "")
                    if is_anchored or _is_inspected(name, unit.nodes):
                        yield node.body, _class_names(kind), node.lineno


def _is_inspected(name: str, nodes: Iterable[ast.AST]) -> bool:
    """To show an error, to raise it, or to look for words `in` it, is no inspection."""

    def mentions(node: ast.AST) -> bool:
        return any(isinstance(part, ast.Name) and part.id == name for part in ast.walk(node))

    for node in nodes:
        match node:
            case ast.Compare(left, [ast.In() | ast.NotIn()], _):
                if mentions(left):
                    return True
            case ast.Compare() | ast.Attribute(
                _, "args" | "startswith" | "endswith" | "split" | "splitlines"
            ):
                if mentions(node):
                    return True
            case ast.Assign(_, value) | ast.Return(value):
                if ast.unparse(value or node) == f"str({name})":
                    return True
            case ast.Call(ast.Attribute(_, method)) if method.endswith(("Equal", "match")):
                if mentions(node):
                    return True
    return False


def _class_names(node: ast.expr | None) -> set[str]:
    return {
        ast.unparse(each).rpartition(".")[2] for each in getattr(node, "elts", [node]) if each is not None
    }
