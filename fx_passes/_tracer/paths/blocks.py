"""Turns a tree of paths into steps with branches and loops, in which the paths share their common steps."""

import dataclasses
import difflib
import operator
from collections.abc import Sequence

from fx_passes._runtime.control_flow import branch, holds, loop, meets
from fx_passes._tracer.paths.tree import Path, Tree
from fx_passes._tracer.values.steps import (
    CLOSE,
    END,
    OPEN,
    ROUND,
    WATCH,
    Role,
    Step,
    substituted,
    without_unused,
)
from tensorlike._internal import _nodes

_WORTH_SHARING = 3  # operations in a row, for which a branch is cut in two
_UNSEEN = "no example has entered this loop; add one to also= of fx_passes.trace"


class Block:
    """The steps of a side or of a loop's body. They begin with its placeholders, and end with its output."""

    def __init__(self, word: str, steps: list[Step]) -> None:
        self.word, self.steps = word, steps
        positions = {step: (..., position) for position, step in enumerate(steps)}
        self._text: str = repr(
            [
                (s.op, s.op == "placeholder" or s.target, substituted((s.args, s.kwargs), positions))
                for s in steps
            ]
        )

    def __repr__(self) -> str:
        return self._text


class _Table(dict[Step, object]):
    def __missing__(self, step: Step) -> object:
        return step


def _step(
    like: Step, op: str, target: object, *args: object, role: Role = Role.LOOKUP, name: str | None = None
) -> Step:
    step = Step(op, target, args, {}, role, like.site)
    step.modules, step.name = like.modules, name
    return step


def _item(source: Step, position: int) -> Step:
    return _step(source, "call_function", operator.getitem, source, position)


def _free_in(*sides: list[Step]) -> list[Step]:
    own = {step for steps in sides for step in steps}
    return list(
        dict.fromkeys(
            source
            for steps in sides
            for step in steps
            for source in reversed([*step.inputs()])
            if source not in own
        )
    )


def _closed(word: str, own: list[Step], steps: list[Step], operands: list[Step]) -> Block:
    table = _Table({operand: _step(operand, "placeholder", "", role=Role.OPERATION) for operand in operands})
    placeholders = [*own, *table.values()]
    for step in steps:
        table[step] = step.using(table)
    return Block(word, [*placeholders, *(table[step] for step in steps)])


def steps_of(tree: Tree, path: Path | None = None, table: _Table | None = None) -> list[Step]:
    """The last one is an output, which for a scope gives a tuple."""
    path, table, steps = path or tree.root, _Table(table or {}), list[Step]()
    results: object = None
    for step in path.steps:
        source = step.receiver
        if step.target is operator.getitem and source is not None and source.op in (ROUND, END):
            table[step] = table[source][step.args[1]]
        elif step.op == OPEN and step.args:
            results = _loop(tree, step, table, steps)
        elif step.op == OPEN:
            *inner, output = steps_of(tree, tree.bodies[step], table)
            steps, results = steps + inner, output.args[0]
        elif step.op == END:
            table[step] = results
        elif step.op == CLOSE:
            steps.append(_step(step, "output", "output", substituted(step.args, table), role=Role.OPERATION))
        elif step.op != ROUND:
            steps.append(table.setdefault(step, step.using(table)))
    if path.fork is not None:
        sides = [
            without_unused(steps_of(tree, side, table)) for side in (path.fork.passing, path.fork.failing)
        ]
        condition = _condition(path.fork.guard.using(table), steps)
        if condition.target is operator.not_ and condition.receiver is not None:
            condition, sides = condition.receiver, sides[::-1]
        steps += _Sharing(path.fork.guard, condition, sides).steps
    return steps


def _condition(guard: Step, steps: list[Step]) -> Step:
    """Whether the guard would pass."""
    if guard.target is _nodes.require:
        return guard.receiver or _added(steps, _step(guard, "call_function", bool, guard.args[0]))
    if guard.op == WATCH:
        return _added(steps, Step(WATCH, holds, guard.args, guard.kwargs, Role.OPERATION, guard.site))
    operands = (
        (guard.args[0],) if guard.target is _nodes.has_type else (guard.args[0][0], guard.args[1][0][0])
    )
    return _added(steps, _step(guard, "call_function", meets, *operands))


def _added(steps: list[Step], step: Step) -> Step:
    steps.append(step)
    return step


def _loop(tree: Tree, start: Step, table: _Table, steps: list[Step]) -> tuple[Step, ...]:
    count, carried, words = substituted(start.args, table)
    own = [_step(start, "placeholder", word, role=Role.OPERATION) for word in ("index", *words)]
    if start in tree.bodies:
        body = tree.bodies[start]
        inner = without_unused(steps_of(tree, body, _Table({**table, body.steps[0]: tuple(own)})))
    else:
        origin = ("", *start.site)
        refusal = Step(
            "call_function",
            _nodes.require,
            (False, _UNSEEN, (), origin),
            {"assumed": True},
            Role.GUARD,
            start.site,
        )
        inner = [refusal, _step(start, "output", "output", (False, *own[1:]), role=Role.OPERATION)]
    operands = _free_in([*own, *inner])
    block = _closed("body", own, inner, operands)
    step = _added(
        steps, _step(start, "call_function", loop, count, block, carried, tuple(operands), role=Role.GUARD)
    )
    return tuple(_added(steps, _item(step, position)) for position in range(len(carried)))


class _Masked:
    def __getitem__(self, step: Step) -> object:
        return ...


def _key(step: Step) -> object:
    """Equal for steps that differ at most in their operands."""
    if step.op == WATCH and step.kwargs["facts"]:
        return id(step)
    return step.op, step.target, repr(substituted((step.args, step.kwargs), _Masked()))


