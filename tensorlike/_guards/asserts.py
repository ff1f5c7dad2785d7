"""The guards on single values that model code calls."""

from collections.abc import Collection
from typing import Literal, SupportsFloat, SupportsIndex, TypeVar, cast, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from typing_extensions import TypeIs

from tensorlike import _nodes
from tensorlike._base.compilers import fronted_by, guard
from tensorlike._base.errors import SpecError
from tensorlike._base.level import slow_path_reasons
from tensorlike._base.limits import quoted, shortened
from tensorlike._base.origin import caller
from tensorlike._base.stored import stored_in
from tensorlike._base.torch_private import Function, for_dynamo
from tensorlike._guards.conditions import require_as_written
from tensorlike._guards.enforcing import Error, enforce, enforce_options, fast_assert_shape, fast_spec
from tensorlike._match.values import CHECK_FAILED
from tensorlike._nodes.targets import NOT_NONE, TENSOR
from tensorlike._proxies.predictions import is_known_not_to_be_a_tensor
from tensorlike._spec.spec import BoundLike, ShapeLike, Spec, required, spec_parts

_T = TypeVar("_T")


def _public(function: Function) -> Function:
    return stored_in("tensorlike._guards")(guard(function))


@overload
def assert_is_tensor_like(
    something: object, *, optional: Literal[False] = False, message: str | None = None, error: Error = None
) -> Tensor: ...
@overload
def assert_is_tensor_like(
    something: object, *, optional: bool, message: str | None = None, error: Error = None
) -> Tensor | None: ...
def assert_is_tensor_like(  # Keyword-only defaults would make each call a third slower.
    something: object, optional: bool = False, message: str | None = None, error: Error = None
) -> object:
    """Checks, at every level, that `something` is a tensor or an FX Proxy, and returns it as a `Tensor`.

    Use it in place of `assert isinstance(x, Tensor)`, which fails under the tracer.

    >>> tl.assert_is_tensor_like(nn.Identity()(torch.ones(2)))  # type checkers see a Tensor
    tensor([1., 1.])
    """
    if isinstance(something, Tensor) and not slow_path_reasons:
        return something
    return _tensor_like(something, optional, message, error)


def _tensor_like(
    something: object, optional: bool = False, message: str | None = None, error: Error = None
) -> object:
    kind = TENSOR + "?" if optional else TENSOR
    _nodes.has_type(something, kind, caller("assert_is_tensor_like", 0, message, error))
    return something


_public(assert_is_tensor_like)  # pyre wants no decorator on an overloaded function
for_dynamo(assert_is_tensor_like, _tensor_like)


@_public
def is_tensor_like(something: object) -> TypeIs[Tensor]:
    """Whether `something` is a tensor or an FX Proxy. The graph then assumes that the Proxy is a tensor.

    >>> tl.is_tensor_like(torch.ones(2)), tl.is_tensor_like([1.0, 1.0])
    (True, False)
    """
    if isinstance(something, Tensor):
        return True
    if not isinstance(something, Proxy) or is_known_not_to_be_a_tensor(something):
        return False
    _nodes.has_type(something, TENSOR, caller("is_tensor_like", 0), assumed=True)
    return True


@_public
def assert_not_none(x: _T | None, *, message: str | None = None, error: Error = None) -> _T:
    """Checks, at every level, that `x` is not None, and returns it without None in its type.

    >>> tl.assert_not_none(nn.Linear(4, 2).bias).shape
    torch.Size([2])
    """
    if x is None or isinstance(x, Proxy) or (isinstance(x, Tensor) and slow_path_reasons):
        _nodes.has_type(x, NOT_NONE, caller("assert_not_none", 0, message, error))
    return cast(_T, x)


