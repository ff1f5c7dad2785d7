"""`Place`: the path to one of the model's Python values, such as `self.config["rate"]`."""

import collections
import contextvars
import enum
import types
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from fx_passes._torch_private.modules import BUFFERS, MEMBER_TABLES, UNSAVED_BUFFERS
from fx_passes._torch_private.shared_module import SharesState

# The roots that belong to the model: its module, and the object whose method was traced if that is no module.
MODEL, OWNER = "model", "owner"
# How one value is reached from another. A target is what a cell or a context variable has, or a call gives.
ATTRIBUTE, ITEM, TARGET = ".", "[]", "*"
ATOMS: frozenset[type[object]] = frozenset(
    {type(None), types.EllipsisType, bool, int, float, complex, str, bytes, range}
    | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, torch.qscheme}
)
# Descriptors that only keep a value, unlike a property.
STORAGE = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Missing(enum.Enum):
    """What is found at a place that holds nothing."""

    MISSING = "missing"


MISSING: Final = Missing.MISSING
Steps = tuple[tuple[str, object], ...]  # how to take each, and with which key


class Place(NamedTuple):
    """It names the way to a value and not the value, so it stays valid when that is replaced."""

    root: str  # a key of `State.roots`
    steps: Steps
    label: str  # as the model's code would write it

    def attribute(self, name: str) -> "Place":
        label = f"{self.label}[{name}]" if name.isdigit() else f"{self.label}.{name}".lstrip(".")
        return Place(self.root, (*self.steps, (ATTRIBUTE, name)), label)

    def item(self, key: object) -> "Place":
        shown = repr(key) if is_plain(key) else "..."
        return Place(self.root, (*self.steps, (ITEM, key)), f"{self.label}[{shown}]")

    def member(self, table: str, name: object) -> "Place":
        """An entry of one of the tables in which an object keeps its attributes."""
        steps = (*self.steps, (ATTRIBUTE, table), (ITEM, name))
        return Place(self.root, steps, self.attribute(str(name)).label)

    def target(self) -> "Place":
        return Place(self.root, (*self.steps, (TARGET, None)), self.label)

    def step(self, how: str, key: object) -> "Place":
        if how == TARGET:
            return self.target()
        place = self.attribute(key) if how == ATTRIBUTE and isinstance(key, str) else self.item(key)
        return place if self.label else place._replace(label=str(key))

    @property
    def parent(self) -> "Place":
        """The place of the holder, under this one's label."""
        return Place(self.root, self.steps[:-1], self.label)

    def is_within(self, other: "Place") -> bool:
        return self.root == other.root and self.steps[: len(other.steps)] == other.steps

    @property
    def names(self) -> list[str]:
        return [str(key) for _, key in self.steps]

    @property
    def path(self) -> str:
        """The qualified name, for the place of a submodule or of one of its attributes."""
        return ".".join(self.names)

    @property
    def is_models(self) -> bool:
        return self.root in (MODEL, OWNER)


def is_plain(value: object) -> bool:
    """Whether a value is immutable, and is saved without anyone's code."""
    return type(value) in ATOMS or (type(value) is tuple and all(map(is_plain, value)))


def child(holder: Any, how: str, key: object) -> object:
    """What one step reaches, or MISSING. It never makes an entry, as indexing a defaultdict would."""
    if holder is MISSING or holder is None:
        return MISSING
    if how == ATTRIBUTE and isinstance(key, str):
        return getattr(holder, key, MISSING)
    if how == TARGET:
        return _target_of(holder)
    if is_dynamo_compiling() and type(key) is str:  # torch 2.9 cannot tell the class of a `__dict__`
        return holder.get(key, MISSING)
    if isinstance(holder, Mapping):
        return holder[key] if key in holder else MISSING  # noqa: SIM401  # a subclass's `get` may differ
    if isinstance(key, int) and hasattr(holder, "__len__") and hasattr(holder, "__getitem__"):
        return holder[key] if -len(holder) <= key < len(holder) else MISSING
    return MISSING


def _target_of(holder: object) -> object:
    if callable(holder):
        return holder()
    if isinstance(holder, contextvars.ContextVar):
        return holder.get(MISSING)
    try:
        return getattr(holder, "cell_contents", MISSING)
    except ValueError:  # an empty cell
        return MISSING


def put(holder: Any, how: str, key: object, value: object) -> None:
    """Assigns or, given MISSING, deletes. It runs none of the holder's own code, which has had its turn."""
    if how == TARGET:
        if value is MISSING:
            del holder.cell_contents
        else:
            holder.cell_contents = value
    elif how == ATTRIBUTE and isinstance(key, str):
        _put_attribute(holder, key, value)
    else:
        _put_item(holder, key, value)


def _put_item(holder: Any, key: object, value: object) -> None:
    base: Any = dict if isinstance(holder, dict) else list if isinstance(holder, list) else type(holder)
    base = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else base
    if value is MISSING:
        if child(holder, ITEM, key) is not MISSING:
            base.__delitem__(holder, key)
    elif type(holder) is base:
        holder[key] = value
    else:
        base.__setitem__(holder, key, value)


def _put_attribute(holder: object, name: str, value: object) -> None:
    while isinstance(holder, SharesState) and holder._followed_model is not None:
        if name != "training" and name in holder.__dict__:
            break
        holder = holder._followed_model
    for table in MEMBER_TABLES if isinstance(holder, nn.Module) else ():
        if name in getattr(holder, table):
            _put_item(getattr(holder, table), name, value)
            return
    if is_dynamo_compiling():
        base: Any = object
    elif isinstance(holder, type) or isinstance(getattr(type(holder), name, None), STORAGE):
        base = next(kind for kind in type(holder).__mro__ if _is_native(kind))
    else:
        _put_item(holder.__dict__, name, value)
        return
    base.__delattr__(holder, name) if value is MISSING else base.__setattr__(holder, name, value)


def _is_native(kind: type[object]) -> bool:
    return isinstance(vars(kind).get("__setattr__"), types.WrapperDescriptorType)


def put_buffer(module: nn.Module, name: str, value: object, persistent: bool) -> None:
    vars(module).pop(name, None)
    vars(module)[BUFFERS][name] = value
    (vars(module)[UNSAVED_BUFFERS].discard if persistent else vars(module)[UNSAVED_BUFFERS].add)(name)
