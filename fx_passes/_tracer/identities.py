"""Python asks nobody before it answers `y is x`. So on such a line, this assumes the answer for each pair."""

import operator
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from fx_passes._tracer import bytecode
from fx_passes._tracer.ledger import Ledger
from fx_passes._tracer.sites import Site, is_users, site_of
from fx_passes._tracer.usage import Usage


class Identities:
    def __init__(self, recorder: Ledger, usage: Usage) -> None:
        self._recorder = recorder
        self._has_lines: bool = any(
            not ran.isdisjoint(bytecode.identity_lines(code)) for code, ran in usage.lines.items()
        )
        self._frame: FrameType | None = None
        self._site: Site | None = None
        self._tensors: list[Tensor] = []
        self.is_misled = False  # by an alias that stands for the same tensor

    def __bool__(self) -> bool:
        return self._has_lines

    def on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        """For `sys.settrace`."""
        code: CodeType = frame.f_code
        if event == "call":
            is_called_there = self._frame is not None and frame.f_back is self._frame
            return self.on_event if is_called_there or _lines_of(code) else None
        if self._recorder.paused:
            return self.on_event
        if event == "return" and frame.f_back is self._frame:
            self._meet(argument)
        elif frame is self._frame:
            self._frame = self._site = None
        if event == "line" and (names := _lines_of(code).get(frame.f_lineno)) is not None:
            self._frame, self._site, self._tensors = frame, site_of(frame), []
            variables = frame.f_locals
            for name in names:
                self._meet(variables.get(name))
        return self.on_event

    def saw(self, value: object) -> None:
        """Takes each result of an operation, and each attribute that is read."""
        if self._site is not None and self._recorder.tape.site() == self._site:
            self._meet(value)

    def _meet(self, value: object) -> None:
        recorder = self._recorder
        if not isinstance(value, Tensor) or any(value is other for other in self._tensors):
            return
        for other in self._tensors:
            self.is_misled |= recorder.original_of(value) is recorder.original_of(other)
            steps = recorder.step_of(other), recorder.step_of(value)
            recorder.assumptions.require(recorder.tape.lookup(operator.is_not, *steps))
        self._tensors.append(value)


def _lines_of(code: CodeType) -> dict[int, set[str]]:
    return bytecode.identity_lines(code) if is_users(code.co_filename) else {}
