"""`Leaves`: notices code that a leaf has gained since tracing, such as a hook, and watches it run.

A graph reads the state again only after code that the tracer saw. Later code may change that state too.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias, cast

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Graph, GraphModule, Node

from fx_passes._live.facts import users_hooks
from fx_passes._live.members import tables_of_children
from fx_passes._live.places import Place
from fx_passes._live.reliance import LayerCall, StateReliance, Values
from fx_passes._live.state import State, Tie, module_place
from fx_passes._live.state_nodes import attribute_taken_by, lowered_read_by
from fx_passes._torch_private.modules import GLOBAL_FORWARD_HOOKS, forward_hook_tables
from tensorlike import is_tracing
from tensorlike._internal import compile_time, slow_path_reasons

_Layer: TypeAlias = Callable[..., object]
_Table: TypeAlias = Mapping[str, object] | Mapping[int, object]
_CLASS, _FORWARD, _HOOK = "class", "forward", "hook"
_by_key: "weakref.WeakValueDictionary[str, Leaves]" = weakref.WeakValueDictionary()

# For the block of a branch or a loop, the graphs around it and their calls of it.
_around: "weakref.WeakKeyDictionary[GraphModule, list[tuple[weakref.ref[Leaves], LayerCall]]]" = (
    weakref.WeakKeyDictionary()
)


class Leaves(Tie):
    """The layers that one graph calls. Its generated code asks `are_as_traced`, or else calls `watched`."""

    def __init__(self, module: GraphModule, graph: Graph, state: State) -> None:
        self.key = str(id(self))
        self._view = State(module)  # which also finds the layers that were added for the graph
        self._traced: dict[str, tuple[tuple[str, str, str], ...]] = state.leaf_code
        self.calls: dict[str, LayerCall] = {}  # by the name of the node
        self._reliance = StateReliance(module, list(graph.nodes), self._view)
        self._late: frozenset[str] = frozenset()  # the names of the nodes whose layers have gained code
        self._callers: dict[str, list[tuple[StateReliance, LayerCall]]] = {}  # of each of them
        # What that answer rests on: tables that are empty, others with a copy of each, and the layers.
        self._empty: list[object] = [True]
        self._tables: list[_Table] = []
        self._copies: list[object] = []
        self._layers: list[tuple[nn.Module, type[object], dict[str, object], object]] = []
        at = self._view.finder()
        for node, path, region in _calls_in(graph, state):
            if path not in self._traced:
                self._traced[path] = self._first_code(path, at)
            kinds = {kind for kind, _, _ in self._traced[path]}
            label = module_place(path).label
            self.calls[node.name] = LayerCall(
                node.name, path, label, region, bool(kinds), bool(kinds - {_HOOK})
            )
        getters = filter(attribute_taken_by, graph.find_nodes(op="call_module"))  # which lowering has made
        self._getters: set[str] = {node.name for node in getters}
        self._module = module
        for node in graph.find_nodes(op="get_attr"):
            if isinstance(block := vars(module).get(node.target), GraphModule):
                calls = [LayerCall(node.name, "", "", user.name, False, False) for user in node.users]
                _around.setdefault(block, []).extend((weakref.ref(self), call) for call in calls)
        _by_key[self.key] = self

    def _first_code(self, path: str, at: Callable[[Place], object]) -> tuple[tuple[str, str, str], ...]:
        """What a layer has now, unless it belongs to a traced module, whose graph is older than this one."""
        for above in _paths_above(path):
            state = getattr(at(module_place(above)), "__dict__", {}).get("_tied_state")
            if not above and isinstance(state, State):
                state = vars(state.model).get("_tied_state")
            if isinstance(state, State) and (rest := path.removeprefix(above).lstrip(".")) in state.leaf_code:
                return state.leaf_code[rest]
        return tuple(_code_in(_modules_of(at(module_place(path)))))

    def are_as_traced(self) -> bool:
        if is_dynamo_compiling():
            return _are_as_traced_for_dynamo(self.key)
        if slow_path_reasons and is_tracing():  # the new graph will ask for itself
            return True
        if any(self._empty) or self._tables != self._copies:
            return self._look_again()
        for layer, kind, own, forward in self._layers:
            if type(layer) is not kind or own.get(_FORWARD) is not forward:
                return self._look_again()
        return not self._late

    def _look_again(self) -> bool:
        inside = {
            call.path: _modules_of(self._view.at(module_place(call.path))) for call in self.calls.values()
        }
        layers = {id(layer): layer for modules in inside.values() for _, layer in modules}.values()
        above = {each for path in inside for each in _paths_above(path)}
        holders = [*(self._view.at(module_place(path)) for path in above), *layers]
        tables: list[_Table] = [table for holder in holders for table in tables_of_children(holder)]
        tables += [*GLOBAL_FORWARD_HOOKS, *(table for each in layers for table in forward_hook_tables(each))]
        is_global = any(map(users_hooks, GLOBAL_FORWARD_HOOKS))
        late = {path for path in inside if is_global or set(_code_in(inside[path])) - set(self._traced[path])}
        names = frozenset(name for name, call in self.calls.items() if call.path in late)
        vars(self).update(  # at once, for other threads
            _callers={name: self._callers_of(self.calls[name]) for name in names},
            _late=names,
            _empty=[table for table in tables if not table],
            _tables=[table for table in tables if table],
            _copies=[copy.copy(table) for table in tables if table],
            _layers=[(each, type(each), vars(each), vars(each).get(_FORWARD)) for each in layers],
        )
        return not names

    def watched(self, name: str, layer: _Layer, values: Values) -> _Layer:
        """What the node of this name is to call or give. `values` has the reads that are yet to be used."""
        if name not in self._late:
            return layer
        if name in self._getters:
            return lambda *args: self._watching(name, cast(_Layer, layer(*args)), values)
        return self._watching(name, layer, values)

    def _watching(self, name: str, layer: _Layer, values: Values) -> _Layer:
        def call(*args: object, **kwargs: object) -> object:
            before = [reliance.snapshot() for reliance, _ in callers]
            result = layer(*args, **kwargs)
            for position, (reliance, made) in enumerate(callers):
                reliance.settle(before[position], made, {} if position else values)
            return result

        callers: list[tuple[StateReliance, LayerCall]] = self._callers[name]
        return call

    def _callers_of(self, call: LayerCall) -> list[tuple[StateReliance, LayerCall]]:
        """This graph and those around it, which have taken values from the state before they ran it."""
        self._reliance.prepare()
        found = [(self._reliance, call)]
        for reference, outer_call in reversed(_around.get(self._module, [])):
            if (outer := reference()) is not None:
                return found + outer._callers_of(outer_call._replace(label=call.label))
        return found


def _calls_in(graph: Graph, state: State) -> Iterator[tuple[Node, str, str | None]]:
    """Each node that calls a layer or hands one to a lowered region, the layer's path, and the region."""
    for node in graph.nodes:
        path, users = attribute_taken_by(node), list(node.users)
        if path is None and node.op == "call_module":
            yield node, str(node.target), None
        elif path in state.leaves and not lowered_read_by(node) and [u.target for u in users] == ["__call__"]:
            yield node, str(path), users[0].name


