"""Notices when torch captures a model with real tensors, on which a guard's fast path would only run once."""

import contextlib
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, cast

import torch
from torch.fx import Tracer

from tensorlike._base import torch_private
from tensorlike._base.recording import detouring, following
from tensorlike._nodes.shortcuts import offer_shortcuts
from tensorlike._proxies.stock_tracing import StockTrace


class _Thread(threading.local):
    def __init__(self) -> None:
        self.traces: list[Callable[[], None]] = []


_thread = _Thread()


def _fx_trace_starts() -> None:
    """make_fx, export and AOTAutograd run an FX tracer too, and see real tensors for themselves."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is _TRACE)
    tracer: Tracer | None = next((frame.f_locals["self"] for frame in frames), None)
    if tracer is None:
        return
    stack = contextlib.ExitStack()
    _thread.traces.append(stack.close)
    is_stock = torch_private.is_stock_tracing() and not torch_private.is_recording_operators()
    stack.enter_context(following(stack.enter_context(StockTrace(tracer)) if is_stock else None))
    stack.callback(offer_shortcuts, tracer.graph)


def _fx_trace_ends() -> None:
    if _thread.traces:
        _thread.traces.pop()()


@contextlib.contextmanager
def _jit_trace() -> Iterator[None]:
    with detouring(), warnings.catch_warnings():
        # It warns that a guard reads sizes, not knowing that the guard is also in the trace.
        warnings.filterwarnings("ignore", category=cast(Any, torch.jit).TracerWarning, module=r"tensorlike\.")
        yield


_TRACE: object = cast(FunctionType, Tracer.trace).__code__
torch_private.on_fx_traces(_fx_trace_starts, _fx_trace_ends)
torch_private.around_jit_traces(_jit_trace)
