"""`tensorlike doctor` and `tensorlike show`, as a user runs them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

MODELS = """\
from typing import Annotated

import torch
from torch import Tensor, nn

import tensorlike as tl

print("loading")


class Messy(nn.Module):
    def forward(self, x: Tensor):
        assert isinstance(x, Tensor)
        if x.dim() != 2:
            raise ValueError(f"got {tuple(x.shape)}")
        total = torch.zeros(x.size(0), 8)
        return total + x + torch.randn(8)


class Misfit(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 16), nn.Linear(32, 1)

    def forward(self, x):
        hidden = self.body(x).relu()
        return self.head(hidden)


class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = nn.Linear(8, 1)

    @tl.checked
    def forward(self, x: Annotated[Tensor, tl.Spec("batch 8")], y: Annotated[Tensor, tl.Spec("batch")]):
        return (self.value(x) - y).mean()


class Unchecked(nn.Module):
    def forward(self, x: Annotated[Tensor, tl.Spec("batch 8")]):
        return x.sum(1)


class Guarded(nn.Module):
    def forward(self, x):
        return tl.assert_shape(x, "rows 4").sum(1)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 5)

    def forward(self, ids, *, weight):
        return self.table(ids) * weight[..., None]


class Keyed(nn.Module):
    def forward(self, batch):
        return batch["state"] * 2


def keyed():
    return Keyed(), ({"state": torch.ones(2, 3)},)


def sized(width):
    return nn.Linear(width, 1)


def broken():
    raise KeyError("no weights")


def quits():
    raise SystemExit(3)


