"""A graph does the same on every call. This refuses a model that would not."""

from torch import nn

from fx_passes._tracer.capture import Capture, Record
from fx_passes._tracer.findings import AS_LEAF, DRAW_WITH_TORCH, refusal
from fx_passes._tracer.randomness import is_generator
from fx_passes._tracer.state import Change, Snapshot
from fx_passes._tracer.subject import Flags
from fx_passes._tracer.tape import Step, first_difference, same_use_of_inputs

_STATE_OR_CACHE = "Keep state in a buffer. For a cache or an initialisation, call the model once first."


def repeatable_record(capture: Capture, flags: Flags, state: Snapshot) -> Record:
    with capture.recorded(flags, state) as record:
        recorder, change = record.recorder, None
        if recorder.refusals:
            raise recorder.refusals[0].error()
        if not recorder.has_drawn_in_python():
            change = _forbidden_change(record) or _change_that_matters(capture, record)
            if change is None:
                return record
    site = capture.line_where(change, flags)
    if change is None or is_generator(change.holder):
        source = "random or numpy.random" if change is None else change.label
        raise refusal(site, f"a number from {source} would be drawn once and for all", DRAW_WITH_TORCH)
    hint = "Change the parameter in place." if change.involves(nn.Parameter) else _STATE_OR_CACHE
    raise refusal(
        site, f"the model changes {change.label}, which a graph cannot hold", f"{hint} Or: {AS_LEAF}"
    )


def _forbidden_change(record: Record) -> Change | None:
    """Parameters and leaves are shared with the model, so only a leaf itself may replace what it holds."""
    for change in record.changes:
        if change.keeper is None:
            if isinstance(change.holder, nn.Module) and change.involves(nn.Parameter):
                return change
        elif record.recorder.changed_from_outside(change.keeper):
            return change
    return None


def _only_fills_a_cache(first: Record, second: Record) -> bool:
    """Whether the second call merely reuses tensors that the first computed from no input.

    The graph computes them each time. From parameters, that is right only if `train()` drops the cache.
    """
    subject, steps = first.recorder.subject, set(second.steps)
    reused = {id(t) for step, t in second.recorder.live_tensors() if step.op == "get_attr" and step in steps}
    cached = {step: id(t) for step, t in first.recorder.live_tensors() if id(t) in reused and not step.varies}
    may_read_state = subject.overrides_train() and not first.recorder.flags[id(subject.root)]
    reads_state: set[Step] = set()
    for step in first.steps:
        if step.op in ("get_attr", "call_module") or not reads_state.isdisjoint(step.inputs()):
            reads_state.add(step)
    computed = {step for step in cached if step.op != "get_attr"}
    if second.changes or first.recorder.effects.wrote or (computed & reads_state and not may_read_state):
        return False
    cached |= {step: id(t) for step, t in second.recorder.live_tensors() if step.op == "get_attr"}
    return same_use_of_inputs(first.steps, second.steps, cached)


def _change_that_matters(capture: Capture, first: Record) -> Change | None:
    """Records a second call, to tell state from what is only overwritten, such as the latest distribution."""
    recorder = first.recorder
    if not (first.changes or recorder.uses_constants or recorder.flags_written):
        return None
    own = [change for change in first.changes if change.keeper is None]
    own.sort(key=lambda change: change.before is not None and capture.is_store(change))
    try:
        second = capture.record_after(recorder, recorder.flags)
    except Exception:
        if own:
            return own[0]
        raise
    for change in second.changes:
        if change.is_lasting():
            return next((earlier for earlier in own if earlier.label == change.label), change)
    step = first_difference(first.steps, second.steps)
    if not recorder.used_after_closing and (step is None or _only_fills_a_cache(first, second)):
        return None
    if own:
        return own[0]
    raise refusal(
        step.site if step else capture.subject.site,
        "a second call does something else here: a value reaches this line from outside torch, "
        "from another thread, or from state that the model changes",
    )
