"""Whether a branch or a loop gives eager's result if it works on copies, as torch's operators demand."""

import itertools
import operator
from collections.abc import Hashable
from typing import cast

from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from fx_passes._graph.blocks import nodes_in
from fx_passes._graph.calls import TorchCall, torch_call
from fx_passes._graph.effects import Effect, effect_of
from fx_passes._graph.guard_nodes import is_guard
from fx_passes._graph.nodes import metadata_nodes
from fx_passes._graph.operations import Result
from fx_passes._lowering.containers import CHANGES
from fx_passes._lowering.flow import markers
from fx_passes._lowering.flow.markers import Structure
from fx_passes._lowering.regions import operands_of

_CALLERS = "the caller's"  # the origin of all inputs, which may be one tensor


class Memory:
    """The *origins* of a value name the memory that it may use: nodes that allocate, and variables."""

    def __init__(self, module: GraphModule) -> None:
        graph = module.graph
        self._calls: dict[Node, TorchCall | None] = {node: torch_call(node, module) for node in graph.nodes}
        self._origins: dict[Hashable, set[Hashable]] = {}  # of nodes, and of each position of a variable
        self._plain: set[Node] = metadata_nodes(graph) | set(filter(is_guard, graph.nodes))
        self._structures: list[Structure] = list(markers.structures_in(graph))
        size = -1
        while size != (size := sum(map(len, self._origins.values()))):
            for node in graph.nodes:
                self._visit(node)
        self._writes: dict[Node, set[Hashable]] = {
            node: self.of(self._written_by(node)) for node in graph.nodes
        }

    def of(self, value: Argument) -> set[Hashable]:
        return set().union(*(self._origins.get(node, ()) for node in nodes_in(value)))

    def _add(self, key: Hashable, origins: set[Hashable]) -> None:
        self._origins.setdefault(key, set()).update(origins)

    def _visit(self, node: Node) -> None:
        call, first = self._calls[node], next(iter(node.args), None)
        if node.target is markers.assign:
            for position, value in enumerate(markers.assigned(node)):
                slot = (node.all_input_nodes[0], position)
                self._add(slot, self.of(value) | {slot})
        elif node.target in markers.MARKERS or node in self._plain:
            return
        elif node.op in ("placeholder", "get_attr"):
            self._add(node, {_CALLERS if node.op == "placeholder" else node.target})
        elif markers.is_read(node):
            self._add(node, self._origins.get(cast(Hashable, node.args), set()))
        elif node.target in CHANGES:
            self._add(node.all_input_nodes[0], self.of(node.args))
            self._add(node, self.of(node.args))
        elif call is None or call.traits.result is not Result.NO_TENSOR:
            is_new = call is not None and call.traits.allocates and not call.writes
            is_part = node.target is operator.getitem or bool(
                call and effect_of(node, call) and not call.writes
            )
            self._add(node, {node} | self.of(() if is_new else first if is_part else node.all_input_nodes))

    def _written_by(self, node: Node) -> Argument:
        """Of a leaf of the user's, export finds that out."""
        call = self._calls[node]
        if call is None or effect_of(node, call) is Effect.NONE or (call.layer and not call.writes):
            return ()
        return call.kwargs.get("out", () if call.traits.allocates and not call.writes else node.args[:1])

    def written_operands(self, structure: Structure) -> list[Node]:
        written = set().union(*(self._writes[node] for node in structure.nodes))
        return [node for node in _operands(structure) if not written.isdisjoint(self.of(node))]

    def conflict(self, structure: Structure, lists: list[Node]) -> str | None:
        """Why copies would not do. `lists` are those to which it appends."""
        written = self.written_operands(structure)
        if any(self.of(one) & self.of(other) for one, other in itertools.combinations(written, 2)):
            return "it changes a tensor in place that it may also reach under another name"
        inside, variable = set(structure.nodes), structure.variable
        positions = range(len(markers.assigned(structure.end.prev)))
        handed = [self._origins[variable, position] for position in positions] + list(map(self.of, lists))
        later = set().union(
            *(
                origins
                for node, origins in self._writes.items()
                if node > (structure.loops or (structure.start,))[0]
                and not (node in inside and origins <= inside)
            )
        )
        around = [
            each for each in self._structures if each.middle and each.start < structure.start < each.middle
        ]
        elsewhere = {node for each in around for node in each.blocks[1]}
        outer = [node for node in self._calls if node < structure.start and node not in lists]
        for index, origins in enumerate(handed):
            if origins & later:
                others = [*handed[:index], *handed[index + 1 :]]
                others += [self.of(node) for node in outer if _is_live(node, structure, elsewhere)]
                if any(origins & other for other in others) or any(isinstance(each, str) for each in origins):
                    return "it hands on a tensor that has another name too, and that is changed in place"
        return None


def _operands(structure: Structure) -> list[Node]:
    attributes = [node for node in structure.nodes if node.op == "get_attr"]
    return [*operands_of(structure.nodes), *attributes]


def _is_live(node: Node, structure: Structure, elsewhere: set[Node]) -> bool:
    """Whether a node from before the structure is used in it or after it, perhaps in a later round.

    `elsewhere` are the nodes that never run after the structure.
    """
    loops = [
        loop for loop in (*structure.loops, structure.start) if loop.target is markers.repeat and loop > node
    ]
    if loops:
        return any(user > loops[0] for user in node.users)
    return any(user > structure.end and user not in elsewhere for user in node.users)
