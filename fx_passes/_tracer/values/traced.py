"""The base of all stand-ins, and how to tell them from plain values without disturbing either."""

import collections
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeGuard, TypeVar, cast

import torch

from fx_passes._sandbox.code import bytecode
from fx_passes._sandbox.code.sites import calling_frame, is_report
from fx_passes._sandbox.state.objects import StandIn
from fx_passes._tracer.values.events import Event
from fx_passes._tracer.values.protocol import RecorderProtocol

_Value = TypeVar("_Value")
_INDEX_NEEDS_NO_LENGTH: bool = torch.__version__ >= "2.10"  # before, `functorch.dim` may take over indexing


class Traced(StandIn):
    """A Python value that the graph computes."""

    def __init__(self, recorder: RecorderProtocol, value: object) -> None:
        StandIn.__init__(self, value)
        self.recorder = recorder

    def argument(self) -> object:
        """What a step that uses this value takes as its argument."""
        raise NotImplementedError

    def pinned(self) -> object:
        """The plain value, which from now on is assumed."""
        raise NotImplementedError

    def _shown(self) -> object:
        return (
            self.value
            if not self.recorder.is_open() or is_report(self.recorder.log.site())
            else self.pinned()
        )

    def __repr__(self) -> str:
        return repr(self._shown())

    def __format__(self, spec: str) -> str:
        return format(self._shown(), spec)

    def __hash__(self) -> int:
        # einops works around its cache for sizes that cannot be hashed, and so keeps them dynamic.
        if calling_frame().f_globals.get("__name__", "").startswith("einops."):
            raise TypeError("unhashable type: traced size")
        self.recorder.notify(Event.SIZE_AS_KEY, self.argument())
        return hash(self.pinned())

    def __copy__(self) -> "Traced":
        return self

    def __deepcopy__(self, memo: object) -> "Traced":
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return type(self.value), (self.pinned(),)

    def __array__(self, dtype: object = None, copy: object = None) -> object:
        return sys.modules["numpy"].array(self.pinned(), dtype)


def is_really(value: object, kind: type[_Value]) -> TypeGuard[_Value]:
    """Unlike `isinstance`, this does not read `__class__`, which stand-ins fake and the tracer watches."""
    return issubclass(type(value), kind)


def is_traced(value: object) -> TypeGuard[Traced]:
    return issubclass(type(value), Traced)


def decline_in_subscript(frame: FrameType) -> None:
    """For `__len__`. torch asks an index for its length, which would pin that, and does without an answer."""
    if _INDEX_NEEDS_NO_LENGTH and bytecode.running(frame) in ("BINARY_SUBSCR", "STORE_SUBSCR"):
        raise TypeError("a traced index has no length")


def real_value(value: object) -> object:
    """What a stand-in stands for on this run, without assuming that."""
    return value.value if is_traced(value) else value


def plain(value: _Value) -> _Value:
    return cast(_Value, value.pinned()) if is_traced(value) else value


def python_number(value: Any) -> object:
    """A scalar of NumPy's as one of Python's, and anything else as it is."""
    return value.item() if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0 else value


def is_number(value: object) -> bool:
    return isinstance(python_number(real_value(value)), (int, float, complex))


def nested_map(value: object, function: Callable[[object], object]) -> Any:
    """Applies a function inside dicts, tuples, lists and deques, though not inside a stand-in for a shape."""
    if type(value) is dict:
        return {key: nested_map(part, function) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(nested_map(part, function) for part in value)
    if type(value) is list or type(value) is collections.deque:
        return [nested_map(part, function) for part in value]
    return function(value)


def nested_parts(value: object) -> list[object]:
    parts: list[object] = []
    nested_map(value, parts.append)
    return parts
