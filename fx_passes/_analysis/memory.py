"""Holds each node's value, and forgets what a later change to its memory may have made untrue."""

import collections
from collections.abc import Iterable
from typing import Any

from torch.fx import GraphModule, Node

from fx_passes._analysis.sizes.facts import Items, Kind, TensorFacts, mapped
from fx_passes._graph.aliases import Aliases

# What a change may reach, each with those before it.
ELEMENTS = 0
MEMBERS = 1
SHAPES = 2
_OUTSIDE = "whatever the caller or unknown code may hold"


class Memory(Aliases):
    """For a proof, any two values from outside may be one object. Otherwise they count as separate."""

    def __init__(self, module: GraphModule, proving: bool) -> None:
        super().__init__(module)
        self._proving = proving
        self._values: dict[Node, tuple[Any, tuple[int, ...]]] = {}
        self._changes: dict[object, tuple[int, ...]] = collections.defaultdict(lambda: (0, 0, 0))

    def is_outside(self, node: Node) -> bool:
        return self._find(node).foreign

    def _group(self, node: Node) -> object:
        return _OUTSIDE if self._proving and self.is_outside(node) else self._find(node)

    def store(self, node: Node, value: Any) -> None:
        self._values[node] = value, self._changes[self._group(node)]

    def change(self, nodes: Iterable[Node], reach: int, outside_too: bool) -> None:
        for group in {*map(self._group, nodes), *[_OUTSIDE] * outside_too}:
            self._changes[group] = tuple(n + (level <= reach) for level, n in enumerate(self._changes[group]))

    def read(self, node: Node) -> Any:
        value, then = self._values[node]
        now = self._changes[self._group(node)]
        if now != then:
            reach = max(level for level in (ELEMENTS, MEMBERS, SHAPES) if now[level] != then[level])
            is_list = isinstance(value, Items) and reach >= MEMBERS
            value = TensorFacts() if is_list else mapped(value, lambda part: _left_of(part, reach))
            self.store(node, value)
        return value


def _left_of(value: Any, reach: int) -> Any:
    if not isinstance(value, TensorFacts):
        return value
    if reach == SHAPES:
        return TensorFacts(Kind.TENSOR if value.kind is Kind.TENSOR else min(value.kind, Kind.NOT_NONE))
    return value.written(members_too=reach == MEMBERS)
