"""Rewrites what a schema recorded for a whole container into plain reads and ordinary guards.

The stock tracer never saw the container, so each read serves mappings and records alike.
"""

import operator
from typing import Any

from torch.fx import Node

from fx_passes._graph.guards import arguments_of
from fx_passes._lowering.emitter import Emitter, NotLowerableError, replace_uses
from tensorlike._internal import Keys, KeyTree, Origin, _nodes, has_entries, origin_of, values_at

_REMEDY = "; trace with fx_passes.trace, which sees the container"


def open_containers(emit: Emitter) -> None:
    for node in [node for node in emit.graph.nodes if node.target in (has_entries, values_at)]:
        if emit.target == "script":
            raise NotLowerableError(
                "TorchScript cannot be told what a container holds; pass the tensors one by one", node
            )
        arguments = arguments_of(node)
        with emit.graph.inserting_before(node):
            reader = _Reader(emit, node)
            tree = emit.proxy(arguments["tree"])
            if node.target is has_entries:
                reader.check(tree, arguments["frame"], arguments["path"], Origin(*arguments["origin"]))
            else:
                reader.replace_items(tree, arguments["paths"])
        emit.graph.erase_node(node)


class _Reader:
    def __init__(self, emit: Emitter, node: Node) -> None:
        self._emit = emit
        self._node = node

    def replace_items(self, tree: Any, paths: tuple[Keys, ...]) -> None:
        values = {path[:0]: tree for path in paths}
        for path in paths:
            values[path] = self._entry(values[path[:-1]], path[-1])
        for item in list(self._node.users):
            index: Any = item.args[1]
            replace_uses(item, values[paths[index]].node)
            self._emit.graph.erase_node(item)

    def check(self, value: Any, frame: KeyTree, path: Keys, origin: Origin, excused: Any = False) -> None:
        """`excused` is true where an optional container above is absent."""
        emit, (optional, keys, strict, batch_size) = self._emit, frame

        def require(condition: Any, problem: str) -> None:
            self._emit.call(_nodes.require, condition, problem, (), tuple(origin_of(path, origin)))

        if optional:
            excused = emit.is_none(value)
        else:
            require(emit.any_of(excused, emit.call(operator.is_not, value, None)), "missing")
        if keys is None:
            return
        if strict:
            raise NotLowerableError(
                "a graph cannot list the keys of an unknown container" + _REMEDY, self._node
            )
        # Reading a lazy stack promotes its members' dtypes, which would hide a wrong one.
        is_lazy = emit.call(hasattr, value, "tensordicts")
        require(
            emit.call(operator.is_, is_lazy, False),
            "a lowered module cannot check a lazy stack; call .contiguous()",
        )
        if batch_size is not None:  # its sizes are checked on the tensors
            rank = len(batch_size)
            require(
                emit.call(getattr, value, "batch_dims", rank) == rank, f"expected a batch_size of rank {rank}"
            )
        for key, child in keys:
            self.check(self._entry(value, key), child, (*path, key), origin, excused)

    def _entry(self, container: Any, key: str) -> Any:
        """None where there is no such entry, or no container."""
        if key.isdecimal():
            raise NotLowerableError(f"the key {key} may be text or an index" + _REMEDY, self._node)
        emit = self._emit
        is_mapping = emit.call(hasattr, container, "get")
        item = emit.choose(is_mapping, container, {}).get(key, None)
        return emit.choose(is_mapping, item, emit.call(getattr, container, key, None))
