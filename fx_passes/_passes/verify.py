"""`verify`: finds the guards that must fail and the shapes that cannot fit, without data."""

import dataclasses
import operator
import re
import warnings
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from fx_passes._analysis.interpreter import Analysis
from fx_passes._analysis.sizes.algebra import Eq
from fx_passes._analysis.sizes.expressions import Condition, Size, symbols_in, text_of
from fx_passes._analysis.sizes.facts import TensorFacts
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._graph.guard_nodes import Match, Unchanged
from fx_passes._graph.nodes import input_nodes, metadata_nodes, target_name
from fx_passes._passes.infer import Specs, Traced, analyses, failing
from fx_passes._sandbox.code.diagnostics import Diagnostic
from fx_passes._torch_private.graphs import definition_site
from tensorlike import GuardError
from tensorlike._internal import Origin, Site

_MOST_WITNESSES = 6
_ADDS_AN_AXIS = ("unsqueeze", "view", "reshape", "getitem")


def verify(traced: Traced, specs: "Specs | None" = None) -> Traced:
    """Raises one `GuardError` for all guards that must fail and shapes that cannot fit; returns `traced`.

    It warns of `[batch, 1]` broadcast against `[batch]`, and of what works for only one batch size.
    `specs` is as for `infer_shapes`.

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
    analysis = found[0]
    errors = set.intersection(*map(failing, found))
    excuses = _excuses(traced, analysis, errors)
    inputs, data = input_nodes(traced.graph), _data_nodes(traced)
    results = []
    site = Site(*definition_site(traced.graph))
    for node in traced.graph.nodes:
        guard, excuse = analysis.guards.get(node), excuses.get(node)
        # Where the tracer recorded no line, the nearest one before it stands in.
        site = Site.of_node(node) or site
        if guard is not None and guard.origin.file and not isinstance(guard, Unchanged):
            site = guard.origin.site
        for problem, place in _errors(node, analysis, site) if node in errors else ():
            problem += f"\n  this works only if {excuse}" if excuse else ""
            results.append(Diagnostic(place, problem, "verify", "warning" if excuse else "error", node=node))
        doubts = [*_pins(node, analysis, inputs), *_broadcasts(node, analysis, data)]
        results += [Diagnostic(site, doubt, "verify", "warning", node=node) for doubt in doubts]
    return results


def _excuses(traced: GraphModule, analysis: Analysis, errors: set[Node]) -> dict[Node, str]:
    """For each error that goes away where some sizes are 1, which those are. The analysis starts at 2."""
    symbols, not_empty = analysis.symbols, SizeSolver(least=1)
    values = [analysis.values[source] for node in sorted(errors) for source in node.all_input_nodes]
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
        still = failing(Analysis(traced, dataclasses.replace(analysis.scenario, ones=frozenset(trial))))
        if still <= failing(analysis):
            excuse = " and ".join(f"{symbols.names.get(size) or symbols.text(size)} is 1" for size in trial)
            excuses = dict.fromkeys(errors - still, excuse) | excuses
    return excuses


def _errors(node: Node, analysis: Analysis, site: Site) -> Iterator[tuple[str, Site]]:
    if node in analysis.problems:
        yield f"{_call_text(node, analysis)}: {analysis.problems[node]}", site
        return
    for origin, problem in analysis.verdicts[node].problems:
        text = str(Origin(origin.label, message=origin.message or None).failure(problem))
        yield text, origin.site if origin.file else site


def _call_text(node: Node, analysis: Analysis) -> str:
    operands = [str(analysis.symbols.inferred(analysis.values[source])) for source in node.all_input_nodes]
    return target_name(node) + ("" if node.op == "placeholder" else f"({', '.join(operands)})")


def _pins(node: Node, analysis: Analysis, inputs: set[Node]) -> Iterator[str]:
    """Warns of what fixes the batch size, or ties it to another axis of its input: the axes are mixed up."""
    guard, conditions = analysis.guards.get(node), analysis.equalities.get(node, ())
    if isinstance(guard, Match) and not guard.assumed and not inputs.issuperset(node.all_input_nodes):
        conditions = tuple(analysis.verdicts[node].conditions)
    for condition in conditions:
        if _fixes_the_batch(condition, analysis):
            culprit = _call_text(node, analysis) if guard is None else guard.description
            yield f"{culprit}: this works only if {text_of(condition, analysis.symbols.names.__getitem__)}"


def _fixes_the_batch(condition: Condition, analysis: Analysis) -> bool:
    symbols, sizes = analysis.symbols, symbols_in(condition)
    if not isinstance(condition, Eq) or not sizes <= symbols.names.keys() & symbols.sources.keys():
        return False
    if not (condition.lhs.is_polynomial() and condition.rhs.is_polynomial()):
        return False
    return any(map(symbols.is_batch, sizes)) and len({symbols.sources[size].node for size in sizes}) == 1


def _data_nodes(traced: GraphModule) -> set[Node]:
    """The nodes that depend on the inputs' elements, unlike a mask that is made from `arange`."""
    data, metadata = set(traced.graph.find_nodes(op="placeholder")), metadata_nodes(traced.graph)
    for node in traced.graph.nodes:
        if node not in metadata and not data.isdisjoint(node.all_input_nodes):
            data.add(node)
    return data


def _broadcasts(node: Node, analysis: Analysis, data: set[Node]) -> Iterator[str]:
    """Warns of `[n, 1]` against `[n]`. That gives `[n, n]`, which a mean or a loss then hides."""
    call = analysis.calls[node]
    if call is None or node in analysis.problems:
        return
    shapes = {source: _shape_of(source, analysis) for source in node.all_input_nodes if source in data}
    result, names = _shape_of(node, analysis), analysis.symbols.names  # a warning can go by names alone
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
                f"{_call_text(node, analysis)} broadcasts [{size}, 1] against [{size}], "
                f"which gives [{size}, {size}]\n"
                "  squeeze the last axis of the one, or if this is meant, index the other with [None]"
            )


def _shape_of(node: Node, analysis: Analysis) -> tuple[Size, ...]:
    value = analysis.values[node]
    sizes = value.shape if isinstance(value, TensorFacts) else None
    return analysis.symbols.solver.simplified_shape(sizes or ())


def _is_column_of(column: Node, row: Node) -> bool:
    """Whether `column` is `row` with one more axis: `x[:, None] - x` compares all pairs on purpose."""
    return target_name(column) in _ADDS_AN_AXIS and column.args[:1] == (row,)
