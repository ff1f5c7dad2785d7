"""Lets value guards leave their verdicts on the device, so that many are read in one wait."""

import collections
import contextlib
import contextvars
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import quoted
from tensorlike._base.origin import Origin
from tensorlike._base.stored import stored_in


class _Verdict(NamedTuple):
    numbers: Tensor  # of one axis
    problem: Callable[[list[float]], str | None]  # what those say is wrong, if anything
    origin: Origin


class _Queue:
    def __init__(self, length: int) -> None:
        self.is_open = True  # a task that was started in the block may outlive it
        self._length = length
        self._verdicts: list[_Verdict] = []

    def add(self, verdict: _Verdict) -> None:
        self._verdicts.append(verdict)
        if len(self._verdicts) >= self._length:
            self.settle()

    def settle(self) -> None:
        """Raises for the first guard that has failed."""
        verdicts, self._verdicts = self._verdicts, []
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = collections.defaultdict(list)
        for numbers, _, _ in verdicts:
            groups[numbers.device, numbers.dtype].append(numbers)
        for device in {device for device, _ in groups if device.type != "cpu"}:
            torch.accelerator.synchronize(device)  # a guard may have run on another stream
        read = {key: iter(torch.cat(group).tolist()) for key, group in groups.items()}
        for age, (numbers, problem, origin) in zip(range(len(verdicts), 0, -1), verdicts, strict=True):
            source = read[numbers.device, numbers.dtype]
            if (words := problem([next(source) for _ in range(len(numbers))])) is not None:
                raise origin.failure(f"{words}\n  deferred, and {age - 1} more value checks have run since")


_queue: contextvars.ContextVar[_Queue | None] = contextvars.ContextVar[_Queue | None](
    "deferred verdicts", default=None
)


def is_deferring() -> bool:
    queue = _queue.get()
    return queue is not None and queue.is_open


def may_defer(origin: Origin, assumed: bool) -> bool:
    """Not if the graph depends on the verdict, or someone is to catch the error: then it has no line."""
    return is_deferring() and bool(origin.file) and origin.error is None and not assumed


def defer(numbers: Tensor, problem: Callable[[list[float]], str | None], origin: Origin) -> None:
    queue = _queue.get()
    assert queue is not None
    queue.add(_Verdict(numbers, problem, origin))


@stored_in("tensorlike")
def defer_value_checks(every: int = 100) -> "contextlib._GeneratorContextManager[None]":
    """Makes the value guards in a `with` block run without waiting for the device.

    Their verdicts are read together, after `every` guards and when the block ends, however it ends. The first
    failure is raised then, with its line. Assumptions, schemas and guards with `error=` decide at once.

    >>> with tl.defer_value_checks():
    ...     loss = torch.tensor([1.0, torch.inf])
    ...     total = tl.assert_finite(loss).sum()
    Traceback (most recent call last):
    tensorlike.GuardError: loss: expected [...] finite, got values from 1 to inf
      deferred, and 0 more value checks have run since
      guard at ...
    """
    if isinstance(every, bool) or not hasattr(every, "__index__") or operator.index(every) < 1:
        raise SpecError(f"every must be a number of guards, at least 1, got {quoted(every)}")
    return _deferring(operator.index(every))


@contextlib.contextmanager
def _deferring(every: int) -> Iterator[None]:
    token = _queue.set(queue := _Queue(every))
    try:
        yield
    finally:
        queue.is_open = False
        _queue.reset(token)
        queue.settle()
