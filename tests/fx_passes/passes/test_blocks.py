"""The passes and displays on graphs with branches and loops."""

import copy
import io
import random
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fx_passes
import tensorlike as tl
from fx_passes._passes.verify import findings
from tests.fx_passes.passes.support import line_of, model, rejects
from tests.fx_passes.writes import writes_of
from tests.support import saved_and_loaded

X = torch.randn(3, 2, 4)


def trace(function, *example):
    return fx_passes.trace(function, example or (X,), paths="all")


def checks(traced):
    return [guard.description for guard in fx_passes.list_guards(traced) if not guard.assumed]


def result(traced, *specs):
    return str(fx_passes.infer_shapes(traced, specs).graph.output_node().meta["inferred"])


def errors(traced, *specs):
    return [str(each) for each in findings(traced, specs) if each.effect == "error"]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Linear(9, 5)

    def forward(self, x):
        hidden, outputs = tl.assert_shape(x, "t b 4").new_zeros(x.shape[1], 5), []
        for row in x:
            hidden = tl.assert_shape(self.step(torch.cat([row, hidden], -1)).tanh(), "_ 5")
            outputs.append(tl.assert_finite(hidden) * (2 if self.training else 3))
        return tl.assert_shape(torch.stack(outputs), "_ _ 5")


@pytest.fixture(scope="module")
def recurrent():
    return fx_passes.trace(Recurrent(), (X,), also=[(X[:2],)])


def test_shapes_flow_through_a_loop_and_its_list(recurrent):
    assert result(recurrent) == "f32[t, b, 5]"


def test_a_size_that_grows_in_each_round():
    def grow(x):
        seen = x[0]
        for row in x:
            seen = torch.cat([seen, row])
        return seen

    assert result(trace(grow), "f32[t b 4]") == "f32[t*b + b, 4]"


