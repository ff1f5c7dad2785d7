"""Gives meaning to the names in quoted and postponed annotations."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import linecache
import re
import sys
from collections import ChainMap
from types import FrameType
from typing import NamedTuple, TypeAlias, TypeVar

from typing_extensions import TypeAliasType

from tensorlike._base.signatures import annotations_of
from tensorlike._base.sites import Site

Locals: TypeAlias = dict[str, object]
# The attribute in which a class keeps the locals that its annotations name.
KEPT_LOCALS = "_tensorlike_locals"
_TYPING_MODULES = ("typing", "typing_extensions", "types")


class HintNamespace(NamedTuple):
    """The names in sight where an annotation was written. `spare` is asked only for what the others lack."""

    globals_: dict[str, object]
    locals_: Locals
    spare: Locals

    def evaluate(self, text: str, final: bool) -> object:
        """The value of a quoted annotation. If `final`, it follows imports that only type checkers see."""
        found: Locals = {}
        while True:
            try:
                # The user's own annotation, which Python would have evaluated but for the quotes.
                code = f"[{text}][0]" if text.startswith("*") else text
                return eval(code, self.globals_, ChainMap(found, self.locals_))
            except NameError as error:
                name = error.name or ""
                if name in found or not (final or name in self.spare):
                    raise
                found[name] = self.spare[name] if name in self.spare else _imported(name, self.globals_)

    def inside(self, owner: "type[object] | TypeAliasType | TypeVar") -> "HintNamespace":
        """The namespace of the annotations that `owner` holds."""
        module = sys.modules.get(owner.__module__ or "")
        is_here = module is None or self.globals_.get("__name__") == owner.__module__
        is_local = is_here and "<locals>" in getattr(owner, "__qualname__", "<locals>")
        body = dict(vars(owner)) if isinstance(owner, type) else {}
        parameters = type_parameters(getattr(owner, "__type_params__", ()))
        return HintNamespace(
            self.globals_ if is_here else vars(module),
            {**body.get(KEPT_LOCALS, self.locals_ if is_local else {}), **parameters},
            {**self.spare, **self.locals_, **body, owner.__name__: owner},
        )


def type_parameters(parameters: object) -> Locals:
    """The contents of a `__type_params__`, by name."""
    return {each.__name__: each for each in parameters} if isinstance(parameters, tuple) else {}


def visible_locals(frame: FrameType | None) -> Locals:
    """The locals that an annotation may name: of the running class bodies, and the function around them."""
    if frame is None or frame.f_locals is frame.f_globals:
        return {}
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    return {**({} if is_function else visible_locals(frame.f_back)), **frame.f_locals}


def class_statement_locals() -> Locals:
    """The locals that are visible to the running `class` statement. Call it from an `__init_subclass__`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name in ("__init_subclass__", "__new__"):
        frame = frame.f_back
    return visible_locals(frame)


def keep_locals(cls: type[object], locals_: Locals) -> None:
    """Stores on `cls` the locals that its annotations name, for reading them once the frame is gone."""
    named = named_locals(annotations_of(cls), locals_)
    setattr(cls, KEPT_LOCALS, {**vars(cls).get(KEPT_LOCALS, {}), **named})


def named_locals(annotations: object, locals_: Locals) -> Locals:
    """The locals that annotations may need, directly or through one another. The others must be let go."""
    named: Locals = {}
    pending = [annotations]
    while pending and locals_:
        for word in set(re.findall(r"\w+", str(pending.pop()))) & locals_.keys() - named.keys():
            value = named[word] = locals_[word]
            with contextlib.suppress(NameError):
                if isinstance(value, type):
                    pending += [annotations_of(base) for base in value.__mro__]
                if type(value).__module__ in _TYPING_MODULES:
                    pending += [value, getattr(value, "__value__", ""), getattr(value, "__bound__", "")]
    return named


def _imported(name: str, globals_: dict[str, object]) -> object:
    """What an import under `if TYPE_CHECKING` would bind, if that loads no package that is not loaded yet."""
    file = str(globals_.get("__file__") or "")
    linecache.lazycache(file, globals_)  # only its loader can read a module in an archive
    script = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", None)
    for written, alias, statement in _guarded_imports(Site(file).syntax_tree()):
        if name == (alias.asname or alias.name.partition(".")[0]):
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name(written, str(globals_.get("__package__") or ""))
                would_run_again = script in (module, f"{module}.{alias.name}")
                if module.partition(".")[0] in sys.modules and not would_run_again:
                    bound: Locals = {}
                    exec(statement, globals_, bound)
                    return bound[name]
    raise NameError(f"name {name!r} is not defined")


@functools.lru_cache(maxsize=16)
def _guarded_imports(tree: ast.Module) -> list[tuple[str, ast.alias, str]]:
    """For each name imported under `if TYPE_CHECKING`: its module, the name, and an import of it alone."""
    imports = []
    for block in ast.walk(tree):
        if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
            for node in block.body:
                if isinstance(node, ast.Import):
                    imports += [(each.name, each, f"import {ast.unparse(each)}") for each in node.names]
                elif isinstance(node, ast.ImportFrom):
                    path = "." * node.level + (node.module or "")
                    imports += [(path, one, f"from {path} import {ast.unparse(one)}") for one in node.names]
    return imports
