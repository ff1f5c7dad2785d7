"""Prepares a graph's branches and loops for `running`, and notes what keeps one from torch's operators."""

import operator
import re

import torch
from torch.fx import GraphModule, Node

from fx_passes._graph.blocks import nodes_in
from fx_passes._graph.guard_nodes import Match, MatchOptions, view
from fx_passes._lowering.containers import CHANGES, FOR_THE_MODEL, draws
from fx_passes._lowering.emitter import Emitter
from fx_passes._lowering.flow import markers
from fx_passes._lowering.flow.markers import Structure, structures_in
from fx_passes._lowering.targets.export_flow import tensors
from fx_passes._lowering.targets.export_flow.memory import Memory
from fx_passes._lowering.targets.export_flow.plan import Plan
from fx_passes._lowering.targets.export_flow.rows import extend_unless_exporting, is_joinable, joined
from fx_passes._lowering.targets.number_types import DECLARED, INT, NUMBERS_HAVE
from fx_passes._torch_private.execution import ASSERT_SCALAR
from tensorlike._internal import Origin, Site

_JOINS: dict[object, str] = {
    torch.stack: "stack",
    torch.cat: "cat",
    torch.concat: "cat",
    sum: "sum",
    len: "len",
    operator.getitem: "item",
}


class Planner:
    """It reads the graph while that has the model's own nodes, and then respells some of them."""

    def __init__(self, emit: Emitter, has_gradients: bool) -> None:
        module = emit.module
        self._has_gradients = has_gradients
        structures = list(structures_in(module.graph))
        for node in [node for node in module.graph.nodes if FOR_THE_MODEL in node.meta]:
            node.op, node.target = "call_function", extend_unless_exporting
        memory = Memory(module)
        self._lists: dict[Node, list[Node]] = {each.start: _lists_changed_in(each) for each in structures}
        self._axes: dict[Node, int | None] = {
            items: _axis_of(items)
            for lists in self._lists.values()
            for items in lists
            if _is_only_joined(items)
        }
        self._written: dict[Node, list[Node]] = {
            each.start: memory.written_operands(each) for each in structures
        }
        self._obstacles: dict[Node, str | None] = {
            each.start: self._obstacle(each, memory) for each in structures
        }
        self._stores: dict[Node, bool] = {
            each.start: any(FOR_THE_MODEL in node.meta for node in each.nodes) for each in structures
        }
        self._draws: dict[Node, bool] = {
            each.start: any(draws(node, module) for node in each.nodes) for each in structures
        }
        for items in self._axes:
            _respell_joins(emit, items)
        _admit_symbolic_numbers(module)

    def plan(self, structure: Structure, operands: list[Node]) -> Plan:
        start = structure.start
        written, lists = (
            tuple(position for position, node in enumerate(operands) if node in table[start])
            for table in (self._written, self._lists)
        )
        site, route = tuple(Site.of_node(start) or Site()), start.meta.get(markers.ROUTE, {})
        filled = [operands[position] for position in lists]
        axes = tuple(map(self._axes.get, filled)) if all(each in self._axes for each in filled) else None
        facts = (self._obstacles[start], written, lists, self._draws[start], _breaks(structure))
        return Plan(site, *facts, route, axes, _unused(structure), self._stores[start])

    def _obstacle(self, structure: Structure, memory: Memory) -> str | None:
        lists, inside = self._lists[structure.start], set(structure.nodes)
        if self._has_gradients and any(map(_guards_gradients, structure.nodes)):
            return "it has a guard on gradients, which torch turns off in there"
        for items in lists:
            is_gathered = all(_adds_to(user, items) for user in items.users if user in inside)
            if items.target is not list or not is_gathered:
                return "it does more with a list than append to it"
            if structure.is_loop and items not in self._axes:
                return "its list is used by more than torch.stack, torch.cat, sum, len and an index"
        return memory.conflict(structure, lists)


def _respell_joins(emit: Emitter, items: Node) -> None:
    for user in [user for user in items.users if _joins(user, items)]:
        if user.target not in (len, operator.getitem):
            words = f"an exported program cannot {_JOINS[user.target]} an empty list"
            message = emit.message(Origin.at(Site.of_node(user) or Site()), words, assumed=True)
            with emit.graph.inserting_before(user):
                emit.require_all(emit.call(is_joinable, items), message)
        user.meta.update({DECLARED: INT} if user.target is len else {})
        user.insert_arg(0, _JOINS[user.target])
        user.target = joined


def respell_inside(structure: Structure) -> None:
    """Inside torch's operators, no index can be symbolic, and no tensor made from numbers can be saved."""
    for node in structure.nodes:
        if node.target is ASSERT_SCALAR:
            node.target = tensors.assert_on_path
        elif node.target is operator.setitem:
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


def _guards_gradients(node: Node) -> bool:
    guard = view(node)
    if isinstance(guard, Match):
        return any(re.search("requires_grad|detached", repr(clause.pattern)) for clause in guard.clauses)
    return isinstance(guard, MatchOptions) and guard.options.get("requires_grad") is not None


def _breaks(structure: Structure) -> bool:
    return structure.is_loop and markers.assigned(structure.end.prev)[0] is not True


def _unused(structure: Structure) -> tuple[int, ...]:
    if not structure.is_loop:
        return ()
    reads = [user for user in structure.variable.users if user > structure.end and user.users]
    positions = range(len(markers.assigned(structure.end.prev)))
    return tuple(position for position in positions if all(read.args[1] != position for read in reads))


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
    is_slice = node.target is operator.getitem and isinstance(node.args[1], slice)
    return node.target in _JOINS and node.args[:1] == (items,) and is_plain and not is_slice


def _is_only_joined(items: Node) -> bool:
    return items.target is list and all(_adds_to(user, items) or _joins(user, items) for user in items.users)


def _axis_of(items: Node) -> int | None:
    """The one axis along which a list is concatenated, if that is its only use."""
    uses = {
        (_JOINS[user.target], [*user.args[1:], user.kwargs.get("dim", 0)][0])
        for user in items.users
        if _joins(user, items)
    }
    ((how, axis), *others) = uses or {("", None)}
    return axis if how == "cat" and type(axis) is int and not others else None
