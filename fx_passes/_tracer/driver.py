"""The one loop that records a model, again and again, until it has no reason to record it differently."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from fx_passes._sandbox.model import Flags
from fx_passes._sandbox.runs import sandbox
from fx_passes._sandbox.state.entries import WHOLE
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._tracer.capture import Capture
from fx_passes._tracer.recorded_run import MismatchError, Recording, record_run
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.sequences import can_be_held
from fx_passes._tracer.values.strategy import RestartError
from fx_passes._tracer.values.traced import nested_parts, real_value

_Result = TypeVar("_Result")


def drive(
    capture: Capture,
    flags: Flags,
    state: Snapshot,
    examine: Callable[[Recording], _Result],
    confirm: Callable[[_Result], object] = lambda result: None,
    kind: Callable[..., Recorder] = Recorder,
    falls_back: bool = True,
) -> _Result:
    """Gives what `examine` makes of the last recording, while the model is still as that run left it.

    `confirm` runs once the model is restored, and may ask for another try with a `MismatchError`.
    """
    while True:
        try:
            with sandbox(capture.info, state) as undo_log:
                recorder = kind(capture.info, undo_log, flags, state, capture.rewriter, capture.strategy)
                if falls_back:  # as no forced run does, which no plain run has gone before
                    recorder.reuse_results(state)
                recording = record_run(capture.example, recorder)
                if any([reason(capture, recording) for reason in _REASONS]):  # noqa: C419  # each one adapts
                    continue
                result = examine(recording)
            confirm(result)
            return result
        except MismatchError as mismatch:
            if not (
                capture.rewriter.rewrite(state.seen.values())
                or (falls_back and _falls_back_to_real_values(capture))
            ):
                raise mismatch.refusal from mismatch.__cause__


def _needs_traced_builtins(capture: Capture, recording: Recording) -> bool:
    return capture.rewriter.rewrite(recording.recorder.state.seen.values())


def _has_new_stateful_hooks(capture: Capture, recording: Recording) -> bool:
    known = capture.strategy.stateful_hooks
    owners = {id(c.owner): c.owner for c in recording.changes if not isinstance(c.owner, nn.Module | None)}
    is_new = not owners.keys() <= known.keys()
    known.update(owners)
    return is_new


def _took_one_tensor_for_two(capture: Capture, recording: Recording) -> bool:
    is_new = recording.compared_aliases and not capture.strategy.keeps_identity
    capture.strategy.keeps_identity |= is_new
    return is_new


def _changes_container_at_varying_key(capture: Capture, recording: Recording) -> bool:
    """As `self.buffer[self.position] = x` does, or `move_to_end`. Then the graph holds the container."""
    recorder = recording.recorder
    for change in recording.changes if recorder.varying_keys or recorder.follows_paths else ():
        keys = map(real_value, nested_parts(change.key))
        is_varying = any(type(key) is int and key in recorder.varying_keys for key in keys)
        is_varying |= change.how == WHOLE
        place = recorder.known.place_of(change.holder) if is_varying and can_be_held(change.holder) else None
        if place is not None and place[:2] not in capture.strategy.held:
            capture.strategy.held.add(place[:2])
            raise RestartError
    return False


# Each changes how the next run is recorded, and holds only if that is a change. So the loop ends.
_REASONS: tuple[Callable[[Capture, Recording], bool], ...] = (
    _needs_traced_builtins,
    _has_new_stateful_hooks,
    _took_one_tensor_for_two,
    _changes_container_at_varying_key,
)


def _falls_back_to_real_values(capture: Capture) -> bool:
    """The last resort, for code that can tell stand-ins from what they stand for."""
    strategy, is_new = capture.strategy, not capture.strategy.uses_real_bools
    strategy.uses_real_bools = strategy.keeps_identity = True
    return is_new
