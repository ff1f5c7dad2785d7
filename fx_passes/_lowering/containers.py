"""The lists, dicts and generators of the model that a graph changes by calling their methods."""

import operator
import re
from collections.abc import Container
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from fx_passes._graph.calls import torch_call
from fx_passes._live.nodes import EXTEND, current_values, store
from fx_passes._live.places import ITEM, Place
from fx_passes._live.state_nodes import read_by, value_read_by
from fx_passes._lowering.emitter import NotLowerableError
from fx_passes._lowering.flow import markers
from fx_passes._runtime.targets import draw, keep

CHANGES: frozenset[object] = frozenset(
    [
        "append",
        "appendleft",
        "clear",
        "extend",
        "extendleft",
        "insert",
        "move_to_end",
        "pop",
        "popitem",
        "popleft",
        "reverse",
        "rotate",
        "setdefault",
        "update",
    ]
)
ITEM_CHANGES: tuple[object, ...] = (operator.setitem, operator.delitem)
FOR_THE_MODEL = "for_the_model"  # in the `meta` of an `extend` whose list only waits to be stored
_DRAWING_LAYERS: re.Pattern[str] = re.compile("Dropout|RReLU")
_PICKS: tuple[object, ...] = (operator.getitem, "get", "setdefault")


def make_stores_of_changes(graph: Graph) -> None:
    """A saved graph leaves out what only adds to a container of the model's, as it does any store."""
    places = {node: found[1] for node in graph.nodes if (found := read_by(node)) and _is_container(node)}
    parts: dict[Node, Place] = dict(places)
    for node in list(graph.nodes):
        source = next((each for each in node.all_input_nodes if each in parts), None)
        if source is None:
            continue
        if node.target is markers.assign:
            parts[node.all_input_nodes[0]] = parts[source]
        elif node.args[0] is source and (node.target in CHANGES or node.target in ITEM_CHANGES):
            users = [user for each, place in places.items() if place == parts[source] for user in each.users]
            if source not in places or not all(_only_adds(user, parts) for user in users):
                problem = f"a saved graph would lose the change of {parts[source].label}"
                raise NotLowerableError(f"{problem}; pass that in as a tensor, and return the new one", node)
            _make_store(node)
        elif node.args[0] is source and node.target in _PICKS:
            parts[node] = parts[source]
    _store_after_blocks(graph, places)


def _store_after_blocks(graph: Graph, places: dict[Node, Place]) -> None:
    """A block has no state, so what it adds to a list of the model's waits in one of the graph's."""
    outermost = {node: each for each in markers.structures_in(graph) for node in each.nodes}
    waiting: dict[tuple[Node, Place], Node] = {}
    for node in graph.find_nodes(op="call_function", target=store):
        holder, structure = node.all_input_nodes[0], outermost.get(node)
        if structure is None or node.args[1] != EXTEND or holder not in places:
            continue
        if (key := (structure.start, places[holder])) not in waiting:
            with graph.inserting_before(structure.variable):
                waiting[key] = graph.call_function(list, ([],))
            with graph.inserting_before(structure.end.next):
                own = _read_again(holder, outermost)
                graph.call_function(store, (own, EXTEND, None, waiting[key])).meta.update(node.meta)
        node.op, node.target, node.args = "call_method", "extend", (waiting[key], node.args[3])
        node.meta[FOR_THE_MODEL] = True


def _read_again(node: Node, enclosed: Container[Node]) -> Node:
    """A copy at the insertion point of a read that stands in a block. It needs nothing computed there."""
    if node not in enclosed:
        return node
    if node.target is current_values:
        return node.graph.call_function(
            current_values, (_read_again(node.all_input_nodes[0], enclosed), None)
        )
    return node.graph.node_copy(node, lambda source: _read_again(source, enclosed))


def refuse_draws(graph: Graph) -> None:
    """Those from the shared generators of Python and NumPy, and from any that the model holds."""
    for node in graph.nodes:
        source = node.args[0] if node.op == "call_method" else None
        if node.target is draw:
            name = f"{node.args[0]}.{node.args[1]}"
        elif (
            isinstance(source, Node)
            and (found := read_by(source))
            and hasattr(value_read_by(source), "shuffle")
        ):
            name = f"{found[1].label}.{node.target}"
        else:
            continue
        raise NotLowerableError(f"only Python can call {name}; draw with torch, or use the target 'fx'", node)


def draws(node: Node, module: GraphModule) -> bool:
    """Whether it takes numbers from torch's generator."""
    if node.op == "call_module":
        return any(
            layer.training and (_DRAWING_LAYERS.search(type(layer).__name__) or getattr(layer, "dropout", 0))
            for layer in module.get_submodule(str(node.target)).modules()
        )
    call = torch_call(node, module)
    is_off = node.kwargs.get("training") is False or node.kwargs.get("dropout_p") == 0
    return call is not None and call.traits.draws and not is_off


def _is_container(read: Node) -> bool:
    value = value_read_by(read)
    return hasattr(value, "__setitem__") and not isinstance(value, (Tensor, nn.Module))


def _only_adds(node: Node, containers: dict[Node, Place]) -> bool:
    return node.target in ("append", "extend", operator.setitem, store) and node.args[0] in containers


def _make_store(node: Node) -> None:
    holder: Any = node.args[0]
    given: list[Any] = list(node.args[1:])
    for kept in [user for user in node.users if user.target is keep]:
        node.graph.erase_node(kept)
    rest: tuple[Any, ...] = (ITEM, *given) if node.target is operator.setitem else (EXTEND, None, given)
    rest = (EXTEND, None, *given) if node.target == "extend" else rest
    arguments: Any = (holder, *rest)
    node.args = arguments
    node.op, node.target = "call_function", store
