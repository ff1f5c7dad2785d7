"""Respells a graph's reads of the model's state as plain attributes, and takes out the rest."""

import keyword
import numbers
import operator
from typing import TypeAlias

from torch import nn
from torch.fx import Graph, Node

from fx_passes._graph.calls import torch_call
from fx_passes._graph.guard_nodes import Unchanged, Writable, views_in
from fx_passes._graph.nodes import metadata_nodes
from fx_passes._live.facts import INSTANCE, Fact, is_number
from fx_passes._live.module import FollowingModule
from fx_passes._live.nodes import BUFFER, EXTEND, REFILL, UNSAVED_BUFFER, current_values, store
from fx_passes._live.places import ATTRIBUTE, ITEM, MODEL, Place, is_plain
from fx_passes._live.state import State
from fx_passes._live.state_nodes import PLACE, read_by, reads_number, value_read_by, watch_of
from fx_passes._live.watch import Watch
from fx_passes._lowering.containers import FOR_THE_MODEL
from fx_passes._lowering.emitter import NotLowerableError
from fx_passes._lowering.flow.markers import structures_in
from fx_passes._lowering.proxy import as_argument
from fx_passes._lowering.regions import MAY_HAVE_CHANGED, stretch_of_regions
from fx_passes._runtime.targets import keep
from fx_passes._torch_private.modules import BUFFERS
from tensorlike._internal import Origin, StoredOrigin

# An attribute of this name and a number gives a value that no chain of attributes leads to, such as a global.
ELSEWHERE = "_model_value"
STORE = "_store_on_model"
# Keys of `node.meta`.
ONLY_STORES, NUMBER_TYPE = "only_stores", "number_type"
_IF_ONLY_STORED = ". A cache only has to be filled by a call first"
WatchCall: TypeAlias = tuple[Watch, None, str, StoredOrigin, bool]  # the arguments of `unchanged`


def watches_in(graph: Graph) -> list[WatchCall]:
    """The guards on the model's Python state, which the module runs itself until it is saved."""
    return [
        (watch, None, guard.words, tuple(guard.origin), guard.assumed)
        for node, guard in views_in(graph).items()
        if isinstance(guard, Unchanged) and (watch := watch_of(node)) is not None
    ]


def drop_checks_of_own_tensors(graph: Graph) -> None:
    """Tracing has found a plan's targets distinct, and those that a saved module holds stay so."""
    for node, guard in views_in(graph).items():
        if isinstance(guard, Writable) and all(source.op == "get_attr" for source in node.all_input_nodes):
            _erase(node)


def watch_number_types(graph: Graph) -> list[WatchCall]:
    """Watches that each of the model's numbers that the graph computes with keeps its type."""
    metadata = metadata_nodes(graph)
    facts: dict[State, list[Fact]] = {}
    for node in filter(reads_number, graph.nodes):
        found = read_by(node)
        if found is not None and not metadata.isdisjoint(node.users):
            kind = numbers.Integral if isinstance(value_read_by(node), numbers.Integral) else float
            facts.setdefault(found[0].state, []).append(Fact(found[1], INSTANCE, kind))
    origin = tuple(Origin(message="lower the module again"))
    return [
        (Watch(state, [own]), None, "the lowered graph holds only if {}", origin, True)
        for state, own in facts.items()
    ]


def require_unread_stores(graph: Graph, branches_on_state: bool) -> None:
    """A saved graph stores nothing, which is right only if no later call reads that."""
    read = [found[1] for found in map(read_by, graph.nodes) if found is not None]
    enclosed = {node for structure in structures_in(graph) for node in structure.nodes}
    for node in graph.find_nodes(op="call_function", target=store):
        if node in enclosed:
            raise NotLowerableError(
                "it changes the model's Python state; do that after the branch or loop", node
            )
        source, how, key = node.args[:3]
        found = read_by(source)
        if found is None or not isinstance(source, Node):
            raise NotLowerableError("a saved graph would lose this assignment", node)
        holder, owner = found[1], value_read_by(source)
        changed = holder if how in (EXTEND, REFILL) else holder._replace(steps=(*holder.steps, (how, key)))
        is_buffer = isinstance(owner, nn.Module) and key in vars(owner)[BUFFERS]
        is_read = any(place.is_within(changed) and place != holder for place in read)
        if is_read or branches_on_state or is_buffer or how in (BUFFER, UNSAVED_BUFFER):
            problem = f"a saved graph would lose the assignment to {key or holder.label!r}"
            remedy = "keep it in a buffer, and use copy_ instead" + _IF_ONLY_STORED * branches_on_state
            raise NotLowerableError(f"{problem}; {remedy}", node)


