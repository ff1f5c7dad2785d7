"""`verify`: finds the guards that must fail and the shapes that cannot fit, without data."""

import collections
import dataclasses
import itertools
import operator
import os
import re
import warnings
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from fx_passes._analysis.interpreter import Analysis
from fx_passes._analysis.knowledge import Step, Way
from fx_passes._analysis.sizes.algebra import Eq
from fx_passes._analysis.sizes.expressions import Condition, Size, symbols_in, text_of
from fx_passes._analysis.sizes.facts import TensorFacts
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._analysis.visits import Visit
from fx_passes._graph.guard_nodes import Match, Unchanged
from fx_passes._graph.nodes import input_nodes, metadata_nodes, target_name
from fx_passes._graph.path_text import control_text, loop_text
from fx_passes._graph.wiring import Wiring
from fx_passes._passes.infer import Specs, Traced, analyses, analyses_of, failing
from fx_passes._sandbox.code.diagnostics import Diagnostic, Effect
from fx_passes._torch_private.graphs import definition_site
from tensorlike import GuardError
from tensorlike._internal import Origin, Site

_MOST_WITNESSES = 6
_MOST_PATHS, _MOST_NODES = 32, 20_000  # the latter over all paths
_ADDS_AN_AXIS = ("unsqueeze", "view", "reshape", "getitem")


def verify(traced: Traced, specs: "Specs | None" = None) -> Traced:
    """Raises one `GuardError` for all guards that must fail and shapes that cannot fit; returns `traced`.

    It warns of `[batch, 1]` broadcast against `[batch]`, and of what works for only one batch size.
    A finding names the sides and the round on which it lies. `specs` is as for `infer_shapes`.

    >>> traced = torch.fx.symbolic_trace(lambda x: tl.assert_shape(x.sum(0), "3"))
    >>> fx_passes.verify(traced, ["f32[batch 4]"])
    Traceback (most recent call last):
    tensorlike.GuardError: x.sum(0): expected [3], got f32[4]
      at ...
    """
    found = findings(traced, specs)
    for doubt in (finding for finding in found if finding.effect == "warning"):
        warnings.warn_explicit(str(doubt), UserWarning, doubt.site.file or "<graph>", doubt.site.line)
    errors = [str(finding) for finding in found if finding.effect == "error"]
    if errors:
        raise GuardError("\n".join([f"{len(errors)} faults"] * (len(errors) > 1) + errors))
    return traced


def findings(traced: GraphModule, specs: "Specs | None" = None) -> list[Diagnostic]:
    """What `verify` would raise or warn of, in the order of the graph."""
    return findings_in(traced, analyses(traced, specs))


