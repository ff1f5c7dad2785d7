"""A policy is guarded and checked from its environment, and a `SchemaModel` passes through torch's tools."""

import dataclasses
from typing import Annotated

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, default_collate

import fx_passes
import tensorlike as tl
from fx_passes.testing import assert_traceable
from tensorlike import GuardError, Schema, Spec, SpecError
from tests.fx_passes.passes.support import model, rejects
from tests.support import saved_and_loaded


class Maze(gymnasium.Env):
    observation_space = spaces.Dict(
        place=spaces.Box(-1, 1, (2,), np.float64),
        keys=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]),
    )
    action_space = spaces.Discrete(4)


def maze_policy(width=2):
    def forward(self, obs):
        return (self.place(obs["place"]) + self.key(obs["keys"][0])).argmax(-1)

    return model(forward, place=nn.Linear(width, 4), key=nn.Embedding(3, 4))


def guarded_maze(policy):
    return tl.GuardedPolicy(policy, gymnasium.vector.SyncVectorEnv([Maze] * 3), dtype=torch.float32)


@pytest.mark.parametrize("way", ["eager", "stock", "ours", "compiled"])
def test_a_dict_space_of_a_vector_environment_at_any_batch_size(way):
    policy = guarded_maze(maze_policy())
    obs = policy.observations.example(batch=5)
    run = {
        "eager": lambda: policy,
        "stock": lambda: saved_and_loaded(torch.fx.symbolic_trace(policy)),
        "ours": lambda: fx_passes.optimize(fx_passes.trace(policy, (policy.observations.example(),))),
        "compiled": lambda: torch.compile(policy, backend="eager", fullgraph=True),
    }[way]()
    assert torch.equal(run(obs), policy.policy(obs))
    rejects(run, {**obs, "place": obs["place"] + 3}, match=r"obs.place: expected values in \[-1, 1\]")


def test_one_line_checks_a_policy_without_data():
    fx_passes.verify(torch.fx.symbolic_trace(guarded_maze(maze_policy())))
    with pytest.raises(GuardError, match=r"f32\[batch, 2\]"):
        fx_passes.verify(torch.fx.symbolic_trace(guarded_maze(maze_policy(width=3))))


def test_verify_takes_the_schema_of_a_space():
    schema = Schema.from_gymnasium(Maze.observation_space, "batch", dtype=torch.float32)
    traced = fx_passes.infer_shapes(torch.fx.symbolic_trace(maze_policy()), [schema])
    assert str(traced.graph.output_node().meta["inferred"]) == "i64[batch]"
    with pytest.raises(GuardError):
        fx_passes.verify(torch.fx.symbolic_trace(maze_policy(width=3)), schema)


def test_actions_are_held_against_their_space_and_the_batch():
    env, obs = gymnasium.make("Pendulum-v1"), torch.zeros(4, 3)
    rejects(tl.GuardedPolicy(lambda x: x[:, :1] + 3, env), obs, match=r"action: expected values in \[-2, 2\]")
    rejects(tl.GuardedPolicy(lambda x: x[:2, :1], env), obs, match="batch is 4")
    critic = tl.GuardedPolicy(nn.Linear(3, 7), env, actions=False)
    assert_traceable(critic, (obs,), rejects=[(obs + 9,)])
    with pytest.raises(SpecError, match="an environment"):
        tl.GuardedPolicy(critic, env.observation_space)


