"""Reads in the source whether the running line computes an argument for a guard."""

import ast
import os
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch.fx import Proxy

from tensorlike._base.bytecode import assigned_names
from tensorlike._base.origin import calls_at, is_ours
from tensorlike._nodes.targets import GUARD_TARGETS

_TORCH: str = os.path.dirname(torch.__file__) + os.sep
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


def asking_frame(frame: FrameType) -> FrameType:
    """The frame that called into torch."""
    while frame.f_code.co_filename.startswith(_TORCH) and frame.f_back is not None:
        frame = frame.f_back
    return frame


def serves_a_guard(frame: FrameType, name: str, *, is_data: bool) -> bool:
    """Whether the answer to the question `name` goes to a guard, here or as the result of a helper.

    Data that leaves torch, as an array or a list, counts in the guarded value too.
    """
    is_implicit, may_be_kept = name.startswith("__"), True
    current: FrameType | None = frame
    while current is not None and not current.f_code.co_filename.startswith(_TORCH):
        for each in guard_arguments(current, current.f_lineno, is_data):
            is_computed = any(isinstance(node, (ast.Call, ast.Compare)) for node in ast.walk(each))
            if name == "__bool__" or mentions(each, name) or (is_implicit and is_computed):
                return True
        if may_be_kept and is_kept_for_a_guard(current, is_data):
            return True
        # A function that works on traced values is part of the model, whatever becomes of its result.
        may_be_kept = may_be_kept and not any(isinstance(each, Proxy) for each in current.f_locals.values())
        name, current = current.f_code.co_name, current.f_back
        is_implicit = name.startswith("<")  # a comprehension or a lambda
    return False


def guard_arguments(frame: FrameType, line: int, with_subject: bool = False) -> list[ast.expr]:
    """The conditions and bounds of the guards on a line of the running function. They serve nothing else."""
    file = frame.f_code.co_filename
    found: list[ast.expr] = []
    for call in () if is_ours(file) else calls_at(file, line):
        guard = _named(call.func, frame)
        if hasattr(guard, "__prepare_scriptable__") and is_ours(guard.__code__.co_filename):
            named = [word.value for word in call.keywords if word.arg not in ("message", "error")]
            rest = call.args if with_subject else call.args[1:]
            found += (call.args[:1] if guard.__name__ == "check" else rest) + named
    return [each for each in found if each.lineno <= line <= (each.end_lineno or 0)]


def is_kept_for_a_guard(frame: FrameType, with_subject: bool) -> bool:
    """Whether the running line assigns a variable that a later line gives a guard as condition or bound."""
    names = assigned_names(frame)
    later = {line for _, _, line in frame.f_code.co_lines() if names and line and line > frame.f_lineno}
    arguments = (each for line in later for each in guard_arguments(frame, line, with_subject))
    nodes = (node for each in arguments for node in ast.walk(each))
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
