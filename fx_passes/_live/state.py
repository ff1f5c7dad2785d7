"""The objects that a graph follows, and what becomes of them when it is copied or saved."""

import collections
import contextlib
import copy
import functools
import types
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fx_passes._live.places import ATTRIBUTE, ITEM, MISSING, MODEL, OWNER, Place, child, is_plain, put
from fx_passes._torch_private import MEMBER_TABLES, UNSAVED_BUFFERS, is_torchs_own, source_of


class Tie:
    """Part of what ties a graph to its model. A tracer hands it on as it is."""


class State(Tie):
    """`roots` has the model, and the globals, cells and classes that its code reads."""

    lost_properties: frozenset[str] = frozenset()  # of the model's class, which a skeleton lacks

    def __init__(self, model: nn.Module) -> None:
        self.roots: dict[str, Any] = {MODEL: model}
        self.leaves: set[str] = set()  # the submodules that the graph calls as they are
        # The places that a saved module needs, and whether it needs all of what is there or only a holder.
        self.needed: dict[Place, bool] = {}
        # For a function, where its code finds each module that `model` holds for it.
        self.links: dict[str, Place] = {}
        self.is_skeleton = False

    @property
    def model(self) -> nn.Module:
        model: nn.Module = self.roots[MODEL]
        return model

    def at(self, place: Place) -> Any:
        value = self.roots.get(place.root, MISSING)
        for how, key in place.steps:
            value = child(value, how, key)
        return value

    def assign(self, place: Place, value: object) -> None:
        put(self.at(place._replace(steps=place.steps[:-1])), *place.steps[-1], value)

    def need(self, place: Place, is_whole: bool) -> None:
        self.needed[place] = is_whole or self.needed.get(place, False)

    def needing(self, places: Iterable[Place]) -> "State":
        """The same objects, for a graph that needs only these."""
        values = {place: self.at(place) for place in places}
        return _restored(
            {
                **vars(self),
                "needed": {place: True for place, value in values.items() if _is_data(place, value)},
            }
        )

    def note_uses(self, nodes: Iterable[tuple[str, Any]]) -> None:
        """Takes the opcode and the target of each node of a graph."""
        for op, target in nodes:
            if op == "call_module":
                self.leaves.add(target)
            elif op == "get_attr" and _is_data(place := module_place(target), self.at(place)):
                self.need(place, True)

    def follow_links(self) -> None:
        for name, place in self.links.items():
            if isinstance(value := self.at(place), (nn.Module, nn.Parameter)):
                setattr(self.model, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> "State":
        """A copy of a model has its own attributes, and shares the globals."""
        roots = {name: self.roots[name] for name in self.roots.keys() & {MODEL, OWNER}}
        is_under_way = id(self.model) in memo and not vars(memo[id(self.model)])  # the model holds its graph
        for is_sparing in (False, True):
            trial = {**self._uncopyable(), **memo} if is_sparing else dict(memo)
            # Copying runs the code of whatever the model holds, which may raise anything.
            with contextlib.suppress(Exception), _Detaching():
                own = copy.deepcopy(roots, trial)
                if is_under_way:
                    tables = {name: vars(self.model)[name] for name in vars(nn.Module())}
                    own[MODEL].__dict__.update(copy.deepcopy(tables, trial))
                links = {name: place for name, place in self.links.items() if place.is_models}
                result = _restored({**vars(self), "roots": {**self.roots, **own}, "links": links})
                # A copy of some objects is not quite the same, as that of a locked TensorDict is unlocked.
                if is_under_way or all(_is_copy(self.at(place), result.at(place)) for place in self.needed):
                    memo.update(trial)
                    return result
        with _Detaching():
            return _restored(copy.deepcopy(vars(self.skeleton()), memo))

    def _uncopyable(self) -> dict[int, Any]:
        """The attributes that cannot be copied, such as a lock, and of which the graph needs nothing."""
        ways = {
            place._replace(steps=place.steps[:n]) for place in self.needed for n in range(len(place.steps))
        }
        needed = {
            id(self.at(place)) for place in ways | {at for at, is_whole in self.needed.items() if is_whole}
        }
        modules = {id(module): module for module in self.model.modules()}
        found = {}
        for module in modules.values():
            for name, value in vars(module).items():
                if name not in MEMBER_TABLES and id(value) not in needed and not isinstance(value, Tensor):
                    try:
                        with _Detaching():
                            copy.deepcopy(value, dict(modules))
                    except Exception:  # noqa: BLE001  # as above
                        found[id(value)] = value
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (vars(self.skeleton()),)

    def skeleton(self) -> "State":
        """The same tensors, leaves and needed values, in holders that need none of the model's classes."""
        builder = _Skeleton(self)
        result = _restored({**vars(self), "roots": {MODEL: builder.module(self.model)}, "links": {}})
        result.is_skeleton = True
        members = [pair for kind in type(self.model).__mro__ for pair in vars(kind).items()]
        result.lost_properties |= {name for name, member in members if isinstance(member, property)}
        for place, is_whole in self.needed.items():
            if place.root not in result.roots:
                result.roots[place.root] = builder.holder(self.roots[place.root])
            builder.graft(self.roots[place.root], result.roots[place.root], place.steps, is_whole)
        return result


class _Detaching(TorchFunctionMode):
    """torch copies no tensor that has a history, as one that `forward` has stored does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return copy.deepcopy(args[0].detach(), args[1])
        return func(*args, **(kwargs or {}))


def _is_copy(original: object, other: object) -> bool:
    return type(original) is type(other) and (not is_plain(original) or repr(original) == repr(other))


def _is_data(place: Place, value: object) -> bool:
    """Whether a skeleton would lack it."""
    return value is not MISSING and not isinstance(value, nn.Module) and place.steps[-1][1] != "training"


def _restored(attributes: dict[str, Any]) -> State:
    state = State.__new__(State)
    vars(state).update(attributes)
    return state


class _Skeleton:
    def __init__(self, state: State) -> None:
        self._model: nn.Module = state.model
        named = state.model.named_modules(remove_duplicate=False)
        self._leaves: set[int] = {id(module) for path, module in named if path in state.leaves}
        self._holders: dict[int, tuple[object, Any]] = {}

    def module(self, original: nn.Module) -> nn.Module:
        if original is not self._model and (id(original) in self._leaves or is_torchs_own(original)):
            return original
        if id(original) not in self._holders:
            holder = nn.Module()
            self._holders[id(original)] = original, holder
            holder.training = original.training
            for table in (*MEMBER_TABLES, UNSAVED_BUFFERS):
                vars(holder)[table].update(vars(original)[table])
            children = vars(holder)[MEMBER_TABLES[2]]
            for name, part in list(children.items()):
                if part is not None and source_of(part) is self._model:  # the model holds its graph
                    del children[name]
            children.update({name: self.module(part) for name, part in children.items() if part is not None})
        module: nn.Module = self._holders[id(original)][1]
        return module

    def holder(self, original: Any) -> Any:
        """An empty likeness."""
        if isinstance(original, nn.Module):
            return self.module(original)
        if id(original) not in self._holders:
            holder: Any = types.SimpleNamespace()
            if isinstance(original, Mapping):
                holder = {} if type(original) is dict else collections.OrderedDict()  # which takes attributes
            elif isinstance(original, collections.deque):
                holder = collections.deque([None] * len(original), original.maxlen)
            elif isinstance(original, (list, tuple)):
                holder = [None] * len(original)
            self._holders[id(original)] = original, holder
        return self._holders[id(original)][1]

    def graft(self, original: Any, holder: Any, steps: tuple[tuple[str, Any], ...], is_whole: bool) -> None:
        for position, (how, key) in enumerate(steps):
            is_shared, original = holder is original, child(original, how, key)
            if is_shared or original is MISSING:
                return
            if how == ATTRIBUTE and key in ("__dict__", *MEMBER_TABLES) and hasattr(holder, key):
                holder = getattr(holder, key)
                continue
            is_value = position == len(steps) - 1 and (is_whole or is_plain(original))
            part = original if is_value or isinstance(original, Tensor) else self.holder(original)
            if child(holder, how, key) is not original:
                put(holder, how, key, part)
            holder = child(holder, how, key)


def module_place(path: str) -> Place:
    """Of a submodule, or of one of its attributes."""
    return functools.reduce(Place.attribute, filter(None, path.split(".")), Place(MODEL, (), "self"))


def first_name(place: Place) -> str | None:
    """The attribute of the model with which a place begins."""
    keys = [key for how, key in place.steps[:2] if how == ITEM or key not in ("__dict__", *MEMBER_TABLES)]
    return keys[0] if place.is_models and keys and isinstance(keys[0], str) else None
