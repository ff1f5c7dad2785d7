"""Where each value of a graph and its blocks comes from, across branches, loops and growing lists."""

import operator
from collections.abc import Iterable

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument

from fx_passes._graph.blocks import Control, all_nodes, controls_in, links_in, nodes_in, owner_of
from fx_passes._live.nodes import store
from fx_passes._live.places import Place
from fx_passes._live.watch import Watch
from fx_passes._runtime.control_flow import holds

JOINS: tuple[object, ...] = (torch.stack, torch.cat, torch.concat, torch.concatenate)


class Wiring:
    """The nodes of a graph and its blocks as one program."""

    def __init__(self, graph: Graph) -> None:
        self.order: dict[Node, int] = {node: index for index, node in enumerate(all_nodes(graph))}
        self.controls: dict[Node, Control] = {control.node: control for control in controls_in(graph)}
        self.links: dict[Node, tuple[Argument, ...]] = links_in(graph)
        self.parents: dict[Graph, Control] = {b.graph: c for c in self.controls.values() for b in c.blocks}
        # The nodes that stand for a list which the graph makes, and changes only by appending.
        self.lists: set[Node] = set()
        self.appends: set[Node] = set()
        self._additions: dict[Node, list[Node]] = {}
        self._stored_keys: set[object] = set()
        self._tested_places: set[object] = set()
        self._root = graph
        for node in self.order if self.controls else ():
            if node.target is list and len(node.args) == 1 and isinstance(node.args[0], (list, tuple)):
                self._follow_list(node)
            elif node.target is store:
                self._stored_keys.add(node.args[2])
            elif node.target is holds:
                self._tested_places.update(f.place[:2] for case in watch_tested_by(node).cases for f in case)

    def _follow_list(self, origin: Node) -> None:
        names, appends = [origin], list[Node]()
        for name in names:
            for user in name.users:
                is_once = nodes_in((user.args, user.kwargs)).count(name) == 1
                is_first = is_once and user.args[:1] == (name,)
                is_last = user is self._root.output_node()
                if is_once and (control := self.controls.get(user)) and name in control.operands:
                    position = control.operands.index(name)
                    names += [control.operand_inputs(block)[position] for block in control.blocks]
                elif is_first and user.op == "call_method" and user.target == "append":
                    appends.append(user)
                elif not (is_last or (is_first and user.target in (len, operator.getitem, *JOINS))):
                    return
        self.lists.update(names)
        self.appends.update(appends)
        self._additions[origin] = appends

    def varies(self, place: Place) -> bool:
        """Whether the graph may store to a place or branch on it, so that its value now says little."""
        return place[:2] in self._tested_places or any(key in self._stored_keys for _, key in place.steps)

    def has_another_model(self, node: Node) -> bool:
        """Whether a node's block runs on other state than the graph, as after the stock tracer."""
        if node.graph is self._root:
            return False
        ours, theirs = (vars(graph.owning_module).get("_tied_state") for graph in (self._root, node.graph))
        return ours is not theirs

    def sources(self, node: Node) -> list[Node]:
        """The nodes from which a value is computed, or that choose it. For a branch or a loop, the latter."""
        if (control := self.controls.get(node)) is not None:
            return nodes_in((control.test, control.blocks[0].results[:1] * control.is_loop))
        if node.op == "placeholder" and node.graph in self.parents:
            is_operand = len(self.links.get(node, ())) == 1
            return nodes_in(self.links.get(node, ())) + [self.parents[node.graph].node] * (not is_operand)
        return [*node.all_input_nodes, *nodes_in(self.links.get(node, ())), *self._additions.get(node, ())]

    def ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes, and all that they depend on."""
        found = set(pending := list(nodes))
        while pending:
            new = set(self.sources(pending.pop())) - found
            found |= new
            pending += new
        return found

    def origins(self, nodes: Iterable[Node]) -> set[Node]:
        """The nodes whose very values these may hand on, into a block or out of one."""
        found = set(pending := list(nodes))
        while pending:
            new = set(nodes_in(self.links.get(pending.pop(), ()))) - found
            found |= new
            pending += new
        return found - self.links.keys()

    def enclosing(self, node: Node) -> list[Control]:
        """The branches and loops around a node, from the outside in."""
        parent = self.parents.get(node.graph)
        return [] if parent is None else [*self.enclosing(parent.node), parent]

    def owner(self, node: Node, root: GraphModule) -> GraphModule:
        """The module whose attributes a node reads. Several may share the graph of `root`."""
        return root if node.graph is self._root else owner_of(node)

    def name_of(self, node: Node) -> str:
        """A name that no other node has, such as `_body0.add` inside a block."""
        blocks = self.parents[node.graph].blocks if node.graph in self.parents else ()
        return "".join(f"{block.source.target}." for block in blocks if block.graph is node.graph) + node.name

    def horizon(self, node: Node) -> int:
        """The position in `order` of the last node that may run before this one, as in an earlier round."""
        return self.order[next((each.node for each in self.enclosing(node) if each.is_loop), node)]


def watch_tested_by(node: Node) -> Watch:
    """The watch of a `holds` node."""
    watch: Watch = operator.attrgetter(str(node.all_input_nodes[0].target))(node.graph.owning_module)
    return watch
