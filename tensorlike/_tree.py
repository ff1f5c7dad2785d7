"""Walking a tree of containers to its tensors."""

from typing import Any

import torch
from torch import fx

from tensorlike._arrays import library_of
from tensorlike._containers import kind_of
from tensorlike._errors import SpecError

Path = tuple[Any, ...]

MAX_DEPTH = 100


def is_leaf(value: object) -> bool:
    """Whether `value` is a tensor, a Proxy or another library's array."""
    return isinstance(value, (torch.Tensor, fx.Proxy)) or library_of(type(value)) is not None


def dotted(path: Path, root: str = "") -> str:
    """The path as users write it, after the name of its root if there is one."""
    return ".".join([str(key) for key in ((root, *path) if root else path)])


def walk(tree: object, at: Path = ()) -> list[tuple[Path, Any]]:
    """Every value in `tree` with its path, depth first: containers, tensors and anything else.

    A cycle raises `SpecError`.
    """
    found: list[tuple[Path, Any]] = []
    _walk(tree, at, (), found)
    return found


def leaves(tree: object, at: Path = ()) -> list[tuple[Path, Any]]:
    """Every tensor in `tree` with its path, depth first. A tied weight appears under each of its paths."""
    return [(path, value) for path, value in walk(tree, at) if is_leaf(value)]


def require_tree(tree: object, name: str) -> None:
    """Refuses an object that cannot be walked, which would otherwise count as a tree without tensors."""
    if not is_leaf(tree) and kind_of(tree) is None:
        raise SpecError(
            f"{name}: cannot look inside {type(tree).__name__}; pass a dict, list, tuple, dataclass, Module "
            "or TensorDict, or register the class as a pytree node"
        )


def _walk(node: object, path: Path, ancestors: tuple[object, ...], found: list[tuple[Path, Any]]) -> None:
    found.append((path, node))
    kind = kind_of(node)
    if kind is None:
        return
    lineage: Any = (*ancestors, node)
    # Looking for a cycle only at the limit keeps identity tests, which torch.compile lacks, off good trees.
    if len(lineage) > MAX_DEPTH:
        raise SpecError(_why_so_deep(path, lineage))
    for key, child in kind.children(node).items():
        _walk(child, (*path, key), lineage, found)


def _why_so_deep(path: Path, ancestors: tuple[object, ...]) -> str:
    first_seen: dict[int, Path] = {}
    for depth, node in enumerate(ancestors, start=len(path) + 1 - len(ancestors)):
        if id(node) in first_seen:
            earlier = dotted(first_seen[id(node)]) or "the root"
            return f"the tree has a cycle: {dotted(path[:depth])} leads back to {earlier}"
        first_seen[id(node)] = path[:depth]
    return f"the tree is nested more than {MAX_DEPTH} deep, under {dotted(path[:5])}"
