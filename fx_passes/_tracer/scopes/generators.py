"""Loops that yield. A round of one includes the body of the `for` that takes its items, in another frame."""

from types import CellType, FrameType, GeneratorType
from typing import Any

from fx_passes._tracer.scopes.iterables import Items, Lazy
from fx_passes._tracer.scopes.loops import Loop
from fx_passes._tracer.scopes.recorder import PathRecorder
from fx_passes._tracer.scopes.scope import Running

_COUNT = "<count>"  # of `enumerate`


def is_generator(source: object) -> bool:
    """Or else an `enumerate` of one."""
    is_counted = type(source) is Lazy and source.function is enumerate and len(source.sources) == 1
    return type(source.sources[0] if is_counted and type(source) is Lazy else source) is GeneratorType


class Taker:
    """The iterator of a `for` over a generator. It tells the generator's loops who takes their items."""

    def __init__(self, recorder: PathRecorder, running: Running, source: Any) -> None:
        self._recorder = recorder
        self._count: CellType | None = None
        if type(source) is Lazy:
            self._count = count = CellType(source.start)
            construct = running.construct
            counted = construct._replace(
                assigned=construct.assigned | {_COUNT}, live_inside=construct.live_inside | {_COUNT}
            )
            running, source = (
                Running(counted, running.cells | {_COUNT: count}, running.frames),
                source.args[0],
            )
        self._generator: GeneratorType[object, None, object] = source
        self.running = running

    def __iter__(self) -> "Taker":
        return self

    def __next__(self) -> object:
        takers, frame = self._recorder.takers, self._generator.gi_frame
        takers[frame] = self
        try:
            item = next(self._generator)
        finally:
            del takers[frame]
        if (count := self._count) is None:
            return item
        count.cell_contents = (position := count.cell_contents) + 1
        return position, item

    def leave(self) -> None:
        for scope in self._recorder.open_scopes:
            if isinstance(scope, YieldingLoop) and scope.taker is self:
                scope.give_up("the loop that takes its items may end first")


class YieldingLoop(Loop):
    def __init__(self, recorder: PathRecorder, running: Running, items: Items | None) -> None:
        super().__init__(recorder, running, items)
        self._frame: FrameType = running.frames[0]
        self.taker: object = recorder.takers[self._frame]

    def __next__(self) -> object:
        if self.recorder.takers.get(self._frame) is not self.taker:
            self.give_up("more than one loop takes its items")
        return super().__next__()
