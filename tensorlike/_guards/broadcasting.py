"""`strict_broadcasting`: a block in which `[B]` cannot meet `[B, 1]`."""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, cast, overload

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Node, Proxy
from torch.fx.proxy import Attribute
from torch.overrides import TorchFunctionMode

from tensorlike._base.codegen import with_signature
from tensorlike._base.compilers import unscriptable
from tensorlike._base.errors import SpecError
from tensorlike._base.level import slow_path_reasons
from tensorlike._base.origin import Origin, error_name
from tensorlike._base.recording import recorder_for, stock_trace
from tensorlike._base.signatures import signature_of
from tensorlike._base.sites import Site, author_of, frame_outside
from tensorlike._base.stored import stored_in
from tensorlike._base.torch_private import compile_time, dynamo_stack
from tensorlike._guards.enforcing import Error
from tensorlike._nodes.broadcasting import broadcasts, expansion
from tensorlike._proxies.stock_tracing import StockTrace
from tensorlike._proxies.watching import watching
from tensorlike._spec.broadcasting import INDEXING, broadcasting_operation

_Function = TypeVar("_Function", bound=Callable[..., object])
_Watch: TypeAlias = "contextlib.AbstractContextManager[object, bool | None]"
_DISTRIBUTIONS: str = os.path.dirname(torch.distributions.__file__)
# These give a sample a last axis of their own, and broadcast that with their classes or components.
_ADD_AN_AXIS: tuple[str, ...] = tuple(
    os.path.join(_DISTRIBUTIONS, name + ".py") for name in ("categorical", "mixture_same_family")
)
_METADATA = ("shape", "size", "ndim", "dim", "numel")
_UNSEEN = "a graph cannot watch the broadcasting inside {}, which it keeps as one call"
_UNSEEN_CURE = "Call it outside the strict_broadcasting block, and put a block inside it."
# The stock tracer needs the function's own signature.
_WRAPPER = """\
def wrapper{signature}:
    with _tl_strict(message=_tl_message, error=_tl_error):
        return _tl_function({call})"""


