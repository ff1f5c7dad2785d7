"""A graph as plain data. FX saves code and traces it again to load it, which changes what some nodes mean."""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument, Target, map_aggregate, map_arg

from fx_passes._torch_private.graphs import qualified_name

# Op, name, target, args, kwargs and meta. A use of a node is `frozenset({position})`, which no argument is.
NodeData: TypeAlias = tuple[str, str, Target, tuple[Argument, ...], dict[str, Argument], dict[str, object]]


def to_data(graph: Graph, portable: bool) -> list[NodeData]:
    """`portable` data is fit for pickle, and needs none of the model's classes."""
    references: dict[Node, Any] = {node: frozenset({position}) for position, node in enumerate(graph.nodes)}
    return [
        (
            node.op,
            node.name,
            _by_name(node.target) if portable and node.op == "call_function" else node.target,
            map_arg(node.args, references.__getitem__),
            dict(map_arg(node.kwargs, references.__getitem__)),
            _portable_meta(node) if portable else node.meta,
        )
        for node in graph.nodes
    ]


def _by_name(target: Callable[..., object]) -> Target:
    """The name of one of torch's functions, since pickle cannot find them all; any other as it is."""
    name = qualified_name(target)
    return name if name.startswith("torch.") else target


def _portable_meta(node: Node) -> dict[str, object]:
    meta = node.meta
    kept: dict[str, object] = {key: each for key, each in meta.items() if isinstance(each, (str, int, float))}
    if "nn_module_stack" in meta:
        kept["nn_module_stack"] = {
            key: (path, kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}")
            for key, (path, kind) in meta["nn_module_stack"].items()
        }
    return kept


def from_data(data: list[NodeData]) -> Graph:
    graph = Graph()
    nodes: list[Node] = []

    def resolved(value: Any) -> Any:
        return nodes[next(iter(value))] if type(value) is frozenset else value

    for op, name, target, args, kwargs, meta in data:
        if op == "call_function" and isinstance(target, str):
            target = operator.attrgetter(target.removeprefix("torch."))(torch)
        args, kwargs = map_aggregate((args, kwargs), resolved)
        nodes.append(graph.create_node(op, target, args, kwargs, name))
        nodes[-1].meta.update(meta)
    return graph


class Fingerprint:
    """Equal for graphs that do the same, whether or not their dead code has gone."""

    def __init__(self, graph: Graph) -> None:
        live: set[Node] = set()
        for node in reversed(graph.nodes):
            if not live.isdisjoint(node.users) or (node.op != "call_module" and node.is_impure()):
                live.add(node)
        # An edit replaces a node's arguments, and leaves these as they are.
        self._rows: list[tuple[str, Target, object, object]] = [
            (node.name, node.target, node.args, node.kwargs) for node in graph.nodes if node in live
        ]

    @functools.cached_property
    def _text(self) -> list[tuple[str, Target, str]]:
        """It is slow to write, and most graphs are never edited."""
        return [(name, target, repr(arguments)) for name, target, *arguments in self._rows]

    def differs_from(self, other: "Fingerprint | None") -> bool:
        return other is None or self._text != other._text
