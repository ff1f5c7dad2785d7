"""Makes the graph do to the model's objects what the run did."""

import collections
import itertools
import types
from collections.abc import Iterable
from typing import NamedTuple, cast

from torch import Tensor, nn

from fx_passes._live import nodes
from fx_passes._live.places import MISSING, TARGET, Place, is_plain
from fx_passes._sandbox.code.diagnostics import AS_LEAF
from fx_passes._sandbox.state.snapshot import WHOLE, Change
from fx_passes._torch_private.modules import BUFFERS, MEMBER_TABLES, UNSAVED_BUFFERS
from fx_passes._tracer.values.authors import UNKEYED, changed_place, held, slot_of
from fx_passes._tracer.values.known import Known
from fx_passes._tracer.values.steps import READ, Role, Step, StepLog
from fx_passes._tracer.values.structures import OutputBuilder
from fx_passes._tracer.values.traced import is_traced, real_value


class Stores(NamedTuple):
    steps: dict[Place, Step]
    left_over: list[Change]  # what the graph does not do


class _Store(NamedTuple):
    holder: Place
    how: str
    key: object
    value: object


def recorded_stores(known: Known, changes: list[Change], builder: OutputBuilder, end: int) -> Stores:
    """Records a store for each change. `end` is the number of steps when the model returned."""
    log, authors = known.log, known.authors
    wanted: dict[Place, _Store] = {}
    authors.end(False, end)

    def want(parent: Place, holder: object, how: str, key: object, value: object) -> None:
        wanted[parent.step(how, key)] = _Store(parent, _how(known, holder, how, key), key, value)

    for holder, how, key in known.assignments.values():  # also where the value is the same
        parent, value = known.place_of(holder), held(holder, how, key)
        if parent is not None and not isinstance(holder, UNKEYED) and not _is_new_member(known, value):
            want(parent, holder, how, key, value)
    for parent, flag in known.flags_set.items():
        wanted[parent.attribute("training")] = _Store(parent, nodes.SET, "training", flag)
    left_over, moments = [], dict(known.moments)
    for change in [change for change in changes if id(change.holder) not in known.recorder.held]:
        parent = known.place_of(change.holder)
        if parent is not None and parent.step(change.how, change.key) in wanted:
            continue
        if authors.is_theirs(change):
            left_over.append(change._replace(owner=authors))
        elif parent is None or change.owner is not None or not _can_store(change):
            left_over.append(change)
            if change.how == WHOLE and change.owner is None and isinstance(change.holder, dict):
                known.recorder.refuse(
                    f"the model reorders {change.label}, which this graph cannot follow", AS_LEAF
                )
        else:
            place = changed_place(parent, change)
            moments[place] = authors.ours.get(slot_of(change.holder, change.key), end)
            if isinstance(change.holder, UNKEYED):
                wanted.setdefault(parent, _for_list(known, parent, change))
            else:
                want(parent, change.holder, change.how, change.key, change.after)
    parts = {}
    for place, (parent, how, key, value) in sorted(
        wanted.items(), key=lambda pair: moments.get(pair[0], end)
    ):
        if not _is_still_there(known, place, value):
            first = len(log.steps)
            layer = known.place_of(value) if isinstance(value, nn.Module) else None
            values = () if value is MISSING else (known.read(layer) if layer else builder.build(value),)
            log.call(nodes.store, known.read(parent), how, builder.build(key), *values, role=Role.GUARD)
            parts[place] = log.steps[first:]
    _keep_apart(known, [wanted[place] for place in parts])
    moments = {} if known.recorder.follows_paths and known.recorder.strategy.stores_last else moments
    _refuse_what_others_would_miss(known, _move_into_place(log, parts, moments, end))
    return Stores({place: steps[-1] for place, steps in parts.items()}, left_over)


def _keep_apart(known: Known, stores: list[_Store]) -> None:
    """Were two holders to become one, the model would read under one name what it sets under the other."""
    held = known.recorder.held
    if not stores and not held:
        return
    used = {*(fact.place for fact in known.facts()), *known.assignments}
    kinds: dict[type[object], dict[Place, bool]] = collections.defaultdict(dict)
    for holder, place in [each for each in known.places.values() if each[1].is_models]:
        kinds[type(holder)][place] = id(holder) in held
    keys: dict[Place, list[str]] = collections.defaultdict(list)
    for store in stores:
        keys[store.holder].append(str(store.key))
    for kind, holders in kinds.items():
        is_container = issubclass(kind, (dict, *UNKEYED))
        for place in [place for place, is_held in holders.items() if is_held or place in keys]:
            others = [
                other
                for other in holders
                if other != place
                and not (holders[place] and holders[other])  # the graph works on those very objects
                and (is_container or any(other.attribute(key) in used for key in keys[place]))
            ]
            known.assume_apart(place, others)


