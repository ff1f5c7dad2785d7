import configparser
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODEL = """
    from typing import Annotated
    from torch import Tensor
    from tensorlike import Spec

    def total(x: Annotated[Tensor, Spec("batch n")]) -> Annotated[Tensor, Spec("batch")]:
        return x.sum(0)
"""
TEST = """
    import torch
    from agents.model import total

    def test_total():
        total(torch.ones(2, 3))
"""


def test_the_plugin_imports_nothing_unless_it_is_asked_for(project):
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    plugin = settings["options.entry_points"]["pytest11"].split()[-1]
    project.write("test_it.py", "import sys\ndef test(): assert not {'torch', 'tensorlike'} & {*sys.modules}")
    command = [sys.executable, "-m", "pytest", "-p", plugin]
    assert subprocess.run(command, env={**os.environ, "PYTHONPATH": str(ROOT)}).returncode == 0


@pytest.mark.parametrize(
    "options", ["--tensorlike=agents", "--tensorlike agents/", "--tensorlike=json.tool,agents"]
)
def test_annotations_are_enforced_from_the_first_conftest_on(project, options):
    project.write("agents/model.py", MODEL)
    project.write("conftest.py", "import agents.model")
    project.write("test_it.py", TEST)
    status, output = project.pytest(*options.split())
    assert status == 1
    assert b"result: expected [batch], got f32[3]" in output
    assert project.pytest()[0] == 0


def test_tests_inside_the_package_keep_the_messages_of_their_asserts(project):
    project.write("agents/test_model.py", MODEL + "\n    def test_sum():\n        assert [1] + [1] == [3]\n")
    assert b"assert [1, 1] == [3]" in project.pytest("--tensorlike=agents")[1]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ("--tensorlike=agnets", "no package 'agnets'"),
        ("--tensorlike-annotate=agents.modle", "no package 'agents.modle'"),
        ("--tensorlike-check=agnets", "no such file, folder or package: agnets"),
        ("--tensorlike=src/agents", "as in an import"),
        ("--tensorlike-diff=shapes.diff", "needs --tensorlike-annotate"),
        ("--tensorlike-annotate=agents --tensorlike-diff=nowhere/shapes.diff", "no place for a file"),
    ],
)
def test_misuse_is_named(project, options, problem):
    project.write("test_it.py", "def test(): pass")
    status, output = project.pytest(*options.split())
    assert status == pytest.ExitCode.USAGE_ERROR
    assert problem.encode() in output


CHECKED = """
    def right(x: Annotated[Tensor, Spec("batch n")]) -> Annotated[Tensor, Spec("batch")]:
        return x.sum(1)

    def opaque(x: Annotated[Tensor, Spec("batch")], simulator):
        return simulator.step(x)
"""


def test_checks_are_collected_as_tests(project):
    project.write("agents/model.py", MODEL + CHECKED)
    project.write("test_it.py", "def test(): pass")
    status, output = project.pytest("--tensorlike-check=agents", "--strict-markers", "-rfs")
    assert status == 1 and b"1 failed, 2 passed, 1 skipped" in output
    assert b"FAILED agents/model.py::tensorlike[agents.model.total]" in output
    assert b"return x.sum(0)" in output and b"simulator" in output
    assert b"1 passed, 3 deselected" in project.pytest("--tensorlike-check=agents", "-k", "right")[1]
    project.write("setup.cfg", "[tensorlike]\nstrict = true\n")
    assert (
        b"2 failed, 1 passed, 1 deselected" in project.pytest("--tensorlike-check=agents", "-mtensorlike")[1]
    )
