"""Python's arithmetic, for numbers that may be symbolic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from fx_passes._lowering.targets.compiler import SCRIPTABLE
from fx_passes._lowering.targets.export_flow.tensors import larger, smaller
from tensorlike._internal import is_dynamic, stored_in

ARITHMETIC = "fx_passes._lowering.export_arithmetic"  # a stored path
# torch leaves these untyped.
_NOT: Callable[[object], object] = torch.sym_not
_CHOOSE: Callable[[object, int, int], int] = torch.sym_ite


@stored_in(SCRIPTABLE)
def negation(condition: object) -> object:
    """`not` would fix a symbolic condition, and `sym_not` cannot take a plain one."""
    return _NOT(condition) if isinstance(condition, SymBool) or is_dynamic(condition) else not condition


@stored_in(ARITHMETIC)
def counted(condition: bool | SymBool) -> int:
    """A bool as 0 or 1. A symbolic condition is no number."""
    is_symbolic = isinstance(condition, SymBool) or is_dynamic(condition)
    return _CHOOSE(condition, 1, 0) if is_symbolic else int(condition)


@stored_in(ARITHMETIC)
def decided(condition: bool | SymBool) -> int:
    """The same for `math`, which needs the value. This fixes the program to the example's."""
    return 1 if condition else 0


@stored_in(ARITHMETIC)
def extreme(is_max: bool, a: Any, b: Any) -> Any:
    """Of an int and a float, torch's `max` always gives a float, and Python's the one that it picks."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return torch.where(b > a if is_max else b < a, b, a)
    if any(isinstance(a, kind) and isinstance(b, kind) for kind in ((float, SymFloat), (int, SymInt))):
        return larger(a, b) if is_max else smaller(a, b)
    return b if (b > a if is_max else b < a) else a


@stored_in(ARITHMETIC)
def exact_floordiv(a: float, b: float) -> float:
    """torch takes `floor(a / b)`, and so 120 for `12 // 0.1`. This fixes the program to the example."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # which loads sympy

    dividend, divisor = float(guard_scalar(a)), float(guard_scalar(b))
    return dividend // divisor
