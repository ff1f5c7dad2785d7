"""`verify`: finds the guards that must fail and the shapes that cannot fit, without data."""

import dataclasses
import linecache
import operator
import re
import warnings
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeVar

from torch.fx import GraphModule, Node

from fx_passes._analysis.interpreter import Analysis
from fx_passes._analysis.sizes.algebra import sympy
from fx_passes._analysis.sizes.expressions import Condition, symbols_in, text_of
from fx_passes._analysis.sizes.facts import TensorFacts
from fx_passes._analysis.sizes.solver import SizeSolver
from fx_passes._graph.guards import Guard, guards_in, input_nodes, metadata_nodes
from fx_passes._passes.infer import Specs, analyses, failing
from fx_passes._torch_private import definition_site
from tensorlike import GuardError
from tensorlike._internal import _nodes, location

_Traced = TypeVar("_Traced", bound=GraphModule)
_Site = tuple[str, int, str]

_MOST_WITNESSES = 6
_ADDS_AN_AXIS = ("unsqueeze", "view", "reshape", "getitem")


class Finding(NamedTuple):
    severity: Literal["error", "warning"]
    message: str
    file: str
    line: int
    function: str
    node: Node

    def __str__(self) -> str:
        if not self.file:
            return f"{self.message}\n  at the node {self.node.name}"
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.message}\n  at {location(self.file, self.line, self.function)}" + (
            source and f"\n    {source}"
        )


def verify(traced: _Traced, specs: "Specs | None" = None) -> _Traced:
    """Raises one `GuardError` for all guards that must fail and shapes that cannot fit; returns `traced`.

    It warns of `[batch, 1]` broadcast against `[batch]`, and of what works for only one batch size.
    `specs` is as for `infer_shapes`.
    """
    found = findings(traced, specs)
    for finding in found:
        if finding.severity == "warning":
            warnings.warn_explicit(str(finding), UserWarning, finding.file or "<graph>", finding.line)
    errors = [str(finding) for finding in found if finding.severity == "error"]
    if errors:
        raise GuardError("\n".join([f"{len(errors)} faults"] * (len(errors) > 1) + errors))
    return traced


def findings(traced: GraphModule, specs: "Specs | None" = None) -> list[Finding]:
    """What `verify` would raise or warn of, in the order of the graph."""
    return findings_in(traced, analyses(traced, specs))


def findings_in(traced: GraphModule, found: list[Analysis]) -> list[Finding]:
    analysis = found[0]
    errors = set.intersection(*map(failing, found))
    excuses = _excuses(traced, analysis, errors)
    guards = {guard.node: guard for guard in guards_in(traced.graph)}
    inputs, data = input_nodes(traced.graph), _data_nodes(traced)
    results = []
    for node, site in _sites(traced, guards).items():
        for message, (file, line, function) in _errors(node, analysis, site) if node in errors else ():
            excuse = excuses.get(node)
            message += f"\n  this works only if {excuse}" if excuse else ""
            results.append(Finding("warning" if excuse else "error", message, file, line, function, node))
        doubts = [*_pins(node, analysis, guards.get(node), inputs), *_broadcasts(node, analysis, data)]
        results += [Finding("warning", message, site[0], site[1], site[2], node) for message in doubts]
    return results


def _excuses(traced: GraphModule, analysis: Analysis, errors: set[Node]) -> dict[Node, str]:
    """The analysis takes sizes to be at least 2, so what it rejects may still work where some are 1."""
    symbols, not_empty = analysis.symbols, SizeSolver(least=1)
    values = [
        analysis.values[source]
        for node in analysis.values
        if node in errors
        for source in node.all_input_nodes
    ]
    seen = [size for value in values if isinstance(value, TensorFacts) for size in value.shape or ()]
    sizes = [
        size
        for size in dict.fromkeys([*seen, *symbols.sources])
        if symbols_in(size) and not_empty.decide(sympy.Eq(size, 1)) is not False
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


def _sites(traced: GraphModule, guards: dict[Node, Guard]) -> dict[Node, _Site]:
    """The user's line for each node. Where the tracer recorded none, the nearest one before it."""
    sites: dict[Node, _Site] = {}
    site = definition_site(traced.graph)
    for node in traced.graph.nodes:
        frames = re.findall(r'File "(.+)", line (\d+), in (.+)', node.stack_trace or "")
        if node in guards and guards[node].file:
            site = (guards[node].file, guards[node].line, guards[node].function)
        elif frames:
            site = (frames[-1][0], int(frames[-1][1]), frames[-1][2])
        sites[node] = site
    return sites


def _errors(node: Node, analysis: Analysis, site: _Site) -> Iterator[tuple[str, _Site]]:
    if node in analysis.problems:
        yield f"{_call_text(node, analysis)}: {analysis.problems[node]}", site
        return
    for origin, problem in analysis.verdicts[node].problems:
        message = (
            (origin.label and f"{origin.label}: ")
            + problem
            + (f"\n  {origin.message}" if origin.message else "")
        )
        yield message, (origin.file, origin.line, origin.function) if origin.file else site


def _call_text(node: Node, analysis: Analysis) -> str:
    operands = ", ".join(
        str(analysis.symbols.inferred(analysis.values[source])) for source in node.all_input_nodes
    )
    name = str(getattr(node.target, "__name__", node.target))
    return name if node.op == "placeholder" else f"{name}({operands})"


def _pins(node: Node, analysis: Analysis, guard: Guard | None, inputs: set[Node]) -> Iterator[str]:
    """What fixes the batch size, or ties it to another axis of its input, has its axes mixed up."""
    conditions = analysis.equalities.get(node, ())
    if guard is not None and node.target is _nodes.match and not guard.assumed:
        conditions = (
            () if inputs.issuperset(node.all_input_nodes) else tuple(analysis.verdicts[node].conditions)
        )
    for condition in conditions:
        if _fixes_the_batch(condition, analysis):
            subject = _call_text(node, analysis) if guard is None else guard.description
            yield f"{subject}: this works only if {text_of(condition, analysis.symbols.names.__getitem__)}"


def _fixes_the_batch(condition: Condition, analysis: Analysis) -> bool:
    symbols, sizes = analysis.symbols, symbols_in(condition)
    if not isinstance(condition, sympy.Eq) or not all(
        s in symbols.names and s in symbols.sources for s in sizes
    ):
        return False
    if not all(side.is_polynomial() for side in condition.args):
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
    """`[n, 1]` against `[n]` gives `[n, n]`, which a mean or a loss then hides."""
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


def _shape_of(node: Node, analysis: Analysis) -> tuple[object, ...]:
    value = analysis.values[node]
    sizes = value.shape if isinstance(value, TensorFacts) else None
    return tuple(map(analysis.symbols.knowledge.simplified, sizes or ()))


def _is_column_of(column: Node, row: Node) -> bool:
    """`x[:, None] - x` compares all pairs on purpose."""
    return getattr(column.target, "__name__", column.target) in _ADDS_AN_AXIS and column.args[:1] == (row,)
