"""The runs of one trace: plain ones, and those that are recorded."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from fx_passes._live import facts
from fx_passes._live.facts import Fact
from fx_passes._live.places import MISSING, Place, put
from fx_passes._runtime.entry_point import STARS
from fx_passes._sandbox.arguments import Example
from fx_passes._sandbox.differences import flattened
from fx_passes._sandbox.findings import PASS_IT_IN, Finding, refusal
from fx_passes._sandbox.model import Flags, ModelInfo
from fx_passes._sandbox.randomness import Generators
from fx_passes._sandbox.runs import Run, rewind, sandbox
from fx_passes._sandbox.sites import Site, current_site, is_users, site_of_error
from fx_passes._sandbox.snapshot import Change, Snapshot
from fx_passes._sandbox.usage import following
from fx_passes._torch_private import GLOBAL_HOOKS, inside_autograd_function
from fx_passes._tracer.following.identities import identity_lines
from fx_passes._tracer.following.routing import Follower
from fx_passes._tracer.following.stores import recorded_stores
from fx_passes._tracer.recording import outside, patches, patching, settings
from fx_passes._tracer.recording.operations import Operations
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.rewriting.functions import Rewriter
from fx_passes._tracer.values.steps import OUTSIDE, Step
from fx_passes._tracer.values.structures import InputUnpacker, OutputBuilder

Outcome = dict[str, Any]  # what a call returned and left in its arguments, by path

_SEEDERS = ("manual_seed", "seed", "set_rng_state")


@dataclasses.dataclass
class Recording:
    steps: list[Step]
    recorder: Recorder
    changes: list[Change]  # all that it did to the model's Python objects
    stores: dict[Place, Step]  # by which the graph does the same
    left_over: list[Change]  # what it does not
    cases: list[list[Fact]]  # the graph holds while those of any one do
    lasting: list[Fact]  # the decisions that must still hold once the last leaf or hook has run

    def without(self, places: Collection[Place]) -> "Recording":
        """The same, but for these stores."""
        steps = self.recorder.tape.finish(self.steps[-1], {self.stores[place] for place in places})
        stores = {place: step for place, step in self.stores.items() if place not in places}
        return dataclasses.replace(self, steps=steps, stores=stores)


class Capture:
    """Each run starts from the state that the model is in, and leaves it so."""

    def __init__(self, subject: ModelInfo, example: Example, rewriter: Rewriter) -> None:
        self.subject = subject
        self.example = example
        self.rewriter = rewriter
        self.mode_changes_state = False  # whether `train()` does more than set flags
        self._minds_identity = False
        self._is_misled = False  # whether the latest run took one tensor for two
        self._not_initialised: set[tuple[int, Any]] = set()  # the globals that change on every call

    def eagerly(self, flags: Flags, state: Snapshot) -> Outcome:
        """What the model really does. This also fills caches, so that no stand-in ends up in one."""
        subject, kept = self.subject, list[Change]()
        while True:
            seeded = subject.seeds
            with sandbox(subject, state) as effects:
                with self.watched(run := Run(subject, effects, flags), state):
                    result = self.call(subject.call, run)
                changes = state.changes()
                subject.assigned |= {(id(change.holder), change.key): change for change in changes}
                is_settled = not self._keep_initialisation(state, changes, kept)
            if is_settled and seeded == subject.seeds:
                break
        for code, namespace in subject.usage.users_code():
            self._minds_identity |= bool(identity_lines(code, namespace))
            if code in subject.usage.lines:
                self.rewriter.wants_classes(code, namespace)
        self.rewriter.rewrite(state.seen.values())
        return result

    def watched(self, run: Run, state: Snapshot) -> "contextlib.AbstractContextManager[None, Any]":
        """Notes which code a plain run goes through."""
        subject: ModelInfo = self.subject

        def on_new(frame: FrameType) -> None:
            code = frame.f_code
            if frame.f_globals is vars(torch.random) and code.co_name in _SEEDERS:
                subject.seeds = True
            elif frame.f_globals is vars(torch) and code.co_name == "set_default_dtype":
                subject.sets_default_dtype = True
            elif is_users(code.co_filename):
                subject.find_generators(frame, state)

        def is_replaced(frame: FrameType) -> bool:
            if run.inside_leaf is not None or inside_autograd_function():
                return False
            if frame.f_code not in subject.usage.lines:
                subject.find_globals(frame, state)
            return True

        return subject.usage.watching(on_new, is_replaced)

    def _keep_initialisation(self, state: Snapshot, changes: list[Change], kept: list[Change]) -> bool:
        """Lets a global keep its first value, since what came with that, such as a registration, stays too.

        One that changes again is state, and gets its old value back. Says whether it has done either.
        """
        changed = {(id(change.holder), change.key) for change in changes}
        again = [change for change in kept if (id(change.holder), change.key) in changed]
        for change in again:
            put(change.holder, change.how, change.key, change.before)
            self._not_initialised.add((id(change.holder), change.key))
            kept.remove(change)
        firsts = [change for change in changes if _is_first_value(change)] if not kept and not again else []
        firsts = [change for change in firsts if (id(change.holder), change.key) not in self._not_initialised]
        kept += firsts
        keys = {(id(change.holder), change.key) for change in again + firsts}
        return bool(keys and state.accept(lambda change: (id(change.holder), change.key) in keys))

    def call(self, function: Callable[..., Any], run: Run) -> Outcome:
        values = self.example.copy(same_tensor_twice=True)
        result = run.execute(function, *self.example.as_call(values))
        parts = {**flattened(result, "result"), **flattened(values, "arguments")}
        for path, part in parts.items():
            if run.effects.wrote and isinstance(part, Tensor):  # the sandbox is about to undo that
                parts[path] = part.detach().clone().requires_grad_(part.requires_grad)
        return parts

    def become_literal(self) -> bool:
        """A last resort, for code that can tell stand-ins from what they stand for. False if it was tried."""
        was_literal = self.subject.is_literal
        self.subject.is_literal = self.subject.keeps_identity = True
        return not was_literal

    @contextlib.contextmanager
    def recorded(self, flags: Flags, state: Snapshot, kind: type[Recorder] = Recorder) -> Iterator[Recording]:
        """Records until no code is left to rewrite. The model stays as the run left it, until the exit."""
        while True:
            with sandbox(self.subject, state) as effects:
                recorder = kind(self.subject, effects, flags, state, self.rewriter)
                try:
                    record = self.record_with(recorder)
                except _StandInError as failure:
                    if self.rewriter.rewrite(state.seen.values()) or self.become_literal():
                        continue
                    raise failure.args[0] from failure.__cause__
                is_misled, self._is_misled = self._is_misled and not self.subject.keeps_identity, False
                self.subject.keeps_identity |= is_misled
                if not (
                    self.rewriter.rewrite(state.seen.values())
                    or self.subject.find_watchers(record.changes)
                    or is_misled
                ):
                    yield record
                    return

    def record_after(self, earlier: Run, flags: Flags) -> Recording:
        """Records the next call, inside the sandbox of the earlier one, with the same inputs and draws."""
        rewind(self.subject, earlier.effects, earlier.generators)
        recorder = Recorder(self.subject, earlier.effects, flags, self.subject.snapshot(), self.rewriter)
        recorder.settings = earlier.settings
        earlier.effects.begin_again(self.example.tensors())
        try:
            return self.record_with(recorder)
        except _StandInError as failure:
            raise failure.args[0] from failure.__cause__

    def record_with(self, recorder: Recorder) -> Recording:
        tape, usage = recorder.tape, self.subject.usage
        intake = InputUnpacker(recorder, usage=usage if recorder.follows_state else None)
        applied = patches.for_recording(self.subject, recorder.follows_state)
        follower = Follower(recorder, intake, patching.originals(applied))
        if recorder.follows_state:
            applied += follower.identities.patches()
            settings.assume_flags(recorder)
            outside.refuse_dates(recorder)
        recorder.state.drop_scratch()
        self.subject.threads.changes.clear()
        with tape.at(self.subject.site):
            args, kwargs = self._take_inputs(recorder, intake)
        try:
            with follower.active() if recorder.follows_state else contextlib.nullcontext():
                result = self._execute(recorder, applied, args, kwargs)
            self._is_misled = follower.identities.is_misled
            with tape.at(self.subject.site):
                return self._finish(recorder, intake, result)
        finally:
            recorder.closed = True

    def _finish(self, recorder: Recorder, intake: InputUnpacker, result: Any) -> Recording:
        tape, builder, changes = (
            recorder.tape,
            OutputBuilder(recorder, intake.steps),
            recorder.state.changes(),
        )
        end = len(tape.steps)
        intake.write_back(builder)
        output = builder.build(result)
        stores, left_over = recorded_stores(recorder.known, changes, builder, end)
        for pin, site in list(recorder.unused.values()):
            with tape.at(site):
                pin()
        steps = tape.finish(tape.add("output", "output", (output,)))
        recorder.refusals += self._hidden_inputs(recorder, steps)
        known = recorder.known
        return Recording(steps, recorder, changes, stores, left_over, [known.facts()], known.lasting(stores))

    def _hidden_inputs(self, recorder: Recorder, steps: list[Step]) -> Iterator[Finding]:
        site, known = self.subject.site, recorder.known
        for step in steps:
            if step.op == OUTSIDE:
                yield Finding(step.site, f"{step.target}, would be read once and for all", PASS_IT_IN)
        if recorder.arrays.has_written_to(a.value for a in known.arrays.values() if a.unexplained):
            yield Finding(site, "the model writes to a tensor, and reads its memory as a NumPy array")
        for change in self.subject.threads.changes_among(known.facts, known.place_of):
            yield Finding(site, f"the model waits for another thread, which sets {change.label}")
        if recorder.follows_state and any(map(facts.users_hooks, GLOBAL_HOOKS.values())):
            yield Finding(site, "a graph cannot hold a global module hook", "Register it on each module.")

    def _take_inputs(
        self, recorder: Recorder, intake: InputUnpacker
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        tape, root = recorder.tape, self.subject.root
        values = self.example.copy(same_tensor_twice=self._minds_identity)
        inputs = [
            (p.parameter, tape.add("placeholder", p.target, p.default)) for p in self.example.placeholders()
        ]
        for parameter, step in inputs:
            values[parameter.name] = intake.adopt(values[parameter.name], step, parameter.kind not in STARS)
        if self._minds_identity:
            for (one, first), (other, second) in itertools.combinations(intake.tensors, 2):
                relation = operator.is_ if one is other else operator.is_not
                recorder.assumptions.require(tape.lookup(relation, first, second))
        if self.mode_changes_state:
            recorder.assume_flag(root, recorder.flags[id(root)])
        return self.example.as_call(values)

    def _execute(
        self, recorder: Recorder, applied: list[patching.Patch], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        operations = Operations(recorder)
        recorder.converted = operations.converted
        lines = contextlib.nullcontext() if recorder.on_line is None else following(recorder.on_line)
        try:
            with patching.applied(applied), operations, lines:
                return recorder.execute(self.subject.call, args, kwargs)
        except Exception as error:
            refusals = recorder.refusals
            if refusals and refusals[-1].kind != "caught exception":
                raise _StandInError(refusals[0].error()) from None
            site = site_of_error(error.__traceback__) or self.subject.site
            problem = refusal(site, f"this runs eagerly, but with traced sizes it raises {error!r}")
            raise _StandInError(problem) from error

    def is_store(self, change: Change) -> bool:
        """Whether it assigns a buffer or a tensor attribute."""
        return (
            change.keeper is None
            and id(change.holder) in self.subject.paths
            and change.is_assignment_of(Tensor)
            and not change.involves(nn.Parameter)
        )

    def line_where(self, change: Change | None, flags: Flags) -> Site:
        """Runs the model line by line, to say where it makes this change or, given None, draws in Python."""
        state: Snapshot = self.subject.snapshot()
        generators: Generators = Generators()
        sites: list[Site] = [self.subject.site]
        found: list[Site] = []

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            if found or not is_users(frame.f_code.co_filename):
                return None
            if generators.advanced() if change is None else state.has_changed(change.label):
                found.append(sites[0])
            sites[0] = current_site(frame.f_back if event == "return" else frame)
            return on_event

        with sandbox(self.subject, state) as effects, following(on_event):
            self.call(self.subject.call, Run(self.subject, effects, flags))
        return found[0] if found else self.subject.site


def _is_first_value(change: Change) -> bool:
    is_unset = any(change.before is unset for unset in (MISSING, None, False))
    return (
        change.is_global and change.keeper is None and is_unset and not isinstance(change.holder, (list, set))
    )


class _StandInError(Exception):
    """The model raised in a recorded run, which may go better after a rewrite. It holds the refusal."""
