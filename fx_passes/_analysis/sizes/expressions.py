"""Symbolic sizes: sympy expressions over integers from 0 up, and conditions on them."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard, TypeVar, cast

import torch

from fx_passes._analysis.sizes import algebra
from fx_passes._analysis.sizes.algebra import Add, Basic, Boolean, Expr, Integer, Symbol, expand, sympify
from fx_passes._analysis.sizes.torch_private import FloorDiv, Max, Min, Mod

Size: TypeAlias = int | Expr
Condition: TypeAlias = bool | Boolean
Term = TypeVar("Term", Size, Condition)
Operations: TypeAlias = Mapping[str, Callable[..., Any]]


class InexpressibleError(Exception):
    """An expression needs more than integer arithmetic and logic."""


def symbol(name: str) -> Symbol:
    return Symbol(name, integer=True, nonnegative=True)


def is_size(value: object) -> TypeGuard[Size]:
    return type(value) is int or isinstance(value, Expr)


def symbols_in(value: object) -> set[Symbol]:
    return set(value.free_symbols) if isinstance(value, Basic) else set()


def plain(value: Term) -> Term:
    """A Python int or bool in place of sympy's."""
    return cast(Term, _unwrapped(value))


def plus(*sizes: Size) -> Size:
    return plain(functools.reduce(operator.add, sizes, 0))


def times(*sizes: Size) -> Size:
    return plain(functools.reduce(operator.mul, sizes, 1))


def minus(size: Size, other: Size) -> Size:
    return plus(size, -other)


def _unwrapped(value: object) -> object:
    if value is algebra.true or value is algebra.false:
        return bool(value)
    return int(value) if isinstance(value, Integer) else value


@functools.lru_cache(maxsize=4096)
def _floor_division(size: Size, divisor: Size) -> Size:
    """In a normal form, so that `(n-3)//2 + 1` is the same expression as `(n-1)//2`."""
    expanded, divisor = expand(size), plain(divisor)
    if not isinstance(divisor, int) or divisor <= 0:
        return FloorDiv(expanded, divisor)
    terms = [(term, int(factor)) for term, factor in expanded.as_coefficients_dict().items()]
    whole = Add(*(term * (n // divisor) for term, n in terms if plain(term) == 1 or n % divisor == 0))
    constant, rest = expand(expanded - whole * divisor).as_coeff_Add()
    if isinstance(rest, FloorDiv) and isinstance(inner := rest.args[1], Integer) and inner > 0:
        return whole + _floor_division(rest.args[0] + constant * inner, divisor * inner)
    common = math.gcd(divisor, *(int(factor) for factor in rest.as_coefficients_dict().values()))
    if plain(rest) == 0:
        return whole
    # torch would look for more to simplify, which takes far longer than all the rest.
    return whole + FloorDiv(rest / common + int(constant) // common, divisor // common, evaluate=False)


def _power(base: Size, exponent: Size) -> Size:
    if not isinstance(exponent, (int, Integer)) or not 0 <= int(exponent) <= 8:
        raise InexpressibleError
    return sympify(base) ** exponent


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
    **dict.fromkeys(("Pow", "PowByNatural"), _power),
    "Max": lambda *sizes: Max(*map(sympify, sizes)),  # torch 2.9 takes no plain int
    "Min": lambda *sizes: Min(*map(sympify, sizes)),
    **{kind.__name__: kind for kind in (algebra.Eq, algebra.Ne, algebra.And, algebra.Or, algebra.Not)},
}


def fold(expression: object, leaf: Callable[[Symbol], object], operations: Operations = SYMPY) -> Any:
    """Computes `expression` again, with `leaf` giving the value of each symbol, and so the result's type."""
    expression = _unwrapped(expression)
    if not isinstance(expression, Basic):
        return expression
    if isinstance(expression, Symbol):
        return leaf(expression)
    operation = operations.get(type(expression).__name__)
    if operation is None:
        raise InexpressibleError
    parts = [fold(part, leaf, operations) for part in expression.args]
    return _unwrapped(operation(*parts) if len(parts) == 1 else functools.reduce(operation, parts))


def substituted(expression: Term, values: Mapping[Symbol, Size]) -> Term:
    if values.keys().isdisjoint(symbols_in(expression)):
        return plain(expression)
    result: Term = fold(expression, lambda name: values.get(name, name))
    return result


def renamed(dims: Sequence[Size], numbers: Sequence[Size]) -> tuple[dict[Size, Size], dict[Symbol, Size]]:
    """Each size in a call's own symbols, and what those stand for.

    An axis such as `(h + 1)//2` becomes one symbol if no other size of the call has a part in it.
    """
    sizes = [size for size in dict.fromkeys([*dims, *numbers]) if isinstance(size, Expr)]
    names: dict[Size, Symbol] = {}
    inner: dict[Size, Size] = {}
    for size in sizes:
        others = set().union(*(symbols_in(other) for other in sizes if other is not size))
        is_multiple = isinstance(size.as_coeff_Mul()[1], Symbol)
        is_whole = size in dims and not symbols_in(size) & others and not is_multiple
        for part in [size] if is_whole else sorted(symbols_in(size), key=str):
            names.setdefault(part, symbol(f"s{len(names)}"))
        inner[size] = names[size] if is_whole else fold(size, names.__getitem__)
    return inner, {name: size for size, name in names.items()}


_SIGNS = {"Equality": "==", "Unequality": "!=", "LessThan": "<=", "StrictLessThan": "<"}
_SIGNS |= {"GreaterThan": ">=", "StrictGreaterThan": ">", "And": "and", "Or": "or"}


def text_of(expression: int | Basic, name: Callable[[Symbol], str]) -> str:
    """An expression as Python would write it, such as `2*hidden` or `(h - 1)//2`."""
    if isinstance(expression, Symbol):
        return name(expression)
    if isinstance(expression, int) or expression.is_Atom:
        return str(expression)
    if isinstance(expression, Add):
        constant, rest = expression.as_coeff_Add()
        if int(constant) < 0 and isinstance(rest, FloorDiv) and isinstance(rest.args[1], Integer):
            return f"({text_of(rest.args[0] + constant * rest.args[1], name)})//{rest.args[1]}"
    kind = type(expression).__name__
    parts = expression.as_ordered_terms() if isinstance(expression, Add) else expression.args
    texts = [text_of(part, name) for part in parts]
    if kind in ("Max", "Min", "Not"):
        return f"{kind.lower()}({', '.join(texts)})"
    if kind == "Add":
        return " + ".join(sorted(texts, key=lambda text: text.startswith("-"))).replace("+ -", "- ")
    are_bare = [not part.is_Boolean if kind in _SIGNS else part.is_Atom for part in parts]
    texts = [text if is_bare else f"({text})" for text, is_bare in zip(texts, are_bare, strict=True)]
    if kind in _SIGNS:
        return f" {_SIGNS[kind]} ".join(texts)
    text = {"Mul": "*", "Pow": "**", "FloorDiv": "//", "PythonMod": "%"}[kind].join(texts)
    return "-" + text.removeprefix("-1*") if text.startswith("-1*") else text