def findings_in(traced: GraphModule, found: list[Analysis]) -> list[Diagnostic]:
    """Also follows each side of a branch alone, where the sides give different shapes or dtypes."""
    results = _findings_on_path(traced, found)
    most = min(_MOST_PATHS, max(2, _MOST_NODES // len(found[0].visits)))
    pending = collections.deque([found[0]])
    tried: set[frozenset[tuple[Node, bool]]] = set()
    while pending:
        analysis = pending.popleft()
        for choice in itertools.product(analysis.lossy, (True, False)):
            choices = frozenset([*analysis.scenario.choices.items(), choice])
            if choices in tried or len(tried) == most:
                continue
            tried.add(choices)
            narrower = analyses_of(traced, dataclasses.replace(analysis.scenario, choices=dict(choices)))
            known = {(each.node, effect) for each in results for effect in (each.effect, "warning")}
            results += [f for f in _findings_on_path(traced, narrower) if (f.node, f.effect) not in known]
            pending.append(narrower[0])
    order = found[0].wiring.order
    return sorted(results, key=lambda each: order[each.node] if each.node else 0)


def _findings_on_path(traced: GraphModule, found: list[Analysis]) -> list[Diagnostic]:
    analysis = found[0]
    errors = set.intersection(*map(failing, found))
    excuses = _excuses(traced, analysis, errors)
    inputs, data = input_nodes(traced.graph), _data_nodes(traced, analysis.wiring)
    results = []
    site = Site(*definition_site(traced.graph))
    for node, visits in analysis.visits.items():
        guard = analysis.guards.get(node)
        # Where the tracer recorded no line, the nearest one before it stands in.
        site = Site.of_node(node) or site
        if guard is not None and guard.origin.file and not isinstance(guard, Unchanged):
            site = guard.origin.site
        said: set[str] = set()
        for visit in visits:
            with analysis.symbols.using(visit.solver):
                faults = list(_errors(visit, analysis, site)) if node in errors and visit.fails else []
                doubts = [*_pins(visit, analysis, inputs), *_broadcasts(visit, analysis, data)]
            path = _path_text(visit, analysis.wiring) if faults or doubts else ""
            caveat = f"\n  this works only if {excuses[node]}" if node in excuses else ""
            if faults and _may_be_impossible(visit, analysis.wiring):
                caveat += "\n  this works only if no call takes that path"
            for problem, place in faults:
                effect: Effect = "warning" if caveat else "error"
                results.append(Diagnostic(place, problem + path + caveat, "verify", effect, node=node))
            results += [
                Diagnostic(site, d + path, "verify", "warning", node=node) for d in doubts if d not in said
            ]
            said.update(doubts)
            if faults:
                break
    return results


def _steps(visit: Visit) -> list[Step]:
    inside = {step.control.node for step in visit.path}
    return [*(step for step in visit.chosen if step.control.node not in inside), *visit.path]


def _path_text(visit: Visit, wiring: Wiring) -> str:
    """A line for each turn that leads to a node."""
    lines = []
    for control, way, *_ in _steps(visit):
        if way not in (Way.TRUE, Way.FALSE):
            lines.append(f"in {way.value} of {loop_text(control)}")
        elif not control.is_loop:
            site = Site.of_node(control.node)
            where = f" at {os.path.basename(site.file)}:{site.line}" if site else ""
            lines.append(f"where `{control_text(control, wiring)}` is {way.value}{where}")
        elif way is Way.FALSE:
            lines.append(f"where {loop_text(control)} has no rounds")
    return "".join(f"\n  {line}" for line in lines)


def _may_be_impossible(visit: Visit, wiring: Wiring) -> bool:
    """Whether two tests on the path, which were traced apart, may be related in a way that is not known."""
    inside = {step.control.node for step in visit.path}
    unsure = [s.control.node for s in _steps(visit) if s.condition is None and s.way in (Way.TRUE, Way.FALSE)]
    roots = {
        node: {n for n in wiring.ancestors([node]) if n.op == "placeholder" and n.graph not in wiring.parents}
        for node in unsure
    }
    return any(roots[a] & roots[b] for a, b in itertools.combinations(unsure, 2) if not inside >= {a, b})


def _excuses(traced: GraphModule, analysis: Analysis, errors: set[Node]) -> dict[Node, str]:
    """For each error that goes away where some sizes are 1, which those are. The analysis starts at 2."""
    symbols, not_empty = analysis.symbols, SizeSolver(least=1)
    failures = [next(v for v in own if v.fails) for node, own in analysis.visits.items() if node in errors]
    values = [value for visit in failures for value in visit.operands.values()]
    seen = [size for value in values if isinstance(value, TensorFacts) for size in value.shape or ()]
    sizes = [
        size
        for size in dict.fromkeys([*seen, *symbols.sources])
        if symbols_in(size) and not_empty.decide(Eq(size, 1)) is not False
    ]
    derived = [size for size in sizes if size not in symbols.sources]
    trials = dict.fromkeys([*((size,) for size in sizes[:_MOST_WITNESSES]), tuple(derived), tuple(sizes)])
    excuses: dict[Node, str] = {}
    for trial in filter(None, trials if errors else ()):
        other = Analysis(traced, dataclasses.replace(analysis.scenario, ones=frozenset(trial)))
        if (still := failing(other)) <= failing(analysis):
            excuse = " and ".join(f"{symbols.names.get(size) or symbols.text(size)} is 1" for size in trial)
            # It is no excuse that such a size takes another path.
            passing = [v.node for v in failures if v.node not in still and _is_reached(v, other)]
            excuses = dict.fromkeys(passing, excuse) | excuses
    return excuses


def _is_reached(visit: Visit, analysis: Analysis) -> bool:
    def turns(each: Visit) -> set[tuple[Node, bool]]:
        steps = [step for step in _steps(each) if step.way is not Way.FALSE or not step.control.is_loop]
        return {(s.control.node, s.way in (Way.TRUE, Way.FIRST)) for s in steps}

    return any(turns(visit) <= turns(other) for other in analysis.visits[visit.node])


def _errors(visit: Visit, analysis: Analysis, site: Site) -> Iterator[tuple[str, Site]]:
    if visit.problem is not None:
        yield f"{_call_text(visit, analysis)}: {visit.problem}", site
    for origin, problem in visit.verdict.problems if visit.verdict else ():
        text = str(Origin(origin.label, message=origin.message or None).failure(problem))
        yield text, origin.site if origin.file else site


def _call_text(visit: Visit, analysis: Analysis) -> str:
    operands = [str(analysis.symbols.inferred(value)) for value in visit.operands.values()]
    return target_name(visit.node) + ("" if visit.node.op == "placeholder" else f"({', '.join(operands)})")


def _pins(visit: Visit, analysis: Analysis, inputs: set[Node]) -> Iterator[str]:
    """Warns of what fixes the batch size, or ties it to another axis of its input: the axes are mixed up."""
    guard, conditions = analysis.guards.get(visit.node), visit.equalities
    if isinstance(guard, Match) and visit.verdict and not (guard.assumed or inputs >= visit.operands.keys()):
        conditions = tuple(visit.verdict.conditions)
    for condition in conditions:
        if _fixes_the_batch(condition, analysis):
            culprit = _call_text(visit, analysis) if guard is None else guard.description
            yield f"{culprit}: this works only if {text_of(condition, analysis.symbols.names.__getitem__)}"


def _fixes_the_batch(condition: Condition, analysis: Analysis) -> bool:
    symbols, sizes = analysis.symbols, symbols_in(condition)
    if not isinstance(condition, Eq) or not sizes <= symbols.names.keys() & symbols.sources.keys():
        return False
    if not (condition.lhs.is_polynomial() and condition.rhs.is_polynomial()):
        return False
    return any(map(symbols.is_batch, sizes)) and len({symbols.sources[size].node for size in sizes}) == 1


def _data_nodes(traced: GraphModule, wiring: Wiring) -> set[Node]:
    """The nodes that depend on the inputs' elements, unlike a mask that is made from `arange`."""
    data, metadata = set(traced.graph.find_nodes(op="placeholder")), metadata_nodes(traced.graph)
    for node in wiring.order:
        if node not in metadata and not data.isdisjoint(wiring.sources(node)):
            data.add(node)
    return data


def _broadcasts(visit: Visit, analysis: Analysis, data: set[Node]) -> Iterator[str]:
    """Warns of `[n, 1]` against `[n]`. That gives `[n, n]`, which a mean or a loss then hides."""
    node, call = visit.node, analysis.calls[visit.node]
    if call is None or visit.problem is not None:
        return
    shapes = {
        source: _shape_of(value, analysis) for source, value in visit.operands.items() if source in data
    }
    result, names = (
        _shape_of(visit.value, analysis),
        analysis.symbols.names,
    )  # a warning can go by names alone
    is_loss = re.search("loss|kl_div", call.name) and not re.search("entropy|nll", call.name)
    for column, shape in shapes.items():
        if len(shape) != 2 or shape[1] != 1 or shape[0] in (0, 1):
            continue
        rows = [
            other
            for row, other in shapes.items()
            if len(other) == 1 and names.get(other[0], other[0]) == names.get(shape[0], shape[0])
            if not _is_column_of(column, row)
        ]
        is_broadcast = any(result == (shape[0], *row) for row in rows) or (rows and is_loss)
        if is_broadcast and node.target is not operator.getitem:
            size = analysis.symbols.text(shape[0])
            yield (
                f"{_call_text(visit, analysis)} broadcasts [{size}, 1] against [{size}], "
                f"which gives [{size}, {size}]\n"
                "  squeeze the last axis of the one, or if this is meant, index the other with [None]"
            )


def _shape_of(value: object, analysis: Analysis) -> tuple[Size, ...]:
    sizes = value.shape if isinstance(value, TensorFacts) else None
    return analysis.symbols.solver.simplified_shape(sizes or ())


def _is_column_of(column: Node, row: Node) -> bool:
    """Whether `column` is `row` with one more axis: `x[:, None] - x` compares all pairs on purpose."""
    return target_name(column) in _ADDS_AN_AXIS and column.args[:1] == (row,)
