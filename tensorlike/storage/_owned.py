"""A handle that overwrites its tensor's memory when nothing else can see it."""

import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tensorlike._base.errors import SpecError
from tensorlike._base.stored import stored_in
from tensorlike._base.torch_private import is_view
from tensorlike._trees.holders import why_kept
from tensorlike._trees.memory import first_alias, is_ordinary, why_shared


@stored_in("tensorlike._owned")
class OwnedTensor:
    """A handle on a tensor that knows whether anything else holds its storage, like burn's `TchTensor`.

    Every handle, and every tensor that a handle gives out, is an alias of its own, so torch's count of a
    storage's users is the count of owners. `unary_ops` and `binary_ops_tensor` consume their handles, and any
    later use raises `SpecError`. A tensor that needs gradients keeps them, and is never overwritten.

    >>> handle = tl.storage.OwnedTensor(torch.ones(2))
    >>> second = handle.clone()
    >>> handle.can_mut()
    False
    """

    __slots__ = ("_consumed_by", "_held")

    def __init__(self, tensor: Tensor, *, copy: bool = True) -> None:
        """The same as `OwnedTensor.new`."""
        _require_tensor(tensor, "OwnedTensor takes")
        if copy:
            tensor = tensor.clone()
        # A view holds on to its base, which would count as a second owner for ever.
        self._held: Tensor | None = _alias(tensor) if is_view(tensor) else tensor
        self._consumed_by = ""

    @classmethod
    def new(cls, tensor: Tensor, *, copy: bool = True) -> "OwnedTensor":
        """A handle on a copy of `tensor`. With `copy=False` the caller gives `tensor` itself up."""
        return cls(tensor, copy=copy)

    @classmethod
    def from_data(
        cls, data: object, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> "OwnedTensor":
        """A handle on a copy of nested lists, a NumPy array or anything else that `torch.tensor` takes."""
        tensor = data.detach() if isinstance(data, Tensor) else torch.tensor(data, dtype=dtype, device=device)
        return cls(tensor.to(device, dtype, copy=True), copy=False)

    @classmethod
    def empty(
        cls,
        shape: Sequence[int],
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> "OwnedTensor":
        """A handle on new, uninitialised memory."""
        return cls(torch.empty(shape, dtype=dtype, device=device), copy=False)

    @classmethod
    def from_existing(cls, tensor: Tensor, parent: "OwnedTensor") -> "OwnedTensor":
        """A handle on the result of an operation on `parent`; they share ownership if they share memory.

        Nothing is copied, and `tensor` itself counts as an owner for as long as the caller keeps it.
        """
        _live(parent)
        return cls._sharing(_require_tensor(tensor, "from_existing takes"))

    @classmethod
    def partial(cls, tensor: Tensor, parent: "OwnedTensor") -> "OwnedTensor":
        """A handle on a slice of `parent`, which may be overwritten once it is the sole survivor."""
        _require_tensor(tensor, "partial takes")
        if first_alias([tensor], [_live(parent)]) is None and tensor.numel():
            raise SpecError(
                "the tensor is no part of its parent's memory; for any other result use from_existing"
            )
        return cls._sharing(tensor)

    @classmethod
    def _sharing(cls, tensor: Tensor) -> "OwnedTensor":
        return cls(_alias(tensor), copy=False)

    def clone(self) -> "OwnedTensor":
        """Another handle on the same storage. While both live, neither is overwritten."""
        return self._sharing(_live(self))

    def __copy__(self) -> "OwnedTensor":
        return self.clone()

    @property
    def tensor(self) -> Tensor:
        """The data, not copied. It counts as an owner for as long as it, or any view of it, is kept."""
        return _alias(_live(self))

    @property
    def dtype(self) -> torch.dtype:
        """The type of the elements."""
        return _live(self).dtype

    @property
    def shape(self) -> torch.Size:
        """The size of each axis."""
        return _live(self).shape

    @property
    def rank(self) -> int:
        """The number of axes."""
        return _live(self).ndim

    @property
    def scheme(self) -> torch.qscheme | None:
        """The quantization scheme; None for a tensor that is not quantized."""
        held = _live(self)
        return held.qscheme() if held.is_quantized else None

    def can_mut(self) -> bool:
        """Whether the memory may be overwritten: it is not broadcast, and nothing else holds the storage."""
        if why_shared(_live(self)) is not None:
            return False
        # A tensor that was given up may be kept elsewhere. To allocate is cheaper than to search for it.
        return why_kept([self._held], sys._getframe(), search=False, known=1) is None

    def mut_ops(self, fn: Callable[[Tensor], Tensor | None]) -> "OwnedTensor | None":
        """If `can_mut()`, runs `fn` in place and returns a handle on its result; otherwise returns None.

        This handle is not consumed: it sees the change, and shares the storage with the new one.

        >>> tl.storage.OwnedTensor(torch.ones(2)).mut_ops(Tensor.zero_).tensor
        tensor([0., 0.])
        """
        return self._after(fn, self.tensor) if self.can_mut() else None

    def unary_ops(
        self, owned: Callable[[Tensor], Tensor | None], borrowed: Callable[[Tensor], Tensor]
    ) -> "OwnedTensor":
        """Consumes this handle. Runs `owned`, which may work in place, if `can_mut()`; else `borrowed`.

        >>> tl.storage.OwnedTensor(torch.ones(2)).unary_ops(owned=Tensor.neg_, borrowed=Tensor.neg).tensor
        tensor([-1., -1.])
        """
        if self.can_mut():
            return self._overwrite(owned, "unary_ops")
        result = _require_tensor(borrowed(self.tensor), "borrowed must return")
        self._consume("unary_ops")
        return self._sharing(result)

    def binary_ops_tensor(
        lhs,  # so that `OwnedTensor.binary_ops_tensor(lhs=..., rhs=...)` reads as in burn
        rhs: "OwnedTensor",
        left: Callable[[Tensor, Tensor], Tensor | None],
        right: Callable[[Tensor, Tensor], Tensor | None],
        borrowed: Callable[[Tensor, Tensor], Tensor],
    ) -> "OwnedTensor":
        """Consumes both handles, and runs one of three functions of `(lhs, rhs)` that broadcast and promote.

        `left` may overwrite `lhs`, and runs if that `can_mut()` and has the result's shape and dtype. Failing
        that, `right` runs on the same terms for `rhs`, and failing that `borrowed`, which overwrites neither.

        >>> a, b = tl.storage.OwnedTensor(torch.ones(1)), tl.storage.OwnedTensor(torch.ones(2))
        >>> a.binary_ops_tensor(b, Tensor.add_, lambda a, b: b.add_(a), torch.add).tensor  # reuses b's memory
        tensor([2., 2.])
        """
        if lhs is rhs:
            raise SpecError("binary_ops_tensor consumes both handles, so pass handle.clone() as one of them")
        fits_left, fits_right = _has_room(_live(lhs), _live(rhs)), _has_room(_live(rhs), _live(lhs))
        if fits_left and lhs.can_mut():
            other = _alias(rhs._consume("binary_ops_tensor"))
            return lhs._overwrite(lambda tensor: left(tensor, other), "binary_ops_tensor")
        if fits_right and rhs.can_mut():
            other = _alias(lhs._consume("binary_ops_tensor"))
            return rhs._overwrite(lambda tensor: right(other, tensor), "binary_ops_tensor")
        result = _require_tensor(borrowed(lhs.tensor, rhs.tensor), "borrowed must return")
        lhs._consume("binary_ops_tensor")
        rhs._consume("binary_ops_tensor")
        return lhs._sharing(result)

    def _consume(self, by: str) -> Tensor:
        held = _live(self)
        self._held, self._consumed_by = None, by
        return held

    def _overwrite(self, fn: Callable[[Tensor], Tensor | None], by: str) -> "OwnedTensor":
        held = self._consume(by)  # first, for `fn` may fail half-way through its write
        result = self._after(fn, _alias(held))
        written = _live(result)
        # Going on with the same tensor keeps one that the caller gave up, but still names, out of the count.
        if not written.requires_grad and not held.is_quantized and _same_elements(written, held):
            result._held = held
        return result

    def _after(self, fn: Callable[[Tensor], Tensor | None], tensor: Tensor) -> "OwnedTensor":
        result = fn(tensor)
        written = _require_tensor(tensor if result is None else result, "the operation must return")
        return self._sharing(written)

    def __eq__(self, other: object) -> bool:
        """Equal in dtype, device, quantization, shape and values, wherever they are stored."""
        if not isinstance(other, OwnedTensor):
            return NotImplemented
        mine, theirs = _live(self), _live(other)
        return (mine.dtype, mine.device) == (theirs.dtype, theirs.device) and torch.equal(mine, theirs)

    def __repr__(self) -> str:
        return (
            f"OwnedTensor(consumed by {self._consumed_by})" if self._held is None else f"Owned{self._held!r}"
        )


def _live(handle: OwnedTensor) -> Tensor:
    if not isinstance(handle, OwnedTensor):
        raise SpecError(f"expected an OwnedTensor, got {type(handle).__name__}")
    if handle._held is None:
        raise SpecError(
            f"this handle was consumed by {handle._consumed_by}; use that call's result, or clone() it first"
        )
    return handle._held


def _require_tensor(value: object, demand: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise SpecError(f"{demand} a real tensor, got {type(value).__name__}")
    return value


def _alias(tensor: Tensor) -> Tensor:
    return tensor if tensor.requires_grad else tensor.detach()


def _same_elements(a: Tensor, b: Tensor) -> bool:
    return (
        is_ordinary(a)
        and (a.dtype, a.is_conj(), a.is_neg()) == (b.dtype, b.is_conj(), b.is_neg())
        and a.is_set_to(b)
    )


def _has_room(target: Tensor, other: Tensor) -> bool:
    """Whether `target` has the shape, dtype and device of an elementwise result with `other`."""
    sizes = zip(reversed(target.shape), reversed(other.shape), strict=False)
    return (
        target.ndim >= other.ndim
        and all(theirs in (1, mine) for mine, theirs in sizes)
        and (target.dtype == other.dtype or torch.result_type(target, other) == target.dtype)
        and target.device == other.device
    )
