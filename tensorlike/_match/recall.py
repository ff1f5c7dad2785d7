"""Remembers the sizes that have passed a check, since a program meets the same few again and again.

Like the generated code that fills it, a memory only ever answers "surely fine". It holds no tensor.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from types import CodeType, FunctionType
from typing import TypeAlias

import torch

from tensorlike._base.codegen import CodeWriter
from tensorlike._base.types import Sizes
from tensorlike._match.fast import FastCheck
from tensorlike._match.matcher import Scope

# Nothing is remembered, symbolic sizes have no hash, or a nested tensor has no shape.
UNKNOWN = (AttributeError, KeyError, RuntimeError, TypeError)
_LARGEST_MEMORY = 8192
_LARGEST_OF_A_CHECK = 1024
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

    __slots__ = ("after_latest", "all", "latest")

    def __init__(self, latest: torch.Size, after: Trail | None, all: dict[torch.Size, Trail | None]) -> None:
        self.latest = latest
        self.after_latest = after
        self.all = all
        all[latest] = after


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
    fast: FunctionType, parameters: Sequence[str], entries: Sequence[FastCheck], givens: Mapping[str, str]
) -> Callable[..., Scope | None]:
    """`fast`, which `generate` made of the other arguments, behind a table of the scopes that it gave."""
    specs = [entry.spec for entry in entries]
    if not all(
        spec.options().keys() <= _READ_FROM_THE_KEY and spec.library in (None, "torch") for spec in specs
    ):
        return fast
    scopes: dict[Hashable, Scope] = {}
    latest: list[tuple[Hashable, Scope]] = [(None, {})]  # one pair, which another thread replaces whole

    def learn(key: Hashable, scope: Scope | None) -> Scope | None:
        if scope is not None:
            if len(scopes) >= _LARGEST_OF_A_CHECK:
                scopes.clear()
            scopes[key], latest[0] = scope, (key, scope)
        return scope

    classes = {"Tensor": torch.Tensor, "Parameter": torch.nn.Parameter}
    writer = CodeWriter(**classes, fast=fast, scopes=scopes, latest=latest, learn=learn)
    call, key = f"fast({', '.join(parameters)})", []
    for value, spec in ((entry.value, entry.spec) for entry in entries):
        absent = f" and {value} is not None" if spec.optional else ""
        writer.line(
            f"if type({value}) is not Tensor and type({value}) is not Parameter{absent}: return {call}"
        )
        metadata = f"{value}.shape, {value}.dtype"
        key.append(f"None if {value} is None else ({metadata})" if spec.optional else metadata)
    for index, code in enumerate(givens.values()):
        writer.line(f"if type(g{index} := {code}) is not int: return {call}")
        key.append(f"g{index}")
    writer.line(f"key = ({''.join(part + ', ' for part in key)})")
    writer.line("known, scope = latest[0]")
    writer.line("if key == known or (scope := scopes.get(key)) is not None: return scope")
    return writer.function("recall", parameters, f"learn(key, {call})", "<tensorlike fast path>", UNKNOWN)
