"""What is known of a value while the stock tracer runs a function."""

import enum
from typing import NamedTuple


class Proxied(enum.IntEnum):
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


# Among the names of a value's other holders: the traced function's caller, and anything else outside.
INPUT, FOREIGN = "<input>", "<foreign>"


class Held(NamedTuple):
    traced: Proxied = Proxied.NEVER
    holders: frozenset[str] = frozenset()  # what may share the object, or its memory
    is_collection: bool = False  # made here, so filling it is no side effect
    is_mixed: bool = False  # it has a Proxy in it, beside other things
    sure: Sure = Sure.NOTHING

    @staticmethod
    def of_all(parts: "list[Held]") -> "Held":
        """A collection of these: with a Proxy anywhere in it, a call of torch is recorded."""
        holders = frozenset[str]().union(*(part.holders for part in parts))
        degrees = {part.traced for part in parts}
        is_mixed = len(degrees) > 1 or any(part.is_mixed for part in parts)
        return Held(max(degrees, default=Proxied.NEVER), holders, is_mixed=is_mixed)

    def merged(self, other: "Held") -> "Held":
        """What is known of a value that is either of the two."""
        traced = self.traced if self.traced == other.traced else Proxied.MAYBE
        return Held(
            traced,
            self.holders | other.holders,
            self.is_collection and other.is_collection,
            self.is_mixed or other.is_mixed,
            (min if min(self.sure, other.sure) <= Sure.INPUT else max)(self.sure, other.sure),
        )

    def item(self) -> "Held":
        traced = min(self.traced, Proxied.MAYBE) if self.is_mixed else self.traced
        return self._replace(traced=traced, is_collection=False)


AN_INPUT = Held(Proxied.ALWAYS, frozenset({INPUT}))
PERHAPS_AN_INPUT = Held(Proxied.MAYBE, frozenset({INPUT}))
UNKNOWN = Held(Proxied.MAYBE, frozenset({FOREIGN}))
STATE = Held(Proxied.NEVER, frozenset({FOREIGN}))
