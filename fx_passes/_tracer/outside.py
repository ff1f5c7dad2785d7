"""What reaches a model from outside its objects: clocks, files, the environment and other threads."""

import builtins
import io
import os
import queue
import sys
import threading
import time
import types
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor

from fx_passes._live import facts
from fx_passes._live.places import MISSING
from fx_passes._tracer.findings import PASS_IT_IN
from fx_passes._tracer.recorder import Recorder
from fx_passes._tracer.scalars import stand_in
from fx_passes._tracer.sites import is_only_shown, is_users
from fx_passes._tracer.state import Snapshot
from fx_passes._tracer.tape import OUTSIDE, Role

Handler = Callable[..., Any]

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time")
# These read clocks and files for their own purposes, whoever calls them.
_HOUSEKEEPING: frozenset[str] = frozenset(
    {
        "logging",
        "warnings",
        "linecache",
        "importlib",
        "_frozen_importlib",
        "traceback",
        "inspect",
        "threading",
    }
    | {
        "queue",
        "concurrent",
        "tqdm",
        "torch",
        "tensordict",
        "fx_passes",
        "tensorlike",
        "beartype",
        "jaxtyping",
    }
)


def _is_for_the_model(active: Recorder) -> bool:
    frame: Any = sys._getframe(3)  # past the handler and its patch
    while frame is not None:
        name = frame.f_globals.get("__name__", "")
        if name.partition(".")[0] in _HOUSEKEEPING and name != "torch.serialization":
            return False
        if is_users(frame.f_code.co_filename):
            return not is_only_shown(frame)
        frame = frame.f_back
    return False


def _clock(active: Recorder, original: Handler) -> Any:
    """Timing a call is no reason to refuse it, so this is a step, which is refused if the graph needs it."""
    now = original()
    if not _is_for_the_model(active):
        return now
    step = active.tape.add(OUTSIDE, f"the clock, time.{original.__name__}()", role=Role.LOOKUP)
    return stand_in(active, now, step)


def _refused(active: Recorder, original: Handler, *args: Any, **kwargs: Any) -> Any:
    if _is_for_the_model(active):
        active.refuse(f"what {original.__name__}() gives would be read once and for all", PASS_IT_IN)
    return original(*args, **kwargs)


def _open(active: Recorder, original: Handler, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if "r" in mode and _is_for_the_model(active):
        active.refuse("a file would be read once and for all", PASS_IT_IN)
    return original(file, mode, *args, **kwargs)


def _environment(active: Recorder, original: Handler, environ: Any, name: Any) -> Any:
    if environ is os.environ and _is_for_the_model(active):
        with active.pause():
            value = environ.get(name, MISSING)
        place = active.known.outside(environ, "os.environ").item(name)
        active.known.assume(place, facts.IS if value is MISSING else facts.EQUALS, value)
    return original(environ, name)


def _refuse_thread(active: Recorder) -> None:
    active.refuse("this works with another thread, whose operations no tracer can see")


def _hands_over(active: Recorder, original: Handler, receiver: Any, *args: Any, **kwargs: Any) -> Any:
    """Work on what the call has made could come back through it."""
    work = [*args, *kwargs.values()]
    if isinstance(receiver, threading.Thread):
        own = vars(threading.Thread()).keys() - {"_target", "_args", "_kwargs"}
        work = [value for name, value in vars(receiver).items() if name not in own and value != {}]
    with active.pause():
        reached = Snapshot([("", work)], lambda module: False)
    for value in reached.seen.values():
        is_new = value is not work and not active.is_models(value)
        if is_new and isinstance(value, (Tensor, types.CellType, list, dict)):
            _refuse_thread(active)
            break
    return original(receiver, *args, **kwargs)


def _takes_back(active: Recorder, original: Handler, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if result is not None:
        _refuse_thread(active)
    return result


HANDLERS: list[tuple[Any, str, Handler]] = [
    *((time, name + unit, _clock) for name in _CLOCKS for unit in ("", "_ns")),
    *((time, name, _refused) for name in ("localtime", "gmtime", "strftime", "ctime")),
    *((os, name, _refused) for name in ("urandom", "getpid", "stat", "listdir", "scandir")),
    (builtins, "input", _refused),
    (builtins, "open", _open),
    (io, "open", _open),
    (type(os.environ), "__getitem__", _environment),
    (threading.Thread, "start", _hands_over),
    (ThreadPoolExecutor, "submit", _hands_over),
    (Future, "result", _takes_back),
    (queue.Queue, "get", _takes_back),
]
