"""Which functions a call runs, and where its arguments go."""

import ast
from collections.abc import Iterator

from fx_passes._cli.fix.program.heap import Heap
from fx_passes._cli.fix.program.units import (
    CONSTRUCTORS,
    FUNCTIONS,
    ITEMS,
    NOTHING,
    Instance,
    Method,
    Super,
    Unit,
    Value,
    Values,
)


class Dispatch:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self._known: dict[ast.AST, Values] = {}  # for the nodes that have any
        self._settled: dict[Values, set[Value]] = {}  # what `runs` has said since the heap last grew

    def lost_functions(self) -> list[Unit]:
        """Those that a call of something OPEN may run, besides any module."""
        lost = frozenset(each for each in self.heap.lost if isinstance(each, (Unit, Method)))
        return sorted({function for function, _ in self.functions_in(lost)}, key=Unit.place)

    def __getitem__(self, node: ast.AST) -> Values:
        """What an expression may be."""
        return self._known.get(node, NOTHING)

    def functions_in(self, callees: Values) -> Iterator[tuple[Unit, int]]:
        """The program's functions that a call runs, each with the number of parameters already filled."""
        for callee in self.runs(callees):
            if isinstance(callee, Method):
                yield callee.function, 1
            elif isinstance(callee, Unit) and callee.is_function:
                yield callee, 0
            elif isinstance(callee, Unit):
                built = self.heap.methods([Instance(callee, True)], *CONSTRUCTORS[:3])
                yield from ((method.function, 1) for method in built)

    def runs(self, callees: Values) -> set[Value]:
        """The callees, with each instance replaced by the methods, and the layers, that its call runs."""
        if self.heap.reader is None and callees in self._settled:
            return self._settled[callees]
        heap, found = self.heap, set[Value]()
        pending = list(heap.unboxed(callees))
        for callee in pending:  # which grows
            if callee not in found and isinstance(callee, Instance):
                one = frozenset([callee])
                members = heap.attribute(one, "forward").union(heap.methods(one, "__call__"))
                is_inherited = any(isinstance(member, str) for member in members)
                pending += heap.unboxed(members | heap.attribute(one, ITEMS) if is_inherited else members)
            found.add(callee)
        found -= {callee for callee in found if isinstance(callee, Instance)}
        if heap.reader is None:
            self._settled[callees] = found
        return found

    def callees_of(self, call: ast.Call) -> Values:
        """With the layers of a container whose inherited `forward` is called by name."""
        callees = self[call.func]
        callee = call.func
        if isinstance(callee, ast.Attribute) and (name := callee.attr) in ("forward", "__call__"):
            owners = self[callee.value]
            selves = [Instance(each.kind, False) if isinstance(each, Super) else each for each in owners]
            if name == "__call__":
                return callees.union(selves)
            if any(isinstance(each, str) for each in callees):
                return callees | self.heap.attribute(
                    frozenset(v for v in selves if isinstance(v, Instance)), ITEMS
                )
        return callees


def bound(call: ast.Call, function: Unit, skipped: int) -> Iterator[tuple[ast.expr, str]]:
    """Each argument with each parameter that it may go to."""
    assert isinstance(function.node, FUNCTIONS)
    given = function.node.args
    places = function.positional[skipped:]
    rest, others = ([each.arg] if each else [] for each in (given.vararg, given.kwarg))
    named = [*places, *(each.arg for each in given.kwonlyargs)]
    is_unpacked = False
    for index, argument in enumerate(call.args):
        start, is_unpacked = 0 if is_unpacked else index, is_unpacked or isinstance(argument, ast.Starred)
        names = [*places[start:], *rest] if is_unpacked else places[index : index + 1] or rest
        yield from ((argument, name) for name in names)
    for word in call.keywords:
        names = [*named[len(call.args) * (not is_unpacked) :], *others] if word.arg is None else others
        yield from ((word.value, name) for name in ([word.arg] if word.arg in named else names))
