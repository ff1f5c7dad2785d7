"""Keeps what other threads do in their turns apart from what the model does."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator

from fx_passes._live.facts import Fact
from fx_passes._live.places import Place
from fx_passes._sandbox.code import interrupts
from fx_passes._sandbox.code.usage import Usage
from fx_passes._sandbox.state.entries import Change
from fx_passes._sandbox.state.randomness import Generators
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._torch_private.execution import unobserved


class OtherThreads:
    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()
        self.changes: list[Change] = []

    def share(self, snapshot: Snapshot) -> None:
        self._snapshots.add(snapshot)
        snapshot.owns_gradients = self._owns_gradients

    def _owns_gradients(self) -> bool:
        """Whether new gradients are the model's. A `backward` of another thread goes on in C, out of turn."""
        return interrupts.is_alone() or self._usage.may_differentiate()

    def changes_among(
        self, facts: Callable[[], list[Fact]], place_of: Callable[[object], Place | None]
    ) -> Iterator[Change]:
        """The changes of other threads that a recorded run may have read."""
        places = [fact.place for fact in facts()] if self.changes else []
        labels = {place.label for place in places}
        entries = {(place.root, place.steps[:-1], place.steps[-1][1]) for place in places if place.steps}
        holders = {entry[:2] for entry in entries}
        for change in self.changes:
            at = (place_of(change.holder) or Place("", (), ""))[:2]
            is_shifted = isinstance(change.holder, (list, collections.deque)) and at in holders
            if change.label in labels or (*at, change.key) in entries or is_shifted:
                yield change

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Makes what changes meanwhile part of each snapshot, so that it is neither reported nor undone."""
        with contextlib.ExitStack() as loans:
            with unobserved():
                loans.enter_context(Generators.lent())
                for snapshot in list(self._snapshots):
                    loans.enter_context(snapshot.lent(self.changes))
            yield
            with unobserved():
                loans.close()
