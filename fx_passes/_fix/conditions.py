"""Respells a condition on tensors so that it gives the same answer without asking a Proxy for a bool."""

import ast
import functools
import itertools

from fx_passes._fix.formulas import OPPOSITE, Atom, Formula, Junction, spelled
from fx_passes._fix.kinds import MEASURES, MEASURING_METHODS, NUMBERS, TENSORS, ExprKind, FlowFacts
from fx_passes._fix.syntax import method_name, shape_owner

_ITERATING: set[str] = {"torch.Size", "builtins.list", "builtins.max", "builtins.min", "builtins.tuple"}
_PURE: set[str] = _ITERATING | {"torch.device", "builtins.int", "builtins.len"}


class LeftAloneError(Exception):
    """A tensor check that no guard can replace exactly. The text says why."""


def is_pure(node: ast.expr, facts: FlowFacts) -> bool:
    """Whether evaluating this once more, or once less, changes nothing."""
    for part in ast.walk(node):
        match part:
            case ast.NamedExpr() | ast.Await() | ast.Yield() | ast.YieldFrom():
                return False
            case ast.Call(callee, [items]) if facts.names.resolve(callee) in _ITERATING:
                if not isinstance(items, (ast.List, ast.Tuple)) and facts.kind(items) is not ExprKind.SHAPE:
                    return False  # it may use an iterator up
            case ast.Call(callee):
                if facts.names.resolve(callee) not in _PURE and method_name(part) not in MEASURING_METHODS:
                    return False
    return True


def is_about_tensors(atom: Atom, facts: FlowFacts) -> bool:
    """Whether this compares a tensor's rank, sizes, dtype or device, or asks for their truth."""
    test = atom.test
    if not isinstance(test, ast.Compare):
        return facts.kind(test) in (*NUMBERS, ExprKind.SHAPE, ExprKind.FLAG)
    operands = _operands(test, facts)
    kinds = {facts.kind(operand) for operand in operands}
    is_none = any(ast.unparse(operand) == "None" for operand in operands)
    return bool(kinds & set(MEASURES)) and not kinds & set(TENSORS) and not is_none


def _operands(test: ast.Compare, facts: FlowFacts) -> list[ast.expr]:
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


def links(atom: Atom, facts: FlowFacts) -> list[Atom]:
    """The two-sided comparisons of which a chain such as `a == b == c` is made."""
    test = atom.test
    if not isinstance(test, ast.Compare) or len(test.ops) == 1:
        return [atom]
    if not all(is_pure(middle, facts) for middle in test.comparators[:-1]):
        raise LeftAloneError("a call in the middle of its comparison would run twice")
    pairs = zip(itertools.pairwise([test.left, *test.comparators]), test.ops, strict=True)
    return [Atom(ast.Compare(left, [operator], [right]), atom.holds) for (left, right), operator in pairs]


def comparison(atom: Atom, facts: FlowFacts) -> ast.expr:
    """The atom as a positive statement with traceable operands. It may still use `in`."""
    test = atom.test
    if isinstance(test, ast.Compare):
        operators = [type(operator) for operator in test.ops]
        operators = operators if atom.holds else [OPPOSITE[operators[0]]]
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


def condition(formula: Formula, facts: FlowFacts) -> ast.expr:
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


def traceable(node: ast.expr, facts: FlowFacts) -> ast.expr:
    """An equal value that is computed without `len`, `int` or iteration, which a Proxy lacks."""
    match node:
        case ast.Call(callee, [argument], []):
            name, kind = facts.names.resolve(callee), facts.kind(node)
            if name == "builtins.len" and kind is ExprKind.SIZE:
                owner = shape_owner(argument)
                first_size = ast.Subscript(ast.Attribute(argument, "shape"), ast.Constant(0))
                return first_size if owner is None else ast.Attribute(owner, "ndim")
            is_measure = kind in (ExprKind.SHAPE, ExprKind.SIZE)
            if is_measure and name in ("builtins.tuple", "builtins.int", "torch.Size"):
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
