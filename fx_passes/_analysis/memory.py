"""Holds each node's value, and forgets what a later change to its memory may have made untrue."""

import collections
from collections.abc import Iterable
from typing import Any

from torch.fx import GraphModule, Node

from fx_passes._analysis.sizes.facts import Items, KnownType, TensorFacts, mapped
from fx_passes._graph.aliases import Aliases
from fx_passes._graph.effects import Effect, effect_of

# What a change may reach, each with those before it.
ELEMENTS, MEMBERS, SHAPES = 0, 1, 2
_OUTSIDE = "whatever the caller or unknown code may hold"


class Memory(Aliases):
    """The value of each node. For a proof any two from outside may be one object; otherwise they differ."""

    def __init__(self, module: GraphModule, proving: bool) -> None:
        super().__init__(module)
        self.effects: dict[Node, Effect] = {node: effect_of(node, call) for node, call in self.calls.items()}
        self.proving = proving
        self._values: dict[Node, tuple[object, tuple[int, ...]]] = {}
        self._changes: dict[object, tuple[int, ...]] = collections.defaultdict(lambda: (0, 0, 0))

    def is_outside(self, node: Node) -> bool:
        return self._find(node).foreign

    def _group(self, node: Node) -> object:
        return _OUTSIDE if self.proving and self.is_outside(node) else self._find(node)

    def store(self, node: Node, value: object) -> None:
        self._values[node] = value, self._changes[self._group(node)]

    def change(self, nodes: Iterable[Node], reach: int, outside_too: bool) -> None:
        for group in {*map(self._group, nodes), *[_OUTSIDE] * outside_too}:
            self._changes[group] = tuple(n + (level <= reach) for level, n in enumerate(self._changes[group]))

    def read(self, argument: object) -> Any:
        """An argument, with what is known now in place of each node."""
        return mapped(argument, lambda part: self._current(part) if isinstance(part, Node) else part)

    def _current(self, node: Node) -> object:
        value, then = self._values[node]
        now = self._changes[self._group(node)]
        if now != then:
            reach = max(level for level in (ELEMENTS, MEMBERS, SHAPES) if now[level] != then[level])
            is_list = isinstance(value, Items) and reach >= MEMBERS
            value = TensorFacts() if is_list else mapped(value, lambda part: _left_of(part, reach))
            self.store(node, value)
        return value


def _left_of(value: object, reach: int) -> object:
    if not isinstance(value, TensorFacts):
        return value
    if reach == SHAPES:
        return TensorFacts(KnownType.NOT_NONE if value.kind is KnownType.ARRAY else value.kind)
    return value.written(members_too=reach == MEMBERS)
