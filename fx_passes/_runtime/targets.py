"""The node targets, other than guards, that `trace` adds. Saved modules name them."""

import importlib
from collections.abc import Iterable

from torch.fx import Proxy

from tensorlike._internal import NodeTarget, recorded, stored_in


@stored_in("fx_passes._runtime")
@NodeTarget(has_effect=True)
def keep(result: object) -> None:
    """Does nothing. Dead-code elimination spares it, and so the in-place or random operation that it uses."""
    if isinstance(result, Proxy):
        recorded(keep, (result,))


@stored_in("fx_passes._runtime")
@NodeTarget()
def numpy_number(name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """What a function of NumPy makes of some numbers."""
    if call := recorded(numpy_number, (name, args, kwargs), proxies_only=True):
        return call.result
    return getattr(importlib.import_module("numpy"), name)(*args, **kwargs)


@stored_in("fx_passes._runtime")
@NodeTarget()
def columns(rows: Iterable[Iterable[object]], strict: bool = False) -> tuple[tuple[object, ...], ...]:
    """`zip(*rows)`, for a number of rows that differs between calls."""
    if call := recorded(columns, (rows, strict), proxies_only=True):
        return call.result
    return tuple(zip(*rows, strict=strict))


@stored_in("fx_passes._runtime")
@NodeTarget(has_effect=True)
def draw(library: str, name: str, /, *args: object, **kwargs: object) -> object:
    """Calls a function of `random` or of `numpy.random`, which draws from that library's shared generator."""
    if call := recorded(draw, (library, name, *args), kwargs=kwargs, proxies_only=True):
        return call.result
    return getattr(importlib.import_module(library), name)(*args, **kwargs)
