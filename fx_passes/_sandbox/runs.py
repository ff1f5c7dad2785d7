"""One call of a model that leaves no mark, and that other threads do not notice."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fx_passes._sandbox import layers
from fx_passes._sandbox.code.diagnostics import AS_LEAF, LEAVES_TORCH, Diagnostic, obstacle
from fx_passes._sandbox.code.sites import current_site, enter_model
from fx_passes._sandbox.model import Flags, ModelInfo, settings_of
from fx_passes._sandbox.reuse import COSTLY, Reuse
from fx_passes._sandbox.state.objects import modules_in
from fx_passes._sandbox.state.randomness import Draws, Generators
from fx_passes._sandbox.state.snapshot import Snapshot
from fx_passes._sandbox.state.undo_log import UndoLog
from fx_passes._torch_private.execution import function_modes, unobserved
from tensorlike._internal import Site, _nodes, recording


class _Thread(threading.local):
    run: "Run | None" = None


thread = _Thread()


@contextlib.contextmanager
def sandbox(info: ModelInfo, state: Snapshot) -> Iterator[UndoLog]:
    """Undoes whatever the runs inside it do to the model, its inputs and the random generators."""
    undo_log = UndoLog(None if info.seeds else Draws(info.generators), Generators())
    default_dtype = torch.get_default_dtype()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield undo_log
    finally:
        undo_log.undo()
        state.restore()
        rewind(info, undo_log)
        if info.sets_default_dtype:
            torch.set_default_dtype(default_dtype)


def rewind(info: ModelInfo, undo_log: UndoLog) -> None:
    """Sets the shared generators back, if it is the run that has drawn from them."""
    undo_log.generators.restore(of_torch=info.seeds or undo_log.draws is None)


@contextlib.contextmanager
def unwatched_sandbox(info: ModelInfo, state: Snapshot) -> Iterator[None]:
    """A sandbox that copies all tensors beforehand, since a dispatch mode would disturb another tracer."""
    with sandbox(info, state) as undo_log:
        undo_log.draws = None
        for value in state.seen.values():
            if isinstance(value, (Tensor, torch.Generator)):
                with contextlib.suppress(RuntimeError):  # a tensor that a vmap has left behind
                    undo_log.preserve(value)
        yield


class Run:
    """One call of a model. It has `training` flags of its own, so that trying a mode changes nothing."""

    def __init__(self, info: ModelInfo, undo_log: UndoLog, flags: Flags) -> None:
        self.info = info
        self.undo_log = undo_log
        self.function_mode: object = None  # its own, which need not see inside a leaf
        self.flags: Flags = dict(flags)
        self.flags_written: set[int] = set()
        self.altered: set[int] = set()  # the modules on which the run has set a flag or another attribute
        self.refusals: list[Diagnostic] = []
        self.inside_leaf: nn.Module | None = None
        self.settings: dict[int, list[object]] = dict(info.settings)
        self.is_watched = True  # by the undo log
        self._reuse: Reuse | None = None

    def keep_results(self, state: Snapshot) -> None:
        """Has a plain run leave what its costly layers give, for the runs that repeat it."""
        self.info.results = state, {}
        self._reuse = Reuse(self.info.results[1], self.undo_log, is_plain=True)

    def reuse_results(self, state: Snapshot) -> None:
        """For a run that repeats a plain one. No gradient would flow through such a result."""
        start, results = self.info.results
        if start is state and results and not self.info.usage.may_differentiate():
            self._reuse = Reuse(results, self.undo_log, is_plain=False)

    def execute(
        self, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        outer, thread.run = thread.run, self
        try:
            with self.undo_log if self.is_watched else contextlib.nullcontext(), recording(self):
                return enter_model(function, args, kwargs)
        finally:
            thread.run = outer

    @property
    def module_path(self) -> str:
        return ""

    def record(
        self, target: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        """Runs a guard. Who else holds a tensor's memory is a question for the graph, as a run holds some."""
        passes = (
            args[0] is True
            if target is _nodes.require
            else target is _nodes.has_type and type(args[0]) is Tensor
        )
        if passes or target is _nodes.mutable:
            return None
        with recording(None):
            return target(*args, **kwargs)

    def site(self) -> Site:
        return current_site()

    def refuse(self, problem: str, remedy: str = AS_LEAF, kind: str = LEAVES_TORCH) -> None:
        """Notes what a graph cannot express. The run goes on, since the model might catch an exception."""
        self.refusals.append(obstacle(self.site(), problem, remedy, kind))

    def read_flag(self, module: nn.Module, actual: bool) -> bool:
        leaf = self.inside_leaf
        # torch's own layers fit the same graph in either mode, and in their own they accept the example.
        if leaf is not None and id(leaf) not in self.info.user_leaves:
            return actual
        return self.flags.get(id(module), actual)

    def write_flag(self, module: nn.Module, value: bool) -> None:
        self.flags[id(module)] = value
        if self.inside_leaf is None:
            self.flags_written.add(id(module))
            self.altered.add(id(module))

    def is_intact_leaf(self, module: nn.Module) -> bool:
        """Whether this is a leaf that the model has not changed, so that a graph may call it by name."""
        if id(module) not in self.settings:
            return False
        before, now = self.settings[id(module)], settings_of(module)
        is_same = len(before) == len(now) and all(map(operator.is_, before, now))
        return is_same and not (self.altered and self.altered.intersection(map(id, modules_in(module))))

    def changed_from_outside(self, owner: object) -> bool:
        """Whether the model, and not the leaf itself, has changed what a leaf holds."""
        return isinstance(owner, nn.Module) and id(owner) in self.settings and not self.is_intact_leaf(owner)

    def call_module(
        self,
        module: nn.Module,
        call: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        if self.inside_leaf is None and self.is_intact_leaf(module):
            return self.call_leaf(module, call, args, kwargs)
        return call(*args, **kwargs)

    def call_leaf(
        self,
        leaf: nn.Module,
        call: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
    ) -> object:
        self.inside_leaf = leaf
        is_watched = kwargs or self.undo_log.effects.on_read is not None or id(leaf) in self.info.user_leaves
        is_pure = not is_watched and layers.only_computes(leaf, args)
        try:
            if not is_pure:
                return call(*args, **kwargs)
            forward, allocates = type(leaf).forward, layers.allocates(leaf)
            if (modes := function_modes()) and modes != [self.function_mode]:
                return self.undo_log.unwatched(forward, (leaf, *args), allocates)
            if self._reuse is not None and type(leaf) in COSTLY and len(args) == 1:
                forward = functools.partial(self._reuse.forward, self.settings[id(leaf)])
            with unobserved():
                return self.undo_log.unwatched(forward, (leaf, *args), allocates)
        finally:
            self.inside_leaf = None
            if not is_pure:  # what it does to itself, it will do in the graph too
                self.settings[id(leaf)] = settings_of(leaf)
