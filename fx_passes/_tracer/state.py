"""A snapshot of the Python objects that a model can reach: it says what a run changed, and puts it back."""

import collections
import contextlib
import functools
import itertools
import random
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fx_passes._live.places import ATOMS, ATTRIBUTE, ITEM, MISSING, TARGET, child, put
from fx_passes._torch_private import HOOK_TABLES, MEMBER_TABLES, SharesState
from fx_passes._tracer.objects import (
    alike,
    attributes_of,
    is_record,
    is_traced,
    items_of,
    same_items,
    scratch_of,
    set_attribute,
    users_classes,
)
from fx_passes._tracer.sites import is_users_module

WHOLE = "whole"  # the `how` of a change in what is compared by value: a generator's state, an array


class Change(NamedTuple):
    label: str  # such as "self.block.steps"
    holder: Any  # the module, container or object that changed
    how: str
    key: Any
    before: Any
    after: Any
    keeper: Any  # the leaf or hook whose own business this state is; None if it is the model's
    is_global: bool = False  # whether only a global or a class leads to it

    def involves(self, kind: type[Any]) -> bool:
        return isinstance(self.before, kind) or isinstance(self.after, kind)

    def is_assignment_of(self, kind: type[Any]) -> bool:
        """Whether only values of this type and None come and go."""
        values = [value for value in (self.before, self.after) if value is not None and value is not MISSING]
        return self.after is not MISSING and bool(values) and all(isinstance(value, kind) for value in values)

    def is_lasting(self) -> bool:
        """Whether the model now holds something else, and not just other tensors or an equal copy."""
        return self.keeper is None and not alike(self.before, self.after)


class _Way(NamedTuple):
    """How an object was reached."""

    label: str
    keeper: Any = None
    is_global: bool = False


class _Entry(NamedTuple):
    way: _Way
    holder: Any
    how: str
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], object]
    saved: dict[Any, Any]

    def label(self, key: Any) -> str:
        if self.how == ATTRIBUTE or (self.how == ITEM and not self.way.label):
            return f"{self.way.label}.{key}".lstrip(".")
        is_keyed = self.how == ITEM and isinstance(self.holder, dict)
        return self.way.label + (f"[{key if type(key) in ATOMS else ...!r}]" if is_keyed else "")


def _refill(container: Any, saved: dict[Any, Any]) -> None:
    """Uses the base type's methods, and never empties a dict that another thread may be reading."""
    if isinstance(container, dict):
        base = collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict
        keys = [key for key in base.keys(container) if key in saved]
        for key in list(base.keys(container)):
            if key not in saved or keys != list(saved)[: len(keys)]:
                base.__delitem__(container, key)
        for key, value in saved.items():
            base.__setitem__(container, key, value)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved.values())


def _reassign(holder: Any, how: str, read: Callable[[], dict[Any, Any]], saved: dict[Any, Any]) -> None:
    now = read()
    for key in now.keys() | saved.keys():
        if now.get(key, MISSING) is not saved.get(key, MISSING):
            put(holder, how, key, saved.get(key, MISSING))


