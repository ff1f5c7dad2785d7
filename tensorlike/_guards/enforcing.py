"""How a guard is enforced: by generated code if that is sure, and otherwise by the nodes' functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn import Parameter

from tensorlike import _nodes
from tensorlike._base.compilers import NO_STRAY, behind
from tensorlike._base.level import OFF, current_level, slow_path_reasons
from tensorlike._base.limits import require_small_options
from tensorlike._base.origin import caller
from tensorlike._base.recording import recorder_for
from tensorlike._guards.bindings import Bindings
from tensorlike._match.fast import FastCheck, generate, never, remembered
from tensorlike._match.patterns import Leaf
from tensorlike._match.recall import LONE_CHECKS, UNKNOWN, Passed
from tensorlike._spec.spec import ParsedSpec, ShapeLike, Spec, parsed_spec, spec_parts, split_shape
from tensorlike._spec.tensor_bounds import as_key, as_option, is_mutable, surely_between, varies

Error: TypeAlias = "type[BaseException] | None"

_VARIED = 8  # sizes of one shape, from which a test of any size is quicker than remembering them
_fast_shapes: dict[object, Callable[..., object]] = {}
_passed: dict[object, Passed] = LONE_CHECKS.onward


def enforce(name: str, values: Sequence[object], spec: Spec | str, message: str | None, error: Error) -> None:
    """The general path of the guard called `name`. The `values` share the names in a Spec, or its text."""
    text, sizes = (spec, {}) if isinstance(spec, str) else spec_parts(spec)
    if current_level() != OFF or recorder_for(values, sizes) is not None:
        leaves = [Leaf(each, text, caller(name, index, message, error)) for index, each in enumerate(values)]
        Bindings({}).match(leaves, sizes)


def enforce_options(
    name: str, x: object, optional: bool, message: str | None, error: Error, **options: object
) -> None:
    """Both paths of a guard that stands for `Spec(**options)`. `rank` is an option too."""
    if not is_dynamo_compiling():
        if slow_path_reasons:
            if current_level() == OFF and recorder_for(x, options) is None:
                return
        elif not isinstance(x, Proxy):
            try:
                fast: Callable[..., object] | None = _fast_options(**options)
            except TypeError:
                fast = None
            if (fast or _fast_with_arrays(options))(x):
                return
        require_small_options(options)
    options = {
        key: as_option(value) if key in ("low", "high", "below", "atol") else value
        for key, value in {**options, "optional": optional}.items()
        if value is not None
    }
    if any([_is_traced(option) for option in options.values()]):
        _nodes.match_options(x, options, caller(name, 0, message, error))
    else:
        enforce(name, (x,), ParsedSpec.from_options(options).text, message, error)


def _is_traced(option: object) -> bool:
    """Whether an option's value is known only at run time, so that a Spec's text cannot hold it."""
    if isinstance(option, (tuple, list)):
        return any([_is_traced(part) for part in option])
    return isinstance(option, Proxy) or varies(option)


@functools.lru_cache(maxsize=1024)
def fast_spec(text: str, count: int = 1) -> Callable[..., object]:
    """The fast path that holds `count` values against a Spec's text."""
    entries = [FastCheck(f"v{index}", parsed_spec(text)) for index in range(count)]
    return generate([entry.value for entry in entries], entries)


@functools.lru_cache(maxsize=1024, typed=True)
def _fast_options(**options: object) -> Callable[..., object]:
    require_small_options(options)
    if any(_is_traced(option) or is_mutable(option) for option in options.values()):
        raise TypeError("traced values and arrays must stay out of the cache")
    return fast_spec(ParsedSpec.from_options(options).text)


def _fast_with_arrays(options: dict[str, object]) -> Callable[..., object]:
    """Lists, tensors and NumPy's arrays, such as the bounds of a space, may change."""
    ends = {name: end for name in ("low", "high") if isinstance(end := options.get(name), Tensor)}
    if ends:
        rest = {name: option for name, option in options.items() if name not in ends and option is not None}
        if "atol" in rest:
            return never
        others = [_fast_with_arrays(rest)] if rest else []
        return lambda x: surely_between(x, ends) and all(fast(x) for fast in others)
    try:
        return _fast_options(**{name: as_key(option) for name, option in options.items()})
    except TypeError:
        return never


def fast_assert_shape(
    x: Any,
    shape: ShapeLike,
    stray: object = NO_STRAY,
    optional: bool = False,
    message: str | None = None,
    error: Error = None,
) -> object:
    """The front of `assert_shape`: sizes that have passed before, and then generated code."""
    if stray is NO_STRAY:
        if not slow_path_reasons:
            try:
                if type(x) is Tensor or type(x) is Parameter:
                    found, passed = x.shape, _passed[shape]
                    if passed.ranks is None:
                        if found == passed.latest or found in passed.all:
                            return x
                    elif len(found) in passed.ranks and (
                        passed.axis is None or found[passed.axis] == passed.size
                    ):
                        return x
            except UNKNOWN:
                pass
            try:
                fast = _fast_shapes[shape]
            except (KeyError, TypeError):
                fast = remembered(_fast_shapes, shape, _fast_shape)
            if fast(x, shape):
                _learn(shape, x)
                return x
        elif current_level() == OFF and recorder_for(x, shape) is None:
            return x
    return behind(fast_assert_shape, stray, x, shape, optional=optional, message=message, error=error)


def _learn(shape: ShapeLike, x: object) -> None:
    LONE_CHECKS.learn(shape, x)
    passed = _passed.get(shape)
    if passed is not None and len(passed.all) == _VARIED:
        alternatives = parsed_spec(str(Spec(shape))).shapes
        if len(alternatives) == 1:
            passed.generalize(alternatives[0])


def _fast_shape(shape: ShapeLike) -> Callable[..., object]:
    """The fast path for a shape. It takes the value and `shape` itself."""
    if isinstance(shape, str):
        return generate(("x", "shape"), [FastCheck("x", parsed_spec(str(Spec(shape))))])
    if not isinstance(shape, tuple) or split_shape(shape)[1] or _is_traced(shape):
        raise TypeError("traced sizes must stay out of the cache")
    # Sizes vary without end, as sequence lengths do, so the code reads them from the tuple.
    return _fast_sizes(tuple(int if type(size) is int else size for size in shape))


@functools.lru_cache(maxsize=1024)
def _fast_sizes(form: tuple[Any, ...]) -> Callable[..., object]:
    """`_fast_shape` for a tuple that has `int` in place of each size."""
    givens = {f"{{{index}}}": f"shape[{index}]" for index, size in enumerate(form) if size is int}
    axes = [f"{{{index}}}" if size is int else size for index, size in enumerate(form)]
    return generate(("x", "shape"), [FastCheck("x", parsed_spec(str(Spec(axes))))], givens=givens)
