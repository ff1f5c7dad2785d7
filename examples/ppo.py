"""Trains a guarded PPO agent through its traced modules, and runs its actor in onnxruntime.

A rover has to reach the origin. It picks a direction and a gear, and a gear is legal only if the battery can
pay for it. Each guard here stands where a slip would raise nothing and only make the agent learn badly.
"""

import argparse
import pathlib
import tempfile
from collections.abc import Callable
from typing import Annotated, NamedTuple

import onnxruntime
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Independent, Normal

import fx_passes
import tensorlike as tl
from tensorlike import Spec

ROVERS, HORIZON, EPOCHS = 128, 12, 8
DISCOUNT, CLIP, LEARNING_RATE, ENTROPY = 0.9, 0.2, 3e-3, 0.02
COSTS, SPEEDS = torch.tensor([0.0, 1.0, 2.0]), torch.tensor([0.05, 0.2, 0.5])  # of each gear

# Position (two numbers), battery, and the slope of the ground, which is flat here.
Observations = Annotated[Tensor, Spec("batch 4", dtype=torch.float32, finite=True)]
Policy = Callable[[Tensor], tuple[Tensor, ...]]  # it gives the gears and the directions first


def start() -> Tensor:
    return torch.cat([torch.randn(ROVERS, 2), torch.randint(9, (ROVERS, 1)), torch.zeros(ROVERS, 1)], 1)


def step(obs: Tensor, gear: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """The next observations, and the rewards."""
    position = obs[:, :2] + SPEEDS[gear, None] * direction.tanh()
    battery = obs[:, 2:3] - COSTS[gear, None]
    return torch.cat([position, battery, obs[:, 3:]], 1), -position.square().sum(1).sqrt()


class Normalizer(nn.Module):
    """Keeps the mean and the variance of all that it has been shown."""

    def __init__(self) -> None:
        super().__init__()
        self.count: Tensor = nn.Buffer(torch.zeros(()))
        self.mean: Tensor = nn.Buffer(torch.zeros(4))
        self.variance: Tensor = nn.Buffer(torch.ones(4))

    def update(self, obs: Tensor) -> None:
        share, shift = len(obs) / self.count.add_(len(obs)), obs.mean(0) - self.mean
        self.variance.lerp_(obs.var(0, correction=0) + (1 - share) * shift.square(), share)
        self.mean.add_(share * shift)

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) / (self.variance + 1e-6).sqrt()).clamp(-5, 5)


class Batch(NamedTuple):
    obs: Tensor
    gear: Tensor
    direction: Tensor
    log_prob: Tensor
    reward: Tensor
    next_obs: Tensor


class Agent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.normalizer = Normalizer()
        self.actor = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 5))
        self.critic = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1))
        self.log_std = nn.Parameter(torch.zeros(2))
        self.entropy_weight: float = ENTROPY

    @tl.checked
    def policies(self, obs: Observations) -> tuple[Categorical, "Independent[Normal]"]:
        logits, mean = self.actor(self.normalizer(obs)).split([3, 2], 1)
        legal = tl.assert_mask(obs[:, 2:3] >= COSTS[None])
        gears = Categorical(logits=logits.masked_fill(~legal, -torch.inf))
        normal = Normal(mean, self.log_std.exp())
        directions = tl.assert_distribution(Independent(normal, 1), batch="batch", event="2")
        return gears, directions

    def explore(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        self.normalizer.update(obs)
        gears, directions = self.policies(obs)
        gear, direction = gears.sample(), directions.sample()
        return gear, direction, gears.log_prob(gear) + directions.log_prob(direction)

    def act(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        gears, directions = self.policies(obs)
        return gears.mode, directions.mean

    @tl.strict_broadcasting()
    def forward(self, batch: Batch) -> Tensor:
        """The loss."""
        next_value = self.critic(self.normalizer(batch.next_obs)).squeeze(1)
        target = tl.assert_detached(batch.reward + DISCOUNT * next_value.detach())
        error = target - self.critic(self.normalizer(batch.obs)).squeeze(1)
        advantage = ((error - error.mean()) / error.std()).detach()
        gears, directions = self.policies(batch.obs)
        log_prob = gears.log_prob(tl.assert_index(batch.gear, 3)) + directions.log_prob(batch.direction)
        ratio = (log_prob - tl.assert_detached(batch.log_prob)).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        entropy = gears.entropy() + directions.entropy()
        return tl.assert_requires_grad((error.square() / 2 - gain - self.entropy_weight * entropy).mean())


@torch.no_grad()
def collect(explore: Policy) -> Batch:
    obs, steps = start(), []
    for _ in range(HORIZON):
        gear, direction, log_prob = explore(obs)
        next_obs, reward = step(obs, gear, direction)
        steps.append(Batch(obs, gear, direction, log_prob, reward, next_obs))
        obs = next_obs
    return Batch(*map(torch.cat, zip(*steps, strict=True)))


def train(agent: Agent, rounds: int) -> None:
    """It traces once. The traced modules share the agent's weights, its statistics and `entropy_weight`."""
    explore = fx_passes.trace(agent.explore, (start(),))
    loss = fx_passes.trace(agent, (collect(explore),))
    optimizer = torch.optim.Adam(loss.parameters(), LEARNING_RATE)
    for done in range(rounds):
        agent.entropy_weight = ENTROPY * (1 - done / rounds)
        batch = collect(explore)
        for _ in range(EPOCHS):
            optimizer.zero_grad()
            loss(batch).backward()
            optimizer.step()


@torch.no_grad()
def final_distance(act: Policy, obs: Tensor) -> float:
    for _ in range(HORIZON):
        obs = step(obs, *act(obs))[0]
    return float(obs[:, :2].square().sum(1).sqrt().mean())


def deployed(agent: Agent, path: pathlib.Path) -> Policy:
    """The actor in onnxruntime, with its guards and without the critic."""
    fx_passes.export(fx_passes.trace(agent.eval().act, (start(),)), path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a rejection raises, so it need not be logged too
    session = onnxruntime.InferenceSession(path, options)
    return lambda obs: tuple(map(torch.as_tensor, session.run(None, {"obs": obs.numpy()})))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60, help="of collecting and learning")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=pathlib.Path, help="where to keep the .onnx file")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    torch.default_generator.manual_seed(options.seed)

    agent, obs = Agent(), start()
    print(f"Distance from the goal before training: {final_distance(agent.act, obs):.2f}")
    train(agent, options.rounds)
    print(f"After training: {final_distance(agent.act, obs):.2f}")
    with tempfile.TemporaryDirectory() as folder:
        act = deployed(agent, options.save or pathlib.Path(folder, "rover.onnx"))
    print(f"In onnxruntime: {final_distance(act, obs):.2f}")
    for name, bad in [("a NaN", [torch.nan, 0, 5, 0]), ("a battery below zero", [1.0, 1, -1, 0])]:
        try:
            act(torch.tensor([bad]))
        except onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument as error:
            print(f"\nonnxruntime rejects {name}:\n{error}")


if __name__ == "__main__":
    main()
