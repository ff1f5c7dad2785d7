import ast
import re
import subprocess
import textwrap

import pytest

IMPORTS = "import pytest, torch, numpy, fx_passes\nfrom torch import ones\nfrom agents.model import *\n"
SIZES = "for b, t in ((2, 7), (3, 5), (6, 5), (9, 11)):"


def annotated(project, source, calls, apply=("git", "apply")):
    """The file with the diff applied, after the same tests have passed with its annotations enforced."""
    file = project.write("agents/model.py", source)
    project.write("test_it.py", IMPORTS + "def test():\n" + textwrap.indent(textwrap.dedent(calls), "    "))
    status, output = project.pytest("--tensorlike-annotate=agents")
    assert status == 0, output.decode()
    subprocess.run(apply, input=output, check=True, capture_output=True)
    status, output = project.pytest("--tensorlike=agents", "--tensorlike-annotate=agents", "-W", "error")
    assert status == 0, output.decode()
    assert b"+++" not in output
    return file.read_bytes()


def signatures(source):
    """Each signature, with `T(shape)` for a tensor of floats."""
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    texts = {
        f.name: ast.unparse(f.args) + (f" -> {ast.unparse(f.returns)}" if f.returns else "")
        for f in functions
    }
    spec = r"Annotated\[[\w.]*?(T)ensor, Spec\(.([^'\"]*)., dtype=.floating.\)\]"
    return {name: re.sub(spec, r"\1(\2)", text) for name, text in texts.items()}


# The parameters, the result, the calls, and the signature that is due.
CASES = [
    ("x, y", "x.sum(1) + y[:, 0]", "f(ones(b, t), ones(b, 4))", "x: T(batch n), y: T(batch 4) -> T(batch)"),
    ("x, rate, k=2", "x.sum() * rate", "f(ones(b), 1), f(ones(b), .5)",
     "x: T(batch), rate: float, k=2 -> T()"),
    ("x, mask=None", "x", "f(ones(b, t)), f(ones(2, 7), ones(7))",
     "x: T(batch n), mask: T(n) | None=None -> T(batch n)"),
    ("x", "x.sum(-1)", "f(ones(4)), f(ones(b, 4)), f(ones(b, t, 4))", "x: T(*batch 4) -> T(*batch)"),
    ("x", "x.sum()", "f(ones(4)), f(ones(b, 4))", "x: T(4 | batch 4) -> T()"),
    ("x, y", "torch.cat([x, y])", "f(ones(b), ones(t))", "x: T(batch), y: T(n) -> T(batch+n)"),
    ("x", "(x[1:], x.flatten(), 0)", "f(ones(b, t))",
     "x: T(batch n) -> tuple[T(batch-1 n), T(batch*n), int]"),
    ("x, y", "x * y", "f(ones(b, t), ones(b, 1)), f(ones(b, t), ones(b, t))",
     "x: T(batch n), y: T(batch #n) -> T(batch n)"),
    ("count", "torch.ones(count, 1)", "f(b)", "count: int -> T({count} 1)"),
    ("parts", "parts['a']", "f({'a': ones(b, 2), 'b': ones(b, 3)})",
     "parts: dict[str, T(batch _)] -> T(batch 2)"),
    ("*xs, by", "xs[0]", "f(ones(b), ones(b), by=len)", "*xs: T(batch), by -> T(batch)"),
    ("x: Optional[Tensor], y: 'list[torch.Tensor]'", "0", "f(None, []), f(ones(b), [ones(b)])",
     "x: Optional[T(batch)], y: 'list[T(batch)]'"),
    ("x: Tensor, y: Tensor", "0", "f(1.0, ones(b)), f(ones(b), ones(b))", "x: Tensor, y: T(batch)"),
    ("x", "x @ torch.ones(4)", "f(ones(b, 4)); pytest.raises(Exception, f, ones(b, 5))",
     "x: T(batch 4) -> T(batch)"),
    ("x, by=1.0", "x * by", "f(ones(b), ones(b))", "x: T(batch), by: T(batch) | float=1.0 -> T(batch)"),
    ("x, y", "0", "f(ones(9), ones(9, 4))", "x: T(batch), y: T(batch 4)"),
    ("x, y", "0", "f(ones(13), ones(13, 4))", "x: T(13), y: T(13 4)"),
    ("\n    x, y,\n", "0", "f(ones(b), ones(t))", "x: T(batch), y: T(n)"),
    ("x,  # why\n    y", "0", "f(ones(b), ones(t))", "x: T(batch), y: T(n)"),
    ("x: Row, y", "0", "f(ones(b), ones(t))", "x: Row, y"),
    ("x, keep", "x[keep > 0]", "f(ones(b, 4), ones(b))", "x: T(batch 4), keep: T(batch) -> T(_ 4)"),
    ("x", "(yield x)", "next(f(ones(b)))", "x: T(batch)"),
    ("x, y", "0", "f(numpy.zeros(b, bool), ones(b).long())",
     "x: Annotated[ndarray, Spec('batch', dtype='bool')], "
     "y: Annotated[Tensor, Spec('batch', dtype='int64')]"),
]  # fmt: skip


