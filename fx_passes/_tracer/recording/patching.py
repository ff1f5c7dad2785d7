"""Patches that last for a run. On any thread but the tracer's, they pass straight through."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fx_passes._live.places import MISSING
from fx_passes._sandbox.runs import thread
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.steps import Role

Patch = tuple[Any, Any, Any]  # the owner of an attribute, its name, and its replacement


@contextlib.contextmanager
def applied(patches: list[Patch]) -> Iterator[None]:
    """The owner of a patch is an object, or else a dict. Of two for one name, the first counts."""
    patches = list({(id(patch[0]), patch[1]): patch for patch in reversed(patches)}.values())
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


def originals(patches: list[Patch]) -> dict[int, Any]:
    """The patches of modules' functions, by the id of the function."""
    return {id(new.__wrapped__): new for owner, _, new in patches if isinstance(owner, types.ModuleType)}


def _set(owner: Any, name: Any, value: Any) -> None:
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


def while_recording(owner: Any, name: str, handler: Callable[..., Any]) -> Patch:
    """Sends calls to `handler(recorder, original, *args, **kwargs)`."""
    original: Any = owner[name] if isinstance(owner, dict) else getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        active = recorder()
        return original(*args, **kwargs) if active is None else handler(active, original, *args, **kwargs)

    return owner, name, patched


def static(patch: Patch) -> Patch:
    return patch[0], patch[1], staticmethod(patch[2])


def as_step(role: Role) -> Callable[..., Any]:
    def handler(active: Recorder, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result, step, conduct = active.call("call_function", original, original, args, kwargs)
        step.role = role
        return result if isinstance(result, torch.Generator) else active.adopt(result, step, conduct)

    return handler
