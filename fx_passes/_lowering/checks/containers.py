"""Rewrites what a schema recorded for a whole container into plain reads and assertions.

The stock tracer never saw the container, so each read serves mappings and records alike.
"""

import operator
from typing import cast

from torch.fx import Node

from fx_passes._graph.nodes import replace_uses
from fx_passes._lowering.checks.specs import ValueCheck
from fx_passes._lowering.emitter import Emitter, NotLowerableError
from fx_passes._lowering.proxy import Condition, Operand, Proxy, as_argument
from tensorlike._internal import KeyTree, values_at

_REMEDY = "; trace with fx_passes.trace, which sees the container"


def read_entries(emit: Emitter) -> None:
    """Replaces each `values_at` node, and the nodes that pick its results."""
    for node in emit.graph.find_nodes(op="call_function", target=values_at):
        paths = cast(tuple[tuple[str, ...], ...], node.args[1])
        values: dict[tuple[str, ...], Operand] = {(): node.args[0]}
        with emit.graph.inserting_before(node):
            for path in paths:
                values[path] = _entry(emit, values[path[:-1]], path[-1], node)
        for item in list(node.users):
            replace_uses(item, as_argument(values[paths[item.args[1]]]))
            emit.graph.erase_node(item)
        emit.graph.erase_node(node)


def check_entries(
    check: ValueCheck, value: Operand, tree: KeyTree, path: tuple[str, ...], excused: Condition = False
) -> None:
    """`excused` is true where an optional container above is absent."""
    optional, keys, strict, batch_size = tree
    emit, here = check.emit, check.at(check.origin.named(".".join(path) or "the batch"))
    if optional:
        excused = emit.is_none(value)
    else:
        emit.require(emit.any_of(excused, emit.call(operator.is_not, value, None)), here.message("missing"))
    if keys is None:
        return
    if strict:
        raise NotLowerableError("a graph cannot list the keys of an unknown container" + _REMEDY)
    # Reading a lazy stack promotes its members' dtypes, which would hide a wrong one.
    is_plain = emit.call(operator.is_, emit.call(hasattr, value, "tensordicts"), False)
    emit.require(is_plain, here.message("a lowered module cannot check a lazy stack; call .contiguous()"))
    if batch_size is not None:  # its sizes are checked on the tensors
        rank = len(batch_size)
        here.expect(emit.call(getattr, value, "batch_dims", rank) == rank, f"a batch_size of rank {rank}")
    for key, child in keys:
        check_entries(check, _entry(emit, value, key), child, (*path, key), excused)


def _entry(emit: Emitter, container: Operand, key: str, reader: Node | None = None) -> Proxy:
    """None where there is no such entry, or no container."""
    if key.isdecimal():
        raise NotLowerableError(f"the key {key} may be text or an index" + _REMEDY, reader)
    is_mapping = emit.call(hasattr, container, "get")
    item = cast(Proxy, emit.choose(is_mapping, container, {})).get(key, None)
    return emit.choose(is_mapping, item, emit.call(getattr, container, key, None))
