"""`tensorlike check` as a user runs it: targets, output, comments, settings, and code that misbehaves."""

import json
import os
import select
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[3]
IMPORTS = """\
import os, sys, torch
from typing import Annotated
from torch import Tensor, nn
from tensorlike import Spec
Matrix, Vector = Annotated[Tensor, Spec("b n")], Annotated[Tensor, Spec("b")]
"""
GOOD = "def good(x: Matrix) -> Vector:\n    return x.sum(1)\n"
BAD = "def bad(x: Matrix, flag: bool = False) -> Vector:\n    return x.sum(1, keepdim=flag)\n"
UNSTATED = "def halves(x: Matrix) -> Vector:\n    return x.view(len(x), 2, -1).sum((1, 2))\n"
STUBBORN = """
class Agent(nn.Module):{on_class}
    def __init__(self, env, width: int):
        super().__init__()
        self.layer = nn.Linear(width, env.actions)

    def forward(self, x: Annotated[Tensor, Spec("b width")]) -> Vector:
        return self.layer(x)

def scaled(x: Matrix, y: Matrix, rule: slice) -> Vector:{on_function}
    return (x * y).sum(0)

def make_agent(width: int):
    return Agent(type("Env", (), dict(actions=2)), width)

def scaled_arguments():
    return dict(x=torch.ones(2, 9), rule=slice(2))
"""


@pytest.fixture
def source(write):
    return lambda name, *parts: write(name, IMPORTS + "".join(map(textwrap.dedent, parts)))


@pytest.fixture
def check(command):
    def run(*arguments):
        result = command("check", "--json", *arguments)
        return result.status, json.loads(result.out)

    return run


def test_a_finding_has_its_place_its_call_and_a_cure(source, command, check, tmp_path):
    source("m.py", GOOD, BAD, "print('noise')\n")
    status, out, err = command("check", "m.py")
    assert (status, err) == (1, "Checking 1 file. This imports and runs your code.\n")
    assert out == (
        "m.py:9: error[result]: result: expected [b], got f32[3, 1]\n"
        "    return x.sum(1, keepdim=flag)\n"
        "  call: m.bad with b=3, n=5, flag=True\n"
        "  cure: Correct the code, or the annotation of the result.\n\n"
        "Checked 2 functions: 1 error, 0 warnings, 0 skipped.\n"
    )
    (finding,) = check("m.py")[1]["findings"]
    assert (finding["effect"], finding["kind"], finding["function"]) == ("error", "result", "bad")
    assert (finding["file"], finding["line"]) == (str(tmp_path / "m.py"), 9)
    assert (finding["sizes"], finding["options"]) == ({"b": 3, "n": 5}, {"flag": "True"})


def test_the_formats_for_ci(source, command):
    source("a, b%.py", BAD, "def blind(x: Matrix, rule: slice):\n    return x\n")
    error, notice, _ = command("check", ".", "--format", "github").out.splitlines()
    assert error.startswith("::error file=a%2C b%25.py,line=7,title=tensorlike result::result: expected [b]")
    assert "%0Acure: " in error
    assert notice.startswith("::notice file=a%2C b%25.py,line=8,title=tensorlike skipped::")
    (run,) = json.loads(command("check", ".", "--format", "sarif").out)["runs"]
    assert [(each["ruleId"], each["level"]) for each in run["results"]] == [
        ("result", "error"),
        ("skipped", "note"),
    ]
    place = {"artifactLocation": {"uri": "a%2C%20b%25.py"}, "region": {"startLine": 7}}
    assert run["results"][0]["locations"] == [{"physicalLocation": place}]
    assert {"result", "skipped"} <= {rule["id"] for rule in run["tool"]["driver"]["rules"]}


def test_only_strict_fails_on_a_warning_or_a_skip(source, check):
    source("warned.py", UNSTATED)
    source("skipped.py", "import missing_library\n", GOOD)
    status, report = check(".")
    assert (status, [each["effect"] for each in report["findings"]]) == (0, ["warning"])
    assert report["skipped"][0]["cure"].startswith("Install missing_library")
    assert [check(file, "--strict")[0] for file in ("warned.py", "skipped.py")] == [1, 1]


