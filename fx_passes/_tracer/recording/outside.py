"""What reaches a model from outside its objects: clocks, files, the environment, loggers and threads."""

import ast
import builtins
import functools
import io
import logging
import os
import pathlib
import queue
import sys
import threading
import time
import types
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from fx_passes._live import facts
from fx_passes._live.places import ATTRIBUTE, MISSING
from fx_passes._sandbox.code import bytecode
from fx_passes._sandbox.code.diagnostics import PASS_IT_IN
from fx_passes._sandbox.code.sites import is_installed, is_only_shown, is_users, shows_only
from fx_passes._sandbox.code.usage import Use
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._tracer.recording.patching import Handler
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.steps import OUTSIDE, Role
from fx_passes._tracer.values.traced import is_really
from tensorlike._internal import Site

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_PARSES_DATES: frozenset[str] = frozenset({"datetime64", "Timestamp", "to_datetime"})
_READS_FILES: frozenset[str] = frozenset(
    {"read", "readline", "readlines", "readinto", "getvalue", "getbuffer", "tell", "load", "loadtxt", "next"}
)
_WRITES_FILES = ("write", "writelines", "writerow", "print", "dump", "save", "savetxt")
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
    frame: types.FrameType | None = sys._getframe(3)  # past the handler and its patch
    while frame is not None:
        name = frame.f_globals.get("__name__", "")
        if name.partition(".")[0] in _HOUSEKEEPING and name != "torch.serialization":
            return False
        if is_users(frame.f_code.co_filename):
            return not is_only_shown(frame)
        frame = frame.f_back
    return False


def _clock(active: Recorder, original: Handler, *args: object) -> object:
    """Timing a call is no reason to refuse it, so this is a step, which is refused if the graph needs it."""
    now = original(*args)
    if not _is_for_the_model(active):
        return now
    step = active.log.add(OUTSIDE, f"the clock, time.{original.__name__}()", role=Role.LOOKUP)
    return stand_in(active, now, step)


def is_clock(value: object) -> bool:
    """Whether this is a clock without its patch, such as the default of an argument."""
    if type(value) is not types.BuiltinFunctionType or value.__self__ is not time:
        return False
    return value.__name__.removesuffix("_ns") in _CLOCKS


def may_be_read_back(value: object, use: Use, names: set[str]) -> bool:
    """Whether it is a file for both reading and writing, which is not just written to."""
    if not is_really(value, io.IOBase) or value.closed or not (value.readable() and value.writable()):
        return False
    if use.first(ATTRIBUTE):
        return use.steps[0][1] in _READS_FILES
    is_console = value is sys.stdout or value is sys.stderr
    return not is_console and (not _READS_FILES.isdisjoint(names) or names.isdisjoint(_WRITES_FILES))


def refuse_dates(active: Recorder) -> None:
    """Refuses `numpy.datetime64("now")` and its like, which ask the clock in C."""
    for code, ran in active.info.usage.lines.items():
        if not _PARSES_DATES.isdisjoint(code.co_names):
            for each, line in bytecode.with_lines(code):
                is_now = each.opname == "LOAD_CONST" and each.argval in ("now", "today")
                if is_now and line is not None and line in ran and not shows_only(code, line):
                    with active.log.at(Site.of_code(code, line)):
                        active.refuse("the clock would be read once and for all", PASS_IT_IN)


def _refused(active: Recorder, original: Handler, *args: object, **kwargs: object) -> object:
    if _is_for_the_model(active):
        active.refuse(f"what {original.__name__}() gives would be read once and for all", PASS_IT_IN)
    return original(*args, **kwargs)


def _open(
    active: Recorder, original: Handler, file: object, mode: str = "r", *args: object, **kwargs: object
) -> object:
    if ("r" in mode or {"a", "+"} <= set(mode)) and _is_for_the_model(active):
        active.refuse("a file would be read once and for all", PASS_IT_IN)
    return original(file, mode, *args, **kwargs)


def _environment(active: Recorder, original: Handler, environ: Mapping[str, str], name: str) -> object:
    if environ is os.environ and _is_for_the_model(active):
        with active.pause():
            value = environ.get(name, MISSING)
        place = active.known.outside(environ, "os.environ").item(name)
        active.known.assume(place, facts.IS if value is MISSING else facts.EQUALS, value)
    return original(environ, name)


def _log_level(active: Recorder, original: Handler, logger: logging.Logger, *args: object) -> object:
    """Assumes the answer, unless it only decides what is printed, or a library asks."""
    answer, frame = original(logger, *args), sys._getframe(2)  # past the patch
    is_own = is_users(frame.f_code.co_filename) and not is_installed(frame.f_globals)
    if is_own and not _decides_what_is_shown(frame):
        label = f"{original.__name__}({', '.join(map(repr, args))}) of the logger {logger.name}"
        active.known.assume(
            active.known.outside(_asking(original, logger, *args), label).target(), facts.EQUALS, answer
        )
    return answer


@functools.lru_cache(maxsize=256)
def _asking(method: Handler, *args: object) -> Callable[[], object]:
    """The same object in each run."""
    return functools.partial(method, *args)


def _decides_what_is_shown(frame: types.FrameType) -> bool:
    for node in ast.walk(Site.of_frame(frame).syntax_tree()):
        if isinstance(node, ast.If) and node.lineno == frame.f_lineno:
            return all(shows_only(frame.f_code, each.lineno) for each in node.body + node.orelse)
    return is_only_shown(frame)


def _refuse_thread(active: Recorder) -> None:
    active.refuse("this works with another thread, whose operations no tracer can see")


def _hands_over(
    active: Recorder, original: Handler, receiver: object, *args: object, **kwargs: object
) -> object:
    """Refuses to give another thread what this call has made, since results could come back in it."""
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


def _takes_back(active: Recorder, original: Handler, *args: object, **kwargs: object) -> object:
    result = original(*args, **kwargs)
    if result is not None:
        _refuse_thread(active)
    return result


HANDLERS: list[tuple[object, str, Handler]] = [
    *((time, name + unit, _clock) for name in _CLOCKS for unit in ("", "_ns") if hasattr(time, name)),
    *((time, name, _refused) for name in ("localtime", "gmtime", "strftime", "ctime", "asctime")),
    *((os, name, _refused) for name in ("urandom", "getpid", "stat", "listdir", "scandir", "times", "read")),
    (builtins, "input", _refused),
    (builtins, "open", _open),
    (io, "open", _open),
    (pathlib.Path, "open", _open),  # which on Python 3.10 has its own name for `io.open`
    (type(os.environ), "__getitem__", _environment),
    *((logging.Logger, name, _log_level) for name in ("isEnabledFor", "getEffectiveLevel")),
    (threading.Thread, "start", _hands_over),
    (ThreadPoolExecutor, "submit", _hands_over),
    (Future, "result", _takes_back),
    (queue.Queue, "get", _takes_back),
]
