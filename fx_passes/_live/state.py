"""`State`: the objects that a graph follows, and what becomes of them when it is copied or saved.

A saved module must load without the model's code. So it holds a *skeleton*: the model's tensors, leaves and
needed values, in plain holders that stand where the model's own objects stood.
"""

import collections
import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fx_passes._live.places import ATTRIBUTE, ITEM, MISSING, MODEL, OWNER, Place, Steps, child, is_plain, put
from fx_passes._torch_private.modules import MEMBER_TABLES, MODULES, UNSAVED_BUFFERS, is_torchs_own
from fx_passes._torch_private.shared_module import source_of

_Holder = TypeVar("_Holder")
_TABLES: tuple[str, ...] = ("__dict__", *MEMBER_TABLES)  # in which an object keeps its attributes


class Tie:
    """The base of the objects that tie a graph to its model. A tracer hands them on as they are."""

    def __fx_create_arg__(self, tracer: Any) -> object:
        """The stock tracer would make a node of no attribute but a tensor."""
        modules = tracer.root.named_modules()
        paths = (f"{at}.{name}" for at, each in modules for name, part in vars(each).items() if part is self)
        return tracer.create_proxy("get_attr", next(paths).lstrip("."), (), {}).node


class State(Tie):
    """Where places begin: `roots` has the model, and the globals, cells and classes that its code reads."""

    lost_properties: frozenset[str] = frozenset()  # of the model's class, which a skeleton lacks

    def __init__(self, model: nn.Module) -> None:
        self.roots: dict[str, object] = {MODEL: model}
        self.leaves: set[str] = set()  # the submodules that the graph calls as they are
        # The places that a saved module needs, and whether it needs all of what is there or only a holder.
        self.needed: dict[Place, bool] = {}
        # For a function, where its code finds each module that `model` holds for it.
        self.links: dict[str, Place] = {}
        # The code that each leaf had when a graph first called it, as `Leaves` names it.
        self.leaf_code: dict[str, tuple[tuple[str, str, str], ...]] = {}
        self.is_skeleton = False

    @property
    def model(self) -> nn.Module:
        model = self.roots[MODEL]
        assert isinstance(model, nn.Module)
        return model

    def at(self, place: Place) -> object:
        value = self.roots.get(place.root, MISSING)
        for how, key in place.steps:
            value = child(value, how, key)
        return value

    def finder(self) -> Callable[[Place], object]:
        """As `at`, for many places while nothing changes: it takes no step twice."""
        return functools.partial(_found, self.roots, {})

    def assign(self, place: Place, value: object) -> None:
        put(self.at(place.parent), *place.steps[-1], value)

    def need(self, place: Place, is_whole: bool) -> None:
        self.needed[place] = is_whole or self.needed.get(place, False)

    def needing(self, places: Iterable[Place]) -> "State":
        """The same objects, for a graph that needs only these."""
        values = {place: self.at(place) for place in places}
        return self._with(needed={place: True for place, value in values.items() if _is_data(place, value)})

    def _with(self, **changes: object) -> "State":
        return _restored({**vars(self), **changes})

    def note_uses(self, nodes: Iterable[tuple[str, object]]) -> None:
        """Notes what a graph calls and reads, given the opcode and the target of each node."""
        at = self.finder()
        for op, target in nodes:
            if op == "call_module":
                self.leaves.add(str(target))
            elif op == "get_attr" and _is_data(place := module_place(str(target)), at(place)):
                self.need(place, True)

    def follow_links(self) -> None:
        """Gives `model` the modules that the function's code would find now."""
        for name, place in self.links.items():
            if isinstance(value := self.at(place), (nn.Module, nn.Parameter)):
                setattr(self.model, name, value)

    def __deepcopy__(self, memo: dict[int, object]) -> "State":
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
                result = self._with(roots={**self.roots, **own}, links=links)
                # A copy of some objects is not quite the same, as that of a locked TensorDict is unlocked.
                if is_under_way or all(_is_copy(self.at(place), result.at(place)) for place in self.needed):
                    memo.update(trial)
                    # `copy` has made its id a key. If it died, a later dict could get that id.
                    memo[id(trial)] = trial
                    return result
        with _Detaching():
            return _restored(copy.deepcopy(vars(self.skeleton(stands_alone=False)), memo))

    def _uncopyable(self) -> dict[int, object]:
        """The attributes that cannot be copied, such as a lock, and of which the graph needs nothing."""
        ways = [at._replace(steps=at.steps[:count]) for at in self.needed for count in range(len(at.steps))]
        ways += [place for place, is_whole in self.needed.items() if is_whole]
        needed = {id(self.at(place)) for place in ways}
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

    def __reduce__(self) -> tuple[object, ...]:
        return _restored, (vars(self.skeleton(stands_alone=False)),)

    def skeleton(self, stands_alone: bool = True) -> "State":
        """The same tensors, leaves and needed values, in holders that need none of the model's classes.

        If it `stands_alone`, they need none of ours either, and so cannot refuse a lost property.
        """
        builder = _Skeleton(self, stands_alone)
        result = self._with(roots={MODEL: builder.module(self.model)}, links={}, is_skeleton=True)
        result.lost_properties |= frozenset(_properties_of(self.model))
        for place, is_whole in self.needed.items():
            if place.root not in result.roots:
                result.roots[place.root] = builder.holder(self.roots[place.root])
            builder.graft(place, result.roots[place.root], is_whole)
        return result

    def add_needs_to(self, skeleton: nn.Module) -> None:
        """Gives another skeleton of the same model the leaves and the needed values that it lacks."""
        builder, leaves = _Skeleton(self, False), dict.fromkeys(map(module_place, self.leaves), True)
        for place, is_whole in (self.needed | leaves).items():
            if place.root == MODEL:
                builder.graft(place, skeleton, is_whole, overwrites=False)


