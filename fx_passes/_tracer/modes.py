"""Traces a model for `train()` and for `eval()`, with one graph where one will do."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from types import CodeType

from torch import Tensor
from torch.fx.proxy import TraceError

from fx_passes._live.facts import is_number
from fx_passes._live.places import MISSING, Place, is_plain
from fx_passes._runtime.traced_module import Modes, TracedModule, Variant, install
from fx_passes._sandbox.arguments import Example
from fx_passes._sandbox.code.diagnostics import refusal
from fx_passes._sandbox.differences import Observation
from fx_passes._sandbox.model import Flags, ModelInfo
from fx_passes._sandbox.observation import difference_from, observe
from fx_passes._sandbox.runs import Run, sandbox
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._tracer.building import graph_of, module_for, with_watches
from fx_passes._tracer.capture import Capture
from fx_passes._tracer.recorded_run import MismatchError, Recording, record_next_run
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.repetition import is_served, repeatable_record
from fx_passes._tracer.scopes.scout import Flat, Scout
from fx_passes._tracer.structured import Structured, free_inputs, structured
from fx_passes._tracer.values import steps
from fx_passes._tracer.values.strategy import RestartError
from tensorlike._internal import Site


class ModeTracer:
    """Traces a model in each mode: True is `train()`, False `eval()`, None the flags that it came with."""

    def __init__(self, capture: Capture, also: Sequence[Example], paths: str) -> None:
        self._examples: list[Example] = [capture.example, *also]
        self._paths = paths
        self._pins: dict[bool | None, dict[Site, str]] = {}
        self.unexplored: dict[Site, str] = {}  # why the other side of a test stays an assumption
        self.capture = capture
        self.info: ModelInfo = capture.info
        self.state: Snapshot = self.info.snapshot()
        self._records: dict[bool | None, Recording] = {}
        self._variants: dict[bool | None, Variant] = {}
        self._modules: dict[bool | None, TracedModule] = {}
        self._lines: dict[bool | None, dict[CodeType, set[int]]] = {}  # that a call in each mode goes through
        self._refusals: dict[bool, str] = {}
        modules = self.info.modules.values()
        self._flags: dict[bool | None, Flags] = {
            mode: dict.fromkeys(map(id, modules), mode) for mode in (True, False)
        }
        self._flags[None] = self.info.flags()
        self._overrides_train: bool = self.info.overrides_train()

    def run(self) -> TracedModule:
        if self._paths != "flat":
            self.capture.strategy.free_inputs = free_inputs(self.info, self._examples, self._paths == "all")
        if self._overrides_train:
            for mode in (True, False):
                with self._attempt(mode), self._in_mode(mode):
                    pass
        self._trace(None)
        for mode in (True, False):
            if mode not in self._refusals and not any(
                self._serves(variant, mode) for variant in self._variants.values()
            ):
                with self._attempt(mode):
                    self._trace(mode)
                    for other in self._records.keys() - {mode} if mode in self._records else ():
                        self._check_independent(mode, other)
                        self._check_independent(other, mode)
        exceptions = {
            mode: {self.info.paths[key]: flag for key, flag in self._flags[mode].items() if flag != mode}
            for mode in (True, False)
        }
        variants = list(self._variants.values())
        traced = self._module(variants) if len(variants) > 1 else self._modules[None]
        modes = Modes(variants, exceptions, self._refusals, 0, self._settings())
        install(traced, modes, is_compiled=True)
        return traced

    @contextlib.contextmanager
    def _attempt(self, mode: bool) -> Iterator[None]:
        """A mode that the example was not made for may fail. The module then raises in that mode."""
        try:
            yield
        except Exception as error:  # noqa: BLE001  # whatever the model raises
            self._records.pop(mode, None)
            self._variants.pop(mode, None)
            reason = error if isinstance(error, TraceError) else f"the example raises {error!r}"
            self._refusals[mode] = (
                f"{self.info.name} has no graph for {'train' if mode else 'eval'}(): {reason}"
            )

    def _serves(self, variant: Variant, mode: bool) -> bool:
        flags, modules = self._flags[mode], self.info.modules
        return all(flags[id(modules[path])] == flag for path, flag in variant.flags.items())

    @contextlib.contextmanager
    def _in_mode(self, mode: bool | None, state: Snapshot | None = None) -> Iterator[Snapshot]:
        """Runs the model's own `train`, if it has one, and gives the state that follows."""
        state = state or self.state
        if mode is None or not self._overrides_train:
            yield state
            return
        with sandbox(self.info, state) as undo_log:
            run = Run(self.info, undo_log, self._flags[None])
            with self.capture.watched(run, state):
                run.execute(self.info.root.train, (mode,), {})
            self._flags[mode] = run.flags
            if undo_log.wrote or state.changed_tensors():
                raise TraceError("the model's own train() changes tensors. Trace it again in that mode.")
            changed = bool(state.changes())
            self.capture.strategy.mode_changes_state |= changed
            yield self.info.snapshot() if changed else state

    def _trace(self, mode: bool | None) -> None:
        """Makes a flat graph if one will do, or if it is all that can be had."""
        with self._in_mode(mode) as state:
            if self._paths == "flat":
                self._trace_flat(mode, state, Flat)
            elif len(self._examples) > 1:
                self._trace_paths(mode, state)
            else:
                self._trace_as_needed(mode, state)

    def _trace_as_needed(self, mode: bool | None, state: Snapshot) -> None:
        refused: TraceError | None = None
        try:
            if self._paths != "all" and not self.capture.strategy.expects_paths:
                self._trace_flat(mode, state, Scout)
                return
        except RestartError:
            pass
        except TraceError as error:
            refused = error
        try:
            if self._trace_paths(mode, state).is_needed or refused:
                return
        except TraceError as error:
            if refused:
                raise refused from refused.__cause__
            refused = error
        self.capture.rewriter.forget_constructs()
        self.capture.strategy.forget_scopes()
        try:
            self._trace_flat(mode, state, Flat)
        except TraceError as error:
            raise refused or error from (refused or error).__cause__

    def _trace_flat(self, mode: bool | None, state: Snapshot, kind: type[Recorder]) -> None:
        expected = self.capture.eagerly(self._flags[mode], state)
        self._lines[mode] = dict(self.info.usage.lines)
        confirm = functools.partial(self._build, mode, state, expected)
        self._records[mode] = record = repeatable_record(
            self.capture, self._flags[mode], state, confirm, kind
        )
        self._pins[mode] = record.recorder.assumptions.pins

    def _trace_paths(self, mode: bool | None, state: Snapshot) -> Structured:
        explores_all, flags = self._paths == "all", self._flags[mode]
        result = structured(self.capture, self._examples, explores_all, flags, state, self._module_of)
        self._variants[mode], self._modules[mode], self._pins[mode] = (
            result.variant,
            result.module,
            result.pins,
        )
        self.unexplored.update(result.unexplored)
        return result

    def pins(self) -> dict[Site, str]:
        """The sizes that the graphs assume, since Python needed them as plain numbers."""
        return {site: pin for mode in self._variants for site, pin in self._pins[mode].items()}

    def _build(self, mode: bool | None, state: Snapshot, expected: Observation, record: Recording) -> None:
        """Makes the graph of a recording, and holds it against the plain run."""
        graph = graph_of(self.info, with_watches(record), record.recorder.known.whole)
        variant = self._variants[mode] = Variant(record.recorder.flags_read, graph)
        traced = self._modules[mode] = self._module_of(variant)
        example, flags = self.capture.example, self._flags[mode]
        check = functools.partial(difference_from, expected, traced.forward, example, self.info, flags, state)
        # Under a dispatch mode some operators take another way, so the last word has a run with one.
        is_same = record.only_computes and check(only_computes=True) is None
        if not is_same and (problem := check()):
            detail = (
                f"on the example, the graph does not do what the model does: {problem}. "
                "The model may use state that no tracer can see, such as that of an extension"
            )
            raise MismatchError(refusal(self.info.site, detail))

    def _module_of(self, variant: Variant) -> TracedModule:
        install(traced := self._module([variant]), Modes([variant], {}, {}))
        return traced

    def _module(self, variants: list[Variant]) -> TracedModule:
        return module_for(self.info, self.capture.example.signature, [each.graph for each in variants])

    def _settings(self) -> dict[bool, dict[Place, object]]:
        """The values that the graphs use, and that the model's own `train` sets differently for each mode."""
        state, values = self.info.state, {}
        for mode in {True, False} - self._refusals.keys() if self.capture.strategy.mode_changes_state else ():
            with self._in_mode(mode):
                values[mode] = {place: state.at(place) for place in state.needed if place.is_models}
        differing = [
            place
            for place, value in values.get(True, {}).items()
            if False in values
            and value is not values[False][place]
            and all(
                is_plain(v) or v is MISSING or is_number(v) or isinstance(v, Tensor)
                for v in (value, values[False][place])
            )
        ]
        return {mode: {place: values[mode][place] for place in differing} for mode in values}

    def _check_independent(self, first: bool | None, then: bool | None) -> None:
        """What a call in one mode leaves in the model must not change what the other mode does."""
        changes = [change for change in self._records[first].changes if change.owner is None]
        if not changes:
            return
        capture = self.capture
        with self._in_mode(first) as state, sandbox(self.info, state) as undo_log:
            run = Run(self.info, undo_log, self._flags[first])
            observe(self.info.call, capture.example, run)
            with self._in_mode(then, self.info.snapshot()):
                self.info.usage.lines = dict(self._lines[then])
                record = record_next_run(capture, run, self._flags[then])
        if not is_served(self._records[then], record):
            step = steps.first_difference(self._records[then].steps, record.steps)
            site = self.info.site if step is None else step.site
            raise refusal(site, f"this depends on {changes[0].label}, which the other mode changes")
