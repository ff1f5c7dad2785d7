"""A trace and the other Python threads take turns, so the time of a change tells whose it is.

The others wait while the trace runs. They get a turn whenever it waits, since it may be waiting for them.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from time import monotonic, sleep  # by name, as a trace patches them
from typing import Any

from fx_passes._sandbox.code import interrupts
from fx_passes._sandbox.code.sites import is_ours

Loan = Callable[[], "contextlib.AbstractContextManager[None, Any]"]

# In seconds: how often a waiting thread looks at the trace, and how long it bears with one that stands in one
# function of the model, with one that stands in one of our instructions, and with one that moves on.
_POLL, _BLOCKED, _LONG_OPERATION, _LONGEST = 0.01, 0.03, 1.0, 5.0
_SHORTEST_TURN = 0.002


class Turns:
    def __init__(self) -> None:
        self._interrupt = interrupts.Interrupt(self._on_interrupt)
        self._changing = threading.RLock()
        self._gate = threading.Lock()  # locked during the trace's turn
        self._is_closed = False
        self._tracer: int | None = None
        self._loans: list[Loan] = []
        self._lent: contextlib.ExitStack[bool | None] = contextlib.ExitStack()
        self._is_waiting = False

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Stops the other threads while this one traces. Only one thread at a time may do so."""
        if self._tracer is not None:
            yield
            return
        interrupts.set_trace(sys.gettrace())
        self._tracer = threading.get_ident()
        try:
            self._take()
            yield
        finally:
            with self._changing:
                self._tracer = None
                self._open()
                self._interrupt.withdraw()
            interrupts.forget_trace()

    @contextlib.contextmanager
    def lending(self, loan: Loan) -> Iterator[None]:
        """Meanwhile, each turn of the others is inside `loan()`. Any thread may enter that."""
        self._loans.append(loan)
        try:
            yield
        finally:
            self._loans.remove(loan)

    @contextlib.contextmanager
    def given(self) -> Iterator[None]:
        """Gives the other threads a turn, around a call that waits."""
        if threading.get_ident() != self._tracer or self._is_waiting:
            yield
            return
        try:
            with self._changing:
                self._is_waiting = True
                self._give()
            yield
        finally:
            self._is_waiting = False
            self._take()

    def _open(self) -> None:
        if self._is_closed:
            self._is_closed = False
            self._gate.release()

    def _give(self) -> None:
        try:
            for loan in reversed(self._loans) if self._is_closed else ():
                self._lent.enter_context(loan())
        finally:
            self._open()

    def _take(self) -> None:
        deadline = monotonic() + _BLOCKED
        while interrupts.is_another_in_handler() and not self._is_closed and monotonic() < deadline:
            sleep(_SHORTEST_TURN / 10)  # they have yet to begin their turn
        with self._changing:
            if not self._is_closed:
                self._gate.acquire()
                self._is_closed = True
                if not interrupts.is_alone():
                    self._interrupt.send()
                self._lent.close()

    def _on_interrupt(self) -> None:
        if threading.get_ident() != self._tracer:
            self._wait()
        elif not self._is_waiting:
            sleep(_SHORTEST_TURN)
            self._take()

    def _wait(self) -> None:
        """Takes a turn if the trace stands still, as no patch sees it wait for a lock, socket or flag."""
        start = since = monotonic()
        position = None
        while self._is_closed:
            if self._gate.acquire(timeout=_POLL):
                self._gate.release()
                continue
            with self._changing:
                frame, now = sys._current_frames().get(self._tracer or 0), monotonic()
                if frame is None or not self._is_closed:
                    return
                is_in_tracer = is_ours(frame.f_code.co_filename)
                before, position = position, (frame, is_in_tracer and frame.f_lasti)
                since = since if position == before else now
                is_blocked = now - since > (_LONG_OPERATION if is_in_tracer else _BLOCKED)
                if is_blocked or (now - start > _LONGEST and not is_in_tracer):
                    self._interrupt.send()
                    self._give()


turns = Turns()
