"""Runs `tensorlike fix --write` on copies of torchrl, Stable-Baselines3 and timm, and compares the zoo.

`python tools/trial_fix.py`, in the zoo's environment. The installed libraries are only read. It fails
if an eager result changes, the stock tracer gets a model wrong that it refused, a converted module stops
importing, or a second run finds more to convert.
"""

import importlib
import importlib.metadata
import importlib.util
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import zoo

import fx_passes
from fx_passes._sandbox.differences import flattened

# Each package, with the prefix of its models in the zoo.
LIBRARIES = {"torchrl": "torchrl/", "stable_baselines3": "sb3/", "timm": "timm/"}


def observe(folder: Path, output: Path) -> None:
    """Saves what the libraries in `folder` do. It needs a process of its own."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    sys.path.insert(0, str(folder))
    models = {}
    for library, prefix in LIBRARIES.items():
        assert Path(importlib.import_module(library).__file__).is_relative_to(folder)
        for name, build in zoo.CASES.items():
            if name.startswith(prefix):
                model, inputs = build()
                args, kwargs = inputs()
                results = flattened(model(*args, **kwargs), "result").values()
                tensors = [leaf.detach() for leaf in results if isinstance(leaf, torch.Tensor)]
                assert tensors, name
                models[name] = (
                    tensors,
                    *(zoo.verdict(build, tracer)[0] for tracer in (zoo.stock, fx_passes.trace)),
                )
    changed = (folder / "changed.txt").read_text().split()
    torch.save({"models": models, "importable": [name for name in changed if imports(name)]}, output)


def imports(module: str) -> bool:
    try:
        importlib.import_module(module)
    except ImportError:  # it needs an optional library
        return False
    return True


def observed(folder: Path, changed: list[str]) -> dict[str, Any]:
    (folder / "changed.txt").write_text("\n".join(changed))
    subprocess.run([sys.executable, __file__, folder, folder / "observed.pt"], check=True)
    return torch.load(folder / "observed.pt")


def fix(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    command = [Path(sys.executable).with_name("tensorlike"), "fix", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def changed_modules(before: Path, after: Path) -> list[str]:
    files = [file.relative_to(before) for file in before.rglob("*.py")]
    changed = [file for file in files if (before / file).read_bytes() != (after / file).read_bytes()]
    return [str(file.with_suffix("")).replace(os.sep, ".").removesuffix(".__init__") for file in changed]


def trial(before: Path, after: Path) -> list[str]:
    """Prints the table, and returns what went wrong."""
    faults, counts = [], {}
    for library in LIBRARIES:
        installed = importlib.util.find_spec(library).submodule_search_locations[0]
        for folder in (before, after):
            shutil.copytree(installed, folder / library, ignore=shutil.ignore_patterns("__pycache__"))
        start = time.perf_counter()
        first = fix(after, "--write", library)
        counts[library] = [*re.findall(r"\d+", first.stderr.splitlines()[-1]), time.perf_counter() - start]
        if first.returncode or fix(after, library).returncode:
            faults.append(f"{library}: a file was skipped, or a second run converts more")
    changed = changed_modules(before, after)
    old, new = observed(before, changed), observed(after, changed)
    faults += [f"{name} no longer imports" for name in set(old["importable"]) - set(new["importable"])]
    print(
        "| Library | Files | Checks converted | Left alone | Seconds | Models | Same results | Stock tracer |"
    )
    print("|---" * 8 + "|")
    for library, prefix in LIBRARIES.items():
        names = [name for name in old["models"] if name.startswith(prefix)]
        different = [name for name in names if not equal(old["models"][name][0], new["models"][name][0])]
        was, now = ({name for name in names if each["models"][name][1] == "correct"} for each in (old, new))
        faults += [f"{name} gives another result" for name in different]
        faults += [f"{name} no longer traces" for name in was - now]
        converted, _, files, left, _, seconds = counts[library]
        title = f"{library} {importlib.metadata.version(library)}"
        row = [title, files, converted, left, round(seconds), len(names), len(names) - len(different)]
        print("|", " | ".join(map(str, row)), f"| {len(was)} before, {len(now)} after |")
    print(
        f"Of {len(changed)} changed modules, {len(old['importable'])} imported before, and were tried again."
    )
    for name, (_, stock, ours) in new["models"].items():
        if stock != old["models"][name][1]:
            print(f"{name} under the stock tracer: {old['models'][name][1]} before, {stock} after")
            faults += [f"the stock tracer gets {name} wrong"] if stock == "WRONG" else []
        if ours != old["models"][name][2]:
            faults.append(f"{name} under fx_passes.trace: {old['models'][name][2]} before, {ours} after")
    return faults


def equal(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


if __name__ == "__main__":
    if sys.argv[1:]:
        observe(*map(Path, sys.argv[1:]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit("\n".join(trial(Path(scratch, "before"), Path(scratch, "after"))) or None)
