"""The one matcher: holds a value against a Spec, binds names, and says what is wrong."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

import torch

from tensorlike._base.errors import SpecError
from tensorlike._base.level import OFF, VALUES, current_level
from tensorlike._base.limits import quoted
from tensorlike._base.origin import CallSite, Origin, label_of
from tensorlike._base.symbolic import confirmed, is_jit_size, may_be_symbolic, refuted
from tensorlike._base.torch_private import assert_symbolic
from tensorlike._base.types import Size, Sizes, Truth
from tensorlike._match.gradients import check_gradient
from tensorlike._match.values import check_values
from tensorlike._spec.arrays import Description, as_tensor, describe, sizes_text, summary
from tensorlike._spec.dtypes import TORCH_NAMES, admits
from tensorlike._spec.shapes import ANY, NAME, VARIADIC, Axis, Shape
from tensorlike._spec.spec import ParsedSpec

# (size, who, dtype, shape): a size or sizes, and the tensor that they came from; `who` is None for a given
# size. It is a plain tuple because the fast paths build one per name, and a class costs 10 times more.
Binding: TypeAlias = tuple[Sizes, str | CallSite | None, torch.dtype | str | None, Sequence[Size] | None]
# Keys are `n`, `{self.n}`, `*batch`, and `*#batch` while that has only been broadcast. It is never mutated,
# and a copy is made with `copy`, since under make_fx it is of a subclass.
Scope: TypeAlias = dict[str, Binding]
_Source: TypeAlias = tuple[str, str, Sequence[Size]]  # the last three of a binding
_Condition: TypeAlias = tuple[Truth, list[str]]  # with the names in it


class _Attempt(NamedTuple):
    """How one alternative fared."""

    scope: Scope
    fits: bool
    undecided: list[Truth]  # symbolic conditions that a captured graph has to keep
    conflicts: list[str]  # the names in the axes that do not fit


def with_sizes(scope: Scope | None, sizes: Mapping[str, object] | None) -> Scope:
    """`scope` with sizes that were given rather than read off a tensor."""
    extended = {} if scope is None else scope.copy()
    for name, size in (sizes or {}).items():
        if isinstance(size, (tuple, list)):
            key = name if name.startswith("*") else "*" + name
            extended[key] = (tuple([_given_size(name, part) for part in size]), None, None, None)
        else:
            extended[name] = (_given_size(name, size), None, None, None)
    return extended


def _given_size(name: str, size: object) -> Size:
    if isinstance(size, bool) or not hasattr(type(size), "__index__"):
        raise SpecError(f"the size {name} must be an integer or a tuple of integers, got {quoted(size)}")
    whole = cast(int, size)
    return whole if isinstance(size, (int, torch.SymInt)) or is_jit_size(size) else whole.__index__()


def size_in(scope: Scope, name: str) -> Sizes | None:
    """The size, or tuple of sizes, that `name` is bound to; None if it is not."""
    for key in (name, "*" + name, "*#" + name, "{" + name + "}"):
        if key in scope:
            return scope[key][0]
    return None


def match_value(
    value: object, spec: ParsedSpec, scope: Scope, origin: Origin, assumed: bool = False
) -> Scope:
    """Raises unless `value` meets `spec`, and returns `scope` with the names that it binds.

    At level "off" nothing is rejected, but names still bind, since code may compute with them.
    """
    level = VALUES if assumed else current_level()
    if value is None and spec.optional:
        return scope
    found = describe(value)
    if found is None or spec.library not in (None, found.library):
        if level == OFF:
            return scope
        wanted = "a tensor" if spec.library in (None, "torch") else f"a {spec.library} array"
        raise origin.failure(f"expected {wanted}, got {value_text(value)}", assumed)
    attempt = _best_attempt(spec, found, scope, origin.label)
    if level == OFF:
        return attempt.scope
    dtype_fits = not spec.dtypes or admits(spec.dtypes, found.dtype)
    if not attempt.fits or not dtype_fits:
        for axis in [axis for shape in spec.shapes for axis in shape.axes()]:
            for name in axis.names():
                _refuse_wrong_count("*" + name if axis.kind == VARIADIC else name, attempt.scope)
        raise origin.failure(_mismatch(spec, found, attempt, dtype_fits), assumed)
    if not spec.admits_device(found.device):
        problem = f"expected device {spec.device}, got {value_text(value)} on {found.device}"
        raise origin.failure(problem, assumed)
    _keep_undecided(attempt, spec, origin)
    if spec.requires_grad is not None:
        check_gradient(value, spec.requires_grad, origin, assumed)
    if spec.rules is not None and level >= VALUES:
        index = spec.index_axis()
        size = None if index is None else _expected_size(index, attempt.scope)
        check_values(as_tensor(value), spec, origin, assumed, size)
    return attempt.scope


def match_sizes(
    sizes: Sequence[Size], spec: ParsedSpec, scope: Scope, origin: Origin, assumed: bool
) -> Scope:
    """`match_value` for a shape that no tensor has, such as the `batch_shape` of a distribution."""
    found = Description("torch", sizes, "", "")
    attempt = _best_attempt(spec, found, scope, origin.label)
    if not attempt.fits:
        raise origin.failure(_mismatch(spec, found, attempt, dtype_fits=True), assumed)
    _keep_undecided(attempt, spec, origin)
    return attempt.scope


def _keep_undecided(attempt: _Attempt, spec: ParsedSpec, origin: Origin) -> None:
    for condition in attempt.undecided:
        assert_symbolic(condition, static_message(origin, "expected " + _shapes_text(spec.shapes, {})))


def static_message(origin: Origin, problem: str) -> str:
    """A message for torch's own assertions, which cannot hold sizes."""
    subject = origin.label + ": " if origin.label else ""
    return f"{subject}{problem} (guard at line {origin.line} in {origin.function})"


