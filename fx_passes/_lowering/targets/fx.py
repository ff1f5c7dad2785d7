"""Lowering for `torch.save` and `to_folder`."""

from torch.fx import GraphModule

from fx_passes._lowering.reloadable import make_reloadable
from fx_passes._lowering.targets.base import Target
from fx_passes._runtime.targets import keep


class FxTarget(Target):
    """Python runs the code, so nothing is respelt. The saved module needs nothing but torch."""

    name = "fx"

    def finish(self, module: GraphModule) -> None:
        for node in self.graph.find_nodes(op="call_function", target=keep):
            with self.graph.inserting_before(node):
                self.call(id, *node.args)  # which becomes a submodule that FX never eliminates
            self.graph.erase_node(node)
        make_reloadable(module, moves_state=False)

    @classmethod
    def saved(cls, module: GraphModule) -> GraphModule:
        make_reloadable(module)
        module.recompile()
        return module
