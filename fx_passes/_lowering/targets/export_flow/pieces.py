"""Takes the pieces of `unbind`, `split` and `chunk` one at a time, since export would fix their number."""

import operator
import warnings
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node
from torch.fx.node import Argument

from fx_passes._graph.nodes import target_name
from fx_passes._live.nodes import is_fake_run
from fx_passes._lowering.emitter import Emitter
from fx_passes._lowering.flow.markers import repeat
from fx_passes._lowering.targets.export_flow import torch_private as operators
from fx_passes._lowering.targets.export_flow.tensors import FLOW, larger, smaller, whole_number
from fx_passes._lowering.targets.number_types import DECLARED, INT
from fx_passes._runtime.targets import keep
from tensorlike._internal import Site, is_dynamic, stored_in

_CUTS = ("unbind", "split", "chunk")
_SIZES = ("split_size", "split_size_or_sections", "chunks")
_SEQUENCES: tuple[str, ...] = (*_CUTS, "tolist", "tensor_split", "hsplit", "vsplit", "split_with_sizes")


def take_pieces_singly(emit: Emitter) -> None:
    """A sequence that a loop goes through, and that must still be made whole, gets a warning."""
    graph = emit.graph
    counted = _sources_of_counts(graph)
    for node in [node for node in graph.nodes if node.op in ("call_function", "call_method")]:
        if (name := target_name(node)) not in _SEQUENCES or not node.args:
            continue
        picks = [user for user in node.users if user.target is operator.getitem and user.args[0] is node]
        picks = [pick for pick in picks if not isinstance(pick.args[1], slice)]
        is_open = node in counted or any(len(pick.all_input_nodes) > 1 for pick in picks)
        is_wanted = is_open or (name != "unbind" and any(user.target is len for user in node.users))
        cut = _arguments_of(node, name)
        if name in _CUTS and is_wanted and all(x.target in (len, keep) or x in picks for x in node.users):
            for user in list(node.users):
                user.args = (*cut, user.args[1], is_open) if user in picks else cut
                user.meta.update({} if user in picks else {DECLARED: INT})
                user.target = piece_of if user in picks else count_of_pieces
            graph.erase_node(node)
        elif node in counted:
            with graph.inserting_before(node):
                emit.statement(warn_of_pin, *cut, tuple(Site.of_node(node) or Site()))


def _arguments_of(node: Node, name: str) -> tuple[Argument, ...]:
    """The name, the tensor, the size or number of pieces, and the axis."""
    given = [node.args[0], *[1] * (name in ("unbind", "tolist")), *node.args[1:]]
    given += [node.kwargs[key] for key in _SIZES if key in node.kwargs]
    return (name, *[*given, node.kwargs.get("dim", 0), 0][:3])


def _sources_of_counts(graph: Graph) -> set[Node]:
    """The sequences from whose lengths the count of a loop is computed."""
    pending = [
        source
        for loop in graph.find_nodes(op="call_function", target=repeat)
        for source in loop.all_input_nodes
    ]
    found: set[Node] = set()
    for node in pending:
        if node not in found and getattr(node.target, "__module__", "") in ("builtins", "_operator"):
            pending += [] if node.target is getattr else node.all_input_nodes
        found.add(node)
    return found


def _length(name: str, tensor: Any, size: Any, dim: int) -> Any:
    """That of each piece but the last, or None if the pieces are to be made whole."""
    if not (isinstance(tensor, Tensor) and isinstance(size, (int, SymInt)) and is_fake_run()):
        return None
    total: Any = tensor.size(dim)
    return larger((total + size - 1) // size, 1) if name == "chunk" else size


def _whole(name: str, tensor: Any, size: Any, dim: int) -> Any:
    return tensor.unbind(dim) if name == "unbind" else getattr(tensor, name)(size, dim)


@stored_in(FLOW)
def count_of_pieces(name: str, tensor: Any, size: Any, dim: int) -> Any:
    if name == "unbind":
        return tensor.size(dim)
    if (length := _length(name, tensor, size, dim)) is None:
        return len(_whole(name, tensor, size, dim))
    total = tensor.size(dim)
    rounded_up = total + length - 1
    if is_dynamic(length):  # export simplifies a quotient of such sizes wrongly
        rounded_up, length = operators.unknown(rounded_up), operators.unknown(length)
        operators.assume(length >= 1)
    if_empty = (1 - smaller(operators.unknown(total), 1)) * (size if name == "chunk" else 1)
    return operators.unknown(rounded_up // length + if_empty)  # torch cannot save a check of such a sum


@stored_in(FLOW)
def piece_of(name: str, tensor: Any, size: Any, dim: int, index: Any, is_in_loop: bool) -> Any:
    if name == "unbind":
        return tensor.select(dim, whole_number(index))
    if (length := _length(name, tensor, size, dim)) is None:
        return _whole(name, tensor, size, dim)[index]
    if type(index := whole_number(index)) is int and index < 0:
        index = index + count_of_pieces(name, tensor, size, dim)
    start, stop = index * length, smaller((index + 1) * length, tensor.size(dim))
    if not is_in_loop:
        return tensor.narrow(dim, start, stop - start)
    piece = torch.ops.aten.slice.Tensor(tensor, dim, operators.unknown(start), operators.unknown(stop))
    operators.note_bound(piece.size(dim), length)
    return piece


@stored_in(FLOW)
def warn_of_pin(name: str, tensor: object, size: object, dim: int, site: tuple[Any, ...]) -> None:
    is_exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    if is_exporting and isinstance(tensor, Tensor) and is_dynamic(tensor.size(dim)):
        problem = f"it goes through the result of {name}, which is also used whole; index the tensor instead"
        warnings.warn_explicit(f"export pins this loop to the example: {problem}", UserWarning, *site[:2])
