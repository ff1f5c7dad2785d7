"""The nodes that `reuse_storage` writes. Saved modules name these functions, so they are a stored format.

The pass proves that an operand is dead. Whether it has the result's shape, dtype and strides is settled here,
on each call: no guard states strides, and they decide which kernels later operations take, and so their bits.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Node
from torch.nn import functional

from fx_passes._live.code import CALL_SHORTCUTS
from fx_passes._torch_private.execution import dispatch_modes, is_view, undispatched
from tensorlike import GuardError, is_tracing
from tensorlike._internal import (
    NodeTarget,
    StoredOrigin,
    first_path,
    is_ordinary,
    recorded,
    slow_path_reasons,
    stored_in,
)

_Sizes: TypeAlias = tuple[int, ...]
_Layout: TypeAlias = tuple[_Sizes, _Sizes, torch.dtype, torch.device]  # with the shape and the strides first

NAMESPACES: dict[str, object] = {
    "operator": operator,
    "torch": torch,
    "Tensor": Tensor,
    "F": functional,
    "aten": torch.ops.aten,
}

_UNARY = """abs acos acosh asin asinh atan atanh bitwise_not ceil clamp clamp_max clamp_min clip cos cosh erf
erfc exp exp2 expm1 floor frac log log10 log1p log2 neg negative reciprocal round rsqrt sigmoid sign sin sinh
sqrt square tan tanh trunc"""
_BINARY = """add addcdiv addcmul atan2 bitwise_and bitwise_or bitwise_xor div divide floor_divide fmod hypot
lerp maximum minimum mul multiply pow remainder sub subtract true_divide"""
_WITH_INPLACE_OPTION = (
    "celu elu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6 selu silu threshold"
)
# What torch calls Python's operators.
_OPERATORS: dict[str, str] = {
    **{name: name for name in ("abs", "add", "mul", "neg", "pow", "sub")},
    **{name: f"bitwise_{name.rstrip('_')}" for name in ("and_", "or_", "xor")},
    "floordiv": "floor_divide",
    "invert": "bitwise_not",
    "mod": "remainder",
    "truediv": "div",
}
# What torch computes for `number + tensor` and the like, in place.
_REFLECTED: dict[str, Callable[[Tensor, float], Tensor]] = {
    "operator.add": Tensor.add_,
    "operator.mul": Tensor.mul_,
    "operator.sub": lambda tensor, number: torch.sub(number, tensor, out=tensor),
    "operator.truediv": lambda tensor, number: tensor.reciprocal_().mul_(number),
}


class Form(NamedTuple):
    """How one spelling of an operation works in place."""

    write: Callable[[Tensor, tuple[object, ...], dict[str, object]], object]  # of operand, args and kwargs
    operands: int  # how many of the leading arguments it can overwrite


def _through_out(function: Callable[..., object], operands: int) -> Form:
    # `out=` keeps the operands' order; swapping them for an in-place method could change strides or bits.
    return Form(lambda operand, args, kwargs: function(*args, **kwargs, out=operand), operands)


def _first_only(function: Callable[..., object], **options: bool) -> Form:
    return Form(lambda _, args, kwargs: function(*args, **kwargs, **options), 1)


def _forms() -> dict[str, Form]:
    forms = {f"operator.{key}": _through_out(getattr(torch, name), 2) for key, name in _OPERATORS.items()}
    for space in ("torch", "Tensor"):
        for names, operands in ((_UNARY, 1), (_BINARY, 2)):
            for name in names.split():
                forms[f"{space}.{name}"] = _through_out(getattr(torch, name), operands)
        for name in ("relu", "masked_fill"):
            forms[f"{space}.{name}"] = _first_only(getattr(Tensor, name + "_"))
    for name in _WITH_INPLACE_OPTION.split():
        forms[f"F.{name}"] = _first_only(getattr(functional, name), inplace=True)
    for name, module in (("gelu", functional), ("softplus", functional), ("sigmoid", torch), ("tanh", torch)):
        forms[f"F.{name}"] = _through_out(getattr(module, name), 1)
    return forms | {"torch.where": _through_out(torch.where, 3)}


FORMS: dict[str, Form] = _forms()
_ALLOCATING: dict[str, Callable[..., Tensor]] = {
    form: getattr(NAMESPACES[form.partition(".")[0]], form.partition(".")[2]) for form in FORMS
}
_is_jit_tracing: Callable[[], bool] = vars(torch.jit)["is_tracing"]  # public, but not declared so
_PLAIN: frozenset[type[object]] = frozenset({bool, int, float, str, type(None)})


@stored_in("fx_passes._in_place")
@NodeTarget()
def in_place(form: str, dead: tuple[int, ...], /, *args: Any, least: int = 0, **kwargs: object) -> object:
    """Computes `form(*args, **kwargs)` into the first `dead` argument that is laid out as the result.

    For fewer than `least` elements it allocates, which is quicker than finding that out. A tool that follows
    operators with a dispatch mode, on inputs that are often small, still sees what large ones get.
    """
    first = args[0] if type(args[0]) is Tensor else args[dead[0]]
    if type(first) is Tensor and _is_unwatched() and first.numel() < least:
        if first is args[0]:
            return _ALLOCATING[form](*args, **kwargs)
    elif is_tracing():
        keywords = {**kwargs, "least": least} if least else kwargs
        if call := recorded(in_place, (form, dead, *args), kwargs=keywords, proxies_only=True):
            return call.result
    else:
        position = _position(form, dead, args + tuple(kwargs.values()), tuple(kwargs))
        if position is not None and _is_as_new(operand := args[position]):
            _write(form, operand, args, kwargs)
            return _without_base(operand)
    if form.startswith("Tensor."):  # the receiver may override the method, or be no tensor
        return getattr(args[0], form.removeprefix("Tensor."))(*args[1:], **kwargs)
    return _ALLOCATING[form](*args, **kwargs)


def _is_unwatched() -> bool:
    return not (is_dynamo_compiling() or dispatch_modes() or (slow_path_reasons and _is_jit_tracing()))


def _allocate_if_small(calls: list[Node], names: dict[str, object]) -> dict[str, str]:
    """What goes before these calls of `in_place` in `forward`, so that a small operand costs no call of it.

    An operation that has no other operand gives a result as small, which need not be asked again.
    """
    prefixes: dict[str, str] = {}
    answers: dict[Node, str] = {}  # the variable that says whether a node's value is surely small
    names.update(_tl_is_unwatched=_is_unwatched, _tl_type=type)

    def written(value: object) -> str:
        if isinstance(value, Node):
            return value.name
        names[name := f"_tl_constant_{len(names)}"] = value
        return name

    for node in calls:
        form, dead, *args = cast("tuple[Any, ...]", node.args)
        options = {key: value for key, value in node.kwargs.items() if key != "least"}
        if not all(isinstance(each, Node) or type(each) in _PLAIN for each in [*args, *options.values()]):
            continue
        operand = args[0] if isinstance(args[0], Node) else args[dead[0]]
        answer = test = answers.get(operand)
        if answer is None:
            answer, least = f"_tl_small_{node.name}", written(node.kwargs.get("least", 0))
            is_unwatched = "_tl_unwatched" if prefixes else "(_tl_unwatched := _tl_is_unwatched())"
            is_small = f"_tl_type({operand.name}) is _tl_Tensor and {operand.name}.numel() < {least}"
            test = f"({answer} := {is_unwatched} and {is_small})"
        if node.all_input_nodes == [operand]:
            answers[node] = answer
        listed = [*map(written, args), *(f"{key}={written(value)}" for key, value in options.items())]
        prefixes[node.name] = f"{written(_ALLOCATING[form])}({', '.join(listed)}) if {test} else "
    return prefixes


CALL_SHORTCUTS[in_place] = _allocate_if_small


def _is_as_new(operand: Tensor) -> bool:
    is_whole = operand.untyped_storage().nbytes() == operand.nbytes  # else the rest would stay alive
    return (
        is_whole and not operand.requires_grad and operand.is_inference() == torch.is_inference_mode_enabled()
    )


def _without_base(operand: Tensor) -> Tensor:
    return operand.detach() if is_view(operand) else operand


@stored_in("fx_passes._in_place")
@NodeTarget(has_effect=True)
def normalize_in_place(layer: nn.BatchNorm2d, x: Any, least: int) -> object:
    """Calls a batch norm that has no hook. On the CPU, with its running statistics, it overwrites `x`."""
    if type(x) is not Tensor or is_dynamo_compiling() or _is_jit_tracing():
        call = recorded(normalize_in_place, (layer, x, least), proxies_only=True) if is_tracing() else None
        return call.result if call else layer.forward(x)
    if x.numel() < least or layer.training or is_tracing() or not _can_normalize(layer, x):
        return layer.forward(x)
    settings = (layer.weight, layer.bias, layer.running_mean, layer.running_var, False, 0.0, layer.eps)
    torch.native_batch_norm(x, *settings, out=(x, x.new_empty(0), x.new_empty(0)))
    return _without_base(x)


def _can_normalize(layer: nn.BatchNorm2d, x: Tensor) -> bool:
    """Whether the call is a usual one, whose result would have the very strides of `x`."""
    if not (is_ordinary(x) and x.is_cpu and x.dim() == 4 and min(x.shape[1:]) > 1 and _is_as_new(x)):
        return False
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not layer.eps > 0:
        return False
    _, channels, height, width = x.shape
    size = channels * height * width
    return x.stride() in ((size, height * width, width, 1), (size, 1, width * channels, channels)) and all(
        each is not None and is_ordinary(each) and _layout(each) == ((channels,), (1,), x.dtype, x.device)
        for each in (layer.weight, layer.bias, layer.running_mean, layer.running_var)
    )


def _write(form: str, operand: Tensor, args: tuple[Any, ...], kwargs: dict[str, object]) -> None:
    if isinstance(args[0], Tensor):
        FORMS[form].write(operand, args, kwargs)
    else:
        _REFLECTED[form](operand, args[0])


def _position(
    form: str, dead: tuple[int, ...], values: tuple[Any, ...], names: tuple[str, ...]
) -> int | None:
    """The argument to overwrite, if any. The last of the `values` are keywords, with these `names`."""
    if torch.compiler.is_compiling() or _is_jit_tracing():  # compilers plan their own memory
        return None
    described = []
    for value in values:
        if type(value) in _PLAIN:
            described.append(value)
        elif is_ordinary(value) and not (value.requires_grad and torch.is_grad_enabled()):
            described.append((value.shape, value.stride(), value.dtype, value.device))
        else:
            return None
    position, device = _fitting(form, dead, names, *described)
    return None if position is None or torch.is_autocast_enabled(device) else position


@functools.lru_cache(maxsize=4096, typed=True)
@undispatched()
def _fitting(
    form: str, dead: tuple[int, ...], names: tuple[str, ...], *described: _Layout | float | str | None
) -> tuple[int | None, str]:
    """Finds the operand that fits by running the operation on miniatures, so that torch's rules decide."""
    layouts = [value for value in described if isinstance(value, tuple)]
    if not all(_can_shrink(shape, strides) for shape, strides, _, _ in layouts):
        return None, ""
    if not isinstance(described[0], tuple) and form not in _REFLECTED:
        return None, ""
    count = len(described) - len(names)
    try:
        small: list[object] = [
            _miniature(*value) if isinstance(value, tuple) else value for value in described
        ]
        args, kwargs = tuple(small[:count]), dict(zip(names, small[count:], strict=True))
        result = _ALLOCATING[form](*args, **kwargs)
        for position in dead:
            operand, layout = args[position], described[position]
            is_usable = isinstance(layout, tuple) and _is_usable(*layout)
            if is_usable and isinstance(operand, Tensor) and _layout(operand) == _layout(result):
                _write(form, operand, args, kwargs)  # some overloads have no in-place form
                return position, operand.device.type
    except (RuntimeError, TypeError):  # if the operation itself is wrong, the real call will say so
        pass
    return None, ""


