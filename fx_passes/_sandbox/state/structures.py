"""Containers and objects that hold tensors: what is in them, and copies of them."""

import collections
import enum
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fx_passes._live.places import ATOMS
from fx_passes._sandbox.state.objects import (
    Items,
    attributes_of,
    is_record,
    is_traced,
    is_tracers_own,
    items_of,
    own_dict,
    scratch_of,
    set_attribute,
)
from fx_passes._torch_private.execution import with_gradients, without_dispatch_modes
from fx_passes._torch_private.modules import CALL_HOOKS
from tensorlike._internal import require_within

_Sequence = TypeVar("_Sequence", bound=tuple[object, ...] | list[object])

# What FX can write into code as it is.
LITERALS: frozenset[type[object]] = ATOMS - {range, torch.Size}
ORDINARY: frozenset[type[object]] = frozenset({Tensor, nn.Parameter})
# C code answers these from the whole of `__dict__`.
READS_ALL = ("__dict__", "__reduce_ex__", "__reduce__", "__getstate__")
BASES: tuple[type[object], ...] = (collections.OrderedDict, dict, list, tuple)


def has_hooks(module: nn.Module) -> bool:
    return any(map(own_dict(module).__getitem__, CALL_HOOKS[:2]))


def base_of(value: object) -> Any:
    """The built-in class that stores this structure, to call its methods on; None for no structure."""
    if is_traced(value) or isinstance(
        value, (Tensor, nn.Module, enum.Enum, torch.Size, types.FunctionType, types.MethodType)
    ):
        return None
    base = next((base for base in BASES if isinstance(value, base)), None)
    if base is None and is_record(value) and not is_tracers_own(value):
        constructors = ((kind, vars(kind).get("__new__")) for kind in type(value).__mro__)
        native = next(kind for kind, new in constructors if new and not isinstance(new, staticmethod))
        return native if native in (object, types.SimpleNamespace) else None
    return base


def tuple_like(original: _Sequence, parts: Iterable[object]) -> _Sequence:
    """A sequence of the same class. A named tuple is made without its constructor."""
    kind: Any = type(original)
    is_named = hasattr(kind, "_fields") and hasattr(kind, "_make")
    made: _Sequence = tuple.__new__(kind, parts) if is_named else kind(parts)
    return made


def contents(value: object) -> tuple[Items, dict[str, object]]:
    """A structure's items and its attributes."""
    attributes = {name: part for name, part in attributes_of(value).items() if name not in scratch_of(value)}
    if isinstance(value, collections.defaultdict):
        attributes["default_factory"] = value.default_factory
    return items_of(value) if isinstance(value, (dict, list, tuple)) else {}, attributes


def require_small(value: object, name: str) -> None:
    """Refuses a structure that is past the limits of a tree."""
    if not isinstance(value, Tensor):
        require_within(value, held_by, name, may_cycle=True)


def held_by(value: object) -> Collection[object]:
    if type(value) is list or type(value) is tuple:  # without numbering them, which takes memory
        return value
    if base_of(value) is None:
        return value if isinstance(value, collections.deque) else ()
    items, attributes = contents(value)
    return [*items.values(), *attributes.values()]


def mapped(value: object, convert: Callable[[object], object], memo: dict[int, object]) -> object:
    """A copy of a structure, with `convert` applied to what is not structure. `memo` has the copies by id."""
    base = base_of(value)
    if type(value) is weakref.ref and id(value()) in memo:  # as a TensorDict has to its parents
        return weakref.ref(memo[id(value())])
    if base is None:
        return convert(value)
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, tuple):
        return tuple_like(value, [mapped(part, convert, memo) for part in value])
    items, attributes = contents(value)
    copy = memo[id(value)] = base.__new__(type(value))
    for key, part in items.items():
        part = mapped(part, convert, memo)
        list.append(copy, part) if base is list else base.__setitem__(copy, key, part)
    for name, part in attributes.items():
        set_attribute(copy, name, mapped(part, convert, memo))
    return copy


def alias_of(tensor: Tensor) -> Tensor:
    """Another object for the same data, with the same attributes, that passes gradients on."""
    if type(tensor) in ORDINARY and tensor.layout is torch.strided and not tensor.is_nested:
        with without_dispatch_modes(), with_gradients():
            alias = tensor.view_as(tensor)
    else:
        with with_gradients():
            is_viewable = tensor.layout is torch.strided and not tensor.is_nested
            alias = tensor.view_as(tensor) if is_viewable else tensor.clone()
            if type(alias) is not type(tensor) and type(tensor) is not nn.Parameter:
                alias = alias.as_subclass(type(tensor))
    vars(alias).update(vars(tensor))
    return alias


def tensors_in(value: object) -> list[Tensor]:
    return [part for part in parts_of(value) if isinstance(part, Tensor)]


def parts_of(value: object) -> list[object]:
    """All that a structure holds, at any depth, and that is no structure itself."""
    found: list[object] = []
    mapped(value, found.append, {})
    return found
