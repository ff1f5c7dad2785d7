"""Examines a model on given inputs: whether it runs, which graph it has, and all that is wrong with it."""

import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.proxy import TraceError

from fx_passes._doctor.diagnose import diagnose
from fx_passes._doctor.faults import OR_TRACE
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

Model: TypeAlias = Callable[..., object]  # a module, a method or a function, as for `trace`

_OF_CHECKS = (
    "size decision",
    "layout decision",
    "dtype or device decision",
    "type check",
    "len",
    "iteration",
)


class Inputs(NamedTuple):
    call: CallArguments
    specs: dict[str, Spec]  # by parameter: what the passes cannot read off the model's own guards
    are_annotated: bool = False


class Graph(NamedTuple):
    """The arguments of a pass that works out shapes."""

    traced: GraphModule
    specs: dict[str, Spec]


def function_of(model: Model) -> Callable[..., object]:
    """What has the model's signature."""
    return model.forward if isinstance(model, nn.Module) else model


def examine(model: Model, inputs: Inputs, failure: Exception | None) -> tuple[list[Diagnostic], list[str]]:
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
        return found + findings(*_our_graph(model, inputs)), []
    except TraceError as refusal:
        found = [_in_view_of(str(refusal), each) for each in found]
        reason = " ".join(str(refusal).split())
    if (graph := graph_without_data(model, inputs.specs)) is None:
        return found, [f"Shapes were not verified, since there is no graph: {reason}"]
    return found + findings(*graph), [f"As the model stands, fx_passes.trace says: {reason}"]


def _in_view_of(refusal: str, fault: Diagnostic) -> Diagnostic:
    """Where `trace` refuses this very line, its own remedy takes the place of the advice to use it."""
    if f"at {fault.site.location}" not in refusal or "leaves=" in fault.remedy:
        return fault
    remedy = f"fx_passes.trace refuses this line too, and advises: {refusal.splitlines()[-1].strip()}"
    return fault._replace(remedy=remedy)


def _with_guard_as_cure(fault: Diagnostic) -> Diagnostic:
    """Quotes the very guard for the line, if `fix` can write one."""
    file, line, _ = fault.site
    guards = ", then ".join(guards_for(file, line) if fault.kind in _OF_CHECKS and is_users(file) else ())
    cure = f"Use {guards}, which `tensorlike fix` writes where that is safe.{OR_TRACE}"
    return fault._replace(remedy=cure) if guards else fault


def failure_on(model: Model, call: CallArguments) -> Exception | None:
    """What the model raises when it is called. This initialises lazy layers, and changes nothing else."""
    try:
        owner = getattr(model, "__self__", model)
        tensors = [*owner.parameters(), *owner.buffers()] if isinstance(owner, nn.Module) else []
        if any(map(nn.parameter.is_lazy, tensors)):
            model(*call.args, **call.kwargs)
        with Harness(model).isolated():
            model(*call.args, **call.kwargs)
    except Exception as error:  # noqa: BLE001  # that is the finding
        return error
    return None


def fails_at_every_size(model: Model, inputs: Inputs) -> bool:
    """Whether there is a shape bug that no other sizes avoid, and that is not where the inputs arrive."""
    graph = graph_without_data(model, inputs.specs)
    if graph is None:
        return False
    freed = {
        name: graph.specs[name].replace(shape=[None] * value.ndim)
        for name, value in inputs.call.by_name(function_of(model)).items()
        if name in graph.specs and isinstance(value, Tensor)
    }
    arriving = input_nodes(graph.traced.graph)
    errors = [each.node for each in findings(graph.traced, freed) if each.effect == "error" and each.node]
    return bool(errors) and all(arriving.isdisjoint([node, *node.all_input_nodes]) for node in errors)


def graph_by_example(model: Model, inputs: Inputs) -> Graph:
    """Our tracer's graph, or else the stock one's. Raises TraceError if neither can make one."""
    try:
        return _our_graph(model, inputs)
    except TraceError:
        if (graph := graph_without_data(model, inputs.specs)) is None:
            raise
        return graph


def _our_graph(model: Model, inputs: Inputs) -> Graph:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a pinned size matters only to whoever keeps the graph
        return _with_specs(trace(model, *inputs.call), inputs.specs)


def graph_without_data(model: Model, specs: dict[str, Spec]) -> Graph | None:
    """The stock tracer's graph, which exists even if no input gets through the model."""
    try:
        return _with_specs(stock_trace(model), specs)
    except Exception:  # noqa: BLE001  # whatever the model's code makes of a Proxy
        return None


def _with_specs(traced: GraphModule, specs: dict[str, Spec]) -> Graph:
    names = {node.target for node in traced.graph.find_nodes(op="placeholder")}
    return Graph(traced, {name: spec for name, spec in specs.items() if name in names})
