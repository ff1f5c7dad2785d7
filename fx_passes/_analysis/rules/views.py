"""The rules for operations that rearrange, cut and join tensors."""

import functools
from collections.abc import Sequence
from typing import Any

from fx_passes._analysis.rules.fitting import (
    Fitting,
    Rule,
    Several,
    Shape,
    Sizes,
    axis_of,
    given,
    listed,
    shape_of,
    whole,
)
from fx_passes._analysis.sizes.algebra import factor_terms, sympify
from fx_passes._analysis.sizes.expressions import SYMPY, Size, is_size, minus, plain, plus, times

_MOST_PIECES = 64


def _with(x: Sizes, axis: int, *sizes: Size) -> list[Size]:
    return [*x[:axis], *sizes, *x[axis + 1 :]]


@functools.lru_cache(maxsize=4096)
def _quotient(dividend: tuple[Size, ...], divisor: tuple[Size, ...]) -> Size | None:
    """That of two products, if their factors cancel."""
    if 0 in divisor:
        return None
    above, below = (factor_terms(sympify(times(*sizes))) for sizes in (dividend, divisor))
    numerator, denominator = (above / below).as_numer_denom()
    return plain(numerator) if plain(denominator) == 1 else None


def _reshaped(fit: Fitting, x: Sizes, *arguments: object) -> list[Size]:
    sizes = listed(arguments)
    others = tuple(size for size in sizes if size != -1)
    given(len(sizes) - len(others) <= 1 and all(fit.at_least(size, 0) for size in others))
    rest = _quotient(tuple(x), others)
    if len(others) == len(sizes):
        given(rest == 1 or (fit.is_proof and not all(isinstance(size, int) for size in [*x, *sizes])))
        return sizes
    if rest is None:
        divisor = times(*others)
        given(fit.is_proof and not (isinstance(divisor, int) and all(isinstance(size, int) for size in x)))
        is_plain = isinstance(divisor, int) and divisor > 0
        rest = plain(SYMPY["FloorDiv"](times(*x), divisor)) if is_plain else fit.unknown()
    return _with(sizes, sizes.index(-1), rest)


def _flatten(fit: Fitting, x: Shape, start_dim: object = 0, end_dim: object = -1) -> Sizes:
    start, end = axis_of(start_dim, len(x)), axis_of(end_dim, len(x))
    given(start <= end)
    return [*x[:start], times(*x[start : end + 1]), *x[end + 1 :]]


def _unflatten(fit: Fitting, x: Shape, dim: object, sizes: object) -> Sizes:
    axis = axis_of(dim, len(x))
    return _with(x, axis, *_reshaped(fit, [x[axis]], sizes))


def _permute(fit: Fitting, x: Shape, *dims: object) -> Sizes:
    axes = [axis_of(dim, len(x)) for dim in listed(dims)]
    given(sorted(axes) == list(range(len(x))))
    return [x[axis] for axis in axes]


def _transpose(fit: Fitting, x: Shape, dim0: object, dim1: object) -> Sizes:
    one, other = axis_of(dim0, len(x)), axis_of(dim1, len(x))
    return _with(_with(x, one, x[other]), other, x[one])


def _matrix_transpose(fit: Fitting, x: Shape) -> Sizes:
    given(len(x) == 2)
    return x[::-1]


def _unsqueeze(fit: Fitting, x: Shape, dim: object) -> Sizes:
    axis = axis_of(dim, len(x) + 1)
    return [*x[:axis], 1, *x[axis:]]


def _squeeze(fit: Fitting, x: Shape, dim: object = None) -> Sizes:
    axes = range(len(x)) if dim is None else [axis_of(dim, len(x))]
    given(all(isinstance(x[axis], int) or fit.is_large(x[axis]) for axis in axes))
    return [size for axis, size in enumerate(x) if axis not in axes or size != 1]


def _expand(fit: Fitting, x: Shape, *arguments: object) -> Sizes:
    sizes = listed(arguments)
    given(len(sizes) >= len(x))
    padded = [-1] * (len(sizes) - len(x)) + list(x)
    result = [own if size == -1 else size for own, size in zip(padded, sizes, strict=True)]
    given(all(size in x or fit.at_least(size, 0) for size in result))
    fit.expands_to(x, result)
    return result


def _repeat(fit: Fitting, x: Shape, *arguments: object) -> Sizes:
    counts = listed(arguments)
    given(len(counts) >= len(x) and all(fit.at_least(count, 0) for count in counts))
    return [
        times(size, count) for size, count in zip([1] * (len(counts) - len(x)) + list(x), counts, strict=True)
    ]


def _slice_length(fit: Fitting, size: Size, part: "slice[Any, Any, Any]") -> Size:
    step = whole(1 if part.step is None else part.step)
    given(step > 0 and all(end is None or is_size(end) for end in (part.start, part.stop)))
    if isinstance(size, int) and not any(hasattr(end, "args") for end in (part.start, part.stop)):
        return len(range(size)[part])

    def position(end: Size | None, default: Size) -> Size | None:
        """Where an end lies, unless it may be cut off or not."""
        if end is None:
            return default
        if not fit.at_least(end, 0):
            is_inside = fit.at_least(-1, end) and (fit.at_least(size, -end) or is_within(-end))
            return plus(size, end) if is_inside else None
        return end if fit.at_least(size, end) or is_within(end) else size if fit.at_least(end, size) else None

    def is_within(count: Size) -> bool:
        return count in (0, 1, 2) and fit.is_large(size)

    start, stop = position(part.start, 0), position(part.stop, size)
    if start is None or stop is None:
        return fit.unknown()
    length = minus(stop, start)
    if not (length == size or fit.at_least(length, 0) or is_within(minus(size, length))):
        return fit.unknown()
    return length if step == 1 else plain(SYMPY["FloorDiv"](length + step - 1, step))