def test_packages_folders_and_files(source, write, check, monkeypatch, tmp_path):
    write("src/shop/__init__.py", "")
    source("src/shop/kinds.py")
    write("src/shop/parts/model.py", "from ..kinds import Matrix, Vector\n" + BAD)
    write("src/shop/script.py", "import argparse\ndef main(a: argparse.Namespace): ...\nraise SystemExit\n")
    monkeypatch.syspath_prepend(tmp_path / "src")
    for targets in (["shop"], ["shop.parts"], ["shop.parts.model"], ["src", "src/shop/parts/model.py"]):
        report = check(*targets)[1]
        assert [each["called"] for each in report["findings"]] == ["shop.parts.model.bad"]
        assert (report["checked"], report["skipped"]) == (1, [])


def test_a_project_need_not_be_installed_nor_have_init_files(source, write, check):
    write("pyproject.toml", "")
    write("src/acme/nets/__init__.py", "")
    write("src/acme/tools.py", "")
    write("src/acme/nets/scripts/beside.py", "")
    files = {
        "src/acme/nets/absolute.py": "import acme.tools",
        "src/acme/nets/relative.py": "from .. import tools",
        "src/acme/nets/scripts/train.py": "import beside",
        "src/acme/top.py": "if True:\n    from . import tools",
        "tests/uses.py": "import acme.tools",
    }
    for name, statement in {**files, "build/lib/copy.py": ""}.items():
        source(name, statement + "\n", BAD)
    report = check(".")[1]
    assert [each["called"].removesuffix(".bad") for each in report["findings"]] == [
        "acme.nets.absolute", "acme.nets.relative", "train", "acme.top", "uses",
    ]  # fmt: skip
    assert check("acme.nets.relative")[1]["checked"] == 1


def test_what_the_user_wrote_stays_text(source, command):
    source(
        "\x1b[2J.py",
        "def f(x: Matrix):\n    x = f'{{0}} \\x1b {object()} {os.getcwd()}'\n    raise OSError(x)\n",
    )
    text, github, sarif = (
        command("check", ".", "--format", each).out for each in ("text", "github", "sarif")
    )
    assert "\x1b" not in text + github
    assert "OSError: {0} \\x1b <object object> <temporary folder>" in text
    assert "OSError: {{0}} " in json.loads(sarif)["runs"][0]["results"][0]["message"]["text"]


def test_patterns_start_where_they_are_written(source, write, check, monkeypatch):
    write("pyproject.toml", "[tool.tensorlike]\npaths = ['*/*.py']")
    write("setup.cfg", "[flake8]\ntwice = 1\ntwice = 2")
    source("parts/bad.py", BAD)
    source("parts/good.py", GOOD)
    monkeypatch.chdir("parts")
    assert check("--exclude", "bad.py") == (0, {"findings": [], "skipped": [], "checked": 1})


def test_two_files_of_settings_are_one_too_many(source, write, command):
    write("pyproject.toml", "[tool.tensorlike]")
    write("setup.cfg", "[tensorlike]")
    status, _, err = command("check", source("m.py", GOOD))
    assert (status, "both pyproject.toml and setup.cfg" in err) == (2, True)


def test_files_of_one_name_do_not_meet(source, write, check):
    for folder, axis in (("a", 1), ("b", 0)):
        write(f"{folder}/helpers.py", f"AXIS = {axis}\n")
        source(f"{folder}/random.py", "from helpers import AXIS\n", GOOD.replace("(1)", "(AXIS)"))
    assert [Path(each["file"]).parent.name for each in check("a", "b")[1]["findings"]] == ["b"]


