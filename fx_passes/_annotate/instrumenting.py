"""Makes each function of a module report its arguments and its result.

The reports are statements in the body, not a wrapper, so tracers and TorchScript meet the function as it is.
"""

import ast
from typing import TypeAlias

from fx_passes._annotate import watching
from tensorlike._internal import ImportHook, add_import, placed

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef

_ALIAS = "__tensorlike_watch__"
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def watch(packages: list[str]) -> ImportHook:
    """Has the modules of these packages instrumented as they are imported."""
    return ImportHook(packages, _instrument_module)


def _instrument_module(tree: ast.Module, file: str) -> bool:
    functions = functions_in(tree)
    for function in functions:
        _instrument(function, file)
    if functions:
        add_import(tree, watching.__name__, _ALIAS)
    return bool(functions)


def functions_in(tree: ast.Module) -> list[Function]:
    return [node for node in ast.walk(tree) if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))]


def parameters_of(function: Function) -> list[ast.arg]:
    taken = function.args
    return [*taken.posonlyargs, *taken.args, *filter(None, [taken.vararg]), *taken.kwonlyargs]


def _instrument(function: Function, file: str) -> None:
    own = _own_nodes(function)
    is_generator = any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in own)
    arguments = "".join(f"({each.arg!r}, {each.arg}), " for each in parameters_of(function))
    place = (file, function.lineno, function.name)
    # A generator need not run to its end, so its call counts at once.
    entry = placed(f"{_ALIAS}.enter({place!r}, ({arguments}), {is_generator})", function.body[0])
    if not is_generator:
        last = function.body[-1]
        ending = ast.Return(None, lineno=last.end_lineno or last.lineno, col_offset=0)
        function.body.append(ast.copy_location(ending, placed("None", ending)))
        for statement in [node for node in (*own, ending) if isinstance(node, ast.Return)]:
            leave = placed(f"{_ALIAS}.leave", statement)
            statement.value = ast.copy_location(
                ast.Call(leave, [statement.value or ast.Constant(None)], []), leave
            )
    function.body.insert(ast.get_docstring(function) is not None, ast.copy_location(ast.Expr(entry), entry))


def _own_nodes(function: Function) -> list[ast.AST]:
    found: list[ast.AST] = list(function.body)
    for node in found:
        found += [] if isinstance(node, _SCOPES) else ast.iter_child_nodes(node)
    return found
