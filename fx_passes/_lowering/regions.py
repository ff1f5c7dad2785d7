"""Puts a real `with` around the regions of a graph, such as `no_grad`, so that no error leaves one open.

A graph has only the calls `__enter__` and `__exit__`. The stretch that holds them becomes a graph of its own,
which runs inside `with ExitStack()`, all through calls that need nothing but torch and the standard library.
"""

import operator
from contextlib import ExitStack

import torch
from torch.fx import Graph, GraphModule, Node

from fx_passes._graph.nodes import target_name
from fx_passes._lowering.torch_private import SET_GRAD_MODE, within
from fx_passes._torch_private.execution import ASSERT, TRANSFORM_LEVELS

MAY_HAVE_CHANGED = "may_have_changed"  # in the `meta` of a `get_attr`: the name of what a hook may have set
_SWITCHES: tuple[object, ...] = (torch.set_grad_enabled, SET_GRAD_MODE)


def is_entry(node: Node) -> bool:
    return node.op == "call_method" and node.target == "__enter__"


def is_exit(node: Node) -> bool:
    return node.op == "call_method" and node.target == "__exit__"


def opens_level(node: Node) -> bool:
    """Whether it starts a `vmap` or a `grad`."""
    return target_name(node) in TRANSFORM_LEVELS


def stretch_of_regions(graph: Graph) -> list[Node]:
    """The nodes from the first that changes a mode to the last; none if the graph has no region."""
    nodes = list(graph.nodes)
    marks = [index for index, node in enumerate(nodes) if _changes_mode(node)]
    return nodes[marks[0] : marks[-1] + 1] if marks else []


def _changes_mode(node: Node) -> bool:
    """Making a manager counts: dynamo would take that for entering it."""
    is_manager = node.op.startswith("call_") and any(map(is_entry, node.users))
    return is_manager or is_entry(node) or is_exit(node) or node.target in _SWITCHES


def enclose_regions(module: GraphModule, stretch: list[Node], path: str) -> GraphModule:
    """Moves the stretch into a new submodule at `path`, which is returned. It holds no state."""
    graph = module.graph
    after = stretch[-1].next
    with graph.inserting_before(stretch[0]):
        reads = detach_from_root(stretch)
    inside = dict.fromkeys(node for node in stretch if node.op != "get_attr")
    inputs = operands_of(list(inside))
    outputs = [node for node in inside if any(user not in inside for user in node.users)]
    body = GraphModule({}, _body(inputs, list(inside), outputs), "Regions").train(module.training)
    module.add_submodule(path, body)
    with graph.inserting_before(after):
        stack = graph.call_function(ExitStack)
        run = graph.call_function(within, (stack, graph.get_attr(path)))
        # Dynamo would turn the `with` back into two calls, and an error would skip the second.
        run = graph.call_function(torch.compiler.disable, (run,))
        results = graph.call_method("__call__", (run, stack, *inputs))
        graph.call_function(id, (results,))  # as `keep` does
        for index, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (results, index)))
        require_unchanged(reads, "a region such as no_grad")
    for node in reversed(inside):
        graph.erase_node(node)
    return body


def detach_from_root(nodes: list[Node]) -> list[Node]:
    """Makes nodes fit for a submodule without state: they take their layers from the insertion point.

    Gives the reads of the root's own attributes, which such a submodule cannot make.
    """
    for node in nodes:
        if node.op == "call_module":
            layer = node.graph.create_node("get_attr", node.target)
            node.op, node.target, node.args = "call_method", "__call__", (layer, *node.args)
        elif node.op == "get_attr" and MAY_HAVE_CHANGED in node.meta and "." in str(node.target):
            owner, _, name = str(node.target).rpartition(".")
            node.op, node.target, node.args = "call_function", getattr, (node.graph.get_attr(owner), name)
    return [node for node in nodes if node.op == "get_attr"]


def operands_of(nodes: list[Node]) -> list[Node]:
    """The other nodes that these use."""
    inside = set(nodes)
    return list(dict.fromkeys(s for node in nodes for s in node.all_input_nodes if s not in inside))


def require_unchanged(reads: list[Node], where: str) -> None:
    """Asserts that attributes which were read ahead of a submodule are still the same after it."""
    for node in [node for node in reads if MAY_HAVE_CHANGED in node.meta]:
        problem = f"a hook changed {node.meta[MAY_HAVE_CHANGED]} inside {where}"
        is_same = node.graph.call_function(operator.is_, (node.graph.node_copy(node), node))
        node.graph.call_function(ASSERT, (is_same, f"{problem}; to lower this, keep it in a submodule"))


def _body(inputs: list[Node], nodes: list[Node], outputs: list[Node]) -> Graph:
    graph: Graph = Graph()
    stack: Node = graph.placeholder("stack")
    copies: dict[Node, Node] = {node: graph.placeholder(f"input_{i}") for i, node in enumerate(inputs)}

    def new_stack() -> Node:
        return graph.call_function(ExitStack.enter_context, (stack, graph.call_function(ExitStack)))

    # `set_grad_enabled` also acts as a statement. What that sets is to last, unless the call fails.
    undo = new_stack() if any(node.target in _SWITCHES for node in nodes) else None
    if undo is not None:
        unchanged = graph.call_function(torch.set_grad_enabled, (graph.call_function(torch.is_grad_enabled),))
        graph.call_function(ExitStack.enter_context, (undo, unchanged))
    opened: dict[Node, list[Node]] = {}
    for node in nodes:
        if is_entry(node):
            manager, own = node.all_input_nodes[0], new_stack()
            opened.setdefault(manager, []).append(own)
            copies[node] = graph.call_function(ExitStack.enter_context, (own, copies[manager]))
        elif is_exit(node) and opened.get(node.all_input_nodes[0]):
            copies[node] = graph.call_function(ExitStack.close, (opened[node.all_input_nodes[0]].pop(),))
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    if undo is not None:
        graph.call_function(ExitStack.pop_all, (undo,))
    graph.output(tuple(copies[node] for node in outputs))
    return graph
