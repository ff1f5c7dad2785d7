"""Random batches that meet an outline."""

import itertools
import math
import sys
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tensorlike._base.errors import SpecError
from tensorlike._schemas.coercion import preferred_dtype
from tensorlike._schemas.outline import Keys, Outline, TensorEntry, tensor_entries
from tensorlike._spec.bounds import Bound, read_bound, require_ordered, whole_number
from tensorlike._spec.precision import Precision
from tensorlike._spec.rules import Rules, rules_hold
from tensorlike._spec.shapes import Axis, Shape
from tensorlike._spec.spec import ParsedSpec, parsed_spec
from tensorlike.adapters import adapter_for

Sizes = dict[str, int]

_UNNAMED_SIZE = 2
_REDRAWS = 200


def example(outline: Outline, given: Mapping[str, object], seed: object) -> object:
    """Nested dicts of tensors. A generator of its own leaves the global random state alone."""
    generator = torch.Generator().manual_seed(whole_number(seed, "the seed"))
    wanted = list(tensor_entries(outline))
    try:
        shapes, sizes = _shapes(wanted, given)
        specs = {each.path: _with_index_as_range(parsed_spec(each.spec), sizes) for each in wanted}
        tensors = {path: _tensor(spec, shapes[path], generator) for path, spec in specs.items()}
    except (
        ArithmeticError,
        IndexError,
        RuntimeError,
    ) as error:  # as for `n//0`, or a `dim` that is not there
        raise SpecError(f"found no example that fits the schema: {error}") from error
    return _assemble(outline, (), tensors)


def _assemble(outline: Outline, at: Keys, tensors: dict[Keys, object]) -> object:
    if outline.spec is not None:
        return tensors[at]
    parts = {key: _assemble(child, (*at, key), tensors) for key, child in outline.keys.items()}
    return tuple(parts.values()) if outline.space == "Tuple" else parts


def _with_index_as_range(spec: ParsedSpec, sizes: Sizes) -> ParsedSpec:
    rules, axis = spec.rules, spec.index_axis()
    if rules is None or rules.index is None:
        return spec
    size = int(rules.index if axis is None else axis.evaluate(sizes.__getitem__))
    low, below = _numbers(rules.low, 0).clamp(min=0), _numbers(rules.below, size).clamp(max=size)
    ranged = rules._replace(index=None, low=read_bound(low, "low"), below=read_bound(below, "below"))
    return spec._replace(rules=ranged)


def _shapes(wanted: list[TensorEntry], given: Mapping[str, object]) -> tuple[dict[Keys, list[int]], Sizes]:
    """A shape for each entry, such that all of them agree with each other and with the `given` sizes."""
    shapes = {entry.path: parsed_spec(entry.spec).shapes[0] for entry in wanted}
    leading = {
        entry.path: [parsed_spec(text).shapes[0].head for _, text in entry.leading] for entry in wanted
    }
    ranks = {str(shape.variadic.value): 1 for shape in shapes.values() if shape.variadic}  # of each `*name`
    for path, shape in shapes.items():
        if shape.variadic and leading[path]:
            ranks[str(shape.variadic.value)] = max(map(len, leading[path])) - len(shape.head)
    sizes: Sizes = {}
    for name, size in given.items():
        if name in ranks:
            run = size if isinstance(size, Sequence) else [size]
            ranks[name] = len(run)
            sizes.update({f"{name}.{n}": _size(part, name) for n, part in enumerate(run)})
        else:
            sizes[name] = _size(size, name)
    axes = {path: _single_axes(path, shape, ranks, leading[path]) for path, shape in shapes.items()}
    pairs = [pair for path in axes for head in leading[path] for pair in zip(head, axes[path], strict=False)]
    every = [axis for pair in pairs for axis in pair] + [axis for run in axes.values() for axis in run]
    every += [axis for entry in wanted if (axis := parsed_spec(entry.spec).index_axis()) is not None]
    names = dict.fromkeys(name for axis in every for name in axis.names())
    unknown = [name for name in given if name not in names and name not in ranks]
    if unknown:
        advice = "; give the seed first, as in example(0)" if unknown[0] == "seed" else ""
        raise SpecError(f"the schema has no size called {unknown[0]!r}{advice}")
    # Different names get different sizes, so that code which mixes them up fails on the example.
    fresh = itertools.count(_UNNAMED_SIZE)
    _propagate(pairs, sizes)
    for name in names:
        if name not in sizes:
            sizes[name] = _UNNAMED_SIZE if name.startswith("_") else next(fresh)
            _propagate(pairs, sizes)
    found = {path: [max(0, int(axis.evaluate(sizes.__getitem__))) for axis in axes[path]] for path in axes}
    if any(size > sys.maxsize for shape in found.values() for size in shape):
        raise OverflowError("no tensor is that large")
    return found, sizes