def _move_into_place(
    log: StepLog, parts: dict[Place, list[Step]], moments: dict[Place, int], end: int
) -> dict[Place, float]:
    """Each store goes where the model made it, for the sake of hooks and of errors. Says where that is.

    Only the last value is stored: a graph has no `finally` that would take a temporary one back.
    """
    rank: dict[Step, tuple[float, int]] = {step: (index, 0) for index, step in enumerate(log.steps)}
    reads: dict[tuple[object, ...], list[Step]] = collections.defaultdict(list)
    for step in log.steps if parts else ():
        for length in range(len(step.place.steps) + 1) if step.op == READ else ():
            reads[step.place.root, step.place.steps[:length]].append(step)
    count = itertools.count(1)
    for place, steps in parts.items():
        needed = {*reads[place[:2]], *(source for step in steps for source in step.inputs())}
        lookups = [step for step in steps[-1].inputs() if step.op == READ and rank[step][0] >= end]
        moved = dict.fromkeys([*lookups, *steps])
        position = max([moments.get(place, end) - 0.5, *(rank[step][0] for step in needed - moved.keys())])
        if position < end:
            rank.update({step: (position, next(count)) for step in moved})
    log.steps.sort(key=rank.__getitem__)
    return {place: rank[steps[-1]][0] for place, steps in parts.items()}


def _refuse_what_others_would_miss(known: Known, positions: dict[Place, float]) -> None:
    for place, (moment, site) in known.shown.items():
        if positions.get(place, moment) >= moment:
            with known.log.at(site):
                problem = f"this reads {place.label}, which the graph would set only afterwards"
                known.recorder.refuse(problem, "Pass it as an argument.")
    for change in known.authors.contested():
        problem = f"both the model and a leaf or hook that it calls change {change.label}"
        known.recorder.refuse(problem, "Let one of them keep it, or make a leaf of the module around both.")


def _is_still_there(known: Known, place: Place, value: object) -> bool:
    """Whether a place holds what it did before, as after `self.total += 1` on a tensor."""
    if isinstance(value, Tensor):
        return known.place_of_tensor(value) == place and known.recorder.original_of(value) is value
    return is_traced(value) and value.argument() is known.read_before(place)


def _can_store(change: Change) -> bool:
    """Whether a graph can make this change. It shares parameters and layers, and makes none."""
    is_hook = change.how == TARGET and not isinstance(change.holder, types.CellType)
    has_objects = isinstance(change.holder, set) and not all(map(is_plain, _members(change.holder)))
    if change.how == WHOLE or is_hook or has_objects:
        return False
    return not (change.involves(nn.Parameter) or change.involves(nn.Module))


def _is_new_member(known: Known, value: object) -> bool:
    return isinstance(value, nn.Parameter) or (isinstance(value, nn.Module) and known.place_of(value) is None)


def _how(known: Known, holder: object, how: str, key: object) -> str:
    may_be_new = "register_buffer" in known.info.usage.names and isinstance(holder, nn.Module)
    if may_be_new and key in vars(holder)[BUFFERS]:
        return nodes.UNSAVED_BUFFER if key in vars(holder)[UNSAVED_BUFFERS] else nodes.BUFFER
    return nodes.SET if isinstance(holder, nn.Module) and key in vars(holder)[MEMBER_TABLES[2]] else how


def _for_list(known: Known, place: Place, first: Change) -> _Store:
    holder = cast(Iterable[object], first.holder)
    if known.list_uses.get(id(first.holder)) == {"grows"}:
        return _Store(place, nodes.EXTEND, None, list(holder)[cast(int, first.key) :])
    return _Store(place, nodes.REFILL, None, _members(holder) if isinstance(holder, set) else list(holder))


def _members(holder: set[object]) -> list[object]:
    """The members of a set, in an order that runs agree on. Hashing a stand-in has pinned it."""
    return sorted(map(real_value, holder), key=repr)
