"""What is known of a value while the stock tracer runs a function."""

import enum
from pathlib import Path
from typing import NamedTuple

from fx_passes._fix.program.units import Unit


class Traced(enum.IntEnum):
    """Whether a value is a Proxy."""

    NEVER = 0
    MAYBE = 1
    ALWAYS = 2


class Sure(enum.IntEnum):
    """What a value is on every path, whichever flags the user fixes with `concrete_args`."""

    NOTHING = 0
    INPUT = 1  # or a part of one, which may be a container or a flag
    DATA = 2  # a Proxy that Python can never branch on
    MEASURE = 3  # a Proxy that Python can branch on only after a guard


class Stage(enum.IntEnum):
    """How the stock tracer fares on every path to a point."""

    RUNNING = 0
    STOPPED = 1  # as long as the checks so far stay
    REFUSED = 2  # whatever is converted


# Among the names of a value's other holders: the traced function's caller, and anything else outside.
INPUT, FOREIGN = "<input>", "<foreign>"


class Held(NamedTuple):
    traced: Traced = Traced.NEVER
    holders: frozenset[str] = frozenset()  # what may share the object, or its memory
    is_collection: bool = False  # made here, so filling it is no side effect
    is_mixed: bool = False  # it has a Proxy in it, beside other things
    sure: Sure = Sure.NOTHING

    def merged(self, other: "Held") -> "Held":
        traced = self.traced if self.traced == other.traced else Traced.MAYBE
        return Held(
            traced,
            self.holders | other.holders,
            self.is_collection and other.is_collection,
            self.is_mixed or other.is_mixed,
            (min if min(self.sure, other.sure) <= Sure.INPUT else max)(self.sure, other.sure),
        )

    def item(self) -> "Held":
        return Held(
            min(self.traced, Traced.MAYBE) if self.is_mixed else self.traced,
            self.holders,
            False,
            self.is_mixed,
            self.sure,
        )


class Visit(NamedTuple):
    """A function with what it is given. Unless the root is a module, the stock tracer refuses to call one."""

    function: Unit
    given: tuple[Held, ...]
    in_module: bool


class Hazard(NamedTuple):
    file: Path
    line: int
    problem: str


AN_INPUT = Held(Traced.ALWAYS, frozenset({INPUT}))
PERHAPS_AN_INPUT = Held(Traced.MAYBE, frozenset({INPUT}))
UNKNOWN = Held(Traced.MAYBE, frozenset({FOREIGN}))
STATE = Held(Traced.NEVER, frozenset({FOREIGN}))


def visit_with(function: Unit, held: Held, in_module: bool) -> Visit:
    given = tuple(STATE if each.arg == function.receiver else held for each in function.arguments)
    return Visit(function, given, in_module)


def together(parts: list[Held]) -> Held:
    """A collection of these: with a Proxy anywhere in it, a call of torch is recorded."""
    holders = frozenset[str]().union(*(part.holders for part in parts))
    return Held(
        max((part.traced for part in parts), default=Traced.NEVER),
        holders,
        False,
        len({part.traced for part in parts}) > 1 or any(part.is_mixed for part in parts),
    )
