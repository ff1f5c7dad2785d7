"""Reads in the source whether the running line computes an argument for a guard."""

import ast
from types import FrameType, FunctionType, ModuleType

from torch.fx import Proxy

from tensorlike._base.bytecode import assigned_names
from tensorlike._base.sites import Site, author_of, is_ours, is_torchs
from tensorlike._base.targets import NodeTarget

_TRACEABLE: tuple[type[ast.AST], ...] = (
    *(ast.Name, ast.Attribute, ast.Constant, ast.Subscript, ast.Slice, ast.Tuple, ast.keyword, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.USub, ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE),
)


def is_guarded_graph(frame: FrameType) -> bool:
    """Whether the frame runs code that FX generated for a graph with guards, as it does to unpickle one."""
    return author_of(frame.f_code.co_filename) == "graph" and any(
        isinstance(value, FunctionType) and NodeTarget.of(value).is_guard
        for value in frame.f_globals.values()
    )


def serves_a_guard(frame: FrameType, name: str, *, is_data: bool) -> bool:
    """Whether the answer to the question `name` goes to a guard, here or as the result of a helper.

    Data that leaves torch, as an array or a list, counts in the guarded value too.
    """
    is_implicit, may_be_kept = name.startswith("__"), True
    current: FrameType | None = frame
    while current is not None and not is_torchs(current.f_code.co_filename):
        for each in _guard_arguments(current, current.f_lineno, is_data):
            is_computed = any(isinstance(node, (ast.Call, ast.Compare)) for node in ast.walk(each))
            if name == "__bool__" or _mentions(each, name) or (is_implicit and is_computed):
                return True
        if may_be_kept and _is_kept_for_a_guard(current, is_data):
            return True
        # A function that works on traced values is part of the model, whatever becomes of its result.
        may_be_kept = may_be_kept and not any(isinstance(each, Proxy) for each in current.f_locals.values())
        name, current = current.f_code.co_name, current.f_back
        is_implicit = name.startswith("<")  # a comprehension or a lambda
    return False


def _guard_arguments(frame: FrameType, line: int, with_subject: bool = False) -> list[ast.expr]:
    """The conditions and bounds of the guards on a line of the running function. They serve nothing else."""
    file = frame.f_code.co_filename
    found: list[ast.expr] = []
    for call in () if is_ours(file) else Site(file, line).calls():
        guard = _named(call.func, frame)
        if isinstance(guard, FunctionType) and _is_guard(guard):
            named = [word.value for word in call.keywords if word.arg not in ("message", "error")]
            rest = call.args if with_subject else call.args[1:]
            found += (call.args[:1] if guard.__name__ == "check" else rest) + named
    return [each for each in found if each.lineno <= line <= (each.end_lineno or 0)]


def _is_kept_for_a_guard(frame: FrameType, with_subject: bool) -> bool:
    """Whether the running line assigns a variable that a later line gives a guard as condition or bound."""
    names = assigned_names(frame)
    later = {line for _, _, line in frame.f_code.co_lines() if names and line and line > frame.f_lineno}
    arguments = (each for line in later for each in _guard_arguments(frame, line, with_subject))
    nodes = (node for each in arguments for node in ast.walk(each))
    return any(isinstance(node, ast.Name) and node.id in names for node in nodes)


def _is_guard(function: FunctionType) -> bool:
    return hasattr(function, "__prepare_scriptable__") and is_ours(function.__code__.co_filename)


def _named(expression: ast.expr, frame: FrameType) -> object:
    """What a name, or a path through modules, stands for."""
    if isinstance(expression, ast.Attribute):
        owner = _named(expression.value, frame)
        return vars(owner).get(expression.attr) if isinstance(owner, ModuleType) else None
    name = expression.id if isinstance(expression, ast.Name) else ""
    return frame.f_locals.get(name, frame.f_globals.get(name))


def _mentions(expression: ast.expr, name: str) -> bool:
    """Whether it holds the attribute `name`, or for `__float__` and the like, the builtin."""
    words = (getattr(node, "attr", getattr(node, "id", "")) for node in ast.walk(expression))
    return name.strip("_") in words


def takes_a_proxy(frame: FrameType, name: str) -> bool:
    """Whether the running line reads `name` for a guard, in syntax that works on a Proxy as on a number."""
    arguments = [each for each in _guard_arguments(frame, frame.f_lineno) if _mentions(each, name)]
    return bool(arguments) and all(
        isinstance(node, _TRACEABLE)
        or (isinstance(node, ast.Compare) and len(node.ops) == 1)
        or (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute))
        for each in arguments
        for node in ast.walk(each)
    )
