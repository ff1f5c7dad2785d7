"""Follows the real tensors in a stock trace, such as buffers, so that a guard on one is recorded too.

The stock tracer hands out buffers and tensor attributes as they are, and folds what is computed from them
into constants. That stays so for the model. For a guard, the graph reads them and computes the value again.
"""

import math
import operator
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.fx import Proxy, Tracer
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tensorlike import _nodes
from tensorlike._base.origin import caller
from tensorlike._base.sites import frame_outside, is_ours, is_torchs
from tensorlike._base.torch_private import version_of, wrapped_function_running
from tensorlike._proxies.guard_calls import is_guarded_graph, serves_a_guard, takes_a_proxy
from tensorlike._proxies.predictions import attach, changes_to
from tensorlike._proxies.stand_ins import TensorStandIn
from tensorlike._spec.arrays import library_of

_Arguments: TypeAlias = tuple[Sequence[object], Mapping[str, object]]  # args and kwargs
Watcher: TypeAlias = Callable[[object, Sequence[object], Mapping[str, object]], None]
_METADATA = ("shape", "ndim", "dtype", "device", "size", "dim", "numel")
_TORCH_ANSWERS: tuple[type[object], ...] = (torch.Size, torch.dtype, torch.device, torch.layout)
_ANSWERS: tuple[type[object], ...] = (int, float, complex, *_TORCH_ANSWERS)
_CONVERSIONS = {"__float__": "double", "__int__": "long", "__index__": "long", "__bool__": "bool"}
_PREDICATES: dict[object, str] = {math.isfinite: "isfinite", math.isinf: "isinf", math.isnan: "isnan"}
_FIXED = (
    "a tensor that a guard depends on has changed, and the stock tracer fixed what Python made of it at {}; "
    "give the guard tensors, combined with &, | and ~"
)


class _Computation(NamedTuple):
    """The call that made a tensor. Its `arguments` hold an `_Operand` for each tensor that is followed."""

    function: Callable[..., object]
    arguments: _Arguments
    position: int | None = None  # in a result that is a tuple
    in_place: bool = False


class _Operand:
    """A followed tensor among a call's arguments. It is no tuple, which `map_aggregate` would open."""

    def __init__(self, source: "_Computation | Tensor") -> None:
        self.source = source


