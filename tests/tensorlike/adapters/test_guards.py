"""The one matcher, on the arrays of every library."""

import dataclasses
import math
import warnings
from typing import Annotated

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray
from numpy.typing import NDArray

import tensorlike as tl
from tensorlike import GuardError, Spec, SpecError

MAKERS = {"numpy": lambda v: np.array(v, np.float32), "jax": jnp.array, "mlx": mx.array}


@pytest.fixture(params=list(MAKERS))
def array(request):
    return MAKERS[request.param]


@pytest.fixture(autouse=True)
def _no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def verdict(guard, x):
    try:
        assert guard(x) is x
    except GuardError as error:
        return str(error)
    return None


GUARDS = [
    lambda x: tl.assert_shape(x, "n n"),
    lambda x: tl.assert_rank(x, 2),
    lambda x: tl.assert_dtype(x, torch.float32),
    lambda x: tl.assert_dtype(x, "integer"),
    lambda x: tl.assert_device(x, "cpu"),
    lambda x: tl.assert_finite(x),
    lambda x: tl.assert_in_range(x, 0, 1),
    lambda x: tl.assert_one_hot(x),
    lambda x: tl.assert_probabilities(x),
    lambda x: tl.assert_matches(x, Spec("... 2", dtype=np.float32, low=0.5)),
]


@pytest.mark.parametrize("values", [[[1.0, 0.0], [0.0, 1.0]], [0.5, 0.5], [[math.nan, 2.0]], [[], []], 0.5])
def test_the_verdict_and_the_message_are_torchs(array, values):
    for guard in GUARDS:
        assert verdict(guard, array(values)) == verdict(guard, torch.tensor(values))


def test_guards_on_several_values_mix_libraries(array):
    x, y = array([[1.0, 2.0]]), torch.ones(1, 2)
    tl.assert_same_shape(x, y)
    tl.assert_broadcastable(x, torch.ones(3, 1))
    tl.check(x > 0)
    tl.assert_in_range(x, array([1.0, 0.0]), array(2.0))
    tl.assert_in_range(y, high=x)
    dims = tl.Dims()
    dims.check(x, "batch n")
    assert dims["n"] == 2
    for bad in (
        lambda: dims.check(y.t(), "batch n"),
        lambda: tl.assert_same_shape(x, y.t()),
        lambda: tl.check(x > 1),
        lambda: tl.assert_in_range(x, low=array([2.0, 0.0])),
        lambda: tl.assert_device(x, "cuda"),
        lambda: tl.assert_is_tensor_like(x),
    ):
        with pytest.raises(GuardError):
            bad()
    assert not tl.is_tensor_like(x)


@pytest.mark.parametrize("name", ["bool", "uint8", "uint32", "int16", "float16", "bfloat16", "complex64"])
def test_every_library_may_spell_a_dtype(name):
    spellings = [name, getattr(torch, name), jnp.dtype(name), getattr(jnp, name), getattr(mx, name, mx.bool_)]
    arrays = [
        torch.ones(1, dtype=spellings[1]),
        np.ones(1, spellings[2]),
        jnp.ones(1, name),
        mx.ones(1, spellings[4]),
    ]
    for x in arrays:
        for dtype in spellings:
            tl.assert_finite(tl.assert_dtype(x, dtype))
        with pytest.raises(GuardError):
            tl.assert_dtype(x, "float32")


def read_only(x):
    x.flags.writeable = False
    return x


def packed_field(x):
    records = np.zeros(len(x), [("flag", "u1"), ("value", "f4")])
    records["value"] = x
    return records["value"]


@pytest.mark.parametrize(
    "awkward",
    [
        lambda x: x[::-1].copy()[::-1],
        lambda x: read_only(x[::-1].copy()[::-1]),
        read_only,
        lambda x: x.astype(">f8"),
        lambda x: x.astype(">i2"),
        lambda x: x.astype(np.ulonglong),
        lambda x: read_only(x.astype(jnp.bfloat16)),
        lambda x: x.astype(jnp.float8_e4m3fn),
        np.ma.array,
        packed_field,
        lambda x: mx.array(x[::-1].copy())[::-1],
        lambda x: mx.array(x[::-1].copy(), mx.bfloat16)[::-1],
        lambda x: mx.array(np.repeat(x, 2), mx.bfloat16)[::2],
        lambda x: jnp.array(x, jnp.bfloat16),
    ],
)
def test_awkward_arrays_are_read_and_left_alone(awkward):
    x = awkward(np.array([1, 7, 2, 3], np.float32))
    tl.assert_in_range(tl.assert_dtype(x, "real"), 1, 7)
    with pytest.raises(GuardError, match=r"at \[1\] = 7"):
        tl.assert_in_range(x, 0, 5)
    assert x.tolist() == [1, 7, 2, 3]


