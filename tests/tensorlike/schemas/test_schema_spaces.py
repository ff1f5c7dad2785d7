"""A schema from a Gymnasium space against that space's own `contains`."""

import random

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict, lazy_stack

import fx_passes
from tensorlike import GuardError, Schema, SpecError

pytestmark = pytest.mark.filterwarnings("ignore:.*Casting input", "ignore::RuntimeWarning")

INTEGERS = [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]
ODD_NUMBERS = [0, 1, -1, 2, 0.1, 0.5, 1.0, True, 300, 2**63, 2**70, np.nan, np.inf, -np.inf]


def random_box(rng):
    dtype, shape = np.dtype(rng.choice(DTYPES)), rng.choice([(), (1,), (2,), (2, 2)])
    if dtype.kind == "f":
        ends = [-np.inf, -1, 0.1, 0.7, 1000, np.inf]
    else:
        ends = [0, 1] if dtype.kind == "b" else [np.iinfo(dtype).min, 0, 1, 5, np.iinfo(dtype).max]
    pairs = [sorted(rng.sample(ends, 2)) for _ in range(int(np.prod(shape)))]
    low, high = (np.array(side, dtype).reshape(shape) for side in zip(*pairs, strict=True))
    return spaces.Box(low, high, dtype=dtype)


def random_space(rng, depth=2):
    kind = rng.choice(["Box", "Box", "Discrete", "MultiDiscrete", "MultiBinary"] + ["Tuple", "Dict"] * depth)
    dtype = rng.choice(INTEGERS)
    start = rng.choice([0, 3] if dtype.startswith("u") else [0, 3, -2])
    if kind == "Box":
        return random_box(rng)
    if kind == "Discrete":
        return spaces.Discrete(rng.randint(1, 4), start=start, dtype=dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete([2, 4], dtype=dtype, start=[start, 0])
    if kind == "MultiBinary":
        return spaces.MultiBinary(rng.choice([1, 3, [2, 2]]))
    parts = [random_space(rng, depth - 1) for _ in range(rng.randint(0, 2))]
    return (
        spaces.Tuple(parts) if kind == "Tuple" else spaces.Dict(dict(zip(["a.b", "0"], parts, strict=False)))
    )


def member(space, rng):
    """`Box.sample` overflows on wide ranges, and the ends say more anyway."""
    if isinstance(space, spaces.Box):
        return rng.choice([space.low, space.high, np.ones_like(space.low).clip(space.low, space.high)]).copy()
    if isinstance(space, spaces.Tuple):
        return tuple(member(part, rng) for part in space)
    return (
        {key: member(space[key], rng) for key in space} if isinstance(space, spaces.Dict) else space.sample()
    )


def altered(sample, space, rng):
    """A sample with one change, which may or may not take it out of its space."""
    if isinstance(space, (spaces.Tuple, spaces.Dict)):
        is_tuple = isinstance(space, spaces.Tuple)
        parts = dict(enumerate(sample)) if is_tuple else dict(sample)
        change = rng.choice(["extra", "none", "other"] + ["drop", "inner", "inner", "inner"] * bool(parts))
        key = rng.choice(list(parts)) if parts else None
        if change in ("extra", "none"):
            parts["more"] = np.int64(0) if change == "extra" else None
        elif change == "drop":
            del parts[key]
        elif change == "inner":
            parts[key] = altered(parts[key], space[key], rng)
        return rng.choice([tuple, list])(parts.values()) if is_tuple != (change == "other") else parts
    array = np.array(sample)
    if rng.random() < 0.6:
        array = array.astype(rng.choice(DTYPES))
    if rng.random() < 0.4:
        array.flat[0] = np.array(rng.choice(ODD_NUMBERS[:-4])).astype(array.dtype)
    forms = [array] * 4 + [array[()], array.tolist(), array.tolist(), array[None], rng.choice(ODD_NUMBERS)]
    return rng.choice(forms)


@pytest.mark.parametrize("seed", range(4))
def test_a_schema_accepts_exactly_what_its_space_contains(seed):
    rng, verdicts = random.Random(seed), []
    for _ in range(25):
        space = random_space(rng)
        space.seed(seed)
        schema = Schema.from_json(Schema.from_gymnasium(space, batch="").to_json())
        for _ in range(20):
            sample = altered(member(space, rng), space, rng)
            verdicts.append(space.contains(sample))
            assert (not schema.failures(sample)) == verdicts[-1], (space, sample)
    assert 50 < sum(verdicts) < 400


PAIR = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])


def test_python_values_are_read_and_left_alone():
    schema, sample = Schema.from_gymnasium(PAIR), (1, 2)
    assert schema.validate(sample) is sample
    assert not schema.failures(np.array([1, 2])) and schema.failures(np.array([2, 1]))
    assert eval(repr(schema)) == schema


def test_an_example_of_a_tuple_is_a_tuple():
    assert tuple(part.numpy() for part in Schema.from_gymnasium(PAIR, batch="").example()) in PAIR


def test_only_a_space_fixes_its_keys():
    batch = {"obs": (1, 2), "reward": 0.5}
    assert not Schema.from_gymnasium({"obs": PAIR}).failures(batch)
    schema = Schema.from_gymnasium(spaces.Dict(obs=PAIR))
    assert [failure.kind for failure in schema.failures(batch)] == ["unexpected"]
    assert not schema.replace(strict=False).failures(batch)


def test_a_tensordict_stands_for_either_container():
    schema = Schema.from_gymnasium(spaces.Dict(obs=PAIR))
    steps = [TensorDict(obs={"0": torch.tensor(1).byte(), "1": torch.tensor(n)}) for n in (2, 3)]
    assert not schema.failures(lazy_stack(steps[:1]))
    assert [failure.path for failure in schema.failures(lazy_stack(steps))] == [("obs", "1")]


@pytest.mark.parametrize(
    "capture",
    [fx_passes.trace, lambda function, _: torch.compile(function, backend="eager", fullgraph=True)],
    ids=["trace", "compile"],
)
def test_narrower_dtypes_in_a_graph(capture):
    schema = Schema.from_gymnasium(spaces.Dict(level=spaces.Box(0.1, 1), keys=spaces.MultiBinary(1)))
    good = {"level": torch.ones(1).half(), "keys": torch.ones(1)}
    captured = capture(lambda batch: schema.validate(batch)["level"] + 1, (good,))
    assert captured(good).dtype == torch.float16
    for change in ({"level": torch.tensor([0.1]).half()}, {"keys": torch.tensor([0.5])}):
        with pytest.raises(GuardError):
            captured({**good, **change})


class Even(spaces.Discrete):
    def contains(self, x):
        return super().contains(x) and x % 2 == 0


@pytest.mark.parametrize(
    ("space", "words"),
    [
        (spaces.Sequence(PAIR), "Sequence has no fixed arrays"),
        (spaces.OneOf(PAIR.spaces), "OneOf has no fixed arrays"),
        (spaces.Graph(spaces.Discrete(2), None), "Graph has no fixed arrays"),
        (Even(4), "Even has a contains method of its own"),
        (spaces.Dict({(0, 1): PAIR}), "keys must be text or integers"),
    ],
)
def test_what_no_schema_can_say(space, words):
    with pytest.raises(SpecError, match=f"obs: .*{words}"):
        Schema.from_gymnasium({"obs": space})


@pytest.mark.parametrize(("keys", "space"), [("f32[2]", "Dict"), ("[2]", "Box"), ({"x": "[2]"}, "Box")])
def test_a_space_must_suit_its_schema(keys, space):
    with pytest.raises(SpecError, match="space"):
        Schema(keys, space=space)
