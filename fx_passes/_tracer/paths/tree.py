"""A tree of all the paths that runs have taken.

Runs agree up to a guard that one passes and another fails, and there the tree forks. Each path is by itself
a complete graph with all of its assumptions, so the tree is right wherever its runs were. Paths meet again
only at the end of a scope, where the recorder has made sure that Python cannot tell them apart.
"""

import dataclasses
import operator
from collections.abc import Iterator

from fx_passes._runtime.targets import keep
from fx_passes._tracer.values.steps import CLOSE, END, OPEN, READ, ROUND, WATCH, Role, Step, substituted
from tensorlike._internal import _nodes


class ConflictError(Exception):
    """Runs differ where no guard tells them apart. `scope` is the key of the one to blame, if any."""

    def __init__(self, step: Step, scope: object) -> None:
        self.step, self.scope = step, scope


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


def is_assumption(step: Step) -> bool:
    return step.kwargs.get("assumed") is True and step.target in (
        _nodes.require,
        _nodes.match,
        _nodes.has_type,
    )


class _Rounds(dict[Step, list[list[Step]]]):
    """The steps of a run by scope: `top`, and the rounds under each OPEN step."""

    def __init__(self, steps: list[Step]) -> None:
        self.top: list[Step] = []
        stack, opens = [self.top], list[Step]()
        for step in steps:
            if step.op in (READ, "get_attr") and opens:  # the run reuses these after the scope
                self.top.insert(len(self.top) - 1, step)
            elif step.op == ROUND:
                stack.append([step])
                self[opens[-1]].append(stack[-1])
            elif step.target is not keep:
                stack[-1].append(step)
            if step.op == OPEN:
                opens.append(step)
                self[step] = [] if step.args else [[]]
                stack += self[step]
            elif step.op == CLOSE:
                stack.pop()
            elif step.op == END:
                opens.pop()


class Tree:
    def __init__(self) -> None:
        self.root = Path()
        self.bodies: dict[Step, Path] = {}  # by OPEN step
        self.heads: dict[
            Step, Step
        ] = {}  # for a step of the latest run, the first that stands in its position
        self._meanings: dict[Step, int] = {}
        self._numbers: dict[object, int] = {}
        self._scope: object = None  # the latest that the run has been in

    def add(self, steps: list[Step]) -> None:
        self._scope, self.heads = None, {}
        self._rounds = _Rounds(steps)
        self._merge(self.root, self._rounds.top, {})

    def meaning(self, value: object) -> int:
        """Equal for lookups that compute the same, wherever they stand, and for steps that were merged."""
        if isinstance(value, Step) and value not in self._meanings:
            self._meanings[value] = self._number(self._content(value))
        return self._meanings[value] if isinstance(value, Step) else self._number(repr(value))

    def __getitem__(self, step: Step) -> object:
        return ..., self.meaning(step)

    def _number(self, content: object) -> int:
        return self._numbers.setdefault(content, len(self._numbers))

    def _content(self, step: Step) -> object:
        if step.op == WATCH:
            return step.op, step.args
        args = step.args
        if is_assumption(step):  # without its words and its line
            args = {_nodes.require: args[:1], _nodes.has_type: args[:2]}.get(step.target) or (
                args[0],
                args[1][0][0],
            )
        return step.op, step.target, repr(substituted((args, step.kwargs), self))

    def _is_negation(self, one: Step, other: Step) -> bool:
        if not (one.target is other.target is _nodes.require and one.receiver and other.receiver):
            return False
        pairs = ((one.receiver, other.receiver), (other.receiver, one.receiver))
        return any(a.target is operator.not_ and self.meaning(a.args[0]) == self.meaning(b) for a, b in pairs)

    def _merge(self, path: Path, steps: list[Step], outer: dict[Step, Step]) -> None:
        merged, at, lookups = dict(outer), 0, list[Step]()
        for step in steps:
            if step.role is Role.LOOKUP:
                lookups.append(step)
                continue
            while True:
                gap = at
                while at < len(path.steps) and path.steps[at].role is Role.LOOKUP:
                    at += 1
                old = path.steps[at] if at < len(path.steps) else path.fork and path.fork.guard
                self.heads.setdefault(step, old) if old else None
                if old is None or self._content(old) == self._content(step):
                    at = self._place(path, lookups, gap, at, merged)
                    if old is None:
                        old = self._copy(step, merged)
                        path.steps.append(old)
                        self._meanings[old] = self._number(old)
                        self.heads.setdefault(step, old)
                    elif step.op == WATCH:
                        old.kwargs["facts"] = [*old.kwargs["facts"], *step.kwargs["facts"]]
                    path, at = (
                        (path.fork.passing, 0) if path.fork and old is path.fork.guard else (path, at + 1)
                    )
                    merged[step], self._meanings[step] = old, self.meaning(old)
                    break
                if not all(is_assumption(each) or (each.op == WATCH and each.args) for each in (old, step)):
                    raise ConflictError(step, self._scope)
                if at < len(path.steps):
                    path.steps, path.fork = (
                        path.steps[:at],
                        Fork(old, Path(path.steps[at + 1 :], path.fork), Path()),
                    )
                path, at = path.fork.failing, 0
                if self._is_negation(old, step):
                    break
            if step in merged:
                lookups = []
            for steps_of_round in self._rounds.get(step, ()):
                self._scope = step.target
                self._merge(self.bodies.setdefault(merged[step], Path()), steps_of_round, merged)
            self._scope = step.target if step.op == END else self._scope

    def _place(self, path: Path, lookups: list[Step], gap: int, at: int, merged: dict[Step, Step]) -> int:
        """Puts lookups among those that stand from `gap` to `at`, and gives the position after them."""
        present = {(old.op, old.target, repr(_by_id(old))): old for old in path.steps[gap:at]}
        for lookup in lookups:
            new = self._copy(lookup, merged)
            merged[lookup] = present.setdefault((new.op, new.target, repr(_by_id(new))), new)
            if merged[lookup] is new:
                path.steps.insert(at, new)
                at += 1
        return at

    def _copy(self, step: Step, merged: dict[Step, Step]) -> Step:
        try:
            return step.using(merged)
        except KeyError:  # a value has left a scope by no slot
            raise ConflictError(step, self._scope) from None

    def forks(self, path: Path | None = None) -> Iterator[Fork]:
        path = path or self.root
        inner = [self.bodies[step] for step in path.steps if step in self.bodies]
        if path.fork:
            yield path.fork
            inner += [path.fork.passing, path.fork.failing]
        for each in inner:
            yield from self.forks(each)


class _Ids:
    def __getitem__(self, step: Step) -> object:
        return ..., id(step)


def _by_id(step: Step) -> object:
    return substituted((step.args, step.kwargs), _Ids())
