"""A snapshot of the Python objects that a model can reach: it says what a run changed, and puts it back."""

import collections
import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from fx_passes._live.places import ATOMS, ATTRIBUTE, ITEM, MISSING, TARGET, child, put
from fx_passes._sandbox.code.sites import is_users_module
from fx_passes._sandbox.state.entries import WHOLE, Change, Entry, Glance, Way, by_value, reassign, refill
from fx_passes._sandbox.state.objects import (
    Items,
    attributes_of,
    behind,
    is_record,
    is_traced,
    is_tracers_own,
    items_of,
    same_items,
    scratch_of,
    set_attribute,
    users_classes,
)
from fx_passes._sandbox.state.structures import ORDINARY
from fx_passes._torch_private.modules import HOOK_TABLES, MEMBER_TABLES
from fx_passes._torch_private.shared_module import SharesState

__all__ = ["WHOLE", "Change", "Snapshot"]

_DICTS: tuple[type[object], ...] = (dict, collections.OrderedDict, types.MappingProxyType)
_TABLES: frozenset[str] = frozenset({*MEMBER_TABLES, *HOOK_TABLES})


class _TensorState(NamedTuple):
    memory: tuple[int, torch.Size, tuple[int, ...], torch.dtype] | None
    requires_grad: bool
    is_leaf: bool
    grad: int | None


def _tensor_state(tensor: Tensor) -> _TensorState:
    is_plain = type(tensor) in ORDINARY and tensor.layout is torch.strided and not tensor.is_nested
    memory = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if is_plain else None
    is_leaf = tensor.is_leaf
    return _TensorState(memory, tensor.requires_grad, is_leaf, id(tensor.grad) if is_leaf else None)


_SavedTensor = tuple[Tensor, Tensor, Tensor | None, _TensorState]  # with its data and its gradient


def _saved(tensor: Tensor) -> _SavedTensor:
    return tensor, tensor.detach(), tensor.grad if tensor.is_leaf else None, _tensor_state(tensor)


