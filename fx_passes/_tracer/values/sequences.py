"""Stand-ins for a list, a deque, a tuple or a dict whose length varies. The graph holds the real one."""

import collections
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, TypeGuard, cast

import torch
from torch import Tensor

from fx_passes._runtime.targets import numpy_number
from fx_passes._sandbox.state.objects import items_of
from fx_passes._sandbox.state.structures import LITERALS, base_of, contents, mapped, tuple_like
from fx_passes._sandbox.state.undo_log import CallEffects
from fx_passes._tracer.values.assumptions import describe
from fx_passes._tracer.values.protocol import RecorderProtocol
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.steps import Role, Step
from fx_passes._tracer.values.structures import InputUnpacker
from fx_passes._tracer.values.traced import (
    Traced,
    decline_in_subscript,
    is_number,
    is_traced,
    nested_map,
    plain,
    real_value,
)

_LIST_CHANGES = "append appendleft clear extend extendleft insert pop popleft reverse rotate"
_DICT_CHANGES = "clear move_to_end pop popitem setdefault update"
_DICTS: tuple[type[object], ...] = (
    dict,
    collections.defaultdict,
    collections.OrderedDict,
    collections.Counter,
)
# torch's parser wants a tensor in the list before it calls the function mode. C code that reads this, and
# not our methods, gets another result than the model did, and so the trace fails.
_FILLER: Tensor = torch.empty(0, device="meta")


class Held(Traced):
    """A container whose every use is a step. Its length is pinned only when Python goes through it."""

    value: Any

    def __init__(self, recorder: RecorderProtocol, value: object, step: Step) -> None:
        Traced.__init__(self, recorder, value)
        self.step = step
        step.varies = True
        self._contents: list[object] = self._parts()
        self._watched: list[tuple[object, object]] = []  # items that the model must not change, as they were
        recorder.held[id(value)] = self

    @property  # type: ignore[misc]  # read-only on purpose
    def __class__(self) -> type[Any]:
        return type(self.value)

    def _parts(self) -> list[object]:
        if isinstance(self.value, dict):
            return [part for item in items_of(self.value).items() for part in item]
        return list(self.value) if can_be_traced(self.value) else []

    def argument(self) -> object:
        return self.step

    def require_intact(self) -> None:
        parts, name = self._parts(), describe(self.step)
        if len(self._contents) != len(parts) or any(map(operator.is_not, self._contents, parts)):
            self.recorder.refuse(f"{name} is changed under another name", "Use one name for it.")
        if any(_outline(item) != before for item, before in self._watched):
            self.recorder.refuse(f"an item of {name} is changed in place", "Make a new item instead.")

    def accept_changes(self) -> None:
        self._contents = self._parts()

    def applied(self, function: Callable[..., object], *args: object) -> Any:
        """Records `function(self, *args)`, which gives a value or a new sequence."""
        return self._recorded(function, function, (self, *args), Role.OPERATION, is_new=True)

    def _recorded(
        self,
        target: object,
        function: Callable[..., object],
        args: tuple[object, ...],
        role: Role,
        is_new: bool = False,
        keywords: dict[str, object] | None = None,
    ) -> Any:
        recorder, keywords = self.recorder, keywords or {}
        if recorder.paused or not recorder.is_open():
            return function(*map(real_value, args), **nested_map(keywords, real_value))
        self.require_intact()
        op = "call_method" if isinstance(target, str) else "call_function"
        result, step, _ = recorder.call(op, target, function, args, keywords)
        step.role, step.varies = role, True
        if role is Role.EFFECT:
            items = [
                each
                for each in [*args, *keywords.values()]
                if each is not result and base_of(each) is not None
            ]
            self._watched += [(each, _outline(each)) for each in items]
            self.accept_changes()
        if is_new and target not in (min, max) and type(result) in (list, tuple, range, dict):
            return held_for(recorder, result, step)
        if result is None and role is Role.EFFECT and target not in ("pop", "setdefault", operator.getitem):
            return None
        item = element(recorder, result, step)
        self._watched += [(item, _outline(item))] if base_of(item) is not None else []
        return item

    def _changed(self, name: str, /, *args: Any, **kwargs: object) -> object:
        if name.startswith("extend") and not is_traced(args[0]):
            args = (list(args[0]),)
        return self._recorded(
            name, getattr(type(self.value), name), (self, *args), Role.EFFECT, keywords=kwargs
        )

    def __len__(self) -> int:
        if self.recorder.paused or not self.recorder.is_open():
            return len(self.value)
        decline_in_subscript(sys._getframe(1))
        return stand_in(self.recorder, len(self.value), self.recorder.log.call(len, self.step))

    def __bool__(self) -> bool:
        return bool(self.__len__() > 0)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._recorded(operator.setitem, operator.setitem, (self, key, value), Role.EFFECT)

    def __delitem__(self, key: Any) -> None:
        self._recorded(operator.delitem, operator.delitem, (self, key), Role.EFFECT)

    def _as_plain(self, name: str, *args: object, **kwargs: object) -> object:
        return getattr(self.pinned(), name)(*args, **kwargs)


