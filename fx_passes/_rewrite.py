"""What every transforming pass does: edit a copy, and leave its input alone."""

import copy
from collections.abc import Callable

import torch
from torch.fx import Graph, GraphModule

from fx_passes._guards import require_graph_module
from fx_passes._traced_module import TracedModule, edited


def rewritten(traced: GraphModule, edit: Callable[[GraphModule], None]) -> GraphModule:
    """A new module that shares the state of `traced`, after `edit` has changed its graph and `meta`."""
    if isinstance(traced, TracedModule):  # which may have a second graph, for its other mode
        return edited(traced, edit)
    result = _sharing_state(require_graph_module(traced), copy.deepcopy(traced.graph))
    edit(result)
    result.graph.lint()
    result.recompile()
    return result


def _sharing_state(traced: GraphModule, graph: Graph) -> GraphModule:
    """`GraphModule(traced, graph)` would drop hooks, and the state that the graph does not read."""
    result = GraphModule(torch.nn.Module(), Graph(), type(traced).__name__)
    for name, value in vars(traced).items():
        vars(result)[name] = copy.copy(value) if isinstance(value, (dict, list, set)) else value
    result.graph = graph
    return result
