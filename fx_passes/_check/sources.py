"""Finds the files that paths and package names stand for, without running any of them."""

import ast
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fx_passes._check.settings import Settings
from fx_passes._fix.program.files import python_files_under

# An annotation that names only these, and the standard library, holds no Spec.
_WITHOUT_SPECS: frozenset[str] = frozenset({"torch", "numpy", "typing_extensions", *sys.stdlib_module_names})


class SourceError(ValueError):
    """A target is neither a file, a folder nor a package."""


class Source(NamedTuple):
    """A file, and how it is imported."""

    file: Path
    root: Path  # the folder that must be on `sys.path`
    module: str


def find_sources(targets: Sequence[str], settings: Settings) -> list[Source]:
    """The files of the targets that are not excluded, each once."""
    found: dict[Path, Source] = {}
    for target in targets:
        for source in _sources_of(target):
            if not settings.excludes_file(source.file) and not settings.excludes_name(source.module):
                found.setdefault(source.file.resolve(), source)
    return list(found.values())


def _sources_of(target: str) -> list[Source]:
    path = Path(os.path.abspath(target))
    if path.is_file() and path.suffix != ".py":
        raise SourceError(f"not a Python file: {target}")
    if path.exists():
        sources = [_source_at(file, _root_of(file)) for file in _files_at(path)]
    else:
        sources = [_source_at(file, root) for place, root in _places_of(target) for file in _files_at(place)]
    if not sources:
        raise SourceError(f"no Python files in {target}")
    return sources


def _files_at(path: Path) -> list[Path]:
    errors: list[OSError] = []
    files = list(python_files_under(path, errors)) if path.is_dir() else [path]
    if errors:
        raise SourceError(f"cannot read {errors[0].filename}: {errors[0].strerror}")
    return files


def _places_of(name: str) -> list[tuple[Path, Path]]:
    """The folders or the file of a dotted name, each with the folder that holds its top package."""
    top, *inner = name.split(".")
    spec = None
    if all(part.isidentifier() for part in (top, *inner)) and top != "__main__":
        spec = importlib.util.find_spec(top) or importlib.machinery.PathFinder.find_spec(top, [os.getcwd()])
    tops = [] if spec is None else spec.submodule_search_locations or [spec.origin or ""]
    places = [
        (place, Path(each).absolute().parent)
        for each in tops
        for path in [Path(each, *inner).absolute()]
        for place in (path, path.with_name(path.name + ".py"))
        if each and (place.is_dir() or (place.suffix == ".py" and place.is_file()))
    ]
    if not places:
        raise SourceError(f"no such file, folder or package: {name}")
    return places


def _root_of(file: Path) -> Path:
    """The folder above the outermost package. A folder inside a package needs no `__init__.py`."""
    root = file.parent
    for folder in file.parents:
        if not folder.name.isidentifier() or (folder / ".git").exists():
            break
        if (folder / "__init__.py").is_file():
            root = folder.parent
    here = Path.cwd()
    if (
        root == file.parent
        and root != here
        and root.is_relative_to(here)
        and b"\nfrom ." in b"\n" + _text(file)
    ):
        return here  # a package without any `__init__.py`
    return root


def _source_at(file: Path, root: Path) -> Source:
    parts = [part.replace(".", "_") for part in file.relative_to(root).with_suffix("").parts]
    return Source(file, root, ".".join(parts).removesuffix(".__init__"))


def _text(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise SourceError(f"cannot read {file}: {error.strerror}") from None


def may_have_units(source: Source) -> bool:
    """Whether a file is worth importing. One that surely has no Spec, such as `setup.py`, is never run."""
    text = _text(source.file)
    if b"def" in text and (b"tensorlike" in text or b"jaxtyping" in text) and source.file.name != "setup.py":
        return True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the file's own escapes
            nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError):
        return True  # importing it says what is wrong
    if not any(isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) for node in nodes):
        return False
    foreign = set(_foreign_names(nodes))
    for node in nodes:
        if isinstance(node, ast.Assign) and foreign & _names_in(node.value) and not _is_call(node.value):
            foreign.update(*map(_names_in, node.targets))  # an alias
    written = [getattr(node, "annotation", None) or getattr(node, "returns", None) for node in nodes]
    written += [base for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases]
    return "*" in foreign or any(foreign & _names_in(each) for each in written if each is not None)


def _is_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and not ast.unparse(node.func).endswith(("TypeVar", "Type"))


def _foreign_names(nodes: list[ast.AST]) -> Iterator[str]:
    """The names that imports bind, from modules that may hold Specs."""
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                module = (
                    alias.name if isinstance(node, ast.Import) else "." * node.level + (node.module or "")
                )
                if module.partition(".")[0] not in _WITHOUT_SPECS:
                    yield alias.asname or alias.name.partition(".")[0]


def _names_in(node: ast.AST) -> set[str]:
    """The names in an expression, those in quotes included."""
    return set("".join(char if char.isalnum() or char == "_" else " " for char in ast.unparse(node)).split())
