"""Records the paths of a model in one mode: for each example, each state that calls lead to, each choice."""

import collections
import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch.fx.proxy import TraceError

from fx_passes._live import facts
from fx_passes._live.facts import Fact
from fx_passes._live.places import Place
from fx_passes._live.watch import Watch
from fx_passes._sandbox.arguments import Example
from fx_passes._sandbox.code.diagnostics import AS_LEAF, DRAW_WITH_TORCH, refusal
from fx_passes._sandbox.differences import Observation
from fx_passes._sandbox.model import Flags
from fx_passes._sandbox.observation import observe
from fx_passes._sandbox.runs import Run, sandbox
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._tracer.building import with_watches
from fx_passes._tracer.capture import Capture
from fx_passes._tracer.driver import drive
from fx_passes._tracer.paths.blocks import steps_of
from fx_passes._tracer.paths.tree import ConflictError, Tree
from fx_passes._tracer.recorded_run import Recording
from fx_passes._tracer.rewriting.constructs import constructs_around
from fx_passes._tracer.scopes.recorder import Choice, ChoiceKey, DeadEndError, PathRecorder
from fx_passes._tracer.values.sequences import can_be_traced
from fx_passes._tracer.values.steps import Step
from fx_passes._tracer.values.strategy import RestartError
from tensorlike._internal import Site

History = tuple[Example, ...]  # the calls that lead to a state
Forced = Mapping[ChoiceKey, int]
_MOST_STATES, _MOST_FORCED_RUNS = 8, 512


class Trial(NamedTuple):
    """A call that the graph must repeat."""

    history: History
    example: Example
    expected: Observation


class Explorer:
    """One attempt. It ends with a `RestartError` whenever it has learnt something that changes the runs."""

    def __init__(self, capture: Capture, flags: Flags, state: Snapshot, explores_all: bool) -> None:
        self._capture, self._flags, self._state, self._explores_all = capture, flags, state, explores_all
        self._tree = Tree()
        self._facts: list[list[Fact]] = []  # of each state
        self._taken: set[tuple[Step, int, int]] = set()
        self._flag_steps: dict[str, list[Step]] = {}
        self._forced_runs = 0
        self.trials: list[Trial] = []
        self.recordings: list[Recording] = []
        self.unexplored: dict[Site, str] = {}

    def steps(self, examples: Sequence[Example]) -> list[Step]:
        histories: collections.deque[History] = collections.deque([()])
        while histories:
            with self.after(history := histories.popleft()) as state:
                broken = [Watch(self._capture.info.state, [each]).broken() for each in self._facts]
                if (
                    None in broken
                ):  # a known state. The first one is recorded again, in case something is hidden
                    if history == (examples[0],):
                        self._explore(history, examples[0], state, broken.index(None))
                    continue
                self._add_state([fact for fact in broken if fact])
                for example in examples:
                    if self._explore(history, example, state, len(self._facts) - 1):
                        histories.append((*history, example))
        steps = steps_of(self._tree)
        inputs = [step for step in steps if step.op == "placeholder"]
        return [
            *inputs,
            *(step for each in self._flag_steps.values() for step in each),
            *steps[len(inputs) :],
        ]

    @property
    def has_forks(self) -> bool:
        return any(self._tree.forks())

    @contextlib.contextmanager
    def after(self, history: History) -> Iterator[Snapshot]:
        """Has the model as these calls leave it."""
        info, settings = self._capture.info, self._capture.info.settings
        if not history:
            yield self._state
            return
        with sandbox(info, self._state) as undo_log:
            run = Run(info, undo_log, self._flags)
            for example in history:
                observe(info.call, example, run)
            info.settings = run.settings
            try:
                yield info.snapshot()
            finally:
                info.settings = settings

    def _add_state(self, broken: list[Fact]) -> None:
        info, held = self._capture.info, self._capture.strategy.held_lists
        for fact in broken:
            for length in range(1, len(fact.place.steps) + 1):
                place = fact.place._replace(steps=fact.place.steps[:length])
                is_changed = length < len(fact.place.steps) or fact.test in (facts.LENGTH, facts.EQUALS)
                if is_changed and can_be_traced(info.state.at(place)) and place[:2] not in held:
                    held.add(place[:2])
                    raise RestartError
        if len(self._facts) == _MOST_STATES:
            fact = broken[-1]
            problem = f"the model changes {fact.place.label} in a way that a graph cannot follow"
            raise refusal(Site(*fact.where), problem, AS_LEAF)
        self._facts.append([])

    def _explore(self, history: History, example: Example, state: Snapshot, number: int) -> bool:
        """Says whether the example's own call may change what the next one does."""
        capture = self._capture
        capture.example = example
        self.trials.append(Trial(history, example, capture.eagerly(self._flags, state)))
        first = self._record(state, {})
        pending = collections.deque(self._merge(first, number, {}))
        while pending:
            forced, position, site = pending.popleft()
            if position in self._taken:
                continue
            self._taken.add(position)
            self._forced_runs += 1
            try:
                if self._forced_runs > _MOST_FORCED_RUNS:
                    raise DeadEndError(f"the model has more than {_MOST_FORCED_RUNS} sides")
                self._record(state, forced, finds_lines=True)
                pending += self._merge(self._record(state, forced), number, forced)
            except (DeadEndError, TraceError) as error:
                self.unexplored.setdefault(site, str(error).partition("\n")[0])
        return bool(first.changes or first.recorder.uses_constants or first.recorder.flags_written)

    def _record(self, state: Snapshot, forced: Forced, finds_lines: bool = False) -> Recording:
        capture, version = self._capture, self._capture.version

        def recorder(*arguments: object) -> PathRecorder:
            made = PathRecorder(*arguments)
            made.forced = forced
            if finds_lines:  # no plain run has been this way
                made.watching = functools.partial(capture.watched_anew, made, state)
            return made

        def examine(recording: Recording) -> Recording:
            if finds_lines:
                capture.note_run(recording.changes, state)
            else:
                _require_faithful(recording)
            return recording

        recording = drive(capture, self._flags, state, examine, kind=recorder, falls_back=not forced)
        if self.recordings and capture.version != version:
            raise RestartError
        return recording

    def _merge(
        self, recording: Recording, number: int, forced: Forced
    ) -> list[tuple[Forced, tuple[Step, int, int], Site]]:
        """Adds a run to the tree, and gives the runs that would take its other sides."""
        recorder, tree = recording.recorder, self._tree
        assert isinstance(recorder, PathRecorder)
        try:
            tree.add(with_watches(recording, number))
        except ConflictError as conflict:
            if os.environ.get("WHY"):
                print("restart conflict", conflict.step.op, conflict.step.target, conflict.step.args, forced)
            plan = self._capture.strategy.scopes.get(conflict.scope)
            if plan is None:
                raise ParadoxError(conflict.step.site) from None
            plan.problem = "its rounds or paths differ in a way that no guard tells"
            raise RestartError from None
        self.recordings.append(recording)
        self._facts[number] += recording.cases[0]
        self._flag_steps = recorder.flag_steps | self._flag_steps
        forked, others, is_new = {fork.guard for fork in tree.forks()}, [], False
        for choice in [choice for choice in recorder.choices if choice.guard in tree.heads]:
            head, about = tree.heads[choice.guard], tree.meaning(choice.about)
            self._taken.add((head, about, choice.outcome))
            is_explored = self._explores_all or choice.is_expected
            if is_explored or head in forked:
                is_new |= _want_join(recorder, choice)
            for option in choice.options if is_explored else ():
                earlier = {
                    key: way
                    for key, way in forced.items()
                    if recorder.order.get(key, -1) < recorder.order[choice.key]
                }
                others.append(({**earlier, choice.key: option}, (head, about, option), choice.guard.site))
        if is_new:
            raise RestartError
        return others


