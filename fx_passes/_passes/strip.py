"""`strip_guards`: removes checks without proving them."""

import copy
import re
from collections.abc import Callable, Collection
from typing import Any

from torch.fx import Graph, GraphModule, Node

from fx_passes._graph.guards import KINDS, Guard, arguments_of, guards_in, is_guard, list_guards
from fx_passes._graph.removal import remove_guards
from fx_passes._graph.rewrite import rewritten
from tensorlike import Spec, SpecError
from tensorlike._internal import EITHER, Pattern, Rules, _nodes, with_subpatterns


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
    """
    kinds: Collection[str] = KINDS if kind is None else _chosen("kind", kind, KINDS)
    paths: Collection[str] = ("",) if module is None else _chosen("submodule", module, _submodules(traced))

    def is_in_reach(guard: Guard) -> bool:
        return (assumptions or not guard.assumed) and any(path in paths for path in _lineage(guard.module))

    def edit(result: GraphModule) -> None:
        if ("value" in kinds) != ("metadata" in kinds):
            for guard in filter(is_in_reach, guards_in(result.graph)):
                if guard.kind == "value" and guard.node.target is _nodes.match:
                    _split_off_values(guard.node)
        chosen = [
            guard for guard in guards_in(result.graph, True) if guard.kind in kinds and is_in_reach(guard)
        ]
        _read_state_where_it_is_used(result.graph, {guard.node for guard in chosen})
        kept = set(remove_guards(result.graph, [guard.node for guard in chosen]))
        result.graph = _renumbered(result.graph)
        result.meta["strip_guards"] = [
            str(guard) for guard in chosen if guard.node not in kept and guard.description
        ]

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
    """Tracing drops a submodule that has no state, so its name may live on in its guards alone."""
    paths = [guard.module for guard in list_guards(traced)]
    paths += [name for name, _ in traced.named_modules(remove_duplicate=False)]
    return dict.fromkeys(name for path in paths for name in _lineage(path))


def _split_off_values(node: Node) -> None:
    """Leaves a `match` its metadata, and moves its rules about values into a node of their own."""
    arguments: dict[str, Any] = arguments_of(node)

    def clauses_with(keeps: Callable[[str], bool]) -> tuple[Any, ...]:
        return tuple((_narrowed(pattern, keeps), *origin) for pattern, *origin in arguments["clauses"])

    metadata = clauses_with(lambda option: option not in Rules._fields)
    values = clauses_with(lambda option: option in Rules._fields)
    if metadata == clauses_with(lambda _: False):
        return
    with node.graph.inserting_after(node):
        rules = node.graph.node_copy(node)
    node.update_arg(1, metadata)
    rules.args = (node.args[0], values)
    rules.kwargs = {name: value for name, value in node.kwargs.items() if name == "assumed"}


def _narrowed(pattern: Pattern, keeps: Callable[[str], bool]) -> Pattern:
    if isinstance(pattern, str):
        options = Spec.parse(pattern).options
        return str(Spec(**{name: options[name] for name in options if name == "optional" or keeps(name)}))
    if pattern[0] == EITHER:  # values may decide which member binds the names, so a union stays whole
        return pattern
    return with_subpatterns(pattern, lambda part: _narrowed(part, keeps))


def _read_state_where_it_is_used(graph: Graph, guards: set[Node]) -> None:
    """The tracer reads a parameter once, at its first mention, which may have been for a guard."""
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
        stem = re.sub(r"\W", "_", str(getattr(node.target, "__name__", node.target))).lower()
        if node.op != "placeholder" and re.fullmatch(rf"{stem}_\d+", node.name):
            node.name = stem
    return copy.deepcopy(graph)
