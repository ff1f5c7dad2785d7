"""Tells from the source alone whether an expression is a tensor, or one of a tensor's measures."""

import ast
import enum
from typing import NamedTuple

import torch

from fx_passes._fix.names import TENSOR_CLASSES, NameTable, is_torch_operation
from fx_passes._fix.syntax import path_of, shape_owner
from fx_passes._graph import operations
from fx_passes._graph.nodes import is_tensor_attribute


class ExprKind(enum.Enum):
    PROVED = enum.auto()  # a tensor whatever the caller passes: tested, or just made by torch
    DECLARED = enum.auto()  # annotated as a tensor
    USED = enum.auto()  # handled as a tensor, though a TensorDict or an array might pass for one
    HOLDER = enum.auto()  # has tensors as items or attributes
    SHAPE = enum.auto()
    SIZE = enum.auto()  # a size, a rank or a count of elements
    NUMBER = enum.auto()  # computed from sizes
    DTYPE = enum.auto()
    DEVICE = enum.auto()
    FLAG = enum.auto()  # such as `x.is_cuda`
    OTHER = enum.auto()  # known to be something else
    UNKNOWN = enum.auto()


SURE: tuple[ExprKind, ...] = (ExprKind.PROVED, ExprKind.DECLARED)
TENSORS: tuple[ExprKind, ...] = (*SURE, ExprKind.USED)
NUMBERS: tuple[ExprKind, ...] = (ExprKind.SIZE, ExprKind.NUMBER)
MEASURES: tuple[ExprKind, ...] = (ExprKind.SHAPE, *NUMBERS, ExprKind.DTYPE, ExprKind.DEVICE, ExprKind.FLAG)

# What each read of metadata gives, of those that a guard can state. `x.size(0)` is the usual call of `size`.
MEASURING: dict[str, ExprKind] = {
    name: ExprKind.SIZE if name == "size" or measure.name in ("RANK", "COUNT") else ExprKind[measure.name]
    for name, measure in operations.MEASURES.items()
    if measure not in (operations.Measure.LENGTH, operations.Measure.OTHER)
}
MEASURING_ATTRIBUTES: frozenset[str] = frozenset(filter(is_tensor_attribute, MEASURING))
MEASURING_METHODS: frozenset[str] = frozenset(MEASURING) - MEASURING_ATTRIBUTES
CONVERTERS: frozenset[str] = frozenset(f"torch.{name}" for name in operations.CONVERTERS)
_FACTORIES: frozenset[str] = CONVERTERS | {f"torch.{name}" for name in operations.FACTORIES}
_TENSOR_TESTS = ("torch.is_tensor", "tensorlike.is_tensor_like")


def tested_for_tensor(node: ast.AST, names: NameTable) -> ast.expr | None:
    """The `x` of `isinstance(x, Tensor)`, `torch.is_tensor(x)` or `is_tensor_like(x)`."""
    match node:
        case ast.Call(callee, [subject, kind], []) if names.resolve(callee) == "builtins.isinstance":
            return subject if names.resolve(kind) in TENSOR_CLASSES else None
        case ast.Call(callee, [subject], []) if names.resolve(callee) in _TENSOR_TESTS:
            return subject
    return None


def weaker(first: ExprKind, second: ExprKind) -> ExprKind:
    """What can still be said of a value that is of either kind."""
    if first in TENSORS and second in TENSORS:
        return max(first, second, key=TENSORS.index)
    return first if first is second else ExprKind.UNKNOWN


class FlowFacts(NamedTuple):
    """What holds at one point of a function. Keys are names and dotted names."""

    names: NameTable
    hints: dict[str, ExprKind]  # from the way in which the whole function uses a name
    producers: frozenset[str]  # what returns a tensor when called
    kinds: dict[str, ExprKind]
    bound: frozenset[str]  # what surely has a value

    def kind(self, node: ast.expr) -> ExprKind:
        path = path_of(node)
        kind = self.kinds.get(path, ExprKind.UNKNOWN)
        kind = self._derived(node) if kind is ExprKind.UNKNOWN else kind
        return self.hints.get(path, kind) if kind is ExprKind.UNKNOWN else kind

    def _derived(self, node: ast.expr) -> ExprKind:
        match node:
            case ast.Attribute(owner, name):
                return _of_attribute(self.kind(owner), name)
            case ast.Subscript(owner, index):
                kind = self.kind(owner)
                if kind is ExprKind.SHAPE:
                    return kind if isinstance(index, ast.Slice) else ExprKind.SIZE
                return ExprKind.USED if kind in (*TENSORS, ExprKind.HOLDER) else ExprKind.UNKNOWN
            case ast.BinOp(left, _, right):
                kinds = {self.kind(left), self.kind(right)}
                groups = {TENSORS: ExprKind.USED, (ExprKind.SHAPE,): ExprKind.SHAPE, NUMBERS: ExprKind.NUMBER}
                return next((groups[group] for group in groups if kinds & set(group)), ExprKind.UNKNOWN)
            case ast.IfExp(_, body, orelse):
                return weaker(self.kind(body), self.kind(orelse))
            case ast.Call():
                return self._of_call(node)
        return ExprKind.UNKNOWN

    def _of_call(self, call: ast.Call) -> ExprKind:
        name = self.names.resolve(call.func)
        first = self.kind(call.args[0]) if call.args else ExprKind.UNKNOWN
        if name in _FACTORIES or name == "tensorlike.assert_is_tensor_like":
            return ExprKind.PROVED
        if name.startswith("numpy."):
            return ExprKind.OTHER
        if name.startswith("tensorlike.assert_"):
            return first
        if name == "builtins.len":
            is_rank = first is ExprKind.SHAPE and shape_owner(call.args[0]) is not None
            return ExprKind.SIZE if is_rank or first in SURE else ExprKind.UNKNOWN
        if name in ("builtins.tuple", "torch.Size") and first is ExprKind.SHAPE:
            return first
        if name == "builtins.int" and first is ExprKind.SIZE:
            return first
        if is_torch_operation(name):
            return _of_operation(name.rpartition(".")[2])
        if path_of(call.func) in self.producers:
            return ExprKind.USED
        callee = call.func
        if not isinstance(callee, ast.Attribute):
            return ExprKind.UNKNOWN
        owner, method = self.kind(callee.value), callee.attr
        if owner in TENSORS:
            if method == "size" and not call.args and not call.keywords:
                return ExprKind.SHAPE
            return ExprKind.OTHER if method in ("numpy", "tolist", "item") else _of_operation(method)
        return ExprKind.USED if owner is ExprKind.HOLDER and method in ("get", "pop") else ExprKind.UNKNOWN


def _of_operation(name: str) -> ExprKind:
    return MEASURING[name] if name in MEASURING_METHODS else ExprKind.USED


def _of_attribute(owner: ExprKind, name: str) -> ExprKind:
    if owner in TENSORS and name in MEASURING_ATTRIBUTES:
        return MEASURING[name]
    if owner in TENSORS:
        return ExprKind.USED if name in ("T", "mT", "data", "grad") else ExprKind.UNKNOWN
    if owner is ExprKind.HOLDER and not hasattr(torch.Tensor, name):
        return ExprKind.USED
    inner = {(ExprKind.DEVICE, "type"): ExprKind.DEVICE, (ExprKind.DTYPE, "is_floating_point"): ExprKind.FLAG}
    return inner.get((owner, name), ExprKind.UNKNOWN)
