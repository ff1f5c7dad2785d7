"""Finds out who is tracing, and hands a guard to them as a node."""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy, Tracer
from torch.fx.proxy import Attribute, TracerBase

from tensorlike._base.level import slow_path_reasons
from tensorlike._base.origin import Origin
from tensorlike._base.source_lines import record_source_lines
from tensorlike._base.torch_private import has_no_node_yet, is_intercepted, is_stock_tracing


class Recorder(Protocol):
    """A tracer, as guards see it."""

    @property
    def module_path(self) -> str:
        """The qualified name of the submodule that is running."""
        raise NotImplementedError

    def record(self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Adds a call of `target` to the graph, and returns what stands for its result."""


class RealTensors(Protocol):
    """What a stock trace knows of the tensors that are no Proxies."""

    tracer: Tracer

    def follows(self, tensor: Tensor) -> bool:
        """Whether the tensor may hold other values when the graph runs."""
        raise NotImplementedError

    def traced(self, value: Any) -> Any:
        """A Proxy for a tensor that is followed; anything else as it is."""


class ProxyRecorder(NamedTuple):
    """The stock tracer, or any other that hands out Proxies."""

    tracer: TracerBase

    @property
    def module_path(self) -> str:
        return str(getattr(getattr(self.tracer, "scope", None), "module_path", ""))

    def record(self, target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Proxy:
        record_source_lines(self.tracer)
        real = _thread.real_tensors
        if real is not None and real.tracer is self.tracer:
            args, kwargs = _mapped((args, kwargs), real.traced)
        return self.tracer.create_proxy("call_function", target, _leaving_attributes_unread(args), kwargs)


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: _mapped(part, function) for key, part in value.items()}
    is_sequence = type(value) in (tuple, list)
    return type(value)(_mapped(part, function) for part in value) if is_sequence else function(value)


def _leaving_attributes_unread(value: Any) -> Any:
    """A guard gets its own node for `batch.state`, so that the user's stays where it would be without it."""
    if has_no_node_yet(value):
        return Attribute(_leaving_attributes_unread(value.root), value.attr)
    return tuple(map(_leaving_attributes_unread, value)) if type(value) is tuple else value


class _Thread(threading.local):
    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self.real_tensors: RealTensors | None = None


_thread = _Thread()


@contextmanager
def recording(recorder: Recorder | None) -> Iterator[None]:
    """Sends this thread's guards on real tensors to `recorder`; None makes them check again."""
    outer, _thread.recorder = _thread.recorder, recorder
    try:
        with following(None):
            yield
    finally:
        _thread.recorder = outer


@contextmanager
def following(real_tensors: RealTensors | None) -> Iterator[None]:
    """Makes this thread's guards on the tensors that `real_tensors` follows go to its tracer."""
    outer, _thread.real_tensors = _thread.real_tensors, real_tensors
    try:
        with detouring():
            yield
    finally:
        _thread.real_tensors = outer


@contextmanager
def detouring() -> Iterator[None]:
    """Keeps guards off their fast paths, which record nothing."""
    slow_path_reasons.append(None)
    try:
        yield
    finally:
        slow_path_reasons.pop()


def recorder_for(*values: object) -> Recorder | None:
    """Who should record a guard on these values; None if it should be checked now."""
    if is_dynamo_compiling():
        return None
    tracer = _tracer_of(values, None)
    if tracer is None and _thread.real_tensors is not None and not is_intercepted():
        tracer = _tracer_of(values, _thread.real_tensors)
    return _thread.recorder if tracer is None else ProxyRecorder(tracer)


def _tracer_of(values: Any, real: RealTensors | None) -> TracerBase | None:
    for value in values:
        if isinstance(value, Proxy):
            return value.tracer
        if isinstance(value, (tuple, list, dict)):
            tracer = _tracer_of(value.values() if isinstance(value, dict) else value, real)
            if tracer is not None:
                return tracer
        elif real is not None and isinstance(value, Tensor) and real.follows(value):
            return real.tracer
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