class Snapshot:
    """Everything that can be reached from `roots`, through attributes, containers, closures and classes."""

    def __init__(self, roots: Iterable[tuple[str, object]], is_leaf: Callable[[nn.Module], bool]) -> None:
        self.seen: dict[int, object] = {}  # all that was reached, by id
        self.owns_gradients: Callable[[], bool] = lambda: True
        self._is_leaf = is_leaf
        self.entries: list[Entry] = []
        self._trunk: Snapshot | None = None  # of a branch, which keeps it alive
        self._inherited = 0  # how many entries are the trunk's
        self._glance = Glance()  # at the entries that are plain dicts
        self._others: list[Entry] = []
        self._empty: list[tuple[Way, Items | set[object]]] = []  # the modules' tables of hooks
        self._classes: list[tuple[object, type[object]]] = []  # a lazy module or tensor changes its own
        self._tensors: list[_SavedTensor] = []
        self._carried: list[tuple[Items, Items]] = []  # the attributes of tensors
        self._named: set[tuple[int, str]] = set()
        # What the model itself can reach is its own, even if a leaf or a hook reaches it too.
        self._queue: collections.deque[tuple[Way, object]] = collections.deque()
        self._later: collections.deque[tuple[Way, object]] = collections.deque()
        self.include(roots)

    def include(self, roots: Iterable[tuple[str, object]], is_global: bool = False) -> None:
        for label, value in roots:
            self._follow(Way(label, None, is_global), {None: value})
        while self._queue or self._later:
            way, value = (self._queue or self._later).popleft()
            if id(value) not in self.seen:
                self.seen[id(value)] = value
                self._visit(way, value)

    def has_changed_attributes_of_tensors(self) -> bool:
        return not all(same_items(now, saved) for now, saved in self._carried)

    def include_globals(self, namespace: dict[str, object], names: Collection[str]) -> None:
        """Adds the globals of these names, and the attributes so named of the user's modules among them."""
        new: list[str] = [name for name in names if (id(namespace), name) not in self._named]
        self._named.update((id(namespace), name) for name in new)

        def read() -> dict[str, object]:
            return {name: namespace[name] for name in new if name in namespace}

        if new:
            self._track_keys(Way("", None, True), namespace, ITEM, read)
            self.include(())
        for module in filter(is_users_module, map(namespace.get, names)):
            if any((id(vars(module)), name) not in self._named for name in names):
                self.include_globals(vars(module), names)

    def _follow(self, way: Way, children: Items, entry: Entry | None = None) -> None:
        queue = self._queue if way.owner is None else self._later
        for key, part in children.items():
            if type(part) not in ATOMS and id(part) not in self.seen and not is_traced(part):
                queue.append((way if entry is None else Way(entry.label(key), *way[1:]), part))

    def _add(self, entry: Entry, table: object = None) -> None:
        """`table` is what the entry reads, if that stays one object."""
        self.entries.append(entry)
        if type(table) in _DICTS:
            self._glance.add(cast(Items, table), entry.saved)
        else:
            self._others.append(entry)

    def _track(self, entry: Entry, table: object = None) -> None:
        self._add(entry, table)
        if entry.saved:
            self._follow(entry.way, entry.saved, entry)

    def _track_keys(
        self, way: Way, holder: object, how: str, read: Callable[[], Items], table: object = None
    ) -> None:
        write = functools.partial(reassign, holder, how, read)
        self._track(Entry(way, holder, how, read, write, read()), table)

    def _track_whole(
        self, way: Way, holder: object, get: Callable[[], object], assign: Callable[..., object]
    ) -> None:
        self._add(Entry(way, holder, WHOLE, lambda: {0: get()}, lambda saved: assign(saved[0]), {0: get()}))

    def _visit(self, way: Way, value: object) -> None:
        if type(value) in weakref.ProxyTypes or behind(value) is not MISSING:
            self._follow(way, {None: behind(value)})
        elif isinstance(value, Tensor):
            self._visit_tensor(value)
            self._follow(way, vars(value))
        elif isinstance(value, nn.Module):
            is_owner = way.owner is None and self._is_leaf(value)
            self._visit_module(way._replace(owner=value) if is_owner else way, value)
        elif isinstance(value, type):
            for kind in users_classes(value):
                if kind is value:
                    own = vars(kind)
                    self._track_keys(Way(kind.__name__, way.owner, True), kind, ATTRIBUTE, own.copy, own)
                self._follow(way, {None: kind})
        elif isinstance(value, types.FunctionType):
            if not hasattr(value, "is_hook"):  # which the tracer has put on a class, and which leads to it
                self._visit_function(way, value)
        elif isinstance(value, (types.MethodType, staticmethod, classmethod, property, functools.partial)):
            parts = ("__self__", "__func__", "fget", "func", "args", "keywords")
            self._follow(way, {name: getattr(value, name, None) for name in parts})
        elif type(value) is types.CellType:
            self._track_keys(way, value, TARGET, lambda: {None: child(value, TARGET, None)})
        elif access := by_value(value):
            self._track_whole(way, value, *access)
        else:
            self._visit_structure(way, value)

    def _visit_structure(self, way: Way, value: object) -> None:
        if is_tracers_own(value):
            return
        if isinstance(value, (dict, list, set, collections.deque)):
            read = functools.partial(items_of, value)
            self._track(Entry(way, value, ITEM, read, functools.partial(refill, value), read()), value)
        elif isinstance(value, (tuple, frozenset)):
            self._follow(way, dict(enumerate(value)))
        if is_record(value):
            self._track_keys(way, value, ATTRIBUTE, functools.partial(attributes_of, value))
            self._follow(way, {None: type(value)})

    def _visit_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            self._classes.append((tensor, type(tensor)))
            empty = functools.partial(setattr, tensor, "data", tensor.data)
            self._track_whole(Way("a lazy tensor"), tensor, lambda: tensor.data.shape, lambda _: empty())
            return
        self._carried.append((tensor.__dict__, dict(tensor.__dict__)))
        with contextlib.suppress(RuntimeError):  # one that a vmap has left behind allows nothing
            self._tensors.append(_saved(tensor))

    def _visit_function(self, way: Way, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._follow(way._replace(label=name), {None: cell})
        self._follow(way, {0: function.__defaults__, 1: function.__kwdefaults__})
        if vars(function):
            self._track_keys(way, function, ATTRIBUTE, vars(function).copy)
        if way.owner is not None and not way.is_global:  # a hook often keeps what it sees in a global
            for name in function.__code__.co_names:
                if isinstance(value := function.__globals__.get(name), (dict, list)):
                    self._follow(way._replace(label=name), {None: value})

    def _visit_module(self, way: Way, module: nn.Module) -> None:
        if isinstance(module, SharesState) and module._followed_model is not None:  # whose tables these are
            self._follow(way, {None: module._followed_model})
            return
        attributes = vars(module)
        self._classes.append((module, type(module)))
        for name, table in attributes.items():
            if name in _TABLES and isinstance(table, (dict, set)):
                self.seen[id(table)] = table
                if not table and name not in MEMBER_TABLES:
                    self._empty.append((way, table))
                    continue
                read = table.copy if type(table) is dict else functools.partial(items_of, table)
                entry = Entry(way, module, ATTRIBUTE, read, functools.partial(refill, table), read())
                if name in MEMBER_TABLES:
                    self._track(entry, table)
                    continue
                hooks = way._replace(label=f"the hooks of {way.label}")
                self._add(entry._replace(way=hooks, holder=table, how=TARGET), table)
                for hook in entry.saved.values():
                    self._follow(Way(f"a hook of {way.label}", way.owner or hook), {None: hook})
        write = functools.partial(refill, attributes)
        self._track(Entry(way, module, ATTRIBUTE, attributes.copy, write, dict(attributes)), attributes)
        self._follow(way, {None: type(module)})

    def _differences(self) -> Iterator[tuple[Entry, list[Change]]]:
        for entry in self._others if self._glance.is_intact() else self.entries:
            if (changes := entry.changes(entry.saved, entry.read())) is not None:
                yield entry, changes

    @contextlib.contextmanager
    def lent(self, changes: list[Change]) -> Iterator[None]:
        """Hides the stand-ins from other threads. What those change is accepted, and added to `changes`."""
        readings = [(entry, entry.read()) for entry in self.entries[self._inherited :]]
        lifted = [
            (entry, key, value)
            for entry, old in readings
            for key, value in old.items()
            if is_traced(value) and child(entry.holder, entry.how, key) is value
        ]
        for entry, key, value in lifted:
            put(entry.holder, entry.how, key, value.value)
        readings = [(entry, entry.read()) for entry, _ in readings] if lifted else readings
        tensors = [_tensor_state(tensor) for tensor, *_ in self._tensors]
        carried = [dict(attributes) for attributes, _ in self._carried]
        empty = {id(table) for _, table in self._empty if not table}
        kinds = [type(value) for value, _ in self._classes]
        yield
        for entry, old in readings:
            changes += entry.merge(old, entry.read())
        for entry, key, value in lifted:
            if child(entry.holder, entry.how, key) is value.value:
                put(entry.holder, entry.how, key, value)
        for index, state in enumerate(tensors):
            if _tensor_state(tensor := self._tensors[index][0]) != state:
                self._tensors[index] = _saved(tensor)
        for (attributes, saved), old in zip(self._carried, carried, strict=False):
            if not same_items(attributes, old):
                refill(saved, attributes)
        self._empty = [(way, table) for way, table in self._empty if not (table and id(table) in empty)]
        for index, kind in enumerate(kinds):
            if type(held := self._classes[index][0]) is not kind:
                self._classes[index] = held, type(held)

    def accept(self, is_accepted: Callable[[Change], bool]) -> list[Change]:
        """Makes some changes part of the snapshot, so that they are neither reported nor undone."""
        accepted = []
        for entry, changes in list(self._differences()):
            for change in filter(is_accepted, changes):
                accepted.append(change)
                entry.accept(change)
        return accepted

    def changes(self) -> list[Change]:
        found = [
            change
            for entry, changes in self._differences()
            for change in [*changes, *entry.reordering()]
            if _counts(change)
        ]
        return found + [
            Change(f"the hooks of {way.label}", table, TARGET, None, MISSING, table, way.owner)
            for way, table in self._empty
            if table
        ]

    def is_current(self) -> bool:
        """Whether a new snapshot would hold the same objects. It does not look into tensors."""
        return not (
            any(self._differences())
            or any(table for _, table in self._empty)
            or any(type(value) is not kind for value, kind in self._classes)
            or self.has_changed_attributes_of_tensors()
        )

    def branch(self) -> "Snapshot":
        """One that can include more. It shares the entries so far, which this one must go on lending."""
        other = Snapshot((), self._is_leaf)
        other.seen, other._named = dict(self.seen), set(self._named)
        other._empty, other._classes, other._tensors = [*self._empty], [*self._classes], [*self._tensors]
        other.entries, other._others, other._carried = [*self.entries], [*self._others], [*self._carried]
        other._glance, other._trunk, other._inherited = self._glance.copy(), self, len(self.entries)
        return other

    def forget(self) -> None:
        """Lets go of all that it holds."""
        vars(self).update(vars(Snapshot((), self._is_leaf)))

    def drop_scratch(self) -> None:
        """Empties the caches of the TensorDicts."""
        for entry in self._others:
            for name in scratch_of(entry.holder):
                if entry.saved.get(name) is not None:
                    set_attribute(entry.holder, name, None)

    def has_changed(self, label: str) -> bool:
        return any(change.label == label for change in self.changes())

    def changed_tensors(self) -> bool:
        """Whether a tensor has other memory or another place in autograd."""
        return any(_tensor_state(tensor) != state for tensor, _, _, state in self._tensors)

    def restore(self) -> None:
        for entry, _ in list(self._differences()):
            entry.write(entry.saved)
        for _, table in self._empty:
            if table:
                table.clear()
        for attributes, before in self._carried:
            if (attributes or before) and not same_items(attributes, before):
                refill(attributes, before)
        for value, kind in self._classes:
            if type(value) is not kind:
                value.__class__ = kind
        for tensor, data, grad, saved in self._tensors:
            if (now := _tensor_state(tensor)) != saved:
                if now.memory != saved.memory:
                    tensor.data = data
                if saved.is_leaf:
                    (tensor if now.is_leaf else tensor.detach_()).requires_grad_(saved.requires_grad)
                if saved.is_leaf and now.grad != saved.grad and self.owns_gradients():
                    tensor.grad = grad


def _counts(change: Change) -> bool:
    """An equal copy is no change. Nor is a TensorDict's scratch, or what Python and imports add."""
    before, after = change.before, change.after
    if change.key in scratch_of(change.holder) or (type(before) is type(after) in ATOMS and before == after):
        return False
    is_special = isinstance(change.key, str) and change.key.startswith("__") and change.key.endswith("__")
    return not (change.is_global and (is_special or isinstance(after, types.ModuleType)))
