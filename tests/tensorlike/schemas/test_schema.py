import collections
import contextlib
import copy
import dataclasses
import pickle
import threading
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict, TensorDictParams, lazy_stack, tensorclass
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from tensorlike import Dims, GuardError, Schema, Spec, SpecError, adapters, set_level

STEP = Schema({"obs": "f32[batch 3] finite", "action": "i64[batch] low=0 high=2", "mask": "[batch] optional"})


class Pair(NamedTuple):
    obs: Tensor
    action: Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    obs: Tensor
    action: Tensor
    mask: Tensor | None = None


@tensorclass
class Rows:
    obs: Tensor
    action: Tensor
    mask: Tensor | None = None


class Keyed:
    def __init__(self, **items):
        self.items = items


pytree.register_pytree_node(
    Keyed,
    lambda box: (list(box.items.values()), list(box.items)),
    lambda values, names: Keyed(**dict(zip(names, values, strict=True))),
    flatten_with_keys_fn=lambda box: (
        [(pytree.MappingKey(k), v) for k, v in box.items.items()],
        list(box.items),
    ),
)


def module(**tensors):
    holder = nn.Module()
    for name, tensor in tensors.items():
        holder.register_buffer(name, tensor)
    return holder


def rows(**tensors):
    return TensorDict(tensors, batch_size=[4])


CONTAINERS = {
    "dict": dict,
    "defaultdict": lambda **tensors: collections.defaultdict(list, tensors),
    "namedtuple": Pair,
    "dataclass": Record,
    "Module": module,
    "pytree": Keyed,
    "TensorDict": rows,
    "TensorDictParams": lambda **tensors: TensorDictParams(rows(**tensors)),
    "sub-TensorDict": lambda **tensors: rows(**tensors)._get_sub_tensordict(slice(0, 4)),
    "tensorclass": lambda **tensors: Rows(**tensors, batch_size=[4]),
    "lazy stack": lambda **tensors: lazy_stack(rows(**tensors).unbind(0)),
    "lazy stack of tensorclasses": lambda **tensors: lazy_stack(Rows(**tensors, batch_size=[4]).unbind(0)),
}


def step(**changes):
    return {"obs": torch.rand(4, 3), "action": torch.tensor([0, 1, 2, 1]), **changes}


def faults(schema, batch):
    return [(".".join(failure.path), failure.kind) for failure in schema.failures(batch)]


@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_every_container(make):
    good = make(**step())
    assert STEP.validate(good) is good
    assert STEP.replace(strict=True, batch_size="batch", device="cpu", coerce=True).validate(good) is good
    assert faults(STEP, make(**step(obs=torch.rand(4, 2)))) == [("obs", "shape")]
    assert faults(STEP, make(**step(obs=torch.rand(4, 3).double()))) == [("obs", "dtype")]
    assert faults(STEP, make(**step(action=torch.arange(4)))) == [("action", "values")]
    assert faults(Schema({"reward": "batch"}), good) == [("reward", "missing")]
    assert faults(Schema({"obs": "..."}, strict=True), good) == [("action", "unexpected")]
    assert {kind for _, kind in faults(STEP.replace(batch_size=5), good)} == {"batch_size"}


def test_lists_tuples_and_integer_keys():
    schema = Schema({"pair.0": "n", ("pair", 1): ("n", 2)})
    for make in (list, tuple, lambda items: dict(enumerate(items))):
        assert not faults(schema, {"pair": make([torch.ones(3), torch.ones(3, 2)])})
        assert faults(schema, {"pair": make([torch.ones(3)])}) == [("pair.1", "missing")]


def test_the_error_names_the_key_the_binder_and_the_line():
    with pytest.raises(GuardError) as caught:
        STEP.validate(step(action=torch.zeros(5, dtype=torch.int64)))
    first, second, third = str(caught.value).splitlines()
    assert first == "action: expected [batch], got i64[5]"
    assert second == "  batch is 4, set by obs (f32[4, 3])"
    assert "test_schema.py" in third and "test_the_error_names" in third


