"""Spares compiled code from checking, on each call, that the code of this package is unchanged.

Dynamo leaves such a check for each function, class and global that it reads, which for one guard makes a
hundred. The checks of the level, of what the user's code reads, and of all else that can change stay.
"""

import functools
import importlib
import re
from types import FunctionType, ModuleType
from typing import Any

from tensorlike._base.sites import author_of
from tensorlike._base.torch_private import compile_time, dynamo_output

# Dynamo's own names for a module or a namespace.
_ALIAS: re.Pattern[str] = re.compile(r"__import_|__builtins_dict|_\d+_c\d")
# What it asks of any function that it reads.
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_TWIN = "_torchdynamo_inline"


@compile_time()
def trust_own_code() -> None:
    """Holds for the whole of the frame that dynamo is compiling."""
    output = dynamo_output()
    if all(getattr(hook, "func", None) is not _drop_checks for hook in output.cleanup_hooks):
        output.add_cleanup_hook(functools.partial(_drop_checks, output))


def _drop_checks(output: Any) -> None:
    only_ours = _names_that_only_we_use(output)
    identical = importlib.import_module("torch._dynamo.guards").GuardBuilder.ID_MATCH
    for check in list(output.guards):
        source = check.originating_source
        other = getattr(check.create_fn, "keywords", {}).get("source_b")
        if _is_trusted(source, output.global_scope, only_ours):
            output.guards.inner.discard(check)
        elif other is not None and all(_is_fixed(each, output.global_scope) for each in (source, other)):
            # That two names lead to one module or class is checked in Python, and which one it is in C++.
            output.guards.inner.discard(check)
            output.guards.inner.add(source.make_guard(identical))


def _names_that_only_we_use(output: Any) -> set[str]:
    """Dynamo knows an object by the first way that it came to it, so the user's reads may seem to be ours."""
    ours: set[str] = set()
    others: set[str] = set()
    for code in output.tracing_context.traced_code:
        if author_of(code.co_filename) == "tensorlike":
            ours.update(code.co_names)
        elif author_of(code.co_filename) != "torch" or "polyfills" not in code.co_filename:
            others.update(code.co_names)
    return ours - others


def _way_to(source: Any, globals_: dict[str, object]) -> tuple[str, list[object], list[object]]:
    """A check's first global, the values from there up to one that is no namespace, and all its steps."""
    steps: list[object] = []
    while hasattr(source, "base"):
        steps.insert(0, getattr(source, "member", getattr(source, "field", getattr(source, "index", None))))
        source = source.base
    root: str = getattr(source, "global_name", "")
    values = [globals_.get(root)]
    for step in steps:
        names = values[-1] if len(values) == 1 and _ALIAS.match(root) else None
        names = vars(values[-1]) if isinstance(values[-1], ModuleType) else names
        if not isinstance(names, dict) or not isinstance(step, str):
            break
        values.append(names.get(step))
    return root, values, steps


def _is_fixed(source: object, globals_: dict[str, object]) -> bool:
    _, values, steps = _way_to(source, globals_)
    return len(values) > len(steps) and isinstance(values[-1], (ModuleType, type))


def _is_trusted(source: object, globals_: dict[str, object], only_ours: set[str]) -> bool:
    root, values, steps = _way_to(source, globals_)
    first, value, further = values[0], values[-1], steps[len(values) - 1 :]
    if root.startswith("___unnamed_scope"):
        return isinstance(first, dict) and "_tuple_new" in first  # what a named tuple is made with
    if _is_ours(value) and any(step in _DEFAULTS for step in further[: 1 + (_TWIN in further)]):
        return True  # which function a global of the user's holds stays checked
    if not _ALIAS.match(root) or not (
        callable(value) or isinstance(value, (ModuleType, int, str, frozenset))
    ):
        return False
    if not steps:
        return _is_ours(first)
    steps_elsewhere = [step for step, owner in zip(steps, values[:-1], strict=False) if not _is_ours(owner)]
    steps_elsewhere += [] if _is_ours(value) else [step for step in further if step != "__code__"]
    return all(step in only_ours for step in steps_elsewhere)


def _is_ours(value: object) -> bool:
    """Whether it is a function, a class or a module of this package."""
    if isinstance(value, FunctionType):
        return author_of(value.__code__.co_filename) == "tensorlike"
    home = value.__module__ if isinstance(value, type) else isinstance(value, ModuleType) and value.__name__
    return str(home).partition(".")[0] == "tensorlike"
