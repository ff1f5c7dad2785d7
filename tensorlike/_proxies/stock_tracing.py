"""Follows the real tensors in a stock trace, such as buffers, so that a guard on one is recorded too.

The stock tracer hands out buffers and tensor attributes as they are, and folds what is computed from them
into constants. That stays so for the model. For a guard, the graph reads them and computes the value again.
"""

import math
import operator
import sys
from types import FrameType
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.fx import Proxy, Tracer
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tensorlike import _nodes
from tensorlike._base.origin import caller, is_ours
from tensorlike._base.torch_private import version_of, wrapped_function_running
from tensorlike._proxies.guard_calls import (
    asking_frame,
    guard_arguments,
    is_guarded_graph,
    mentions,
    serves_a_guard,
    takes_a_proxy,
)
from tensorlike._proxies.predictions import attach, changes_to
from tensorlike._proxies.stand_ins import known_in_full
from tensorlike._spec.arrays import library_of

_CONSTANT = "constant"
_METADATA = ("shape", "ndim", "dtype", "device", "size", "dim", "numel")
_ANSWERS: tuple[type[Any], ...] = (int, float, complex, torch.Size, torch.dtype, torch.device, torch.layout)
_CONVERSIONS: dict[str, str] = {
    "__float__": "double",
    "__int__": "long",
    "__index__": "long",
    "__bool__": "bool",
}
_PREDICATES: dict[object, str] = {math.isfinite: "isfinite", math.isinf: "isinf", math.isnan: "isnan"}
_FIXED = (
    "a tensor that a guard depends on has changed, and the stock tracer fixed what Python made of it at {}; "
    "give the guard tensors, combined with &, | and ~"
)


class _Step(NamedTuple):
    """How a tensor was computed. `args` and `kwargs` hold an `_Operand` for each tensor that is followed."""

    function: Any
    args: Any
    kwargs: Any
    position: int | None  # in a result that is a tuple
    in_place: bool


class _Operand:
    """Not a tuple, which `map_aggregate` would open."""

    def __init__(self, source: "_Step | Tensor") -> None:
        self.source = source


