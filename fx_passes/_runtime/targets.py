"""The node targets, other than guards, that `trace` adds. Saved modules refer to them by this path."""

import importlib
from typing import Any

from torch.fx import Proxy
from torch.fx.node import has_side_effect, map_aggregate

from tensorlike._internal import stored_in


@stored_in("fx_passes._runtime")
@has_side_effect
def keep(result: object) -> None:
    """Does nothing. Dead-code elimination spares it, and so the in-place or random operation that it uses."""
    if isinstance(result, Proxy):
        tracer: Any = result.tracer
        tracer.create_proxy("call_function", keep, (result,), {})


@stored_in("fx_passes._runtime")
def numpy_number(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What a function of NumPy makes of some numbers."""
    parts: list[Any] = []
    map_aggregate((args, kwargs), parts.append)
    for part in parts:
        if isinstance(part, Proxy):
            tracer: Any = part.tracer
            return tracer.create_proxy("call_function", numpy_number, (name, args, kwargs), {})
    return getattr(importlib.import_module("numpy"), name)(*args, **kwargs)
