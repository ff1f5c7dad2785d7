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
from tensorlike._guard_calls import (
    guard_arguments,
    is_guarded_graph,
    is_kept_for_a_guard,
    mentions,
    takes_a_proxy,
)
from tensorlike._origin import caller
from tensorlike._predictions import attach, changes_to
from tensorlike._stand_ins import known_in_full
from tensorlike._torch_private import version_of

_CONSTANT = "constant"
_PROPERTIES = ("shape", "ndim", "dtype", "device")
_CONVERSIONS: dict[str, str] = {"__float__": "double", "__int__": "long", "__bool__": "bool"}
_QUESTIONS: frozenset[str] = frozenset({*_PROPERTIES, *_CONVERSIONS, "item", "size", "dim", "numel"})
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
        if name in _QUESTIONS and args and isinstance(args[0], Tensor) and self.follows(args[0]):
            return self._asked(name, args, kwargs, func(*args, **kwargs), sys._getframe(1))
        return self._noted(func, args, kwargs)

    def _noted(self, func: Any, args: Any, kwargs: Any) -> Any:
        given: list[Tensor] = []

        def operand(value: Any) -> Any:
            source = self._source(value) if isinstance(value, Tensor) else None
            given.extend([value] if isinstance(value, Tensor) else [])
            return value if source is None else _Operand(source)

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

    def _asked(self, name: str, args: Any, kwargs: Any, answer: Any, frame: FrameType) -> Any:
        """What Python reads off a tensor for a guard stays traced, or else must not change."""
        on_line = guard_arguments(frame, frame.f_lineno)
        arguments = [each for each in on_line if name == "__bool__" or mentions(each, name)]
        was_a_node = is_guarded_graph(frame)
        is_nan = isinstance(answer, float) and math.isnan(answer)
        if not was_a_node and (is_nan or not (arguments or is_kept_for_a_guard(frame))):
            return answer
        tensor = self.traced(args[0])
        if not isinstance(tensor, Proxy):
            return answer
        if name in _CONVERSIONS:
            traced = getattr(tensor, _CONVERSIONS[name])()
        else:
            attach(tensor, known_in_full(tensor, args[0], changes_to(tensor)))
            traced = getattr(tensor, name)
            traced = traced if name in _PROPERTIES else traced(*args[1:], **kwargs)
            if was_a_node or (arguments and all(map(takes_a_proxy, arguments))):
                return traced
        _nodes.require(traced == answer, _FIXED, (answer,), caller("", None))
        return answer


def _name_of(function: Any) -> str:
    """Of a function, or of the property that it reads."""
    name = str(getattr(function, "__name__", ""))
    return str(getattr(function.__self__, "__name__", "")) if name == "__get__" else name


def _effects(others: list[Tensor]) -> tuple[Any, ...]:
    """Changes if an operation draws random numbers, or writes to more than its first argument."""
    return [version_of(tensor) for tensor in others], torch.default_generator.get_state().tolist()
