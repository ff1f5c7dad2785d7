"""torch's global settings, as a recorded run reads them."""

import sys
from collections.abc import Callable, Iterator
from types import ModuleType

import torch

from fx_passes._live import facts
from fx_passes._live.places import ATTRIBUTE, MISSING, is_plain
from fx_passes._sandbox.code.sites import is_only_shown, is_users
from fx_passes._sandbox.code.usage import Usage
from fx_passes._tracer.recording.patching import Patch, as_step, while_recording
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.steps import Role
from tensorlike._internal import Site

# A region of the graph changes the first, and nothing in a graph the others.
_MODES = (
    "get_autocast_dtype",
    "get_rng_state",
    "is_autocast_enabled",
    "is_grad_enabled",
    "is_inference_mode_enabled",
)
_SETTINGS = (
    "are_deterministic_algorithms_enabled",
    "get_default_device",
    "get_default_dtype",
    "get_float32_matmul_precision",
)
# These count only if the model itself asks.
_NUMBERS = ("get_num_interop_threads", "get_num_threads", "initial_seed")
_OTHERS: dict[ModuleType, tuple[str, ...]] = {
    torch: (
        "get_deterministic_debug_mode",
        "is_anomaly_check_nan_enabled",
        "is_anomaly_enabled",
        "is_autocast_cache_enabled",
        "is_deterministic_algorithms_warn_only_enabled",
    ),
    torch.cuda: ("current_device",),
    torch.distributed: ("get_backend", "get_rank", "get_world_size", "is_initialized"),
}


def patches(usage: Usage, follows_state: bool) -> list[Patch]:
    found = [while_recording(torch, name, as_step(Role.LOOKUP)) for name in _MODES]
    if not follows_state:
        return found
    found.append(while_recording(torch, "set_default_dtype", as_step(Role.EFFECT)))
    found += [while_recording(torch, name, _setting) for name in _SETTINGS]
    for owner in (torch, torch.random):
        names = usage.names & vars(owner).keys() & set(_NUMBERS)
        found += [while_recording(owner, name, _for_the_model(as_step(Role.LOOKUP))) for name in names]
    asked: list[tuple[object, str]] = [
        (owner, name) for owner, names in _OTHERS.items() for name in usage.names.intersection(names)
    ]
    asked += [(owner, name) for owner, name, _, _ in _of_backends(usage) if _is_getter(name)]
    return found + [
        while_recording(owner, name, _for_the_model(_assumed))
        for owner, name in asked
        if callable(vars(owner).get(name))
    ]


def assume_flags(active: Recorder) -> None:
    """Assumes the flags of `torch.backends` that the model names. No patch reaches these properties."""
    for owner, name, label, site in _of_backends(active.info.usage):
        if is_plain(value := getattr(owner, name)):
            with active.log.at(site):
                active.known.assume(active.known.outside(owner, label).attribute(name), facts.EQUALS, value)


def _is_getter(name: str) -> bool:
    return name.startswith("get_") or name.endswith(("_enabled", "_allowed"))


def _is_backend(value: object) -> bool:
    name = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
    return name.startswith("torch.backends")


def _of_backends(usage: Usage) -> Iterator[tuple[object, str, str, Site]]:
    """Each attribute that the lines which ran take from a backend, with the backend's name."""
    for code in usage.lines:
        for label, is_global, use, site in usage.accesses(code):
            owner: object = usage.executed[code].get(label) if is_global and use.steps else None
            if owner is torch and use.steps[0] != (ATTRIBUTE, "backends"):
                continue
            for how, name in use.steps:
                if (
                    not isinstance(name, str)
                    or how != ATTRIBUTE
                    or not (owner is torch or _is_backend(owner))
                ):
                    break
                if (value := getattr(owner, name, MISSING)) is not MISSING and not _is_backend(value):
                    yield owner, name, label, site
                owner, label = value, f"{label}.{name}"


def _for_the_model(handler: Callable[..., object]) -> Callable[..., object]:
    def filtered(
        active: Recorder, original: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        frame = sys._getframe(2)  # past the patch
        if not is_users(frame.f_code.co_filename) or is_only_shown(frame):
            return original(*args, **kwargs)
        return handler(active, original, *args, **kwargs)

    return filtered


def _setting(active: Recorder, original: Callable[..., object]) -> object:
    return (as_step(Role.LOOKUP) if active.info.sets_default_dtype else _assumed)(active, original)


def _assumed(active: Recorder, original: Callable[..., object], *args: object, **kwargs: object) -> object:
    with active.pause():
        value = original(*args, **kwargs)
    if not args and not kwargs:  # a process group keeps its rank and its size
        place = active.known.outside(original, f"{original.__module__}.{original.__name__}()").target()
        active.known.assume(place, facts.EQUALS, value)
    return value