def test_the_largest_unsigned_integers_compare_exactly():
    for x in (np.array([2**64 - 1], np.uint64), mx.array(np.array([2**64 - 1], np.uint64))):
        tl.assert_in_range(x, low=2**64 - 1)
        with pytest.raises(GuardError):
            tl.assert_in_range(x, high=2**64 - 2)


def test_a_numpy_scalar_is_a_0d_array():
    tl.assert_matches(np.int64(1), Spec("", dtype="int64", low=0, high=1))
    tl.check(np.True_)
    for bad in (lambda: tl.assert_finite(np.float64("nan")), lambda: tl.check(np.False_)):
        with pytest.raises(GuardError):
            bad()


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (np.array([None, 1.0]), "dtype object"),
        (np.array(["a", "b"]), "dtype str"),
        (np.ma.array([1.0, math.nan], mask=[False, True]), "masked elements"),
        (jax.random.split(jax.random.key(0)), "dtype prng_key"),
    ],
)
def test_values_that_cannot_be_read_are_refused_and_metadata_is_checked(x, cause):
    tl.assert_shape(x, "2")
    with pytest.raises(GuardError):
        tl.assert_dtype(x, "integer")
    with pytest.raises(SpecError, match=cause):
        tl.assert_finite(x)


def test_checked_reads_the_library_off_the_annotation():
    @tl.checked
    def step(
        a: Annotated[NDArray[np.float32], Spec("n")],
        b: Float[Array, "n"],
        c: Float[mx.array, "n"],
        d: Float[np.ndarray, "n"] | Int[torch.Tensor, "n"],
        e: Float[ArrayLike, "n"],
        key: PRNGKeyArray,
    ):
        pass

    good = [np.ones(2), jnp.ones(2), mx.ones(2), torch.ones(2, dtype=int), np.ones(2), jax.random.key(0)]
    step(*good)
    step(*good[:5], jax.random.PRNGKey(0))
    for index, bad, problem in [
        (0, torch.ones(2), "a: expected a numpy array"),
        (1, np.ones(2), "b: expected a jax array, got numpy f64"),
        (1, jnp.ones(2, int), "b: expected dtype floating"),
        (2, mx.ones(3), "n is 2, set by a"),
        (3, torch.ones(2), "d"),
        (4, np.ones(3), "e"),
        (5, jnp.ones(2), "key"),
    ]:
        with pytest.raises(GuardError, match=problem):
            step(*good[:index], bad, *good[index + 1 :])


@pytest.mark.parametrize("transform", [jax.jit, lambda f: jax.jit(jax.grad(f)), mx.compile])
def test_where_there_are_no_values_metadata_is_checked_and_value_guards_say_so(transform):
    ones = mx.ones if transform is mx.compile else jnp.ones

    @tl.checked
    def total(x: Annotated[object, Spec("batch 2", dtype="floating", device="cpu")]):
        return x.sum()

    transform(total)(ones((3, 2)))
    with pytest.raises(GuardError, match=r"got f32\[3, 3\]"):
        transform(total)(ones((3, 3)))
    for guarded in (lambda x: tl.assert_finite(x).sum(), lambda x: tl.check(x > 0) or x.sum()):
        with pytest.raises(SpecError, match="has no values yet"):
            transform(guarded)(ones(2))
        with tl.set_level("metadata"):
            transform(guarded)(ones(2))


def test_vmap_checks_one_example_and_grad_still_has_values():
    jax.vmap(lambda x: tl.assert_shape(x, "2"))(jnp.ones((5, 2)))
    gradient = jax.grad(lambda x: tl.assert_finite(x).sum())
    assert gradient(jnp.ones(2)).tolist() == [1, 1]
    assert jax.grad(tl.assert_finite)(1.0) == 1
    with pytest.raises(GuardError):
        gradient(jnp.array([1, math.inf]))


def test_plans_and_schemas(array):
    @dataclasses.dataclass
    class Step:
        observation: object
        reward: object

    step = Step(array([[1.0, 2.0]]), array([0.0]))
    plan = tl.TensorVisitorPlan(step)
    assert [x.shape for x in plan.all_tensors(step)] == [(1, 2), (1,)]
    schema = tl.Schema(
        {"observation": Spec("batch 2", dtype=torch.float32), "reward": Spec("batch", finite=True)}
    )
    assert schema.validate(step) is step
    schema.validate(Step(torch.ones(1, 2), torch.ones(1)))
    for reward in ([0.0, 1.0], [math.nan]):
        with pytest.raises(GuardError, match="reward"):
            schema.validate(Step(step.observation, array(reward)))


def test_the_example_agrees_with_itself(capsys):
    from examples import greedy_action

    greedy_action.main()
    assert [line[15:] for line in capsys.readouterr().out.splitlines()] == ["[2, 0]"] * 6
