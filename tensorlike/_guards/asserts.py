"""The guards that model code calls. Each tries a fast path, then hands over to the nodes' functions."""

import functools
from collections.abc import Callable, Collection
from typing import Any, Literal, TypeAlias, TypeVar, cast, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from typing_extensions import TypeIs

from tensorlike import _nodes
from tensorlike._base.compilers import guard
from tensorlike._base.errors import SpecError
from tensorlike._base.level import OFF, current_level, slow_path_reasons
from tensorlike._base.origin import caller
from tensorlike._base.recording import recorder_for
from tensorlike._base.stored import stored_in
from tensorlike._base.torch_private import for_dynamo
from tensorlike._guards.bindings import Bindings
from tensorlike._match.fast import Entry, generate, remembered
from tensorlike._match.patterns import Leaf
from tensorlike._nodes.targets import NOT_NONE, TENSOR
from tensorlike._proxies.predictions import is_known_not_to_be_a_tensor
from tensorlike._spec.spec import BoundLike, ShapeLike, Spec, parsed_spec, ranks_shape, required, spec_parts
from tensorlike._spec.tensor_bounds import as_option, is_mutable, varies

_T = TypeVar("_T")
Error: TypeAlias = "type[BaseException] | None"


def _spec_from(options: dict[str, Any]) -> Spec:
    if "rank" in options:
        return Spec(ranks_shape(options["rank"]), optional=options.get("optional", False))
    return Spec(**options)


def _acceptor(spec: Spec, count: int = 1) -> Callable[..., Any]:
    text, sizes = spec_parts(spec)
    if sizes:
        raise TypeError("traced sizes must stay out of the cache")
    entries = [Entry(f"v{index}", parsed_spec(text)) for index in range(count)]
    return generate([entry.value for entry in entries], entries)


def _is_traced(option: object) -> bool:
    """Whether an option's value is known only at run time, so that a Spec's text cannot hold it."""
    if isinstance(option, (tuple, list)):
        return any([_is_traced(part) for part in option])
    return isinstance(option, Proxy) or varies(option)


_fast_shapes: dict[ShapeLike, Callable[..., Any]] = {}


def _fast_shape(shape: ShapeLike) -> Callable[..., Any]:
    """A function of a value and `shape`."""
    if isinstance(shape, str):
        return generate(("x", "shape"), [Entry("x", parsed_spec(str(Spec(shape))))])
    # Sizes vary without end, as sequence lengths do, so the code reads them from the tuple.
    if not isinstance(shape, tuple) or _is_traced(shape):
        raise TypeError("traced sizes must stay out of the cache")
    return _fast_sizes(tuple(int if type(size) is int else size for size in shape))


@functools.lru_cache(maxsize=1024)
def _fast_sizes(form: tuple[Any, ...]) -> Callable[..., Any]:
    """`_fast_shape` for a tuple that has `int` in place of each size."""
    givens = {f"{{{index}}}": f"shape[{index}]" for index, size in enumerate(form) if size is int}
    axes = [f"{{{index}}}" if size is int else size for index, size in enumerate(form)]
    return generate(("x", "shape"), [Entry("x", parsed_spec(str(Spec(axes))))], givens=givens)


@functools.lru_cache(maxsize=1024)
def _fast_spec(spec: Spec, count: int = 1) -> Callable[..., Any]:
    return _acceptor(spec, count)


@functools.lru_cache(maxsize=1024, typed=True)
def _fast_options(**options: Any) -> Callable[..., Any]:
    if any(_is_traced(option) or is_mutable(option) for option in options.values()):
        raise TypeError("traced values and arrays must stay out of the cache")
    return _acceptor(_spec_from(options))


def _enforce(name: str, values: tuple[Any, ...], spec: Spec, message: str | None, error: Error) -> None:
    text, sizes = spec_parts(spec)
    if current_level() != OFF or recorder_for(values, sizes) is not None:
        leaves = [
            Leaf(value, text, caller(name, index, message, error)) for index, value in enumerate(values)
        ]
        Bindings({}).match(leaves, sizes)


