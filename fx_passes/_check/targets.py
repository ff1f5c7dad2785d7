"""What is checked: a function, with the class on which to call it and the user's factories and examples."""

import ast
import functools
import inspect
import operator
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from types import CodeType

from fx_passes._check.comments import first_line, function_named_at
from fx_passes._check.functions import Function, plain_function
from fx_passes._check.inputs.choices import CannotBuild
from fx_passes._check.inputs.guards import BodyGuards
from fx_passes._check.settings import Settings
from fx_passes._sandbox.code.diagnostics import one_line
from tensorlike._internal import Site, author_of


class Target:
    """A function, or a method of one class. An inherited method is a target of each class that has it."""

    def __init__(
        self, name: str, function: Function, holder: object, attribute: str, settings: Settings
    ) -> None:
        self.name = name
        self.function = function
        self.holder = holder
        self.attribute = attribute
        self.cls: type[object] | None = holder if isinstance(holder, type) else None
        self.member: object = inspect.getattr_static(holder, attribute)
        self._settings = settings
        self.home: str = home_of(function.plain.__module__)

    @property
    def needs_instance(self) -> bool:
        is_bound_to_class = (
            isinstance(self.member, (staticmethod, classmethod)) or self.attribute == "__init__"
        )
        return self.cls is not None and not is_bound_to_class

    @property
    def guards(self) -> BodyGuards | None:
        return self.function.guards

    @functools.cached_property
    def size_names(self) -> frozenset[str]:
        """The names in its annotations. `{self.width}` counts as `width`."""
        names = (name for spec in self.function.specs for name in spec.names())
        return frozenset(name.strip("{}").rpartition(".")[2] for name in names)

    @functools.cached_property
    def stated_sizes(self) -> list[int]:
        """The numbers in its annotations."""
        axes = (axis for spec in self.function.specs for shape in spec.shapes for axis in shape.axes())
        return [*dict.fromkeys(axis.value for axis in axes if isinstance(axis.value, int))]

    @functools.cached_property
    def literals(self) -> list[int]:
        """The integers in its body."""
        return literals_in(self.function.code)

    @functools.cached_property
    def _sources(self) -> list[ast.AST]:
        """The function, and its whole class."""
        classes = [] if self.cls is None else [class_definition(each) for each in self.cls.__mro__]
        roots = [self.function.node, *(found[1] for found in classes if found is not None)]
        return [root for root in roots if root is not None]

    def words_for(self, name: str) -> list[str]:
        """The strings that the code compares an argument with, or an attribute of that name."""
        return [*dict.fromkeys(word for root in self._sources for word in _strings_in(root).get(name, ()))]

    def keys_of(self, path: str) -> list[str]:
        """The strings that the code looks up in a mapping."""
        return self.words_for(f"{path}[]")

    def is_own(self, cls: type[object]) -> bool:
        """Whether a class is of the user's project, and not of a library."""
        found = class_definition(cls)
        return found is not None and is_own(found[0], self.home)

    def factory_of(self, cls: type[object]) -> Callable[..., object] | None:
        found = class_definition(cls)
        site = None if found is None else Site(found[0], first_line(found[1]))
        named = self._settings.factories.get(f"{cls.__module__}.{cls.__qualname__}")
        return _named_function(
            named or (None if site is None else function_named_at(site, "factory")), cls.__module__
        )

    @functools.cached_property
    def example(self) -> Callable[..., object] | None:
        module = self.function.plain.__module__
        named = self._settings.examples.get(self.name) or function_named_at(self.function.site, "example")
        return _named_function(named, module)


@functools.cache
def _strings_in(root: ast.AST) -> dict[str, list[str]]:
    """For each name the strings that it is compared with, and for each `name[]` its keys."""
    strings: dict[str, list[str]] = {}
    for node in ast.walk(root):
        parts: Sequence[ast.AST]
        match node:
            case ast.Compare(ast.Name(name) | ast.Attribute(_, name), _, others):
                parts = [part for each in others for part in getattr(each, "elts", [each])]
            case ast.Match(ast.Name(name) | ast.Attribute(_, name), cases):
                parts = [part for case in cases for part in ast.walk(case.pattern)]
            case ast.Subscript(mapping, ast.Constant(str()) as key, ast.Load()):
                name, parts = f"{ast.unparse(mapping)}[]", [key]
            case _:
                continue
        constants = [part.value for part in parts if isinstance(part, ast.Constant)]
        strings.setdefault(name, []).extend(each for each in constants if isinstance(each, str))
    return strings


def _named_function(name: str | None, module: str) -> Callable[..., object] | None:
    if not name:
        return None
    name = name.strip()
    try:
        found: object = (
            pkgutil.resolve_name(name) if ":" in name else operator.attrgetter(name)(sys.modules[module])
        )
    except Exception as error:
        raise CannotBuild(f"cannot load {name}: {one_line(error)}", "Correct the name.") from error
    if not callable(found) or not (
        isinstance(found, type) or plain_function(getattr(found, "__func__", found))
    ):
        raise CannotBuild(f"{name} is no function", "Correct the name.")
    return found


def class_definition(cls: type[object]) -> tuple[str, ast.ClassDef] | None:
    """The file and the statement of a class of the user's."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    if file is None or author_of(file) != "user":
        return None
    found = _classes_in(file).get(cls.__name__)
    return None if found is None else (file, found)


@functools.cache
def _classes_in(file: str) -> dict[str, ast.ClassDef]:
    return {node.name: node for node in ast.walk(Site(file).syntax_tree()) if isinstance(node, ast.ClassDef)}


def home_of(module: str) -> str:
    """The folder of a module's top package, or the file of a lone module."""
    top = sys.modules.get(module.partition(".")[0])
    folders: list[str] = [*getattr(top, "__path__", ())]
    return folders[0] + os.sep if folders else str(getattr(top, "__file__", module))


@functools.cache
def is_own(file: str, home: str) -> bool:
    """Whether a file is the user's. A library's is not, unless its folder is `home`, the checked package."""
    is_installed = "-packages" + os.sep in file and not file.startswith(home)
    return author_of(file) == "user" and not file.startswith("<") and not is_installed


def literals_in(code: CodeType) -> list[int]:
    parts = [
        part
        for each in code.co_consts
        for part in (each if isinstance(each, (tuple, frozenset)) else (each,))
    ]
    return [*dict.fromkeys(part for part in parts if type(part) is int and 1 < part <= 4096)]
