"""Finds the tracer that is at work, and hands a guard to it as a node."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, ParamSpec, Protocol, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Node, Proxy, Tracer
from torch.fx.proxy import Attribute, TracerBase

from tensorlike._base.level import slow_path_reasons
from tensorlike._base.origin import Origin, StoredOrigin
from tensorlike._base.sites import Site, author_of, frame_outside
from tensorlike._base.torch_private import has_no_node_yet, is_intercepted, is_stock_tracing
from tensorlike._base.torch_private_dynamo import trust_own_code

_Arguments = ParamSpec("_Arguments")


class GuardRecorder(Protocol):
    """A tracer, as guards see it."""

    @property
    def module_path(self) -> str:
        """The qualified name of the submodule that is running."""
        raise NotImplementedError

    def record(
        self, target: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """Adds a call of `target` to the graph, and returns what stands for its result."""


class RealTensors(Protocol):
    """The record that a stock trace keeps of real tensors, such as buffers, which get no Proxy."""

    tracer: Tracer

    def follows(self, tensor: Tensor) -> bool:
        """Whether the tensor may hold other values when the graph runs."""
        raise NotImplementedError

    def traced(self, value: object) -> object:
        """A Proxy for a tensor that is followed; anything else as it is."""


class ProxyRecorder(NamedTuple):
    """The stock tracer, or any other that hands out Proxies."""

    tracer: TracerBase

    @property
    def module_path(self) -> str:
        return str(getattr(getattr(self.tracer, "scope", None), "module_path", ""))

    def record(
        self, target: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Proxy:
        record_source_lines(self.tracer)
        real = _thread.real_tensors
        if real is not None and real.tracer is self.tracer:
            args = tuple(_mapped(part, real.traced) for part in args)
            kwargs = {name: _mapped(part, real.traced) for name, part in kwargs.items()}
        args = tuple(map(_leaving_attributes_unread, args))
        return self.tracer.create_proxy("call_function", target, args, kwargs)


def record_source_lines(tracer: TracerBase) -> None:
    """Makes a tracer put the user's line on each node, so that `verify` can name it.

    torch's `record_stack_traces` would import dynamo, and works only below a frame called `forward`.
    """
    if "create_node" not in vars(tracer):
        vars(tracer)["create_node"] = _with_source_line(tracer.create_node)


def _with_source_line(create: Callable[_Arguments, Node]) -> Callable[_Arguments, Node]:
    def create_node(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Node:
        node = create(*args, **kwargs)
        if node.op != "output" and not node.stack_trace:
            node.stack_trace = Site.of_frame(frame_outside(sys._getframe(1), _only_relays)).stack_trace
        return node

    return create_node


def _only_relays(file: str) -> bool:
    return author_of(file) in ("tensorlike", "torch", "checked", "graph")


def _mapped(value: object, function: Callable[[object], object]) -> object:
    if type(value) is dict:
        return {key: _mapped(part, function) for key, part in value.items()}
    if type(value) is tuple or type(value) is list:
        return type(value)(_mapped(part, function) for part in value)
    return function(value)


def _leaving_attributes_unread(value: object) -> object:
    """A guard gets its own node for `batch.state`, so that the user's stays where it would be without it."""
    if isinstance(value, Attribute) and has_no_node_yet(value):
        return Attribute(cast(Proxy, _leaving_attributes_unread(value.root)), value.attr)
    return tuple(map(_leaving_attributes_unread, value)) if type(value) is tuple else value


class _Thread(threading.local):
    def __init__(self) -> None:
        self.recorder: GuardRecorder | None = None
        self.real_tensors: RealTensors | None = None


_thread = _Thread()


@contextmanager
def recording(recorder: GuardRecorder | None) -> Iterator[None]:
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


def recorder_for(*values: object) -> GuardRecorder | None:
    """The tracer that should record a guard on these values; None if the guard should run now."""
    if is_dynamo_compiling():
        trust_own_code()  # nearly every guard comes by here
        return None
    tracer = _tracer_of(values, None)
    if tracer is None and _thread.real_tensors is not None and not is_intercepted():
        tracer = _tracer_of(values, _thread.real_tensors)
    return _thread.recorder if tracer is None else ProxyRecorder(tracer)


def stock_trace() -> RealTensors | None:
    """The stock trace that is running on this thread."""
    return _thread.real_tensors


def _tracer_of(values: Iterable[object], real: RealTensors | None) -> TracerBase | None:
    """It opens each container once, without recursion, since these are whatever users pass."""
    pending: list[Iterable[object]] = [values]
    opened: set[int] = set()
    for container in pending:
        for value in container:
            if isinstance(value, Proxy):
                return value.tracer
            if isinstance(value, (tuple, list, dict)):
                if id(value) not in opened:
                    opened.add(id(value))
                    pending.append(value.values() if isinstance(value, dict) else value)
            elif real is not None and isinstance(value, Tensor) and real.follows(value):
                return real.tracer
    return None


def is_tracing() -> bool:
    """Whether an FX tracer is running this code. It is False under `torch.compile` and export.

    >>> traced = torch.fx.symbolic_trace(lambda x: x + tl.is_tracing())
    >>> traced(0), tl.is_tracing()
    (1, False)
    """
    return not is_dynamo_compiling() and (_thread.recorder is not None or is_stock_tracing())


def stored_origin(recorder: GuardRecorder, origin: StoredOrigin) -> StoredOrigin:
    """`origin` as a node holds it, with the running submodule."""
    full = Origin.of(origin)
    warn_if_frozen(full.message, full)
    return full._replace(module=".".join(filter(None, (recorder.module_path, full.module)))).stored()


def warn_if_frozen(message: str | None, origin: Origin) -> None:
    if message is not None and "Proxy(" in message:
        warnings.warn_explicit(
            f"the message {message!r} was formatted while tracing, so it names a Proxy instead of a value; "
            "pass the values separately: check(condition, 'got {}', value)",
            UserWarning,
            origin.file,
            origin.line,
        )
