"""Makes the objects that a recorded run comes to report the attributes that it reads and sets."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Protocol, cast

from torch import Tensor, nn

from fx_passes._live import facts
from fx_passes._live.places import ATTRIBUTE, ITEM, MISSING, STORAGE, Place, child, is_plain, put
from fx_passes._sandbox.code import bytecode
from fx_passes._sandbox.code.sites import is_only_shown, is_users
from fx_passes._sandbox.code.usage import ANY_USE, Use, use_of_attribute
from fx_passes._sandbox.runs import thread
from fx_passes._sandbox.state.objects import class_attribute, has_dict, own_attribute, own_dict, scratch_of
from fx_passes._sandbox.state.structures import READS_ALL, mapped
from fx_passes._sandbox.state.undo_log import CallEffects
from fx_passes._torch_private.modules import HOOK_TABLES, MEMBER_TABLES, MODULE_MACHINERY
from fx_passes._tracer.following.reads import Reads
from fx_passes._tracer.following.tensor_attributes import TORCHS_NAMES
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.known import Known
from fx_passes._tracer.values.steps import Role
from fx_passes._tracer.values.structures import InputUnpacker

_UNREPORTED: frozenset[str] = frozenset({"training", "__weakref__", *HOOK_TABLES, *MODULE_MACHINERY})
# These look into `__dict__` only to do what we see anyway.
_RELAYS: tuple[dict[str, object], ...] = (vars(sys.modules[nn.Module.__module__]), vars(functools))
# These read a module only in order to assign to it.
_ASSIGNERS: frozenset[int] = frozenset(
    id(getattr(nn.Module, name).__code__)
    for name in ("__setattr__", "__delattr__", "register_parameter", "register_buffer")
)
# It copies a layer's name and doc onto a wrapper, as in `vmap(layer)`, and the result depends on neither.
_WRAPPING: types.CodeType = cast(types.FunctionType, functools.update_wrapper).__code__
_READ = "__getattribute__"
_ACCESSES: tuple[str, ...] = (_READ, "__setattr__", "__delattr__")
_COMPARISONS: tuple[str, ...] = ("__hash__", "__eq__")  # which for a module go by identity
_Method = Callable[..., object]


class Listener(Protocol):
    def read_attribute(
        self, holder: object, name: str, read: Callable[[object, str], object], frame: types.FrameType
    ) -> object:
        """What the model gets. `read` is the class's own way."""

    def wrote_attribute(self, holder: object, name: str) -> None:
        """The attribute has been set or deleted."""

    def compared(self, *operands: object) -> None:
        """The model has hashed one module, or compared two."""


class Hooks:
    """The attribute hooks of one run. On any other thread, they pass straight through."""

    def __init__(self, run: Recorder, listener: Listener) -> None:
        self._undo: list[tuple[type[object], str, object]] = []
        self._run = run
        self._listener = listener
        self._classes: set[type[object]] = set()

    def watch(self, kind: type[object]) -> None:
        """Patches the class itself: a patch of `nn.Module` has Python update each of its many subclasses."""
        if kind in self._classes:
            return
        self._classes.add(kind)
        is_module, is_tensor = issubclass(kind, nn.Module), issubclass(kind, Tensor)
        for name in _ACCESSES + _COMPARISONS * is_module:
            if is_module and name in self._run.info.usage.names:  # as in `super().__setattr__(...)`
                self._patch(nn.Module, name)
            is_tensors = is_tensor and getattr(kind, name) is getattr(Tensor, name)
            if name in _ACCESSES or getattr(kind, name) is getattr(object, name):
                self._patch(Tensor if is_tensors else kind, name)

    def _patch(self, owner: type[object], name: str) -> None:
        own, before = getattr(owner, name), vars(owner).get(name, MISSING)
        if hasattr(own, "is_hook"):
            return

        def inherited(holder: Any, *args: object) -> object:
            """A subclass may have other bases between this class and the one that has the method."""
            return getattr(super(owner, holder), name)(*args)

        make = self._comparer if name in _COMPARISONS else self._reader if name == _READ else self._writer
        hook = make(owner, own, inherited if before is MISSING and owner not in (Tensor, nn.Module) else own)
        vars(hook)["is_hook"] = True
        put(owner, ATTRIBUTE, name, hook)
        self._undo.append((owner, name, before))

    def remove(self) -> None:
        while self._undo:
            owner, name, before = self._undo.pop()
            put(owner, ATTRIBUTE, name, before)

    def _reader(self, owner: type[object], own: _Method, for_heirs: _Method) -> _Method:
        run: Recorder = self._run
        listener: Listener = self._listener
        unreported: frozenset[str] = TORCHS_NAMES if issubclass(owner, Tensor) else _UNREPORTED

        def __getattribute__(holder: object, name: str) -> object:
            read = own if type(holder) is owner else for_heirs
            if name in unreported or (run.paused and not run.runs_users_code) or thread.run is not run:
                return read(holder, name)
            frame = asker = sys._getframe(1)
            while asker.f_code.co_name == "__instancecheck__" and asker.f_back is not None:
                asker = asker.f_back
            if asker.f_globals.get("__name__", "").startswith("fx_passes.") or id(frame.f_code) in _ASSIGNERS:
                return read(holder, name)
            return listener.read_attribute(holder, name, read, frame)

        return __getattribute__

    def _writer(self, owner: type[object], own: _Method, for_heirs: _Method) -> _Method:
        run: Recorder = self._run
        listener: Listener = self._listener
        unreported: frozenset[str] = TORCHS_NAMES if issubclass(owner, Tensor) else _UNREPORTED

        def __setattr__(holder: object, name: str, *value: object) -> None:
            (own if type(holder) is owner else for_heirs)(holder, name, *value)
            is_models = name not in unreported and not run.paused and thread.run is run
            if is_models and not _is_computed(class_attribute(holder, name)):
                listener.wrote_attribute(holder, name)

        return __setattr__

    def _comparer(self, owner: type[object], own: _Method, for_heirs: _Method) -> _Method:
        run: Recorder = self._run
        listener: Listener = self._listener

        def compare(holder: object, *others: object) -> object:
            if not run.paused and thread.run is run and is_users(sys._getframe(1).f_code.co_filename):
                listener.compared(holder, *others)
            return (own if type(holder) is owner else for_heirs)(holder, *others)

        return compare


