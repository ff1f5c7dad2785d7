"""The values that a scope changes, and how they pass into it, from round to round, and out of it."""

import dataclasses
import graphlib
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fx_passes._live.places import MISSING, Place, is_plain
from fx_passes._sandbox.state.objects import set_attribute
from fx_passes._sandbox.state.structures import LITERALS, base_of, contents, mapped, parts_of, tuple_like
from fx_passes._sandbox.state.undo_log import CallEffects
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.sequences import Held, TracedSequence, held_for
from fx_passes._tracer.values.shapes import TracedShape
from fx_passes._tracer.values.steps import Step
from fx_passes._tracer.values.strategy import Looseness, SlotName
from fx_passes._tracer.values.structures import InputUnpacker, OutputBuilder
from fx_passes._tracer.values.traced import is_number, is_really, is_traced, real_value


@dataclasses.dataclass(eq=False)
class Slot:
    name: SlotName
    holder: object
    how: str
    key: object
    place: Place | None = None  # if it is the model's

    @property
    def is_variable(self) -> bool:
        return isinstance(self.name, str)

    @property
    def word(self) -> str:
        """A name for it in a graph."""
        return "_".join(re.findall(r"\w+", str(self.name if self.is_variable else self.key))) or "value"


class _Structure(NamedTuple):
    """The layout of a container or a record."""

    kind: type[object]
    origin: str | None  # how else the model can reach this very object
    parts: dict[object, object]


class _Container(NamedTuple):
    """The layout of a container that the graph holds."""

    kind: type[object]


def _kind_of(value: object, looseness: Looseness) -> object:
    """The layout of a value that the graph passes on as a whole; None for any other."""
    if is_really(value, Tensor):
        attributes = {
            name: repr(part) if type(part) in LITERALS else None for name, part in vars(value).items()
        }
        return Tensor if type(value) is nn.Parameter else type(value), attributes
    if is_really(value, Held) or (looseness is Looseness.LENGTH and type(value) in (list, tuple)):
        return _Container(type(real_value(value)))
    real = real_value(value)
    if looseness is Looseness.TENSORS and not is_traced(value):
        return None
    if type(real) is bool or type(real) is torch.Size:
        return type(real)
    return "number" if is_number(real) and isinstance(real, (int, float)) else None


def _is_structure(recorder: Recorder, value: object) -> bool:
    return base_of(value) is not None and (isinstance(value, tuple) or not recorder.is_models(value))


def mutable_in(value: object) -> list[object]:
    """The structures in a value that are not tuples."""
    found: dict[int, object] = {}
    pending = [value]
    while pending:
        if base_of(each := pending.pop()) is not None and id(each) not in found:
            found[id(each)] = each
            pending += (part for table in contents(each) for part in table.values())
    return [each for each in found.values() if not isinstance(each, tuple)]


def holds_itself(recorder: Recorder, value: object) -> bool:
    """Whether a value has a cycle, which no layout can describe."""
    links: dict[int, list[int]] = {}
    pending = [value]
    while pending:
        if id(each := pending.pop()) not in links and _is_structure(recorder, each):
            parts = [part for table in contents(each) for part in table.values()]
            links[id(each)] = [*map(id, parts)]
            pending += parts
    try:
        graphlib.TopologicalSorter(links).prepare()
    except graphlib.CycleError:
        return True
    return False


def opaque_in(value: object) -> list[object]:
    """The objects in a value that no slot can look into, such as an array or a set."""
    parts = (part for part in parts_of(value) if not (is_traced(part) or is_really(part, Tensor)))
    return [part for part in parts if part is not MISSING and not is_plain(part)]


def layout_of(recorder: Recorder, value: object, looseness: Looseness, origins: Mapping[int, str]) -> object:
    """Equal for two values if the model cannot tell them apart, but through what the graph passes on."""
    if looseness is Looseness.ALL:
        return None
    if (kind := _kind_of(value, looseness)) is not None:
        return kind
    if _is_structure(recorder, value):
        parts = {key: part for table in contents(value) for key, part in table.items()}
        layouts = {key: layout_of(recorder, part, looseness, origins) for key, part in parts.items()}
        return _Structure(type(value), origins.get(id(value)), {**layouts, ...: list(parts)})
    if value is MISSING or type(value) in LITERALS or type(value) in (torch.Size, range):
        return repr(value)
    return id(value) if recorder.is_models(value) else origins.get(id(value), object())


