"""What every transforming pass does: edit a copy of the graph and its blocks, and leave its input alone."""

from collections.abc import Callable

from torch.fx import GraphModule, Node

from fx_passes._graph.blocks import control_of, modules_in
from fx_passes._graph.guards import require_graph_module
from fx_passes._live.module import FollowingModule, follower_of
from fx_passes._runtime.traced_module import TracedModule, edited


def rewritten(traced: GraphModule, edit: Callable[[FollowingModule], None]) -> GraphModule:
    """A new module with the state of `traced`, after `edit` has changed its graph, its blocks and `meta`."""

    def edit_all(module: FollowingModule) -> None:
        replace_blocks(module, _own_copy)
        edit(module)
        for block in modules_in(module)[1:]:
            block.graph.lint()
            block.recompile()

    if isinstance(traced, TracedModule):  # which may have a second graph, for its other mode
        return edited(traced, edit_all)
    result = follower_of(require_graph_module(traced))
    edit_all(result)
    result.graph.lint()
    result.recompile()
    return result


def _own_copy(block: GraphModule) -> GraphModule:
    result = follower_of(block)
    replace_blocks(result, _own_copy)
    return result


def replace_blocks(module: FollowingModule, change: Callable[[GraphModule], GraphModule]) -> None:
    """Gives a copy of a module `change(block)` for each block of its current graph, one level deep."""
    controls = list(filter(None, map(control_of, module.graph.nodes)))
    taken: set[str] = set()
    for control in controls:
        for position, (source, block) in enumerate(control.blocks, 1):
            name = str(source.target)
            if name in vars(module) and name not in taken:
                vars(module)[name] = change(block)
                taken.add(name)
            else:  # another node has it too, or the stock tracer has made a submodule of it
                _hold(module, control.node, position, change(block))


def _hold(module: FollowingModule, node: Node, position: int, block: GraphModule) -> None:
    old = node.args[position]
    with node.graph.inserting_before(node):
        node.update_arg(position, node.graph.create_node("get_attr", module._hold_constant("block", block)))
    if isinstance(old, Node) and not old.users:
        node.graph.erase_node(old)
