"""`hoist_guards`: checks on the inputs what interior guards would find out later."""

from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from fx_passes._analysis.sizes.algebra import sympy
from fx_passes._analysis.sizes.expressions import PYTHON, Condition, fold, symbols_in, text_of
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._analysis.sizes.symbols import Source, Symbols
from fx_passes._analysis.spec_check import Verdict
from fx_passes._graph.calls import torch_call
from fx_passes._graph.effects import Effect, effect_of
from fx_passes._graph.guards import (
    Guard,
    arguments_of,
    guards_in,
    input_nodes,
    is_guard,
    metadata_nodes,
    opening,
)
from fx_passes._graph.removal import removable
from fx_passes._graph.rewrite import rewritten
from fx_passes._passes.proofs import Proofs
from fx_passes._runtime.report import GuardReport
from tensorlike import Spec
from tensorlike._internal import Origin, _nodes

_LASTING = ("shape", "size", "ndim", "dim", "numel", "dtype", "device")
_MOVABLE: tuple[Any, ...] = (_nodes.match, _nodes.match_options, _nodes.require, _nodes.has_type)


def hoist_guards(traced: GraphModule) -> GraphModule:
    """A module whose metadata guards all stand before its first operation, wherever that is equivalent.

    A guard on a computed tensor becomes a condition on the inputs, or none if it cannot fail. For that, the
    inputs need guards that fix their ranks. `meta["hoist_guards"]` is a `GuardReport`.
    """

    def edit(module: GraphModule) -> None:
        module.meta["hoist_guards"] = hoist(module)

    return rewritten(traced, edit)


def hoist(module: GraphModule) -> GuardReport:
    graph = module.graph
    moved = _move_input_guards_up(module)
    proofs: Proofs = Proofs(module)
    start = set(opening(graph))
    proved = {node for node in proofs.guards if proofs.verdict(node).is_proved}
    replaced = {
        node for node in proofs.guards.keys() - start - proved if _is_about_inputs(node, proofs, start)
    }
    doomed = removable(graph, proved | replaced)
    with graph.inserting_before(next(node for node in graph.nodes if node not in start)):
        for node, guard in proofs.guards.items():
            if node in replaced and node in doomed:
                _Conditions(guard, proofs).write()
    rests_on = proofs.remove(doomed, moved)

    def listed(nodes: set[Node]) -> tuple[str, ...]:
        return tuple(str(guard) for node, guard in proofs.guards.items() if node in nodes)

    return GuardReport(
        proved=listed(proved & doomed),
        hoisted=listed((replaced & doomed) | (moved - doomed)),
        kept=tuple(map(str, guards_in(graph))),
        rests_on=rests_on,
    )


def _move_input_guards_up(module: GraphModule) -> set[Node]:
    """Moves the guards that read only the inputs' metadata, up to where anything may have changed that."""
    graph = module.graph
    start = opening(graph)
    early, inputs, metadata = set(start), input_nodes(graph), metadata_nodes(graph)
    guards = {
        g.node for g in guards_in(graph) if g.kind in ("metadata", "type") and g.node.target in _MOVABLE
    }
    later = list(graph.nodes)[len(start) :]
    used: set[Node] = set()  # these may have other entries afterwards, or need gradients
    for node in later:
        if effect_of(node, torch_call(node, module)) >= Effect.UNKNOWN:
            break
        is_read = node in metadata or node in inputs or node in guards
        is_current = _reads_what_lasts(node) or used.isdisjoint(node.all_input_nodes)
        if is_read and is_current and early.issuperset(node.all_input_nodes):
            early.add(node)
        elif not (is_guard(node) or node in metadata):
            used.update(node.all_input_nodes)
    moving = early.intersection(later, guards)
    for node in reversed(later):
        if not moving.isdisjoint(node.users):
            moving.add(node)
    first_operation = next(node for node in later if node not in moving)
    for node in later:
        if node in moving:
            first_operation.prepend(node)
    return moving & guards