def test_all_failures_at_once():
    bad = {"obs": torch.full((4, 2), torch.nan).double(), "mask": [], "extra": torch.ones(1)}
    schema = STEP.replace(strict=True)
    assert faults(schema, bad) == [
        ("action", "missing"),
        ("extra", "unexpected"),
        ("obs", "shape"),
        ("obs", "dtype"),
        ("obs", "values"),
        ("mask", "type"),
    ]
    with pytest.raises(
        GuardError, match=r"(?s)^6 failures\naction: missing.*mask: expected a tensor, got list"
    ):
        schema.validate(bad, lazy=True)
    with pytest.raises(GuardError) as first_only:
        schema.validate(bad)
    assert "extra:" not in str(first_only.value)


@pytest.mark.parametrize("start", [0, 100_000])
def test_bad_elements_are_counted_and_the_first_few_given(start):
    values = torch.zeros(2**14, 16)
    values.view(-1)[start:] = 7
    (failure,) = Schema({"x": Spec(high=1)}).failures({"x": values})
    assert failure.bad_count == 2**18 - start
    assert failure.bad_indices == tuple(divmod(start + n, 16) for n in range(5))
    assert failure.bad_values == (7,) * 5


def test_names_bind_afresh_unless_dims_are_given():
    STEP.validate(step())
    STEP.validate({key: value[:2] for key, value in step().items()})
    dims = Dims()
    STEP.validate(step(), dims=dims)
    assert dims["batch"] == 4
    with pytest.raises(GuardError, match="batch is 2"):
        STEP.validate(step(), dims=Dims(batch=2))


def test_a_computed_size_may_come_before_its_name():
    schema = Schema({"obs": "t+1", "action": "t"})
    assert not faults(schema, {"obs": torch.ones(4), "action": torch.ones(3)})
    assert faults(schema, {"obs": torch.ones(3), "action": torch.ones(3)}) == [("obs", "shape")]


def test_the_spellings_of_a_nested_key_agree():
    inner = {"obs": "batch 3"}
    spellings = [
        {"next.obs": "batch 3"},
        {("next", "obs"): Spec("batch 3")},
        {"next": inner},
        {"next": Schema(inner)},
    ]
    assert len({Schema(keys) for keys in spellings}) == 1
    assert Schema(spellings[0]).specs == {"next.obs": Spec("batch 3")}


def test_nested_schemas_share_names_and_keep_their_options():
    schema = Schema({"reward": "batch", "next": STEP.replace(strict=True, optional=True)})
    reward = torch.ones(4)
    assert not faults(schema, {"reward": reward, "other": reward})
    assert faults(schema, {"reward": reward, "next": step(other=reward)}) == [("next.other", "unexpected")]
    assert faults(schema, {"reward": reward, "next": step(obs=None)}) == [("next.obs", "missing")]
    assert faults(schema, {"reward": reward[:2], "next": step()})[0] == ("next.obs", "shape")
    assert faults(schema, {"reward": reward, "next": reward}) == [("next", "type")]


def test_keys_with_dots():
    state = nn.Sequential(nn.Linear(2, 3)).state_dict()
    for key in (("0.weight",), r"0\.weight"):
        assert not faults(Schema({key: "3 2"}), state)
    with pytest.raises(GuardError, match="write a key with dots in a tuple"):
        Schema({"0.weight": "3 2"}).validate(state)


def test_batch_size():
    free = Schema({"obs": "...", "action": "..."}, batch_size=(None,))
    assert faults(free, step(action=torch.ones(3))) == [("action", "batch_size")]
    unnamed = Schema({"obs": "_ 3", "action": "_"}, batch_size=(None,))
    assert not faults(unnamed, step())
    assert faults(unnamed, step(action=torch.ones(3))) == [("action", "batch_size")]
    assert faults(unnamed, step(obs=torch.ones(4, 2))) == [("obs", "shape")]
    with pytest.raises(GuardError, match=r"expected batch_size \[batch\], got \[\]"):
        STEP.replace(batch_size="batch").validate(TensorDict(step()))
    assert not faults(STEP.replace(batch_size=()), TensorDict(step()))
    assert STEP.replace(batch_size=np.int64(4)) == STEP.replace(batch_size=torch.Size([4]))