def _is_usable(shape: _Sizes, strides: _Sizes, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a new tensor could have these very strides. A complex one might carry a lazy conjugation."""
    known = torch.amp.is_autocast_available(device.type)
    return known and not dtype.is_complex and set(strides) <= _steps(shape, strides)


def _layout(tensor: Tensor) -> _Layout:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device


def _long_axes(shape: _Sizes, strides: _Sizes) -> list[tuple[int, int]]:
    return sorted((stride, size) for stride, size in zip(strides, shape, strict=True) if size > 1 and stride)


def _steps(shape: _Sizes, strides: _Sizes) -> set[int]:
    """The running products of the sizes, from the innermost axis out; empty if the elements leave gaps."""
    steps = [1]
    for stride, size in _long_axes(shape, strides):
        if stride != steps[-1]:
            return set()
        steps.append(stride * size)
    return set(steps)


def _can_shrink(shape: _Sizes, strides: _Sizes) -> bool:
    """Whether a miniature can order its axes as the tensor does, ties included."""
    steps, axes = _steps(shape, strides), _long_axes(shape, strides)
    if 0 in shape:
        return False
    if steps:
        return all(not stride or stride in steps or stride > max(steps) for stride in strides)
    return len(dict(axes)) == len(axes)


def _miniature(shape: _Sizes, strides: _Sizes, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Ones, at most two along an axis, with strides in the same order and gaps if the original has any."""
    steps = _steps(shape, strides)
    order = sorted({*steps, *strides} - {0})
    small_strides = [stride and 2 ** (order.index(stride) + (not steps)) for stride in strides]
    ones = torch.ones(sum(small_strides) + 1, dtype=dtype, device=device)
    return ones.as_strided([min(size, 2) for size in shape], small_strides)


@stored_in("fx_passes._in_place")
@NodeTarget("storage")
def no_gradients(values: tuple[tuple[str, object], ...], origin: StoredOrigin, assumed: bool = True) -> None:
    """Raises if autograd is on and a tensor among the labelled inputs and submodules needs gradients."""
    if is_tracing() and recorded(
        no_gradients, (values, origin), kwargs={"assumed": assumed}, proxies_only=True
    ):
        return
    for label, value in values if torch.is_grad_enabled() else ():
        if (path := first_path(value, label, _needs_gradients)) is not None:
            raise GuardError(
                f"{path} needs gradients, but reuse_storage made this module for inference: "
                "it overwrites what backward would read. Call it under torch.no_grad() or "
                "torch.inference_mode(), and train the original"
            )


def _skip_without_gradients(calls: list[Node], names: dict[str, object]) -> dict[str, str]:
    names["_tl_may_need_gradients"] = lambda: (
        is_dynamo_compiling() or slow_path_reasons or torch.is_grad_enabled()
    )
    return {node.name: "None if not _tl_may_need_gradients() else " for node in calls}


CALL_SHORTCUTS[no_gradients] = _skip_without_gradients


def _needs_gradients(tensor: object) -> bool:
    return getattr(tensor, "requires_grad", False)
