"""Patches that last for a run. On any thread but the tracer's, they pass straight through."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from fx_passes._live.places import MISSING
from fx_passes._sandbox.runs import thread
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.steps import Role

Handler = Callable[..., object]  # takes the recorder, the original function, and its arguments


class Patch(NamedTuple):
    owner: object  # or a dict, whose entry is replaced
    name: Any
    replacement: Any


_lasting: set[Handler] = set()
_made: dict[tuple[int, str, Handler], Patch] = {}  # by the id of the owner, which the patch keeps alive


@contextlib.contextmanager
def applied(patches: list[Patch]) -> Iterator[None]:
    """Of two patches for one name, the first counts."""
    undo: dict[tuple[int, object], tuple[Patch, Mapping[str, object], object]] = {}
    try:
        for patch in patches:
            owner, name, replacement = patch
            if (key := (id(owner), name)) not in undo:
                table: Mapping[str, object] = owner if isinstance(owner, dict) else owner.__dict__
                undo[key] = patch, table, table.get(name, MISSING)
                _set(owner, name, replacement)
        yield
    finally:
        for (owner, name, replacement), table, original in undo.values():
            if table.get(name) is replacement:
                _set(owner, name, original)


def originals(patches: list[Patch]) -> dict[int, object]:
    """The patches of modules' functions, by the id of the function."""
    return {id(new.__wrapped__): new for owner, _, new in patches if isinstance(owner, types.ModuleType)}


def _set(owner: object, name: str, value: object) -> None:
    if isinstance(owner, dict):
        owner[name] = value
    elif value is MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def recorder() -> Recorder | None:
    """Who is recording this thread's operations just now."""
    run = thread.run
    return run if isinstance(run, Recorder) and not run.paused else None


def while_recording(owner: object, name: str, handler: Handler) -> Patch:
    """Sends calls to `handler(recorder, original, *args, **kwargs)`."""
    original: Callable[..., object] = owner[name] if isinstance(owner, dict) else getattr(owner, name)
    is_lasting = handler in _lasting or getattr(handler, "__closure__", ()) is None  # it holds no run
    if not is_lasting or type(handler) is types.MethodType:
        return Patch(owner, name, _sending(original, handler))
    patch = _made.get(key := (id(owner), name, handler))
    if patch is None or patch.replacement.__wrapped__ != original:
        patch = _made[key] = Patch(owner, name, _sending(original, handler))
    return patch


def lasting(handler: Handler) -> Handler:
    """Says of a closure that it holds no run, so that its patches are made only once."""
    _lasting.add(handler)
    return handler


def _sending(original: Callable[..., object], handler: Handler) -> Callable[..., object]:
    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> object:
        active = recorder()
        return original(*args, **kwargs) if active is None else handler(active, original, *args, **kwargs)

    return patched


def static(patch: Patch) -> Patch:
    return patch._replace(replacement=staticmethod(patch.replacement))


@functools.cache
def as_step(role: Role) -> Handler:
    @lasting
    def handler(active: Recorder, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        result, step, effects = active.call("call_function", original, original, args, kwargs)
        step.role = role
        return result if isinstance(result, torch.Generator) else active.adopt(result, step, effects)

    return handler
