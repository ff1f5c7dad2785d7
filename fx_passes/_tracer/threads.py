"""Other threads: what they do during a trace is theirs to keep, and what they do for the model is refused."""

import collections
import dis
import functools
import threading
import types
from collections.abc import Callable
from types import CodeType

from torch import nn

from fx_passes._live.places import ATTRIBUTE, ITEM, TARGET
from fx_passes._tracer import bytecode
from fx_passes._tracer.sites import is_python_or_torch
from fx_passes._tracer.state import WHOLE, Change, Snapshot, every_aspect
from fx_passes._tracer.usage import Usage, names_in

_SETS_ANY_NAME: frozenset[str] = frozenset(
    {"setattr", "delattr", "__setattr__", "__dict__", "vars", "globals"}
)
_START: object = vars(threading.Thread)["start"].__code__
_READERS: frozenset[str] = frozenset({"get", "keys", "values", "items", "copy", "index", "count"})
_CHANGES_ITEMS: frozenset[str] = frozenset(
    name for kind in (list, dict, set, collections.deque) for name in dir(kind) if not name.startswith("_")
) - _READERS | {"__setitem__", "setitem", "shuffle", "heappush", "heappop", "insort"}
_CHANGES_TENSORS: dict[str, set[str]] = {
    "memory": {"data", "set_", "resize_", "_apply"},
    "requires_grad": {"requires_grad", "requires_grad_", "detach_"},
    "grad": {"grad", "backward"},
}


class OtherThreads:
    """A snapshot cannot see who made a change. It is another thread's if this one's code cannot have."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self.assignments: set[tuple[int, str]] = set()  # those that they have made on modules
        self.changes: list[Change] = []
        self.has_written_tensors = False  # this one

    def may_run(self) -> bool:
        return threading.active_count() > 1 or _START in self._usage.executed

    def settle(self, snapshot: Snapshot) -> Callable[[str], bool]:
        """See `Snapshot.settle`."""
        if not self._usage.executed or not self.may_run():
            return every_aspect
        evidence: _Evidence = _Evidence(self._usage, snapshot)

        def is_theirs(change: Change) -> bool:
            if isinstance(change.holder, nn.Module):
                return (id(change.holder), change.key) in self.assignments
            return not evidence.explains(change)

        self.changes += snapshot.accept(is_theirs)
        return every_aspect if self.has_written_tensors else evidence.may_change


class _Evidence:
    """What this thread's code can do, worked out only once something has changed."""

    def __init__(self, usage: Usage, snapshot: Snapshot) -> None:
        self._usage = usage
        self._snapshot = snapshot

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        return frozenset().union(*map(names_in, self._usage.others_code()))

    @functools.cached_property
    def _code(self) -> list[CodeType]:
        return [code for code in self._usage.others_code() if not is_python_or_torch(code.co_filename)]

    @functools.cached_property
    def _own_names(self) -> frozenset[str]:
        return frozenset().union(*map(names_in, self._code))

    @functools.cached_property
    def _stores(self) -> list[dis.Instruction]:
        instructions = (each for code in self._code for each in bytecode.instructions(code))
        return [each for each in instructions if bytecode.may_store(each)]

    @functools.cached_property
    def _reachable(self) -> set[int]:
        is_dynamic: bool = not self._own_names.isdisjoint({"getattr", "vars", "__dict__"})

        def leads_on(parent: object, name: str | None) -> bool:
            if isinstance(parent, types.FunctionType):
                return parent.__code__ in self._usage.executed
            return name is None or is_dynamic or name in self._names

        return self._snapshot.reachable(leads_on)

    def explains(self, change: Change) -> bool:
        if id(change.holder) not in self._reachable:
            return False
        if (
            change.how == WHOLE
            or change.keeper is not None
            or type(change.holder).__module__.startswith("torch")
        ):
            return True
        is_cell = isinstance(change.holder, types.CellType)
        is_global = change.how == ITEM and change.label == change.key
        if change.how == ATTRIBUTE or is_global or is_cell:
            name = change.label if is_cell else change.key
            is_stored = any(each.argval == name and "FAST" not in each.opname for each in self._stores)
            return is_stored or not self._own_names.isdisjoint(_SETS_ANY_NAME)
        if change.how == TARGET or not self._own_names.isdisjoint(_CHANGES_ITEMS):
            return True
        return any(not isinstance(each.argval, str) for each in self._stores)

    def may_change(self, aspect: str) -> bool:
        return not self._names.isdisjoint(_CHANGES_TENSORS[aspect])
