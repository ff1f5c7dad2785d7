"""How large and how deep an input may be: far more than real use, and little enough to refuse quickly."""

import math
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping

from torch import Tensor

from tensorlike._base.errors import SpecError

MAX_AXES = 256  # in one alternative of a shape
MAX_ALTERNATIVES = 256
MAX_AXIS_LENGTH = 200
MAX_NESTING = 32  # of a schema's keys, and of a Spec's bounds
MAX_NUMBERS = 10_000_000  # in the options of a Spec
MAX_DIGITS = 4000  # of such a number, which Python can still write
MAX_DEPTH = 100  # of a tree or a file
MAX_VALUES = 1_000_000  # in a tree or a file
MEASURED_FROM = 50_000  # values: a smaller tree is walked before measuring it would pay

_NO_PARTS = (int, float, str, Tensor)
_MOST_SHOWN = 10_000
_LONGEST_QUOTE = 80
_quotes = reprlib.Repr()
_quotes.maxlevel, _quotes.maxstring, _quotes.maxother = 3, _LONGEST_QUOTE, _LONGEST_QUOTE


def quoted(value: object) -> str:
    """A `repr` for a message, which is short and quick however large the value is."""
    try:
        return _quotes.repr(value)[: 2 * _LONGEST_QUOTE]
    except ValueError:  # Python refuses to write an int of thousands of digits
        return f"a very large {type(value).__name__}"


def require_within(
    root: object,
    parts_of: Callable[[object], Collection[object]],
    subject: str,
    depth: int = MAX_DEPTH,
    values: int = MAX_VALUES,
    may_cycle: bool = False,
) -> None:
    """Refuses a nest that is too deep or too large. `parts_of` gives what a value holds, if anything.

    A part counts once for each path to it, as it will in every later step. It is looked at only once, so a
    few lists that hold each other many times over are refused at once. Only with `may_cycle` is a
    cycle not too deep.
    """
    # By identity: the value, which that keeps alive, how many values it holds, and in how many levels.
    measured: dict[int, tuple[object, int, int]] = {}

    def measure(node: object, level: int) -> tuple[object, int, int]:
        parts = parts_of(node)
        count, height = len(parts), min(len(parts), 1)
        if may_cycle and parts:
            measured[id(node)] = node, 0, 0
        for part in parts if count <= values and level < depth else ():
            if not isinstance(part, _NO_PARTS):
                _, more, below = measured.get(id(part)) or measure(part, level + 1)
                count, height = count + more, max(height, below + 1)
                if count > values:
                    break
        if level + height > depth:
            raise SpecError(f"{subject} nests more than {depth} levels deep")
        if count > values:
            raise SpecError(f"{subject} holds more than {values:,} values")
        if parts:
            measured[id(node)] = node, count, height
        return node, count, height

    measure(root, 0)


def plain_parts(value: object) -> Collection[object]:
    """What one of Python's own containers holds."""
    if isinstance(value, range):
        return value[: MAX_NUMBERS + 1]  # a longer one may have no `len`
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, (tuple, list, set, frozenset)) else ()


def require_small_options(options: Mapping[str, object]) -> None:
    """For the options of a Spec, or of a guard that stands for one."""
    for name, option in options.items():
        if plain_parts(option):
            require_within(option, plain_parts, name, MAX_NESTING, MAX_NUMBERS)


def require_few_numbers(shape: Iterable[int], name: str) -> None:
    """For an array whose numbers are to be listed. It may be expanded, and so take no memory until then."""
    if math.prod(shape) > MAX_NUMBERS:
        raise SpecError(f"{name} holds more than {MAX_NUMBERS:,} values")


def shortened(value: object) -> object:
    """A value for a message; or its start as text, if it is a container that would take long to write."""
    if plain_parts(value):
        try:
            require_within(value, plain_parts, "", MAX_NESTING, _MOST_SHOWN)
        except SpecError:
            return quoted(value)
    return value
