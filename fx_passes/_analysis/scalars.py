"""Reads metadata off tensors, and follows Python's arithmetic on it."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fx_passes._analysis.sizes.algebra import sympy
from fx_passes._analysis.sizes.expressions import (
    PYTHON,
    SYMPY,
    InexpressibleError,
    is_size,
    is_symbolic,
    plain,
)
from fx_passes._analysis.sizes.facts import (
    FLOATS,
    Device,
    Dtypes,
    Items,
    Kind,
    SomeFloat,
    TensorFacts,
    leaves,
)
from fx_passes._graph.operations import IN_PLACE_OPERATORS

UNKNOWN = object()

_OF_SHAPE: dict[str, Any] = {
    "shape": lambda shape: shape,
    "size": lambda shape, dim=None: shape if dim is None else shape[dim],
    "len": lambda shape: shape[0],
    **dict.fromkeys(("ndim", "dim", "ndimension"), len),
    **dict.fromkeys(("numel", "nelement"), math.prod),
}
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    **{PYTHON[name]: SYMPY[name] for name in PYTHON if name not in ("And", "Or", "Not")},
    **{function: function for function in (operator.sub, operator.neg, operator.pos)},
    **dict.fromkeys((int, operator.index, torch.sym_int), operator.pos),
    max: SYMPY["Max"],
    min: SYMPY["Min"],
}
_ON_CONDITIONS: dict[Any, Callable[..., Any]] = {
    operator.and_: sympy.And,
    operator.or_: sympy.Or,
    operator.not_: sympy.Not,
    torch.sym_not: sympy.Not,
    bool: sympy.And,
}
_TO_FLOAT: list[Any] = [
    operator.add,
    operator.sub,
    operator.mul,
    operator.truediv,
    operator.neg,
    operator.pow,
]
_TO_FLOAT += [math.sqrt, math.log, math.pow, float, torch.sym_float]
_ON_CONSTANTS: list[Any] = [*_ON_SIZES, *_ON_CONDITIONS, *_TO_FLOAT, math.floor, math.ceil, round, abs]


def metadata(name: str, tensor: TensorFacts, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What an attribute or method says of a tensor; UNKNOWN if it reads something else."""
    if name in _OF_SHAPE and tensor.shape is not None:
        is_plain = all(type(value) is int for value in [*args, *kwargs.values()])
        return _OF_SHAPE[name](tensor.shape, *args, **kwargs) if is_plain else UNKNOWN
    if tensor.kind < Kind.ARRAY:
        return UNKNOWN
    if name == "dtype":
        return tensor.dtypes
    if name == "device":
        return Device(tensor.device)
    options = tensor.dtypes.options
    if name == "is_floating_point" and (options <= FLOATS or not options & FLOATS):
        return options <= FLOATS
    return UNKNOWN


def computed(function: Any, args: Sequence[Any]) -> Any:
    """What a function or method makes of sizes, shapes and dtypes, or UNKNOWN. It raises as Python would."""
    name = getattr(function, "__name__", "")
    if name in IN_PLACE_OPERATORS and function is getattr(operator, name):
        function = getattr(operator, f"__{name[1:]}__")
    if any(isinstance(argument, (tuple, list)) for argument in args):
        return _of_tuples(function, args)
    if function in (operator.eq, operator.ne, operator.is_, operator.is_not) and not all(
        map(_is_number, args)
    ):
        same = _same_object(*args)
        return UNKNOWN if same is None else same == (function in (operator.eq, operator.is_))
    if all(isinstance(argument, (int, float)) for argument in args):
        return function(*args) if args and function in _ON_CONSTANTS else UNKNOWN
    if all(map(is_size, args)) and function in _ON_SIZES:
        try:
            return plain(_ON_SIZES[function](*args))
        except InexpressibleError:
            return SomeFloat() if type(args[1]) is int and args[1] < 0 else UNKNOWN
    if function in _ON_CONDITIONS:
        conditions = [sympy.Ne(a, 0) if is_size(a) and len(args) == 1 else a for a in args]
        is_logic = all(type(a) is bool or (is_symbolic(a) and not is_size(a)) for a in conditions)
        return plain(_ON_CONDITIONS[function](*conditions)) if is_logic else UNKNOWN
    if function not in _TO_FLOAT or not all(map(_is_number, args)):
        return UNKNOWN
    if function not in _ON_SIZES or not all(
        is_size(argument) or argument == SomeFloat(True) for argument in args
    ):
        return SomeFloat()
    return SomeFloat(True) if function is not operator.pow and not all(map(is_size, args)) else UNKNOWN


def _is_number(value: Any) -> bool:
    return is_size(value) or isinstance(value, (float, SomeFloat))


def _same_object(left: Any, right: Any) -> bool | None:
    """For two dtypes, or two booleans."""
    if type(left) is bool and type(right) is bool:
        return left is right
    if not all(isinstance(side, (Dtypes, torch.dtype)) for side in (left, right)):
        return None
    one, other = (side.options if isinstance(side, Dtypes) else {side} for side in (left, right))
    return True if left is right or (one == other and len(one) == 1) else None if one & other else False


def _of_tuples(function: Any, args: Sequence[Any]) -> Any:
    first, rest = args[0], args[1:]
    if function is getattr and isinstance(first, Items) and rest[0] in first.fields:
        return first[first.fields.index(rest[0])]
    if function is operator.getitem and all(part is None or type(part) is int for part in leaves(rest)):
        return (
            first[rest[0]]
            if isinstance(rest[0], (int, slice)) and isinstance(first, (tuple, list))
            else UNKNOWN
        )
    if function is len:
        return len(first)
    # A list never equals a tuple, and the results of a call may be either.
    if not all(type(argument) is tuple and all(map(is_size, argument)) for argument in args):
        return UNKNOWN
    function = math.prod if function == "numel" else function
    if function in (math.prod, operator.add, tuple, torch.Size):
        return first if function is torch.Size else plain(function(*args))
    if function in (operator.eq, operator.ne):
        equal = len(first) == len(rest[0]) and sympy.And(*map(sympy.Eq, first, rest[0]))
        return plain(equal if function is operator.eq else sympy.Not(equal))
    return UNKNOWN
