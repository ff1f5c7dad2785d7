"""Makes a pass's result raise once a layer is no longer what the pass took it for."""

import functools
import inspect
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import nn
from torch.fx import Graph, Node

from fx_passes._graph.blocks import all_nodes, owner_of
from fx_passes._graph.guard_nodes import Unchanged, views_in
from fx_passes._graph.guard_writing import add_unchanged
from fx_passes._graph.nodes import first_after_inputs
from fx_passes._live import facts
from fx_passes._live.facts import Fact, fact_about
from fx_passes._live.module import FollowingModule
from fx_passes._live.places import MISSING, Place, is_plain
from fx_passes._live.state import State, module_place
from fx_passes._live.state_nodes import watch_of
from fx_passes._live.watch import Watch
from fx_passes._torch_private.modules import BUFFERS, GLOBAL_HOOKS, PARAMETERS
from tensorlike._internal import Origin


def layer_facts(module: FollowingModule, call: Node, with_shapes: bool) -> Iterator[Fact]:
    """All that the passes read from the layer which a node calls."""
    path = str(call.target)
    layer, state = owner_of(call).get_submodule(path), module._followed_state
    place = module_place(path)
    if state.at(place) is not layer:  # it was added for the graph alone
        place = _outside(state, layer, place.label)
    yield from _facts_of(layer, place, with_shapes)
    for name, table in GLOBAL_HOOKS.items():
        if "forward" in name:
            place = _outside(state, table, f"the global{name.replace('_', ' ')}")
            yield fact_about(place, facts.GLOBAL_HOOKS, table)


def _outside(state: State, root: object, label: str) -> Place:
    state.roots[name := f"{label} {id(root)}"] = root
    return Place(name, (), label)


def _facts_of(layer: nn.Module, place: Place, with_shapes: bool) -> Iterator[Fact]:
    yield fact_about(place, facts.CLASS, layer)
    yield fact_about(place, facts.HOOKS, layer)
    if "forward" not in vars(layer):
        yield Fact(place.member("__dict__", "forward"), facts.IS, MISSING)
    kind: Any = type(layer)  # the checkers take the class of a module to be unhashable
    for name, value in vars(layer).items():
        if not name.startswith("_") and name not in _IDLE_SETTINGS and name in _settings_of(kind):
            if is_plain(value) or type(value) is list:
                yield Fact(place.attribute(name), facts.EQUALS, value if is_plain(value) else list(value))
            elif callable(value):
                yield Fact(place.attribute(name), facts.IS, value)
    for table in (PARAMETERS, BUFFERS) if with_shapes else ():
        for name, tensor in vars(layer)[table].items():
            # A bias has no say in the result's shape, and `fuse` adds one.
            if tensor is not None and name != "bias" and not nn.parameter.is_lazy(tensor):
                yield fact_about(place.attribute(name), facts.SHAPE, tensor)
    for name, part in layer.named_children():
        yield from _facts_of(part, place.attribute(name), with_shapes)


@functools.lru_cache(maxsize=256)
def _settings_of(kind: type[object]) -> frozenset[str]:
    """The names that torch's code for this layer mentions. The passes look into no other code."""
    bases = [base for base in kind.__mro__ if base is not nn.Module and base.__module__.startswith("torch.")]
    members = [getattr(member, "fget", member) for base in bases for member in vars(base).values()]
    codes = [inspect.unwrap(member).__code__ for member in members if inspect.isfunction(member)]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    texts = {value for code in codes for value in code.co_consts if type(value) is str}
    return frozenset(texts.union(*(code.co_names for code in codes)))


# No shape, dtype or alias depends on these. People anneal the rates, and the widths only repeat the weights'.
_IDLE_SETTINGS = ("training", "momentum", "eps", "p", "in_features", "out_features")


def _kinds_assumed_by(graph: Graph) -> dict[object, object]:
    """The types that the graph's own watch has checked, such as that a value is a number or a tensor."""
    watches = [watch_of(g.node) for g in views_in(graph).values() if isinstance(g, Unchanged) and g.assumed]
    cases = [watch.cases[0] for watch in watches if watch is not None and len(watch.cases) == 1]
    return {f[:2]: f.expected for case in cases for f in case if f.test in (facts.NUMBER, facts.INSTANCE)}


def expire_with(
    module: FollowingModule, premises: Iterable[Fact], name: str, assumed: bool, inputs: Collection[Node] = ()
) -> None:
    """Guards these facts from the start of the graph, and that `inputs` compute as torch's tensors do.

    `name` is what rests on that.
    """
    graph: Graph = module.graph
    assumptions = _kinds_assumed_by(graph)
    unique = {
        fact[:2]: fact
        for fact in premises
        if fact[:2] not in assumptions or assumptions[fact[:2]] is not fact.expected
    }
    words: str = f"{name} has expired: it holds only if {{}}"
    origin: Origin = Origin(message="run the pass again, or use the module that it was given")

    def add(before: Node, known: Collection[Fact], values: list[Node]) -> None:
        owner, home = owner_of(before), before.graph
        assert isinstance(owner, FollowingModule)
        with home.inserting_before(before):
            path = owner._hold_constant("premises", Watch(owner._followed_state, [known]))
            add_unchanged(home, home.create_node("get_attr", path), words, values, origin, assumed)

    whole = sorted(node for node in inputs if node.op == "placeholder")
    if unique or whole:
        add(first_after_inputs(graph), unique.values(), whole)
    for field in [node for node in all_nodes(graph) if node in inputs and node.op != "placeholder"]:
        add(field.next, (), [field])
