"""What stands for a value in the analysis: a constant, a symbolic size, a tuple, or `TensorFacts`."""

import dataclasses
import enum
from typing import Any

import torch
from torch.fx import Node

from fx_passes._analysis.sizes.expressions import Size
from tensorlike._internal import TORCH_NAMES, ParsedSpec, torch_dtypes

ALL_DTYPES: frozenset[torch.dtype] = frozenset(TORCH_NAMES)
FLOATS: frozenset[torch.dtype] = torch_dtypes(("floating",))


class Kind(enum.IntEnum):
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
    """What is known of an object, which at first is nothing. Guards add to it."""

    kind: Kind = Kind.ANYTHING
    shape: tuple[Size, ...] | None = None
    dtypes: Dtypes = dataclasses.field(default_factory=Dtypes)
    shares_dtypes: bool = False
    device: str | None = None
    met: tuple[ParsedSpec, ...] = ()
    members: dict[tuple[str, Any], "TensorFacts"] = dataclasses.field(default_factory=dict)
    identity: object = dataclasses.field(default_factory=object)  # values that share it are equal
    voucher: tuple[Node, int] | None = None  # the guard and clause that found it to be an array

    def member(self, access: str, key: Any) -> "TensorFacts":
        return self.members.setdefault((access, key), TensorFacts())

    def written(self, members_too: bool) -> "TensorFacts":
        """What is left once its elements may have changed."""
        return dataclasses.replace(
            self,
            met=tuple(statement._replace(rules=None) for statement in self.met),
            members={} if members_too else {key: part.written(False) for key, part in self.members.items()},
            identity=object(),
        )


class Items(tuple[Any, ...]):
    """The results of one call, which may have names too, as those of `max` do."""

    fields: tuple[str, ...] = ()

    @staticmethod
    def of(parts: Any, fields: tuple[str, ...]) -> "Items":
        items = Items(parts)
        items.fields = fields
        return items


def leaves(value: Any) -> list[Any]:
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, (tuple, list, dict)):
        return [
            leaf for part in (value.values() if isinstance(value, dict) else value) for leaf in leaves(part)
        ]
    return [value]


def mapped(value: Any, change: Any) -> Any:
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


def token(value: Any) -> object:
    """A key that two values share only if they are surely equal."""
    if isinstance(value, TensorFacts):
        return value.identity
    if isinstance(value, (tuple, list, dict, slice)):
        parts = (
            value.items() if isinstance(value, dict) else leaves(value) if isinstance(value, slice) else value
        )
        return type(value), *map(token, parts)
    return object() if isinstance(value, (Device, SomeFloat, torch.Tensor)) else (type(value), value)
