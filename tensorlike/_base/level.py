"""The switch that says how much the checks do."""

import os
import sys
import threading
from typing import Literal

from tensorlike._base.bytecode import opens_with_block
from tensorlike._base.errors import SpecError
from tensorlike._base.limits import quoted

OFF, METADATA, VALUES = 0, 1, 2
_LEVELS: dict[str, int] = {"off": OFF, "metadata": METADATA, "values": VALUES}

# Non-empty while, in any thread, the level is "off" or a tracer records real tensors. The fast paths
# read this one list, and leave the slower per-thread questions to the general path.
slow_path_reasons: list[None] = []


def _parse(name: object, source: str) -> int:
    level = _LEVELS.get(name.strip().lower()) if isinstance(name, str) else None
    if level is None:
        raise SpecError(f"{source} must be 'off', 'metadata' or 'values', got {quoted(name)}")
    return level


class _Process:
    def __init__(self) -> None:
        self.level: int = VALUES
        self._lock = threading.Lock()

    def swap(self, level: int) -> int:
        with self._lock:
            previous, self.level = self.level, level
            if level == OFF:
                slow_path_reasons.append(None)
            if previous == OFF:
                slow_path_reasons.pop()
        return previous


class _Thread(threading.local):
    def __init__(self) -> None:
        # An instance attribute: dynamo does not notice when one starts to shadow a class attribute.
        self.level: int | None = None


_process = _Process()
_process.swap(_parse(os.environ.get("TENSORLIKE_LEVEL") or "values", "TENSORLIKE_LEVEL"))
_thread = _Thread()


def current_level() -> int:
    level = _thread.level
    return _process.level if level is None else level


def is_enforced(assumed: bool, level: int = METADATA) -> bool:
    """Whether a guard that belongs to `level` runs. An assumption always does."""
    return assumed or current_level() >= level


class LevelChange:
    """What `set_level` returns, so that it can be used in a `with` statement."""

    def __init__(self, level: int, replaced: int | None) -> None:
        self._level = level
        self._replaced = replaced
        self._outer: list[int | None] = []

    def __enter__(self) -> None:
        if self._replaced is not None:  # entered by hand, as `ExitStack` does
            _process.swap(self._replaced)
            self._replaced = None
        if self._level == OFF:
            slow_path_reasons.append(None)
        self._outer.append(_thread.level)
        _thread.level = self._level

    def __exit__(self, *_: object) -> None:
        _thread.level = self._outer.pop()
        if self._level == OFF:
            slow_path_reasons.pop()


def set_level(level: Literal["off", "metadata", "values"]) -> LevelChange:
    """Sets how much the checks do: for the process as a call, for this thread in a `with` statement.

    "values" runs every check, "metadata" skips those that read a tensor's elements, and "off" skips all but
    type guards and a traced graph's assumptions. `TENSORLIKE_LEVEL` gives the level at the start.

    >>> with tl.set_level("metadata"):
    ...     tl.assert_finite(torch.tensor([torch.nan]))
    tensor([nan])
    """
    parsed = _parse(level, "the level")
    # `with set_level("off")` must not switch other threads off, even for a moment.
    scoped = opens_with_block(sys._getframe(1))
    return LevelChange(parsed, None if scoped else _process.swap(parsed))
