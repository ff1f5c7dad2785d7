"""Schemas from classes, batches and Gymnasium spaces, and batches from schemas."""

import dataclasses
import pickle
from typing import Annotated, NamedTuple, TypedDict

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from jaxtyping import Float
from tensordict import TensorDict, lazy_stack, tensorclass
from torch import Tensor, nn

from tensorlike import GuardError, Schema, SchemaModel, Spec, SpecError

Obs = Annotated[Tensor, Spec("batch 3", dtype=torch.float32)]


class Outcome(SchemaModel):
    reward: "Annotated[Tensor, Spec('batch', low=0)]"


class Step(SchemaModel, batch_size="batch"):
    obs: Obs
    next: Outcome
    mask: Float[Tensor, "batch"] | None = None
    note: str = "kept"


def test_a_model_is_a_schema_for_any_container():
    assert {path: str(spec) for path, spec in Step.to_schema().specs.items()} == {
        "obs": "f32[batch 3] library=torch",
        "next.reward": "[batch] library=torch low=0",
        "mask": "floating[batch] library=torch optional",
    }
    batch = TensorDict(obs=torch.ones(2, 3), next={"reward": torch.ones(2)}, batch_size=[2])
    assert Step.validate(batch) is batch
    with pytest.raises(GuardError, match=r"next\.reward: missing"):
        Step.validate(batch.exclude(("next", "reward")))


def test_a_model_is_a_dataclass_that_validates_itself():
    step = Step.example(batch=2)
    assert (step.next.reward.shape, step.note) == ((2,), "kept")
    assert torch.equal(pickle.loads(pickle.dumps(step)).obs, step.obs)
    with pytest.raises(
        GuardError, match=r"(?s)next\.reward.*batch is 5, set by obs.*test_schema_sources\.py"
    ):
        Step(obs=torch.ones(5, 3), next=step.next)


def test_fields_options_and_checks_are_inherited():
    local = Spec("batch", dtype=torch.int64)

    class Parent(SchemaModel, batch_size=2, coerce=True, checks=lambda batch: batch.obs.sum() > 0):
        obs: Obs

    class Child(Parent, checks=lambda batch: batch.action >= 0):
        action: "Annotated[Tensor, local]"

    obs, action = torch.ones(2, 3), torch.ones(2)
    assert Child(obs=obs, action=action).action.dtype == torch.int64
    for bad in ((obs[:1], action[:1]), (-obs, action), (obs, -action)):
        with pytest.raises(GuardError):
            Child(obs=bad[0], action=bad[1])


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"validate": Tensor}, {}, "cannot be called 'validate'"),
        ({"x": list[Obs]}, {}, r"Model\.x: a field is one tensor"),
        ({"x": "Unknown"}, {}, "cannot resolve the annotations of Model"),
        ({"x": int}, {"strict": True}, "a strict model can hold only tensors"),
        ({"x": torch.float32}, {}, r"Model\.x: .*Annotated"),
        ({"x": Spec("n")}, {}, r"Model\.x: .*Annotated"),
    ],
)
def test_a_model_that_cannot_be_honoured_is_refused(fields, options, message):
    with pytest.raises(SpecError, match=message):
        type("Model", (SchemaModel,), {"__annotations__": fields, "__module__": __name__}, **options)


def test_pandera_habits_in_a_model_are_refused():
    with pytest.raises(SpecError, match="class keywords"):

        class Model(SchemaModel):
            obs: Obs

            class Config:
                strict = True


def test_from_other_classes():
    class Pair(NamedTuple):
        obs: Obs
        extra: Tensor | None

    class Keyed(TypedDict):
        obs: Obs
        extra: Tensor | None

    @dataclasses.dataclass
    class Record:
        obs: Obs
        extra: Tensor | None = None

    @tensorclass
    class Rows:
        obs: Obs
        extra: Tensor | None = None

    expected = Schema({"obs": "f32[batch 3] library=torch", "extra": "[...] library=torch optional"})
    assert [Schema.from_class(cls) for cls in (Pair, Keyed, Record, Rows)] == [expected] * 4
    with pytest.raises(SpecError, match="expected a dataclass"):
        Schema.from_class(dict)


@pytest.mark.parametrize(
    "text",
    [
        "[]",
        "bool[n n+1]",
        "u8[*batch 3] above=254",
        "i8[9] high=-120",
        "i64[99] low=0 high=3 none_of=[1,2]",
        "f64[9] one_of=[0.1,7]",
        "f16[99] low=60000",
        "f32[9] above=0 below=1e-30",
        "f32[_ 2] low=[0,-Infinity] high=[1,-5]",
        "c64[#n 2*m m] finite",
        "integer[4 3] one_hot dim=0",
        "bf16[2 300] probabilities",
        "f32[n | n n] library=numpy",
        "f32[2] device=meta",
    ],
)
def test_an_example_fits_its_spec(text):
    schema = Schema({"x": text})
    example = schema.example()
    assert not schema.failures(example)
    assert "meta" in text or torch.as_tensor(example["x"]).isfinite().all()


