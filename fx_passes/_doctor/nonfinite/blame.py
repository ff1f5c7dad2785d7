"""Works out which cause is behind each bad element of an operator's result.

There is no table of operators. Each is run again with the bad elements of all causes but one made finite.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

NEW = -1  # in place of a cause's number: the operator made this element bad by itself
# Two, so that an operator whose domain lacks one of them does not get the blame.
_HEALTHY = (0.5, 2.0)


def kinds_of(tensor: Tensor) -> Tensor:
    """0 for each finite element, 1 for an infinity and 2 for a NaN."""
    return (~tensor.isfinite()).to(torch.int8) + tensor.isnan()


def blame(
    results: Sequence[Tensor],
    causes: Collection[int],
    rerun: Callable[[int | None, float], Sequence[Tensor]],
) -> list[Tensor]:
    """The cause of each bad element of each result, or NEW.

    `rerun(cause, value)` gives the results when the elements of every other cause hold `value`.
    """

    def agreement(cause: int | None, value: float) -> list[Tensor]:
        with contextlib.suppress(RuntimeError, ValueError):  # it rejects these inputs, or gives other sizes
            pairs = zip(results, rerun(cause, value), strict=True)
            return [kinds_of(result) == kinds_of(other) for result, other in pairs]
        return [torch.zeros_like(result, dtype=torch.bool) for result in results]

    # What no cause makes alone, such as `inf - inf`, goes to the first.
    found = [torch.full_like(result, min(causes, default=NEW), dtype=torch.int32) for result in results]
    for cause in sorted(causes, reverse=True) if len(causes) > 1 else ():
        for numbers, agrees in zip(found, agreement(cause, _HEALTHY[0]), strict=True):
            numbers.masked_fill_(agrees, cause)
    if causes:
        first, second = (agreement(None, value) for value in _HEALTHY)
        for numbers, one, other in zip(found, first, second, strict=True):
            numbers.masked_fill_(one & other, NEW)
    return found
