"""One recorded call of a model, from taking its inputs apart to storing what it changed."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Collection, Iterator

from torch.fx.proxy import TraceError

from fx_passes._live import facts
from fx_passes._live.facts import Fact
from fx_passes._live.places import Place
from fx_passes._runtime.entry_point import STARS
from fx_passes._sandbox.arguments import Example
from fx_passes._sandbox.code.diagnostics import CAUGHT_EXCEPTION, PASS_IT_IN, Diagnostic, obstacle, refusal
from fx_passes._sandbox.code.sites import site_of_error
from fx_passes._sandbox.model import Flags
from fx_passes._sandbox.runs import Run, rewind
from fx_passes._sandbox.state.snapshot import Change
from fx_passes._torch_private.modules import GLOBAL_HOOKS
from fx_passes._tracer.capture import Capture
from fx_passes._tracer.following.routing import Follower
from fx_passes._tracer.following.stores import recorded_stores
from fx_passes._tracer.recording import outside, patches, patching, settings
from fx_passes._tracer.recording.operations import Operations
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.sequences import Held, sequence_for
from fx_passes._tracer.values.steps import OUTSIDE, Step
from fx_passes._tracer.values.structures import InputUnpacker, OutputBuilder
from fx_passes._tracer.values.traced import is_really


@dataclasses.dataclass
class Recording:
    """The steps of one recorded call, and what that call did to the model."""

    steps: list[Step]
    recorder: Recorder
    changes: list[Change]  # all that it did to the model's Python objects
    stores: dict[Place, Step]  # by which the graph does the same
    left_over: list[Change]  # what the graph does not do
    cases: list[list[Fact]]  # the graph holds while the facts of any one case do
    lasting: list[Fact]  # the decisions that must still hold once the last leaf or hook has run
    compared_aliases: bool = False  # whether the model compared a tensor with our alias of it

    @property
    def only_computes(self) -> bool:
        """Whether the steps are calls of torch's own, none of which has written or drawn."""
        return self.recorder.undo_log.has_only_computed and not self.recorder.known.after

    def without(self, places: Collection[Place]) -> "Recording":
        """The recording without its stores to these places."""
        steps = self.recorder.log.finish(self.steps[-1], {self.stores[place] for place in places})
        stores = {place: step for place, step in self.stores.items() if place not in places}
        return dataclasses.replace(self, steps=steps, stores=stores)


class MismatchError(Exception):
    """A recorded run, or its graph, did not do what the model does. Another way of recording may."""

    def __init__(self, refusal: TraceError) -> None:
        super().__init__(refusal)
        self.refusal = refusal


def record_run(example: Example, recorder: Recorder) -> Recording:
    log, info, follows_state = recorder.log, recorder.info, recorder.follows_state
    inputs = InputUnpacker(recorder, usage=info.usage if follows_state else None)
    applied = patches.for_recording(recorder)
    follower = Follower(recorder, inputs, patching.originals(applied) | recorder.strategy.twins)
    if follows_state:
        applied += follower.identities.patches()
        settings.assume_flags(recorder)
        outside.refuse_dates(recorder)
    recorder.state.drop_scratch()
    info.threads.changes.clear()
    with log.at(info.site):
        args, kwargs = example.as_call(_take_inputs(example, recorder, inputs))
    try:
        with follower.active() if follows_state else contextlib.nullcontext():
            result = _execute(recorder, applied, args, kwargs)
        with log.at(info.site):
            recording = _finish(recorder, inputs, result)
        recording.compared_aliases = follower.identities.is_misled
        return recording
    finally:
        recorder.closed = True


def record_next_run(capture: Capture, earlier: Run, flags: Flags) -> Recording:
    """Records the next call, inside the sandbox of the earlier one, with the same inputs and draws."""
    info, undo_log = capture.info, earlier.undo_log
    rewind(info, undo_log)
    recorder = Recorder(info, undo_log, flags, info.snapshot(), capture.rewriter, capture.strategy)
    recorder.settings = earlier.settings
    undo_log.begin_again(capture.example.tensors())
    try:
        return record_run(capture.example, recorder)
    except MismatchError as mismatch:
        raise mismatch.refusal from mismatch.__cause__


