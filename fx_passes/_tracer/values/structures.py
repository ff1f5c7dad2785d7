"""Containers and objects that hold tensors: taken apart by the graph, and built by it."""

import collections
import operator
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from fx_passes._live.places import MISSING
from fx_passes._sandbox.code.usage import Usage
from fx_passes._sandbox.state.objects import (
    attributes_of,
    class_attribute,
    same_items,
    scratch_of,
    set_attribute,
    users_classes,
)
from fx_passes._sandbox.state.structures import (
    BASES,
    LITERALS,
    READS_ALL,
    base_of,
    contents,
    held_by,
    mapped,
    parts_of,
    tensors_in,
    tuple_like,
)
from fx_passes._sandbox.state.undo_log import CallEffects
from fx_passes._tracer.values.arrays import NumpyArray
from fx_passes._tracer.values.assumptions import describe
from fx_passes._tracer.values.events import Event
from fx_passes._tracer.values.protocol import RecorderProtocol
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.shapes import TracedShape
from fx_passes._tracer.values.steps import Role, Step
from fx_passes._tracer.values.traced import is_traced
from tensorlike._internal import require_within


class _Record(NamedTuple):
    """An object among the inputs."""

    value: object
    step: Step
    attributes: dict[str, object]  # as the model finds them
    unread: set[str]