@dataclasses.dataclass
class _Gap:
    """A stretch in which the sides differ. It becomes one branch."""

    step: Step
    sides: tuple[list[Step], list[Step]]
    results: list[tuple[object, object]] = dataclasses.field(default_factory=list)
    items: list[Step] = dataclasses.field(default_factory=list)


class _Sharing:
    """Aligns the two sides of a fork. What both do is done once, between branches on the same condition."""

    def __init__(self, guard: Step, condition: Step, sides: Sequence[list[Step]]) -> None:
        self._guard, self._condition = guard, condition
        self._parts: list[Step | _Gap] = []
        self._tables = (_Table(), _Table())  # what stands for a step of each side
        self._gaps: dict[Step, _Gap] = {}  # for a step that only one side has
        self._since: set[Step] = set()  # the shared steps since the latest gap
        self._pending: tuple[list[Step], list[Step]] = ([], [])
        keys = [[_key(step) for step in side[:-1]] for side in sides]
        position = [0, 0]
        for *starts, length in difflib.SequenceMatcher(None, *keys, autojunk=False).get_matching_blocks():
            for side, start in enumerate(starts):
                self._pending[side].extend(sides[side][position[side] : start])
            position = [start + length for start in starts]
            pairs = list(zip(*(sides[side][starts[side] : position[side]] for side in (0, 1)), strict=True))
            heavy = [
                one for one, _ in pairs if one.role in (Role.OPERATION, Role.EFFECT) or one.target is loop
            ]
            is_worth = len(heavy) >= _WORTH_SHARING or any(
                one.op == "call_module" or one.target is loop for one in heavy
            )
            is_worth |= position == [len(each) for each in keys]
            for one, other in pairs:
                is_free = not any(self._pending) and self._is_same(one, other)
                if is_worth or is_free:
                    self._share(one, other)
                else:
                    self._pending[0].append(one)
                    self._pending[1].append(other)
        self._share(sides[0][-1], sides[1][-1])
        self.steps: list[Step] = [step for part in self._parts for step in self._finished(part)]

    def _is_same(self, one: Step, other: Step) -> bool:
        ours, theirs = (
            [table[source] for source in step.inputs()]
            for step, table in zip((one, other), self._tables, strict=True)
        )
        return all(map(operator.is_, ours, theirs))

    def _open_gap(self) -> _Gap:
        gap = _Gap(_step(self._guard, "call_function", branch, role=Role.GUARD), ([], []))
        for side, steps in enumerate(self._pending):
            for step in steps:
                self._tables[side][step] = new = step.using(_Reaching(self, side, gap))
                self._gaps[new] = gap
                gap.sides[side].append(new)
        self._parts.append(gap)
        self._pending, self._since = ([], []), set()
        return gap

    def reached(self, step: Step, side: int, gap: _Gap) -> object:
        """What a side of this gap uses for a step, which may be that of an earlier gap."""
        new = self._tables[side][step]
        home = self._gaps.get(new, gap)
        return new if home is gap else self._exported(home, (new, None) if side == 0 else (None, new))

    def _exported(self, gap: _Gap, pair: tuple[object, object]) -> Step:
        known = next((n for n, old in enumerate(gap.results) if all(map(operator.is_, old, pair))), None)
        if known is None:
            gap.results.append(pair)
            gap.items.append(_item(gap.step, len(gap.items)))
        return gap.items[-1 if known is None else known]

    def _share(self, one: Step, other: Step) -> None:
        if any(self._pending):
            self._open_gap()
        shared = one.using(_Table())
        shared.args, shared.kwargs = self._either((one.args, one.kwargs), (other.args, other.kwargs))
        self._tables[0][one] = self._tables[1][other] = shared
        self._since.add(shared)
        self._parts.append(shared)

    def _either(self, one: object, other: object) -> object:
        """The first value on the first side, and the second on the other."""
        if type(one) is type(other) is slice:
            return slice(*self._either(*((each.start, each.stop, each.step) for each in (one, other))))
        if type(one) is type(other) and type(one) in (tuple, list) and len(one) == len(other):
            return type(one)(map(self._either, one, other))
        if type(one) is type(other) is dict and list(one) == list(other):
            return {key: self._either(one[key], other[key]) for key in one}
        ours, theirs = (
            substituted(value, table) for value, table in zip((one, other), self._tables, strict=True)
        )
        if ours is theirs or (not isinstance(ours, (Step, tuple, list, dict)) and repr(ours) == repr(theirs)):
            return ours
        gap = next((part for part in reversed(self._parts) if isinstance(part, _Gap)), None)
        if gap is None or not self._since.isdisjoint(_step(self._guard, "", None, ours, theirs).inputs()):
            gap = self._open_gap()
        pair = (substituted(value, _Reaching(self, side, gap)) for side, value in enumerate((one, other)))
        return self._exported(gap, tuple(pair))

    def _finished(self, part: Step | _Gap) -> list[Step]:
        if isinstance(part, Step):
            return [part]
        outputs = [
            _step(
                part.step, "output", "output", tuple(pair[side] for pair in part.results), role=Role.OPERATION
            )
            for side in (0, 1)
        ]
        sides = [without_unused([*steps, output]) for steps, output in zip(part.sides, outputs, strict=True)]
        operands = _free_in(*sides)
        blocks = [
            _closed(word, [], steps, operands) for word, steps in zip(("if", "else"), sides, strict=True)
        ]
        part.step.args = (self._condition, *blocks, tuple(operands))
        return [part.step, *part.items] if part.results or max(map(len, sides)) > 1 else []


@dataclasses.dataclass
class _Reaching:
    sharing: _Sharing
    side: int
    gap: _Gap

    def __getitem__(self, step: Step) -> object:
        return self.sharing.reached(step, self.side, self.gap)
