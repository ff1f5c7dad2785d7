"""Takes guard nodes out of a graph, with what only they needed, and keeps their names flowing."""

import operator
import re
from collections.abc import Collection
from typing import Any

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fx_passes._graph.effects import Effect, effect_of, torch_call
from fx_passes._graph.guards import arguments_of, is_guard, names_mentioned
from tensorlike._internal import NAME, Pattern, _nodes, parsed_spec

_RANDOM: re.Pattern[str] = re.compile(
    "rand|dropout|bernoulli|multinomial|normal$|poisson|sample|gumbel|rrelu|attention"
)


def remove_guards(graph: Graph, guards: Collection[Node], only: Collection[Node] | None = None) -> list[Node]:
    """Erases the guards, but for those that it returns: other nodes need a name that only they can bind.

    What was computed for them alone goes too, if it has no effect and is among `only`.
    """
    doomed = set(guards)
    chain = _Chain(graph, doomed)
    chain.rewire()
    unused = {*doomed, *chain.replaced}
    relieved: set[Node] = set()
    for node in reversed(list(graph.nodes)):
        is_spare = node in relieved and (only is None or node in only)
        if not node.users and (node in unused or (is_spare and _is_pure(node))):
            relieved.update(node.all_input_nodes)
            graph.erase_node(node)
    return [node for node in guards if node not in doomed]


def removable(graph: Graph, guards: Collection[Node]) -> set[Node]:
    """Those that `remove_guards` would erase."""
    doomed = set(guards)
    _Chain(graph, doomed)
    return doomed


def _is_pure(node: Node) -> bool:
    """torch's `is_impure` misses in-place methods, and a module may update its own state."""
    root, name = node.graph.owning_module, str(getattr(node.target, "__name__", node.target))
    if root is None or node.op == "call_module" or node.is_impure() or name == "__enter__":
        return False
    draws = node.op != "get_attr" and _RANDOM.search(name)
    return not draws and effect_of(node, torch_call(node, root), root) is Effect.NONE


def _positions(values: tuple[Any, ...], patterns: list[Pattern]) -> dict[str, tuple[Any, Any]]:
    """The names that a `match` always binds, each with a tensor and the index into its shape."""
    found: dict[str, tuple[Any, Any]] = {}
    for value, pattern in zip(values, patterns, strict=True):
        spec = parsed_spec(pattern) if isinstance(pattern, str) else None
        if spec is None or spec.optional or len(spec.shapes) > 1:
            continue
        (shape,) = spec.shapes
        for index, axis in shape.positions():
            if axis.kind == NAME and not axis.broadcasts:
                found.setdefault(axis.text, (value, index))
        if shape.variadic is not None and shape.variadic.value and not shape.variadic.broadcasts:
            found.setdefault(
                str(shape.variadic.value), (value, slice(len(shape.head), -len(shape.tail) or None))
            )
    return found


class _Link:
    """One `match` node in a chain of shared names."""

    def __init__(self, node: Node, links: dict[Node, "_Link"]) -> None:
        arguments = arguments_of(node)
        patterns = [clause[0] for clause in arguments["clauses"]]
        self.parent: _Link | None = (
            links.get(arguments["scope"]) if isinstance(arguments["scope"], Node) else None
        )
        self.given: dict[str, Any] = {
            name.lstrip("*#"): size for name, size in (arguments["sizes"] or {}).items()
        }
        self.mentioned: set[str] = set().union(*map(names_mentioned, patterns))
        self.positions: dict[str, tuple[Any, Any]] = _positions(arguments["values"], patterns)
        self.inherited: set[str] = self.parent.surely_bound if self.parent else set()
        self.surely_bound: set[str] = self.inherited | self.given.keys() | self.positions.keys()
        self.needed: set[str] = set()
        # Once the node is gone: the scope to use in its place, and the sizes which that scope lacks.
        self.scope: Node | None = node
        self.sizes: dict[str, Any] = {}


class _Chain:
    """Works out which names outlive the doomed nodes, and reads them off the tensors instead."""

    def __init__(self, graph: Graph, doomed: set[Node]) -> None:
        self._graph = graph
        self._doomed = doomed
        self.replaced: list[Node] = []
        self._links: dict[Node, _Link] = {}
        for node in graph.nodes:
            if node.target is _nodes.match:
                self._links[node] = _Link(node, self._links)
        for node, link in reversed(self._links.items()):
            link.needed |= {str(user.args[1]) for user in node.users if user.target is _nodes.bound}
            sometimes_bound = link.mentioned - link.surely_bound
            leaves_graph = any(user.target is not _nodes.bound and not is_guard(user) for user in node.users)
            if link.needed & sometimes_bound or leaves_graph:
                doomed.discard(node)
            if (parent := link.parent) is not None:
                parent.needed |= (
                    link.needed | (set() if node in doomed else link.mentioned)
                ) - link.given.keys()

    def rewire(self) -> None:
        for node, link in self._links.items():
            parent = link.parent
            if node in self._doomed:
                self._bypass(node, link)
            elif parent is not None and parent.scope is not arguments_of(node)["scope"]:
                arguments = arguments_of(node)
                keywords = {
                    "scope": parent.scope,
                    "sizes": {**parent.sizes, **(arguments["sizes"] or {})},
                    "assumed": arguments["assumed"],
                }
                node.args, node.kwargs = (
                    node.args[:2],
                    {name: value for name, value in keywords.items() if value},
                )

    def _bypass(self, node: Node, link: _Link) -> None:
        link.scope = link.parent.scope if link.parent else None
        sizes = {**(link.parent.sizes if link.parent else {}), **link.given}
        with self._graph.inserting_before(node):
            for name in sorted((link.needed & link.positions.keys()) - link.inherited - link.given.keys()):
                value, index = link.positions[name]
                shape = self._graph.call_function(getattr, (value, "shape"))
                sizes[name] = self._graph.call_function(operator.getitem, (shape, index))
        link.sizes = {name: size for name, size in sizes.items() if name in link.needed}
        for user in [user for user in node.users if user.target is _nodes.bound]:
            name = str(user.args[1])
            if name not in link.sizes:
                user.args = (link.scope, name)
                continue
            _replace(user, link.sizes[name])
            self.replaced.append(user)


def _replace(node: Node, value: Any) -> None:
    """`replace_all_uses_with`, for a value that may be a constant."""
    for reader in list(node.users):
        reader.args, reader.kwargs = map_arg(
            (reader.args, reader.kwargs), lambda n: value if n is node else n
        )
