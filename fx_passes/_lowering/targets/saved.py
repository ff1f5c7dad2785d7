"""The saved form of a module that was lowered for a compiler."""

import copy
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import torch
from torch import nn
from torch.fx import Graph, GraphModule
from torch.fx.graph import PythonCode

from fx_passes._live.module import follower_of
from fx_passes._lowering.exporters import BARS_ONNX, refuse_onnx_exporter
from fx_passes._lowering.flow.markers import has_markers
from fx_passes._lowering.reloadable import call_submodules
from fx_passes._lowering.targets.fx import FxTarget
from fx_passes._lowering.targets.script import source
from fx_passes._runtime.graph_data import NodeData, from_data, to_data
from fx_passes._torch_private.graphs import GRAPH
from tensorlike._internal import stored_in

_Walk: TypeAlias = Callable[..., Iterator[nn.Module]]
# A scripted module gets such a method too, and runs it in Python.
_for_scripts_too: Callable[[_Walk], _Walk] = torch.jit.ignore


class LoweredModule(GraphModule):
    """Its graph is written for a compiler. Saved as torch saves a graph, it would lose guards and regions."""

    def recompile(self) -> PythonCode:
        """A file does not say for which compiler it is, and TorchScript's edits harm no other."""
        return source.recompile(self, super().recompile)

    @_for_scripts_too
    def modules(self, *args: bool, **kwargs: bool) -> Iterator[nn.Module]:
        """The ONNX exporter that uses TorchScript calls this first."""
        refuse_onnx_exporter(getattr(self, BARS_ONNX, False))
        return nn.Module.modules(self, *args, **kwargs)

    def to_folder(self, folder: str | os.PathLike[str], module_name: str = "FxModule") -> None:
        plain = follower_of(self)._as_plain_module()
        if has_markers(plain.graph):  # a folder holds the code itself, with its `if` and `for`
            call_submodules(plain)
            source.recompile(plain, plain.recompile)
        else:
            FxTarget.saved(plain)
        plain.to_folder(folder, module_name)

    def __reduce__(self) -> tuple[Callable[..., GraphModule], tuple[object, ...]]:
        attributes = {name: value for name, value in vars(self).items() if name != GRAPH}
        types = [node.type for node in self.graph.find_nodes(op="placeholder")]
        return restore, (type(self).__name__, attributes, to_data(self.graph, portable=True), types)

    def __copy__(self) -> "LoweredModule":
        plain = follower_of(self)._as_plain_module()
        return assembled(type(self).__name__, {**vars(plain), "meta": copy.copy(self.meta)}, plain.graph)


@stored_in("fx_passes._lowering.module")
def restore(
    name: str, attributes: dict[str, object], nodes: list[NodeData], types: list[object]
) -> LoweredModule:
    graph = from_data(nodes)
    for node, kind in zip(graph.find_nodes(op="placeholder"), types, strict=True):
        node.type = kind
    return assembled(name, attributes, graph)


def assembled(name: str, attributes: Mapping[str, object], graph: Graph) -> LoweredModule:
    module = LoweredModule(nn.Module(), Graph(), name)
    vars(module).update(attributes)
    module.graph = graph
    return module
