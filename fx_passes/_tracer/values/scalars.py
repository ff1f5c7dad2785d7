"""Stand-ins for sizes and other Python numbers: they record arithmetic, and turn decisions into guards.

They derive from torch's symbolic numbers, which every torch function accepts, and not from `int`,
whose value `range` and the like would read without telling us.
"""

import collections
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from fx_passes._runtime.targets import numpy_number
from fx_passes._sandbox.bytecode import asks_is_true
from fx_passes._sandbox.objects import StandIn, is_traced
from fx_passes._sandbox.sites import calling_frame, is_report
from fx_passes._torch_private import SymNodeOf
from fx_passes._tracer.values.assumptions import MIRRORED
from fx_passes._tracer.values.events import Event
from fx_passes._tracer.values.protocol import Integers, RecorderProtocol
from fx_passes._tracer.values.steps import Step

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "rshift", "and", "or", "xor")
_UNARY: tuple[Any, ...] = (
    operator.neg,
    operator.pos,
    abs,
    operator.invert,
    math.floor,
    math.ceil,
    math.trunc,
)
_NUMPY_OPERATORS = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv", "power": "pow"}
_IDENTITIES: dict[Any, type[Any]] = {
    float: float,
    **dict.fromkeys((int, math.trunc, math.floor, math.ceil), int),
}
_BOUNDS: dict[str, tuple[Any, ...]] = {"clip": (max, min), "minimum": (min,), "maximum": (max,)}
_NUMPY_MATH = ("sqrt", "log", "log2", "log10", "exp", "sin", "cos", "tanh", "ceil", "floor")
# The type of what these give does not depend on that of their operands.
_CONVERSIONS: frozenset[object] = frozenset(
    {*_IDENTITIES, *MIRRORED, operator.not_, math.sqrt, math.exp, math.log}
)


class Traced(StandIn):
    """A Python value that the graph computes."""

    def __init__(self, recorder: RecorderProtocol, value: Any) -> None:
        StandIn.__init__(self, value)
        self.recorder = recorder

    def argument(self) -> Any:
        """What a step that uses this value takes as its argument."""
        raise NotImplementedError

    def pinned(self) -> Any:
        """The plain value, which from now on is assumed."""
        raise NotImplementedError

    def _shown(self) -> Any:
        return (
            self.value
            if not self.recorder.is_open() or is_report(self.recorder.tape.site())
            else self.pinned()
        )

    def __repr__(self) -> str:
        return repr(self._shown())

    def __format__(self, spec: str) -> str:
        return format(self._shown(), spec)

    def __hash__(self) -> int:
        # einops works around its cache for sizes that cannot be hashed, and so keeps them dynamic.
        if calling_frame().f_globals.get("__name__", "").startswith("einops."):
            raise TypeError("unhashable type: traced size")
        self.recorder.notify(Event.SIZE_AS_KEY, self.argument())
        return hash(self.pinned())

    def __copy__(self) -> "Traced":
        return self

    def __deepcopy__(self, memo: object) -> "Traced":
        return self

    def __reduce_ex__(self, protocol: object) -> Any:
        return type(self.value), (self.pinned(),)

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return sys.modules["numpy"].array(self.pinned(), dtype)


def plain(value: Any) -> Any:
    return value.pinned() if is_traced(value) else value


