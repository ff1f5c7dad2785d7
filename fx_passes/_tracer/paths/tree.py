"""A tree of all the paths that runs have taken.

Runs agree up to a guard that one passes and another fails, and there the tree forks. Each path is by itself
a complete graph with all of its assumptions, so the tree is right wherever its runs were. Paths meet again
only at the end of a scope, where the recorder has made sure that Python cannot tell them apart.
"""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any, cast

from fx_passes._live.facts import Fact
from fx_passes._live.places import is_plain
from fx_passes._runtime.targets import keep
from fx_passes._tracer.values.steps import CLOSE, END, OPEN, READ, ROUND, WATCH, Role, Step, substituted
from fx_passes._tracer.values.strategy import ScopeKey
from tensorlike._internal import _nodes


class ConflictError(Exception):
    """Runs differ where no guard tells them apart. `scope` is the one to blame, if any."""

    def __init__(self, step: Step, scope: ScopeKey | None) -> None:
        self.step = step
        self.scope = scope


@dataclasses.dataclass
class Path:
    """It ends with a fork, or else with its last step: the output, or the CLOSE of a scope."""

    steps: list[Step] = dataclasses.field(default_factory=list)
    fork: "Fork | None" = None


@dataclasses.dataclass
class Fork:
    guard: Step
    passing: Path
    failing: Path


def tested_by(step: Step) -> tuple[object, ...] | None:
    """What an assumption tests, without its words and its line. None for any other step."""
    args = cast(tuple[Any, ...], step.args)
    if step.op == WATCH:
        return args or None  # only the first watch of a run names a state
    if step.kwargs.get("assumed") is not True:
        return None
    if step.target is _nodes.match:
        return args[0][0], args[1][0][0]
    return args[:1] if step.target is _nodes.require or step.target is _nodes.has_type else None


class _Rounds:
    """The steps of a run by scope: those of no scope, and the rounds under each OPEN step."""

    def __init__(self, steps: list[Step]) -> None:
        self.top: list[Step] = []
        self.under: dict[Step, list[list[Step]]] = {}
        stack, opens = [self.top], list[Step]()
        for step in steps:
            if step.op in (READ, "get_attr") and opens:  # the run reuses these after the scope
                self.top.insert(len(self.top) - 1, step)
            elif step.op == ROUND:
                stack.append([step])
                self.under[opens[-1]].append(stack[-1])
            elif step.target is not keep:
                stack[-1].append(step)
            if step.op == OPEN:
                opens.append(step)
                self.under[step] = [] if step.args else [[]]
                stack += self.under[step]
            elif step.op == CLOSE:
                stack.pop()
            elif step.op == END:
                opens.pop()


@dataclasses.dataclass
class _Cursor:
    """How far a run has come in the tree."""

    path: Path
    merged: dict[Step, Step]  # the step of the tree for each of the run
    position: int = 0
    lookups: list[Step] = dataclasses.field(default_factory=list)  # that have no place yet


