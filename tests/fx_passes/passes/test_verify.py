import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fx_passes
import tensorlike as tl
from fx_passes._display.overview import overview
from fx_passes._passes.verify import findings
from tests.fx_passes.passes.support import F32, line_of, model, opaque, stock

LAYERS = {"wide": nn.Linear(4, 8), "narrow": nn.Linear(6, 2), "shrink": nn.Conv2d(3, 8, 5)}


def found(operation, *specs):
    traced = stock(lambda self, x, y: operation(self, x, y), **LAYERS)
    return [(finding.effect, finding.problem) for finding in findings(traced, specs)]


@pytest.mark.parametrize("trace", [torch.fx.symbolic_trace, None])
def test_one_error_has_every_fault_with_its_line(trace, capfd):
    def forward(self, x):
        hidden = self.wide(tl.assert_matches(x, F32))
        tl.assert_shape(hidden, "batch 8", message="eight features")
        return self.narrow(hidden)

    module = model(forward, wide=nn.Linear(4, 8), narrow=nn.Linear(8, 2))
    traced = trace(module) if trace else fx_passes.trace(module, (torch.ones(3, 4),))
    assert fx_passes.verify(traced) is traced
    traced.wide = nn.Linear(4, 7)
    with pytest.raises(tl.GuardError) as caught:
        fx_passes.verify(traced)
    message = str(caught.value)
    assert message.startswith("2 faults\nhidden: expected [batch, 8], got f32[batch, 7]\n  eight features\n")
    assert "narrow(f32[batch, 7]): " in message
    for text in ("assert_shape", "self.narrow"):
        assert f"test_verify.py:{line_of(forward, text)} in " in message
    assert capfd.readouterr().err == ""


def test_without_any_line_it_names_the_function():
    def forward(self, x):
        return self.narrow(x)

    (finding,) = findings(stock(forward, **LAYERS), [F32])
    assert (finding.site.file, finding.site.line) == (__file__, line_of(forward, "def forward"))


@pytest.mark.parametrize(
    ("operation", "specs", "words"),
    [
        (lambda m, x, y: x + y, ["b 4", "b 3"], r"add([b, 4], [b, 3])"),
        (lambda m, x, y: torch.cat([x, y]), ["b 4", "b"], "cat("),
        (lambda m, x, y: x.view(x.shape[0], 7), ["b 8"], "view("),
        (lambda m, x, y: x.sum(2), ["b 8"], "out of range"),
        (lambda m, x, y: x.shape[2], ["b 8"], "out of range"),
        (lambda m, x, y: m.wide(x), ["f64[b 4]"], "one dtype"),
        (lambda m, x, y: m.narrow(m.wide(x)), ["*lead 4"], "narrow(f32[*lead, 8])"),
        (lambda m, x, y: m.shrink(x), ["b 4 h w"], "channels"),
        (lambda m, x, y: (m.wide(x), m.narrow(x)), ["b features"], "narrow([b, 4])"),
        (lambda m, x, y: torch.cat([x, x], -1) @ torch.ones(5, 2), ["b n"], "[b, 2*n]"),
        (lambda m, x, y: tl.assert_same_shape(x, torch.cat([x, x])), ["n"], "got [2*n]"),
        (
            lambda m, x, y: tl.assert_dtype(x.argmax(), "floating"),
            ["n"],
            "expected dtype floating, got i64[]",
        ),
        (lambda m, x, y: tl.assert_device(x.cpu(), "cuda"), ["n"], "expected device cuda, got cpu"),
        (lambda m, x, y: tl.check(x.ndim == 3, "rank {}", x.ndim), ["b n"], "rank 2"),
        (lambda m, x, y: tl.assert_is_tensor_like(x.max(0)), ["n"], "expected a tensor, got ("),
        (lambda m, x, y: tl.assert_broadcastable(x, y), ["b 4", "3"], "got [3]"),
        (lambda m, x, y: tl.assert_shape(x, "n | n 3"), ["b 4"], "expected [n] or [n, 3], got [b, 4]"),
    ],
)
def test_what_must_fail(operation, specs, words):
    ((severity, message),) = found(operation, *specs)
    assert severity == "error"
    assert words in message