@pytest.mark.parametrize("again", [copy.copy, copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize(
    ("transform", "left"),
    [(fx_passes.optimize, 2), (fx_passes.strip_guards, 0), (fx_passes.reuse_storage, 4)],
)
@torch.no_grad()
def test_a_pass_leaves_its_input_alone_and_follows_the_mode(recurrent, transform, left, again):
    code = [recurrent.train(mode).code for mode in (True, False)]
    changed = again(transform(recurrent))
    for mode, before in zip((True, False), code, strict=True):
        assert recurrent.train(mode).code == before
        assert len([text for text in checks(changed.train(mode)) if "proofs" not in text]) == left
        assert_close(changed(x := torch.randn(5, 1, 4)), recurrent(x))


def test_a_proof_inside_a_loop_expires_with_its_layer():
    net = Recurrent()
    lean = fx_passes.optimize(trace(net))
    net.step = nn.Linear(9, 6)
    rejects(lean, X, match="a proof has expired")


def test_a_guard_on_a_carried_value_must_hold_in_every_round():
    def shrink(x):
        rest = tl.assert_shape(x, "t 2 4")[0]
        for _ in range(x.shape[0]):
            rest = tl.assert_shape(rest, "2 4")[1:]
        return rest

    lean = fx_passes.optimize(traced := trace(shrink, X[:1]))
    assert lean(X[:1]).shape == (1, 4)
    rejects(lean, X)
    (error,) = errors(traced)
    assert "got [1, 4]\n  in the second round of the loop at test_blocks.py" in error


def test_a_write_in_one_round_reaches_the_next():
    def drain(x):
        level = tl.assert_in_range(x.abs() + 2, 0)
        for _ in range(x.shape[0]):
            tl.assert_in_range(level, 0).sub_(1)
        return level

    rejects(fx_passes.optimize(trace(drain)), torch.zeros(5))


def test_what_a_loop_checks_is_not_known_if_it_has_no_rounds():
    def total(x, y):
        for _ in range(tl.assert_shape(x, "t").shape[0]):
            x = x + tl.assert_shape(y, "3").sum()
        return tl.assert_shape(y, "3")

    rejects(fx_passes.optimize(trace(total, torch.ones(2), torch.ones(3))), torch.ones(0), torch.ones(4))


def test_a_guard_leaves_a_side_with_the_condition_of_that_side():
    def pick(x):
        if tl.assert_shape(x, "n m").shape[0] > 2:
            return tl.assert_shape(x.t(), "4 _")
        return tl.assert_shape(x * 2, "_ 5") if x.sum() > 0 else x

    also = [(torch.ones(2, 5),), (torch.zeros(2, 5),)]
    lean = fx_passes.hoist_guards(fx_passes.trace(pick, (torch.ones(3, 4),), also=also))
    assert len(lean.meta["hoist_guards"].hoisted) == 1
    assert [lean(x).shape for x in (torch.ones(3, 4), torch.zeros(2, 3))] == [(4, 3), (2, 3)]
    rejects(lean, torch.ones(3, 3), match=r"x.shape\[1\] == 4")
    rejects(lean, torch.ones(2, 3))


def test_a_condition_proves_a_guard_on_its_own_side_only():
    def rows(x):
        if tl.assert_shape(x, "n").shape[0] == 3:
            x = tl.assert_shape(x + 1, "3")
        return tl.assert_shape(x, "3")

    assert checks(fx_passes.prove_guards(trace(rows, torch.ones(3))))[1:] == ["x: [3]"]


def test_a_counter_that_decides_a_branch_does_not_end_a_proof():
    def forward(self, x):
        self.calls += 1
        x = tl.assert_shape(x, "n 4")
        return tl.assert_shape(x * 2 if self.calls % 2 else x + 1, "_ 4")

    lean = fx_passes.optimize(trace(model(forward, calls=0), torch.zeros(1, 4)))
    assert len(checks(lean)) == 1
    assert [lean(torch.zeros(1, 4)).sum().item() for _ in range(3)] == [0, 4, 0]


def test_verify_names_the_side_that_breaks_a_shared_step():
    def forward(self, x, y):
        hidden = x * 2 if random.random() < 0.5 else y + 1
        return self.head(hidden)

    traced = trace(model(forward, head=nn.Linear(4, 1)), X, X)
    (error,) = errors(traced, "f32[n 4]", "f32[n 5]")
    assert f"where `random.random() < 0.5` is false at test_blocks.py:{line_of(forward, 'random')}" in error
    assert errors(traced, "f32[n 4]", "f32[n 4]") == []


def test_verify_raises_no_alarm_on_a_side_that_is_excluded():
    def forward(self, x):
        single = x.dim() == 1
        logits = self.head(tl.assert_rank(x, 1)[None] if single else tl.assert_rank(x, 2))
        return logits[0] if single else logits

    traced = fx_passes.trace(model(forward, head=nn.Linear(4, 2)), (X[0],), also=[(X[0, 0],)])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [result(fx_passes.verify(traced, [s]), s) for s in ("f32[4]", "f32[n 4]")] == [
            "f32[2]",
            "f32[n, 2]",
        ]


def test_a_small_size_does_not_excuse_a_fault_on_the_side_of_large_ones():
    def wide(x):
        return x @ x if x.shape[0] > 1 else x.squeeze(0)

    (error,) = errors(trace(wide, torch.ones(4, 4)), "f32[3 4]")
    assert "where `x.shape[0] > 1` is true" in error
    assert len(errors(trace(wide, torch.ones(4, 4)), "f32[n n+1]")) == 1


def test_a_loop_that_no_example_entered_is_no_fault_and_hides_none():
    def total(x):
        out = x[0]
        for row in x[1:]:
            out = out + row
        return out @ torch.ones(4, 2)

    traced = trace(total, X[:1])
    assert errors(traced, "f32[t 2 4]") == []
    (error,) = errors(traced, "f32[t 2 5]")
    assert error.startswith("matmul(")
    (error,) = errors(traced, "f32[3 2 4]")
    assert "no example has entered this loop" in error


def test_stripping_takes_an_idle_branch_and_keeps_its_draw():
    def sampled(x):
        if random.random() < 0.5:
            tl.assert_finite(x.exp())
        return x

    stripped = fx_passes.strip_guards(trace(sampled))
    assert "_branch(" not in stripped.code and "_draw(" in stripped.code


def test_storage_is_reused_inside_a_loop_but_never_that_of_another_round():
    def steps(x):
        scale, hidden, outputs = x.sum(0), x[0].exp(), []
        for row in x:
            outputs.append(hidden)
            hidden = (hidden.neg() + scale.cos()).sin() * row
        return torch.stack(outputs), hidden

    assert [name for name, _ in writes_of(trace(steps), X)] == ["add", "sin", "mul"] * 3


def test_summary_and_draw_show_the_blocks(recurrent, tmp_path):
    fx_passes.summary(recurrent, file=(text := io.StringIO()))
    rows = text.getvalue().splitlines()
    assert any("for index in range(t)" in row for row in rows)
    assert any(row.startswith("  match") and "proved" in row for row in rows)
    source = fx_passes.draw(recurrent, tmp_path / "loop.dot").source
    assert 'subgraph "cluster _body' in source and "next round" in source