def loosened(looseness: Looseness, one: object, other: object) -> Looseness:
    """What to try next for a slot that has had both of these layouts."""
    if isinstance(one, (_Structure, _Container)) and isinstance(other, (_Structure, _Container)):
        keys = [each.parts[...] if isinstance(each, _Structure) else None for each in (one, other)]
        if (
            looseness is not Looseness.LENGTH
            and one.kind is other.kind in (list, tuple)
            and keys[0] != keys[1]
        ):
            return Looseness.LENGTH
    return Looseness.NUMBERS if looseness is Looseness.TENSORS else Looseness.ALL


def has_traced_numbers(recorder: Recorder, value: object) -> bool:
    parts = _passed(recorder, value, Looseness.TENSORS)
    return any(is_traced(part) and not is_really(part, Held) for part in parts)


def _passed(recorder: Recorder, value: object, looseness: Looseness) -> Iterator[object]:
    if _kind_of(value, looseness) is not None:
        yield value
    elif _is_structure(recorder, value):
        for part in (part for table in contents(value) for part in table.values()):
            yield from _passed(recorder, part, looseness)


def packed(recorder: Recorder, value: object, looseness: Looseness) -> list[object]:
    """The arguments by which a step passes the value on."""
    if looseness is Looseness.ALL and value is MISSING:
        return [...]
    if (
        looseness in (Looseness.LENGTH, Looseness.ALL) and type(value) is list
    ):  # a list in a node's arguments is immutable
        return [recorder.log.call(list, OutputBuilder(recorder).build(value))]
    if looseness is Looseness.ALL or looseness is Looseness.LENGTH:
        return [OutputBuilder(recorder).build(value)]
    return [recorder.split(part)[1] for part in _passed(recorder, value, looseness)]


def unpacked(
    recorder: Recorder, value: object, looseness: Looseness, next_step: Callable[[], Step]
) -> object:
    """The value, with the given steps in the place of its own. A mutable structure is changed in place."""
    if looseness is Looseness.ALL:
        return _adopted(recorder, value, next_step())
    if _kind_of(value, looseness) is not None:
        real = value.value if is_traced(value) else mapped(value, real_value, {})
        return _stand_in_for(recorder, real, next_step())
    if not _is_structure(recorder, value):
        return value
    items, attributes = contents(value)
    parts = {key: unpacked(recorder, part, looseness, next_step) for key, part in items.items()}
    if isinstance(value, tuple):
        return tuple_like(value, parts.values())
    for key, part in parts.items():
        base_of(value).__setitem__(value, key, part)
    for name, part in attributes.items():
        set_attribute(value, name, unpacked(recorder, part, looseness, next_step))
    return value


def _adopted(recorder: Recorder, value: object, step: Step) -> object:
    """A value that may be of any kind on another path, with the assumptions that it is of this one."""
    if value is MISSING:
        recorder.assumptions.require(recorder.log.lookup(operator.is_, step, ...))
        return value
    if is_really(value, TracedSequence) or type(value) is list:
        real = value.value if is_traced(value) else mapped(value, real_value, {})
        recorder.assumptions.has_class(step, type(real))
        return held_for(recorder, real, step)
    return InputUnpacker(recorder, CallEffects()).adopt(mapped(value, real_value, {}), step)


def _stand_in_for(recorder: Recorder, real: object, step: Step) -> object:
    if isinstance(real, Tensor):
        recorder.bind(alias := recorder.alias_of(real), step)
        return alias
    if isinstance(real, torch.Size):
        return TracedShape(recorder, real, step)
    if not is_number(real):
        return held_for(recorder, real, step)
    step.is_typed = type(real) is bool
    return stand_in(recorder, real, step)
