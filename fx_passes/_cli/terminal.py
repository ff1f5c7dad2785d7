"""What the commands share: exit codes, one-line errors, diffs, and colour on a terminal only."""

import difflib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

CLEAN, FINDINGS, MISUSE = 0, 1, 2
BOLD, RED, GREEN, YELLOW, CYAN = "1", "31", "32", "33", "36"
_DIFF_COLOURS: dict[bytes, str] = {b"+": GREEN, b"-": RED, b"@": CYAN}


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


def diff_lines(file: Path, old: bytes, new: bytes, folder: Path = Path()) -> Iterator[bytes]:
    """In the file's own bytes, so that `git apply` and `patch -p1` take it."""
    name = os.fsencode(Path(os.path.relpath(file, folder)).as_posix())
    name += b"\t" * (b" " in name)  # or `patch` would take the space for the end of the name
    before, after = (io.BytesIO(source).readlines() for source in (old, new))  # for both, only \n ends a line
    for line in difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + name, b"b/" + name):
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def print_diff(lines: list[bytes]) -> None:
    if not has_colour(sys.stdout):
        sys.stdout.buffer.writelines(lines)
    else:
        for line in lines:
            text = line.decode(errors="replace").rstrip("\r\n")
            print(painted(text, _DIFF_COLOURS[line[:1]]) if line[:1] in _DIFF_COLOURS else text)
    sys.stdout.flush()
