"""Patches that last for a run. On any thread but the tracer's, they pass straight through."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterator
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


@contextlib.contextmanager
def applied(patches: list[Patch]) -> Iterator[None]:
    """Of two patches for one name, the first counts."""
    patches = list({(id(patch.owner), patch.name): patch for patch in reversed(patches)}.values())
    tables = [owner if isinstance(owner, dict) else vars(owner) for owner, _, _ in patches]
    before = [table.get(name, MISSING) for table, (_, name, _) in zip(tables, patches, strict=True)]
    try:
        for patch in patches:
            _set(*patch)
        yield
    finally:
        for (owner, name, replacement), table, original in zip(patches, tables, before, strict=True):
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
    is_lasting = getattr(handler, "__closure__", ()) is None and not inspect.ismethod(handler)  # holds no run
    make = _cached_sending if is_lasting and isinstance(original, Hashable) else _sending
    return Patch(owner, name, make(original, handler))


def _sending(original: Callable[..., object], handler: Handler) -> Callable[..., object]:
    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> object:
        active = recorder()
        return original(*args, **kwargs) if active is None else handler(active, original, *args, **kwargs)

    return patched


_cached_sending: Callable[[Callable[..., object], Handler], Callable[..., object]] = functools.lru_cache(256)(
    _sending
)


def static(patch: Patch) -> Patch:
    return patch._replace(replacement=staticmethod(patch.replacement))


def as_step(role: Role) -> Handler:
    def handler(active: Recorder, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        result, step, effects = active.call("call_function", original, original, args, kwargs)
        step.role = role
        return result if isinstance(result, torch.Generator) else active.adopt(result, step, effects)

    return handler
