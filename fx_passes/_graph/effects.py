"""What a node may change besides giving its result. Code that cannot be read may change anything."""

import enum
import math

from torch import Tensor
from torch.fx import Node

from fx_passes._graph.blocks import control_of
from fx_passes._graph.calls import TorchCall, torch_call
from fx_passes._graph.guard_nodes import is_guard
from fx_passes._graph.nodes import name_read
from fx_passes._graph.operations import IN_PLACE_OPERATORS, overloads_of
from fx_passes._live.nodes import store
from fx_passes._runtime.targets import draw, keep
from fx_passes._torch_private.execution import OPERATOR_TYPES, REGIONS, operator_arguments
from tensorlike._internal import NodeTarget

_READERS: list[object] = [getattr, hasattr, len, isinstance, type, vars, sorted, list, tuple, int, float]
_READERS += [bool, abs, min, max, round, keep, *vars(math).values(), *REGIONS]


class Effect(enum.IntEnum):
    NONE = 0
    WRITES = 1  # to its operands' elements or items, or a layer's own state
    UNKNOWN = 2
    RESHAPES = 3  # as `unsqueeze_` does, or by storing another tensor in the module


def effect_of(node: Node, call: TorchCall | None) -> Effect:
    """The most that a node may change. `call` is its `torch_call`."""
    if node.op in ("placeholder", "get_attr", "output") or is_guard(node) or name_read(node):
        return Effect.NONE
    if (control := control_of(node)) is not None:
        inner = ((each, block.module) for block in control.blocks for each in block.graph.nodes)
        return max(effect_of(each, torch_call(each, owner)) for each, owner in inner)
    if node.target is draw:  # to its generator, and `shuffle` to its operand
        return Effect.UNKNOWN if node.args[1] == "shuffle" else Effect.WRITES
    if any(node.target is reader for reader in _READERS) or node.target in ("__enter__", "__exit__"):
        return Effect.NONE
    if NodeTarget.of(node.target).only_reads:
        return Effect.NONE
    if node.target is store:  # no `get_attr` and no layer of the same graph reads that place afterwards
        return Effect.WRITES
    if call is None or call.name == "backward":
        return Effect.RESHAPES if node.target is setattr else Effect.UNKNOWN
    if call.layer is not None:
        layers = list(call.layer.modules())
        writes = any(getattr(layer, option, None) for layer in layers for option in ("inplace", "max_norm"))
        return Effect.WRITES if writes or next(call.layer.buffers(), None) is not None else Effect.NONE
    if call.kwargs.get("out") is not None or call.traits.reshapes or _is_store(call):
        return Effect.RESHAPES
    if isinstance(node.target, OPERATOR_TYPES) and _has_written_argument(node.target):
        return Effect.WRITES if call.name.endswith("_") and hasattr(Tensor, call.name) else Effect.UNKNOWN
    # The last character of `operator.and_` only keeps it from being a keyword.
    has_suffix = call.traits.is_in_place and call.space != "operator"
    is_named_so = has_suffix or call.name.strip("_") in IN_PLACE_OPERATORS
    return Effect.WRITES if is_named_so or call.writes or call.traits.writes_quietly else Effect.NONE


def _is_store(call: TorchCall) -> bool:
    """Whether a call replaces a tensor of the module. Format version 1 assigns to its table of buffers."""
    if call.name in ("__setattr__", "__setstate__", "module_load"):
        return True
    table = call.args[0] if call.name == "setitem" else None
    return isinstance(table, Node) and table.op == "get_attr" and isinstance(call.args[1], str)


def _has_written_argument(target: object) -> bool:
    arguments = (argument for overload in overloads_of(target) for argument in operator_arguments(overload))
    return any(written and name != "out" for name, written in arguments)