@pytest.mark.parametrize(
    ("operation", "specs"),
    [
        (lambda m, x, y: m.wide(x), ["batch features"]),
        (lambda m, x, y: m.wide(x), []),
        (lambda m, x, y: m.narrow(opaque(x)), ["b 4"]),
        (lambda m, x, y: m.wide(m.shrink(x).flatten(2)), ["b 3 h w"]),
        (lambda m, x, y: x + y, ["rows 4", "others 4"]),
        (lambda m, x, y: x.view(-1, 5000), ["b n"]),
        (lambda m, x, y: x.permute(0, 2, 1, 4, 3), ["... 4"]),
        (lambda m, x, y: tl.assert_shape(x[:5], "3"), ["n"]),
        (lambda m, x, y: x.numpy(), ["b 4"]),
        (lambda m, x, y: tl.assert_device(m.wide(x.cuda()), "cuda"), ["b 4"]),
        (lambda m, x, y: F.gumbel_softmax(x), ["i64[0 4]"]),
        (lambda m, x, y: x[y], ["f32[b 4]", "b 4"]),
        (lambda m, x, y: x[:, None] - x, ["n"]),
        (lambda m, x, y: x * y[None], ["n 1", "n"]),
        (lambda m, x, y: x * y, ["b 1", "b 4"]),
        (lambda m, x, y: x.gather(1, y), ["f32[b 4]", "i64[b 1]"]),
        (lambda m, x, y: torch.arange(x.shape[0]).view(-1, 1) < torch.arange(x.shape[0]), ["n"]),
    ],
)
def test_no_false_alarm(operation, specs):
    assert found(operation, *specs) == []


@pytest.mark.parametrize(
    ("operation", "spec", "words"),
    [
        (lambda m, x, y: tl.assert_shape(x.squeeze(), ""), "batch 1", "only if batch is 1"),
        (lambda m, x, y: tl.assert_rank(m.shrink(x).squeeze(), 2), "b 3 h w", "h - 4 is 1"),
        (lambda m, x, y: tl.assert_shape(x.T, "batch 4"), "batch 4", "only if batch == 4"),
        (lambda m, x, y: m.wide(x.T), "batch 4", "only if batch == 4"),
    ],
)
def test_what_works_for_one_size_only_is_a_warning(operation, spec, words):
    ((severity, message),) = found(operation, spec)
    assert severity == "warning"
    assert words in message


@pytest.mark.parametrize("size", ["batch", "32"])
@pytest.mark.parametrize(
    "combine",
    [lambda q, r: (r - q).mean(), F.mse_loss, F.smooth_l1_loss, lambda q, r: torch.where(r > 0, q, 0.0)],
)
def test_a_column_against_a_vector_warns_at_its_line(combine, size):
    def forward(self, state, reward):
        dims = tl.Dims()
        return combine(self.value(dims.check(state, f"{size} 4")), dims.check(reward, size))

    traced = stock(forward, value=nn.Linear(4, 1))
    with pytest.warns(UserWarning, match=rf"broadcasts \[{size}, 1\] against \[{size}\]") as caught:
        fx_passes.verify(traced)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_column_against_a_vector_of_another_guard():
    def forward(self, value, reward):
        return tl.assert_shape(value, "batch 1") - tl.assert_shape(reward, "batch")

    with pytest.warns(UserWarning, match="broadcasts"):
        fx_passes.verify(stock(forward))


def test_an_overview_tells_each_guards_fate_and_changes_nothing():
    def forward(self, x):
        hidden = tl.assert_shape(self.wide(tl.assert_matches(x, F32)), "batch 8")
        return self.narrow(tl.assert_rank(hidden, 3))

    traced = stock(forward, **LAYERS)
    code = traced.code
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = overview(traced)
    assert list(result.status.values()) == ["kept", "proved", "failing", "failing"]
    assert list(result.inferred) == list(traced.graph.nodes)
    assert traced.graph.python_code("self").src == code
