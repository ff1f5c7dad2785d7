"""Whether one Spec implies a part of another, for a tensor of which nothing else is known."""

from tensorlike._internal import Axis, ParsedSpec, Rules, Shape


def implies_device(met: ParsedSpec, wanted: ParsedSpec) -> bool:
    if met.device is None or not wanted.admits_device(met.device):
        return False
    return ":" in met.device or ":" not in str(wanted.device)


def implies_rules(met: Rules | None, wanted: Rules) -> bool:
    """Whether each rule is stated again, or is a plain bound that lies further out."""
    if met is None:
        return False
    stated = [name for name in Rules._fields if getattr(wanted, name) is not Rules._field_defaults[name]]
    if met.atol != wanted.atol or (wanted.reads_rows() and met.dim != wanted.dim):
        return stated == ["finite"] and wanted.finite and met.finite
    return all(_implies_rule(name, met, wanted) for name in stated if name != "dim")


def _implies_rule(name: str, met: Rules, wanted: Rules) -> bool:
    inner, outer = getattr(met, name), getattr(wanted, name)
    if name == "index":  # a name may stand for another size in each guard
        return isinstance(inner, int) and isinstance(outer, int) and inner <= outer
    end = next((end for end in wanted.ends() if end.name == name), None)
    if end is None or not all(isinstance(bound, (int, float)) for bound in (inner, outer)):
        return bool(inner == outer)
    # Rounding to a dtype keeps the order of two bounds. So does adding a tolerance, unless it is vast:
    # integers take it exactly from a whole bound, and as a sum of floats from a fractional one.
    keeps_order = (met.atol or 0) <= 2**15
    return bool(inner == outer or (keeps_order and end.admits(inner, outer)))


def implies_shape(met: ParsedSpec, wanted: ParsedSpec, bound: set[str]) -> bool:
    """Whether `wanted` admits every shape that `met` does. The names in `bound` already have a size."""
    if not all(_is_unrelated(shape, bound) for shape in wanted.shapes):
        return False
    return all(any(_covers(shape, other) for other in wanted.shapes) for shape in met.shapes)


def _is_unrelated(shape: Shape, bound: set[str]) -> bool:
    """Whether each axis is a number, or a name that is used once and so admits any size."""
    names = [axis.value for axis in shape.axes() if axis.names()]
    are_free = all(isinstance(name, str) and name.isidentifier() and name not in bound for name in names)
    return are_free and len(set(names)) == len(names)


def _covers(met: Shape, wanted: Shape) -> bool:
    if met.variadic is None:
        fits = wanted.allows_rank(len(met.head))
        return fits and all(_admits(axis, met.head[index]) for index, axis in wanted.positions())
    if wanted.variadic is None or len(wanted.head + wanted.tail) > len(met.head + met.tail):
        return False
    known = {**dict(enumerate(met.head)), **dict(enumerate(met.tail, -len(met.tail)))}
    return all(_admits(axis, known.get(index, Axis("_", "any"))) for index, axis in wanted.positions())


def _admits(wanted: Axis, met: Axis) -> bool:
    is_same_number = wanted.value == met.value and (wanted.broadcasts or not met.broadcasts)
    return wanted.kind == "name" or is_same_number
