"""A graph as plain data. FX saves code and traces it again to load it, which changes what some nodes mean."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fx_passes._torch_private import qualified_name

# op, name, target, args, kwargs, meta
NodeData = tuple[str, str, Any, tuple[Any, ...], dict[str, Any], dict[str, Any]]

# A use of a node is written `frozenset({position})`, since FX allows no set as an argument.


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
            _portable_meta(node.meta) if portable else node.meta,
        )
        for node in graph.nodes
    ]


def _by_name(target: Any) -> Any:
    """Pickle cannot find some of torch's functions and operators, which generated code finds by name."""
    name = qualified_name(target)
    return name if name.startswith("torch.") else target


def _portable_meta(meta: dict[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {key: value for key, value in meta.items() if isinstance(value, (str, int, float))}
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
        args, kwargs = torch.fx.node.map_aggregate((args, kwargs), resolved)
        nodes.append(graph.create_node(op, target, args, kwargs, name))
        nodes[-1].meta.update(meta)
    return graph


def fingerprint(graph: Graph) -> int:
    """Changes with what the graph does, but not when dead code goes."""
    live: set[Node] = set()
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.users) or (node.op != "call_module" and node.is_impure()):
            live.add(node)
    return hash(
        tuple(
            (node.name, node.target, repr((node.args, node.kwargs))) for node in graph.nodes if node in live
        )
    )