def test_an_environment_stands_for_its_spaces():
    envs = gymnasium.make_vec("CartPole-v1", num_envs=3)
    schema = Schema.from_gymnasium(envs, "batch")
    assert schema == Schema.from_gymnasium(gymnasium.make("CartPole-v1"), "batch")
    schema.validate({"obs": envs.reset(seed=0)[0], "action": envs.action_space.sample(), "reward": 0})


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("channels", [(3, 1, 1), (3,)])
def test_each_channel_of_an_image_has_its_own_bound(channels, dtype):
    shape = (3, 20, 20) if len(channels) == 3 else (20, 20, 3)
    high = np.broadcast_to(np.array([9, 5, 7], dtype).reshape(channels), shape).copy()
    box = spaces.Box(np.ones_like(high), high, dtype=dtype)
    schema, spec = Schema.from_gymnasium(box), Spec(low=box.low, high=box.high)
    assert len(repr(schema)) < 100
    guards = [
        schema.validate,
        lambda x: tl.assert_matches(x, spec),
        lambda x: tl.assert_in_range(x, box.low, box.high),
        lambda x: tl.assert_in_range(x, 1, torch.tensor([9, 5, 7]).reshape(channels)),
    ]
    good = torch.as_tensor(high).repeat(4, 1, 1, 1)
    for guard in guards:
        guard(good), guard(good.transpose(0, 2).contiguous().transpose(0, 2))
        for value in (0, 6, *[torch.nan] * (dtype is np.float32)):
            bad = good.clone()
            bad[2, 1, 1, 1] = value
            rejects(guard, bad, match=r"\[2, 1, 1, 1\]")


def test_a_bound_that_changes_in_place_is_read_again():
    high = np.ones(200, np.float32)
    tl.assert_in_range(torch.ones(200), 0, high)
    high[77] = 0.5
    rejects(tl.assert_in_range, torch.ones(200), 0, high, match=r"\[77\]")


class Observation(tl.SchemaModel):
    image: Annotated[Tensor, Spec("*batch 2")]


@dataclasses.dataclass(frozen=False, slots=True, kw_only=True)
class Step(tl.SchemaModel):
    obs: Observation
    reward: Annotated[Tensor, Spec("*batch", finite=True)]
    weight: Annotated[Tensor, Spec("*batch")] | None = None
    task: str = "walk"


def step(**fields):
    return Step(obs=Observation(image=torch.ones(2)), reward=torch.ones(()), **fields)


def test_tree_map_reaches_the_tensors_alone():
    assert len(tree_leaves(step())) == 2
    doubled = tree_map(torch.add, step(task="run"), step(task="run"))
    assert type(doubled) is Step and (doubled.task, doubled.weight) == ("run", None)
    assert doubled.obs.image.tolist() == [2, 2]
    assert tree_map(lambda tensor: tensor.shape, step()).obs.image == (2,)


def test_a_data_loader_batches_it_and_vmap_and_export_take_it():
    (batch,) = DataLoader([step(), step(), step()], batch_size=3)
    assert type(batch.obs) is Observation and batch.weight is None and batch.task == ["walk"] * 3
    assert Step.validate(batch).obs.image.shape == (3, 2)
    assert torch.vmap(lambda obs: obs.image.sum())(batch.obs).tolist() == [2, 2, 2]
    program = torch.export.export(model(lambda self, obs: obs.image * 2), (batch.obs,))
    assert program.module()(batch.obs).sum() == 12
    with pytest.raises(SpecError, match=r"Step\.weight, which is None in only some"):
        default_collate([step(), step(weight=torch.ones(()))])


def test_spaces_stand_for_an_environment_and_may_leave_out_text():
    spaces = gymnasium.spaces
    seen = spaces.Dict({"mission": spaces.Text(9), "image": spaces.Box(0, 1, (2,))})
    with pytest.raises(tl.SpecError, match=r"mission: Text(.|\n)*plain dict of the other spaces"):
        tl.GuardedPolicy(len, {"obs": seen}, actions=False)
    with pytest.raises(tl.SpecError, match="or actions=False"):
        tl.GuardedPolicy(len, {"obs": seen})
    given = {"obs": {"image": seen["image"]}, "action": spaces.Discrete(2)}
    policy = tl.GuardedPolicy(lambda obs: obs["image"].argmax(-1), given)
    assert policy({"image": torch.eye(2), "mission": "go"}).tolist() == [0, 1]
    rejects(policy, {"image": torch.eye(2) * 2, "mission": "go"}, match="obs.image")
