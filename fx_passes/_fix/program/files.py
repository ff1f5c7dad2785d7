"""Finds the files of the project that some files belong to, and what an import in them means."""

import ast
import collections
import contextlib
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from fx_passes._fix.program.reach import inverted, reached

_INSTALLED: frozenset[str] = frozenset({"site-packages", "dist-packages", "node_modules"})
_MARKS = (".git", "pyproject.toml", "setup.py", "setup.cfg")
_IMPORT: re.Pattern[bytes] = re.compile(rb"(?:\bfrom\b|import)[^\n(]*(?:\([^)]*\))?")
_LAUNCHERS = ("Makefile", "Dockerfile*", "*.sh", "*.toml", "*.ini", "*.yml", "*.yaml", ".env")
_OPTIMIZED: re.Pattern[bytes] = re.compile(rb"python[\d.]*(?: +-\w+)* +-[a-zA-Z]*O|PYTHONOPTIMIZE")


def python_files_under(root: Path, errors: list[OSError]) -> Iterator[Path]:
    """Hidden folders, environments and links lead to code that is not the user's."""
    for folder, inner, names in os.walk(root, onerror=errors.append):
        inner[:] = sorted(name for name in inner if not _is_foreign(Path(folder, name)))
        files = (Path(folder, name) for name in sorted(names) if name.endswith(".py"))
        yield from (file for file in files if file.is_file() and not file.is_symlink())


def _is_foreign(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
    return folder.name.startswith(".") or folder.name in _INSTALLED or is_environment


def root_of(file: Path) -> Path:
    """The folder of the file's project: its repository, or else the working folder or its top package's."""
    top, too_wide = _top_of(file).parent, (Path.home(), Path(file.anchor))
    marked = None
    for folder in file.parents:
        if folder.name in _INSTALLED:
            return folder / file.relative_to(folder).parts[0]
        if folder not in too_wide and any(os.path.exists(folder / mark) for mark in _MARKS):
            marked = folder
            if os.path.exists(folder / ".git"):
                break
    here = Path.cwd()
    return marked or (here if top.is_relative_to(here) and here not in too_wide else top)


def optimizing_launcher(roots: list[Path], sources: dict[Path, bytes]) -> Path | None:
    """A script or setting at the top of the project, or a file's `#!` line, that runs Python with `-O`."""
    for root in roots:
        for file in sorted(file for pattern in _LAUNCHERS for file in root.glob(pattern)):
            with contextlib.suppress(OSError):
                if _OPTIMIZED.search(file.read_bytes()):
                    return file
    scripts = (file for file, source in sources.items() if source.startswith(b"#!"))
    return next((file for file in scripts if _OPTIMIZED.search(sources[file].partition(b"\n")[0])), None)


def connected(given: list[Path], roots: Iterable[Path]) -> dict[Path, bytes]:
    """The given files, the packages that may import them, and all that these may import."""
    sources: dict[Path, bytes] = {}
    for file in [*given, *(file for root in roots for file in python_files_under(root, []))]:
        with contextlib.suppress(OSError):
            sources[file] = sources.get(file) or file.read_bytes()
    members: dict[Path, list[Path]] = collections.defaultdict(list)
    imported: dict[Path, set[str]] = collections.defaultdict(set)  # the words of its imports
    for file, source in sources.items():
        statements = b" ".join(match[0] for match in _IMPORT.finditer(source)).decode(errors="replace")
        members[top := _top_of(file)].append(file)
        imported[top].update(re.findall(r"\w+", statements))
    importers = inverted(imported)
    named = inverted({top: [top.name] for top in members})
    users = reached((_top_of(file) for file in given if file in sources), lambda top: importers[top.name])
    found = reached(users, lambda top: (each for word in imported[top] for each in named[word]))
    return {file: sources[file] for top in sorted(found) for file in members[top]}


def _top_of(file: Path) -> Path:
    """The outermost package that the file is in, or else the module itself."""
    top = _place(file)
    while top != top.parent and (top.parent / "__init__.py").exists():
        top = top.parent
    return top


def _place(file: Path) -> Path:
    """What stands for a module or a package: its path without `.py` or `/__init__.py`."""
    return file.parent if file.name == "__init__.py" else file.with_suffix("")


class SourceFiles:
    """The parsed files. One that does not parse cannot be imported either."""

    def __init__(self, sources: dict[Path, bytes]) -> None:
        self.trees: dict[Path, ast.Module] = {}
        for file, source in sources.items():
            with contextlib.suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about the file's own escapes
                self.trees[file] = ast.parse(source)
        self.files: dict[Path, Path] = {_place(file): file for file in self.trees}
        self.places: set[Path] = {folder for place in self.files for folder in (place, *place.parents)}
        self._by_name: dict[str, list[Path]] = inverted({each: [each.name] for each in sorted(self.places)})

    def find(self, importer: Path, name: str, level: int = 0) -> list[Path]:
        """The places that an import may mean, since nothing says what will be on the path."""
        first, *rest = name.split(".")
        if level:
            starts = [importer.parents[min(level, len(importer.parents)) - 1] / first]
        elif first in sys.stdlib_module_names or first in ("torch", "numpy", "tensorlike"):
            return []
        else:
            starts = self._by_name.get(first, [])
            beside = [start for start in starts if start.parent == importer.parent]
            tops = [start for start in starts if start.parent not in self.files]
            is_script = importer.parent not in self.files
            starts = beside if beside and (is_script or not tops) else tops
        return [place for place in (start.joinpath(*rest) for start in starts) if place in self.places]
