"""Trains a guarded DQN on CartPole through its traced module, then shows what the guards catch."""

import argparse
import copy
import dataclasses
import statistics
from collections.abc import Callable
from typing import Annotated

import gymnasium
import torch
from torch import Tensor, fx, nn
from tqdm import tqdm

import fx_passes
import tensorlike as tl
from tensorlike import GuardError, Spec

BATCH, WARM_UP, CAPACITY = 128, 1_000, 50_000
DISCOUNT, LEARNING_RATE, TARGET_RATE = 0.99, 1e-3, 0.02


class QNetwork(nn.Module):
    """A dueling network. `isinstance` and `assert` in place of these guards would stop `symbolic_trace`."""

    def __init__(self, observations: int, actions: int, hidden: int = 128) -> None:
        super().__init__()
        self.observations = observations
        self.actions = actions
        self.body: nn.Module = nn.Sequential(
            nn.Linear(observations, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
        )
        self.value: nn.Module = nn.Linear(hidden, 1)
        self.advantage: nn.Module = nn.Linear(hidden, actions)

    @tl.checked
    def forward(
        self, state: Annotated[Tensor, Spec("batch {self.observations}", dtype=torch.float32, finite=True)]
    ) -> Annotated[Tensor, Spec("batch {self.actions}")]:
        features = self.body(state)
        value = tl.assert_is_tensor_like(self.value(features))  # from Any to Tensor
        advantage = tl.assert_is_tensor_like(self.advantage(features))
        return tl.assert_shape(value, "batch 1") + advantage - advantage.mean(1, keepdim=True)


class BuggyQNetwork(QNetwork):
    """Takes the best action's value, where its annotation promises a value for each action."""

    @tl.checked
    def forward(
        self, state: Annotated[Tensor, Spec("batch {self.observations}", dtype=torch.float32)]
    ) -> Annotated[Tensor, Spec("batch {self.actions}")]:
        return super().forward(state).amax(1, keepdim=True)  # tensorlike: ignore[result]


class EpsilonGreedy(nn.Module):
    """The stock tracer would freeze `epsilon`. A module from `fx_passes.trace` reads it on every call."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network
        self.epsilon = 1.0

    @torch.no_grad()
    def forward(self, state: Tensor) -> Tensor:
        values = tl.assert_is_tensor_like(self.network(state))
        guesses = torch.randint(values.shape[1], (len(state),))
        return torch.where(torch.rand(len(state)) < self.epsilon, guesses, values.argmax(1))


@tl.checked
@dataclasses.dataclass
class Transitions:
    state: Annotated[Tensor, Spec("batch observations")]
    action: Annotated[Tensor, Spec("batch", dtype=torch.int64)]
    reward: Annotated[Tensor, Spec("batch")]
    next_state: Annotated[Tensor, Spec("batch observations")]
    terminated: Annotated[Tensor, Spec("batch", dtype=torch.bool)]


def loss(online: nn.Module, target: nn.Module, batch: Transitions) -> Tensor:
    chosen = tl.assert_is_tensor_like(online(batch.state)).gather(1, batch.action[:, None]).squeeze(1)
    with torch.no_grad():
        best = tl.assert_is_tensor_like(online(batch.next_state)).argmax(1, keepdim=True)
        future = tl.assert_is_tensor_like(target(batch.next_state)).gather(1, best).squeeze(1)
        goal = batch.reward + future.masked_fill(batch.terminated, 0) * DISCOUNT
    tl.assert_same_shape(chosen, goal)  # [batch, 1] against [batch] would broadcast without a word
    return nn.functional.smooth_l1_loss(chosen, goal)


def greedy(network: nn.Module, observation: object) -> int:
    with torch.no_grad():
        return int(tl.assert_is_tensor_like(network(torch.as_tensor(observation)[None])).argmax())


def mean_return(network: nn.Module, episodes: int = 10) -> float:
    environment = gymnasium.make("CartPole-v1")
    total = 0.0
    for seed in range(episodes):
        observation, over = environment.reset(seed=seed)[0], False
        while not over:
            observation, reward, terminated, truncated, _ = environment.step(greedy(network, observation))
            total, over = total + float(reward), terminated or truncated
    return total / episodes


def off_policy_share(actor: nn.Module, network: nn.Module) -> float:
    states = torch.randn(2_000, 4)
    best = tl.assert_is_tensor_like(network(states)).argmax(1)
    return float(tl.assert_is_tensor_like(actor(states)).ne(best).float().mean())


def train(online: fx.GraphModule, steps: int) -> None:
    policy = EpsilonGreedy(online)
    actor = fx_passes.trace(policy, (torch.zeros(1, 4),))
    at_first = off_policy_share(actor, online)
    environment = gymnasium.make("CartPole-v1")
    target = copy.deepcopy(online)
    optimizer = torch.optim.Adam(online.parameters(), LEARNING_RATE, fused=True)
    plan = tl.TensorVisitorPlan(online)
    replay = [torch.zeros(CAPACITY, 4), torch.zeros(CAPACITY, dtype=torch.int64), torch.zeros(CAPACITY)]
    replay += [torch.zeros(CAPACITY, 4), torch.zeros(CAPACITY, dtype=torch.bool)]
    observation, returns = environment.reset(seed=0)[0], [0.0]
    with tqdm(range(steps), desc="training", unit="step", mininterval=0.5) as progress:
        for step in progress:
            policy.epsilon = max(0.05, 1 - 4 * step / steps)
            action = int(actor(torch.as_tensor(observation)[None]))
            following, reward, terminated, truncated, _ = environment.step(action)
            for column, entry in zip(
                replay, (observation, action, reward, following, terminated), strict=True
            ):
                column[step % CAPACITY] = torch.as_tensor(entry)
            observation, returns[-1] = following, returns[-1] + float(reward)
            if terminated or truncated:
                progress.set_postfix_str(f"return {statistics.mean(returns[-10:]):3.0f}", refresh=False)
                observation = environment.reset()[0]
                returns.append(0.0)
            if step >= WARM_UP:
                rows = torch.randint(min(step + 1, CAPACITY), (BATCH,))
                optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
                optimizer.zero_grad()
                torch.autograd.backward(
                    loss(online, target, Transitions(*(column[rows] for column in replay)))
                )
                optimizer.step()
                plan.map_tensors(target, online, lambda old, new, _: old.lerp(new, TARGET_RATE))
    at_last = off_policy_share(actor, online)
    print(f"One trace followed epsilon from 1 to {policy.epsilon}:", end=" ")
    print(f"{at_first:.0%} of the actions explored at first, and {at_last:.0%} at last")


def show_rejection(title: str, attempt: Callable[[], object]) -> None:
    try:
        attempt()
    except GuardError as error:
        print(f"\n{title}\nGuardError: {error}")
    else:
        raise SystemExit(f"not rejected: {title}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="environment steps to train for")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.default_generator.manual_seed(arguments.seed)

    traced: fx.GraphModule = fx.symbolic_trace(QNetwork(observations=4, actions=2))
    print("The stock tracer kept these guards:", *fx_passes.list_guards(traced), sep="\n  ", end="\n\n")
    before = mean_return(traced)
    train(traced, arguments.steps)
    print(f"Mean return, out of 500: {before:.0f} before training, {mean_return(traced):.0f} after")

    states = torch.randn(32, 4)
    poisoned: Tensor = states.clone()
    poisoned[7, 2] = torch.nan
    show_rejection("The traced module, given a mis-shaped batch:", lambda: traced(torch.randn(32, 5)))
    show_rejection("The traced module, given a NaN:", lambda: traced(poisoned))

    stripped = fx_passes.strip_guards(traced)
    equal = torch.equal(stripped(states), traced(states))
    print(f"\nAfter strip_guards: {len(fx_passes.list_guards(stripped))} guards, outputs equal: {equal}")

    buggy: fx.GraphModule = fx.symbolic_trace(BuggyQNetwork(observations=4, actions=2))
    show_rejection("verify finds a planted bug, with no data:", lambda: fx_passes.verify(buggy))


if __name__ == "__main__":
    main()
