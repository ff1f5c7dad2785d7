"""Stand-ins for sizes and other Python numbers: they record arithmetic, and turn decisions into guards.

They derive from torch's symbolic numbers, which every torch function accepts, and not from `int`,
whose value `range` and the like would read without telling us.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.fx.node import Argument, map_aggregate

from fx_passes._runtime.targets import numpy_number
from fx_passes._sandbox.code.bytecode import asks_is_true
from fx_passes._sandbox.code.sites import calling_frame
from fx_passes._torch_private.execution import SymNodeOf
from fx_passes._tracer.values.assumptions import MIRRORED, Comparison
from fx_passes._tracer.values.events import Event
from fx_passes._tracer.values.protocol import Integers, RecorderProtocol
from fx_passes._tracer.values.steps import Role, Step
from fx_passes._tracer.values.traced import (
    Traced,
    is_number,
    is_traced,
    nested_map,
    nested_parts,
    plain,
    python_number,
    real_value,
)

# To the checkers, as to `isinstance`, a stand-in is of the type that it stands for.
_Value = TypeVar("_Value")

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor")
_UNARY: tuple[Callable[..., object], ...] = (
    operator.neg,
    operator.pos,
    abs,
    operator.invert,
    math.floor,
    math.ceil,
    math.trunc,
)
_NUMPY_OPERATORS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow"}
_IDENTITIES: dict[object, type[object]] = {
    float: float,
    **dict.fromkeys((int, math.trunc, math.floor, math.ceil), int),
}
_BOUNDS: dict[str, tuple[Callable[..., object], ...]] = {
    "clip": (max, min),
    "minimum": (min,),
    "maximum": (max,),
}
_NUMPY_MATH = ("sqrt", "log", "log2", "log10", "exp", "sin", "cos", "tanh", "ceil", "floor")
# The type of what these give does not depend on that of their operands.
_CONVERSIONS: frozenset[object] = frozenset(
    {*_IDENTITIES, *MIRRORED, operator.not_, math.sqrt, math.exp, math.log}
)


class Scalar(Traced):
    """The stand-in for an int, a float or a bool, or one of NumPy's."""

    value: float

    def __init__(self, recorder: RecorderProtocol, value: object, step: Step | Callable[[], Step]) -> None:
        Traced.__init__(self, recorder, value)
        self._step = step  # a function, if using the value needs an assumption first

    @property
    def step(self) -> Step:
        source = self._step
        step = self._step = source if isinstance(source, Step) else source()
        return step

    @property  # type: ignore[misc]  # read-only on purpose
    def __class__(self) -> type[Any]:
        """So that `isinstance(size, int)` holds, as it does eagerly."""
        if not self.is_typed:
            self.recorder.class_was_read(self, sys._getframe(1))
        return type(self.value)

    @property
    def is_typed(self) -> bool:
        return not isinstance(self._step, Step) or self._step.is_typed

    @property
    def node(self) -> SymNodeOf:
        return SymNodeOf(self.value, self.pinned)

    def argument(self) -> object:
        known = self.recorder.assumptions.known
        if self._step in known or not self.recorder.is_open():
            return self.value
        return known.get(self.step, self.step)

    def pinned(self) -> float:
        step = self.argument()
        return self.recorder.pin(step, self.value) if isinstance(step, Step) else self.value

    def __bool__(self) -> bool:
        return bool(compute(operator.ne, self, 0))

    def __int__(self) -> int:
        return operator.index(compute(math.trunc, self)) if type(self) is TracedFloat else int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __complex__(self) -> complex:
        return complex(self.pinned())

    def __round__(self, digits: object = None) -> object:
        return compute(round, self) if digits is None else compute(round, self, digits)

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.pinned(), name)

    def __divmod__(self, other: object) -> tuple[object, object]:
        return compute(operator.floordiv, self, other), compute(operator.mod, self, other)

    def __rdivmod__(self, other: object) -> tuple[object, object]:
        return compute(operator.floordiv, other, self), compute(operator.mod, other, self)

    def __sym_float__(self) -> object:
        return compute(float, self)

    def is_integer(self) -> object:
        return compute(operator.eq, compute(operator.mod, self, 1), 0)

    def __array_ufunc__(
        self, ufunc: Callable[..., object], method: str, *inputs: object, **options: object
    ) -> object:
        name = getattr(ufunc, "__name__", "")
        self.recorder.notify(Event.SIZE_AS_INT, self.argument())
        if method == "__call__" and not options and all(map(is_number, inputs)):
            is_defined = self.value > 0 or not name.startswith(("sqrt", "log"))  # or else only math raises
            if name in _NUMPY_MATH and is_defined:
                return compute(float, compute(getattr(math, name), self))
            if name in _NUMPY_OPERATORS:
                return getattr(operator, _NUMPY_OPERATORS[name])(*map(python_number, inputs))
        if method == "__call__" and (result := through_numpy(ufunc, inputs, options)) is not None:
            return result
        return getattr(ufunc, method)(*map(plain, inputs), **options)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        result = through_numpy(function, args, kwargs)
        return function(*nested_map(args, plain), **nested_map(kwargs, plain)) if result is None else result


