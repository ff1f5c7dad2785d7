import copy
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch import fx, nn

import fx_passes
from tensorlike import (
    GuardError,
    SpecError,
    TensorVisitorPlan,
    assert_all_finite,
    assert_same_structure,
    set_level,
)
from tests.support import reloaded


def tree(value=1.0, size=3):
    return {"x": torch.ones(2), "layers": [{"w": torch.full((size,), value)}], "note": "text"}


def compiled(function, _example):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def stock(function, _example):
    return reloaded(fx.symbolic_trace(function))


every_capture = pytest.mark.parametrize("capture", [stock, fx_passes.trace, compiled])


def test_same_structure_ignores_values_dtypes_and_key_order():
    assert_same_structure(tree(), dict(reversed(tree(2).items())))
    assert_same_structure(nn.Linear(2, 3), nn.Linear(2, 3).double())


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (tree(size=4), r"(?s)target\.layers\.0\.w: .*f32\[4\].*online\.layers\.0\.w \(f32\[3\]\)"),
        ({**tree(), "layers": []}, r"target\.layers\.0: missing"),
        ({**tree(), "y": torch.ones(1)}, r"target\.y: unexpected tensor"),
        ({**tree(), "x": None}, r"target\.x: expected a tensor, got None"),
        (None, "target: expected dict, got None"),
    ],
)
def test_a_difference_is_named_by_its_path(target, message):
    online = tree()
    with pytest.raises(KeyError if target is None else GuardError, match=message) as caught:
        assert_same_structure(online, target, message="stale", error=KeyError if target is None else None)
    assert "stale" in str(caught.value) and "test_tree_guards.py" in str(caught.value)


def test_all_finite_names_the_path_and_the_element():
    weights = tree()
    assert assert_all_finite(weights) is weights
    weights["layers"][0]["w"][1] = torch.inf
    with pytest.raises(GuardError, match=r"(?s)weights\.layers\.0\.w: expected finite.*\[1\] = inf"):
        assert_all_finite(weights)


def sparse_gradient(value):
    embedding = nn.Embedding(3, 2, sparse=True)
    (embedding(torch.tensor([0, 0])).sum() * value).backward()
    return [embedding.weight.grad]


def batch_norm(value):
    module = nn.BatchNorm1d(2)
    module.running_var[0] = value
    return module


@pytest.mark.parametrize(
    "make",
    [
        sparse_gradient,
        batch_norm,
        lambda value: {"a": np.array([value]), "b": torch.ones(1).long(), "c": torch.ones(0)},
        lambda value: lazy_stack([TensorDict(x=torch.ones(1)), TensorDict(y=torch.full((2,), value))]),
        lambda value: torch.tensor(complex(0, value)),
    ],
)
def test_all_finite_reaches_every_kind_of_tensor(make):
    assert_all_finite(make(1.0))
    with pytest.raises(GuardError, match="expected finite"):
        assert_all_finite(make(torch.nan))


def test_what_is_no_tree_does_not_pass_for_an_empty_one():
    assert assert_all_finite(None, optional=True) is None
    with pytest.raises(GuardError, match="got None"):
        assert_all_finite(None)
    with pytest.raises(SpecError, match="cannot look inside generator"):
        assert_all_finite(nn.Linear(1, 1).parameters())
    with pytest.raises(SpecError, match="cannot look inside set"):
        assert_same_structure(set(), set())


def test_levels():
    with set_level("metadata"):
        assert_all_finite(tree(torch.nan))
        with pytest.raises(GuardError):
            assert_same_structure(tree(), tree(size=4))
    with set_level("off"):
        assert_same_structure(tree(), [])


@every_capture
def test_the_guards_stay_in_a_graph(capture):
    def forward(a, b):
        assert_same_structure(a, b)
        return assert_all_finite(b)["x"] * 2

    captured = capture(forward, (tree(), tree()))
    assert captured(tree(size=5), tree(size=5)).tolist() == [2, 2]
    with pytest.raises(GuardError, match=r"b\.layers\.0\.w: expected finite"):
        captured(tree(), tree(torch.nan))
    with pytest.raises((GuardError, torch._dynamo.exc.TorchDynamoException), match=r"b\.layers\.0\.w"):
        captured(tree(), tree(size=4))


@every_capture
def test_a_guarded_target_update_inside_forward(capture):
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.online, self.target = nn.Linear(2, 2), nn.Linear(2, 2)

        def forward(self, x):
            assert_same_structure(self.online, self.target)
            plan.map_tensors(
                self.target, assert_all_finite(self.online), lambda old, new, _: old.lerp(new, 0.5)
            )
            return self.target(x)

    agent, plan, x = Agent(), TensorVisitorPlan(nn.Linear(2, 2)), torch.ones(2)
    reference, captured = copy.deepcopy(agent), capture(agent, (x,))
    for _ in range(2):
        torch.testing.assert_close(captured(x), reference(x))
    nn.init.constant_(captured.online.bias, torch.nan)
    with pytest.raises(GuardError, match=r"online\.bias: expected finite"):
        captured(x)
    assert captured.target.bias.isfinite().all()


def test_a_guard_can_be_loaded_while_compiling():
    script = """
import torch, tensorlike as tl
guarded = torch.compile(lambda tree: tl.assert_all_finite(tree)[0] * 2, fullgraph=True, backend="eager")
guarded([torch.tensor(torch.nan)])
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "GuardError: value.0: expected finite" in errors


def test_a_plan_cannot_be_built_from_a_proxy():
    with pytest.raises(SpecError, match="build the plan beforehand"):
        fx.symbolic_trace(lambda batch: TensorVisitorPlan(batch).all_tensors(batch))


def test_the_generic_optimizer_matches_adamw_and_refuses_a_bad_gradient():
    example = runpy.run_path(Path(__file__).parents[3] / "examples/generic_optimizer.py")
    assert example["compare"](20) < 1e-9
    weights = {"a": [torch.ones(2, requires_grad=True)], "b": torch.ones(2, requires_grad=True)}
    plan = TensorVisitorPlan(weights)
    optimizer = example["TreeAdamW"](plan, weights, plan.keys_ending("b"))
    (weights["a"][0] + weights["b"] / 0).sum().backward()
    with pytest.raises(GuardError, match=r"gradients\.b"):
        optimizer.step()
    assert weights["a"][0].tolist() == [1, 1]
