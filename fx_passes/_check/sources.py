"""Finds the files that paths and package names stand for, without running any of them."""

import ast
import importlib.machinery
import importlib.util
import itertools
import os
import re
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
        for source in _sources_of(target, settings):
            if not settings.excludes_file(source.file) and not settings.excludes_name(source.module):
                found.setdefault(source.file.resolve(), source)
    return list(found.values())


def _sources_of(target: str, settings: Settings) -> list[Source]:
    path = Path(os.path.abspath(target))
    if path.is_file() and path.suffix != ".py":
        raise SourceError(f"not a Python file: {target}")
    if target and path.exists():
        sources = [_source_at(file, _root_of(file)) for file in _files_at(path)]
    else:
        sources = [
            _source_at(file, root)
            for place, root in _places_of(target, settings)
            for file in _files_at(place)
        ]
    if not sources:
        raise SourceError(f"no Python files in {target}")
    return sources


def _files_at(path: Path) -> list[Path]:
    errors: list[OSError] = []
    files = list(python_files_under(path, errors)) if path.is_dir() else [path]
    if errors:
        raise SourceError(f"cannot read {errors[0].filename}: {errors[0].strerror}")
    # Installing a project leaves a copy of it in `build/lib`.
    return [each for each in files if not re.match(r"build/(lib|bdist)", each.relative_to(path).as_posix())]


def _places_of(name: str, settings: Settings) -> list[tuple[Path, Path]]:
    """The folders or the file of a dotted name, each with the folder that holds its top package."""
    top, *inner = name.split(".")
    spec = None
    if all(part.isidentifier() for part in (top, *inner)) and top != "__main__":
        spec = importlib.util.find_spec(top) or importlib.machinery.PathFinder.find_spec(
            top, [*map(str, import_folders(settings))]
        )
    tops = [] if spec is None else spec.submodule_search_locations or [spec.origin or ""]
    places = [
        (place, Path(each).absolute().parent)
        for each in tops
        for path in [Path(each, *inner).absolute()]
        for place in (path, path.with_name(path.name + ".py"))
        if each and (place.is_dir() or (place.suffix == ".py" and place.is_file()))
    ]
    if not places:
        raise SourceError(f"no such file, folder or package: {name or repr(name)}")
    return places


def import_folders(settings: Settings) -> list[Path]:
    """Where a project's packages lie, so that they need not be installed."""
    return [folder for top in (settings.root, Path.cwd()) for folder in (top, top / "src") if folder.is_dir()]


def _root_of(file: Path) -> Path:
    """The folder above the outermost package. Of a package without `__init__.py`, the imports tell."""
    around = [*itertools.takewhile(_may_be_package, file.parents)]
    packages = [each for each in around if (each / "__init__.py").is_file()]
    imports = [each for each in _nodes_in(file) or () if isinstance(each, (ast.Import, ast.ImportFrom))]
    level = max((each.level for each in imports if isinstance(each, ast.ImportFrom)), default=0)
    tops = {module.partition(".")[0] for module, _ in _imported(imports)}
    has_siblings = any(file.with_name(f"{top}.py").is_file() for top in tops - {"", file.stem})
    if "." in file.stem or (has_siblings and not level and file.parent not in packages):
        return file.parent  # a script
    named = [each for each in around if each.name in tops and not (each / each.name).is_dir()]
    depth = max([level, *(around.index(each) + 1 for each in packages + named)])
    inside = file.parents[depth : len(around) + 1]
    above = [each for each in inside if each == Path.cwd() or (each.name == "src" and _is_in_project(each))]
    # A namespace reaches up to `src`. If relative imports alone tell of it, the working folder will do too.
    if depth and above:
        is_namespace = above[0].name == "src" or depth > len(packages) == len(named) == 0
        if is_namespace and all(part.isidentifier() for part in file.parent.relative_to(above[0]).parts):
            return above[0]
    return file.parents[min(depth, len(file.parents) - 1)]


def _is_in_project(folder: Path) -> bool:
    return any(
        (folder.parent / mark).exists() for mark in (".git", "pyproject.toml", "setup.py", "setup.cfg")
    )


def _may_be_package(folder: Path) -> bool:
    return folder.name.isidentifier() and not (folder / ".git").exists()


def _source_at(file: Path, root: Path) -> Source:
    parts = [part.replace(".", "_") for part in file.relative_to(root).with_suffix("").parts]
    return Source(file, root, ".".join(parts).removesuffix(".__init__"))


def _text(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise SourceError(f"cannot read {file}: {error.strerror}") from None


def _nodes_in(file: Path) -> list[ast.AST] | None:
    """None if the file is no valid Python."""
    text = _text(file)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the file's own escapes
            return list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError):
        return None


def may_have_units(source: Source) -> bool:
    """Whether a file is worth importing. One that surely has no Spec, such as `setup.py`, is never run."""
    text = _text(source.file)
    if b"def" in text and (b"tensorlike" in text or b"jaxtyping" in text) and source.file.name != "setup.py":
        return True
    if (nodes := _nodes_in(source.file)) is None:
        return True  # importing it says what is wrong
    if not any(isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)) for node in nodes):
        return False
    foreign = {name for module, name in _imported(nodes) if module.partition(".")[0] not in _WITHOUT_SPECS}
    for node in nodes:
        if isinstance(node, ast.Assign) and foreign & _names_in(node.value) and not _is_call(node.value):
            foreign.update(*map(_names_in, node.targets))  # an alias
    written = [getattr(node, "annotation", None) or getattr(node, "returns", None) for node in nodes]
    written += [base for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases]
    return "*" in foreign or any(foreign & _names_in(each) for each in written if each is not None)


def _is_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and not ast.unparse(node.func).endswith(("TypeVar", "Type"))


def _imported(nodes: Sequence[ast.AST]) -> Iterator[tuple[str, str]]:
    """The module of each import, and the name that it binds."""
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            for alias in node.names:
                module = (
                    alias.name if isinstance(node, ast.Import) else "." * node.level + (node.module or "")
                )
                yield module, alias.asname or alias.name.partition(".")[0]


def _names_in(node: ast.AST) -> set[str]:
    """The names in an expression, those in quotes included."""
    return set("".join(char if char.isalnum() or char == "_" else " " for char in ast.unparse(node)).split())
