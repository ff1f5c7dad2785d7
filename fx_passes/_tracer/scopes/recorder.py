"""The recorder of a model that may take several paths. It notes each choice, and can force another."""

import collections
import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn, Protocol

from torch import Tensor, nn

from fx_passes._sandbox.code.bytecode import asks_is_true
from fx_passes._sandbox.code.sites import calling_frame
from fx_passes._sandbox.model import Flags, ModelInfo
from fx_passes._sandbox.runs import Run
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._sandbox.state.undo_log import UndoLog
from fx_passes._tracer.recording.bookkeeping import Handle, Watching
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.rewriting import traced_builtins
from fx_passes._tracer.rewriting.constructs import Construct
from fx_passes._tracer.rewriting.functions import Rewriter
from fx_passes._tracer.scopes.scout import Caller, Scout, callers
from fx_passes._tracer.values.assumptions import Learnt
from fx_passes._tracer.values.protocol import Integers
from fx_passes._tracer.values.sequences import Held, TracedSequence, sequence_for
from fx_passes._tracer.values.steps import READ, Step
from fx_passes._tracer.values.strategy import RestartError, ScopeKey, ScopePlan, Strategy
from fx_passes._tracer.values.traced import is_really, nested_map

ChoiceKey = tuple[str, int, int]  # the file, the line, and how many choices that line has made before
Forced = Mapping[ChoiceKey, int]
RAISES = "it raises"
_MOST_OPTIONS = 64


class Choice(NamedTuple):
    """A point where the model could have gone another way."""

    key: ChoiceKey
    guard: Step  # that assumes the way that it took
    about: Step
    outcome: int
    options: Sequence[int]
    is_expected: bool  # whether the other ways are followed by default
    callers: Sequence[Caller] = ()
    scopes: Sequence[ScopeKey] = ()  # that are open


class DeadEndError(BaseException):
    """A forced path cannot be followed. It holds the reason."""


class OpenScope(Protocol):
    """A scope that is running, as the recorder sees it."""

    plan: ScopePlan
    construct: Construct

    def counts(self, step: Step) -> bool:
        """Whether a number depends on which round this is."""
        raise NotImplementedError

    def learn_list(self, value: object) -> bool:
        """Has later runs hand this list to the graph before the scope. False if it was made inside."""
        raise NotImplementedError

    def unmute(self) -> None:
        """Ends the rounds that run unrecorded."""

    def give_up(self, problem: str) -> NoReturn:
        """Has later runs record the construct as if it were no scope."""
        raise NotImplementedError


@dataclasses.dataclass
class _Memory:
    """What a scope must forget when it ends, since another path or round may not have learnt it."""

    assumptions: Learnt
    unused: set[int]
    forced: dict[Step, int]
    bindings: list[tuple[Tensor, Step]] = dataclasses.field(default_factory=list)


