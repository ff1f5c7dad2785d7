"""Watches ATen operators for what they do besides returning a result, and can undo it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fx_passes._graph.operations import schema_traits
from fx_passes._sandbox.state.randomness import Draws, Generators
from fx_passes._torch_private.execution import (
    EagerDispatchMode,
    Operator,
    unobserved,
    version_restorer,
    without_dispatch_modes,
)


class CallEffects:
    """What the operators of one recorded call did."""

    reshaped = False
    drew = False

    def __init__(self, on_read: Callable[[Tensor], None] | None = None) -> None:
        self.written: set[int] = set()  # ids of tensors
        self.memory: dict[int, int] = {}  # its bytes by address
        self.on_read = on_read


def address_of(tensor: Tensor) -> int:
    """The address of a tensor's memory; 0 if it has none that we can reach."""
    try:
        return tensor.untyped_storage().data_ptr() if type(tensor) in (Tensor, torch.nn.Parameter) else 0
    except (RuntimeError, NotImplementedError):  # sparse, or wrapped by torch.func
        return 0


class UndoLog(EagerDispatchMode):  # type: ignore[no-untyped-call]  # as torch's class is
    """Copies memory just before its first change, so a model's size does not add to the cost of a trace."""

    def __init__(self, draws: Draws | None, generators: Generators) -> None:
        super().__init__()  # type: ignore[no-untyped-call]  # likewise
        self.draws = draws  # None if the run uses the shared generators
        self.generators = generators  # as the shared ones were at the start
        self.effects = CallEffects()
        self.is_running_operator = False
        self.drew = False
        self.has_only_computed = True  # no operator has written, drawn, or left memory uninitialised
        self.wrote = False  # to memory that was there before
        self._expendable: set[int] = set()  # memory that was allocated since we began, or has been copied
        self._refills: dict[int, Callable[[], object]] = {}
        self._undo: list[Callable[[], object]] = []

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type[object]],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        traits, effects = schema_traits(func), self.effects
        if (on_read := effects.on_read) is not None:
            torch.fx.node.map_aggregate(args, lambda x: on_read(x) if isinstance(x, Tensor) else None)
        if traits.writes or traits.draws or traits.uninitialised:
            self.has_only_computed = False
        if traits.writes and (traits.only_if is None or args[traits.only_if]):
            effects.reshaped |= traits.reshapes
            for position, name in traits.writes:
                target = args[position] if position < len(args) else kwargs.get(name)
                for tensor in target if isinstance(target, (list, tuple)) else (target,):
                    if isinstance(tensor, Tensor):
                        effects.written.add(id(tensor))
                        self.preserve(tensor)
        if traits.draws:
            effects.drew = self.drew = True
            for generator in [*args, *kwargs.values()]:
                if isinstance(generator, torch.Generator):
                    self.preserve(generator)
        was_running, self.is_running_operator = self.is_running_operator, True
        try:
            if traits.draws and (draws := self.draws) is not None:
                with unobserved():
                    result = draws.run(func, args, kwargs, bool(types))
            else:
                result = func(*args, **kwargs)
        finally:
            self.is_running_operator = was_running
        if type(result) is Tensor and not traits.writes and not func.is_view:
            with unobserved():
                address = address_of(result)
                if traits.uninitialised and address and not result.is_quantized:
                    cast(Any, result.untyped_storage()).fill_(0)  # so that two runs can be compared
                if not (args and isinstance(args[0], Tensor) and address_of(args[0]) == address):
                    self._expendable.add(address or -1)
        return result

    def preserve(self, tensor: Tensor | torch.Generator) -> None:
        """Saves what is about to be changed."""
        if isinstance(tensor, torch.Generator):
            self._undo.append(functools.partial(tensor.set_state, tensor.get_state()))
            return
        with unobserved():
            address = address_of(tensor)
            if address:
                self.effects.memory[address] = tensor.untyped_storage().nbytes()
            if address in self._expendable or tensor.is_meta:
                return
            self.wrote = True
            self._undo.append(version_restorer(tensor))
            if address:
                self._expendable.add(address)
                storage: Any = tensor.untyped_storage()
                self._undo.append(functools.partial(_refill, storage, storage.clone()))
                self._refills.setdefault(address, self._undo[-1])
            elif tensor.numel():
                self._undo.append(functools.partial(tensor.detach().copy_, tensor.detach().clone()))

    def unwatched(self, function: Callable[..., object], args: Sequence[object], allocates: bool) -> object:
        """Calls a function that neither writes nor draws, which spares a call of Python for each operator."""
        with without_dispatch_modes():
            result = function(*args)
        if allocates:
            with unobserved():
                for each in result if type(result) is tuple else (result,):
                    self._expendable.add(address_of(each) or -1)
        return result

    def has_saved(self, tensor: Tensor) -> bool:
        """Whether a run has written to the memory of a tensor that was there before."""
        return address_of(tensor) in self._refills

    def begin_again(self, inputs: list[Tensor]) -> None:
        """Prepares for a second call: the inputs are as they were, and all memory counts as old."""
        self._expendable.clear()
        if self.draws is not None:
            self.draws.begin_again()
        for address in self._refills.keys() & set(map(address_of, inputs)):
            self._refills[address]()

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def _refill(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    storage[: saved.nbytes()].copy_(saved)  # a resize may have made it longer
