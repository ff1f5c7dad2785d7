"""Respells the plain Python in a graph, which mostly serves assumptions, for TorchScript and for export."""

import operator
from typing import Any

from torch import Tensor
from torch.fx import Node, Proxy
from torch.fx.node import map_arg

from fx_passes._lowering import scriptable
from fx_passes._lowering.emitter import Emitter, NotLowerableError, replace_uses
from tensorlike import _nodes

_SCALARS: dict[str, type[Any]] = {kind.__name__: kind for kind in (bool, int, float, str)}


def type_inputs(emit: Emitter) -> None:
    """TorchScript must be told each input's type, which a graph from `trace` states as an assumption."""
    for node in emit.graph.find_nodes(op="placeholder"):
        if str(node.target).startswith("*"):
            raise NotLowerableError(f"TorchScript has no {node.target}", node)
        for user in list(node.users):
            if user.target is type:
                node.type = _assumed_type(user)
            elif node.type is None and user.target is operator.is_ and user.args[1] is None:
                node.type = Tensor | None
            elif node.type is None and user.target is operator.is_ and isinstance(user.args[1], bool):
                node.type = bool
            elif user.target is _nodes.has_type and user.args[1] == _nodes.TENSOR and node.type is None:
                node.args = ()  # a default is no tensor, so it would be rejected


def _assumed_type(kind: Node) -> type[Any]:
    """Reads `type(x).__qualname__ == "float"`, and leaves the comparison true."""
    (name,) = kind.users
    expected = str(next(iter(name.users)).args[1])
    if expected not in _SCALARS:
        raise NotLowerableError(
            f"TorchScript cannot be told what the {expected} {kind.args[0]} holds; "
            "trace a function that takes its tensors one by one",
            kind,
        )
    replace_uses(name, expected)
    kind.graph.erase_node(name)
    kind.graph.erase_node(kind)
    return _SCALARS[expected]


def respell(emit: Emitter, nodes: list[Node]) -> None:
    for node in nodes:
        with emit.graph.inserting_before(node):
            result = _respelt(emit, node) if node.op == "call_function" else None
        if result is not None:
            replace_uses(node, result.node if isinstance(result, Proxy) else result)
            emit.graph.erase_node(node)


def _respelt(emit: Emitter, node: Node) -> Any:
    args: Any = map_arg(node.args, emit.proxy)
    if node.target is bool:
        return emit.truth(args[0])
    if node.target is operator.not_:
        return emit.negated(emit.truth(args[0]))
    if emit.target == "script" and node.target in (operator.is_, operator.is_not):
        if args[1] is None:
            same = emit.is_none(args[0])
        else:
            same = args[0] == args[1] if isinstance(args[1], bool) else emit.call(scriptable.is_same, *args)
        return same if node.target is operator.is_ else emit.negated(same)
    return None
