"""Copying results into a tree's tensors: all of them, exactly once each, or none."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, fx

from tensorlike._base.errors import GuardError, SpecError
from tensorlike._base.origin import StoredOrigin, caller
from tensorlike._base.stored import stored_in
from tensorlike._base.targets import NodeTarget, recorded
from tensorlike._nodes.targets import require
from tensorlike._spec.arrays import library_of
from tensorlike._trees.memory import is_ndarray
from tensorlike._trees.walks import Path, dotted, is_leaf

_MISFIT = "fn returned {} for {}"


@stored_in("tensorlike._plan")
@NodeTarget("storage")
def writable(
    targets: Sequence[Tensor],
    read_again: Sequence[Tensor],
    paths: Sequence[Path],
    origin: StoredOrigin,
    assumed: bool = True,
) -> None:
    """Refuses a tree in which an update would be applied twice, or be lost. Saved modules name this."""
    if recorded(writable, (targets, read_again, paths), origin, assumed):
        return
    first: dict[Hashable, Path] = {}
    for target, again, path in zip(targets, read_again, paths, strict=True):
        address = _address(target)
        if again is not target and (torch.compiler.is_compiling() or address != _address(again)):
            raise SpecError(
                f"{dotted(path, 'a')}: its container hands out copies, so an update would be lost"
            )
        if first.setdefault(address, path) != path and 0 not in target.shape:
            raise SpecError(
                f"{dotted(path, 'a')} is the same memory as {dotted(first[address], 'a')} and would be "
                "updated twice; clone one of them, or plan over the module itself if they are tied weights"
            )


def overwrite(targets: Sequence[Tensor], results: Sequence[Tensor | None], paths: Sequence[Path]) -> None:
    """Copies each result into its target, once all of them are known to fit."""
    writes = [
        (target, result, path)
        for target, result, path in zip(targets, results, paths, strict=True)
        if result is not None and result is not target
    ]
    for target, result, path in writes:
        _require_fit(target, result, path)
    for target, result, _ in writes:
        if isinstance(target, fx.Proxy) or isinstance(result, fx.Proxy):
            # A graph does not remember no_grad, and dead-code elimination keeps only the operator's spelling.
            torch.ops.aten.copy_.default(target.detach(), result.detach())
        elif isinstance(target, Tensor):
            target.copy_(result)
        else:
            target[...] = result


def _require_fit(target: Tensor, result: Tensor, path: Path) -> None:
    if isinstance(target, fx.Proxy) or isinstance(result, fx.Proxy):
        # copy_ would broadcast and truncate, so the graph relies on these.
        origin = caller("map_tensors", None).named(dotted(path, "a"))
        require(result.shape == target.shape, _MISFIT, (result.shape, target.shape), origin, assumed=True)
        fits = result.is_floating_point() <= target.is_floating_point()
        require(fits, _MISFIT, (result.dtype, target.dtype), origin, assumed=True)
        return
    if not is_leaf(result):
        raise SpecError(f"{dotted(path, 'a')}: fn must return a tensor or None, got {type(result).__name__}")
    library = library_of(type(target))
    if library == "jax":
        raise SpecError(f"{dotted(path, 'a')}: JAX arrays cannot be changed; use map")
    if library != library_of(type(result)):
        raise SpecError(f"{dotted(path, 'a')}: fn must return a {library} array")
    if result.shape != target.shape:
        raise GuardError(f"{dotted(path, 'a')}: fn returned {list(result.shape)} for {list(target.shape)}")
    if result.dtype != target.dtype and _generality(result.dtype) > _generality(target.dtype):
        raise GuardError(f"{dotted(path, 'a')}: fn returned {result.dtype}, which {target.dtype} cannot hold")


def _generality(dtype: object) -> int:
    """0 for bool, then integer, floating and complex; every array library's names contain these words."""
    return max([rank for rank, word in enumerate(("", "int", "float", "complex")) if word in str(dtype)])


def _address(value: Tensor) -> Hashable:
    if torch.compiler.is_compiling():  # which knows tensors apart, but has no addresses
        return value
    if type(value) in (Tensor, torch.nn.Parameter):
        try:
            return (value.device, value.data_ptr() or id(value))
        except RuntimeError:  # sparse tensors and those of torch.func have no storage
            return id(value)
    return (torch.device("cpu"), value.ctypes.data) if is_ndarray(value) else id(value)
