"""Respells a condition on tensors so that it gives the same answer without asking a Proxy for a bool."""

import ast
import functools
import itertools
from collections.abc import Iterable

from fx_passes._fix.formulas import OPPOSITE, Atom, Formula, Junction, evaluated, spelled
from fx_passes._fix.kinds import (
    MEASURES,
    MEASURING_ATTRIBUTES,
    MEASURING_METHODS,
    NUMBERS,
    TENSORS,
    ExprKind,
    Facts,
    is_in_every_torch,
    rank_owner,
    shape_owner,
)
from fx_passes._fix.names import path_of

_OPPOSITE_FOR_SIZES: dict[type[ast.cmpop], type[ast.cmpop]] = {
    **OPPOSITE,
    ast.Lt: ast.GtE,
    ast.GtE: ast.Lt,
    ast.Gt: ast.LtE,
    ast.LtE: ast.Gt,
}
_ITERATING: frozenset[str] = frozenset(
    {"torch.Size", *(f"builtins.{n}" for n in ("list", "max", "min", "tuple"))}
)
_PURE: frozenset[str] = _ITERATING | {"torch.device", "builtins.int", "builtins.len"}


class LeftAloneError(Exception):
    """A tensor check that no guard can replace exactly. The text says why."""


def is_pure(node: ast.expr, facts: Facts) -> bool:
    """Whether evaluating this once more, or once less, changes nothing."""
    for part in ast.walk(node):
        if isinstance(part, (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom)):
            return False
        if isinstance(part, ast.Call) and not (
            facts.names.resolve(part.func) in _PURE or getattr(part.func, "attr", "") in MEASURING_METHODS
        ):
            return False
        match part:
            case ast.Call(callee, [items]) if facts.names.resolve(callee) in _ITERATING:
                if not isinstance(items, (ast.List, ast.Tuple)) and facts.kind(items) is not ExprKind.SHAPE:
                    return False  # it may use an iterator up
    return True


def is_about_tensors(atom: Atom, facts: Facts) -> bool:
    """Whether this compares a tensor's rank, sizes, dtype or device, or asks for their truth."""
    test = atom.test
    if not isinstance(test, ast.Compare):
        return facts.kind(test) in (*NUMBERS, ExprKind.SHAPE, ExprKind.FLAG)
    operands = _operands(test, facts)
    kinds = {facts.kind(operand) for operand in operands}
    is_none = any(ast.unparse(operand) == "None" for operand in operands)
    return bool(kinds & set(MEASURES)) and not kinds & set(TENSORS) and not is_none


def _operands(test: ast.Compare, facts: Facts) -> list[ast.expr]:
    """The operands, as tuples where a shape was made a list in order to meet another list."""

    def as_tuple(node: ast.expr) -> ast.expr | None:
        match node:
            case ast.List(items):
                return ast.Tuple(items)
            case ast.Call(callee, [shape], []) if facts.names.resolve(callee) == "builtins.list":
                return shape if facts.kind(shape) is ExprKind.SHAPE else None
        return None

    operands = [test.left, *test.comparators]
    tuples = [found for found in map(as_tuple, operands) if found is not None]
    return tuples if len(tuples) == len(operands) else operands


def links(atom: Atom, facts: Facts) -> list[Atom]:
    """The two-sided comparisons of which a chain such as `a == b == c` is made."""
    test = atom.test
    if not isinstance(test, ast.Compare) or len(test.ops) == 1:
        return [atom]
    if not all(is_pure(middle, facts) for middle in test.comparators[:-1]):
        raise LeftAloneError("a call in the middle of its comparison would run twice")
    pairs = zip(itertools.pairwise([test.left, *test.comparators]), test.ops, strict=True)
    return [Atom(ast.Compare(left, [operator], [right]), atom.holds) for (left, right), operator in pairs]


