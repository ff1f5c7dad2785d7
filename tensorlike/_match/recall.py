"""Remembers the sizes that have passed a check, since a program meets the same few again and again.

Like the generated code that fills it, a memory only ever answers "surely fine". It holds no tensor.
"""

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import TypeAlias

import torch

from tensorlike._base.codegen import CodeWriter
from tensorlike._base.limits import MAX_AXES
from tensorlike._base.torch_private import is_intercepted, likeness_test
from tensorlike._base.types import Sizes
from tensorlike._match.fast import FastCheck, never
from tensorlike._match.matcher import Scope
from tensorlike._spec.shapes import SIZE, Shape

# Nothing is remembered, symbolic sizes have no hash, or a nested tensor has no shape.
UNKNOWN = (AttributeError, KeyError, RuntimeError, TypeError)
_LARGEST_MEMORY = 8192
_LARGEST_OF_A_CHECK = 1024
_CALLS_FOR_A_NEW_TEST = 64  # since making one takes as long as a few calls
_READ_FROM_THE_KEY: frozenset[str] = frozenset({"shape", "dtype", "optional", "library"})

# What a `Trail` leaves out because it differs from call to call: the dtype and the caller of each check.
Binders: TypeAlias = "tuple[Binders, torch.dtype, CodeType, int] | None"


class Trail:
    """The names that a run of checks has bound, and where each further check has been seen to lead."""

    __slots__ = ("onward", "previous", "shape", "sizes")

    def __init__(
        self, sizes: dict[str, Sizes], previous: "Trail | None" = None, shape: torch.Size | None = None
    ) -> None:
        self.sizes = sizes
        self.previous = previous
        self.shape = shape  # of the tensor that bound what `previous` lacks
        self.onward: dict[object, Passed] = {}  # by the shape that was asked for

    def scope(self, binders: Binders) -> Scope:
        """The names as the matcher would have bound them."""
        steps, trail = [], self
        while binders is not None and trail.previous is not None:
            steps.append((trail, binders))
            trail, binders = trail.previous, binders[0]
        scope: Scope = {name: (size, None, None, None) for name, size in trail.sizes.items()}
        for trail, (_, dtype, code, offset) in steps[::-1]:
            for name, size in trail.sizes.items():
                if name not in scope:
                    scope[name] = (size, (code, offset), dtype, trail.shape)
        return scope

    def learn(self, asked: object, x: object, scope: Scope | None = None) -> None:
        """Notes that `x` has the shape that was `asked` for, and that `scope` holds the names after that."""
        earlier = self.onward.get(asked)
        if earlier is not None and len(earlier.all) >= _LARGEST_OF_A_CHECK:
            return  # its sizes are ever new, and learning takes longer than checking
        found = x.shape if isinstance(x, torch.Tensor) and type(x) in _PLAIN else None
        if found is not None and all([type(size) is int for size in found]):
            _make_room()
            sizes = {name: binding[0] for name, binding in (scope or {}).items()}
            after = Trail(sizes, self, found) if len(sizes) > len(self.sizes) else None
            earlier = self.onward.get(asked)  # which may have been forgotten just now
            self.onward[asked] = Passed(found, after, {} if earlier is None else earlier.all)


class Passed:
    """The sizes that have passed one check, each with the trail after it, or None if it binds no name.

    The latest stands apart, since comparing it is quicker than hashing.
    """

    __slots__ = ("after_latest", "all", "axis", "latest", "ranks", "size")

    def __init__(self, latest: torch.Size, after: Trail | None, all: dict[torch.Size, Trail | None]) -> None:
        self.latest = latest
        self.after_latest = after
        self.all = all
        all[latest] = after
        # Once there are `ranks`, all sizes of such a rank pass that have `size` on `axis`, if that is given.
        self.ranks: Container[int] | None = None
        self.axis: int | None = None
        self.size: object = None

    def generalize(self, shape: Shape) -> None:
        """Admits all sizes that fit `shape`, if it says no more than a rank and one size, as most do."""
        names = [name for axis in shape.axes() for name in axis.names()]
        sizes = [(index, axis) for index, axis in shape.positions() if axis.kind == SIZE]
        is_plain = all(type(axis.value) is int and not axis.broadcasts for _, axis in sizes)
        if is_plain and len(sizes) <= 1 and len(set(names)) == len(names):
            rank = len(shape.head) + len(shape.tail)
            self.axis, self.size = (sizes[0][0], sizes[0][1].value) if sizes else (None, None)
            self.ranks = {rank} if shape.variadic is None else range(rank, MAX_AXES)


