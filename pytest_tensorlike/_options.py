"""Starts what the options ask for."""

import importlib.util
import sys

import pytest

from fx_passes._annotate.instrumenting import watch
from pytest_tensorlike._annotating import Annotating
from pytest_tensorlike._checking import Checking
from tensorlike import SpecError, install_import_hook
from tensorlike._internal import ImportHook

_NAME = "tensorlike-hooks"


def start(config: pytest.Config, options: dict[str, object]) -> None:
    if config.pluginmanager.has_plugin(_NAME):
        return
    hooks = _Hooks()
    config.pluginmanager.register(hooks, _NAME)
    diff = options["tensorlike_diff"]
    try:
        if packages := _packages(options["tensorlike"]):
            hooks.add(config, install_import_hook(packages))
        if packages := _packages(options["tensorlike_check"]):
            config.pluginmanager.register(Checking(packages))
        if packages := _packages(options["tensorlike_annotate"]):
            config.pluginmanager.register(Annotating(None if diff is None else str(diff)))
            hooks.add(config, watch(packages))
        elif diff is not None:
            raise pytest.UsageError("--tensorlike-diff needs --tensorlike-annotate=PACKAGE")
    except SpecError as error:
        raise pytest.UsageError(f"tensorlike: {error}") from None


def _packages(values: object) -> list[str]:
    """A shell completes the name of a folder with a slash."""
    assert isinstance(values, list)
    return [name.strip().rstrip("/") for value in values for name in value.split(",")]


class _Hooks:
    """Fails a run in which a package that it was to watch does not exist, as when the name is mistyped."""

    def __init__(self) -> None:
        self._hooks: list[ImportHook] = []
        self._imported: set[str] = set()

    def add(self, config: pytest.Config, hook: ImportHook) -> None:
        self._hooks.append(hook)
        config.add_cleanup(hook.uninstall)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: object) -> None:
        self._imported.update(getattr(node, "workeroutput", {}).get(_NAME, ()))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        packages = [package for hook in self._hooks for package in hook.packages]
        self._imported.update(package for package in packages if package in sys.modules)
        missing = [name for name in packages if name not in self._imported and not _is_importable(name)]
        if hasattr(session.config, "workeroutput"):
            vars(session.config)["workeroutput"][_NAME] = list(self._imported)
        elif missing and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
            print(f"\nERROR: tensorlike: there is no package {missing[0]!r}", file=sys.stderr)


def _is_importable(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except (ImportError, ValueError):
        return False
