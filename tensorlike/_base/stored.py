"""Keeps the module path by which pickles and FX's code name a function or a class, wherever its file is."""

import functools
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Protocol, TypeVar, cast

_Stored = TypeVar("_Stored")


class Decorator(Protocol):
    def __call__(self, stored: _Stored, /) -> _Stored: ...


def stored_in(path: str) -> Decorator:
    """Makes a function or a class a member of the module at `path`, for saving and for loading.

    A path without a file becomes a module that exists only in `sys.modules`. Loading a file imports the
    package first, which must import whatever is stored under such a path, or else call `stored_by`.
    """
    module: ModuleType = _module_at(path)

    def register(stored: _Stored) -> _Stored:
        if isinstance(stored, type):  # so that `inspect` finds its source
            vars(module).setdefault("__file__", sys.modules[stored.__module__].__file__)
        stored.__module__ = path
        setattr(module, cast(type[object], stored).__name__, stored)
        return stored

    return register


def stored_by(source: str, *paths: str) -> None:
    """Has the module `source` imported once a file asks for something that it stores at one of the paths."""

    def member(path: str, name: str) -> object:
        if not name.startswith("__"):  # tools ask every module for such names
            import_module(source)
        if name not in vars(sys.modules[path]):
            raise AttributeError(f"module {path!r} has no attribute {name!r}")
        return vars(sys.modules[path])[name]

    for path in paths:
        vars(_module_at(path))["__getattr__"] = functools.partial(member, path)


def _module_at(path: str) -> ModuleType:
    if path not in sys.modules:
        package, _, name = path.rpartition(".")
        sys.modules[path] = vars(sys.modules[package])[name] = module_from_spec(ModuleSpec(path, None))
    return sys.modules[path]
