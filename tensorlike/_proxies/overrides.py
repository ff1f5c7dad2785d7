"""Overrides the special methods of a single Proxy, whatever class its tracer gave it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch.fx import Proxy

Method: TypeAlias = Callable[..., object]
_PURPOSE = "_tensorlike_purpose"


class Overrides:
    """Functions by the name of a special method. Each takes the Proxy, the inherited method, and the rest."""

    def __init__(self, purpose: str, methods: Mapping[str, Method]) -> None:
        self.purpose = purpose
        self.methods = methods

    def apply(self, proxy: Proxy) -> None:
        """Moves `proxy` to a subclass. If its latest overrides have the same purpose, these replace them."""
        cls = type(proxy)
        base: Any = cls.__bases__[0] if vars(cls).get(_PURPOSE) == self.purpose else cls
        proxy.__class__ = _subclass(base, self)


@functools.lru_cache(maxsize=256)
def _subclass(base: type[Proxy], overrides: Overrides) -> type[Proxy]:
    # `partialmethod` adds no frame, so a method can look at its caller's.
    methods = {
        name: functools.partialmethod(method, getattr(base, name, None))
        for name, method in overrides.methods.items()
    }
    # Defining `__eq__` would otherwise remove the hash.
    shared = {_PURPOSE: overrides.purpose, "__module__": base.__module__, "__hash__": base.__hash__}
    return type(base.__name__, (base,), {**shared, **methods})