def _by_value(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if type(value) is itertools.count:
        return value.__repr__, lambda saved: None  # nothing sets it back
    numpy = sys.modules.get("numpy")
    if numpy is None or not type(value).__module__.startswith("numpy"):
        return None
    if isinstance(value, numpy.ndarray) and value.flags.writeable:
        return value.copy, functools.partial(numpy.copyto, value)
    if isinstance(value, numpy.random.RandomState):
        return value.get_state, value.set_state
    if isinstance(value, numpy.random.Generator):
        bits = value.bit_generator
        return (lambda: bits.state), functools.partial(setattr, bits, "state")
    return None


class _TensorState(NamedTuple):
    memory: tuple[Any, ...] | None
    requires_grad: bool
    is_leaf: bool
    grad: int | None


def _tensor_state(tensor: Tensor) -> _TensorState:
    is_plain = (
        type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    )
    memory = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if is_plain else None
    return _TensorState(
        memory, tensor.requires_grad, tensor.is_leaf, id(tensor.grad) if tensor.is_leaf else None
    )


def every_aspect(aspect: str) -> bool:
    return True


class Snapshot:
    """Everything that can be reached from `roots`, through attributes, containers, closures and classes."""

    def __init__(self, roots: Iterable[tuple[str, Any]], is_leaf: Callable[[nn.Module], bool]) -> None:
        self.seen: dict[int, Any] = {}
        # Accepts the changes that are not the run's, and says which aspects of a tensor the run may change.
        self.settle: Callable[[Snapshot], Callable[[str], bool]] = lambda snapshot: every_aspect
        self._is_leaf = is_leaf
        self._entries: list[_Entry] = []
        self._empty: list[tuple[_Way, Any]] = []  # most are a module's tables of hooks
        self._classes: list[tuple[Any, type[Any]]] = []  # a lazy module or tensor changes its own
        self._tensors: list[tuple[Tensor, Tensor, Tensor | None, _TensorState]] = []
        self._carried: list[tuple[dict[str, Any], dict[str, Any]]] = []  # the attributes of tensors
        self._named: set[tuple[int, str]] = set()
        self._edges: list[tuple[object, bool, dict[Any, Any]]] = []  # and whether the keys are names
        # What the model itself can reach is its own, even if a leaf or a hook reaches it too.
        self._queue: collections.deque[tuple[_Way, Any]] = collections.deque()
        self._later: collections.deque[tuple[_Way, Any]] = collections.deque()
        self.include(roots)

    def include(self, roots: Iterable[tuple[str, Any]], is_global: bool = False) -> None:
        for label, value in roots:
            self._follow(None, _Way(label, None, is_global), {None: value})
        while self._queue or self._later:
            way, value = (self._queue or self._later).popleft()
            if id(value) not in self.seen:
                self.seen[id(value)] = value
                self._visit(way, value)

    def include_globals(self, namespace: dict[str, Any], names: Collection[str]) -> None:
        """Also takes those attributes of the user's modules among them."""
        new: list[str] = [name for name in names if (id(namespace), name) not in self._named]
        self._named.update((id(namespace), name) for name in new)

        def read() -> dict[str, Any]:
            return {name: namespace[name] for name in new if name in namespace}

        if new:
            self._track_keys(_Way("", None, True), namespace, ITEM, read)
            self._edges.append((None, False, {None: namespace}))
            self.include(())
        for name in names:
            module: Any = namespace.get(name)
            if is_users_module(module) and any(
                (id(vars(module)), other) not in self._named for other in names
            ):
                self.include_globals(module.__dict__, names)

    def _follow(
        self, parent: object, way: _Way, children: dict[Any, Any], entry: _Entry | None = None
    ) -> None:
        queue = self._queue if way.keeper is None else self._later
        self._edges.append((parent, entry is not None and entry.how == ATTRIBUTE, children))
        for key, part in children.items():
            if type(part) not in ATOMS and id(part) not in self.seen and not is_traced(part):
                queue.append((way if entry is None else _Way(entry.label(key), *way[1:]), part))

    def _track(self, entry: _Entry) -> None:
        self._entries.append(entry)
        self._follow(entry.holder, entry.way, entry.saved, entry)

    def _track_keys(self, way: _Way, holder: Any, how: str, read: Callable[[], dict[Any, Any]]) -> None:
        self._track(_Entry(way, holder, how, read, functools.partial(_reassign, holder, how, read), read()))

    def _visit(self, way: _Way, value: Any) -> None:
        if isinstance(value, Tensor):
            self._visit_tensor(value)
        elif isinstance(value, nn.Module):
            is_keeper = way.keeper is None and self._is_leaf(value)
            self._visit_module(way._replace(keeper=value) if is_keeper else way, value)
        elif isinstance(value, type):
            for kind in users_classes(value):
                if kind is value:
                    self._track_keys(_Way(kind.__name__, way.keeper, True), kind, ATTRIBUTE, vars(kind).copy)
                self._follow(None, way, {None: kind})
        elif isinstance(value, types.FunctionType):
            self._visit_function(way, value)
        elif isinstance(value, (types.MethodType, staticmethod, classmethod, property, functools.partial)):
            parts = ("__self__", "__func__", "fget", "func", "args", "keywords")
            self._follow(value, way, {name: getattr(value, name, None) for name in parts})
        elif type(value) is types.CellType:
            self._track_keys(way, value, TARGET, lambda: {None: child(value, TARGET, None)})
        elif access := _by_value(value):
            get, assign = access
            self._entries.append(
                _Entry(way, value, WHOLE, lambda: {0: get()}, lambda s: assign(s[0]), {0: get()})
            )
        else:
            self._visit_structure(way, value)

    def _visit_structure(self, way: _Way, value: Any) -> None:
        if isinstance(value, (dict, list, set, collections.deque)):
            read = functools.partial(items_of, value)
            self._track(_Entry(way, value, ITEM, read, functools.partial(_refill, value), read()))
        elif isinstance(value, (tuple, frozenset)):
            self._follow(value, way, dict(enumerate(value)))
        if is_record(value):
            self._track_keys(way, value, ATTRIBUTE, functools.partial(attributes_of, value))
            self._follow(None, way, {None: type(value)})

    def _visit_tensor(self, tensor: Any) -> None:
        if nn.parameter.is_lazy(tensor):
            self._classes.append((tensor, type(tensor)))
            self._entries.append(
                _Entry(
                    _Way("a lazy tensor"),
                    tensor,
                    WHOLE,
                    lambda: {0: tensor.data.shape},
                    _empty(tensor),
                    {0: tensor.data.shape},
                )
            )
            return
        self._carried.append((tensor.__dict__, dict(tensor.__dict__)))
        with contextlib.suppress(RuntimeError):  # one that a vmap has left behind allows nothing
            grad = tensor.grad if tensor.is_leaf else None
            self._tensors.append((tensor, tensor.detach(), grad, _tensor_state(tensor)))

    def _visit_function(self, way: _Way, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._follow(function, way._replace(label=name), {None: cell})
        self._follow(function, way, {0: function.__defaults__, 1: function.__kwdefaults__})
        if vars(function):
            self._track_keys(way, function, ATTRIBUTE, vars(function).copy)
        if way.keeper is not None and not way.is_global:  # a hook often keeps what it sees in a global
            for name in function.__code__.co_names:
                if isinstance(value := function.__globals__.get(name), (dict, list)):
                    self._follow(function, way._replace(label=name), {None: value})

    def _visit_module(self, way: _Way, module: nn.Module) -> None:
        if isinstance(module, SharesState) and module._followed_model is not None:  # whose tables these are
            self._follow(module, way, {None: module._followed_model})
            return
        attributes = vars(module)
        self._classes.append((module, type(module)))
        for name, table in attributes.items():
            if isinstance(table, (dict, set)) and (name in MEMBER_TABLES or name in HOOK_TABLES):
                self.seen[id(table)] = table
                if not table and name not in MEMBER_TABLES:
                    self._empty.append((way, table))
                    continue
                read = table.copy if type(table) is dict else functools.partial(items_of, table)
                entry = _Entry(way, module, ATTRIBUTE, read, functools.partial(_refill, table), read())
                if name in MEMBER_TABLES:
                    self._track(entry)
                    continue
                hooks = way._replace(label=f"the hooks of {way.label}")
                self._entries.append(entry._replace(way=hooks, holder=table, how=TARGET))
                for hook in entry.saved.values():
                    self._follow(module, _Way(f"a hook of {way.label}", way.keeper or hook), {None: hook})
        refill = functools.partial(_refill, attributes)
        self._track(_Entry(way, module, ATTRIBUTE, attributes.copy, refill, dict(attributes)))
        self._follow(None, way, {None: type(module)})

    def reachable(self, leads_on: Callable[[object, str | None], bool]) -> set[int]:
        """The ids of what code can come to. `leads_on` takes an object, and an attribute's name or None."""
        children: dict[int, list[Any]] = collections.defaultdict(list)
        for parent, has_names, parts in self._edges:
            for key, part in parts.items():
                if leads_on(parent, key if has_names and not isinstance(part, nn.Module) else None):
                    children[id(parent)].append(part)
        found, pending = set(), [None]
        while pending:
            if id(value := pending.pop()) not in found:
                found.add(id(value))
                pending += children.get(id(value), ())
        return found

    def _differences(self) -> Iterator[tuple[_Entry, list[Change]]]:
        for entry in self._entries:
            now, saved = entry.read(), entry.saved
            if alike(saved, now) if entry.how == WHOLE else same_items(now, saved):
                continue
            pairs = ((key, saved.get(key, MISSING), now.get(key, MISSING)) for key in {**saved, **now})
            yield (
                entry,
                [
                    Change(entry.label(key), entry.holder, entry.how, key, before, after, *entry.way[1:])
                    for key, before, after in pairs
                    if before is not after
                ],
            )

    def accept(self, is_accepted: Callable[[Change], bool]) -> list[Change]:
        """Makes some changes part of the snapshot, so that they are neither reported nor undone."""
        accepted = []
        for entry, changes in list(self._differences()):
            for change in filter(is_accepted, changes):
                accepted.append(change)
                entry.saved[change.key] = change.after
                if change.after is MISSING and entry.how != TARGET:
                    del entry.saved[change.key]
        return accepted

    def changes(self) -> list[Change]:
        self.settle(self)
        found = [change for _, changes in self._differences() for change in changes if _counts(change)]
        for way, table in self._empty:
            if table:
                found.append(
                    Change(f"the hooks of {way.label}", table, TARGET, None, MISSING, table, way.keeper)
                )
        return found

    def drop_scratch(self) -> None:
        for entry in self._entries:
            for name in scratch_of(entry.holder):
                if entry.saved.get(name) is not None:
                    set_attribute(entry.holder, name, None)

    def has_changed(self, label: str) -> bool:
        return any(change.label == label for change in self.changes())

    def changed_tensors(self) -> bool:
        """Whether a tensor has other memory or another place in autograd."""
        return any(_tensor_state(tensor) != state for tensor, _, _, state in self._tensors)

    def restore(self) -> None:
        may_change = self.settle(self)
        for entry, _ in list(self._differences()):
            entry.write(entry.saved)
        for _, table in self._empty:
            if table:
                table.clear()
        for attributes, before in self._carried:
            if not same_items(attributes, before):
                _refill(attributes, before)
        for value, kind in self._classes:
            if type(value) is not kind:
                value.__class__ = kind
        for tensor, data, grad, saved in self._tensors:
            if (now := _tensor_state(tensor)) != saved:
                if now.memory != saved.memory and may_change("memory"):
                    tensor.data = data
                if saved.is_leaf and may_change("requires_grad"):
                    (tensor if now.is_leaf else tensor.detach_()).requires_grad_(saved.requires_grad)
                if saved.is_leaf and may_change("grad"):
                    tensor.grad = grad


def _empty(tensor: Any) -> Callable[[Any], None]:
    return functools.partial(lambda data, _: setattr(tensor, "data", data), tensor.data)


def _counts(change: Change) -> bool:
    """Not an equal copy, a TensorDict's scratch, or what Python and imports add to classes and modules."""
    before, after = change.before, change.after
    if change.key in scratch_of(change.holder) or (type(before) is type(after) in ATOMS and before == after):
        return False
    is_special = isinstance(change.key, str) and change.key.startswith("__") and change.key.endswith("__")
    return not (change.is_global and (is_special or isinstance(after, types.ModuleType)))