class Scalar(Traced):
    def __init__(self, recorder: RecorderProtocol, value: Any, step: Step | Callable[[], Step]) -> None:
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

    def argument(self) -> Any:
        known = self.recorder.assumptions.known
        if self._step in known or not self.recorder.is_open():
            return self.value
        return known.get(self.step, self.step)

    def pinned(self) -> Any:
        step = self.argument()
        if isinstance(step, Step):
            self.recorder.pin(step, self.value)
        return self.value

    def __bool__(self) -> bool:
        return bool(compute(operator.ne, self, 0))

    def __int__(self) -> int:
        return int(compute(math.trunc, self).__index__()) if type(self) is TracedFloat else int(self.pinned())

    def __float__(self) -> float:
        return float(self.pinned())

    def __complex__(self) -> complex:
        return complex(self.pinned())

    def __round__(self, digits: Any = None) -> Any:
        return compute(round, self) if digits is None else compute(round, self, digits)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.value, name):
            raise AttributeError(f"{type(self.value).__name__!r} object has no attribute {name!r}")
        return getattr(self.pinned(), name)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return compute(operator.floordiv, self, other), compute(operator.mod, self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return compute(operator.floordiv, other, self), compute(operator.mod, other, self)

    def __sym_float__(self) -> Any:
        return compute(float, self)

    def is_integer(self) -> Any:
        return compute(operator.eq, compute(operator.mod, self, 1), 0)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        self.recorder.notify(Event.SIZE_AS_INT, self.argument())
        if method == "__call__" and not options and all(map(is_number, inputs)):
            is_defined = self.value > 0 or not name.startswith(("sqrt", "log"))  # or else only math raises
            if name in _NUMPY_MATH and is_defined:
                return compute(float, compute(getattr(math, name), self))
            if name in _NUMPY_OPERATORS:
                return getattr(operator, _NUMPY_OPERATORS[name])(*map(_python_number, inputs))
        if method == "__call__" and (result := through_numpy(ufunc, inputs, options)) is not None:
            return result
        return getattr(ufunc, method)(*map(plain, inputs), **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = through_numpy(function, args, kwargs)
        return function(*_mapped(args, plain), **_mapped(kwargs, plain)) if result is None else result


class TracedInt(Scalar, torch.SymInt):
    def __index__(self) -> int:
        return int(self.pinned())


class TracedFloat(Scalar, torch.SymFloat):
    pass


class TracedBool(Scalar, torch.SymBool):
    """A condition. It becomes an assumption only when Python asks for its truth."""

    integers: Integers | None = None

    def argument(self) -> Any:
        self.recorder.unused.pop(id(self), None)
        return super().argument()

    def pinned(self) -> bool:
        step = self.argument()
        if isinstance(step, Step):
            self.recorder.decide(step, self.value, self.integers)
        return bool(self.value)

    def __bool__(self) -> bool:
        return self.pinned()

    def __index__(self) -> int:
        return int(self.pinned())

    def __sym_not__(self) -> Any:
        return compute(operator.not_, self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this lets a condition through torch's argument parser where only `bool` would pass."""
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs or {}), plain)
        return func(*args, **kwargs)


def stand_in(recorder: RecorderProtocol, value: Any, step: Step, integers: Integers | None = None) -> Any:
    """What the model gets in place of a number that `step` computes."""
    if step in recorder.assumptions.known:
        return value
    kind = type(_python_number(value))
    if kind is int or kind is float:
        return (TracedInt if kind is int else TracedFloat)(recorder, value, step)
    if kind is not bool:
        recorder.assumptions.equal(step, value)
        return value
    condition = TracedBool(recorder, value, step)
    condition.integers = integers
    if recorder.strategy.uses_real_bools or asks_is_true(calling_frame().f_code):
        return condition.pinned()
    recorder.unused[id(condition)] = (condition.pinned, recorder.tape.site())
    return condition


def _python_number(value: Any) -> Any:
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0 else value


def is_number(value: object) -> bool:
    return isinstance(_python_number(value), (int, float, complex))


def compute(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies a function of numbers, and records it if it depends on a traced one."""
    operands = tuple(map(_python_number, operands))
    values = [x.value if is_traced(x) else x for x in operands]
    try:
        result = function(*values)
    except Exception:  # whether it raises depends on the values, and the model may catch it
        for operand in filter(is_traced, operands):
            operand.pinned()
        raise
    arguments = [x.argument() if is_traced(x) else _literal(x) for x in operands]
    steps = [
        (x, argument) for x, argument in zip(operands, arguments, strict=True) if isinstance(argument, Step)
    ]
    if not steps:
        return result
    recorder = steps[0][0].recorder
    is_typed = all(step.is_typed for _, step in steps)
    if is_typed and type(values[0]) is _IDENTITIES.get(function) and len(values) == 1:
        return operands[0]
    integers = None
    if is_typed and function in MIRRORED and all(type(value) is int for value in values):
        if not isinstance(arguments[0], Step):
            return compute(MIRRORED[function], *operands[::-1])
        if recorder.assumptions.implied(function, *arguments) is not None:
            return result
        integers = (function, arguments[0], arguments[1])
    step = recorder.tape.lookup(function, *arguments)
    step.is_typed = function in _CONVERSIONS or (is_typed and not _chooses_type(function, values, arguments))
    return stand_in(recorder, result, step, integers)


def through_numpy(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Records a call that makes a number of traced ones, as a schedule does. None if this is no such call."""
    name, numpy, parts = getattr(function, "__name__", ""), sys.modules["numpy"], list[Any]()
    _mapped((args, kwargs), parts.append)
    traced = [part for part in parts if isinstance(part, Scalar)]
    is_numpys = vars(numpy).get(name) is function
    if not is_numpys or not traced or not all(map(_is_numeric, parts)):
        return None
    recorder = traced[0].recorder
    values, keywords = _mapped((args, kwargs), lambda part: part.value if is_traced(part) else part)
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
    step = recorder.tape.lookup(numpy_number, name, *_mapped((args, kwargs), _as_argument))
    return stand_in(recorder, result, step)


def _mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    if type(value) is dict:
        return {key: _mapped(part, function) for key, part in value.items()}
    if type(value) in (tuple, list, collections.deque):
        return (tuple if type(value) is tuple else list)(_mapped(part, function) for part in value)
    return function(value)


def _is_numeric(value: Any) -> bool:
    """Whether a graph can write it as a literal that NumPy takes for the same."""
    if type(value).__module__ == "numpy":
        return str(getattr(value, "dtype", "")) in ("float64", "int64") and not callable(value)
    return value is None or isinstance(value, Scalar) or type(value) in (bool, int, float)


def _as_argument(value: Any) -> Any:
    return value.argument() if is_traced(value) else value.tolist() if hasattr(value, "tolist") else value


def _chooses_type(function: Callable[..., Any], values: list[Any], arguments: list[Any]) -> bool:
    """Whether the type of the result depends on the operands' values, as that of `2 ** n` does."""
    if function in (min, max):
        return len({type(value) for value in values}) > 1
    return function is pow and isinstance(arguments[1], Step) and all(type(value) is int for value in values)


def _literal(number: Any) -> Any:
    """An IntEnum or another subclass of a number, as the number."""
    return next((kind(number) for kind in (bool, int, float) if isinstance(number, kind)), number)


def _binary(function: Callable[..., Any], reflected: bool = False) -> Callable[[Scalar, Any], Any]:
    def method(self: Scalar, other: Any) -> Any:
        if is_number(other):
            return compute(function, *((other, self) if reflected else (self, other)))
        if isinstance(other, torch.Tensor) or other is None or isinstance(other, (str, tuple, list)):
            return NotImplemented  # a tensor records the operation, and a sequence asks for the index
        return function(*((other, self.pinned()) if reflected else (self.pinned(), other)))

    return method


def _unary(function: Callable[..., Any]) -> Callable[[Scalar], Any]:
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
