"""A snapshot of the Python objects that a model holds: it says what a run changed, and puts it back."""

import collections
import contextlib
import functools
import itertools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from fx_passes._torch_private import HOOK_TABLES, MEMBER_TABLES
from fx_passes._tracer.scalars import is_traced

_ATOMS: frozenset[object] = frozenset(
    {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
)
_PLAIN_LIBRARY_TYPES = ("types", "argparse", "collections", "__main__")
MISSING: Any = object()


def attributes_of(value: object) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots."""
    found = dict(getattr(value, "__dict__", ()))
    for slot in _slots(cast(Any, type(value))):
        try:
            found[slot.__name__] = slot.__get__(value)
        except AttributeError:
            continue
    return found


@functools.lru_cache(maxsize=256)
def _slots(kind: Any) -> list[types.MemberDescriptorType]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def set_attribute(value: object, name: str, attribute: Any) -> None:
    """Sets or, given MISSING, deletes an attribute without running the class's own code."""
    if isinstance(getattr(type(value), name, None), types.MemberDescriptorType):
        object.__delattr__(value, name) if attribute is MISSING else object.__setattr__(
            value, name, attribute
        )
    elif attribute is MISSING:
        del vars(value)[name]
    else:
        vars(value)[name] = attribute


def scratch_of(value: object) -> tuple[str, ...]:
    """The attributes that a TensorDict may lose at any time. Its cache can hold what a vmap left behind."""
    return ("_cache", "_last_op") if type(value).__module__.startswith("tensordict.") else ()


def is_record(value: object) -> bool:
    """Whether an object is its attributes, unlike a class, a function, a lock or a logger."""
    kind: Any = type(value)
    package = kind.__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package not in _PLAIN_LIBRARY_TYPES:
        return False
    return not isinstance(value, (type, types.ModuleType)) and (
        hasattr(value, "__dict__") or bool(_slots(kind))
    )


class Change(NamedTuple):
    label: str  # such as "self.block.steps"
    holder: Any  # the module, container or object that changed
    key: Any
    before: Any
    after: Any
    keeper: Any  # the leaf or hook whose own business this state is; None if it is the model's

    def involves(self, kind: type[Any]) -> bool:
        return isinstance(self.before, kind) or isinstance(self.after, kind)

    def is_assignment_of(self, kind: type[Any]) -> bool:
        """Whether only values of this type and None come and go."""
        values = [value for value in (self.before, self.after) if value is not None and value is not MISSING]
        return self.after is not MISSING and bool(values) and all(isinstance(value, kind) for value in values)

    def is_lasting(self) -> bool:
        """Whether the model now holds something else, and not just other tensors or an equal copy."""
        return self.keeper is None and not alike(self.before, self.after)


class _Entry(NamedTuple):
    label: str
    holder: Any
    keeper: Any
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], None]
    saved: dict[Any, Any]


def same_items(ours: dict[Any, Any], theirs: dict[Any, Any]) -> bool:
    if len(ours) != len(theirs):
        return False
    return not ours or (all(map(operator.is_, ours.values(), theirs.values())) and [*ours] == [*theirs])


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


def _reset_attributes(value: object, saved: dict[str, Any]) -> None:
    for name in attributes_of(value).keys() | saved.keys():
        set_attribute(value, name, saved.get(name, MISSING))


class _Opaque(NamedTuple):
    """State that is compared by value: a random generator's, or the contents of an array."""

    label: str
    holder: Any
    keeper: Any
    read: Callable[[], Any]
    write: Callable[[Any], object]
    saved: Any


def _opaque_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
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


def _tensor_state(tensor: Tensor) -> tuple[Any, ...]:
    is_plain = (
        type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    )
    place = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype) if is_plain else None
    return place, tensor.requires_grad, tensor.is_leaf, id(tensor.grad) if tensor.is_leaf else None


