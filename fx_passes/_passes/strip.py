"""`strip_guards`: removes checks without proving them."""

import copy
import dataclasses
import re
from collections.abc import Callable, Collection

from torch.fx import Graph, GraphModule, Node

from fx_passes._graph.blocks import modules_in
from fx_passes._graph.guard_nodes import KINDS, Clause, Match, is_guard, view
from fx_passes._graph.guard_writing import write_match
from fx_passes._graph.guards import Guard, guards_in, list_guards
from fx_passes._graph.nodes import target_name
from fx_passes._graph.removal import remove_guards
from fx_passes._graph.rewrite import rewritten
from tensorlike import Spec, SpecError
from tensorlike._internal import ParsedPattern, Rules


def strip_guards(
    traced: GraphModule,
    *,
    kind: str | Collection[str] | None = None,
    module: str | Collection[str] | None = None,
    assumptions: bool = False,
) -> GraphModule:
    """A module without the checks. Assumptions stay unless `assumptions` is set: the graph relies on them.

    `kind` narrows this to "type", "metadata", "value" or "storage" guards, and `module` to those that were
    traced in the submodule of that qualified name or below it. Each takes one name or several. A Spec that
    speaks of both metadata and values loses only the chosen part. `meta["strip_guards"]` lists what went.

    >>> traced = torch.fx.symbolic_trace(lambda x: tl.assert_matches(x, tl.Spec("n 4", finite=True)))
    >>> [guard.description for guard in fx_passes.list_guards(fx_passes.strip_guards(traced, kind="value"))]
    ['x: [n 4]']
    """
    kinds: Collection[str] = KINDS if kind is None else _chosen("kind", kind, KINDS)
    paths: Collection[str] = ("",) if module is None else _chosen("submodule", module, _submodules(traced))

    def is_in_reach(guard: Guard) -> bool:
        return (assumptions or not guard.assumed) and any(path in paths for path in _lineage(guard.module))

    def edit(result: GraphModule) -> None:
        if ("value" in kinds) != ("metadata" in kinds):
            for guard in filter(is_in_reach, guards_in(result.graph)):
                if guard.kind == "value" and isinstance(match := view(guard.node), Match):
                    _split_off_values(match)
        chosen = [g for g in guards_in(result.graph, of_model=True) if g.kind in kinds and is_in_reach(g)]
        for each in modules_in(result):
            _read_state_where_it_is_used(each.graph, {guard.node for guard in chosen})
        kept = set(remove_guards(result.graph, [guard.node for guard in chosen]))
        for each in modules_in(result):
            each.graph = _renumbered(each.graph)
        result.meta["strip_guards"] = [str(g) for g in chosen if g.node not in kept and g.description]

    return rewritten(traced, edit)


def _chosen(what: str, names: str | Collection[str], known: Collection[str]) -> Collection[str]:
    if not isinstance(names, Collection):
        raise SpecError(f"give the name of a {what} as text, got {type(names).__name__}")
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in known:
            listed = ", ".join(repr(other) for other in list(known)[:12] if other)
            raise SpecError(f"there is no {what} {name!r}; there are: {listed or 'none'}")
    return names


def _lineage(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _submodules(traced: GraphModule) -> dict[str, None]:
    """The names of all submodules. Tracing drops one that has no state, but its guards still name it."""
    paths = [guard.module for guard in list_guards(traced)]
    paths += [name for name, _ in traced.named_modules(remove_duplicate=False)]
    return dict.fromkeys(name for path in paths for name in _lineage(path))


def _split_off_values(match: Match) -> None:
    """Leaves a `match` its metadata, and moves its rules about values into a node of their own."""
    graph, metadata = match.node.graph, _narrowed(match, lambda option: option not in Rules._fields)
    if metadata == _narrowed(match, lambda _: False):
        return
    with graph.inserting_after(match.node):
        second = graph.node_copy(match.node)
    rules = _narrowed(match, lambda option: option in Rules._fields)
    write_match(dataclasses.replace(match, clauses=metadata))
    scope = match.node if any(spec.index_axis() for spec in match.specs) else None
    write_match(dataclasses.replace(match, node=second, clauses=rules, scope=scope, sizes={}))


def _narrowed(match: Match, keeps: Callable[[str], bool]) -> tuple[Clause, ...]:
    """The clauses with only some options. A union stays whole: values may decide which member binds names."""

    def narrow(text: str) -> str:
        options = Spec.parse(text).options
        return str(Spec(**{name: options[name] for name in options if name == "optional" or keeps(name)}))

    return tuple(c._replace(pattern=ParsedPattern(c.pattern).map_specs(narrow)) for c in match.clauses)


def _read_state_where_it_is_used(graph: Graph, guards: set[Node]) -> None:
    """Moves a parameter's read to its first real use. The tracer may have put it earlier, for a guard."""
    order = {node: index for index, node in enumerate(graph.nodes)}
    for_guards = set(guards)
    for node in reversed(order):
        users = sorted(node.users, key=order.__getitem__)
        others = [user for user in users if user not in for_guards]
        if users and not others and not is_guard(node):
            for_guards.add(node)
        elif node.op == "get_attr" and others and others[0] is not users[0]:
            with graph.inserting_before(others[0]):
                again = graph.node_copy(node)
            node.replace_all_uses_with(again, lambda user: user not in for_guards)


def _renumbered(graph: Graph) -> Graph:
    """Closes the gaps that removal leaves in names such as `getitem_3`: a copy numbers its nodes afresh."""
    for node in graph.nodes:
        stem = re.sub(r"\W", "_", target_name(node)).lower()
        if node.op != "placeholder" and re.fullmatch(rf"{stem}_\d+", node.name):
            node.name = stem
    return copy.deepcopy(graph)