class InputUnpacker:
    """Makes the graph take a structure apart, assuming the layout that it has in the example."""

    def __init__(
        self, recorder: RecorderProtocol, effects: CallEffects | None = None, usage: Usage | None = None
    ) -> None:
        self.recorder = recorder
        self._usage = usage  # given this, an attribute is taken in only when the model reads it
        self.records: dict[int, _Record] = {}
        self.steps: dict[int, Step] = {}
        self.tensors: list[tuple[Tensor, Step]] = []
        self._effects = effects  # of the call that returned the structure; None for the model's inputs
        self._mutable: list[tuple[object, Step, dict[object, object], dict[str, object]]] = []

    def adopt(self, value: object, step: Step, checks_type: bool = True) -> object:
        """What the model gets in place of `value`. Mutable structures are changed in place."""
        recorder, log, assumptions = self.recorder, self.recorder.log, self.recorder.assumptions
        kind = type(value)
        recorder.notify(Event.INPUT, value, step)
        if isinstance(value, Tensor):
            assumptions.has_type(step, "tensor")
            self.tensors.append((value, step))
            if kind not in (Tensor, nn.Parameter):  # whose methods and operators may be its own
                assumptions.has_class(step, kind)
            return recorder.adopt_tensor(value, step, self._effects)
        if value is None or kind is bool:
            assumptions.equal(step, value)
            return value
        if id(value) in self.steps:
            assumptions.require(log.lookup(operator.is_, step, self.steps[id(value)]))
            return value
        if kind is weakref.ref:
            return value
        base = base_of(value)
        if base is None and kind not in LITERALS and kind is not torch.Size and not _is_numpy(value):
            if isinstance(value, Collection) and any(map(tensors_in, value)):
                recorder.refuse(f"{describe(step)} is a {kind.__name__} of tensors", "Pass a list.")
            assumptions.require(
                log.lookup(operator.eq, step, recorder.constant(value)), f"{describe(step)} is {value!r}"
            )
            return value
        if checks_type:
            assumptions.has_class(step, kind)
        if type(value) is torch.Size:
            return TracedShape(recorder, value, step)
        if _is_numpy(value) and value.ndim == 0:
            assumptions.equal(step, value.item())
            return value
        if _is_numpy(value):
            recorder.refuse(
                f"{describe(step)} is a NumPy array, which no tracer can follow", "Pass a tensor."
            )
            return value
        return stand_in(recorder, value, step) if base is None else self._take_apart(value, base, step)

    def _take_apart(self, value: Any, base: Any, step: Step) -> object:
        recorder, log, assumptions = self.recorder, self.recorder.log, self.recorder.assumptions
        items, attributes = contents(value)
        if base is not tuple:
            self.steps[id(value)] = step
        if issubclass(base, dict):
            assumptions.equal(log.lookup(list, step), recorder.split(list(items))[1])
        elif base in BASES:
            assumptions.equal(log.lookup(len, step), len(items))
        record = _Record(value, step, attributes, set(attributes))
        is_lazy = self._usage is not None and _can_wait(value, self._usage)
        if not is_lazy:
            self._assume_no_more(record)
        for key, part in items.items():
            items[key] = self.adopt(part, log.item(step, recorder.split(key)[1]))
            if base is not tuple and items[key] is not part:
                base.__setitem__(value, key, items[key])
        for name, part in list(attributes.items()):
            if not is_lazy or self._is_needed_now(value, name, part):
                self._take_attribute(record, name)
        if is_lazy:
            self.records[id(value)] = record
        if base is tuple:
            value = tuple_like(value, list(items.values()))
            recorder.notify(Event.INPUT, value, step)
            return value
        self._mutable.append((value, step, items, attributes))
        return value

    def _is_needed_now(self, value: object, name: str, part: object) -> bool:
        """Whether to take an attribute in at once: guards on tensors come first, and a namespace is mute."""
        is_named = self._usage is not None and name in self._usage.names
        if type(value) is types.SimpleNamespace:
            return is_named or type(part) in (int, float) or bool(tensors_in(part))
        return is_named and bool(tensors_in(part))

    def _take_attribute(self, record: _Record, name: str) -> None:
        part = record.attributes[name]
        if name in record.unread and attributes_of(record.value).get(name, part) is part:
            record.unread.remove(name)
            step = self.recorder.log.call(getattr, record.step, name, role=Role.LOOKUP)
            record.attributes[name] = self.adopt(part, step)
            if record.attributes[name] is not part:
                set_attribute(record.value, name, record.attributes[name])

    def _assume_no_more(self, record: _Record) -> None:
        log, step = self.recorder.log, record.step
        if hasattr(record.value, "__dict__"):
            names = sorted({*vars(record.value).keys() & record.attributes.keys(), *scratch_of(record.value)})
            has_no_more = log.lookup("issuperset", log.lookup(set, names), log.lookup(vars, step))
            self.recorder.assumptions.require(
                has_no_more, f"{describe(step)} has no attributes but {', '.join(names)}"
            )

    def read_whole(self, value: object) -> None:
        if (record := self.records.pop(id(value), None)) is not None:
            self._assume_no_more(record)
            for name in [name for name in record.attributes if name in record.unread]:
                self._take_attribute(record, name)

    def read(self, value: object, name: str, read: Callable[[object, str], object]) -> object:
        """What the model gets for an attribute of one of the `records`."""
        record, log, shared = self.records[id(value)], self.recorder.log, class_attribute(value, name)
        if name in READS_ALL:
            self.read_whole(value)
        elif name in record.attributes:
            self._take_attribute(record, name)
        elif name.startswith("__") or name in attributes_of(value):
            pass
        elif shared is MISSING or isinstance(shared, types.MemberDescriptorType):
            lacks = log.lookup(operator.not_, log.lookup(hasattr, record.step, name))
            if hasattr(type(value), "__getattr__"):
                self.read_whole(value)
            else:
                self.recorder.assumptions.require(lacks, f"{describe(record.step)} has no attribute {name}")
        elif not hasattr(type(shared), "__get__"):  # a default of the class
            return self.adopt(mapped(shared, lambda leaf: leaf, {}), log.lookup(getattr, record.step, name))
        return read(value, name)

    def wrote(self, value: object, name: str) -> None:
        """Notes an assignment. Even if the value is the same, the caller's object may have had another."""
        record = self.records[id(value)]
        if name in record.unread:
            record.unread.remove(name)
            record.attributes[name] = object()

    def write_back(self, builder: "OutputBuilder") -> None:
        """Repeats on the caller's structures what the model did to those of the example."""
        for value, step, old_items, old_attributes in self._mutable:
            base = base_of(value)
            items, attributes = contents(value)
            if not same_items(items, old_items):
                builder.set_items(step, type(value), base, items, old_items)
            builder.set_attributes(step, type(value), attributes, old_attributes)


def _can_wait(value: object, usage: Usage) -> bool:
    """Whether we will learn of each read of its attributes."""
    if type(value) is types.SimpleNamespace:
        return not usage.is_dynamic and usage.names.isdisjoint(("copy", "deepcopy"))
    kind = type(value)
    is_all_users = all(
        base in users_classes(kind) or base.__module__ in ("builtins", "typing", "abc")
        for base in kind.__mro__
    )
    return is_all_users and base_of(value) is object and "__getattribute__" not in usage.names


def _is_numpy(value: object) -> TypeGuard[NumpyArray]:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic))


