"""Loads the model that a command names."""

import contextlib
import difflib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import TypeGuard

import torch
from torch import nn

from fx_passes._cli.terminal import UsageError, shown_path
from fx_passes._doctor.examination import Model
from fx_passes._runtime.entry_point import STARS
from fx_passes._sandbox.arguments import CallArguments
from fx_passes._sandbox.code.diagnostics import one_line
from fx_passes._sandbox.code.sites import is_users, site_of_error
from tensorlike._internal import contract_of, signature_of


def load(target: str, has_inputs: bool) -> tuple[Model, CallArguments | None]:
    """The model, and the example if its builder gives one."""
    source, _, name = target.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"a target is package.module:name or file.py:name, got {target!r}")
    found: object = _imported(source)
    parts = name.split(".")
    for index, part in enumerate(parts):
        if _needs_an_instance(found, part):
            found = _built_by(found, ".".join(parts[:index]))
        if not hasattr(found, part):
            close = difflib.get_close_matches(part, dir(found), n=1)
            raise UsageError(f"{source} has no {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        found = getattr(found, part)
    verb = "is"
    if callable(found) and _is_builder(found, has_inputs):
        found, verb = _built_by(found, name), "returns"
    match found:
        case (model, tuple(args)) if _is_model(model):
            return _written_in_python(model, name), CallArguments(args, {})
        case (model, tuple(args), dict(kwargs)) if _is_model(model):
            return _written_in_python(model, name), CallArguments(args, kwargs)
    if _is_model(found):
        return _written_in_python(found, name), None
    raise UsageError(
        f"{name} {verb} an object of type {type(found).__name__}, "
        "not a torch.nn.Module, a method, a function or a tuple (model, args) with args a tuple"
    )


def _is_model(value: object) -> TypeGuard[Model]:
    return isinstance(value, nn.Module) or inspect.ismethod(value) or inspect.isfunction(value)


def _needs_an_instance(holder: object, name: str) -> TypeGuard[Callable[..., object]]:
    """Whether it is a class or a builder, as in `Critic.values` or `build.actor`."""
    if inspect.isclass(holder):
        member = inspect.getattr_static(holder, name, None)
        return inspect.isfunction(member) or (member is None and issubclass(holder, nn.Module))
    return inspect.isfunction(holder) and not hasattr(holder, name)


def _is_builder(found: Callable[..., object], has_inputs: bool) -> bool:
    """A function or a method is itself the model if it needs arguments, and something says what they are."""
    if not _is_model(found) or isinstance(found, nn.Module):
        return not isinstance(found, nn.Module)
    parameters = signature_of(found).parameters.values()
    needed = [each for each in parameters if each.default is each.empty and each.kind not in STARS]
    if inspect.ismethod(found) and isinstance(found.__self__, nn.Module):
        is_torchs = found.__name__ != "forward" and hasattr(nn.Module, found.__name__)  # such as `eval`
        return not needed and (is_torchs or not (has_inputs and parameters))
    is_described = any(re.search(r"Spec|Tensor|jaxtyping", str(each.annotation)) for each in needed)
    return not (needed and (has_inputs or is_described or contract_of(found) or inspect.ismethod(found)))


def _written_in_python(model: Model, name: str) -> Model:
    is_blank = isinstance(model, nn.Module) and type(model).forward is nn.Module.forward
    if isinstance(model, torch.jit.ScriptModule) or is_blank:
        raise UsageError(
            f"the class of {name}, {type(model).__name__}, has no forward to read; "
            f"name one of its methods, as in {name}.act, or the model before any compiling or scripting"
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
        signature_of(builder).bind()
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