class Snapshot:
    """Everything that can be reached from `roots`, through attributes, containers and closures."""

    def __init__(self, roots: Iterable[tuple[str, Any]], is_leaf: Callable[[nn.Module], bool]) -> None:
        self.seen: dict[int, Any] = {}
        self._is_leaf = is_leaf
        self._entries: list[_Entry] = []
        self._empty: list[tuple[str, Any, Any]] = []  # most are a module's tables of hooks
        self._opaque: list[_Opaque] = []
        self._tensors: list[tuple[Tensor, Tensor, Tensor | None, tuple[Any, ...]]] = []
        # What the model itself can reach is its own, even if a leaf or a hook reaches it too.
        self._queue: collections.deque[tuple[str, Any, Any]] = collections.deque()
        self._later: collections.deque[tuple[str, Any, Any]] = collections.deque()
        self.include(roots)

    def include(self, roots: Iterable[tuple[str, Any]]) -> None:
        self._queue += [(label, value, None) for label, value in roots]
        while self._queue or self._later:
            label, value, keeper = (self._queue or self._later).popleft()
            if id(value) not in self.seen:
                self.seen[id(value)] = value
                self._visit(label, value, keeper)

    def _follow(self, label: str, form: str, children: dict[Any, Any], keeper: Any) -> None:
        queue = self._queue if keeper is None else self._later
        for key, child in children.items():
            if type(child) not in _ATOMS and not is_traced(child):
                queue.append((label + form.format(key if type(key) in _ATOMS else ...), child, keeper))

    def _track(self, entry: _Entry, form: str) -> None:
        self._entries.append(entry)
        self._follow(entry.label, form, entry.saved, entry.keeper)

    def _visit(self, label: str, value: Any, keeper: Any) -> None:
        if isinstance(value, Tensor):
            with contextlib.suppress(RuntimeError):  # one that a vmap has left behind allows nothing
                grad = value.grad if value.is_leaf else None
                self._tensors.append((value, value.detach(), grad, _tensor_state(value)))
            return
        if isinstance(value, nn.Module):
            self._visit_module(label, value, value if keeper is None and self._is_leaf(value) else keeper)
            return
        if isinstance(value, (dict, list, set, collections.deque)):
            read = functools.partial(items_of, value)
            self._track(
                _Entry(label, value, keeper, read, functools.partial(_refill, value), read()), "[{!r}]"
            )
        elif isinstance(value, (tuple, frozenset)):
            self._follow(label, "[{}]", dict(enumerate(value)), keeper)
        elif isinstance(value, types.MethodType):
            self._follow(label, ".{}", {"__self__": value.__self__}, keeper)
        elif isinstance(value, functools.partial):
            self._follow(
                label, ".{}", {"func": value.func, "args": value.args, "keywords": value.keywords}, keeper
            )
        elif isinstance(value, types.FunctionType):
            cells = dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True))
            read, write = functools.partial(_read_cells, cells), functools.partial(_write_cells, cells)
            self._track(_Entry("", value, keeper, read, write, read()), "{}")
            if keeper is not None:  # a hook often keeps what it sees in a global
                named = {name: value.__globals__.get(name) for name in value.__code__.co_names}
                self._follow(
                    "", "{}", {k: v for k, v in named.items() if isinstance(v, (dict, list))}, keeper
                )
            return
        elif access := _opaque_access(value):
            self._opaque.append(_Opaque(label, value, keeper, *access, access[0]()))
            return
        if is_record(value) and not isinstance(value, types.MethodType):
            read, write = functools.partial(attributes_of, value), functools.partial(_reset_attributes, value)
            self._track(_Entry(label, value, keeper, read, write, read()), ".{}")

    def _visit_module(self, label: str, module: nn.Module, keeper: Any) -> None:
        attributes = vars(module)
        for name, table in attributes.items():
            if isinstance(table, (dict, set)) and (name in MEMBER_TABLES or name in HOOK_TABLES):
                self.seen[id(table)] = table
                if not table and name not in MEMBER_TABLES:
                    self._empty.append((label, table, keeper))
                    continue
                read = table.copy if type(table) is dict else functools.partial(items_of, table)
                entry = _Entry(label, module, keeper, read, functools.partial(_refill, table), read())
                if name in MEMBER_TABLES:
                    self._track(entry, ".{}")
                else:
                    self._entries.append(entry._replace(label=f"the hooks of {label}", holder=table))
                    self._later += [
                        (f"a hook of {label}", hook, keeper or hook) for hook in entry.saved.values()
                    ]
        saved = dict(attributes)
        self._entries.append(
            _Entry(label, module, keeper, attributes.copy, functools.partial(_refill, attributes), saved)
        )
        self._follow(label, ".{}", {k: v for k, v in saved.items() if id(v) not in self.seen}, keeper)

    def _changed_entries(self) -> Iterator[tuple[_Entry, dict[Any, Any]]]:
        for entry in self._entries:
            now = entry.read()
            if not same_items(now, entry.saved):
                yield entry, now

    def changes(self) -> list[Change]:
        found = []
        for entry, now in self._changed_entries():
            is_sequence = isinstance(entry.holder, (list, set, collections.deque))
            form = "" if is_sequence else "[{!r}]" if isinstance(entry.holder, dict) else ".{}"
            for key in {**entry.saved, **now}:
                before, after = entry.saved.get(key, MISSING), now.get(key, MISSING)
                if key in scratch_of(entry.holder):
                    continue
                if before is not after and not (type(before) is type(after) in _ATOMS and before == after):
                    label = (entry.label + form.format(key)).lstrip(".")
                    found.append(Change(label, entry.holder, key, before, after, entry.keeper))
        for label, table, keeper in self._empty:
            if table:
                found.append(Change(f"the hooks of {label}", table, None, MISSING, table, keeper))
        for state in self._opaque:
            if not alike(state.saved, now := state.read()):
                found.append(Change(state.label, state.holder, None, state.saved, now, state.keeper))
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
        for entry, _ in list(self._changed_entries()):
            entry.write(entry.saved)
        for _, table, _ in self._empty:
            if table:
                table.clear()
        for state in self._opaque:
            if not alike(state.saved, state.read()):
                state.write(state.saved)
        for tensor, data, grad, saved in self._tensors:
            if (now := _tensor_state(tensor)) != saved:
                if now[0] != saved[0]:
                    tensor.data = data
                if saved[2]:  # it was a leaf
                    (tensor if now[2] else tensor.detach_()).requires_grad_(saved[1]).grad = grad