def _guard_options(
    name: str, x: object, optional: bool, message: str | None, error: Error, **options: Any
) -> None:
    if not is_dynamo_compiling():
        if slow_path_reasons:
            if current_level() == OFF and recorder_for(x, options) is None:
                return
        elif not isinstance(x, Proxy):
            try:
                if _fast_options(**options)(x):
                    return
            except TypeError:
                pass
    options = {
        key: as_option(value) if key in ("low", "high", "atol") else value
        for key, value in {**options, "optional": optional}.items()
        if value is not None
    }
    if any([_is_traced(option) for option in options.values()]):
        _nodes.match_options(x, options, caller(name, 0, message, error))
    else:
        _enforce(name, (x,), _spec_from(options), message, error)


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
) -> Any:
    """Returns `something` typed as a `Tensor`, if it is one or a Proxy. This holds at every level."""
    if isinstance(something, Tensor) and not slow_path_reasons:
        return something
    return _tensor_like(something, optional, message, error)


stored_in("tensorlike._guards")(assert_is_tensor_like)  # as a decorator, pyre wants it on the overloads too


def _tensor_like(
    something: object, optional: bool = False, message: str | None = None, error: Error = None
) -> Any:
    kind = TENSOR + "?" if optional else TENSOR
    _nodes.has_type(something, kind, caller("assert_is_tensor_like", 0, message, error))
    return something


guard(assert_is_tensor_like)  # pyre wants no decorator on an overloaded function
for_dynamo(assert_is_tensor_like, _tensor_like)


@stored_in("tensorlike._guards")
@guard
def is_tensor_like(something: object) -> TypeIs[Tensor]:
    """Whether `something` is a tensor or a Proxy. The graph then assumes that the Proxy is a tensor."""
    if isinstance(something, Tensor):
        return True
    if not isinstance(something, Proxy) or is_known_not_to_be_a_tensor(something):
        return False
    _nodes.has_type(something, TENSOR, caller("is_tensor_like", 0), assumed=True)
    return True


@stored_in("tensorlike._guards")
@guard
def assert_not_none(x: _T | None, *, message: str | None = None, error: Error = None) -> _T:
    """Returns `x` without None in its type. This holds at every level."""
    if x is None or isinstance(x, Proxy) or (isinstance(x, Tensor) and slow_path_reasons):
        _nodes.has_type(x, NOT_NONE, caller("assert_not_none", 0, message, error))
    return cast(_T, x)


@stored_in("tensorlike._guards")
@guard
def assert_shape(
    x: _T, shape: ShapeLike, *, optional: bool = False, message: str | None = None, error: Error = None
) -> _T:
    """Checks `x` against shape text such as `"batch 4"`, or a tuple such as `("batch", n, None)`.

    Names bind within this one call; use `Dims` to share them.
    """
    if not is_dynamo_compiling():
        if not slow_path_reasons:
            try:
                fast = _fast_shapes[shape]
            except (KeyError, TypeError):
                fast = remembered(_fast_shapes, shape, _fast_shape)
            if fast(x, shape):
                return x
        elif current_level() == OFF and recorder_for(x, shape) is None:
            return x
    _enforce("assert_shape", (x,), Spec(required(shape, "a shape"), optional=optional), message, error)
    return x


@stored_in("tensorlike._guards")
@guard
def assert_matches(
    x: _T, spec: Spec, *, optional: bool = False, message: str | None = None, error: Error = None
) -> _T:
    """Checks everything that `spec` says."""
    if not isinstance(spec, Spec):
        raise SpecError(f"assert_matches takes a Spec, got {spec!r}; assert_shape takes a bare shape")
    if is_dynamo_compiling() or slow_path_reasons or spec_parts(spec)[1] or not _fast_spec(spec)(x):
        _enforce("assert_matches", (x,), spec.replace(optional=True) if optional else spec, message, error)
    return x


