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
    had_its_own = "create_proxy" in vars(tracer)
    record: Callable[..., Proxy] = tracer.create_proxy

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
        tracer.create_proxy, trace.watch = record, None
        if not had_its_own:
            del tracer.create_proxy
