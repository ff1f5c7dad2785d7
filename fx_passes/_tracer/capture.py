"""The runs of one trace: plain ones, and those that are recorded."""

import contextlib
import dataclasses
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from fx_passes._differences import flattened
from fx_passes._entry_point import STARS
from fx_passes._torch_private import BUFFERS
from fx_passes._tracer import patches
from fx_passes._tracer.arguments import Example
from fx_passes._tracer.bytecode import compares_identities
from fx_passes._tracer.findings import refusal
from fx_passes._tracer.operations import Operations
from fx_passes._tracer.randomness import Generators
from fx_passes._tracer.recorder import Recorder
from fx_passes._tracer.rewriting import Rewriter
from fx_passes._tracer.runs import Run, sandbox
from fx_passes._tracer.sites import Site, current_site, is_users, site_of_error
from fx_passes._tracer.state import Change, Snapshot
from fx_passes._tracer.structures import Builder, Intake
from fx_passes._tracer.subject import Flags, Subject, joined
from fx_passes._tracer.tape import Role, Step

Outcome = dict[str, Any]  # what a call returned and left in its arguments, by path


@dataclasses.dataclass
class Record:
    steps: list[Step]
    recorder: Recorder
    stores: dict[str, Any]  # the attributes that the graph assigns, with what the example left in them
    changes: list[Change]  # all that it did to the model's Python objects


@contextlib.contextmanager
def _following(on_event: Callable[[FrameType, str, Any], Any]) -> Iterator[None]:
    before = sys.gettrace()
    sys.settrace(on_event)
    try:
        yield
    finally:
        sys.settrace(before)


class Capture:
    """Each run starts from the state that the model is in, and leaves it so."""

    def __init__(self, subject: Subject, example: Example, rewriter: Rewriter) -> None:
        self.subject = subject
        self.example = example
        self.rewriter = rewriter
        self.mode_changes_state = False  # whether `train()` does more than set flags
        self._executed: dict[CodeType, dict[str, Any]] = {}  # with its globals
        self._minds_identity = False

    def eagerly(self, flags: Flags, state: Snapshot) -> Outcome:
        """What the model really does. This also fills caches, so that no stand-in ends up in one."""
        executed: dict[CodeType, dict[str, Any]] = self._executed
        subject: Subject = self.subject

        def on_call(frame: FrameType, event: str, argument: Any) -> None:
            if frame.f_code not in executed:
                executed[frame.f_code] = frame.f_globals
                subject.seeds |= frame.f_globals is vars(torch.random)
                if is_users(frame.f_code.co_filename):
                    subject.find_generators(frame, state)

        with sandbox(subject, state) as effects:
            with _following(on_call):
                result = self.call(subject.call, Run(subject, effects, flags))
            for code, namespace in self._users_code():
                self._minds_identity |= compares_identities(code)
                self.rewriter.wants_isinstance(code, namespace)
            self.rewriter.rewrite()
            return result

    def _users_code(self) -> list[tuple[CodeType, dict[str, Any]]]:
        return [(code, namespace) for code, namespace in self._executed.items() if is_users(code.co_filename)]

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
        was_literal, self.subject.is_literal = self.subject.is_literal, True
        for code, namespace in self._users_code():
            self.rewriter.wants_type(code, namespace)
        return self.rewriter.rewrite() or not was_literal

    @contextlib.contextmanager
    def recorded(self, flags: Flags, state: Snapshot, kind: type[Recorder] = Recorder) -> Iterator[Record]:
        """Records until no code is left to rewrite. The model stays as the run left it, until the exit."""
        while True:
            with sandbox(self.subject, state) as effects:
                recorder = kind(self.subject, effects, flags, state, self.rewriter)
                try:
                    record = self.record_with(recorder)
                except _StandInError as failure:
                    if self.rewriter.rewrite() or self.become_literal():
                        continue
                    raise failure.args[0] from failure.__cause__
                if not self.rewriter.rewrite() and not self.subject.find_watchers(record.changes):
                    yield record
                    return

    def record_after(self, earlier: Run, flags: Flags) -> Record:
        """Records the next call, inside the sandbox of the earlier one, with the same inputs and draws."""
        earlier.generators.restore(of_torch=earlier.effects.drew)
        recorder = Recorder(self.subject, earlier.effects, flags, self.subject.snapshot(), self.rewriter)
        recorder.settings = earlier.settings
        earlier.effects.begin_again(self.example.tensors())
        try:
            return self.record_with(recorder)
        except _StandInError as failure:
            raise failure.args[0] from failure.__cause__

    def record_with(self, recorder: Recorder) -> Record:
        tape, intake = recorder.tape, Intake(recorder)
        recorder.state.drop_scratch()
        with tape.at(self.subject.site):
            args, kwargs = self._take_inputs(recorder, intake)
        try:
            result = self._execute(recorder, args, kwargs)
            with tape.at(self.subject.site):
                builder, changes = Builder(recorder, intake.steps), recorder.state.changes()
                stores = self._store(recorder, changes)
                intake.write_back(builder)
                output = builder.build(result)
                for pin, site in list(recorder.unused.values()):
                    with tape.at(site):
                        pin()
                return Record(tape.finish(output), recorder, stores, changes)
        finally:
            recorder.closed = True

    def _take_inputs(self, recorder: Recorder, intake: Intake) -> tuple[tuple[Any, ...], dict[str, Any]]:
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

    def _execute(self, recorder: Recorder, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operations = Operations(recorder)
        recorder.converted = operations.converted
        following = contextlib.nullcontext() if recorder.on_line is None else _following(recorder.on_line)
        try:
            with patches.applied(patches.for_recording(self.subject, self._executed)), operations, following:
                return recorder.execute(self.subject.call, args, kwargs)
        except Exception as error:
            refusals = recorder.refusals
            if refusals and refusals[-1].kind != "caught exception":
                raise _StandInError(refusals[0].error()) from None
            site = site_of_error(error.__traceback__) or self.subject.site
            problem = refusal(site, f"this runs eagerly, but with traced sizes it raises {error!r}")
            raise _StandInError(problem) from error

    def is_store(self, change: Change) -> bool:
        """Whether it assigns a buffer or a tensor attribute, which the graph can do too."""
        return (
            change.keeper is None
            and id(change.holder) in self.subject.paths
            and change.is_assignment_of(Tensor)
            and not change.involves(nn.Parameter)
        )

    def _store(self, recorder: Recorder, changes: list[Change]) -> dict[str, Any]:
        paths = self.subject.paths
        stores = {(paths[id(c.holder)], c.key): c.after for c in changes if self.is_store(c)}
        values = recorder.split(list(stores.values()))[1]  # every read comes before the first assignment
        for (path, name), value in zip(stores, values, strict=True):
            table = recorder.tape.add("get_attr", joined(path, BUFFERS))
            recorder.tape.call(operator.setitem, table, name, value, role=Role.EFFECT)
        return {joined(path, name): value for (path, name), value in stores.items()}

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

        with sandbox(self.subject, state) as effects, _following(on_event):
            self.call(self.subject.call, Run(self.subject, effects, flags))
        return found[0] if found else self.subject.site


class _StandInError(Exception):
    """The model raised in a recorded run, which may go better after a rewrite. It holds the refusal."""
