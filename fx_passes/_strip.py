"""`strip_guards`: removes checks without proving them."""

import copy
import re

from torch.fx import Graph, GraphModule, Node

from fx_passes._guards import guards_in, is_guard
from fx_passes._removal import remove_guards
from fx_passes._rewrite import rewritten


def strip_guards(traced: GraphModule, *, assumptions: bool = False) -> GraphModule:
    """A module without the checks. Assumptions stay unless `assumptions` is set: the graph relies on them.

    `meta["strip_guards"]` lists what was removed.
    """

    def edit(module: GraphModule) -> None:
        chosen = [guard for guard in guards_in(module.graph) if assumptions or not guard.assumed]
        _read_state_where_it_is_used(module.graph, {guard.node for guard in chosen})
        kept = set(remove_guards(module.graph, [guard.node for guard in chosen]))
        module.graph = _renumbered(module.graph)
        module.meta["strip_guards"] = [str(guard) for guard in chosen if guard.node not in kept]

    return rewritten(traced, edit)


def _read_state_where_it_is_used(graph: Graph, guards: set[Node]) -> None:
    """The tracer reads a parameter once, at its first mention, which may have been for a guard."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    for_guards = set(guards)
    for node in reversed(order):
        users = sorted(node.users, key=order.__getitem__)
        others = [user for user in users if user not in for_guards]
        if users and not others and not is_guard(node):
            for_guards.add(node)
        elif node.op == "get_attr" and others and others[0] is not users[0]:
            with graph.inserting_before(others[0]):
                again = graph.node_copy(node)
            node.replace_all_uses_with(again, lambda user: user not in for_guards)


def _renumbered(graph: Graph) -> Graph:
    """Closes the gaps that removal leaves in names such as `getitem_3`: a copy numbers its nodes afresh."""
    for node in graph.nodes:
        stem = re.sub(r"\W", "_", str(getattr(node.target, "__name__", node.target))).lower()
        if node.op != "placeholder" and re.fullmatch(rf"{stem}_\d+", node.name):
            node.name = stem
    return copy.deepcopy(graph)