def _take_inputs(example: Example, recorder: Recorder, inputs: InputUnpacker) -> dict[str, object]:
    log, root, strategy = recorder.log, recorder.info.root, recorder.strategy
    values = example.copy(same_tensor_twice=strategy.compares_identity)
    steps = [(p.parameter, log.add("placeholder", p.target, p.default)) for p in example.placeholders()]
    for parameter, step in steps:
        value = values[parameter.name]
        if (
            recorder.follows_paths
            and parameter.name in strategy.free_inputs
            and _can_be_free(recorder, value)
        ):
            recorder.assumptions.has_class(step, type(value))
            make = stand_in if type(value) is bool else sequence_for
            values[parameter.name] = make(recorder, value, step)
        else:
            values[parameter.name] = inputs.adopt(value, step, parameter.kind not in STARS)
    if strategy.compares_identity:
        for (one, first), (other, second) in itertools.combinations(inputs.tensors, 2):
            relation = operator.is_ if one is other else operator.is_not
            recorder.assumptions.require(log.lookup(relation, first, second))
    if strategy.mode_changes_state:
        recorder.assume_flag(root, recorder.flags[id(root)])
    return values


def _can_be_free(recorder: Recorder, value: object) -> bool:
    """Whether the model would take a stand-in for this flag or sequence."""
    if type(value) is bool:
        return not recorder.needs_real_bools
    return type(value) in (list, tuple) and not recorder.strategy.compares_identity


def _execute(
    recorder: Recorder, applied: list[patching.Patch], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    try:
        with patching.applied(applied), Operations(recorder):
            return recorder.execute(recorder.info.call, args, kwargs)
    except Exception as error:
        refusals = recorder.refusals
        if refusals and refusals[-1].kind != CAUGHT_EXCEPTION:
            raise MismatchError(refusals[0].error()) from None
        site = site_of_error(error.__traceback__) or recorder.info.site
        problem = refusal(site, f"this runs eagerly, but with traced sizes it raises {error!r}")
        raise MismatchError(problem) from error


def _finish(recorder: Recorder, inputs: InputUnpacker, result: object) -> Recording:
    log, known, changes = recorder.log, recorder.known, recorder.state.changes()
    for held in recorder.held.values():
        if is_really(held, Held):
            held.require_intact()
    builder, end = OutputBuilder(recorder, inputs.steps), len(log.steps)
    builder.require_buildable([result, *(change.after for change in changes)])
    builder.expect([result, *(change.after for change in changes)] if changes else ())
    inputs.write_back(builder)
    output = builder.build(result)
    stores, left_over = recorded_stores(known, changes, builder, end)
    for pin, site in list(recorder.unused.values()):
        with log.at(site):
            pin()
    steps = log.finish(log.add("output", "output", (output,)))
    recorder.refusals += _hidden_inputs(recorder, steps)
    return Recording(steps, recorder, changes, stores, left_over, [known.facts()], known.lasting(stores))


def _hidden_inputs(recorder: Recorder, steps: list[Step]) -> Iterator[Diagnostic]:
    site, known = recorder.info.site, recorder.known
    for step in steps:
        if step.op == OUTSIDE:
            yield obstacle(step.site, f"{step.target}, would be read once and for all", PASS_IT_IN)
    if recorder.arrays.has_written_to(a.value for a in known.arrays.values() if a.unexplained):
        yield obstacle(site, "the model writes to a tensor, and reads its memory as a NumPy array")
    for change in recorder.info.threads.changes_among(known.facts, known.place_of):
        yield obstacle(site, f"the model waits for another thread, which sets {change.label}")
    if recorder.follows_state and any(map(facts.users_hooks, GLOBAL_HOOKS.values())):
        yield obstacle(site, "a graph cannot hold a global module hook", "Register it on each module.")
