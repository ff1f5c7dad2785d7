"""The interface through which fx_passes uses tensorlike stays small."""

import ast
from pathlib import Path
from types import ModuleType

import fx_passes
from tensorlike import _internal

# pytest rewrites the modules of a package that has a plugin, and adds names that start with "@".
OFFERED = {name for name in vars(_internal) if not name.startswith(("__", "@"))}


def test_fx_passes_uses_every_name():
    used = {
        alias.name
        for file in Path(fx_passes.__file__).parent.rglob("*.py")
        if "_internal" in (source := file.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module == _internal.__name__
        for alias in node.names
    }
    assert used == OFFERED


def test_there_are_few_names_and_the_only_module_is_that_of_the_node_targets():
    assert len(OFFERED) <= 58
    assert [name for name in OFFERED if name[0] == "_" or isinstance(vars(_internal)[name], ModuleType)] == [
        "_nodes"
    ]
