"""The patches that give every run its own flags, draws and settings, and other threads their turns."""

import contextlib
import functools
import random
import sys
import threading
import time
import types
from collections.abc import Callable

import torch
from torch import nn

from fx_passes._runtime import targets
from fx_passes._sandbox.code.diagnostics import DRAW_WITH_TORCH
from fx_passes._sandbox.code.interrupts import is_alone
from fx_passes._sandbox.code.sites import is_users
from fx_passes._sandbox.runs import thread
from fx_passes._sandbox.state import randomness
from fx_passes._sandbox.state.objects import own_dict
from fx_passes._sandbox.turns import turns
from fx_passes._torch_private.modules import MODULE_CALL
from fx_passes._tracer.recording.draws import drawn, recorded_draw
from fx_passes._tracer.recording.patching import Patch, recorder

_SETTERS = (
    "set_autocast_dtype",
    "set_autocast_enabled",
    "set_default_device",
    "set_default_tensor_type",
    "set_float32_matmul_precision",
    "set_flush_denormal",
    "use_deterministic_algorithms",
)
_WAITS: tuple[tuple[object, str], ...] = (
    (threading.Thread, "start"),
    (threading.Thread, "join"),
    (threading.Condition, "wait"),
    (time, "sleep"),
)


class _TrainingFlag:
    """Gives each run `training` flags of its own, so that other threads keep seeing the real ones."""

    def __get__(self, module: nn.Module | None, owner: type[object] | None = None) -> bool:
        if module is None or "training" not in (own := own_dict(module)):
            raise AttributeError("training")
        actual: bool = own["training"]
        return actual if thread.run is None else thread.run.read_flag(module, actual)

    def __set__(self, module: nn.Module, value: bool) -> None:
        if thread.run is not None and id(module) in thread.run.info.paths:
            thread.run.write_flag(module, value)
        else:
            vars(module)["training"] = value


@functools.lru_cache(maxsize=256)
def _drawing(library: types.ModuleType, name: str, original: Callable[..., object]) -> Patch:
    def real(*args: object, **kwargs: object) -> object:
        draws = None if thread.run is None else thread.run.undo_log.draws
        return (original if draws is None else getattr(draws.generator_of(library), name))(*args, **kwargs)

    def draw(*args: object, **kwargs: object) -> object:
        if (active := recorder()) is not None and active.follows_state:
            record = functools.partial(
                recorded_draw,
                active,
                targets.draw,
                lambda _, __, *a, **k: real(*a, **k),
                library.__name__,
                name,
            )
            return drawn(active, record, name, library is not random, args, kwargs)
        if active is not None:
            active.refuse(
                f"{library.__name__}.{name}() would be drawn once and for all",
                DRAW_WITH_TORCH,
                "Python random",
            )
        return real(*args, **kwargs)

    vars(draw)["__wrapped__"] = original
    draw.__self__ = original.__self__  # type: ignore[attr-defined]  # so that a nested trace finds it too
    return Patch(library, name, draw)


def drawing_patches() -> list[Patch]:
    return [
        _drawing(library, name, getattr(library, name))
        for library in randomness.libraries()
        for name in randomness.drawing_functions(library)
    ]


@functools.lru_cache(maxsize=64)
def _refusing_setter(name: str, original: Callable[..., object]) -> Patch:
    """Refuses one of torch's global setters. The model's call has no effect, as it could not be undone."""

    @functools.wraps(original)
    def setter(*args: object, **kwargs: object) -> object:
        run = thread.run
        if run is None or run.inside_leaf is not None or not is_users(sys._getframe(1).f_code.co_filename):
            return original(*args, **kwargs)
        run.refuse(f"a graph cannot call torch.{name}", "Call it around the model.")
        return None

    return Patch(torch, name, setter)


@functools.lru_cache(maxsize=64)
def _giving_a_turn(owner: object, name: str, original: Callable[..., object]) -> Patch:
    @functools.wraps(original)
    def wait(*args: object, **kwargs: object) -> object:
        with contextlib.nullcontext() if name != "start" and is_alone() else turns.given():
            return original(*args, **kwargs)

    return Patch(owner, name, wait)


def for_every_run() -> list[Patch]:
    call: Callable[..., object] = getattr(nn.Module, MODULE_CALL)

    def call_module(module: nn.Module, /, *args: object, **kwargs: object) -> object:
        if thread.run is None:
            return call(module, *args, **kwargs)
        return thread.run.call_module(module, functools.partial(call, module), args, kwargs)

    return [
        Patch(nn.Module, MODULE_CALL, call_module),
        Patch(nn.Module, "training", _TrainingFlag()),
        *(_refusing_setter(name, getattr(torch, name)) for name in _SETTERS),
        *(_giving_a_turn(*each, getattr(*each)) for each in _WAITS),
    ]
