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
from typing import Any, NamedTuple

from tensorlike._base.errors import SpecError

# The attribute in which a class keeps the locals that its annotations name.
KEPT_LOCALS = "_tensorlike_locals"
_TYPING_MODULES = ("typing", "typing_extensions", "types")


class Names(NamedTuple):
    """Where an annotation was written. `spare` is asked only for what the other two lack."""

    globals_: dict[str, Any]
    locals_: dict[str, Any]
    spare: dict[str, Any]

    def evaluate(self, text: str, final: bool) -> Any:
        """If `final`, it also follows imports that only type checkers see."""
        found: dict[str, Any] = {}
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

    def inside(self, owner: Any) -> "Names":
        """The names that the annotations of a class or of an alias see."""
        module = sys.modules.get(owner.__module__)
        is_here = module is None or self.globals_.get("__name__") == owner.__module__
        is_local = is_here and "<locals>" in getattr(owner, "__qualname__", "<locals>")
        body = dict(vars(owner)) if isinstance(owner, type) else {}
        return Names(
            self.globals_ if is_here else vars(module),
            {**body.get(KEPT_LOCALS, self.locals_ if is_local else {}), **type_parameters(owner)},
            {**self.spare, **self.locals_, **body, owner.__name__: owner},
        )


def type_parameters(owner: object) -> dict[str, Any]:
    return {parameter.__name__: parameter for parameter in getattr(owner, "__type_params__", ())}


def visible_locals(frame: FrameType | None) -> dict[str, Any]:
    """Quoted annotations may name the locals of the running class bodies, and of the function around them."""
    if frame is None or frame.f_locals is frame.f_globals:
        return {}
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    return {**({} if is_function else visible_locals(frame.f_back)), **frame.f_locals}


def defining_frame() -> FrameType | None:
    """The frame that runs the `class` statement, seen from an `__init_subclass__`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name in ("__init_subclass__", "__new__"):
        frame = frame.f_back
    return frame


def named_locals(annotations: object, locals_: dict[str, Any]) -> dict[str, Any]:
    """The locals that annotations may need, directly or through one another. The others must be let go."""
    named: dict[str, Any] = {}
    pending = [annotations]
    while pending and locals_:
        for word in set(re.findall(r"\w+", str(pending.pop()))) & locals_.keys() - named.keys():
            value = named[word] = locals_[word]
            with contextlib.suppress(NameError):
                if isinstance(value, type):
                    pending += [inspect.get_annotations(base) for base in value.__mro__]
                if type(value).__module__ in _TYPING_MODULES:
                    pending += [value, getattr(value, "__value__", ""), getattr(value, "__bound__", "")]
    return named


def _imported(name: str, globals_: dict[str, Any]) -> Any:
    """What an import under `if TYPE_CHECKING` would bind, if that loads no package that is not loaded yet."""
    source = "".join(linecache.getlines(globals_.get("__file__") or "", globals_))
    for statement in _guarded_imports(source).get(name, ()):
        is_from = isinstance(statement, ast.ImportFrom)
        written = "." * statement.level + (statement.module or "") if is_from else statement.names[0].name
        with contextlib.suppress(ImportError):
            module = importlib.util.resolve_name(written, globals_.get("__package__"))
            script = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", None)
            would_run_again = script in (module, f"{module}.{statement.names[0].name}")
            if module.partition(".")[0] in sys.modules and not would_run_again:
                bound: dict[str, Any] = {}
                exec(ast.unparse(statement), globals_, bound)
                return bound[name]
    raise NameError(f"name {name!r} is not defined")


@functools.lru_cache(maxsize=16)
def _guarded_imports(source: str) -> dict[str, list[Any]]:
    """For each name, the imports that bind it, cut down to that name."""
    imports: dict[str, list[Any]] = {}
    with contextlib.suppress(SyntaxError):  # the file was edited after it was imported
        for block in ast.walk(ast.parse(source)):
            if isinstance(block, ast.If) and ast.unparse(block.test).endswith("TYPE_CHECKING"):
                for node in block.body:
                    for alias in node.names if isinstance(node, (ast.Import, ast.ImportFrom)) else ():
                        imports.setdefault(alias.asname or alias.name.partition(".")[0], []).append(
                            ast.ImportFrom(node.module, [alias], node.level)
                            if isinstance(node, ast.ImportFrom)
                            else ast.Import([alias])
                        )
    return imports


def cannot_resolve(text: str, cause: str) -> SpecError:
    return SpecError(f"cannot resolve the annotation {text!r}: {cause}; import it outside `if TYPE_CHECKING`")
