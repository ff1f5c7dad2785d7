"""The guards against the mistakes in training code that raise nothing."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, SupportsFloat, SupportsIndex, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributions import Distribution
from torch.fx import Proxy

from tensorlike._base.compilers import NO_STRAY, behind, fronted_by, guard
from tensorlike._base.deferring import is_deferring
from tensorlike._base.errors import SpecError
from tensorlike._base.level import OFF, VALUES, current_level, slow_path_reasons
from tensorlike._base.limits import require_small_options
from tensorlike._base.origin import caller
from tensorlike._base.recording import recorder_for, stock_trace
from tensorlike._base.stored import stored_in
from tensorlike._base.symbolic import is_jit_size
from tensorlike._base.torch_private import is_intercepted, is_transformed
from tensorlike._guards.dims import Dims, bindings_of, thread
from tensorlike._guards.enforcing import Error, enforce, enforce_options, fast_spec
from tensorlike._match.fast import FastCheck, generate, remembered
from tensorlike._match.matcher import value_text
from tensorlike._match.patterns import Leaf
from tensorlike._nodes.distributions import distribution_shapes, shapes_of
from tensorlike._proxies.stock_tracing import StockTrace
from tensorlike._spec.arrays import describe
from tensorlike._spec.dtypes import admits
from tensorlike._spec.shapes import parse_size
from tensorlike._spec.spec import ShapeLike, SizeLike, Spec, parsed_spec, required, spec_parts

_T = TypeVar("_T")
_MOST_REMEMBERED = 1024
_fast_indices: dict[object, Callable[..., object]] = {}
_latest_shapes: dict[object, dict[object, tuple[torch.Size, torch.Size]]] = {}  # by batch and by event


@stored_in("tensorlike")
@guard
def assert_index(
    x: _T,
    size: "SizeLike | str | Sequence[SizeLike]",
    *,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> _T:
    """Checks that `x` holds integers from 0 to `size - 1`, and returns `x`. torch would take -1 as the last.

    `size` is a number, a traced size such as `q.shape[-1]`, or text such as `"actions"` whose names the
    running `@checked` call has bound. A list or an array gives each column a size, as for `MultiDiscrete`.

    >>> action = torch.tensor([0, 3, -1])
    >>> tl.assert_index(action, 4)
    Traceback (most recent call last):
    tensorlike.GuardError: action: expected indices in 0..3, got 1 of 3 bad values in i64[3]
      first at [2] = -1
      guard at ...
    """
    if not is_dynamo_compiling():
        if slow_path_reasons:
            if current_level() == OFF and recorder_for(x, size) is None:
                return x
        elif type(size) is int or (not isinstance(size, bool) and isinstance(size, Integral)):
            if (_fast_indices.get(size) or remembered(_fast_indices, size, _fast_index))(x):
                return x
        elif isinstance(size, str) and thread.calls:
            call = thread.calls[-1]
            fast = _fast_indices.get(size) or remembered(_fast_indices, size, _fast_named_index)
            if isinstance(call, dict) and fast(call, x):
                return x
    if not is_dynamo_compiling():
        require_small_options({"size": size})
    _require_integers(size)
    found = describe(size)
    if isinstance(size, str) and parse_size(size).names():
        if not thread.calls:
            raise SpecError(
                f"assert_index looks {size!r} up in the running @checked call, and there is none; "
                "give the size itself, such as dims['actions'] or q.shape[-1]"
            )
        text, origin = str(Spec(index=size, optional=optional)), caller("assert_index", 0, message, error)
        bindings_of(Dims.current()).match([Leaf(x, text, origin)], {})
    elif isinstance(size, Tensor) and not is_jit_size(size):
        enforce_options("assert_index", x, optional, message, error, dtype="integer")
        enforce_options("assert_index", x, optional, message, error, low=0, high=size.long() - 1)
    elif isinstance(size, (list, tuple)) or (found is not None and len(found.shape or ()) > 0):
        enforce_options("assert_index", x, optional, message, error, dtype="integer", low=0, below=size)
    else:
        spec = Spec(index=cast(SizeLike, required(size, "a size")), optional=optional)
        enforce("assert_index", (x,), spec, message, error)
    return x


def _require_integers(size: object) -> None:
    """Sizes for each column become bounds, which could be any number."""
    found = describe(size)
    if isinstance(size, (float, bool)) or (found is not None and not admits(("integer",), found.dtype)):
        got = size if found is None else value_text(size)
        raise SpecError(f"the size for an index must be an integer, got {got}")
    for part in size if isinstance(size, (list, tuple)) else ():
        _require_integers(part)


def _fast_index(size: SizeLike) -> Callable[..., object]:
    return fast_spec(str(Spec(index=size)))


def _fast_named_index(size: str) -> Callable[..., object]:
    return generate(("scope", "x"), [FastCheck("x", parsed_spec(str(Spec(index=size))))], scoped=True)


def _is_surely_a_mask(x: object, dim: SupportsIndex) -> bool:
    """The check is so short that the way through generated code would add half to its time."""
    if type(x) is not Tensor or x.dtype is not torch.bool or type(dim) is not int or not x.ndim:
        return False
    try:
        is_plain = current_level() == VALUES and not (is_intercepted() or is_deferring())
        return is_plain and x.any(dim).all().item() is True
    except (IndexError, RuntimeError):  # the matcher says why
        return False


@stored_in("tensorlike")
@guard
def assert_mask(
    x: _T, dim: SupportsIndex = -1, *, optional: bool = False, message: str | None = None, error: Error = None
) -> _T:
    """Checks that `x` is boolean, with at least one True in each row along `dim`, and returns `x`.

    >>> legal = torch.tensor([[True, False], [False, False]])
    >>> tl.assert_mask(legal)
    Traceback (most recent call last):
    tensorlike.GuardError: legal: expected a mask with a True in each row, got 1 of 2 bad rows in bool[2, 2]
      first at [1] is all False
      guard at ...
    """
    if is_dynamo_compiling() or slow_path_reasons or not _is_surely_a_mask(x, dim):
        enforce_options("assert_mask", x, optional, message, error, dtype="bool", mask=True, dim=dim)
    return x


@stored_in("tensorlike")
@guard
def assert_log_probabilities(
    x: _T,
    *,
    dim: SupportsIndex = -1,
    atol: SupportsFloat | None = None,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> _T:
    """Checks that the exponentials of each row along `dim` sum to 1, and returns `x`. It allows `-inf`.

    >>> tl.assert_log_probabilities(torch.tensor([0.0, -torch.inf]).log_softmax(-1))
    tensor([0., -inf])
    """
    name = "assert_log_probabilities"
    enforce_options(name, x, optional, message, error, log_probabilities=True, dim=dim, atol=atol)
    return x


def _front_of_detached(
    x: Any, stray: object = NO_STRAY, optional: bool = False, message: str | None = None, error: Error = None
) -> object:
    if (
        type(x) is Tensor
        and stray is NO_STRAY
        and not (slow_path_reasons or x.requires_grad or is_transformed())
    ):
        return x
    return behind(_front_of_detached, stray, x, optional=optional, message=message, error=error)


@stored_in("tensorlike")
@guard
@fronted_by(_front_of_detached)
def assert_detached(x: _T, *, optional: bool = False, message: str | None = None, error: Error = None) -> _T:
    """Checks that no gradient can flow back through `x`, and returns `x`.

    >>> target = nn.Linear(4, 1)(torch.zeros(32, 4)) * 0.99
    >>> tl.assert_detached(target)
    Traceback (most recent call last):
    tensorlike.GuardError: target: expected a detached tensor, got f32[32, 1] that requires grad
      it was made by MulBackward0; call .detach(), or use torch.no_grad(), which symbolic_trace ignores
      guard at ...
    """
    enforce_options("assert_detached", x, optional, message, error, detached=True)
    return x


def _front_of_requires_grad(
    x: Any, stray: object = NO_STRAY, optional: bool = False, message: str | None = None, error: Error = None
) -> object:
    is_plain = type(x) is Tensor and stray is NO_STRAY and not slow_path_reasons
    if is_plain and (x.requires_grad or not torch.is_grad_enabled()):
        return x
    return behind(_front_of_requires_grad, stray, x, optional=optional, message=message, error=error)


@stored_in("tensorlike")
@guard
@fronted_by(_front_of_requires_grad)
def assert_requires_grad(
    x: _T, *, optional: bool = False, message: str | None = None, error: Error = None
) -> _T:
    """Checks that gradients can flow back through `x`, and returns `x`. It holds wherever gradients are off.

    >>> action = torch.distributions.Normal(nn.Parameter(torch.zeros(2)), 1.0).sample()
    >>> tl.assert_requires_grad(action)
    Traceback (most recent call last):
    tensorlike.GuardError: action: expected a tensor that requires grad, got f32[2] that does not
      look for a .detach(), a torch.no_grad(), a sample() in place of rsample(), or frozen parameters
      guard at ...
    """
    trace = None if is_dynamo_compiling() else stock_trace()
    # The stock tracer leaves a `no_grad` block out of the graph, where the guard would then ask too much.
    is_exempt = isinstance(trace, StockTrace) and trace.began_with_gradients and not torch.is_grad_enabled()
    enforce_options(
        "assert_requires_grad", x, optional, message, error, requires_grad=None if is_exempt else True
    )
    return x


def _front_of_distribution(
    d: Any,
    batch: object = None,
    event: object = None,
    stray: object = NO_STRAY,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> object:
    """Remembers the shapes that passed last."""
    may_remember = isinstance(d, Distribution) and stray is NO_STRAY and not slow_path_reasons
    if may_remember:
        try:
            batch_shape, event_shape = _latest_shapes[batch][event]
            if d.batch_shape == batch_shape and d.event_shape == event_shape:
                return d
        except (KeyError, TypeError):
            pass
    behind(_front_of_distribution, stray, d, batch, event, optional=optional, message=message, error=error)
    if may_remember and all([_is_plain(shape) for shape in (batch, event, d.batch_shape, d.event_shape)]):
        if sum(map(len, _latest_shapes.values())) >= _MOST_REMEMBERED:
            _latest_shapes.clear()
        _latest_shapes.setdefault(batch, {})[event] = (d.batch_shape, d.event_shape)
    return d


def _is_plain(shape: object) -> bool:
    parts = shape if isinstance(shape, tuple) else (shape,)
    return all([part is None or type(part) in (int, str) for part in parts])


@stored_in("tensorlike")
@guard
@fronted_by(_front_of_distribution)
def assert_distribution(
    d: _T,
    batch: "ShapeLike | None" = None,
    event: "ShapeLike | None" = None,
    *,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> _T:
    """Checks the `batch_shape` and the `event_shape` of a torch distribution, and returns it.

    Each is a shape as `assert_shape` takes it, and the two share their names. `log_prob` sums over the
    event's axes and keeps the batch's, so an action's axis among the batch's gives a number per component.

    >>> policy = torch.distributions.Normal(torch.zeros(32, 6), 1.0)
    >>> tl.assert_distribution(policy, batch="batch", event="actions")
    Traceback (most recent call last):
    tensorlike.GuardError: policy.batch_shape: expected [batch], got [32, 6]
      log_prob would not sum over the last axis; Independent(policy, 1) does
      guard at ...
    """
    required(event if batch is None else batch, "a batch or an event shape")
    (batch_text, batch_sizes), (event_text, event_sizes) = spec_parts(Spec(batch)), spec_parts(Spec(event))
    origin = caller("assert_distribution", 0, message, error)
    shapes = d if isinstance(d, Proxy) else shapes_of(d, optional, origin)
    if shapes is not None:
        distribution_shapes(shapes, (batch_text, event_text), (batch_sizes, event_sizes), optional, origin)
    return d
