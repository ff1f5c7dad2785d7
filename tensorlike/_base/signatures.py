"""Reads the annotations of users' code, which from Python 3.14 on may name what does not exist yet, or ever.

If one does, all those of its function or class come as text, as under `from __future__ import annotations`.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Read = TypeVar("_Read")


def annotations_of(owner: Any) -> dict[str, Any]:
    """Those that a function or a class has itself; none for what is no callable."""
    read = functools.partial(inspect.get_annotations, owner)
    return _with_late_names(read, "format") if callable(owner) else {}


def set_annotations(function: Any, annotations: dict[str, Any]) -> None:
    """From Python 3.14 on, `functools` takes a function without `__annotate__` for one without any."""
    if sys.version_info >= (3, 14):
        function.__annotate__ = lambda _: annotations
    else:
        function.__annotations__ = annotations


def signature_of(function: Callable[..., object], follow_wrapped: bool = True) -> inspect.Signature:
    read = functools.partial(inspect.signature, function, follow_wrapped=follow_wrapped)
    return _with_late_names(read, "annotation_format")


def _with_late_names(read: Callable[..., _Read], option: str) -> _Read:
    try:
        return read()
    except NameError:
        if sys.version_info >= (3, 14):
            from annotationlib import Format

            try:
                return read(**{option: Format.STRING})
            except TypeError:  # an f-string cannot be turned back into text
                return read(**{option: Format.FORWARDREF})
        raise
