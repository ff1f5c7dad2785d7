"""Takes guard nodes out of a graph, with what only they needed, and keeps their names flowing."""

import dataclasses
import itertools
from collections.abc import Collection

from torch.fx import Graph, Node
from torch.fx.node import Argument

from fx_passes._graph.blocks import Control, all_nodes, control_of, controls_in
from fx_passes._graph.calls import torch_call
from fx_passes._graph.effects import Effect, effect_of
from fx_passes._graph.guard_nodes import Match, is_guard, view
from fx_passes._graph.guard_writing import write_match
from fx_passes._graph.nodes import add_size, name_read, replace_uses, target_name
from fx_passes._graph.operations import traits_of
from tensorlike._internal import ParsedPattern


def remove_guards(graph: Graph, guards: Collection[Node], only: Collection[Node] | None = None) -> list[Node]:
    """Erases the guards, but for those that it returns: other nodes need a name that only they can bind.

    What was computed for them alone goes too, if it has no effect and is among `only`.
    """
    doomed = set(guards)
    _remove(graph, doomed, only)
    return [node for node in guards if node not in doomed]


def _remove(graph: Graph, doomed: set[Node], only: Collection[Node] | None) -> None:
    """Blocks come first, as what they then do without may free a guard around them."""
    relieved: set[Node] = set()
    for control in filter(None, map(control_of, list(graph.nodes))):
        if not any(node in doomed for block in control.blocks for node in all_nodes(block.graph)):
            continue
        for block in control.blocks:
            _remove(block.graph, doomed, only)
        relieved.update(control.node.all_input_nodes)
        _trim(control)
    links = _links(graph, doomed)
    unused = doomed.union(*[link.rewire(node in doomed) for node, link in links.items()])
    for node in reversed(list(graph.nodes)):
        is_spare = node in relieved and (only is None or node in only or node.op == "get_attr")
        if not node.users and (node in unused or (is_spare and _is_pure(node))):
            relieved.update(node.all_input_nodes)
            graph.erase_node(node)


def _trim(control: Control) -> None:
    """Drops the operands that no block uses, and a branch or a counted loop that has nothing left to do."""
    node, columns = control.node, list(zip(*map(control.operand_inputs, control.blocks), strict=True))
    are_used = [any(each.users for each in column) for column in columns]
    node.update_arg(3, tuple(itertools.compress(control.operands, are_used)))
    for column, is_used in zip(columns, are_used, strict=True):
        for each in () if is_used else column:
            each.graph.erase_node(each)
    is_idle = all(len(block.graph.nodes) == len(block.inputs) + 1 for block in control.blocks)
    if is_idle and not node.users and control.test is not None:
        node.graph.erase_node(node)


def removable(graph: Graph, guards: Collection[Node]) -> set[Node]:
    """The guards among these that `remove_guards` would surely erase."""
    doomed = set(guards)
    for each in [graph, *(block.graph for control in controls_in(graph) for block in control.blocks)]:
        _links(each, doomed)
    return doomed


def _is_pure(node: Node) -> bool:
    """Whether a node has no effect. torch's `is_impure` misses in-place methods, and a layer's own state."""
    root, name = node.graph.owning_module, target_name(node)
    if root is None or node.op == "call_module" or node.is_impure() or name == "__enter__":
        return False
    draws = node.op != "get_attr" and traits_of(name.partition(".")[0]).may_draw
    return not draws and effect_of(node, torch_call(node, root)) is Effect.NONE


def _positions(match: Match) -> dict[str, tuple[Argument, Argument]]:
    """The names that a `match` always binds, each with a tensor and the index into its shape."""
    found: dict[str, tuple[Argument, Argument]] = {}
    for value, pattern, _ in match.clauses:
        spec = ParsedPattern(pattern).spec
        if spec is None or spec.optional or len(spec.shapes) > 1:
            continue
        (shape,) = spec.shapes
        for index, axis in shape.positions():
            if axis.kind == "name" and not axis.broadcasts:
                found.setdefault(axis.text, (value, index))
        if (axes := shape.variadic) is not None and axes.value and not axes.broadcasts:
            found.setdefault(str(axes.value), (value, slice(len(shape.head), -len(shape.tail) or None)))
    return found


class _Link:
    """One `match` node in a chain of shared names."""

    def __init__(self, match: Match, parent: "_Link | None") -> None:
        self._node: Node = match.node
        self.parent = parent
        self.mentioned: set[str] = match.names
        self.given: set[str] = {name.lstrip("*#") for name in match.sizes}
        self._inherited: set[str] = parent.surely_bound if parent else set()
        self.surely_bound: set[str] = self._inherited | self.given | _positions(match).keys()
        self.reads: dict[Node, str] = {n: read.name for n in match.node.users if (read := name_read(n))}
        self.needed: set[str] = set(self.reads.values())
        # Once the node is gone: the scope to use in its place, and the sizes which that scope lacks.
        self._scope: Argument = match.node
        self._sizes: dict[str, Argument] = {}

    def rewire(self, is_doomed: bool) -> list[Node]:
        """Reads the names that outlive a doomed node off its tensors. Returns the reads that it replaced."""
        match, graph = view(self._node), self._node.graph  # an earlier link may have replaced a given size
        assert isinstance(match, Match)
        scope, sizes = (self.parent._scope, self.parent._sizes) if self.parent else (match.scope, {})
        if not is_doomed:
            if self.parent and scope is not match.scope:
                write_match(dataclasses.replace(match, scope=scope, sizes={**sizes, **match.sizes}))
            return []
        sizes = {**sizes, **{name.lstrip("*#"): size for name, size in match.sizes.items()}}
        positions = _positions(match)
        with graph.inserting_before(self._node):
            for name in sorted((self.needed & positions.keys()) - self._inherited - self.given):
                sizes[name] = add_size(graph, *positions[name])
        self._scope, self._sizes = scope, {name: size for name, size in sizes.items() if name in self.needed}
        for read, name in self.reads.items():
            if name in self._sizes:
                replace_uses(read, self._sizes[name])
            else:
                read.update_arg(0, scope)
        return [read for read, name in self.reads.items() if name in self._sizes]


def _links(graph: Graph, doomed: set[Node]) -> dict[Node, _Link]:
    """Works out which names each `match` must pass on, and takes those that cannot go out of `doomed`."""
    links: dict[Node, _Link] = {}
    for node in graph.nodes:
        if isinstance(match := view(node), Match):
            links[node] = _Link(match, links.get(match.scope) if isinstance(match.scope, Node) else None)
    for node, link in reversed(links.items()):
        leaves_graph = any(user not in link.reads and not is_guard(user) for user in node.users)
        if link.needed & (link.mentioned - link.surely_bound) or leaves_graph:
            doomed.discard(node)
        if (parent := link.parent) is not None:
            parent.needed |= (link.needed | (set() if node in doomed else link.mentioned)) - link.given
    return links
