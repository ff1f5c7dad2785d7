"""The nodes that stand for the statements `if`, `for` and `=` in a graph whose blocks have been written out.

A branch is `variable when ... assign otherwise ... assign end`, and a loop is `variable assign repeat ...
assign end`. A variable holds a tuple, which `getitem` reads; that of a loop begins with whether to go on.
Only a module for TorchScript keeps markers, and its code has the real statements in their place.
"""

import operator
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from torch.fx import Graph, Node
from torch.fx.node import Argument, has_side_effect

from tensorlike import SpecError
from tensorlike._internal import stored_in

ROUTE = "route"  # in the `meta` of `when` and `repeat`: the example's side or number of rounds, by indices


def _misused() -> NoReturn:
    raise SpecError("a graph with branches or loops that is lowered for TorchScript cannot run node by node")


def variable() -> None:
    _misused()


def assign(variable: object, values: tuple[object, ...]) -> None:
    _misused()


def when(condition: object) -> None:
    _misused()


def otherwise() -> None:
    _misused()


def repeat(count: int | None) -> None:
    """It gives the index of the round."""
    _misused()


def end() -> None:
    _misused()


def leave_unless(goes_on: object) -> None:
    _misused()


def unreachable() -> None:
    """It follows a guard that always fails."""
    _misused()


def is_absent(value: object) -> None:
    """`value is None`, which TorchScript understands only when written so."""
    _misused()


def or_default(value: object, default: object) -> None:
    """`default if value is None else value`, likewise."""
    _misused()


STATEMENTS: frozenset[object] = frozenset(
    {variable, assign, when, otherwise, repeat, end, leave_unless, unreachable}
)
MARKERS: frozenset[object] = STATEMENTS | {is_absent, or_default}
for _marker in filter(callable, MARKERS):
    has_side_effect(stored_in("fx_passes._lowering.markers")(_marker))


def has_markers(graph: Graph) -> bool:
    return any(
        graph.find_nodes(op="call_function", target=each) for each in (variable, is_absent, unreachable)
    )


def assigned(assignment: Node) -> tuple[Argument, ...]:
    values = assignment.args[1]
    assert isinstance(values, tuple)
    return values


def is_read(node: Node) -> bool:
    """Whether it takes a value from a variable."""
    return node.target is operator.getitem and getattr(node.args[0], "target", None) is variable


class Structure(NamedTuple):
    """A branch or a loop."""

    start: Node  # `when` or `repeat`
    middle: Node | None  # the `otherwise` of a branch
    end: Node
    loops: tuple[Node, ...]  # the `repeat` of each loop around it

    @property
    def is_loop(self) -> bool:
        return self.middle is None

    @property
    def variable(self) -> Node:
        return self.end.prev.all_input_nodes[0]

    @property
    def nodes(self) -> list[Node]:
        return between(self.start, self.end)

    @property
    def blocks(self) -> list[list[Node]]:
        """The nodes of each side, or of the body. The last is an `assign`."""
        if self.middle is None:
            return [self.nodes]
        return [between(self.start, self.middle), between(self.middle, self.end)]


def between(first: Node, last: Node) -> list[Node]:
    nodes = [first]
    while nodes[-1].next is not last:
        nodes.append(nodes[-1].next)
    return nodes[1:]


def structures_in(graph: Graph) -> Iterator[Structure]:
    """Each comes before those around it."""
    opened: list[list[Node]] = []
    for node in graph.nodes:
        if node.target is when or node.target is repeat:
            opened.append([node])
        elif node.target is otherwise:
            opened[-1].append(node)
        elif node.target is end:
            start, *middle = opened.pop()
            loops = tuple(outer for outer, *_ in opened if outer.target is repeat)
            yield Structure(start, next(iter(middle), None), node, loops)
