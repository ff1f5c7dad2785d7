"""Aligns the two sides of a fork. What both do is done once, between branches on the same condition."""

import dataclasses
import difflib
import operator
from collections.abc import Sequence
from typing import Any

from fx_passes._runtime.control_flow import branch, loop
from fx_passes._tracer.paths.blocks import Block, Replacements, free_in, item_of, output_like, step_like
from fx_passes._tracer.values.steps import WATCH, Role, Step, substituted, without_unused

_WORTH_SHARING = 3  # operations in a row, for which a branch is cut in two


class _Masked:
    def __getitem__(self, step: Step) -> object:
        return ...


def _key(step: Step) -> object:
    """Equal for steps that differ at most in their operands."""
    if step.op == WATCH and any(step.cases):
        return id(step)
    return step.op, step.target, repr(substituted((step.args, step.kwargs), _Masked()))


def _is_worth_sharing(steps: list[Step]) -> bool:
    heavy = [step for step in steps if step.role in (Role.OPERATION, Role.EFFECT) or step.target is loop]
    return len(heavy) >= _WORTH_SHARING or any(
        step.op == "call_module" or step.target is loop for step in heavy
    )


@dataclasses.dataclass
class _Gap:
    """A stretch in which the sides differ. It becomes one branch."""

    step: Step
    sides: tuple[list[Step], list[Step]]
    results: list[tuple[object, object]] = dataclasses.field(default_factory=list)
    items: list[Step] = dataclasses.field(default_factory=list)

    def exported(self, pair: tuple[object, object]) -> Step:
        """The result of the branch that is the first value on its first side, and the second on the other."""
        for known, item in zip(self.results, self.items, strict=True):
            if all(map(operator.is_, known, pair)):
                return item
        self.results.append(pair)
        self.items.append(item_of(self.step, len(self.items)))
        return self.items[-1]

    def finished(self, condition: Step) -> list[Step]:
        outputs = [output_like(self.step, tuple(pair[side] for pair in self.results)) for side in (0, 1)]
        sides = [without_unused([*steps, output]) for steps, output in zip(self.sides, outputs, strict=True)]
        operands = free_in(*sides)
        blocks = Block("if", [], sides[0], operands), Block("else", [], sides[1], operands)
        self.step.args = (condition, *blocks, tuple(operands))
        return [self.step, *self.items] if self.results or max(map(len, sides)) > 1 else []


@dataclasses.dataclass
class _Reaching:
    """What one side of a gap uses for a step of that side, which may stand in an earlier gap."""

    table: Replacements
    homes: dict[object, _Gap]
    side: int
    gap: _Gap

    def __getitem__(self, step: Step) -> object:
        new = self.table[step]
        home = self.homes.get(new, self.gap) if isinstance(new, Step) else self.gap
        return new if home is self.gap else home.exported((new, None) if self.side == 0 else (None, new))


class Sharing:
    """`steps` do what the first side does if the condition holds, and else what the second does."""

    def __init__(self, guard: Step, condition: Step, sides: Sequence[list[Step]]) -> None:
        self._guard = guard
        self._parts: list[Step | _Gap] = []
        self._tables: tuple[Replacements, Replacements] = (Replacements(), Replacements())  # of each side
        self._homes: dict[object, _Gap] = {}  # for a step that only one side has
        self._since: set[Step] = set()  # the shared steps since the latest gap
        self._pending: tuple[list[Step], list[Step]] = ([], [])  # for the next gap
        self._align(sides[0][:-1], sides[1][:-1])
        self._share(sides[0][-1], sides[1][-1])
        self.steps: list[Step] = [
            step
            for part in self._parts
            for step in ([part] if isinstance(part, Step) else part.finished(condition))
        ]

    def _align(self, ours: list[Step], theirs: list[Step]) -> None:
        matcher = difflib.SequenceMatcher(None, [*map(_key, ours)], [*map(_key, theirs)], autojunk=False)
        for change, start, stop, their_start, their_stop in matcher.get_opcodes():
            one, other = ours[start:stop], theirs[their_start:their_stop]
            if change != "equal":
                self._postpone(one, other)
                continue
            is_worth = _is_worth_sharing(one) or (stop, their_stop) == (len(ours), len(theirs))
            for first, second in zip(one, other, strict=True):
                if is_worth or (not any(self._pending) and self._has_same_inputs(first, second)):
                    self._share(first, second)
                else:
                    self._postpone([first], [second])

    def _postpone(self, one: list[Step], other: list[Step]) -> None:
        self._pending[0].extend(one)
        self._pending[1].extend(other)

    def _has_same_inputs(self, one: Step, other: Step) -> bool:
        ours, theirs = self._tables
        return all(ours[a] is theirs[b] for a, b in zip(one.inputs(), other.inputs(), strict=True))

    def _reaching(self, side: int, gap: _Gap) -> _Reaching:
        return _Reaching(self._tables[side], self._homes, side, gap)

    def _open_gap(self) -> _Gap:
        gap = _Gap(step_like(self._guard, "call_function", branch, role=Role.GUARD), ([], []))
        for side, steps in enumerate(self._pending):
            for step in steps:
                self._tables[side][step] = new = step.using(self._reaching(side, gap))
                self._homes[new] = gap
                gap.sides[side].append(new)
        self._parts.append(gap)
        self._pending, self._since = ([], []), set()
        return gap

    def _share(self, one: Step, other: Step) -> None:
        if any(self._pending):
            self._open_gap()
        shared = one.using(Replacements())
        shared.args, shared.kwargs = self._either((one.args, one.kwargs), (other.args, other.kwargs))
        self._tables[0][one] = self._tables[1][other] = shared
        self._since.add(shared)
        self._parts.append(shared)

    def _either(self, one: Any, other: Any) -> Any:
        """An argument that is the first of these on the first side, and the second on the other."""
        kind = type(one) if type(one) is type(other) else None
        if kind is slice:
            return slice(*self._either(*((each.start, each.stop, each.step) for each in (one, other))))
        if kind in (tuple, list) and len(one) == len(other):
            return type(one)(map(self._either, one, other))
        if kind is dict and list(one) == list(other):
            return {key: self._either(one[key], other[key]) for key in one}
        ours, theirs = substituted(one, self._tables[0]), substituted(other, self._tables[1])
        if ours is theirs or (not isinstance(ours, (Step, tuple, list, dict)) and repr(ours) == repr(theirs)):
            return ours
        gap = next((part for part in reversed(self._parts) if isinstance(part, _Gap)), None)
        if gap is None or not self._since.isdisjoint(step_like(self._guard, "", None, ours, theirs).inputs()):
            gap = self._open_gap()
        return gap.exported(
            (substituted(one, self._reaching(0, gap)), substituted(other, self._reaching(1, gap)))
        )
