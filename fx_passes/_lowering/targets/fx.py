"""Lowering for `torch.save` and `to_folder`."""

import operator

from torch.fx import GraphModule

from fx_passes._lowering.proxy import Condition
from fx_passes._lowering.reloadable import make_reloadable
from fx_passes._lowering.targets.base import Target
from fx_passes._runtime.targets import keep
from fx_passes._torch_private.execution import ASSERT


class FxTarget(Target):
    """Python runs the code, so nothing is respelt. The saved module needs nothing but torch."""

    name = "fx"

    def _assert(self, verdict: Condition, message: str, is_tensor: bool) -> None:
        if (template := self.template) is None or is_tensor or isinstance(verdict, bool):
            super()._assert(verdict, message, is_tensor)
            return
        # An empty text ignores its values, so a check that passes formats nothing. Of the ways to get a
        # bool, `all` is the one that makes dynamo decide a symbolic condition.
        text = self.call(operator.getitem, [template[0], ""], self.call(all, [verdict]))
        self._statement(ASSERT, verdict, text.format(*template[1]))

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
