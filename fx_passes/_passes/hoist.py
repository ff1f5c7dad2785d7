"""`hoist_guards`: checks on the inputs what interior guards would find out later."""

import dataclasses
from collections.abc import Iterator

from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from fx_passes._analysis.gradients import changes_mode
from fx_passes._analysis.sizes.algebra import Eq
from fx_passes._analysis.sizes.expressions import PYTHON, Condition, fold, symbols_in, text_of
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._analysis.sizes.symbols import Source, Symbols
from fx_passes._analysis.spec_check import Verdict
from fx_passes._graph.calls import torch_call
from fx_passes._graph.effects import Effect, effect_of
from fx_passes._graph.guard_nodes import Clause, GuardNode, views_in
from fx_passes._graph.guard_writing import add_match, add_require
from fx_passes._graph.guards import opening
from fx_passes._graph.nodes import add_size, input_nodes, metadata_nodes, operation_name
from fx_passes._graph.operations import MEASURES, Measure
from fx_passes._graph.removal import removable
from fx_passes._graph.rewrite import rewritten
from fx_passes._passes.prove import Proofs
from fx_passes._runtime.report import GuardReport
from tensorlike import Spec
from tensorlike._internal import Origin

# What stays the same after a write to a value's elements or entries.
_LASTING: set[Measure] = {Measure.SHAPE, Measure.RANK, Measure.COUNT, Measure.DTYPE, Measure.DEVICE}


def hoist_guards(traced: GraphModule) -> GraphModule:
    """A module whose metadata guards all stand before its first operation, wherever that is equivalent.

    A guard on a computed tensor becomes a condition on the inputs, or none if it cannot fail. For that, the
    inputs need guards that fix their ranks. One leaves a branch or a loop only if the inputs' sizes tell
    when it runs, which then becomes a part of its condition. `meta["hoist_guards"]` is a `GuardReport`.

    >>> def scores(x):
    ...     tl.assert_shape(x, "rows columns")
    ...     return tl.assert_shape(x.t(), "4 _")
    >>> hoisted = fx_passes.hoist_guards(torch.fx.symbolic_trace(scores))
    >>> [guard.description for guard in fx_passes.list_guards(hoisted)]
    ['x: [rows columns] library=torch', 'x: [_ 4 ...]']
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
    replaced = {n for n in proofs.guards.keys() - start - proved if _is_about_inputs(n, proofs, start)}
    doomed = removable(graph, proved | replaced)
    with graph.inserting_before(next(node for node in graph.nodes if node not in start)):
        for node in proofs.guards:
            if node in replaced and node in doomed:
                _Conditions(proofs.views[node], proofs, graph).write()
    report, hoisted = proofs.remove(doomed, moved), (replaced & doomed) | (moved - doomed)
    return dataclasses.replace(report, proved=proofs.texts(proved & doomed), hoisted=proofs.texts(hoisted))


def _move_input_guards_up(module: GraphModule) -> set[Node]:
    """Moves the guards that read only the inputs' metadata, up to where anything may have changed that."""
    graph = module.graph
    start, guards = opening(graph), views_in(graph)
    early, inputs, metadata = set(start), input_nodes(graph), metadata_nodes(graph)
    movable = {n for n, guard in guards.items() if guard.may_move and guard.kind(metadata) != "value"}
    later = list(graph.nodes)[len(start) :]
    used: set[Node] = set()  # these may have other entries afterwards, or need gradients
    for node in later:
        effect = effect_of(node, torch_call(node, module))
        if effect >= Effect.UNKNOWN:
            break
        if effect is not Effect.NONE or changes_mode(node):
            movable -= {later for later in movable - early if guards[later].reads_gradients}
        is_read = node in metadata or node in inputs or node in movable
        lasts = guards[node].survives_writes if node in guards else _reads_what_lasts(node)
        if is_read and (lasts or used.isdisjoint(node.all_input_nodes)) and early >= {*node.all_input_nodes}:
            early.add(node)
        elif not (node in guards or node in metadata):
            used.update(node.all_input_nodes)
    moving = early.intersection(later, movable)
    for node in reversed(later):
        if not moving.isdisjoint(node.users):
            moving.add(node)
    first_operation = next(node for node in later if node not in moving)
    for node in later:
        if node in moving:
            first_operation.prepend(node)
    return moving & movable


def _reads_what_lasts(node: Node) -> bool:
    is_member = node.op == "call_method" or node.target is getattr
    return is_member and MEASURES.get(operation_name(node)) in _LASTING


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

    def __init__(self, guard: GuardNode, proofs: Proofs, graph: Graph) -> None:
        self._verdict: Verdict = proofs.verdict(guard.node)
        self._symbols: Symbols = proofs.analysis(guard.node).symbols
        self._graph = graph
        self._assumed: bool = guard.assumed
        reason = "\n  ".join(filter(None, [f"needed for {guard.description}", guard.origin.message]))
        self._origin: Origin = guard.origin._replace(label="", message=reason)

    def write(self) -> None:
        for dtypes, allowed in self._verdict.dtypes:
            assert dtypes.source is not None
            self._match([(dtypes.source, dtypes.source.name, Spec(dtype=allowed))])
        for condition in self._verdict.conditions:
            if axes := list(self._as_axes(condition)):
                self._match([(s.node, s.label, Spec((*[None] * s.axis, size, ...))) for s, size in axes])
            else:
                self._require(condition)

    def _as_axes(self, condition: Condition) -> Iterator[tuple[Source, int | str]]:
        """The sizes that `condition` fixes, or sets equal to each other."""
        sizes = sorted(symbols_in(condition), key=str)
        if not isinstance(condition, Eq):
            return
        known = SizeSolver([condition])
        values = {known.simplified(size) for size in sizes}
        if len(values) != 1 or not known.decide(condition):
            return
        (fixed,) = values
        if isinstance(fixed, int) and len(sizes) == 1:
            yield self._symbols.sources[sizes[0]], fixed
        elif fixed in sizes and len(sizes) == 2:
            name = self._symbols.names.get(fixed, "n")
            yield from ((self._symbols.sources[size], name if name.isidentifier() else "n") for size in sizes)

    def _match(self, wanted: list[tuple[Node | None, str, Spec]]) -> None:
        clauses = [Clause(node, str(spec), self._origin.named(label)) for node, label, spec in wanted]
        add_match(self._graph, clauses, self._assumed)

    def _require(self, condition: Condition) -> None:
        sources = {size: self._symbols.sources[size] for size in sorted(symbols_in(condition), key=str)}
        names = {size: f"{source.label}.shape[{source.axis}]" for size, source in sources.items()}
        sizes = {size: add_size(self._graph, source.node, source.axis) for size, source in sources.items()}
        expected = text_of(condition, names.__getitem__).replace("{", "{{").replace("}", "}}")
        template = f"expected {expected}, got {' and '.join(['{}'] * len(sizes))}"
        tracer = GraphAppendingTracer(self._graph)
        holds: Proxy = fold(condition, lambda size: Proxy(sizes[size], tracer), PYTHON)
        add_require(self._graph, holds.node, template, sizes.values(), self._origin, self._assumed)
