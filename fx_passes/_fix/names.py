"""What the names in a source file refer to, so that aliases are followed and shadowed names are not."""

import ast
import builtins
import functools
from collections.abc import Iterator

import torch

from fx_passes._fix.syntax import Function, bindings, is_deletion, own_nodes, parameters, path_of

TENSOR_CLASSES: frozenset[str] = frozenset({"torch.Tensor", "torch._tensor.Tensor"})


@functools.lru_cache(maxsize=1024)
def is_torch_operation(name: str) -> bool:
    module, _, function = name.rpartition(".")
    if module == "torch" and not isinstance(vars(torch).get(function), type):  # aten has Size and device too
        return hasattr(torch.ops.aten, function)
    return module == "torch.nn.functional"


def is_torch_dtype(name: str) -> bool:
    return name.startswith("torch.") and isinstance(vars(torch).get(name[6:]), torch.dtype)


class NameTable:
    """The names that a module or a function can see."""

    def __init__(self, scope: ast.Module | Function, outer: "NameTable | None" = None) -> None:
        self._outer = outer
        self.own: dict[str, str] = {}
        nodes = list(own_nodes(scope))
        self._scope = scope
        assignments = (node for node in nodes if isinstance(node, ast.Assign))
        copies: dict[ast.AST, ast.expr] = {each.targets[0]: each.value for each in assignments}
        for node in nodes:
            for name, meaning in bindings(node):
                meaning = "=" + path_of(copies[node]) if node in copies else meaning
                self.own[name] = meaning if self.own.get(name, meaning) == meaning else ""
        aliases = {name: meaning[1:] for name, meaning in self.own.items() if meaning.startswith("=")}
        self.own.update(dict.fromkeys(aliases, ""))
        self.own.update({name: self.meaning(path) for name, path in aliases.items()})

    def forget_starred(self, module: ast.Module, sources: list[ast.Module]) -> None:
        """Gives up the meaning of each name that a star import may give another."""
        for source in sources:
            theirs = NameTable(source).own
            self.own.update({name: "" for name in theirs if self.meaning(name) not in ("", theirs[name])})
        for index, node in enumerate([] if sources else module.body):
            match node:
                case ast.ImportFrom(library, [ast.alias("*")]) if not f"{library}.".startswith("torch."):
                    earlier = (each for each in module.body[:index] if isinstance(each, ast.ImportFrom))
                    self.own.update({name: "" for each in earlier for name, _ in bindings(each)})

    @functools.cached_property
    def _deleted(self) -> set[str]:
        nodes = (node for node in ast.walk(self._scope) if is_deletion(node))
        return {name for node in nodes for name, _ in bindings(node)}

    def _bound_before_a_call(self, inner: "ast.Module | Function") -> set[str]:
        """What surely has a value by the time that the function `inner` can first be called."""
        scope, line = self._scope, getattr(inner, "lineno", 0)
        names = set() if isinstance(scope, ast.Module) else {each.arg for each in parameters(scope)}
        for statement in scope.body:
            if (statement.end_lineno or 0) >= line and _may_call(statement):
                break
            names.update(_bound_outright(statement))
        return names - self._deleted

    def meaning(self, path: str) -> str:
        """The full name, such as `torch.Tensor` for `th.Tensor` or `builtins.len`; empty if unsure."""
        name, dot, rest = path.partition(".")
        if name in self.own:
            return self.own[name] and self.own[name] + dot + rest
        if self._outer is not None:
            return self._outer.meaning(path)
        return f"builtins.{path}" if hasattr(builtins, name) else ""

    def resolve(self, node: ast.AST) -> str:
        return self.meaning(path_of(node))

    def is_inherited(self, name: str) -> bool:
        """Whether `name` surely exists, and comes from further out."""
        if name in self.own:
            return False
        if (outer := self._outer) is None:
            return hasattr(builtins, name)
        return name in outer._bound_before_a_call(self._scope) or outer.is_inherited(name)


def _bound_outright(statement: ast.stmt) -> Iterator[str]:
    """Not what only a branch, a loop or a comprehension binds, nor a bare annotation."""
    match statement:
        case ast.Assign(targets):
            yield from (name for target in targets for part in ast.walk(target) for name, _ in bindings(part))
        case ast.AnnAssign(ast.Name(name), _, ast.expr()):
            yield name
        case _:
            yield from (name for name, _ in bindings(statement))


def _may_call(statement: ast.stmt) -> bool:
    """Whether running this may run a function that was defined before. An import may, through a cycle."""
    if isinstance(statement, (ast.FunctionDef, ast.AsyncFunctionDef)):
        marks = {path_of(each) for each in statement.decorator_list}
        is_plain = marks <= {"staticmethod", "classmethod", "property"}
        return not is_plain or any(isinstance(node, ast.Call) for node in ast.walk(statement.args))
    if isinstance(statement, ast.ClassDef):
        return bool(statement.decorator_list or statement.keywords) or any(map(_may_call, statement.body))
    return any(isinstance(node, (ast.Call, ast.Import, ast.ImportFrom)) for node in ast.walk(statement))
