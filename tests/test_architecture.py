"""Imports run one way: a folder imports only from those that stand before it in `LAYERS`."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
# The parts of each folder that has subfolders. Those that are not listed come last.
LAYERS = {
    "": "tensorlike fx_passes",
    "tensorlike": "_base adapters _spec _trees _match _nodes _proxies _guards _hook _plan storage "
    "_schemas tensordict _internal __main__",
    "fx_passes": "_torch_private _live _runtime _graph _sandbox _tracer _analysis _passes _lowering _export "
    "_display _fix _annotate _doctor _check _cli testing",
    "fx_passes._sandbox": "code state",
    "fx_passes._tracer": "values rewriting recording following scopes paths",
    "fx_passes._analysis": "sizes fake",
    "fx_passes._check": "findings settings sources comments inputs functions targets running",
}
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


def rank(module):
    parts, found = module.split("."), []
    for depth, part in enumerate([*parts, "__init__"]):
        order = LAYERS.get(".".join(parts[:depth]), "").split()
        found += [order.index(part) if part in order else len(order)] if order else []
    return found


def test_every_part_of_the_two_packages_has_its_place():
    for package in ("tensorlike", "fx_passes"):
        parts = {module.split(".")[1] for module in FILES if module.startswith(package + ".")}
        assert parts == set(LAYERS[package].split())


def test_imports_follow_the_layers():
    assert [(module, used) for module in FILES for used in IMPORTS[module] if rank(used) > rank(module)] == []


def test_fx_passes_reaches_tensorlike_through_its_public_names_and_one_interface():
    used = {used for module in FILES if module.startswith("fx_passes") for used in IMPORTS[module]}
    assert {module for module in used if re.match(r"tensorlike.*\._", module)} == {"tensorlike._internal"}


def test_each_private_folder_says_what_it_does_and_what_it_imports():
    folders = [file for module, file in FILES.items() if file.name == "__init__.py" and "._" in module]
    paragraphs = {file: ast.get_docstring(ast.parse(file.read_text())) for file in folders}
    assert [file for file, paragraph in paragraphs.items() if "import" not in paragraph] == []


def test_there_is_no_cycle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES)


def test_private_torch_modules_are_used_only_in_the_files_meant_for_them():
    def private_names(file):
        nodes = ast.walk(ast.parse(file.read_text()))
        names = [*imports_of(file), *(ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute))]
        return [name for name in names if re.match(r"torch(\.\w+)*\._[^_]", name)]

    users = {module for module, file in FILES.items() if private_names(file)}
    assert users == {
        "tensorlike._base.torch_private",
        "fx_passes._torch_private.autograd",
        "fx_passes._torch_private.distributions",
        "fx_passes._torch_private.execution",
        "fx_passes._torch_private.graphs",
        "fx_passes._torch_private.shared_module",
        "fx_passes._analysis.sizes.torch_private",
        "fx_passes._lowering.torch_private",
        "fx_passes._lowering.targets.export_flow.torch_private",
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