def respell_state(module: FollowingModule, first: int) -> list[tuple[State, Place]]:
    """Gives the places that the attributes named `ELSEWHERE` stand for, numbered from `first`."""
    graph = module.graph
    elsewhere: list[tuple[State, Place]] = []
    _mark_what_only_stores(graph)
    late = _reads_after_hooks_in_regions(graph) | _reads_beside_hooks_in_blocks(module)
    for node in list(graph.nodes):
        found, before = read_by(node), node.prev
        with graph.inserting_before(node):
            if found is not None:
                state, place = found[0].state, found[1]
                plain = _chain(graph, state, place) if state is module._followed_state else None
                if plain is None:
                    plain = graph.create_node("get_attr", f"{ELSEWHERE}{first + len(elsewhere)}")
                    elsewhere.append((state, place))
                if is_number(value := state.at(place)):
                    plain.meta[NUMBER_TYPE] = int if isinstance(value, numbers.Integral) else float
                if node in late:
                    before.next.meta[MAY_HAVE_CHANGED] = place.label
                node.replace_all_uses_with(plain)
                graph.erase_node(node)
            elif node.target is store:
                node.insert_arg(0, graph.create_node("get_attr", STORE))
                node.op, node.target = "call_method", "__call__"
                with graph.inserting_after(node):
                    graph.call_function(keep, (node,))
    for node in graph.find_nodes(op="call_function", target=current_values):
        _erase(node)
    return elsewhere


def _reads_after_hooks_in_regions(graph: Graph) -> set[Node]:
    """Those that follow a hook or a leaf of the user's there, and whose place the graph does not store to."""
    stretch, stores = set(stretch_of_regions(graph)), graph.find_nodes(op="call_function", target=store)
    stored = {(*found[1].steps, node.args[1:3]) for node in stores if (found := read_by(node.args[0]))}
    reads = {node: found[1] for node in stretch if (found := read_by(node)) and node.args[0] in stretch}
    return {node for node, place in reads.items() if place.steps not in stored}


def _reads_beside_hooks_in_blocks(module: FollowingModule) -> set[Node]:
    """Those in a branch or a loop that also calls code of the user's."""
    found: set[Node] = set()
    for nodes in (structure.nodes for structure in structures_in(module.graph)):
        if any(node.op == "call_module" and torch_call(node, module) is None for node in nodes):
            found.update(filter(read_by, nodes))
    return found


def _chain(graph: Graph, state: State, place: Place) -> Node | None:
    """`self.block.config.rate`, of which FX reads all up to `config` as one attribute."""
    if place.root != MODEL or not place.steps or not all(_is_writable(*step) for step in place.steps):
        return None
    holders = [state.at(place._replace(steps=place.steps[:length])) for length in range(len(place.steps))]
    count = next((n for n, holder in enumerate(holders) if not isinstance(holder, nn.Module)), len(holders))
    if any(how != ATTRIBUTE for how, _ in place.steps[:count]) or FollowingModule._has_own(place.names[0]):
        return None
    node = graph.create_node("get_attr", ".".join(place.names[:count]))
    node.meta[PLACE] = place._replace(steps=place.steps[:count])
    for length, (how, key) in enumerate(place.steps[count:], count + 1):
        read = getattr if how == ATTRIBUTE else operator.getitem
        node = graph.call_function(read, (node, as_argument(key)))
        node.meta[PLACE] = place._replace(steps=place.steps[:length])
    return node


def _is_writable(how: str, key: object) -> bool:
    """Whether generated code can spell this step."""
    if how == ATTRIBUTE and isinstance(key, str):
        is_name = key.isidentifier() and not keyword.iskeyword(key) and not key.startswith("__")
        return is_name or key.isdigit()
    return how == ITEM and is_plain(key)


def _mark_what_only_stores(graph: Graph) -> None:
    """Marks the stores, and the objects that are built for them alone. Lowering respells both."""
    marked = set(graph.find_nodes(op="call_function", target=store))
    for node in reversed(graph.nodes):
        filling = _filling(node) if node.target == "__new__" else []
        if node.target in ("__new__", "_make") and node.users.keys() <= {*marked, *filling}:
            marked.update([node, *filling])
    marked.update(node for node in graph.nodes if FOR_THE_MODEL in node.meta)
    for node in marked:
        node.meta[ONLY_STORES] = True


def _filling(made: Node) -> list[Node]:
    """The nodes that set the attributes of a new object."""
    found = [n for n in made.users if n.target is vars or (n.target == "__setattr__" and n.args[1] is made)]
    for node in found:
        found += node.users
    return found


def drop_stores(graph: Graph) -> None:
    """For a saved module, which has no model to store on."""
    doomed: set[Node] = set()
    for node in graph.nodes:
        if ONLY_STORES in node.meta or not doomed.isdisjoint(node.all_input_nodes):
            doomed.add(node)
    for node in reversed(list(graph.nodes)):
        if node in doomed:
            _erase(node)


def _erase(node: Node) -> None:
    """Erases a node, with the lookups that only it needed."""
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for source in sources:
        if not source.users and (source.op == "get_attr" or PLACE in source.meta):
            _erase(source)