def test_free_batch_sizes_of_two_containers_are_independent():
    inner = Schema({"x": "...", "y": "..."}, batch_size=(None,))
    schema = Schema({"a_b": inner, "a": {"b": inner}})
    two, three = ({"x": torch.ones(n), "y": torch.ones(n)} for n in (2, 3))
    assert not faults(schema, {"a_b": two, "a": {"b": three}})


def test_a_device_applies_where_the_spec_names_none():
    schema = Schema({"obs": "...", "action": Spec(device="cpu")}, device="meta")
    assert faults(schema, step()) == [("obs", "device")]
    assert not faults(schema, step(obs=torch.empty(1, device="meta")))


def test_custom_checks():
    def increasing(action):
        return action[1:] >= action[:-1]

    schema = Schema(
        {"obs": "batch 3", "action": Schema("batch", checks=increasing)},
        checks=lambda batch: len(batch["obs"]) > 2,
    )
    assert not faults(schema, step(action=torch.arange(4)))
    (failure,) = schema.failures(step())
    assert (failure.message.splitlines()[0], failure.bad_indices) == (
        "action: failed the check increasing",
        ((2,),),
    )
    assert faults(schema, {"obs": torch.ones(1, 3), "action": torch.ones(1)}) == [("", "check")]
    assert faults(schema, {"action": torch.ones(())}) == [("obs", "missing"), ("action", "shape")]
    with pytest.raises(SpecError, match="must return a bool or a bool tensor, got None"):
        Schema({}, checks=lambda batch: None).validate({})


def test_levels():
    schema = STEP.replace(checks=lambda batch: False)
    with set_level("metadata"):
        assert not faults(schema, step(action=torch.full((4,), 9)))
        assert faults(schema, step(obs=torch.ones(4))) == [("obs", "shape")]
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.extend(faults(schema, step())))
        thread.start()
        thread.join()
        assert elsewhere == [("", "check")]
    with set_level("off"):
        assert schema.validate({}) == {}


def members(*tensors):
    return lazy_stack([TensorDict({} if tensor is None else {"next": {"x": tensor}}) for tensor in tensors])


def test_a_lazy_stack_is_checked_member_by_member():
    schema, x = Schema({"next.x": "f32[2 _] low=0"}), torch.ones(3)
    assert not faults(schema, members(x, torch.ones(5)))
    for stack, message in [
        (members(x, x.long()), r"next\.x of member 1: expected dtype f32"),
        (members(x, -torch.ones(5)), r"next\.x of member 1: expected values in"),
        (members(x, None), "next of member 1: missing"),
        (members(x, x, x), r"expected \[2, _\], got f32\[3, 3\]"),
    ]:
        with pytest.raises(GuardError, match=message):
            schema.validate(stack)
    assert faults(Schema({"next.x": "2 n"}), members(x, torch.ones(5))) == [("next.x", "shape")]
    assert not faults(Schema({"next.x": "[2 3] optional"}), members(x, None))


def test_stacks_of_stacks_along_any_axis():
    row = lazy_stack([TensorDict(x=torch.ones(5)) for _ in range(3)])
    grid = lazy_stack([row, row.clone()], 1)
    assert not faults(Schema({"x": "3 2 5"}, batch_size=(3, 2), checks=lambda td: td["x"] == 1), grid)
    grid[2, 1]["x"] = torch.ones(5).long()
    with pytest.raises(GuardError, match="x of member 1, 2: expected dtype f32"):
        Schema({"x": "f32[3 2 5]"}).validate(grid)