def items_of(container: Any) -> dict[Any, Any]:
    if isinstance(container, dict):
        return dict(
            (collections.OrderedDict if isinstance(container, collections.OrderedDict) else dict).items(
                container
            )
        )
    return dict(enumerate(container))


def _read_cells(cells: dict[str, types.CellType]) -> dict[str, Any]:
    return {name: cell.cell_contents for name, cell in cells.items() if cell != types.CellType()}


def _write_cells(cells: dict[str, types.CellType], saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        cells[name].cell_contents = value


def alike(before: Any, after: Any, depth: int = 12) -> bool:
    """Whether two pieces of state are the same but for the tensors in them."""
    before, after = (value.value if is_traced(value) else value for value in (before, after))
    if before is after or not depth or (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return True
    if type(before) is not type(after):
        return False
    if isinstance(before, dict):
        return list(before) == list(after) and alike(list(before.values()), list(after.values()), depth)
    if isinstance(before, (list, tuple, collections.deque)):
        return len(before) == len(after) and all(
            alike(*pair, depth - 1) for pair in zip(before, after, strict=True)
        )
    if type(before).__module__ == "numpy":
        return bool(before.shape == after.shape and before.tobytes() == after.tobytes())
    if type(before) in _ATOMS or isinstance(before, (set, frozenset)):
        return bool(before == after or (before != before and after != after))
    return not is_record(before) or alike(attributes_of(before), attributes_of(after), depth - 1)
