"""What a line of source does with values, in the cases that leave no sign while it runs."""

import ast
import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from tensorlike._internal import Site

How = Literal["reports", "tests", "iterates", "asks identity", "asks type"]

_WARNERS = ("warn", "warn_once", "warning", "warning_once")
SHOWERS: frozenset[str] = frozenset({"print", *_WARNERS, "debug", "info", "error", "critical", "exception"})
_REPORTERS: frozenset[str] = SHOWERS | {"_assert", "_check"}
# These pass on the use that is made of their result.
_RELAYS: frozenset[str] = frozenset(
    {"enumerate", "zip", "sorted", "reversed", "list", "tuple", "bool", "items", "keys", "values", "get"}
)
# The syntax that only reads a value, or joins values as in `isinstance(x, A | B)` and `x[-1]`.
_READS = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load)
_JOINS = (ast.Tuple, ast.BinOp, ast.BitOr, ast.UnaryOp, ast.USub)


class ExpressionUse(NamedTuple):
    """How a line uses one expression."""

    how: How
    expression: ast.expr
    raises: bool = False  # whether it is the condition of an `assert`, or of an `if` that raises


def uses_at(site: Site) -> list[ExpressionUse]:
    return _uses_by_line(site.syntax_tree()).get(site.line, [])


def name_of(expression: ast.expr) -> str:
    """The last word of a name, an attribute, or what a call calls."""
    named = expression.func if isinstance(expression, ast.Call) else expression
    return getattr(named, "attr", getattr(named, "id", ""))


def has_no_effect(expression: ast.expr) -> bool:
    others = (node for node in ast.walk(expression) if not isinstance(node, _READS + _JOINS))
    return all(isinstance(node, ast.Call) and name_of(node) in ("size", "dim", "numel") for node in others)


@functools.lru_cache(maxsize=32)
def _uses_by_line(tree: ast.Module) -> dict[int, list[ExpressionUse]]:
    found: dict[int, list[ExpressionUse]] = {}
    raising: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)):
            raising.update(ast.walk(node if isinstance(node, ast.Assert) else node.test))
        for how, expression in _uses_in(node):
            last = expression.end_lineno if how == "reports" else None
            for line in range(expression.lineno, (last or expression.lineno) + 1):
                found.setdefault(line, []).append(ExpressionUse(how, expression, node in raising))
    return found


def _uses_in(node: ast.AST) -> Iterator[tuple[How, ast.expr]]:
    match node:
        case ast.Expr(ast.Call() as call) | ast.Lambda(_, ast.Call() as call) if name_of(call) in _REPORTERS:
            yield "reports", call
        case (
            ast.If(test) | ast.While(test) | ast.IfExp(test) | ast.Assert(test) | ast.UnaryOp(ast.Not(), test)
        ):
            yield from _operands("tests", test)
        case ast.BoolOp(_, values):
            for value in values[:-1]:
                yield from _operands("tests", value)
        case ast.For(_, iterable) | ast.comprehension(_, iterable) | ast.Starred(iterable):
            yield from _operands("iterates", iterable)
        case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant() | ast.Attribute()]):
            yield "asks identity", left
        case ast.Compare(_, [ast.In() | ast.NotIn()], [container]) | ast.Call(ast.Name("len"), [container]):
            yield from _operands("iterates", container)
        case ast.Call(_, [_, *_]) if name_of(node) in ("isinstance", "is_tensor", "type", "hasattr"):
            yield "asks type", node
        case ast.Call(_, [dtype]) if name_of(node) in ("finfo", "iinfo"):
            yield "tests", dtype


def _operands(how: How, expression: ast.expr) -> Iterator[tuple[How, ast.expr]]:
    parts: list[ast.expr] = []
    match expression:
        case ast.Compare(_, [ast.Is() | ast.IsNot()]):
            pass
        case ast.Compare(left, _, comparators):
            parts = [left, *comparators]
        case ast.BoolOp(_, values):
            parts = values
        case ast.Call(ast.Name(name), arguments) if name in _RELAYS:
            parts = arguments
        case ast.Call(ast.Attribute(owner, name)) if name in _RELAYS:
            parts = [owner]
        case _:
            yield how, expression
    for part in parts:
        yield from _operands(how, part)
