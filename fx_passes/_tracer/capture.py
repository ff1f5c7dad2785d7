"""Records the model in one mode, and makes sure that the record can stand for the model."""

import contextlib
import dataclasses
import dis
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from fx_passes._torch_private import BUFFERS
from fx_passes._tracer import patches
from fx_passes._tracer.arguments import STARS, Example
from fx_passes._tracer.comparison import Outcome, outcome
from fx_passes._tracer.effects import Effects
from fx_passes._tracer.findings import AS_LEAF, refusal
from fx_passes._tracer.operations import Operations
from fx_passes._tracer.randomness import Generators
from fx_passes._tracer.recorder import Recorder
from fx_passes._tracer.rewriting import Rewriter
from fx_passes._tracer.runs import Flags, Run, sandbox
from fx_passes._tracer.sites import Site, current_site, is_users, site_of_error
from fx_passes._tracer.state import MISSING, Change, Snapshot
from fx_passes._tracer.structures import Builder, Intake
from fx_passes._tracer.subject import Subject, joined
from fx_passes._tracer.tape import Role, Step, first_difference
from tensorlike._recording import recording

_WARM_UP = "If it is a cache or a first-call initialisation, call the model once before tracing. " + AS_LEAF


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


@functools.lru_cache(maxsize=4096)
def _compares_identity(code: CodeType) -> bool:
    """Whether it could tell `f(x, x)` from `f(x, y)`."""
    if not is_users(code.co_filename):
        return False
    if dis.opmap["IS_OP"] not in code.co_code[::2]:
        return "id" in code.co_names
    pairs = itertools.pairwise(dis.get_instructions(code))
    constants = ("LOAD_CONST", "LOAD_GLOBAL")
    return "id" in code.co_names or any(b.opname == "IS_OP" and a.opname not in constants for a, b in pairs)