def test_what_cannot_be_checked_is_reported(source, write, check):
    write("broken.py", "def f(:\n")
    source("malformed.py", 'def f(x: Annotated[Tensor, Spec("b, n")]):\n    return x\n')
    source("nested.py", 'def outer():\n    def inner(x: Annotated[Tensor, Spec("b")]):\n        return x\n')
    foreign = "from jaxtyping import Float\nclass Lazy:\n    def f(self: 'Float[Lazy, \"n\"]'): return self\n"
    write("other_arrays.py", foreign)
    Path("stray_byte.py").write_bytes((IMPORTS + BAD).encode() + b"# caf\xe9\n")
    status, report = check(".")
    assert "cannot be decoded" in report["skipped"].pop()["reason"]
    assert "Lazy is no array" in report["skipped"].pop()["reason"]
    assert (status, [(each["kind"], each["line"]) for each in report["findings"]]) == (1, [("annotation", 6)])
    assert [each["name"] for each in report["skipped"]] == ["broken", "nested.inner:7"]
    assert "SyntaxError" in report["skipped"][0]["reason"]


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("\n    return x  # tensorlike: ignore[result]", []),
        ("\n    return x  # noqa  # tensorlike: ignore[dtype, result] since it is meant", []),
        ("\n    # tensorlike: ignore\n    return x", []),
        ("\n    return (\n        x\n    )  # tensorlike: ignore[result]", []),
        ("  # tensorlike: ignore[result]\n    return x", []),
        ("  # tensorlike: skip\n    os._exit(1)", []),
        ("\n    return x  # tensorlike: ignore[dtype]", ["result"]),
        ("\n    x = x + 1  # tensorlike: ignore[result]\n    return x", ["result"]),
        ("\n    return x + len('# tensorlike: ignore')", ["result"]),
        ("\n    return x  # tensorlike: ignore[reslt]", ["comment", "result"]),
        ("\n    return x  # tensorlike: ignore(dtype)", ["comment", "result"]),
        ("\n    return x  # tensorlike: skip", ["comment", "result"]),
    ],
)
def test_comments(source, check, body, left):
    source("m.py", f"def f(x: Matrix) -> Vector:{body}\n")
    report = check("m.py")[1]
    assert (sorted(each["kind"] for each in report["findings"]), report["skipped"]) == (left, [])


@pytest.mark.parametrize("place", ["code", "pyproject.toml", "setup.cfg"])
def test_factories_and_examples(source, write, check, place):
    source("m.py", STUBBORN.format(on_class="", on_function=""))
    cures = [each["cure"] for each in check("m.py")[1]["skipped"]]
    assert ["factory[" in cures[0], "example[" in cures[1]] == [True, True]
    if place == "code":
        on_class, on_function = (
            "  # tensorlike: factory[make_agent]",
            "  # tensorlike: example[scaled_arguments]",
        )
        source("m.py", STUBBORN.format(on_class=on_class, on_function=on_function))
    elif place == "setup.cfg":
        write(
            place,
            "[tensorlike]\nfactories =\n  m.Agent = m:make_agent\nexamples = m.scaled = m:scaled_arguments",
        )
    else:
        write(
            place,
            '[tool.tensorlike]\nfactories."m.Agent" = "m:make_agent"\n'
            'examples.m.scaled = "m:scaled_arguments"',
        )
    report = check("m.py")[1]
    assert [(each["called"], each["sizes"]) for each in report["findings"]] == [
        ("m.Agent.forward", {"width": 3, "b": 5}),
        ("m.scaled", {"b": 2, "n": 9}),
    ]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (
            "pyproject.toml",
            '[tool.tensorlike]\npaths = ["lib"]\nexclude = ["lib/old", "new.bad"]\n'
            'ignore = ["precondition"]\nstrict = true',
        ),
        (
            "setup.cfg",
            "\ufeff[tensorlike]\r\npaths = lib\r\nexclude =\r\n  ./lib/old/\r\n  new.b*  # slow\r\n"
            "ignore = precondition\r\nstrict = yes",
        ),
        (
            "setup.cfg",
            "[tensorlike]\npaths = 'lib'\nexclude = [\"lib/old\", 'new.[b]ad']\nignore = precondition",
        ),
    ],
)
def test_settings_are_found_from_a_folder_below(source, write, check, monkeypatch, file, text):
    write(file, text)
    source("lib/old/m.py", BAD)
    monkeypatch.chdir(source("lib/new.py", GOOD, BAD, UNSTATED).parent)
    assert check() == (0, {"findings": [], "skipped": [], "checked": 2})


