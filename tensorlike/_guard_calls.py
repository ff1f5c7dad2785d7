"""Reads in the source whether the running line computes an argument for a guard."""

import ast
from types import FrameType, FunctionType, ModuleType
from typing import Any

from tensorlike._bytecode import assigned_names
from tensorlike._nodes import GUARD_TARGETS
from tensorlike._origin import calls_at, is_ours

# Syntax that works on a Proxy as it does on a number.
_TRACEABLE: tuple[type[ast.AST], ...] = (
    *(ast.Name, ast.Attribute, ast.Constant, ast.Subscript, ast.Slice, ast.Tuple, ast.keyword, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.USub, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)


def is_guarded_graph(frame: FrameType) -> bool:
    """Whether the frame runs code that FX generated for a graph with guards, as it does to unpickle one."""
    return frame.f_code.co_filename.startswith("<eval_with_key") and any(
        isinstance(value, FunctionType) and value in GUARD_TARGETS for value in frame.f_globals.values()
    )


def guard_arguments(frame: FrameType, line: int) -> list[ast.expr]:
    """The conditions and bounds of the guards on a line of the running function. They serve nothing else."""
    file = frame.f_code.co_filename
    found: list[ast.expr] = []
    for call in () if is_ours(file) else calls_at(file, line):
        guard = _named(call.func, frame)
        if hasattr(guard, "__prepare_scriptable__") and is_ours(guard.__code__.co_filename):
            named = [word.value for word in call.keywords if word.arg not in ("message", "error")]
            found += (call.args[:1] if guard.__name__ == "check" else call.args[1:]) + named
    return [each for each in found if each.lineno <= line <= (each.end_lineno or 0)]


def is_kept_for_a_guard(frame: FrameType) -> bool:
    """Whether the running line assigns a variable that a later line gives a guard as condition or bound."""
    names = assigned_names(frame)
    later = {line for _, _, line in frame.f_code.co_lines() if names and line and line > frame.f_lineno}
    nodes = (node for line in later for each in guard_arguments(frame, line) for node in ast.walk(each))
    return any(isinstance(node, ast.Name) and node.id in names for node in nodes)


def _named(expression: ast.expr, frame: FrameType) -> Any:
    """The function that a name, or a path through modules, stands for."""
    if isinstance(expression, ast.Name):
        found = {**frame.f_globals, **frame.f_locals}.get(expression.id)
    elif isinstance(expression, ast.Attribute) and isinstance(
        owner := _named(expression.value, frame), ModuleType
    ):
        found = vars(owner).get(expression.attr)
    else:
        return None
    return found if isinstance(found, (ModuleType, FunctionType)) else None


def mentions(expression: ast.expr, name: str) -> bool:
    """Whether it holds the attribute `name`, or for `__float__` and the like, the builtin."""
    return any(
        getattr(node, "attr", getattr(node, "id", "")) == name.strip("_") for node in ast.walk(expression)
    )


def takes_a_proxy(expression: ast.expr) -> bool:
    return all(
        isinstance(node, _TRACEABLE)
        or (isinstance(node, ast.Compare) and len(node.ops) == 1)
        or (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute))
        for node in ast.walk(expression)
    )
