"""Adds guard nodes to a graph, at its insertion point, and changes a `match` that it has."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch.fx import Graph, Node
from torch.fx.node import Argument

from fx_passes._graph.guard_nodes import Clause, Match, Premises
from fx_passes._live.nodes import unchanged
from fx_passes._runtime.premises import premises
from tensorlike._internal import Origin, _nodes


def write_match(match: Match) -> None:
    """Makes a node what its view says, after `dataclasses.replace`."""
    match.node.args = _stored(match.clauses)
    match.node.kwargs = _keywords(scope=match.scope, sizes=match.sizes, assumed=match.assumed)


def add_match(
    graph: Graph, clauses: Sequence[Clause], assumed: bool, sizes: Mapping[str, Argument] | None = None
) -> Node:
    return graph.call_function(_nodes.match, _stored(clauses), _keywords(sizes=sizes, assumed=assumed))


def add_require(
    graph: Graph, condition: Argument, template: str, shown: Iterable[Argument], origin: Origin, assumed: bool
) -> Node:
    arguments = (condition, template, tuple(shown), origin.stored())
    return graph.call_function(_nodes.require, arguments, _keywords(assumed=assumed))


def add_premises(
    graph: Graph, default_dtype: torch.dtype | None, clauses: Sequence[Clause], origin: Origin, assumed: bool
) -> Premises:
    arguments = (_anchor(graph), default_dtype, *_stored(clauses), origin.stored())
    node = graph.call_function(premises, arguments, _keywords(assumed=assumed))
    return Premises(node, origin, assumed, arguments[0], default_dtype, tuple(clauses))


def add_unchanged(
    graph: Graph, watch: Node, words: str, inputs: Iterable[Node], origin: Origin, assumed: bool
) -> Node:
    keywords = {"assumed": assumed, **_keywords(inputs=tuple(inputs))}
    return graph.call_function(unchanged, (watch, _anchor(graph), words, origin.stored()), keywords)


def _anchor(graph: Graph) -> Node | None:
    """Any input. It shows a guard that has no other traced argument when the graph is being traced again."""
    return next(iter(graph.find_nodes(op="placeholder")), None)


def _stored(clauses: Sequence[Clause]) -> tuple[Argument, Argument]:
    values = tuple(clause.value for clause in clauses)
    return values, tuple((clause.pattern, *clause.origin.stored()) for clause in clauses)


def _keywords(**keywords: Argument) -> dict[str, Argument]:
    """Leaves defaults out, to keep the generated code readable."""
    return {name: value for name, value in keywords.items() if value}
