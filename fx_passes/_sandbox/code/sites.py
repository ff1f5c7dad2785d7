"""Finds the line of the user's code that is responsible for what the tracer sees."""

import functools
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType, TracebackType
from typing import cast

import torch

from fx_passes._sandbox.code.source import SHOWERS, name_of, uses_at
from tensorlike._internal import Site, author_of, frame_outside

_TORCH: str = os.path.dirname(torch.__file__) + os.sep


def enter_model(
    function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """Calls the model. The search for a site ends at this frame."""
    return function(*args, **kwargs)


_ENTRY: CodeType = cast(FunctionType, enter_model).__code__


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    return author_of(file) in ("user", "graph")


@functools.lru_cache(maxsize=4096)
def is_ours(file: str) -> bool:
    return author_of(file) in ("tensorlike", "fx_passes", "generated")


@functools.lru_cache(maxsize=4096)
def _is_relay(file: str) -> bool:
    """Whether its frames only pass a call on to the tracer."""
    is_torchs = file in (_TORCH + "_tensor.py", _TORCH + "overrides.py")
    return is_torchs or author_of(file) in ("tensorlike", "fx_passes")


def is_installed(namespace: Mapping[str, object]) -> bool:
    """Whether these are the globals of a library."""
    return "-packages" + os.sep in str(namespace.get("__file__"))


def is_users_module(value: object) -> bool:
    """A module without a file, such as one inside an extension, goes by its package."""
    if not issubclass(type(value), ModuleType):
        return False
    if file := vars(value).get("__file__"):
        return is_users(file) and not file.endswith((".so", ".pyd"))
    package = vars(value).get("__name__", "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    return package not in sys.stdlib_module_names and (not file or is_users(file))


def current_site(frame: FrameType | None = None) -> Site:
    """The innermost line of the user's; if the model is all torch's own, the innermost line of that."""
    frame = frame or sys._getframe(1)
    fallback = None
    while frame is not None and (code := frame.f_code) is not _ENTRY:
        if not _is_relay(code.co_filename):
            if is_users(code.co_filename):
                return Site.of_code(code, frame.f_lineno)
            fallback = fallback or frame
        frame = frame.f_back
    return Site() if fallback is None else Site.of_frame(fallback)


def site_of_error(trail: TracebackType | None) -> Site | None:
    """The innermost line of the user's in a traceback, or else the innermost one outside the tracers."""
    sites = [Site.of_frame(*place) for place in traceback.walk_tb(trail)]
    sites = [site for site in sites if not site.file.startswith((_TORCH + "fx", "<eval_with_key>"))]
    outside = [site for site in sites if not _is_relay(site.file)]
    return next(reversed([site for site in outside if is_users(site.file)] or outside), None)


def calling_frame() -> FrameType:
    """The frame whose instruction reached the tracer, whoever wrote it."""
    return frame_outside(sys._getframe(1), _is_relay)


def relays() -> Iterator[FrameType]:
    """The frames through which that instruction has come here."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return itertools.takewhile(lambda frame: _is_relay(frame.f_code.co_filename), frames)


def is_tensor_iteration(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__iter__" and author_of(frame.f_code.co_filename) == "torch"


def is_report(site: Site) -> bool:
    """Whether the text that this line formats is only shown to a person, and so decides nothing."""
    return any(use.how == "reports" for use in uses_at(site))


def is_only_shown(frame: FrameType) -> bool:
    return shows_only(frame.f_code, frame.f_lineno)


def shows_only(code: CodeType, line: int) -> bool:
    """Whether this line prints or logs, so that nothing which it reads decides anything."""
    if SHOWERS.isdisjoint(code.co_names):  # which spares parsing the file
        return False
    uses = uses_at(Site.of_code(code, line))
    return any(use.how == "reports" and name_of(use.expression) in SHOWERS for use in uses)
