"""`infer_shapes`: a dtype and a symbolic shape for every node, without data."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

from torch.fx import GraphModule, Node

from fx_passes._analysis.interpreter import Analysis, Scenario
from fx_passes._analysis.sizes.inferred import Inferred
from fx_passes._graph.guards import require_graph_module
from tensorlike import Schema, Spec, SpecError
from tensorlike._internal import Pattern, ShapeLike, as_pattern

_Given: TypeAlias = "Spec | Schema | ShapeLike | Mapping[str, object] | None"
Specs: TypeAlias = "Mapping[str, _Given] | Sequence[_Given] | Spec | Schema"
Traced = TypeVar("Traced", bound=GraphModule)

# How many axes a `*name` is taken to have, the likeliest to show a shape clearly first.
_RUN_LENGTHS = (2, 1, 0, 3, 4, 5)
_MOST_RUNS = 2


def infer_shapes(traced: Traced, specs: "Specs | None" = None) -> Traced:
    """Puts an `Inferred` into every node's `meta["inferred"]`, inside blocks too, and returns `traced`.

    Shapes come from the guards, and from `specs`: a Spec or a shape for each input, by name or by position,
    which share their names; for a dict, a mapping of them. The shapes hold for sizes from 2 up.
    What cannot be told is "unknown".

    >>> traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 8), nn.Flatten(0)))
    >>> [str(node.meta["inferred"]) for node in fx_passes.infer_shapes(traced, ["f32[batch 4]"]).graph.nodes]
    ['f32[batch, 4]', 'f32[batch, 8]', 'f32[8*batch]', 'f32[8*batch]']
    """
    for node, inferred in inferences(analyses(traced, specs)[0]).items():
        node.meta["inferred"] = inferred
    return traced


def inferences(analysis: Analysis) -> dict[Node, Inferred]:
    return {node: analysis.inferred(node) for node in analysis.values}


def failing(analysis: Analysis) -> set[Node]:
    return {node for node, visits in analysis.visits.items() if any(visit.fails for visit in visits)}


def analyses(traced: GraphModule, specs: "Specs | None") -> list[Analysis]:
    """One analysis in which nothing fails, or else one for each number of axes that a `*name` may have."""
    return analyses_of(traced, Scenario(specs=_by_input(require_graph_module(traced), specs)))


def analyses_of(traced: GraphModule, scenario: Scenario) -> list[Analysis]:
    found = [Analysis(traced, dataclasses.replace(scenario, run_lengths=_RUN_LENGTHS[:1]))]
    for lengths in _run_lengths(found[0].checker.runs)[1:]:
        if not failing(found[-1]):
            break
        found.append(Analysis(traced, dataclasses.replace(scenario, run_lengths=lengths)))
    return sorted(found, key=lambda analysis: len(failing(analysis))) if failing(found[-1]) else found[-1:]


def _run_lengths(runs: int) -> list[tuple[int, ...]]:
    """The guesses to try for so many `*name`s. If they are too many to combine, the last guesses nothing."""
    tried = list(itertools.product(_RUN_LENGTHS, repeat=min(runs, _MOST_RUNS)))
    return tried if runs <= _MOST_RUNS else [*tried, ()]


def _by_input(traced: GraphModule, specs: "Specs | None") -> dict[Node, Pattern]:
    inputs = {str(node.target): node for node in traced.graph.find_nodes(op="placeholder")}
    listed = ", ".join(inputs) or "none"
    if isinstance(specs, (str, Spec, Schema)):
        specs = [specs]
    if isinstance(specs, Sequence):
        if len(specs) > len(inputs):
            raise SpecError(f"got {len(specs)} Specs, but the inputs are: {listed}")
        specs = dict(zip(inputs, specs, strict=False))
    if not isinstance(specs, Mapping | None):
        raise SpecError(
            f"specs must map the inputs' names to Specs, or list them, got {type(specs).__name__}"
        )
    for name in specs or ():
        if name not in inputs:
            raise SpecError(f"there is no input {name!r}; the inputs are: {listed}")
    return {inputs[name]: as_pattern(spec) for name, spec in (specs or {}).items() if spec is not None}
