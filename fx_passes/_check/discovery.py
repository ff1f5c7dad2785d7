"""Imports a file, and finds its targets and whatever else in it must be reported."""

import ast
import contextlib
import importlib
import importlib.util
import inspect
import operator
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import TypeAlias

from fx_passes._check.comments import first_line, is_left_out, malformed_comments
from fx_passes._check.findings import Finding, Outcome, Skip, Unit
from fx_passes._check.functions import (
    Definition,
    Function,
    classes_in,
    definitions_in,
    function_of,
    plain_function,
)
from fx_passes._check.settings import Settings
from fx_passes._check.sources import Source
from fx_passes._check.targets import Target, class_definition, home_of, is_own
from fx_passes._sandbox.code.diagnostics import one_line
from fx_passes._sandbox.code.sites import is_users, site_of_error
from tensorlike import SpecError
from tensorlike._internal import Site

# Each unit has something to call, or else its outcome is known already.
Discovered: TypeAlias = dict[Unit, Target | Outcome]

_WRITTEN_SPEC = r"\bSpec[(.]|\b[A-Z]\w*\[[\w.| ]+, \\?['\"]"
_LEAVE_OUT = "or add it to `exclude` in the settings."


def discover(source: Source, settings: Settings) -> Discovered:
    file = str(source.file)
    whole = Unit(source.module, Site(file, 1))
    try:  # Python may import a file with a stray byte in a comment, but then shows none of its lines
        importlib.util.decode_source(source.file.read_bytes())
    except (SyntaxError, UnicodeError) as error:
        skip = Skip(f"it cannot be decoded: {error}", "Save it as UTF-8, or declare its encoding.")
        return {whole: Outcome(skipped=skip)}
    try:
        module = _imported(source)
    except BaseException as error:  # noqa: BLE001  # a script may well call `sys.exit`
        return {whole: _import_failure(error)}
    found: Discovered = {}
    outcome = Outcome(tuple(malformed_comments(file)), _unused_setting(module, source, settings))
    if any(outcome):
        found[whole] = outcome
    seen: set[int] = set()
    for name, function, holder, attribute in _members(module):
        is_here = function.site.file == file
        seen |= {function.site.line} if is_here else set()
        site, name = _site_of(function, holder), f"{source.module}.{name}"
        if not is_own(function.site.file, home_of(module.__name__)):  # inherited from a library
            continue
        if function.contract is None and function.guards is None and not _has_written_spec(function.node):
            continue
        if (
            _is_stub(function.node)
            or is_left_out(function.site)
            or is_left_out(site)
            or settings.excludes_name(name)
        ):
            continue
        if function.unreadable is not None:
            found[Unit(name, site)] = _unreadable(function.unreadable, function.site)
        elif function.contract is not None or function.guards is not None:
            found[Unit(name, site)] = Target(name, function, holder, attribute, settings)
    for line, node in definitions_in(file).items():
        site, name = Site(file, line, node.name), f"{source.module}.{node.name}:{line}"
        if line not in seen and _has_written_spec(node) and not _is_stub(node) and not is_left_out(site):
            reason = "neither its module nor a class holds it under a name"
            remedy = "Define it at the top level, under decorators that use functools.wraps."
            found[Unit(name, site)] = Outcome(skipped=Skip(reason, remedy))
    return dict(sorted(found.items(), key=lambda item: item[0].site.line))


def _unused_setting(module: ModuleType, source: Source, settings: Settings) -> Skip | None:
    """A factory or an example for something that the module does not have."""
    for name in [*settings.factories, *settings.examples]:
        if name.startswith(source.module + ".") and not hasattr(module, "__path__"):
            try:
                operator.attrgetter(name.removeprefix(source.module + "."))(module)
            except AttributeError:
                return Skip(f"the settings name {name}, which does not exist", "Correct the name.")
    return None


