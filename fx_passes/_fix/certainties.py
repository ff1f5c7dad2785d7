"""Which expressions cannot raise on a run that passes a check, so that a guard may compute them up front."""

import ast
from collections.abc import Iterable, Iterator

import torch

from fx_passes._fix.conditions import is_pure
from fx_passes._fix.kinds import MEASURING, TENSORS, ExprKind, FlowFacts
from fx_passes._fix.syntax import COMPREHENSIONS, path_of, rank_owner, shape_owner


class Certainties:
    """What is safe to compute once `tests` have been evaluated."""

    def __init__(self, tests: Iterable[ast.expr], facts: FlowFacts) -> None:
        self._facts = facts
        parts = [part for test in tests for part in _evaluated(test) if is_pure(part, facts)]
        self._computed: set[str] = {ast.unparse(part) for part in parts}
        measures = (part for part in parts if isinstance(part, ast.Attribute) and part.attr in MEASURING)
        self._measured: set[str] = {ast.unparse(measure.value) for measure in measures}

    def include(self, node: ast.expr) -> bool:
        facts, path = self._facts, path_of(node)
        is_bound = bool(path) and (path in facts.bound or facts.names.is_inherited(path))
        if is_bound or ast.unparse(node) in self._computed:
            return True
        module, _, name = facts.names.resolve(node).partition(".")
        if isinstance(node, ast.Attribute) and module == "torch" and name in vars(torch):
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
            case ast.Compare(left, [ast.Eq() | ast.NotEq() | ast.Is() | ast.IsNot()], [right]):
                return self.include(left) and self.include(right)
            case ast.Compare(left, [ast.In() | ast.NotIn()], [right]):
                return isinstance(right, (ast.Tuple, ast.List)) and self.include(left) and self.include(right)
            case ast.Compare(left, _, [right]):
                return self._is_number(left) and self._is_number(right)
        return False

    def _is_tensor(self, node: ast.expr) -> bool:
        kind = self._facts.kind(node)
        is_measured = kind in TENSORS and ast.unparse(node) in self._measured
        return is_measured or (kind is ExprKind.PROVED and self.include(node))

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


def _evaluated(test: ast.AST) -> Iterator[ast.expr]:
    """The parts of an expression that run whenever it does."""
    if isinstance(test, ast.expr):
        yield test
    if isinstance(test, ast.BoolOp):
        yield from _evaluated(test.values[0])
    elif isinstance(test, ast.IfExp):
        yield from _evaluated(test.test)
    elif isinstance(test, ast.Compare):
        yield from _evaluated(test.left)
        yield from _evaluated(test.comparators[0])
    elif not isinstance(test, (ast.Lambda, *COMPREHENSIONS)):
        for child in ast.iter_child_nodes(test):
            yield from _evaluated(child)
