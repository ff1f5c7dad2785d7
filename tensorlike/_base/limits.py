"""How large and how deep an input may be: far more than real use, and little enough to refuse quickly."""

import reprlib
from collections.abc import Callable, Collection, Mapping

from tensorlike._base.errors import SpecError

MAX_AXES = 256  # in one alternative of a shape
MAX_ALTERNATIVES = 256
MAX_AXIS_LENGTH = 200
MAX_NESTING = 32  # of a schema's keys, and of a Spec's bounds
MAX_NUMBERS = 10_000_000  # in the options of a Spec
MAX_DEPTH = 100  # of a tree or a file
MAX_VALUES = 1_000_000  # in a tree or a file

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
) -> None:
    """Refuses a nest that is too deep or too large. `parts_of` gives what a value holds, if anything.

    A part counts once for each path to it, as it will in every later step. It is looked at only once a level,
    so a few lists that hold each other many times over are refused at once.
    """
    level, total = {id(root): (root, 1)}, 0
    for reached in range(depth + 1):
        below: dict[int, tuple[object, int]] = {}
        for node, paths in level.values():
            parts = parts_of(node)
            total += paths * len(parts)
            if parts and reached == depth:
                raise SpecError(f"{subject} nests more than {depth} levels deep")
            if total > values:
                raise SpecError(f"{subject} holds more than {values:,} values")
            for part in parts:
                if not isinstance(part, (int, float, str)):
                    below[id(part)] = part, paths + below.get(id(part), (part, 0))[1]
        if not below:
            return
        level = below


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
