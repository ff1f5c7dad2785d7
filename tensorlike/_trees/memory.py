"""Questions about a tensor's memory: what else can see it, and whether it overlaps another's."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.multiprocessing import reductions

from tensorlike._base import torch_private
from tensorlike._base.collector import uncollected
from tensorlike._base.errors import SpecError
from tensorlike._trees.holders import why_kept
from tensorlike._trees.walks import Path, dotted, leaves, require_tree

if TYPE_CHECKING:
    from numpy import ndarray

# An address space, the first byte, and the byte after the last.
Extent: TypeAlias = tuple[Hashable, int, int]
Labelled: TypeAlias = tuple[tuple[str, object], ...]  # tensors or trees, each under its name in messages
_T = TypeVar("_T")

_unpack_dual: Callable[[Tensor], tuple[Tensor, Tensor | None]] = forward_ad.unpack_dual  # untyped in torch
_HOST: Hashable = torch.device("cpu")


def is_ordinary(tensor: Tensor) -> bool:
    """Whether `tensor` is one strided block of memory whose operations are torch's own."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and torch.func.debug_unwrap(tensor, recurse=False) is tensor
    )


def why_not_mutable(tensor: Tensor) -> str | None:
    """What could see a write to `tensor`; None only if surely nothing can."""
    return why_shared(tensor) or why_kept([tensor], sys._getframe(), search=True)


def why_shared(tensor: Tensor) -> str | None:
    """What could see a write to `tensor` by another way than through this Python object."""
    if not is_ordinary(tensor):
        return "the memory of a subclass, or of a sparse, nested or torch.func tensor, cannot be inspected"
    if tensor.requires_grad or _unpack_dual(tensor)[1] is not None:
        return "autograd tracks it"
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return "it is an inference tensor, which torch lets change only in inference mode"
    if _may_overlap_itself(tensor):
        return "several of its elements may be the same memory, as after expand or unfold"
    if torch_private.other_storage_users(tensor):
        return "another tensor or array uses its storage: its base, a view, or one saved for backward"
    if torch_private.is_held_by_torch(tensor):
        return "torch holds it elsewhere: saved for backward, as a .grad, or exported"
    if _storage_references(tensor) > _UNSHARED_STORAGE:
        return "its storage object is kept"
    storage = tensor.untyped_storage()
    # On an accelerator `is_shared` is always true, and says nothing.
    if storage.is_shared() if tensor.is_cpu else _was_sent(tensor):
        return "it is in shared memory, which other processes may see"
    if not storage.resizable():
        return "its memory has been shared with NumPy, a buffer or a file"
    return None


def _storage_references(tensor: Tensor) -> int:
    """The references to the one Python object that torch has for a storage, which its own count misses."""
    return sys.getrefcount(tensor.untyped_storage())


_UNSHARED_STORAGE: int = _storage_references(torch.empty(0, device="cpu"))


def _was_sent(tensor: Tensor) -> bool:
    identity = torch_private.storage_identity(tensor)
    return any(sent.cdata == identity for sent in list(reductions.shared_cache.values()))


def _may_overlap_itself(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def outside_compilers(question: Callable[..., _T], name: str) -> Callable[..., _T]:
    """`question`, kept out of compiled graphs, whose tensors have no memory to ask about."""
    if torch.compiler.is_exporting():
        raise SpecError(f"an exported program cannot keep {name}; export inside `with set_level('off'):`")
    if not torch.compiler.is_dynamo_compiling():
        return question
    uncompiled: Callable[[Callable[..., _T]], Callable[..., _T]] = torch.compiler.disable
    return uncompiled(question)


@uncollected
def alias_problem(left: Labelled, right: Labelled, optional: bool) -> str | None:
    """Names a pair of paths, one on each side, that share storage; None if there is none."""
    sides: list[list[tuple[Path, Tensor]]] = [[], []]
    for found, trees in zip(sides, (left, right), strict=True):
        for label, tree in trees:
            if tree is not None:
                require_tree(tree, label)
                found += leaves(tree, (label,), attributes=True)
            elif not optional:
                return f"{label}: expected a tensor or a tree of them, got None"
    pair = first_alias(*([value for _, value in side] for side in sides))
    if pair is None:
        return None
    (first_path, first), (second_path, second) = sides[0][pair[0]], sides[1][pair[1]]
    relation = "is the same object as" if first is second else "shares storage with"
    return f"{dotted(first_path)} {relation} {dotted(second_path)}"


def first_alias(left: Sequence[object], right: Sequence[object]) -> tuple[int, int] | None:
    """The indices of a value in `left` and one in `right` whose storage overlaps. One sort, no pairs."""
    spaces: dict[Hashable, list[tuple[int, int, int, int]]] = {}
    for side, values in enumerate((left, right)):
        for index, value in enumerate(values):
            for space, start, end in _extents(value):
                if start < end:
                    spaces.setdefault(space, []).append((start, index, side, end))
    pairs = []
    for extents in spaces.values():
        furthest = [(-1, 0), (-1, 0)]  # for each side, the greatest end so far and whose it is
        for start, index, side, end in sorted(extents):
            reached, other = furthest[1 - side]
            if start < reached:
                pairs.append((other, index) if side else (index, other))
            if end > furthest[side][0]:
                furthest[side] = (end, index)
    return min(pairs, default=None)


def _extents(value: object) -> Iterator[Extent]:
    if isinstance(value, Tensor):
        yield from _tensor_extents(torch.func.debug_unwrap(value))
    elif is_ndarray(value):
        steps = [stride * (size - 1) for stride, size in zip(value.strides, value.shape, strict=True)]
        lowest = value.ctypes.data + sum(step for step in steps if step < 0)
        if value.size:
            yield _HOST, lowest, lowest + sum(abs(step) for step in steps) + value.itemsize
    elif not isinstance(value, getattr(sys.modules.get("numpy"), "generic", ())):  # a scalar cannot change
        raise SpecError(f"only torch's and NumPy's memory can be compared, got {type(value).__name__}")


def is_ndarray(value: object) -> "TypeGuard[ndarray]":
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _tensor_extents(tensor: Tensor) -> Iterator[Extent]:
    parts = torch_private.inner_tensors(tensor)
    if parts is not None:
        for part in parts:
            yield from _tensor_extents(part)
    elif torch.nn.parameter.is_lazy(tensor):
        yield ("lazy", id(tensor)), 0, 1
    elif tensor.is_mkldnn:
        raise SpecError("the memory of an MKL-DNN tensor cannot be inspected; call to_dense() first")
    elif (storage := tensor.untyped_storage()).device.type == "meta":
        yield ("meta", torch_private.storage_identity(tensor)), 0, 1
    else:
        start = storage.data_ptr()
        yield storage.device, start, start + storage.nbytes()
