"""Respells the plain Python in a graph, which mostly serves assumptions, for TorchScript and for export."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, Proxy
from torch.fx.node import map_arg

from fx_passes._lowering import scriptable
from fx_passes._lowering.emitter import Emitter, NotLowerableError, replace_uses
from fx_passes._lowering.export_arithmetic import ExportArithmetic
from fx_passes._lowering.number_types import NumberTypes
from fx_passes._lowering.script_arithmetic import ScriptArithmetic
from fx_passes._lowering.script_source import keep_regions_apart, keep_text_loadable, require_nested_regions
from tensorlike._internal import TENSOR, _nodes

_SCALARS: dict[str, type[Any]] = {kind.__name__: kind for kind in (bool, int, float, str)}
# The regions that a target would drop without a word, or cannot compile.
_LOST_REGIONS: dict[str, tuple[object, ...]] = {
    "script": (torch.autocast, torch.inference_mode, torch.enable_grad, torch.set_grad_enabled),
    "export": (torch.inference_mode,),
}
# Methods of a tensor that TorchScript knows only under another spelling.
_METHODS: dict[str, Callable[..., Any]] = {
    "__invert__": lambda x: x.bitwise_not(),
    "__rsub__": lambda x, other: other - x,
    "__rdiv__": lambda x, other: x.reciprocal() * other,
    "__rtruediv__": lambda x, other: x.reciprocal() * other,
    "__rpow__": lambda x, other: torch.pow(other, x),
    "__rmod__": lambda x, other: torch.remainder(other, x),
    "bool": lambda x: x.to(torch.bool),
}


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
            elif user.target is _nodes.has_type and user.args[1] == TENSOR and node.type is None:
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
    if emit.target == "script":
        require_nested_regions(emit.graph)
    for node in nodes:
        with emit.graph.inserting_before(node):
            result = _respelt(emit, node) if node.op in ("call_function", "call_method") else None
        if result is not None:
            replace_uses(node, result.node if isinstance(result, Proxy) else result)
            emit.graph.erase_node(node)
    types = NumberTypes(emit.graph)
    _keep_pythons_arithmetic(emit, types)
    if emit.target == "script":
        keep_regions_apart(emit, types)
        keep_text_loadable(emit)


def _keep_pythons_arithmetic(emit: Emitter, types: NumberTypes) -> None:
    dialect = ScriptArithmetic(emit, types) if emit.target == "script" else ExportArithmetic(emit, types)
    for node in list(emit.graph.nodes):
        with emit.graph.inserting_before(node):
            result = dialect.respelt(node)
        if result is not None:
            types.inherit(result.node, node)
            replace_uses(node, result.node)
            emit.graph.erase_node(node)


def _respelt(emit: Emitter, node: Node) -> Any:
    args: Any = map_arg(node.args, emit.proxy)
    if node.target in _LOST_REGIONS[emit.target]:
        region = getattr(node.target, "__name__", "")
        remedy = f"move it around the call of the model, or use another target than {emit.target!r}"
        raise NotLowerableError(f"the {region} region would be lost; {remedy}", node)
    if emit.target == "script" and node.target in _METHODS and not node.kwargs:
        return _METHODS[str(node.target)](*args)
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
