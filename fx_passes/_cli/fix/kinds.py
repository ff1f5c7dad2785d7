"""Tells from the source alone whether an expression is a tensor, or one of a tensor's measures."""

import ast
import dataclasses
import enum
import functools

import torch

from fx_passes._cli.fix.names import Names, path_of


class Kind(enum.Enum):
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


SURE: tuple[Kind, ...] = (Kind.PROVED, Kind.DECLARED)
TENSORS: tuple[Kind, ...] = (*SURE, Kind.USED)
NUMBERS: tuple[Kind, ...] = (Kind.SIZE, Kind.NUMBER)
MEASURES: tuple[Kind, ...] = (Kind.SHAPE, *NUMBERS, Kind.DTYPE, Kind.DEVICE, Kind.FLAG)

MEASURING_ATTRIBUTES: dict[str, Kind] = {
    "shape": Kind.SHAPE,
    "ndim": Kind.SIZE,
    "dtype": Kind.DTYPE,
    "device": Kind.DEVICE,
    **dict.fromkeys(("is_cuda", "is_cpu"), Kind.FLAG),
}
MEASURING_METHODS: dict[str, Kind] = {
    **dict.fromkeys(("dim", "ndimension", "numel", "nelement", "size"), Kind.SIZE),
    **dict.fromkeys(("is_floating_point", "is_complex"), Kind.FLAG),
}
CONVERTERS: frozenset[str] = frozenset(
    {"torch.tensor", "torch.as_tensor", "torch.asarray", "torch.from_numpy"}
)
_FACTORIES: frozenset[str] = CONVERTERS | {
    f"torch.{name}"
    for name in ("arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "zeros")
}
TENSOR_CLASSES: frozenset[str] = frozenset({"torch.Tensor", "torch._tensor.Tensor"})


@functools.lru_cache(maxsize=1024)
def is_torch_operation(name: str) -> bool:
    module, _, function = name.rpartition(".")
    if module == "torch" and not isinstance(vars(torch).get(function), type):  # aten has Size and device too
        return hasattr(torch.ops.aten, function)
    return module == "torch.nn.functional"


def is_in_every_torch(name: str) -> bool:
    """Whether `import torch` is enough for this name to exist."""
    return name.startswith("torch.") and name[6:] in vars(torch)


def is_torch_dtype(name: str) -> bool:
    return name.startswith("torch.") and isinstance(vars(torch).get(name[6:]), torch.dtype)


def tested_for_tensor(node: ast.AST, names: Names) -> ast.expr | None:
    """The `x` of `isinstance(x, Tensor)`, `torch.is_tensor(x)` or `is_tensor_like(x)`."""
    match node:
        case ast.Call(callee, [subject, kind], []) if names.resolve(callee) == "builtins.isinstance":
            return subject if names.resolve(kind) in TENSOR_CLASSES else None
        case ast.Call(callee, [subject], []):
            return (
                subject if names.resolve(callee) in ("torch.is_tensor", "tensorlike.is_tensor_like") else None
            )
    return None


def weaker(first: Kind, second: Kind) -> Kind:
    """What can still be said of a value that is of either kind."""
    if first in TENSORS and second in TENSORS:
        return max(first, second, key=TENSORS.index)
    return first if first is second else Kind.UNKNOWN


@dataclasses.dataclass(frozen=True)
class Facts:
    """What holds at one point of a function. Keys are names and dotted names."""

    names: Names
    hints: dict[str, Kind]  # from the way in which the whole function uses a name
    producers: frozenset[str]  # what returns a tensor when called
    kinds: dict[str, Kind]
    bound: frozenset[str]  # what surely has a value

    def kind(self, node: ast.expr) -> Kind:
        path = path_of(node)
        kind = self.kinds.get(path, Kind.UNKNOWN)
        kind = self._derived(node) if kind is Kind.UNKNOWN else kind
        return self.hints.get(path, kind) if kind is Kind.UNKNOWN else kind

    def _derived(self, node: ast.expr) -> Kind:
        match node:
            case ast.Attribute(owner, name):
                return _of_attribute(self.kind(owner), name)
            case ast.Subscript(owner, index):
                kind = self.kind(owner)
                if kind is Kind.SHAPE:
                    return kind if isinstance(index, ast.Slice) else Kind.SIZE
                return Kind.USED if kind in (*TENSORS, Kind.HOLDER) else Kind.UNKNOWN
            case ast.BinOp(left, _, right):
                kinds = {self.kind(left), self.kind(right)}
                groups = {TENSORS: Kind.USED, (Kind.SHAPE,): Kind.SHAPE, NUMBERS: Kind.NUMBER}
                return next((groups[group] for group in groups if kinds & set(group)), Kind.UNKNOWN)
            case ast.IfExp(_, body, orelse):
                return weaker(self.kind(body), self.kind(orelse))
            case ast.Call():
                return self._of_call(node)
        return Kind.UNKNOWN

    def _of_call(self, call: ast.Call) -> Kind:
        name = self.names.resolve(call.func)
        first = self.kind(call.args[0]) if call.args else Kind.UNKNOWN
        if name in _FACTORIES or name == "tensorlike.assert_is_tensor_like":
            return Kind.PROVED
        if name.startswith("numpy."):
            return Kind.OTHER
        if name.startswith("tensorlike.assert_"):
            return first
        if name == "builtins.len":
            is_rank = first is Kind.SHAPE and shape_owner(call.args[0]) is not None
            return Kind.SIZE if is_rank or first in SURE else Kind.UNKNOWN
        if name in ("builtins.tuple", "torch.Size") and first is Kind.SHAPE:
            return first
        if name == "builtins.int" and first is Kind.SIZE:
            return first
        if is_torch_operation(name):
            return MEASURING_METHODS.get(name.rpartition(".")[2], Kind.USED)
        if path_of(call.func) in self.producers:
            return Kind.USED
        callee = call.func
        if not isinstance(callee, ast.Attribute):
            return Kind.UNKNOWN
        owner, method = self.kind(callee.value), callee.attr
        if owner in TENSORS:
            if method == "size" and not call.args and not call.keywords:
                return Kind.SHAPE
            return (
                Kind.OTHER
                if method in ("numpy", "tolist", "item")
                else MEASURING_METHODS.get(method, Kind.USED)
            )
        return Kind.USED if owner is Kind.HOLDER and method in ("get", "pop") else Kind.UNKNOWN


def _of_attribute(owner: Kind, name: str) -> Kind:
    if owner in TENSORS:
        return MEASURING_ATTRIBUTES.get(
            name, Kind.USED if name in ("T", "mT", "data", "grad") else Kind.UNKNOWN
        )
    if owner is Kind.HOLDER and not hasattr(torch.Tensor, name):
        return Kind.USED
    inner = {(Kind.DEVICE, "type"): Kind.DEVICE, (Kind.DTYPE, "is_floating_point"): Kind.FLAG}
    return inner.get((owner, name), Kind.UNKNOWN)


def shape_owner(node: ast.expr) -> ast.expr | None:
    """The `x` of `x.shape` or `x.size()`."""
    match node:
        case ast.Attribute(owner, "shape") | ast.Call(ast.Attribute(owner, "size"), [], []):
            return owner
    return None


def rank_owner(node: ast.expr) -> ast.expr | None:
    """The `x` of `x.ndim` or `x.dim()`."""
    match node:
        case ast.Attribute(owner, "ndim") | ast.Call(ast.Attribute(owner, "dim" | "ndimension"), [], []):
            return owner
    return None
