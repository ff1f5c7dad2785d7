"""The search and the inversion of a graph, which the analyses share."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

_Vertex = TypeVar("_Vertex")
_Target = TypeVar("_Target")


def inverted(edges: Mapping[_Vertex, Iterable[_Target]]) -> dict[_Target, list[_Vertex]]:
    """The sources of each target. What is no target has an empty list."""
    found: dict[_Target, list[_Vertex]] = collections.defaultdict(list)
    for source, targets in edges.items():
        for target in targets:
            found[target].append(source)
    return found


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
