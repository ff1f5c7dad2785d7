"""Finds out whether autograd may keep a tensor through Python: on a `ctx`, in a hook or by a pack hook."""

import gc
import inspect
from collections import Counter
from collections.abc import Iterator
from types import CellType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType

from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from tensorlike._trees.references import (
    globals_read_by,
    is_compiled_call,
    is_function,
    is_unpacking,
    running,
    starred_in,
    tally,
    variables_of,
)

_MOST_HOLDERS, _MOST_STEPS = 100, 24
_AUTOGRADS: tuple[type[object], ...] = (FunctionCtx, Node, Tensor)  # the last two hold hooks
# What frames and the interpreter refer to unseen, and autograd only through something else.
_INTERPRETERS: tuple[type[object], ...] = (CellType, Iterator, ModuleType, nn.Module, type)


def why_kept(box: list[object], start: FrameType, search: bool, known: int = 0) -> str | None:
    """Why `box[0]` may be kept elsewhere; None if, `known` references aside, only running code reaches it.

    Without `search`, only variables are looked at, and not the containers that they hold.
    """
    count = tally(box, start, known)
    if count.has_second_name:
        return "another variable names the same tensor"
    if count.unexplained <= 0:
        return None
    if any(map(is_compiled_call, running(start))):
        return "inside torch.compile, its references cannot be told from autograd's; check it before the call"
    if search and _Search(box, start).is_clear():
        return None
    return "autograd may still need it: a ctx, a hook, a checkpoint or other code out of sight refers to it"


class _Search:
    """Climbs from the tensor through all that holds it, until only variables are left.

    Each step reads Python's whole heap. A reference that is not found there is one from C++.
    """

    def __init__(self, box: list[object], start: FrameType) -> None:
        self._box = box
        self._start = start
        self._frames: list[FrameType] = list(running(start))
        self._codes: set[int] = {id(frame.f_code) for frame in self._frames}
        self._unpacked: set[int] = {
            id(value)
            for frame in self._frames
            if is_function(frame) and is_unpacking(frame)
            for value in variables_of(frame).values()
            if type(value) is tuple
        }
        self._seen: set[int] = {id(box[0])}
        self._globals: dict[int, set[str]] = {}  # for a module's namespace, the names that lead to the tensor

    def is_clear(self) -> bool:
        layer = self._box
        for _ in range(_MOST_STEPS):
            holders = self._holders_of(layer)
            counts = Counter(map(id, gc.get_referents(*holders)))
            if not all(self._is_explained(layer, index, counts) for index in range(len(layer))):
                return False
            layer = [holder for holder in holders if self._is_next(holder, layer)]
            del holders  # or it would be found in the next step
            if not layer:
                return True
            if len(self._seen) > _MOST_HOLDERS or any(issubclass(type(each), _AUTOGRADS) for each in layer):
                return False
        return False

    def _holders_of(self, layer: list[object]) -> list[object]:
        """What refers to `layer`, less this search's own lists and what `tally` has counted."""
        wanted = tuple(layer)
        found = gc.get_referrers(*wanted)
        starred = [each for frame in self._frames if is_function(frame) for each in starred_in(frame)]
        counted = {id(wanted), id(layer), id(self._box), *map(id, self._frames)}
        return [
            holder
            for holder in found
            if id(holder) not in counted
            and not _is_running(holder)
            and not _is_arguments(holder, starred, self._unpacked)
        ]

    def _is_explained(self, layer: list[object], index: int, counts: Counter[int]) -> bool:
        if layer is self._box:
            return tally(layer, self._start, counts[id(layer[0])], with_globals=False).unexplained <= 0
        if self._is_interpreters(layer[index]):
            return True
        found = counts[id(layer[index])] + 1  # `layer` has it too
        return tally([layer[index]], self._start, found, with_globals=False).unexplained <= 0

    def _is_interpreters(self, holder: object) -> bool:
        if type(holder) in (FunctionType, MethodType):
            return id(getattr(holder, "__code__", None)) in self._codes
        is_unpacked = id(holder) in self._unpacked
        return is_unpacked or issubclass(type(holder), _INTERPRETERS) or _is_namespace(holder)

    def _is_next(self, holder: object, layer: list[object]) -> bool:
        """Whether the search climbs on from `holder`. A function holds only the globals that it reads."""
        if isinstance(holder, dict) and _is_namespace(holder):
            names = {name for name, value in holder.items() if any(value is each for each in layer)}
            is_new = not names <= self._globals.setdefault(id(holder), set())
            self._globals[id(holder)] |= names
            return is_new
        held = [part for part in gc.get_referents(holder) if any(part is each for each in layer)]
        if all(map(_is_namespace, held)):
            read = globals_read_by(holder.__code__) if isinstance(holder, FunctionType) else frozenset()
            if not any(read & self._globals[id(namespace)] for namespace in held):
                return False
        is_new = id(holder) not in self._seen
        self._seen.add(id(holder))
        return is_new


def _is_namespace(value: object) -> bool:
    return type(value) is dict and "__builtins__" in value


def _is_running(holder: object) -> bool:
    if isinstance(holder, GeneratorType):
        return holder.gi_running
    return inspect.iscoroutine(holder) and holder.cr_running


def _is_arguments(holder: object, starred: list[object], unpacked: set[int]) -> bool:
    """Whether this is some `*args` or `**kwargs`, or a copy that the interpreter made to pass them on."""
    for arguments in starred:
        if holder is arguments:
            return True
        if type(holder) is tuple and type(arguments) is tuple and arguments and id(holder) not in unpacked:
            if list(map(id, holder[-len(arguments) :])) == list(map(id, arguments)):
                return True
        elif (
            type(holder) is dict and type(arguments) is dict and holder and holder.keys() == arguments.keys()
        ):
            return True
    return False
