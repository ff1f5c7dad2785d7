"""What `fix` writes for each kind of check, and what it leaves alone."""

import textwrap
from pathlib import Path

import pytest

pytest.importorskip("libcst")

from fx_passes._fix.convert import convert
from fx_passes._fix.find_checks import guards_for

HEADER = "import numpy as np\nimport torch\nfrom torch import Tensor, nn\n"


def fixed(source):
    """The source after the header, once converted; a second run must change nothing."""
    result = convert((HEADER + textwrap.dedent(source)).encode())
    assert convert(result.source)[:2] == (result.source, 0)
    return result.source.decode().partition("import Tensor, nn\n")[2], result.left_alone


def function(body, parameters="x: Tensor, y: Tensor, n: int"):
    return f"def f({parameters}):\n" + textwrap.indent(body, "    ") + "\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("assert isinstance(x, torch.Tensor)", "tl.assert_is_tensor_like(x)"),
        ("assert x.dim() == 2, 'flat'", "tl.assert_rank(x, 2, message='flat')"),
        ("assert 2 == len(x.size())", "tl.assert_rank(x, 2)"),
        ("assert x.ndim in [1, 2]", "tl.assert_rank(x, (1, 2))"),
        ("assert len(x.shape) == 3 or 2 == x.dim(), 'no'", "tl.assert_rank(x, (3, 2), message='no')"),
        ("if x.ndim != 1 and x.ndim != 2: raise KeyError", "tl.assert_rank(x, (1, 2), error=KeyError)"),
        ("assert x.ndim == 1 or x.ndim > 2", "tl.check((x.ndim == 1) | (x.ndim > 2))"),
        ("assert x.size(0) > n, 'no'", "tl.check(x.size(0) > n, message='no')"),
        ("assert x.shape == (y.size(0), 4)", "tl.assert_shape(x, (y.size(0), 4))"),
        ("assert list(x.shape) == [3, 4]", "tl.assert_shape(x, (3, 4))"),
        ("assert x.shape == torch.Size([3])", "tl.assert_shape(x, (3,))"),
        ("assert x.shape == y.size() == x.shape", "tl.assert_same_shape(x, y, x)"),
        ("assert x.shape == (n, 4)", "tl.check(x.shape == (n, 4))"),
        ("assert x.shape == [3, 4]", "tl.check(x.shape == [3, 4])"),
        ("assert x.shape == (-1, 4)", "tl.check(x.shape == (-1, 4))"),
        ("assert x.shape == (*y.shape[:-1], 1)", "tl.check(x.shape == y.shape[:-1] + (1,))"),
        ("assert len(x) == len(y)", "tl.check(x.shape[0] == y.shape[0])"),
        ("assert x.dtype is torch.bool", "tl.check(x.dtype == torch.bool)"),
        ("assert x.device == y.device", "tl.check(x.device == y.device)"),
        (
            "assert torch.is_tensor(x) and x.dtype == torch.int64 and x.device.type == 'cpu'",
            "tl.assert_is_tensor_like(x)\ntl.assert_dtype(x, torch.int64)\ntl.assert_device(x, 'cpu')",
        ),
        (
            "if x.ndim != 2:\n    raise ValueError('no')",
            "tl.assert_rank(x, 2, message='no', error=ValueError)",
        ),
        ("if x.ndim < 2: raise KeyError", "tl.check(x.ndim >= 2, error=KeyError)"),
        ("if x.size(1) % n:\n    raise AssertionError()", "tl.check(x.size(1) % n == 0)"),
        ("assert x.ndim == 1 or x.shape == y.shape[1:] ", None),
        ("assert x.ndim == 1 or x.shape == ()", "tl.check((x.ndim == 1) | (x.shape == ()))"),
        ("if x.ndim != 1 and n:\n    raise KeyError", "tl.check((x.ndim == 1) | (not n), error=KeyError)"),
        ("assert n > 0 and x.ndim == 2, 'no'", "assert n > 0, 'no'\ntl.assert_rank(x, 2, message='no')"),
        ("assert y is None or y.ndim == 2", "if y is not None:\n    tl.assert_rank(y, 2)"),
        ("b, t = x.shape\nassert t <= n", "b, t = x.shape\ntl.check(t <= n)"),
        (
            "assert x.ndim == 2, f'{{x}} is {x.shape!r:>9}'",
            "tl.check(x.ndim == 2, '{{x}} is {!r:>9}', x.shape)",
        ),
        ("assert x.ndim == 2, f'{tuple(x.shape)}'", "tl.check(x.ndim == 2, '{:tuple}', x.shape)"),
        (
            "assert x.ndim == 2, f'{y.shape} {type(y)}'",
            "tl.check(x.ndim == 2, '{0.shape} {0.__class__}', y)",
        ),
        ("assert x.ndim == 2, 'got %d%%' % x.ndim", "tl.check(x.ndim == 2, 'got {}%', x.ndim)"),
        ("assert x.ndim == 2, '{k} {0}'.format(n, k=x.ndim)", "tl.check(x.ndim == 2, '{} {}', x.ndim, n)"),
        ("assert x.ndim == 2, 'got ' + str(x.shape)", "tl.check(x.ndim == 2, 'got {}', x.shape)"),
        (
            "if x.ndim > 2:\n    text = f'got {x.ndim}'\n    raise ValueError(text)",
            "tl.check(x.ndim <= 2, 'got {}', x.ndim, error=ValueError)",
        ),
        (
            "if n:\n    pass\nelif x.ndim != 2:\n    raise ValueError",
            "if n:\n    pass\nelse:\n    tl.assert_rank(x, 2, error=ValueError)",
        ),
        ("n += 1; assert x.ndim == 2; n += 1", "n += 1; tl.assert_rank(x, 2); n += 1"),
        ("if n: assert x.ndim == 2", "if n: tl.assert_rank(x, 2)"),
        (
            "if not isinstance(x, Tensor):\n    raise TypeError(repr(x)) from None",
            "if not tl.is_tensor_like(x):\n    raise TypeError(repr(x)) from None",
        ),
    ],
)
def test_conversion(before, after):
    assert fixed(function(before))[0] == function(before if after is None else after)


