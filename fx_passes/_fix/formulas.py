"""What a check demands, with each `not` pushed inwards so that `assert` and `if ...: raise` look alike."""

import ast
from typing import NamedTuple, TypeAlias

from fx_passes._fix.syntax import ORDERINGS

Formula: TypeAlias = "Atom | Junction"
_YES: list[type[ast.cmpop]] = [ast.Eq, ast.Is, ast.In, ast.Lt, ast.Gt]
_NO: list[type[ast.cmpop]] = [ast.NotEq, ast.IsNot, ast.NotIn, ast.GtE, ast.LtE]  # the last two, but for NaN
OPPOSITE: dict[type[ast.cmpop], type[ast.cmpop]] = dict(zip(_YES + _NO, _NO + _YES, strict=True))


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
            parts = [part for value in values for part in terms(formula_of(value, holds), needs_all)]
            return Junction(needs_all, tuple(parts))
    return Atom(test, holds)


def terms(formula: Formula, needs_all: bool) -> tuple[Formula, ...]:
    """The parts of which the formula needs all, or else any one."""
    return formula.parts if isinstance(formula, Junction) and formula.needs_all == needs_all else (formula,)


def conjuncts(formula: Formula) -> tuple[Formula, ...]:
    return terms(formula, needs_all=True)


def atoms(formula: Formula) -> list[Atom]:
    if isinstance(formula, Atom):
        return [formula]
    return [atom for part in formula.parts for atom in atoms(part)]


def spelled(formula: Formula, holds: bool = True) -> ast.expr:
    """Python for the formula, or for its negation."""
    if isinstance(formula, Junction):
        values = [spelled(part, holds) for part in formula.parts]
        operator = ast.And() if formula.needs_all == holds else ast.Or()
        return values[0] if len(values) == 1 else ast.BoolOp(operator, values)
    test = formula.test
    if formula.holds == holds:
        return test
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and not isinstance(test.ops[0], ORDERINGS):
        return ast.Compare(test.left, [OPPOSITE[type(test.ops[0])]()], test.comparators)
    return ast.UnaryOp(ast.Not(), test)
