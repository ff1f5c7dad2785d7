"""The manual's examples print what it shows, and its links lead somewhere.

The blocks of a page run in order, in an empty folder, like the cells of a notebook:

- A `python` block runs as `example.py`. If it prints, warns or raises, a `text` block with all of that
  follows it at once. One that starts with a comment such as `# policy.py` is saved under that name instead.
- A `console` block holds commands, each with its output.

In what a page shows, `...` stands for text that varies, such as a time.
"""

import contextlib
import doctest
import io
import json
import linecache
import re
import shlex
import subprocess
import sys
import traceback
import types
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from fx_passes._cli import main
from tests.test_architecture import LAYERS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Commands that a page may give only without output, since they are not run here.
NOT_RUN = {
    "make": "it would run this suite",
    "python -m pip": "it needs a package index; `make test-install` tries each form",
    "mypy": "it takes a minute to read torch; tests/typing runs it",
    "pyre": "the same",
}
SETTINGS = {"json": json.loads, "yaml": yaml.safe_load}


class Block(NamedTuple):
    line: int
    language: str
    text: str
    output: str  # the `text` block that follows it at once


def blocks_of(page):
    text = page.read_text()
    pattern = r"^```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?"
    return [
        Block(text.count("\n", 0, found.start()) + 1, found[1], found[2], found[3] or "")
        for found in re.finditer(pattern, text, re.MULTILINE | re.DOTALL)
    ]


@contextlib.contextmanager
def terminal():
    screen = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    with contextlib.redirect_stdout(screen), contextlib.redirect_stderr(screen):
        yield screen


def run_python(block, module):
    """What the block prints, with the warnings about its own lines and the end of a traceback."""
    # Messages quote source lines, so each block keeps a file, under a name as wide as `example.py`.
    file = Path(f"ex{block.line:05}.py").absolute()
    file.write_text(block.text)
    module.__file__ = str(file)

    def show_warning(message, category, filename, *_):
        if category is UserWarning and Path(filename).parent == file.parent:
            print(f"UserWarning: {message}")

    with terminal() as screen, warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            exec(compile(block.text, file, "exec"), vars(module))
        except Exception as error:  # noqa: BLE001  # the page must show it
            print(*traceback.format_exception_only(error), sep="", end="")
    return re.sub(r"\bex\d{5}\.py", "example.py", screen.buffer.getvalue().decode())


def run_command(command):
    """The command's exit status and output."""
    program, *arguments = shlex.split(command, comments=True)
    if any(command.startswith(f"{name} ") for name in NOT_RUN):
        return None, ""
    if program == "tensorlike":
        with terminal() as screen:  # in this process, which has torch loaded
            status = main(arguments)
        return status, screen.buffer.getvalue().decode()
    assert program == "pytest", f"run {program}, or say in NOT_RUN why not"
    result = subprocess.run([sys.executable, "-m", program, *arguments], capture_output=True, text=True)
    return result.returncode, result.stdout


def run_console(block):
    """The block as a terminal would show it."""
    transcript, status = "", None
    for command in re.findall(r"^\$ (.*)", block.text, re.MULTILINE):
        forget_the_pages_modules()
        status, output = (0, f"{status}\n") if command == "echo $?" else run_command(command)
        transcript += f"$ {command}\n{output}"
    return transcript


def forget_the_pages_modules():
    """Makes the next import read the file, which the page may have changed."""
    for file in Path().glob("*.py"):
        sys.modules.pop(file.stem, None)
    linecache.checkcache()


def run_block(block, module):
    """What the page shows of the block's output, and the real output."""
    forget_the_pages_modules()
    if block.language == "console":
        return block.text + block.output, run_console(block)
    if saved := re.match(r"# (\w+\.\w+)\n", block.text):
        Path(saved[1]).write_text(block.text)
    elif block.language == "python":
        return block.output, run_python(block, module)
    elif block.language != "tree":  # test_the_tree_shows_the_layers reads that
        assert block.language in SETTINGS, f"line {block.line}: output that no example is held against"
        SETTINGS[block.language](block.text)
    return block.output, ""


@pytest.fixture
def main_module(tmp_path, monkeypatch):
    """An empty `__main__` in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    yield sys.modules["__main__"]
    forget_the_pages_modules()


def trimmed(output):
    if sys.version_info < (3, 11):  # where a frame does not know its method's class
        output = re.sub(r"(\.py:\d+ in )\w+\.", r"\1", output)
    return re.sub(r" +$", "", output, flags=re.MULTILINE)


# The examples of the reference are those of the docstrings, which test_docstrings.py runs.
@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name != "reference.md"], ids=lambda page: page.name
)
def test_examples_print_what_the_page_shows(page, main_module):
    for block in blocks_of(page):
        shown, printed = map(trimmed, run_block(block, main_module))
        if not doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS):
            assert printed == shown, f"{page.name}:{block.line}"


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_tree_shows_the_layers():
    (tree,) = [block for block in blocks_of(ROOT / "docs/architecture.md") if block.language == "tree"]
    layers = [part for package in LAYERS[""].split() for part in (package, *LAYERS[package].split())]
    assert re.findall(r"^ *(\w+)", tree.text, re.MULTILINE) == layers


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:tests|tools|_\w+)/[\w./]*)`", page.read_text())
    folders = [ROOT, ROOT / "tensorlike", ROOT / "fx_passes"]
    assert [path for path in paths if not any((folder / path).exists() for folder in folders)] == []
