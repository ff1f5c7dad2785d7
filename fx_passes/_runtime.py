"""The one node target, other than guards, that `trace` adds. Saved modules refer to it by this path."""

from typing import Any

from torch.fx import Proxy
from torch.fx.node import has_side_effect


@has_side_effect
def keep(result: object) -> None:
    """Does nothing. Dead-code elimination spares it, and so the in-place or random operation that it uses."""
    if isinstance(result, Proxy):
        tracer: Any = result.tracer
        tracer.create_proxy("call_function", keep, (result,), {})
