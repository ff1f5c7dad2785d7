import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, lazy_stack, tensorclass
from torch import Tensor

from tensorlike import GuardError, Schema, Spec, adapters, set_level

SCHEMA = Schema({"obs": "f32[batch]", "next.action": "i64[batch]"}, coerce=True)


@dataclasses.dataclass(frozen=True)
class Record:
    obs: Tensor
    next: dict


@tensorclass
class Rows:
    obs: Tensor
    next: TensorDict


def cast(value, dtype):
    return Schema(Spec(dtype=dtype), coerce=True).validate(value)


def test_it_is_opt_in_for_the_whole_or_for_one_key():
    batch = {"a": torch.ones(1).double(), "b": torch.ones(1).double()}
    assert len(Schema({"a": "f32[1]", "b": "f32[1]"}).failures(batch)) == 2
    one_key = Schema({"a": Schema("f32[1]", coerce=True), "b": "f32[1]"})
    assert [failure.path for failure in one_key.failures(batch)] == [("b",)]


@pytest.mark.parametrize(
    "make",
    [
        dict,
        Record,
        lambda **entries: TensorDict(entries, batch_size=[2]).lock_(),
        lambda **entries: Rows.from_tensordict(TensorDict(entries, batch_size=[2])),
    ],
    ids=["dict", "dataclass", "TensorDict", "tensorclass"],
)
def test_the_input_is_left_alone_and_what_fits_is_shared(make):
    def get(batch, key):
        return batch[key] if isinstance(batch, (dict, TensorDict)) else getattr(batch, key)

    obs = torch.ones(2)
    batch = make(obs=obs, next={"action": torch.tensor([1.0, 2.0])})
    result = SCHEMA.validate(batch)
    assert type(result) is type(batch) and get(result, "obs") is obs
    assert get(result, "next")["action"].dtype == torch.int64
    assert get(batch, "next")["action"].dtype == torch.float32
    assert SCHEMA.validate(result) is result


def test_a_lazy_stack_is_cast_member_by_member():
    large = 2**24 + 1  # reading the key would round it, by promoting to float32
    stack = lazy_stack([TensorDict(x=torch.tensor(1.0)), TensorDict(x=torch.tensor(large))])
    assert Schema({"x": "i64[2]"}, coerce=True).validate(stack)["x"].tolist() == [1, large]
    assert stack[0]["x"].dtype == torch.float32


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [
        (1.9, torch.float32, torch.int64),
        (math.nan, torch.float32, torch.int64),
        (math.nan, torch.float32, torch.bool),
        (math.inf, torch.float64, torch.int32),
        (2.0**63, torch.float64, torch.int64),
        (1e39, torch.float64, torch.float32),
        (1e4, torch.float32, torch.float8_e4m3fn),
        (300, torch.int64, torch.uint8),
        (-1, torch.int8, torch.uint8),
        (2, torch.int64, torch.bool),
        (2**24 + 1, torch.int64, torch.float32),
        (2**63 - 1, torch.int64, torch.float64),
        (1j, torch.complex64, torch.float32),
    ],
)
def test_a_cast_that_changes_a_value_is_refused_at_every_level(value, source, target):
    for level in ("values", "off"):
        with set_level(level), pytest.raises(GuardError, match="would change a value"):
            cast(torch.tensor([0, value], dtype=source), target)


def test_floats_may_round_and_keep_nan_infinity_and_gradients():
    source = torch.tensor([0.1, math.nan, -math.inf], dtype=torch.float64, requires_grad=True)
    result = cast(source, torch.float16)
    torch.testing.assert_close(result, source.half(), equal_nan=True)
    assert result.requires_grad


WHOLE = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATING = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
near_limits = st.builds(
    lambda sign, power, step: sign * 2**power + step,
    st.sampled_from([1, -1]),
    st.integers(0, 62),
    st.integers(-1, 1),
)


@given(near_limits, st.sampled_from(WHOLE + FLOATING), st.sampled_from(WHOLE), st.booleans())
def test_a_cast_from_or_to_integers_is_exact_or_refused(number, other, whole, to_whole):
    source, target = (other, whole) if to_whole else (whole, other)
    value = torch.tensor(number).to(source)
    if value.to(target).item() == value.item():  # Python compares ints with floats exactly
        assert cast(value, target).item() == value.item()
    else:
        with pytest.raises(GuardError):
            cast(value, target)


def test_a_refusal_is_one_failure_among_the_others():
    failures = SCHEMA.failures({"obs": torch.ones(2, 2).double(), "next": {"action": torch.tensor([0.5])}})
    assert [(f.path, f.kind) for f in failures] == [(("next", "action"), "coercion"), (("obs",), "shape")]


def test_families_devices_and_python_numbers():
    assert cast(torch.ones(1).long(), "floating").dtype == torch.float32
    assert cast(torch.ones(1).half(), "floating").dtype == torch.float16
    assert SCHEMA.replace(device="meta").validate(SCHEMA.example())["obs"].is_meta
    assert [cast(value, torch.float32).item() for value in (True, 3, 0.5)] == [1, 3, 0.5]
    with pytest.raises(GuardError, match="would change a value"):
        cast(0.5, torch.int64)


@pytest.mark.parametrize("value", [torch.ones(2).double().to_sparse(), np.array(["1"]), "1", 2**70], ids=repr)
def test_what_cannot_be_cast_fails_its_spec(value):
    with pytest.raises(GuardError, match="expected"):
        cast(value, torch.float32)


@pytest.mark.parametrize("library", ["numpy", "jax", "mlx"])
def test_arrays_stay_in_their_library_unless_torch_is_asked_for(library):
    pytest.importorskip(library)
    adapter = adapters.adapter_for(library)
    array = adapter.concatenate([torch.tensor([1.0, 2.0])])
    result = cast(array, "i32")
    assert type(result) is type(array) and adapter.dtype_name(result) == "int32"
    converted = Schema("i64[2] library=torch", coerce=True).validate(array)
    assert torch.equal(converted, torch.tensor([1, 2]))
    with pytest.raises(GuardError, match="would change a value"):
        cast(array / 4, "i32")
