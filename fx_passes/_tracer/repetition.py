"""A graph does the same on every call, whatever it stores. This refuses a model that would not."""

import dataclasses
import functools
from collections.abc import Callable

from torch import Tensor, nn

from fx_passes._live import facts
from fx_passes._live.facts import Fact, fact_about
from fx_passes._live.places import Place, is_plain
from fx_passes._sandbox.code.diagnostics import AS_LEAF, DRAW_WITH_TORCH, refusal
from fx_passes._sandbox.model import Flags
from fx_passes._sandbox.state.randomness import is_generator
from fx_passes._sandbox.state.snapshot import Change, Snapshot
from fx_passes._tracer.capture import Capture
from fx_passes._tracer.driver import drive
from fx_passes._tracer.recorded_run import Recording, record_next_run
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.steps import READ, Step, first_difference, same_use_of_inputs

_STATE: tuple[str, ...] = ("get_attr", READ)
_STATE_OR_CACHE = "For a cache or an initialisation, call the model once first."


class _UnrepeatableError(Exception):
    """It holds the change that is to blame, or None for a draw."""


def repeatable_record(
    capture: Capture,
    flags: Flags,
    state: Snapshot,
    confirm: Callable[[Recording], object],
    kind: type[Recorder],
) -> Recording:
    try:
        return drive(capture, flags, state, functools.partial(_repeatable, capture), confirm, kind)
    except _UnrepeatableError as error:
        (change,) = error.args
    site = capture.line_where(change, flags)
    if change is None or is_generator(change.holder):
        source = "random or numpy.random" if change is None else change.label
        raise refusal(site, f"a number from {source} would be drawn once and for all", DRAW_WITH_TORCH)
    hint = "Change the parameter in place." if change.involves(nn.Parameter) else _STATE_OR_CACHE
    raise refusal(
        site, f"the model changes {change.label} in a way that a graph cannot follow", f"{hint} Or: {AS_LEAF}"
    )


def _repeatable(capture: Capture, record: Recording) -> Recording:
    recorder = record.recorder
    if recorder.refusals:
        raise recorder.refusals[0].error()
    if recorder.has_drawn_in_python():
        raise _UnrepeatableError(None)
    _forbid_new_parameters(record)
    is_idle = not (record.changes or recorder.uses_constants or recorder.flags_written)
    return record if is_idle else _for_every_call(capture, record)


def _forbid_new_parameters(record: Recording) -> None:
    """Only a leaf itself may replace a parameter or a layer that it holds."""
    for change in record.left_over:
        if change.owner is None:
            if isinstance(change.holder, nn.Module) and change.involves(nn.Parameter):
                raise _UnrepeatableError(change)
        elif record.recorder.changed_from_outside(change.owner):
            raise _UnrepeatableError(change)


def _for_every_call(capture: Capture, first: Recording) -> Recording:
    """Records further calls. The first may differ from the later ones only by filling a cache."""
    second = _next_call(capture, first, first)
    if _is_same(first, second):
        return first
    once = first.stores.keys() - second.stores.keys()
    lean = first.without(once)
    is_alike = first_difference(lean.steps, second.steps) is None or _only_fills_a_cache(first, lean, second)
    if (
        is_alike
        and not first.recorder.used_after_closing
        and not any(first.stores[place].varies for place in once)
        and _is_same(second, _next_call(capture, first, second))
    ):
        return _with_both_cases(first, lean, second)
    if blamed := _to_blame(first, second):
        raise _UnrepeatableError(blamed)
    step = first_difference(first.steps, second.steps)
    raise refusal(
        step.site if step else capture.info.site,
        "a second call does something else here: a value reaches this line from outside torch, "
        "from another thread, or from state that the model changes",
    )


def _next_call(capture: Capture, first: Recording, latest: Recording) -> Recording:
    try:
        record = record_next_run(capture, latest.recorder, latest.recorder.flags)
    except Exception:
        if blamed := _to_blame(first, latest):
            raise _UnrepeatableError(blamed) from None
        raise
    for change in record.left_over:
        if change.is_lasting():
            raise _UnrepeatableError(
                next((old for old in first.changes if old.label == change.label), change)
            )
    if record.recorder.refusals:
        raise record.recorder.refusals[0].error()
    return record


def _to_blame(first: Recording, second: Recording) -> Change | None:
    """The change to name in a refusal: best one of something that the model went on to decide by."""
    decided = {fact.place.label for fact in _differing(first.cases[0], second.cases[0])}
    own = [change for change in first.changes if change.owner is None]
    own.sort(key=lambda change: (change.label not in decided, isinstance(change.before, Tensor)))
    return next(iter(own), None)


def _differing(ours: list[Fact], theirs: list[Fact]) -> list[Fact]:
    """The facts of `ours` that are not among `theirs`."""
    expected = {fact[:2]: fact.expected for fact in theirs}
    return [
        fact for fact in ours if fact[:2] not in expected or not _equal(fact.expected, expected[fact[:2]])
    ]


