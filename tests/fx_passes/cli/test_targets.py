"""What `doctor` and `show` take besides a module, and the cures that depend on the whole model."""

import importlib.util
import json
import runpy
import sys

import pytest

AGENT = """\
import time
from typing import Annotated

import torch
from torch import Tensor, nn

import tensorlike as tl


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.LazyLinear(2)

    def values(self, state):
        assert state.dim() == 2
        return self.body(state)

    def best(self, state: Annotated[Tensor, tl.Spec("batch 4")]):
        return self.values(state).amax(1)


class Agent:
    def __init__(self):
        self.critic = Critic()
        self.critic.values(torch.ones(1, 4))

    def act(self, state):
        return self.critic.values(state)


def loss(state):
    return agent.act(state)


def masked(x: Tensor, mask: Tensor):
    assert mask is None or (mask.dim() == 2 and x.dim() == 2)
    return x


def timed(x):
    return x + torch.randn(4) * time.time()


net, agent = Critic(), Agent()
build = lambda: Critic()
method = lambda: net.values
with_example = lambda: (net.values, (), {"state": torch.ones(3, 4)})
"""


@pytest.fixture(autouse=True)
def _agent(write):
    write("agent.py", AGENT)


@pytest.mark.parametrize(
    "target",
    [
        *(
            f"{name} -i f32[3,4]"
            for name in ("net.values", "Critic.values", "build.values", "method", "loss")
        ),
        *(f"{name} -i f32[3,4]" for name in ("agent.act", "Agent.act", "agent.critic.values")),
        "with_example",
        "net.best",
    ],
)
def test_a_method_or_a_function_is_a_model(command, target):
    arguments = [word.replace(",", " ") for word in f"agent.py:{target}".split()]
    status, out, _ = command("doctor", *arguments)
    assert status == 1 and "agent.py:16: stops" in out
    status, out, _ = command("show", *arguments)
    assert status == 0 and ", 2]" in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["agent:net"], "name one of its methods"),
        (["agent:net.valeus"], "did you mean 'values'?"),
        (["agent:net.values"], "give each input's shape"),
        (["agent:net.values", "-i", "3 4", "-i", "3"], "do not fit values(state)"),
    ],
)
def test_misuse_of_a_method_gets_one_line(command, arguments, words):
    status, _, err = command("doctor", *arguments)
    assert status == 2 and words in err


def test_a_quoted_guard_keeps_its_condition(command):
    found = json.loads(command("doctor", "--json", "agent:masked", "-i", "3 4", "-i", "3 4").out)["findings"]
    guards = "if mask is not None: tl.assert_rank(mask, 2), then if mask is not None: tl.assert_rank(x, 2)"
    assert any(guards in finding["cure"] for finding in found)


def test_trace_is_not_the_cure_for_a_line_that_it_refuses(command):
    out = command("doctor", "agent:timed", "-i", "3 4").out
    assert "Or trace with" not in out and "fx_passes.trace refuses this line too" in out


def test_the_package_runs_as_the_command(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tensorlike", "doctor", "nothing"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(importlib.util.find_spec("tensorlike.__main__").origin, run_name="__main__")
    assert "tensorlike doctor: error: a target is" in capsys.readouterr().err
