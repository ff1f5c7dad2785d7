"""The stand-in for `x.shape`. It assumes the rank only when Python comes to depend on it."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex

import torch

from fx_passes._sandbox.code.sites import calling_frame, is_users
from fx_passes._tracer.values.assumptions import Assumptions
from fx_passes._tracer.values.events import Event
from fx_passes._tracer.values.protocol import RecorderProtocol
from fx_passes._tracer.values.scalars import TracedInt, compute, stand_in
from fx_passes._tracer.values.steps import Step
from fx_passes._tracer.values.traced import Traced, is_traced, plain

_TUPLE: Any = tuple  # whose own methods the checkers cannot apply to a subclass with two bases

_GUARD_PACKAGES: tuple[str, ...] = tuple(
    f"tensorlike.{name}" for name in ("_base", "_spec", "_trees", "_match", "_nodes", "_guards")
)


class TracedShape(Traced, tuple[int, ...]):
    """The stand-in for a `torch.Size`.

    `fix()` assumes its length. `entry(i)` is the step of one size, and needs no assumption.
    """

    value: torch.Size

    def __new__(cls, recorder: RecorderProtocol, value: torch.Size, *rest: object) -> "TracedShape":
        made: list[TracedShape] = []

        # C code reads these without calling our methods, so using one assumes the length too.
        def entry(index: int) -> Step:
            made[0].fix()
            return made[0].entry(index)

        made.append(
            _TUPLE.__new__(
                cls, [TracedInt(recorder, n, functools.partial(entry, i)) for i, n in enumerate(value)]
            )
        )
        return made[0]

    def __init__(
        self,
        recorder: RecorderProtocol,
        value: torch.Size,
        step: Step,
        fix: Callable[[], None] | None = None,
        entry: Callable[[int], Step] | None = None,
    ) -> None:
        super().__init__(recorder, value)
        log, assumptions = recorder.log, recorder.assumptions
        self.step = step
        self.fix: Callable[[], None] = fix or (lambda: assumptions.equal(log.lookup(len, step), len(value)))
        self.entry: Callable[[int], Step] = entry or (lambda index: log.lookup(operator.getitem, step, index))
        # If we see no use of it, C code may have read its length.
        recorder.unused[id(self)] = (lambda: self.fix(), log.site())

    @property  # type: ignore[misc]  # read-only on purpose
    def __class__(self) -> type[Any]:
        return torch.Size

    def _is_live(self) -> bool:
        self.recorder.unused.pop(id(self), None)
        return self.recorder.is_open()

    def _has_known_rank(self) -> bool:
        return self.recorder.ranks.get(self.step) in self.recorder.assumptions.known

    def argument(self) -> object:
        return self.step if self._is_live() else tuple(self.value)

    def pinned(self) -> torch.Size:
        return torch.Size(list(map(plain, self)))

    def __len__(self) -> int:
        self.recorder.notify(Event.LENGTH, self.step)
        if self._is_live() and not self._has_known_rank() and _is_users_call():
            self.recorder.wants_twin_of(len)
        return self._length()

    def traced_length(self) -> int:
        recorder = self.recorder
        if not self._is_live() or not _is_users_call():
            return len(self)
        recorder.notify(Event.LENGTH, self.step)
        return stand_in(
            recorder, len(self.value), recorder.ranks.get(self.step) or recorder.log.lookup(len, self.step)
        )

    def _length(self) -> int:
        if self._is_live():
            self.fix()
        return len(self.value)

    def __iter__(self) -> Iterator[int]:
        return iter(self._entries(sys._getframe(1).f_globals.get("__package__") in _GUARD_PACKAGES))

    def _entries(self, for_a_guard: bool) -> list[int]:
        if for_a_guard:  # which may only be looking for Proxies, so nothing is assumed before one is used
            return list(_TUPLE.__iter__(self))
        if self._is_live():
            self.recorder.notify(Event.ITERATION, self.step)
            if _is_users_call():
                self.recorder.wants_twin_of(math, math.prod)
        return [self[index] for index in range(self._length())]

    def __reversed__(self) -> Iterator[int]:
        return reversed(self._entries(for_a_guard=False))

    def __getitem__(self, index: Any) -> Any:
        if not self._is_live():
            return self.value[index]
        if isinstance(index, slice):
            return self._slice(
                *[
                    None if end is None else operator.index(end)
                    for end in (index.start, index.stop, index.step)
                ]
            )
        index = operator.index(index)
        if not -len(self.value) <= index < len(self.value):
            self.fix()  # the model may catch the IndexError
        return stand_in(self.recorder, self.value[index], self.entry(index))

    def _slice(self, start: int | None, stop: int | None, stride: int | None) -> "TracedShape":
        part = slice(start, stop, stride)
        step = self.recorder.log.lookup(operator.getitem, self.step, part)
        positions = range(len(self.value))[part]
        from_back = start is not None and start < 0 and (stop is None or stop < 0)
        from_front = (start or 0) >= 0 and stop is not None and stop >= 0
        if stride is None and (from_back or from_front):  # such as [-2:], as long at any higher rank
            needed = -start if start is not None and from_back else stop
            if needed is not None and needed <= len(self.value):
                at = [position - len(self.value) * from_back for position in positions]
                return TracedShape(
                    self.recorder, self.value[part], step, None, lambda i: self.entry(at[i])
                )._whole()
        return TracedShape(self.recorder, self.value[part], step, self.fix, self._entries_of(step, positions))

    def _whole(self) -> "TracedShape":
        """Makes each entry assume the length: they are read from the tensor, and right only at that."""
        entry: Callable[[int], Step] = self.entry

        def fixed_entry(index: int) -> Step:
            self.fix()
            return entry(index)

        self.entry = fixed_entry
        return self

    def _entries_of(self, step: Step, positions: range) -> Callable[[int], Step]:
        def entry(index: int) -> Step:
            if self._has_known_rank():
                return self.entry(positions[index])
            return self.recorder.log.lookup(operator.getitem, step, index)

        return entry

    def _joined(self, left: object, right: object) -> Any:
        if not (isinstance(left, tuple) and isinstance(right, tuple)):
            return NotImplemented
        if not self._is_live() or not all(
            is_traced(side) or all(isinstance(x, int) for x in side) for side in (left, right)
        ):
            return tuple(left) + tuple(right)
        (first, first_step), (second, second_step) = self.recorder.split(left), self.recorder.split(right)
        step = self.recorder.log.lookup(operator.add, first_step, second_step)
        return TracedShape(self.recorder, torch.Size([*first, *second]), step)

    def __add__(self, other: object, /) -> Any:  # pyre-ignore[14]: it misreads the overloads of tuple
        return self._joined(self, other)

    def __radd__(self, other: object) -> object:
        return self._joined(other, self)

    def __mul__(self, count: SupportsIndex) -> Any:
        return torch.Size(tuple(self) * count)

    def __rmul__(self, count: SupportsIndex) -> Any:
        return self * count

    def _compared(self, compare: Callable[..., bool], other: object) -> Any:
        if not isinstance(other, tuple):
            return NotImplemented
        value, argument = self.recorder.split(other) if self._is_live() else (other, None)
        if argument is None or argument is self.step:
            return compare(self.value, value)
        step = self.recorder.log.lookup(compare, self.step, argument)
        return stand_in(self.recorder, compare(self.value, value), step)

    def __eq__(self, other: object) -> Any:
        return self._compared(operator.eq, other)

    def __ne__(self, other: object) -> Any:
        equal = self._compared(operator.eq, other)
        return equal if equal is NotImplemented else compute(operator.not_, equal)

    def __hash__(self) -> int:
        return super().__hash__()

    def __contains__(self, size: object) -> bool:
        return size in tuple(self)

    def count(self, size: object) -> int:
        return tuple(self).count(size)

    def index(self, size: object, start: SupportsIndex = 0, stop: SupportsIndex = sys.maxsize, /) -> int:
        return tuple(self).index(size, start, stop)

    def numel(self) -> int:
        if not self._is_live():
            return self.value.numel()
        return stand_in(self.recorder, self.value.numel(), self.recorder.log.lookup(math.prod, self.step))

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        if getattr(function, "__name__", "") == "prod" and len(args) == 1 and not kwargs and self.value:
            return self.numel()
        return function(*map(plain, args), **kwargs)


for _name in ("lt", "le", "gt", "ge"):
    setattr(
        TracedShape, f"__{_name}__", functools.partialmethod(TracedShape._compared, getattr(operator, _name))
    )


def _is_users_call() -> bool:
    """A toolkit that asks for a rank goes on to count or index with it, so it may as well be fixed."""
    return is_users(calling_frame().f_code.co_filename)


def shape_of(recorder: RecorderProtocol, value: torch.Size, tensor: Step) -> TracedShape:
    assumptions: Assumptions = recorder.assumptions
    epoch: int = recorder.log.epoch
    step: Step = recorder.log.lookup(getattr, tensor, "shape")
    rank: Step = assumptions.rank_step(tensor)

    def entry(axis: int) -> Step:
        return assumptions.size_step(
            tensor, step, axis % len(value) if rank in assumptions.known else axis, epoch
        )

    recorder.ranks[step] = rank
    return TracedShape(recorder, value, step, lambda: assumptions.equal(rank, len(value)), entry)
