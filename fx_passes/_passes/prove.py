"""`prove_guards`: finds the guards that cannot fail, removes them, and guards what the proofs rest on."""

import dataclasses
from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from fx_passes._analysis.interpreter import Analysis, Scenario
from fx_passes._analysis.model_values import attribute_at
from fx_passes._analysis.spec_check import CATEGORY, DEVICE, DTYPE, Verdict
from fx_passes._graph.blocks import all_nodes
from fx_passes._graph.guard_nodes import Clause, GuardNode, Match, view
from fx_passes._graph.guard_writing import add_premises, write_match
from fx_passes._graph.guards import Guard, guards_in
from fx_passes._graph.nodes import first_after_inputs, input_nodes
from fx_passes._graph.removal import removable, remove_guards
from fx_passes._graph.rewrite import rewritten
from fx_passes._live.facts import Fact
from fx_passes._live.module import FollowingModule
from fx_passes._live.places import MISSING
from fx_passes._live.state_nodes import value_at
from fx_passes._passes.layers import expire_with, layer_facts
from fx_passes._runtime.premises import ADVICE
from fx_passes._runtime.report import GuardReport
from tensorlike import Spec
from tensorlike._internal import Origin

_LAYERS = "the layers keep their classes, settings, shapes and hooks, and the model its sizes (guarded)"


def prove_guards(traced: GraphModule) -> GraphModule:
    """A module without the guards that earlier ones imply. It accepts the same inputs, at sizes 0 and 1 too.

    Where a proof rests on dtypes or devices, one guard in their place raises under autocast, or once the
    module has been cast or moved. `meta["prove_guards"]` is a `GuardReport`.

    >>> def transpose(x):
    ...     return tl.assert_shape(tl.assert_shape(x, "n 4").t(), "4 n")
    >>> lean = fx_passes.prove_guards(torch.fx.symbolic_trace(transpose))
    >>> len(lean.meta["prove_guards"].proved), [str(guard.specs[0]) for guard in fx_passes.list_guards(lean)]
    (1, ['[n 4] library=torch'])
    """

    def edit(module: GraphModule) -> None:
        module.meta["prove_guards"] = (proofs := Proofs(module)).remove(proofs.proved())

    return rewritten(traced, edit)


