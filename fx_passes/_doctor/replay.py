"""Plays a recorded run with the stock tracer's Proxies, and goes on where that tracer would stop."""

import ast
import contextlib
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx import Proxy, Tracer
from torch.fx.node import Argument, map_aggregate
from torch.fx.proxy import TraceError

from fx_passes._doctor.faults import fault
from fx_passes._doctor.recorder import NOTE, DoctorRecorder
from fx_passes._sandbox.code.diagnostics import Diagnostic
from fx_passes._sandbox.code.source import uses_at
from fx_passes._tracer.values.steps import READ, Role, Step, substituted
from tensorlike._internal import Bindings, Site, StoredClause, _nodes

# What Python does with the value in a note. A guard may have told the Proxy enough to answer.
_QUESTIONS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("size decision", "value decision", "flag"), bool),
    "dtype or device decision": lambda value: bool(value == torch.float32),
    "size as int": int,
    "len": len,
    "iteration": lambda value: [*value],
    "factory": lambda size: torch.empty(size, 0),
}
_FAILED_CALLS: dict[object, str] = {
    bool: "value decision",
    **dict.fromkeys((int, float, operator.index), "value as number"),
    operator.setitem: "setitem",
}
# A decision that reads one of these has a cure of its own.
_DECISIONS_ON: dict[str, str] = {
    **dict.fromkeys(("requires_grad", "grad_fn"), "gradient decision"),
    **dict.fromkeys(("is_floating_point", "is_complex", "is_cuda", "is_cpu"), "dtype or device decision"),
    **dict.fromkeys(("numel", "nelement", "is_contiguous", "stride"), "layout decision"),
    "_is_all_true": "validation",
}


