"""What Python does with sequences and TorchScript does not, in code that it compiles into the program."""

from torch import Tensor
from torch.fx.node import Argument

from fx_passes._lowering.targets.compiler import SCRIPTABLE
from tensorlike._internal import stored_in


@stored_in(SCRIPTABLE)
def only_tensor(value: Tensor) -> None:
    """It does not compile for another type."""
    if not isinstance(value, Tensor):
        raise TypeError("expected a tensor")


@stored_in(SCRIPTABLE)
def summed(items: list[Tensor]) -> Tensor:
    if len(items) == 0:
        raise ValueError("TorchScript cannot sum no tensors, since that gives the int 0")
    total = 0 + items[0]
    for item in items[1:]:
        total = total + item
    return total


@stored_in(SCRIPTABLE)
def extreme_tensor(is_max: bool, items: list[Tensor]) -> Tensor:
    best = items[0]
    for item in items[1:]:
        if bool(item > best if is_max else item < best):
            best = item
    return best


def ends_of_range(args: tuple[Argument, ...]) -> tuple[Argument, ...]:
    """The arguments of `whole_numbers` for those of `range`."""
    ends: tuple[Argument, ...] = (0, args[0]) if len(args) == 1 else args
    return ends if len(ends) == 3 else (ends[0], ends[1], 1)


@stored_in(SCRIPTABLE)
def whole_numbers(start: int, stop: int, step: int) -> list[int]:
    return [number for number in range(start, stop, step)]  # noqa: C416  # a range is no value to it