class StockTrace(TorchFunctionMode):
    """One running stock trace. It follows each tensor that is older than it, or was computed from one."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer
        self.began_with_gradients: bool = torch.is_grad_enabled()
        self.watch: Watcher | None = None  # sees each operation on real tensors before it runs
        # For each new tensor: its computation, or None for a constant, and its version at the time.
        self._made: MutableMapping[Tensor, tuple[_Computation | None, int | None]] = WeakIdKeyDictionary()

    def follows(self, tensor: Tensor) -> bool:
        return self._source(tensor) is not None

    def traced(self, value: object) -> object:
        """What stands for `value` in a guard's node."""
        try:
            return self._replayed(self._operand(value), {})
        except NotImplementedError:  # an argument that no graph can hold
            return value

    def _source(self, tensor: Tensor) -> "_Computation | Tensor | None":
        if tensor not in self._made:
            return None if tensor.is_meta else tensor  # some tracers run the model on meta tensors as well
        step, version = self._made[tensor]
        return step if version == version_of(tensor) else None

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type[object]],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if any(issubclass(kind, Proxy) for kind in types):
            return NotImplemented
        name, kwargs = _name_of(func), kwargs or {}
        if self.watch is not None and not is_ours(sys._getframe(1).f_code.co_filename):
            self.watch(func, args, kwargs)
        answer = func(*args, **kwargs) if name in _METADATA else self._run_and_note(func, (args, kwargs))
        if name != "__hash__" and (isinstance(answer, _ANSWERS) or _is_data(answer)):
            return self._asked(func, (args, kwargs), answer, sys._getframe(1))
        return answer

    def _operand(self, value: object) -> object:
        source = self._source(value) if isinstance(value, Tensor) else None
        return value if source is None else _Operand(source)

    def _run_and_note(self, func: Callable[..., object], arguments: _Arguments) -> object:
        """Calls `func`, and notes where the tensors in its result come from."""
        given: list[Tensor] = []

        def operand(value: object) -> object:
            given.extend([value] if isinstance(value, Tensor) else [])
            return self._operand(value)

        operands, (args, kwargs) = _mapped(arguments, operand), arguments
        is_followed, before = any(map(self.follows, given)), _effects(given[1:])
        first = version_of(given[0]) if given else None
        result = func(*args, **kwargs)
        is_repeatable = is_followed and "out" not in kwargs and _effects(given[1:]) == before
        in_place = len(given) > 0 and version_of(given[0]) != first
        for index, part in enumerate(result) if isinstance(result, (tuple, list)) else [(None, result)]:
            is_given = any(part is tensor for tensor in given)
            if isinstance(part, Tensor) and (not is_given or (in_place and part in self._made)):
                step = _Computation(func, operands, index, in_place) if is_repeatable else None
                self._made[part] = (step, version_of(part))
        return result

    def _replayed(self, value: object, done: dict[int, object]) -> object:
        """A Proxy that computes an `_Operand` in the graph; anything else as it is."""
        if not isinstance(value, _Operand):
            return value
        source = value.source
        if id(source) not in done:
            done[id(source)] = self._read(source) if isinstance(source, Tensor) else self._call(source, done)
        return done[id(source)]

    def _read(self, tensor: Tensor) -> Proxy:
        tracer: Any = self.tracer
        if isinstance(tensor, nn.Parameter) and all(tensor is not own for own in tracer.root.parameters()):
            # The tracer refuses another model's parameter.
            tensor = tensor.detach().requires_grad_(tensor.requires_grad)
        return self.tracer.proxy(tracer.create_arg(tensor))

    def _call(self, step: _Computation, done: dict[int, object]) -> object:
        args, kwargs = _mapped(step.arguments, lambda part: self._replayed(part, done))
        if step.in_place:  # it may be a view of a buffer, which a guard must not change
            args = (self.tracer.create_proxy("call_method", "clone", (args[0],), {}), *args[1:])
        if _is_property(step.function):
            result = getattr(args[0], _name_of(step.function))
        elif _name_of(step.function) == "__getitem__":  # which TorchScript knows only as an operator
            result = self.tracer.create_proxy("call_function", operator.getitem, tuple(args), {})
        else:
            result = Proxy.__torch_function__(step.function, (Proxy,), tuple(args), dict(kwargs))
        return result if step.position is None else result[step.position]

    def _asked(self, func: Callable[..., object], given: _Arguments, answer: Any, inner: FrameType) -> object:
        """What Python reads off a tensor for a guard stays traced, or else must not change."""
        name, frame, is_data = _name_of(func), frame_outside(inner, is_torchs), _is_data(answer)
        args, kwargs = given
        tensors = [each for each in [*args, *kwargs.values()] if isinstance(each, Tensor)]
        real = next(filter(self.follows, tensors), None)
        if real is None or is_ours(frame.f_code.co_filename):
            return answer
        was_a_node = is_guarded_graph(frame if name == "__contains__" else inner)  # a method in Python
        if not was_a_node and not serves_a_guard(frame, name, is_data=is_data):
            return answer
        tensor = self.traced(real)
        if not isinstance(tensor, Proxy):
            return answer
        traced: Any
        fixed, predicate = answer, _PREDICATES.get(wrapped_function_running(inner))
        if is_data:
            traced, fixed = tensor, real.detach().clone()
            _require_fixed(traced.shape == tuple(fixed.shape), f"shape {list(fixed.shape)}", frame)
        elif predicate is not None:
            traced, fixed = getattr(tensor, predicate)(), getattr(math, predicate)(answer)
        elif name in _CONVERSIONS:
            traced = getattr(tensor, _CONVERSIONS[name])()
        elif name == "__len__":
            traced = tensor.size(0)
        else:
            attach(tensor, TensorStandIn(tensor, "buffer", changes_to(tensor), real))
            if not _is_property(func) and name in _METADATA and args and args[0] is real:
                traced = getattr(tensor, name)(*args[1:], **kwargs)  # which answers from what is known
            else:
                operands = _mapped(given, lambda each: tensor if each is real else self._operand(each))
                traced = self._call(_Computation(func, operands), {})
            is_direct = not name.startswith("__") and (frame is inner or name in _METADATA)
            if was_a_node or (is_direct and takes_a_proxy(frame, name)):
                return traced
        is_same = traced == fixed
        if is_data or fixed != fixed:  # NaN stays NaN
            is_same = is_same | ((traced != traced) & (fixed != fixed))
        _require_fixed(is_same, "its values while tracing" if is_data else fixed, frame)
        return answer


def _mapped(arguments: Any, change: Callable[[object], Any]) -> _Arguments:
    """`map_aggregate`, whose own types admit only what a node can hold."""
    args, kwargs = map_aggregate(arguments, change)
    return args, kwargs


def _require_fixed(is_same: object, value: object, frame: FrameType) -> None:
    _nodes.require(is_same, _FIXED, (value,), caller("", None, start=frame))


def _is_data(answer: object) -> bool:
    """Whether it is a tensor's values outside torch: an array, or a list of numbers."""
    if isinstance(answer, list):
        return len(answer) > 0 and (isinstance(answer[0], _ANSWERS) or _is_data(answer[0]))
    return not isinstance(answer, Tensor) and library_of(type(answer)) is not None


def _is_property(function: object) -> bool:
    return getattr(function, "__name__", "") == "__get__"


def _name_of(function: object) -> str:
    """The name of a function, or of the property that it reads."""
    named = getattr(function, "__self__", None) if _is_property(function) else function
    return str(getattr(named, "__name__", ""))


def _effects(others: list[Tensor]) -> object:
    """A value that changes if a call draws random numbers, or writes to more than its first argument."""
    return [version_of(tensor) for tensor in others], torch.default_generator.get_state().tolist()
