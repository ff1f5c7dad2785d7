"""Which attributes an object surely has when one of its methods runs, so that a message may read them."""

import ast
import functools
from collections.abc import Iterable

from fx_passes._fix.syntax import arguments_of, method_name, path_of


def constructor_of(owner: ast.ClassDef) -> ast.FunctionDef | None:
    methods = (node for node in owner.body if isinstance(node, ast.FunctionDef))
    return next((method for method in methods if method.name == "__init__"), None)


def always_set(lineage: list[ast.ClassDef], method: str, module: list[ast.stmt]) -> set[str]:
    """The attributes that the constructors set before they hand `self` on. `lineage` has the bases first."""
    if not lineage or (method.startswith("__") and method != "__call__"):
        return set()
    names = {member.name for member in lineage}
    classes = [node for node in module if isinstance(node, ast.ClassDef)]
    for other in classes:
        names.update([other.name] if names.intersection(map(path_of, other.bases)) else [])
    family = [member for member in classes if member.name in names]
    methods = {node.name for member in family for node in member.body if isinstance(node, ast.FunctionDef)}
    constructors = {member: constructor_of(member) for member in family}
    bases = {path_of(base).rpartition(".")[2] for member in lineage for base in member.bases}
    # A library's constructor may call any method but `forward`.
    calls_back = method != "forward" and not bases <= names | {"Module", "ABC", "object"}
    found: set[str] = set()
    for member in lineage:
        heirs = [constructors[other] for other in family if member.name in map(path_of, other.bases)]
        if not all("__init__" in map(method_name, ast.walk(heir)) for heir in heirs if heir):
            continue  # an heir's constructor may skip this one
        constructor = constructors.get(member)
        for statement in constructor.body if constructor else ():
            if any(_hands_on(node, methods, calls_back) for node in ast.walk(statement)):
                return found - _unsteady(tuple(family), frozenset(methods))
            if isinstance(statement, (ast.Assign, ast.AnnAssign)) and statement.value is not None:
                stored = _paths_in(ast.walk(statement), ast.Store)
                found.update(path for path in stored if path.startswith("self."))
    return found - _unsteady(tuple(family), frozenset(methods))


def _hands_on(node: ast.AST, methods: set[str], calls_back: bool) -> bool:
    if not isinstance(node, ast.Call):
        return isinstance(node, ast.Return)
    if method_name(node) == "__init__" or path_of(node.func) == "super":
        return calls_back
    used = map(path_of, [node.func, *arguments_of(node)])
    return any(path == "self" or (path.startswith("self.") and path[5:] in methods) for path in used)


def _paths_in(nodes: Iterable[ast.AST], context: type[ast.expr_context]) -> set[str]:
    return {path_of(node) for node in nodes if isinstance(getattr(node, "ctx", None), context)}


@functools.lru_cache(maxsize=8)  # each method of a class asks
def _unsteady(family: tuple[ast.ClassDef, ...], methods: frozenset[str]) -> set[str]:
    """The properties, and what is deleted or may be left out of a copy."""
    nodes = [node for member in family for node in ast.walk(member)]
    spelled = {node.value for node in nodes if isinstance(node, ast.Constant) and "__getstate__" in methods}
    return _paths_in(nodes, ast.Del) | {f"self.{name!s}" for name in [*methods, *spelled]}
