"""Holds a symbolic shape against one alternative of a Spec, as the matcher holds a real one."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from fx_passes._analysis.sizes.algebra import sympy
from fx_passes._analysis.sizes.expressions import SYMPY, Condition, InexpressibleError, Size, is_size, plain
from fx_passes._analysis.sizes.solver import SizeSolver
from tensorlike._internal import NAME, OPERATORS, Axis, Expression, Shape

# A name maps to its size, and `*name` to a Run. UNSURE marks what may or may not be bound, to any size.
Names: TypeAlias = dict[str, Any]
UNSURE = object()

_FUNCTIONS: dict[str, Any] = {
    **OPERATORS,
    "//": SYMPY["FloorDiv"],
    "%": SYMPY["PythonMod"],
    "**": SYMPY["Pow"],
}
_FUNCTIONS |= {"min": SYMPY["Min"], "max": SYMPY["Max"]}


class VariadicSizes(NamedTuple):
    """The sizes of a `*name` once a tensor has fixed them, and until then the shapes that broadcast to it."""

    exact: tuple[Size, ...] | None = None
    loose: tuple[tuple[Size, ...], ...] = ()


def given_names(sizes: dict[str, Any]) -> Names:
    names: Names = {}
    for name, size in sizes.items():
        bare = name.lstrip("*#")
        if is_size(size) and name == bare:
            names[name] = size
        elif isinstance(size, (tuple, list)) and all(map(is_size, size)) and "#" not in name:
            names["*" + bare] = VariadicSizes(tuple(size))
        else:
            names[bare] = names["*" + bare] = UNSURE
    return names


def size_of(expression: Expression, names: Names) -> Size:
    """Raises InexpressibleError unless the matcher would surely compute the same."""
    if isinstance(expression, int):
        return expression
    if isinstance(expression, str):
        size = names.get(expression, names.get(expression.strip("{}"), UNSURE))
        if size is UNSURE:
            raise InexpressibleError
        return size
    symbol, left, right = expression[0], size_of(expression[1], names), size_of(expression[2], names)
    # Simplifying `a*b//b` would hide that it fits nothing where b is 0.
    if symbol in ("/", "//", "%") and not (type(right) is int and right > 0):
        raise InexpressibleError
    if symbol == "/":
        quotient = sympy.expand(sympy.sympify(left) / right)
        if not quotient.is_integer:
            raise InexpressibleError
        return plain(quotient)
    return plain(_FUNCTIONS[symbol](left, right))


class ShapeMatch:
    """The shape fits exactly if all `conditions` hold. A None among them is one that cannot be stated."""

    def __init__(self, shape: Shape, sizes: Sequence[Size], names: Names, knowledge: SizeSolver) -> None:
        self.names: Names = dict(names)
        self.conditions: list[Condition | None] = []
        self._knowledge = knowledge
        for index, axis in shape.positions():
            self._axis(axis, sizes[index])
        if shape.variadic is not None and shape.variadic.value:
            self._variadic(shape.variadic, tuple(sizes[len(shape.head) : len(sizes) - len(shape.tail)]))

    def _axis(self, axis: Axis, size: Size) -> None:
        is_one = self._knowledge.decide(sympy.Eq(size, 1)) if axis.broadcasts else False
        name = str(axis.value)
        if is_one:
            return
        if axis.kind == NAME and self.names.get(name, UNSURE) is UNSURE:
            if name in self.names:
                self.conditions.append(None)
            self.names[name] = size if is_one is False else UNSURE
            return
        try:
            equal = sympy.Eq(size, size_of(axis.value, self.names))
        except InexpressibleError:
            self.conditions.append(None)
        else:
            self.conditions.append(sympy.Or(equal, sympy.Eq(size, 1)) if axis.broadcasts else equal)

    def _variadic(self, axis: Axis, sizes: tuple[Size, ...]) -> None:
        key = f"*{axis.value}"
        known: Any = self.names.get(key, UNSURE if key.startswith("*{") else VariadicSizes())
        loose: tuple[tuple[Size, ...], ...] = () if known is UNSURE else known.loose
        if known is UNSURE:
            self.conditions.append(None)
        elif known.exact is not None:
            self._compare(sizes, axis.broadcasts, known.exact, False)
        else:
            for earlier in loose:
                self._compare(sizes, axis.broadcasts, earlier, True)
        if not axis.broadcasts:
            self.names[key] = VariadicSizes(sizes) if known is UNSURE or known.exact is None else known
        elif known is not UNSURE and known.exact is None:
            self.names[key] = VariadicSizes(None, (*loose, sizes))

    def _compare(
        self, one: tuple[Size, ...], grows: bool, other: tuple[Size, ...], other_grows: bool
    ) -> None:
        if (len(one) > len(other) and not other_grows) or (len(one) < len(other) and not grows):
            self.conditions.append(False)
        for a, b in zip(reversed(one), reversed(other), strict=False):
            self.conditions.append(
                sympy.Or(sympy.Eq(a, b), grows and sympy.Eq(a, 1), other_grows and sympy.Eq(b, 1))
            )
