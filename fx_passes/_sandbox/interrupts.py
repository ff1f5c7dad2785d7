"""Makes each other thread call a function before its next instruction, as an attaching debugger does."""

import ctypes
import itertools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# By thread: its own trace function, where we know it. The others get back the one that they started with.
_trace_functions: dict[int, Any] = {}
# By thread: the frame that it was in, the line, and the frame's own trace function.
_stopped_at: dict[int, tuple[FrameType, int, Any]] = {}
_in_handler: dict[int, None] = {}
_ATTEMPTS = 8
# Python 3.12 crashes on a frame that asks for each instruction in a thread without a trace function.
_STOPS_WITHIN_LINES: bool = sys.version_info[:2] != (3, 12)
_set_for_all: Any = vars(threading).get("settrace_all_threads")  # from Python 3.12


def set_trace(function: Any) -> None:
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
    """A trace function that removes itself. It costs a sleeping thread nothing until that wakes."""

    def __init__(self, handler: Callable[[], None]) -> None:
        self._handler = handler

    def send(self) -> None:
        if _set_for_all is None:
            _set_for_others(self)
        else:
            _set_for_all_others(self)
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
        if _set_for_all is not None and _stopped_at:
            for ident in list(_stopped_at):
                _unmark(ident)
            _set_for_all_others(threading.gettrace())

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        self.__contains__(frame)

    def __contains__(self, frame: FrameType) -> bool:
        """The way in for `_set_for_others`."""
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


def _unmark(ident: int) -> tuple[FrameType, int, Any] | None:
    mark = _stopped_at.pop(ident, None)
    if mark is not None:
        mark[0].f_trace, mark[0].f_trace_opcodes = mark[2], False
    return mark


def _set_for_all_others(function: Any) -> None:
    own: Any = sys.gettrace()
    default: Any = threading.gettrace()
    _set_for_all(function)
    sys.settrace(own)
    threading.settrace(default)


def _set_for_others(interrupt: Interrupt) -> None:
    """What `threading.settrace_all_threads` does, for Python 3.10 and 3.11, which offer it only to C.

    They call a C function with an object and a frame, and expect 0, or -1 on an error. A ctypes callback
    would swallow a KeyboardInterrupt, so this gives them `PySequence_Contains`.
    """
    pointer: Any = ctypes.c_void_p

    def function(name: str, *arguments: Any, result: Any = pointer) -> Any:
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