def _is_computed(attribute: object) -> bool:
    """Whether a class attribute is a property or the like, whose own code reads and sets what counts."""
    return (
        attribute is not MISSING
        and hasattr(type(attribute), "__set__")
        and not isinstance(attribute, STORAGE)
    )


def _end_of_chain(value: object, use: Use, frame: types.FrameType) -> tuple[object, int]:
    """What the frame goes on to take out of plain containers, and the offset at which it will have that."""
    offset = frame.f_lasti
    for how, key in use.steps:
        if type(value) not in (dict, list, types.SimpleNamespace):
            break
        taker = bytecode.consumer(frame.f_code, offset)
        if taker is None or not taker.name.startswith(("LOAD_ATTR", "BINARY_")):
            break
        value, offset = child(value, how, key), taker.offsets.start
    return value, offset


class StateAttributes:
    """Follows what a run reads from the objects of the model."""

    def __init__(self, known: Known, reads: Reads) -> None:
        self._known = known
        self._reads = reads

    def read(
        self,
        holder: object,
        place: Place,
        name: str,
        read: Callable[[object, str], object],
        frame: types.FrameType,
    ) -> object:
        kind = type(holder)
        if frame.f_code is _WRAPPING and name != "__dict__":
            return read(holder, name)
        if name in READS_ALL or (name in MEMBER_TABLES and issubclass(kind, nn.Module)):
            self._known.log.seen_from(frame, self._read_table, holder, place, name, frame)
            return read(holder, name)
        shared, own = class_attribute(holder, name), own_attribute(holder, name)
        if name == "__class__" or _is_computed(shared) or name in scratch_of(holder):
            if name != "__class__" or is_users(frame.f_code.co_filename):
                self._known.assume(place, facts.CLASS, holder)
            return read(holder, name)
        if own is MISSING and hasattr(type(shared), "__get__") and not isinstance(shared, STORAGE):
            self._known.log.seen_from(frame, self._read_method, holder, place, name, shared)
            return read(holder, name)
        try:
            is_member = own is not MISSING and shared is MISSING and name not in own_dict(holder)
            value = own if is_member else read(holder, name)
        except AttributeError:
            self._read_missing(holder, place, name)
            raise
        if own is not MISSING and self._is_in_table_read_whole(holder, name):
            return value  # it has been followed, or else the run has put it there
        if own is MISSING and value is shared:
            value = self._reads.original_of(value)  # an instance can come to have its own
        return self._known.log.seen_from(frame, self._followed, place.attribute(name), value, frame, name)

    def _followed(self, place: Place, value: object, frame: types.FrameType, name: str) -> object:
        known = self._known
        if known.is_assigned(place) or known.settled.get(place, value) is not value:
            return value
        if is_plain(value) and is_only_shown(frame):
            return value
        if (
            known.called
            and known.may_be_changed_by_a_leaf(place)
            and not callable(value)
            and not isinstance(value, nn.Parameter)
        ):
            holder = known.read(place._replace(steps=place.steps[:-1], label=place.label.rpartition(".")[0]))
            step = known.log.call(getattr, holder, name, role=Role.LOOKUP)
            return InputUnpacker(known.recorder, CallEffects()).adopt(
                mapped(value, lambda leaf: leaf, {}), step
            )
        if issubclass(type(value), (nn.Module, Tensor)) and not issubclass(type(value), (dict, list)):
            return self._reads.follow(place, value)  # whatever the frame does with it
        use = use_of_attribute(frame, name)
        end, offset = _end_of_chain(value, use, frame)
        before = known.arrays[id(end)].unexplained if id(end) in known.arrays else 0
        replacement = self._reads.follow(place, value, use)
        if id(end) in known.arrays and known.arrays[id(end)].unexplained > before:
            taker = bytecode.consumer(frame.f_code, offset)
            if (
                taker is not None
                and bytecode.running(frame) == "LOAD_ATTR"
                and not taker.name.startswith("LOAD")
            ):
                known.arrays[id(end)].on_its_way.append((frame, taker.offsets))
        return replacement

    def _is_in_table_read_whole(self, holder: object, name: str) -> bool:
        attributes = own_dict(holder)
        tables: list[Any] = [attributes]
        if issubclass(type(holder), nn.Module):
            tables += map(attributes.get, MEMBER_TABLES)
        return any(name in table for table in self._known.wholly_read_among(tables))

    def _read_method(self, holder: object, place: Place, name: str, method: object) -> None:
        known = self._known
        known.assume(place, facts.CLASS, holder)
        if has_dict(holder) and not name.startswith("__"):
            known.assume(place.member("__dict__", name), facts.IS, MISSING)
        code = getattr(class_attribute(holder, "__getattr__"), "__code__", None)
        if "__getattribute__" in getattr(getattr(method, "__code__", code), "co_names", ()):
            self._read_table(holder, place, "__dict__", None)  # it may go round the hook

    def _read_missing(self, holder: object, place: Place, name: str) -> None:
        known, kind = self._known, type(holder)
        if name.startswith("__") or place.attribute(name) in known.settled:
            return
        if not hasattr(kind, "__getattr__"):
            known.assume(place.attribute(name), facts.IS, MISSING)
            return
        known.assume(
            known.outside(kind, kind.__name__).attribute(name), facts.IS, getattr(kind, name, MISSING)
        )
        for table in ("__dict__", *(MEMBER_TABLES if isinstance(holder, nn.Module) else ())):
            if not known.is_wholly_read(getattr(holder, table, None)):
                known.assume(place.member(table, name), facts.IS, MISSING)
        if "__getattribute__" in getattr(
            getattr(class_attribute(holder, "__getattr__"), "__code__", None), "co_names", ()
        ):
            self._read_table(holder, place, "__dict__", None)

    def _read_table(self, holder: object, place: Place, name: str, frame: types.FrameType | None) -> None:
        if name == "__dict__" and frame is not None and any(frame.f_globals is relay for relay in _RELAYS):
            return
        table_name: str = name if name in MEMBER_TABLES else "__dict__"
        table: Any = getattr(holder, table_name, None)

        def entry(key: str) -> Place | None:
            if key in MEMBER_TABLES and isinstance(holder, nn.Module):
                self._read_table(holder, place, key, None)
                return None
            if key in _UNREPORTED or key in scratch_of(holder):
                return None
            is_attribute = key in table and "." not in key and class_attribute(holder, key) is MISSING
            return place.attribute(key) if is_attribute else place.member(table_name, key)

        if table_name == MEMBER_TABLES[2] and not place.steps:  # the traced module has this very table
            self._known.assume(
                place.attribute(table_name)._replace(label="the table of layers"), facts.IS, table
            )
        if isinstance(table, dict):
            use = use_of_attribute(frame, name) if frame is not None and name == table_name else ANY_USE
            if use.first(ITEM) and use.rest().is_assignment and table_name == "__dict__":
                self.wrote(holder, place, str(use.steps[0][1]))
                return
            self._reads.follow_dict(
                place.attribute(table_name)._replace(label=place.label), table, use, entry
            )

    def wrote(self, holder: object, place: Place, name: str) -> None:
        self._known.assigned(place.attribute(name), holder, ATTRIBUTE, name, has_happened=True)
