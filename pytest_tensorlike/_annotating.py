"""`--tensorlike-annotate`: gathers the calls of a run, and prints the diff at its end."""

import sys
from pathlib import Path

import pytest

from fx_passes._annotate import watching
from fx_passes._annotate.annotations import batch_sizes
from fx_passes._annotate.editing import annotate
from fx_passes._annotate.watching import Call, Place
from fx_passes._cli.terminal import counted, diff_lines, print_diff
from tensorlike._internal import write_atomically

_CALLS = "tensorlike-calls"
_MOST_NAMES = 8


class Annotating:
    def __init__(self, output: str | None) -> None:
        self._folder: Path = Path.cwd()  # now, since a test may leave it
        self._output: Path | None = None if output is None else self._folder / output
        if (path := self._output) is not None and (path.is_dir() or not path.parent.is_dir()):
            raise pytest.UsageError(f"--tensorlike-diff: {output} is no place for a file")
        self._calls: dict[Place, set[Call]] = {}
        self._diff: list[bytes] | None = None
        self._notes: list[str] = []
        watching.calls.clear()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        for place, calls in getattr(node, "workeroutput", {}).get(_CALLS, ()):
            self._calls.setdefault(place, set()).update(calls)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        tests = {str(item.path) for item in getattr(session, "items", ())}
        for place, calls in watching.calls.items():
            if place[0] not in tests and Path(place[0]).name != "conftest.py":
                self._calls.setdefault(place, set()).update(calls)
        if hasattr(session.config, "workeroutput"):
            vars(session.config)["workeroutput"][_CALLS] = list(self._calls.items())
            return
        self._diff = self._annotated()
        if session.testsfailed:
            self._notes.append(
                "Some tests failed. Their calls count too, so a wrong shape may be among these."
            )

    def _annotated(self) -> list[bytes]:
        files: dict[Path, dict[tuple[int, str], set[Call]]] = {}
        for (path, line, name), calls in sorted(self._calls.items()):
            files.setdefault(Path(path).resolve(), {}).setdefault((line, name), set()).update(calls)
        diff: list[bytes] = []
        functions, narrow, batches = 0, [], batch_sizes(self._calls.values())
        for file, calls_by_function in files.items():
            try:
                old = file.read_bytes()
                result = annotate(old, calls_by_function, batches)
            except (OSError, SyntaxError, ValueError) as error:
                self._notes.append(f"{file}: skipped: {error}")
                continue
            diff += diff_lines(file, old, result.source, self._folder.resolve())
            functions += len(result.functions)
            narrow += result.seen_with_one_shape
        self._notes.append(
            f"Shapes for {counted(functions, 'function')}, of {len(self._calls)} that the tests called."
        )
        if narrow:
            names = ", ".join(narrow[:_MOST_NAMES]) + ", ..." * (len(narrow) > _MOST_NAMES)
            self._notes.append(
                f"Seen with one shape only, so a number may stand where a name belongs: {names}."
            )
        return diff

    def pytest_unconfigure(self) -> None:
        """The diff comes last, and in the files' own bytes, so that `git apply` takes the whole output."""
        if (diff := self._diff) is None:
            return
        print(*(f"tensorlike: {note}" for note in self._notes), sep="\n", flush=True)
        if self._output is None:
            print_diff(diff)
            return
        try:
            write_atomically(self._output, lambda stream: stream.writelines(diff))
        except OSError as error:
            print(f"tensorlike: cannot write {self._output}: {error.strerror}", file=sys.stderr)
            print_diff(diff)
