"""Makes the graph do to the model's objects what the run did."""

import collections
import types
from typing import Any, NamedTuple

from torch import Tensor, nn

from fx_passes._live import nodes
from fx_passes._live.places import ATTRIBUTE, MISSING, TARGET, Place, child
from fx_passes._torch_private import BUFFERS, UNSAVED_BUFFERS
from fx_passes._tracer.known import Known
from fx_passes._tracer.objects import is_traced, own_attribute
from fx_passes._tracer.state import WHOLE, Change
from fx_passes._tracer.structures import Builder
from fx_passes._tracer.tape import Role, Step

_LISTS: tuple[type[Any], ...] = (list, collections.deque)


class Stores(NamedTuple):
    steps: dict[Place, Step]
    left_over: list[Change]  # what the graph does not do


class _Store(NamedTuple):
    holder: Place
    how: str
    key: Any
    value: Any


def recorded_stores(known: Known, changes: list[Change], builder: Builder) -> Stores:
    wanted: dict[Place, _Store] = {}

    def want(owner: Place, holder: Any, how: str, key: Any, value: Any) -> None:
        wanted[_place_in(owner, how, key)] = _Store(owner, _how(known, holder, how, key), key, value)

    for holder, how, key in known.assignments.values():  # also where the value is the same
        owner, value = known.place_of(holder), _held(holder, how, key)
        if (
            owner is not None
            and not isinstance(holder, _LISTS)
            and not isinstance(value, (nn.Module, nn.Parameter))
        ):
            want(owner, holder, how, key, value)
    left_over = []
    for change in changes:
        owner = known.place_of(change.holder)
        if owner is not None and _place_in(owner, change.how, change.key) in wanted:
            continue
        if owner is None or change.keeper is not None or not _can_store(change):
            left_over.append(change)
        elif isinstance(change.holder, _LISTS):
            wanted.setdefault(owner, _for_list(known, owner, change))
        else:
            want(owner, change.holder, change.how, change.key, change.after)
    steps = {}
    for place, (owner, how, key, value) in wanted.items():
        if not _is_still_there(known, place, value):
            values = () if value is MISSING else (builder.build(value),)
            arguments = (known.read(owner), how, builder.build(key), *values)
            steps[place] = known.tape.call(nodes.store, *arguments, role=Role.GUARD)
    return Stores(steps, left_over)


def _is_still_there(known: Known, place: Place, value: Any) -> bool:
    """As after `self.total += 1` on a tensor, or after a number was put back."""
    if isinstance(value, Tensor):
        return known.place_of_tensor(value) == place and known.recorder.original_of(value) is value
    return is_traced(value) and value.argument() is known.read_before(place)


def _place_in(owner: Place, how: str, key: Any) -> Place:
    if how == TARGET:
        return owner.target()
    place = owner.attribute(key) if how == ATTRIBUTE else owner.item(key)
    return place if owner.label else place._replace(label=str(key))


def _held(holder: Any, how: str, key: Any) -> Any:
    if how != ATTRIBUTE or isinstance(getattr(type(holder), key, None), types.MemberDescriptorType):
        return child(holder, how, key)
    return own_attribute(holder, key)


def _can_store(change: Change) -> bool:
    """A graph shares parameters and layers with the model, and makes none."""
    is_hook = change.how == TARGET and not isinstance(change.holder, types.CellType)
    if change.how == WHOLE or is_hook or isinstance(change.holder, set):
        return False
    return not (change.involves(nn.Parameter) or change.involves(nn.Module))


def _how(known: Known, holder: Any, how: str, key: Any) -> str:
    may_be_new = "register_buffer" in known.subject.usage.names and isinstance(holder, nn.Module)
    if may_be_new and key in vars(holder)[BUFFERS]:
        return nodes.UNSAVED_BUFFER if key in vars(holder)[UNSAVED_BUFFERS] else nodes.BUFFER
    return how


def _for_list(known: Known, place: Place, first: Change) -> _Store:
    if known.list_uses.get(id(first.holder)) == {"grows"}:
        return _Store(place, nodes.EXTEND, None, list(first.holder)[first.key :])
    return _Store(place, nodes.REFILL, None, list(first.holder))