def comparison(atom: Atom, facts: Facts) -> ast.expr:
    """The atom as a positive statement with traceable operands. It may still use `in`."""
    test = atom.test
    if isinstance(test, ast.Compare):
        operators = [type(operator) for operator in test.ops]
        operators = operators if atom.holds else [_OPPOSITE_FOR_SIZES[operators[0]]]
        operands = [traceable(operand, facts) for operand in _operands(test, facts)]
        if {ast.Is, ast.IsNot} & set(operators):
            if ExprKind.DTYPE not in map(facts.kind, operands):  # there is one object for each dtype
                raise LeftAloneError("it compares with `is`")
            equalities: dict[type[ast.cmpop], type[ast.cmpop]] = {ast.Is: ast.Eq, ast.IsNot: ast.NotEq}
            operators = [equalities.get(operator, operator) for operator in operators]
        return ast.Compare(operands[0], [operator() for operator in operators], operands[1:])
    kind = facts.kind(test)
    if kind is ExprKind.FLAG and atom.holds:
        return test
    nothing = ast.Tuple([]) if kind is ExprKind.SHAPE else ast.Constant(0)
    return ast.Compare(traceable(test, facts), [ast.NotEq() if atom.holds else ast.Eq()], [nothing])


def condition(formula: Formula, facts: Facts) -> ast.expr:
    """One expression for the formula. `&` and `|` evaluate both sides, which the caller must allow."""
    if isinstance(formula, Junction):
        return _joined([condition(part, facts) for part in formula.parts], formula.needs_all)
    if not is_about_tensors(formula, facts):
        plain = spelled(formula)
        operator = plain.ops[0] if isinstance(plain, ast.Compare) else getattr(plain, "op", None)
        if not isinstance(operator, (ast.Not, ast.Is, ast.IsNot)):  # others need not give a bool
            raise LeftAloneError("it mixes tests of tensors with others too closely")
        return plain
    if len(parts := links(formula, facts)) > 1:
        return condition(Junction(formula.holds, tuple(parts)), facts)
    test = comparison(formula, facts)
    match test:
        case ast.Compare(left, [ast.In() | ast.NotIn() as operator], [choices]):
            items = getattr(choices, "elts", None)
            if not items or not is_pure(left, facts) or any(isinstance(item, ast.Starred) for item in items):
                raise LeftAloneError("`in` can be traced only over choices that are written out")
            excludes = isinstance(operator, ast.NotIn)
            each = ast.NotEq() if excludes else ast.Eq()
            return _joined([ast.Compare(left, [each], [traceable(item, facts)]) for item in items], excludes)
    return test


def _joined(parts: list[ast.expr], needs_all: bool) -> ast.expr:
    return functools.reduce(lambda a, b: ast.BinOp(a, ast.BitAnd() if needs_all else ast.BitOr(), b), parts)


def traceable(node: ast.expr, facts: Facts) -> ast.expr:
    """An equal value that is computed without `len`, `int` or iteration, which a Proxy lacks."""
    match node:
        case ast.Call(callee, [argument], []):
            name, kind = facts.names.resolve(callee), facts.kind(node)
            if name == "builtins.len" and kind is ExprKind.SIZE:
                owner = shape_owner(argument)
                first_size = ast.Subscript(ast.Attribute(argument, "shape"), ast.Constant(0))
                return first_size if owner is None else ast.Attribute(owner, "ndim")
            if name in ("builtins.tuple", "builtins.int", "torch.Size") and kind in (
                ExprKind.SHAPE,
                ExprKind.SIZE,
            ):
                return traceable(argument, facts)
            if name == "torch.Size" and isinstance(argument, (ast.List, ast.Tuple)):
                return traceable(ast.Tuple(argument.elts), facts)
        case ast.Tuple([ast.Starred(shape), *rest]) if rest and facts.kind(shape) is ExprKind.SHAPE:
            return ast.BinOp(traceable(shape, facts), ast.Add(), traceable(ast.Tuple(rest), facts))
        case ast.Tuple([*rest, ast.Starred(shape)]) if rest and facts.kind(shape) is ExprKind.SHAPE:
            return ast.BinOp(traceable(ast.Tuple(rest), facts), ast.Add(), traceable(shape, facts))
        case ast.Tuple(items):
            return ast.Tuple([traceable(item, facts) for item in items])
        case ast.BinOp(left, operator, right):
            return ast.BinOp(traceable(left, facts), operator, traceable(right, facts))
        case ast.UnaryOp(sign, operand):
            return ast.UnaryOp(sign, traceable(operand, facts))
        case ast.Subscript(owner, index):
            return ast.Subscript(traceable(owner, facts), traceable(index, facts))
        case ast.Slice(lower, upper, step):
            return ast.Slice(lower and traceable(lower, facts), upper and traceable(upper, facts), step)
    return node


