"""An import hook that changes the syntax tree of each module of some packages before it runs."""

import ast
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any, TypeAlias

from tensorlike._base.errors import SpecError

# Changes the tree of the file at this path, and says whether there was anything to change.
Transform: TypeAlias = Callable[[ast.Module, str], bool]


class ImportHook(MetaPathFinder):
    """Is in force from its creation until `uninstall`, or until the end of a `with` block."""

    def __init__(self, packages: str | Iterable[str], transform: Transform) -> None:
        self.packages: tuple[str, ...] = _names(packages)
        self._transform = transform
        missed = self._missed_modules()
        if missed:
            more = f" and {len(missed) - 1} more" if len(missed) > 1 else ""
            raise SpecError(f"{missed[0]}{more} got imported before the hook; install the hook first")
        sys.meta_path.insert(0, self)

    def uninstall(self) -> None:
        """Later imports are ordinary ones. The modules that are loaded stay as they are."""
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def __enter__(self) -> "ImportHook":
        return self

    def __exit__(self, *error: object) -> None:
        self.uninstall()

    def covers(self, module: str) -> bool:
        return any(f"{module}.".startswith(f"{package}.") for package in self.packages)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self.covers(fullname) or self not in sys.meta_path:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(fullname, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is None or (file := spec.origin) is None:
            return spec
        if isinstance(loader := spec.loader, _Loader):
            loader.transforms[self._transform] = None
        elif _has_source(spec):
            spec.loader = _Loader(fullname, file, loader, self._transform)
        elif file.endswith((".py", ".pyc")):
            warnings.warn(f"{fullname} comes without its source, so the hook passes it over", stacklevel=2)
        return spec

    def _missed_modules(self) -> list[str]:
        """Those that have run unchanged. A package may install the hook from its own `__init__.py`."""
        running = {id(frame.f_globals) for frame, _ in traceback.walk_stack(None)}
        return [
            name
            for name, module in list(sys.modules.items())
            if self.covers(name) and id(getattr(module, "__dict__", None)) not in running
            if self._would_change(getattr(module, "__spec__", None))
        ]

    def _would_change(self, spec: ModuleSpec | None) -> bool:
        if spec is None or (file := spec.origin) is None or not _has_source(spec):
            return False
        loader: Any = spec.loader
        is_done = isinstance(loader, _Loader) and self._transform in loader.transforms
        return not is_done and self._transform(ast.parse(loader.get_data(file)), file)


def _names(packages: str | Iterable[str]) -> tuple[str, ...]:
    is_several = isinstance(packages, Iterable) and not isinstance(packages, str)
    names = tuple(packages) if is_several else (packages,)
    if not names:
        raise SpecError("name at least one package")
    for name in names:
        if not (isinstance(name, str) and all(part.isidentifier() for part in name.split("."))):
            raise SpecError(f"expected a package's name as in an import, such as 'agents.dqn', got {name!r}")
        if name.partition(".")[0] in ("tensorlike", "fx_passes", "torch"):
            raise SpecError(f"the hook itself runs on {name}; name your own package")
    return tuple(map(str, names))


def _has_source(spec: ModuleSpec) -> bool:
    return str(spec.origin).endswith(".py") and hasattr(spec.loader, "get_data")


class _Loader(SourceFileLoader):
    """Neither reads nor writes a .pyc, so runs with and without the hook cannot get each other's code."""

    def __init__(self, fullname: str, path: str, original: Any, transform: Transform) -> None:
        self.name: str = fullname
        self.path: str = path
        self.transforms: dict[Transform, None] = {transform: None}
        self._original: Any = original  # it may read from an archive

    def get_data(self, path: str) -> bytes:
        return bytes(self._original.get_data(path))

    def get_resource_reader(self, *args: object, **kwargs: object) -> Any:
        return self._original.get_resource_reader(*args, **kwargs)

    def syntax_tree(self) -> ast.Module:
        """The module as it runs, which is not quite what its source says."""
        tree = ast.parse(self.get_data(self.path), self.path)
        for transform in self.transforms:
            transform(tree, self.path)
        return ast.fix_missing_locations(tree)

    def get_code(self, fullname: str | None) -> CodeType:
        tree, original = self.syntax_tree(), self._original
        home = sys.modules[type(original).__module__]
        if home.__name__ == "_pytest.assertion.rewrite":  # a test module keeps pytest's messages
            home.rewrite_asserts(tree, self.get_data(self.path), self.path, original.config)
        elif isinstance(original, SourceFileLoader) and type(original) is not SourceFileLoader:
            warnings.warn(f"{self.name} gets tensorlike's hook in place of {home.__name__}'s", stacklevel=2)
        return compile(tree, self.path, "exec", dont_inherit=True)


def preamble_length(tree: ast.Module) -> int:
    """How many statements must stay first: the docstring, and imports from `__future__`."""
    futures = sum(isinstance(each, ast.ImportFrom) and each.module == "__future__" for each in tree.body)
    return futures + (ast.get_docstring(tree) is not None)


def add_import(tree: ast.Module, module: str, alias: str) -> None:
    """Makes the module start with `import module as alias`."""
    index = preamble_length(tree)
    statement = ast.Import([ast.alias(module, alias)])
    tree.body.insert(index, ast.copy_location(statement, tree.body[index]))


def placed(text: str, place: ast.AST) -> ast.expr:
    """The expression in `text`, on the first line of `place`, so that every line keeps its number."""
    expression = ast.parse(text, mode="eval").body
    start = {"lineno": vars(place)["lineno"], "col_offset": vars(place)["col_offset"]}
    for node in ast.walk(expression):
        vars(node).update(start, end_lineno=start["lineno"], end_col_offset=start["col_offset"])
    return expression
