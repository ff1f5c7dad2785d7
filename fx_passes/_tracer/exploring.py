"""Records the paths of a model in one mode: for each example, each state that calls lead to, each choice."""

import collections
import contextlib
import functools
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

from torch.fx.proxy import TraceError

from fx_passes._live import facts
from fx_passes._live.facts import Fact
from fx_passes._live.watch import Watch
from fx_passes._sandbox.arguments import Example
from fx_passes._sandbox.code.diagnostics import AS_LEAF, DRAW_WITH_TORCH, refusal
from fx_passes._sandbox.differences import Observation
from fx_passes._sandbox.model import Flags
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._tracer.building import with_watches
from fx_passes._tracer.capture import Capture
from fx_passes._tracer.driver import drive
from fx_passes._tracer.histories import Call, History, after, kinds_stored
from fx_passes._tracer.paths.tree import ConflictError, Tree
from fx_passes._tracer.paths.unfolding import steps_of
from fx_passes._tracer.recorded_run import Recording
from fx_passes._tracer.recording import patching
from fx_passes._tracer.recording.draws import is_numeric_array
from fx_passes._tracer.rewriting.constructs import constructs_around, is_check
from fx_passes._tracer.rewriting.jumps import RESULT
from fx_passes._tracer.scopes import quiet
from fx_passes._tracer.scopes.recorder import RAISES, Choice, DeadEndError, Forced, PathRecorder
from fx_passes._tracer.values.sequences import can_be_traced
from fx_passes._tracer.values.steps import Step
from fx_passes._tracer.values.strategy import RestartError
from tensorlike._internal import Site

_MOST_STATES = 16
_MOST_SIDES, _FEW_SIDES = 256, 32  # that an attempt follows; few, once the attempts have cost twice the most
_MOST_REPEATS = 4  # of one line's choice in one forced run, which could keep an unrolled loop going for ever
_MOST_RAISES = 3  # on one side of a line, after which that side is taken for a check
_WARM_UPS = (4, 32, 256)  # calls that fill a model's lists, for a side that fails while they are short
_Position = tuple[Step, int, int]  # of a side: the first guard there, what that is about, and the outcome


class Trial(NamedTuple):
    """A call that the graph must repeat."""

    history: History
    example: Example
    expected: Observation


class _Side(NamedTuple):
    forced: Forced
    position: _Position
    site: Site
    is_expected: bool