@_public
@fronted_by(fast_assert_shape)
def assert_shape(
    x: _T, shape: ShapeLike, *, optional: bool = False, message: str | None = None, error: Error = None
) -> _T:
    """Checks the shape of `x`, and returns `x`.

    `shape` is text such as `"batch 4"`, or a tuple such as `("batch", n, None)`. A name holds within this one
    call; `Dims` and `@checked` share names. As for the other guards, `optional=True` lets None through,
    `message` adds your words to the error, and `error` names another exception class to raise.

    >>> state = tl.assert_shape(torch.zeros(32, 8), "batch 8")
    >>> tl.assert_shape(state, "batch 4")
    Traceback (most recent call last):
    tensorlike.GuardError: state: expected [batch, 4], got f32[32, 8]
      guard at ...
    """
    enforce("assert_shape", (x,), Spec(required(shape, "a shape"), optional=optional), message, error)
    return x


@_public
def assert_matches(
    x: _T, spec: Spec, *, optional: bool = False, message: str | None = None, error: Error = None
) -> _T:
    """Checks everything that `spec` says about `x`, and returns `x`.

    >>> actions = torch.tensor([0, 3, 1])
    >>> tl.assert_matches(actions, tl.Spec("batch", dtype="integer", low=0, below=4))
    tensor([0, 3, 1])
    """
    if not isinstance(spec, Spec):
        raise SpecError(f"assert_matches takes a Spec, got {quoted(spec)}; assert_shape takes a bare shape")
    text, sizes = spec_parts(spec)
    if is_dynamo_compiling() or slow_path_reasons or sizes or not fast_spec(text)(x):
        enforce("assert_matches", (x,), spec.replace(optional=True) if optional else spec, message, error)
    return x


