"""Keeps a forced run, which no real call has made, from showing itself outside the process."""

import builtins
import functools
import io
import logging
import os
import pathlib
import socket
import subprocess
import warnings
from collections.abc import Callable

import torch

from fx_passes._sandbox.code.sites import current_site
from fx_passes._sandbox.runs import thread
from fx_passes._torch_private.saving import SAVES_FILE
from fx_passes._tracer.recording.patching import Patch
from fx_passes._tracer.scopes.recorder import DeadEndError

_REPORTS: tuple[tuple[object, str], ...] = (
    (builtins, "print"),
    (warnings, "warn"),
    (logging.Logger, "handle"),
)
_OPENERS: tuple[tuple[object, str], ...] = ((builtins, "open"), (io, "open"), (pathlib.Path, "open"))
_ACTIONS: list[tuple[object, str]] = [
    *((os, name) for name in ("open", "remove", "unlink", "rename", "replace", "mkdir", "rmdir", "system")),
    *(
        (pathlib.Path, name) for name in ("mkdir", "rmdir", "unlink", "rename", "replace", "touch")
    ),  # for 3.10
    *((socket.socket, name) for name in ("connect", "send", "sendall", "sendto")),
    (subprocess.Popen, "__init__"),
    (torch.serialization, SAVES_FILE),
    (builtins, "breakpoint"),
    (builtins, "input"),
]


def _in_a_run(owner: object, name: str, instead: Callable[..., object]) -> Patch:
    original: Callable[..., object] = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: object, **kwargs: object) -> object:
        return original(*args, **kwargs) if thread.run is None else instead(original, *args, **kwargs)

    return Patch(owner, name, patched)


def _stop(*args: object, **kwargs: object) -> object:
    raise DeadEndError(f"it acts outside the model, at {str(current_site()).splitlines()[0]}")


def _open(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r")
    return _stop() if set(str(mode)) & set("wax+") else original(*args, **kwargs)


def patches() -> list[Patch]:
    """They drop what the run would print, and end it before it writes a file or starts a program."""
    return [
        *(_in_a_run(*each, lambda *args, **kwargs: None) for each in _REPORTS),
        *(_in_a_run(*each, _open) for each in _OPENERS),
        *(_in_a_run(*each, _stop) for each in _ACTIONS),
    ]
