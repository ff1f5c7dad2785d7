"""Finds the line of the user's code that is responsible for what the tracer sees."""

import functools
import itertools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, ModuleType, TracebackType
from typing import Any, NamedTuple, cast

import torch

import tensorlike
from fx_passes._sandbox.source import REPORTS, SHOWERS, name_of, uses_at
from tensorlike._internal import location

_TORCH: str = os.path.dirname(torch.__file__) + os.sep
_OURS: tuple[str, ...] = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(tensorlike.__file__) + os.sep,
)
# Frames that only pass a call on to the tracer.
_RELAYS: tuple[str, ...] = (*_OURS, _TORCH + "_tensor.py", _TORCH + "overrides.py")
# People want to hear which of their lines called these, not what happened inside.
_TOOLKITS: frozenset[str] = frozenset(
    {"torch", "numpy", "einops", "jaxtyping", "beartype", "typeguard", "tensordict"}
)
_STANDARD_LIBRARY: str = sysconfig.get_path("stdlib")


class Site(NamedTuple):
    file: str = ""
    line: int = 0
    function: str = ""

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return location(*self) + (f"\n    {self.source}" if self.source else "")


def site_of(frame: FrameType, line: int | None = None) -> Site:
    code = frame.f_code
    return Site(code.co_filename, line or frame.f_lineno or 0, getattr(code, "co_qualname", code.co_name))


def definition_of(function: Callable[..., Any]) -> Site:
    code = getattr(function, "__code__", None)
    return (
        Site()
        if code is None
        else Site(code.co_filename, code.co_firstlineno, getattr(code, "co_qualname", code.co_name))
    )


def enter_model(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the model. The search for a site ends at this frame."""
    return function(*args, **kwargs)


_ENTRY: object = cast(Any, enter_model).__code__


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    if file.startswith((*_OURS, _TORCH, "<frozen", "<@beartype", "<tensorlike", "<checked ")):
        return False
    _, installed, path = file.rpartition("-packages" + os.sep)
    return path.partition(os.sep)[0] not in _TOOLKITS if installed else not file.startswith(_STANDARD_LIBRARY)


def is_ours(file: str) -> bool:
    return file.startswith((*_OURS, "<tensorlike"))


def is_installed(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a library."""
    return "-packages" + os.sep in str(namespace.get("__file__"))


def is_users_module(value: object) -> bool:
    if not issubclass(type(value), ModuleType):
        return False
    file, name = vars(value).get("__file__"), vars(value).get("__name__", "")
    if file:
        return is_users(file) and not file.endswith((".so", ".pyd"))
    package = name.partition(".")[0]
    return package not in sys.stdlib_module_names and package not in _TOOLKITS


def current_site(frame: FrameType | None = None) -> Site:
    """The innermost line of the user's; if the model is all torch's own, the innermost line of that."""
    frame = frame or sys._getframe(1)
    fallback = None
    while frame is not None and frame.f_code is not _ENTRY:
        file = frame.f_code.co_filename
        if is_users(file):
            return site_of(frame)
        if fallback is None and not file.startswith(_RELAYS):
            fallback = frame
        frame = frame.f_back
    return Site() if fallback is None else site_of(fallback)


def site_of_error(trail: TracebackType | None) -> Site | None:
    frames = []
    while trail is not None:
        frames.append(site_of(trail.tb_frame, trail.tb_lineno))
        trail = trail.tb_next
    outside = [
        site for site in frames if not site.file.startswith((*_RELAYS, _TORCH + "fx", "<eval_with_key>"))
    ]
    return next(reversed([site for site in outside if is_users(site.file)] or outside), None)


def calling_frame() -> FrameType:
    """The frame whose instruction reached the tracer, whoever wrote it."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_RELAYS):
        frame = frame.f_back
    return frame


def relays() -> Iterator[FrameType]:
    """The frames through which that instruction has come here."""
    outside = calling_frame()
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return itertools.takewhile(lambda frame: frame is not outside, frames)


def is_tensor_iteration(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__iter__" and frame.f_code.co_filename.startswith(_TORCH)


def is_report(site: Site) -> bool:
    """Whether the text that this line formats is only shown to a person, and so decides nothing."""
    return any(use.how == REPORTS for use in uses_at(site.file, site.line))


def is_only_shown(frame: FrameType) -> bool:
    return shows_only(frame.f_code, frame.f_lineno)


def shows_only(code: CodeType, line: int) -> bool:
    """Whether this line prints or logs, so that nothing which it reads decides anything."""
    if SHOWERS.isdisjoint(code.co_names):  # which spares parsing the file
        return False
    return any(
        use.how == REPORTS and name_of(use.expression) in SHOWERS for use in uses_at(code.co_filename, line)
    )