@pytest.mark.parametrize(
    ("parameters", "after"),
    [
        ("x", "tl.assert_is_tensor_like(x)"),
        ("x: object", "x = tl.assert_is_tensor_like(x)"),
        ("x: 'Tensor | None'", "x = tl.assert_is_tensor_like(x)"),
        ("x, n: int", "assert tl.is_tensor_like(x)"),
        ("x: nn.Parameter | None", "assert isinstance(x, Tensor)"),
    ],
)
def test_a_type_check_takes_the_form_that_narrows_alike(parameters, after):
    assert fixed(function("assert isinstance(x, Tensor)", parameters))[0] == function(after, parameters)


@pytest.mark.parametrize(
    "source",
    [
        function("assert len(items) == 2", "items"),
        function("assert a.shape == (2, 3)", "a"),
        function("assert a.ndim == 2 and a.size > 0", "a: np.ndarray"),
        function("assert a.ndim == 2", "a: Tensor | np.ndarray"),
        function("assert a.ndim == 2\nreturn torch.from_numpy(a)", "a"),
        function("assert frame.shape[0] > 0\nreturn frame.columns", "frame"),
        function("assert config.dtype == torch.float32\nreturn config.rate", "config"),
        function("x = x.numpy()\nassert x.ndim == 2"),
        function("x = np.asarray(x)\nassert x.shape == (1,)"),
        function("assert x is not None and n > 0"),
        function("assert not isinstance(n, Tensor)"),
        function("assert isinstance(x, (Tensor, np.ndarray))"),
        function("assert isinstance(x, Tensor)", "x, isinstance"),
        function("assert isinstance(x, torch.Tensor)", "x, torch"),
        function("assert len(x.shape) == 2", "x: Tensor, len"),
        function("if x.ndim == 1:\n    print(x)\n    raise ValueError"),
        function("assert x.ndim == 2  # tensorlike: keep"),
        "from sympy import Tensor\n" + function("assert x.ndim == 2"),
        "class Space:\n    def f(self):\n        assert self.dim() == 2\n",
    ],
)
def test_what_is_not_surely_a_tensor_check_stays(source):
    assert fixed(source) == (source, [])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (function("assert x.ndim == 2, describe(x)"), "would compute `describe(x)`"),
        (function("assert x.ndim == 0, f'{x.shape[-1]}'"), "would compute `x.shape[-1]`"),
        (function("assert x.ndim == 2, f'{undefined}'"), "would compute `undefined`"),
        (function("if n:\n    k = 1\nassert x.ndim == 2, f'{k}'"), "would compute `k`"),
        (function("k = 1\ndel k\nassert x.ndim == 2, f'{k}'"), "would compute `k`"),
        (function("assert x.ndim == 0 or x.shape[0] == 1"), "order that must stay"),
        ("if DEBUG:\n    k = 1\n" + function("assert x.ndim == 2, f'{k}'"), "would compute `k`"),
        (function("if x.ndim:\n    raise SystemExit(2)"), "not surely an exception class"),
        (function("if x.ndim:\n    raise ValueError(*n)"), "would compute `*n`"),
        (function("assert x.ndim in n"), "written out"),
        (function("assert (k := x.ndim) == y.ndim"), "assigns a name"),
        (function("if x.ndim:\n    raise ValueError('no') from None"), "no cause"),
        (function("if x.ndim:\n    raise OSError(2, 'no')"), "one message"),
        (function("if x.ndim:\n    raise ValueError('no')\nelse:\n    pass"), "else branch"),
        (function("if x.ndim:\n    raise make('no')"), "not surely an exception class"),
        (function("if x.ndim:\n    raise ValueError('no')", "x: Tensor, ValueError"), "not surely"),
        (
            "class ShapeError(Exception): ...\n" + function("if x.ndim:\n    raise ShapeError(x)"),
            "not surely",
        ),
        (function("assert x.ndim == n\nreturn n + 1", "x: Tensor, n: int | None"), "mypy learns"),
        (function("assert x.ndim == 2  # type: ignore"), "suppression"),
        (function("n = 1; assert y is None or y.ndim == 2"), "line of its own"),
        ("@torch.jit.script\n" + function("assert x.ndim == 2"), "TorchScript"),
        (function("assert x.ndim == 2") + "def g(x):\n    f(x)\ng = torch.jit.script(g)\n", "TorchScript"),
    ],
)
def test_a_check_without_an_exact_guard_stays_and_says_why(source, reason):
    result, [(_, given)] = fixed(source)
    assert result == source
    assert reason in given