def _getitem(fit: Fitting, x: Shape, index: object) -> Sizes:
    """Tensors among the indices hold integers."""
    parts = list(index) if type(index) is tuple else [index]
    spare = len(x) - sum(part is not None and part is not ... for part in parts)
    dots = [position for position, part in enumerate(parts) if part is ...] or [len(parts)]
    given(spare >= 0 and len(dots) == 1)
    parts[dots[0] : dots[0] + 1] = [slice(None)] * spare
    sizes, result, tensors = iter(x), list[Size](), dict[int, Shape]()
    for part in parts:
        size = 1 if part is None else next(sizes)
        if is_size(part):
            fit.may_reach(size, part + 1)
            fit.may_reach(size, -part)
        elif isinstance(part, slice):
            result.append(_slice_length(fit, size, part))
        else:
            tensors.update({} if part is None else {len(result): shape_of(part)})
            result.append(size)
    if not tensors:
        return result
    first, last = min(tensors), max(tensors)
    given(last - first + 1 == len(tensors) and (len(tensors) == 1 or all(tensors.values())))
    return [*result[:first], *fit.broadcast(*tensors.values()), *result[last + 1 :]]


def _shapes_in(tensors: object) -> list[Shape]:
    if isinstance(tensors, Shape) or not isinstance(tensors, (tuple, list)):
        tensors = ()
    shapes = [shape_of(each) for each in tensors]
    given(len({len(shape) for shape in shapes}) == 1)
    return shapes


def _cat(fit: Fitting, tensors: object, dim: object = 0) -> Sizes:
    columns = list(zip(*_shapes_in(tensors), strict=True))
    axis = axis_of(dim, len(columns))
    return [sum(own) if at == axis else functools.reduce(fit.equal, own) for at, own in enumerate(columns)]


def _stack(fit: Fitting, tensors: object, dim: object = 0) -> Sizes:
    shapes = _shapes_in(tensors)
    return _cat(fit, [Shape(_unsqueeze(fit, shape, dim)) for shape in shapes], dim)


def _pieces(x: Shape, axis: int, lengths: Sequence[Sizes]) -> Several:
    given(0 < len(lengths) <= _MOST_PIECES)
    return Several([_with(x, axis, *length) for length in lengths])


def _unbind(fit: Fitting, x: Shape, dim: object = 0) -> Several:
    axis = axis_of(dim, len(x))
    return _pieces(x, axis, [()] * min(whole(x[axis]), _MOST_PIECES + 1))


def _split(fit: Fitting, x: Shape, split_size: object, dim: object = 0) -> Several:
    axis = axis_of(dim, len(x))
    size = whole(x[axis])
    if isinstance(split_size, (tuple, list)):
        lengths = [whole(length) for length in listed([split_size])]
        given(sum(lengths) == size and min(lengths, default=0) >= 0)
    else:
        given(size <= _MOST_PIECES * (width := whole(split_size)) and width > 0)
        lengths = [min(width, size - start) for start in range(0, size, width)]
    return _pieces(x, axis, [[length] for length in lengths])


def _chunk(fit: Fitting, x: Shape, chunks: object, dim: object = 0) -> Several:
    given(whole(chunks) > 0)
    return _split(fit, x, -(-whole(x[axis_of(dim, len(x))]) // whole(chunks)), dim)


def _pad(fit: Fitting, x: Shape, pad: object, mode: object = "constant", value: object = None) -> Sizes:
    widths = listed([pad])
    given(mode == "constant" and len(widths) % 2 == 0 and len(widths) <= 2 * len(x))
    added = [0] * (len(x) - len(widths) // 2) + [
        plus(a, b) for a, b in zip(widths[-2::-2], widths[::-2], strict=True)
    ]
    given(all(not isinstance(width, int) or width >= 0 for width in widths))
    return [plus(size, more) for size, more in zip(x, added, strict=True)]


def _roll(fit: Fitting, x: Shape, shifts: object, dims: object) -> Sizes:
    given(len(listed([shifts])) == len([axis_of(dim, len(x)) for dim in listed([dims])]))
    return x


# The result has the dtype of the first operand.
VIEWS: dict[str, Rule] = {
    **dict.fromkeys(("view", "reshape"), _reshaped),
    **dict.fromkeys(("t", "T"), _matrix_transpose),
    "mT": lambda fit, x: _transpose(fit, x, -1, -2),
    **dict.fromkeys(("view_as", "reshape_as"), lambda fit, x, other: _reshaped(fit, x, *shape_of(other))),
    "expand_as": lambda fit, x, other: _expand(fit, x, *shape_of(other)),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "permute": _permute,
    "transpose": _transpose,
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "expand": _expand,
    "repeat": _repeat,
    "getitem": _getitem,
    "unbind": _unbind,
    "split": _split,
    "chunk": _chunk,
    "pad": _pad,
    "roll": _roll,
}
JOINS: dict[str, Rule] = {"cat": _cat, "concat": _cat, "stack": _stack}
