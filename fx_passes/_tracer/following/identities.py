"""Python asks nobody before it answers `y is x`. So on such a line, this assumes the answer for each pair.

What goes into `id` or a hash may be compared anywhere, so all of that is assumed to stay distinct.
"""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

from torch import Tensor, nn

from fx_passes._live.places import MISSING
from fx_passes._sandbox.code import bytecode
from fx_passes._sandbox.code.interrupts import TraceFunction
from fx_passes._sandbox.code.sites import is_users
from fx_passes._sandbox.code.usage import Usage
from fx_passes._sandbox.state.objects import own_attribute
from fx_passes._tracer.recording.patching import Patch, while_recording
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.traced import is_really
from tensorlike._internal import Site

_TESTS: frozenset[str] = frozenset({"is_", "is_not"})
_LOOKS_INSIDE = ("CALL", "BINARY_SUBSCR", "BINARY_OP", "LOAD_ATTR", "FOR_ITER", "GET_ITER")
_MOST_PAIRS = 8  # beyond this, one guard tells a tensor from all the earlier ones


@dataclasses.dataclass
class _Line:
    """A line that could tell `f(x, x)` from `f(x, y)`."""

    is_certain: bool = False  # or else it compares with a global, which is mostly a marker or a class
    takes_ids: bool = False
    looks_inside: bool = False
    variables: set[str] = dataclasses.field(default_factory=set)
    globals: set[str] = dataclasses.field(default_factory=set)
    attributes: set[str] = dataclasses.field(default_factory=set)

    def reach(self, value: object, depth: int = 3) -> Iterator[object]:
        """The value, and what the line may take out of it unseen."""
        yield value
        parts: list[object] = []
        if isinstance(value, (dict, list, tuple)) and type(value).__module__ != "torch":
            parts = list(dict.values(value) if isinstance(value, dict) else value)
        elif not isinstance(value, (nn.Module, Tensor, type)):
            parts = [own_attribute(value, name) for name in sorted(self.attributes)]
        for part in parts if self.looks_inside and depth else ():
            if part is not MISSING:
                yield from self.reach(part, depth - 1)

    def in_globals(self, namespace: dict[str, object]) -> list[object]:
        values = (part for name in sorted(self.globals) for part in self.reach(namespace.get(name)))
        return [value for value in values if issubclass(type(value), (Tensor, nn.Module))]


@functools.lru_cache(maxsize=4096)
def _lines_of(code: CodeType) -> dict[int, _Line]:
    tests = [each for each in bytecode.identity_operands(code) if each.opname != "LOAD_CONST"]
    if not is_users(code.co_filename) or not (tests or {"id", *_TESTS}.intersection(code.co_names)):
        return {}
    pairs = [(each, line or 0) for each, line in bytecode.with_lines(code)]
    found: dict[int, _Line] = {}
    for each, number in pairs:
        takes_ids = (each.opname, each.argval) == ("LOAD_GLOBAL", "id")
        is_call = each.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD") and each.argval in _TESTS
        if takes_ids or is_call or each in tests:
            line = found.setdefault(number, _Line())
            line.takes_ids |= takes_ids
            line.is_certain |= takes_ids or is_call or each.opname != "LOAD_GLOBAL"
    for each, line in [(each, found[number]) for each, number in pairs if number in found]:
        line.looks_inside |= each.opname.startswith(_LOOKS_INSIDE)
        if "LOAD_FAST" in each.opname or each.opname == "LOAD_DEREF":
            line.variables.update(each.argval if isinstance(each.argval, tuple) else [each.argval])
        elif each.opname in ("LOAD_GLOBAL", "LOAD_ATTR"):
            (line.globals if each.opname == "LOAD_GLOBAL" else line.attributes).add(each.argval)
    return found


def identity_lines(code: CodeType, namespace: dict[str, object]) -> dict[int, _Line]:
    return {
        number: line
        for number, line in _lines_of(code).items()
        if line.is_certain or line.in_globals(namespace)
    }


