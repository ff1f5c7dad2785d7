"""Moves what stands between markers into submodules, which hold no state and take all that they use."""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fx_passes._lowering.flow.markers import Structure
from fx_passes._lowering.regions import detach_from_root, operands_of, require_unchanged
from fx_passes._lowering.reloadable import unused_name


class Outlined(NamedTuple):
    """A side takes the operands. A body takes them, the loop's variable and the index. Each gives a tuple."""

    blocks: list[Node]
    operands: list[Node]


def outline(
    module: GraphModule,
    structure: Structure,
    assemble: Callable[[Graph], GraphModule],
    call: Callable[[Outlined], Node],
) -> None:
    """Replaces a structure that has no other inside it by the nodes that `call` adds to run its blocks."""
    graph, variable, start = module.graph, structure.variable, structure.start
    first = start.prev if structure.is_loop else start
    with graph.inserting_before(variable):
        reads = detach_from_root(structure.nodes)
    for node in reads:
        variable.prepend(node)
    own = [variable, start] if structure.is_loop else []
    operands = [node for node in operands_of(structure.nodes) if node not in (variable, start)]
    names = []
    for nodes, word in zip(structure.blocks, ["body"] if own else ["if", "else"], strict=True):
        block = assemble(_graph_of([*operands, *own], nodes))
        names.append(name := unused_name(module, f"lowered_{word}_{start.name}"))
        module.add_submodule(name, block.train(module.training))
    doomed = [variable, first, start, *structure.nodes, structure.end]
    with graph.inserting_before(structure.end.next):
        results = call(Outlined([graph.get_attr(name) for name in names], operands))
        require_unchanged(reads, "a branch or a loop")
    inside = dict.fromkeys(doomed)
    variable.replace_all_uses_with(results, lambda user: user not in inside)
    for node in reversed(inside):
        graph.erase_node(node)


def _graph_of(inputs: list[Node], nodes: list[Node]) -> Graph:
    graph: Graph = Graph()
    copies = {node: graph.placeholder(f"{node.name}_") for node in inputs}
    for node in nodes[:-1]:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(map_arg(nodes[-1].args[1], copies.__getitem__))
    return graph
