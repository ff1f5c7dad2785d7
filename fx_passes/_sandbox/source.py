"""What a line of source does with values, in the cases that leave no sign while it runs."""

import ast
import functools
import linecache
from collections.abc import Iterator
from typing import NamedTuple

# How a line uses an expression.
REPORTS, TESTS, ITERATES, ASKS_IDENTITY, ASKS_TYPE = (
    "reports",
    "tests",
    "iterates",
    "asks identity",
    "asks type",
)

SHOWERS: frozenset[str] = frozenset(
    {
        "print",
        "warn",
        "warn_once",
        "warning",
        "warning_once",
        "debug",
        "info",
        "error",
        "critical",
        "exception",
    }
)
_REPORTERS: frozenset[str] = SHOWERS | {"_assert", "_check"}
# These pass on the use that is made of their result.
_RELAYS: frozenset[str] = frozenset(
    {"enumerate", "zip", "sorted", "reversed", "list", "tuple", "bool", "items", "keys", "values", "get"}
)
_READS = (
    ast.Name,
    ast.Attribute,
    ast.Subscript,
    ast.Constant,
    ast.Tuple,
    ast.Load,
    ast.BinOp,
    ast.BitOr,
    ast.UnaryOp,
    ast.USub,
)


class Use(NamedTuple):
    how: str
    expression: ast.expr
    raises: bool = False  # whether it is the condition of an `assert`, or of an `if` that raises


def uses_at(file: str, line: int) -> list[Use]:
    return _uses_by_line("".join(linecache.getlines(file))).get(line, [])


def name_of(expression: ast.expr) -> str:
    """The last word of a name, an attribute, or what a call calls."""
    named = expression.func if isinstance(expression, ast.Call) else expression
    return getattr(named, "attr", getattr(named, "id", ""))


def has_no_effect(expression: ast.expr) -> bool:
    return all(
        isinstance(node, _READS) or (isinstance(node, ast.Call) and name_of(node) in ("size", "dim", "numel"))
        for node in ast.walk(expression)
    )


@functools.lru_cache(maxsize=32)
def _uses_by_line(source: str) -> dict[int, list[Use]]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file was edited after it was imported
        return {}
    found: dict[int, list[Use]] = {}
    raising: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)):
            raising.update(ast.walk(node if isinstance(node, ast.Assert) else node.test))
        for how, expression in _uses_in(node):
            last = expression.end_lineno if how == REPORTS else None
            for line in range(expression.lineno, (last or expression.lineno) + 1):
                found.setdefault(line, []).append(Use(how, expression, node in raising))
    return found


def _uses_in(node: ast.AST) -> Iterator[tuple[str, ast.expr]]:
    match node:
        case ast.Expr(ast.Call() as call) | ast.Lambda(_, ast.Call() as call) if name_of(call) in _REPORTERS:
            yield REPORTS, call
        case (
            ast.If(test) | ast.While(test) | ast.IfExp(test) | ast.Assert(test) | ast.UnaryOp(ast.Not(), test)
        ):
            yield from _operands(TESTS, test)
        case ast.BoolOp(_, values):
            yield from (use for value in values[:-1] for use in _operands(TESTS, value))
        case ast.For(_, iterable) | ast.comprehension(_, iterable) | ast.Starred(iterable):
            yield from _operands(ITERATES, iterable)
        case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant() | ast.Attribute()]):
            yield ASKS_IDENTITY, left
        case ast.Compare(_, [ast.In() | ast.NotIn()], [container]) | ast.Call(ast.Name("len"), [container]):
            yield from _operands(ITERATES, container)
        case ast.Call(_, [_, *_]) if name_of(node) in ("isinstance", "is_tensor", "type", "hasattr"):
            yield ASKS_TYPE, node
        case ast.Call(_, [dtype]) if name_of(node) in ("finfo", "iinfo"):
            yield TESTS, dtype


def _operands(how: str, expression: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    parts: list[ast.expr]
    match expression:
        case ast.Compare(_, [ast.Is() | ast.IsNot()]):
            parts = []
        case ast.Compare(left, _, comparators):
            parts = [left, *comparators]
        case ast.BoolOp(_, values):
            parts = values
        case ast.Call(ast.Name(name), arguments) if name in _RELAYS:
            parts = arguments
        case ast.Call(ast.Attribute(owner, name)) if name in _RELAYS:
            parts = [owner]
        case _:
            parts = []
            yield how, expression
    for part in parts:
        yield from _operands(how, part)
