"""What every transforming pass does: edit a copy of the graph, and leave its input alone."""

from collections.abc import Callable

from torch.fx import GraphModule

from fx_passes._graph.guards import require_graph_module
from fx_passes._live.module import FollowingModule, follower_of
from fx_passes._runtime.traced_module import TracedModule, edited


def rewritten(traced: GraphModule, edit: Callable[[FollowingModule], None]) -> GraphModule:
    """A new module with the state of `traced`, after `edit` has changed its graph and `meta`."""
    if isinstance(traced, TracedModule):  # which may have a second graph, for its other mode
        return edited(traced, edit)
    result = follower_of(require_graph_module(traced))
    edit(result)
    result.graph.lint()
    result.recompile()
    return result
