"""The guards on whole trees: nested containers of tensors."""

from typing import TypeVar

from tensorlike._base.compilers import guard
from tensorlike._base.origin import caller
from tensorlike._base.stored import stored_in
from tensorlike._guards.enforcing import Error
from tensorlike._nodes.trees import all_finite, same_structure

Tree = TypeVar("Tree")


@stored_in("tensorlike._tree_guards")
@guard
def assert_same_structure(
    first: object, second: object, /, *, message: str | None = None, error: Error = None
) -> None:
    """Checks that two trees hold tensors of the same shapes at the same paths, in the same containers.

    >>> online, target = nn.Linear(8, 2), nn.Linear(8, 2)
    >>> tl.assert_same_structure(online.state_dict(), target.state_dict())
    """
    other = caller("assert_same_structure", 1).label
    same_structure(first, second, other, caller("assert_same_structure", 0, message, error))


@stored_in("tensorlike._tree_guards")
@guard
def assert_all_finite(
    x: Tree, *, optional: bool = False, message: str | None = None, error: Error = None
) -> Tree:
    """Checks that no tensor in the tree `x` holds a NaN or an infinity, and returns `x`.

    >>> batch = {"state": torch.zeros(2, 8), "reward": torch.tensor([1.0, torch.nan])}
    >>> tl.assert_all_finite(batch)
    Traceback (most recent call last):
    tensorlike.GuardError: batch.reward: expected finite values, got 1 of 2 bad values in f32[2]
      first at [1] = nan
      guard at ...
    """
    all_finite(x, optional, caller("assert_all_finite", 0, message, error))
    return x
