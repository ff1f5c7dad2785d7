"""The options of `trace` for paths, and what a module with blocks can do."""

import copy
import logging
import random

import pytest
import torch
from torch import nn
from torch.fx.proxy import TraceError
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import trace
from fx_passes.testing import assert_traceable
from tests.fx_passes.tracer.paths import noise, sequences


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.scale = nn.GRUCell(3, 3), 1.0

    def forward(self, x):
        hidden, outputs = x.new_zeros(x.shape[1], 3), []
        for row in x:
            hidden = self.cell(row, hidden) * self.scale
            outputs.append(nn.functional.dropout(hidden, 0.5) if self.training else hidden)
        return torch.stack(outputs)


def clip(x):
    if x.isnan().any():
        raise ValueError("diverged")
    if x.norm() > 1:
        return tl.assert_rank(x, 1) / x.norm()
    return x


def test_a_loop_trains_and_pickles_in_both_modes():
    assert_traceable(Recurrent(), *sequences(4, 1, 7), tracer=trace)


def test_the_graph_does_not_grow_with_the_loop():
    model = Recurrent()
    short, long = (trace(model, example).code for example in sequences(3, 50))
    assert short == long and "def _body" in short


def test_a_copy_has_its_own_state_in_its_blocks():
    model, (x,) = Recurrent().eval(), sequences(5)[0]
    traced = trace(model, sequences(3)[0])
    target, before = copy.deepcopy(traced), model(x)
    model.scale = 2.0
    nn.init.zeros_(model.cell.weight_hh)
    assert_close(target(x), before)
    assert_close(traced(x), model(x))


def test_a_loop_compiles():
    model = Recurrent().eval()
    compiled = torch.compile(trace(model, sequences(3)[0]), backend="eager")
    for (x,) in sequences(2, 5):
        assert_close(compiled(x), model(x))


def test_tracing_leaves_the_functions_their_code():
    before = Recurrent.forward.__code__
    trace(Recurrent(), sequences(3)[0])
    assert Recurrent.forward.__code__ is before


def test_independent_branches_share_their_nodes():
    def steps(x):
        for column in range(10):
            if x[column] > 0:
                x = x - column
        return x

    assert trace(steps, (noise(10),), paths="all").code.count("runtime_branch(") == 10


def test_a_model_without_loops_or_choices_has_the_flat_graph():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    assert trace(model, (noise(2, 3),)).code == trace(model, (noise(2, 3),), paths="flat").code


def test_a_flat_graph_pins_the_length():
    with pytest.warns(UserWarning, match="tracing pins"):
        traced = trace(Recurrent().eval(), sequences(3)[0], paths="flat")
    assert [node.target for node in traced.graph.nodes].count("cell") == 3
    with pytest.raises(tl.GuardError, match=r"expected \[3, "):
        traced(*sequences(4)[0])


def test_a_flat_graph_does_not_branch_on_a_draw():
    with pytest.raises(TraceError, match='Trace without paths="flat"'):
        trace(lambda x: x if random.random() < 0.5 else -x, (noise(3),), paths="flat")


def test_a_loop_that_must_be_unrolled_says_why():
    def named(x):
        rows = {}
        for step in range(len(x)):
            rows[f"step {step}"] = x[step]
        return rows

    with pytest.warns(UserWarning, match=r"must be unrolled \(Python needs the number of a round\)"):
        trace(named, sequences(3)[0])


def test_the_error_for_an_unseen_path_names_also_and_that_works():
    small, large = torch.zeros(2), torch.tensor([3.0, 4.0])
    with pytest.raises(tl.GuardError, match="add its arguments to `also`"):
        trace(clip, (small,))(large)
    assert_close(trace(clip, (small,), also=[(large,)])(large), large / 5)


def test_a_loop_that_no_example_entered_says_so():
    traced = trace(total_of_rows, sequences(0)[0])
    with pytest.raises(tl.GuardError, match="`also`"):
        traced(*sequences(2)[0])


def total_of_rows(x):
    total = 0
    for row in x:
        total = total + row
    return total


def test_a_guard_runs_only_on_its_path():
    traced = trace(clip, (torch.zeros(2),), paths="all")
    assert_close(traced(torch.zeros(2, 2)), torch.zeros(2, 2))
    with pytest.raises(tl.GuardError, match="rank 1"):
        traced(torch.ones(2, 2))


def test_a_side_that_raises_is_listed_and_stays_an_assumption():
    traced = trace(clip, (torch.zeros(2),), paths="all")
    assert list(traced.meta["unexplored"].values()) == ["it raises ValueError: diverged"]
    with pytest.raises(tl.GuardError, match="isnan"):
        traced(torch.tensor([torch.nan]))


def test_all_paths_include_those_without_optional_arguments():
    def affine(x, scale=None, shift=None):
        x = x if scale is None else x * scale
        return x if shift is None else x + shift

    x = noise(3)
    traced = trace(affine, (x, x, x), paths="all")
    for call in ((x,), (x, x), (x, None, x), (x, x, x)):
        assert_close(traced(*call), affine(*call))


@pytest.mark.parametrize(
    "save", [torch.save, lambda x, path: path.write_text(""), lambda x, path: path.mkdir()]
)
def test_a_side_that_no_call_has_taken_leaves_no_mark(save, tmp_path, capsys, caplog):
    class Saving(nn.Module):
        steps = 0

        def forward(self, x):
            self.steps += 1
            if self.steps % 100 == 0:
                print("saving")
                logging.getLogger("agent").error("saving")
                save(x, tmp_path / "checkpoint")
            return x

    model = Saving()
    traced = trace(model, (noise(3),))
    assert not list(tmp_path.iterdir()) and not capsys.readouterr().out and not caplog.records
    assert "acts outside the model" in next(iter(traced.meta["unexplored"].values()))
    model.steps = 99
    with pytest.raises(tl.GuardError):
        traced(noise(3))


def test_a_later_hook_in_a_block_runs_but_may_not_change_what_the_graph_has_read():
    model, (x,), seen = Recurrent().eval(), sequences(4)[0], []
    traced = trace(model, (x,))
    model.cell.register_forward_hook(lambda *_: seen.append(1))
    assert_close(traced(x), model(x))
    assert len(seen) == 8
    model.cell.register_forward_hook(lambda *_: setattr(model, "scale", model.scale * 2))
    with pytest.raises(tl.GuardError, match=r"self\.scale changed during the call of self\.cell"):
        traced(x)


def test_a_builtin_that_is_shadowed_keeps_its_meaning():
    def total(x):
        def sum(rows):  # noqa: A001  # on purpose
            return next(rows)

        for row in x:
            x = x + row
        return sum(part for part in (x, -x))

    (x,) = sequences(5)[0]
    assert_close(trace(total, sequences(3)[0])(x), total(x))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"paths": "every"}, "paths must be one of 'examples', 'all', 'flat'"),
        ({"also": torch.ones(2)}, "also must be a list of examples"),
        ({"also": {"x": torch.ones(2)}}, "also must be a list of examples"),
        ({"also": [torch.ones(2)]}, r"also\[0\] must be a tuple of arguments"),
        ({"also": [(torch.ones(2),), {"y": 1}]}, r"also\[1\]: the example does not fit"),
        ({"also": [(torch.ones(2),)], "paths": "flat"}, "takes no also="),
    ],
)
def test_misuse_is_named(options, words):
    with pytest.raises(tl.SpecError, match=words):
        trace(clip, (torch.zeros(2),), **options)