class Replay:
    """Its `faults` are the steps that raise, and those whose meaning the graph would lose."""

    def __init__(self, recorder: DoctorRecorder, steps: list[Step]) -> None:
        self.faults: list[Diagnostic] = []
        self._recorder = recorder
        self._steps = steps
        self._tracer = Tracer()
        self._values: dict[Step, object] = {}
        self._metadata: dict[tuple[Site, str], Argument] = {}  # the dtype and the device that a line has read
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._tracer.trace(lambda: self._play())  # so that guards know that they are traced

    def _play(self) -> None:
        for step in self._steps:
            if step.op == NOTE:
                self._note(str(step.target), step)
            elif step.role is not Role.LOOKUP and step.op != "output":
                self._values[step] = self._operation(step)

    def __getitem__(self, step: Step) -> object:
        """Sizes are read afresh for each use, as the model did, since a guard may have come between."""
        if step in self._values:
            return self._values[step]
        if step.op in ("get_attr", READ):
            tensor = self._recorder.tensors.get(step)
            return self._proxy() if isinstance(tensor, nn.Parameter) else tensor
        with contextlib.suppress(Exception):  # a note reports it, at the line that asked
            return self._call(step, *substituted((step.args, step.kwargs), self))
        return self._proxy()

    def _proxy(self) -> Proxy:
        return self._tracer.create_proxy("get_attr", "value", (), {})

    def _call(self, step: Step, args: Any, kwargs: dict[str, object]) -> object:
        if not callable(step.target):
            return getattr(args[0], str(step.target))(*args[1:], **kwargs)
        if step.target is operator.getitem:
            return args[0][args[1]]  # a guarded size is an index in a subscript, but not in a call
        return step.target(*args, **kwargs)

    def _operation(self, step: Step) -> object:
        if step.op in ("placeholder", "call_module"):
            return self._proxy()
        args, kwargs = substituted((step.args, step.kwargs), self)
        if step.target is _nodes.match:
            return _match(*args, **kwargs)
        if step.target is _nodes.bound:
            return args[0].size(args[1])
        args, kwargs = map_aggregate((args, kwargs), lambda x: self._as_read(x, step.site))
        effects = self._recorder.effects.get(step)
        if not _holds_proxy((args, kwargs)):
            if effects is not None and effects.drew:
                self.faults.append(fault("random draw", step.site))
            elif effects is not None and any(map(self._recorder.is_state, effects.written)):
                self.faults.append(fault("state update", step.site))
            return self._recorder.tensors.get(step)
        if effects is None or (step.op == "call_method" and args[0] is None):  # no operation of torch's
            return self._proxy()
        try:
            result = self._call(step, args, kwargs)
        except Exception:  # noqa: BLE001  # that is the finding
            self.faults.append(
                fault(_narrowed(_FAILED_CALLS.get(step.target, "traced argument"), step), step.site)
            )
            return self._proxy()
        if args and id(args[0]) in effects.written and not self._recorder.is_state(id(args[0])):
            self.faults.append(fault("constant overwritten", step.site))
        return result

    def _as_read(self, value: Argument, site: Site) -> Argument:
        is_metadata = isinstance(value, (torch.dtype, torch.device))
        return self._metadata.get((site, type(value).__name__), value) if is_metadata else value

    def _note(self, kind: str, note: Step) -> None:
        about = substituted(note.args, self)
        if kind == "metadata":
            self._metadata[note.site, about[1]] = about[0]
            tests = [use.expression for use in uses_at(note.site) if use.how == "tests"]
            if any(f".{about[1]}" in ast.unparse(test) for test in tests):
                self._note("dtype or device decision", note)
        elif self.faults[-1:] == [fault("size as key", note.site)]:
            return  # the dict compares the keys, but a Proxy's hash never gets it that far
        elif kind == "size as key" and _is_fixed(about[0]):
            return
        elif kind in _QUESTIONS:
            try:
                _QUESTIONS[kind](about[0])
            except Exception:  # noqa: BLE001  # that is the finding
                detail = f"{note.name} needs real values, and gets Proxies" if note.name else ""
                self.faults.append(
                    fault("library" if note.name else _narrowed(kind, note), note.site, detail)
                )
        elif kind == "in-place operator" and isinstance(update := note.args[0], Step):
            is_traced = isinstance(substituted(update.args[0], self), Proxy)
            if is_traced and (about[1] or self._is_seen_elsewhere(update)):
                self.faults.append(fault(kind, note.site))
        elif kind == "unused in-place result":
            if isinstance(about[0], Proxy) and not about[0].node.is_impure():
                self.faults.append(fault(kind, note.site))
        elif not about or _holds_proxy(about):
            self.faults.append(fault(kind, note.site))

    def _is_seen_elsewhere(self, update: Step) -> bool:
        """Whether `x += y` changes an input, a parameter, or a view that is used afterwards."""
        position = self._steps.index(update)
        used_later = {source for step in self._steps[position + 1 :] for source in step.inputs()}
        return any(
            (step.op in ("placeholder", "get_attr") or step in used_later)
            and self._recorder.shares_memory(step, update)
            for step in self._steps[:position]
        )


def _narrowed(kind: str, step: Step) -> str:
    """The kind of a decision, by what its condition reads."""
    pending = list(step.inputs()) if kind in ("size decision", "value decision") else []
    for source in pending:
        name = (
            source.args[1] if source.target is getattr else getattr(source.target, "__name__", source.target)
        )
        if isinstance(name, str) and name in _DECISIONS_ON:
            return _DECISIONS_ON[name]
        if getattr(source.target, "__module__", "") == "_operator":
            pending += [each for each in source.inputs() if each.site == step.site]
    return kind


def _match(
    values: tuple[object, ...],
    clauses: tuple[StoredClause, ...],
    scope: object = None,
    sizes: dict[str, object] | None = None,
    assumed: bool = False,
) -> Bindings:
    """Does what the guard behind a `match` node does, so that its Proxies learn their shapes."""
    bindings = scope if isinstance(scope, Bindings) else Bindings({})
    bindings.match_clauses(values, clauses, sizes or {})
    return bindings


def _is_fixed(size: Any) -> bool:
    """Whether a guard has told a traced size its value, so that it hashes as that number does."""
    with contextlib.suppress(TypeError, TraceError):
        return hash(size) == hash(int(size))
    return False


def _holds_proxy(value: Argument) -> bool:
    parts: list[object] = []
    map_aggregate(value, parts.append)
    return any(isinstance(part, Proxy) for part in parts)
