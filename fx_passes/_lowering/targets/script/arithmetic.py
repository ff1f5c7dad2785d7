"""Makes TorchScript compute with Python's numbers as Python does."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import torch
from torch.fx import Node
from torch.fx.node import Argument, map_aggregate

from fx_passes._lowering.emitter import Emitter, NotLowerableError
from fx_passes._lowering.flow.markers import assign
from fx_passes._lowering.proxy import BITWISE, COMPARISONS, Operand, Proxy, as_argument
from fx_passes._lowering.state import ONLY_STORES
from fx_passes._lowering.targets.number_types import (
    BOOL,
    FLOAT,
    INT,
    ITEM_TYPES,
    NUMBERS_HAVE,
    NumberTypes,
    Types,
    function_of,
)
from fx_passes._lowering.targets.script import numbers

_OPERATORS = "add sub mul truediv floordiv mod lshift rshift and_ or_ xor neg invert index"
# Each of Python's functions, and the one that gives the same in a script.
_TWINS: dict[object, Callable[..., object]] = {
    **{getattr(operator, name): getattr(numbers, name) for name in _OPERATORS.split()},
    **{getattr(math, name): getattr(numbers, name) for name in ("trunc", "floor", "ceil")},
    operator.pos: numbers.plain,
    pow: numbers.power,
    abs: numbers.absolute,
    int: numbers.trunc,
    bool: numbers.truth,
    round: numbers.rounded,
    min: numbers.smaller,
    max: numbers.larger,
}
_UNARY_MATH: tuple[str, ...] = (
    *("sqrt", "exp", "expm1", "log", "log10", "log1p", "erf", "erfc", "fabs", "degrees", "radians"),
    *(a + name + h for name in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")),
)
# Given floats, TorchScript calls the same C function for these as Python does.
_MATH: dict[tuple[object, int], Callable[..., object]] = {
    **{(getattr(math, name), 1): getattr(math, name) for name in _UNARY_MATH},
    **{(function, 2): function for function in (math.pow, math.atan2, math.copysign, math.fmod)},
    (math.log2, 1): numbers.log2,
}
_TESTS: dict[object, Callable[[float], bool]] = {
    math.isnan: numbers.is_nan,
    math.isinf: numbers.is_inf,
    math.isfinite: numbers.is_finite,
}
# With a number on the left of a tensor, TorchScript first makes a float of it.
REFLECTED: dict[object, Callable[..., object]] = {
    **{function: function for function in (operator.add, operator.mul, operator.eq, operator.ne, *BITWISE)},
    operator.lt: operator.gt,
    operator.gt: operator.lt,
    operator.le: operator.ge,
    operator.ge: operator.le,
    operator.sub: torch.rsub,
    operator.truediv: lambda x, other: x.reciprocal() * other,
    operator.mod: lambda x, other: torch.remainder(other, x),
    pow: lambda x, other: torch.pow(other, x),
}
_NARROWED: dict[Types, Callable[..., object]] = {BOOL: numbers.truth, INT: int, FLOAT: float}
_REMEDY = "; compute it with tensors"


class ScriptArithmetic:
    """Respells the nodes that compute a Python number, and those that hand one to torch."""

    def __init__(self, emit: Emitter, types: NumberTypes) -> None:
        self._emit = emit
        self._types = types
        self._call: Callable[..., Proxy] = emit.call

    def respelt(self, node: Node) -> Operand:
        """What is to take the place of `node`, if anything."""
        function = function_of(node)
        if function is not None and self._types.is_arithmetic(node):
            return self._computed(node, function)
        return self._consumed(node, function)

    def _number(self, value: Argument) -> Operand:
        """An argument for a twin. `math` also takes a tensor that has one element."""
        types = self._types.of(value)
        if types == BOOL:
            return self._call(numbers.of_bool, value)
        return self._emit.operand(value) if types else self._call(float, value)

    def _computed(self, node: Node, function: Callable[..., object]) -> Operand:
        args = node.args
        given = {self._types.of(argument) for argument in args}
        if any(type(argument) is int and not -(2**63) <= argument < 2**63 for argument in args):
            raise NotLowerableError("TorchScript has no integer of more than 64 bits", node)
        if given == {BOOL} and function in (*BITWISE, operator.eq, operator.ne):
            return None
        if function in (int, float, operator.index) and given == {frozenset()}:  # such as a tensor
            return self._call(int, *args) if function is operator.index else None
        if function in COMPARISONS:
            if given <= {INT, FLOAT}:
                return None
            return self._call(function, *(self._call(numbers.plain, self._number(each)) for each in args))
        if function is math.prod and self._types.is_shape(args[0]) and not node.kwargs:
            return self._call(numbers.product, args[0])
        if function is math.gcd and given == {INT}:
            return None
        is_plain = not node.kwargs and all(isinstance(each, (Node, int, float)) for each in args)
        if is_plain and function in _TWINS and len(args) <= (1 if function is round else 2):
            return self._narrowed(self._call(_TWINS[function], *map(self._number, args)), node)
        if is_plain and function in (min, max):
            twin = functools.partial(self._call, _TWINS[function])
            return self._narrowed(functools.reduce(twin, map(self._number, args)), node)
        if is_plain and (result := self._of_floats(function, args)) is not None:
            return result
        name = getattr(function, "__name__", function)
        raise NotLowerableError(f"TorchScript cannot compute this {name}() as Python does{_REMEDY}", node)

    def _narrowed(self, result: Operand, node: Node) -> Operand:
        narrow = _NARROWED.get(self._types.of(node))
        return result if narrow is None or function_of(node) is bool else self._call(narrow, result)

    def _of_floats(self, function: object, args: Sequence[Argument]) -> Proxy | None:
        floats = [self._call(numbers.real, self._number(each)) for each in args]

        def defined(twin: Callable[..., object], *operands: Proxy) -> Proxy:
            return self._call(numbers.defined, self._call(twin, *operands), operands[0], operands[-1])

        if function is float:
            return floats[0]
        if function in _TESTS:
            return self._call(_TESTS[function], *floats)
        if function is math.log and len(args) == 2:
            return self._call(float, self._call(numbers.truediv, *(defined(math.log, x) for x in floats)))
        twin = _MATH.get((function, len(args)))
        return None if twin is None else defined(twin, *floats)

    def _consumed(self, node: Node, function: object) -> Operand:
        """TorchScript picks an overload as it compiles, by guessing if the data decides a type."""
        first = next(iter(node.args), None)
        if node.target is getattr and isinstance(first, Node) and first.target is type:
            return self._type_name(first)
        if node.target is hasattr and self._types.of(first) and node.args[1] == NUMBERS_HAVE:
            return True
        if function in (torch.tensor, torch.as_tensor) and node.all_input_nodes:
            return self._tensor(node)
        if _is_operator(function) and len(node.args) == 2:
            return self._with_tensor(node, function)
        leaves = node.op == "output" or ONLY_STORES in node.meta or node.target in (assign, "append")
        if not leaves and not (function is operator.getitem and isinstance(first, list)):
            is_indexing = function in (operator.getitem, operator.setitem)
            node.args = tuple(self._argument(x, is_indexing and i == 1) for i, x in enumerate(node.args))
            node.kwargs = {name: self._argument(value, False) for name, value in node.kwargs.items()}
        return None

    def _with_tensor(self, node: Node, function: object) -> Operand:
        left, right = node.args
        is_logic = function in COMPARISONS or function in BITWISE
        if self._types.of(right) == BOOL and not is_logic:
            node.update_arg(1, as_argument(self._number(right)))
        if len(self._types.of(left)) > 1 or (self._types.of(left) == BOOL and not is_logic):
            if function not in REFLECTED or not isinstance(right, Node):
                raise NotLowerableError(f"TorchScript must know the type of this number{_REMEDY}", node)
            return as_argument(REFLECTED[function](self._emit.proxy(right), self._number(left)))
        return None

    def _argument(self, value: Argument, is_index: bool) -> Argument:
        """In an index or a sequence, a number that may be an int is meant as one."""

        def as_index(part: Argument) -> Argument:
            return self._call(numbers.index, part).node if len(self._types.of(part)) > 1 else part

        return map_aggregate(value, as_index) if is_index or not isinstance(value, Node) else value

    def _type_name(self, kind: Node) -> Proxy | None:
        if not self._types.of(kind.args[0]):
            return None
        name = self._call(numbers.type_name, self._number(kind.args[0]))
        self._emit.disown(kind)
        return name

    def _tensor(self, node: Node) -> Proxy | None:
        """TorchScript's `tensor` takes a float through 32 bits, and a list must have one type."""
        data = node.args[0]
        if self._types.of(data):
            options = {name: value for name, value in node.kwargs.items() if name != "requires_grad"}
            if len(node.args) > 1 or node.kwargs.get("requires_grad"):
                raise NotLowerableError("TorchScript needs torch.full for this", node)
            return self._call(torch.full, [], self._number(data), **options)
        found: set[Types] = (
            {data.meta[ITEM_TYPES]} if isinstance(data, Node) and ITEM_TYPES in data.meta else set()
        )
        map_aggregate(() if found else data, lambda part: found.add(self._types.of(part)))
        is_exact = found != {FLOAT} or node.kwargs.get("dtype") in (None, torch.float32)
        if len(found) > 1 or len(next(iter(found), ())) > 1 or not is_exact:
            raise NotLowerableError("TorchScript would change these numbers; stack tensors of them", node)
        return None


def _is_operator(function: object) -> bool:
    name = getattr(function, "__name__", "")
    return function is pow or (function is getattr(operator, name, 0) and not name.endswith("item"))
