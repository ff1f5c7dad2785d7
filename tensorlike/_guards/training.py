"""The guards against the mistakes in training code that raise nothing."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributions import Distribution
from torch.fx import Proxy

from tensorlike._base.compilers import guard
from tensorlike._base.errors import SpecError
from tensorlike._base.level import OFF, current_level, slow_path_reasons
from tensorlike._base.origin import caller
from tensorlike._base.recording import recorder_for
from tensorlike._base.stored import stored_in
from tensorlike._base.torch_private import for_dynamo, is_transformed
from tensorlike._guards.dims import Dims, bindings_of, thread
from tensorlike._guards.enforcing import Error, enforce, enforce_options, fast_spec
from tensorlike._match.fast import FastCheck, generate, remembered
from tensorlike._match.patterns import Leaf
from tensorlike._nodes.distributions import distribution_shapes, shapes_of
from tensorlike._spec.shapes import parse_size
from tensorlike._spec.spec import ShapeLike, SizeLike, Spec, parsed_spec, required, spec_parts

_T = TypeVar("_T")
_MOST_REMEMBERED = 1024
_fast_indices: dict[object, Callable[..., object]] = {}
_fitting_distributions: set[object] = set()


@stored_in("tensorlike")
@guard
def assert_index(
    x: _T, size: "SizeLike | str", *, optional: bool = False, message: str | None = None, error: Error = None
) -> _T:
    """Checks that `x` holds integers from 0 to `size - 1`, and returns `x`. torch would take -1 as the last.

    `size` is a number, a traced size such as `q.shape[-1]`, or text such as `"actions"` whose names the
    running `@checked` call has bound.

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
        elif type(size) is int:
            if (_fast_indices.get(size) or remembered(_fast_indices, size, _fast_index))(x):
                return x
        elif isinstance(size, str) and thread.calls:
            call = thread.calls[-1]
            fast = _fast_indices.get(size) or remembered(_fast_indices, size, _fast_named_index)
            if isinstance(call, dict) and fast(call, x):
                return x
    if isinstance(size, str) and parse_size(size).names():
        if not thread.calls:
            raise SpecError(
                f"assert_index looks {size!r} up in the running @checked call, and there is none; "
                "give the size itself, such as dims['actions'] or q.shape[-1]"
            )
        text, origin = str(Spec(index=size, optional=optional)), caller("assert_index", 0, message, error)
        bindings_of(Dims.current()).match([Leaf(x, text, origin)], {})
    else:
        enforce("assert_index", (x,), Spec(index=required(size, "a size"), optional=optional), message, error)
    return x


def _fast_index(size: int) -> Callable[..., object]:
    return fast_spec(str(Spec(index=size)))


def _fast_named_index(size: str) -> Callable[..., object]:
    return generate(("scope", "x"), [FastCheck("x", parsed_spec(str(Spec(index=size))))], scoped=True)


@stored_in("tensorlike")
@guard
def assert_mask(
    x: _T, dim: int = -1, *, optional: bool = False, message: str | None = None, error: Error = None
) -> _T:
    """Checks that `x` is boolean, with at least one True in each row along `dim`, and returns `x`.

    >>> legal = torch.tensor([[True, False], [False, False]])
    >>> tl.assert_mask(legal)
    Traceback (most recent call last):
    tensorlike.GuardError: legal: expected a mask with a True in each row, got 1 of 2 bad rows in bool[2, 2]
      first at [1] is all False
      guard at ...
    """
    enforce_options("assert_mask", x, optional, message, error, mask=True, dim=dim)
    return x


@stored_in("tensorlike")
@guard
def assert_log_probabilities(
    x: _T,
    *,
    dim: int = -1,
    atol: float | None = None,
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


# In these two, keyword-only defaults would make each call a third slower.
@stored_in("tensorlike")
@guard
def assert_detached(x: _T, optional: bool = False, message: str | None = None, error: Error = None) -> _T:
    """Checks that no gradient can flow back through `x`, and returns `x`.

    >>> target = nn.Linear(4, 1)(torch.zeros(32, 4)) * 0.99
    >>> tl.assert_detached(target)
    Traceback (most recent call last):
    tensorlike.GuardError: target: expected a detached tensor, got f32[32, 1] that requires grad
      it was made by MulBackward0; call .detach(), or compute it under torch.no_grad()
      guard at ...
    """
    if type(x) is Tensor and not (slow_path_reasons or x.requires_grad or is_transformed()):
        return x
    return _detached(x, optional, message, error)


def _detached(x: _T, optional: bool = False, message: str | None = None, error: Error = None) -> _T:
    enforce_options("assert_detached", x, optional, message, error, detached=True)
    return x


@stored_in("tensorlike")
@guard
def assert_requires_grad(
    x: _T, optional: bool = False, message: str | None = None, error: Error = None
) -> _T:
    """Checks that gradients can flow back through `x`, and returns `x`. It holds wherever gradients are off.

    >>> action = torch.distributions.Normal(nn.Parameter(torch.zeros(2)), 1.0).sample()
    >>> tl.assert_requires_grad(action)
    Traceback (most recent call last):
    tensorlike.GuardError: action: expected a tensor that requires grad, got f32[2] that does not
      look for a .detach(), a torch.no_grad(), a sample() in place of rsample(), or frozen parameters
      guard at ...
    """
    if type(x) is Tensor and not slow_path_reasons and (x.requires_grad or not torch.is_grad_enabled()):
        return x
    return _requires_grad(x, optional, message, error)


def _requires_grad(x: _T, optional: bool = False, message: str | None = None, error: Error = None) -> _T:
    enforce_options("assert_requires_grad", x, optional, message, error, requires_grad=True)
    return x


for_dynamo(assert_detached, _detached)
for_dynamo(assert_requires_grad, _requires_grad)


@stored_in("tensorlike")
@guard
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
    key = None
    if not is_dynamo_compiling() and not slow_path_reasons and isinstance(d, Distribution):
        try:
            key = (batch, event, d.batch_shape, d.event_shape)
            if key in _fitting_distributions:
                return d
        except TypeError:  # a list, or symbolic sizes
            key = None
    required(event if batch is None else batch, "a batch or an event shape")
    (batch_text, batch_sizes), (event_text, event_sizes) = map(_shape_parts, (batch, event))
    origin = caller("assert_distribution", 0, message, error)
    shapes = d if isinstance(d, Proxy) else shapes_of(d, optional, origin)
    if shapes is not None:
        distribution_shapes(shapes, (batch_text, event_text), (batch_sizes, event_sizes), optional, origin)
    if key is not None and current_level() != OFF:
        if len(_fitting_distributions) >= _MOST_REMEMBERED:
            _fitting_distributions.clear()
        _fitting_distributions.add(key)
    return d


def _shape_parts(shape: "ShapeLike | None") -> tuple[str, dict[str, object]]:
    return spec_parts(Spec(shape))