def _best_attempt(spec: ParsedSpec, found: Description, scope: Scope, label: str) -> _Attempt:
    """The first alternative that fits, or else the first of the right rank."""
    if found.shape is None:
        if spec.says_shape():
            raise SpecError(
                "a strided nested tensor has no shape; use layout=torch.jagged, or check its parts"
            )
        return _Attempt(scope, True, [], [])
    candidates = [shape for shape in spec.shapes if shape.allows_rank(len(found.shape))]
    misses = []
    for shape in candidates:
        attempt = _attempt(shape, found.shape, scope, (label, found.dtype, found.shape))
        if not attempt.fits:
            misses.append(attempt)
        elif len(misses) + 1 == len(candidates) or all([confirmed(part) for part in attempt.undecided]):
            return attempt
        else:
            raise SpecError(f"cannot choose among the alternatives of {spec.text}: the sizes depend on data")
    return misses[0] if misses else _Attempt(scope, False, [], [])


def _attempt(shape: Shape, sizes: Sequence[Size], scope: Scope, source: _Source) -> _Attempt:
    scope = scope.copy()
    conditions: list[_Condition] = []
    for index, axis in shape.positions():
        size, names = sizes[index], axis.names()
        if axis.broadcasts and confirmed(size == 1):
            continue
        if axis.kind == NAME and names[0] not in scope:
            scope[names[0]] = (size, *source)
        else:
            equal = size == _expected_size(axis, scope)
            conditions.append(((equal | (size == 1)) if axis.broadcasts else equal, names))
    if shape.variadic is not None and shape.variadic.value:
        middle = tuple(sizes[len(shape.head) : len(sizes) - len(shape.tail)])
        conditions += _match_variadic(shape.variadic, middle, scope, source)
    failed = [names for condition, names in conditions if refuted(condition)]
    undecided = [condition for condition, _ in conditions if may_be_symbolic(condition)]
    return _Attempt(scope, len(failed) == 0, undecided, [name for names in failed for name in names])


def _expected_size(axis: Axis, scope: Scope) -> Sizes:
    sizes = {}
    for name in axis.names():
        # `Dims(width=8)` also answers for `{width}`.
        binding = scope.get(name) or scope.get(name.strip("{}"))
        if binding is None:
            _refuse_wrong_count(name, scope)
            raise _unbound(name, axis)
        sizes[name] = binding[0]
    try:
        return axis.evaluate(lambda name: sizes[name], None)  # dynamo cannot read a constant's defaults
    except ArithmeticError:
        return -1  # no size equals n // 0


def _refuse_wrong_count(key: str, scope: Scope) -> None:
    """Raises if a tuple that was given stands for one size in a shape, or one size for several."""
    name = key.lstrip("*")
    other = "*" + name if key == name else name
    binding = scope.get(other) or scope.get(other.replace("{", "").replace("}", ""))
    if key not in scope and binding is not None and binding[1] is None:
        what = "several sizes" if key == name else "one size"
        raise SpecError(f"{name} is {binding[0]}, which is {what}; write {other} in place of {key}")


