"""Sees every torch function and tensor method that the model calls, and records it."""

import operator
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fx_passes._graph.operations import MEASURES, SIZE_FACTORIES, Measure, traits_of
from fx_passes._sandbox.code import bytecode
from fx_passes._sandbox.code.sites import calling_frame, is_report, is_tensor_iteration, relays
from fx_passes._torch_private.execution import (
    ASSERT,
    LIFT_FRESH,
    UNSEEN_CONSTRUCTORS,
    inside_autograd_function,
    unobserved,
)
from fx_passes._tracer.recording.bookkeeping import Handle
from fx_passes._tracer.recording.draws import as_array, may_be_odds
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.assumptions import describe
from fx_passes._tracer.values.events import Event
from fx_passes._tracer.values.scalars import Scalar, compute, stand_in
from fx_passes._tracer.values.shapes import shape_of
from fx_passes._tracer.values.steps import Role, Step
from fx_passes._tracer.values.traced import Traced, is_really, is_traced

Function = Callable[..., object]
Arguments = Sequence[Any]  # of one of torch's functions, which its name tells more of

# The stock tracer spells these as operators, and so do the patterns that people search graphs for.
_OPERATORS: dict[str, Callable[..., object]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "matmul", "lt", "le", "gt", "ge", "pow")
    },
    **{
        f"__{name}__": getattr(operator, f"__{name}__")
        for name in ("eq", "floordiv", "and", "or", "xor", "getitem")
    },
    "div": operator.truediv,
}
_FACTORIES: frozenset[object] = frozenset(getattr(torch, name) for name in SIZE_FACTORIES)
_LEAVE_TORCH: frozenset[str] = frozenset(
    {"numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "__reduce_ex__"}
    | {"data_ptr", "storage", "untyped_storage"}
)
# How many results these have depends on the input.
_SPLITTERS = (
    "split",
    "chunk",
    "unbind",
    "where",
    "nonzero",
    "gradient",
    "unravel",
    "histogramdd",
    "stride",
    "dim_order",
)
_SETTINGS: frozenset[str] = frozenset(
    {"backward", "register_hook", "retain_grad", "requires_grad_", "detach_", "share_memory_"}
)
_LARGEST_LIST = 4096
_default_dtype: Callable[[], torch.dtype] = torch.get_default_dtype  # a recorded run patches that name


class _Passed(NamedTuple):
    """A dtype or device that a frame has read, in order to pass it to the call at `offsets`."""

    frame: FrameType
    offsets: range
    value: object
    tensor: Step
    name: str
    withdraw: Callable[[], bool]


class Operations(TorchFunctionMode):
    """The function mode of a recorded run."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        recorder.function_mode = self
        self._passed: list[_Passed] = []
        measures: dict[Measure, Function] = {
            Measure.SHAPE: self._size,
            Measure.RANK: self._rank,
            Measure.COUNT: self._numel,
            Measure.DTYPE: lambda x: self._metadata(x, "dtype"),
            Measure.DEVICE: lambda x: self._metadata(x, "device"),
        }
        self._special: dict[str, Function] = {
            **{name: measures[measure] for name, measure in MEASURES.items() if measure in measures},
            **dict.fromkeys(("__repr__", "__format__"), self._text),
            "__len__": self._length,
            "__bool__": self._truth,
            "__contains__": lambda x, item: self._truth(self._method("any", self._method("eq", x, item))),
            "__int__": lambda x: int(recorder.converted(int, x)),
            "__index__": lambda x: int(recorder.converted(operator.index, x)),
            "__float__": lambda x: float(recorder.converted(float, x)),
            "__deepcopy__": self._deep_copy,
            "tolist": self._list,
        }

    def __torch_function__(
        self,
        func: Function,
        types: Sequence[Any],
        args: Arguments = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if self.recorder.paused:
            return func(*args, **kwargs)
        if inside_autograd_function():
            self.recorder.refuse(
                "this autograd.Function is defined while the model runs", "Define it once, outside forward."
            )
        for kind in types:
            if not issubclass(kind, (Tensor, Traced)):  # such as TensorDict, which then calls torch itself
                with self:
                    return kind.__torch_function__(func, types, args, kwargs)
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "__delete__"):
            return self._attribute(func, args)
        is_method = bool(args) and isinstance(args[0], Tensor) and _is_method(func, name)
        if name in self._special and (is_method or func is torch.numel):
            return self._special[name](*args, **kwargs)
        if is_method:
            return self._call_method(func, name, args, kwargs)
        return self._call_function(func, name, args, kwargs)

    def _call_function(self, func: Function, name: str, args: Arguments, kwargs: dict[str, object]) -> object:
        recorder = self.recorder
        if func is ASSERT:
            self._assert(*args, **kwargs)
            return None
        if func in (torch.sym_max, torch.sym_min, torch.sym_float, torch.sym_int, torch.sym_not):
            return compute(func, *args)
        if func is LIFT_FRESH:
            return self._fresh_constant(args[0])
        if recorder.undo_log.is_running_operator and func not in UNSEEN_CONSTRUCTORS:  # not called by Python
            recorder.refuse(
                f"{func} runs inside TorchScript or an extension, whose decisions no tracer can see"
            )
        if func is UNSEEN_CONSTRUCTORS[0]:
            _assume_if_default(kwargs.get("dtype"))
        if func in _FACTORIES and args and isinstance(args[0], int):
            if len(args) > 1 and is_traced(args[0]):
                recorder.notify(Event.SIZES_ONE_BY_ONE, recorder.split(args[0])[1])
            args = (tuple(args),)  # the form that the stock tracer accepts
        return self._record("call_function", func, func, name, args, kwargs)

    def _call_method(self, func: Function, name: str, args: Arguments, kwargs: dict[str, object]) -> object:
        recorder = self.recorder
        if name == "numpy" and may_be_odds(recorder):
            return as_array(recorder, func, *args, **kwargs)
        if name in _LEAVE_TORCH:
            recorder.refuse(f"{name.strip('_')}() takes a value out of torch, where no graph can follow it")
            with recorder.pause():
                return func(*args, **kwargs)
        if name == "__setitem__":
            return self._record("call_function", operator.setitem, func, name, args, kwargs)
        if name in _OPERATORS and len(args) == 2 and not kwargs:
            return self._record("call_function", _OPERATORS[name], func, name, args, kwargs)
        if name == "new" and len(args) == 2 and type(args[1]) is torch.Size:
            return self._method("new_empty", *args, **kwargs)  # as a plain tuple, the size would be the data
        return self._record("call_method", name, func, name, args, kwargs)

    def _method(self, name: str, *args: object, **kwargs: object) -> Any:
        return self._record("call_method", name, getattr(Tensor, name), name, args, kwargs)

    def _record(
        self, op: str, target: object, func: Function, name: str, args: Arguments, kwargs: dict[str, object]
    ) -> object:
        recorder = self.recorder
        if self._passed:
            args, kwargs = self._with_passed_metadata(func, args, kwargs)
        result, step, effects = recorder.call(op, target, func, tuple(args), kwargs)
        if name in _SETTINGS or result is None or traits_of(name).is_in_place:
            step.role = Role.EFFECT
            effects.written.update(id(arg) for arg in args[:1])
            recorder.log.epoch += name in _SETTINGS
        if name in ("item", "tolist"):  # an int or a float, as the tensor has it
            with unobserved():
                step.is_typed, recorder.item_dtypes[step] = False, args[0].dtype
        is_fixed = not isinstance(result, (tuple, list)) or not any(word in name for word in _SPLITTERS)
        is_held = not is_fixed and self._has_any_length(name, args, kwargs)
        if is_held and (held := recorder.varying_sequence(cast(Sequence[object], result), step)) is not None:
            return held
        if not is_fixed and name == "unbind":
            if any(map(is_tensor_iteration, relays())):
                recorder.notify(Event.ITERATION, recorder.step_of(args[0]))
            int(self._size(args[0], _axis_in(args, kwargs)))
            is_fixed = True
        return recorder.adopt(result, step, effects, is_fixed)

    def _has_any_length(self, name: str, args: Arguments, kwargs: dict[str, object]) -> bool:
        """Whether the model itself takes a tensor apart into a number of pieces that it has not spelt out."""
        frame = calling_frame()
        if (
            use := bytecode.consumer(frame.f_code, frame.f_lasti)
        ) is not None and use.name == "UNPACK_SEQUENCE":
            return False
        if name in ("chunk", "tensor_split"):
            are_minibatches = name == "chunk" and len(args) + len(kwargs) == 2  # a few rows make fewer
            return are_minibatches or any(is_really(arg, Scalar) for arg in args[1:2])
        if name == "split":
            return not any(isinstance(arg, (tuple, list)) for arg in [*args[1:], *kwargs.values()])
        if name != "unbind" or any(map(is_tensor_iteration, relays())):
            return False
        size = self._size(args[0], _axis_in(args, kwargs))
        return is_really(size, Scalar) and not self.recorder.assumptions.is_written_out(size.step, size.value)

    def _attribute(self, func: Any, args: Arguments) -> object:
        recorder, descriptor = self.recorder, func.__self__
        name = getattr(descriptor, "fget", descriptor).__name__
        if func.__name__ != "__get__":
            value = args[1] if len(args) > 1 else None
            step = recorder.call("call_function", setattr, setattr, (args[0], name, value), {})[1]
            step.role = Role.EFFECT
            recorder.log.epoch += 1
            return None
        if name in self._special:
            return self._special[name](args[0])
        return self._read(args[0], name)

    def _read(self, tensor: Tensor, name: str) -> object:
        recorder = self.recorder
        result, step, effects = recorder.call("call_function", getattr, getattr, (tensor, name), {})
        if result is None:
            recorder.assumptions.equal(step, None)
        elif not isinstance(result, Tensor):
            step.role = Role.LOOKUP
        return recorder.adopt(result, step, effects)

    def _size(self, tensor: Tensor, dim: int | None = None) -> Any:
        recorder = self.recorder
        if recorder.is_fixed_parameter(tensor):
            return tensor.shape if dim is None else tensor.shape[dim]
        shape = shape_of(recorder, tensor.shape, recorder.step_of(tensor))
        return shape if dim is None else shape[dim]

    def _rank(self, tensor: Tensor) -> int:
        recorder = self.recorder
        if recorder.is_fixed_parameter(tensor):
            return tensor.dim()
        return stand_in(recorder, tensor.dim(), recorder.assumptions.rank_step(recorder.step_of(tensor)))

    def _numel(self, input: Tensor) -> int:  # torch.numel's name for it
        recorder = self.recorder
        if recorder.is_fixed_parameter(input):
            return input.numel()
        return stand_in(recorder, input.numel(), recorder.log.lookup("numel", recorder.step_of(input)))

    def _length(self, tensor: Tensor) -> object:
        if not tensor.dim():
            int(self._rank(tensor))
            raise TypeError("len() of a 0-d tensor")
        self.recorder.notify(Event.LENGTH, self.recorder.step_of(tensor))
        return self._size(tensor, 0)

    def _metadata(self, tensor: Tensor, name: str) -> object:
        """Gives the real dtype or device, and so assumes it, unless it goes straight into an operation."""
        value, step, frame = getattr(tensor, name), self.recorder.step_of(tensor), calling_frame()
        use = (
            bytecode.consumer(frame.f_code, frame.f_lasti) if bytecode.running(frame) == "LOAD_ATTR" else None
        )
        is_argument = use is not None and use.takes_it_as_argument()
        withdraw = self.recorder.assumptions.metadata(step, name, value, is_argument)
        if use is not None and is_argument:
            self._passed.append(_Passed(frame, use.offsets, value, step, name, withdraw))
        return value

    def _with_passed_metadata(
        self, func: Function, args: Arguments, kwargs: dict[str, object]
    ) -> tuple[Arguments, dict[str, object]]:
        """Makes `y.to(x.dtype)` read the dtype when the graph runs."""
        frame = calling_frame()
        frame = frame.f_back or frame if frame.f_code is getattr(func, "__code__", None) else frame
        arguments: dict[Any, object] = dict([*enumerate(args), *kwargs.items()])
        for passed in [passed for passed in self._passed if passed.frame is frame]:
            places = [key for key, value in arguments.items() if type(value) is type(passed.value)]
            if frame.f_lasti in passed.offsets and len(places) == 1 and passed.withdraw():
                read = self.recorder.log.lookup(getattr, passed.tensor, passed.name)
                arguments[places[0]] = Handle(passed.value, read)
        self._passed = [p for p in self._passed if p.frame is frame and frame.f_lasti < p.offsets.start]
        return [arguments.pop(position) for position in range(len(args))], arguments

    def _truth(self, tensor: Tensor) -> bool:
        return bool(self.recorder.converted(bool, tensor))

    def _list(self, tensor: Tensor) -> object:
        receiver = bytecode.receiver(calling_frame())
        if (receiver is any or receiver is all) and self._rank(tensor) == 1:  # then the length is no matter
            return [self._truth(self._method("any" if receiver is any else "all", tensor))]
        if tensor.numel() > _LARGEST_LIST:
            self.recorder.refuse(f"tolist() takes {tensor.numel()} values out of torch")
            return tensor.tolist()
        if tensor.dim() and self._rank(tensor) == tensor.dim():
            result, step, _ = self.recorder.call("call_method", "tolist", Tensor.tolist, (tensor,), {})
            held = self.recorder.varying_sequence(cast(Sequence[object], result), step)
            if held is not None:
                return held
            step.role = Role.LOOKUP  # which nothing uses
        for size in self._size(tensor):
            int(size)
        return self._method("tolist", tensor)

    def _text(self, tensor: Tensor, *args: str, **kwargs: object) -> str:
        if args and not tensor.dim():  # torch formats it as its number
            return format(self._method("item", tensor), *args)
        if not is_report(self.recorder.log.site()):
            self.recorder.refuse(
                f"the text of {describe(self.recorder.step_of(tensor))} takes values out of torch"
            )
        with self.recorder.pause():
            return format(tensor, *args) if args else repr(tensor)

    def _deep_copy(self, tensor: Tensor, memo: dict[int, object]) -> object:
        copy = self._method("clone", self._method("detach", tensor))
        return self._method("requires_grad_", copy, self._read(tensor, "requires_grad"))

    def _assert(self, condition: object, message: object) -> None:
        if not (self._truth(condition) if isinstance(condition, Tensor) else condition):
            raise AssertionError(message)

    def _fresh_constant(self, tensor: Tensor) -> Tensor:
        """Records the result of `torch.Tensor([1, 2])` and its like, which are not seen as calls."""
        recorder = self.recorder
        with recorder.pause(), unobserved():
            data = tensor.clone(memory_format=torch.contiguous_format)
            key = (data.dtype, data.shape, repr(data.flatten().tolist()))
        _assume_if_default(key[0])
        recorder.bind(tensor, recorder.log.call("clone", recorder.constant(data, key)))
        return tensor


def _axis_in(args: Arguments, kwargs: dict[str, object]) -> int:
    return cast(int, args[1] if len(args) > 1 else kwargs.get("dim", 0))


def _assume_if_default(dtype: object) -> None:
    """`torch.Tensor(...)` looks the default up in C. Asking for it through the patch makes it a fact."""
    if dtype is _default_dtype():
        torch.get_default_dtype()


def _is_method(func: Function, name: str) -> bool:
    is_own = getattr(func, "__qualname__", "").startswith(("Tensor.", "TensorBase."))
    return hasattr(Tensor, name) and (
        is_own or getattr(Tensor, name) is func
    )  # `functorch.dim` replaces some
