"""Twins of the builtins that insist on plain numbers. For all but traced values, each is the original."""

import functools
import math
import sys
import types
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from fx_passes._sandbox.code import bytecode
from fx_passes._sandbox.code.sites import calling_frame
from fx_passes._sandbox.runs import thread
from fx_passes._tracer.values.events import Event
from fx_passes._tracer.values.protocol import RecorderProtocol
from fx_passes._tracer.values.scalars import Scalar, TracedInt, compute, through_numpy
from fx_passes._tracer.values.sequences import TracedSequence
from fx_passes._tracer.values.shapes import TracedShape
from fx_passes._tracer.values.steps import Role
from fx_passes._tracer.values.traced import Traced, is_number, is_really, is_traced, nested_parts, real_value


def _recorder() -> RecorderProtocol | None:
    return None if getattr(thread.run, "paused", True) else cast(RecorderProtocol, thread.run)


def _numeric(function: Callable[..., object]) -> Callable[..., object]:
    def twin(*args: Any, **kwargs: Any) -> object:
        if function in (min, max) and len(args) == 1 and is_really(args[0], TracedSequence) and not kwargs:
            return args[0].applied(function)
        if function is math.prod and args and type(args[0]) is TracedShape and not kwargs:
            return args[0].numel()
        listed = args[0] if function in (min, max) and len(args) == 1 else None
        numbers = listed if isinstance(listed, (tuple, list)) else args
        if not kwargs and any(map(is_traced, numbers)) and all(map(is_number, numbers)):
            if function.__module__ == "builtins":  # the stock tracer wraps only `math`
                traced = next(filter(is_traced, numbers))
                traced.recorder.notify(Event.SIZE_AS_INT, traced.argument())
            return numbers[0] if numbers is listed and len(numbers) == 1 else compute(function, *numbers)
        if (
            function in (int, float)
            and len(args) == 1
            and isinstance(args[0], Tensor)
            and (recorder := _recorder())
        ):
            return recorder.converted(function, args[0])
        return function(*args, **kwargs)

    return twin


def _taking_all(function: Callable[..., object]) -> Callable[..., object]:
    def twin(*args: object, **kwargs: object) -> object:
        if args and is_really(sequence := args[0], TracedSequence) and not kwargs:
            if function is sum:
                sequence.recorder.may_be_empty()
            return sequence.applied(function, *args[1:])
        return function(*args, **kwargs)

    return twin


class _Positions(Traced):
    """A range, or NumPy's, that is an index. For a tensor that is as good as `torch.arange`."""

    def __init__(self, function: Callable[..., object], size: Scalar) -> None:
        super().__init__(size.recorder, function(size.value))
        self._size = size

    def argument(self) -> object:
        return self.recorder.log.call(torch.arange, self._size.argument())

    def pinned(self) -> object:
        self._size.pinned()
        return self.value


