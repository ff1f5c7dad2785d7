"""The rules for elementwise operations, reductions and factories."""

from fx_passes._analysis.rules.fitting import Fitting, Rule, Shape, Sizes, axis_of, given, listed, shape_of
from fx_passes._analysis.sizes.expressions import minus, plus
from fx_passes._graph.operations import SIZE_FACTORIES
from fx_passes._runtime.in_place import FORMS


def elementwise(fit: Fitting, *args: object, **kwargs: object) -> Sizes:
    shapes = [value for value in [*args, *kwargs.values()] if isinstance(value, Shape)]
    given(shapes)
    return fit.broadcast(*shapes)


def into_first(fit: Fitting, x: Shape, *args: object, **kwargs: object) -> Sizes:
    for value in [*args, *kwargs.values()]:
        if isinstance(value, Shape):
            fit.expands_to(value, x)
    return shape_of(x)


def unchanged(fit: Fitting, x: Shape, *args: object, **kwargs: object) -> Sizes:
    return shape_of(x)


def _where(fit: Fitting, *args: object) -> Sizes:
    given(len(args) == 3)
    return elementwise(fit, *args)


def _gather(fit: Fitting, x: Shape, dim: object, index: Shape) -> Sizes:
    axis = axis_of(dim, len(x))
    given(len(shape_of(index)) == len(x))
    for size, taken in zip(x[:axis] + x[axis + 1 :], index[:axis] + index[axis + 1 :], strict=True):
        fit.may_reach(size, taken)
    return index


def _along(fit: Fitting, x: Shape, dim: object, **options: object) -> Sizes:
    axis_of(dim, len(shape_of(x)))
    return x


def _reduced(fit: Fitting, x: Shape, dim: object = None, keepdim: object = False, **options: object) -> Sizes:
    given(options.keys() <= {"dtype", "unbiased", "correction"} and isinstance(keepdim, bool))
    axes = range(len(shape_of(x))) if dim is None else [axis_of(each, len(x)) for each in listed([dim])]
    given(len(set(axes)) == len(axes) and (axes or dim is None))
    return [1 if axis in axes else size for axis, size in enumerate(x) if keepdim or axis not in axes]


def _filled(fit: Fitting, *arguments: object, **options: object) -> Sizes:
    sizes = listed(arguments)
    given(arguments and options.keys() <= {"dtype", "device"})
    for size in sizes:
        fit.may_reach(size, 0)
    return sizes


def _arange(fit: Fitting, *arguments: object, **options: object) -> Sizes:
    given(len(arguments) in (1, 2) and options.keys() <= {"dtype", "device"})
    *start, end = listed([arguments])
    return _filled(fit, minus(end, plus(*start)))


_OPERATORS = (
    "truediv floordiv mod and or xor invert rsub eq ne lt le gt ge logical_not logical_and logical_or"
)
ELEMENTWISE: frozenset[str] = frozenset({form.partition(".")[2].rstrip("_") for form in FORMS} - {"where"})
ELEMENTWISE |= {*_OPERATORS.split(), "isnan", "isinf", "isfinite"}
# These keep the first operand's dtype.
COPIES: dict[str, Rule] = {
    **dict.fromkeys(("contiguous", "clone", "detach", "dropout", "identity", "bernoulli_"), unchanged),
    "gather": _gather,
}
# The dtypes of these are found by running them on one element.
PROBED: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, elementwise),
    **dict.fromkeys(
        ("to", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"), unchanged
    ),
    **dict.fromkeys(
        ("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like"), unchanged
    ),
    **dict.fromkeys(("softmax", "log_softmax", "cumsum"), _along),
    **dict.fromkeys(("sum", "mean", "amax", "amin", "all", "any", "var", "std"), _reduced),
    **dict.fromkeys(SIZE_FACTORIES, _filled),
    **dict.fromkeys(("new_zeros", "new_ones", "new_empty"), lambda fit, x, *a, **k: _filled(fit, *a, **k)),
    "full": lambda fit, size, fill_value, **options: _filled(fit, size, **options),
    "argsort": lambda fit, x, dim=-1, descending=False: _along(fit, x, dim),
    "normalize": lambda fit, x, p=2, dim=1, eps=None, out=None: _along(fit, x, dim),
    "where": _where,
    "arange": _arange,
}
