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
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from typing_extensions import TypeIs

from fx_passes._live.places import ATOMS, ATTRIBUTE, ITEM, MISSING
from fx_passes._live.state import Tie
from fx_passes._sandbox.code.sites import is_users_module
from fx_passes._torch_private.modules import MEMBER_TABLES, MODULES
from fx_passes._torch_private.shared_module import SharesState

# What one object holds, by name, index or key. The type of a dict's keys admits no subtype.
Items = dict[Any, object]

_PLAIN_LIBRARY_TYPES = ("types", "argparse", "collections", "queue", "__main__")
_VIEWS: tuple[object, ...] = (types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
# As `vars`, past the hooks of a recorded run.
module_dict: Callable[[object], dict[str, Any]] = vars(nn.Module)["__dict__"].__get__
_IMMUTABLE_TYPE = 1 << 8  # in the flags of a class


class StandIn:
    """What a recorded run gets in place of a value. `value` is what that is for the example."""

    def __init__(self, value: Any) -> None:
        self.value = value


def is_traced(value: object) -> TypeIs[StandIn]:
    return issubclass(type(value), StandIn)  # unlike isinstance, this never asks an object for its class


def can_be_patched(kind: type[object]) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def has_dict(value: object) -> bool:
    """Unlike `hasattr`, this runs no `__getattr__`, which may raise anything."""
    return type(value).__dictoffset__ != 0


def own_dict(value: object) -> dict[str, Any]:
    """An object's `__dict__`, if it has one."""
    if issubclass(type(value), nn.Module):
        return module_dict(value)
    return vars(value) if has_dict(value) else {}


def behind(value: object) -> object:
    """The object that a weak proxy or a dict's view shows; MISSING for anything else."""
    if type(value) in _VIEWS:
        return next(iter(gc.get_referents(value)), MISSING)
    if type(value) in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError):
            return getattr(value.__repr__, "__self__", MISSING)
    return MISSING


def children(value: object) -> tuple[str, Items] | None:
    """The items of a dict or a sequence, or else the attributes of a record, with which of the two it is."""
    if isinstance(value, (dict, list, tuple, collections.deque)):
        return ITEM, items_of(value)
    return (ATTRIBUTE, attributes_of(value)) if is_record(value) else None


def items_of(container: Iterable[object]) -> Items:
    """A copy of a dict's items, or the members of another container by position."""
    if isinstance(container, dict):
        base = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
        return dict(base.items(container))
    return dict(enumerate(container))


def attributes_of(value: object) -> dict[str, object]:
    """What an object holds in its `__dict__` and its slots."""
    found = dict(vars(value)) if has_dict(value) else {}
    kind: Any = type(value)  # mypy takes a class for unhashable
    for slot in _slots(kind):
        try:
            found[slot.__name__] = slot.__get__(value)
        except AttributeError:
            continue
    return found


@functools.lru_cache(maxsize=256)
def _slots(kind: type[object]) -> list[types.MemberDescriptorType]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def class_attribute(holder: object, name: str) -> object:
    """What an object's class has under this name, without calling a descriptor; else MISSING."""
    for base in type(holder).__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return MISSING


def own_attribute(holder: object, name: str) -> object:
    """What the object itself holds under this name; else MISSING."""
    attributes = own_dict(holder)
    if name in attributes or not issubclass(type(holder), nn.Module):
        return attributes.get(name, MISSING)
    for table in MEMBER_TABLES:
        if name in attributes[table]:
            return attributes[table][name]
    model = holder._followed_model if isinstance(holder, SharesState) else None
    return MISSING if model is None else own_attribute(model, name)


def modules_in(module: nn.Module) -> list[nn.Module]:
    """As `module.modules()`, whose reads a recorded run would take for the model's."""
    if not module_dict(module)[MODULES]:
        return [module]
    found, pending = {}, [module]
    while pending:
        each = pending.pop()
        if each is not None and id(each) not in found:
            found[id(each)] = each
            pending += [part for _, part in module_dict(each)[MODULES].items()]
    return list(found.values())


def set_attribute(value: object, name: str, attribute: object) -> None:
    """Sets an attribute in a slot or in `__dict__`, without running the class's own code."""
    if isinstance(getattr(type(value), name, None), types.MemberDescriptorType):
        object.__setattr__(value, name, attribute)
    else:
        vars(value)[name] = attribute


def scratch_of(value: object) -> tuple[str, ...]:
    """The attributes that a TensorDict may lose at any time. Its cache can hold what a vmap left behind."""
    is_tensordict = type(value).__module__.startswith("tensordict.")
    return ("_cache", "_last_op", "_validate_value_cached") if is_tensordict else ()


def is_tracers_own(value: object) -> bool:
    """Such as the run that a `Dims` holds. It leads to much of the heap, and is no part of the model."""
    return type(value).__module__.startswith("fx_passes._tracer.")


def is_record(value: object) -> bool:
    """Whether an object is its attributes, unlike a class, a function, a lock or a logger."""
    kind: Any = type(value)
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package not in _PLAIN_LIBRARY_TYPES:
        return False
    return not isinstance(value, (type, types.ModuleType, Tie)) and (has_dict(value) or bool(_slots(kind)))


def users_classes(kind: type[object]) -> list[type[object]]:
    """The class and its bases, but for those of Python, torch and the like."""
    bases = [] if issubclass(kind, enum.Enum) else kind.__mro__
    return [
        base
        for base in bases
        if can_be_patched(base)
        and (base.__module__ not in sys.modules or is_users_module(sys.modules[base.__module__]))
    ]


def same_items(ours: Items, theirs: Items) -> bool:
    """Whether two dicts hold the very same objects, in the same order."""
    if len(ours) != len(theirs):
        return False
    return not ours or (all(map(operator.is_, ours.values(), theirs.values())) and [*ours] == [*theirs])


def alike(before: object, after: object, depth: int = 12) -> bool:
    """Whether two pieces of state are the same but for the tensors in them."""
    before, after = (value.value if is_traced(value) else value for value in (before, after))
    if before is after or depth <= 0 or (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return True
    if type(before) is not type(after):
        return False
    if type(before).__module__ == "numpy":
        one, other = map(sys.modules["numpy"].asarray, (before, after))
        return bool(one.shape == other.shape and one.tobytes() == other.tobytes())
    if type(before) in ATOMS or isinstance(before, (set, frozenset)):
        return bool(before == after or (before != before and after != after))
    if (ours := children(before)) is None or (theirs := children(after)) is None:
        return True
    depth -= 2 if ours[0] == ATTRIBUTE else 1  # records are what forms cycles
    pairs = zip(ours[1].values(), theirs[1].values(), strict=True)
    return [*ours[1]] == [*theirs[1]] and all(alike(*pair, depth) for pair in pairs)
