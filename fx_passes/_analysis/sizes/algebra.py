"""The part of sympy that the analysis uses. sympy ships no types, so `algebra.pyi` declares them."""

# ruff: noqa: F401 (all are exported)
from sympy import (
    Add,
    And,
    Basic,
    Eq,
    Expr,
    Integer,
    Ne,
    Not,
    Or,
    Rel,
    Symbol,
    expand,
    factor_terms,
    false,
    sympify,
    true,
)
from sympy.logic.boolalg import Boolean