class Proofs:
    """The verdict of each guard. One that runs at every level cannot rest on checks, which may be off."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self.guards: dict[Node, Guard] = {guard.node: guard for guard in guards_in(module.graph)}
        self.views: dict[Node, GuardNode] = {n: found for n in self.guards if (found := view(n)) is not None}
        self._by_level: dict[bool, Analysis] = {
            checks: Analysis(module, Scenario(proving=True, checks=checks))
            for checks in {not self.views[node].is_unconditional for node in self.guards}
        }

    def analysis(self, guard: Node) -> Analysis:
        return self._by_level[not self.views[guard].is_unconditional]

    def verdict(self, guard: Node) -> Verdict:
        return self.analysis(guard).verdicts[guard]

    def proved(self) -> set[Node]:
        return removable(self._module.graph, [node for node in self.guards if self.verdict(node).is_proved])

    def texts(self, nodes: Collection[Node]) -> tuple[str, ...]:
        return tuple(str(guard) for node, guard in self.guards.items() if node in nodes)

    def remove(self, doomed: Collection[Node], moved: Collection[Node] = ()) -> GuardReport:
        """Erases guards on the strength of their verdicts, and guards what those and the `moved` rest on."""
        assert isinstance(self._module, FollowingModule)
        basis, graph = _Basis(self._module), self._module.graph
        if moved:
            is_assumed = any(self.views[node].is_unconditional for node in moved)
            basis.add_layers([node for node in all_nodes(graph) if node.op == "call_module"], is_assumed)
        for checks, analysis in self._by_level.items():
            basis.add(analysis, [node for node in doomed if self.analysis(node) is analysis], not checks)
        rests_on = basis.enforce()
        # An operation that only a guard looks at may reject an input too.
        infallible = set().union(*(analysis.infallible for analysis in self._by_level.values()))
        remove_guards(graph, doomed, only=infallible)
        return GuardReport(self.texts(doomed), kept=tuple(map(str, guards_in(graph))), rests_on=rests_on)


class _Basis:
    """Gathers what some verdicts rest on, from the nodes that they or earlier guards looked at."""

    def __init__(self, module: FollowingModule) -> None:
        self._module = module
        self._clauses: dict[tuple[Node, int], None] = {}
        self._state: dict[str, dict[str, object]] = {}  # the options of each tensor's Spec
        self._default_dtype: torch.dtype | None = None
        self._first: Origin | None = None  # of the first doomed guard that looks at a dtype or a device
        self._assumed = self._facts_are_assumed = False
        self._facts: list[Fact] = []
        self._operands: set[Node] = set()  # of the operations that a proof goes through

    def add_layers(self, calls: Collection[Node], assumed: bool) -> None:
        """Adds the layers that a guard is taken past. Another in the place of one might write or reshape."""
        self._facts_are_assumed |= assumed
        for node in calls:
            self._facts += layer_facts(self._module, node, with_shapes=False)

    def add(self, analysis: Analysis, doomed: Collection[Node], assumed: bool) -> None:
        if not doomed:
            return
        wiring = analysis.wiring
        last = max(map(wiring.horizon, doomed))
        self.add_layers([n for n, at in wiring.order.items() if n.op == "call_module" and at < last], assumed)
        # Whether the guard that another repeats has run may rest on a branch.
        doomed = [node for node in doomed if wiring.controls or not analysis.verdicts[node].is_repeat]
        last = max(map(wiring.horizon, doomed), default=-1)
        # A guard that stays tells of its own tensor afresh, but what it says of sizes reaches others.
        wanted = {node: set[str]() for node in analysis.verdicts if wiring.order[node] <= last}
        for node in wiring.controls:
            wanted[node] = set().union(*(analysis.reliance[n].reads for n in wiring.ancestors([node])))
        for node in sorted(doomed, key=wiring.order.__getitem__, reverse=True):
            wanted[node] |= (reads := analysis.verdicts[node].reads)
            self._first = analysis.guards[node].origin if reads - {CATEGORY} else self._first
        pending = list(wanted)
        while pending:
            node = pending.pop()
            for source in wiring.sources(node):
                aspects = wanted[node] - ({CATEGORY} if analysis.absorbs(node, source) else set())
                aspects = set() if source in analysis.verdicts else aspects  # which is a scope
                if source not in wanted or not aspects <= wanted[source]:
                    wanted.setdefault(source, set()).update(aspects)
                    pending.append(source)
        for node in sorted(wanted, key=wiring.order.__getitem__, reverse=True):
            self._take(node, analysis, wanted[node], assumed)
        if self._first is None and any(wanted[node] - {CATEGORY} for node in wiring.controls):
            self._first = analysis.guards[doomed[0]].origin

    def _take(self, node: Node, analysis: Analysis, aspects: set[str], assumed: bool) -> None:
        reliance = analysis.reliance[node]
        self._clauses.update(dict.fromkeys(reliance.clauses))
        self._facts += [*reliance.facts, *reliance.facts_for_category * (CATEGORY in aspects)]
        if reliance.on_precision:  # as every operation does that was worked out by torch's rules
            self._operands.update(analysis.wiring.origins(node.all_input_nodes))
        if node.op == "call_module":
            self._facts += layer_facts(self._module, node, with_shapes=True)
        dtypes, devices = reliance.dtypes * (DTYPE in aspects), reliance.devices * (DEVICE in aspects)
        for path in dtypes:
            self._state.setdefault(path, {})["dtype"] = self._tensor(path).dtype
        for path in devices:
            self._state.setdefault(path, {})["device"] = self._tensor(path).device.type
        on_precision = reliance.on_precision and DTYPE in aspects
        if on_precision:
            self._default_dtype = torch.get_default_dtype()
        self._assumed |= assumed and bool(on_precision or dtypes or devices)

    def _tensor(self, path: str) -> torch.Tensor:
        tensor = attribute_at(self._module, path)
        assert isinstance(tensor, torch.Tensor)
        return tensor

    def enforce(self) -> tuple[str, ...]:
        """Adds guards for all that has been gathered, and returns it in words."""
        state = self._module._followed_state
        known = [
            fact
            for fact in self._facts
            if value_at(fact.place, state.at(fact.place)) is not MISSING or fact.expected is MISSING
        ]
        inputs = self._operands & input_nodes(self._module.graph)
        expire_with(self._module, known, "a proof", self._facts_are_assumed, inputs)
        statements = [_LAYERS] * bool(known) + [_admit_only_torch(*clause) for clause in self._clauses]
        if self._first is not None and (self._state or self._default_dtype is not None):
            statements += [f"{text} (guarded)" for text in self._add_premises(self._first)]
        return tuple(statements)

    def _add_premises(self, proved: Origin) -> list[str]:
        graph, clauses = self._module.graph, []
        with graph.inserting_before(first_after_inputs(graph)):
            for path, options in sorted(self._state.items()):
                spec, origin = str(Spec().replace(**options)), Origin.at(proved.site, path, ADVICE)
                clauses.append(Clause(graph.create_node("get_attr", path), spec, origin))
            guard = add_premises(graph, self._default_dtype, clauses, Origin.at(proved.site), self._assumed)
        return guard.statements


def _admit_only_torch(node: Node, index: int) -> str:
    """Makes a clause of a `match` reject other libraries' arrays, and says so."""
    match = view(node)
    assert isinstance(match, Match)
    clauses = list(match.clauses)
    value, pattern, origin = clauses[index]
    clauses[index] = Clause(value, str(Spec.parse(str(pattern)).replace(library="torch")), origin)
    write_match(dataclasses.replace(match, clauses=tuple(clauses)))
    return f"{origin.label} is a torch tensor, not another library's array (guarded)"
