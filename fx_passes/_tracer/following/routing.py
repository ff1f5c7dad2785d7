"""Hands each attribute that a recorded run reads or sets to whoever follows its holder."""

import contextlib
import types
from collections.abc import Callable, Iterator

from torch import Tensor, nn

from fx_passes._live.places import MISSING, Place, child, put
from fx_passes._live.state import module_place
from fx_passes._sandbox.code.interrupts import following
from fx_passes._sandbox.turns import turns
from fx_passes._tracer.following.attributes import Hooks, StateAttributes
from fx_passes._tracer.following.identities import Identities
from fx_passes._tracer.following.reads import Reads
from fx_passes._tracer.following.tensor_attributes import TensorAttributes
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.structures import InputUnpacker
from fx_passes._tracer.values.traced import is_really


class Follower:
    """Follows the Python values of one run. `twins` maps the id of each patched function to its patch."""

    def __init__(self, recorder: Recorder, inputs: InputUnpacker, twins: dict[int, object]) -> None:
        self._recorder = recorder
        self._inputs = inputs
        self._hooks = Hooks(recorder, self)
        self.reads = Reads(recorder.known, recorder.rewriter, self._hooks.watch, twins)
        self.identities = Identities(recorder, recorder.info.usage)
        self._state = StateAttributes(recorder.known, self.reads)
        self._tensors = TensorAttributes(recorder)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        recorder = self._recorder
        recorder.follower = self
        try:
            self._hooks.watch(Tensor)
            for tensor, _ in self._inputs.tensors:
                self._hooks.watch(type(tensor))
            self._watch_records()
            with recorder.log.at(recorder.info.site):
                self.reads.start()
            with turns.lending(self.reads.lifted), self._lines():
                yield
        finally:
            self._hooks.remove()
            self.reads.uproot()

    def _lines(self) -> "contextlib.AbstractContextManager[object, bool | None]":
        """Python allows one trace function at a time."""
        if (watching := self._recorder.watching) is not None:
            return watching()
        return following(self.identities.on_event) if self.identities else contextlib.nullcontext()

    def _watch_records(self) -> None:
        for record in self._inputs.records.values():
            if type(record.value) is not types.SimpleNamespace:
                self._hooks.watch(type(record.value))

    def lent(self) -> "contextlib.AbstractContextManager[None, bool | None]":
        return self.reads.lent()

    def renew(self) -> None:
        self.reads.renew()

    def saw(self, value: object) -> None:
        self.identities.saw(value)

    def compared(self, *operands: object) -> None:
        self.identities.compared(*operands)

    def passed_on(self, value: object) -> None:
        self._inputs.read_whole(value)

    def read_attribute(
        self, holder: object, name: str, read: Callable[[object, str], object], frame: types.FrameType
    ) -> object:
        recorder = self._recorder
        place = recorder.known.place_of(holder)
        if recorder.paused:
            known = recorder.known
            if place is not None and recorder.runs_users_code and known.is_assigned(place.attribute(name)):
                known.shown.setdefault(place.attribute(name), (len(known.log.steps), recorder.site()))
            return read(holder, name)
        if place is None and recorder.is_models(holder) and not is_really(holder, Tensor):
            place = self._meet(holder)
        if place is not None:
            value = self._state.read(holder, place, name, read, frame)
        elif id(holder) in self._inputs.records:
            value = self._inputs.read(holder, name, read)
            self._watch_records()
        elif is_really(holder, Tensor):
            value = self._tensors.read(holder, name, read, frame)
        else:
            return read(holder, name)
        self.identities.saw(value)
        return value

    def value_at(self, holder: object, how: str, key: object, place: Place | None) -> object:
        """What the model would get there, or MISSING."""
        known = self._recorder.known
        if id(holder) in self._inputs.records:
            with contextlib.suppress(AttributeError):
                return self._inputs.read(holder, str(key), getattr)
        value = child(holder, how, key)
        if place is None or known.settled.get(place, value) is not value:
            return value
        if not isinstance(holder, dict) or place.steps[:-1]:
            known.holder(place._replace(steps=place.steps[:-1]), holder)
        return self.reads.follow(place, value)

    def assign(self, holder: object, how: str, key: object, place: Place | None, value: object) -> None:
        if place is not None:
            self._recorder.known.assigned(place, holder, how, key, has_happened=True)
        elif id(holder) in self._inputs.records:
            self._inputs.wrote(holder, str(key))
        if value is not MISSING or child(holder, how, key) is not MISSING:
            put(holder, how, key, value)

    def _meet(self, holder: object) -> Place | None:
        """Follows an object that the model has come to by a way that we did not see."""
        known = self._recorder.known
        path = known.info.paths.get(id(holder))
        self.reads.follow(
            known.outside(holder, type(holder).__name__) if path is None else module_place(path), holder
        )
        return known.place_of(holder)

    def wrote_attribute(self, holder: object, name: str) -> None:
        recorder = self._recorder
        if (place := recorder.known.place_of(holder)) is not None:
            self._state.wrote(holder, place, name)
            if isinstance(holder, nn.Module):
                recorder.altered.add(id(holder))
        elif id(holder) in self._inputs.records:
            self._inputs.wrote(holder, name)
        elif isinstance(holder, Tensor) and recorder.bound_step(holder) is not None:
            self._tensors.wrote(holder, name)