class TracedInt(Scalar, torch.SymInt):
    def __index__(self) -> int:
        return int(self.pinned())


class TracedFloat(Scalar, torch.SymFloat):
    pass


class TracedBool(Scalar, torch.SymBool):
    """A condition. It becomes an assumption only when Python asks for its truth."""

    integers: Integers | None = None

    def argument(self) -> object:
        self.recorder.unused.pop(id(self), None)
        return super().argument()

    def pinned(self) -> bool:
        step = self.argument()
        outcome = bool(self.value)
        return self.recorder.decide(step, outcome, self.integers) if isinstance(step, Step) else outcome

    def __bool__(self) -> bool:
        return self.pinned()

    def __index__(self) -> int:
        return int(self.pinned())

    def __sym_not__(self) -> torch.SymBool:
        return cast(torch.SymBool, compute(operator.not_, self))

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: object = (), kwargs: object = None
    ) -> object:
        """Having this lets a condition through torch's argument parser where only `bool` would pass."""
        given: Any = map_aggregate(cast(Argument, (args, kwargs or {})), plain)
        return func(*given[0], **given[1])


def stand_in(
    recorder: RecorderProtocol, value: _Value, step: Step, integers: Integers | None = None
) -> _Value:
    """What the model gets in place of a number that `step` computes."""
    if step in recorder.assumptions.known:
        return value
    kind = type(python_number(value))
    if kind is int or kind is float:
        return cast(_Value, (TracedInt if kind is int else TracedFloat)(recorder, value, step))
    if kind is not bool:
        recorder.assumptions.equal(step, value)
        return value
    condition = TracedBool(recorder, value, step)
    condition.integers = integers
    if recorder.strategy.uses_real_bools or recorder.needs_real_bools or asks_is_true(calling_frame().f_code):
        return cast(_Value, condition.pinned())
    recorder.unused[id(condition)] = (condition.pinned, recorder.log.site())
    return cast(_Value, condition)


def compute(function: Callable[..., _Value], *operands: object) -> _Value:
    """Applies a function of numbers, and records it if it depends on a traced one."""
    operands = tuple(map(python_number, operands))
    values = list(map(real_value, operands))
    try:
        result = function(*values)
    except Exception:  # whether it raises depends on the values, and the model may catch it
        for operand in filter(is_traced, operands):
            operand.pinned()
        raise
    arguments = [x.argument() if is_traced(x) else _literal(x) for x in operands]
    steps = [argument for argument in arguments if isinstance(argument, Step)]
    if not steps:
        return result
    recorder = next(
        x.recorder for x, arg in zip(operands, arguments, strict=True) if is_traced(x) and arg is steps[0]
    )
    is_typed = all(step.is_typed for step in steps)
    if is_typed and type(values[0]) is _IDENTITIES.get(function) and len(values) == 1:
        return cast(_Value, operands[0])
    integers = None
    if is_typed and function in MIRRORED and all(type(value) is int for value in values):
        left, right = arguments
        if not isinstance(left, Step):
            return cast(_Value, compute(MIRRORED[function], *operands[::-1]))
        integers = (cast(Comparison, function), left, right)
        if recorder.assumptions.implied(*integers) is not None:
            return result
    step = recorder.log.lookup(function, *arguments)
    step.is_typed = function in _CONVERSIONS or (is_typed and not _chooses_type(function, values, arguments))
    return stand_in(recorder, result, step, integers)


