"""Takes the analysis through a branch or a loop: facts go in with the operands, and come out joined."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from torch.fx import Node

from fx_passes._analysis.joins import Copies, Join, Rounds, Widening, outline
from fx_passes._analysis.knowledge import Knowledge, Question, Step, Tests, Way, negated
from fx_passes._analysis.memory import Memory
from fx_passes._analysis.sizes.expressions import Condition, Size, is_size, minus, plain, symbols_in
from fx_passes._analysis.sizes.facts import Items, TensorFacts
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._analysis.sizes.symbols import Symbols
from fx_passes._analysis.visits import Visit
from fx_passes._graph.blocks import Block, Control
from fx_passes._graph.guard_nodes import Require, views_in


class _State(NamedTuple):
    """The values at the edge of a block. The operands come out too, since it may have added to a list."""

    results: tuple[object, ...]  # of a branch; for a loop, the carried values
    operands: tuple[object, ...]


_Side: TypeAlias = Callable[[_State], _State]


class _End(NamedTuple):
    state: _State
    known: Knowledge
    copies: Copies


def _was_entered(control: Control) -> bool:
    """If no example entered a loop, the module serves only the sizes that skip it, however small."""
    guards = views_in(control.blocks[0].graph).values()
    return not any(isinstance(each, Require) and each.assumed and each.condition is False for each in guards)


class Flow:
    """The path that an analysis is on. `walk` visits the nodes of a block, given the values of its inputs.

    `choices` has the branches of which only one side is to be followed.
    """

    def __init__(
        self,
        symbols: Symbols,
        memory: Memory,
        tests: Tests,
        choices: Mapping[Node, bool],
        walk: Callable[[Block, Sequence[object]], None],
    ) -> None:
        self.known = Knowledge(symbols.solver)
        self.visits: list[Visit] = []
        self.lossy: dict[Node, None] = {}  # the branches after which a choice would tell more
        self.chosen: list[Step] = []
        self._symbols = symbols
        self._memory = memory
        self._tests = tests
        self._choices = choices
        self._walk = walk

    def through(self, control: Control) -> tuple[object, ...]:
        """The results of a branch or a loop."""
        test, start = self._memory.read(control.test), self._read(control.carried, control.operands)
        if control.is_loop:
            end = self._loop(control, test, start)
        else:
            truth = self._tests.of(test, self.known)
            first, second = control.blocks
            sides = (lambda s: self._run(control, first, s), lambda s: self._run(control, second, s))
            end = self._either(control, truth, start, *sides)
        for operand, value in zip(control.operands, end.operands, strict=True):
            if isinstance(operand, Node) and operand in self._memory.wiring.lists:
                self._memory.store(operand, value)
        return end.results

    def note(self, visit: Visit, is_assumption: bool) -> None:
        """Keeps a visit. An assumption that fails on some paths only marks those as never traced."""
        known = self.known
        if visit.fails and not self._memory.proving:
            known.has_failed = True
            known.is_untraced |= is_assumption and bool(self.chosen or not known.is_certain)
            if known.is_untraced:
                visit.problem, visit.verdict = None, None
        self.visits.append(visit)

    def _read(self, results: object, operands: object) -> _State:
        return _State(tuple(map(_frozen, self._memory.read(results))), self._memory.read(operands))

    def _run(self, control: Control, block: Block, start: _State) -> _State:
        self._walk(block, [*start.results, *start.operands])
        return self._read(block.results, tuple(control.operand_inputs(block)))

    @contextlib.contextmanager
    def _on(self, step: Step, known: Knowledge) -> Iterator[None]:
        outer, path = self.known, known.path
        self.known, known.path = known, (*path, step)
        with self._symbols.using(known.solver):
            yield
        self.known, known.path = outer, path

    # Branches

    def _either(self, control: Control, test: Condition | Question, start: _State, *sides: _Side) -> _State:
        steps = [
            (Step(control, way, None if isinstance(truth, Question) else truth), truth)
            for way, truth in ((Way.TRUE, test), (Way.FALSE, negated(test)))
        ]
        if isinstance(test, bool):
            with self._on(steps[not test][0], self.known):
                return sides[not test](start)
        # A choice would bind all later rounds at once, which no call need do.
        may_choose = all(step.way not in (Way.SECOND, Way.LATER) for step in self.known.path)
        if may_choose and control.node in self._choices:
            step, truth = steps[position := not self._choices[control.node]]
            self.chosen.append(step)
            self._assume(truth, start)
            with self._on(step, self.known):
                return sides[position](start)
        ends = [self._apart(*step, start, side) for step, side in zip(steps, sides, strict=True)]
        living = [end for end in ends if not end.known.has_failed]
        self.known.has_failed |= not living
        self.known.is_untraced |= all(end.known.is_untraced for end in ends)
        state, is_lossy = self._joined((living or ends)[0], (living or ends)[-1])
        if is_lossy and may_choose:
            self.lossy[control.node] = None
        return state

    def _apart(self, step: Step, truth: Condition | Question, start: _State, side: _Side) -> _End:
        """Follows a path that some calls take, and leaves what is known of the others as it is."""
        known, copies = self.known.forked(), Copies()
        start = _State(*copies.of(start))
        with self._on(step, known):
            self._assume(truth, start)
            return _End(side(start), known, copies)

    def _assume(self, truth: Condition | Question, start: _State) -> None:
        self._tests.learn(truth, self.known, start)
        # Short of a proof no tensor is empty, so `n < 2` means that n is 1.
        for size in () if self._memory.proving else sorted(symbols_in(truth), key=str):
            if size not in {step.counter for step in self.known.path} and self.known.solver.decide(size <= 1):
                self.known.solver.learn(size >= 1)

    def _joined(self, one: _End, other: _End) -> tuple[_State, bool]:
        """Takes over what both paths have learnt. Gives their values, and whether those have lost facts."""
        solver, originals = self.known.solver, one.copies.originals | other.copies.originals
        for condition in one.known.solver.learnt[len(solver.learnt) :]:
            if one is other or other.known.solver.decide(condition):
                solver.learn(condition)
        self.known.passed |= one.known.passed & other.known.passed
        self.known.answers.update(one.known.answers.items() & other.known.answers.items())
        join = Join(self._symbols, one.known.solver, other.known.solver, originals)
        for dtypes, copy in one.copies.dtypes.items():
            dtypes.options = copy.options | other.copies.dtypes[dtypes].options
        for facts, learnt in one.copies.tensors.items():
            join.refine(facts, learnt, other.copies.tensors[facts])
        results, was_lossy = join.values(one.state.results, other.state.results), join.is_lossy
        return _State(results, join.values(one.state.operands, other.state.operands)), was_lossy

    # Loops

    def _loop(self, control: Control, count: object, start: _State) -> _State:
        runs: Condition | Question = True if count is None else Question((object(), None))
        if is_size(count):
            runs = self._tests.of(plain(count > 0), self.known)
            may_suppose = not self._memory.proving and runs is not False and _was_entered(control)
            if may_suppose and SizeSolver(least=2).decide(plain(count > 0)):
                self._tests.learn(runs, self.known)
                runs = True
        limit = count if is_size(count) else None
        return self._either(control, runs, start, lambda s: self._rounds(control, limit, s), lambda s: s)

    def _round(self, control: Control, index: Size, start: _State) -> tuple[object, _State]:
        """Whether the loop goes on after one round, and with what."""
        end = self._run(control, control.blocks[0], start._replace(results=(index, *start.results)))
        return self._tests.of(end.results[0], self.known), end._replace(results=end.results[1:])

    def _rounds(self, control: Control, count: Size | None, start: _State) -> _State:
        """The state after one round or more. The first is followed alone, as it often starts from None."""
        rounds: Rounds = Rounds(self._symbols.fresh("index"))
        before = self._memory.changes()
        with self._on(Step(control, Way.FIRST, True, rounds.index), self.known):
            goes_on, first = self._round(control, 0, start)
        if goes_on is False or (count is not None and self.known.solver.decide(count > 1) is False):
            return first
        inputs = control.operand_inputs(control.blocks[0])
        lists: list[int] = [at for at, node in enumerate(inputs) if node in self._memory.wiring.lists]
        held: Callable[[], list[object]] = self._memory.held(inputs)

        def varying(state: _State) -> object:
            return state.results, tuple(state.operands[position] for position in lists)

        def in_round(guess: object, index: Size) -> _State:
            carried, grown = rounds.at(guess, index)
            return _State(
                carried, tuple((dict(enumerate(held())) | dict(zip(lists, grown, strict=True))).values())
            )

        guess = first_guess = _unrelated(varying(first), self._symbols, rounds)
        while True:
            seen, mark, made = self._memory.changed_since(before), len(self.visits), self._symbols.count
            goes_on_later, end = self._later(control, Way.LATER, rounds, count, in_round(guess, rounds.index))
            widening = Widening(
                self._symbols, end.known.solver, end.copies, rounds, self._symbols.since(made)
            )
            wider = guess if end.known.is_untraced else widening.values(guess, varying(end.state))
            is_wider = outline(wider) != outline(guess)
            if not is_wider and seen == self._memory.changed_since(before):
                break
            del self.visits[mark:]
            if is_wider and guess is first_guess and not self._memory.proving:  # it may widen a fault away
                self._later(control, Way.SECOND, rounds, count, in_round(guess, 1))
            guess = wider if is_wider else guess
        never_breaks = goes_on is True and goes_on_later is True
        total = count if never_breaks and count is not None else self._symbols.fresh()
        self.known.solver.learn(total >= 1)
        return in_round(guess, total)

    def _later(
        self, control: Control, way: Way, rounds: Rounds, count: Size | None, start: _State
    ) -> tuple[object, _End]:
        """As `_round`, for one after the first, which not every call has."""
        index: Size = 1 if way is Way.SECOND else rounds.index
        answers: list[object] = []

        def one_round(state: _State) -> _State:
            self.known.solver.learn(index >= 1)
            self.known.solver.learn(count is None or minus(count, index) >= 1)
            goes_on, end = self._round(control, index, state)
            answers.append(goes_on)
            return end

        end = self._apart(Step(control, way, None, rounds.index), True, start, one_round)
        return answers[0], end


def _unrelated(values: object, symbols: Symbols, rounds: Rounds) -> object:
    """The same facts in new objects, which nothing else shares."""
    return Widening(symbols, symbols.solver, Copies(), rounds, set()).values(values, values)


def _frozen(value: object) -> object:
    """A value without the lists and dicts that the graph spells out, which a later node may change."""
    if isinstance(value, (list, dict)):
        return TensorFacts()
    return tuple(map(_frozen, value)) if isinstance(value, tuple) and not isinstance(value, Items) else value
