"""All use of Python's trace functions: to follow the code of this thread, and to interrupt the others."""

import contextlib
import ctypes
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# The checkers' stubs disagree on the type of the event's name. The result is the frame's own function.
TraceFunction = Callable[[FrameType, Any, object], Any]
_Mark = tuple[FrameType, int, TraceFunction | None]  # a frame, its line, and its own trace function

# By thread: its own trace function, where we know it. The others get back the one that they started with.
_trace_functions: dict[int, TraceFunction | None] = {}
_stopped_at: dict[int, _Mark] = {}  # by thread
_in_handler: dict[int, None] = {}
_ATTEMPTS = 8
# Python 3.12 crashes on a frame that asks for each instruction in a thread without a trace function.
_STOPS_WITHIN_LINES: bool = sys.version_info[:2] != (3, 12)


@contextlib.contextmanager
def following(on_event: TraceFunction) -> Iterator[None]:
    """Shows `on_event` the code that this thread runs meanwhile, in place of any debugger."""
    before = sys.gettrace()
    set_trace(on_event)
    try:
        yield
    finally:
        set_trace(before)


def set_trace(function: TraceFunction | None) -> None:
    """As `sys.settrace`, for a function that must outlast an interrupt."""
    _trace_functions[threading.get_ident()] = function
    sys.settrace(function)


def forget_trace() -> None:
    _trace_functions.pop(threading.get_ident(), None)


def is_alone() -> bool:
    return len(sys._current_frames()) == 1


def is_another_in_handler() -> bool:
    return len(_in_handler) > (threading.get_ident() in _in_handler)


class Interrupt:
    """Makes each other thread call a handler before its next instruction, as an attaching debugger does.

    It is a trace function that removes itself, and so costs a sleeping thread nothing until that wakes.
    """

    def __init__(self, handler: Callable[[], None]) -> None:
        self._handler = handler

    def send(self) -> None:
        _set_for_others(self)
        marked: dict[int, FrameType] = {}
        for _ in range(_ATTEMPTS):  # a thread may go on to another frame before its mark is set
            frames = sys._current_frames()
            del frames[threading.get_ident()]
            moved = [at for at in frames if marked.get(at) is not frames[at] and at not in _in_handler]
            for ident in moved:
                _unmark(ident)
                frame = marked[ident] = frames[ident]
                _stopped_at[ident] = frame, frame.f_lineno, frame.f_trace
                frame.f_trace, frame.f_trace_opcodes = self, _STOPS_WITHIN_LINES
            if not moved:
                break

    def withdraw(self) -> None:
        """From Python 3.12, one sleeping thread with a trace function slows all the code of the process."""
        if sys.version_info >= (3, 12) and _stopped_at:
            for ident in list(_stopped_at):
                _unmark(ident)
            _set_for_others(threading.gettrace())

    def __call__(self, frame: FrameType, event: str, argument: object) -> None:
        self.__contains__(frame)

    def __contains__(self, frame: FrameType) -> bool:
        """The way in for `_set_through_c`."""
        ident = threading.get_ident()
        _in_handler[ident] = None
        try:
            sys.settrace(_trace_functions.get(ident, threading.gettrace()))
            stopped, line, function = _unmark(ident) or (None, 0, None)
            if function is not None and stopped is frame and frame.f_lineno != line:
                function(frame, "line", None)  # the event that we have taken
            self._handler()
            _unmark(ident)  # a mark may have come late
        finally:
            del _in_handler[ident]
        return False


def _unmark(ident: int) -> _Mark | None:
    mark = _stopped_at.pop(ident, None)
    if mark is not None:
        mark[0].f_trace, mark[0].f_trace_opcodes = mark[2], False
    return mark


def _set_for_others(function: TraceFunction | None) -> None:
    if sys.version_info >= (3, 12):
        own, default = sys.gettrace(), threading.gettrace()
        threading.settrace_all_threads(function)
        sys.settrace(own)
        threading.settrace(default)
    else:
        _set_through_c(function)


def _set_through_c(interrupt: object) -> None:
    """What `threading.settrace_all_threads` does, for Python 3.10 and 3.11, which offer it only to C.

    They call a C function with an object and a frame, and expect 0, or -1 on an error. A ctypes callback
    would swallow a KeyboardInterrupt, so this gives them `PySequence_Contains`.
    """
    pointer = ctypes.c_void_p

    def function(name: str, *arguments: Any, result: Any = pointer) -> Callable[..., int]:
        return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))

    own, interpreter = function("PyThreadState_Get")(), function("PyInterpreterState_Get")()
    set_for = function("_PyEval_SetTrace", pointer, pointer, ctypes.py_object, result=ctypes.c_int)
    contains = ctypes.cast(ctypes.pythonapi.PySequence_Contains, pointer)
    # These are lazy and run no bytecode, so no thread can end between being found and being changed.
    first = map(function("PyInterpreterState_ThreadHead", pointer), [interpreter])
    states = itertools.accumulate(
        itertools.chain(first, itertools.repeat(None)), function("PyThreadState_Next", pointer, pointer)
    )
    others = filter(own.__ne__, itertools.takewhile(bool, states))
    list(map(set_for, others, itertools.repeat(contains), itertools.repeat(interrupt)))
