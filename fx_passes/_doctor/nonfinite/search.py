"""Runs the model forward and backward under watch, and picks the cause to report."""

import functools
import math
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from fx_passes._doctor.nonfinite.causes import Cause, NonFinite, outside_torch, report
from fx_passes._doctor.nonfinite.places import Names, raised_at
from fx_passes._doctor.nonfinite.watch import Watch
from fx_passes._sandbox.arguments import CallArguments, Example
from fx_passes._sandbox.code.diagnostics import one_line
from fx_passes._sandbox.code.interrupts import following
from fx_passes._sandbox.code.sites import enter_model, is_ours, is_users
from fx_passes._sandbox.differences import observed
from fx_passes._sandbox.model import ModelInfo
from fx_passes._sandbox.runs import sandbox
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._torch_private.execution import without_compiling, without_dispatch_modes
from fx_passes._tracer.recording.patching import Patch, applied
from tensorlike import SpecError
from tensorlike._internal import author_of, stored_in

_Arrival: TypeAlias = tuple[int, str]  # a cause, and what it has reached
_GRADIENT = "the gradient of"
_UNNAMED = "a tensor"
_LONGEST_ERROR = 200


@stored_in("fx_passes")
def find_nonfinite(
    model: Callable[..., object], args: Sequence[object], kwargs: dict[str, object] | None = None
) -> NonFinite | None:
    """Names the first operation that made a NaN or an infinity which reaches the result or a gradient.

    It calls the model, runs the backward pass from its result, and undoes both. A value that gets absorbed,
    as a `-inf` mask does in a softmax, is passed over. The answer is None if all is finite.

    >>> def spread(x):
    ...     return (x - 1).sqrt().sum()
    >>> print(fx_passes.find_nonfinite(spread, (torch.tensor([2.0, 0.0]),)))
    sqrt made NaN in 1 of 2 elements (first at [1]), which reaches the result
      at ...
      input 1: f32[2], here -1
    """
    if isinstance(model, (type, torch.jit.ScriptModule)) or not callable(model):
        raise SpecError(f"find_nonfinite takes a module, a method or a function in Python, got {model!r}")
    info = ModelInfo(model, ())
    info.seeds = True  # the run draws from the shared generators, as the next call would
    example = Example(info, args, {} if kwargs is None else kwargs)
    values = example.copy(same_tensor_twice=True)
    names = Names({**observed(**values), **dict(info.slots())})
    watch = Watch(info.paths, names)
    state = info.snapshot()
    state.owns_gradients = lambda: True  # the run has a backward pass, whatever other threads do
    with sandbox(info, state) as undo_log, without_compiling(), undo_log:
        try:
            with following(functools.partial(_save_globals, info, state)), applied(_exits(watch)):
                arrivals = _arrivals(model, example.as_call(values), watch, names)
            return _first(arrivals or _spoilt_parameters(info, watch), watch.causes)
        finally:
            for leaf, gradient in watch.old_gradients.items():
                leaf.grad = gradient


def _save_globals(info: ModelInfo, state: Snapshot, frame: FrameType, event: str, argument: object) -> None:
    """A script keeps its optimiser, its counters and its generators there."""
    if is_users(frame.f_code.co_filename):
        with without_dispatch_modes():
            info.find_generators(frame, state)
            info.find_globals(frame, state)


def _exits(watch: Watch) -> list[Patch]:
    ours: int = threading.get_ident()

    def noting(original: Callable[..., object]) -> Callable[..., object]:
        def method(tensor: Tensor, **options: object) -> object:
            if threading.get_ident() == ours and not is_ours(sys._getframe(1).f_code.co_filename):
                with without_dispatch_modes():
                    watch.note_exit(tensor)
            return original(tensor, **options)

        return method

    return [Patch(Tensor, name, noting(getattr(Tensor, name))) for name in ("numpy", "tolist")]


def _spoilt_parameters(info: ModelInfo, watch: Watch) -> list[_Arrival]:
    """What an optimiser has made of finite gradients."""
    return [
        (cause, f"the parameter {name}")
        for name, tensor in info.slots()
        if isinstance(tensor, nn.Parameter)
        for cause in sorted(watch.causes_of(tensor))
        if watch.causes[cause].is_made
    ]


def _rejected(error: Exception, watch: Watch) -> list[_Arrival]:
    """What a guard, a distribution or an `if` has tested just before it raised this."""
    site, test = raised_at(error), watch.latest_test
    if test is None or (test.operation.site.file, test.operation.site.function) != (site.file, site.function):
        return []
    is_verdict = isinstance(error, (AssertionError, ValueError)) and test.operation.site == site
    words = one_line(error).partition(" tensor(")[0][:_LONGEST_ERROR]
    place = f"{site.location}," if site.file and author_of(site.file) == "user" else "the point"
    reached = f"{place} where the model raises {words}"
    return [(cause, reached) for cause in test.causes if is_verdict or not watch.causes[cause].is_deliberate]


def _arrivals(
    model: Callable[..., object], call: CallArguments, watch: Watch, names: Names
) -> list[_Arrival]:
    try:
        with watch:
            result = enter_model(model, *call)
    except Exception as error:
        if rejected := _rejected(error, watch):
            return rejected
        raise
    parts = observed(result=result)
    arrivals = []
    for path, part in parts.items():
        causes = watch.causes_of(part)
        for text in () if causes else _bad_numbers(part):
            if text not in watch.exits:
                watch.exits[text] = len(watch.causes)
                watch.causes.append(outside_torch(float(text)))
            causes.add(watch.exits[text])
        arrivals += [(cause, "the result" if path == "result" else path) for cause in sorted(causes)]
    if not watch.old_gradients:  # or else the model has run its own backward pass
        with watch:
            enter_model(_backward, (parts.values(),), {})
    for leaf, causes in watch.gradients:
        arrivals += [(cause, f"{_GRADIENT} {names.of(leaf) or _UNNAMED}") for cause in sorted(causes)]
    return arrivals


def _bad_numbers(part: Any) -> list[str]:
    """Which of "-inf", "inf" and "nan" a number or a NumPy array holds."""
    numbers = part.reshape(-1).tolist() if hasattr(part, "__array_struct__") else [part]
    return sorted({str(each) for each in numbers if isinstance(each, float) and not math.isfinite(each)})


def _backward(parts: Iterable[object]) -> None:
    results = [part for part in parts if isinstance(part, Tensor) and part.requires_grad]
    # Equal weights would send nothing back through a softmax or a normalisation.
    weights = [torch.linspace(1, 0.5, each.numel()).view(each.shape).to(each.detach()) for each in results]
    if results:
        torch.autograd.backward(results, weights, retain_graph=True)


def _first(arrivals: list[_Arrival], causes: list[Cause]) -> NonFinite | None:
    def chain(cause: int) -> list[int]:
        parent = causes[cause].parent
        return [cause] if parent is None else [parent, cause]

    def rank(arrival: _Arrival) -> tuple[bool | int, ...]:
        """An infinity that was asked for, and has stayed one, comes after every accident."""
        cause = causes[arrival[0]]
        first = chain(arrival[0])[0]
        culprit = arrival[0] if causes[first].is_deliberate else first
        is_gradient, is_unnamed = arrival[1].startswith(_GRADIENT), arrival[1].endswith(_UNNAMED)
        return cause.is_deliberate, culprit, is_gradient, is_unnamed, not cause.has_nan

    if not arrivals:
        return None
    cause, reached = min(arrivals, key=rank)
    return report([causes[number] for number in chain(cause)], reached)
