"""Respells the uses of lists that torch's compilers cannot have at any length."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fx_passes._graph.blocks import nodes_in
from fx_passes._graph.nodes import replace_uses
from fx_passes._lowering.flow.markers import structures_in
from fx_passes._runtime.targets import columns, keep

_COPY = "copy_for_tolist"  # in the `meta` of the `clone` that holds the values as `tolist` saw them
_FAIL_IF_EMPTY: tuple[object, ...] = (torch.stack, torch.cat, torch.concat)


def from_tolist(node: Node, args: Any, graph: Graph) -> Node | None:
    """If `node` takes the length or an item of what `tolist` gave, the same from the tensor.

    `args` are its arguments in `graph`.
    """
    whole = args[0] if node.target in (len, operator.getitem) else None
    if not isinstance(whole, Node) or whole.target != "tolist" or isinstance(args[-1], slice):
        return None
    if _COPY not in whole.all_input_nodes[0].meta:
        with graph.inserting_before(whole):
            whole.update_arg(0, graph.call_method("clone", whole.args))
        whole.all_input_nodes[0].meta[_COPY] = True
    if node.target is len:
        made = graph.call_method("size", (whole.args[0], 0))
    else:
        row = graph.call_method("select", (whole.args[0], 0, args[1]))
        is_number = any(user.target in (type, hasattr) for user in node.users)  # as the tracer makes sure
        made = graph.call_method("item" if is_number else "tolist", (row,))
    made.stack_trace = node.stack_trace or ""
    return made


def simplify_lists(graph: Graph) -> None:
    for node in reversed(graph.find_nodes(op="call_method", target="tolist", sort=True)):
        if _COPY in node.all_input_nodes[0].meta and all(user.target is keep for user in node.users):
            _erase(node)
    for node in graph.find_nodes(op="call_function", target=tuple):
        if node.args and isinstance(node.args[0], Node) and _is_list(node.args[0]):  # whose length is open
            for user in [
                user for user in node.users if user.target in _FAIL_IF_EMPTY and _is_settled(node, user)
            ]:
                user.replace_input_with(node, node.all_input_nodes[0])
            if not node.users:
                graph.erase_node(node)
    for node in graph.find_nodes(op="call_method", target="extend"):
        if getattr(node.args[0], "target", None) is list and isinstance(added := node.args[1], (list, tuple)):
            with graph.inserting_before(node):
                for item in added:
                    graph.call_method("append", (node.args[0], item))
            _erase(node)
    for node in graph.find_nodes(op="call_function", target=columns):
        _fill_columns_apart(node)
    ends = {node: structure.end for structure in structures_in(graph) for node in structure.nodes}
    for node in graph.find_nodes(op="call_function", target=list):
        if any(user in ends for user in node.users):
            _fill_backwards(node, ends)


def _is_list(node: Node) -> bool:
    return node.target is list or (node.target is operator.add and any(map(_is_list, node.all_input_nodes)))


def _is_settled(copy: Node, user: Node) -> bool:
    """Whether nothing else takes the list between its copy and that user."""
    return not any(copy < other < user for other in copy.all_input_nodes[0].users)


def _adds(items: Node) -> list[Node]:
    """The calls that add one item at the start or at the end."""
    calls = [
        user for user in items.users if user.args[:1] == (items,) and items not in nodes_in(user.args[1:])
    ]
    return [x for x in calls if x.target == "append" or (x.target == "insert" and x.args[1:2] == (0,))]


def _fill_columns_apart(node: Node) -> None:
    """Gives each result of `zip(*steps)` a list of its own, if all that follows fails for no steps too."""
    graph, (steps,) = node.graph, node.all_input_nodes or [node]
    adds, picks = _adds(steps), [user for user in node.users if user.target is not len]
    widths = {len(row) if isinstance(row := add.args[-1], tuple) else None for add in adds}
    first = steps.args[0] if steps.target is list and steps.args else None
    is_empty = first == [] or (isinstance(first, Node) and first.args[1:] == (slice(0, 0),))
    if not (is_empty and steps.users.keys() == {*adds, node} and len(widths) == 1 and max(adds) < node):
        return
    (width,) = widths
    is_picked = all(pick.target is operator.getitem and pick.args[1] in range(width or 0) for pick in picks)
    uses = [user for pick in picks for user in pick.users]
    if not (is_picked and uses and all(user.target in _FAIL_IF_EMPTY for user in uses)):
        return
    for user in list(node.users):
        replace_uses(user, width if user.target is len else _column(steps, adds, user.args[1]))
        graph.erase_node(user)
    for doomed in (node, *adds, steps):
        _erase(doomed)


def _column(steps: Node, adds: list[Node], position: Any) -> Node:
    graph = steps.graph
    with graph.inserting_before(steps):
        column = graph.call_function(list, ([],))
    for add in adds:
        row: Any = add.args[-1]
        with graph.inserting_before(add):
            graph.call_method(str(add.target), (column, *add.args[1:-1], row[position]))
    return column


def _fill_backwards(items: Node, ends: dict[Node, Node]) -> None:
    """A list that is filled and then reversed is filled from the other end. `ends` gives the outermost."""
    adds = _adds(items)
    turn, *later = sorted(items.users.keys() - set(adds)) or [items]
    is_copy = turn.target is operator.getitem and turn.args[1] == slice(None, None, -1) and not later
    is_once = ends.get(turn) is ends.get(items) is None and all(add < turn for add in adds)
    if not (is_once and isinstance(first := items.args[0], list) and (is_copy or turn.target == "reverse")):
        return
    items.update_arg(0, first[::-1])
    for add in adds:
        add.target, add.args = (
            ("insert", (items, 0, add.args[-1]))
            if add.target == "append"
            else ("append", (items, add.args[-1]))
        )
    if is_copy:
        replace_uses(turn, items)
    _erase(turn)


def _erase(node: Node) -> None:
    """With the `keep` that may hold it."""
    for each in (*node.users, node):
        node.graph.erase_node(each)
