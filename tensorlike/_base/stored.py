"""Keeps the module path by which pickles and FX's code name a function or a class, wherever its file is."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Protocol, TypeVar, cast

_Stored = TypeVar("_Stored")


class Decorator(Protocol):
    def __call__(self, stored: _Stored, /) -> _Stored: ...


def stored_in(path: str) -> Decorator:
    """Makes a function or a class a member of the module at `path`, for saving and for loading.

    A path without a file becomes a module that exists only in `sys.modules`. Loading a file imports the
    package first, so importing the package must import whatever is stored under such a path.
    """
    if path not in sys.modules:
        package, _, name = path.rpartition(".")
        sys.modules[path] = vars(sys.modules[package])[name] = module_from_spec(ModuleSpec(path, None))

    def register(stored: _Stored) -> _Stored:
        stored.__module__ = path
        setattr(sys.modules[path], cast(type[object], stored).__name__, stored)
        return stored

    return register