@pytest.mark.parametrize("library", ["numpy", "jax", "mlx"])
def test_other_libraries_arrays(library):
    pytest.importorskip(library)
    adapter = adapters.adapter_for(library)

    def converted(batch):
        return {key: adapter.concatenate([value]) for key, value in batch.items()}

    schema = Schema({"obs": "f32[batch 3] finite", "action": "integer[batch] high=2"})
    good = converted(step(action=torch.zeros(4).int()))
    assert schema.validate(good) is good
    bad = converted(step(obs=torch.rand(4, 3) / 0, action=torch.zeros(3).int()))
    assert faults(schema, bad) == [("obs", "values"), ("action", "shape")]
    assert faults(Schema({"obs": Spec(library="torch")}), good) == [("obs", "type")]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: Schema({"x": torch.float32}), "x: expected a Spec"),
        (lambda: Schema({"x": "bool"}), r"x: 'bool' would be the name of an axis.*'bool\[...\]'"),
        (lambda: Schema({"a": {"x": "n, 3"}}), r"a\.x: bad axis"),
        (lambda: Schema({"a.x": "n", "a": {"x": "m"}}), r"a\.x is described twice"),
        (lambda: Schema({"x": "{self.n}"}), "no arguments to read"),
        (lambda: Schema({}, batch_size="*batch"), "fixed number of sizes"),
        (lambda: Schema({}, strict="yes"), "strict must be true or false"),
        (lambda: Schema("n", strict=True), "apply to containers"),
        (lambda: Schema({}, checks=[1]), "checks must be a function"),
        (lambda: Schema({"a." * 40 + "x": "n"}), "at most 32 keys deep"),
        (lambda: STEP.replace(strikt=True), "did you mean 'strict'"),
        (lambda: STEP.validate(step(), dims={}), "dims must be a Dims"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(SpecError, match=message):
        misuse()


def test_a_schema_is_a_value():
    schema = Schema({"next": STEP.replace(optional=True), r"a\.b": Schema("n", coerce=True)}, name="step")
    schema.validate({"a.b": torch.ones(1)})
    for twin in (copy.deepcopy(schema), pickle.loads(pickle.dumps(schema)), eval(repr(schema))):
        assert twin == schema != schema.replace(strict=True)
    with pytest.raises(AttributeError):
        schema.strict = True


def test_keys_stay_data():
    keys = ["']); raise SystemExit #", '"""', "a\nb", "{0}", "\0", "", "größe"]
    schema = Schema({(key,): "n" for key in keys}, strict=True)
    batch = dict.fromkeys(keys, torch.ones(2))
    assert schema.validate(batch) is batch
    assert faults(schema, {**batch, "{0}": torch.ones(3)}) == [("{0}", "shape")]


entries = st.sampled_from([None, torch.ones(2), torch.ones(3), -torch.ones(2), torch.ones(2).long(), "text"])
batches = st.dictionaries(st.sampled_from("abc"), entries | st.dictionaries(st.sampled_from("ab"), entries))


@given(batches, st.booleans(), st.booleans())
def test_the_generated_path_agrees_with_a_naive_reading(batch, strict, optional):
    inner = Schema({"a": "f32[n] low=0", "b": "f32[n] low=0 optional"}, optional=optional)
    schema = Schema({"a": "f32[n] low=0 optional", "b": inner}, strict=strict)
    nested = batch.get("b")
    has_inner = isinstance(nested, dict) and nested.get("a") is not None
    found = [
        value for value in (batch.get("a"), *(nested.values() if has_inner else ())) if value is not None
    ]
    expected = (
        (has_inner or (optional and nested is None))
        and not (strict and batch.get("c") is not None)
        and all(isinstance(x, Tensor) and x.dtype == torch.float32 and x.min() >= 0 for x in found)
        and len({len(x) for x in found}) <= 1
    )
    assert (not schema.failures(batch)) == expected
    with contextlib.nullcontext() if expected else pytest.raises(GuardError):
        schema.validate(batch, dims=Dims())  # which takes the general path
