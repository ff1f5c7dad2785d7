"""pyre, mypy and pyrefly must flag exactly the lines that end in `# error`, and nothing in the demo."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILES = [*sorted((ROOT / "tests/typing/cases").glob("*.py")), ROOT / "examples/dqn.py"]
BIN = Path(sys.executable).parent


def run(folder, *command):
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 1, result.stdout + result.stderr  # findings, not a crash
    return result.stdout


def pyre(folder):
    configuration = json.loads((ROOT / ".pyre_configuration").read_text())
    configuration.update(source_directories=["user"], search_path=["library"])
    (folder / ".pyre_configuration").write_text(json.dumps(configuration))
    errors = json.loads(run(folder, "pyre", "--noninteractive", "--output=json", "check"))
    return [(error["path"], error["line"], error["description"]) for error in errors]


def mypy(folder):
    (folder / "mypy.ini").write_text("[mypy]\nstrict = True\nmypy_path = library\nfollow_imports = silent\n")
    errors = map(json.loads, run(folder, "mypy", "--output=json", "user").splitlines())
    return [
        (error["file"], error["line"], error["message"]) for error in errors if error["severity"] == "error"
    ]


def pyrefly(folder):
    (folder / "pyrefly.toml").write_text('project-includes = ["user"]\nsearch-path = ["library"]\n')
    command = ["pyrefly", "check", "--output-format=json", "--python-interpreter-path", sys.executable]
    errors = json.loads(run(folder, *command))["errors"]
    return [(error["path"], error["line"], error["description"]) for error in errors]


@pytest.mark.parametrize("checker", [pyre, mypy, pyrefly])
def test_verdicts(checker, tmp_path):
    for package in ("tensorlike", "fx_passes"):
        shutil.copytree(ROOT / package, tmp_path / "library" / package)
    (tmp_path / "user").mkdir()
    expected = set()
    for file in FILES:
        shutil.copy(file, tmp_path / "user")
        lines = file.read_text().splitlines()
        expected |= {(file.name, number) for number, line in enumerate(lines, 1) if line.endswith("# error")}
    found = {(Path(path).name, line): words for path, line, words in checker(tmp_path)}
    assert {place: words for place, words in found.items() if place not in expected} == {}
    assert expected - found.keys() == set()