class ParadoxError(Exception):
    """Two runs from one state differ, and no guard tells them apart."""

    def refusal(self) -> TraceError:
        return refusal(
            self.args[0],
            "a second call does something else here: a value reaches this line from outside torch, "
            "from another thread, or from state that the model changes",
        )


def _want_join(recorder: PathRecorder, choice: Choice) -> bool:
    """Asks for the innermost statement after which the sides of a choice may join. False if it has one."""
    for caller in choice.callers:
        for construct in reversed(constructs_around(caller.site)):
            if construct.site.line <= caller.site.line <= construct.last_line:
                if construct.kind == "statement" and recorder.want(construct, caller):
                    return True
                plan = recorder.strategy.scopes.get(construct.key)
                if (
                    plan is not None
                    and plan.problem is None
                    and (construct.kind == "statement" or plan in recorder.used_scopes)
                ):
                    return False
    return False


def _require_faithful(recording: Recording) -> None:
    recorder = recording.recorder
    assert isinstance(recorder, PathRecorder)
    errors = [each.error() for each in recorder.refusals]
    if recorder.has_drawn_in_python():
        problem = "a number from random or numpy.random would be drawn once and for all"
        errors.append(refusal(recorder.info.site, problem, DRAW_WITH_TORCH))
    for change in recording.left_over:
        if change.is_lasting() or recorder.changed_from_outside(change.owner):
            problem = f"the model changes {change.label} in a way that a graph cannot follow"
            errors.append(refusal(recorder.info.site, problem))
    if errors and not recorder.forced:
        recorder.blame_scope(str(errors[0]).partition("\n")[0])
    if errors:
        raise errors[0]


def whole_places(recordings: Sequence[Recording]) -> set[Place]:
    return {place for recording in recordings for place in recording.recorder.known.whole}