class Capture:
    """The runs of one trace. Each starts from the state that the model is in, and leaves it so."""

    def __init__(self, subject: Subject, example: Example, rewriter: Rewriter) -> None:
        self.subject = subject
        self.example = example
        self.rewriter = rewriter
        self.executed: dict[CodeType, dict[str, Any]] = {}  # with its globals
        self.minds_identity = False
        self.mode_changes_state = False  # whether `train()` does more than set flags

    def eagerly(self, flags: Flags, state: Snapshot) -> Outcome:
        """What the model really does. This also fills caches, so that no stand-in ends up in one."""

        def on_call(frame: FrameType, event: str, argument: Any) -> None:
            self.executed[frame.f_code] = frame.f_globals

        with sandbox(self.subject, state) as effects:
            try:
                with _following(on_call):
                    values, result = self.call(self.subject.call, Run(self.subject, effects, flags))
            finally:
                self.subject.seeds |= any(space is vars(torch.random) for space in self.executed.values())
            self.minds_identity |= any(map(_compares_identity, self.executed))
            return outcome(result, values, effects)

    def call(self, function: Callable[..., Any], run: Run) -> tuple[dict[str, Any], Any]:
        values = self.example.copy(same_tensor_twice=True)
        with recording(None):
            return values, run.execute(function, *self.example.as_call(values))

    def record(self, flags: Flags, state: Snapshot) -> Record:
        """Records a run, and refuses if a later call would not do the same."""
        while True:
            with sandbox(self.subject, state) as effects:
                generators = Generators()
                record = self.record_once(flags, state, effects)
                if record is None:
                    continue
                if record.recorder.refusals:
                    raise record.recorder.refusals[0].error()
                advanced = [] if self.subject.chosen else generators.advanced()
                problem = None
                if not advanced and (
                    record.changes or record.recorder.uses_constants or record.recorder.flags_written
                ):
                    problem = self._second_call_problem(record, effects)
            if self.rewriter.rewrite():
                continue
            if advanced:
                site = self.line_where(lambda: bool(generators.advanced()), flags, state)
                detail = f"a number from {advanced[0].__name__} would be drawn once and for all"
                raise refusal(
                    site, detail, "Draw with torch, or move it into a submodule and name that in leaves=."
                )
            if isinstance(problem, Change):
                site = self.line_where(functools.partial(state.has_changed, problem.label), flags, state)
                remedy = (
                    _WARM_UP if problem.before in (None, MISSING) else "Keep it in a buffer. Or: " + AS_LEAF
                )
                raise refusal(site, f"the model changes {problem.label}, which a graph cannot hold", remedy)
            if problem is not None:
                raise problem
            return record

    def _second_call_problem(self, first: Record, effects: Effects) -> Change | Exception | None:
        state = self.subject.snapshot()
        own = [change for change in first.changes if change.keeper is None]
        suspects = sorted(own, key=lambda change: isinstance(change.before, Tensor) and self.is_store(change))
        try:
            second = self.record_once(first.recorder.flags, state, effects, rewrite=False)
        except Exception as error:  # noqa: BLE001  # reported by the caller
            return suspects[0] if suspects else error
        assert second is not None
        for change in second.changes:
            if change.is_lasting():
                return next((earlier for earlier in own if earlier.label == change.label), change)
        step = first_difference(first.steps, second.steps)
        if step is None and not first.recorder.used_after_closing:
            return None
        if suspects:
            return suspects[0]
        return refusal(
            step.site if step else self.subject.site,
            "a second call does something else here: a value reaches this line from outside torch, "
            "from another thread, or from state that the model changes",
        )

    def record_once(
        self,
        flags: Flags,
        state: Snapshot,
        effects: Effects,
        rewrite: bool = True,
        kind: type[Recorder] = Recorder,
    ) -> Record | None:
        """None if code has been rewritten, and the run must be repeated."""
        subject = self.subject
        recorder = kind(subject, effects, flags, state, self.rewriter)
        tape, intake, operations = recorder.tape, Intake(recorder), Operations(recorder)
        tape.fixed_site = subject.site
        values = self.example.copy(same_tensor_twice=self.minds_identity)
        inputs = {p: tape.add("placeholder", p.target, p.default) for p in self.example.placeholders()}
        for (parameter, _, _), step in inputs.items():
            values[parameter.name] = intake.adopt(values[parameter.name], step, parameter.kind not in STARS)
        if self.minds_identity:
            for (one, first), (other, second) in itertools.combinations(intake.tensors, 2):
                recorder.assumptions.require(
                    tape.lookup(operator.is_ if one is other else operator.is_not, first, second)
                )
        if self.mode_changes_state:
            recorder.assume_flag(subject.root, flags[id(subject.root)])
        args, kwargs = self.example.as_call(values)
        tape.fixed_site = None
        try:
            with patches.applied(patches.for_recording(self.executed)), recording(recorder), operations:
                recorder.operations = operations
                with contextlib.nullcontext() if kind is Recorder else _following(recorder.on_line):
                    result = recorder.execute(subject.call, args, kwargs)
        except Exception as error:
            recorder.closed = True
            if rewrite and (self.rewriter.rewrite() or self.rewrite_type_calls()):
                return None
            if recorder.refusals and not recorder.refusals[-1].detail.startswith("the model catches"):
                raise recorder.refusals[0].error() from None
            site = site_of_error(error.__traceback__) or subject.site
            raise refusal(site, f"this runs eagerly, but with traced sizes it raises {error!r}") from error
        tape.fixed_site = subject.site
        builder = Builder(recorder, intake.steps)
        changes = state.changes()
        stores = self._store(recorder, changes)
        intake.write_back(builder)
        output = builder.build(result)
        for pin, tape.fixed_site in list(recorder.unused.values()):
            pin()
        tape.fixed_site = subject.site
        steps = tape.finish(output)
        recorder.closed = True
        return None if rewrite and self.rewriter.rewrite() else Record(steps, recorder, stores, changes)

    def rewrite_type_calls(self) -> bool:
        """A last resort, for code that asks `type(size) is int`."""
        for code, namespace in self.executed.items():
            if is_users(code.co_filename):
                self.rewriter.wants_type(code, namespace)
        return self.rewriter.rewrite()

    def is_store(self, change: Change) -> bool:
        values = (change.before, change.after)
        return (
            isinstance(change.holder, nn.Module)
            and id(change.holder) in self.subject.paths
            and change.keeper is None
            and change.after is not MISSING
            and any(isinstance(value, Tensor) for value in values)
            and all(value is None or value is MISSING or isinstance(value, Tensor) for value in values)
        )

    def _store(self, recorder: Recorder, changes: list[Change]) -> dict[str, Any]:
        """Makes the graph assign the buffers and tensor attributes that the model assigned."""
        stores = {}
        for change in changes:
            is_parameter = isinstance(change.before, nn.Parameter) or isinstance(change.after, nn.Parameter)
            if change.keeper is None and is_parameter and isinstance(change.holder, nn.Module):
                recorder.refuse(f"the model replaces the parameter {change.label}", "Change it in place.")
            elif change.keeper is not None and recorder.changed_from_outside(change.keeper):
                recorder.refuse(
                    f"the model changes {change.label}, which belongs to a leaf", "Change it in place."
                )
            elif self.is_store(change):
                stores[self.subject.paths[id(change.holder)], change.key] = change.after
        values = recorder.split(list(stores.values()))[1]  # every read comes before the first assignment
        for (path, name), value in zip(stores, values, strict=True):
            table = recorder.tape.add("get_attr", joined(path, BUFFERS))
            recorder.tape.call(operator.setitem, table, name, value, role=Role.EFFECT)
        return {joined(path, name): value for (path, name), value in stores.items()}

    def line_where(self, has_happened: Callable[[], bool], flags: Flags, state: Snapshot) -> Site:
        """Runs the model line by line, to say where it does something that the tracer saw only afterwards."""
        latest, found = self.subject.site, None

        def on_event(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal latest, found
            if found is not None or not is_users(frame.f_code.co_filename):
                return None
            if has_happened():
                found = latest
            latest = current_site(frame.f_back if event == "return" else frame) or latest
            return on_event

        with sandbox(self.subject, state) as effects, _following(on_event):
            self.call(self.subject.call, Run(self.subject, effects, flags))
        return found or self.subject.site