def test_a_model_without_annotations_gets_guards_that_take_whatever_it_took():
    source = """
        class Critic(nn.Module):
            def __init__(self, width):
                self.width = width
                self.head = nn.Linear(width, 1)
                self.register_buffer("atoms", torch.ones(3))

            def forward(self, batch, action):
                assert action.dim() == 2, f"{type(self).__name__} of {self.width}"
                assert batch.state.shape[-1] == self.width
                q = self.body(batch.state)
                assert q.shape == action.shape[:1]

            def reset(self):
                assert self.atoms.ndim == 1

            def act(self, state, space):
                assert state.ndim == 2
                assert space.shape == (4,)
                return self.head(state)
    """
    assert [line.strip() for line in fixed(source)[0].splitlines() if "tl." in line or "assert" in line] == [
        'tl.check(action.dim() == 2, "{} of {}", type(self).__name__, self.width)',
        "tl.check(batch.state.shape[-1] == self.width)",
        "tl.check(q.shape == action.shape[:1])",
        "tl.check(self.atoms.ndim == 1)",
        "tl.check(state.ndim == 2)",
        "assert space.shape == (4,)",
    ]


def test_comments_survive():
    source = """
        def f(x: Tensor, n):
            n += 1

            # above
            if n > 9 or x.ndim != 2:  # beside
                # inside
                raise ValueError(  # opening
                    "no"  # word
                )  # closing
            # below
            assert x.ndim == 2   # end
            assert isinstance(
                n.item,  # subject
                Tensor,  # class
            ), repr(n)
    """
    expected = """
        def f(x: Tensor, n):
            n += 1

            # above
            # beside
            # inside
            # opening
            # word
            # closing
            if n > 9:
                raise ValueError(
                    "no"
                )
            tl.assert_rank(x, 2, message="no", error=ValueError)
            # below
            tl.assert_rank(x, 2)   # end
            # subject
            assert tl.is_tensor_like(
                n.item,  # class
            ), repr(n)
    """
    assert fixed(source)[0] == textwrap.dedent(expected)


