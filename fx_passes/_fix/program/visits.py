"""`Visit`: one call of a function under the stock tracer, and what may come of it."""

import enum
from pathlib import Path
from typing import NamedTuple

from fx_passes._fix.program.held import STATE, Held
from fx_passes._fix.program.units import Unit


class Visit(NamedTuple):
    """A function with what it is given. Unless the root is a module, the stock tracer refuses to call one."""

    function: Unit
    given: tuple[Held, ...]
    in_module: bool

    @staticmethod
    def of(function: Unit, held: Held, in_module: bool) -> "Visit":
        """One that gives each parameter the same."""
        given = tuple(STATE if each.arg == function.receiver else held for each in function.arguments)
        return Visit(function, given, in_module)


class Hazard(NamedTuple):
    """Something that the stock tracer would silently get wrong."""

    file: Path
    line: int
    problem: str


class Stage(enum.IntEnum):
    """How the stock tracer fares on every path to a point."""

    RUNNING = 0
    STOPPED = 1  # as long as the checks so far stay
    REFUSED = 2  # whatever is converted