@stored_in("tensorlike._guards")
@guard
def assert_rank(
    x: _T,
    rank: int | Collection[int],
    *,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> _T:
    """Checks that `x` has this many axes, or one of these numbers."""
    _guard_options("assert_rank", x, optional, message, error, rank=required(rank, "a rank"))
    return x


@stored_in("tensorlike._guards")
@guard
def assert_dtype(
    x: _T, dtype: object, *, optional: bool = False, message: str | None = None, error: Error = None
) -> _T:
    """Checks `x` against a dtype, a family such as `"floating"`, or a collection of these."""
    _guard_options("assert_dtype", x, optional, message, error, dtype=required(dtype, "a dtype"))
    return x


@stored_in("tensorlike._guards")
@guard
def assert_device(
    x: _T,
    device: str | torch.device,
    *,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> _T:
    """Checks that `x` is on `device`. A type without an index, such as `"cuda"`, admits every index."""
    _guard_options("assert_device", x, optional, message, error, device=required(device, "a device"))
    return x


_SAME = Spec("*shape")


@stored_in("tensorlike._guards")
@guard
def assert_same_shape(
    first: object,
    second: object,
    /,
    *more: object,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> None:
    """Checks that all the tensors have one shape. With `optional`, those that are None are left out."""
    values = [first, second, *more]
    if is_dynamo_compiling() or slow_path_reasons or not _fast_spec(_SAME, len(values))(*values):
        _enforce("assert_same_shape", tuple(values), Spec("*shape", optional=optional), message, error)


@stored_in("tensorlike._guards")
@guard
def assert_broadcastable(
    first: object,
    second: object,
    /,
    *more: object,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> None:
    """Checks that all the tensors broadcast together. With `optional`, those that are None are left out."""
    _enforce(
        "assert_broadcastable", (first, second, *more), Spec("*#shape", optional=optional), message, error
    )


@stored_in("tensorlike._guards")
@guard
def assert_finite(x: _T, *, optional: bool = False, message: str | None = None, error: Error = None) -> _T:
    """Checks that `x` holds no NaN and no infinity."""
    _guard_options("assert_finite", x, optional, message, error, finite=True)
    return x


@stored_in("tensorlike._guards")
@guard
def assert_in_range(
    x: _T,
    low: "BoundLike | Tensor | None" = None,
    high: "BoundLike | Tensor | None" = None,
    *,
    atol: float | None = None,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> _T:
    """Checks `low <= x <= high` everywhere; NaN is in no range. A bound may be None, or a tensor."""
    required(high if low is None else low, "a low or a high bound")
    _guard_options("assert_in_range", x, optional, message, error, low=low, high=high, atol=atol)
    return x


@stored_in("tensorlike._guards")
@guard
def assert_one_hot(
    x: _T,
    *,
    dim: int = -1,
    atol: float | None = None,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> _T:
    """Checks that along `dim` there is a single 1 and otherwise 0."""
    _guard_options("assert_one_hot", x, optional, message, error, one_hot=True, dim=dim, atol=atol)
    return x


@stored_in("tensorlike._guards")
@guard
def assert_probabilities(
    x: _T,
    *,
    dim: int = -1,
    atol: float | None = None,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> _T:
    """Checks that no value is negative and that they sum to 1 along `dim`."""
    _guard_options(
        "assert_probabilities", x, optional, message, error, probabilities=True, dim=dim, atol=atol
    )
    return x


@stored_in("tensorlike._guards")
@guard
def check(
    condition: object,
    template: str = "check failed",
    *values: object,
    message: str | None = None,
    error: Error = None,
) -> None:
    """`assert`, for conditions that may be traced. A tensor must be true everywhere.

    On failure the message is `template.format(*values)`; an f-string would be filled in while tracing.
    """
    if is_dynamo_compiling() or condition is not True or slow_path_reasons:
        if not isinstance(template, str):
            raise SpecError(f"the template of check must be text, got {type(template).__name__}")
        _nodes.require(condition, template, values, caller("check", None, message, error))
