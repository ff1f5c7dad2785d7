"""A program that ran before `fix` runs after it."""

import runpy
import sys

import pytest

pytest.importorskip("libcst")

HEAD = "import torch\nfrom torch import Tensor, nn\n"
CHECK = "def f(x: Tensor):\n    assert x.dim() == 1{}\n    return x\n"
F, CALL = CHECK.format(""), "f(torch.zeros(2))\n"
SHOWS = CHECK.format(', f"{RUN}"')
NET = "class Net(nn.Module):\n    def forward(self, x: Tensor):\n        return f(x)\n"
LAYER = """\
class Layer({}):
    def __init__(self):
        {}
        self.width = 2

    def {}(self, x: Tensor = torch.zeros(2)):
        assert x.dim() == 1, f"{{self.width}}"
"""

# Each has a `main` module, and whether its check is still to be converted.
PROGRAMS = {
    "a star brings tl": (
        True,
        {"common": "import textwrap as tl", "main": f"{HEAD}from common import *\n{F}{CALL}"},
    ),
    "a star replaces our import": (
        True,
        {"common": "tl = 1", "main": f"import tensorlike as tl\n{HEAD}from common import *\n{F}{CALL}"},
    ),
    "a star exports tl": (
        True,
        {"parts": HEAD + F, "main": "import textwrap as tl\nfrom parts import *\ntl.dedent('')"},
    ),
    "globals are written": (True, {"main": f"{HEAD}globals()['tl'] = 1\n{F}{CALL}"}),
    "a star replaces len": (
        False,
        {
            "common": "len = lambda x: 7",
            "main": f"{HEAD}from common import *\ndef f(x: Tensor):\n    assert len(x) == 7\n{CALL}",
        },
    ),
    "the future is on torch's line": (
        True,
        {"main": f"from __future__ import annotations; import torch\n{HEAD}{F}{CALL}"},
    ),
    "a module is named tensorlike": (False, {"tensorlike": "", "main": HEAD + F + CALL}),
    "a name comes before": (True, {"main": f"{HEAD}RUN = 1\n{SHOWS}{CALL}"}),
    "a name comes before any call": (True, {"main": f"{HEAD}{SHOWS}RUN = 1\n{CALL}"}),
    "a name comes later": (False, {"main": f"{HEAD}{SHOWS}{CALL}RUN = 1"}),
    "a name is only declared": (False, {"main": f"{HEAD}RUN: str\n{SHOWS}{CALL}"}),
    "a name is a comprehension's": (False, {"main": f"{HEAD}[RUN for RUN in 'a']\n{SHOWS}{CALL}"}),
    "a name is deleted": (False, {"main": f"{HEAD}RUN = 1\n{SHOWS}del RUN\n{CALL}"}),
    "a name comes after a cycle": (
        False,
        {
            "other": f"{HEAD}from parts import f\n{CALL}",
            "parts": f"{HEAD}{SHOWS}import other\nRUN = 1",
            "main": "import parts",
        },
    ),
    "a closure's name comes later": (
        False,
        {"main": f'{HEAD}def g():\n def f(x: Tensor):\n  assert x.ndim, f"{{k}}"\n {CALL} k = 1\ng()'},
    ),
    "a block is cut short": (
        False,
        {
            "main": f"{HEAD}import contextlib\nx = torch.zeros(2)\nwith contextlib.suppress(KeyError):\n"
            '    k = {}[0]\nassert x.ndim == 1, f"{k}"'
        },
    ),
    "torch lacks a name": (False, {"main": HEAD + CHECK.format(', f"{torch.flaot}"') + CALL}),
    "an iterator is used up": (
        False,
        {"main": f'{HEAD}x, n = torch.zeros(2), iter([2])\nassert x.size(0) == max(n), f"{{max(n)}}"'},
    ),
    "the error comes later": (
        False,
        {
            "main": f"{HEAD}def f(x: Tensor):\n    if x.ndim != 1:\n        raise BadError('no')\n"
            f"{CALL}class BadError(Exception): ..."
        },
    ),
    "the error is not imported": (
        False,
        {
            "main": f"{HEAD}import xml\ndef f(x: Tensor):\n    if x.ndim != 1:\n"
            f"        raise xml.no.Error('no')\n{CALL}"
        },
    ),
    "a constructor calls early": (
        False,
        {"main": HEAD + LAYER.format("", "self.check()", "check") + "Layer()"},
    ),
    "a base calls early": (
        False,
        {"main": HEAD + LAYER.format("nn.Linear", "super().__init__(1, 1)", "reset_parameters") + "Layer()"},
    ),
    "an heir skips the constructor": (
        False,
        {
            "main": HEAD
            + LAYER.format("", "pass", "check")
            + "class Heir(Layer):\n    def __init__(self): ...\nHeir().check()"
        },
    ),
    "another file scripts it": (
        False,
        {"parts": HEAD + F, "main": f"{HEAD}from parts import f\ntorch.jit.script(f)"},
    ),
    "another file scripts a parent": (
        False,
        {
            "parts": HEAD + F + NET,
            "main": f"{HEAD}import parts\ndef export(model):\n    torch.jit.script(model.eval())\n"
            "export(nn.Sequential(parts.Net()))",
        },
    ),
    "something else is scripted": (True, {"main": f"{HEAD}{F}{NET}torch.jit.script(nn.Tanh())"}),
    "it is traced by jit": (True, {"main": f"{HEAD}{F}torch.jit.trace(f, torch.zeros(2))"}),
    "a handler catches it": (
        True,
        {"main": f"{HEAD}{F}try:\n    f(torch.zeros(()))\nexcept AssertionError as error:\n    print(error)"},
    ),
    "a handler reads it": (
        False,
        {
            "parts": HEAD + CHECK.format(', "flat"'),
            "main": f"{HEAD}from parts import f\ntry:\n    f(torch.zeros(()))\nexcept Exception as error:\n"
            "    if error.args[0] != 'flat':\n        raise",
        },
    ),
    "a tensor has no shape": (
        False,
        {"main": f"{HEAD}{F}f(torch.nested.nested_tensor([torch.ones(())]))"},
    ),
    "the annotation is wrong": (
        False,
        {"main": f"{HEAD}def f(x: Tensor):\n    assert len(x) == 2\nrows = [1, 2]\nf(rows)"},
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("is_converted", "sources"), PROGRAMS.values(), ids=PROGRAMS)
def test_it_still_runs(is_converted, sources, write, command, tmp_path):
    paths = [write(f"{name}.py", text + "\n") for name, text in sources.items()]
    result = command("fix", "--write", ".")
    assert result.status == 0 and f"Converted {int(is_converted)} check" in result.err
    assert command("fix", ".").status == 0
    sys.path.insert(0, str(tmp_path))
    runpy.run_path(str(paths[-1]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Makefile", "train:\n\tpython3 -u -O main.py\n"),
        ("Dockerfile", "ENV PYTHONOPTIMIZE=1\n"),
        ("main.py", "#!/usr/bin/python -O\n" + HEAD + F),
        ("main.py", HEAD + F + "print(__debug__)\n"),
    ],
)
def test_an_assert_stays_where_the_project_switches_asserts_off(name, text, write, command):
    write("main.py", HEAD + F)
    write(name, text)
    status, _, err = command("fix", ".")
    assert status == 0 and "`python -O` skips it" in err
