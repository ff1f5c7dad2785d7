"""Reads and edits nodes of any kind: their names and text, the inputs, and the reads of metadata."""

import inspect
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument, map_arg

from fx_passes._graph.blocks import all_nodes, control_of, controls_in, is_control, links_in, nodes_in
from fx_passes._graph.operations import MEASURES
from fx_passes._live.state_nodes import read_by, reads_number
from fx_passes._runtime.targets import draw
from tensorlike._internal import NodeTarget, _nodes


class NameRead(NamedTuple):
    """A `bound` node, which reads the size of a name from the result of a `match`."""

    scope: Argument
    name: str


def name_read(node: Node) -> NameRead | None:
    return NameRead(node.args[0], str(node.args[1])) if node.target is _nodes.bound else None


def target_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def operation_name(node: Node) -> str:
    """The name of the function or method that a node calls, or of the attribute that it reads."""
    return str(node.args[1]) if node.target is getattr else target_name(node)


def first_after_inputs(graph: Graph) -> Node:
    return next(node for node in list[Node](graph.nodes) if node.op != "placeholder")


def add_size(graph: Graph, tensor: Argument, axes: Argument) -> Node:
    """Adds the nodes for `tensor.shape[axes]`."""
    return graph.call_function(operator.getitem, (graph.call_function(getattr, (tensor, "shape")), axes))


def replace_uses(node: Node, value: Argument) -> None:
    """`replace_all_uses_with`, for a value that may also be a constant or a tuple of nodes."""
    for user in list(node.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda n: value if n is node else n)


def input_nodes(graph: Graph) -> set[Node]:
    """The inputs, and their fields and entries by name, such as `batch.state` or `observation["image"]`."""
    found, links = set(graph.find_nodes(op="placeholder")), links_in(graph)
    for node in all_nodes(graph):
        if len(given := links.get(node, ())) == 1 and found.issuperset(nodes_in(given)):
            found.add(node)
        is_entry = node.target is operator.getitem and isinstance(node.args[1], str)
        is_field = node.target is getattr and not is_tensor_attribute(str(node.args[1]))
        if (is_entry or is_field) and node.all_input_nodes and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found


def is_tensor_attribute(name: str) -> bool:
    """Whether a tensor gives this without a call, as it does `shape` but not `size`."""
    return inspect.isdatadescriptor(getattr(torch.Tensor, name, None))


def metadata_nodes(graph: Graph) -> set[Node]:
    """The nodes that compute from shapes, dtypes and the like, never from a tensor's data."""
    links = links_in(graph)
    found: set[Node] = {each.blocks[0].inputs[0] for each in controls_in(graph) if each.is_loop}
    for node in all_nodes(graph):
        if node in links:
            control = control_of(node.all_input_nodes[0]) if node.all_input_nodes else None
            is_fixed = len(links[node]) == 1 or (control is not None and not control.is_loop)
            if is_fixed and found.issuperset(nodes_in((links[node], control and control.test))):
                found.add(node)
            continue
        has_effect = NodeTarget.of(node.target).has_effect or node.target == "append"
        if has_effect or node.op not in ("call_function", "call_method"):
            continue
        name = operation_name(node)
        package = str(getattr(node.target, "__module__", None)).partition(".")[0]
        is_torch_operator = package == torch.__name__ and "sym_" not in name
        derived = node.all_input_nodes and found.issuperset(node.all_input_nodes)
        if name in MEASURES or reads_number(node) or name_read(node) or (derived and not is_torch_operator):
            found.add(node)
    return found


_FORMS: dict[str, str] = {"not_": "not {}", "is_": "{} is {}", "is_not": "{} is not {}"}
_FORMS |= torch.fx.graph.magic_methods


def expression_text(
    value: Argument, depth: int = 6, resolve: Callable[[Argument], Argument] | None = None
) -> str:
    """A short computation as Python would write it, such as `x.shape[1] == 4`. `resolve` swaps each part."""
    value = value if resolve is None else resolve(value)
    if not isinstance(value, Node):
        return repr(value)
    is_result = any(map(is_control, value.all_input_nodes))
    if depth == 0 or is_result or value.op not in ("call_function", "call_method"):
        return str(value.target) if value.op == "get_attr" else value.name
    if read_by(value) or name_read(value):
        return str(value.args[1])
    parts, name = [expression_text(part, depth - 1, resolve) for part in value.args], target_name(value)
    if value.target is draw:
        return f"{value.args[0]}.{value.args[1]}({', '.join(parts[2:])})"
    if value.target is getattr:
        return f"{parts[0]}.{value.args[1]}"
    form = _FORMS.get(name) if value.target is getattr(operator, name, None) else None
    if form is not None:
        text = form.format(*parts)
        return text if depth == 6 or name == "getitem" else f"({text})"
    if value.op == "call_method":
        return f"{parts[0]}.{name}({', '.join(parts[1:])})"
    return f"{name}({', '.join(parts)})"