def _size(size: object, name: str) -> int:
    number = whole_number(size, name)
    if number < 0:
        raise SpecError(f"{name} cannot be negative, got {number}")
    return number


def _single_axes(
    at: Keys, shape: Shape, ranks: dict[str, int], leading: list[tuple[Axis, ...]]
) -> list[Axis]:
    """An entry's shape, spelt out as one named or computed size per axis."""
    middle: list[Axis] = []
    if shape.variadic and shape.variadic.value:
        name = str(shape.variadic.value)
        middle = [Axis("", "name", f"{name}.{n}") for n in range(ranks[name])]
    elif shape.variadic:
        middle = [Axis("", "any")] * (max(map(len, leading), default=1) - len(shape.head))
    axes = enumerate([*shape.head, *middle, *shape.tail])
    return [Axis("", "name", f"_{n}{at}") if axis.kind == "any" else axis for n, axis in axes]


def _propagate(pairs: list[tuple[Axis, Axis]], sizes: Sizes) -> None:
    """Gives each name that stands opposite a known size that size."""
    known = -1
    while known != len(sizes):
        known = len(sizes)
        for pair in pairs:
            for axis, other in (pair, pair[::-1]):
                if axis.kind == "name" and all(name in sizes for name in other.names()):
                    sizes.setdefault(str(axis.value), other.evaluate(sizes.__getitem__))


def _tensor(spec: ParsedSpec, shape: list[int], generator: torch.Generator) -> object:
    dtype, rules = preferred_dtype(spec.dtypes), spec.rules or Rules()
    if rules.reads_rows():
        scores = torch.rand(shape, dtype=torch.float64, generator=generator, device="cpu")
        hard = rules.one_hot or not dtype.is_floating_point
        values = scores == scores.amax(rules.dim, keepdim=True) if hard else scores.softmax(rules.dim)
        if rules.log_probabilities:
            values = values.double().log()
        elif rules.mask and not (rules.one_hot or rules.probabilities):
            values |= scores > 0.5
    elif rules.one_of is not None:
        require_ordered(dtype)
        held = Precision.of(dtype).held(rules.one_of)
        members = [torch.tensor(member, dtype=dtype, device="cpu") for member in held]
        allowed = [member for member in members if rules_hold(member.expand(shape), rules)] or members
        choices = torch.stack(allowed) if allowed else torch.zeros(1, device="cpu")
        values = choices[torch.randint(len(choices), shape, generator=generator, device="cpu")]
    else:
        values = _in_range(rules, shape, dtype, generator)
    tensor = values.to(spec.device, dtype)
    if spec.library in (None, "torch"):
        is_differentiable = dtype.is_floating_point or dtype.is_complex
        return tensor.requires_grad_() if spec.requires_grad and is_differentiable else tensor
    adapter = adapter_for(spec.library)
    return adapter.squeeze(adapter.concatenate([tensor[None]]))


def _in_range(rules: Rules, shape: list[int], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    whole = not (dtype.is_floating_point or dtype.is_complex)
    info = None if dtype == torch.bool else torch.iinfo(dtype) if whole else torch.finfo(dtype)
    least, most = (0.0, 1.0) if info is None else (float(info.min), float(info.max))
    low = _numbers(rules.low, -math.inf).maximum(_numbers(rules.above, -math.inf)).clamp(min=least)
    high = _numbers(rules.high, math.inf).minimum(_numbers(rules.below, math.inf)).clamp(max=most)
    if whole:
        low, high = low.ceil(), high.floor()
        if rules.low is None and rules.above is None:  # integers are mostly indices and counts
            low = low.maximum((high - 1).clamp(max=0))
    # Wide ranges are narrowed to their part nearest zero, where a model's arithmetic stays finite.
    nearest = torch.zeros_like(low + high).clamp(low, high)
    reach = nearest.abs() + (255 if whole else 3)
    low, high = low.maximum(nearest - reach), high.minimum(nearest + reach)
    values = torch.zeros(shape, dtype=torch.float64, device="cpu")
    redraw = torch.ones_like(values, dtype=torch.bool)
    for _ in range(_REDRAWS):
        unit = torch.rand(shape, dtype=torch.float64, generator=generator, device="cpu")
        drawn = (low + unit * (high - low + 1)).floor() if whole else low + unit * (high - low)
        values = torch.where(redraw, _rounded(drawn.minimum(high), dtype), values)
        redraw = torch.isin(values, _rounded(_numbers(rules.none_of, math.nan), dtype))
        redraw |= values <= _rounded(_numbers(rules.above, math.nan), dtype)
        redraw |= values >= _rounded(_numbers(rules.below, math.nan), dtype)
        if not redraw.any():
            break
    return values


def _numbers(bound: "Bound | None", default: float) -> Tensor:
    return torch.tensor(default if bound is None else bound, dtype=torch.float64, device="cpu")


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).double() if dtype.is_floating_point else values
