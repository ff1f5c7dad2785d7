"""Puts a decorator on each definition of a module whose annotations may hold a Spec."""

import ast
import builtins
import re
import typing
from collections.abc import Iterable

from tensorlike._base.stored import stored_in
from tensorlike._hook import decorators
from tensorlike._hook.importing import ImportHook, add_import, placed

_ALIAS = "__tensorlike__"
_LEAVE_ALONE = ("checked", "no_type_check", "overload")
# A function inside another is defined anew on each call, so it is spared if it has only these words.
_PLAIN_WORDS: frozenset[str] = frozenset(
    [*vars(builtins), *typing.__all__, "torch", "Tensor", "nn", "Module"]
)


@stored_in("tensorlike")
def install_import_hook(packages: str | Iterable[str]) -> ImportHook:
    """Applies `@checked` to every function, method and dataclass with a Spec in a package, or in several.

    Call it before they are imported. The result has `uninstall()`, and is a context manager. An annotation
    that `@checked` would refuse gets a warning instead, and `@typing.no_type_check` exempts a definition.

    >>> with tl.install_import_hook("agents"):
    ...     pass  # import agents
    """
    return ImportHook(packages, _decorate)


def _decorate(tree: ast.Module, file: str) -> bool:
    if not _decorate_inside(tree, is_local=False):
        return False
    add_import(tree, decorators.__name__, _ALIAS)
    call = placed(f"{_ALIAS}.release_those_without_specs(__name__)", tree.body[-1])
    tree.body.append(ast.copy_location(ast.Expr(call), call))
    return True


def _decorate_inside(parent: ast.AST, is_local: bool) -> int:
    """Returns the number of decorators that it has added."""
    count = 0
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.expr):
            continue
        if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            count += _decorate_inside(node, is_local)
            continue
        names = {ast.unparse(decorator).rpartition(".")[2] for decorator in node.decorator_list}
        if "no_type_check" in names or ("checked" in names and isinstance(node, ast.ClassDef)):
            continue
        count += _decorate_inside(node, is_local or not isinstance(node, ast.ClassDef))
        words = {word for each in _annotations(node) for word in re.findall(r"\w+", ast.unparse(each))}
        if not names.isdisjoint(_LEAVE_ALONE) or words <= (_PLAIN_WORDS if is_local else {"None"}):
            continue
        count += 1
        if isinstance(node, ast.ClassDef):  # above `@dataclass`, which makes the constructor
            first = node.decorator_list[0] if node.decorator_list else node
            node.decorator_list.insert(0, placed(f"{_ALIAS}.hooked_class", first))
        else:
            node.decorator_list.append(placed(f"{_ALIAS}.hooked_function", node))
    return count


def _annotations(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> list[ast.expr]:
    if isinstance(node, ast.ClassDef):
        return [field.annotation for field in node.body if isinstance(field, ast.AnnAssign)]
    written = [each.annotation for each in ast.iter_child_nodes(node.args) if isinstance(each, ast.arg)]
    return [annotation for annotation in (*written, node.returns) if annotation is not None]
