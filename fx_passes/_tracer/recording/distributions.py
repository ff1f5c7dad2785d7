"""Traces `torch.distributions` into plain operations, which TorchScript, dynamo and export all take.

As it is written, it opens a gradient region for each sample and each lazy property.
"""

import functools
import operator
import os
import weakref
from collections.abc import Callable, Collection, Hashable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, distributions, nn
from torch.distributions import Distribution, transforms
from torch.distributions.utils import lazy_property

from fx_passes._torch_private import distributions as private
from fx_passes._torch_private.execution import REGIONS, is_view
from fx_passes._tracer.recording import composed_distributions as composed
from fx_passes._tracer.recording import validation
from fx_passes._tracer.recording.patching import Handler, Patch, while_recording
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.scalars import compute
from fx_passes._tracer.values.steps import Step
from fx_passes._tracer.values.traced import is_traced, plain

_FOLDER: str = os.path.dirname(distributions.__file__)
# The transforms that may keep results of their own, or change state.
_COMPOUND: tuple[type[object], ...] = (
    *(nn.Module, transforms.ComposeTransform, transforms.IndependentTransform),
    *(transforms.CatTransform, transforms.StackTransform),
)
_ASKING_IN_TURN = (distributions.Beta, distributions.OneHotCategorical, distributions.TransformedDistribution)


def patches(executed: Collection[CodeType]) -> list[Patch]:
    """`executed` has the code that a plain run of the model went through."""
    own = [while_recording(torch, "broadcast_shapes", _broadcast_shapes)]
    if not any(code.co_filename.startswith(_FOLDER) for code in executed):
        return own
    history = _History()
    samplers: dict[tuple[type[Distribution], str], Handler] = {
        (kind, name): _as_written
        for kind in vars(distributions).values()
        if isinstance(kind, type) and issubclass(kind, Distribution)
        for name in vars(kind).keys() & {"sample", "rsample"}
    }
    samplers[Distribution, "sample"] = _by_rsample
    samplers[distributions.Normal, "sample"] = _drawn(torch.normal, "loc", "scale")
    samplers[distributions.Normal, "rsample"] = _normal
    samplers[distributions.Bernoulli, "sample"] = _drawn(torch.bernoulli, "probs")
    samplers[distributions.TransformedDistribution, "sample"] = _transformed
    samplers[distributions.Dirichlet, "rsample"] = _dirichlet
    return [
        *own,
        *(while_recording(*at, functools.partial(history.sample, each)) for at, each in samplers.items()),
        while_recording(Distribution, "__init__", history.initialise),
        while_recording(Distribution, private.VALIDATE_SAMPLE, history.validate_sample),
        while_recording(Distribution, private.SHAPE_OF_SAMPLE, _shape_of_sample),
        while_recording(lazy_property, "__get__", history.lazily),
        while_recording(distributions.Categorical, "__init__", _categorical),
        while_recording(distributions.Independent, "__init__", composed.independent),
        while_recording(distributions.TransformedDistribution, "__init__", composed.transformed),
        while_recording(distributions.Dirichlet, "__init__", composed.dirichlet),
        while_recording(distributions.MultivariateNormal, "__init__", composed.multivariate_normal),
        while_recording(distributions.multivariate_normal, private.DISTANCE, composed.with_known_ranks),
        *(while_recording(kind, "log_prob", history.ask_in_turn) for kind in _ASKING_IN_TURN),
    ]


