"""What Python objects hold, read without running their own code."""

import collections
import contextlib
import enum
import functools
import gc
import operator
import sys
import types
import weakref
from typing import Any, cast

from torch import Tensor, nn

from fx_passes._live.places import ATOMS, MISSING
from fx_passes._live.state import Tie
from fx_passes._sandbox.sites import is_users_module
from fx_passes._torch_private import MEMBER_TABLES, SharesState

_PLAIN_LIBRARY_TYPES = ("types", "argparse", "collections", "queue", "__main__")
_VIEWS: tuple[type[Any], ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_IMMUTABLE_TYPE = 1 << 8  # in the flags of a class


class StandIn:
    """What a recorded run gets in place of a value. `value` is what that is for the example."""

    def __init__(self, value: Any) -> None:
        self.value = value


def is_traced(value: object) -> bool:
    return issubclass(type(value), StandIn)  # unlike isinstance, this never asks an object for its class


def can_be_patched(kind: type[Any]) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def has_dict(value: object) -> bool:
    """Unlike `hasattr`, this runs no `__getattr__`, which may raise anything."""
    return type(value).__dictoffset__ != 0


def behind(value: Any) -> Any:
    """The object that a proxy or a view shows; MISSING for anything else."""
    if type(value) in _VIEWS:
        return next(iter(gc.get_referents(value)), MISSING)
    if type(value) in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError, AttributeError):
            return value.__repr__.__self__
    return MISSING


def attributes_of(value: object) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots."""
    found = dict(vars(value)) if has_dict(value) else {}
    for slot in _slots(cast(Any, type(value))):
        try:
            found[slot.__name__] = slot.__get__(value)
        except AttributeError:
            continue
    return found


@functools.lru_cache(maxsize=256)
def _slots(kind: Any) -> list[types.MemberDescriptorType]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def class_attribute(holder: object, name: str) -> Any:
    """What the class has, without calling a descriptor."""
    for base in type(holder).__mro__:
        if name in vars(base):
            return vars(base)[name]
    return MISSING


def own_attribute(holder: Any, name: str) -> Any:
    """What the object itself holds under this name."""
    attributes = vars(holder) if has_dict(holder) else {}
    if name in attributes or not isinstance(holder, nn.Module):
        return attributes.get(name, MISSING)
    for table in MEMBER_TABLES:
        if name in attributes[table]:
            return attributes[table][name]
    is_forwarded = isinstance(holder, SharesState) and holder._followed_model is not None
    return own_attribute(holder._followed_model, name) if is_forwarded else MISSING


def modules_in(module: nn.Module) -> list[nn.Module]:
    """As `module.modules()`, whose reads a recorded run would take for the model's."""
    found, pending = {}, [module]
    while pending:
        each = pending.pop()
        if each is not None and id(each) not in found:
            found[id(each)] = each
            pending += [part for _, part in vars(each)[MEMBER_TABLES[2]].items()]
    return list(found.values())


def set_attribute(value: object, name: str, attribute: Any) -> None:
    """Sets or, given MISSING, deletes an attribute without running the class's own code."""
    if isinstance(getattr(type(value), name, None), types.MemberDescriptorType):
        object.__delattr__(value, name) if attribute is MISSING else object.__setattr__(
            value, name, attribute
        )
    elif attribute is MISSING:
        del vars(value)[name]
    else:
        vars(value)[name] = attribute


def scratch_of(value: object) -> tuple[str, ...]:
    """The attributes that a TensorDict may lose at any time. Its cache can hold what a vmap left behind."""
    is_tensordict = type(value).__module__.startswith("tensordict.")
    return ("_cache", "_last_op", "_validate_value_cached") if is_tensordict else ()


def is_record(value: object) -> bool:
    """Whether an object is its attributes, unlike a class, a function, a lock or a logger."""
    kind: Any = type(value)
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package not in _PLAIN_LIBRARY_TYPES:
        return False
    return not isinstance(value, (type, types.ModuleType, Tie)) and (has_dict(value) or bool(_slots(kind)))


def users_classes(kind: Any) -> list[type[Any]]:
    """The class and its bases, but for those of Python, torch and the like."""
    bases = [] if issubclass(kind, enum.Enum) else kind.__mro__
    return [
        base
        for base in bases
        if can_be_patched(base)
        and (base.__module__ not in sys.modules or is_users_module(sys.modules[base.__module__]))
    ]


def same_items(ours: dict[Any, Any], theirs: dict[Any, Any]) -> bool:
    if len(ours) != len(theirs):
        return False
    return not ours or (all(map(operator.is_, ours.values(), theirs.values())) and [*ours] == [*theirs])


def items_of(container: Any) -> dict[Any, Any]:
    if isinstance(container, dict):
        return dict(
            (collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict).items(
                container
            )
        )
    return dict(enumerate(container))


def alike(before: Any, after: Any, depth: int = 12) -> bool:
    """Whether two pieces of state are the same but for the tensors in them."""
    before, after = (value.value if is_traced(value) else value for value in (before, after))
    if before is after or not depth or (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return True
    if type(before) is not type(after):
        return False
    if isinstance(before, dict):
        return list(before) == list(after) and alike(list(before.values()), list(after.values()), depth)
    if isinstance(before, (list, tuple, collections.deque)):
        return len(before) == len(after) and all(
            alike(*pair, depth - 1) for pair in zip(before, after, strict=True)
        )
    if type(before).__module__ == "numpy":
        return bool(before.shape == after.shape and before.tobytes() == after.tobytes())
    if type(before) in ATOMS or isinstance(before, (set, frozenset)):
        return bool(before == after or (before != before and after != after))
    return not is_record(before) or alike(attributes_of(before), attributes_of(after), depth - 1)