def test_a_long_guard_is_wrapped():
    words = "word " * 20
    body = f'if x.dtype not in (torch.int16, torch.int32, torch.int64, torch.uint8):\n    raise TypeError("{words[:45]}"\n        "{words[45:]}")'  # noqa: E501
    assert fixed(function(body))[0].splitlines()[1:] == [
        "    tl.check(",
        "        (x.dtype == torch.int16)",
        "        | (x.dtype == torch.int32)",
        "        | (x.dtype == torch.int64)",
        "        | (x.dtype == torch.uint8),",
        f'        message="{words[:65]}"',
        f'        "{words[65:]}",',
        "        error=TypeError,",
        "    )",
    ]


@pytest.mark.parametrize(
    ("header", "expected", "library"),
    [
        ("import torch\n", "import tensorlike as tl\nimport torch\n", "tl"),
        (
            '#!/bin/python\n"""Doc."""\nfrom __future__ import annotations\n\n# why\nimport torch\n',
            '#!/bin/python\n"""Doc."""\nfrom __future__ import annotations\n\n'
            "import tensorlike as tl\n# why\nimport torch\n",
            "tl",
        ),
        ("import torch\nimport tensorlike as guards\n", None, "guards"),
        (
            "import os; import torch\ntl = 1\n",
            "import tensorlike\nimport os; import torch\ntl = 1\n",
            "tensorlike",
        ),
    ],
)
def test_the_import(header, expected, library):
    result = convert((header + function("assert x.ndim == 2", "x: torch.Tensor")).encode()).source.decode()
    assert result == (expected or header) + function(f"{library}.assert_rank(x, 2)", "x: torch.Tensor")


def test_torch_stays_optional_where_it_was():
    source = b"def f(x):\n    import torch\n    assert isinstance(x, torch.Tensor)\n"
    result = convert(source)
    assert result.source == source
    assert "does not import torch" in result.left_alone[0][1]


def test_the_type_checkers_judge_what_fix_writes_today():
    """tests/typing has mypy, pyre and pyrefly find nothing in that file."""
    here = Path(__file__).parent
    result = convert((here / "narrowing_checks.py").read_bytes())
    assert result.source == (here.parents[1] / "typing/cases/converted.py").read_bytes()
    assert (result.converted, len(result.left_alone)) == (11, 5)


def test_the_guards_for_one_line_are_those_that_fix_would_write(tmp_path):
    file = tmp_path / "model.py"
    file.write_text(
        "import torch\n"
        "def f(x: torch.Tensor, y):\n"
        "    assert x.dim() == 2\n"
        "    assert y or isinstance(y, torch.Tensor)\n"
        "    assert y\n"
    )
    found = [guards_for(str(file), line) for line in (3, 4, 5)]
    assert found == [["tl.assert_rank(x, 2)"], ["tl.is_tensor_like(y)"], []]
