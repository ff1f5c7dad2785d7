"""Random guarded models with loops and branches, as source. Each guard holds on the example, if it runs."""

import importlib.util
import itertools
import random

import torch

_HEADER = """\
import random
import torch
import tensorlike as tl

class Program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale, self.calls = torch.nn.Linear(3, 3), 2.0, 0
        self.requires_grad_(False)

    def forward(self, x, y):
        dims = tl.Dims()
        dims.check(x, tl.Spec("t n 3", dtype="f32"))
        dims.check(y, tl.Spec("n m", dtype="f32"))
        a, b, c, rows = y + 1, x.sum(0), y, []
"""
_VALUES = [
    *("{0} + 1", "{0} * self.scale", "{0}.relu()", "{0} + {1}", "{0}.t()", "{0}[1:]", "{0}[:2]", "{0}"),
    *("torch.cat([{0}, {1}])", "torch.cat([{0}, {0}[:1]])", "{0}.sum(0, keepdim=True)", "{0}[None]"),
    *("self.linear({0})", "{0}.double()", "{0}.squeeze()", "({0} - 1).tanh() * {1}", "{0}[{0} > 2]"),
    *("{0}.new_zeros({1}.shape[0], 3)", "{0}.abs().sqrt().neg()", "{0}.view(-1)", "x.sum(0)", "y"),
]
_IN_LOOP = ["{0} + x[{i}]", "x[{i}]", "x[: {i} + 1].sum(1)", "{0} * {i}", "{0}[{i} :]"]
_EFFECTS = ["{0}.neg_()", "{0}.unsqueeze_(0)", "{0}.t_()", "{0} += 1", "{0}[:1] = -1", "self.calls += 1"]
_TESTS = [
    *(
        "{0}.shape[0] > 2",
        "{0}.shape[0] == {1}.shape[0]",
        "x.shape[0] % 2",
        "{0}.sum() > 20",
        "({0} < 0).any()",
    ),
    *("{0}.dim() == 2", "y.shape[1] != 3", "random.random() < 0.5", "self.calls > 1", "x.shape[1] < 2"),
]
_LOOPS = ["for {i} in range(x.shape[0]):", "for {i} in range(1, len(x)):", "for {i}, row in enumerate(x):"]
_GUARDS = [
    *(f'tl.assert_shape({{0}}, "{shape}")' for shape in ("_ 3", "_ _", "4 _", "... 3", "k k", "_", "_ _ _")),
    *(f'dims.check({{0}}, "{shape}")' for shape in ("n m", "n 3", "n _", "m n", "n+t _", "n-1 _")),
    *("tl.assert_same_shape({0}, {1})", "tl.assert_dtype({0}, torch.float32)", "tl.assert_in_range({0}, 0)"),
    *("tl.assert_rank({0}, 2)", "tl.check({0}.shape[0] > 1)", "tl.assert_shape({0}, (y.shape[0], ...))"),
    *("tl.check(({0} >= 0).all())", "tl.assert_shape({0}, (x.shape[1] + x.shape[0], ...))"),
]
_ENDINGS = ["tl.check(len(rows) > 1)", 'dims.check(torch.stack(rows), "t ...")', "c = torch.cat(rows)"]
_ERRORS = (AssertionError, RuntimeError, IndexError, ValueError, TypeError)


def arguments(t=3, n=4, m=3):
    return torch.arange(t * n * 3.0).reshape(t, n, 3) / 8, torch.arange(n * m * 1.0).reshape(n, m)


TRIALS = [*itertools.product((0, 1, 2, 3), (0, 1, 2, 4), (1, 3)), (5, 3, 3), (4, 4, 4), (2, 5, 0)]


def outcome(module, sizes, seed=0):
    """What a call returns and leaves in its inputs, as plain data, or None if it raises."""
    random.seed(seed)
    given = arguments(*sizes)
    try:
        results = module(*given)
    except _ERRORS:
        return None
    return [(each.dtype, each.shape, str(each.tolist())) for each in (*results, *given)]


def _source(lines):
    return _HEADER + "".join(f"        {line}\n" for line in [*lines, "return a, b, c"])


def _statement(rng, index, is_nested):
    first, second = rng.choice("aabc"), rng.choice("abc")
    kinds = [f"{rng.choice('aabc')} = {rng.choice(_VALUES + _IN_LOOP * 2 * bool(index))}"] * 5
    kinds += [rng.choice(_GUARDS)] * 6 + [rng.choice(_EFFECTS), "rows.append({0})"]
    kinds += [rng.choice(_ENDINGS)] * (not is_nested) + ["if {0}.sum() > 60: break"] * bool(index)
    line = rng.choice(kinds).format(first, second, i=index)
    return (
        line.replace("dims.check", "tl.assert_shape").replace("n+t", "n").replace("n-1", "n")
        if index
        else line
    )


def generated(rng, length=12):
    """The source of a program that runs on the example."""
    lines = []

    def runs(more):
        namespace = {}
        exec(_source(lines + more), namespace)
        return outcome(namespace["Program"](), ()) is not None

    def fill(indent, index, count):
        for _ in range(count * 4):
            if count and len(indent) < 8 and rng.random() < 0.3 and len(lines) < length:
                count -= nest(indent, index)
            elif count and runs(more := [indent + _statement(rng, index, bool(indent))]):
                lines.extend(more)
                count -= 1

    def nest(indent, index):
        is_loop, inner = rng.random() < 0.5, indent + "    "
        name = f"i{len(indent)}" if is_loop else index
        tests = _TESTS + [f"{index} == 0", f"{index} % 2"] * 2 * bool(index)
        head = rng.choice(_LOOPS) if is_loop else f"if {rng.choice(tests)}:"
        for line in [head.format(rng.choice("abc"), rng.choice("abc"), i=name), *["else:"] * (not is_loop)]:
            if not runs(more := [indent + line, inner + "pass"]):
                return False
            lines.extend(more)
            fill(inner, name, rng.randint(line != "else:", 4))
        return True

    nest("", "")
    fill("", "", 6)
    return _source(lines)


def loaded(source, path):
    """The class of a program. The tracer reads loops from the file."""
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Program
