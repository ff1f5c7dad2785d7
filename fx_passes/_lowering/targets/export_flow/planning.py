"""Prepares a graph's branches and loops for `running`, and notes what keeps one from torch's operators."""

import operator

import torch
from torch.fx import GraphModule, Node

from fx_passes._graph.blocks import nodes_in
from fx_passes._graph.calls import torch_call
from fx_passes._graph.nodes import target_name
from fx_passes._lowering.containers import CHANGES
from fx_passes._lowering.flow import markers
from fx_passes._lowering.flow.markers import Structure, structures_in
from fx_passes._lowering.targets.export_flow import tensors
from fx_passes._lowering.targets.export_flow.memory import Memory
from fx_passes._lowering.targets.export_flow.running import Plan
from fx_passes._lowering.targets.number_types import NUMBERS_HAVE
from tensorlike._internal import Site

_JOINS: dict[object, str] = {torch.stack: "stack", torch.cat: "cat", torch.concat: "cat", sum: "sum"}


class Planner:
    """It reads the graph while that has the model's own nodes, and then respells some of them."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        structures = list(structures_in(module.graph))
        _select_instead_of_unbinding(module)
        memory = Memory(module)
        self._lists: dict[Node, list[Node]] = {each.start: _lists_changed_in(each) for each in structures}
        self._written: dict[Node, list[Node]] = {
            each.start: memory.written_operands(each) for each in structures
        }
        self._obstacles: dict[Node, str | None] = {
            each.start: self._obstacle(each, memory) for each in structures
        }
        self._draws: dict[Node, bool] = {
            each.start: any(map(self._may_draw, each.nodes)) for each in structures
        }
        for structure in structures:
            self._respell_joins(structure)
        _admit_symbolic_numbers(module)

    def plan(self, structure: Structure, operands: list[Node]) -> Plan:
        start = structure.start
        written, lists = (
            tuple(position for position, node in enumerate(operands) if node in table[start])
            for table in (self._written, self._lists)
        )
        site, route = tuple(Site.of_node(start) or Site()), start.meta.get(markers.ROUTE, {})
        return Plan(
            site, self._obstacles[start], written, lists, self._draws[start], _breaks(structure), route
        )

    def _obstacle(self, structure: Structure, memory: Memory) -> str | None:
        lists, inside = self._lists[structure.start], set(structure.nodes)
        for items in lists:
            is_gathered = all(_adds_to(user, items) for user in items.users if user in inside)
            if items.target is not list or not is_gathered:
                return "it does more with a list than append to it"
            if structure.is_loop and structure.start.args[0] is None:
                return "it appends to a list for a number of rounds that has no bound"
            if structure.is_loop and not all(
                _adds_to(user, items) or _joins(user, items) for user in items.users
            ):
                return "its list is used by more than torch.stack, torch.cat and sum"
        return memory.conflict(structure, lists)

    def _may_draw(self, node: Node) -> bool:
        if node.op == "call_module":
            layers = self._module.get_submodule(str(node.target)).modules()
            return any(
                layer.training and ("Dropout" in type(layer).__name__ or getattr(layer, "dropout", 0))
                for layer in layers
            )
        call = torch_call(node, self._module)
        is_off = node.kwargs.get("training") is False or node.kwargs.get("dropout_p") == 0
        return call is not None and call.traits.draws and not is_off

    def _respell_joins(self, structure: Structure) -> None:
        for items in self._lists[structure.start] if structure.is_loop else ():
            for user in [user for user in items.users if _joins(user, items)]:
                user.insert_arg(0, _JOINS[user.target])
                user.target = tensors.joined


def respell_inside(structure: Structure) -> None:
    """Inside torch's operators, no index can be symbolic, and no tensor made from numbers can be saved."""
    for node in structure.nodes:
        if node.target is operator.setitem:
            node.target = tensors.set_item
        elif node.target is operator.getitem and (nodes_in(node.args[1]) or "[" in repr(node.args[1])):
            node.target = tensors.item_of
        elif node.target == "item":  # which fails on a view at a symbolic place
            with node.graph.inserting_before(node):
                node.update_arg(0, node.graph.call_method("clone", node.args[:1]))
        elif node.target in (torch.tensor, torch.as_tensor) and node.kwargs.keys() <= {"dtype", "device"}:
            node.insert_arg(0, node.target is torch.tensor)
            node.target = tensors.tensor_of


def _admit_symbolic_numbers(module: GraphModule) -> None:
    """What an operator hands on is symbolic, and must still pass the tracer's tests of its type."""
    counts = {structure.start.args[0] for structure in structures_in(module.graph) if structure.is_loop}
    for node in list(module.graph.nodes):
        if node.target is type or (node.target is operator.index and node in counts):
            node.target = tensors.type_of if node.target is type else tensors.whole_number
        elif node.target is hasattr and node.args[1] == NUMBERS_HAVE:
            with module.graph.inserting_before(node):
                node.update_arg(0, module.graph.call_function(tensors.type_of, node.args[:1]))


def _breaks(structure: Structure) -> bool:
    return structure.is_loop and markers.assigned(structure.end.prev)[0] is not True


def _lists_changed_in(structure: Structure) -> list[Node]:
    """Those from outside it, and those of which it cannot be told."""
    inside = set(structure.nodes)
    changed = (node.all_input_nodes[0] for node in structure.nodes if node.target in CHANGES)
    return [items for items in dict.fromkeys(changed) if not (items in inside and items.target is list)]


def _adds_to(node: Node, items: Node) -> bool:
    is_at_an_end = node.target == "append" or (node.target == "insert" and node.args[1:2] == (0,))
    return is_at_an_end and items not in nodes_in(node.args[1:])


def _joins(node: Node, items: Node) -> bool:
    is_plain = node.kwargs.keys() <= {"dim"} and (node.target is not sum or len(node.args) == 1)
    return node.target in _JOINS and node.args[:1] == (items,) and is_plain


def _select_instead_of_unbinding(module: GraphModule) -> None:
    """`unbind` would fix the length."""
    graph = module.graph
    for node in [
        node for node in graph.nodes if node.op.startswith("call_") and target_name(node) == "unbind"
    ]:
        picks = [user for user in node.users if user.target is operator.getitem and user.args[0] is node]
        picks = [pick for pick in picks if not isinstance(pick.args[1], slice)]
        if node.op != "call_module" and all(user.target is len or user in picks for user in node.users):
            tensor, axis = [*node.args, node.kwargs.get("dim", 0)][:2]
            for user in list(node.users):
                user.op = "call_method"
                user.update_arg(0, tensor)
                user.insert_arg(1, axis)
                user.target = "select" if user in picks else "size"
            graph.erase_node(node)