def _reads_what_lasts(node: Node) -> bool:
    """Whether it gives the same after a write to its operand's elements or entries."""
    if node.target is _nodes.match:
        return all(isinstance(clause[0], str) for clause in arguments_of(node)["clauses"])
    name = node.args[1] if node.target is getattr else node.target
    return name in _LASTING or node.target in (_nodes.match_options, _nodes.has_type)


def _is_about_inputs(node: Node, proofs: Proofs, start: set[Node]) -> bool:
    verdict, sources = proofs.verdict(node), proofs.analysis(node).symbols.sources
    axes = [sources.get(size) for condition in verdict.conditions for size in symbols_in(condition)]
    return (
        not (verdict.is_open or verdict.problems)
        and all(axis is not None and axis.node in start and axis.guard in start for axis in axes)
        and all(dtypes.source in start for dtypes, _ in verdict.dtypes)
    )


class _Conditions:
    """Writes what one guard needs of the inputs: as a Spec where one can say it, and else as arithmetic."""

    def __init__(self, guard: Guard, proofs: Proofs) -> None:
        self._verdict: Verdict = proofs.verdict(guard.node)
        self._symbols: Symbols = proofs.analysis(guard.node).symbols
        self._graph: Graph = guard.node.graph
        arguments = arguments_of(guard.node)
        origin = Origin(*(arguments.get("origin") or arguments["clauses"][0][1:]))
        reason = f"needed for {guard.description}" + (f"\n  {origin.message}" if origin.message else "")
        self._origin: Origin = origin._replace(label="", message=reason)
        self._keywords: dict[str, Any] = {"assumed": True} if guard.assumed else {}

    def write(self) -> None:
        for dtypes, allowed in self._verdict.dtypes:
            assert dtypes.source is not None
            self._match([(dtypes.source, dtypes.source.name, Spec(dtype=allowed))])
        for condition in self._verdict.conditions:
            axes = list(self._as_axes(condition))
            if axes:
                self._match([(s.node, s.label, Spec((*[None] * s.axis, size, ...))) for s, size in axes])
            else:
                self._require(condition)

    def _as_axes(self, condition: Condition) -> Iterator[tuple[Source, int | str]]:
        """The sizes that `condition` fixes, or sets equal to each other."""
        sizes = sorted(symbols_in(condition), key=str)
        if isinstance(condition, sympy.Eq):
            known = SizeSolver([condition])
            values = {known.simplified(size) for size in sizes}
            if (
                len(values) == 1
                and known.decide(condition)
                and ((fixed := values.pop()) in sizes or len(sizes) == 1)
            ):
                is_exact = type(fixed) is int or len(sizes) == 2
                name = self._symbols.names.get(fixed, "n")
                text = fixed if type(fixed) is int else name if name.isidentifier() else "n"
                yield from ((self._symbols.sources[size], text) for size in sizes if is_exact)

    def _match(self, subjects: list[tuple[Any, str, Spec]]) -> None:
        clauses = tuple((str(spec), *self._origin.named(label)) for _, label, spec in subjects)
        self._graph.call_function(
            _nodes.match, (tuple(node for node, _, _ in subjects), clauses), self._keywords
        )

    def _require(self, condition: Condition) -> None:
        tracer = GraphAppendingTracer(self._graph)
        sources = {size: self._symbols.sources[size] for size in sorted(symbols_in(condition), key=str)}
        names = {size: f"{source.label}.shape[{source.axis}]" for size, source in sources.items()}
        sizes = {size: _size(source, tracer) for size, source in sources.items()}
        expected = text_of(condition, names.__getitem__).replace("{", "{{").replace("}", "}}")
        template = f"expected {expected}, got {' and '.join(['{}'] * len(sizes))}"
        holds = fold(condition, sizes.__getitem__, PYTHON)
        shown = tuple(size.node for size in sizes.values())
        self._graph.call_function(
            _nodes.require, (holds.node, template, shown, tuple(self._origin)), self._keywords
        )


def _size(source: Source, tracer: GraphAppendingTracer) -> Any:
    assert source.node is not None
    tensor: Any = Proxy(source.node, tracer)
    return tensor.shape[source.axis]
