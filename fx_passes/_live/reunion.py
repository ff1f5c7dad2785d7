"""Gives traced modules one state again if they were saved together, or with their model.

Each is saved with a skeleton of its model, since it must load without the model's code. It also saves a
*marker*: a set that only that model holds. Pickle keeps identities, so the marker shows who came along.
"""

import gc
import weakref

from torch import nn

from fx_passes._live.facts import CLASS, HOOKS, IS, KEYS, Fact, fact_about
from fx_passes._live.module import FollowingModule
from fx_passes._live.places import MODEL
from fx_passes._live.state import State
from fx_passes._live.watch import Watch
from fx_passes._torch_private.modules import UNSAVED_BUFFERS

_by_marker: "weakref.WeakValueDictionary[int, Reunion]" = weakref.WeakValueDictionary()


class Reunion:
    """Unites the modules of one marker when it is freed: only the unpickler holds it, until loading ends."""

    _marker: "weakref.ref[set[str]] | None" = None
    _modules: tuple[FollowingModule, ...] = ()

    @staticmethod
    def of(state: State) -> "tuple[Reunion, set[str]]":
        """What a module saves: a reunion, and the marker of its model."""
        return Reunion(), vars(state.model)[UNSAVED_BUFFERS]

    def expect(self, module: FollowingModule, marker: set[str]) -> None:
        first = _by_marker.setdefault(id(marker), self)
        first._marker, first._modules = weakref.ref(marker), (*first._modules, module)

    def __del__(self) -> None:
        if (marker := self._marker) is not None:
            states = list({id(each._followed_state): each._followed_state for each in self._modules}.values())
            model = _owner_of(marker())
            if model is not None or len(states) > 1:
                _unite(self._modules, states, model)


def _owner_of(marker: set[str] | None) -> nn.Module | None:
    holders = [] if marker is None else gc.get_referrers(marker)
    holders += gc.get_referrers(*holders) if holders else []  # Python may keep attributes in a dict
    modules = (each for each in holders if issubclass(type(each), nn.Module))
    return next((each for each in modules if vars(each).get(UNSAVED_BUFFERS) is marker), None)


def _unite(modules: tuple[FollowingModule, ...], states: list[State], model: nn.Module | None) -> None:
    watches = {id(each): each for module in modules for each in vars(module).values() if type(each) is Watch}
    cases = [(watch, case) for watch in watches.values() for case in watch.cases]
    held = {id(fact) for watch, case in cases for fact in filter(watch.holds, case)}
    attributes = [module._own_attributes() for module in modules]
    for state in states:
        if model is None:
            state.add_needs_to(states[0].model)
        state.roots[MODEL], state.is_skeleton = states[0].model if model is None else model, model is None
    for module, own in zip(modules, attributes, strict=True):
        module._adopt_attributes(own)
    for watch in watches.values():
        for index, case in enumerate(watch.cases):
            watch.cases[index] = tuple(_restated(watch, fact) if id(fact) in held else fact for fact in case)


def _restated(watch: Watch, fact: Fact) -> Fact:
    """A skeleton had other classes, fewer keys and no functions."""
    if fact.test not in (CLASS, HOOKS, IS, KEYS) or watch.holds(fact):
        return fact
    return fact_about(fact.place, fact.test, watch.state.at(fact.place))._replace(where=fact.where)
