"""Symbolic sizes: sympy expressions over integers from 0 up, and conditions on them."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch

from fx_passes._analysis.sizes.algebra import sympy
from fx_passes._analysis.sizes.torch_private import FloorDiv, Max, Min, Mod

Size: TypeAlias = Any  # an int or a sympy expression
Condition: TypeAlias = Any  # a bool or a sympy Boolean
Operations: TypeAlias = Mapping[str, Callable[..., Any]]


class InexpressibleError(Exception):
    """An expression needs more than integer arithmetic and logic."""


def symbol(name: str) -> Any:
    return sympy.Symbol(name, integer=True, nonnegative=True)


def is_symbolic(value: object) -> bool:
    return isinstance(value, sympy.Basic)


def is_size(value: object) -> bool:
    return type(value) is int or isinstance(value, sympy.Expr)


def symbols_in(value: Any) -> set[Any]:
    return set(value.free_symbols) if isinstance(value, sympy.Basic) else set()


def plain(value: Any) -> Any:
    """A Python int or bool in place of sympy's."""
    if isinstance(value, sympy.Integer):
        return int(value)
    return bool(value) if value is sympy.true or value is sympy.false else value


def _floor_division(size: Size, divisor: Size) -> Size:
    """In a normal form, so that `(n-3)//2 + 1` is the same expression as `(n-1)//2`."""
    size, divisor = sympy.expand(size), plain(divisor)
    if type(divisor) is not int or divisor <= 0:
        return FloorDiv(size, divisor)
    terms = size.as_coefficients_dict().items()
    whole = sum(factor // divisor * term for term, factor in terms if term == 1 or factor % divisor == 0)
    constant, rest = sympy.expand(size - whole * divisor).as_coeff_Add()
    if isinstance(rest, FloorDiv) and rest.args[1].is_Integer and rest.args[1] > 0:
        return whole + _floor_division(rest.args[0] + constant * rest.args[1], divisor * rest.args[1])
    return whole + FloorDiv(constant + rest, divisor)


def _power(base: Size, exponent: Size) -> Size:
    if type(plain(exponent)) is not int or not 0 <= exponent <= 8:
        raise InexpressibleError
    return base**exponent


# Each table is keyed by the name of sympy's class. This one computes with ints, SymInts and Proxies.
PYTHON: Operations = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "And": operator.and_,
    "Or": operator.or_,
    "Not": torch.sym_not,
}
SYMPY: Operations = {
    **PYTHON,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _floor_division),
    **dict.fromkeys(("PythonMod", "Mod"), Mod),
    "Pow": _power,
    "PowByNatural": _power,
    "Max": lambda *sizes: Max(*map(sympy.sympify, sizes)),  # torch 2.9 takes no plain int
    "Min": lambda *sizes: Min(*map(sympy.sympify, sizes)),
    "Equality": sympy.Eq,
    "Unequality": sympy.Ne,
    "And": sympy.And,
    "Or": sympy.Or,
    "Not": sympy.Not,
}


def fold(expression: Any, leaf: Callable[[Any], Any], operations: Operations = SYMPY) -> Any:
    """Computes `expression` again, with `leaf` giving the value of each symbol."""
    expression = plain(expression)
    if not is_symbolic(expression):
        return expression
    if expression.is_Symbol:
        return leaf(expression)
    operation = operations.get(type(expression).__name__)
    if operation is None:
        raise InexpressibleError
    parts = [fold(part, leaf, operations) for part in expression.args]
    return plain(operation(*parts) if len(parts) == 1 else functools.reduce(operation, parts))


def substituted(expression: Any, values: Mapping[Any, Any]) -> Any:
    if not any(name in values for name in symbols_in(expression)):
        return plain(expression)
    return fold(expression, lambda name: values.get(name, name))


_SIGNS = {"Equality": "==", "Unequality": "!=", "LessThan": "<=", "StrictLessThan": "<"}
_SIGNS |= {"GreaterThan": ">=", "StrictGreaterThan": ">", "And": "and", "Or": "or"}


def text_of(expression: Any, name: Callable[[Any], str]) -> str:
    """As Python would write it, such as `2*hidden` or `(h - 1)//2`."""
    expression = plain(expression)
    if not is_symbolic(expression):
        return str(expression)
    if expression.is_Symbol:
        return name(expression)
    constant, rest = expression.as_coeff_Add() if expression.is_Add else (0, expression)
    if constant < 0 and isinstance(rest, FloorDiv) and rest.args[1].is_Integer:
        return f"({text_of(rest.args[0] + constant * rest.args[1], name)})//{text_of(rest.args[1], name)}"
    kind = type(expression).__name__
    parts = expression.as_ordered_terms() if expression.is_Add else expression.args
    texts = [text_of(part, name) for part in parts]
    if kind in ("Max", "Min", "Not"):
        return f"{kind.lower()}({', '.join(texts)})"
    if kind == "Add":
        return " + ".join(sorted(texts, key=lambda text: text.startswith("-"))).replace("+ -", "- ")
    is_bare = (lambda part: part.is_Atom) if kind not in _SIGNS else (lambda part: not part.is_Boolean)
    texts = [text if is_bare(part) else f"({text})" for part, text in zip(parts, texts, strict=True)]
    if kind in _SIGNS:
        return f" {_SIGNS[kind]} ".join(texts)
    text = {"Mul": "*", "Pow": "**", "FloorDiv": "//", "PythonMod": "%"}[kind].join(texts)
    return "-" + text.removeprefix("-1*") if text.startswith("-1*") else text
