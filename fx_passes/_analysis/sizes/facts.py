"""What stands for a value in the analysis: a constant, a symbolic size, a tuple, or `TensorFacts`."""

import dataclasses
import enum
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from fx_passes._analysis.sizes.expressions import Size
from tensorlike._internal import TORCH_NAMES, ParsedSpec, parsed_spec

ALL_DTYPES: frozenset[torch.dtype] = frozenset(TORCH_NAMES)
FLOATS: frozenset[torch.dtype] = parsed_spec("floating[...]").torch_dtypes()


class KnownType(enum.IntEnum):
    """How much is known of a value's type. Each member implies those before it."""

    ANYTHING = 0
    NOT_NONE = 1
    ARRAY = 2  # of any library
    TENSOR = 3


@dataclasses.dataclass(eq=False)
class Dtypes:
    """A dtype that is one of `options`. Tensors that share this object have the same one."""

    options: frozenset[torch.dtype] = ALL_DTYPES
    source: Node | None = None  # the value that it was first said of

    @property
    def only(self) -> torch.dtype | None:
        return next(iter(self.options)) if len(self.options) == 1 else None


@dataclasses.dataclass(frozen=True)
class SomeFloat:
    """A number whose value is not known, and that is no size."""

    is_whole: bool = False


@dataclasses.dataclass(frozen=True)
class Device:
    kind: str | None  # such as "cuda"; the index is never known


@dataclasses.dataclass(eq=False)
class TensorFacts:
    """What is known of a value that may be a tensor: at first nothing, and guards add to it."""

    kind: KnownType = KnownType.ANYTHING
    shape: tuple[Size, ...] | None = None
    dtypes: Dtypes = dataclasses.field(default_factory=Dtypes)
    shares_dtypes: bool = False
    device: str | None = None
    met: tuple[ParsedSpec, ...] = ()  # the last few Specs that it has passed
    members: dict[tuple[str, object], "TensorFacts"] = dataclasses.field(default_factory=dict)
    identity: object = dataclasses.field(default_factory=object)  # values that share it are equal
    guarded_by: tuple[Node, int] | None = None  # the guard and clause that found it to be an array

    def member(self, access: str, key: object) -> "TensorFacts":
        return self.members.setdefault((access, key), TensorFacts())

    def written(self, members_too: bool) -> "TensorFacts":
        """The facts that remain once the elements may have changed."""
        return dataclasses.replace(
            self,
            met=tuple(spec._replace(rules=None) for spec in self.met),
            members={} if members_too else {key: part.written(False) for key, part in self.members.items()},
            identity=object(),
        )


class Items(tuple[object, ...]):
    """The results of one call, which may have names too, as those of `max` do."""

    fields: tuple[str, ...] = ()

    @staticmethod
    def of(parts: Iterable[object], fields: tuple[str, ...]) -> "Items":
        items = Items(parts)
        items.fields = fields
        return items


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """A sequence whose length may vary. `item` holds for each of its items, but for the `ragged` axes."""

    length: Size
    item: TensorFacts | None  # None while it is empty
    ragged: frozenset[int] = frozenset()


def leaves(value: object) -> list[object]:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    elif isinstance(value, dict):
        value = list(value.values())
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, (tuple, list)) else [value]


def mapped(value: object, change: Callable[[object], object]) -> Any:
    """`value` with `change` applied to each leaf. FX's own `map_aggregate` cannot rebuild `Items`."""
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), change))
    if isinstance(value, dict):
        return {key: mapped(part, change) for key, part in value.items()}
    if isinstance(value, (tuple, list)):
        parts = [mapped(part, change) for part in value]
        if isinstance(value, Items):
            return Items.of(parts, value.fields)
        return parts if isinstance(value, list) else tuple(parts)
    return change(value)


def token(value: object) -> object:
    """A key that two values share only if they are surely equal."""
    if isinstance(value, TensorFacts):
        return value.identity
    if isinstance(value, (tuple, list, dict)):
        return type(value), *map(token, value.items() if isinstance(value, dict) else value)
    if isinstance(value, slice):
        return slice, *map(token, leaves(value))
    return object() if isinstance(value, (Device, SomeFloat, torch.Tensor)) else (type(value), value)
