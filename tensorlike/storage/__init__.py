"""Who owns a tensor's memory: questions, guards against aliasing, and a handle that reuses what it owns.

It builds on the guards, and imports nothing of schemas.
"""

from typing import TypeVar

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.fx import Proxy

from tensorlike import _nodes
from tensorlike._base.compilers import guard
from tensorlike._base.errors import SpecError
from tensorlike._base.level import OFF, current_level
from tensorlike._base.origin import caller
from tensorlike._base.recording import is_tracing, recorder_for
from tensorlike._guards.enforcing import Error
from tensorlike._trees.memory import Labelled, first_alias, outside_compilers, why_not_mutable
from tensorlike._trees.walks import concealed, dotted, is_leaf, require_tree, walk
from tensorlike.storage._owned import OwnedTensor

__all__ = ["OwnedTensor", "assert_can_mut", "assert_no_alias", "can_mut", "shares_storage"]

_T = TypeVar("_T")


def can_mut(x: Tensor) -> bool:
    """Whether a write to `x` would surely be seen through `x` alone, and by nothing that autograd keeps.

    It is False whenever that cannot be established, and so always while tracing or compiling.

    >>> tl.storage.can_mut(torch.ones(4)), tl.storage.can_mut(torch.ones(1).expand(4))
    (True, False)
    """
    if not isinstance(x, (Tensor, Proxy)):
        raise SpecError(f"can_mut takes a tensor, got {type(x).__name__}")
    return not (is_compiling() or is_tracing() or isinstance(x, Proxy)) and why_not_mutable(x) is None


def shares_storage(a: object, b: object) -> bool:
    """Whether two tensors or NumPy arrays use the same storage, even if they show different parts of it.

    >>> x = torch.ones(4)
    >>> tl.storage.shares_storage(x[:2], x[2:]), tl.storage.shares_storage(x, x.clone())
    (True, False)
    """
    if recorder_for(a, b) is not None:
        raise SpecError("a traced graph would freeze the answer of shares_storage; use assert_no_alias")
    return outside_compilers(first_alias, "shares_storage")([a], [b]) is not None


@guard
def assert_can_mut(x: _T, *, optional: bool = False, message: str | None = None, error: Error = None) -> _T:
    """Checks `can_mut(x)`, and says what else could see a write. A traced module judges its own lifetimes.

    >>> tl.storage.assert_can_mut(torch.ones(2)).mul_(2)
    tensor([2., 2.])
    """
    if current_level() != OFF or recorder_for(x) is not None:
        _nodes.mutable(x, optional, caller("assert_can_mut", 0, message, error))
    return x


@guard
def assert_no_alias(
    a: object, b: object, *, optional: bool = False, message: str | None = None, error: Error = None
) -> None:
    """Checks that nothing in `a` shares storage with anything in `b`: tensors, arrays, modules or trees.

    >>> online = target = nn.Linear(4, 2)
    >>> tl.storage.assert_no_alias(online, target)
    Traceback (most recent call last):
    tensorlike.GuardError: online.weight is the same object as target.weight
      guard at ...
    """
    if current_level() == OFF and not is_tracing() and recorder_for(a, b) is None:
        return
    sides = []
    for index, tree in enumerate((a, b)):
        label = caller("assert_no_alias", index).label
        sides.append(_labelled(tree, "ab"[index] if label == "value" else label))
    _nodes.no_alias(sides[0], sides[1], optional, caller("assert_no_alias", None, message, error))


def _labelled(tree: object, label: str) -> Labelled:
    """What a node can hold of `tree`. Eagerly that is the tree itself."""
    if tree is None or is_leaf(tree) or not (is_tracing() or recorder_for(tree)):
        return ((label, tree),)
    require_tree(tree, label)
    everything = dict(walk(tree))
    found = []
    for path, value in everything.items():
        if isinstance(value, nn.Parameter) and isinstance(owner := everything[path[:-1]], nn.Module):
            value = getattr(owner, str(path[-1]))  # which is how the stock tracer hands out a Proxy
        if is_leaf(value):
            found.append((path, value))
    found += concealed(list(everything.items()), attributes=True)
    return tuple([(dotted(path, label), value) for path, value in found])
