"""`@checked` on a class: the methods that it defines or inherits are checked if they have Specs."""

import functools
import inspect
from types import FunctionType
from typing import Any

from tensorlike._base.errors import SpecError
from tensorlike._base.signatures import annotations_of
from tensorlike._guards.annotations.namespaces import HintNamespace, Locals
from tensorlike._guards.annotations.reader import PatternReader
from tensorlike._guards.annotations.resolver import has_declared_fields
from tensorlike._guards.checked.decorated import checked_callable

# On a class whose methods are checked: the names of those that it holds as checked copies of a base's.
_COPIED = "_tensorlike_copied"
_WITHOUT_SPECS = ("builtins", "torch", "pydantic", "tensordict")


def check_methods(cls: type[object], locals_: Locals) -> bool:
    """Checks the methods in whose annotations the user wrote a Spec, and says whether there are any."""
    _refuse_hidden_overrides(cls)
    owners = {name: base for base in reversed(cls.__mro__) for name in vars(base)}
    found, copied = False, list(vars(cls).get(_COPIED, ()))
    for name, owner in owners.items():
        if owner is not cls and _package(owner) in _WITHOUT_SPECS:
            continue
        member = vars(owner)[name]
        visible = {**locals_, **vars(owner), owner.__name__: owner}
        is_foreign = _package(owner) != _package(cls)
        if name in annotations_of(owner) or not _has_specs(member, owner, visible, is_foreign):
            continue
        found = True
        if owner is not cls and _COPIED in vars(owner):
            continue
        replacement = checked_callable(member, visible)
        if replacement is not member:
            copied += [] if owner is cls else [name]
            setattr(cls, name, replacement)
            if isinstance(replacement, functools.cached_property):
                replacement.__set_name__(cls, name)
    setattr(cls, _COPIED, tuple(copied))
    return found


def _package(cls: type[object]) -> str:
    return cls.__module__.partition(".")[0]


def _has_specs(member: object, owner: type[object], locals_: Locals, is_foreign: bool) -> bool:
    def holds_specs(function: FunctionType) -> bool:
        reader = PatternReader(HintNamespace(function.__globals__, locals_, dict(vars(owner))), is_foreign)
        written = annotations_of(function).values()
        if not is_foreign:
            return reader.may_hold_specs(written, through_records=False)
        # Another package's names that do not resolve are not the user's to mend.
        return reader.has_written_spec(written)

    accessors: list[Any] = [member.fget, member.fset] if isinstance(member, property) else [member]
    functions = [getattr(f, "func", f) if type(f).__module__ == "functools" else f for f in accessors]
    return any(
        holds_specs(function)
        for function in (inspect.unwrap(getattr(f, "__func__", f)) for f in functions)
        # A generated `__init__` repeats the fields, whose values a converter may change.
        if isinstance(function, FunctionType) and not _is_generated(function, owner)
    )


def _is_generated(function: FunctionType, cls: type[object]) -> bool:
    file = function.__code__.co_filename
    home = function.__globals__.get("__name__", "").partition(".")[0]
    is_foreign = home in ("pydantic", "tensordict", "tensorlike") or home.startswith("namedtuple_")
    is_compiled = file == "<string>" or file.startswith("<attrs")
    return has_declared_fields(cls) and (is_foreign or (is_compiled and function.__name__.startswith("__")))


def _refuse_hidden_overrides(cls: type[object]) -> None:
    """A checked copy stands earlier in the order of bases than its original, and must not pass another."""
    for holder in cls.__mro__[1:]:
        for name in vars(holder).get(_COPIED, ()):
            original, due = _next_owner(holder, holder, name), _next_owner(cls, holder, name)
            if due is not original:
                raise SpecError(
                    f"in {cls.__name__}, the checked {holder.__name__}.{name} would hide "
                    f"{due.__name__}.{name}; put @checked on {original.__name__}, which defines it"
                )


def _next_owner(cls: type[object], after: type[object], name: str) -> type[object]:
    later = cls.__mro__[cls.__mro__.index(after) + 1 :]
    owners = (base for base in later if name in vars(base) and name not in vars(base).get(_COPIED, ()))
    return next(owners, after)
