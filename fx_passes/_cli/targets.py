"""Loads the model that a command names."""

import contextlib
import difflib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from fx_passes._cli.terminal import UsageError, shown_path
from fx_passes._sandbox.arguments import CallArguments
from fx_passes._sandbox.code.diagnostics import one_line
from fx_passes._sandbox.code.sites import is_users, site_of_error


def load(target: str) -> tuple[nn.Module, CallArguments | None]:
    """The model, and the example if its builder gives one."""
    source, _, name = target.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"a target is package.module:name or file.py:name, got {target!r}")
    found: object = _imported(source)
    for part in name.split("."):
        if not hasattr(found, part):
            close = difflib.get_close_matches(part, dir(found), n=1)
            raise UsageError(f"{source} has no {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        found = getattr(found, part)
    verb = "is"
    if callable(found) and not isinstance(found, nn.Module):
        found, verb = _built_by(found, name), "returns"
    match found:
        case nn.Module():
            return _written_in_python(found, name), None
        case (nn.Module() as model, tuple(args)):
            return _written_in_python(model, name), CallArguments(args, {})
        case (nn.Module() as model, tuple(args), dict(kwargs)):
            return _written_in_python(model, name), CallArguments(args, kwargs)
    raise UsageError(
        f"{name} {verb} an object of type {type(found).__name__}, "
        "not a torch.nn.Module or a tuple (model, args) with args a tuple"
    )


def _written_in_python(model: nn.Module, name: str) -> nn.Module:
    if isinstance(model, torch.jit.ScriptModule) or type(model).forward is nn.Module.forward:
        raise UsageError(
            f"the class of {name}, {type(model).__name__}, has no forward to read; "
            "name the model itself, before any compiling or scripting"
        )
    return model


def failure_text(error: BaseException) -> str:
    """An error of the user's code in one line, with its place."""
    site = site_of_error(error.__traceback__)
    is_placed = site is None or not is_users(site.file) or f"{shown_path(site.file)}:" in str(error)
    return one_line(error) + ("" if site is None or is_placed else f" ({shown_path(site.file)}:{site.line})")


@contextlib.contextmanager
def _blamed_on(what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UsageError(f"{what}: {failure_text(error)}") from error


def _built_by(builder: Callable[..., object], name: str) -> object:
    try:
        inspect.signature(builder).bind()
    except ValueError:
        pass  # a builtin, which has no signature
    except TypeError as error:
        problem = f"{name} cannot be called as it is ({error}); name a function that builds the model"
        raise UsageError(problem) from None
    with _blamed_on(f"{name}() failed"):
        return builder()


def _imported(source: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())  # as under `python -m`
    is_file = source.endswith(".py") or os.sep in source
    if is_file and not os.path.isfile(source):
        raise UsageError(f"no such file: {source}")
    with _blamed_on(f"cannot import {source}"):
        return _from_file(Path(os.path.abspath(source))) if is_file else importlib.import_module(source)


def _from_file(file: Path) -> ModuleType:
    """Imports the file as part of its package if it has one, so that its relative imports work."""
    root = file.parent
    packages: list[str] = []
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        packages.insert(0, root.name)
        root = root.parent
    sys.path.insert(0, str(root))
    if packages and file.stem.isidentifier():
        sys.path.append(str(file.parent))  # a script may import its neighbours by their bare names
        return importlib.import_module(".".join([*packages, file.stem]).removesuffix(".__init__"))
    name = file.stem.replace(".", "_")
    while name in sys.modules:
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(file))
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
