"""The recorder of a model that may take several paths. It notes each choice, and can force another."""

import collections
import contextlib
import dataclasses
import linecache
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn

from fx_passes._sandbox.code import bytecode
from fx_passes._sandbox.code.sites import calling_frame, is_users
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.rewriting import traced_builtins
from fx_passes._tracer.rewriting.constructs import Construct, constructs_around, nested
from fx_passes._tracer.values.protocol import Integers
from fx_passes._tracer.values.sequences import TracedSequence, sequence_for
from fx_passes._tracer.values.steps import READ, Role, Step
from fx_passes._tracer.values.strategy import RestartError, ScopePlan
from tensorlike._internal import Site

ChoiceKey = tuple[str, int, int]  # the file, the line, and how many choices that line has made before
_MOST_OPTIONS = 256


class Caller(NamedTuple):
    code: CodeType
    namespace: dict[str, object]
    site: Site


class Choice(NamedTuple):
    """A point where the model could have gone another way."""

    key: ChoiceKey
    guard: Step  # that assumes the way that it took
    about: Step
    outcome: int
    options: Sequence[int]
    is_expected: bool  # whether calls take the other ways sooner or later, whatever their inputs
    callers: list[Caller]  # innermost first


class DeadEndError(BaseException):
    """A forced path cannot be followed. It holds the reason."""


def callers() -> list[Caller]:
    """The frames of the user's that are running in the model."""
    frames = []
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name == "enter_model":
            break
        if is_users(frame.f_code.co_filename):
            frames.append(Caller(frame.f_code, frame.f_globals, Site.of_frame(frame)))
    return frames


class Scout(Recorder):
    """Records a flat graph, but ends the run as soon as a loop or a choice shows that none will do."""

    def want(self, construct: Construct, caller: Caller, counts_rounds: bool = False) -> bool:
        """Has later runs record a construct as a scope. False if that was known."""
        if construct.key in self.strategy.scopes:
            return False
        self.strategy.scopes[construct.key] = ScopePlan(counts_rounds=counts_rounds)
        self.rewriter.wants_constructs(caller.code, caller.namespace)
        return True

    def _want_loops_here(self) -> None:
        """Python is about to depend on a length, and may well do so in order to loop."""
        for caller in callers()[:1]:
            opnames = (each.opname for code in nested(caller.code) for each in bytecode.instructions(code))
            loops = constructs_around(caller.site) if "GET_ITER" in opnames else ()
            if any([self.want(loop, caller) for loop in loops if loop.kind == "for"]):  # noqa: C419  # all of them
                raise RestartError

    def _want_loops_ended_by(self, condition: Step) -> None:
        for caller in callers() if condition.varies or self.is_expected(condition) else ():
            last = max((line or 0 for _, _, line in caller.code.co_lines()), default=0)
            text = "".join(linecache.getlines(caller.site.file)[caller.code.co_firstlineno - 1 : last])
            for loop in constructs_around(caller.site) if "while" in text or "break" in text else ():
                is_ended = caller.site.line in loop.exit_lines and not self.assumptions.is_of_ranks(condition)
                if loop.kind != "statement" and is_ended and self.want(loop, caller, counts_rounds=True):
                    raise RestartError

    def pin(self, step: Step, value: Any) -> object:
        if self.is_varying_size(step, value):
            self._want_loops_here()
        if step in self.options:
            raise RestartError
        return super().pin(step, value)

    def is_varying_size(self, step: Step, value: object) -> bool:
        assumptions = self.assumptions
        return (
            step.varies and not assumptions.is_of_ranks(step) and not assumptions.is_written_out(step, value)
        )

    def decide(self, step: Step, outcome: bool, integers: Integers | None) -> bool:
        self._want_loops_ended_by(step)
        if self.is_expected(step):
            raise RestartError
        return super().decide(step, outcome, integers)

    def varying_sequence(self, value: Sequence[object], step: Step) -> TracedSequence | None:
        if step.varies:
            self._want_loops_here()
        return None

    def is_expected(self, condition: Step) -> bool:
        """Whether a condition comes from a draw or from state that calls change, and not from an input."""
        seen, pending, is_moving = {condition}, [condition], False
        while pending:
            step = pending.pop()
            step = self.carried_from.get(step, step)
            if step.op == "placeholder" or step.op == "call_module":
                return False
            is_moving |= step in self.draws or (step.op == READ and self._is_changed(step))
            is_measure = step.role is Role.LOOKUP and (step.target == "dim" or step.args[1:] == ("shape",))
            new = set() if is_measure or step in self.draws else set(step.inputs()) - seen
            seen |= new
            pending += new
        return is_moving

    def _is_changed(self, read: Step) -> bool:
        parent = self.info.state.at(read.place._replace(steps=read.place.steps[:-1]))
        is_assigned = (
            bool(read.place.steps) and (id(parent), read.place.steps[-1][1]) in self.strategy.assigned
        )
        return is_assigned or read.place[:2] in self.strategy.held_lists


@dataclasses.dataclass
class _Memory:
    """What a scope must forget when it ends, since another path or round may not have learnt it."""

    assumptions: object
    unused: set[int]
    forced: dict[Step, bool]
    bindings: list[tuple[Tensor, Step]] = dataclasses.field(default_factory=list)


