"""Builds distributions of several parts without assuming a rank, as torch's counting of axes would."""

import operator
from typing import Any, cast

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


def multivariate_normal(
    active: Recorder,
    original: Handler,
    own: Any,
    loc: Any,
    covariance_matrix: Any = None,
    precision_matrix: Any = None,
    scale_tril: Any = None,
    validate_args: bool | None = None,
) -> None:
    matrix: Any = (
        scale_tril if covariance_matrix is None else covariance_matrix if scale_tril is None else None
    )
    is_given = precision_matrix is None and isinstance(matrix, Tensor) and isinstance(loc, Tensor)
    if not (is_given and active.unrecorded(_has_entries, loc, matrix)):
        original(own, loc, covariance_matrix, precision_matrix, scale_tril, validate_args)
        return
    # These raise for a rank that is too low, and for batches that do not fit.
    batch = cast(Any, torch).broadcast_tensors(loc.select(-1, 0), matrix.select(-1, 0).select(-1, 0))[0].shape
    name = "covariance_matrix" if scale_tril is None else "scale_tril"
    setattr(own, name, matrix.expand(operator.add(batch, (-1, -1))))
    own.loc = loc.expand(operator.add(batch, (-1,)))
    parent: Any = super(distributions.MultivariateNormal, own)
    parent.__init__(batch, own.loc.shape[-1:], validate_args)
    setattr(own, private.OWN_SCALE_TRIL, torch.linalg.cholesky(matrix) if scale_tril is None else matrix)


def with_known_ranks(active: Recorder, original: Handler, *tensors: Tensor) -> object:
    """For a function that does arithmetic on ranks. One assumption of each settles all of that."""
    for tensor in tensors:
        list(tensor.shape)
    return original(*tensors)


def _has_entries(loc: Tensor, matrix: Tensor) -> bool:
    return loc.dim() >= 1 and matrix.dim() >= 2 and all((loc.shape[-1], *matrix.shape[-2:]))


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