def _unbound(name: str, axis: Axis) -> SpecError:
    if name.startswith("{"):
        return SpecError(
            f"{name} has no value here: braces are filled from the arguments of a @checked function. "
            "Elsewhere use a tuple shape, such as ('batch', self.width)"
        )
    return SpecError(f"cannot work out {axis.text!r}: nothing has bound {name!r} yet")


def _match_variadic(axis: Axis, sizes: tuple[Size, ...], scope: Scope, source: _Source) -> list[_Condition]:
    """Binds `*name` in `scope`, and returns the conditions for `sizes` to agree with it."""
    exact_key, loose_key = f"*{axis.value}", f"*#{axis.value}"
    key = exact_key if exact_key in scope else loose_key
    if key not in scope:
        if exact_key.startswith("*{"):
            _refuse_wrong_count(exact_key, scope)
            raise _unbound(exact_key[1:], axis)
        scope[loose_key if axis.broadcasts else exact_key] = (sizes, *source)
        return []
    known, known_broadcasts = cast("tuple[Size, ...]", scope[key][0]), key == loose_key
    extra = len(sizes) - len(known)
    if (extra > 0 and not known_broadcasts) or (extra < 0 and not axis.broadcasts):
        return [(False, [key])]
    pairs = list(zip((1,) * extra + tuple(known), (1,) * -extra + sizes, strict=True))
    if any([is_jit_size(size) for size in sizes]):  # whose graph cannot hold `tensor | bool`
        pairs = [(int(a), int(b)) for a, b in pairs]
    conditions = [(a == b) | (known_broadcasts and a == 1) | (axis.broadcasts and b == 1) for a, b in pairs]
    if known_broadcasts and not any([refuted(condition) for condition in conditions]):
        if not axis.broadcasts:
            scope[exact_key] = (sizes, *source)
        elif extra > 0 or any([confirmed(a == 1) and not confirmed(b == 1) for a, b in pairs]):
            merged = tuple([b if confirmed(a == 1) else a for a, b in pairs])
            scope[loose_key] = (merged, "broadcasting with " + source[0], *source[1:])
    return [(condition, [key]) for condition in conditions]


def value_text(value: object) -> str:
    found = describe(value)
    if found is None:
        return "None" if value is None else type(value).__name__
    return ("" if found.library == "torch" else found.library + " ") + summary(found.dtype, found.shape)


def _mismatch(spec: ParsedSpec, found: Description, attempt: _Attempt, dtype_fits: bool) -> str:
    expected = [] if dtype_fits else ["dtype " + " or ".join(spec.dtypes)]
    if not attempt.fits:
        expected.append(_shapes_text(spec.shapes, attempt.scope))
    lines = [f"expected {' and '.join(expected)}, got {summary(found.dtype, found.shape)}"]
    for name in dict.fromkeys(attempt.conflicts):
        binding = attempt.scope.get(name)
        if binding is not None and not _is_placeholder(name):
            lines.append(_binding_text(name, binding))
    return "\n  ".join(lines)


def _is_placeholder(name: str) -> bool:
    """Whether `name` stands for a traced entry of a tuple shape."""
    return name.strip("*#{}").isdecimal()


def _binding_text(name: str, binding: Binding) -> str:
    size, who, dtype, shape = binding
    text = f"{name.lstrip('*#')} is {sizes_text(size) if isinstance(size, tuple) else size}"
    if who is None:
        return text
    dtype = TORCH_NAMES[dtype] if isinstance(dtype, torch.dtype) else str(dtype)
    return f"{text}, set by {label_of(who)} ({summary(dtype, shape)})"


def _shapes_text(shapes: tuple[Shape, ...], scope: Scope) -> str:
    return " or ".join([_shape_text(shape.axes(), scope) for shape in shapes])


def _shape_text(axes: tuple[Axis, ...], scope: Scope) -> str:
    if axes and all([axis.kind == ANY for axis in axes]):
        return f"rank {len(axes)}"
    if len(axes) == 1 and axes[0].kind == VARIADIC and axes[0].broadcasts:
        return f"sizes that broadcast with {axes[0].value}"
    parts: list[object] = []
    for axis in axes:
        given = scope[axis.text][0] if _is_placeholder(axis.text) and axis.text in scope else axis.text
        parts.extend(given if isinstance(given, tuple) else [given])
    return sizes_text(parts)
