"""Examines a model on given inputs: whether it runs, which graph it has, and all that is wrong with it."""

import warnings
from typing import NamedTuple

from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.proxy import TraceError

from fx_passes._doctor.diagnose import diagnose
from fx_passes._fix.find_checks import guards_for
from fx_passes._graph.nodes import input_nodes
from fx_passes._passes.verify import findings
from fx_passes._sandbox.arguments import CallArguments
from fx_passes._sandbox.code.diagnostics import Diagnostic, one_line
from fx_passes._sandbox.code.sites import is_users, site_of_error
from fx_passes._sandbox.harness import Harness
from fx_passes._sandbox.observation import stock_trace
from fx_passes._tracer.api import trace
from tensorlike import Spec
from tensorlike._internal import Site

_OF_CHECKS = ("size decision", "dtype or device decision", "type check", "len", "iteration")


class Inputs(NamedTuple):
    call: CallArguments
    specs: dict[str, Spec]  # by parameter: what the passes cannot read off the model's own guards
    are_annotated: bool = False


class Graph(NamedTuple):
    """The arguments of a pass that works out shapes."""

    traced: GraphModule
    specs: dict[str, Spec]


def examine(
    model: nn.Module, inputs: Inputs, failure: Exception | None
) -> tuple[list[Diagnostic], list[str]]:
    """The stock tracer's faults and the shape bugs; and what was skipped. `failure` is from `failure_on`."""
    if failure is not None:
        site = site_of_error(failure.__traceback__) or Site()
        graph = graph_without_data(model, inputs.specs)
        found = findings(*graph) if graph else []
        if not any(each.effect == "error" and each.site[:2] == site[:2] for each in found):
            problem = f"on the example, the model raises {one_line(failure)}"
            found.insert(0, Diagnostic(site, problem, "example", "error"))
        return found, ["Tracing was not examined, since the example does not get through the model."]
    found = [_with_guard_as_cure(each) for each in diagnose(model, *inputs.call)]
    try:
        return found + findings(*graph_by_example(model, inputs)), []
    except TraceError as refusal:
        reason = " ".join(str(refusal).split())
        return found, [f"Shapes were not verified, since there is no graph: {reason}"]


def _with_guard_as_cure(fault: Diagnostic) -> Diagnostic:
    """Quotes the very guard for the line, if `fix` can write one."""
    file, line, _ = fault.site
    guards = " and ".join(guards_for(file, line) if fault.kind in _OF_CHECKS and is_users(file) else ())
    cure = f"Use {guards}, which `tensorlike fix` writes where that is safe."
    return fault._replace(remedy=cure) if guards else fault


def failure_on(model: nn.Module, call: CallArguments) -> Exception | None:
    """What the model raises when it is called. This initialises lazy layers, and changes nothing else."""
    try:
        if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
            model(*call.args, **call.kwargs)
        with Harness(model).isolated():
            model(*call.args, **call.kwargs)
    except Exception as error:  # noqa: BLE001  # that is the finding
        return error
    return None


def fails_at_every_size(model: nn.Module, inputs: Inputs) -> bool:
    """Whether there is a shape bug that no other sizes avoid, and that is not where the inputs arrive."""
    graph = graph_without_data(model, inputs.specs)
    if graph is None:
        return False
    freed = {
        name: graph.specs[name].replace(shape=[None] * value.ndim)
        for name, value in inputs.call.by_name(model.forward).items()
        if name in graph.specs and isinstance(value, Tensor)
    }
    arriving = input_nodes(graph.traced.graph)
    errors = [each.node for each in findings(graph.traced, freed) if each.effect == "error" and each.node]
    return bool(errors) and all(arriving.isdisjoint([node, *node.all_input_nodes]) for node in errors)


def graph_by_example(model: nn.Module, inputs: Inputs) -> Graph:
    """Our tracer's graph, or else the stock one's. Raises TraceError if neither can make one."""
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
    try:
        return _with_specs(stock_trace(model), specs)
    except Exception:  # noqa: BLE001  # whatever the model's code makes of a Proxy
        return None


def _with_specs(traced: GraphModule, specs: dict[str, Spec]) -> Graph:
    names = {node.target for node in traced.graph.find_nodes(op="placeholder")}
    return Graph(traced, {name: spec for name, spec in specs.items() if name in names})
