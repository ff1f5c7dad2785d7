"""Records the draws from `random` and `numpy.random`, and from a model's own generators of theirs."""

import functools
import operator
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from torch import Tensor, nn

from fx_passes._runtime.targets import numpy_number
from fx_passes._sandbox.code.diagnostics import DRAW_WITH_TORCH
from fx_passes._sandbox.state.randomness import is_generator
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.assumptions import describe
from fx_passes._tracer.values.protocol import RecorderProtocol
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.sequences import can_be_held, element, held_for, sequence_for
from fx_passes._tracer.values.steps import Role, Step
from fx_passes._tracer.values.traced import (
    Traced,
    decline_in_subscript,
    is_number,
    is_traced,
    nested_map,
    real_value,
)

Draw = Callable[..., tuple[Any, Step]]  # records one, given its arguments
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")


def drawn(
    recorder: Recorder,
    draw: Draw,
    name: str,
    is_numpys: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, object],
) -> object:
    """What the model gets from the function or method `name`."""
    first = args[0] if args and not is_traced(args[0]) else None
    if name == "choice" and not is_numpys and _holds_objects(first):
        index = drawn(recorder, draw, name, False, (range(len(args[0])),), {})
        return args[0][operator.index(index)]  # type: ignore[arg-type]  # it stands for an int
    if name == "shuffle" and type(first) is list and not _holds_objects(first):
        shuffled = recorder.log.call(list, recorder.split(first)[1])
        copy = sequence_for(recorder, list(recorder.split(first)[0]), shuffled)
        draw(copy)
        copy.accept_changes()
        first[:] = [copy[position] for position in range(len(first))]
        return None
    if (name == "shuffle" and first is not None) or "out" in kwargs:
        recorder.refuse(f"{name}() changes an object that the graph does not hold", DRAW_WITH_TORCH)
    result, step = draw(*args, **kwargs)
    if name == "shuffle" and id(recorder.split(args[0])[0]) in recorder.held:
        args[0].accept_changes()
    if options := _options(name, is_numpys, args, kwargs):
        recorder.options[step] = options
    return (
        element(recorder, result, step)
        if name == "choice" and not is_numpys
        else _result(recorder, result, step)
    )


def may_be_odds(recorder: Recorder) -> bool:
    """Whether the model may take a tensor to NumPy in order to draw by it, as in `choice(n, p=odds)`."""
    return recorder.follows_state and "choice" in recorder.info.usage.names


def as_array(recorder: Recorder, method: Callable[..., object], *args: object, **kwargs: object) -> object:
    result, step, _ = recorder.call("call_method", "numpy", method, args, kwargs)
    step.role = Role.EFFECT  # the two share their memory
    return TracedArray(recorder, result, step)


def can_be_drawn_from(value: object) -> bool:
    return is_generator(value) and hasattr(value, "random") and not isinstance(value, random.SystemRandom)


def is_numeric_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None) and value.dtype.kind in "biuf"


def stand_in_for_object(recorder: RecorderProtocol, value: object, step: Step) -> object:
    """For a container, an array or a generator of the model's that the graph holds."""
    if can_be_held(value):
        return held_for(recorder, value, step)
    return (TracedArray if is_numeric_array(value) else TracedGenerator)(
        cast(Recorder, recorder), value, step
    )


def _holds_objects(value: object) -> bool:
    if not isinstance(value, (Sequence, nn.ModuleList)):
        return False
    return not all(is_number(item) or isinstance(item, Tensor) for item in value)


def _options(name: str, is_numpys: bool, args: tuple[Any, ...], kwargs: dict[str, object]) -> Sequence[int]:
    """The integers that a draw may give, where its arguments say so."""
    are_ints = bool(args) and len(args) <= 2 and all(type(arg) is int for arg in args)
    if name == "choice" and args and not is_traced(args[0]) and kwargs.keys() <= {"p"}:
        items = range(args[0]) if type(args[0]) is int else args[0]
        return items if type(items) is range or all(type(item) is int for item in items) else ()
    if name in ("randint", "randrange", "integers") and are_ints and not kwargs:
        return range(args[0], args[1] + 1) if name == "randint" and not is_numpys else range(*args)
    return ()


