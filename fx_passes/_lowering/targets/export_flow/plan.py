"""What lowering tells a module about each of its branches and loops."""

from typing import Any, NamedTuple, TypeAlias

Values: TypeAlias = tuple[Any, ...]


class Plan(NamedTuple):
    """It is saved as a tuple, so the order of the fields is a stored format."""

    site: Values
    obstacle: str | None  # why torch's operators cannot have it
    written: tuple[int, ...]  # the positions of the operands that it changes in place
    lists: tuple[int, ...]  # and of those to which it appends
    draws: bool
    breaks: bool
    route: dict[tuple[int, ...], int]  # the example's side or number of rounds, by the indices of outer loops
    axes: tuple[int | None, ...] | None = None  # of the `Rows` of each list, if all of them can hold those
    unused: tuple[int, ...] = ()  # the positions in a loop's state that nothing reads afterwards
    stores: bool = False  # whether it adds to a list of the model's

    def axis_of(self, position: int) -> int | None:
        """`position` is one in `lists`."""
        return None if self.axes is None else self.axes[position]
