"""Walking a tree of containers to its tensors."""

import enum
import logging
from collections.abc import Callable, Collection, Hashable, Iterable, Set
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeGuard, cast

from torch import Tensor, fx, nn
from torch.compiler import is_dynamo_compiling

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import MAX_DEPTH, MEASURED_FROM, require_within
from tensorlike._base.torch_private import compile_time
from tensorlike._spec.arrays import library_of
from tensorlike._trees.containers import kind_of

Path = tuple[Hashable, ...]
Placed = list[tuple[Path, object]]  # values, each with its path

# Code, and what leads to the whole program: none of it is data of the tree.
_NO_DATA: tuple[type[object], ...] = (
    *(int, float, complex, str, bytes, type(None), enum.Enum),
    *(type, FunctionType, MethodType, ModuleType, logging.Logger, fx.Graph),
)
_OF_EVERY_MODULE: frozenset[str] = frozenset(vars(nn.Module()))


def is_leaf(value: object) -> TypeGuard[Tensor]:
    """Whether `value` is a tensor, a Proxy or another library's array, all of which are typed as a tensor."""
    return isinstance(value, (Tensor, fx.Proxy)) or library_of(type(value)) is not None


def dotted(path: Path, root: str = "") -> str:
    """The path as users write it, after the name of its root if there is one."""
    return ".".join([str(key) for key in ((root, *path) if root else path)])


def walk(tree: object, at: Path = ()) -> Placed:
    """Every value in `tree` with its path, depth first: containers, tensors and anything else.

    A cycle, or a tree beyond the limits, raises `SpecError`.
    """
    found: Placed = []
    _walk(tree, at, (), found)
    return found


def leaves(tree: object, at: Path = (), attributes: bool = False) -> list[tuple[Path, Tensor]]:
    """Every tensor in `tree` with its path, depth first, and then those that are `concealed`.

    A tied weight appears under each of its paths.
    """
    everything = walk(tree, at)
    return [(path, value) for path, value in everything if is_leaf(value)] + concealed(everything, attributes)


def first_path(tree: object, root: str, is_wanted: Callable[[Tensor], bool]) -> str | None:
    """The dotted path, starting at `root`, of the first tensor in `tree` that is wanted."""
    for path, tensor in leaves(tree, (root,)):
        if is_wanted(tensor):
            return dotted(path)
    return None


def require_tree(tree: object, name: str) -> None:
    """Refuses an object that cannot be walked, which would otherwise count as a tree without tensors."""
    if not is_leaf(tree) and kind_of(tree) is None:
        raise SpecError(
            f"{name}: cannot look inside {type(tree).__name__}; pass a dict, list, tuple, dataclass, Module "
            "or TensorDict, or register the class as a pytree node"
        )


def _walk(node: object, path: Path, ancestors: tuple[object, ...], found: Placed) -> None:
    found.append((path, node))
    if len(found) == MEASURED_FROM:
        require_within(ancestors[0], _children, "the tree")
    kind = kind_of(node)
    if kind is None:
        return
    lineage = (*ancestors, node)
    # Looking for a cycle only at the limit keeps identity tests, which torch.compile lacks, off good trees.
    if len(ancestors) >= MAX_DEPTH:
        raise _too_deep(path, lineage)
    for key, child in kind.children(node).items():
        _walk(child, (*path, key), lineage, found)


def _children(node: object) -> Collection[object]:
    if type(node) is list or type(node) is tuple:  # without numbering them, which takes memory
        return node
    kind = kind_of(node)
    return () if kind is None else kind.children(node).values()


def _too_deep(path: Path, ancestors: tuple[object, ...]) -> SpecError:
    first_seen: dict[int, Path] = {}
    for depth, node in enumerate(ancestors, start=len(path) + 1 - len(ancestors)):
        if id(node) in first_seen:
            earlier = dotted(first_seen[id(node)]) or "the root"
            return SpecError(f"the tree has a cycle: {dotted(path[:depth])} leads back to {earlier}")
        first_seen[id(node)] = path[:depth]
    return SpecError(f"the tree is nested more than {MAX_DEPTH} levels deep, under {dotted(path[:5])}")


def concealed(everything: Placed, attributes: bool = False) -> list[tuple[Path, Tensor]]:
    """The tensors in the sets and unregistered objects that `walk` has listed and not entered, each once.

    With `attributes`, also the torch tensors that modules have besides their parameters and buffers.
    """
    closed = [(path, value, False) for path, value in everything if is_closed(value)]
    for path, module in everything if attributes else ():
        if isinstance(module, nn.Module):
            closed += [((*path, name), value, True) for name, value in _plain_attributes(module)]
    if not closed:
        return []
    seen = {id(value): value for _, value in everything if _has_identity(value) and not is_closed(value)}
    found: list[tuple[Path, Tensor]] = []
    closed.reverse()
    while closed:
        path, value, only_torch = closed.pop()
        if isinstance(value, _NO_DATA):
            continue
        if _has_identity(value):
            if id(value) in seen:
                continue
            seen[id(value)] = value
        if not is_leaf(value):
            if len(path) > 2 * MAX_DEPTH:  # or the paths along a linked list would take quadratic memory
                path = (*path[: MAX_DEPTH + 2], "(...)", *path[-10:])
            closed += [((*path, key), part, only_torch) for key, part in _parts(value)][::-1]
        elif isinstance(value, (Tensor, fx.Proxy)) or not only_torch:
            found.append((path, value))
    return found


def _has_identity(value: object) -> bool:
    """Whether `id` works: the dynamo of torch 2.9 gives none for a built-in container or a constant."""
    return not (is_dynamo_compiling() and isinstance(value, (dict, list, tuple, set, *_NO_DATA)))


def refuse_concealed(tree: object, name: str) -> None:
    """Raises if a tensor is `concealed`: to pair or rebuild tensors takes each container's structure."""
    everything = walk(tree)
    for path, _ in concealed(everything)[:1]:
        holder = next(value for at, value in everything if is_closed(value) and path[: len(at)] == at)
        raise SpecError(
            f"{dotted(path, name)}: this tensor would be passed over, since it is inside a "
            f"{type(holder).__name__}; use a list, dict or dataclass, or register the class as a pytree node"
        )


def is_closed(value: object) -> bool:
    """Whether `value` is no container of a tree, and yet might hold a tensor."""
    return not isinstance(value, _NO_DATA) and not is_leaf(value) and kind_of(value) is None


def _plain_attributes(module: nn.Module) -> list[tuple[str, object]]:
    own = vars(module).items()
    is_graph = isinstance(module, fx.GraphModule)  # whose `meta` describes examples
    return [(k, v) for k, v in own if k not in _OF_EVERY_MODULE and not (is_graph and k == "meta")]


def _parts(value: object) -> Iterable[tuple[Hashable, object]]:
    if isinstance(value, Set):
        return list(enumerate(value))
    if (kind := kind_of(value)) is not None:
        more = _plain_attributes(value) if isinstance(value, nn.Module) else []
        return [*kind.children(value).items(), *more]
    if type(value).__name__ == "NonTensorData":  # of a TensorDict; torch 2.9 cannot compile the general way
        return [("data", cast(Any, value).data)]
    slots = _slots_of(type(value))
    return [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, None)) for name in slots)]


@compile_time()
def _slots_of(kind: type[object]) -> tuple[str, ...]:
    members = [pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items()]
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType))
