"""Stand-ins for a list, a deque or a tuple whose length varies. The graph holds the real one."""

import collections
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fx_passes._sandbox.state.structures import LITERALS, base_of, contents, tuple_like
from fx_passes._sandbox.state.undo_log import CallEffects
from fx_passes._tracer.values.assumptions import describe
from fx_passes._tracer.values.protocol import RecorderProtocol
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.steps import Role, Step
from fx_passes._tracer.values.traced import Traced, is_number, is_traced

_CHANGES = (
    "append appendleft clear extend extendleft insert pop popleft reverse rotate __setitem__ __delitem__"
)
# torch's parser wants a tensor in the list before it calls the function mode. C code that reads this, and
# not our methods, gets another result than the model did, and so the trace fails.
_FILLER: Tensor = torch.empty(0, device="meta")


class TracedSequence(Traced):
    """Its length is a traced size, which is pinned only when Python goes through it."""

    value: Any

    def __init__(self, recorder: RecorderProtocol, value: object, step: Step) -> None:
        Traced.__init__(self, recorder, value)
        self.step = step
        self._contents: list[object] = list(self.value)
        self._added: list[tuple[object, object]] = []  # what the model may go on to change, and how it was
        recorder.held[id(value)] = self

    @property  # type: ignore[misc]  # read-only on purpose
    def __class__(self) -> type[Any]:
        return type(self.value)

    def argument(self) -> object:
        return self.step

    def pinned(self) -> object:
        return type(self.value)(list(self))

    def require_intact(self) -> None:
        if len(self._contents) != len(self.value) or any(map(operator.is_not, self._contents, self.value)):
            self.recorder.refuse(
                f"{describe(self.step)} is changed under another name", "Use one name for it."
            )
        if any(_outline(item) != before for item, before in self._added):
            self.recorder.refuse(
                f"an item is changed after it went into {describe(self.step)}", "Finish it first."
            )

    def accept_changes(self) -> None:
        self._contents = list(self.value)

    def applied(self, function: Callable[..., object], *args: object, role: Role = Role.OPERATION) -> Any:
        """Records `function(self, *args)`."""
        return self._recorded(function, function, (self, *args), role)

    def _recorded(
        self, target: object, function: Callable[..., object], args: tuple[object, ...], role: Role
    ) -> Any:
        recorder = self.recorder
        if recorder.paused or not recorder.is_open():
            return function(*(each.value if is_traced(each) else each for each in args))
        self.require_intact()
        op = "call_method" if isinstance(target, str) else "call_function"
        result, step, _ = recorder.call(op, target, function, args, {})
        step.role, step.varies = role, True
        if role is Role.EFFECT:
            self._added += [(each, _outline(each)) for each in args if type(each) is not list]
            self.accept_changes()
        is_sequence = isinstance(result, (list, tuple)) and (
            target is not operator.getitem or type(args[1]) is slice
        )
        if is_sequence and not isinstance(target, str):
            return sequence_for(recorder, result, step)
        return None if result is None and role is Role.EFFECT else element(recorder, result, step)

    def _changed(self, name: str, *args: object) -> object:
        if name.startswith("extend") and not is_traced(args[0]):
            args = (list(args[0]),)  # type: ignore[call-overload]  # a wrong argument raises as it should
        return self._recorded(name, getattr(type(self.value), name), (self, *args), Role.EFFECT)

    def __len__(self) -> int:
        if self.recorder.paused or not self.recorder.is_open():
            return len(self.value)
        step = self.recorder.log.call(len, self.step)
        step.varies = True
        return stand_in(self.recorder, len(self.value), step)

    def __bool__(self) -> bool:
        return bool(self.__len__() > 0)

    def __getitem__(self, index: Any) -> Any:
        return self.applied(operator.getitem, index)

    def __iter__(self) -> Iterator[object]:
        self.recorder.wants_twin_of(sum, list, tuple, min, max)
        position = 0
        while position < (len(self.value) if position else operator.index(self.__len__())):
            yield self[position]
            position += 1

    def __reversed__(self) -> Iterator[object]:
        return reversed(list(self))

    def __contains__(self, item: object) -> bool:
        return item in list(self)

    def __add__(self, other: object) -> Any:
        return self.applied(operator.add, other)

    def __radd__(self, other: object) -> Any:
        return self._recorded(operator.add, operator.add, (other, self), Role.OPERATION)

    def _as_plain(self, name: str, *args: object, **kwargs: object) -> object:
        return getattr(self.pinned(), name)(*args, **kwargs)


class TracedTuple(TracedSequence, tuple[object, ...]):
    def __new__(cls, *arguments: object) -> "TracedTuple":
        return tuple.__new__(cls, (_FILLER,))


class TracedList(TracedSequence, list[object]):
    """It also stands for a deque."""

    def __init__(self, recorder: RecorderProtocol, value: object, step: Step) -> None:
        super().__init__(recorder, value, step)
        list.append(self, _FILLER)

    @property
    def maxlen(self) -> object:
        return self.applied(getattr, "maxlen")

    def __iadd__(self, other: object) -> "TracedList":  # type: ignore[misc]  # `__add__` takes a tuple too
        self._changed("extend", other)
        return self

    def _refused(self, name: str, *args: object, **kwargs: object) -> None:
        self.recorder.refuse(
            f"a graph cannot {name} {describe(self.step)}, whose length varies", "Use a tensor."
        )


for _name in _CHANGES.split():
    setattr(TracedList, _name, functools.partialmethod(TracedSequence._changed, _name))
for _name in ("sort", "remove", "__imul__"):
    setattr(TracedList, _name, functools.partialmethod(TracedList._refused, _name))
for _name in (
    "count",
    "index",
    "__mul__",
    "__rmul__",
    *(f"__{n}__" for n in ("eq", "ne", "lt", "le", "gt", "ge")),
):
    setattr(TracedSequence, _name, functools.partialmethod(TracedSequence._as_plain, _name))
TracedList.copy = functools.partialmethod(TracedSequence.applied, list)  # type: ignore[method-assign,assignment]


def sequence_for(recorder: RecorderProtocol, value: object, step: Step) -> TracedSequence:
    return (TracedTuple if isinstance(value, tuple) else TracedList)(recorder, value, step)


def can_be_traced(value: object) -> bool:
    return type(value) is list or type(value) is collections.deque


def element(recorder: RecorderProtocol, value: object, step: Step) -> object:
    """What the model gets for an item of a sequence. On another call that may be of another kind."""
    assumptions = recorder.assumptions
    if isinstance(value, Tensor):
        assumptions.has_type(step, "tensor")
        return recorder.adopt_tensor(value, step, CallEffects())
    if type(value) is bool:
        assumptions.has_class(step, bool)
    elif is_number(value):
        assumptions.require(
            recorder.log.lookup(hasattr, step, "denominator" if isinstance(value, int) else "hex")
        )
        step.is_typed = False
    elif isinstance(value, tuple):
        assumptions.has_class(step, type(value))
        assumptions.equal(recorder.log.lookup(len, step), len(value))
        return tuple_like(
            value, [element(recorder, part, recorder.log.item(step, at)) for at, part in enumerate(value)]
        )
    elif type(value) not in LITERALS:
        recorder.refuse(
            f"{describe(step)} is a {type(value).__name__} in a list whose length varies", "Use a tuple."
        )
        return value
    return stand_in(recorder, value, step)


def _outline(value: object) -> object:
    """Equal for two readings of a structure if nothing in it has been replaced."""
    if base_of(value) is None:
        return id(value)
    return [[(key, _outline(part)) for key, part in table.items()] for table in contents(value)]
