"""`optimize`: proves and hoists guards, and merges those on the inputs into one, with their names apart."""

import dataclasses
import itertools
import re
from collections.abc import Mapping

from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument

from fx_passes._graph.guard_nodes import Clause, Match, is_guard, view
from fx_passes._graph.guard_writing import add_match
from fx_passes._graph.guards import guards_in, opening
from fx_passes._graph.nodes import input_nodes, name_read
from fx_passes._graph.rewrite import rewritten
from fx_passes._live.nodes import current_values
from fx_passes._live.state_nodes import reads_number
from fx_passes._passes.hoist import hoist
from tensorlike import Spec


def optimize(traced: GraphModule) -> GraphModule:
    """A module that accepts the same inputs and gives the same results, with fewer and earlier guards.

    It removes what `prove_guards` would, moves what `hoist_guards` would, and merges the checks on the inputs
    into one. `meta["optimize"]` is a `GuardReport`.

    >>> def score(x, y):
    ...     total = tl.assert_shape(x, "n 4").sum()
    ...     return total + tl.assert_shape(y, "n").sum()
    >>> lean = fx_passes.optimize(torch.fx.symbolic_trace(score))
    >>> [guard.description for guard in fx_passes.list_guards(lean)]
    ['x: [n 4], y: [n_2]']
    """

    def edit(module: GraphModule) -> None:
        report, before = hoist(module), guards_in(module.graph)
        nodes = _merge_input_guards(module.graph)
        merged = tuple(str(guard) for guard in before if guard.node in nodes)
        kept = tuple(map(str, guards_in(module.graph)))
        module.meta["optimize"] = dataclasses.replace(report, merged=merged, kept=kept)

    return rewritten(traced, edit)


@dataclasses.dataclass
class _Merger:
    """Chains of guards that can run as one, at the place of `last`. A chain's key is its latest guard."""

    last: Node
    chains: dict[Argument, list[Match]] = dataclasses.field(default_factory=dict)
    braced: dict[str, Argument] = dataclasses.field(default_factory=dict)
    is_fixed: bool = False  # a node after `last` may need one of them to have passed


def _merge_input_guards(graph: Graph) -> set[Node]:
    """Returns the guards that became one. Assumptions stay apart from checks, which obey the level."""
    merged: set[Node] = set()
    _straighten_chains(graph)
    for assumed in (False, True):
        for merger in _mergers(graph, assumed):
            # The names of a chain live on in later guards, and one guard can pass on only one set of names.
            chains = sorted(merger.chains.values(), key=lambda chain: not chain[-1].node.users)
            chains = [chain for chain in chains if chain is chains[0] or not chain[-1].node.users]
            if sum(map(len, chains)) > 1:
                merged.update(match.node for chain in chains for match in chain)
                _merge(chains, merger.last, assumed)
    return merged


def _straighten_chains(graph: Graph) -> None:
    """A guard that can bind no new name is recorded beside its chain. As a link, it can be merged."""
    settled: dict[Argument, set[str]] = {None: set()}
    for node in opening(graph):
        match = view(node)
        if not (isinstance(match, Match) and _is_plain(match) and match.scope in settled):
            continue
        scope, before = match.scope, settled[match.scope]
        settled[node] = before.union(match.sizes, *(spec.settled_names() for spec in match.specs))
        if isinstance(scope, Node) and not node.users and before >= {*match.names, *match.sizes}:
            for later in [user for user in scope.users if user > node]:
                later.replace_input_with(scope, node)


def _mergers(graph: Graph, assumed: bool) -> list[_Merger]:
    inputs = input_nodes(graph)
    mergers: list[_Merger] = []
    for node in opening(graph):
        match, current = view(node), mergers[-1] if mergers else None
        if not (isinstance(match, Match) and match.assumed == assumed and _is_plain(match)):
            if current is not None and not (node in inputs or _is_harmless(node)):
                current.is_fixed = True
            continue
        braced = {name: size for name, size in match.sizes.items() if "{" in name}
        if current is not None and not _fits(match, braced, current):
            current = None
        if match.scope is not None:
            is_next = current is not None and match.scope in current.chains and braced == match.sizes
            if not (is_next and isinstance(match.scope, Node) and len(match.scope.users) == 1):
                if mergers:
                    mergers[-1].is_fixed = True
                continue
        if current is None:
            mergers.append(current := _Merger(node))
        current.chains[node] = [*current.chains.pop(match.scope, ()), match]
        current.braced.update(braced)
        current.last = current.last if current.is_fixed else node
    return mergers


def _is_harmless(node: Node) -> bool:
    """Whether a node is safe to run before the guards that now precede it."""
    is_read = node.op == "get_attr" or node.target is current_values or reads_number(node)
    return is_read or (is_guard(node) and not any(map(is_guard, node.all_input_nodes)))


def _fits(match: Match, braced: Mapping[str, Argument], merger: _Merger) -> bool:
    is_late = any(isinstance(value, Node) and value > merger.last for value in match.values)
    agrees = all(merger.braced.get(name, size) == size for name, size in braced.items())
    return agrees and not (merger.is_fixed and is_late)


def _is_plain(match: Match) -> bool:
    """Whether it holds nodes against Specs, and each size that it is given is a number."""
    return (
        all(isinstance(value, Node) and isinstance(pattern, str) for value, pattern, _ in match.clauses)
        and all(type(size) is int for size in match.sizes.values())
        and {name for name in match.names if "{" in name} <= _given(match)
    )


def _given(match: Match) -> set[str]:
    names = set(match.sizes)
    while isinstance(match.scope, Node) and isinstance(parent := view(match.scope), Match):
        match = parent
        names.update(match.sizes)
    return names


def _names_from(first: Node) -> set[str]:
    """The names of a guard, and of everything that its names flow into."""
    names: set[str] = set()
    for node in (nodes := [first]):
        if (read := name_read(node)) is not None:
            names.add(read.name)
        elif isinstance(match := view(node), Match):
            names.update(match.sizes, match.names)
            nodes += node.users
    return names


def _merge(chains: list[list[Match]], last: Node, assumed: bool) -> None:
    taken: set[str] = set()
    members: list[tuple[Match, dict[str, str]]] = []  # each with its new names
    for chain in chains:
        own = {name for name in _names_from(chain[0].node) if "{" not in name}
        names = {name: _unused(name, taken | own) for name in sorted(own & taken)}
        taken |= {*own, *names.values()}
        members += [(match, names) for match in chain]
    members.sort(key=lambda member: member[0].node)
    clauses = [_renamed(clause, names) for match, names in members for clause in match.clauses]
    sizes = {names.get(name, name): size for match, names in members for name, size in match.sizes.items()}
    with last.graph.inserting_after(last):
        chains[0][-1].node.replace_all_uses_with(add_match(last.graph, clauses, assumed, sizes))
    for match, _ in reversed(members):
        last.graph.erase_node(match.node)


def _unused(name: str, taken: set[str]) -> str:
    return next(new for number in itertools.count(2) if (new := f"{name}_{number}") not in taken)


def _renamed(clause: Clause, names: dict[str, str]) -> Clause:
    spec = Spec.parse(str(clause.pattern))
    renamed = {
        option: re.sub(r"\{[^}]*\}|\w+\(?", lambda word: names.get(word[0], word[0]), text)
        for option, text in spec.options.items()
        if option in ("shape", "index") and isinstance(text, str)
    }
    return clause._replace(pattern=str(spec.replace(**renamed)))