class TracedSequence(Held):
    def pinned(self) -> object:
        items = [*iter(self)]
        if type(self.value) is range:
            return range(*(operator.index(self.applied(getattr, name)) for name in ("start", "stop", "step")))
        return type(self.value)(items)

    def __getitem__(self, index: Any) -> Any:
        return self._recorded(
            operator.getitem, operator.getitem, (self, index), Role.OPERATION, is_new=type(index) is slice
        )

    def __iter__(self) -> Iterator[object]:
        self.recorder.wants_twin_of(sum, list, tuple, sorted, min, max)
        position = 0
        while position < (len(self.value) if position else operator.index(self.__len__())):
            yield self[position]
            position += 1

    def __reversed__(self) -> Iterator[object]:
        return reversed([*iter(self)])

    def __contains__(self, item: object) -> bool:
        return bool(self.applied(operator.contains, item)) if is_number(item) else item in [*iter(self)]

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        """Follows a statistic such as `numpy.mean(self.returns)`."""
        name, real = function.__name__, nested_map((args, kwargs), real_value)
        is_numpys = vars(sys.modules["numpy"]).get(name) is function and "out" not in kwargs
        if is_numpys and all(map(is_number, self.value)) and is_number(function(*real[0], **real[1])):
            arguments = (name, args, kwargs)
            return self._recorded(
                numpy_number, lambda _, a, k: function(*real[0], **real[1]), arguments, Role.OPERATION
            )
        return function(*nested_map(args, plain), **nested_map(kwargs, plain))

    def __add__(self, other: object) -> Any:
        return self.applied(operator.add, other)

    def __radd__(self, other: object) -> Any:
        return self._recorded(operator.add, operator.add, (other, self), Role.OPERATION, is_new=True)


class TracedTuple(TracedSequence, tuple[object, ...]):
    """It also stands for a range."""

    def __new__(cls, *arguments: object) -> "TracedTuple":
        made: TracedTuple = tuple.__new__(cast(Any, cls), (_FILLER,))
        return made


class TracedList(TracedSequence, list[object]):
    """It also stands for a deque."""

    __hash__: ClassVar[None] = None  # type: ignore[assignment]  # as for the real one

    def __init__(self, recorder: RecorderProtocol, value: object, step: Step) -> None:
        super().__init__(recorder, value, step)
        list.append(self, _FILLER)

    @property
    def maxlen(self) -> object:
        return self.applied(getattr, "maxlen")

    def copy(self) -> Any:
        return self.applied(list)

    def __iadd__(self, other: object) -> "TracedList":
        self._changed("extend", other)
        return self

    def _refused(self, name: str, *args: object, **kwargs: object) -> None:
        problem = f"a graph cannot {name} {describe(self.step)}, whose length varies"
        self.recorder.refuse(problem, "Use a tensor.")


