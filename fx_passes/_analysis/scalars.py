"""Reads metadata off tensors, and follows Python's arithmetic on it."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import Target

from fx_passes._analysis.sizes.algebra import And, Boolean, Eq, Ne, Not, Or
from fx_passes._analysis.sizes.expressions import PYTHON, SYMPY, Condition, InexpressibleError, is_size, plain
from fx_passes._analysis.sizes.facts import FLOATS, Device, Dtypes, Items, KnownType, SomeFloat, TensorFacts
from fx_passes._graph.operations import IN_PLACE_OPERATORS, MEASURES, Measure

UNKNOWN = object()

_OF_SHAPE: dict[Measure | None, Callable[..., object]] = {
    Measure.SHAPE: lambda shape, dim=None: shape if dim is None else shape[dim],
    Measure.LENGTH: lambda shape: shape[0],
    Measure.RANK: len,
    Measure.COUNT: math.prod,
}
_ON_SIZES: dict[object, Callable[..., Any]] = {
    **{PYTHON[name]: SYMPY[name] for name in PYTHON if name not in ("And", "Or", "Not")},
    **{function: function for function in (operator.sub, operator.neg, operator.pos)},
    **dict.fromkeys((int, operator.index, torch.sym_int), operator.pos),
    max: SYMPY["Max"],
    min: SYMPY["Min"],
}
_ON_CONDITIONS: dict[object, Callable[..., Condition]] = {
    operator.and_: And,
    operator.or_: Or,
    operator.not_: Not,
    torch.sym_not: Not,
    bool: And,
}
_TO_FLOAT: list[object] = [operator.add, operator.sub, operator.mul, operator.truediv, operator.neg]
_TO_FLOAT += [operator.pow, math.sqrt, math.log, math.pow, float, torch.sym_float]
_ON_CONSTANTS: list[object] = [*_ON_SIZES, *_ON_CONDITIONS, *_TO_FLOAT, math.floor, math.ceil, round, abs]
# How many arguments a draw takes before one that asks for an array, and whether it is whole.
_DRAWS: dict[str, tuple[int, bool]] = {
    **{f"random.{name}": (2, False) for name in ("random", "uniform", "gauss", "normalvariate")},
    **{f"random.{name}": (3, True) for name in ("randint", "randrange")},
    **{f"numpy.random.{name}": (0, False) for name in ("rand", "randn", "random", "random_sample")},
    **{f"numpy.random.{name}": (2, False) for name in ("uniform", "normal", "beta")},
    "numpy.random.randint": (2, True),
}


def metadata(name: str, tensor: TensorFacts, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """What an attribute or method says of a tensor; UNKNOWN if it reads something else."""
    measure = MEASURES.get(name)
    if measure in _OF_SHAPE and tensor.shape is not None:
        is_plain = all(type(value) is int for value in [*args, *kwargs.values()])
        return _OF_SHAPE[measure](tensor.shape, *args, **kwargs) if is_plain else UNKNOWN
    if tensor.kind < KnownType.ARRAY:
        return UNKNOWN
    if measure is Measure.DTYPE:
        return tensor.dtypes
    if measure is Measure.DEVICE:
        return Device(tensor.device)
    options = tensor.dtypes.options
    if name == "is_floating_point" and (options <= FLOATS or not options & FLOATS):
        return options <= FLOATS
    return UNKNOWN


def computed(function: Target, args: Sequence[object]) -> object:
    """What a function or method makes of sizes, shapes and dtypes, or UNKNOWN. It raises as Python would."""
    name = getattr(function, "__name__", "")
    if name in IN_PLACE_OPERATORS and function is getattr(operator, name):
        function = getattr(operator, f"__{name[1:]}__")
    if any(isinstance(argument, (tuple, list)) for argument in args):
        return _of_tuples(function, args)
    are_numbers = all(is_size(argument) or isinstance(argument, (float, SomeFloat)) for argument in args)
    if function in (operator.eq, operator.ne, operator.is_, operator.is_not) and not are_numbers:
        same = _same_object(*args)
        return UNKNOWN if same is None else same == (function in (operator.eq, operator.is_))
    if all(isinstance(argument, (int, float)) for argument in args):
        return function(*args) if args and callable(function) and function in _ON_CONSTANTS else UNKNOWN
    if all(map(is_size, args)) and function in _ON_SIZES:
        try:
            return plain(_ON_SIZES[function](*args))
        except InexpressibleError:
            return SomeFloat() if isinstance(exponent := args[1], int) and exponent < 0 else UNKNOWN
    if function in _ON_CONDITIONS:
        conditions = [Ne(a, 0) if is_size(a) and len(args) == 1 else a for a in args]
        is_logic = all(isinstance(a, (bool, Boolean)) and not is_size(a) for a in conditions)
        return plain(_ON_CONDITIONS[function](*conditions)) if is_logic else UNKNOWN
    if function not in _TO_FLOAT or not are_numbers:
        return UNKNOWN
    if function not in _ON_SIZES or not all(is_size(a) or a == SomeFloat(True) for a in args):
        return SomeFloat()
    return SomeFloat(True) if function is not operator.pow and not all(map(is_size, args)) else UNKNOWN


def drawn(args: Sequence[object]) -> object:
    """What a function of `random` or `numpy.random` draws, if that is surely one number."""
    library, name, *rest = args
    are_numbers = all(is_size(each) or isinstance(each, (float, SomeFloat)) for each in rest)
    most, is_whole = _DRAWS.get(f"{library}.{name}", (-1, False))
    return SomeFloat(is_whole) if are_numbers and len(rest) <= most else UNKNOWN


def _same_object(left: object, right: object) -> bool | None:
    """Whether two dtypes, or two booleans, are the same; None if that is not known."""
    if type(left) is bool and type(right) is bool:
        return left is right
    known = [side for side in (left, right) if isinstance(side, (Dtypes, torch.dtype))]
    if len(known) < 2:
        return None
    one, other = (side.options if isinstance(side, Dtypes) else frozenset([side]) for side in known)
    return True if left is right or (one == other and len(one) == 1) else None if one & other else False


def _of_tuples(function: Target, args: Sequence[object]) -> object:
    first, second = args[0], args[1] if len(args) > 1 else None
    if not isinstance(first, (tuple, list)):
        return UNKNOWN
    if function is getattr and isinstance(first, Items) and second in first.fields:
        return first[first.fields.index(str(second))]
    if function is operator.getitem and type(second) is int:
        return first[second]
    if function is operator.getitem and isinstance(second, slice):
        ends = (second.start, second.stop, second.step)
        return first[second] if all(end is None or type(end) is int for end in ends) else UNKNOWN
    if function is len:
        return len(first)
    # A list never equals a tuple, and the results of a call may be either.
    shapes = [argument for argument in args if type(argument) is tuple and all(map(is_size, argument))]
    if len(shapes) < len(args):
        return UNKNOWN
    if function in (tuple, torch.Size, operator.add):
        return sum(shapes, ())
    if function in ("numel", math.prod):
        return plain(math.prod(*shapes))
    if function in (operator.eq, operator.ne):
        equal = len(first) == len(shapes[1]) and And(*map(Eq, *shapes))
        return plain(equal if function is operator.eq else Not(equal))
    return UNKNOWN
