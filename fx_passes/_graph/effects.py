"""What a node may change besides giving its result. Code that cannot be read may change anything."""

import enum
import math
import operator
import re
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from fx_passes._graph.calls import TorchCall, call_of
from fx_passes._graph.guards import is_guard
from fx_passes._live.nodes import store
from fx_passes._runtime.targets import keep
from fx_passes._torch_private import OPERATOR_TYPES, REGIONS, has_forward_hooks, operator_arguments
from tensorlike._internal import _nodes, _reshapes_in_place

_READERS: list[object] = [getattr, hasattr, len, isinstance, type, vars, sorted, list, tuple, int, float]
_READERS += [bool, abs, min, max, round, keep, _nodes.bound, *vars(math).values(), *REGIONS]
_OTHER_NAMESPACES: tuple[object, ...] = (torch.fft, torch.linalg, torch.special)
IN_PLACE_OPERATORS: frozenset[str] = frozenset(
    name.strip("_") for name in vars(operator) if name.startswith("__i") and f"__{name[3:]}" in vars(operator)
)
# These write although neither their name nor their options say so; NumPy's `sort` and `put` do too.
_QUIET_WRITERS: re.Pattern[str] = re.compile(
    r"batch_norm|instance_norm|^embedding|^rrelu|^sort$|^put$|^[sd]e[tl]item$|obs_fake_quant"
)


class Effect(enum.IntEnum):
    NONE = 0
    WRITES = 1  # to its operands' elements or items, or a layer's own state
    UNKNOWN = 2
    RESHAPES = 3  # as `unsqueeze_` does, or by storing another tensor in the module


def torch_call(node: Node, root: nn.Module) -> TorchCall | None:
    """`call_of`, with the layers that hold only torch's layers, and the operators of other namespaces."""
    target: Any = node.target
    if node.op == "call_module":
        layer = root.get_submodule(target)
        is_stock = all(map(_is_stock, layer.modules()))
        return (
            TorchCall("nn", type(layer).__name__.lower(), node.args, dict(node.kwargs)) if is_stock else None
        )
    call = call_of(node, root)
    if call is None and node.op == "call_function":
        name = getattr(getattr(target, "overloadpacket", target), "__name__", "")
        spelt = re.sub(r"^(fft|linalg|special)_", "", name)
        if isinstance(target, OPERATOR_TYPES) or any(
            vars(space).get(spelt) is target for space in _OTHER_NAMESPACES
        ):
            return TorchCall("aten", name, node.args, dict(node.kwargs))
    return call


def _is_stock(layer: nn.Module) -> bool:
    """Whether calling it runs none of the user's code: a hook, a subclass or a function that it holds."""
    held = [value for value in vars(layer).values() if callable(value)]
    owners = [str(getattr(value, "__module__", "")) + "." for value in held]
    return (
        type(layer).__module__.startswith("torch.nn.modules.")
        and not has_forward_hooks(layer)
        and "forward" not in vars(layer)
        and all(owner.startswith("torch.") for owner in owners)
    )


def effect_of(node: Node, call: TorchCall | None, root: nn.Module) -> Effect:
    if node.op in ("placeholder", "get_attr", "output") or is_guard(node):
        return Effect.NONE
    if any(node.target is reader for reader in _READERS) or node.target in ("__enter__", "__exit__"):
        return Effect.NONE
    if getattr(node.target, "only_reads", False):
        return Effect.NONE
    if node.target is store:  # no `get_attr` and no layer of the same graph reads that place afterwards
        return Effect.WRITES
    if call is None or call.name == "backward":
        return Effect.RESHAPES if node.target is setattr else Effect.UNKNOWN
    if call.space == "nn":
        layers = list(root.get_submodule(str(node.target)).modules())
        has_state = any(next(layer.buffers(recurse=False), None) is not None for layer in layers)
        writes = any(getattr(layer, option, None) for layer in layers for option in ("inplace", "max_norm"))
        return Effect.WRITES if has_state or writes else Effect.NONE
    reshapes = not call.name.startswith("__") and _reshapes_in_place(call.name)
    if call.kwargs.get("out") is not None or reshapes or _is_store(call):
        return Effect.RESHAPES
    if isinstance(node.target, OPERATOR_TYPES) and _has_written_argument(node.target):
        return (
            Effect.WRITES if call.name.endswith("_") and hasattr(torch.Tensor, call.name) else Effect.UNKNOWN
        )
    name = call.name.strip("_")
    in_place = name in IN_PLACE_OPERATORS or (call.space != "operator" and re.search("[^_]_$", call.name))
    return Effect.WRITES if in_place or call.writes or _QUIET_WRITERS.search(name) else Effect.NONE


def _is_store(call: TorchCall) -> bool:
    """Format version 1 has `self.buffer = new` as an assignment to the module's table of buffers."""
    if call.name in ("__setattr__", "__setstate__", "module_load"):
        return True
    is_table = call.name == "setitem" and isinstance(call.args[0], Node) and call.args[0].op == "get_attr"
    return is_table and isinstance(call.args[1], str)


def _has_written_argument(target: Any) -> bool:
    overloads = (
        [getattr(target, name) for name in target.overloads()] if hasattr(target, "overloads") else [target]
    )
    return any(written and name != "out" for each in overloads for name, written in operator_arguments(each))
