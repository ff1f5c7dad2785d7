"""A typed view of branches and loops, and walks over a graph together with its blocks."""

import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument, map_arg

from fx_passes._runtime.control_flow import branch, loop


class Block(NamedTuple):
    """One side of a branch, or the body of a loop."""

    source: Node  # the `get_attr` node that reads it
    module: GraphModule

    @property
    def graph(self) -> Graph:
        return self.module.graph

    @property
    def inputs(self) -> list[Node]:
        """A side takes the operands. A body takes the index, the carried values and the operands."""
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def results(self) -> tuple[Argument, ...]:
        """A body gives whether to go on, and then the carried values."""
        return _items(self.graph.output_node().args[0])


class Control(NamedTuple):
    """A branch, with its true side and its false one, or a loop with its body."""

    node: Node
    test: Argument  # the condition, or the number of rounds, which is None for a `while`
    blocks: tuple[Block, ...]
    carried: tuple[Argument, ...]
    operands: tuple[Argument, ...]

    @property
    def is_loop(self) -> bool:
        return self.node.target is loop

    @property
    def picks(self) -> dict[Node, int]:
        """The nodes that take one result each, with its position."""
        users = (user for user in self.node.users if user.target is operator.getitem)
        return {user: position for user in users if type(position := user.args[1]) is int}

    def operand_inputs(self, block: Block) -> list[Node]:
        return block.inputs[len(self.carried) + self.is_loop :]


def is_control(node: Node) -> bool:
    return node.target is branch or node.target is loop


def control_of(node: Node) -> Control | None:
    """The view of a branch or a loop as it is now; None for any other node."""
    if not is_control(node):
        return None
    test, *middle, operands = node.args
    sources, carried = (middle[:1], _items(middle[1])) if node.target is loop else (middle, ())
    blocks = tuple(Block(at, operator.attrgetter(str(at.target))(owner_of(at))) for at in nodes_in(sources))
    return Control(node, test, blocks, carried, _items(operands))


def owner_of(node: Node) -> GraphModule:
    """The module or the block whose attributes a node reads."""
    owner = node.graph.owning_module
    assert isinstance(owner, GraphModule)
    return owner


def _items(argument: Argument) -> tuple[Argument, ...]:
    assert isinstance(argument, (tuple, list))
    return tuple(argument)


def nodes_in(argument: Argument | Sequence[Argument]) -> list[Node]:
    found: list[Node] = []
    map_arg(argument, lambda node: found.append(node))
    return found


def all_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes in the order in which they finish: those of a block come before its branch or loop."""
    for node in list[Node](graph.nodes):
        if (control := control_of(node)) is not None:
            for block in control.blocks:
                yield from all_nodes(block.graph)
        yield node


def controls_in(graph: Graph) -> Iterator[Control]:
    """The branches and loops at every depth, each before those inside it."""
    nodes = [
        node for target in (branch, loop) for node in graph.find_nodes(op="call_function", target=target)
    ]
    for control in filter(None, map(control_of, sorted(nodes))):
        yield control
        for block in control.blocks:
            yield from controls_in(block.graph)


def modules_in(module: GraphModule) -> list[GraphModule]:
    """The module and all blocks of its current graph, each before those inside it."""
    return [module, *(block.module for control in controls_in(module.graph) for block in control.blocks)]


def links_in(graph: Graph) -> dict[Node, tuple[Argument, ...]]:
    """The nodes that hand a value into a block or out of one, each with the values that it may stand for."""
    links: dict[Node, tuple[Argument, ...]] = {}
    for control in controls_in(graph):
        for block in control.blocks:
            links.update(zip(control.operand_inputs(block), zip(control.operands), strict=True))
        first, last = control.blocks[0], control.blocks[-1]
        sides = (control.carried, last.results[1:]) if control.is_loop else (first.results, last.results)
        pairs = list(zip(*sides, strict=True))
        links.update(zip(first.inputs[1:], pairs if control.is_loop else (), strict=False))
        links.update({node: pairs[position] for node, position in control.picks.items()})
    return links
