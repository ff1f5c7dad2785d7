"""Reads off a graph which of the model's values it checks, reads and stores."""

import contextlib
import contextvars
import operator
from collections.abc import Iterator, Mapping

from torch.fx import Node

from fx_passes._live.facts import is_number
from fx_passes._live.nodes import current_values, unchanged
from fx_passes._live.places import Place, Steps
from fx_passes._live.watch import Reader, Watch

# Keys of `node.meta` in a lowered graph: the path of what was a `get_attr`, and the place that a node reads.
ATTRIBUTE_PATH, PLACE = "attribute", "place"

_supposed: contextvars.ContextVar[Mapping[tuple[str, Steps], object]] = contextvars.ContextVar("supposed")


@contextlib.contextmanager
def supposing(values: Mapping[Place, object]) -> Iterator[None]:
    """Has the passes take these for the model's values. The model stays as it is, for other threads."""
    token = _supposed.set({place[:2]: value for place, value in values.items()})
    try:
        yield
    finally:
        _supposed.reset(token)


def value_at(place: Place, actual: object) -> object:
    """The value that is supposed for a place, or else the actual one."""
    return _supposed.get({}).get(place[:2], actual)


def _tie_given_to(node: object, target: object) -> object:
    """If `node` calls `target`, the attribute of the module that is its first argument."""
    source = node.args[0] if isinstance(node, Node) and node.target is target else None
    if isinstance(source, Node) and source.op == "get_attr":
        return operator.attrgetter(str(source.target))(source.graph.owning_module)
    return None


def watch_of(node: Node) -> Watch | None:
    """For a node that checks the model's values, what it checks."""
    watch = _tie_given_to(node, unchanged)
    return watch if isinstance(watch, Watch) else None


def read_by(node: object) -> tuple[Reader, Place] | None:
    """For a node that gives one of the model's values, where that is."""
    if not isinstance(node, Node) or node.target is not operator.getitem:
        return None
    values, name = node.args
    reader = _tie_given_to(values, current_values)
    return (reader, reader.places[str(name)]) if isinstance(reader, Reader) else None


def attribute_taken_by(node: Node) -> str | None:
    """The qualified name of what a node takes from its module. Lowering turns some of those into calls."""
    path = node.meta.get(ATTRIBUTE_PATH, node.target if node.op == "get_attr" else None)
    return None if path is None else str(path)


def lowered_read_by(node: Node) -> Place | None:
    """For a node with which a lowered graph reads the model's state, the place that lowering has noted."""
    place = node.meta.get(PLACE)
    return place if isinstance(place, Place) else None


def value_read_by(node: Node) -> object:
    """What such a node would give now; None for any other."""
    found = read_by(node)
    return None if found is None else value_at(found[1], found[0].state.at(found[1]))


def reads_number(node: Node) -> bool:
    return is_number(value_read_by(node))
