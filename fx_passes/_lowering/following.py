"""What `lower_guards` returns. It follows its model, and is saved as a module that stands alone."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule, Node

from fx_passes._live.module import FollowingModule, follower_of
from fx_passes._live.nodes import store, unchanged
from fx_passes._live.places import Place
from fx_passes._live.state import State, module_place
from fx_passes._lowering.module import for_compiler, prepare_code
from fx_passes._lowering.standalone import ATTRIBUTE_PATH, make_reloadable
from fx_passes._lowering.state import ELSEWHERE, PLACE, STORE, drop_stores, freeze_settings
from fx_passes._runtime.entry_point import entry_point, runner
from fx_passes._torch_private import forget_tracer


class LoweredFollower(FollowingModule):
    _lowered_for: str = "fx"
    _watches: tuple[tuple[Any, ...], ...] = ()  # the arguments of `unchanged`
    _elsewhere: tuple[tuple[State, Place], ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(ELSEWHERE):
            state, place = self._elsewhere[int(name.removeprefix(ELSEWHERE))]
            return state.at(place)
        return store if name == STORE else super().__getattr__(name)

    def recompile(self) -> Any:
        code = prepare_code(self, super().recompile) if self._lowered_for != "fx" else super().recompile()
        if self._watches:
            run = runner(type(self).forward, self.graph, None, replays=False)
            type(self).forward = entry_point(functools.partial(_watched, run), run)
        return code

    def _as_plain_module(self) -> GraphModule:
        """It has the current values of what the graph reads, and nothing else of the model's Python state."""
        graph = copy.deepcopy(self.graph)
        drop_stores(graph)
        state = self._followed_state.needing(_places_read_by(graph))
        module = self._with_state_of(state.skeleton().model, graph)
        for node in graph.find_nodes(op="get_attr"):
            if str(node.target).startswith(ELSEWHERE):
                vars(module)[node.target] = getattr(self, node.target)
        forget_tracer(module)
        module.graph = graph
        if self._lowered_for == "script":
            freeze_settings(module)
        if self._lowered_for != "fx":
            return for_compiler(module, module.meta)
        make_reloadable(module)
        module.recompile()
        return module

    def __prepare_scriptable__(self) -> GraphModule:
        self._check_model()
        return self._as_plain_module()

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_model()
        return self._as_plain_module().__reduce__()

    def to_folder(self, folder: Any, module_name: str = "FxModule") -> None:
        self._check_model()
        super().to_folder(folder, module_name)

    def _check_model(self) -> None:
        for arguments in self._watches:
            unchanged(*arguments)


def _watched(run: Callable[..., Any], module: LoweredFollower, *values: Any) -> Any:
    module._check_model()
    return run(module, *values)


def _places_read_by(graph: Graph) -> list[Place]:
    """Not the config object on the way to a number, which would then be saved whole."""
    places: dict[Node, Place] = {node: node.meta[PLACE] for node in graph.nodes if PLACE in node.meta}
    ends = [place for node, place in places.items() if not node.users.keys() <= places.keys()]
    paths = [*(node.target for node in graph.find_nodes(op="get_attr") if node not in places)]
    paths += [
        node.meta[ATTRIBUTE_PATH]
        for node in graph.nodes
        if ATTRIBUTE_PATH in node.meta and node not in places
    ]
    return [*ends, *(module_place(str(path)) for path in paths)]


def lowerable_copy(traced: GraphModule, target: str) -> LoweredFollower:
    """It has the state of `traced`, and its current graph."""
    source = traced if isinstance(traced, FollowingModule) else follower_of(traced)
    own = source._own_attributes()
    module = LoweredFollower(nn.Module(), Graph(), type(traced).__name__)
    module._adopt_attributes(
        {name: copy.copy(v) if type(v) is dict else v for name, v in own.items() if name != "_signature"}
    )
    module.meta, module.graph = {}, copy.deepcopy(traced.graph)
    vars(module)["_lowered_for"] = target
    return module
