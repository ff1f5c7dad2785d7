"""Export simplifies sizes as if each dynamic one were at least 2, and its program does not check that.

So it takes `max(n, 1)` for `n`, and the length of `x[:2]` for 2. Where the graph uses such a number, the
program gets an assertion that it is the true one. It compares tensors, which export leaves alone.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import SymBool, SymFloat, SymInt, Tensor
from torch.fx import Graph, Node

from fx_passes._graph.nodes import operation_name
from fx_passes._live.nodes import is_fake_run
from fx_passes._lowering.emitter import Emitter
from fx_passes._lowering.flow import markers
from fx_passes._lowering.proxy import Proxy
from fx_passes._lowering.targets.export_arithmetic import ARITHMETIC, counted, decided, extreme, negation
from fx_passes._lowering.targets.export_flow.tensors import scalar
from fx_passes._lowering.targets.number_types import NumberTypes, function_of
from tensorlike._internal import Origin, Site, is_dynamic, stored_in

SIZE_READS = ("shape", "size", "numel", "nelement", "len")
_WORDS = "export has worked out this size for larger inputs"


def confirm_sizes(emit: Emitter, types: NumberTypes) -> None:
    measured, counts = _measured_later(emit.graph), _counts_of_rounds(emit.graph)
    for node in [node for node in emit.graph.nodes if node.users and node not in counts]:
        with emit.graph.inserting_before(node.next):
            for verdict in _verdicts(emit, node, types, node in measured):
                emit.require(verdict, emit.message(Origin.at(Site.of_node(node) or Site()), _WORDS, True))


def _verdicts(emit: Emitter, node: Node, types: NumberTypes, is_measured: bool) -> Iterator[Proxy]:
    if node.target is extreme:
        is_max, *operands = node.args
        for each in operands:
            yield emit.call(is_not_below, *((node, each) if is_max else (each, node)))
    elif function_of(node) is abs and types.of(node):
        yield emit.call(is_not_below, node, 0)
    elif node.target in (counted, decided):
        yield emit.call(is_counted_rightly, node.args[0], node)
    elif is_measured and node.target is operator.getitem and not types.is_shape(node) and _cuts(node.args[1]):
        yield emit.call(has_assumed_sizes, node, node.args[0])


def _measured_later(graph: Graph) -> set[Node]:
    """The nodes from which a tensor is computed whose size is read."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        is_assigned = node.target is markers.assign and node.args[0] in found
        if node in found or is_assigned or operation_name(node) in SIZE_READS:
            found.update(node.all_input_nodes)
    return found


def _counts_of_rounds(graph: Graph) -> set[Node]:
    """Each `max(n, 0)` that only its loop uses. That has no round for a negative number either."""
    return {
        count
        for loop in markers.structures_in(graph)
        for count in loop.start.all_input_nodes
        if loop.is_loop and count.target is extreme and count.args[::2] == (True, 0)
        if all(loop.start <= user <= loop.end for user in count.users)
    }


def _cuts(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, slice) and int in (type(part.start), type(part.stop)) for part in parts)


@stored_in(ARITHMETIC)
def is_not_below(number: Any, other: Any) -> object:
    is_symbolic = any([is_dynamic(each) or isinstance(each, (SymInt, SymFloat)) for each in (number, other)])
    are_numbers = not (isinstance(number, Tensor) or isinstance(other, Tensor))
    if not (is_symbolic and are_numbers and is_fake_run()):
        return True
    return (scalar(number, dtype=torch.float64) < scalar(other, dtype=torch.float64)).long().item() == 0


@stored_in(ARITHMETIC)
def is_counted_rightly(condition: bool | SymBool, count: int) -> object:
    if is_dynamic(count) or not is_fake_run():
        return True
    return condition if count == 1 else negation(condition)


@stored_in(ARITHMETIC)
def has_assumed_sizes(part: object, whole: object) -> object:
    """Counts along the axes of a slice with tensors, of which export assumes nothing."""
    if not (isinstance(part, Tensor) and isinstance(whole, Tensor) and is_fake_run()):
        return True
    if all([not is_dynamic(size) or _is_among(size, part.shape) for size in whole.shape]):
        return True
    nothing = part.unsqueeze(-1)[..., :0].to("cpu", torch.float32)
    misses = torch.zeros([], dtype=torch.int64, device="cpu")
    for axis, size in enumerate(part.shape):
        others = [each for each in range(nothing.dim()) if each != axis]
        misses = misses + ((nothing.sum(others) == 0).sum() - size).abs()
    return misses.item() == 0


def _is_among(size: int, sizes: torch.Size) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # which loads sympy

    return any([statically_known_true(size == each) for each in sizes])
