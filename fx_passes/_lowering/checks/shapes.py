"""The matcher's rules for shapes, as straight-line code."""

import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias, cast

from fx_passes._lowering.emitter import Emitter, NotLowerableError
from fx_passes._lowering.proxy import Condition, Number, Proxy, Sizes, text_of
from tensorlike._internal import Axis, ParsedSpec, Shape

_Operator: TypeAlias = Callable[[Number, Number], Number]


class Name(NamedTuple):
    """An optional tensor, an alternative or a `#` binds a name only sometimes, so a flag may be a Proxy."""

    size: object  # for a `*name`, the sizes
    bound: Condition = True
    exact: Condition = True  # false for a `*name` that has only been broadcast so far


# The keys are `n`, `{self.n}` and `*batch`.
Names: TypeAlias = dict[str, Name]


def given(sizes: Mapping[str, object]) -> Names:
    """A traced value may be one size or several, and the axis that refers to it says which."""
    return {key: Name(size) for name, size in sizes.items() for key in (name, "*" + name.lstrip("*#"))}


def merged(emit: Emitter, condition: Condition, if_true: Names, if_false: Names) -> Names:
    names = {}
    for key, name in (if_true | if_false).items():
        if key in if_true and key in if_false:
            pairs = zip(if_true[key], name, strict=True)
            names[key] = Name._make(emit.choose(condition, *pair) for pair in pairs)
        else:
            taken = condition if key in if_true else emit.negated(condition)
            names[key] = name._replace(bound=emit.all_of(taken, name.bound))
    return names


def first_that_fits(emit: Emitter, attempts: list[tuple[Condition, Names]]) -> tuple[Condition, Names]:
    """Whether any of the alternatives fits, and the names of the first that does."""
    names = attempts[-1][1]
    for fits, bound in reversed(attempts[:-1]):
        names = merged(emit, fits, bound, names)
    return emit.any_of(*(fits for fits, _ in attempts)), names


def rank_fits(shape: Shape, tensor: Proxy) -> Condition:
    fixed = len(shape.head) + len(shape.tail)
    if shape.variadic is None:
        return tensor.dim() == fixed
    return tensor.dim() >= fixed if fixed else True


class ShapeMatch:
    """Holds a tensor against one alternative: `fits` says whether its sizes do, and `names` what is bound."""

    def __init__(self, emit: Emitter, shape: Shape, tensor: Proxy, names: Names, rank_is_known: bool) -> None:
        self._emit: Emitter = emit
        self._tensor: Proxy = tensor
        self.names: Names = dict(names)
        self._conditions: list[Condition] = []
        sizes = emit.call(getattr, tensor, "shape")
        head = tail = sizes
        if not rank_is_known:  # reading an axis that is missing must not raise
            head, tail = sizes + (1,) * len(shape.head), (1,) * len(shape.tail) + sizes
        for index, axis in shape.positions():
            self._single(axis, (head if index >= 0 else tail)[index])
        if shape.variadic is not None and shape.variadic.value:
            self._variadic(shape.variadic, sizes[len(shape.head) : -len(shape.tail) or None])
        self.fits: Condition = emit.all_of(*self._conditions)

    def _single(self, axis: Axis, size: Proxy) -> None:
        emit = self._emit
        exempt = size == 1 if axis.broadcasts else False
        if axis.kind != "name":
            valid: list[Condition] = []
            equal = size == stated_size(emit, self.names, axis, valid)
            self._conditions.append(emit.any_of(exempt, emit.all_of(equal, *valid)))
            return
        key = str(axis.value)
        known = self.names.get(key, Name(size, bound=False))
        if known.bound is not False:
            self._conditions.append(emit.any_of(exempt, emit.negated(known.bound), size == known.size))
        bound = emit.any_of(known.bound, emit.negated(exempt))
        self.names[key] = Name(emit.choose(known.bound, known.size, size), bound)

    def _variadic(self, axis: Axis, sizes: Proxy) -> None:
        emit, key = self._emit, f"*{axis.value}"
        known = self.names.get(key)
        if known is None:
            if key.startswith("*{"):
                raise NotLowerableError(f"nothing has bound {key[1:]!r}")
            self.names[key] = Name(sizes, exact=not axis.broadcasts)
            return
        earlier = emit.sizes(cast(Sizes, known.size), like=self._tensor)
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


def stated_size(emit: Emitter, names: Names, axis: Axis, valid: list[Condition]) -> Number:
    """The size that an axis states. Adds to `valid` what must hold for that to mean anything."""

    def size_of(name: str) -> Number:
        known = names.get(name) or names.get(name.strip("{}"))
        if known is None:
            raise NotLowerableError(f"nothing has bound {name!r}")
        valid.append(known.bound)
        return cast(Number, known.size)

    def safe(right: Number, is_valid: Condition) -> Number:
        valid.append(is_valid)
        return emit.choose(is_valid, right, 1)

    operators: dict[str, _Operator] = {
        "min": lambda a, b: emit.choose(a < b, a, b),
        "max": lambda a, b: emit.choose(a > b, a, b),
        "/": lambda a, b: operator.truediv(a, safe(b, b != 0)),
        "//": lambda a, b: operator.floordiv(a, safe(b, b != 0)),
        "%": lambda a, b: operator.mod(a, safe(b, b != 0)),
        "**": lambda a, b: operator.pow(safe(a, emit.all_of(a < 2**62, a > -(2**62))), safe(b, b <= 64)),
    }
    return axis.evaluate(size_of, operators)


def described(spec: ParsedSpec, names: Names) -> str:
    """A size that was given, such as `{0}` for a traced entry of a tuple, shows as what it was."""

    def word_for(axis: Axis) -> str:
        return text_of(names[axis.text].size) if axis.text.endswith("}") and axis.text in names else axis.text

    return " or ".join(shape.text(word_for) for shape in spec.shapes)
