"""The matcher's rules for shapes, as straight-line code."""

import operator
from typing import Any, NamedTuple, TypeAlias

from fx_passes._lowering.emitter import Emitter, NotLowerableError
from tensorlike._internal import NAME, OPERATORS, Axis, Expression, Shape


class Name(NamedTuple):
    """An optional tensor, an alternative or a `#` binds a name only sometimes, so a flag may be a Proxy."""

    size: Any  # for a `*name`, the sizes
    bound: Any = True
    exact: Any = True  # false for a `*name` that has only been broadcast so far


# The keys are `n`, `{self.n}` and `*batch`.
Names: TypeAlias = dict[str, Name]


def given(sizes: dict[str, Any]) -> Names:
    """A traced value may be one size or several, and the axis that refers to it says which."""
    return {key: Name(size) for name, size in sizes.items() for key in (name, "*" + name.lstrip("*#"))}


def merged(emit: Emitter, condition: Any, if_true: Names, if_false: Names) -> Names:
    names = {}
    for key in {**if_true, **if_false}:
        first, second = if_true.get(key), if_false.get(key)
        if first is None or second is None:
            only = first or second
            assert only is not None
            taken = emit.negated(condition) if first is None else condition
            names[key] = Name(only.size, emit.all_of(taken, only.bound), only.exact)
        else:
            names[key] = Name(*(emit.choose(condition, *pair) for pair in zip(first, second, strict=True)))
    return names


def rank_fits(shape: Shape, tensor: Any) -> Any:
    fixed = len(shape.head) + len(shape.tail)
    if shape.variadic is None:
        return tensor.dim() == fixed
    return tensor.dim() >= fixed if fixed else True


class ShapeMatch:
    """Holds a tensor against one alternative: `fits` says whether its sizes do, and `names` what is bound."""

    def __init__(self, emit: Emitter, shape: Shape, tensor: Any, names: Names, rank_is_known: bool) -> None:
        self._emit: Emitter = emit
        self._tensor: Any = tensor
        self.names: Names = dict(names)
        self._conditions: list[Any] = []
        sizes = emit.call(getattr, tensor, "shape")
        head = tail = sizes
        if not rank_is_known:  # reading an axis that is missing must not raise
            head, tail = sizes + (1,) * len(shape.head), (1,) * len(shape.tail) + sizes
        for index, axis in shape.positions():
            self._single(axis, (head if index >= 0 else tail)[index])
        if shape.variadic is not None and shape.variadic.value:
            self._variadic(shape.variadic, sizes[len(shape.head) : -len(shape.tail) or None])
        self.fits: Any = emit.all_of(*self._conditions)

    def _single(self, axis: Axis, size: Any) -> None:
        emit = self._emit
        exempt = size == 1 if axis.broadcasts else False
        if axis.kind != NAME:
            valid: list[Any] = []
            equal = size == self._evaluate(axis.value, valid)
            self._conditions.append(emit.any_of(exempt, emit.all_of(equal, *valid)))
            return
        key = str(axis.value)
        known = self.names.get(key, Name(size, bound=False))
        if known.bound is not False:
            self._conditions.append(emit.any_of(exempt, emit.negated(known.bound), size == known.size))
        bound = emit.any_of(known.bound, emit.negated(exempt))
        self.names[key] = Name(emit.choose(known.bound, known.size, size), bound)

    def _evaluate(self, expression: Expression, valid: list[Any]) -> Any:
        """Adds to `valid` what must hold for the result to mean anything."""
        emit = self._emit
        if isinstance(expression, int):
            return expression
        if isinstance(expression, str):
            known = self.names.get(expression) or self.names.get(expression.strip("{}"))
            if known is None:
                raise NotLowerableError(f"nothing has bound {expression!r}")
            valid.append(known.bound)
            return known.size
        symbol = expression[0]
        left, right = [self._evaluate(part, valid) for part in expression[1:]]
        if symbol in ("min", "max"):
            return emit.choose(left < right if symbol == "min" else left > right, left, right)
        if symbol in ("/", "//", "%", "**"):
            valid.append(right <= 64 if symbol == "**" else right != 0)
            right = emit.choose(valid[-1], right, 1)
        return (operator.pow if symbol == "**" else OPERATORS[symbol])(left, right)

    def _variadic(self, axis: Axis, sizes: Any) -> None:
        emit, key = self._emit, f"*{axis.value}"
        known = self.names.get(key)
        if known is None:
            if key.startswith("*{"):
                raise NotLowerableError(f"nothing has bound {key[1:]!r}")
            self.names[key] = Name(sizes, exact=not axis.broadcasts)
            return
        earlier = emit.sizes(known.size, like=self._tensor)
        exact = emit.all_of(known.bound, known.exact)
        if exact is True and not axis.broadcasts:
            self._conditions.append(emit.same_sizes(sizes, earlier))
            return
        # To be unbound is to have been broadcast with a scalar.
        earlier = emit.choose(known.bound, earlier, sizes[:0])
        fits, joint = emit.broadcast(earlier, sizes)
        self._conditions += [fits, emit.any_of(emit.negated(exact), emit.same_sizes(joint, earlier))]
        if not axis.broadcasts:
            self._conditions.append(emit.same_sizes(joint, sizes))
        self.names[key] = Name(joint, exact=emit.any_of(exact, not axis.broadcasts))
