"""The values that a scope changes, and how they pass into it, from round to round, and out of it."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fx_passes._live.places import MISSING, Place
from fx_passes._sandbox.state.objects import set_attribute
from fx_passes._sandbox.state.structures import LITERALS, base_of, contents, mapped, tuple_like
from fx_passes._sandbox.state.undo_log import CallEffects
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.sequences import TracedSequence, sequence_for
from fx_passes._tracer.values.shapes import TracedShape
from fx_passes._tracer.values.steps import Step
from fx_passes._tracer.values.strategy import SlotName
from fx_passes._tracer.values.structures import InputUnpacker, OutputBuilder
from fx_passes._tracer.values.traced import is_number, is_really, is_traced

# How much of a slot's value may differ between paths and rounds: its tensors, its numbers too, or all of it.
TENSORS, NUMBERS, ALL = range(3)


@dataclasses.dataclass(eq=False)
class Slot:
    name: SlotName
    holder: object
    how: str
    key: object
    place: Place | None = None  # if it is the model's

    @property
    def word(self) -> str:
        """A name for it in a graph."""
        return self.name if isinstance(self.name, str) else str(self.key)


def _kind_of(value: object, looseness: int) -> str | None:
    """The kind of a value that the graph passes on; None for one that is the same on every path."""
    if is_really(value, Tensor):
        return f"tensor of {type(value)} with {sorted(vars(value))}".replace(
            "nn.parameter.Parameter", "Tensor"
        )
    if is_really(value, TracedSequence):
        return f"sequence of {type(value.value)}"
    real = value.value if is_traced(value) else value
    if looseness == TENSORS and not is_traced(value):
        return None
    kinds = {bool: "bool", torch.Size: "shape"}
    return kinds.get(type(real)) or ("number" if is_number(real) and isinstance(real, (int, float)) else None)


def _is_structure(recorder: Recorder, value: object) -> bool:
    return base_of(value) is not None and (isinstance(value, tuple) or not recorder.is_models(value))


def layout_of(recorder: Recorder, value: object, looseness: int) -> object:
    """Equal for two values if the model cannot tell them apart, but through what the graph passes on."""
    if looseness == ALL:
        return None
    if (kind := _kind_of(value, looseness)) is not None:
        return kind
    if _is_structure(recorder, value):
        parts = [
            (key, layout_of(recorder, part, looseness))
            for table in contents(value)
            for key, part in table.items()
        ]
        return type(value), parts
    return repr(value) if type(value) in LITERALS or type(value) in (torch.Size, range) else id(value)


def has_traced_numbers(recorder: Recorder, value: object) -> bool:
    return any(
        is_traced(part) and not is_really(part, TracedSequence) for part in _passed(recorder, value, TENSORS)
    )


def _passed(recorder: Recorder, value: object, looseness: int) -> Iterator[object]:
    if _kind_of(value, looseness) is not None:
        yield value
    elif _is_structure(recorder, value):
        for part in (part for table in contents(value) for part in table.values()):
            yield from _passed(recorder, part, looseness)


def packed(recorder: Recorder, value: object, looseness: int) -> list[object]:
    """The arguments by which a step passes the value on."""
    if looseness == ALL:
        return [... if value is MISSING else OutputBuilder(recorder).build(value)]
    return [recorder.split(part)[1] for part in _passed(recorder, value, looseness)]


def unpacked(recorder: Recorder, value: Any, looseness: int, next_step: Callable[[], Step]) -> object:
    """The value, with the given steps in the place of its own. A mutable structure is changed in place."""
    if looseness == ALL:
        if value is MISSING:
            recorder.assumptions.equal(next_step(), ...)
            return value
        real = mapped(value, lambda part: part.value if is_traced(part) else part, {})
        return InputUnpacker(recorder, CallEffects()).adopt(real, next_step())
    if _kind_of(value, looseness) is not None:
        return _stand_in_for(recorder, value.value if is_traced(value) else value, next_step())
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


def _stand_in_for(recorder: Recorder, real: object, step: Step) -> object:
    if isinstance(real, Tensor):
        recorder.bind(alias := recorder.alias_of(real), step)
        return alias
    if isinstance(real, torch.Size):
        return TracedShape(recorder, real, step)
    if not is_number(real):
        return sequence_for(recorder, real, step)
    step.is_typed = type(real) is bool
    return stand_in(recorder, real, step)
