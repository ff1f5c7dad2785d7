"""Small builders of Python syntax."""

import ast
from typing import TypeVar

_Node = TypeVar("_Node", bound=ast.AST)


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assignment(name: str, value: ast.expr) -> ast.Assign:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def method_call(holder: ast.expr, method: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Attribute(holder, method, ast.Load()), list(args), [])


def definition(name: str, parameters: list[str], body: list[ast.stmt]) -> ast.FunctionDef:
    function = ast.parse("def f(): pass").body[0]  # its fields differ between versions of Python
    assert isinstance(function, ast.FunctionDef)
    function.name, function.args.args, function.body = name, [ast.arg(each) for each in parameters], body
    return function


def defining(function: ast.Lambda, name: str) -> ast.FunctionDef:
    """A lambda as a `def`."""
    made = definition(name, [], [ast.copy_location(ast.Return(function.body), function.body)])
    made.args = function.args
    return placed(made, function)


def placed(node: _Node, where: ast.AST) -> _Node:
    return ast.fix_missing_locations(ast.copy_location(node, where))


def at_start(node: _Node, where: ast.AST) -> _Node:
    """Places a node on the first line of a statement, since Python gives a call the line where it ends."""
    start = ast.copy_location(ast.Pass(), where)
    start.end_lineno, start.end_col_offset = start.lineno, start.col_offset
    return placed(node, start)
