"""Lowering for `torch.save` and `to_folder`."""

import functools
import importlib
import itertools
import operator

from torch.fx import Graph, GraphModule, Node

from fx_passes._lowering.flow.markers import Structure, assigned, structures_in
from fx_passes._lowering.flow.outlining import Outlined, outline
from fx_passes._lowering.proxy import Condition
from fx_passes._lowering.reloadable import make_reloadable
from fx_passes._lowering.targets.base import Target
from fx_passes._runtime.targets import draw, keep
from fx_passes._torch_private.execution import ASSERT


class FxTarget(Target):
    """Python runs the code, so nothing is respelt. The saved module needs nothing but torch."""

    name = "fx"
    draws_in_python = True

    def _assert(self, verdict: Condition, message: str, is_tensor: bool) -> None:
        if (template := self.template) is None or is_tensor or isinstance(verdict, bool):
            super()._assert(verdict, message, is_tensor)
            return
        # An empty text ignores its values, so a check that passes formats nothing.
        text = self.call(operator.mul, template[0], self.call(int, self.call(operator.not_, verdict)))
        self.statement(ASSERT, verdict, text.format(*template[1]))

    def prepare(self) -> None:
        for node in self.graph.find_nodes(op="call_function", target=draw):
            library, name, *args = node.args
            with self.graph.inserting_before(node):
                function = self.call(getattr, self.call(importlib.import_module, library), name).node
            node.op, node.target, node.args = "call_method", "__call__", (function, *args)
            with self.graph.inserting_after(node):
                self.call(keep, node)

    def finish(self, module: GraphModule) -> None:
        for node in self.graph.find_nodes(op="call_function", target=keep):
            with self.graph.inserting_before(node):
                self.call(id, *node.args)  # which becomes a submodule that FX never eliminates
            self.graph.erase_node(node)
        for structure in list(structures_in(self.graph)):
            if structure.is_loop:
                self._count_rounds(structure)
            outline(module, structure, _reloadable, functools.partial(self._run_blocks, structure))
        make_reloadable(module, moves_state=False)

    def _count_rounds(self, loop: Structure) -> None:
        """Makes whether to go on say so for the count too."""
        count, index = self.operand(loop.start.args[0]), self.proxy(loop.start)
        for assignment in (loop.start.prev, loop.end.prev) if count is not None else ():
            goes_on, *carried = assigned(assignment)
            with self.graph.inserting_before(assignment):
                has_more = self.call(operator.gt, count, 0 if assignment < loop.start else index + 1)
                both = has_more if goes_on is True else self.call(bool, goes_on) & has_more
            assignment.update_arg(1, (both.node, *carried))

    def _run_blocks(self, structure: Structure, parts: Outlined) -> Node:
        """Loading traces the code again, so it can have no `if` or `for`. The standard library has both."""
        if not structure.is_loop:
            side = self.call(operator.getitem, parts.blocks[::-1], self.call(bool, structure.start.args[0]))
            results = self.graph.call_method("__call__", (side.node, *parts.operands))
        else:
            step = self.call(functools.partial, *parts.blocks, *parts.operands)
            first = assigned(structure.start.prev)
            states = self.call(itertools.accumulate, self.call(itertools.count), step, initial=first)
            last = self.call(itertools.filterfalse, self.call(operator.itemgetter, 0), states)
            results = self.call(next, last).node
        self.call(id, results)
        return results

    @classmethod
    def saved(cls, module: GraphModule) -> GraphModule:
        make_reloadable(module)
        module.recompile()
        return module


def _reloadable(graph: Graph) -> GraphModule:
    return FxTarget.saved(GraphModule({}, graph, "Block"))
