"""Guards on whole trees."""

from typing import TypeVar

from tensorlike._base.compilers import guard
from tensorlike._base.origin import caller
from tensorlike._base.stored import stored_in
from tensorlike._guards.asserts import Error
from tensorlike._nodes.trees import all_finite, same_structure

Tree = TypeVar("Tree")


@stored_in("tensorlike._tree_guards")
@guard
def assert_same_structure(
    first: object, second: object, /, *, message: str | None = None, error: Error = None
) -> None:
    """Checks that two trees hold tensors of the same shapes at the same paths, in the same containers."""
    other = caller("assert_same_structure", 1).label
    same_structure(first, second, other, caller("assert_same_structure", 0, message, error))


@stored_in("tensorlike._tree_guards")
@guard
def assert_all_finite(
    x: Tree, *, optional: bool = False, message: str | None = None, error: Error = None
) -> Tree:
    """Checks that no tensor in the tree `x` holds a NaN or an infinity, and returns `x`."""
    all_finite(x, optional, caller("assert_all_finite", 0, message, error))
    return x