def _as_index(function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    """None unless the call counts to a size, in order to index with that."""
    is_followed = (recorder := _recorder()) is not None and not recorder.strategy.uses_real_bools
    size = args[0] if len(args) == 1 and not kwargs and is_followed else None
    if type(size) is TracedInt and bytecode.makes_an_index(calling_frame()) and size >= 0:
        return _Positions(function, size)
    return None


def _range(*args: Any, **kwargs: Any) -> object:
    if (index := _as_index(range, args, kwargs)) is not None:
        return index
    recorder = _recorder()
    if recorder and recorder.follows_paths and not kwargs and all(isinstance(arg, int) for arg in args):
        real, arguments = recorder.split(args)
        step = recorder.log.call(range, *cast(tuple[object, ...], arguments), role=Role.LOOKUP)
        is_size = not all(map(recorder.assumptions.is_of_ranks, step.inputs()))
        if is_size and (held := recorder.varying_sequence(range(*real), step)) is not None:
            return held
    return range(*args, **kwargs)


def _length(value: Any) -> object:
    if type(value) is TracedShape:
        return value.traced_length()
    method = getattr(type(value), "__len__", None)
    if isinstance(method, types.FunctionType) and is_traced(length := method(value)):
        return length
    return len(value)


def _numel(value: Any, /, *args: object, **kwargs: object) -> object:
    """A real `torch.Size` can hold traced sizes, but not multiply them."""
    return math.prod(value) if type(value) is torch.Size else value.numel(*args, **kwargs)


def _type(*args: object, **kwargs: object) -> object:
    if len(args) != 1:
        return type(*args, **kwargs)
    if recorder := _recorder():
        recorder.assume_class(args[0])
    return type(real_value(args[0]))


def _isinstance(value: object, kinds: Any) -> bool:
    """Assumes the class of a value only if another one that could take its place would answer otherwise."""
    recorder = _recorder()
    if not recorder or not (isinstance(value, (Tensor, nn.Module)) or is_traced(value)):
        return isinstance(value, kinds)
    if isinstance(value, Tensor) and sys._getframe(1).f_globals is vars(nn.modules.module):
        return isinstance(value, kinds)  # it only chooses the table for an attribute, as a store does again
    members = _members(kinds)
    if is_traced(value):
        if len({isinstance(number, kinds) for number in (1, 0.5, value.value)}) > 1:
            recorder.assume_class(value, may_be_subclass=members <= {int, float})
        return isinstance(value.value, kinds)
    if isinstance(value, Tensor) and any(type(kind) is type(torch.FloatTensor) for kind in members):
        value.type()  # such a class asks for a dtype and a device
    base = Tensor if isinstance(value, Tensor) else nn.Module
    if any(isinstance(kind, type) and kind is not base and base in kind.__mro__ for kind in members):
        recorder.assume_class(value)
    elif (
        isinstance(value, Tensor)
        and (step := recorder.bound_step(value)) is not None
        and step.op == "call_module"
    ):
        recorder.assumptions.has_type(step, "tensor")  # the layer may be swapped for one that gives a tuple
    return isinstance(value, kinds)


def _members(kinds: object) -> set[object]:
    parts = kinds if isinstance(kinds, tuple) else getattr(kinds, "__args__", None)
    return set().union(*map(_members, parts)) if isinstance(parts, tuple) else {kinds}


def _uncached(cached: Any) -> Callable[..., object]:
    """A cache would need the sizes as keys. A function that gives only numbers can do without it."""

    def twin(*args: object, **kwargs: object) -> object:
        recorder = _recorder()
        if recorder and not kwargs and _are_numbers(args) and _are_numbers(cached(*recorder.split(args)[0])):
            return cached.__wrapped__(*args)
        return cached(*args, **kwargs)

    return twin


def _are_numbers(value: object) -> bool:
    parts = value.value if type(value) is TracedShape else value
    return all(map(_are_numbers, parts)) if isinstance(parts, (tuple, list)) else is_number(parts)


def _of_numpy(function: Any) -> Callable[..., object]:
    def twin(*args: object, **kwargs: object) -> object:
        if function.__name__ == "arange" and (index := _as_index(function, args, kwargs)) is not None:
            return index
        result = through_numpy(function, args, kwargs) if _recorder() and not is_ufunc else None
        return function(*args, **kwargs) if result is None else result

    is_ufunc: bool = type(function).__name__ == "ufunc"  # which asks its operands anyway
    return twin


def _legacy(kind: Any) -> Callable[..., object]:
    """`torch.FloatTensor([rate])` reads its numbers in C, and `torch.tensor` shows them to the tracer."""

    def twin(*args: object, **kwargs: object) -> object:
        is_data = len(args) == 1 and type(args[0]) in (list, tuple) and not kwargs
        parts = nested_parts(args[0]) if is_data and _recorder() else []
        if not any(map(is_traced, parts)) or not all(map(is_number, parts)):
            return kind(*args, **kwargs)
        dtype = torch.get_default_dtype() if kind is Tensor else kind.dtype
        return torch.tensor(args[0], dtype=dtype, device="cpu")

    return twin


def _of_library(function: Any) -> Callable[..., object] | None:
    if function is Tensor or (type(function) is type(torch.FloatTensor) and function.__module__ == "torch"):
        return _legacy(function)
    numpy = vars(sys.modules.get("numpy", math))
    is_numpys = "ndarray" in numpy and type(function).__module__.partition(".")[0] in ("builtins", "numpy")
    if is_numpys and callable(function) and numpy.get(getattr(function, "__name__", "")) is function:
        return _of_numpy(function)
    return None


def _set_attribute(holder: object, name: str, value: object) -> None:
    """`object.__setattr__` goes round the hook, and no snapshot sees it set the value that was there."""
    object.__setattr__(holder, name, value)
    if recorder := _recorder():
        recorder.wrote_attribute(holder, name)


def holder_of_twin(module: object, name: str) -> object:
    """What takes the place of `np` in a call of `np.mean`. None if that has no twin."""
    is_library = module is torch or (module is not None and module is sys.modules.get("numpy"))
    twin = _of_library(vars(module).get(name)) if is_library else None
    if module is object and name == "__setattr__":
        twin = _set_attribute
    return None if twin is None else type(name, (), {name: staticmethod(twin)})


_MATH: dict[str, Callable[..., object]] = {
    name: value for name, value in vars(math).items() if name[0] != "_" and callable(value)
}
_math = types.ModuleType("math")
vars(_math).update(vars(math), **{name: _numeric(function) for name, function in _MATH.items()})
_CACHE: type[object] = type(functools.cache(len))

METHODS: dict[str, object] = {"numel": _numel}
# By the id of the original.
CONVERTERS: dict[int, object] = {
    id(len): _length,
    **{id(function): _numeric(function) for function in _MATH.values()},
    id(int): _numeric(int),
    id(float): _numeric(float),
    id(math): _math,
}
ALL: dict[int, object] = {
    **CONVERTERS,
    id(min): _numeric(min),
    id(max): _numeric(max),
    **{id(function): _taking_all(function) for function in (sum, list, tuple, sorted)},
    id(range): _range,
    id(type): _type,
    id(isinstance): _isinstance,
}


def of(*functions: object) -> dict[int, object]:
    return {id(function): ALL[id(function)] for function in functions}


def twin_of(original: object, twins: dict[int, object]) -> object:
    """None if it has none among these."""
    if type(original) is _CACHE and id(int) in twins:
        return _uncached(original)
    return twins.get(id(original)) or (_of_library(original) if id(int) in twins else None)