class Explorer:
    """One attempt. It ends with a `RestartError` whenever it has learnt something that changes the runs."""

    def __init__(self, capture: Capture, flags: Flags, state: Snapshot, explores_all: bool) -> None:
        self._capture = capture
        self._flags = flags
        self._state = state
        self._explores_all = explores_all
        self._tree = Tree()
        self._facts: dict[int, list[Fact]] = {}  # of each state
        self._histories: collections.deque[History] = collections.deque([()])
        self._stored: list[object] = []  # what the forced runs have left in the model, in outline
        self._taken: set[_Position] = set()
        self._flag_steps: dict[str, list[Step]] = {}
        self._forced_runs = 0
        self._has_found_more = False  # whether the latest forced run went where none had been
        self._dead_ends: dict[_Position, tuple[Site, str]] = {}
        self.trials: list[Trial] = []
        self.recordings: list[Recording] = []

    def steps(self, examples: Sequence[Example], guesses: Sequence[Example]) -> list[Step]:
        """The steps of the graph. It need not serve the `guesses`."""
        while self._histories:
            history = self._histories.popleft()
            with self._if_possible(any(call.forced for call in history)), self.after(history) as state:
                broken = self._broken_facts()
                if None not in broken:
                    number = self._new_state([fact for fact in broken if fact])
                    for example in [*examples, *guesses]:
                        with self._if_possible(example in guesses):
                            self._explore(history, example, state, number)
                elif history == (Call(examples[0]),):  # a known state, unless something is hidden
                    self._explore(history, examples[0], state, broken.index(None))
        for count in _WARM_UPS if self._capture.strategy.held else ():
            if any(why.startswith(RAISES) for why in self.unexplored.values()):
                self._explore_known((Call(examples[0]),) * count)
        steps = steps_of(self._tree)
        inputs = [step for step in steps if step.op == "placeholder"]
        flags = [step for each in self._flag_steps.values() for step in each]
        return [*inputs, *flags, *steps[len(inputs) :]]

    def _broken_facts(self) -> list[Fact | None]:
        """For each known state, a fact that tells it from the model's."""
        return [Watch(self._capture.info.state, [each]).broken() for each in self._facts.values()]

    def _explore_known(self, history: History) -> None:
        with self._if_possible(True), self.after(history) as state:
            self._explore(history, history[0].example, state, self._broken_facts().index(None))

    @property
    def has_forks(self) -> bool:
        return any(self._tree.forks())

    @property
    def unexplored(self) -> dict[Site, str]:
        """Why the other side of a test could not be followed."""
        # A side that returns from a loop in which no round has returned is none that a call can take.
        return {site: why for site, why in reversed(self._dead_ends.values()) if RESULT not in why}

    def after(self, history: History) -> "contextlib.AbstractContextManager[Snapshot, bool | None]":
        return after(history, self._capture, self._flags, self._state)

    def _if_possible(self, is_optional: bool) -> "contextlib.AbstractContextManager[None, bool | None]":
        return contextlib.suppress(*(Exception, DeadEndError) if is_optional else ())

    def _new_state(self, broken: list[Fact]) -> int:
        """Gives its number, unless the graph had better hold the list or the array that has changed."""
        state, held = self._capture.info.state, self._capture.strategy.held
        for fact in broken:
            for length in range(1, len(fact.place.steps) + 1):
                place = fact.place._replace(steps=fact.place.steps[:length])
                is_inside = length < len(fact.place.steps)
                is_changed = is_inside or fact.test in (facts.LENGTH, facts.EQUALS, facts.CONTENTS)
                value = state.at(place)
                if is_changed and (can_be_traced(value) or is_numeric_array(value)) and place[:2] not in held:
                    held.add(place[:2])
                    raise RestartError
        if len(self._facts) == _MOST_STATES:
            problem = f"the model changes {broken[-1].place.label} in a way that a graph cannot follow"
            raise refusal(Site(*broken[-1].where), problem, AS_LEAF)
        return len(self._facts)

    def _explore(self, history: History, example: Example, state: Snapshot, number: int) -> None:
        """Records a call, and the sides of its choices."""
        capture = self._capture
        capture.example = example
        try:
            expected = capture.eagerly(self._flags, state)
        except Exception:
            if history:  # the example need not suit the state that another has left
                return
            raise
        self._taken -= self._dead_ends.keys()  # with other values they may be none
        first = self._record(state, {})
        pending = collections.deque(self._merge(first, number, {}))
        self.trials.append(Trial(history, example, expected))
        if first.changes or first.recorder.uses_constants or first.recorder.flags_written:
            self._histories.append((*history, Call(example)))
        self._stored.append(kinds_stored(first))
        endings: dict[tuple[Site, int], list[str]] = {}  # of the runs on each side of a line; "" for a result
        while pending:
            if (side := pending.popleft()).position not in self._taken:
                self._taken.add(side.position)
                earlier = endings.setdefault((side.site, side.position[2]), [])
                try:
                    if not side.is_expected and _always_raises(earlier):
                        raise DeadEndError(earlier[0])
                    pending += self._follow(side, history, state, number)
                    earlier.append("")
                except (DeadEndError, TraceError) as error:
                    earlier.append(str(error).partition("\n")[0])
                    self._dead_ends[side.position] = side.site, earlier[-1]

    def _follow(self, side: _Side, history: History, state: Snapshot, number: int) -> list[_Side]:
        strategy, repeats = self._capture.strategy, collections.Counter(key[:2] for key in side.forced)
        is_spent = self._forced_runs >= (
            _MOST_SIDES if strategy.forced_runs < 2 * _MOST_SIDES else _FEW_SIDES
        )
        if is_spent or max(repeats.values()) > _MOST_REPEATS:
            raise DeadEndError("the model has more sides than tracing follows")
        self._forced_runs, strategy.forced_runs = self._forced_runs + 1, strategy.forced_runs + 1
        with patching.applied(quiet.patches()):
            recording = self._record(state, side.forced, finds_lines=True)
            if self._has_found_more:
                recording = self._record(state, side.forced)
        sides = self._merge(recording, number, side.forced)
        if (stored := kinds_stored(recording)) not in self._stored:
            self._stored.append(stored)
            call = Call(self._capture.example, side.forced, self._capture.info.usage.lines)
            self._histories.append((*history, call))
        return sides

    def _record(self, state: Snapshot, forced: Forced, finds_lines: bool = False) -> Recording:
        """A run that `finds_lines` does the work of the plain run, since none has been this way."""
        capture: Capture = self._capture
        lines: dict[CodeType, set[int]] = capture.info.usage.lines
        version = capture.version
        count = len(two_sided := capture.strategy.two_sided)
        watched = functools.partial(capture.watched_anew, state) if finds_lines else None
        kind = functools.partial(PathRecorder, forced=forced, watched=watched)

        def examine(recording: Recording) -> Recording:
            self._has_found_more = finds_lines and capture.note_forced_run(lines, recording.changes, state)
            if not self._has_found_more:
                _require_faithful(recording)
            return recording

        recording = drive(capture, self._flags, state, examine, kind=kind, falls_back=not forced)
        if len(two_sided) > count or (self.recordings and capture.version != version):
            raise RestartError
        return recording

    def _merge(self, recording: Recording, number: int, forced: Forced) -> list[_Side]:
        """Adds a run to the tree, and gives the runs that would take its other sides."""
        recorder, tree = recording.recorder, self._tree
        assert isinstance(recorder, PathRecorder)
        try:
            tree.add(with_watches(recording, number))
        except ConflictError as conflict:
            strategy = self._capture.strategy
            if any(each.stores for each in (recording, *self.recordings)) and not strategy.stores_last:
                strategy.stores_last = True
            elif conflict.scope is not None:
                strategy.scopes[
                    conflict.scope
                ].problem = "its rounds or paths differ in a way that no guard tells"
            else:
                raise ParadoxError(conflict.step.site) from None
            raise RestartError from None
        self.recordings.append(recording)
        self._facts.setdefault(number, []).extend(recording.cases[0])
        self._flag_steps = recorder.flag_steps | self._flag_steps
        forked, sides, wants_join = {fork.guard for fork in tree.forks()}, [], False
        for choice in [choice for choice in recorder.choices if choice.guard in tree.heads]:
            head, about = tree.heads[choice.guard], tree.meaning(choice.about)
            self._taken.add((head, about, choice.outcome))
            self._dead_ends.pop((head, about, choice.outcome), None)
            is_explored = choice.is_expected or (self._explores_all and bool(choice.callers))
            if head in forked or (is_explored and not is_check(choice.guard.site)):
                wants_join |= _want_join(recorder, choice)
            order = recorder.order
            earlier = {key: way for key, way in forced.items() if order.get(key, -1) < order[choice.key]}
            for option in choice.options if is_explored else ():
                way = {**earlier, choice.key: option}
                sides.append(_Side(way, (head, about, option), choice.guard.site, choice.is_expected))
        if wants_join:
            raise RestartError
        return sides


class ParadoxError(BaseException):
    """Two runs from one state differ, and no guard tells them apart. The tree is then of no use."""

    def refusal(self) -> TraceError:
        return refusal(
            self.args[0],
            "a second call does something else here: a value reaches this line from outside torch, "
            "from another thread, or from state that the model changes",
        )


def _always_raises(endings: Sequence[str]) -> bool:
    """As an assertion does that every layer makes. A run for each would take the square of the depth."""
    return len(endings) >= _MOST_RAISES and all(why.startswith(RAISES) for why in endings)


def _want_join(recorder: PathRecorder, choice: Choice) -> bool:
    """Asks for the innermost construct after which the sides of a choice may join. False if it has one."""
    for caller in choice.callers:
        for construct in reversed(constructs_around(caller.site)):
            is_last = construct.kind == "function" and caller.is_last
            if is_last or not construct.site.line <= caller.site.line <= construct.last_line:
                continue
            if not construct.is_loop and recorder.want(construct, caller):
                return True
            if construct.key in choice.scopes:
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
