"""What a release saved opens whole in every later one. Never regenerate these files: add new ones."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fx_passes
from tensorlike import GuardError
from tests.fixtures.agent import Agent, Trainer, good
from tests.fixtures.learner import Actor, Learner

FIXTURES = Path(__file__).parent / "fixtures"
MODELS = {"stock": Trainer, "traced": Trainer, "optimized": Agent, "reused": Agent}


def loaded(name, version=1):
    return torch.load(FIXTURES / f"{name}_v{version}.pt", weights_only=False)


@pytest.mark.parametrize(("name", "model"), MODELS.items())
@torch.no_grad()
def test_a_saved_module_computes_and_rejects_as_its_source_does(name, model):
    module = loaded(name)
    state, limit, *extras = good(5)[: 3 if model is Trainer else 2]
    torch.testing.assert_close(module(state, limit, *extras), model()(state, limit, *extras))
    for bad, error, words in [
        (state[:, :2], GuardError, r"state: expected \[batch, 3\]"),
        (state.double(), GuardError, "state: expected dtype f32"),
        (state / 0, GuardError, "state: expected finite"),
        (state * 6, ValueError, "too large"),
        (-state, GuardError, "no signal"),
        (torch.ones(9, 3), GuardError, "9 rows"),
    ]:
        with pytest.raises(error, match=rf"(?s){words}.*agent\.py:\d+"):
            module(bad, limit, *extras)
    assert {guard.file for guard in fx_passes.list_guards(module)} <= {"agent.py", ""}


@pytest.mark.parametrize("name", ["stock", "traced"])
def test_guards_on_trees_and_storage(name):
    state, limit, extras = good()
    for arguments, words in [
        ((state, limit, {"bonus": -extras["bonus"]}), "bonus: expected values"),
        ((state, limit, {"bonus": extras["bonus"] / 0}), "expected finite"),
        ((state, state[0, 0], extras), "storage"),
    ]:
        with pytest.raises(GuardError, match=words):
            loaded(name)(*arguments)


def test_modes_and_premises():
    torch.testing.assert_close(loaded("traced").eval()(*good()), Trainer().eval()(*good()))
    with torch.autocast("cpu"), pytest.raises(GuardError, match="no autocast"):
        loaded("optimized")(*good()[:2])
    with pytest.raises(GuardError, match="grad"):
        loaded("reused")(*good()[:2])


def test_a_saved_module_reads_and_stores_its_python_state():
    module, model, state = loaded("traced", 2), Learner(), torch.arange(6.0).view(2, 3)
    for temperature in (0.5, 3.0):
        module.config.temperature = model.config.temperature = temperature
        torch.testing.assert_close(module(state), model(state))
    assert (module.steps, module.log, module.frozen.training) == (2, model.log, False)
    module.config.is_greedy = True
    with pytest.raises(GuardError, match="is_greedy is False"):
        module(state)


@pytest.mark.parametrize("name", ["optimized", "stock", "lowered"])
def test_a_saved_result_of_a_pass_computes_and_rejects(name):
    module, state = loaded(name, 2), torch.arange(6.0).view(2, 3)
    torch.testing.assert_close(module(state), Actor()(state))
    with pytest.raises((GuardError, AssertionError), match=r"expected \[batch, 3\]"):
        module(state.T)


@pytest.mark.parametrize("name", ["optimized", "stock"])
def test_a_saved_proof_still_expires(name):
    module = loaded(name, 2)
    module.linear = torch.nn.Linear(3, 7)
    with pytest.raises(GuardError, match="a proof has expired"):
        module(torch.ones(2, 3))


def test_an_exported_program():
    module = torch.export.load(FIXTURES / "exported_v1.pt2").module()
    state, limit, _ = good(5)
    torch.testing.assert_close(module(state, limit), Agent()(state, limit))
    for bad, words in [(state / 0, "expected finite"), (-state, "no signal")]:
        with pytest.raises(GuardError, match=words):
            module(bad, limit)


def test_loading_needs_no_import_beforehand():
    program = "import sys, torch; [torch.load(path, weights_only=False) for path in sys.argv[1:]]"
    assert subprocess.run([sys.executable, "-c", program, *FIXTURES.glob("*.pt")]).returncode == 0
