"""The values that stand for the program's objects: its functions, instances and containers."""

import ast
import dataclasses
import enum
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

from fx_passes._fix.program.units import Unit

ITEMS = "<items>"  # the attribute that stands for all that has no name of its own


class Method(NamedTuple):
    function: Unit


@dataclasses.dataclass(frozen=True)
class Super:
    kind: Unit


class Instance(NamedTuple):
    kind: Unit
    is_exact: bool  # else it may be of a subclass


class Box(NamedTuple):
    """The containers that one expression makes, which others may fill later."""

    unit: Unit
    site: ast.expr
    is_model: bool  # as a Sequential is


class Mark(enum.Enum):
    OPEN = "comes from a caller outside the program, so it may be any module"
    COLLECTION = "a list, tuple or dict, whose items are listed beside it"


# A Path is a module of the program. Text names what a library has, with `()` after what was called.
Value: TypeAlias = Unit | Method | Super | Instance | Box | Mark | Path | str
Values: TypeAlias = frozenset[Value]
NOTHING: Values = frozenset()


def units_in(values: Iterable[Value]) -> list[Unit]:
    """The program's own classes and functions, bound or not, in the order of the source."""
    found = (each.function if isinstance(each, Method) else each for each in values)
    return sorted(each for each in found if isinstance(each, Unit))


def library_names(values: Iterable[Value]) -> list[str]:
    return sorted(each for each in values if isinstance(each, str))