class Tree:
    def __init__(self) -> None:
        self.root = Path()
        self.bodies: dict[Step, Path] = {}  # by OPEN step
        self.heads: dict[Step, Step] = {}  # for a step of the latest run, the first that stands in its place
        self._meanings: dict[Step, int] = {}
        self._numbers: dict[object, int] = {}
        self._scope: ScopeKey | None = None  # the latest that the run has been in

    def add(self, steps: list[Step]) -> None:
        self._scope, self.heads = None, {}
        rounds = _Rounds(steps)
        self._merge(_Cursor(self.root, {}), rounds.top, rounds)

    def meaning(self, value: object) -> int:
        """Equal for lookups that compute the same, wherever they stand, and for steps that were merged."""
        if not isinstance(value, Step):
            return self._number(repr(value))
        if value not in self._meanings:
            self._meanings[value] = self._number(self._content(value))
        return self._meanings[value]

    def __getitem__(self, step: Step) -> object:
        return ..., self.meaning(step)

    def forks(self) -> Iterator[Fork]:
        pending = [self.root, *self.bodies.values()]
        while pending:
            if (fork := pending.pop().fork) is not None:
                yield fork
                pending += (fork.passing, fork.failing)

    def _number(self, content: object) -> int:
        return self._numbers.setdefault(content, len(self._numbers))

    def _content(self, step: Step) -> object:
        if step.op == WATCH:
            return step.op, step.args
        return step.op, step.target, repr(substituted(tested_by(step) or (step.args, step.kwargs), self))

    def _is_negation(self, one: Step, other: Step) -> bool:
        if not (one.target is other.target is _nodes.require and one.receiver and other.receiver):
            return False
        pairs = ((one.receiver, other.receiver), (other.receiver, one.receiver))
        return any(a.target is operator.not_ and self.meaning(a.args[0]) == self.meaning(b) for a, b in pairs)

    def _merge(self, cursor: _Cursor, steps: list[Step], rounds: _Rounds) -> None:
        for step in steps:
            if step.role is Role.LOOKUP:
                cursor.lookups.append(step)
                continue
            self._advance(cursor, step)
            for steps_of_round in rounds.under.get(step, ()):
                self._scope = cast(ScopeKey, step.target)
                body = self.bodies.setdefault(cursor.merged[step], Path())
                self._merge(_Cursor(body, dict(cursor.merged)), steps_of_round, rounds)
            if step.op == END:
                self._scope = cast(ScopeKey, step.target)

    def _advance(self, cursor: _Cursor, step: Step) -> None:
        """Finds or makes the place of a step. On the way, each guard that differs from it becomes a fork."""
        while True:
            path, end = cursor.path, cursor.position
            while end < len(path.steps) and path.steps[end].role is Role.LOOKUP:
                end += 1
            old = path.steps[end] if end < len(path.steps) else path.fork.guard if path.fork else None
            if old is None or self._content(old) == self._content(step):
                self._place_lookups(cursor, end)
                self._join(cursor, step, old)
                return
            if tested_by(old) is None or tested_by(step) is None:
                raise ConflictError(step, self._scope)
            self.heads.setdefault(step, old)
            fork = path.fork
            if fork is None or end < len(path.steps):
                fork = Fork(old, Path(path.steps[end + 1 :], path.fork), Path())
                path.steps, path.fork = path.steps[:end], fork
            cursor.path, cursor.position = fork.failing, 0
            if self._is_negation(old, step):
                return

    def _join(self, cursor: _Cursor, step: Step, old: Step | None) -> None:
        path = cursor.path
        if old is None:
            path.steps.append(old := self._copy(step, cursor))
            self._meanings[old] = self._number(old)
        elif step.op == WATCH:
            known = set(map(_statement_of, old.cases[0]))
            old.cases[0].extend(fact for fact in step.cases[0] if _statement_of(fact) not in known)
        self.heads.setdefault(step, old)
        cursor.merged[step], self._meanings[step] = old, self.meaning(old)
        cursor.position += 1
        if path.fork is not None and old is path.fork.guard:
            cursor.path, cursor.position = path.fork.passing, 0

    def _place_lookups(self, cursor: _Cursor, end: int) -> None:
        """Puts the waiting lookups among those that stand before `end`, and moves the cursor past them."""
        steps = cursor.path.steps
        present = {_identity(old): old for old in steps[cursor.position : end]}
        for lookup in cursor.lookups:
            new = self._copy(lookup, cursor)
            cursor.merged[lookup] = present.setdefault(_identity(new), new)
            if cursor.merged[lookup] is new:
                steps.insert(end, new)
                end += 1
        cursor.position, cursor.lookups = end, []

    def _copy(self, step: Step, cursor: _Cursor) -> Step:
        try:
            return step.using(cursor.merged)
        except KeyError:  # a value has left a scope by no slot
            raise ConflictError(step, self._scope) from None


def _statement_of(fact: Fact) -> object:
    """Equal for the same fact, which runs from one state find again and again."""
    return fact.place, fact.test, repr(fact.expected) if is_plain(fact.expected) else id(fact.expected)


class _Ids:
    def __getitem__(self, step: Step) -> object:
        return ..., id(step)


def _identity(step: Step) -> object:
    return step.op, step.target, repr(substituted((step.args, step.kwargs), _Ids()))
