"""Shows each operation of a stock trace to a function, before the tracer records it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch.fx import Proxy
from torch.fx.node import Target

from tensorlike._proxies.stock_tracing import StockTrace, Watcher


@contextlib.contextmanager
def watching(trace: StockTrace, watch: Watcher) -> Iterator[None]:
    """`watch` gets a function, a method's name or a layer. No torch function mode sees `a - b` on Proxies."""
    tracer: Any = trace.tracer
    own, create = vars(tracer).get("create_proxy"), tracer.create_proxy
    record: Callable[..., Proxy] = create

    def create_proxy(
        kind: str,
        target: Target,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        *rest: object,
        **more: object,
    ) -> Proxy:
        if kind.startswith("call_"):
            watch(tracer.root.get_submodule(target) if kind == "call_module" else target, args, kwargs)
        return record(kind, target, args, kwargs, *rest, **more)

    tracer.create_proxy, trace.watch = create_proxy, watch
    try:
        yield
    finally:
        del tracer.create_proxy
        vars(tracer).update({} if own is None else {"create_proxy": own})
        trace.watch = None
