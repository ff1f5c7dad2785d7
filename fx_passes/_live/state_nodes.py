"""Reads off a graph which of the model's values it checks, reads and stores."""

import contextlib
import contextvars
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from torch.fx import Node

from fx_passes._live.facts import is_number
from fx_passes._live.nodes import current_values, unchanged
from fx_passes._live.places import Place
from fx_passes._live.watch import Reader, Watch

_supposed: contextvars.ContextVar[Mapping[Any, Any]] = contextvars.ContextVar("supposed")


@contextlib.contextmanager
def supposing(values: Mapping[Place, Any]) -> Iterator[None]:
    """Has the passes take these for the model's values. The model stays as it is, for other threads."""
    token = _supposed.set({place[:2]: value for place, value in values.items()})
    try:
        yield
    finally:
        _supposed.reset(token)


def value_at(place: Place, actual: Any) -> Any:
    return _supposed.get({}).get(place[:2], actual)


def _held_by(node: Node) -> Any:
    holder: Any = node.args[0]
    return operator.attrgetter(holder.target)(node.graph.owning_module) if holder.op == "get_attr" else None


def watch_of(node: Node) -> Watch | None:
    watch: Watch | None = _held_by(node) if node.target is unchanged else None
    return watch


def read_by(node: object) -> tuple[Reader, Place] | None:
    """For a node that gives one of the model's values, where that is."""
    if not isinstance(node, Node) or node.target is not operator.getitem:
        return None
    values, name = node.args
    reader = _held_by(values) if isinstance(values, Node) and values.target is current_values else None
    return None if reader is None else (reader, reader.places[name])


def value_read_by(node: Node) -> Any:
    """What such a node would give now; None for any other."""
    found = read_by(node)
    return None if found is None else value_at(found[1], found[0].state.at(found[1]))


def reads_number(node: Node) -> bool:
    return is_number(value_read_by(node))