class PathRecorder(Scout):
    """Makes each decision a guard of its own, so that runs can be merged where they part."""

    follows_paths = True

    def __init__(
        self,
        info: ModelInfo,
        undo_log: UndoLog,
        flags: Flags,
        state: Snapshot,
        rewriter: Rewriter,
        strategy: Strategy,
        forced: Forced,
        watched: "Callable[[Run], contextlib.AbstractContextManager[object, bool | None]] | None" = None,
    ) -> None:
        super().__init__(info, undo_log, flags, state, rewriter, strategy)
        self.forced = forced
        # No plain run shows whether a forced one was misled by `is True`.
        self.needs_real_bools: bool = any(map(asks_is_true, info.usage.lines))
        self.watching: Watching | None = None if watched is None else functools.partial(watched, self)
        self.choices: list[Choice] = []
        self.flag_steps: dict[str, list[Step]] = {}  # they hold on every path, so the graph begins with them
        self.open_scopes: list[OpenScope] = []
        self.takers: dict[object, object] = {}  # by the frame of each generator that a `for` is advancing
        self.used_scopes: list[ScopePlan] = []
        self.no_rounds: Choice | None = None  # by which the latest loop would have had none
        self._latest_snapshot: Snapshot | None = None  # of the model, as the latest scope found it
        self.is_muted = False
        self.order: dict[ChoiceKey, int] = {}
        self._counts: collections.Counter[tuple[str, int]] = collections.Counter()
        self._forced_steps: dict[Step, int] = {}
        self._memories: list[_Memory] = []

    def is_open(self) -> bool:
        return super().is_open() and not self.is_muted

    def snapshot(self) -> Snapshot:
        """Of the model as it is now. A deep one has many scopes, and seldom changes between them."""
        self._latest_snapshot = latest = self.info.snapshot(self._latest_snapshot)
        self.info.threads.share(snapshot := latest.branch())
        return snapshot

    def forget_snapshot(self) -> None:
        self._latest_snapshot = None

    def next_key(self) -> ChoiceKey:
        site = self.log.site()
        self._counts[site[:2]] += 1
        key = site.file, site.line, self._counts[site[:2]]
        self.order[key] = len(self.order)
        return key

    def decide(self, step: Step, outcome: bool, integers: Integers | None) -> bool:
        if step in self._forced_steps:
            return bool(self._forced_steps[step])
        self.wants_twin_of(min, max)
        is_expected = self.turns_a_loop(step) or self._turns_an_open_loop() or self.is_moving(step)
        if not is_expected:
            is_natural = not self.forced or self.log.site()[:2] in self.strategy.two_sided
            is_expected = is_natural and self.is_two_sided(step, outcome)
        key, length = self.next_key(), len(self.log.steps)
        taken = bool(self.forced.get(key, outcome))
        self.assumptions.decided(step, taken)
        if len(self.log.steps) > length:
            guard = self.log.steps[-1]
            self.choices.append(Choice(key, guard, step, taken, (False, True), is_expected, *self._where()))
        if taken != outcome:  # the values contradict it, so nothing may be concluded from it
            self._forced_steps[step] = taken
        else:
            self.assumptions.learn(step, outcome, integers)
        return taken

    def _where(self) -> tuple[list[Caller], list[ScopeKey]]:
        return callers(), [scope.construct.key for scope in self.open_scopes]

    def _turns_an_open_loop(self) -> bool:
        site = self.log.site()
        loops = [scope.construct for scope in self.open_scopes if scope.construct.site.file == site.file]
        return any(site.line in lines for loop in loops if loop.is_loop for lines in loop.turns)

    def pin(self, step: Step, value: object) -> object:
        if self.rewriter.wants(calling_frame(), traced_builtins.CONVERTERS):
            return value
        options = self.options.get(step) or self._layers_indexed(step) or self._remainders(step)
        if isinstance(value, int) and len(options) <= _MOST_OPTIONS and value in options:
            self.want_loops_here()
            return self._choose(step, value, options)
        if any(scope.plan.items for scope in self.open_scopes):  # it may be an index of their list
            self.strategy.hold_lists_whole()
        for scope in self.open_scopes:
            if scope.counts(step):
                scope.give_up("Python needs the number of a round")
        return self.pin_as_it_is(step, value)

    def _layers_indexed(self, step: Step) -> Sequence[int]:
        """For the number of an expert, every one that its list has."""
        frame = calling_frame()
        layers = frame.f_locals.get("self") if frame.f_globals is vars(nn.modules.container) else None
        is_data = step.varies and not self.assumptions.is_size(step)
        return range(len(layers)) if is_data and isinstance(layers, nn.ModuleList) else ()

    def _remainders(self, step: Step) -> Sequence[int]:
        """For `count % 3`, all three."""
        divisor = step.args[1] if step.target is operator.mod else None
        return range(divisor) if type(divisor) is int and self.is_moving(step) else ()

    def _choose(self, step: Step, value: int, options: Sequence[int]) -> int:
        if step in self._forced_steps:
            return self._forced_steps[step]
        key = self.next_key()
        taken, length = self.forced.get(key, value), len(self.log.steps)
        self.varying_keys.add(taken)
        self.assumptions.require(self.log.lookup(operator.eq, step, taken))
        if len(self.log.steps) > length:
            self.choices.append(Choice(key, self.log.steps[-1], step, taken, options, True, *self._where()))
        self._forced_steps[step] = taken
        return taken

    def varying_sequence(self, value: Sequence[object], step: Step) -> TracedSequence | None:
        super().varying_sequence(value, step)
        has_loop = any(plan.problem is None for plan in self.strategy.scopes.values())
        return sequence_for(self, value, step) if step.varies and has_loop else None

    def may_be_empty(self) -> None:
        if self.no_rounds is not None:
            self.choices.append(self.no_rounds)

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
            if key in self.unused:
                pin, site = self.unused.pop(key)
                with self.log.at(site):
                    pin()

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
                if is_really(held, Held):
                    held.accept_changes()

    def record(
        self, target: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        if self.is_muted:  # a `Dims` from before the loop has its names in a handle
            args, kwargs = nested_map(
                (args, kwargs), lambda part: part.value if type(part) is Handle else part
            )
        return super().record(target, args, kwargs)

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
                raise DeadEndError(f"{RAISES} {type(error).__name__}: {error}") from None
            self.blame_scope(f"with traced values it raises {error!r}")
            raise
        finally:
            self.forget_snapshot()  # the recorder of every run is kept to the end
            for scope in reversed(self.open_scopes):
                scope.unmute()
        return result

    def blame_scope(self, problem: str) -> None:
        """Has the next run do without the latest scope, if there was one."""
        for plan in [*self.used_scopes, *(scope.plan for scope in self.open_scopes)][-1:]:
            plan.problem = problem
            raise RestartError