class _Mapping(Held):
    """The methods of `TracedDict`."""

    def pinned(self) -> object:
        return dict(self.items())

    def __getitem__(self, key: object) -> object:
        role = Role.OPERATION if type(self.value) is dict else Role.EFFECT  # a default may be added
        return self._recorded(operator.getitem, operator.getitem, (self, key), role)

    def get(self, *args: object) -> Any:
        return self._recorded("get", dict.get, (self, *args), Role.OPERATION)

    def __contains__(self, key: object) -> bool:
        return bool(self.applied(operator.contains, key))

    def __iter__(self) -> Iterator[object]:
        keys: Iterable[object] = self.keys()
        return iter(keys)

    def keys(self) -> Any:
        return self.applied(list)

    def values(self) -> Any:
        return self._listed("values")

    def items(self) -> Any:
        return self._listed("items")

    def _listed(self, view: str) -> object:
        recorder, found = self.recorder, list(getattr(self.value, view)())
        if recorder.paused or not recorder.is_open():
            return found
        return sequence_for(recorder, found, recorder.log.call(list, recorder.log.call(view, self.step)))


class TracedDict(_Mapping, dict[object, object]):
    __hash__: ClassVar[None] = None  # type: ignore[assignment]  # as for the real one


for _kind, _names in ((TracedList, _LIST_CHANGES), (TracedDict, _DICT_CHANGES)):
    for _name in _names.split():
        setattr(_kind, _name, functools.partialmethod(Held._changed, _name))
for _name in ("sort", "remove", "__imul__"):
    setattr(TracedList, _name, functools.partialmethod(TracedList._refused, _name))
for _name in ("count", "index", "__mul__", "__rmul__", "__lt__", "__le__", "__gt__", "__ge__"):
    setattr(TracedSequence, _name, functools.partialmethod(Held._as_plain, _name))
for _name in ("__eq__", "__ne__"):
    setattr(Held, _name, functools.partialmethod(Held._as_plain, _name))
for _name in ("copy", "__or__", "__ror__", "__reversed__"):
    setattr(TracedDict, _name, functools.partialmethod(Held._as_plain, _name))


def sequence_for(recorder: RecorderProtocol, value: object, step: Step) -> TracedSequence:
    return (TracedTuple if isinstance(value, (tuple, range)) else TracedList)(recorder, value, step)


def can_be_traced(value: object) -> TypeGuard[list[object] | collections.deque[object]]:
    return type(value) is list or type(value) is collections.deque


def can_be_held(value: object) -> bool:
    return can_be_traced(value) or type(value) in _DICTS


def held_for(recorder: RecorderProtocol, value: object, step: Step) -> Held:
    return TracedDict(recorder, value, step) if type(value) in _DICTS else sequence_for(recorder, value, step)


def element(recorder: RecorderProtocol, value: object, step: Step) -> object:
    """What the model gets for an item of a container. On another call that may be of another kind."""
    assumptions, log = recorder.assumptions, recorder.log
    if isinstance(value, Tensor):
        assumptions.has_type(step, "tensor")
        return recorder.adopt_tensor(value, step, CallEffects())
    if type(value) is int or type(value) is float:
        assumptions.require(log.lookup(hasattr, step, "as_integer_ratio"), f"{describe(step)} is a number")
        step.is_typed = False
    elif is_number(value):
        assumptions.has_class(step, type(value))
    elif isinstance(value, tuple):
        assumptions.has_class(step, type(value))
        assumptions.equal(log.lookup(len, step), len(value))
        return tuple_like(
            value, [element(recorder, part, log.item(step, at)) for at, part in enumerate(value)]
        )
    elif can_be_traced(value):
        assumptions.has_class(step, type(value))
        return sequence_for(recorder, value, step)
    elif base_of(value) is not None:
        copy = mapped(value, real_value, {})
        return InputUnpacker(recorder, CallEffects()).adopt(copy, step)
    elif type(value) not in LITERALS:
        problem = f"{describe(step)} is a {type(value).__name__} in a container whose length varies"
        recorder.refuse(problem, "Keep tensors and numbers in it.")
        return value
    return stand_in(recorder, value, step)


def _outline(value: object) -> object:
    """Equal for two readings of a structure if nothing in it has been replaced."""
    if base_of(value) is None:
        return id(value)
    return [[(key, _outline(part)) for key, part in table.items()] for table in contents(value)]
