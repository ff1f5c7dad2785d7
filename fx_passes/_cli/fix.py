"""`tensorlike fix`: walks the paths, shows the diff or writes the files, and says what was left."""

import importlib.util
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from fx_passes._cli import terminal
from fx_passes._cli.terminal import UsageError, counted, diff_lines, note, print_diff
from fx_passes._fix.program.files import python_files_under
from fx_passes._fix.program.project import Project
from tensorlike._internal import without_collections, write_atomically

_LARGE_TREE = 100


@without_collections()
def run(paths: Sequence[Path], write: bool) -> int:
    if importlib.util.find_spec("libcst") is None:
        raise UsageError("fix needs LibCST: pip install libcst")
    from fx_passes._fix.convert import Conversion, convert

    changes: dict[Path, Conversion] = {}
    diff: list[bytes] = []
    remarks: list[str] = []
    failures: list[str] = []
    files = _python_files(paths)
    project = Project.around(files)
    if project.size >= _LARGE_TREE:
        note(f"The project has {project.size} files; what they do with each check may take minutes to follow")
    for file in _with_progress(files):
        try:
            old = file.read_bytes()
            result = convert(old, project, file)
        except (SyntaxError, ValueError, OSError, RecursionError) as error:
            failures.append(_skipped(file, error))
            continue
        remarks += [f"{file}:{line}: left alone: {reason}" for line, reason in result.left_alone]
        if result.converted:
            changes[file] = result
            diff += diff_lines(file, old, result.source)
    # Nothing is written until every file has been read, so an interrupt until then changes nothing.
    for file in list(changes) if write else ():
        try:
            _replace(file, changes[file].source)
        except OSError as error:
            failures.append(_skipped(file, error))
            del changes[file]
    if not write:
        print_diff(diff)
    for line in remarks + failures:
        note(line)
    checks = counted(sum(each.converted for each in changes.values()), "check")
    note(
        f"{'Converted' if write else 'Would convert'} {checks} "
        f"in {len(changes)} of {counted(len(files), 'file')}; "
        f"{len(remarks)} left alone, {counted(len(failures), 'file')} skipped."
        + (" Apply with --write." if changes and not write else "")
    )
    return terminal.FINDINGS if failures or (changes and not write) else terminal.CLEAN


def _python_files(paths: Sequence[Path]) -> list[Path]:
    found: dict[Path, Path] = {}
    for path in paths:
        if not (path.is_dir() or path.is_file()):
            raise UsageError(f"no such file or directory: {path}")
        errors: list[OSError] = []
        for file in python_files_under(path, errors) if path.is_dir() else [path]:
            found.setdefault(file.resolve(), file)
        if errors:
            raise UsageError(f"cannot read {errors[0].filename}: {errors[0].strerror}")
    if not found:
        raise UsageError(f"no Python files in {', '.join(map(str, paths))}")
    return list(found.values())


def _with_progress(files: list[Path]) -> Iterator[Path]:
    """A counter on a terminal; in a log, a line for each tenth of a large tree."""
    is_live = sys.stderr.isatty()
    for done, file in enumerate(files):
        if is_live:
            print(f"\rRead {done} of {len(files)} files", end="", file=sys.stderr, flush=True)
        elif len(files) >= _LARGE_TREE and done and done % (len(files) // 10) == 0:
            note(f"Read {done} of {len(files)} files")
        yield file
    if is_live:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)


def _skipped(file: Path, error: Exception) -> str:
    if isinstance(error, SyntaxError):
        return f"{file}:{error.lineno or 1}: skipped, since it does not parse: {error.msg}"
    return f"{file}: skipped: {getattr(error, 'strerror', None) or error}"


def _replace(file: Path, source: bytes) -> None:
    if not file.stat().st_mode & stat.S_IWUSR:  # replacing it would succeed all the same
        raise PermissionError("it is read-only")
    write_atomically(file, lambda stream: stream.write(source))
