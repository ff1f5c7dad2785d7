"""Holds the values of a loop in one variable of one type, although their own types may change."""

import functools
import operator
from collections.abc import Callable, Hashable

from torch.fx import Node
from torch.fx.node import Argument

from fx_passes._lowering.flow import markers
from fx_passes._lowering.flow.inlining import Inliner
from fx_passes._lowering.flow.scope import Arm, Scope, Step
from fx_passes._lowering.targets.number_types import INT
from fx_passes._lowering.targets.script import kinds
from fx_passes._lowering.targets.script.kinds import Constant


class LoopState:
    """The variable of a loop: the number of a version, and a slot for each carried value of each kind."""

    def __init__(self, inliner: Inliner, variable: Node, versions: list[tuple[Hashable, ...]]) -> None:
        self._inliner = inliner
        self.variable = variable
        self._versions = versions
        self.met: list[tuple[Hashable, ...]] = list(versions)
        slots = (slot for version in versions for slot in enumerate(version))
        self._slots: list[tuple[int, Hashable]] = [
            slot for slot in dict.fromkeys(slots) if not isinstance(slot[1], Constant)
        ]

    def assign(self, values: tuple[Argument, ...]) -> None:
        inliner = self._inliner
        version = tuple(map(inliner.kind_of, values))
        self.met += [version] * (version not in self.met)
        slots = [
            values[position] if version[position] == kind else kinds.sample_of(kind, inliner.mark)
            for position, kind in self._slots
        ]
        inliner.assign(self.variable, (self.met.index(version), *slots))

    def end_round(self, results: tuple[Argument, ...]) -> None:
        self.assign(results[1:])
        if results[0] is not True:
            self._inliner.mark(markers.leave_unless, self._inliner.condition(results[0]))

    def arms(self, enter: Callable[[tuple[Argument, ...], Scope], list[Step]]) -> list[Arm]:
        """`enter` takes the carried values and a scope, and gives the steps of the arm."""
        inliner: Inliner = self._inliner

        def entered(version: tuple[Hashable, ...], scope: Scope) -> list[Step]:
            values = [
                kind.value
                if isinstance(kind, Constant)
                else inliner.read(self.variable, self._slots.index((position, kind)) + 1, kind)
                for position, kind in enumerate(version)
            ]
            return enter(tuple(values), scope)

        number = inliner.read(self.variable, 0, INT) if len(self._versions) > 1 else None
        return [
            Arm(number and inliner.mark(operator.eq, number, position), functools.partial(entered, version))
            for position, version in enumerate(self._versions)
        ]