class StockTrace(TorchFunctionMode):
    """A tensor is followed if it is older than the trace, or was computed from one that is."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self._made: Any = WeakIdKeyDictionary()  # a step or _CONSTANT, and the tensor's version at the time

    def follows(self, tensor: Tensor) -> bool:
        return self._source(tensor) is not None

    def traced(self, value: Any) -> Any:
        """What stands for `value` in a guard's node."""
        source = self._source(value) if isinstance(value, Tensor) else None
        if source is None:
            return value
        try:
            return self._replayed(_Operand(source), {})
        except NotImplementedError:  # an argument that no graph can hold
            return value

    def _source(self, tensor: Tensor) -> "_Step | Tensor | None":
        if tensor not in self._made:
            return None if tensor.is_meta else tensor  # some tracers run the model on meta tensors as well
        step, version = self._made[tensor]
        return step if isinstance(step, _Step) and version == version_of(tensor) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Proxy) for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        name = _name_of(func)
        answer = func(*args, **kwargs) if name in _METADATA else self._noted(func, args, kwargs)
        if name != "__hash__" and (isinstance(answer, _ANSWERS) or _is_data(answer)):
            return self._asked(func, args, kwargs, answer, sys._getframe(1))
        return answer

    def _operand(self, value: Any) -> Any:
        source = self._source(value) if isinstance(value, Tensor) else None
        return value if source is None else _Operand(source)

    def _noted(self, func: Any, args: Any, kwargs: Any) -> Any:
        given: list[Tensor] = []

        def operand(value: Any) -> Any:
            given.extend([value] if isinstance(value, Tensor) else [])
            return self._operand(value)

        operands: Any = map_aggregate((args, kwargs), operand)
        is_followed, before = any(map(self.follows, given)), _effects(given[1:])
        first = version_of(given[0]) if given else None
        result = func(*args, **kwargs)
        is_repeatable = is_followed and "out" not in kwargs and _effects(given[1:]) == before
        in_place = len(given) > 0 and version_of(given[0]) != first
        for index, part in enumerate(result) if isinstance(result, (tuple, list)) else [(None, result)]:
            is_given = any(part is tensor for tensor in given)
            if isinstance(part, Tensor) and (not is_given or (in_place and part in self._made)):
                step = _Step(func, operands[0], operands[1], index, in_place) if is_repeatable else _CONSTANT
                self._made[part] = (step, version_of(part))
        return result

    def _replayed(self, value: Any, done: dict[int, Any]) -> Any:
        if not isinstance(value, _Operand):
            return value
        source = value.source
        if id(source) not in done:
            done[id(source)] = self._read(source) if isinstance(source, Tensor) else self._call(source, done)
        return done[id(source)]

    def _read(self, tensor: Tensor) -> Proxy:
        if isinstance(tensor, nn.Parameter) and all(
            tensor is not own for own in cast(Any, self.tracer).root.parameters()
        ):
            tensor = tensor.detach()  # the tracer refuses another model's parameter
        node: Any = self.tracer.create_arg(tensor)
        return self.tracer.proxy(node)

    def _call(self, step: _Step, done: dict[int, Any]) -> Any:
        args, kwargs = map_aggregate((step.args, step.kwargs), lambda part: self._replayed(part, done))
        if step.in_place:  # it may be a view of a buffer, which a guard must not change
            args = (self.tracer.create_proxy("call_method", "clone", args[:1], {}), *args[1:])
        function = step.function
        if function.__name__ == "__get__":
            result = getattr(args[0], _name_of(function))
        elif function.__name__ == "__getitem__":  # which TorchScript knows only as an operator
            result = self.tracer.create_proxy("call_function", operator.getitem, tuple(args), {})
        else:
            result = Proxy.__torch_function__(function, (Proxy,), tuple(args), dict(kwargs))
        return result if step.position is None else result[step.position]

    def _asked(self, func: Any, args: Any, kwargs: Any, answer: Any, inner: FrameType) -> Any:
        """What Python reads off a tensor for a guard stays traced, or else must not change."""
        name, frame, is_data = _name_of(func), asking_frame(inner), _is_data(answer)
        followed = [
            each for each in [*args, *kwargs.values()] if isinstance(each, Tensor) and self.follows(each)
        ]
        if not followed or is_ours(frame.f_code.co_filename):
            return answer
        was_a_node = is_guarded_graph(frame if name == "__contains__" else inner)  # a method in Python
        if not was_a_node and not serves_a_guard(frame, name, is_data=is_data):
            return answer
        tensor = self.traced(followed[0])
        if not isinstance(tensor, Proxy):
            return answer
        traced: Any
        fixed, predicate = answer, wrapped_function_running(inner)
        if is_data:
            traced, fixed = tensor, followed[0].detach().clone()
            _require_fixed(cast(Any, tensor).shape == tuple(fixed.shape), f"shape {list(fixed.shape)}", frame)
        elif predicate in _PREDICATES:
            traced, fixed = getattr(tensor, _PREDICATES[predicate])(), cast(Any, predicate)(answer)
        elif name in _CONVERSIONS:
            traced = getattr(tensor, _CONVERSIONS[name])()
        elif name == "__len__":
            traced = tensor.size(0)
        else:
            attach(tensor, known_in_full(tensor, followed[0], changes_to(tensor)))
            operands: Any = map_aggregate(
                (args, kwargs), lambda each: cast(Any, tensor if each is followed[0] else self._operand(each))
            )
            if func.__name__ != "__get__" and name in _METADATA and args and args[0] is followed[0]:
                traced = getattr(tensor, name)(*args[1:], **kwargs)  # which answers from what is known
            else:
                traced = self._call(_Step(func, operands[0], operands[1], None, False), {})
            arguments = [each for each in guard_arguments(frame, frame.f_lineno) if mentions(each, name)]
            is_direct = not name.startswith("__") and (frame is inner or name in _METADATA)
            if was_a_node or (is_direct and arguments and all(map(takes_a_proxy, arguments))):
                return traced
        is_same = traced == fixed
        if is_data or fixed != fixed:  # NaN stays NaN
            is_same = is_same | ((traced != traced) & (fixed != fixed))
        _require_fixed(is_same, "its values while tracing" if is_data else fixed, frame)
        return answer


def _require_fixed(is_same: Any, value: object, frame: FrameType) -> None:
    _nodes.require(is_same, _FIXED, (value,), caller("", None, start=frame))


def _is_data(answer: object) -> bool:
    """Whether it is a tensor's values outside torch: an array, or a list of numbers."""
    if isinstance(answer, list):
        return len(answer) > 0 and (isinstance(answer[0], _ANSWERS) or _is_data(answer[0]))
    return not isinstance(answer, Tensor) and library_of(type(answer)) is not None


def _name_of(function: Any) -> str:
    """Of a function, or of the property that it reads."""
    name = str(getattr(function, "__name__", ""))
    return str(getattr(function.__self__, "__name__", "")) if name == "__get__" else name


def _effects(others: list[Tensor]) -> tuple[Any, ...]:
    """Changes if an operation draws random numbers, or writes to more than its first argument."""
    return [version_of(tensor) for tensor in others], torch.default_generator.get_state().tolist()
