import importlib
import sys
import textwrap

import pytest

from fx_passes._annotate import watching

# The last one ends each run by collecting garbage, which takes seconds with torch loaded.
PLUGINS = ("-p", "pytest_tensorlike", "-p", "no:cacheprovider", "-p", "no:unraisableexception")


class Project:
    """A folder with the package `agents` and its tests, on which pytest runs in this process."""

    def __init__(self, folder, capture):
        self.folder, self._capture = folder, capture
        self.write("pytest.ini", "[pytest]\npythonpath = .\n")
        self.write("agents/__init__.py", "")

    def write(self, name, text):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return file

    def pytest(self, *arguments):
        """The exit status, and all that was printed."""
        importlib.invalidate_caches()
        try:
            status = pytest.main(["-q", *PLUGINS, *arguments])
        finally:
            watching.calls.clear()
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(self.folder)):
                    del sys.modules[name]
        printed = self._capture.readouterr()
        return status, printed.out + printed.err


@pytest.fixture
def project(tmp_path, monkeypatch, capsysbinary):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return Project(tmp_path, capsysbinary)