class Certainties:
    """Which expressions cannot raise on a run that passes a check, and so can be computed up front."""

    def __init__(self, tests: Iterable[ast.expr], facts: Facts) -> None:
        self._facts = facts
        parts = [part for test in tests for part in evaluated(test) if is_pure(part, facts)]
        self._computed: set[str] = {ast.unparse(part) for part in parts}
        self._measured: set[str] = {
            ast.unparse(part.value)
            for part in parts
            if isinstance(part, ast.Attribute) and part.attr in MEASURING_ATTRIBUTES | MEASURING_METHODS
        }

    def include(self, node: ast.expr) -> bool:
        facts, path = self._facts, path_of(node)
        if ast.unparse(node) in self._computed or path in facts.bound:
            return True
        if path and facts.names.is_inherited(path):
            return True
        if isinstance(node, ast.Attribute) and is_in_every_torch(facts.names.resolve(node)):
            return self.include(ast.Name(path.partition(".")[0]))
        if (owner := shape_owner(node) or rank_owner(node)) is not None and self._is_tensor(owner):
            # An array that passes for a tensor has the attributes, but not the methods.
            return isinstance(node, ast.Attribute) or facts.kind(owner) is not ExprKind.USED
        match node:
            case ast.Constant():
                return True
            case ast.Attribute(tensor, "dtype"):
                return self._is_tensor(tensor) and facts.kind(tensor) is not ExprKind.USED
            case ast.Attribute(ast.Name("self") as this, "__class__"):
                return self.include(this)
            case ast.Call(ast.Name("type") as callee, [ast.Name("self") as this]):
                return facts.names.resolve(callee) == "builtins.type" and self.include(this)
            case ast.Attribute(kind, "__name__" | "__qualname__"):
                return ast.unparse(kind) in ("self.__class__", "type(self)") and self.include(kind)
            case ast.Tuple(items) | ast.List(items):
                return all(map(self.include, items))
            case ast.Call(callee, [argument], []):
                measures = facts.names.resolve(callee) in ("builtins.len", "builtins.tuple")
                return measures and facts.kind(argument) is ExprKind.SHAPE and self.include(argument)
            case ast.Subscript(shape, ast.Slice(lower, upper, None)) if facts.kind(shape) is ExprKind.SHAPE:
                return self.include(shape) and all(self._is_number(end) for end in (lower, upper) if end)
            case ast.BinOp() | ast.UnaryOp():
                return self._is_number(node)
            case ast.Compare(left, [operator], [right]):
                if isinstance(operator, (ast.Eq, ast.NotEq, ast.Is, ast.IsNot)):
                    return self.include(left) and self.include(right)
                if isinstance(operator, (ast.In, ast.NotIn)):
                    return (
                        self.include(left)
                        and isinstance(right, (ast.Tuple, ast.List))
                        and self.include(right)
                    )
                return self._is_number(left) and self._is_number(right)
        return False

    def _is_tensor(self, node: ast.expr) -> bool:
        kind = self._facts.kind(node)
        return (kind is ExprKind.PROVED and self.include(node)) or (
            kind in TENSORS and ast.unparse(node) in self._measured
        )

    def _is_number(self, node: ast.expr) -> bool:
        match node:
            case ast.Constant(int()):
                return True
            case ast.UnaryOp(ast.USub(), operand):
                return self._is_number(operand)
            case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult(), right):
                return self._is_number(left) and self._is_number(right)
            case ast.BinOp() | ast.UnaryOp():
                return False
        return self._facts.kind(node) is ExprKind.SIZE and self.include(node)
