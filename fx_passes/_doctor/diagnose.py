"""Lists every line on an example's path that stops the stock tracer, or that it would get wrong."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.fx import Graph, GraphModule, Tracer
from torch.fx.proxy import TraceError

from fx_passes._doctor.recorder import DoctorRecorder
from fx_passes._doctor.replay import Rehearsal
from fx_passes._sandbox.differences import first_difference
from fx_passes._sandbox.model import Flags
from fx_passes._sandbox.runs import Run, sandbox, unwatched_sandbox
from fx_passes._sandbox.sites import Site, site_of_error
from fx_passes._sandbox.snapshot import Snapshot
from fx_passes._sandbox.structures import has_hooks
from fx_passes._tracer.api import capturing
from fx_passes._tracer.capture import Capture, Outcome

STOPS, SILENT = "stops", "silent"

_TRACE = "Trace with fx_passes.trace, which keeps it."
_OR_TRACE = " Or trace with fx_passes.trace."
_OUTSIDE = "Move it into a submodule, and trace with fx_passes.trace(..., leaves=[that module])."

# For each kind: its effect, the problem, and the cure.
_KINDS: dict[str, tuple[str, str, str]] = {
    "size decision": (
        STOPS,
        "Python decides on a traced rank, size or other property",
        "Make a check tl.assert_shape, tl.assert_rank or tl.check(condition, message). "
        "Before a branch, fix the rank or size with one of the first two.",
    ),
    "value decision": (
        STOPS,
        "Python reads the values of a traced tensor",
        "Make a check tl.assert_finite, tl.assert_in_range or tl.check(condition, message), "
        "and a branch torch.where.",
    ),
    "dtype or device decision": (
        STOPS,
        "Python decides on a traced dtype or device",
        "Make a check tl.assert_dtype or tl.assert_device. Before a branch, fix the dtype with the first.",
    ),
    "type check": (STOPS, "a Proxy fails this check of its type", "Use tl.assert_is_tensor_like(x)."),
    "class check": (
        STOPS,
        "a Proxy fails this check of a class that is not Tensor",
        "Skip it under `if not tl.is_tracing():`, and check a container's entries with a tl.Schema."
        + _OR_TRACE,
    ),
    "flag": (
        STOPS,
        "Python decides on an argument, which is a Proxy",
        "Fix it with concrete_args." + _OR_TRACE,
    ),
    "size as int": (
        STOPS,
        "Python needs a traced size as a plain number",
        "Fix that size with tl.assert_shape, or hand it to torch as it is.",
    ),
    "len": (STOPS, "len() of a traced value", "Use x.size(0) or x.dim(), or fix it with tl.assert_shape."),
    "iteration": (
        STOPS,
        "Python walks through a traced tensor, shape or container",
        "Index it, or fix the rank of a shape with tl.assert_rank." + _OR_TRACE,
    ),
    "factory": (
        STOPS,
        "a factory gets traced sizes one by one",
        "Pass them as a tuple: torch.zeros((n, 2)).",
    ),
    "traced argument": (
        STOPS,
        "this torch function takes no Proxy in that place",
        "Use a method of a traced tensor, such as x.new_zeros or x.new_tensor." + _OR_TRACE,
    ),
    "setitem": (STOPS, "a Proxy has no item assignment", "Use torch.where or torch.cat." + _OR_TRACE),
    "module built in forward": (STOPS, "this layer is not a submodule", "Build it in __init__."),
    "annotation": (
        STOPS,
        "FX cannot write this annotation into code",
        "Decorate the function with @tl.checked.",
    ),
    "vmap": (STOPS, "vmap takes no Proxy", _TRACE),
    "library": (STOPS, "", "Call it from a function marked with torch.fx.wrap." + _OR_TRACE),
    "leaves torch": (STOPS, "", _OUTSIDE),
    "isinstance": (
        SILENT,
        "a Proxy gives another answer, so the other branch is traced",
        "For a tensor use tl.is_tensor_like(x)." + _OR_TRACE,
    ),
    "None test": (
        SILENT,
        "a Proxy is never None, so the other branch is traced",
        "Fix the argument with concrete_args." + _OR_TRACE,
    ),
    "identity test": (
        SILENT,
        "a Proxy is never that very object",
        "Compare with ==, after a guard." + _OR_TRACE,
    ),
    "size as key": (
        SILENT,
        "a Proxy is found in no dict or set",
        "Fix that size with tl.assert_shape." + _OR_TRACE,
    ),
    "in-place operator": (
        SILENT,
        "this is traced as a new tensor, so what shares the old one's memory does not change",
        "Call the method, such as x.add_(y)." + _OR_TRACE,
    ),
    "unused in-place result": (
        SILENT,
        "dead-code elimination deletes this update, since nothing uses its result",
        "Use the result: x = x.clamp_(0, 1)." + _OR_TRACE,
    ),
    "constant overwritten": (
        SILENT,
        "this tensor depends on no input, so every call would update one and the same constant",
        "Make it from an input, as with x.new_zeros." + _OR_TRACE,
    ),
    "state update": (SILENT, "this changes the model once, while tracing, and never again", _TRACE),
    "Python state": (SILENT, "", "Trace with fx_passes.trace, which follows a number."),
    "random draw": (
        SILENT,
        "this depends on no input, so it is drawn once and for all",
        "Draw like an input, as with torch.randn_like(x)." + _OR_TRACE,
    ),
    "Python random": (SILENT, "", "Draw with torch, as with torch.rand_like(x)."),
    "caught exception": (SILENT, "", "Use an operation that does not raise. Or: " + _OUTSIDE),
    "training flag": (
        SILENT,
        "the mode is frozen, so train() and eval() stop working here",
        "Use a layer, such as nn.Dropout." + _OR_TRACE,
    ),
    "grad or autocast region": (SILENT, "the region vanishes", "For no_grad use detach()." + _OR_TRACE),
    "autograd.Function": (
        SILENT,
        "only its forward is traced, so its backward is lost",
        "Call it from a function marked with torch.fx.wrap." + _OR_TRACE,
    ),
    "hook": (SILENT, "the hooks of the root module are dropped", _TRACE),
    "error": (STOPS, "", "Trace with fx_passes.trace."),
    "wrong result": (SILENT, "", "Trace with fx_passes.trace."),
}


class StockFault(NamedTuple):
    kind: str
    effect: str  # STOPS or SILENT
    file: str
    line: int
    function: str
    source: str
    problem: str
    cure: str


def _fault(kind: str, site: Site, detail: str = "") -> StockFault:
    effect, problem, cure = _KINDS[kind]
    return StockFault(kind, effect, site.file, site.line, site.function, site.source, detail or problem, cure)


def diagnose(
    model: Callable[..., Any], args: Sequence[Any] | None = None, kwargs: dict[str, Any] | None = None
) -> list[StockFault]:
    """The faults of `torch.fx.symbolic_trace` on this model. Of those that stop it, a line has one."""
    with capturing(model, args, kwargs, ()) as capture:
        subject = capture.subject
        state, flags = subject.snapshot(), subject.flags()
        expected = capture.eagerly(flags, state)
        faults = [] if _has_writable_annotations(subject.function) else [_fault("annotation", subject.site)]
        try:
            faults += _foreseen(capture, flags, state)
        except TraceError as error:
            faults.append(
                _fault(
                    "error",
                    site_of_error(getattr(error.__cause__, "__traceback__", None)) or subject.site,
                    str(error).partition("\n")[0],
                )
            )
        actual = _tried(capture, flags, state, expected)
    # After one of these, what befalls the stock tracer says little about the other lines.
    strays = any(fault.kind in ("isinstance", "None test", "identity test", "annotation") for fault in faults)
    if actual is None or actual.effect == SILENT:
        faults = [fault for fault in faults if fault.effect == SILENT or strays]
    if actual is not None:
        is_explained = any(fault.effect == actual.effect for fault in faults)
        faults += [] if is_explained and (strays or actual.effect == SILENT) else [actual]
    unique: dict[tuple[str, int, str], StockFault] = {}
    for fault in faults:
        unique.setdefault((fault.file, fault.line, fault.kind if fault.effect == SILENT else STOPS), fault)
    return list(unique.values())


def _has_writable_annotations(function: Callable[..., Any]) -> bool:
    graph = Graph()
    annotations = getattr(inspect.unwrap(function), "__annotations__", {})
    for name in annotations:
        graph.placeholder(f"_{name}", annotations.get(name))  # as the stock tracer asks
    graph.output(None)
    with contextlib.suppress(Exception):  # whatever the generated code raises
        GraphModule(nn.Module(), graph)
        return True
    return False


def _foreseen(capture: Capture, flags: Flags, state: Snapshot) -> list[StockFault]:
    subject = capture.subject
    with capture.recorded(flags, state, DoctorRecorder) as record:
        has_drawn = record.recorder.has_drawn_in_python()
        later = subject.snapshot()
        capture.call(subject.call, Run(subject, record.recorder.effects, flags))
        lasting = {change.label for change in later.changes() if change.is_lasting()}  # unlike a cache
    survey = record.recorder
    assert isinstance(survey, DoctorRecorder)
    with unwatched_sandbox(subject, state):
        faults = [_fault(t.kind, t.site, t.detail) for t in Rehearsal(survey, record.steps).troubles]
    faults += [_fault(found.kind, found.site, found.problem) for found in record.recorder.refusals]
    for change in {change.label: change for change in record.changes if change.keeper is None}.values():
        is_store = capture.is_store(change)
        if is_store or change.label in lasting:
            site = capture.line_where(change, flags)
            detail = f"{change.label} changes once, while tracing, and never again"
            faults.append(_fault("state update" if is_store else "Python state", site, detail))
    if has_drawn and all(fault.kind != "Python random" for fault in faults):
        site = capture.line_where(None, flags)
        faults.append(_fault("Python random", site, "this is drawn once and for all"))
    if has_hooks(subject.root) and subject.call is subject.root:
        faults.append(_fault("hook", subject.site))
    return faults


def _tried(capture: Capture, flags: Flags, state: Snapshot, expected: Outcome) -> StockFault | None:
    """What really becomes of the example under the stock tracer."""
    subject = capture.subject
    tracer: Any = Tracer()
    root: Any = subject.call
    if getattr(root, "__self__", None) is subject.root:
        root, tracer.traced_func_name = subject.root, subject.name
    capture.rewriter.restore()
    with unwatched_sandbox(subject, state), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            graph = tracer.trace(root)
            traced: nn.Module = GraphModule(tracer.root, graph)
        except Exception as error:  # noqa: BLE001  # that is the finding
            problem = f"the stock tracer raises {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            return _fault("error", site_of_error(error.__traceback__) or subject.site, problem)
    with sandbox(subject, state) as effects:
        try:
            difference = first_difference(
                expected, capture.call(traced.forward, Run(subject, effects, flags))
            )
        except Exception as error:  # noqa: BLE001  # that is the finding
            difference = f"the traced module raises {error!r}"
    return (
        None if difference is None else _fault("wrong result", subject.site, f"on the example, {difference}")
    )
