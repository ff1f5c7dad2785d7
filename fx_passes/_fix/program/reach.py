"""The one search of a graph that the analyses share."""

from collections.abc import Callable, Iterable
from typing import TypeVar

_Vertex = TypeVar("_Vertex")


def reached(
    starts: Iterable[_Vertex], following: Callable[[_Vertex], Iterable[_Vertex]]
) -> dict[_Vertex, _Vertex]:
    """The starts and all that they lead to, each with the nearest start."""
    found = {start: start for start in starts}
    pending = list(found)
    for source in pending:  # which grows
        for target in following(source):
            if target not in found:
                found[target] = found[source]
                pending.append(target)
    return found
