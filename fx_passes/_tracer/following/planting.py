"""Plants stand-ins in what cannot report its reads, such as a dict or a module's globals, for one run."""

import abc
import contextlib
import types
from collections.abc import Iterator

from fx_passes._live.places import Place, child, is_plain, put
from fx_passes._sandbox.code.sites import shows_only
from fx_passes._sandbox.code.usage import ANY_USE, Use
from fx_passes._tracer.values.known import Known
from tensorlike._internal import Site


class Planting(abc.ABC):
    """Puts stand-ins into containers, and takes them out again."""

    def __init__(self, known: Known) -> None:
        self.known = known
        self._planted: list[tuple[Place, object, str, object, object, object]] = []
        self._entries: dict[Place, tuple[object, str, object]] = {}  # of the containers that it has read
        self._intact: dict[Place, object] = {}  # of those, what the run had left alone when other code began
        self._can_replace = True
        self._ahead: types.CodeType | None = None  # the code whose lines we follow before they run

    @abc.abstractmethod
    def follow(self, place: Place, value: object, use: Use = ANY_USE) -> object:
        """What the model gets for the value at `place`."""

    def _entry(self, place: Place, holder: object, how: str, key: object, use: Use) -> None:
        """Follows what a holder has, and plants the stand-in there."""
        known = self.known
        if use.is_assignment:
            known.assigned(place, holder, how, key, has_happened=self._ahead is None)
            return
        value = child(holder, how, key)
        if place in known.settled and known.settled[place] is not value:
            return
        if is_plain(value) and self._only_shows():
            return
        with self._replacing(True):
            replacement = self.follow(place, value, use)
        known.settled[place], self._entries[place] = replacement, (holder, how, key)
        if replacement is not value:
            put(holder, how, key, replacement)
            self._planted.append((place, holder, how, key, value, replacement))

    def _only_shows(self) -> bool:
        return self._ahead is not None and shows_only(self._ahead, self.known.log.site().line)

    @contextlib.contextmanager
    def _ahead_of(self, code: types.CodeType, site: Site) -> Iterator[None]:
        outer, self._ahead = self._ahead, code
        try:
            with self.known.log.at(site):
                yield
        finally:
            self._ahead = outer

    def original_of(self, value: object) -> object:
        """What was there before `value` was planted, if it was."""
        return next((before for *_, before, planted in self._planted if planted is value), value)

    @contextlib.contextmanager
    def _replacing(self, can_replace: bool) -> Iterator[None]:
        """Where no stand-in can be put, as among the arguments of a partial, a number is assumed."""
        could, self._can_replace = self._can_replace, can_replace
        try:
            yield
        finally:
            self._can_replace = could

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Takes the stand-ins out, for code that runs as it is written."""
        lifted = [each for each in self._planted if _swap(*each[1:4], each[5], each[4])]
        try:
            yield
        finally:
            for each in lifted:
                _swap(*each[1:])

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """Takes the stand-ins out for a leaf or a hook, after which `renew` is due."""
        settled = self.known.settled
        intact = [place for place, entry in self._entries.items() if child(*entry) is settled[place]]
        with self.lifted():
            self._intact = {place: child(*self._entries[place]) for place in intact}
            yield

    def renew(self) -> None:
        """Plants numbers that the graph reads from now on, and follows whatever that code has replaced."""
        self._planted = [each for each in self._planted if each[0] not in self._intact]
        for place, before in self._intact.items():
            holder, how, key = self._entries[place]
            planted = self.known.settled[place]
            if child(holder, how, key) is before:
                continue
            _swap(holder, how, key, planted, before)
            del self.known.settled[place]
            self._entry(place, holder, how, key, ANY_USE)
            self.known.settled.setdefault(place, child(holder, how, key))

    def uproot(self) -> None:
        for place, holder, how, key, before, planted in reversed(self._planted):
            if not _swap(holder, how, key, planted, before) and child(holder, how, key) is before:
                self.known.assigned(place, holder, how, key, has_happened=True)  # with the same value


def _swap(holder: object, how: str, key: object, old: object, new: object) -> bool:
    is_there = child(holder, how, key) is old
    if is_there:
        put(holder, how, key, new)
    return is_there