def test_examples_take_sizes_and_a_seed_and_leave_the_global_generator_alone():
    schema = Schema({"obs": "*batch n", "next.action": "i64[*batch m]", "free": "..."}, batch_size=(4, None))
    state = torch.get_rng_state()
    example = schema.example(batch=(4, 7), n=9)
    assert example["obs"].shape == (4, 7, 9) and example["free"].shape == (4, 7)
    assert example["next"]["action"].min() >= 0
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(schema.example(1)["obs"], schema.example(np.int64(1))["obs"])
    assert not torch.equal(schema.example(1)["obs"], schema.example(2)["obs"])
    rows, columns = Schema("rows columns").example().shape
    assert rows != columns


def test_an_impossible_example_is_an_error():
    with pytest.raises(SpecError, match="no size called 'm'"):
        Schema("n").example(m=1)
    for schema in (Schema("i64[1] above=0 below=1"), Schema("n", checks=lambda x: False)):
        with pytest.raises(SpecError, match="found no example"):
            schema.example()


def test_inference_frees_the_batch_size():
    batch = {"obs": torch.rand(4, 3), "next": {"done": np.zeros(4, bool)}, "note": "text"}
    expected = Schema({"obs": "f32[batch 3]", "next.done": "bool[batch]"}, batch_size="batch")
    assert Schema.infer(batch) == Schema.infer(TensorDict(batch, batch_size=[4])) == expected
    assert Schema.infer(nn.Linear(3, 2)) == Schema({"weight": "f32[2 3]", "bias": "f32[2]"})
    assert Schema.infer({"a.b": [torch.ones(2), torch.ones(3)]}).specs.keys() == {r"a\.b.0", r"a\.b.1"}


def test_inference_from_several_batches_admits_them_all():
    first = TensorDict(x=torch.ones(2, 3), y=torch.tensor([1, 5]), batch_size=[2])
    second = lazy_stack([TensorDict(x=torch.zeros(n).double()) for n in (1, 2, 3)])
    schema = Schema.infer(first, second, ranges=True)
    assert schema == Schema(
        {"x": "f32|f64[batch _] low=0 high=1", "y": "i64[batch] low=1 high=5 optional"}, batch_size="batch"
    )
    with pytest.raises(SpecError, match="x is not the same kind of thing"):
        Schema.infer(first, {"x": {"y": torch.ones(2)}})


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor([0.1, torch.nan]),
        torch.tensor([0.1, torch.inf]).half(),
        torch.tensor([2**63 + 5, 1], dtype=torch.uint64),
        torch.tensor([2**62 + 1]),
        torch.tensor([1j]),
        torch.ones(0, 2),
    ],
    ids=repr,
)
def test_a_batch_fits_the_ranges_inferred_from_it(tensor):
    assert not Schema.infer({"x": tensor}, ranges=True).failures({"x": tensor})


SPACES = [
    spaces.Box(-1, 1, (2, 3)),
    spaces.Box(np.float32([0, -np.inf]), np.float32([0.1, 5])),
    spaces.Box(0, 255, (4, 4), np.uint8),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 5]]),
    spaces.MultiBinary([2, 3]),
    spaces.Dict({"a.b": spaces.Discrete(2), "pair": spaces.Tuple([spaces.Box(0, 1), spaces.Discrete(4)])}),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_a_spaces_samples_fit_alone_and_batched(space):
    space.seed(0)
    schema = Schema.from_gymnasium(space)
    assert not schema.failures(space.sample())
    assert not schema.failures(gymnasium.vector.utils.batch_space(space, 5).sample())
    assert Schema.from_json(schema.to_json()) == schema


@pytest.mark.parametrize("space", SPACES[:-1], ids=str)
def test_a_schema_and_its_space_agree(space):
    schema = Schema.from_gymnasium(space, batch="")
    for seed in range(5):
        sample = schema.example(seed).numpy()
        assert sample in space
        moved = sample + sample.dtype.type(1)
        assert (moved in space) == (not schema.failures(moved))


def test_an_environments_transition():
    env = gymnasium.make("Blackjack-v1")
    schema = Schema.from_gymnasium({"obs": env.observation_space, "action": env.action_space})
    batch = {"obs": env.reset(seed=0)[0], "action": 1}  # Python's own integers
    assert schema.replace(coerce=True).validate(batch)["obs"][0].dtype == torch.int64
    with pytest.raises(GuardError, match=r"action: expected values in \[0, 1\]"):
        schema.replace(coerce=True).validate({**batch, "action": 2})
    with pytest.raises(SpecError, match="name: Text has no fixed arrays"):
        Schema.from_gymnasium(spaces.Dict(name=spaces.Text(3)))
