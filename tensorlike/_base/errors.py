"""The two exceptions of the library."""

from typing import TypeAlias

from tensorlike._base.stored import stored_in

BadElements: TypeAlias = tuple[int, tuple[tuple[int, ...], ...], tuple[float, ...]]


@stored_in("tensorlike")
class GuardError(AssertionError):
    """A value does not meet a guard. It is raised explicitly, so `python -O` does not disable it.

    >>> tl.assert_rank(torch.zeros(3), 2)
    Traceback (most recent call last):
    tensorlike.GuardError: ...expected rank 2, got f32[3]...
    """

    # For a broken rule about values: how many elements are bad, and the indices and values of the first few.
    _bad_elements: BadElements | tuple[()] = ()


@stored_in("tensorlike")
class SpecError(ValueError):
    """The library was misused, for instance with a malformed shape.

    >>> tl.Spec("batch, 4")
    Traceback (most recent call last):
    tensorlike.SpecError: bad axis 'batch,': axes are separated by spaces, not commas...
    """