_PLAIN = (torch.Tensor, torch.nn.Parameter)
NO_NAMES = Trail({})
LONE_CHECKS = Trail({})  # of `assert_shape`, which keeps no names
_given: dict[Hashable, Trail] = {}
_entries = 0


def _make_room() -> None:
    """Forgets everything once the memory is full, so that ever new sizes cannot make it grow without end."""
    global _entries
    _entries += 1
    if _entries > _LARGEST_MEMORY:
        _entries = 0
        for table in (NO_NAMES.onward, LONE_CHECKS.onward, _given):
            table.clear()


def trail_from(sizes: Mapping[str, object]) -> Trail | None:
    """The trail that starts with given sizes; None unless they are plain ints."""
    for size in sizes.values():
        if type(size) is not int:
            return None
    key = tuple(sizes.items())
    trail = _given.get(key)
    if trail is None:
        _make_room()
        trail = _given[key] = Trail({name: size for name, size in key if isinstance(size, int)})
    return trail


def with_memory(
    fast: FunctionType,
    parameters: Sequence[str],
    entries: Sequence[FastCheck],
    givens: Mapping[str, str],
    callers_memory: "Scopes | None",
) -> Callable[..., Scope | None]:
    """`fast`, which `generate` made of the other arguments, behind a table of the scopes that it gave.

    A caller that has a memory tries the usual arguments itself, which saves it a call.
    """
    specs = [entry.spec for entry in entries]
    if not all(
        spec.options().keys() <= _READ_FROM_THE_KEY and spec.library in (None, "torch") for spec in specs
    ):
        return fast
    memory = callers_memory or Scopes()
    classes = {"Tensor": torch.Tensor, "Parameter": torch.nn.Parameter}
    writer = CodeWriter(**classes, fast=fast, memory=memory)
    call, key = f"fast({', '.join(parameters)})", []
    values = "".join(f"{entry.value}, " for entry in entries)
    sizes = "".join(f"g{index}, " for index in range(len(givens)))
    for index, code in enumerate(givens.values()):
        writer.line(f"if type(g{index} := {code}) is not int: return {call}")
    if callers_memory is None:
        writer.line("are_alike, given, scope = memory.usual")
        writer.line(f"if are_alike({values}){f' and ({sizes}) == given' if givens else ''}: return scope")
    for value, spec in ((entry.value, entry.spec) for entry in entries):
        absent = f" and {value} is not None" if spec.optional else ""
        writer.line(
            f"if type({value}) is not Tensor and type({value}) is not Parameter{absent}: return {call}"
        )
        metadata = f"{value}.shape, {value}.dtype"
        key.append(f"None if {value} is None else ({metadata})" if spec.optional else metadata)
    writer.line(f"key = ({''.join(part + ', ' for part in key)}{sizes})")
    writer.line(f"if (scope := memory.all.get(key)) is None: scope = memory.learn(key, {call})")
    writer.line("memory.wait -= 1")
    writer.line(f"if memory.wait < 0: memory.expect(({values}), ({sizes}), scope)")
    return writer.function("recall", parameters, "scope", "<tensorlike fast path>", UNKNOWN)


class Scopes:
    """The scopes that the arguments of one function have given. Its usual arguments have a quicker test."""

    __slots__ = ("all", "usual", "wait")

    def __init__(self) -> None:
        self.all: dict[Hashable, Scope] = {}
        # The test, the given sizes and the scope: one tuple, which another thread replaces whole.
        self.usual: tuple[Callable[..., object], tuple[int, ...], Scope] = (never, (), {})
        self.wait = 0

    def learn(self, key: Hashable, scope: Scope | None) -> Scope | None:
        if scope is not None:
            if len(self.all) >= _LARGEST_OF_A_CHECK:
                self.all.clear()
            self.all[key] = scope
        return scope

    def expect(
        self, values: Sequence[torch.Tensor | None], given: tuple[int, ...], scope: Scope | None
    ) -> None:
        """Takes the arguments of this call for the usual ones."""
        self.wait = _CALLS_FOR_A_NEW_TEST
        tensors = [value for value in values if value is not None and value.layout is torch.strided]
        if scope is not None and len(tensors) == len(values) and not is_intercepted():
            self.usual = (likeness_test(tensors), given, scope)

    def __reduce__(self) -> tuple[object, ...]:
        return Scopes, ()