class _History:
    """The regions in which each distribution of a run was made, and the samples that it has given."""

    def __init__(self) -> None:
        self._regions: weakref.WeakKeyDictionary[object, set[Step]] = weakref.WeakKeyDictionary()
        self._drawn: weakref.WeakKeyDictionary[object, dict[Step, int]] = weakref.WeakKeyDictionary()
        self._fitted: list[object] = []  # those whose next value another has found to be of a fitting shape

    def initialise(
        self, active: Recorder, original: Handler, own: object, /, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(own, Hashable):
            self._regions[own], self._drawn[own] = _open_regions(active), {}
        validation.initialise(active, original, own, *args, **kwargs)

    def sample(
        self,
        draw: Handler,
        active: Recorder,
        original: Handler,
        own: object,
        /,
        *args: object,
        **kwargs: object,
    ) -> object:
        value = draw(active, original, own, *args, **kwargs)
        if isinstance(value, Tensor) and isinstance(own, Hashable) and own in self._drawn:
            self._drawn[own][active.step_of(value)] = active.log.epoch
        return value

    def validate_sample(self, active: Recorder, original: Handler, own: object, value: object) -> None:
        drawn = self._drawn.get(own, {}) if isinstance(own, Hashable) else {}
        unchanged = [step for step, epoch in drawn.items() if epoch == active.log.epoch]
        fits = any(own is each for each in self._fitted)
        validation.validate_sample(active, original, own, value, unchanged, fits)

    def ask_in_turn(self, active: Recorder, original: Handler, own: Distribution, value: object) -> object:
        """The `log_prob` of a distribution that holds another."""
        self._fitted.append(composed.held_by(own) if getattr(own, private.VALIDATES) else None)
        try:
            return original(own, value)
        finally:
            self._fitted.pop()

    def lazily(
        self, active: Recorder, original: Handler, lazy: Any, own: object, kind: object = None
    ) -> object:
        """torch turns gradients on for this, which matters only if they were on for the parameters."""
        if not isinstance(own, Distribution) or self._has_lost_gradients(active, own):
            return original(lazy, own, kind)
        value = lazy.wrapped(own)
        setattr(own, lazy.wrapped.__name__, value)
        return value

    def _has_lost_gradients(self, active: Recorder, own: Distribution) -> bool:
        at_first = self._regions.get(own, set()) if isinstance(own, Hashable) else set()
        if not _open_regions(active) <= at_first:
            return True
        with active.pause():
            tensors = (each for each in vars(own).values() if isinstance(each, Tensor))
            return not torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def _open_regions(active: Recorder) -> set[Step]:
    return {step for held, step in active.objects.values() if issubclass(type(held), tuple(REGIONS))}


def _as_written(active: Recorder, original: Handler, /, *args: object, **kwargs: object) -> object:
    return original(*args, **kwargs)


def _categorical(
    active: Recorder,
    original: Handler,
    own: Any,
    probs: Tensor | None = None,
    logits: Tensor | None = None,
    validate_args: bool | None = None,
) -> None:
    """torch asks twice for the rank, though the same steps suit every rank from 1 up."""
    given = logits if probs is None else probs if logits is None else None
    if not isinstance(given, Tensor) or not active.unrecorded(Tensor.dim, given):
        original(own, probs, logits, validate_args)  # which raises
        return
    active.log.call("size", active.step_of(given), -1)  # which raises for a scalar
    if probs is None:
        own.logits = weights = given - given.logsumexp(dim=-1, keepdim=True)
    else:
        own.probs = weights = given / given.sum(-1, keepdim=True)
    private.hold_categories(own, weights)
    parent: Any = super(distributions.Categorical, own)
    parent.__init__(weights.size()[:-1], validate_args=validate_args)


def _shape_of_sample(active: Recorder, original: object, own: Distribution, sample_shape: Any = ()) -> Any:
    """The same sum of shapes, without the conversions that would assume their ranks."""
    first = sample_shape if is_traced(sample_shape) else torch.Size(sample_shape)
    shapes: list[Any] = [
        shape for shape in (first, own.batch_shape, own.event_shape) if is_traced(shape) or shape
    ]
    if not any(map(is_traced, shapes)):
        return torch.Size([size for shape in shapes for size in shape])
    return functools.reduce(operator.add, [shape if is_traced(shape) else tuple(shape) for shape in shapes])


def _by_rsample(active: Recorder, original: Handler, own: Any, sample_shape: object = ()) -> object:
    if not type(own).rsample.__module__.startswith(distributions.__name__):
        return original(own, sample_shape)
    return own.rsample(sample_shape).detach()


def _drawn(draw: Callable[..., Tensor], *parameters: str) -> Callable[..., Tensor]:
    def sample(active: Recorder, original: object, own: Distribution, sample_shape: object = ()) -> Tensor:
        shape = getattr(own, private.SHAPE_OF_SAMPLE)(sample_shape)
        return draw(*[getattr(own, name).detach().expand(shape) for name in parameters])

    return sample


def _normal(active: Recorder, original: object, own: Any, sample_shape: object = ()) -> object:
    """torch reads the dtype and the device, which would become assumptions."""
    return (
        own.loc + own.loc.new_empty(getattr(own, private.SHAPE_OF_SAMPLE)(sample_shape)).normal_() * own.scale
    )


def _transformed(active: Recorder, original: Handler, own: Any, sample_shape: object = ()) -> object:
    if any(isinstance(each, _COMPOUND) for each in own.transforms):
        return original(own, sample_shape)
    value = own.base_dist.sample(sample_shape)
    for transform in own.transforms:
        value = transform(value)
        if (
            type(transform) not in composed.WITHOUT_PARAMETERS
        ):  # in place, since its cache knows the very tensor
            value = value.detach() if active.unrecorded(is_view, value) else value.detach_()
    return value


def _dirichlet(active: Recorder, original: Handler, *args: object, **kwargs: object) -> object:
    private.let_compilers_sample_dirichlet()
    return original(*args, **kwargs)


def _broadcast_shapes(active: Recorder, original: Handler, *shapes: Any) -> object:
    """torch asks of each size whether it is 1, and assuming the example's answers would reject batch 1."""
    if not all(isinstance(shape, (tuple, list)) for shape in shapes):
        return original(*shapes)
    active.unrecorded(original, *shapes)  # which raises for shapes that do not fit
    rank = max(map(len, shapes), default=0)
    axes = [[shape[axis] for shape in shapes if len(shape) >= -axis] for axis in range(-rank, 0)]
    return torch.Size([functools.reduce(_broadcast_size, sizes) for sizes in axes])


def _broadcast_size(first: Any, second: Any) -> Any:
    if not is_traced(first) and first == 1:
        return second
    if (not is_traced(second) and second == 1) or (same := first == second) is True:
        return first
    gives_larger = same | (compute(min, first, second) == 1)
    if gives_larger:
        return compute(max, first, second)
    return operator.mul(plain(first), plain(second))  # they are 0 and 1
