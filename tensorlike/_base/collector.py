"""Pauses the cyclic garbage collector, for work that makes many objects and keeps them until it ends."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Collecting would find little, and each full pass walks all the imported libraries."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def uncollected(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`without_collections` for a function that dynamo may read."""

    @functools.wraps(function)
    def paused(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        with without_collections():
            return function(*args, **kwargs)

    return paused
