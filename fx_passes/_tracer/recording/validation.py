"""Records the validation of `torch.distributions` as guards that say what they check.

Traced as it is written, it would leave decisions such as `_is_all_true(x == x)`, and reject a batch of 1.
"""

import functools
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Beta, Categorical, Distribution, OneHotCategorical, constraints
from torch.distributions.utils import lazy_property

from fx_passes._runtime.errors import VALIDATION_ERROR
from fx_passes._torch_private.distributions import INDEPENDENT, VALIDATES
from fx_passes._tracer.recording.certainties import is_filled, is_untouched, shape_sources
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.shapes import TracedShape
from fx_passes._tracer.values.steps import Step
from fx_passes._tracer.values.traced import is_really, is_traced
from tensorlike._internal import Origin, _nodes

# Those whose own samples always lie in their support, whatever rounding does.
_EXACT: tuple[type[Distribution], ...] = (Bernoulli, Categorical, OneHotCategorical)


def initialise(
    active: Recorder,
    original: Callable[..., object],
    distribution: Any,
    batch_shape: object = torch.Size(),  # torch's signature
    event_shape: object = torch.Size(),
    validate_args: bool | None = None,
) -> None:
    """`Distribution.__init__`, which checks the parameters that the distribution holds so far."""
    active.split(batch_shape)  # a shape of which no use is seen would have its rank assumed
    own = vars(distribution).get(VALIDATES) if validate_args is None else validate_args
    original(distribution, batch_shape, _counted(active, event_shape), False)
    if own is None:
        delattr(distribution, VALIDATES)
    else:
        setattr(distribution, VALIDATES, own)
    if not getattr(distribution, VALIDATES):
        return
    try:
        wanted = distribution.arg_constraints
    except NotImplementedError:
        original(distribution, batch_shape, event_shape, validate_args)  # which warns
        return
    for name, constraint in wanted.items() if type(distribution) is not Beta else ():  # its Dirichlet does
        is_lazy = name not in vars(distribution) and isinstance(
            getattr(type(distribution), name), lazy_property
        )
        if not (is_lazy or isinstance(constraint, type(constraints.dependent))):
            expected = f"Expected parameter {name} to satisfy the constraint"
            _require(active, distribution, name, getattr(distribution, name), constraint, expected)


def _counted(active: Recorder, shape: object) -> object:
    """Gives the sizes of `x.shape[-1:]`, so that nothing need assume that there is one. torch has checked."""
    if not is_really(shape, TracedShape) or shape.step.args[1:] != (slice(-1, None),):
        return shape
    shape.argument()  # which counts as a use
    last = active.log.lookup(operator.getitem, shape.step.receiver, -1)
    return torch.Size([stand_in(active, size, last) for size in shape.value]) if shape.value else shape


def validate_sample(
    active: Recorder,
    original: Callable[..., object],
    distribution: Any,
    value: object,
    drawn: Collection[Step],
    fits: bool,
) -> None:
    """`Distribution._validate_sample`. `drawn` has the steps of the samples that this distribution gave.

    `fits` says that one around it has checked the shape.
    """
    try:
        support = distribution.support
    except NotImplementedError:
        support = None
    if support is None or not isinstance(value, Tensor):
        original(distribution, value)  # which warns or raises
        return
    step = active.step_of(value)
    if not fits and step not in drawn and not _has_shape_of_parameters(active, distribution, step):
        _require_shape(active, distribution, value)
    if not (step in drawn and type(distribution) in _EXACT and is_untouched(active, step)):
        expected = "Expected value argument to be within the support"
        _require(active, distribution, "value", value, support, expected)


def _has_shape_of_parameters(active: Recorder, distribution: Distribution, value: Step) -> bool:
    """Whether the value is computed elementwise from what the parameters are, as `mean.tanh()` is."""
    shape: object = distribution.batch_shape
    if not is_really(shape, TracedShape) or is_traced(distribution.event_shape) or distribution.event_shape:
        return False
    holder = shape.step.receiver if shape.step.target is getattr else None
    return holder is not None and not active.log.epoch and shape_sources(value) <= shape_sources(holder)


def _require_shape(active: Recorder, distribution: Distribution, value: Tensor) -> None:
    """torch tests an axis in three steps, and assuming the example's way would reject a batch of 1."""
    sizes, event = list(reversed(value.shape)), list(reversed(distribution.event_shape))
    fits: list[object] = [len(sizes) >= len(event), *map(operator.eq, sizes, event)]
    for size, other in zip(sizes[len(event) :], reversed(distribution.batch_shape), strict=False):
        fits.append(same if (same := size == other) is True else same | (size == 1) | (other == 1))
    if fits := [each for each in fits if each is not True]:
        words = "the graph holds only if the value fits batch_shape {:tuple} and event_shape {:tuple}"
        shown = (distribution.batch_shape, distribution.event_shape, value.shape)
        condition = functools.reduce(operator.and_, fits)
        _record(active, distribution, "value", condition, words + ", got {:tuple}", shown)


def _require(
    active: Recorder, distribution: Distribution, name: str, value: Tensor, constraint: Any, expected: str
) -> None:
    while type(constraint) is INDEPENDENT:  # which only groups the elements
        constraint = constraint.base_constraint
    bounds = {key: bound for key, bound in vars(constraint).items() if key.endswith("_bound")}
    is_fixed = not any(is_traced(bound) or isinstance(bound, Tensor) for bound in bounds.values())
    if is_fixed and not constraint.event_dim and is_filled(active, value):
        with active.pause():
            if constraint.check(value).all() and value.numel():
                return  # and so it holds on every call
    text = f"{type(constraint).__name__.lstrip('_')}({', '.join(f'{key}={{}}' for key in bounds)})"
    found = f": NaN{'' if constraint is constraints.real else ' or out of range'} in `{name}`"
    with active.pause():  # or the graph would assume the dtype, for the sake of these words
        found = found if value.is_floating_point() else ""
    words = f"{expected} {text}, but found invalid values{found}"
    for condition in _conditions(constraint, value):
        _record(active, distribution, name, condition, words, tuple(bounds.values()))


def _conditions(constraint: constraints.Constraint, value: Tensor) -> Iterator[Tensor]:
    """What must be true everywhere. torch's tests of a matrix branch on values, or take `min` of bools."""
    if constraint is constraints.lower_cholesky:
        yield value.tril() == value
        yield value.diagonal(dim1=-2, dim2=-1) > 0
    elif constraint is constraints.positive_definite:
        yield torch.isclose(value, value.transpose(-2, -1), atol=1e-6)
        yield torch.linalg.cholesky_ex(value)[1] == 0
    else:
        yield constraint.check(value)  # type: ignore[no-untyped-call]  # as torch has it


def _record(
    active: Recorder,
    distribution: Distribution,
    name: str,
    condition: object,
    words: str,
    shown: tuple[object, ...],
) -> None:
    """As an assumption, since eager validates at every level."""
    origin = Origin.at(active.log.site(), f"{type(distribution).__name__}.{name}")
    _nodes.require(condition, words, shown, tuple(origin._replace(error=VALIDATION_ERROR)), assumed=True)