clean = nn.Sequential(nn.LazyLinear(4), nn.BatchNorm1d(4))
linear = nn.Sequential(nn.Linear(8, 4))
number = 3
layers = nn.ModuleList([linear])
"""


@pytest.fixture(autouse=True)
def models(write):
    return write("models.py", MODELS)


def found(command, *arguments):
    status, out, _ = command("doctor", "--json", *arguments)
    findings = json.loads(out)["findings"]
    assert status == int(bool(findings))
    return findings


def test_every_line_comes_in_one_run_with_its_cure(command):
    status, out, _ = command("doctor", "models.py:Messy", "--input", "4 8")
    assert status == 1 and "\x1b" not in out and "loading" not in out
    places = [line.split(": ")[:2] for line in out.splitlines() if line.startswith("models.py")]
    assert places == [
        ["models.py:13", "stops the tracer"],
        ["models.py:14", "stops the tracer"],
        ["models.py:16", "stops the tracer"],
        ["models.py:17", "silently wrong"],
    ]
    assert "    if x.dim() != 2:\n" in out
    assert 'cure: Use tl.check(x.dim() == 2, "got {:tuple}", x.shape, error=ValueError)' in out


def test_the_cures_cure(command, write):
    pytest.importorskip("libcst")
    cured = MODELS.replace("zeros(x.size(0), 8)", "zeros((x.size(0), 8))").replace(
        "randn(8)", "randn(8, device=x.device)"
    )
    command("fix", "--write", write("cured.py", cured))
    assert found(command, "cured.py:Messy", "-i", "4 8") == []


def test_json_is_alone_on_standard_output(command, models):
    first = found(command, "models:Messy", "-i", "4 8")[0]
    assert list(first) == ["effect", "kind", "file", "line", "function", "source", "problem", "cure"]
    assert (first["effect"], first["file"], first["line"]) == ("stops", str(models), 13)
    assert first["source"] == "assert isinstance(x, Tensor)"


def test_verify_runs_on_inputs_from_annotations(command):
    (warning,) = found(command, "models:Loss")
    assert (warning["effect"], warning["source"]) == ("warning", "return (self.value(x) - y).mean()")
    assert "[batch, 1] against [batch]" in warning["problem"]


def test_a_shape_bug_is_a_finding_and_not_a_wrong_input(command):
    (error,) = found(command, "models:Misfit", "-i", "4 8")
    assert (error["effect"], error["source"]) == ("error", "return self.head(hidden)")
    status, out, _ = command("show", "models:Misfit", "-i", "4 8")
    assert status == 1 and "failing" in out and "models.py:27" in out


@pytest.mark.parametrize(
    "arguments",
    [
        ("models:clean", "-i", "batch 8"),
        ("models:keyed",),
        ("models:Lookup", "-i", "b 6 int64", "-i", "weight=b 6"),
        ("models:Lookup", "-i", "weight=f32[2 6] low=0", "-i", "ids=long 2 6"),
        ("torch.nn:ReLU", "-i", ""),
    ],
)
def test_a_clean_model(command, arguments):
    assert command("doctor", *arguments)[:2] == (0, "No findings on this example's path.\n")


@pytest.mark.parametrize("target", ["agents/q-net.py:net", "agents/deep/q.py:net", "agents.deep.q:net"])
def test_a_target_finds_its_neighbours(command, write, target):
    write("agents/widths.py", "WIDTH = 8")
    write("agents/q-net.py", "import torch, widths\nnet = torch.nn.Linear(widths.WIDTH, 1)")
    write("agents/deep/__init__.py", "WIDTH = 8")
    write("agents/deep/q.py", "import torch\nfrom . import WIDTH\nnet = torch.nn.Linear(WIDTH, 1)")
    assert command("doctor", target, "-i", "2 8").status == 0


@pytest.mark.parametrize("name", ["doctor", "show"])
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["models.py"], "a target is package.module:name or file.py:name"),
        (["gone.py:net"], "no such file: gone.py"),
        (["gone:net"], "No module named 'gone'"),
        (["models:Mesy"], "did you mean 'Messy'?"),
        (["models:number"], "of type int, not a torch.nn.Module"),
        (["models:layers"], "has no forward to read"),
        (["models:sized"], "'width'"),
        (["models:broken"], "broken() failed: KeyError: 'no weights' (models.py:73)"),
        (["models:quits"], "quits() failed: SystemExit: 3"),
        (["models:Messy"], "'x': no annotation describes it; give each input's shape"),
        (["models:keyed", "-i", "2"], "takes no --input"),
        (["models:linear", "-i", "4,8"], "spaces, not commas"),
        (["models:linear", "-i", "4 8 float"], "ambiguous"),
        (["models:linear", "-i", "4 8 f32 f64"], "one dtype"),
        (["models:linear", "-i", "4 8", "-i", "4"], "too many positional arguments"),
        (["models:linear", "-i", "input=4 8", "-i", "input=4 8"], "gives input twice"),
        (["models:linear", "-i", "4 7"], "fails on input=f32[4 7]: RuntimeError"),
        (["models:linear", "-i", "4 8 float64"], "fails on input=f64[4 8]"),
        (["models:Guarded", "-i", "4"], "expected [rows, 4], got f32[4]"),
    ],
)
def test_misuse_gets_one_line(command, name, arguments, words):
    status, out, err = command(name, *arguments)
    (line,) = err.removeprefix("loading\n").splitlines()
    assert (status, out) == (2, "")
    assert line.startswith(f"tensorlike {name}: error: ") and words in line


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        (("models:linear", "-i", "n 8"), "f32[n, 4]"),
        (("models:Loss",), "f32[batch, 1]"),
        (("models:Unchecked",), "[batch]"),
        (("models:Guarded",), "[rows]"),
    ],
)
def test_show_prints_shapes(command, arguments, shape):
    status, out, _ = command("show", *arguments)
    assert status == 0 and shape in out


def test_show_writes_a_picture_or_nothing(command, tmp_path):
    assert command("show", "models:Guarded", "-o", "graph.dot")[:2] == (0, "")
    assert (tmp_path / "graph.dot").read_text("utf-8").startswith("digraph")
    for path, words in [("graph.txt", "must end in"), ("gone/graph.dot", "cannot write gone/graph.dot")]:
        status, _, err = command("show", "models:Guarded", "-o", path)
        assert status == 2 and words in err and not (tmp_path / path).exists()


@pytest.mark.parametrize("arguments", [[], ["doctor"], ["fix"], ["show"]])
def test_help_and_missing_arguments(command, arguments):
    status, out, _ = command(*arguments, "--help")
    assert status == 0 and "exit status" in out
    assert command(*arguments).status == 2


def test_the_installed_command_paints_a_terminal(models):
    pty = pytest.importorskip("pty")
    reader, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    program = [Path(sys.executable).with_name("tensorlike"), "doctor", f"{models}:Messy", "-i", "4 8"]
    with open(reader, "rb", buffering=0) as screen, open(terminal, "wb"):
        assert subprocess.run(program, stdout=terminal, env=environment).returncode == 1
        assert b"\x1b[31mstops the tracer:\x1b[0m" in screen.read(4096)