def _imported(source: Source) -> ModuleType:
    """Imports the file under its own name, unless that belongs to another module, as `types` does."""
    if b"jaxtyping" in source.file.read_bytes():  # it may be imported only for type checkers
        with contextlib.suppress(ImportError):
            importlib.import_module("jaxtyping")
    if "." in source.module or source.file.name == "__init__.py":
        module = importlib.import_module(source.module)
        if not source.file.samefile(module.__file__ or source.root):
            raise ImportError(f"the name {source.module} leads to {module.__file__}")
        return module
    name = source.module
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(source.file):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, source.file)
    loader = None if spec is None else spec.loader
    assert spec is not None and loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_failure(error: BaseException) -> Outcome:
    site = site_of_error(error.__traceback__)
    if isinstance(error, SpecError) and site is not None:
        return _unreadable(error, site)
    place = f" ({site.location})" if site is not None and is_users(site.file) else ""
    remedy = "Make it importable, with any script under `if __name__ == '__main__':`,"
    if isinstance(error, ModuleNotFoundError):
        remedy = f"Install {error.name} where the check runs,"
    return Outcome(skipped=Skip(f"it cannot be imported: {one_line(error)}{place}", f"{remedy} {_LEAVE_OUT}"))


def _unreadable(error: SpecError, site: Site) -> Outcome:
    problem = str(error).splitlines()[0]
    # jaxtyping allows any expression in braces, which is no fault of the user's.
    if problem.startswith(("bad axis", "unknown dtype")) and "{" not in problem:
        return Outcome((Finding("error", "annotation", site, problem, "Correct the Spec."),))
    return Outcome(
        skipped=Skip(
            f"an annotation cannot be read: {problem}",
            "Change it, or mark the function `# tensorlike: skip`.",
        )
    )


def _members(module: ModuleType) -> Iterator[tuple[str, Function, object, str]]:
    """The functions of a module and the methods of its classes, each with name, holder and attribute."""
    named = {
        function: name for name, member in reversed(vars(module).items()) if (function := _function(member))
    }
    for function, name in named.items():
        if function.plain.__globals__ is vars(module):
            yield name, function, module, name
    for cls in classes_in(vars(module), module.__name__):
        members = {name: member for base in reversed(cls.__mro__) for name, member in vars(base).items()}
        for name, member in members.items():
            if (function := _function(member)) and _is_worth_calling_on(cls, name, member, function):
                yield f"{cls.__qualname__}.{name}", function, cls, name


def _function(member: object) -> Function | None:
    plain = plain_function(member)
    is_users_own = (
        plain is not None and is_users(plain.__code__.co_filename) and plain.__code__.co_filename[0] != "<"
    )
    return function_of(plain.__code__, plain.__globals__) if plain is not None and is_users_own else None


def _is_worth_calling_on(cls: type[object], name: str, member: object, function: Function) -> bool:
    """A subclass may change what an inherited method meets. An abstract class leaves it to its subclasses."""
    is_static = isinstance(member, (staticmethod, classmethod))
    if name not in vars(cls) or not function.site.function.startswith(cls.__qualname__ + "."):
        return not is_static and not inspect.isabstract(cls)
    return is_static or not (inspect.isabstract(cls) and cls.__subclasses__())


def _site_of(function: Function, holder: object) -> Site:
    """The function's own place, or for an inherited method that of the class."""
    if not isinstance(holder, type) or function.site.function.startswith(holder.__qualname__ + "."):
        return function.site
    found = class_definition(holder)
    return function.site if found is None else Site(found[0], first_line(found[1]), holder.__qualname__)


def _has_written_spec(node: Definition | None) -> bool:
    written = (
        []
        if node is None
        else [node.returns, *(getattr(each, "annotation", None) for each in ast.walk(node.args))]
    )
    return any(re.search(_WRITTEN_SPEC, ast.unparse(each)) for each in written if each is not None)


def _is_stub(node: Definition | None) -> bool:
    """Whether it has no body to speak of, as an overload or an abstract method."""
    return node is not None and all(
        isinstance(each, (ast.Pass, ast.Raise))
        or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        for each in node.body
    )