class Identities:
    """Assumes that the tensors and objects which a line compares by identity stay distinct."""

    def __init__(self, recorder: Recorder, usage: Usage) -> None:
        self._recorder = recorder
        self._has_lines: bool = any(
            not ran.isdisjoint(identity_lines(code, usage.executed[code]))
            for code, ran in usage.lines.items()
        )
        # By the id of the code as it runs, which may be rewritten. Hashing code is slow.
        self._lines: dict[int, dict[int, _Line]] = {}
        self._codes: list[CodeType] = []  # which keeps those ids in use
        self._frame: FrameType | None = None
        self._line = _Line()
        self._site: Site | None = None
        self._met: list[object] = []  # on this line
        self._keys: list[object] = []
        self.is_misled = False  # by an alias that stands for the same tensor

    def __bool__(self) -> bool:
        return self._has_lines

    def patches(self) -> list[Patch]:
        """A set or a dict compares tensors by identity."""

        def noting(active: Recorder, original: Callable[..., object], tensor: object) -> object:
            if is_users(sys._getframe(2).f_code.co_filename):  # past the patch
                self.compared(tensor)
            return original(tensor)

        return [while_recording(Tensor, "__hash__", noting)]

    def compared(self, *operands: object) -> None:
        """Takes one value that is hashed, or two that `==` tells apart by identity."""
        met = self._keys if len(operands) == 1 else []
        for operand in operands:
            self._meet(operand, met)

    def on_event(self, frame: FrameType, event: str, argument: object) -> TraceFunction | None:
        """For `sys.settrace`."""
        lines = self._lines.get(id(frame.f_code))
        if lines is None:
            self._codes.append(frame.f_code)
            lines = self._lines[id(frame.f_code)] = identity_lines(frame.f_code, frame.f_globals)
        is_called_there = self._frame is not None and frame.f_back is self._frame
        if event == "call":
            return self.on_event if is_called_there or lines else None
        if self._recorder.paused:
            return self.on_event
        if event == "return" and is_called_there:
            self._reach(argument)
        elif frame is self._frame:
            self._meet_variables(frame)  # a loop sets its variable after the line has begun
            self._frame = self._site = None
        if event == "line" and (line := lines.get(frame.f_lineno)) is not None:
            self._frame, self._line, self._site = frame, line, Site.of_frame(frame)
            self._met = self._keys if line.takes_ids else []
            self._meet_variables(frame)
        return self.on_event

    def _meet_variables(self, frame: FrameType) -> None:
        variables = frame.f_locals
        with self._recorder.log.at(self._site or Site.of_frame(frame)):
            for value in [
                *map(variables.get, sorted(self._line.variables)),
                *self._line.in_globals(frame.f_globals),
            ]:
                self._reach(value)

    def saw(self, value: object) -> None:
        """Takes each result of an operation, and each attribute that is read."""
        if self._site is not None and self._recorder.log.site() == self._site:
            self._reach(value)

    def _reach(self, value: object) -> None:
        for part in list(self._line.reach(value)):
            self._meet(part, self._met)

    def _meet(self, value: object, met: list[object]) -> None:
        known = self._recorder.known
        if any(value is other for other in met):
            return
        if is_really(value, Tensor):
            self._tell_apart(value, [other for other in met if is_really(other, Tensor)])
        elif (place := known.place_of(value)) is not None and place.steps:
            others = [known.place_of(other) for other in met if _may_be_one(value, other)]
            known.assume_apart(place, [other for other in others if other is not None])
        else:
            return
        met.append(value)

    def _tell_apart(self, tensor: Tensor, others: list[Tensor]) -> None:
        recorder = self._recorder
        log, require = recorder.log, recorder.assumptions.require
        self.is_misled |= any(recorder.original_of(tensor) is recorder.original_of(each) for each in others)
        steps = list(map(recorder.step_of, others))
        if len(steps) > _MOST_PAIRS:
            distinct = log.lookup(len, log.lookup(set, [*steps, recorder.step_of(tensor)]))
            recorder.assumptions.equal(distinct, len(steps) + 1)
            return
        for step in steps:
            require(log.lookup(operator.is_not, step, recorder.step_of(tensor)))


def _may_be_one(value: object, other: object) -> bool:
    """A graph assumes the class of all but a leaf."""
    kinds = type(value), type(other)
    return kinds[0] is kinds[1] or all(issubclass(kind, nn.Module) for kind in kinds)
