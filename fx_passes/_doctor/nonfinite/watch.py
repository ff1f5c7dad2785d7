"""Watches every operator of a run, and keeps for each bad element of each tensor the number of its cause."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from fx_passes._doctor.nonfinite.blame import NEW, blame
from fx_passes._doctor.nonfinite.causes import ENTERING, Cause, made_by, not_made_here
from fx_passes._doctor.nonfinite.places import Names, Operation, Places
from fx_passes._graph.operations import SchemaTraits, schema_traits
from fx_passes._sandbox.state.randomness import Generators
from fx_passes._torch_private.autograd import running_node
from fx_passes._torch_private.execution import EagerDispatchMode, Operator

_Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


class Sighting(NamedTuple):
    """The causes of the bad elements that an operation was given."""

    operation: Operation
    causes: set[int]


class Watch(EagerDispatchMode):  # type: ignore[no-untyped-call]  # as torch's class is
    def __init__(self, paths: Mapping[int, str], names: Names) -> None:
        super().__init__()  # type: ignore[no-untyped-call]  # likewise
        self.causes: list[Cause] = []
        # The last operation that got bad elements and gave no floats: it was a test, or it raised.
        self.latest_test: Sighting | None = None
        self.gradients: list[tuple[Tensor, set[int]]] = []  # each leaf that got a bad one, with the causes
        self.old_gradients: dict[Tensor, Tensor | None] = {}
        self.numbers: dict[str, int] = {}  # the causes of what `item()` gave last, by its text
        self.exits: dict[str, int] = {}  # likewise for what went to NumPy or into a list
        self._places = Places(paths)
        self._names = names
        # The numbers lie as the elements do, so views and writes in place need no care. NEW stands for none.
        self._shadows: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, Tensor]]
        self._shadows = weakref.WeakKeyDictionary()

    def __torch_dispatch__(
        self,
        func: Operator,
        types: Sequence[type[object]],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs, traits = kwargs or {}, schema_traits(func)
        positions = [position for position, _ in traits.writes]
        written = [args[i] if i < len(args) else kwargs.get(name) for i, name in traits.writes]
        # The operands as they were before the operator, which may write to them.
        before = tuple(_replaced(each, self._copy) if i in positions else each for i, each in enumerate(args))
        operation = self._places.operation(func, before)
        self._note_gradient(args, operation)
        if operation.name == ENTERING:
            self.causes_of(args[0], operation)
        if func.is_view or traits.uninitialised or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        given = _parts((before, {name: value for name, value in kwargs.items() if name != "out"}))
        causes = {cause for part in given for cause in self.causes_of(part, operation)}
        earlier, self.latest_test = (
            self.latest_test,
            Sighting(operation, causes) if causes else self.latest_test,
        )
        result = func(*args, **kwargs)
        if isinstance(result, float) and causes and not math.isfinite(result):
            self.numbers[str(result)] = min(causes)
        results = _floating((result, written))
        if results:
            self.latest_test = earlier
        if any(not each.isfinite().all() for each in results):
            self._explain(func, (before, kwargs), operation, results, causes)
        return result

    def note_exit(self, tensor: Tensor) -> None:
        """Call it for `numpy()` and `tolist()`, which run no operator."""
        if self.causes_of(tensor) and not tensor.is_complex():
            values, shadow = tensor.detach(), self._shadow(tensor)
            kinds = {"nan": values.isnan(), "inf": values.isposinf(), "-inf": values.isneginf()}
            self.exits |= {text: int(shadow[where].min()) for text, where in kinds.items() if where.any()}

    def causes_of(self, value: object, used_by: Operation | None = None) -> set[int]:
        """Those of a value's bad elements. One that no operator has made becomes a cause itself."""
        if isinstance(value, float):
            return {self.numbers[str(value)]} if str(value) in self.numbers else set()
        if not isinstance(value, Tensor) or not _floating(value) or (finite := value.isfinite()).all():
            return set()
        if self._unexplained(value).any():
            for name, tensor in [*self._names.owners(value), (None, value)]:
                if tensor.dtype == value.dtype and (unknown := self._unexplained(tensor)).any():
                    self.causes.append(not_made_here(tensor, unknown, name, used_by))
                    self._assign(tensor, unknown, len(self.causes) - 1)
        return set(torch.unique(self._shadow(value)[~finite]).tolist())

    def _unexplained(self, tensor: Tensor) -> Tensor:
        return ~tensor.isfinite() & (self._shadow(tensor) == NEW)

    def _note_gradient(self, args: tuple[object, ...], operation: Operation) -> None:
        """The last tensor that autograd handles as it stores a gradient is that gradient."""
        leaf = getattr(running_node(), "variable", None)
        if isinstance(leaf, Tensor):
            self.old_gradients.setdefault(leaf, leaf.grad)
            if causes := self.causes_of(next(reversed(_floating(args)), None), operation):
                self.gradients.append((leaf, causes))

    def _explain(
        self, func: Operator, call: _Arguments, operation: Operation, results: list[Tensor], causes: set[int]
    ) -> None:
        traits: SchemaTraits = schema_traits(func)

        def rerun(kept: int | None, healthy: float) -> list[Tensor]:
            args, kwargs = _replaced(call, lambda value: self._healed(value, kept, healthy))
            generators = Generators() if traits.draws else None
            result = func(*args, **{name: value for name, value in kwargs.items() if name != "generator"})
            if generators is not None:
                generators.restore(of_torch=True)
            return _floating(
                (result, [args[i] if i < len(args) else kwargs.get(n) for i, n in traits.writes])
            )

        for result, numbers in zip(results, blame(results, causes, rerun), strict=True):
            bad, is_nan = ~result.isfinite(), result.isnan()
            for cause in torch.unique(numbers[bad]).tolist():
                own = bad & (numbers == cause)
                # The operation that turns an infinity into a NaN is a link in the chain.
                is_link = cause != NEW and not self.causes[cause].has_nan
                fresh = own if cause == NEW else own & is_nan & is_link
                self._assign(result, own, cause)
                if fresh.any():
                    parent = None if cause == NEW else cause
                    self.causes.append(made_by(operation, result, fresh, parent, self._names))
                    self._assign(result, fresh, len(self.causes) - 1)

    def _healed(self, value: object, kept: int | None, healthy: float) -> object:
        if isinstance(value, float):
            return healthy if self.causes_of(value) - {kept} else value
        if not isinstance(value, Tensor) or not _floating(value):
            return value.clone() if isinstance(value, Tensor) else value
        others = ~value.isfinite() if kept is None else ~value.isfinite() & (self._shadow(value) != kept)
        return value.clone().masked_fill_(others, healthy)

    def _copy(self, value: object) -> object:
        if not isinstance(value, Tensor) or not _floating(value):
            return value
        copy = value.clone().requires_grad_(value.requires_grad)
        if self.causes_of(value):
            self._shadow(copy).copy_(self._shadow(value))
        return copy

    def _shadow(self, tensor: Tensor) -> Tensor:
        storage, size = tensor.untyped_storage(), tensor.element_size()
        by_size, length = self._shadows.setdefault(storage, {}), storage.nbytes() // size
        if size not in by_size or len(by_size[size]) < length:
            by_size[size] = torch.full((length,), NEW, dtype=torch.int32, device=tensor.device)
        return by_size[size].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _assign(self, tensor: Tensor, where: Tensor, cause: int) -> None:
        """By position in the storage, since an expanded tensor takes no ordinary write."""
        shadow = self._shadow(tensor)
        strides = torch.tensor(shadow.stride(), dtype=torch.int64, device=where.device)
        positions = (where.nonzero() * strides).sum(1) + int(shadow.storage_offset())
        self._shadows[tensor.untyped_storage()][tensor.element_size()][positions] = cause


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    return map_aggregate(value, replace)


def _parts(value: object) -> list[object]:
    parts: list[object] = []
    _replaced(value, parts.append)
    return parts


def _floating(value: object) -> list[Tensor]:
    """The tensors in it that can hold a NaN and that torch can search for one, each once."""
    tensors = {id(part): part for part in _parts(value) if isinstance(part, Tensor)}
    return [
        tensor
        for tensor in tensors.values()
        if (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1
        if tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested
    ]
