"""Lists every line on an example's path that stops the stock tracer, or that it would get wrong."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Sequence

from torch import nn
from torch.fx import Graph, GraphModule
from torch.fx.proxy import TraceError

from fx_passes._doctor.faults import fault
from fx_passes._doctor.recorder import DoctorRecorder
from fx_passes._doctor.replay import Replay
from fx_passes._sandbox.code.diagnostics import Diagnostic
from fx_passes._sandbox.code.sites import is_users, site_of_error
from fx_passes._sandbox.differences import Observation
from fx_passes._sandbox.model import Flags, ModelInfo
from fx_passes._sandbox.observation import difference_from, observe, stock_trace
from fx_passes._sandbox.runs import Run, unwatched_sandbox
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._sandbox.state.structures import has_hooks
from fx_passes._tracer.api import capturing
from fx_passes._tracer.capture import Capture
from fx_passes._tracer.driver import drive
from fx_passes._tracer.recorded_run import Recording
from tensorlike._internal import contract_of

# After one of these the stock tracer takes another path, so what befalls it says little about other lines.
_STRAYS = ("isinstance", "None test", "identity test", "annotation")


def diagnose(
    model: Callable[..., object],
    args: Sequence[object] | None = None,
    kwargs: dict[str, object] | None = None,
) -> list[Diagnostic]:
    """The faults of `torch.fx.symbolic_trace` on this model. Of those that stop it, a line has one."""
    with capturing(model, args, kwargs, ()) as capture:
        info = capture.info
        state, flags = info.snapshot(), info.flags()
        expected = capture.eagerly(flags, state)
        faults = [] if _has_writable_annotations(info.function) else [fault("annotation", info.site)]
        try:
            faults += _foreseen(capture, flags, state)
        except TraceError as error:
            cause = error.__cause__
            site = site_of_error(None if cause is None else cause.__traceback__) or info.site
            faults.append(fault("error", site, str(error).partition("\n")[0]))
        actual = _tried(capture, flags, state, expected)
    strays = any(each.kind in _STRAYS for each in faults)
    if actual is None or actual.effect == "silent":
        faults = [each for each in faults if each.effect == "silent" or strays]
    if actual is not None:
        is_explained = any(each.effect == actual.effect for each in faults)
        faults += [] if is_explained and (strays or actual.effect == "silent") else [actual]
    unique: dict[tuple[str, int, str], Diagnostic] = {}
    for each in faults:
        if is_users(info.site.file) and not is_users(each.site.file):  # a decorator, such as `no_grad()`
            each = each._replace(site=info.site)
        kind = each.kind if each.effect == "silent" else ""
        unique.setdefault((each.site.file, each.site.line, kind), each)
    files = [file for file, _, _ in unique]
    return sorted(unique.values(), key=lambda each: (files.index(each.site.file), each.site.line))


def _has_writable_annotations(function: Callable[..., object]) -> bool:
    if contract_of(function) is not None:  # its wrapper shows the tracer only plain types
        return True
    graph = Graph()
    with contextlib.suppress(Exception):  # whatever a lazy annotation or the generated code raises
        annotations = getattr(inspect.unwrap(function), "__annotations__", {})
        for name in annotations:
            graph.placeholder(f"_{name}", annotations.get(name))  # as the stock tracer asks
        graph.output(None)
        GraphModule(nn.Module(), graph)
        return True
    return False


def _foreseen(capture: Capture, flags: Flags, state: Snapshot) -> list[Diagnostic]:
    """The faults that a recorded run and its replay show."""
    info: ModelInfo = capture.info

    def examine(recording: Recording) -> tuple[Recording, bool, set[str]]:
        """A second call tells state, which changes again, from a cache."""
        has_drawn, later = recording.recorder.has_drawn_in_python(), info.snapshot()
        observe(info.call, capture.example, Run(info, recording.recorder.undo_log, flags))
        return recording, has_drawn, {change.label for change in later.changes() if change.is_lasting()}

    recording, has_drawn, lasting = drive(capture, flags, state, examine, kind=DoctorRecorder)
    recorder = recording.recorder
    assert isinstance(recorder, DoctorRecorder)
    with unwatched_sandbox(info, state):
        faults = Replay(recorder, recording.steps).faults
    faults += [fault(each.kind, each.site, each.problem) for each in recorder.refusals]
    for change in {change.label: change for change in recording.changes if change.owner is None}.values():
        is_store = change.assigns_tensor() and id(change.holder) in info.paths
        if is_store or change.label in lasting:
            site = capture.line_where(change, flags)
            detail = f"{change.label} changes once, while tracing, and never again"
            faults.append(fault("state update" if is_store else "Python state", site, detail))
    if has_drawn and all(each.kind != "Python random" for each in faults):
        site = capture.line_where(None, flags)
        faults.append(fault("Python random", site, "this is drawn once and for all"))
    if has_hooks(info.root) and info.call is info.root:
        faults.append(fault("hook", info.site))
    return faults


def _tried(capture: Capture, flags: Flags, state: Snapshot, expected: Observation) -> Diagnostic | None:
    """What really becomes of the example under the stock tracer."""
    info = capture.info
    capture.rewriter.restore()
    if inspect.ismethod(info.call) and not isinstance(info.call.__self__, nn.Module):
        return fault("error", info.site, "the stock tracer takes no method of an object that is not a module")
    with unwatched_sandbox(info, state), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            traced = stock_trace(info.call)
        except Exception as error:  # noqa: BLE001  # that is the finding
            problem = f"the stock tracer raises {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            return fault("error", site_of_error(error.__traceback__) or info.site, problem)
    example = capture.example
    found = difference_from(expected, traced.forward, example, info, flags, state, "the traced module")
    return None if found is None else fault("wrong result", info.site, f"on the example, {found}")