def _modules_of(layer: object) -> list[tuple[str, nn.Module]]:
    return list(layer.named_modules()) if isinstance(layer, nn.Module) else []


@functools.lru_cache(maxsize=4096)
def _paths_above(path: str) -> list[str]:
    return [".".join(path.split(".")[:count]) for count in range(path.count(".") + 1)]


@compile_time()
def _are_as_traced_for_dynamo(key: str) -> bool:
    """Dynamo guards the layers itself. It cannot trace the making of a rule, so that is done here."""
    leaves = _by_key[key]
    leaves._look_again()
    for reliance, call in (caller for callers in leaves._callers.values() for caller in callers):
        reliance.rule_for(call)
    return not leaves._late


def _code_in(modules: list[tuple[str, nn.Module]]) -> Iterator[tuple[str, str, str]]:
    """The kind, the path and the name of each piece of code that a call may run besides torch's layers."""
    for path, module in modules:
        kind, forward = type(module), vars(module).get(_FORWARD)
        if not kind.__module__.startswith(("torch.nn.", "torch.ao.nn.")):
            yield _CLASS, path, f"{kind.__module__}.{kind.__qualname__}"
        if forward is not None:
            yield _FORWARD, path, getattr(forward, "__qualname__", "")
        yield from ((_HOOK, path, str(key)) for table in forward_hook_tables(module) for key in table)
