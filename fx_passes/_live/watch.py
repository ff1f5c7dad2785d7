"""`Watch` checks the facts that a graph rests on, and `Reader` gets the model's values, on each call."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from torch.compiler import is_dynamo_compiling

from fx_passes._live import facts, quick
from fx_passes._live.copies import facts_for_copy
from fx_passes._live.facts import APART, BETWEEN_PLACES, TESTS, Fact, shown
from fx_passes._live.places import ITEM, MISSING, Place, is_plain
from fx_passes._live.state import State, Tie
from fx_passes._torch_private.modules import refresh_recurrent_layers
from tensorlike._internal import compile_time

_Answer = TypeVar("_Answer", covariant=True)
_by_key: "weakref.WeakValueDictionary[str, _Quickened[object]]" = weakref.WeakValueDictionary()


class _Quickened(Tie, Generic[_Answer]):
    """Has a fast path, `surely`, which answers None where it cannot be sure.

    That is generated on the second use: tracing calls a graph once, and should not pay for it.
    """

    def __init__(self, state: State) -> None:
        self.state = state
        self.surely: Callable[[], _Answer | None] = lambda: None
        self.key = str(id(self))
        self._was_used = False
        _by_key[self.key] = self

    def generated(self) -> Callable[[], _Answer | None]:
        raise NotImplementedError

    def quicken(self) -> None:
        """Generates `surely` anew after it has given no answer."""
        if not is_dynamo_compiling():
            if self._was_used:
                self.surely = self.generated()
            self._was_used = True


@compile_time()
def quicken_for_dynamo(key: str) -> bool:
    """Generates the fast path at once, since dynamo reads it ten times faster than the general code."""
    tie = _by_key[key]
    if not tie.surely():
        tie.surely = tie.generated()
    return True


class Watch(_Quickened[bool]):
    """The facts that a graph rests on. Any one of the `cases` will do: before or after a cache is filled."""

    def __init__(self, state: State, cases: Iterable[Iterable[Fact]]) -> None:
        super().__init__(state)
        self.cases: list[tuple[Fact, ...]] = [tuple(case) for case in cases]
        for case in self.cases:
            for fact in case:
                if fact.place.is_models and _has_plain_keys(fact.place):
                    _note_needs(state, fact)

    def generated(self) -> Callable[[], bool | None]:
        holding = (case for case in self.cases if self._first_failure(case) is None)
        return quick.checker(self.state, next(holding, self.cases[0]))

    def holds(self, fact: Fact, at: Callable[[Place], object] | None = None) -> bool:
        at = at or self.state.at
        expected = at(fact.other) if fact.test in BETWEEN_PLACES else fact.expected
        if fact.test == APART:
            expected = [at(place) for place in fact.others]
        return TESTS[fact.test].passes(at(fact.place), expected)

    def broken(self) -> Fact | None:
        """The first fact that does not hold, unless all those of some case do."""
        if not is_dynamo_compiling():
            self.state.follow_links()
        failures = []
        for case in self.cases:
            failure = self._first_failure(case)
            if failure is None:
                self.quicken()
                return None
            failures.append(failure)
        if failures and not is_dynamo_compiling() and refresh_recurrent_layers(self.state.model):
            return self.broken()
        return failures[0] if failures else None

    def _first_failure(self, case: Iterable[Fact]) -> Fact | None:
        at = None if is_dynamo_compiling() else self.state.finder()
        for fact in case:
            if not self.holds(fact, at):
                return fact
        return None

    def problem(self, fact: Fact) -> str:
        now = shown(self.state.at(fact.place))
        if fact.test == facts.IS and (now == shown(fact.expected) or isinstance(fact.expected, (dict, list))):
            return f"{fact.place.label} is the same object, but it has been replaced"
        of_value = (facts.IS, facts.EQUALS, facts.EQUIVALENT, facts.NUMBER, facts.INSTANCE, facts.CLASS)
        return f"{fact}, but it is {now}" if fact.test in of_value else str(fact)

    def __deepcopy__(self, memo: dict[int, object]) -> "Watch":
        state = copy.deepcopy(self.state, memo)
        if state.is_skeleton and not self.state.is_skeleton:
            return Watch(state, self._for_skeleton())
        return Watch(state, [self._for_copy(case, memo) for case in self.cases])

    def _for_copy(self, case: tuple[Fact, ...], memo: dict[int, object]) -> Iterator[Fact]:
        """Where the object that a fact expects has been copied with the model, it expects that copy."""
        for fact in filter(_stays, case):
            copied = fact._replace(expected=memo.get(id(fact.expected), fact.expected))
            yield copied if fact.place.is_models else fact
        yield from facts_for_copy(self.state, case)

    def __reduce__(self) -> tuple[object, ...]:
        return Watch, (self.state, self._for_skeleton())

    def _for_skeleton(self) -> list[list[Fact]]:
        """The cases for a skeleton, which has other classes and no functions, and must not gain any."""
        skeleton: State = self.state.skeleton(stands_alone=False)

        def restated(fact: Fact) -> Fact:
            value, original = skeleton.at(fact.place), self.state.at(fact.place)
            is_about_holder = fact.test in (facts.CLASS, facts.KEYS, facts.HOOKS)
            if (value is original and value is not MISSING) or (_is_portable(fact) and not is_about_holder):
                return fact
            if is_about_holder and TESTS[fact.test].measure(value) == TESTS[fact.test].measure(original):
                return fact
            if not self.holds(fact):
                return fact._replace(test=facts.BROKEN, expected=f"{self.problem(fact)} (when it was saved)")
            test = fact.test if is_about_holder else facts.IS if value is MISSING else facts.CLASS
            return fact._replace(test=test, expected=TESTS[test].measure(value))

        return [
            [restated(f) for f in case if f.place.is_models and _stays(f) and _has_plain_keys(f.place)]
            for case in self.cases
        ]


def _is_portable(fact: Fact) -> bool:
    """Whether what is expected can be saved without the model's code."""
    expected = fact.expected
    if fact.test == facts.EQUALS and isinstance(expected, (set, frozenset)):
        return all(map(is_plain, expected))
    return fact.test not in (facts.IS, facts.EQUIVALENT) or expected is MISSING or is_plain(expected)


def _note_needs(state: State, fact: Fact) -> None:
    if _is_portable(fact):
        state.need(fact.place, fact.test in (facts.EQUALS, facts.NUMBER, facts.CONTENTS))
    else:
        state.need(fact.place.parent, False)


def _has_plain_keys(place: Place) -> bool:
    return all(is_plain(key) for how, key in place.steps if how == ITEM)


def _stays(fact: Fact) -> bool:
    """Whether a fact applies to a copy of the model, which shares no object with a global."""
    if fact.test == APART:
        return all(place.is_models and _has_plain_keys(place) for place in (fact.place, *fact.others))
    return fact.test not in BETWEEN_PLACES or fact.place.is_models == fact.other.is_models


class Reader(_Quickened[dict[str, object]]):
    """Gives the values at some places, under the names by which the graph asks for them."""

    def __init__(self, state: State, places: dict[str, Place]) -> None:
        super().__init__(state)
        self.places = places

    def generated(self) -> Callable[[], dict[str, object] | None]:
        return quick.reader(self.state, self.places)

    def read(self) -> dict[str, object]:
        self.quicken()
        return {name: self.state.at(place) for name, place in self.places.items()}

    def __reduce__(self) -> tuple[object, ...]:
        return Reader, (self.state, self.places)