def through_numpy(
    function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """Records a call that makes a number of traced ones, as a schedule does. None if this is no such call."""
    name, numpy, parts = getattr(function, "__name__", ""), sys.modules["numpy"], nested_parts((args, kwargs))
    traced = [part for part in parts if isinstance(part, Scalar)]
    is_numpys = vars(numpy).get(name) is function
    if not is_numpys or not traced or not all(map(_is_numeric, parts)):
        return None
    recorder = traced[0].recorder
    values, keywords = nested_map((args, kwargs), real_value)
    if not recorder.is_open() or "out" in kwargs or isinstance(next(iter(args), None), numpy.ndarray):
        return None  # it may write to an array
    result = function(*values, **keywords)
    is_bound = name in _BOUNDS and not kwargs and all(map(is_number, args))
    if is_bound and type(result) in (numpy.float64, numpy.int64):  # in terms that TorchScript can compile
        bounded = args[0]
        for choose, bound in zip(_BOUNDS[name], args[1:], strict=True):
            bounded = compute(choose, bounded, bound)
        if type(result) is numpy.float64:
            return compute(float, bounded)
        for number in traced:
            recorder.assume_class(number)
        return bounded
    if not isinstance(result, (float, numpy.floating)):  # an integer is mostly a size
        return None
    step = recorder.log.lookup(numpy_number, name, *nested_map((args, kwargs), _as_argument))
    return stand_in(recorder, result, step)


def _is_numeric(value: object) -> bool:
    """Whether a graph can write it as a literal that NumPy takes for the same."""
    if type(value).__module__ == "numpy":
        return str(getattr(value, "dtype", "")) in ("float64", "int64") and not callable(value)
    return value is None or isinstance(value, Scalar) or type(value) in (bool, int, float)


def _as_argument(value: Any) -> object:
    return value.argument() if is_traced(value) else value.tolist() if hasattr(value, "tolist") else value


def _chooses_type(function: Callable[..., object], values: list[object], arguments: list[object]) -> bool:
    """Whether the type of the result depends on the operands' values, as that of `2 ** n` does."""
    if function in (min, max):
        return len({type(value) for value in values}) > 1
    return function is pow and isinstance(arguments[1], Step) and all(type(value) is int for value in values)


def _literal(number: Any) -> object:
    """An IntEnum or another subclass of a number, as the number."""
    return next((kind(number) for kind in (bool, int, float) if isinstance(number, kind)), number)


def _repeated(items: list[object], count: Scalar) -> object:
    """The stand-in for `[None] * size`, which a loop may go on to fill. None to pin the size."""
    recorder, step = count.recorder, count.argument()
    if not recorder.follows_paths or not isinstance(step, Step) or recorder.assumptions.is_of_ranks(step):
        return None
    real, arguments = recorder.split(items)
    result = recorder.log.call(operator.mul, arguments, step, role=Role.LOOKUP)
    return recorder.varying_sequence(real * count.value, result)


def _binary(function: Callable[..., object], reflected: bool = False) -> Callable[[Scalar, object], object]:
    def method(self: Scalar, other: object) -> object:
        if is_number(other):
            return compute(function, *((other, self) if reflected else (self, other)))
        if (
            function is operator.mul
            and type(other) is list
            and (repeated := _repeated(other, self)) is not None
        ):
            return repeated
        if isinstance(other, torch.Tensor) or other is None or isinstance(other, (str, tuple, list)):
            return NotImplemented  # a tensor records the operation, and a sequence asks for the index
        return function(*((other, self.pinned()) if reflected else (self.pinned(), other)))

    return method


def _unary(function: Callable[..., object]) -> Callable[[Scalar], object]:
    return lambda self: compute(function, self)


# The builtin `pow`, because FX prints `operator.pow(-1, n)` as `-1 ** n`.
for _name, _function in {
    "pow": pow,
    **{name: getattr(operator, f"__{name}__") for name in _ARITHMETIC},
}.items():
    setattr(Scalar, f"__{_name}__", _binary(_function))
    setattr(Scalar, f"__r{_name}__", _binary(_function, reflected=True))
for _name in _COMPARISONS:
    setattr(Scalar, f"__{_name}__", _binary(getattr(operator, _name)))
for _function in _UNARY:
    setattr(Scalar, f"__{_function.__name__}__", _unary(_function))