@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        ("", [], "name a file"),
        ("", ["nowhere"], "no such file, folder or package: nowhere"),
        ("", ["pyproject.toml"], "not a Python file"),
        ("", ["m.py", "--timeout", "0"], "timeout: expected a number above 0"),
        ("", ["m.py", "--ignore", "brodcast"], "did you mean 'broadcast'?"),
        ("", ["m.py", "--config", "pyproject.toml"], "has no section"),
        (
            "[tool.tensorlike]\nexlude = []",
            ["m.py"],
            "pyproject.toml: unknown setting 'exlude'; did you mean",
        ),
        ("[tool.tensorlike]\nruns = 1.5", ["m.py"], "runs: expected a whole number"),
        ("[tool.tensorlike]\nfactories.A = 'make'", ["m.py"], "expected module:function for A"),
        ("[tensorlike]\nruns = 1", ["m.py"], "the table is called [tool.tensorlike]"),
        ("", [""], "no such file, folder or package: ''"),
        ("[tool.tensorlike", ["m.py"], "pyproject.toml: Expected ']'"),
    ],
)
def test_misuse(source, write, command, settings, arguments, cause):
    source("m.py", GOOD)
    write("pyproject.toml", settings)
    status, out, err = command("check", *arguments)
    assert (status, out, cause in err) == (2, "", True), err


def test_a_function_that_misbehaves_costs_only_itself(source, check, tmp_path):
    bodies = {
        "exits": "sys.exit(3)",
        "ends": "os._exit(3)",
        "crashes": "__import__('ctypes').string_at(0)",
        "grows": "torch.ones(2**40)",
        "reads": "input()",
        "forks": "os.fork()",
        "tidies": "os.rmdir(os.getcwd())",
        "writes": "open('log.txt', 'w').close(); print('noise'); return x",
    }
    source("m.py", *(f"def {name}(x: Matrix):\n    {body}\n" for name, body in bodies.items()), BAD)
    source("on_import.py", GOOD, "os._exit(0)\n")
    before = sorted(os.listdir())
    status, report = check(".")
    reasons = {each["name"]: each["reason"] for each in report["skipped"]}
    causes = {
        "m.exits": "SystemExit: 3",
        "m.ends": "exited with status 3",
        "m.crashes": "crashed (Segmentation fault) (m.py:11 in crashes)",
        "m.grows": "allocate",
        "m.reads": "EOFError",
        "on_import": "on import",
    }
    assert {
        name: causes.get(name) if causes.get(name, "?") in reason else reason
        for name, reason in reasons.items()
    } == causes
    assert (status, report["checked"], sorted(os.listdir())) == (1, 4, before)


def test_a_function_that_hangs_is_stopped_with_what_it_started(source, check):
    source("m.py", "def hangs(x: Matrix):\n    os.fork(), __import__('time').sleep(600)\n", BAD)
    reading, writing = os.pipe()
    status, report = check("m.py", "--timeout", "2")
    os.close(writing)
    with open(reading, "rb") as pipe:  # which ends once no process holds it
        assert select.select([pipe], [], [], 60)[0]
    assert (status, report["skipped"][0]["reason"]) == (1, "it timed out after 2 s (m.py:7 in hangs)")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_the_memory_is_limited(source, check):
    source("m.py", "def grows(x: Matrix):\n    return bytes(2**30)\n")
    assert "MemoryError" in check("m.py", "--memory", "0.5")[1]["skipped"][0]["reason"]


def test_runs_are_bounded_and_repeatable(source, check, tmp_path):
    flags = ", ".join(f"flag{index}: bool = False" for index in range(30))
    file = f"open({str(tmp_path / 'log')!r}, 'a')"
    log = f"print(x.sum(), torch.rand(1), __import__('random').random(), file={file})"
    source("m.py", f"def f(x: Matrix, {flags}):\n    {log}\n")
    assert check("m.py", "--runs", "40") == check("m.py", "--runs", "40")
    lines = (tmp_path / "log").read_text().splitlines()
    assert (len(lines), lines[:40]) == (80, lines[40:])


def test_progress_shows_on_a_terminal(source, command, monkeypatch):
    source("m.py", GOOD)
    assert "m.good" not in command("check", "m.py").err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "[1/1] m.good" in command("check", "m.py").err


def test_the_pre_commit_hook_runs_the_command(source, command):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    program, *arguments = hook["entry"].split()
    assert (program, command(*arguments, source("m.py", BAD)).status) == ("tensorlike", 1)
