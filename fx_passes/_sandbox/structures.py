"""Containers and objects that hold tensors: what is in them, and copies of them."""

import collections
import enum
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fx_passes._sandbox.objects import attributes_of, is_record, items_of, scratch_of, set_attribute
from fx_passes._torch_private import forward_hook_tables

# What FX can write into code as it is.
LITERALS: frozenset[type[Any]] = frozenset(
    {type(None), types.EllipsisType, bool, int, float, complex, str, bytes}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme}
)
# C code answers these from the whole of `__dict__`.
READS_ALL = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__")
BASES: tuple[type[Any], ...] = (collections.OrderedDict, dict, list, tuple)


def has_hooks(module: nn.Module) -> bool:
    return any(forward_hook_tables(module))


def base_of(value: object) -> Any:
    """The built-in type that stores this structure; None if it is no structure."""
    if isinstance(value, (Tensor, nn.Module, enum.Enum, torch.Size, types.FunctionType, types.MethodType)):
        return None
    base = next((base for base in BASES if isinstance(value, base)), None)
    if base is None and is_record(value):
        native = next(
            kind for kind in type(value).__mro__ if "__new__" in vars(kind) and not _is_python(kind)
        )
        return native if native in (object, types.SimpleNamespace) else None
    return base


def _is_python(kind: type[Any]) -> bool:
    return isinstance(vars(kind)["__new__"], staticmethod)


def tuple_like(original: Any, parts: list[Any]) -> Any:
    kind = type(original)
    return tuple.__new__(kind, parts) if hasattr(kind, "_fields") and hasattr(kind, "_make") else kind(parts)


def contents(value: Any, base: type[Any]) -> tuple[dict[Any, Any], dict[str, Any]]:
    """A structure's items and its attributes."""
    attributes = {name: part for name, part in attributes_of(value).items() if name not in scratch_of(value)}
    if isinstance(value, collections.defaultdict):
        attributes["default_factory"] = value.default_factory
    return items_of(value) if base in BASES else {}, attributes


def mapped(value: Any, convert: Callable[[Any], Any], memo: dict[int, Any]) -> Any:
    """A copy of a structure, with `convert` applied to what is not structure."""
    base = base_of(value)
    if type(value) is weakref.ref and id(value()) in memo:  # as a TensorDict has to its parents
        return weakref.ref(memo[id(value())])
    if base is None:
        return convert(value)
    if id(value) in memo:
        return memo[id(value)]
    items, attributes = contents(value, base)
    if base is tuple:
        return tuple_like(value, [mapped(part, convert, memo) for part in value])
    copy = memo[id(value)] = base.__new__(type(value))
    for key, part in items.items():
        part = mapped(part, convert, memo)
        list.append(copy, part) if base is list else base.__setitem__(copy, key, part)
    for name, part in attributes.items():
        set_attribute(copy, name, mapped(part, convert, memo))
    return copy


def tensors_in(value: Any) -> list[Tensor]:
    return [part for part in parts_of(value) if isinstance(part, Tensor)]


def parts_of(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(value, found.append, {})
    return found