@_public
def assert_rank(
    x: _T,
    rank: SupportsIndex | Collection[SupportsIndex],
    *,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> _T:
    """Checks that `x` has `rank` axes, or one of several such numbers, and returns `x`.

    >>> tl.assert_rank(torch.zeros(3, 64, 64), (3, 4)).shape  # an image, with or without a batch axis
    torch.Size([3, 64, 64])
    """
    enforce_options("assert_rank", x, optional, message, error, rank=required(rank, "a rank"))
    return x


@_public
def assert_dtype(
    x: _T, dtype: object, *, optional: bool = False, message: str | None = None, error: Error = None
) -> _T:
    """Checks `x` against a dtype, a family such as `"floating"` or a collection of these, and returns it.

    >>> reward = tl.assert_dtype(torch.zeros(32, dtype=torch.float64), "floating")
    >>> tl.assert_dtype(reward, torch.float32)
    Traceback (most recent call last):
    tensorlike.GuardError: reward: expected dtype f32, got f64[32]
      guard at ...
    """
    enforce_options("assert_dtype", x, optional, message, error, dtype=required(dtype, "a dtype"))
    return x


@_public
def assert_device(
    x: _T,
    device: str | torch.device,
    *,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> _T:
    """Checks that `x` is on `device`, and returns `x`. A bare type, such as `"cuda"`, admits every index.

    >>> tl.assert_device(torch.zeros(2), nn.Linear(2, 1).weight.device)
    tensor([0., 0.])
    """
    enforce_options("assert_device", x, optional, message, error, device=required(device, "a device"))
    return x


@_public
def assert_same_shape(
    first: object,
    second: object,
    /,
    *more: object,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> None:
    """Checks that all the tensors have one shape. With `optional`, those that are None are left out.

    >>> q, target = torch.zeros(32, 1), torch.zeros(32)  # `q - target` would silently be [32, 32]
    >>> tl.assert_same_shape(q, target)
    Traceback (most recent call last):
    tensorlike.GuardError: target: expected [*shape], got f32[32]
      shape is [32, 1], set by q (f32[32, 1])
      guard at ...
    """
    values = [first, second, *more]
    if is_dynamo_compiling() or slow_path_reasons or not fast_spec("[*shape]", len(values))(*values):
        enforce("assert_same_shape", values, Spec("*shape", optional=optional), message, error)


@_public
def assert_broadcastable(
    first: object,
    second: object,
    /,
    *more: object,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> None:
    """Checks that all the tensors broadcast together. With `optional`, those that are None are left out.

    >>> scores, mask = torch.zeros(32, 4, 10), torch.ones(32, 1, 10)
    >>> tl.assert_broadcastable(scores, mask)
    """
    values = [first, second, *more]
    enforce("assert_broadcastable", values, Spec("*#shape", optional=optional), message, error)


@_public
def assert_finite(x: _T, *, optional: bool = False, message: str | None = None, error: Error = None) -> _T:
    """Checks that `x` holds no NaN and no infinity, and returns `x`.

    >>> log_p = torch.tensor([0.5, 0.0]).log()
    >>> tl.assert_finite(log_p)
    Traceback (most recent call last):
    tensorlike.GuardError: log_p: expected finite values, got 1 of 2 bad values in f32[2]
      first at [1] = -inf
      guard at ...
    """
    enforce_options("assert_finite", x, optional, message, error, finite=True)
    return x


@_public
def assert_in_range(
    x: _T,
    low: "BoundLike | Tensor | None" = None,
    high: "BoundLike | Tensor | None" = None,
    *,
    atol: SupportsFloat | None = None,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> _T:
    """Checks that `low <= x <= high` everywhere, to within `atol`, and returns `x`. NaN is in no range.

    A bound is a number, a nested list or a tensor that broadcasts with `x`, or None for an open end.

    >>> tl.assert_in_range(torch.tensor([0.5, -2.0]), low=[-1, -2], high=1)
    tensor([ 0.5000, -2.0000])
    """
    required(high if low is None else low, "a low or a high bound")
    enforce_options("assert_in_range", x, optional, message, error, low=low, high=high, atol=atol)
    return x


@_public
def assert_one_hot(
    x: _T,
    *,
    dim: SupportsIndex = -1,
    atol: SupportsFloat | None = None,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> _T:
    """Checks that each row of `x` along `dim` has a single 1 and otherwise 0, and returns `x`.

    >>> tl.assert_one_hot(torch.tensor([[0, 0, 1], [1, 0, 0]])).argmax(-1)
    tensor([2, 0])
    """
    enforce_options("assert_one_hot", x, optional, message, error, one_hot=True, dim=dim, atol=atol)
    return x


@_public
def assert_probabilities(
    x: _T,
    *,
    dim: SupportsIndex = -1,
    atol: SupportsFloat | None = None,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> _T:
    """Checks that no value is negative and that each row along `dim` sums to 1, and returns `x`.

    By default, `atol` allows for the rounding of a softmax of that length and dtype.

    >>> tl.assert_probabilities(torch.zeros(4).softmax(-1))
    tensor([0.2500, 0.2500, 0.2500, 0.2500])
    """
    enforce_options(
        "assert_probabilities", x, optional, message, error, probabilities=True, dim=dim, atol=atol
    )
    return x


@_public
def check(
    condition: object,
    template: str = CHECK_FAILED,
    *values: object,
    message: str | None = None,
    error: Error = None,
) -> None:
    """An `assert` that stays in a traced graph. A tensor as `condition` must be true everywhere.

    On failure the message is `template.format(*values)`; an f-string would be filled in while tracing.
    Without a template, it shows the condition and the values in it.

    >>> x = torch.zeros(32, 5)
    >>> tl.check(x.shape[1] % 2 == 0, "expected an even width, got {}", x.shape[1])
    Traceback (most recent call last):
    tensorlike.GuardError: expected an even width, got 5
      guard at ...
    """
    if is_dynamo_compiling() or condition is not True or slow_path_reasons:
        if not isinstance(template, str):
            raise SpecError(f"the template of check must be text, got {type(template).__name__}")
        origin = caller("check", None, message, error)
        if template == CHECK_FAILED and not values:
            require_as_written(condition, origin)
        else:
            shown = values if is_dynamo_compiling() else tuple(map(shortened, values))
            _nodes.require(condition, template, shown, origin)