def _equal(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and not isinstance(one, Tensor) and bool(one == other))


def _is_same(one: Recording, other: Recording) -> bool:
    return (
        not one.recorder.used_after_closing
        and first_difference(one.steps, other.steps) is None
        and not _differing(one.cases[0], other.cases[0])
    )


def is_served(graph: Recording, call: Recording) -> bool:
    """Whether the graph of one record does what another call has done."""
    is_known = any(not _differing(call.cases[0], case) for case in graph.cases)
    return is_known and (len(graph.cases) > 1 or first_difference(graph.steps, call.steps) is None)


def _cached_tensors(first: Recording, second: Recording) -> dict[Step, Tensor]:
    """The steps by which the second call reads tensors that the first has computed from no input."""
    steps = set(second.steps)
    made = {id(t) for step, t in first.recorder.live_tensors() if not step.varies and step.op not in _STATE}
    reads = second.recorder.live_tensors()
    return {step: t for step, t in reads if step.op in _STATE and step in steps and id(t) in made}


def _sources(first: Recording, tensors: list[Tensor]) -> set[Step]:
    """The steps that these tensors, or the stores that only the first call makes, were computed from."""
    found = {step for step, tensor in first.recorder.live_tensors() if any(tensor is t for t in tensors)}
    for step in reversed(first.steps):
        if step in found:
            found.update(step.inputs())
    return found


def _only_fills_a_cache(first: Recording, lean: Recording, second: Recording) -> bool:
    """Whether the second call merely reuses what the first computed from no input.

    The graph computes that each time. From parameters, that is right only if `train()` drops the cache.
    """
    info, cached = first.recorder.info, _cached_tensors(first, second)
    may_read_state = info.overrides_train() and not first.recorder.flags[id(info.root)]
    if first.recorder.undo_log.wrote or (_is_from_tensors(first, cached) and not may_read_state):
        return False
    tensors = {id(tensor) for tensor in cached.values()}
    pairs = [*first.recorder.live_tensors(), *second.recorder.live_tensors()]
    values = {step: id(tensor) for step, tensor in pairs if id(tensor) in tensors}
    once = {place: step for place, step in first.stores.items() if place not in lean.stores}
    stored = {step: once[step.place].args[-1] for step in second.recorder.known.numbers if step.place in once}
    repeated = {*lean.stores.values(), *second.stores.values()}
    return same_use_of_inputs(first.steps, second.steps, values, stored, repeated)


def _is_from_tensors(first: Recording, cached: dict[Step, Tensor]) -> bool:
    numbers = first.recorder.known.numbers
    sources = _sources(first, list(cached.values()))
    return any(
        step.op in (*_STATE, "call_module") and step not in numbers and not _is_constant(first, step)
        for step in sources
    )


def _is_constant(record: Recording, step: Step) -> bool:
    return step.op == "get_attr" and step.target in record.recorder.info.constants.values


def _with_both_cases(first: Recording, lean: Recording, second: Recording) -> Recording:
    """The first call's graph also serves a model whose cache is filled, as long as with these very values."""
    cached, known = _cached_tensors(first, second), second.recorder.known
    once: dict[Place, Step] = {
        place: step for place, step in first.stores.items() if place not in lean.stores
    }
    sources = _sources(first, list(cached.values())) | {
        part for step in once.values() for part in _all_inputs(step)
    }
    ours = {step.place: value for step, value in first.recorder.known.numbers.items()}
    fixed = {step.place: ours[step.place] for step in sources if step in first.recorder.known.numbers}
    fixed |= {step.place: value for step, value in known.numbers.items() if step.place not in ours}
    filled = [fact_about(place, facts.EQUALS, value) for place, value in fixed.items()]
    for tensor in () if _is_from_tensors(first, cached) else cached.values():
        if (place := known.place_of_tensor(tensor)) is not None:
            filled.append(fact_about(place, facts.CONTENTS, tensor))
    # A flag that says "done" may be set, unless what was done is left out.
    flags = {place: step.args[-1] for place, step in once.items() if len(step.args) == 4}
    sets = {fact.place for fact in second.cases[0] if isinstance(fact.expected, set)}  # which it pins itself
    is_whole = not first.left_over and all(
        place.is_models and (place in sets or (place in flags and is_plain(flags[place]))) for place in once
    )
    if is_whole:
        filled += [fact_about(place, facts.EQUALS, flags[place]) for place in once.keys() - sets]
    # The model would keep what it has computed from these numbers, but the graph computes it each time.
    kept = [fact_about(place, facts.EQUALS, value) for place, value in fixed.items() if place in ours]
    cases = [first.cases[0] + kept, second.cases[0] + filled]
    return dataclasses.replace(first if is_whole else lean, cases=cases)


def _all_inputs(step: Step) -> set[Step]:
    found: set[Step] = set()
    pending = [step]
    while pending:
        new = set(pending.pop().inputs()) - found
        found |= new
        pending += new
    return found
