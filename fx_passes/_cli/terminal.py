"""What the commands share: exit codes, one-line errors, and colour on a terminal only."""

import os
import sys
from typing import TextIO

CLEAN, FINDINGS, MISUSE = 0, 1, 2
BOLD, RED, GREEN, YELLOW, CYAN = "1", "31", "32", "33", "36"


class UsageError(Exception):
    """The command cannot start. It says why in one line."""


def has_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def painted(text: str, colour: str) -> str:
    """`text` as standard output should show it."""
    return f"\x1b[{colour}m{text}\x1b[0m" if has_colour(sys.stdout) else text


def note(text: str) -> None:
    """Talks to the person, and so stays out of what a pipe receives."""
    print(text, file=sys.stderr)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def shown_path(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)
