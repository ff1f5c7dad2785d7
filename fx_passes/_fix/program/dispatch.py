"""Which functions a call runs, and where its arguments go."""

import ast
import functools
from collections.abc import Iterator

from fx_passes._fix.program.heap import Heap
from fx_passes._fix.program.units import CONSTRUCTORS, Unit, words_of
from fx_passes._fix.program.values import ITEMS, NOTHING, Instance, Method, Super, Value, Values, units_in
from fx_passes._fix.syntax import callee_of


class Dispatch:
    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self._known: dict[ast.AST, Values] = {}  # for the nodes that have any
        self._settled: dict[Values, set[Value]] = {}  # what `runs` has said since the heap last grew

    def lost_functions(self) -> list[Unit]:
        """Those that were among more values than a variable keeps."""
        return self.functions(frozenset(each for each in self.heap.lost if isinstance(each, (Unit, Method))))

    @functools.cached_property
    def handed_around(self) -> list[Unit]:
        """What a model's call of something OPEN may run, besides any module.

        These are the lost functions that take a tensor and are used as values. Most of the others were only
        within reach of a `getattr`.
        """
        named: set[Unit] = set()
        for unit in self.heap.units:
            called = {node.func for node in unit.nodes if isinstance(node, ast.Call)}
            for node in unit.nodes:
                if isinstance(node, (ast.Name, ast.Attribute, ast.Lambda)) and node not in called:
                    name = getattr(node, "id", None) or getattr(node, "attr", "lambda")
                    named.update(each for each in units_in(self[node]) if each.name == name)
        return [
            each
            for each in self.lost_functions()
            if each.name not in CONSTRUCTORS
            and each.may_be_a_layer()
            and (each.receiver is None or self._is_about_tensors(each))
            and (each in named or any(units_in(self[mark]) for mark in each.decorators))
        ]

    def _is_about_tensors(self, method: Unit) -> bool:
        is_declared = any("Tensor" in words_of(each.annotation) for each in method.arguments)
        return is_declared or (method.owner is not None and self.heap.hierarchy.may_be_module(method.owner))

    def wrappers_of(self, function: Unit) -> list[Unit]:
        """The functions that the program's own decorators of this one define."""
        decorators = units_in(each for mark in function.decorators for each in self[callee_of(mark)])
        return [each for outer in decorators for each in list(outer.walk())[1:] if each.is_function]

    def __getitem__(self, node: ast.AST) -> Values:
        """What an expression may be."""
        return self._known.get(node, NOTHING)

    def functions(self, callees: Values) -> list[Unit]:
        """The program's functions that a call runs, in the order of the source."""
        return sorted({function for function, _ in self.functions_in(callees)})

    def functions_in(self, callees: Values) -> Iterator[tuple[Unit, int]]:
        """The same in any order, each with the number of its parameters that are already filled."""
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
        callee, callees = call.func, self[call.func]
        if not isinstance(callee, ast.Attribute) or callee.attr not in ("forward", "__call__"):
            return callees
        selves = [Instance(v.kind, False) if isinstance(v, Super) else v for v in self[callee.value]]
        if callee.attr == "__call__":
            return callees.union(selves)
        is_inherited = any(isinstance(each, str) for each in callees)
        containers = frozenset(each for each in selves if is_inherited and isinstance(each, Instance))
        return callees | self.heap.attribute(containers, ITEMS)


def unpacks(call: ast.Call) -> bool:
    has_mapping = any(word.arg is None for word in call.keywords)
    return has_mapping or any(isinstance(each, ast.Starred) for each in call.args)


def fits(call: ast.Call, function: Unit, skipped: int) -> bool:
    """Whether Python might accept these arguments. A decorator may change what it accepts."""
    given, words = function.signature, {word.arg for word in call.keywords}
    if unpacks(call) or function.marks - {"staticmethod", "classmethod", "abstractmethod", "override"}:
        return True
    filled = skipped + len(call.args)
    required = function.positional[filled : len(function.positional) - len(given.defaults)]
    return (
        (given.vararg is not None or filled <= len(function.positional))
        and (given.kwarg is not None or words <= {each.arg for each in function.arguments})
        and words.issuperset(required)
    )


def bind_arguments(call: ast.Call, function: Unit, skipped: int) -> Iterator[tuple[ast.expr, str]]:
    """Each argument with each parameter that it may go to."""
    given, places = function.signature, function.positional[skipped:]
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