class OutputBuilder:
    """Makes the graph build a value, with plain Python operations and without running any constructor."""

    def __init__(self, recorder: RecorderProtocol, steps: dict[int, Step] | None = None) -> None:
        self.recorder = recorder
        self._steps: dict[int, object] = {**(steps or {})}
        self._shared: set[int] = set()

    def require_buildable(self, values: Iterable[object]) -> None:
        """Refuses new structures that are past the limits, and a list or a dict that holds itself."""

        def parts(value: object) -> Collection[object]:
            is_new = base_of(value) is not None and not self.recorder.is_models(value)
            return held_by(value) if is_new and id(value) not in self.recorder.objects else ()

        def plain_parts(value: object) -> Collection[object]:
            return parts(value) if type(value) in (tuple, list, dict) else ()

        for value in values:
            if not isinstance(value, Tensor):
                require_within(value, parts, "what the model stores", may_cycle=True)
                require_within(value, plain_parts, "what the model returns or stores")

    def expect(self, values: Iterable[object]) -> None:
        """Notes the containers that stand more than once in what is to be built, and so are built once."""
        pending, met = list(values), set[int]()
        while pending:
            value = pending.pop()
            if id(value) in met:
                self._shared.add(id(value))
            elif not is_traced(value) and base_of(value) is not None and not self.recorder.is_models(value):
                met.add(id(value))
                pending += (part for table in contents(value) for part in table.values())

    def _call(self, target: object, *args: object, role: Role = Role.OPERATION) -> Step:
        return self.recorder.log.call(target, *args, role=role)

    def build(self, value: Any) -> object:
        recorder, kind = self.recorder, type(value)
        if kind in LITERALS or kind is slice or isinstance(value, Tensor) or is_traced(value):
            return recorder.split(value)[1]
        if id(value) in self._steps:
            return self._steps[id(value)]
        if id(value) in recorder.objects:
            return recorder.objects[id(value)][1]
        if kind is torch.Size:
            return self._call(torch.Size, recorder.split(value)[1])
        if _is_numpy(value):
            return recorder.whole(value) or self._copy_of_array(value)
        if kind in (set, frozenset):
            return self._call(kind, [self.build(member) for member in value])
        if kind is collections.deque:
            return self._call(kind, [self.build(member) for member in value], value.maxlen)
        if kind is weakref.ref:
            return self._call(kind, self._steps.get(id(value())) or self._call(set))  # else a dead one
        if kind is range:
            return self._call(range, value.start, value.stop, value.step)
        base = base_of(value)
        if (step := recorder.whole(value)) is not None:
            return step
        if base is None or (recorder.is_models(value) and not _varies(value)):
            return recorder.constant(value)
        items, attributes = contents(value)
        if kind is tuple:
            return tuple(map(self.build, value))
        if kind is list or (kind is dict and all(type(key) in (str, int) for key in items)):
            parts = {key: self.build(part) for key, part in items.items()}
            literal = parts if kind is dict else list(parts.values())
            is_shared = id(value) in self._shared
            return self._steps.setdefault(id(value), self._call(kind, literal)) if is_shared else literal
        if base is tuple:
            method = "_make" if hasattr(kind, "_make") else "__call__"
            return self._call(method, recorder.constant(kind), tuple(map(self.build, value)))
        made = self._steps[id(value)] = self._call(
            "__new__", recorder.constant(base), recorder.constant(kind)
        )
        self.set_items(made, kind, base, items, {})
        self.set_attributes(made, kind, attributes, {})
        return made

    def _copy_of_array(self, array: Any) -> Step:
        key = (type(array), array.dtype.str, array.shape, array.tobytes())
        return self._call("copy", self.recorder.constant(array.copy(), key))

    def set_items(
        self,
        step: Step,
        kind: type[object],
        base: type[object],
        items: dict[object, object],
        old: dict[object, object],
    ) -> None:
        def run(method: str, *args: object) -> None:
            if getattr(kind, method) is getattr(base, method):
                self._call(getattr(operator, method), step, *args, role=Role.EFFECT)
            else:  # the class's own method has already run, on the example
                self._call(method, self.recorder.constant(base), step, *args, role=Role.EFFECT)

        if base is list:
            run("__setitem__", slice(None), [self.build(part) for part in items.values()])
            return
        kept = [key for key in old if key in items]
        kept = kept if kept == list(items)[: len(kept)] else []
        for key in old:
            if key not in kept:
                run("__delitem__", self.build(key))
        for key, part in items.items():
            if key not in kept or part is not old[key]:
                run("__setitem__", self.build(key), self.build(part))

    def set_attributes(
        self, step: Step, kind: type[object], attributes: dict[str, object], old: dict[str, object]
    ) -> None:
        changed = {
            name: self.build(part) for name, part in attributes.items() if part is not old.get(name, MISSING)
        }
        for name in [
            name for name in changed if isinstance(getattr(kind, name, None), types.MemberDescriptorType)
        ]:
            self._call(
                "__setattr__", self.recorder.constant(object), step, name, changed.pop(name), role=Role.EFFECT
            )
        if changed:
            self._call("update", self._call(vars, step), changed, role=Role.EFFECT)
        for name in old:
            if name not in attributes:
                self._call("__delattr__", self.recorder.constant(object), step, name, role=Role.EFFECT)


def _varies(value: object) -> bool:
    return any(isinstance(part, Tensor) or is_traced(part) for part in parts_of(value))
