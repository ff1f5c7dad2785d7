"""What a module that is lowered for ONNX calls, and the ONNX nodes that the exporter makes of it.

ONNX has no assertion, and drops whatever no output depends on. So a guard is a `Range` from 0 to 0 whose step
is its verdict: that gives an empty *token*, or fails for a step of 0. onnxruntime then reports the name of
the node, which is the guard's message. A tensor waits for a token by taking it as the axes of an `Unsqueeze`,
which adds none and copies nothing.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import torch
from onnxscript import BOOL, INT64, opset18
from onnxscript.function_libs.torch_lib.registration import torch_op
from onnxscript.onnx_types import TensorType
from torch import SymBool, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fx_passes._lowering.torch_private import is_fixed, map_tensors, tensors_by_path
from tensorlike import SpecError

Token: TypeAlias = Tensor | None  # None until a guard has had to be left to run time
# These take more than their annotations say.
_NOT: Callable[[object], Any] = torch.sym_not
_SCALAR_TENSOR: Callable[..., Tensor] = torch.scalar_tensor
_is_jit_tracing: Callable[[], bool] = vars(torch.jit)["is_tracing"]  # public, but not declared so
op: Any = opset18


@torch.library.custom_op("tensorlike::onnx_require", mutates_args=())
def _require(verdict: Tensor, message: str) -> Tensor:
    if not verdict:
        raise AssertionError(message)
    return torch.empty(0, dtype=torch.int64)


@torch.library.custom_op("tensorlike::onnx_wait", mutates_args=())
def _wait(tensor: Tensor, token: Tensor) -> Tensor:
    return tensor.clone()


@torch.library.custom_op("tensorlike::onnx_size", mutates_args=())
def _size(tensor: Tensor, axis: int) -> Tensor:
    return torch.tensor(tensor.shape[axis])


@torch.library.custom_op("tensorlike::onnx_after_loop", mutates_args=())
def _after_loop(token: Tensor) -> Tensor:
    return token.clone()


def _like(tensor: Tensor, *_: object) -> Tensor:
    """Export would compute `empty_like` of a constant, and take what that holds for the result."""
    blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return torch.empty_like(blank)


_after_loop.register_fake(_like)
_require.register_fake(lambda verdict, message: torch.empty(0, dtype=torch.int64))
_wait.register_fake(_like)
_size.register_fake(lambda tensor, axis: torch.empty((), dtype=torch.int64))


@torch_op("tensorlike::onnx_require", trace_only=True)
def _require_nodes(verdict: BOOL, message: str) -> INT64:
    zero = op.Constant(value_int=0)
    token = op.Range(zero, zero, op.Cast(verdict, to=INT64.dtype))
    token.producer().name = message
    return cast(INT64, op.Identity(token))  # the exporter renames the last node


@torch_op("tensorlike::onnx_wait", trace_only=True)
def _wait_nodes(tensor: TensorType, token: INT64) -> TensorType:
    return cast(TensorType, op.Unsqueeze(tensor, token))


@torch_op("tensorlike::onnx_size", trace_only=True)
def _size_nodes(tensor: TensorType, axis: int) -> INT64:
    return cast(INT64, op.Gather(op.Shape(tensor), op.Constant(value_int=axis)))


@torch_op("tensorlike::onnx_after_loop", trace_only=True)
def _after_loop_nodes(token: INT64) -> INT64:
    """The exporter gives a `Loop`'s first test another version than all other calls of blocks.

    It then cannot inline a block that has only an `If`. This takes the version back.
    """
    loop = cast(Any, token).producer()
    if loop is not None and loop.op_type == "Loop":
        loop.inputs[1].producer().version = None
    return cast(INT64, op.Identity(token))


def _stride_nodes(tensor: TensorType, dim: int) -> INT64:
    return cast(INT64, op.ReduceProd(op.Shape(tensor, start=dim + 1), keepdims=0))


# In a block, torch may read a size from a stride, for an assertion of its own that the exporter then removes.
TRANSLATIONS: dict[Callable[..., object], Callable[..., object]] = {
    torch.ops.aten.sym_stride.int: _stride_nodes
}


def after_loop(token: Token) -> Token:
    return token if token is None or not torch.compiler.is_exporting() else cast(Tensor, _after_loop(token))


def required(token: Token, verdict: Tensor | SymBool | bool, message: str) -> Token:
    """A token that stands for `token` and for this assertion, which runs after those before it."""
    if _is_jit_tracing():
        raise SpecError("jit.trace would drop the guards; call torch.onnx.export without dynamo=False")
    if torch.compiler.is_exporting() and not isinstance(verdict, bool):
        if not isinstance(verdict, Tensor):
            verdict = _SCALAR_TENSOR(verdict, dtype=torch.bool)
        return cast(Tensor, _require(waiting(verdict, token), message))
    if not verdict:
        raise AssertionError(message)
    return token


def waiting(value: Any, token: Token) -> Any:
    """`value`, with tensors that onnxruntime computes only once the guards of `token` have passed."""
    return value if token is None else map_tensors(lambda tensor: _wait(tensor, token), value)


def joined(first: Token, second: Token) -> Token:
    return first if second is None else waiting(second, first)


def finished(result: object, token: Token, inputs: dict[str, object]) -> object:
    """The result of a module, whichever part of which needs all its guards to pass."""
    if torch.compiler.is_exporting():
        token = _with_equal_sizes(token, inputs)
    if token is not None and not tensors_by_path(result):
        raise SpecError("ONNX keeps a guard only if an output depends on it, so return a tensor")
    return waiting(result, token)


def _with_equal_sizes(token: Token, inputs: dict[str, object]) -> Token:
    """Export reads sizes that it has taken for equal from any one input, and onnxruntime compares none."""
    seen: list[tuple[str, Tensor, int]] = []
    for path, tensor in tensors_by_path(inputs).items():
        for axis, size in enumerate(tensor.shape):
            if is_fixed(size):
                continue
            words = f"{'.'.join(map(str, path))}.shape[{axis}]"
            same = next(
                (each for each in seen if statically_known_true(each[1].shape[each[2]] == size)), None
            )
            if same is not None:
                verdict = _size(same[1], same[2]) == _size(tensor, axis)
                token = required(token, verdict, f"the exported graph holds only if {words} == {same[0]}")
            seen.append((words, tensor, axis))
    return token


def measured(name: str, value: Any, /, *args: int, **kwargs: int) -> object:
    """A tensor's `shape`, `size`, `numel` or `len`, in numbers of which export knows nothing.

    It would decide a condition on its own symbols from what it assumes of them, which ONNX does not check.
    """
    if not (isinstance(value, Tensor) and torch.compiler.is_exporting()):
        read = getattr(value, "__len__" if name == "len" else name)
        return read if name == "shape" else read(*args, **kwargs)
    sizes = [size if is_fixed(size) else _size(value, axis).item() for axis, size in enumerate(value.shape)]
    axes = [0] if name == "len" else [*args, *kwargs.values()]
    if axes:
        return sizes[axes[0]]
    return torch.Size(sizes) if name in ("shape", "size") else math.prod(sizes)


def both(first: Any, second: Any) -> Any:
    """`first & second`. The exporter cannot join a plain bool with a condition on sizes."""
    if {type(first), type(second)} != {bool, SymBool}:
        return first & second
    plain, other = (first, second) if type(first) is bool else (second, first)
    return plain and other


def either(first: Any, second: Any) -> Any:
    """The same for `first | second`."""
    if {type(first), type(second)} != {bool, SymBool}:
        return first | second
    plain, other = (first, second) if type(first) is bool else (second, first)
    return plain or other


def same_sizes(first: list[int], second: list[int]) -> Any:
    return functools.reduce(both, map(operator.eq, first, second), len(first) == len(second))


def chosen(condition: SymBool | bool, if_true: Any, if_false: Any) -> Any:
    """`if_true if condition else if_false`, which leaves a condition on sizes to run time."""
    if not isinstance(condition, SymBool):
        return if_true if condition else if_false
    if all(isinstance(value, (bool, SymBool)) for value in (if_true, if_false)):
        return either(both(condition, if_true), both(_NOT(condition), if_false))
    if all(isinstance(value, (int, SymInt)) for value in (if_true, if_false)):
        return if_false + _SCALAR_TENSOR(condition, dtype=torch.int64).item() * (if_true - if_false)
    if isinstance(if_true, (tuple, list)) and len(if_true) == len(if_false):
        return torch.Size([chosen(condition, *pair) for pair in zip(if_true, if_false, strict=True)])
    if statically_known_true(condition) or statically_known_true(_NOT(condition)):
        return if_true if condition else if_false
    raise SpecError("in ONNX the rank of a shape cannot depend on a size; split the Spec's alternatives")


def broadcast(first: list[int], second: list[int]) -> tuple[bool, list[int]]:
    """Whether two shapes broadcast, and to what, without a decision on any size."""
    rank = max(len(first), len(second))
    pairs = list(zip(*([1] * (rank - len(sizes)) + list(sizes) for sizes in (first, second)), strict=True))
    fits = True
    for left, right in pairs:
        fits = both(fits, either(left == right, either(left == 1, right == 1)))
    return fits, [chosen(left == 1, right, left) for left, right in pairs]


def among(tensor: Tensor, members: Tensor) -> Tensor:
    """`torch.isin`, which may search in a way that ONNX lacks."""
    return (tensor.unsqueeze(-1) == members).any(-1)


def everywhere(mask: Tensor) -> Tensor:
    """`mask.all()`, which onnxruntime 1.23 takes to be false for an empty batch."""
    return mask.logical_not().sum() == 0
