"""Random programs: on any input and in either mode, the graph gives eager's result or raises GuardError."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

from fx_passes import trace
from tensorlike import GuardError
from tests.fx_passes.tracer.support import Net

# Each program has three tensors of the shape [batch, length, 6], which may be one object, and an integer n.
NUMBERS = [
    "len({a})",
    "{a}.shape[1]",
    "{a}.size(-2) * 2 - n",
    "int({a}.shape[0] / 2)",
    "max(n, {a}.shape[1])",
    "math.ceil(math.sqrt({a}.numel()))",
    "{a}.shape[:-1].numel() % 4",
    "int(({a} > 0).sum()) % 3",
]
TENSORS = [
    "{a}",
    "{a}[...]",
    "{a}.float()",
    "{a}.detach()",
    "{a} * {b} - n",
    "self.fc({a}).tanh()",
    "{a}.flip(0) / (abs(n) + 1)",
    "{a}.reshape(-1, 6).roll(n, 0).view(*{b}.shape)",
    "{a} + torch.arange({b}.size(1), dtype={b}.dtype)[:, None]",
    "torch.randn(len({a}), {b}.shape[1], 6)",
    "torch.nn.functional.dropout({a}, 0.5, self.training)",
    "{a} + self.total",
]
UPDATES = [
    "{a} += 1",
    "{a}.mul_(0.5)",
    "{a}[:, : abs(n)] = 2",
    "{a}[-1].sub_({b}[0].clone())",
    "self.total += 1",
    "self.total = {a}.detach().mean((0, 1))",
    "torch.rand(abs(n))",
]
CONDITIONS = [
    "self.training",
    "n > 3",
    "len({a}) % 2",
    "{a}.shape[0] == {b}.shape[1]",
    "{a}.sum() > 0",
    "{a} is {b}",
]
BLOCKS = ["with torch.no_grad():", "for _ in range(abs(n) % 3):", *(f"if {test}:" for test in CONDITIONS)]


def lines_from(forms):
    names = st.sampled_from("xyz")
    return st.builds(
        lambda form, a, b, c: [form.format(a=a, b=b, c=c)], st.sampled_from(forms), names, names, names
    )


def block(heads, body):
    return heads + ["    " + line for lines in body for line in lines]


SIMPLE = lines_from([*(f"n = {n}" for n in NUMBERS), *(f"{{c}} = {t}" for t in TENSORS), *UPDATES])
STATEMENTS = st.one_of(
    SIMPLE, SIMPLE, st.builds(block, lines_from(BLOCKS), st.lists(SIMPLE, min_size=1, max_size=3))
)


def model_of(statements):
    lines = block(["def body(self, x):"], [["y, z, n = x * 2, x + 1, 2"], *statements, ["return x, y, z, n"]])
    namespace = {"torch": torch, "math": math}
    note("\n".join(lines))
    exec("\n".join(lines), namespace)
    return Net(namespace["body"])


def observed(module, x):
    torch.manual_seed(1)
    x = x.clone()
    result = module(x)
    return result, x, module.total, [value.requires_grad for value in result[:3]]


@pytest.mark.filterwarnings("ignore:tracing pins")
@settings(max_examples=120, phases=[Phase.generate])  # shrinking takes minutes
@given(st.lists(STATEMENTS, min_size=3, max_size=9), st.booleans())
def test_a_graph_is_never_silently_wrong(statements, training):
    torch.manual_seed(0)
    model, example = model_of(statements).train(training), torch.randn(4, 5, 6)
    torch.manual_seed(1)
    traced = pickle.loads(pickle.dumps(trace(model, (example,))))
    traced.graph.eliminate_dead_code()
    traced.recompile()
    inputs = [example, torch.randn(4, 5, 6), torch.randn(6, 5, 6), torch.randn(3, 3, 6), torch.randn(1, 8, 6)]
    for mode in (training, not training):
        for x in inputs:
            ours, theirs = traced.train(mode), copy.deepcopy(model).train(mode)
            ours.total = theirs.total.clone()
            try:
                result = observed(ours, x)
            except GuardError:
                assert x is not example
            else:
                torch.testing.assert_close(result, observed(theirs, x), equal_nan=True)
