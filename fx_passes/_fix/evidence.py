"""What a function's annotations, its class and its use of each name say about which are tensors."""

import ast
import collections
import re
from collections.abc import Iterable, Iterator

import torch

from fx_passes._fix.constructors import always_set, constructor_of
from fx_passes._fix.kinds import CONVERTERS, MEASURING_METHODS, ExprKind, FlowFacts
from fx_passes._fix.names import TENSOR_CLASSES, NameTable, is_torch_dtype, is_torch_operation
from fx_passes._fix.syntax import DEFINED_HERE, Function, items_of, own_nodes, parameters, path_of

# Arrays, data frames and spaces have `shape` and `dtype` too, but none of these.
_ONLY_ON_TENSORS: re.Pattern[str] = re.compile(
    r"contiguous|detach|dim|gather|is_(complex|cuda|floating_point)|masked_fill|ndimension|nelement|numel"
    r"|new_\w+|permute|requires_grad|softmax|unsqueeze|(expand|type|view)_as"
)
_SUBCLASS: re.Pattern[str] = re.compile(r"torch\.(nn\.(parameter\.)?(Parameter|Buffer)|[A-Z][a-z]+Tensor)")


def alternatives(annotation: ast.expr, names: NameTable) -> list[ast.expr]:
    """The members of a union, or else the one type, without quotes and shape annotations."""
    match annotation:
        case ast.Constant(str(text)):
            try:
                return alternatives(ast.parse(text.strip(), mode="eval").body, names)
            except SyntaxError:
                return [annotation]
        case ast.BinOp(left, ast.BitOr(), right):
            return alternatives(left, names) + alternatives(right, names)
        case ast.Subscript(generic, index):
            module, _, name = names.resolve(generic).rpartition(".")
            parts = index.elts if isinstance(index, ast.Tuple) else [index]
            if module == "jaxtyping" or name in ("Annotated", "Final"):
                parts = parts[:1]
            elif name == "Optional":
                parts = [*parts, ast.Constant(None)]
            elif name != "Union":
                return [annotation]
            return [member for part in parts for member in alternatives(part, names)]
    return [annotation]


def is_tensor_subclass(node: ast.expr, names: NameTable) -> bool:
    return _SUBCLASS.fullmatch(names.resolve(node)) is not None


def declared_kind(annotation: ast.expr, names: NameTable) -> ExprKind:
    members = [member for member in alternatives(annotation, names) if ast.unparse(member) != "None"]
    kinds = {_kind_of_type(member, names) for member in members}
    return kinds.pop() if len(kinds) == 1 else ExprKind.OTHER


def _kind_of_type(node: ast.expr, names: NameTable) -> ExprKind:
    name = names.resolve(node)
    if name in TENSOR_CLASSES or is_tensor_subclass(node, names):
        return ExprKind.DECLARED
    parts = ast.walk(node) if isinstance(node, ast.Subscript) else ()
    if name.startswith("tensordict.") or any(names.resolve(part) in TENSOR_CLASSES for part in parts):
        return ExprKind.HOLDER
    return ExprKind.UNKNOWN if name in ("typing.Any", "builtins.object") else ExprKind.OTHER


