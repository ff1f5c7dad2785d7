"""Takes the lists out of a graph whose loops have been unrolled, as a flat trace would."""

import functools
import operator
from typing import cast

from torch.fx import Graph, Node
from torch.fx.node import Argument, map_arg

from fx_passes._graph.blocks import nodes_in
from fx_passes._graph.nodes import replace_uses
from fx_passes._lowering.containers import CHANGES, ITEM_CHANGES
from fx_passes._lowering.flow.markers import structures_in
from fx_passes._runtime.targets import columns, keep


def fold_lists(graph: Graph) -> None:
    """Each use of a list gets the items that it has by then."""
    enclosed = {node for structure in structures_in(graph) for node in structure.nodes}
    for node in list(graph.nodes):
        if node.target in (list, tuple) and isinstance(first := node.args[0], (list, tuple)):
            changes = [user for user in node.users if _changes(user, node)]
            early = [user for user in node.users if changes and user <= max(changes)]
            if enclosed.isdisjoint(changes) and all(_is_known(user, node) for user in early):
                _fold(node, list(first))


def _changes(user: Node, items: Node) -> bool:
    return user.target in [*CHANGES, *ITEM_CHANGES] and user.args[0] is items


def _is_known(user: Node, items: Node) -> bool:
    """Whether it can be done now, or else only reads the items."""
    if user.target in ("append", "reverse", "insert"):
        return user.args[0] is items and not (user.target == "insert" and nodes_in(user.args[1]))
    is_torchs = str(getattr(user.target, "__module__", "")).startswith("torch")
    return is_torchs or user.target in (len, operator.getitem, sum, min, max, columns)


def _fold(node: Node, items: list[Argument]) -> None:
    graph, kind = node.graph, tuple if node.target is tuple else list
    for user in sorted(node.users):
        if _changes(user, node):
            getattr(items, str(user.target))(*user.args[1:])
            for kept in [each for each in user.users if each.target is keep]:
                graph.erase_node(kept)
            result: Argument = None
        elif (result := _computed(user, node, items)) is None:
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs), lambda n: kind(items) if n is node else n
            )
            continue
        replace_uses(user, result)
        graph.erase_node(user)
    graph.erase_node(node)


def _computed(user: Node, node: Node, items: list[Argument]) -> Argument:
    """What a builtin gives for the items, in plainer steps."""
    if user.args[:1] != (node,) or user.kwargs:
        return None
    with user.graph.inserting_before(user):
        if user.target is len:
            length: int = len(items)
            return length
        if user.target is operator.getitem and isinstance(at := user.args[1], int):
            item: Argument = items[at] if -len(items) <= at < len(items) else None
            return item
        if user.target is columns and all(isinstance(row, tuple) for row in items):
            return tuple(zip(*cast(list[tuple[Argument, ...]], items), strict=False))
        if user.target is sum:
            terms = [*(user.args[1:] or (0,)), *items]
            total: Argument = functools.reduce(
                lambda a, b: user.graph.call_function(operator.add, (a, b)), terms
            )
            return total
        if user.target in (min, max) and len(user.args) == 1 and items and callable(user.target):
            return user.graph.call_function(user.target, tuple(items)) if len(items) > 1 else items[0]
    return None
