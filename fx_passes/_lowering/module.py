"""The saved form of a module that was lowered for TorchScript or for export. Pickles name `restore`."""

import copy
import os
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.fx import Graph, GraphModule

from fx_passes._lowering.regions import has_regions
from fx_passes._lowering.script_source import write_for_script
from fx_passes._lowering.standalone import make_reloadable, plain_copy
from fx_passes._lowering.torch_private import hide_from_dynamo
from fx_passes._runtime.graph_data import NodeData, from_data, to_data
from fx_passes._torch_private import GRAPH


class LoweredModule(GraphModule):
    """Its graph is written for a compiler. Saved as torch saves a graph, it would lose guards and regions."""

    def recompile(self) -> Any:
        return prepare_code(self, super().recompile)

    def to_folder(self, folder: str | os.PathLike[str], module_name: str = "FxModule") -> None:
        plain = plain_copy(self)
        make_reloadable(plain)
        plain.recompile()
        plain.to_folder(folder, module_name)

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: value for name, value in vars(self).items() if name != GRAPH}
        types = [node.type for node in self.graph.find_nodes(op="placeholder")]
        return restore, (type(self).__name__, attributes, to_data(self.graph, portable=True), types)

    def __copy__(self) -> "LoweredModule":
        return for_compiler(plain_copy(self), copy.copy(self.meta))


def prepare_code(module: GraphModule, recompile: Callable[[], Any]) -> Any:
    write_for_script(module.graph)
    code = recompile()
    if has_regions(module.graph):
        hide_from_dynamo(type(module).forward)
    return code


def for_compiler(module: GraphModule, meta: dict[str, Any]) -> LoweredModule:
    return _holding(type(module).__name__, {**vars(module), "meta": meta}, module.graph)


def restore(name: str, attributes: dict[str, Any], nodes: list[NodeData], types: list[Any]) -> LoweredModule:
    graph = from_data(nodes)
    for node, kind in zip(graph.find_nodes(op="placeholder"), types, strict=True):
        node.type = kind
    return _holding(name, attributes, graph)


def _holding(name: str, attributes: dict[str, Any], graph: Graph) -> LoweredModule:
    module = LoweredModule(nn.Module(), Graph(), name)
    vars(module).update(attributes)
    module.graph = graph
    return module