def _found(
    roots: dict[str, object], found: dict[tuple[str, Steps], object], place: tuple[Any, ...]
) -> object:
    root, steps = key = place[:2]
    if not steps:
        return roots.get(root, MISSING)
    if (value := found.get(key, found)) is found:
        value = found[key] = child(_found(roots, found, (root, steps[:-1])), *steps[-1])
    return value


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` take a tensor that has a history, as one that `forward` has stored does."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return copy.deepcopy(args[0].detach(), args[1])
        return func(*args, **(kwargs or {}))


def _is_copy(original: object, other: object) -> bool:
    return type(original) is type(other) and (not is_plain(original) or repr(original) == repr(other))


def _is_data(place: Place, value: object) -> bool:
    """Whether a skeleton would lack this value, unless it is needed."""
    return value is not MISSING and not isinstance(value, nn.Module) and place.steps[-1][1] != "training"


def _restored(attributes: Mapping[str, object]) -> State:
    state = State.__new__(State)
    vars(state).update({"leaf_code": {}, **attributes})  # which older files lack
    return state


def lost_property(name: str) -> AttributeError:
    return AttributeError(f"{name} is a property of the model, whose code a saved module lacks")


class _LacksProperties:
    """A holder for an object whose class has properties. Assigning to one would do nothing, so it raises."""

    _lost_properties: tuple[str, ...] = ()

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._lost_properties:
            raise lost_property(name)
        super().__setattr__(name, value)


class ModuleHolder(_LacksProperties, nn.Module):
    """Stands for a submodule that has properties."""


class ObjectHolder(_LacksProperties, types.SimpleNamespace):
    """Stands for any other object that has properties."""


def _properties_of(value: object) -> tuple[str, ...]:
    if isinstance(value, _LacksProperties):
        return value._lost_properties
    members = {name: each for kind in reversed(type(value).__mro__) for name, each in vars(kind).items()}
    return tuple(name for name, member in members.items() if isinstance(member, property))


class _Skeleton:
    """Builds a skeleton, with one holder for each of the model's objects."""

    def __init__(self, state: State, stands_alone: bool) -> None:
        self._state = state
        self._stands_alone = stands_alone
        named = state.model.named_modules(remove_duplicate=False)
        self._leaves: set[int] = {id(module) for path, module in named if path in state.leaves}
        self._modules: dict[int, tuple[nn.Module, nn.Module]] = {}  # the original keeps its id in use
        self._holders: dict[int, tuple[object, object]] = {}

    def _empty(self, original: object, plain: type[_Holder], refusing: type[_Holder]) -> _Holder:
        names = () if self._stands_alone else _properties_of(original)
        holder = refusing() if names else plain()
        if names:
            vars(holder)["_lost_properties"] = names
        return holder

    def module(self, original: nn.Module) -> nn.Module:
        """A leaf as it is, and for any other module a plain one with the same members."""
        model = self._state.model
        if original is not model and (id(original) in self._leaves or is_torchs_own(original)):
            return original
        if id(original) not in self._modules:
            holder = nn.Module() if original is model else self._empty(original, nn.Module, ModuleHolder)
            self._modules[id(original)] = original, holder
            holder.training = original.training
            for table in (*MEMBER_TABLES, UNSAVED_BUFFERS):
                vars(holder)[table].update(vars(original)[table])
            children = vars(holder)[MODULES]
            for name, part in list(children.items()):
                if part is not None and source_of(part) is model:  # the model holds its graph
                    del children[name]
                elif part is not None:
                    children[name] = self.module(part)
        return self._modules[id(original)][1]

    def holder(self, original: object) -> object:
        """An empty object that takes the same attributes or items."""
        if isinstance(original, nn.Module):
            return self.module(original)
        if id(original) not in self._holders:
            holder: object = self._empty(original, types.SimpleNamespace, ObjectHolder)
            if isinstance(original, Mapping):
                holder = {} if type(original) is dict else collections.OrderedDict()  # which takes attributes
            elif isinstance(original, collections.deque):
                holder = collections.deque([None] * len(original), original.maxlen)
            elif isinstance(original, (list, tuple)):
                holder = [None] * len(original)
            self._holders[id(original)] = original, holder
        return self._holders[id(original)][1]

    def graft(self, place: Place, holder: object, is_whole: bool, overwrites: bool = True) -> None:
        """Makes `place` reach its value from `holder` too, which stands for its root."""
        original = self._state.roots[place.root]
        for position, (how, key) in enumerate(place.steps, 1):
            is_shared, original = holder is original, child(original, how, key)
            if is_shared or original is MISSING:
                return
            present = child(holder, how, key)
            is_table = how == ATTRIBUTE and key in _TABLES and present is not MISSING
            is_vacant = present is MISSING or (present is None and type(holder) is list)
            is_value = position == len(place.steps) and (is_whole or is_plain(original))
            is_fuller = is_value and not is_plain(original)  # than a holder that stands for it
            if present is not original and not is_table and (overwrites or is_vacant or is_fuller):
                part = original if is_value or isinstance(original, Tensor) else self.holder(original)
                put(holder, how, key, part)
            holder = child(holder, how, key)


@functools.lru_cache(maxsize=16384)
def module_place(path: str) -> Place:
    """The place of a submodule or of one of its attributes, given by qualified name."""
    return functools.reduce(Place.attribute, filter(None, path.split(".")), Place(MODEL, (), "self"))


def first_name(place: Place) -> object:
    """The name of the model's attribute with which a place begins, if any."""
    keys = [key for how, key in place.steps[:2] if how == ITEM or key not in _TABLES]
    return keys[0] if place.is_models and keys else None
