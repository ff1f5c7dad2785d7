"""Small questions about Python's syntax trees."""

import ast
from collections.abc import Iterator
from typing import TypeAlias

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
DEFINED_HERE = "<here>."
ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def path_of(node: ast.AST) -> str:
    """The text of a name or of a dotted name; empty for anything else."""
    if isinstance(node, ast.Attribute):
        owner = path_of(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Everything under `node`, except what is inside the functions and classes that it defines."""
    pending = list(ast.iter_child_nodes(node))
    while pending:
        child = pending.pop()
        yield child
        if not isinstance(child, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            pending.extend(ast.iter_child_nodes(child))


def parameters(function: Function) -> list[ast.arg]:
    """Without `*args` and `**kwargs`, whose annotations describe their items."""
    return [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]


def bindings(node: ast.AST) -> Iterator[tuple[str, str]]:
    """The names that this one node binds, each with the dotted name of what it gets, if that is known."""
    match node:
        case ast.Import(names=aliases):
            for alias in aliases:
                package = alias.name.partition(".")[0]
                yield (alias.asname, alias.name) if alias.asname else (package, package)
        case ast.ImportFrom(module=module, names=aliases, level=level):
            for alias in aliases:
                yield alias.asname or alias.name, f"{'.' * level}{module or ''}.{alias.name}"
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            yield name, DEFINED_HERE + name
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name) | ast.MatchMapping(rest=str(name)):
            yield name, ""
        case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)):
            yield name, ""


def is_deletion(node: ast.AST) -> bool:
    """Whether this is a target of `del`, or a handler, whose name Python deletes at its end."""
    return isinstance(getattr(node, "ctx", None), ast.Del) or isinstance(node, ast.ExceptHandler)


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(word.value for word in call.keywords)]


def method_name(node: ast.AST) -> str:
    """The `f` of `x.f(...)`; empty for anything else."""
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else ""


def callee_of(node: ast.expr) -> ast.expr:
    """The `f` of `f(...)`, and any other expression itself, as for a decorator or an exception."""
    return node.func if isinstance(node, ast.Call) else node


def items_of(node: ast.expr) -> list[ast.expr]:
    """The items of a tuple, list or set that is written out, or else the one expression."""
    return node.elts if isinstance(node, (ast.Tuple, ast.List, ast.Set)) else [node]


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
