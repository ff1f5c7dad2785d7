"""`list_guards`: the guards of a graph, as users see them."""

import dataclasses
import itertools
from typing import Any

from torch.fx import Graph, GraphModule, Node

from fx_passes._graph.guard_nodes import GuardNode, Match, Unchanged, is_guard, view
from fx_passes._graph.nodes import input_nodes, metadata_nodes
from fx_passes._graph.path_text import path_of
from fx_passes._graph.wiring import Wiring
from fx_passes._live.nodes import current_values
from tensorlike import Spec, SpecError
from tensorlike._internal import Site


@dataclasses.dataclass(frozen=True)
class Guard:
    """One guard of a traced module, as `list_guards` gives it.

    `kind` is "type", "metadata", "value" or "storage". `assumed` tells an assumption, without which the graph
    is wrong, from a check. `values` holds what is guarded, usually nodes, and `specs` what each must meet,
    with None where no Spec says it. `module` is the qualified name of the submodule in which it was traced.
    `path` names the sides and loops around it, from the outside in. It runs only there.

    >>> (guard,) = fx_passes.list_guards(torch.fx.symbolic_trace(lambda x: tl.assert_finite(x)))
    >>> guard.kind, guard.assumed, guard.values, str(guard.specs[0])
    ('value', False, (x,), '[...] finite')
    """

    node: Node
    kind: str
    assumed: bool
    values: tuple[Any, ...]
    specs: tuple[Spec | None, ...]
    description: str
    file: str
    line: int
    function: str
    module: str
    path: tuple[str, ...] = ()

    def __str__(self) -> str:
        where = f" at {Site(self.file, self.line, self.function).location}" if self.file else ""
        path = f" ({', '.join(self.path)})" if self.path else ""
        return f"{'assumption' if self.assumed else 'check'} {self.description}{where}{path}"


def list_guards(traced: GraphModule) -> list[Guard]:
    """The guards of a traced module, checks and assumptions alike, in order, inside branches and loops too.

    >>> traced = fx_passes.trace(lambda x: x.sum() if x.shape[0] > 1 else x, (torch.ones(3),))
    >>> [(guard.description, guard.assumed) for guard in fx_passes.list_guards(traced)]
    [('x: tensor', True), ('x.shape[0] > 1', True)]
    """
    return [guard for guard in guards_in(require_graph_module(traced).graph, True) if guard.description]


def require_graph_module(traced: object) -> GraphModule:
    if not isinstance(traced, GraphModule):
        raise SpecError(
            f"expected a GraphModule, got {type(traced).__name__}; "
            "trace it first, with torch.fx.symbolic_trace or fx_passes.trace"
        )
    return traced


def opening(graph: Graph) -> list[Node]:
    """The nodes before the first that computes anything: inputs, guards, and the reads that guards need."""
    reads = input_nodes(graph) | metadata_nodes(graph)
    reads.update(graph.find_nodes(op="call_function", target=current_values))
    return list(itertools.takewhile(lambda n: n in reads or n.op == "get_attr" or is_guard(n), graph.nodes))


def guards_in(graph: Graph, of_model: bool = False) -> list[Guard]:
    """The guards of a graph and its blocks. `of_model` adds those on the model's Python state."""
    metadata, wiring = metadata_nodes(graph), Wiring(graph)
    views = [guard for guard in map(view, wiring.order) if guard is not None]
    return [
        _listed(guard, metadata, wiring) for guard in views if of_model or not isinstance(guard, Unchanged)
    ]


def _listed(guard: GuardNode, metadata: set[Node], wiring: Wiring) -> Guard:
    patterns = [clause.pattern for clause in guard.clauses] if isinstance(guard, Match) else [None]
    specs = tuple(Spec.parse(pattern) if isinstance(pattern, str) else None for pattern in patterns)
    kind, at = guard.kind(metadata), guard.origin
    where = (at.file, at.line, at.function, at.module, path_of(guard.node, wiring))
    return Guard(guard.node, kind, guard.assumed, guard.values, specs, guard.description, *where)