class PathRecorder(Scout):
    """Makes each decision a guard of its own, so that runs can be merged where they part."""

    forced: Mapping[ChoiceKey, int] = {}

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.choices: list[Choice] = []
        self.flag_steps: dict[str, list[Step]] = {}  # they hold on every path, so the graph begins with them
        self.open_scopes: list[Any] = []
        self.used_scopes: list[ScopePlan] = []
        self.is_muted = False
        self.order: dict[ChoiceKey, int] = {}
        self._counts: collections.Counter[tuple[str, int]] = collections.Counter()
        self._forced_steps: dict[Step, bool] = {}
        self._memories: list[_Memory] = []

    def is_open(self) -> bool:
        return super().is_open() and not self.is_muted

    def next_key(self) -> ChoiceKey:
        site = self.log.site()
        self._counts[site[:2]] += 1
        key = site.file, site.line, self._counts[site[:2]]
        self.order[key] = len(self.order)
        return key

    def decide(self, step: Step, outcome: bool, integers: Integers | None) -> bool:
        if step in self._forced_steps:
            return self._forced_steps[step]
        self.wants_twin_of(min, max)
        self._want_loops_ended_by(step)
        key, length = self.next_key(), len(self.log.steps)
        taken = bool(self.forced.get(key, outcome))
        self.assumptions.decided(step, taken)
        if len(self.log.steps) > length:
            choice = Choice(
                key, self.log.steps[-1], step, taken, (False, True), self.is_expected(step), callers()
            )
            self.choices.append(choice)
        if taken != outcome:  # the values contradict it, so nothing may be concluded from it
            self._forced_steps[step] = taken
        else:
            self.assumptions.learn(step, outcome, integers)
        return taken

    def pin(self, step: Step, value: Any) -> object:
        if self.rewriter.wants(calling_frame(), traced_builtins.CONVERTERS):
            return value
        for scope in self.open_scopes:
            if scope.counts(step):
                scope.give_up("Python needs the number of a round")
        options = self.options.get(step) or self._layers_indexed(step)
        if options and len(options) <= _MOST_OPTIONS and value in options:
            return self._choose(step, value, options)
        if self.is_varying_size(step, value):
            self._want_loops_here()
        return Recorder.pin(self, step, value)

    def _layers_indexed(self, step: Step) -> Sequence[int]:
        """For the number of an expert, every one that its list has."""
        frame: FrameType = calling_frame()
        layers = frame.f_locals.get("self") if frame.f_globals is vars(nn.modules.container) else None
        is_data = step.varies and not self.assumptions.is_size(step)
        return range(len(layers)) if is_data and isinstance(layers, nn.ModuleList) else ()

    def _choose(self, step: Step, value: int, options: Sequence[int]) -> int:
        key = self.next_key()
        taken, length = self.forced.get(key, value), len(self.log.steps)
        self.assumptions.require(self.log.lookup(operator.eq, step, taken))
        if len(self.log.steps) > length:
            self.choices.append(Choice(key, self.log.steps[-1], step, taken, options, True, callers()))
        return taken

    def varying_sequence(self, value: Sequence[object], step: Step) -> TracedSequence | None:
        super().varying_sequence(value, step)
        has_loop = any(plan.problem is None for plan in self.strategy.scopes.values())
        return sequence_for(self, value, step) if step.varies and has_loop else None

    def assume_flag(self, module: nn.Module, value: bool) -> None:
        if self.is_muted:
            return
        path, length = self.info.paths.get(id(module)), len(self.log.steps)
        super().assume_flag(module, value)
        if path is not None and (not self.paused or self.info.is_leaf(module)):
            self.flag_steps.setdefault(path, self.log.steps[length:])
            del self.log.steps[length:]

    def bind(self, tensor: Tensor, step: Step) -> None:
        if self._memories and (before := self.bound_step(tensor)) is not None:
            self._memories[-1].bindings.append((tensor, before))
        super().bind(tensor, step)

    def begin_round(self) -> None:
        """From here to `end_round`, steps run only on some calls, or several times."""
        self.log.forget_lookups()
        self._memories.append(_Memory(self.assumptions.saved(), set(self.unused), dict(self._forced_steps)))

    def pin_unused(self) -> None:
        for key in [key for key in self.unused if key not in self._memories[-1].unused]:
            pin, site = self.unused.pop(key, (None, Site()))
            with self.log.at(site):
                pin() if pin else None

    def end_round(self) -> None:
        memory = self._memories.pop()
        self.log.forget_lookups()
        self.assumptions.restore(memory.assumptions)
        self._forced_steps = memory.forced
        for tensor, step in reversed(memory.bindings):  # an in-place operation has given it a step of its own
            Recorder.bind(self, tensor, step)

    def drop_round(self, length: int) -> None:
        """Takes back the start of a round that ran unrecorded."""
        self.unused = {key: pin for key, pin in self.unused.items() if key in self._memories[-1].unused}
        self.log.steps[length:] = [step for step in self.log.steps[length:] if step.op in (READ, "get_attr")]
        self.end_round()

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Runs the model unrecorded, with stand-ins as plain values."""
        self.is_muted = True
        try:
            with self.pause(), self.drawing():
                yield
        finally:
            self.is_muted = False
            for held in self.held.values():
                if isinstance(held, TracedSequence):
                    held.accept_changes()

    def execute(
        self, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        try:
            result = super().execute(function, args, kwargs)
            for scope in self.open_scopes:
                scope.give_up("an exception leaves it")
        except Exception as error:
            if self.rewriter.has_wishes:
                raise
            if self.forced:
                raise DeadEndError(f"it raises {type(error).__name__}: {error}".partition("\n")[0]) from None
            self.blame_scope(f"with traced values it raises {error!r}")
            raise
        finally:
            for scope in reversed(self.open_scopes):
                scope.unmute()
        return result

    def blame_scope(self, problem: str) -> None:
        """Has the next run do without the latest scope, if there was one."""
        for plan in [*self.used_scopes, *(scope.plan for scope in self.open_scopes)][-1:]:
            plan.problem = problem
            raise RestartError
