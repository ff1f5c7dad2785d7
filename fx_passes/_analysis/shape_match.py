"""Holds a symbolic shape against one alternative of a Spec, as the matcher holds a real one."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fx_passes._analysis.sizes.algebra import Eq, Integer, Or, expand, sympify
from fx_passes._analysis.sizes.expressions import SYMPY, Condition, InexpressibleError, Size, is_size, plain
from fx_passes._analysis.sizes.solver import SizeSolver
from tensorlike._internal import Axis, Shape


class VariadicSizes(NamedTuple):
    """The sizes of a `*name` once a tensor has fixed them, and until then the shapes that broadcast to it."""

    exact: tuple[Size, ...] | None = None
    loose: tuple[tuple[Size, ...], ...] = ()


# A name has a size, and a `*name` has VariadicSizes. None marks what may or may not be bound, to any size.
BoundSizes: TypeAlias = dict[str, Size | VariadicSizes | None]


def given_names(sizes: Mapping[str, object]) -> BoundSizes:
    names: BoundSizes = {}
    for name, size in sizes.items():
        bare = name.lstrip("*#")
        if is_size(size) and name == bare:
            names[name] = size
        elif isinstance(size, (tuple, list)) and all(map(is_size, size)) and "#" not in name:
            names["*" + bare] = VariadicSizes(tuple(size))
        else:
            names[bare] = names["*" + bare] = None
    return names


def size_of(axis: Axis, names: BoundSizes) -> Size:
    """The size that an axis must have. Raises InexpressibleError unless the matcher surely finds the same."""

    def named(name: str) -> Size:
        size = names.get(name, names.get(name.strip("{}")))
        if not is_size(size):
            raise InexpressibleError
        return size

    return plain(axis.evaluate(named, _OPERATORS))


def _divisor(size: Size) -> int:
    """A divisor must be a positive constant: simplifying `a*b//b` would hide that b may be 0."""
    if not isinstance(size, (int, Integer)) or int(size) <= 0:
        raise InexpressibleError
    return int(size)


def _exact_quotient(left: Size, right: Size) -> Size:
    quotient = expand(sympify(left) / _divisor(right))
    if not quotient.is_integer:
        raise InexpressibleError
    return quotient


_OPERATORS: dict[str, Callable[[Size, Size], Size]] = {
    "/": _exact_quotient,
    "//": lambda left, right: SYMPY["FloorDiv"](left, _divisor(right)),
    "%": lambda left, right: SYMPY["PythonMod"](left, _divisor(right)),
    "**": SYMPY["Pow"],
    "min": SYMPY["Min"],
    "max": SYMPY["Max"],
}


class ShapeMatch:
    """The `conditions` under which sizes fit a shape. A None among them is one that cannot be stated."""

    def __init__(self, shape: Shape, sizes: Sequence[Size], names: BoundSizes, solver: SizeSolver) -> None:
        self.names: BoundSizes = dict(names)
        self.conditions: list[Condition | None] = []
        self._solver = solver
        for index, axis in shape.positions():
            self._axis(axis, sizes[index])
        if shape.variadic is not None and shape.variadic.value:
            self._variadic(shape.variadic, tuple(sizes[len(shape.head) : len(sizes) - len(shape.tail)]))

    def _axis(self, axis: Axis, size: Size) -> None:
        is_one = self._solver.decide(Eq(size, 1)) if axis.broadcasts else False
        name = str(axis.value)
        if is_one:
            return
        if axis.kind == "name" and self.names.get(name) is None:
            if name in self.names:
                self.conditions.append(None)
            self.names[name] = size if is_one is False else None
            return
        try:
            equal = Eq(size, size_of(axis, self.names))
        except InexpressibleError:
            self.conditions.append(None)
        else:
            self.conditions.append(Or(equal, Eq(size, 1)) if axis.broadcasts else equal)

    def _variadic(self, axis: Axis, sizes: tuple[Size, ...]) -> None:
        key = f"*{axis.value}"
        known = self.names.get(key, None if key.startswith("*{") else VariadicSizes())
        if not isinstance(known, VariadicSizes):
            self.conditions.append(None)
            if not axis.broadcasts:
                self.names[key] = VariadicSizes(sizes)
        elif known.exact is not None:
            self._compare(sizes, axis.broadcasts, known.exact, False)
        else:
            for earlier in known.loose:
                self._compare(sizes, axis.broadcasts, earlier, True)
            loose = VariadicSizes(None, (*known.loose, sizes))
            self.names[key] = loose if axis.broadcasts else VariadicSizes(sizes)

    def _compare(self, one: Sequence[Size], grows: bool, other: Sequence[Size], other_grows: bool) -> None:
        if (len(one) > len(other) and not other_grows) or (len(one) < len(other) and not grows):
            self.conditions.append(False)
        for a, b in zip(reversed(one), reversed(other), strict=False):
            self.conditions.append(Or(Eq(a, b), grows and Eq(a, 1), other_grows and Eq(b, 1)))
