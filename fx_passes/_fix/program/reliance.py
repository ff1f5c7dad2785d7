"""Finds what relies on a check being as it is: compilers, handlers, and callers with other types."""

import ast
import collections
import re
from collections.abc import Iterable, Iterator

from fx_passes._fix.program import libraries
from fx_passes._fix.program.dispatch import bind_arguments
from fx_passes._fix.program.reach import inverted, reached
from fx_passes._fix.program.solver import CallSolver
from fx_passes._fix.program.units import CONSTRUCTORS, Unit
from fx_passes._fix.program.values import NOTHING, Instance, Mark, Value, library_names
from fx_passes._fix.syntax import callee_of, items_of, method_name

_COMPILER: re.Pattern[str] = re.compile(
    r"torch\.jit\.(script|script_method|script_if_tracing|export|ScriptModule)|(triton|numba)\..*jit"
)
_FOR_SCRIPTING: re.Pattern[str] = re.compile(
    r"torch\.jit\.(is_scripting|annotate|Final|Attribute|ignore|unused)"
)
_NOT_COMPILED: frozenset[str] = frozenset({"ignore", "unused"})
_EXPECTS: re.Pattern[str] = re.compile(r"raises$|assertRaises")  # a failure, in a test


class CheckReliance:
    def __init__(self, solver: CallSolver) -> None:
        self._solver = solver
        self._callees: dict[Unit, list[Unit]] = inverted(solver.callers)
        units = solver.heap.units
        self._any: list[Unit] = [unit for unit in units if unit.name == "forward"] + solver.handed_around
        self.compiled: set[Unit] = self._reached(self._handed_to_compilers(), _NOT_COMPILED)
        # For each function, the exceptions whose words a caller reads, and where.
        self.inspected: dict[Unit, dict[str, str]] = collections.defaultdict(dict)
        for unit in units:
            for body, caught, line in _inspections(unit):
                nodes = [node for part in body for node in ast.walk(part)]
                callees = (solver.callees_of(node) for node in nodes if isinstance(node, ast.Call))
                called = solver.functions(NOTHING.union(*callees))
                is_own = any(isinstance(node, (ast.Assert, ast.Raise)) for node in nodes)
                for function in self._reached(called + [unit] * is_own):
                    self.inspected[function].update(dict.fromkeys(caught, f"{unit.file.name}:{line}"))

    def _reached(self, starts: Iterable[Unit], but: frozenset[str] = frozenset()) -> set[Unit]:
        """What these run or define, short of the functions that have a decorator in `but`."""

        def following(unit: Unit) -> list[Unit]:
            built = [unit.owner] if unit.name in CONSTRUCTORS and unit.owner is not None else []
            return [] if unit.marks & but else [*self._callees[unit], *unit.inner.values(), *built]

        return {unit for unit in reached(starts, following) if not unit.marks & but}

    def _handed_to_compilers(self) -> Iterator[Unit]:
        solver = self._solver
        for unit in solver.heap.units:
            if any(self._is(_COMPILER, callee_of(mark)) for mark in unit.decorators + unit.bases):
                yield from self._scripted([Instance(unit, False)]) if unit.is_class else [unit]
                yield from [unit] if unit.is_class and not solver.heap.hierarchy.may_be_module(unit) else []
            for node in unit.nodes:
                if isinstance(node, ast.Call) and self._is(_COMPILER, node.func):
                    given = [*node.args[:1], *(word.value for word in node.keywords)]
                    yield from self._scripted([value for each in given for value in solver[each]])
                elif isinstance(node, ast.Attribute) and node.attr == "to_torchscript":
                    yield from self._scripted(solver[node.value])
                elif isinstance(node, ast.Attribute) and unit.outer and self._is(_FOR_SCRIPTING, node):
                    kind = unit if unit.is_class else unit.owner
                    yield from self._scripted([unit if kind is None else Instance(kind, False)])

    def _is(self, pattern: re.Pattern[str], node: ast.expr) -> bool:
        return any(map(pattern.fullmatch, library_names(self._solver[node])))

    def _scripted(self, values: Iterable[Value]) -> Iterator[Unit]:
        """TorchScript compiles each submodule, called or not, and each property."""

        def submodules(value: Value) -> list[Value]:
            return [v for v in self._solver.heap.contents(frozenset([value])) if isinstance(v, Instance)]

        for value in reached(values, submodules):
            one = frozenset([value])
            yield from [value] if isinstance(value, Unit) else self._solver.functions(one)
            yield from self._any if Mark.OPEN in self._solver.runs(one) else ()
            methods = self._solver.heap.hierarchy.methods(value) if isinstance(value, Instance) else []
            yield from (each for each in methods if "property" in each.marks)

    def other_types(self, function: Unit) -> dict[str, str]:
        """The parameters for which some caller passes what is no tensor, and where."""
        solver, found = self._solver, dict[str, str]()
        for caller in solver.callers.get(function, ()):
            for call in (node for node in caller.nodes if isinstance(node, ast.Call)):
                packs = [word.value for word in call.keywords if word.arg is None]
                for callee, skipped in solver.functions_in(solver.callees_of(call)):
                    for argument, name in bind_arguments(call, callee, skipped) if callee is function else ():
                        is_plain = not isinstance(argument, ast.Starred) and argument not in packs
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
                case ast.Call(ast.Attribute(_, name) | ast.Name(name), [kind, *_]) if _EXPECTS.match(name):
                    parts = ast.walk(item.context_expr)
                    texts = [str(part.value) for part in parts if isinstance(part, ast.Constant)]
                    is_anchored = any(text.startswith("^") or text.endswith("$") for text in texts)
                    name = getattr(item.optional_vars, "id", "")
                    if is_anchored or _is_inspected(name, unit.nodes):
                        yield node.body, _class_names(kind), node.lineno


def _is_inspected(name: str, nodes: Iterable[ast.AST]) -> bool:
    """Whether the nodes take the error `name` apart. Showing it, or looking for words `in` it, is safe."""

    def inspected(node: ast.AST) -> ast.AST | None:
        match node:
            case ast.Compare(left, [ast.In() | ast.NotIn()], _):
                return left
            case ast.Compare():
                return node
            case ast.Attribute(_, "args" | "startswith" | "endswith" | "split" | "splitlines"):
                return node
            case ast.Assign(_, value) | ast.Return(value) if ast.unparse(value or node) == f"str({name})":
                return node
        return node if method_name(node).endswith(("Equal", "match")) else None

    parts = (part for node in filter(None, map(inspected, nodes)) for part in ast.walk(node))
    return any(isinstance(part, ast.Name) and part.id == name for part in parts)


def _class_names(node: ast.expr | None) -> set[str]:
    return {ast.unparse(each).rpartition(".")[2] for each in items_of(node)} if node else set()
