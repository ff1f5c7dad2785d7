"""What a check demands, with each `not` pushed inwards so that `assert` and `if ...: raise` look alike."""

import ast
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

Formula: TypeAlias = "Atom | Junction"

_PAIRS: list[tuple[type[ast.cmpop], type[ast.cmpop]]] = [
    (ast.Eq, ast.NotEq),
    (ast.Is, ast.IsNot),
    (ast.In, ast.NotIn),
]
OPPOSITE: dict[type[ast.cmpop], type[ast.cmpop]] = {**dict(_PAIRS), **{right: left for left, right in _PAIRS}}


class Atom(NamedTuple):
    test: ast.expr
    holds: bool


class Junction(NamedTuple):
    needs_all: bool
    parts: tuple[Formula, ...]


def formula_of(test: ast.expr, holds: bool) -> Formula:
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return formula_of(operand, not holds)
        case ast.BoolOp(operator, values):
            needs_all = isinstance(operator, ast.And) == holds
            parts = [part for value in values for part in _parts(formula_of(value, holds), needs_all)]
            return Junction(needs_all, tuple(parts))
    return Atom(test, holds)


def _parts(formula: Formula, needs_all: bool) -> tuple[Formula, ...]:
    return formula.parts if isinstance(formula, Junction) and formula.needs_all == needs_all else (formula,)


def conjuncts(formula: Formula) -> tuple[Formula, ...]:
    return _parts(formula, True)


def disjuncts(formula: Formula) -> tuple[Formula, ...]:
    return _parts(formula, False)


def atoms(formula: Formula) -> Iterator[Atom]:
    if isinstance(formula, Atom):
        yield formula
    else:
        for part in formula.parts:
            yield from atoms(part)


def spelled(formula: Formula, holds: bool = True) -> ast.expr:
    """Python for the formula, or for its negation."""
    if isinstance(formula, Junction):
        values = [spelled(part, holds) for part in formula.parts]
        return (
            values[0]
            if len(values) == 1
            else ast.BoolOp(ast.And() if formula.needs_all == holds else ast.Or(), values)
        )
    test = formula.test
    if formula.holds == holds:
        return test
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in OPPOSITE:
        return ast.Compare(test.left, [OPPOSITE[type(test.ops[0])]()], test.comparators)
    return ast.UnaryOp(ast.Not(), test)  # `not a < b` is not `a >= b` for NaN


def evaluated(test: ast.AST) -> Iterator[ast.expr]:
    """The parts of an expression that run whenever it does."""
    if isinstance(test, ast.expr):
        yield test
    if isinstance(test, ast.BoolOp):
        yield from evaluated(test.values[0])
    elif isinstance(test, ast.IfExp):
        yield from evaluated(test.test)
    elif isinstance(test, ast.Compare):
        yield from evaluated(test.left)
        yield from evaluated(test.comparators[0])
    elif not isinstance(test, (ast.Lambda, ast.GeneratorExp, ast.ListComp, ast.SetComp, ast.DictComp)):
        for child in ast.iter_child_nodes(test):
            yield from evaluated(child)
