"""Finds what someone may hand to the stock tracer."""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from fx_passes._fix.program import libraries
from fx_passes._fix.program.held import AN_INPUT, STATE, Held, Sure
from fx_passes._fix.program.solver import CallSolver
from fx_passes._fix.program.units import CONSTRUCTORS, Unit, words_of
from fx_passes._fix.program.values import Box, Instance, Mark, Value, library_names, units_in
from fx_passes._fix.program.visits import Hazard, Visit
from fx_passes._fix.syntax import arguments_of

_A_TENSOR: Held = AN_INPUT._replace(sure=Sure.INPUT)
_SETTINGS: frozenset[str] = frozenset(
    {"str", "bool", "Path", "PathLike", "Namespace", "Callable", "Module", "None", "Optional", "Union"}
    | {"argparse", "nn", "os", "pathlib", "torch"}
)


class TraceRoot(NamedTuple):
    title: str
    visits: list[Visit | None]  # None may be any module
    hazard: Hazard | None = None
    box: Box | None = None
    is_shallow: bool = False  # only the checks in its own function count


def modules(solver: CallSolver) -> Iterator[TraceRoot]:
    hierarchy = solver.heap.hierarchy
    for kind in solver.heap.units:
        if not (kind.is_class and hierarchy.may_be_module(kind)):
            continue
        callees = solver.runs(frozenset([Instance(kind, True)]))
        own = [each for each in units_in(callees) if each.is_function]
        has_backward = any(base.endswith(".Function") for base in hierarchy.outside_bases(kind))
        if has_backward or _has_unseen(callees):  # which may call any of its methods
            problem = "would lose its backward" if has_backward else "may get what it inherits or holds wrong"
            own += hierarchy.methods(Instance(kind, True))
            visits = [Visit.of(each, AN_INPUT, True) for each in own if each.name not in CONSTRUCTORS]
            yield TraceRoot(kind.name, [*visits], Hazard(kind.file, kind.line, problem))
        else:
            yield TraceRoot(kind.name, [_traced(each, True) for each in own])


def others(solver: CallSolver) -> Iterator[TraceRoot]:
    """Each Sequential, each public function or method that takes a tensor, and what is given to a tracer."""
    named: set[object] = set()  # by a tracer's `traced_func_name`
    given: set[Unit] = set()
    for unit in solver.heap.units:
        for node in unit.nodes:
            match node:
                case ast.Call() if (box := Box(unit, node, True)) in solver[node]:
                    yield _sequence(solver, box)
                case ast.Call(ast.Name(name) | ast.Attribute(_, name)) if "trace" in name:
                    given.update(*(solver.functions(solver[each]) for each in arguments_of(node)))
                case ast.Assign([ast.Attribute(_, name) | ast.Name(name)], ast.Constant(method)):
                    named.update([method] if name == "traced_func_name" else [])
    for unit in solver.heap.units:
        if not unit.is_function or unit.name in CONSTRUCTORS:
            continue
        is_method = unit.receiver is not None
        is_offered = (unit.name == "__call__" or not unit.name.startswith("_")) and _takes_data(solver, unit)
        if unit.owner is not None and is_method:
            is_offered &= solver.heap.hierarchy.may_be_module(unit.owner) or unit.may_be_a_layer()
            is_offered &= any(isinstance(node, (ast.Assert, ast.Raise)) for node in unit.nodes)
        if unit in given or (is_method and unit.name in named):
            yield TraceRoot(unit.title, [Visit.of(unit, AN_INPUT, is_method)])
        elif is_offered:
            yield TraceRoot(unit.title, [_traced(unit, is_method)], is_shallow=is_method)


def _takes_data(solver: CallSolver, function: Unit) -> bool:
    """Whether a parameter is declared as a tensor, or the first is not declared as a setting or a model."""
    declared = [words_of(each.annotation) for each in function.arguments if each.arg != function.receiver]
    if not declared or any("Tensor" in words for words in declared):
        return bool(declared)
    heap = solver.heap
    kinds = (kind for word in declared[0] for kind in heap.get(function.home_of(word), word))
    models = {kind.name for kind in kinds if isinstance(kind, Unit) and heap.hierarchy.may_be_module(kind)}
    return not declared[0] or not declared[0] <= _SETTINGS | models or any(not words for words in declared)


def _traced(function: Unit, in_module: bool) -> Visit:
    """Outside `forward`, a later parameter that is declared as an object is a setting, and not traced."""
    given: list[Held] = []
    is_forward = function.name in ("forward", "__call__")
    for argument in function.arguments:
        words, is_first = words_of(argument.annotation), all(held is STATE for held in given)
        is_data = not words or argument.arg in function.plain or is_forward
        if argument.arg == function.receiver:
            given.append(STATE)
        elif "Tensor" in words or (is_first and (is_forward or not words)):
            given.append(_A_TENSOR)
        else:
            given.append(AN_INPUT if is_first or is_data else STATE)
    return Visit(function, tuple(given), in_module)


def _sequence(solver: CallSolver, box: Box) -> TraceRoot:
    layers = frozenset([box])
    callees, file, line = solver.runs(layers), box.unit.file, box.site.lineno
    visits = [_traced(each, True) for each in solver.functions(layers) if each.name not in CONSTRUCTORS]
    unknown = [None] if Mark.OPEN in callees else []
    hazard = Hazard(file, line, "may get a layer of another library wrong") if _has_unseen(callees) else None
    return TraceRoot(f"the Sequential of {file.name}:{line}", [*visits, *unknown], hazard, box)


def _has_unseen(callees: set[Value]) -> bool:
    return not all(map(libraries.is_vouched_for, library_names(callees)))
