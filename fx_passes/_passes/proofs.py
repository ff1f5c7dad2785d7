"""Which guards of a graph cannot fail, and what that rests on."""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fx_passes._analysis.interpreter import Analysis, Scenario
from fx_passes._analysis.spec_check import CATEGORY, DEVICE, DTYPE, Verdict
from fx_passes._graph.guards import Guard, arguments_of, guards_in, input_nodes, is_unconditional
from fx_passes._graph.removal import removable, remove_guards
from fx_passes._live.facts import Fact
from fx_passes._live.module import FollowingModule
from fx_passes._live.places import MISSING
from fx_passes._live.state import module_place
from fx_passes._live.state_nodes import value_at
from fx_passes._passes.layers import expire_with, layer_facts
from fx_passes._runtime.premises import ADVICE, premises, premises_text
from tensorlike import Spec
from tensorlike._internal import Origin

_LAYERS = "the layers keep their classes, settings, shapes and hooks, and the model its sizes (guarded)"


class Proofs:
    """A guard that runs at every level is judged without the checks, since a user can switch those off."""

    def __init__(self, module: GraphModule) -> None:
        self._module = module
        self.guards: dict[Node, Guard] = {guard.node: guard for guard in guards_in(module.graph)}
        self._by_level: dict[bool, Analysis] = {
            checks: Analysis(module, Scenario(proving=True, checks=checks))
            for checks in {not is_unconditional(node) for node in self.guards}
        }

    def analysis(self, guard: Node) -> Analysis:
        return self._by_level[not is_unconditional(guard)]

    def verdict(self, guard: Node) -> Verdict:
        return self.analysis(guard).verdicts[guard]

    def proved(self) -> set[Node]:
        return removable(self._module.graph, [node for node in self.guards if self.verdict(node).is_proved])

    def remove(self, doomed: Collection[Node], moved: Collection[Node] = ()) -> tuple[str, ...]:
        """Erases guards on the strength of their verdicts, guards what those rest on, and lists that."""
        assert isinstance(self._module, FollowingModule)
        basis = _Basis(self._module)
        basis.add_layers(
            self._module.graph.find_nodes(op="call_module") if moved else (),
            any(map(is_unconditional, moved)),
        )
        for checks, analysis in self._by_level.items():
            basis.add(
                analysis, [node for node in doomed if self.analysis(node) is analysis], assumed=not checks
            )
        statements = basis.enforce(self.guards)
        # An operation that only a guard looks at may reject an input too.
        infallible = set().union(*(analysis.infallible for analysis in self._by_level.values()))
        remove_guards(self._module.graph, doomed, only=infallible)
        return statements


class _Basis:
    """Gathers what some verdicts rest on, from the nodes that they or earlier guards looked at."""

    def __init__(self, module: FollowingModule) -> None:
        self._module = module
        self._clauses: dict[tuple[Node, int], None] = {}
        self._state: dict[str, dict[str, object]] = {}  # the options of each tensor's Spec
        self._default_dtype: torch.dtype | None = None
        self._first: Node | None = None
        self._assumed = self._facts_are_assumed = False
        self._facts: list[Fact] = []
        self._operands: set[Node] = set()  # of the operations that a proof goes through

    def add_layers(self, calls: Collection[Node], assumed: bool) -> None:
        """Those that a guard is taken past. Another layer in the place of one might write or reshape."""
        self._facts_are_assumed |= assumed
        for node in calls:
            self._facts += layer_facts(self._module, node, with_shapes=False)

    def add(self, analysis: Analysis, doomed: Collection[Node], assumed: bool) -> None:
        if doomed:
            last = max(doomed)
            self.add_layers(
                [node for node in analysis.values if node.op == "call_module" and node < last], assumed
            )
        doomed = {node for node in doomed if not analysis.verdicts[node].is_repeat}
        wanted: dict[Node, set[str]] = {}
        in_play: set[str] | None = None  # what the doomed guards from here on look at
        for node in reversed(analysis.values):
            verdict = analysis.verdicts.get(node)
            if verdict is not None and node in doomed:
                in_play = (in_play or set()) | verdict.reads
                self._first = node if verdict.reads - {CATEGORY} else self._first
            if verdict is not None and in_play is not None:
                # A guard that stays tells of its own tensor afresh, but what it says of sizes reaches others.
                wanted.setdefault(node, set()).update(verdict.reads if node in doomed else ())
            if node in wanted:
                self._take(node, analysis, wanted[node], assumed)
                for source in node.all_input_nodes:
                    is_scope = source in analysis.verdicts
                    aspects = wanted[node] - ({CATEGORY} if analysis.absorbs(node, source) else set())
                    wanted.setdefault(source, set()).update(() if is_scope else aspects)

    def _take(self, node: Node, analysis: Analysis, aspects: set[str], assumed: bool) -> None:
        reliance = analysis.reliance[node]
        self._clauses.update(dict.fromkeys(reliance.clauses))
        self._facts += [*reliance.facts, *reliance.facts_for_category * (CATEGORY in aspects)]
        if reliance.on_precision:  # as every operation does that was worked out by torch's rules
            self._operands.update(node.all_input_nodes)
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
        tensor: torch.Tensor = value_at(module_place(path), operator.attrgetter(path)(self._module))
        return tensor

    def enforce(self, guards: dict[Node, Guard]) -> tuple[str, ...]:
        state = self._module._followed_state
        known = [
            fact
            for fact in self._facts
            if value_at(fact.place, state.at(fact.place)) is not MISSING or fact.expected is MISSING
        ]
        expire_with(
            self._module,
            known,
            "a proof",
            self._facts_are_assumed,
            self._operands & input_nodes(self._module.graph),
        )
        statements = [_LAYERS] * bool(known)
        for node, index in self._clauses:
            clauses = list(arguments_of(node)["clauses"])
            pattern, label, *rest = clauses[index]
            clauses[index] = (str(Spec.parse(pattern).replace(library="torch")), label, *rest)
            node.update_arg(1, tuple(clauses))
            statements.append(f"{label} is a torch tensor, not another library's array (guarded)")
        if self._first is not None and (self._state or self._default_dtype is not None):
            statements += [f"{text} (guarded)" for text in self._add_guard(guards[self._first])]
        return tuple(statements)

    def _add_guard(self, proved: Guard) -> list[str]:
        graph, origin = self._module.graph, Origin("", proved.file, proved.line, proved.function)
        paths = sorted(self._state)
        specs = [str(Spec().replace(**self._state[path])) for path in paths]
        clauses = tuple(
            (spec, *origin._replace(label=path, message=ADVICE))
            for path, spec in zip(paths, specs, strict=True)
        )
        anchor = next(iter(graph.find_nodes(op="placeholder")), None)
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            state = tuple(graph.create_node("get_attr", path) for path in paths)
            keywords: dict[str, Any] = {"assumed": True} if self._assumed else {}
            graph.call_function(
                premises, (anchor, self._default_dtype, state, clauses, tuple(origin)[:4]), keywords
            )
        return premises_text(self._default_dtype, clauses)