class SourceScope:
    """A function, or the top level of a module."""

    def __init__(
        self, node: ast.Module | Function, names: NameTable, owner: ast.ClassDef | None, module: ast.Module
    ) -> None:
        self.node = node
        self.names = names
        self.nodes: list[ast.AST] = list(own_nodes(node))
        given = [] if isinstance(node, ast.Module) else parameters(node)
        self.parameters: dict[str, ast.expr | None] = {each.arg: each.annotation for each in given}
        self.top: list[ast.stmt] = module.body
        is_method = bool(given) and given[0].arg == "self"
        self._lineage: list[ast.ClassDef] = self._with_bases(owner) if owner and is_method else []
        constructors = filter(None, map(constructor_of, self._lineage))
        self._setup: list[ast.AST] = [part for each in constructors for part in own_nodes(each)]
        self.annotations: dict[str, ast.expr] = dict(self._annotations())

    def facts_at_entry(self) -> FlowFacts:
        annotated = {path: declared_kind(written, self.names) for path, written in self.annotations.items()}
        lambdas = (part for node in self.nodes if isinstance(node, ast.Lambda) for part in ast.walk(node))
        bound = _parameter_names(self.nodes) - _parameter_names(lambdas)
        bound |= always_set(self._lineage, getattr(self.node, "name", ""), self.top)
        return FlowFacts(self.names, self._hints(), self._producers(), annotated, frozenset(bound))

    def _class_named(self, node: ast.expr) -> ast.ClassDef | None:
        name = self.names.resolve(node)
        classes = (each for each in self.top if isinstance(each, ast.ClassDef))
        return next((each for each in classes if DEFINED_HERE + each.name == name), None)

    def _with_bases(self, owner: ast.ClassDef) -> list[ast.ClassDef]:
        bases = [base for base in map(self._class_named, owner.bases) if base and base.lineno < owner.lineno]
        return [*(member for base in bases for member in self._with_bases(base)), owner]

    def _annotations(self) -> Iterator[tuple[str, ast.expr]]:
        for member in self._lineage:
            yield from _fields(member, "self")
        for name, annotation in self.parameters.items():
            if annotation is not None:
                yield name, annotation
                record = self._class_named(alternatives(annotation, self.names)[0])
                for member in self._with_bases(record) if record else ():
                    yield from _fields(member, name)
        for node in self.nodes:
            if isinstance(node, ast.AnnAssign) and path_of(node.target):
                yield path_of(node.target), node.annotation

    def _is_forward(self) -> bool:
        return getattr(self.node, "name", "") == "forward" and any(member.bases for member in self._lineage)

    def _producers(self) -> frozenset[str]:
        """The functions here that are annotated to return a tensor, and the submodules."""
        definitions = {
            prefix + node.name: node.returns
            for prefix, body in [("", self.top), *(("self.", member.body) for member in self._lineage)]
            for node in body
            if isinstance(node, ast.FunctionDef)
        }
        called = {path_of(node.func) for node in self.nodes if isinstance(node, ast.Call)}
        submodules = {path for path in called - definitions.keys() if re.fullmatch(r"self\.\w+", path)}
        annotated = {
            path
            for path, returns in definitions.items()
            if path in called and returns and declared_kind(returns, self.names) is ExprKind.DECLARED
        }
        return frozenset(annotated | (submodules if self._is_forward() else self._layers()))

    def _layers(self) -> set[str]:
        built = _built(self._setup)
        return {path for path, maker in built if self.names.resolve(maker).startswith("torch.nn.")}

    def _hints(self) -> dict[str, ExprKind]:
        resolve = self.names.resolve
        attributes: dict[str, set[str]] = collections.defaultdict(set)
        inputs = self.parameters.keys() - {"self"} if self._is_forward() else set()
        tensors = inputs | set(_stored_tensors(self._setup, self.names))
        arrays, others, layers = {"", "self"}, set[str](), self._layers()
        for node in self.nodes:
            match node:
                case ast.Attribute(owner, name):
                    attributes[path_of(owner)].add(name)
                case ast.Call(ast.Attribute(x, name), [_]) if name in MEASURING_METHODS and not resolve(x):
                    tensors.add(path_of(x))
                case ast.Call(callee, arguments):
                    name = resolve(callee)
                    if name in CONVERTERS or name.startswith("numpy."):
                        arrays.update(map(path_of, arguments))
                    elif is_torch_operation(name) or path_of(callee) in layers:
                        tensors.update(path_of(part) for each in arguments for part in items_of(each))
                case ast.Compare(ast.Attribute(owner, "dtype"), _, [other]):
                    if any(is_torch_dtype(resolve(part)) for part in ast.walk(other)):
                        tensors.add(path_of(owner))
        for path, used in attributes.items():
            if not all(hasattr(torch.Tensor, name) for name in used):
                others.add(path)
            elif any(map(_ONLY_ON_TENSORS.fullmatch, used)):
                tensors.add(path)
        hinted = (tensors - arrays - others) | (inputs & others)
        return {path: ExprKind.HOLDER if path in others else ExprKind.USED for path in hinted}


def _parameter_names(nodes: Iterable[ast.AST]) -> set[str]:
    return {node.arg for node in nodes if isinstance(node, ast.arg)}


def _fields(owner: ast.ClassDef, instance: str) -> Iterator[tuple[str, ast.expr]]:
    """The annotated attributes of a class, as those of the variable `instance`."""
    constructor = constructor_of(owner)
    given = {each.arg: each.annotation for each in parameters(constructor)} if constructor else {}
    for node in constructor.body if constructor else ():
        match node:
            case ast.Assign([ast.Attribute(ast.Name("self"), name)], ast.Name(source)):
                if (annotation := given.get(source)) is not None:
                    yield f"{instance}.{name}", annotation
            case ast.AnnAssign(ast.Attribute(ast.Name("self"), name), written):
                yield f"{instance}.{name}", written
    for node in owner.body:
        if isinstance(node, ast.AnnAssign):
            yield f"{instance}.{path_of(node.target)}", node.annotation


def _built(setup: list[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    """Each attribute that the constructors get from a call, with what they call."""
    for node in setup:
        match node:
            case ast.Assign([target], ast.Call(maker)) | ast.AnnAssign(target, value=ast.Call(func=maker)):
                if path_of(target).startswith("self."):
                    yield path_of(target), maker


def _stored_tensors(setup: list[ast.AST], names: NameTable) -> Iterator[str]:
    for path, maker in _built(setup):
        if is_tensor_subclass(maker, names) or is_torch_operation(names.resolve(maker)):
            yield path
    for node in setup:
        match node:
            case ast.Call(ast.Attribute(_, "register_buffer"), [ast.Constant(str(name)), *_]):
                yield f"self.{name}"