def test_sizes_that_moved_together_get_one_name(project):
    source = "from typing import Optional\nimport torch\nfrom torch import Tensor\n"
    source += "from jaxtyping import Float\nRow = Float[Tensor, 'batch']\n"
    source += "".join(f"def f{i}({case[0]}):\n    return {case[1]}\n" for i, case in enumerate(CASES))
    calls = "".join(f"{SIZES}\n    f = f{i}; {case[2]}\n" for i, case in enumerate(CASES))
    assert list(signatures(annotated(project, source, calls)).values()) == [case[3] for case in CASES]


def test_a_module_names_its_widths_and_still_traces(project):
    source = """
        from torch import nn

        class Policy(nn.Module):
            def __init__(self, obs_dim, n_actions, layers=2):
                super().__init__()
                self.n_actions, self.body = n_actions, nn.Linear(obs_dim, n_actions)

            def forward(self, obs):
                return self.body(obs)
    """
    calls = """
        policy, obs = Policy(4, 2), ones(8, 4)
        policy(obs)
        for form in (torch.fx.symbolic_trace(policy), fx_passes.trace(policy, (obs,))):
            form(ones(3, 4))
    """
    result = annotated(project, source, calls)
    assert b"2 passed" in project.pytest("--tensorlike-check=agents")[1]
    assert signatures(result) == {
        "__init__": "self, obs_dim: int, n_actions: int, layers=2",
        "forward": "self, obs: T(batch obs_dim) -> T(batch {self.n_actions})",
    }


def test_a_model_with_a_small_config_passes_the_check_at_its_defaults(project):
    source = """
        import dataclasses

        @dataclasses.dataclass
        class Config:
            width: int = 30
            heads: int = 3

        class Heads:
            def __init__(self, config):
                self.count = config.heads

            def split(self, x):
                def parts(y):
                    return y.unflatten(-1, (self.count, -1))
                return parts(x)
    """
    result = annotated(project, source, f"{SIZES} Heads(Config(8, 2)).split(ones(b, 8))")
    assert signatures(result) == {
        "__init__": "self, config: Config",
        "split": "self, x: T(batch width) -> T(batch heads _)",
        "parts": "y",
    }
    assert b"2 passed in" in project.pytest("--tensorlike-check=agents")[1]


def test_watching_changes_nothing_that_a_function_can_tell(project):
    source = '''
        import torch

        def names(x):
            """Its text."""
            return sorted(locals())

        def early(x):
            try:
                if x.ndim:
                    return
            finally:
                x.add_(1)

        def double(x: torch.Tensor):
            return x * 2
    '''
    project.write("agents/model.py", source)
    project.write("test_it.py", IMPORTS + textwrap.dedent("""
        def test():
            assert (names(ones(1)), names.__doc__) == (["x"], "Its text.")
            assert early(ones(1)) is early(ones(())) is None
            assert torch.compile(double, backend="eager", fullgraph=True)(ones(1)) == 2
            assert torch.jit.script(double)(ones(1)) == 2
    """))  # fmt: skip
    status, output = project.pytest("--tensorlike-annotate=agents", "--tensorlike-diff=shapes.diff")
    assert status == 0, output.decode()
    assert b"Seen with one shape only" in output
    assert b"+++" not in output
    assert b"+++ b/agents/model.py" in (project.folder / "shapes.diff").read_bytes()


BEFORE = '''\
# coding: {coding}
"""Café."""
from __future__ import annotations

import torch
Spec = "é"

def scale(é, x,f=lambda a, b: a, *, by=2.0):  # déjà
\treturn é * x'''
AFTER = '''\
# coding: {coding}
"""Café."""
from __future__ import annotations

from typing import Annotated
import torch
from tensorlike import Spec as Spec_
Spec = "é"

def scale(
\té: Annotated[torch.Tensor, Spec_("batch", dtype="floating")],
\tx: int,
\tf=lambda a, b: a,
\t*,
\tby=2.0,
) -> Annotated[torch.Tensor, Spec_("batch", dtype="floating")]:  # déjà
\treturn é * x'''


@pytest.mark.parametrize(
    ("coding", "codec", "newline", "apply"),
    [
        ("latin-1", "latin-1", "\r\n", ("git", "apply")),
        ("utf-8", "utf-8", "\r", ("git", "apply")),
        ("utf-8", "utf-8-sig", "\n", ("patch", "-p1")),
        ("utf-8", "utf-8", "\r\n", ("patch", "-p1", "--binary")),
    ],
)
def test_the_diff_keeps_the_bytes_of_the_file(project, coding, codec, newline, apply):
    before, after = (
        text.format(coding=coding).replace("\n", newline).encode(codec) for text in (BEFORE, AFTER)
    )
    assert annotated(project, before, "scale(ones(2), 1), scale(ones(3), 1)", apply) == after


def test_a_byte_order_mark_stays_first(project):
    result = annotated(project, b"\xef\xbb\xbfdef f(x): return x\n", "f(ones(2))")
    assert result.startswith(b"\xef\xbb\xbffrom typing") and signatures(result) == {"f": "x: T(2) -> T(2)"}


def test_a_file_without_imports_gets_them(project):
    result = annotated(project, '"""Text."""\n\n\n@staticmethod\ndef f(x): return x\n', "f(ones(2))")
    imports = b"from typing import Annotated\nfrom torch import Tensor\nfrom tensorlike import Spec\n"
    assert result.startswith(b'"""Text."""\n\n\n' + imports + b"\n\n@staticmethod\n")
