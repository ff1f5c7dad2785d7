"""Runs the model on its example, and gets the graph that the passes read."""

import warnings
from typing import NamedTuple

from torch import nn
from torch.fx import GraphModule, Tracer
from torch.fx.proxy import TraceError

from fx_passes._cli.inputs import Inputs, by_name
from fx_passes._cli.targets import failure_text
from fx_passes._cli.terminal import UsageError
from fx_passes._graph.guards import input_nodes
from fx_passes._passes.verify import findings
from fx_passes._sandbox.harness import Harness
from fx_passes._tracer.api import trace
from tensorlike import Spec
from tensorlike._internal import record_source_lines


class Graph(NamedTuple):
    traced: GraphModule
    specs: dict[str, Spec]


def own_failure(model: nn.Module, inputs: Inputs) -> Exception | None:
    """What the model raises through a fault of its own. If the inputs are to blame, that is misuse."""
    args, kwargs = inputs.call
    try:
        if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
            model(*args, **kwargs)
        with Harness(model).isolated():
            model(*args, **kwargs)
    except Exception as error:
        if inputs.are_annotated or _fails_at_every_size(model, inputs):
            return error
        given = ", ".join(f"{name}={spec}" for name, spec in inputs.specs.items()) or "its example"
        raise UsageError(f"the model fails on {given}: {failure_text(error)}") from error
    return None


def _fails_at_every_size(model: nn.Module, inputs: Inputs) -> bool:
    """Whether there is a shape bug that no other sizes avoid, and that is not where the inputs arrive."""
    graph = graph_without_data(model, inputs.specs)
    if graph is None:
        return False
    given = by_name(model, inputs.call)
    freed = {name: spec.replace(shape=[None] * given[name].ndim) for name, spec in graph.specs.items()}
    arriving = input_nodes(graph.traced.graph)
    errors = [found.node for found in findings(graph.traced, freed) if found.severity == "error"]
    return bool(errors) and all(
        node not in arriving and arriving.isdisjoint(node.all_input_nodes) for node in errors
    )


def graph_by_example(model: nn.Module, inputs: Inputs) -> Graph:
    """Raises TraceError if neither tracer can make one."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a pinned size matters only to whoever keeps the graph
            return _with_specs(trace(model, *inputs.call), inputs.specs)
    except TraceError:
        if (graph := graph_without_data(model, inputs.specs)) is None:
            raise
        return graph


def graph_without_data(model: nn.Module, specs: dict[str, Spec]) -> Graph | None:
    """The stock tracer's graph, which exists even if no input gets through the model."""
    tracer = Tracer()
    record_source_lines(tracer)
    try:
        traced = GraphModule(model, tracer.trace(model))
    except Exception:  # noqa: BLE001  # whatever the model's code makes of a Proxy
        return None
    return _with_specs(traced, specs)


def _with_specs(traced: GraphModule, specs: dict[str, Spec]) -> Graph:
    names = {node.target for node in traced.graph.find_nodes(op="placeholder")}
    return Graph(traced, {name: spec for name, spec in specs.items() if name in names})
