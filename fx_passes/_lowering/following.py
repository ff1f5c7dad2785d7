"""What `lower_guards` returns. It follows its model, and is saved as a module that stands alone."""

import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.graph import PythonCode

from fx_passes._live.module import FollowingModule, shallow_copy
from fx_passes._live.nodes import store, unchanged
from fx_passes._live.places import Place
from fx_passes._live.state import State, module_place
from fx_passes._live.state_nodes import ATTRIBUTE_PATH, PLACE
from fx_passes._lowering.exporters import refuse_onnx_exporter
from fx_passes._lowering.state import ELSEWHERE, STORE, WatchCall, drop_stores
from fx_passes._lowering.targets.base import Target
from fx_passes._lowering.targets.export import ExportTarget
from fx_passes._lowering.targets.fx import FxTarget
from fx_passes._lowering.weights import drop_unused, is_needed, paths_used_by
from fx_passes._runtime.entry_point import checked_first
from fx_passes._torch_private.graphs import forget_tracer


class LoweredFollower(FollowingModule):
    """A lowered module, for as long as it runs here: it reads and stores the model's own values."""

    _lowered_for: type[Target] = FxTarget
    _watches: tuple[WatchCall, ...] = ()
    _elsewhere: tuple[tuple[State, Place], ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name.startswith(ELSEWHERE):
            state, place = self._elsewhere[int(name.removeprefix(ELSEWHERE))]
            return state.at(place)
        return store if name == STORE else super().__getattr__(name)

    def recompile(self) -> PythonCode:
        code = self._lowered_for.recompile(self, super().recompile)
        if self._watches:
            type(self).forward = checked_first(type(self).forward, LoweredFollower._check_model)
        return code

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Export collects the weights from these. It calls nothing else of ours, not even `forward`."""
        if torch.compiler.is_exporting():
            self._check_model()
        refuse_onnx_exporter(self._lowered_for.bars_onnx(self))
        if issubclass(self._lowered_for, ExportTarget):
            return self._needed_modules(*args, **kwargs)
        return super().named_modules(*args, **kwargs)

    def _needed_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        memo, paths = set() if memo is None else memo, paths_used_by(self.graph)
        for name, module in super().named_modules(remove_duplicate=False):
            if module not in memo and is_needed(module, name, paths):
                memo.update([module] * remove_duplicate)
                yield ".".join(filter(None, (prefix, name))), module

    def _as_plain_module(self) -> GraphModule:
        """It has the current values of what the graph reads, and nothing else of the model's Python state."""
        graph = copy.deepcopy(self.graph)
        drop_stores(graph)
        state = self._followed_state.needing(_places_read_by(graph))
        module = self._with_state_of(state.skeleton().model, graph)
        for node in graph.find_nodes(op="get_attr"):
            if str(node.target).startswith(ELSEWHERE):
                vars(module)[node.target] = getattr(self, node.target)
        drop_unused(module, paths_used_by(graph))
        forget_tracer(module)
        module.graph = graph
        return self._lowered_for.saved(module)

    def __prepare_scriptable__(self) -> GraphModule:
        self._check_model()
        return self._as_plain_module()

    def __reduce__(self) -> tuple[object, ...]:
        self._check_model()
        return self._as_plain_module().__reduce__()

    def to_folder(self, folder: str | os.PathLike[str], module_name: str = "FxModule") -> None:
        self._check_model()
        super().to_folder(folder, module_name)

    def _check_model(self) -> None:
        for arguments in self._watches:
            unchanged(*arguments)


def _places_read_by(graph: Graph) -> list[Place]:
    """The places of the model that a saved module needs: not the config object on the way to a number."""
    places: dict[Node, Place] = {node: node.meta[PLACE] for node in graph.nodes if PLACE in node.meta}
    ends = [place for node, place in places.items() if not node.users.keys() <= places.keys()]
    others = [node for node in graph.nodes if node not in places]
    paths = [node.target for node in others if node.op == "get_attr"]
    paths += [node.meta[ATTRIBUTE_PATH] for node in others if ATTRIBUTE_PATH in node.meta]
    return [*ends, *(module_place(str(path)) for path in paths)]


def lowerable_copy(traced: GraphModule, target: type[Target]) -> LoweredFollower:
    """A module with the state of `traced` and a copy of its graph."""
    module = shallow_copy(traced, LoweredFollower)
    vars(module).pop("_signature", None)
    vars(module).update(meta={}, _lowered_for=target)
    return module
