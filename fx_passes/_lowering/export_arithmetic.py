"""Makes export compute with symbolic numbers as Python does with plain ones."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import SymBool, SymFloat
from torch.fx import Node
from torch.fx.node import map_arg

from fx_passes._lowering.emitter import Emitter, NotLowerableError
from fx_passes._lowering.number_types import BITWISE, BOOL, FLOAT, NumberTypes, function_of, is_math
from tensorlike._internal import is_dynamic

# torch leaves these untyped.
_CHOOSE: Callable[..., Any] = torch.sym_ite
_LARGER: Callable[..., Any] = torch.sym_max
_SMALLER: Callable[..., Any] = torch.sym_min


def counted(condition: Any) -> Any:
    """A symbolic condition is no number."""
    is_symbolic = isinstance(condition, SymBool) or is_dynamic(condition)
    return _CHOOSE(condition, 1, 0) if is_symbolic else int(condition)


def decided(condition: Any) -> int:
    """`math` needs the value, so the program is fixed to the example's."""
    return 1 if condition else 0


def extreme(is_max: bool, a: Any, b: Any) -> Any:
    """Of an int and a float, torch's `max` always gives a float, and Python's the one that it picks."""
    if isinstance(a, (float, SymFloat)) == isinstance(b, (float, SymFloat)):
        return _LARGER(a, b) if is_max else _SMALLER(a, b)
    return b if (b > a if is_max else b < a) else a


def exact_floordiv(a: Any, b: Any) -> Any:
    """torch takes `floor(a / b)`, and so 120 for `12 // 0.1`. This fixes the program to the example."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # which loads sympy

    dividend, divisor = float(guard_scalar(a)), float(guard_scalar(b))
    return dividend // divisor


class ExportArithmetic:
    def __init__(self, emit: Emitter, types: NumberTypes) -> None:
        self._emit = emit
        self._types = types

    def respelt(self, node: Node) -> Any:
        """What is to take the place of `node`, if anything."""
        emit, types, function = self._emit, self._types, function_of(node)
        if not types.is_arithmetic(node) or not all(map(types.of, node.args)) or node.kwargs:
            return None
        operands: Any = map_arg(node.args, emit.proxy)
        if all(types.of(argument) == BOOL for argument in node.args) and types.of(node) == BOOL:
            if function in (min, max):
                return emit.all_of(*operands) if function is min else emit.any_of(*operands)
            if function is operator.xor:
                return (operands[0] | operands[1]) & emit.negated(operands[0] & operands[1])
            if function in (*BITWISE, operator.eq, operator.ne):
                return None
        as_int: Callable[[Any], Any] = decided if is_math(function) else counted
        operands = [
            emit.call(as_int, operand) if types.of(argument) == BOOL else operand
            for argument, operand in zip(node.args, operands, strict=True)
        ]
        if function in (int, float):  # which would fix the value
            return emit.call(torch.sym_int if function is int else torch.sym_float, *operands)
        if function in (min, max):
            return functools.reduce(functools.partial(emit.call, extreme, function is max), operands)
        if function is operator.xor:  # which export does not allow
            return (operands[0] | operands[1]) - (operands[0] & operands[1])
        is_whole = isinstance(operands[-1], float) and operands[-1].is_integer()
        if function is operator.floordiv and types.of(node.args[1]) == FLOAT and not is_whole:
            return emit.call(exact_floordiv, *operands)
        if function is pow and isinstance(operands[0], (int, float)) and operands[0] < 0:
            return self._power_of_negative(node, *operands)
        return emit.call(function, *operands) if BOOL in map(types.of, node.args) else None

    def _power_of_negative(self, node: Node, base: float, exponent: Any) -> Any:
        """The program's code would read `-2 ** n`."""
        if self._types.of(node.args[1]) == FLOAT:
            raise NotLowerableError("export cannot raise a negative number to a float; use tensors", node)
        return self._emit.call(pow, -base, exponent) * (1 - 2 * (exponent % 2))
