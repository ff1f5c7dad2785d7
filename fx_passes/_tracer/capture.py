"""What the runs of one trace share, and the plain runs, which show what the model does and needs."""

import contextlib
from collections.abc import Iterator
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

import torch

from fx_passes._live.places import MISSING, put
from fx_passes._sandbox.arguments import Example
from fx_passes._sandbox.code.interrupts import TraceFunction, following
from fx_passes._sandbox.code.sites import current_site, is_users
from fx_passes._sandbox.differences import Observation
from fx_passes._sandbox.model import Flags, ModelInfo
from fx_passes._sandbox.observation import observe
from fx_passes._sandbox.runs import Run, sandbox
from fx_passes._sandbox.state.randomness import Generators
from fx_passes._sandbox.state.snapshot import Change, Snapshot
from fx_passes._torch_private.execution import inside_autograd_function
from fx_passes._tracer.following.identities import identity_lines
from fx_passes._tracer.rewriting.functions import Rewriter
from fx_passes._tracer.values.strategy import Strategy
from tensorlike._internal import Site

_SEEDERS = ("manual_seed", "seed", "set_rng_state")


class _PlainRun(NamedTuple):
    result: Observation
    lines: dict[CodeType, set[int]]
    setting: object  # kept alive, since its ids are the key


class Capture:
    """The model, the example and the strategy of one trace. Each run leaves the model as it found it."""

    def __init__(self, info: ModelInfo, example: Example, rewriter: Rewriter) -> None:
        self.info = info
        self.example = example
        self.rewriter = rewriter
        self.strategy = Strategy()
        self._plain_runs: dict[tuple[int, int, int], _PlainRun] = {}
        self._not_initialised: set[tuple[int, object]] = set()  # the globals that change on every call

    def eagerly(self, flags: Flags, state: Snapshot) -> Observation:
        """Observes a plain run, once. This also fills caches, so that no stand-in ends up in one."""
        key = id(self.example), id(flags), id(state)
        if key not in self._plain_runs:
            result = self._observed(flags, state)
            self._plain_runs[key] = _PlainRun(
                result, dict(self.info.usage.lines), (self.example, flags, state)
            )
        self.info.usage.lines = dict(self._plain_runs[key].lines)
        return self._plain_runs[key].result

    def _observed(self, flags: Flags, state: Snapshot) -> Observation:
        info, kept = self.info, list[Change]()
        while True:
            seeded = info.seeds
            with sandbox(info, state) as undo_log:
                (run := Run(info, undo_log, flags)).keep_results(state)
                with self.rewriter.as_written(), self.watched(run, state):
                    result = observe(info.call, self.example, run)
                changes = state.changes()
                self.strategy.assigned |= {(id(change.holder), change.key): change for change in changes}
                tensors = info.places_of_tensors() if undo_log.wrote else ()
                self.strategy.written |= {place[:2] for place, each in tensors if undo_log.has_saved(each)}
                is_settled = not self._keep_initialisation(state, changes, kept)
            if is_settled and seeded == info.seeds:
                break
        self.note_run([], state)
        return result

    @property
    def version(self) -> object:
        """Changes with the way in which runs are recorded."""
        strategy = self.strategy
        return (
            self.rewriter.version,
            strategy.uses_real_bools,
            strategy.keeps_identity,
            strategy.compares_identity,
            len(strategy.stateful_hooks),
        )

    def note_run(self, changes: list[Change], state: Snapshot) -> None:
        """Prepares for recording the lines that a watched run has gone through."""
        info = self.info
        self.strategy.assigned |= {(id(change.holder), change.key): change for change in changes}
        for code, namespace in info.usage.users_code():
            self.strategy.compares_identity |= bool(identity_lines(code, namespace))
            if code in info.usage.lines:
                self.rewriter.wants_classes(code, namespace)
        self.rewriter.rewrite(state.seen.values())

    def note_forced_run(
        self, lines: dict[CodeType, set[int]], changes: list[Change], state: Snapshot
    ) -> bool:
        """Says whether it must be recorded again, as it has done more than the runs that gave these lines."""
        assigned = len(self.strategy.assigned)
        self.note_run(changes, state)
        is_new = self.info.usage.lines != lines or len(self.strategy.assigned) > assigned
        return is_new or self.strategy.compares_identity  # which the same run cannot watch

    @contextlib.contextmanager
    def watched_anew(self, state: Snapshot, run: Run) -> Iterator[None]:
        """Adds to the lines of earlier runs, by which a recorded run meanwhile goes."""
        usage, before = self.info.usage, self.info.usage.lines
        found: dict[CodeType, set[int]] = {}
        usage.lines = found
        with self.watched(run, state):
            usage.lines = before
            yield
        usage.lines = before | {code: lines | before.get(code, set()) for code, lines in found.items()}

    def watched(self, run: Run, state: Snapshot) -> "contextlib.AbstractContextManager[None, bool | None]":
        """Notes which code a plain run goes through."""
        info: ModelInfo = self.info
        seen: dict[int, CodeType] = {}

        def on_new(frame: FrameType) -> None:
            code = frame.f_code
            if frame.f_globals is vars(torch.random) and code.co_name in _SEEDERS:
                info.seeds = True
            elif frame.f_globals is vars(torch) and code.co_name == "set_default_dtype":
                info.sets_default_dtype = True
            elif is_users(code.co_filename):
                info.find_generators(frame, state)

        def is_replaced(frame: FrameType) -> bool:
            if run.inside_leaf is not None or inside_autograd_function():
                return False
            if id(frame.f_code) not in seen:
                seen[id(frame.f_code)] = frame.f_code
                info.find_globals(frame, state)
            return True

        return info.usage.watching(on_new, is_replaced)

    def _keep_initialisation(self, state: Snapshot, changes: list[Change], kept: list[Change]) -> bool:
        """Lets a global keep its first value, since what came with that, such as a registration, stays too.

        One that changes again is state, and gets its old value back. Says whether it has done either.
        """
        state.accept(
            lambda change: _is_first_value(change) and isinstance(change.after, ModuleType)
        )  # imports
        changed = {(id(change.holder), change.key) for change in changes}
        again = [change for change in kept if (id(change.holder), change.key) in changed]
        for change in again:
            put(change.holder, change.how, change.key, change.before)
            self._not_initialised.add((id(change.holder), change.key))
            kept.remove(change)
        firsts = [change for change in changes if _is_first_value(change)] if not kept and not again else []
        firsts = [change for change in firsts if (id(change.holder), change.key) not in self._not_initialised]
        kept += firsts
        keys = {(id(change.holder), change.key) for change in again + firsts}
        return bool(keys and state.accept(lambda change: (id(change.holder), change.key) in keys))

    def line_where(self, change: Change | None, flags: Flags) -> Site:
        """Runs the model line by line, to say where it makes this change or, given None, draws in Python."""
        state: Snapshot = self.info.snapshot()
        generators: Generators = Generators()
        sites: list[Site] = [self.info.site]
        found: list[Site] = []

        def on_event(frame: FrameType, event: str, argument: object) -> TraceFunction | None:
            if found or not is_users(frame.f_code.co_filename):
                return None
            if generators.advanced() if change is None else state.has_changed(change.label):
                found.append(sites[0])
            sites[0] = current_site(frame.f_back if event == "return" else frame)
            return on_event

        with sandbox(self.info, state) as undo_log, following(on_event):
            observe(self.info.call, self.example, Run(self.info, undo_log, flags))
        return found[0] if found else self.info.site


def _is_first_value(change: Change) -> bool:
    is_unset = any(change.before is unset for unset in (MISSING, None, False))
    return (
        change.is_global and change.owner is None and is_unset and not isinstance(change.holder, (list, set))
    )
