"""What one recorded run has learnt of the model's state: the facts that it relies on, and what it reads."""

import dataclasses
import keyword
import sys
from collections.abc import Collection, Iterable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

from fx_passes._live import facts
from fx_passes._live.facts import Fact, fact_about
from fx_passes._live.module import FollowingModule
from fx_passes._live.places import ATTRIBUTE, MISSING, MODEL, Place, child
from fx_passes._live.state import module_place
from fx_passes._sandbox.code.diagnostics import PASS_IT_IN
from fx_passes._sandbox.code.sites import calling_frame, is_installed, is_users
from fx_passes._sandbox.model import ModelInfo
from fx_passes._sandbox.state.entries import Change
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._tracer.values.arrays import NumpyArray
from fx_passes._tracer.values.authors import Authors, changed_place
from fx_passes._tracer.values.protocol import RecorderProtocol
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.steps import READ, Role, Step, StepLog
from tensorlike._internal import Site


@dataclasses.dataclass
class _Array:
    place: Place
    value: NumpyArray
    fact: Fact
    unexplained: int = 0  # the reads that did not go straight into an operation
    # For each that may: the frame, and where that stands while it makes the call.
    on_its_way: list[tuple[FrameType, range]] = dataclasses.field(default_factory=list)


class Known:
    """The facts about the model's state that one recorded run relies on, and the places that it reads."""

    def __init__(self, recorder: RecorderProtocol, info: ModelInfo, snapshot: Snapshot) -> None:
        self.recorder = recorder
        self.info = info
        self.log: StepLog = recorder.log
        self.places: dict[int, tuple[object, Place]] = {}  # of the holders that the run has come to
        self.settled: dict[Place, object] = {}  # what the model finds there, without asking again
        self.assignments: dict[Place, tuple[object, str, object]] = {}  # the holder, how, and the key
        self.flags_set: dict[Place, bool] = {}  # `training`, by the place of the module
        self.list_uses: dict[int, set[str]] = {}
        self.numbers: dict[Step, object] = {}  # the values of those that were read
        self.arrays: dict[int, _Array] = {}
        self.called: set[Place] = set()  # the leaves with the user's own code that have run
        self.authors = Authors(recorder.strategy.assigned.values())
        self.moments: dict[Place, int] = {}  # the number of steps at the latest assignment
        self.shown: dict[Place, tuple[int, Site]] = {}  # when a leaf or hook first read what the run assigned
        # For each call of code that may change the state, the facts that hold only from then on.
        self.after: dict[Step, dict[tuple[Place, str], Fact]] = {}
        self.has_others = False  # whether any of it is the user's
        self._changed: set[Place] = set()  # by such code
        self.whole: set[Place] = set()  # where the graph reads an object in order to pass it on
        self.snapshot = snapshot
        self._facts: dict[tuple[Place, str], Fact] = {}
        self._reads: dict[Place, Step] = {}
        self._tensors: dict[int, tuple[Tensor, Place]] = {}
        self._aliases: dict[Place, Tensor] = {}
        self._tensors_read = 0  # how many of `_tensors` have their step
        self._wholly_read: dict[int, object] = {}
        self._added: set[Place] = set()
        self._slots: dict[int, tuple[Tensor, Place]] = {}
        self.note_slots(info.places_of_tensors())

    def facts(self) -> list[Fact]:
        arrays = [array.fact for array in self.arrays.values() if array.unexplained]
        return [*self._facts.values(), *arrays]

    def lasting(self, stored: Collection[Place]) -> list[Fact]:
        """The decisions that the run has left true, if a leaf or a hook of the user's might not."""
        decisions = [fact for fact in self._facts.values() if fact.is_decision] if self.has_others else []
        return [
            fact
            for fact in decisions
            if not any(map(fact.place.is_within, stored))
            and facts.TESTS[fact.test].passes(self.info.state.at(fact.place), fact.expected)
        ]

    def assume(self, place: Place, test: str, value: object) -> None:
        """Assumes that the place goes on to meet the test as `value` does."""
        is_late = self._changed and any(map(place.is_within, self._changed))
        table = self.after[next(reversed(self.after))] if is_late else self._facts
        if (key := (place, test)) not in table and (place.steps or test not in (facts.IS, facts.CLASS)):
            table[key] = Fact(place, test, facts.TESTS[test].measure(value), self._where())

    def before_others(self) -> None:
        """A leaf or a hook is about to run, after which a name may mean another tensor."""
        for tensor, _ in list(self._tensors.values())[self._tensors_read :]:
            self.recorder.step_of(tensor)
        self._tensors_read = len(self._tensors)

    def after_others(self, call: Step, changes: list[Change]) -> None:
        """A leaf or a hook has run. From here on, the graph reads the state anew."""
        self.after[call] = {}
        self._reads.clear()
        for change in changes:
            parent = self.place_of(change.holder)
            if parent is not None:
                self._changed.add(changed_place(parent, change))

    def assume_apart(self, place: Place, others: list[Place]) -> None:
        """Assumes that the place never comes to hold the object that one of the others does."""
        earlier = self._facts[place, facts.APART].others if (place, facts.APART) in self._facts else ()
        if others:
            expected = tuple(dict.fromkeys([*earlier, *others]))
            self._facts[place, facts.APART] = Fact(place, facts.APART, expected, self._where())

    def _where(self) -> tuple[str, int, str]:
        site = self.log.site()
        return (self.info.site if site.file and not is_users(site.file) else site)[:3]

    def outside(self, root: object, label: str) -> Place:
        """The place of something that a copy of the model would share with it."""
        place = Place(self.info.root_name(root), (), label)
        self.places.setdefault(id(root), (root, place))
        return place

    def is_librarys(self, place: Place) -> bool:
        root = self.info.state.roots[place.root]
        module = sys.modules.get(root.__module__) if isinstance(root, type) else None
        return is_installed(root if type(root) is dict else getattr(module, "__dict__", {}))

    def holder(self, place: Place, value: object) -> Place:
        """The one place by which the graph knows an object, however the model has come to it."""
        info = self.info
        if id(value) not in self.places:
            path = info.paths.get(id(value))
            self.places[id(value)] = value, place if path is None else module_place(path)
            if id(value) not in self.snapshot.seen:
                with self.recorder.pause():
                    self.snapshot.include([(place.label, value)], not place.is_models)
        known = self.places[id(value)][1]
        if known[:2] != place[:2] and not (place.root == MODEL and not place.steps):
            info.link(place, value)
            self.assume(place, facts.SAME, known)
        if id(value) in info.leaves:  # which the graph calls by name, whatever it is then
            self.assume(known, facts.INSTANCE, nn.Module)
        else:
            self.assume(known, facts.CLASS, value)
        return known

    def place_of(self, holder: object) -> Place | None:
        return self.places[id(holder)][1] if id(holder) in self.places else None

    def is_wholly_read(self, container: object) -> bool:
        return id(container) in self._wholly_read

    def wholly_read_among(self, containers: Iterable[object]) -> Iterator[Any]:
        return filter(None, map(self._wholly_read.get, map(id, containers)))

    def is_first_whole(self, container: object) -> bool:
        is_first = id(container) not in self._wholly_read
        self._wholly_read[id(container)] = container
        return is_first

    def assigned(self, place: Place, holder: object, how: str, key: object, has_happened: bool) -> None:
        self.assignments[place] = holder, how, key
        if has_happened:
            self.moments[place] = len(self.log.steps)
            if self.settled.get(place, MISSING) is MISSING and child(holder, how, key) is MISSING:
                self._added.add(place)
            self.settled[place] = _ASSIGNED

    def is_assigned(self, place: Place) -> bool:
        return self.settled.get(place) is _ASSIGNED

    def is_added(self, place: Place | None) -> bool:
        return place in self._added

    def may_be_changed_by_a_leaf(self, place: Place) -> bool:
        """Whether the place is in a user leaf that has run, and so must be read when it is needed."""
        return any(map(place.is_within, self.called))

    def refuse_state(self, place: Place, value: object) -> None:
        detail = f"the model reads {place.label}, a {type(value).__name__}, whose state no graph can follow"
        self.recorder.refuse(detail, PASS_IT_IN)

    # Values

    def read(self, place: Place) -> Step:
        """The step that gives what is at `place` when the graph is called."""
        if place not in self._reads:
            step = self._reads[place] = self.log.add(READ, place, role=Role.LOOKUP)
            step.name = place.label
        return self._reads[place]

    def read_before(self, place: Place) -> Step | None:
        return self._reads.get(place)

    def number(self, place: Place, value: object, can_replace: bool) -> object:
        if not can_replace or self.recorder.strategy.uses_real_bools:
            self.assume(place, facts.EQUALS, value)
            return value
        self.assume(place, facts.NUMBER, value)
        step = self.read(place)
        step.is_typed, self.numbers[step] = False, value
        self.whole.add(place)
        return stand_in(self.recorder, value, step)

    def array(self, place: Place, value: Any) -> None:
        if id(value) not in self.arrays:
            fact = fact_about(place, facts.CONTENTS, value)._replace(where=self._where())
            self.arrays[id(value)] = _Array(place, value, fact)
        array = self.arrays[id(value)]
        array.unexplained += 1
        self.assume(place, facts.CLASS, value)
        if array.place != place:
            self.assume(place, facts.SAME, array.place)

    def step_of_array(self, value: object) -> Step | None:
        """The read of an array, if that has come straight from its place into this operation."""
        array, frame = self.arrays.get(id(value)), calling_frame()
        for way in () if array is None else array.on_its_way:
            if array is not None and way[0] is frame and frame.f_lasti in way[1]:
                array.on_its_way.remove(way)
                array.unexplained -= 1
                self.whole.add(array.place)
                return self.read(array.place)
        return None

    def note_slots(self, slots: Iterable[tuple[Place, Tensor]]) -> None:
        """Notes the places of tensors that the model may reach without a read that we see."""
        for place, tensor in slots:
            self._slots.setdefault(id(tensor), (tensor, place))

    def tensor(self, place: Place, tensor: Tensor, can_replace: bool) -> Tensor:
        step = self.recorder.bound_step(tensor)
        if step is not None and id(tensor) not in self._tensors:
            return tensor  # the run has made it, and put it there unseen
        is_ordinary = type(tensor) in (Tensor, nn.Parameter)
        self.assume(place, facts.INSTANCE if is_ordinary else facts.CLASS, Tensor if is_ordinary else tensor)
        first = self._tensors.setdefault(id(tensor), (tensor, place))[1]
        if first[:2] == place[:2]:
            return tensor
        if type(tensor) is not Tensor or not can_replace or self.recorder.strategy.keeps_identity:
            self.info.link(place, tensor)
            self.assume(place, facts.SAME, first)
            return tensor
        if place not in self._aliases:  # one tensor in two places, which need not stay so
            self._aliases[place] = alias = self.recorder.alias_of(tensor)
            self._tensors[id(alias)] = alias, place
        return self._aliases[place]

    def place_of_tensor(self, tensor: Tensor) -> Place | None:
        if id(tensor) not in self._tensors and id(tensor) in self._slots:
            self._tensors[id(tensor)] = tensor, self._slots[id(tensor)][1]
        return self._tensors[id(tensor)][1] if id(tensor) in self._tensors else None

    def is_state(self, tensor_id: int) -> bool:
        return tensor_id in self._slots or tensor_id in self._tensors

    def step_of_tensor(self, tensor: Tensor) -> Step | None:
        """FX's own way to read a tensor of a module, where that will do."""
        place = self.place_of_tensor(tensor)
        if place is None:
            return None
        path = self._path_of(place)
        self.whole.add(place)
        return self.read(place) if path is None else self.log.add("get_attr", path, role=Role.LOOKUP)

    def _path_of(self, place: Place) -> str | None:
        if place.root != MODEL or any(how != ATTRIBUTE for how, _ in place.steps):
            return None
        *parent, name = names = place.names
        module = self.info.modules.get(".".join(parent))
        if module is None or (id(module), name) in self.recorder.strategy.assigned:
            return None
        is_writable = all(
            word.isdigit() or (word.isidentifier() and not keyword.iskeyword(word)) for word in names
        )
        return ".".join(names) if is_writable and not FollowingModule._has_own(names[0]) else None


_ASSIGNED = object()
