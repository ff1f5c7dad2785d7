"""Holds each node's value, and forgets what a later change to its memory may have made untrue."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from fx_passes._analysis.sizes.facts import Items, KnownType, Rows, TensorFacts, mapped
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
        # The nodes of a block have their own effects, and the analysis follows what is appended to a list.
        self.effects.update(dict.fromkeys([*self.wiring.controls, *self.wiring.appends], Effect.NONE))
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

    def change_precision(self, node: Node) -> None:
        """Notes that autocast or the default dtype changes here, which the next round of a loop may meet."""
        self._changes[node] = (1, 0, 0)

    def changes(self) -> dict[object, tuple[int, ...]]:
        return dict(self._changes)

    def changed_since(self, before: Mapping[object, tuple[int, ...]]) -> set[tuple[object, int]]:
        """What has been changed after `changes` gave this, and with which reach."""
        pairs = ((group, now, before.get(group, (0, 0, 0))) for group, now in self._changes.items())
        return {
            (group, level) for group, now, then in pairs for level in range(3) if now[level] != then[level]
        }

    def held(self, nodes: Sequence[Node]) -> Callable[[], list[object]]:
        """Gives what is left, at a later time, of the values that the nodes have now."""
        entries = [self._values[node] for node in nodes]
        return lambda: [self._aged(node, *entry) for node, entry in zip(nodes, entries, strict=True)]

    def read(self, argument: object) -> Any:
        """An argument, with what is known now in place of each node."""
        return mapped(argument, lambda part: self._current(part) if isinstance(part, Node) else part)

    def _current(self, node: Node) -> object:
        self.store(node, value := self._aged(node, *self._values[node]))
        return value

    def _aged(self, node: Node, value: object, then: tuple[int, ...]) -> object:
        now = self._changes[self._group(node)]
        if now == then:
            return value
        reach = max(level for level in (ELEMENTS, MEMBERS, SHAPES) if now[level] != then[level])
        is_list = isinstance(value, Items) and reach >= MEMBERS
        return TensorFacts() if is_list else mapped(value, lambda part: _left_of(part, reach))


def _left_of(value: object, reach: int) -> object:
    if isinstance(value, Rows):
        return dataclasses.replace(value, item=value.item and _left_of_facts(value.item, reach))
    return _left_of_facts(value, reach) if isinstance(value, TensorFacts) else value


def _left_of_facts(value: TensorFacts, reach: int) -> TensorFacts:
    if reach == SHAPES:
        return TensorFacts(KnownType.NOT_NONE if value.kind is KnownType.ARRAY else value.kind)
    return value.written(members_too=reach == MEMBERS)
