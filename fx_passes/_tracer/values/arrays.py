"""Memory that torch and NumPy share. What an operation writes there, Python can read unseen."""

import sys
from collections.abc import Iterable, Sequence
from typing import Protocol


class NumpyArray(Protocol):
    """The part of a NumPy array that the tracer uses."""

    base: object
    nbytes: int
    ndim: int

    def item(self) -> object: ...


class SharedArrays:
    """The NumPy arrays that a run has handed to torch, and the memory that its operations have written."""

    def __init__(self) -> None:
        self._lent: list[list[NumpyArray]] = []  # the arrays that the run has handed to torch
        self._written: dict[int, int] = {}  # bytes by address

    def lend(self, array: NumpyArray) -> None:
        self._lent.append([array])

    def is_visible(self, written: dict[int, int]) -> bool:
        """Whether a write goes to an array that anything but its tensor still holds."""
        self._written |= written
        # Ours and the tensor's are two references, where a list that holds a new object has one.
        fewest = _references([object()]) + 1
        return any(
            _overlaps(held[0], written) and (_references(held) > fewest or held[0].base is not None)
            for held in self._lent
        )

    def has_written_to(self, arrays: Iterable[NumpyArray]) -> bool:
        return bool(self._written) and any(_overlaps(array, self._written) for array in arrays)


def _references(held: Sequence[object]) -> int:
    return sys.getrefcount(held[0])


def _overlaps(array: NumpyArray, written: dict[int, int]) -> bool:
    start = getattr(array, "__array_interface__", {"data": (0,)})["data"][0]
    return bool(start) and any(
        at < start + array.nbytes and start < at + size for at, size in written.items()
    )
