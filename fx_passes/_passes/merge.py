"""Merges the Spec guards at the start of a graph into one, keeping their names apart."""

import dataclasses
import itertools
import re
from typing import Any

from torch.fx import Graph, Node

from fx_passes._graph.guards import arguments_of, input_nodes, is_guard, names_mentioned, opening
from fx_passes._live.nodes import current_values
from fx_passes._live.state_nodes import reads_number
from tensorlike import Spec
from tensorlike._internal import _nodes


@dataclasses.dataclass
class _Merger:
    """Chains of guards that can run as one, at the place of `last`."""

    last: Node
    chains: dict[Node, list[Node]] = dataclasses.field(default_factory=dict)  # by their last guard so far
    braced: dict[str, int] = dataclasses.field(default_factory=dict)
    is_fixed: bool = False  # a node after `last` may need one of them to have passed


def merge_input_guards(graph: Graph) -> list[Node]:
    """Returns the guards that became one. Assumptions stay apart from checks, which obey the level."""
    merged: list[Node] = []
    for assumed in (False, True):
        for merger in _mergers(graph, assumed):
            # The names of a chain live on in later guards, and one guard can pass on only one set of names.
            chains = sorted(merger.chains.values(), key=lambda chain: not chain[-1].users)
            chains = [chain for chain in chains if chain is chains[0] or not chain[-1].users]
            if sum(map(len, chains)) > 1:
                merged += itertools.chain(*chains)
                _merge(chains, merger.last, assumed)
    return merged


def _mergers(graph: Graph, assumed: bool) -> list[_Merger]:
    order, inputs = {node: index for index, node in enumerate(opening(graph))}, input_nodes(graph)
    mergers: list[_Merger] = []
    for node in order:
        current = mergers[-1] if mergers else None
        arguments = arguments_of(node) if node.target is _nodes.match else None
        if arguments is None or arguments["assumed"] != assumed or not _is_plain(arguments):
            is_harmless = (
                node in inputs
                or node.op == "get_attr"
                or node.target is current_values
                or reads_number(node)
                or (is_guard(node) and not any(map(is_guard, node.all_input_nodes)))
            )
            if current is not None and not is_harmless:
                current.is_fixed = True
            continue
        scope, sizes = arguments["scope"], arguments["sizes"] or {}
        braced = {name: size for name, size in sizes.items() if "{" in name}
        fits = (
            current is not None
            and all(current.braced.get(name, size) == size for name, size in braced.items())
            and not (
                current.is_fixed and any(order[value] > order[current.last] for value in arguments["values"])
            )
        )
        if scope is not None and not (
            fits and scope in mergers[-1].chains and len(scope.users) == 1 and braced == sizes
        ):
            if current is not None:
                current.is_fixed = True
            continue
        if not fits:
            mergers.append(_Merger(node))
        current = mergers[-1]
        current.chains[node] = [node] if scope is None else [*current.chains.pop(scope), node]
        current.braced.update(braced)
        current.last = current.last if current.is_fixed else node
    return mergers


def _is_plain(arguments: dict[str, Any]) -> bool:
    """Whether it holds nodes against Specs, and each size that it is given is a number."""
    sizes, patterns = arguments["sizes"] or {}, [clause[0] for clause in arguments["clauses"]]
    return (
        all(isinstance(value, Node) for value in arguments["values"])
        and all(isinstance(pattern, str) for pattern in patterns)
        and all(type(size) is int for size in sizes.values())
        and all(
            name in _given(arguments)
            for pattern in patterns
            for name in names_mentioned(pattern)
            if "{" in name
        )
    )


def _given(arguments: dict[str, Any]) -> set[str]:
    names: set[str] = set(arguments["sizes"] or ())
    while isinstance(arguments["scope"], Node) and arguments["scope"].target is _nodes.match:
        arguments = arguments_of(arguments["scope"])
        names.update(arguments["sizes"] or ())
    return names


def _names_from(node: Node) -> set[str]:
    """The names of a guard, and of everything that its names flow into."""
    names: set[str] = set()
    pending = [node]
    while pending:
        node = pending.pop()
        if node.target is _nodes.bound:
            names.add(str(node.args[1]))
        elif node.target is _nodes.match:
            arguments = arguments_of(node)
            names.update(
                arguments["sizes"] or (), *(names_mentioned(clause[0]) for clause in arguments["clauses"])
            )
            pending += node.users
    return names


def _merge(chains: list[list[Node]], last: Node, assumed: bool) -> None:
    taken: set[str] = set()
    new_names: dict[Node, dict[str, str]] = {}
    for chain in chains:
        own = {name for name in _names_from(chain[0]) if "{" not in name}
        names = {name: _unused(name, taken | own) for name in sorted(own & taken)}
        taken |= {*own, *names.values()}
        new_names.update(dict.fromkeys(chain, names))
    values, clauses, sizes = [], [], {}
    members = sorted(new_names)
    for node in members:
        arguments, names = arguments_of(node), new_names[node]
        values += arguments["values"]
        clauses += [(_renamed(pattern, names), *origin) for pattern, *origin in arguments["clauses"]]
        sizes.update({names.get(name, name): size for name, size in (arguments["sizes"] or {}).items()})
    graph = last.graph
    with graph.inserting_after(last):
        keywords: dict[str, Any] = {
            name: value for name, value in {"sizes": sizes, "assumed": assumed}.items() if value
        }
        merged = graph.call_function(_nodes.match, (tuple(values), tuple(clauses)), keywords)
    chains[0][-1].replace_all_uses_with(merged)
    for node in reversed(members):
        graph.erase_node(node)


def _unused(name: str, taken: set[str]) -> str:
    return next(new for number in itertools.count(2) if (new := f"{name}_{number}") not in taken)


def _renamed(pattern: str, names: dict[str, str]) -> str:
    spec = Spec.parse(pattern)
    shape = re.sub(r"\{[^}]*\}|\w+\(?", lambda word: names.get(word[0], word[0]), spec.options["shape"])
    return str(spec.replace(shape=shape))
