"""Works out which nodes give Python numbers, and of which types."""

import builtins
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch.fx import Graph, Node

from fx_passes._graph.nodes import operation_name
from fx_passes._graph.operations import MEASURES, Measure
from fx_passes._live.state_nodes import reads_number, value_read_by
from fx_passes._lowering.flow.markers import repeat
from fx_passes._lowering.proxy import BITWISE, COMPARISONS
from fx_passes._lowering.state import NUMBER_TYPE

# The types that a value may have. Empty for a tensor, and for whatever else is no number.
Types: TypeAlias = frozenset[type[object]]

# Keys of `node.meta`, for a value that a block hands on: a number, a shape, a list of numbers.
DECLARED, IS_SHAPE, ITEM_TYPES = "number_types", "is_shape", "item_types"
NUMBERS_HAVE = "as_integer_ratio"  # the attribute by which the tracer tests for an int or a float

BOOL: Types = frozenset({bool})
INT: Types = frozenset({int})
FLOAT: Types = frozenset({float})

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "and", "or", "xor", "lshift", "rshift")
_SYNONYMS: dict[object, Callable[..., object]] = {
    operator.pow: pow,
    operator.abs: abs,
    torch.sym_int: int,
    torch.sym_float: float,
    **{getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__") for name in _BINARY},
    operator.ipow: pow,
    **{f"__{name}__": getattr(builtins, name) for name in ("int", "float", "bool", "round")},  # methods
}
_GIVING: dict[Types, list[object]] = {
    BOOL: [*COMPARISONS, bool, operator.not_, math.isnan, math.isinf, math.isfinite],
    INT: [
        *(int, round, operator.index, operator.lshift, operator.rshift, operator.invert),
        *(math.trunc, math.floor, math.ceil, math.gcd, math.prod),
    ],
    FLOAT: [float, operator.truediv],
}
_GIVE: dict[object, Types] = {function: types for types, group in _GIVING.items() for function in group}
_PROMOTING: list[object] = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
_PROMOTING += [operator.neg, operator.pos, abs, pow]
_OF_NUMBERS: frozenset[object] = frozenset({*_GIVE, *_PROMOTING, *BITWISE, min, max, divmod})
_KEEP_SIGN: tuple[object, ...] = (operator.add, operator.mul, operator.floordiv, operator.mod, pow, min, max)
_COUNTS: frozenset[str] = frozenset(
    name for name, measure in MEASURES.items() if measure in (Measure.RANK, Measure.COUNT, Measure.LENGTH)
) | {"element_size", "storage_offset"}


def function_of(node: Node) -> Callable[..., object] | None:
    """What a node calls, under one of its names."""
    if callable(node.target):
        return _SYNONYMS.get(node.target, node.target)
    return _SYNONYMS.get(node.target) if node.op == "call_method" else None


def is_math(function: object) -> bool:
    return getattr(function, "__module__", None) == math.__name__


def _choices_of(node: Node) -> Sequence[object]:
    """The list from which a node picks one item, if it does."""
    source = node.args[0] if node.target is operator.getitem else None
    return source if isinstance(source, list) else ()


class NumberTypes:
    """The types of the numbers in a graph, once it has been `read`."""

    def __init__(self) -> None:
        self._types: dict[Node, Types] = {}
        self._shapes: set[Node] = set()
        self._counts: set[Node] = set()  # the ints that cannot be negative

    def read(self, graph: Graph) -> None:
        for node in graph.nodes:
            self.add(node)

    def of(self, value: object) -> Types:
        if isinstance(value, Node):
            return self._types.get(value, frozenset())
        return frozenset({type(value)} & {bool, int, float})

    def is_shape(self, value: object) -> bool:
        if isinstance(value, (tuple, list)):
            return all(self.of(size) == INT for size in value)
        return isinstance(value, Node) and value in self._shapes

    def is_arithmetic(self, node: Node) -> bool:
        """Whether Python computes it, and not torch."""
        function = function_of(node)
        if function in (int, float, operator.index) or is_math(function):
            return True
        return function in _OF_NUMBERS and all(map(self.of, node.args))

    def inherit(self, new: object, old: Node) -> None:
        if isinstance(new, Node):
            self._types[new] = self.of(old)

    def _is_count(self, value: object) -> bool:
        return value in self._counts if isinstance(value, Node) else type(value) is int and value >= 0

    def add(self, node: Node) -> None:
        """Reads one node, whose arguments have been read."""
        function, name, args = function_of(node), operation_name(node), node.args
        is_call = node.op in ("call_function", "call_method")
        if DECLARED in node.meta or node.target is repeat:
            self._types[node] = node.meta.get(DECLARED, INT)
        elif IS_SHAPE in node.meta:
            self._shapes.add(node)
        elif reads_number(node):
            self._types[node] = INT if isinstance(value_read_by(node), numbers.Integral) else FLOAT
        elif self.is_arithmetic(node):
            self._types[node] = self._result(function, args)
            if function in _KEEP_SIGN and all(map(self._is_count, args)):
                self._counts.add(node)
        elif node.op == "placeholder" and node.type in (bool, int, float):
            self._types[node] = frozenset({node.type})
        elif NUMBER_TYPE in node.meta:
            self._types[node] = frozenset({node.meta[NUMBER_TYPE]})
        elif node.op == "get_attr":
            self._types[node] = self.of(operator.attrgetter(str(node.target))(node.graph.owning_module))
        elif is_call and name == "item":
            self._types[node] = BOOL | INT | FLOAT
        elif is_call and (name.startswith("is_") or name in ("requires_grad", "equal", "allclose")):
            self._types[node] = BOOL
        elif (choices := _choices_of(node)) and all(map(self.of, choices)):
            self._types[node] = frozenset().union(*map(self.of, choices))
            if all(map(self._is_count, choices)):
                self._counts.add(node)
        elif is_call:
            self._read_size(node, function, name)

    def _read_size(self, node: Node, function: object, name: str) -> None:
        args = node.args
        is_one_size = None
        if name in ("shape", "size", "stride"):
            is_one_size = function is not getattr and len(args) + len(node.kwargs) > 1
        elif function is operator.getitem and self.is_shape(args[0]):
            is_one_size = not isinstance(args[1], slice)
        elif function is operator.add and all(map(self.is_shape, args)):
            is_one_size = False
        if is_one_size or name in _COUNTS:
            self._types[node] = INT
            self._counts.add(node)
        elif is_one_size is False:
            self._shapes.add(node)

    def _result(self, function: object, args: Sequence[object]) -> Types:
        given = [self.of(argument) for argument in args]
        if function in (min, max):
            return frozenset().union(*given)
        if function in BITWISE:
            return frozenset(bool if set(types) == BOOL else int for types in itertools.product(*given))
        if function not in _PROMOTING:
            return _GIVE.get(function, FLOAT)
        promoted = frozenset(float if float in types else int for types in itertools.product(*given))
        if function is not pow or self._is_count(args[1]):
            return promoted
        exponent = args[1]
        if isinstance(exponent, (int, float)):
            return FLOAT if exponent < 0 else promoted
        return promoted | FLOAT
