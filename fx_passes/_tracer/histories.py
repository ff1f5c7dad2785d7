"""Brings a model into the state in which earlier calls would leave it, for as long as that is needed."""

import contextlib
from collections.abc import Iterator
from types import CodeType, MappingProxyType
from typing import NamedTuple

from fx_passes._live.facts import is_number
from fx_passes._live.places import is_plain, put
from fx_passes._sandbox.arguments import Example
from fx_passes._sandbox.model import Flags
from fx_passes._sandbox.observation import observe
from fx_passes._sandbox.runs import Run, sandbox
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._sandbox.state.structures import mapped, parts_of
from fx_passes._tracer.capture import Capture
from fx_passes._tracer.recorded_run import Recording, record_run
from fx_passes._tracer.recording import patching
from fx_passes._tracer.scopes import quiet
from fx_passes._tracer.scopes.recorder import Forced, PathRecorder
from fx_passes._tracer.values.traced import is_traced, real_value


class Call(NamedTuple):
    example: Example
    forced: Forced = MappingProxyType({})
    lines: dict[CodeType, set[int]] | None = None  # that a forced call goes through


History = tuple[Call, ...]


@contextlib.contextmanager
def after(history: History, capture: Capture, flags: Flags, start: Snapshot) -> Iterator[Snapshot]:
    """Has the model as these calls leave it. If one is forced, all that runs meanwhile is kept quiet."""
    info, settings = capture.info, capture.info.settings
    if not history:
        yield start
        return
    is_forced = any(call.forced for call in history)
    with sandbox(info, start) as undo_log, patching.applied(quiet.patches() if is_forced else []):
        try:
            for call in history:
                undo_log.begin_again(call.example.tensors())
                run = Run(info, undo_log, flags)
                if call.lines is None:
                    observe(info.call, call.example, run)
                else:
                    info.usage.lines, state = call.lines, info.snapshot()
                    run = PathRecorder(
                        info, undo_log, flags, state, capture.rewriter, capture.strategy, call.forced
                    )
                    _without_stand_ins(record_run(call.example, run))
                info.settings = run.settings
            yield info.snapshot()
        finally:
            info.settings = settings


def _without_stand_ins(recording: Recording) -> None:
    for change in recording.changes:
        if any(map(is_traced, parts_of(change.after))):
            put(change.holder, change.how, change.key, mapped(change.after, real_value, {}))


def kinds_stored(recording: Recording) -> dict[str, object]:
    """What a run has left in the model, in outline. Runs that agree in it lead to one kind of state."""
    values = {change.label: real_value(change.after) for change in recording.changes}
    return {
        label: value if is_plain(value) and not is_number(value) else type(value)
        for label, value in values.items()
    }