def recorded_draw(
    recorder: Recorder, target: object, function: Callable[..., object], *args: object, **kwargs: object
) -> tuple[Any, Step]:
    """Records a call, of a function or of the method that `target` names, whose result varies."""
    op = "call_method" if isinstance(target, str) else "call_function"
    with recorder.drawing():
        result, step, _ = recorder.call(op, target, function, args, kwargs)
    step.role, step.varies = Role.EFFECT, True
    recorder.draws.add(step)
    return result, step


def _result(recorder: Recorder, value: Any, step: Step) -> Any:
    if isinstance(value, Tensor):
        return element(recorder, value, step)
    if is_number(value) and not hasattr(value, "__len__"):
        return stand_in(recorder, value, step)
    if type(value).__name__ == "ndarray":
        return TracedArray(recorder, value, step)
    if isinstance(value, list):
        return sequence_for(recorder, value, step)
    if value is not None:
        recorder.assumptions.equal(step, value)
    return value


class _TracedObject(Traced):
    """An object that the graph holds, and whose methods it calls."""

    value: Any
    recorder: Recorder

    def __init__(self, recorder: Recorder, value: object, step: Step) -> None:
        super().__init__(recorder, value)
        self.step = step

    @property  # type: ignore[misc]  # read-only on purpose
    def __class__(self) -> type[Any]:
        return type(self.value)

    def _is_recorded(self) -> bool:
        return self.recorder.is_open() and not self.recorder.paused

    def argument(self) -> object:
        return self.step

    def pinned(self) -> object:
        if self._is_recorded():
            self.recorder.refuse(f"{describe(self.step)} would be drawn once and for all", DRAW_WITH_TORCH)
        return self.value


class TracedGenerator(_TracedObject):
    """The stand-in for a `random.Random`, or for a generator of NumPy's."""

    def __getattr__(self, name: str) -> object:
        method = getattr(self.value, name)
        if not self._is_recorded() or not callable(method) or name.startswith(("_", "get", "spawn")):
            return getattr(self.pinned(), name)
        draw = functools.partial(recorded_draw, self.recorder, name, lambda _, *a, **k: method(*a, **k), self)
        is_numpys = not isinstance(self.value, random.Random)
        return lambda *args, **kwargs: drawn(self.recorder, draw, name, is_numpys, args, kwargs)


class TracedArray(_TracedObject):
    """The stand-in for an array that NumPy has drawn or that calls change, and for what comes of it."""

    __array_priority__ = 2000  # above a tensor's

    def _applied(
        self, target: object, function: Callable[..., object], *args: object, **kwargs: object
    ) -> Any:
        if not self._is_recorded():
            return function(*nested_map(args, real_value), **nested_map(kwargs, real_value))
        op = "call_method" if isinstance(target, str) else "call_function"
        result, step, _ = self.recorder.call(op, target, function, args, kwargs)
        step.role = Role.EFFECT  # it may write to the array
        return _result(self.recorder, result, step)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(getattr(self.value, name)):
            return functools.partial(self._applied, name, getattr(type(self.value), name), self)
        return self._applied(getattr, getattr, self, name)

    def _as_number(self, kind: Callable[[Any], object]) -> object:
        return kind(self._applied(kind, kind, self))

    def __len__(self) -> int:
        decline_in_subscript(sys._getframe(1))
        length: int = self._applied(len, len, self)
        return length

    def __iter__(self) -> Iterator[object]:
        return (self._applied(operator.getitem, operator.getitem, self, at) for at in range(self.__len__()))

    def __array_function__(
        self, function: Any, types: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        name = function.__name__
        if vars(sys.modules["numpy"]).get(name) is not function or "out" in kwargs:
            self.pinned()
        return self._applied(numpy_number, lambda _, a, k: function(*a, **k), name, tuple(args), kwargs)

    def __array_ufunc__(self, ufunc: object, method: str, *inputs: object, **options: object) -> object:
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return self.__array_function__(function, (), inputs, options)


def _operator(function: Callable[..., object], reflected: bool = False) -> Callable[..., object]:
    def method(self: TracedArray, *others: object) -> object:
        return self._applied(function, function, *((*others, self) if reflected else (self, *others)))

    return method


for _name in _OPERATORS:
    setattr(TracedArray, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
    setattr(TracedArray, f"__i{_name}__", _operator(getattr(operator, f"__i{_name}__")))
for _name in (*_OPERATORS, "neg", "invert", "abs", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem"):
    setattr(TracedArray, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _kind in (int, float, bool):
    setattr(TracedArray, f"__{_kind.__name__}__", functools.partialmethod(TracedArray._as_number, _kind))
