"""`tensorlike show`: the shape summary of a model, or its picture."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

from torch.fx.proxy import TraceError

from fx_passes._cli import terminal
from fx_passes._cli.inputs import NoExampleError, inputs_for, own_failure
from fx_passes._cli.targets import failure_text, load
from fx_passes._cli.terminal import UsageError, note
from fx_passes._display.draw import draw
from fx_passes._display.summary import summary
from fx_passes._doctor.examination import Graph, graph_by_example, graph_without_data
from fx_passes._graph.guards import list_guards
from fx_passes._passes.verify import findings
from tensorlike import SpecError


def run(target: str, texts: Sequence[str], output: Path | None) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # the model's own printing
        traced, specs = _graph(target, texts)
    if output is None:
        summary(traced, specs)
    else:
        try:
            draw(traced, output, specs)
        except (SpecError, OSError) as error:
            reason = getattr(error, "strerror", None)
            raise UsageError(f"cannot write {output}: {reason}" if reason else str(error)) from error
        note(f"Wrote {output}")
    has_errors = any(found.effect == "error" for found in findings(traced, specs))
    return terminal.FINDINGS if has_errors else terminal.CLEAN


def _graph(target: str, texts: Sequence[str]) -> Graph:
    model, built = load(target, has_inputs=bool(texts))
    try:
        inputs = inputs_for(model, texts, built)
    except NoExampleError:
        graph = graph_without_data(model, {})
        if graph is None or not list_guards(graph.traced):  # else its guards tell the shapes
            raise
        return graph
    if (failure := own_failure(model, inputs)) is not None:
        if (graph := graph_without_data(model, inputs.specs)) is None:
            raise UsageError(f"the model fails on its own example: {failure_text(failure)}")
        return graph
    try:
        return graph_by_example(model, inputs)
    except TraceError as refusal:
        raise UsageError(" ".join(str(refusal).split())) from refusal
