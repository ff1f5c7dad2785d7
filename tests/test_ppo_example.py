"""The PPO example learns and ends in onnxruntime, and each bug planted in it is caught at its line."""

import runpy
from pathlib import Path

import pytest
import torch

import fx_passes
import tensorlike as tl

EXAMPLE = Path(__file__).parent.parent / "examples" / "ppo.py"
# What is right, what takes its place, and what the error says.
BUGS = {
    "a target that is not detached": ("next_value.detach()", "next_value", "detached"),
    "[B] minus [B, 1]": ("(batch.obs)).squeeze(1)", "(batch.obs))", "expands both"),
    "a log-probability that is not summed": ("Independent(normal, 1)", "normal", "batch_shape|event_shape"),
    "a mask with no legal action": (">= COSTS[None]", "> COSTS[None]", "a True in each row"),
}


@pytest.fixture(autouse=True)
def _validating(monkeypatch):
    monkeypatch.setattr(
        torch.distributions.Distribution, "_validate_args", True
    )  # torch.compile turns it off


def planted(folder, right, wrong):
    """The names of the example with one slip in it, and the place of that."""
    source = EXAMPLE.read_text()
    assert source.count(right) == 1
    (file := folder / "slipped.py").write_text(source.replace(right, wrong))
    return runpy.run_path(str(file)), f"slipped.py:{source[: source.index(right)].count(chr(10)) + 1} "


def test_it_learns_and_onnxruntime_agrees(capsys):
    runpy.run_path(str(EXAMPLE))["main"](["--rounds", "10"])
    printed = capsys.readouterr().out
    before, after, deployed = (float(line.split()[-1]) for line in printed.splitlines()[:3])
    assert after < before / 2 and deployed == pytest.approx(after, abs=0.02)
    assert "obs: expected finite values; guard at" in printed and "a True in each row" in printed


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught_at_its_line(tmp_path, bug):
    right, wrong, words = BUGS[bug]
    example, place = planted(tmp_path, right, wrong)
    with pytest.raises(tl.GuardError, match=f"(?s)({words}).*{place}"):
        example["train"](example["Agent"](), 1)


def test_a_bug_that_only_later_data_shows_is_caught_by_the_traced_module(tmp_path):
    example, place = planted(tmp_path, *BUGS["a mask with no legal action"][:2])
    obs = example["start"]()
    explore = fx_passes.trace(example["Agent"]().explore, (obs + 1,))
    with pytest.raises(tl.GuardError, match=place):
        explore(obs)


def test_a_nan_is_followed_back_to_its_line(tmp_path):
    example, place = planted(tmp_path, "(self.variance + 1e-6)", "self.variance")
    agent = example["Agent"]()
    with pytest.raises(ValueError, match="Expected parameter logits"):  # far from the cause
        example["train"](agent, 1)
    assert place in str(fx_passes.find_nonfinite(agent.explore, (example["start"](),)))
