"""Builds the distributions that hold another without assuming a rank, as torch's counting of axes would."""

import operator
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, transforms

from fx_passes._torch_private import distributions as private
from fx_passes._tracer.recording.patching import Handler
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.shapes import TracedShape
from fx_passes._tracer.values.traced import is_really, is_traced

WITHOUT_PARAMETERS: tuple[type[object], ...] = (
    *(transforms.TanhTransform, transforms.SigmoidTransform),
    *(transforms.ExpTransform, transforms.SoftplusTransform),
)


def independent(
    active: Recorder,
    original: Handler,
    own: Any,
    base_distribution: Any,
    reinterpreted_batch_ndims: int,
    validate_args: bool | None = None,
) -> None:
    shape, count = base_distribution.batch_shape, reinterpreted_batch_ndims
    if not (is_really(shape, TracedShape) and type(count) is int and 0 < count <= len(shape.value)):
        original(own, _with_ranks(base_distribution), count, validate_args)
        return
    # Each of these raises for a rank that is too low.
    steps = {axis: active.log.call(operator.getitem, shape.argument(), axis) for axis in range(-count, 0)}
    event = [stand_in(active, shape.value[axis], step) for axis, step in steps.items()]
    own.base_dist, own.reinterpreted_batch_ndims = base_distribution, count
    parent: Any = super(distributions.Independent, own)
    parent.__init__(shape[:-count], torch.Size([*event, *base_distribution.event_shape]), validate_args)


def transformed(
    active: Recorder,
    original: Handler,
    own: Any,
    base_distribution: Any,
    transforms: Any,  # torch's name
    validate_args: bool | None = None,
) -> None:
    steps = transforms if isinstance(transforms, list) else [transforms]
    if not all(map(_keeps_shapes, steps)):
        original(own, _with_ranks(base_distribution), transforms, validate_args)
        return
    own.transforms, own.base_dist = steps, base_distribution
    parent: Any = super(distributions.TransformedDistribution, own)
    parent.__init__(base_distribution.batch_shape, base_distribution.event_shape, validate_args)


def dirichlet(
    active: Recorder, original: Handler, own: Any, concentration: Any, validate_args: bool | None = None
) -> None:
    if not isinstance(concentration, Tensor) or not active.unrecorded(Tensor.dim, concentration):
        original(own, concentration, validate_args)  # which raises
        return
    active.log.call("size", active.step_of(concentration), -1)  # which raises for a scalar
    own.concentration = concentration
    parent: Any = super(distributions.Dirichlet, own)
    parent.__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)


def held_by(own: Distribution) -> object:
    """The distribution that `log_prob` asks in turn, if a value whose shape fits `own` always fits that."""
    if isinstance(own, distributions.TransformedDistribution):
        kinds = (*WITHOUT_PARAMETERS, transforms.AffineTransform)
        is_elementwise = all(type(each) in kinds and not each.domain.event_dim for each in own.transforms)
        held: object = own.base_dist if is_elementwise else None
    else:
        held = next(filter(None, map(vars(own).get, private.HELD)), None)
    while type(held) is distributions.Independent:  # which checks nothing itself
        held = held.base_dist
    return held


def _keeps_shapes(transform: Any) -> bool:
    if type(transform) is not transforms.AffineTransform:
        return type(transform) in WITHOUT_PARAMETERS
    return not (transform.event_dim or any(hasattr(x, "shape") for x in (transform.loc, transform.scale)))


def _with_ranks(base: object) -> object:
    """torch counts the axes of many slices of these shapes. One assumption of each rank settles all."""
    for name in private.SHAPES:
        if is_traced(vars(base).get(name)):
            setattr(base, name, torch.Size(list(getattr(base, name))))
    return base
