"""What the inliner knows on one path through a graph, and how it goes on from there."""

import collections
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from torch.fx import Node
from torch.fx.node import Argument

from fx_passes._graph.blocks import Control

# It takes what a sequence of steps gives, once for each way through that.
Finish: TypeAlias = Callable[[Any], object]


class DeadEndError(Exception):
    """No call gets past the latest node."""


class Step(NamedTuple):
    node: Node
    defines: Node  # the node itself, or for the output of a side, its branch


class Scope(NamedTuple):
    """What is known on one path: the value of each old node in the new graph, and of some new conditions."""

    values: collections.ChainMap[Node, Any]
    facts: collections.ChainMap[Node, bool]

    def inner(self) -> "Scope":
        return Scope(self.values.new_child(), self.facts.new_child())

    def learn(self, condition: Argument, truth: bool) -> None:
        if isinstance(condition, Node):
            self.facts[condition] = truth
            if condition.target is operator.not_ or (condition.target is operator.and_ and truth):
                for part in condition.args:
                    self.learn(part, truth ^ (condition.target is operator.not_))

    def truth_of(self, condition: Argument) -> bool | None:
        if not isinstance(condition, Node):
            return bool(condition)
        if condition.target is operator.not_ and (inner := self.truth_of(condition.args[0])) is not None:
            return not inner
        return self.facts.get(condition)


class Arm(NamedTuple):
    """One way to go on: the first whose condition holds, or else the last."""

    condition: Argument
    enter: Callable[[Scope], list[Step]]


class Entry(NamedTuple):
    """A loop, and the values in the new graph with which it begins."""

    control: Control
    rounds: Argument
    carried: tuple[Argument, ...]
    operands: list[Argument]

    @property
    def unchanged(self) -> list[int]:
        """The positions of the carried values that stay the same objects, as a list does under `+=`."""
        (body,) = self.control.blocks
        return [at for at in range(len(self.carried)) if body.results[at + 1] is body.inputs[at + 1]]

    def leave(self, values: tuple[Argument, ...], scope: Scope) -> list[Step]:
        """Makes these the loop's results. No steps follow from that."""
        scope.values[self.control.node] = values
        return []
