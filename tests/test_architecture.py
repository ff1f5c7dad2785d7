"""Imports run one way, as docs/architecture.md lays out."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for package in ("tensorlike", "fx_passes")
    for file in (ROOT / package).rglob("*.py")
}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_of(name):
    return name if name in FILES or not name else module_of(name.rpartition(".")[0])


IMPORTS = {module: set(map(module_of, imports_of(file))) - {""} for module, file in FILES.items()}


def documented_layers():
    layers = {}
    section = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1]
    for package, rows in re.findall(r"^\| `(\w+)` \| Job \|\n.*\n((?:\|.*\n)+)", section, re.MULTILINE):
        for row in rows.splitlines():
            names = [f"{package}.{name}" for name in re.findall(r"`(\w+)`", row.split("|")[1])]
            layers.update(dict.fromkeys(names, len(layers)))
        layers[package] = len(layers)
    return layers


def test_imports_follow_the_documented_layers():
    layers, parts = documented_layers(), {module: ".".join(module.split(".")[:2]) for module in FILES}
    assert layers.keys() == set(parts.values())
    pairs = [(module, used) for module in FILES for used in IMPORTS[module]]
    assert [(module, used) for module, used in pairs if layers[parts[used]] > layers[parts[module]]] == []


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)


def test_private_torch_modules_are_used_only_in_the_files_meant_for_them():
    def private_names(file):
        nodes = ast.walk(ast.parse(file.read_text()))
        names = [*imports_of(file), *(ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))]
        return [name for name in names if re.match(r"torch(\.\w+)*\._[^_]", name)]

    users = {module for module, file in FILES.items() if private_names(file)}
    assert users == {
        "tensorlike._torch_private",
        "fx_passes._torch_private",
        "fx_passes._analysis.torch_private",
        "fx_passes._lowering.torch_private",
    }


def test_importing_loads_nothing_but_our_own_modules_and_the_standard_library():
    program = """
import sys, torch
before = set(sys.modules)
import tensorlike, tensorlike.adapters, tensorlike.storage
tensorlike.assert_finite(tensorlike.assert_shape(torch.ones(2), "n"))
tensorlike.Schema({"x": "[n]"}).validate({"x": torch.ones(2)})
packages = {name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names
print(sorted(packages - {"torch"}), "torch._dynamo" in sys.modules)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "['tensorlike'] False"
    )
