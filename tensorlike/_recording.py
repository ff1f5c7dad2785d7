"""Finds out who is tracing, and hands a guard to them as a node."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.fx.proxy import Attribute, TracerBase

from tensorlike._level import detours
from tensorlike._origin import Origin
from tensorlike._source_lines import record_source_lines
from tensorlike._torch_private import has_no_node_yet, is_stock_tracing


class Recorder(Protocol):
    """A tracer, as guards see it."""

    @property
    def module_path(self) -> str:
        """The qualified name of the submodule that is running."""
        raise NotImplementedError

    def record(self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Adds a call of `target` to the graph, and returns what stands for its result."""


class ProxyRecorder(NamedTuple):
    """The stock tracer, or any other that hands out Proxies."""

    tracer: TracerBase

    @property
    def module_path(self) -> str:
        return str(getattr(getattr(self.tracer, "scope", None), "module_path", ""))

    def record(self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Proxy:
        record_source_lines(self.tracer)
        return self.tracer.create_proxy("call_function", target, _leaving_attributes_unread(args), kwargs)


def _leaving_attributes_unread(value: Any) -> Any:
    """A guard gets its own node for `batch.state`, so that the user's stays where it would be without it."""
    if has_no_node_yet(value):
        return Attribute(_leaving_attributes_unread(value.root), value.attr)
    return tuple(map(_leaving_attributes_unread, value)) if type(value) is tuple else value


class _Thread(threading.local):
    def __init__(self) -> None:
        self.recorder: Recorder | None = None


_thread = _Thread()


@contextmanager
def recording(recorder: Recorder | None) -> Iterator[None]:
    """Sends this thread's guards on real tensors to `recorder`; None makes them check again."""
    outer, _thread.recorder = _thread.recorder, recorder
    detours.append(None)
    try:
        yield
    finally:
        detours.pop()
        _thread.recorder = outer


def recorder_for(*values: object) -> Recorder | None:
    """Who should record a guard on these values; None if it should be checked now."""
    if is_dynamo_compiling():
        return None
    proxy: Any = _first_proxy(values)
    return _thread.recorder if proxy is None else ProxyRecorder(proxy.tracer)


def _first_proxy(values: Any) -> Proxy | None:
    for value in values:
        if isinstance(value, Proxy):
            return value
        if isinstance(value, (tuple, list, dict)):
            proxy = _first_proxy(value.values() if isinstance(value, dict) else value)
            if proxy is not None:
                return proxy
    return None


def is_tracing() -> bool:
    """Whether an FX tracer is running this code. It is False under `torch.compile` and export."""
    return not is_dynamo_compiling() and (_thread.recorder is not None or is_stock_tracing())


def stored_origin(recorder: Recorder, origin: tuple[Any, ...]) -> tuple[Any, ...]:
    """`origin` as a node holds it: with the running submodule, and without trailing defaults."""
    full = Origin(*origin)
    warn_if_frozen(full.message, full)
    fields = list(full._replace(module=".".join(filter(None, (recorder.module_path, full.module)))))
    while len(fields) > 1 and fields[-1] == Origin()[len(fields) - 1]:
        fields.pop()
    return tuple(fields)


def warn_if_frozen(message: str | None, origin: Origin) -> None:
    if message is not None and "Proxy(" in message:
        warnings.warn_explicit(
            f"the message {message!r} was formatted while tracing, so it names a Proxy instead of a value; "
            "pass the values separately: check(condition, 'got {}', value)",
            UserWarning,
            origin.file,
            origin.line,
        )