class _Mode(TorchFunctionMode):
    """Holds each operation against the rule."""

    def __init__(self, message: str | None, error: Error) -> None:
        super().__init__()
        self.message = message
        self.error = error

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type[object]],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if not kwargs and (
            len(args) < 2 or (not is_dynamo_compiling() and not slow_path_reasons and _are_harmless(args))
        ):
            return func(*args)
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, FunctionType):  # a checkpoint, for which dynamo lifts the mode
            return func(self._watched(first), *args[1:], **kwargs)
        self._watch(func, args, kwargs)
        return func(*args, **kwargs)

    def _watched(self, function: Callable[..., object]) -> Callable[..., object]:
        def watched(*args: object, **kwargs: object) -> object:
            with self:
                return function(*args, **kwargs)

        return watched

    def _watch(self, func: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        operation = broadcasting_operation(getattr(func, "__name__", ""))
        if operation is not None:
            tensors = [each for each in _operands(operation, args, kwargs) if isinstance(each, Tensor)]
            if len(tensors) > 1 and (
                is_dynamo_compiling() or slow_path_reasons or expansion(tensors, operation)
            ):
                self.check(operation, tensors)

    def check(self, operation: str, operands: Sequence[object]) -> None:
        file, line, function, is_padded = _compiled_site() if is_dynamo_compiling() else _site()
        if not is_dynamo_compiling() and _thread.blocks:
            _thread.blocks[-1].require_sight(function)
        if is_padded:
            if operation != "broadcast_tensors":
                return
            operands = [cast(Tensor, each).select(-1, 0) for each in operands]
        error = None if self.error is None else error_name(self.error)
        broadcasts(tuple(operands), operation, Origin("", file, line, function, "", self.message, error))


class _TracedBlock(NamedTuple):
    """A block that was opened under a tracer."""

    opener: "StrictBroadcasting"
    tracer: object
    watch: _Watch
    is_in_whole_call: bool

    def require_sight(self, function: str) -> None:
        if _is_in_whole_call(self.tracer) and not self.is_in_whole_call:
            cast(_Refusing, self.tracer).refuse(_UNSEEN.format(function), _UNSEEN_CURE)


class _Refusing(Protocol):
    def refuse(self, problem: str, remedy: str) -> None: ...


def _is_in_whole_call(tracer: object) -> bool:
    """Whether it runs code that it will record as one call, such as a hook or an `autograd.Function`."""
    return getattr(tracer, "runs_users_code", False) is True


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[_TracedBlock] = []


_thread = _Thread()


class StrictBroadcasting:
    """What `strict_broadcasting` returns: a context manager and a decorator, which can be used again.

    Dynamo must see this and not the mode itself. It would carry a mode across a graph break, and then leave
    it open for good if the rest of the function raised or ran eagerly.
    """

    def __init__(self, message: str | None, error: Error) -> None:
        self._mode = _Mode(message, error)

    def __enter__(self) -> None:
        may_be_traced = not is_dynamo_compiling() and slow_path_reasons
        tracer = (stock_trace() or recorder_for()) if may_be_traced else None
        watch: _Watch = self._mode
        if isinstance(tracer, StockTrace):
            watch = watching(tracer, self._watch) if tracer.watch is None else contextlib.nullcontext()
        watch.__enter__()
        if tracer is not None:
            _thread.blocks.append(_TracedBlock(self, tracer, watch, _is_in_whole_call(tracer)))

    def __exit__(self, *_: object) -> None:
        is_traced = not is_dynamo_compiling() and _thread.blocks and _thread.blocks[-1].opener is self
        (_thread.blocks.pop().watch if is_traced else self._mode).__exit__(None, None, None)

    def __call__(self, function: _Function) -> _Function:
        inner = inspect.unwrap(function) if isinstance(function, FunctionType) else None
        kinds = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
        if inner is None or any(is_kind(inner) for is_kind in kinds):
            raise SpecError(
                f"strict_broadcasting decorates a plain function or method, got {function!r}; "
                "put a `with tl.strict_broadcasting():` block around the operations"
            )
        values = {"strict": strict_broadcasting, "message": self._mode.message, "error": self._mode.error}
        wrapper = with_signature(
            _WRAPPER,
            list(signature_of(function).parameters.values()),
            f"<checked broadcasting of {inner.__module__}.{inner.__qualname__}>",
            {f"_tl_{name}": value for name, value in {**values, "function": function}.items()},
            inner.__globals__,  # so that the stock tracer finds the same `math` functions to wrap
        )
        return cast(_Function, unscriptable(functools.update_wrapper(wrapper, function)))

    def _watch(self, target: object, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
        """Records the guard for a call that a tracer keeps whole: a function, a method's name or a layer."""
        code = type(target).forward if isinstance(target, nn.Module) else target
        name = type(target).__name__ if isinstance(target, nn.Module) else getattr(target, "__name__", target)
        if isinstance(code, FunctionType) and author_of(code.__code__.co_filename) == "user":
            raise SpecError(f"{_UNSEEN.format(name)}\n{_UNSEEN_CURE}")
        operation = broadcasting_operation(str(name))
        operands = (
            [] if operation is None else list(filter(_may_be_a_tensor, _operands(operation, args, kwargs)))
        )
        if operation is not None and len(operands) > 1:
            self._mode.check(operation, operands)


@overload
def strict_broadcasting(
    function: None = None, /, *, message: str | None = None, error: Error = None
) -> StrictBroadcasting: ...
@overload
def strict_broadcasting(
    function: _Function, /, *, message: str | None = None, error: Error = None
) -> _Function: ...
def strict_broadcasting(
    function: Callable[..., object] | None = None, /, *, message: str | None = None, error: Error = None
) -> object:
    """A `with` block or a decorator in which no operation may expand two operands of different ranks.

    That is how a `[B]` minus a `[B, 1]` silently becomes `[B, B]`. It covers elementwise operations, losses,
    `log_prob` and indexing with several tensors. A tracer records a guard before each of them.

    >>> q, target = torch.zeros(32, 1), torch.zeros(32)
    >>> with tl.strict_broadcasting():
    ...     error = q - target
    Traceback (most recent call last):
    tensorlike.GuardError: sub expands both f32[32, 1] and f32[32], to [32, 32]
      if that is meant, give both the same rank, as in a[:, None] and b[None, :]
      guard at ...
    """
    if message is not None and not isinstance(message, str):
        raise SpecError(f"message must be text, got {type(message).__name__}")
    if error is not None:
        error_name(error)
    block = StrictBroadcasting(message, error)
    return block if function is None else block(function)


stored_in("tensorlike")(
    unscriptable(strict_broadcasting)
)  # pyre wants no decorator on an overloaded function


def before_layer(layer: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    """A tracer of real tensors calls this before it records a layer as one call."""
    if _thread.blocks and _thread.blocks[-1].tracer is recorder_for():
        _thread.blocks[-1].opener._watch(layer, args, kwargs)


def _are_harmless(args: Sequence[Any]) -> bool:
    """Whether they are a tensor and a number, or two tensors of one rank, as most are."""
    if len(args) > 2:
        return False
    first, second = args
    kind = type(second)
    return (
        kind is float
        or kind is int
        or (kind is Tensor and type(first) is Tensor and first.ndim == second.ndim)
    )


def _operands(operation: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[object]:
    if operation == INDEXING:
        index = args[1] if len(args) > 1 else kwargs.get("indices")
        if not isinstance(index, (tuple, list)):
            return ()
        arrays = [each for each in index if isinstance(each, (Tensor, Proxy)) or _is_written_out(each)]
        return [_as_index(each) for each in arrays] if len(arrays) > 1 else ()
    return [*args, *[value for name, value in kwargs.items() if name != "out"]]


def _is_written_out(index: object) -> bool:
    """Whether torch makes a tensor of this index, as of the `range(B)` in `q[range(B), action]`."""
    if isinstance(index, (list, tuple)):
        return not any([isinstance(each, Proxy) for each in index])
    return isinstance(index, range) or type(index).__name__ == "ndarray"


def _as_index(index: Any) -> object:
    return index if isinstance(index, (Tensor, Proxy)) else torch.as_tensor(index)


def _may_be_a_tensor(value: object) -> bool:
    if isinstance(value, Attribute):
        return value.attr not in _METADATA
    return not _is_size(value.node) if isinstance(value, Proxy) else isinstance(value, Tensor)


def _is_size(node: Node) -> bool:
    """Whether it surely is a shape or a size. A guard on one would only clutter the graph."""
    if (node.args[1] if node.target is getattr else node.target) in _METADATA:
        return node.op != "placeholder"
    is_arithmetic = getattr(node.target, "__module__", "") == "_operator"
    return is_arithmetic and len(node.all_input_nodes) > 0 and all(map(_is_size, node.all_input_nodes))


def _is_not_the_users(file: str) -> bool:
    return author_of(file) != "user"


def _site() -> tuple[str, int, str, bool]:
    """The user's line, and whether the operation is in a distribution that adds an axis."""
    inner = frame_outside(sys._getframe(1), lambda file: _is_not_the_users(file) and file not in _ADD_AN_AXIS)
    return *Site.of_frame(frame_outside(inner, _is_not_the_users)), inner.f_code.co_filename in _ADD_AN_AXIS


@compile_time()
def _compiled_site() -> tuple[str, int, str, bool]:
    stack = dynamo_stack()
    frames = [frame for frame in stack if not _is_not_the_users(frame.filename)] or stack
    is_padded = any(frame.filename in _ADD_AN_AXIS for frame in stack)
    return frames[-1].filename, frames[-1].lineno or 0, frames[-1].name, is_padded
