"""`validate` inside `forward`: under both tracers, the passes and `torch.compile`."""

import dataclasses
import pickle
from typing import Annotated

import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass
from torch import Tensor, fx, nn

import fx_passes
from tensorlike import Dims, GuardError, Schema, SchemaModel, Spec, SpecError, set_level
from tests.support import saved_and_loaded

SCHEMA = Schema(
    {"obs": "f32[batch 3] finite", "action": "i64[batch] low=0", "mask": "[batch] optional"},
    batch_size="batch",
)


@dataclasses.dataclass
class Record:
    obs: Tensor
    action: Tensor


@tensorclass
class Rows:
    obs: Tensor
    action: Tensor


CONTAINERS = {
    "dict": dict,
    "dataclass": Record,
    "TensorDict": lambda **tensors: TensorDict(tensors).auto_batch_size_(1),
    "tensorclass": lambda **tensors: Rows(**tensors).auto_batch_size_(1),
}


def step(rows=4, **changes):
    return {"obs": torch.rand(rows, 3), "action": torch.zeros(rows, dtype=torch.int64), **changes}


BAD = [step(obs=torch.rand(4, 3) / 0), step(action=torch.full((4,), -1)), step(action=torch.zeros(4))]


class Policy(nn.Module):
    def __init__(self, schema=SCHEMA, container="dict", width=3):
        super().__init__()
        self.schema, self.by_key = schema, container in ("dict", "TensorDict")
        self.linear = nn.Linear(width, 2)

    def forward(self, batch):
        batch = self.schema.validate(batch)
        return self.linear(batch["obs"] if self.by_key else batch.obs)


def stock(model, _example=None):
    traced = fx.symbolic_trace(model)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return traced


def ours(model, example):
    return fx_passes.trace(model, (example,))


def compiled(model, _example=None):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


both_tracers = pytest.mark.parametrize("trace", [stock, ours])
every_capture = pytest.mark.parametrize("capture", [stock, ours, compiled])


def refusal(capture):
    """dynamo puts an error that it meets while compiling inside one of its own."""
    return (GuardError, torch._dynamo.exc.TorchDynamoException) if capture is compiled else GuardError


@every_capture
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_captured_model_accepts_and_rejects_as_the_eager_one(capture, container):
    make, model = CONTAINERS[container], Policy(container=container)
    captured = capture(model, make(**step()))
    for module in [captured] if capture is compiled else [captured, saved_and_loaded(captured)]:
        for good in (make(**step()), make(**step(7))):
            torch.testing.assert_close(module(good), model(good))
        for bad in BAD:
            with pytest.raises(refusal(capture), match=r"(obs|action): expected"):
                module(make(**bad))


def test_compiling_with_a_schema_costs_no_extra_graphs():
    def graphs(schema):
        found = []
        torch.compiler.reset()
        model = torch.compile(
            Policy(schema), fullgraph=True, backend=lambda graph, _: found.append(1) or graph
        )
        for rows in (4, 7, 9, 12):
            model(step(rows))
        return len(found)

    assert graphs(SCHEMA) == graphs(Schema({}))


def test_the_stock_trace_checks_the_container_it_is_given():
    traced = stock(Policy(Schema({"obs": "batch 3", "next.done": "batch"}, strict=True, batch_size="batch")))
    good = TensorDict(obs=torch.ones(2, 3), next={"done": torch.ones(2)}, batch_size=[2])
    mixed = lazy_stack([good[0], good[1].clone().set("obs", torch.ones(3).long())])
    assert traced(lazy_stack(good.unbind(0))).shape == (2, 2)
    for bad, message in [
        (good.exclude(("next", "done")), r"(?s)next\.done: missing.*test_schema_tracing\.py"),
        (good.clone().set("extra", torch.ones(2)), "extra: not in the schema"),
        (TensorDict(good.to_dict()), "expected batch_size"),
        (mixed, "members of the lazy stack differ"),
    ]:
        with pytest.raises(GuardError, match=message):
            traced(bad)


def test_an_optional_key_stays_optional_in_the_stock_trace():
    traced = stock(Policy())
    assert traced(step()).shape == traced(step(mask=torch.ones(4))).shape
    with pytest.raises(GuardError, match="mask: expected"):
        traced(step(mask=torch.ones(5)))


@both_tracers
def test_the_level_at_run_time_decides(trace):
    with set_level("off"):
        traced = trace(Policy(), step())
        assert not traced(BAD[0]).isfinite().any()
    with pytest.raises(GuardError, match="obs: expected finite"):
        traced(BAD[0])


@every_capture
def test_coercion(capture):
    model = Policy(SCHEMA.replace(coerce=True))
    wide = step(obs=torch.rand(4, 3).double(), action=torch.ones(4))
    captured = capture(model, wide)
    torch.testing.assert_close(captured(wide), model(wide))
    assert wide["obs"].dtype == torch.float64
    with pytest.raises(GuardError, match="action: casting f32 to i64 would change a value"):
        captured({**wide, "action": torch.full((4,), 0.5)})


@every_capture
def test_custom_checks(capture):
    captured = capture(Policy(SCHEMA.replace(checks=lambda batch: batch["action"] < 5)), step())
    assert captured(step()).shape == (4, 2)
    with pytest.raises(GuardError, match="failed the check <lambda>"):
        captured(step(action=torch.full((4,), 5)))


@every_capture
def test_bound_names_and_models_made_inside_forward(capture):
    class Output(SchemaModel):
        q: Annotated[Tensor, Spec("batch 1", low=0)]

    def forward(batch):
        dims = Dims()
        SCHEMA.validate(batch, dims=dims)
        return Output(q=batch["obs"].sum(-1).reshape(dims["batch"], 1)).q

    captured = capture(forward, step())
    assert captured(step(6)).shape == (6, 1)
    with pytest.raises(GuardError, match="q: expected values in"):
        captured(step(obs=-torch.ones(4, 3)))


def test_what_a_schema_fixes_can_be_branched_on():
    def forward(batch):
        obs = SCHEMA.validate(batch)["obs"]
        return sum(obs[:, column] for column in range(obs.shape[1])) if obs.ndim == 2 else obs

    assert stock(forward)(step()).shape == (4,)


def test_an_entry_that_was_replaced_is_not_held_to_the_schema():
    def forward(batch):
        SCHEMA.validate(batch).update({"obs": batch["obs"].sum()})
        return batch["obs"]

    assert fx.symbolic_trace(forward)(step()).shape == ()


def test_what_a_graph_cannot_do_is_refused():
    with pytest.raises(SpecError, match=r"drop lazy at .*test_schema_tracing\.py"):
        stock(lambda batch: SCHEMA.validate(batch, lazy=True))
    with pytest.raises(SpecError, match="mask: a graph cannot skip a custom check"):
        stock(Policy(Schema({"mask": Schema("n", optional=True, checks=torch.isfinite)})))


@both_tracers
def test_the_guards_are_listed_and_stripped(trace):
    traced = trace(Policy(), step())
    specs = [spec for guard in fx_passes.list_guards(traced) if not guard.assumed for spec in guard.specs]
    assert SCHEMA.specs["obs"] in specs and SCHEMA.specs["action"] in specs
    stripped = fx_passes.strip_guards(traced, assumptions=True)
    assert "tensorlike" not in stripped.code
    assert stripped(BAD[1]).shape == (4, 2)


@both_tracers
def test_verify_finds_a_layer_that_contradicts_the_schema(trace):
    fx_passes.verify(trace(Policy(), step()))
    traced = trace(Policy(), step())
    traced.linear = nn.Linear(5, 2)
    with pytest.raises(GuardError, match="linear"):
        fx_passes.verify(traced)


@both_tracers
@pytest.mark.parametrize("name", ["prove_guards", "hoist_guards", "optimize"])
def test_the_passes_keep_what_the_schema_rejects(trace, name):
    model, good = Policy(), step(5)
    result = getattr(fx_passes, name)(trace(model, step()))
    torch.testing.assert_close(result(good), model(good))
    for bad in (*BAD, step(action=torch.zeros(5).long()), {"obs": good["obs"]}):
        with pytest.raises(GuardError):
            result(bad)


@pytest.mark.parametrize("container", CONTAINERS)
def test_lowering_a_stock_trace(container):
    make, model = CONTAINERS[container], Policy(container=container)
    lowered = fx_passes.lower_guards(stock(model))
    assert b"tensorlike_" not in pickle.dumps(lowered)
    good = make(**step())
    for module in (lowered, saved_and_loaded(lowered)):
        torch.testing.assert_close(module(good), model(good))
        for bad in BAD:
            with pytest.raises(AssertionError, match=r"(obs|action): expected"):
                module(make(**bad))


def test_a_lowered_module_checks_containers():
    schema = Schema({"obs": "batch 3", "next": Schema({"done": "batch"}, optional=True)}, batch_size="batch")
    lowered = fx_passes.lower_guards(stock(Policy(schema)))
    good = TensorDict(obs=torch.ones(2, 3), next={"done": torch.ones(2)}, batch_size=[2])
    assert lowered(good).shape == lowered(good.exclude("next")).shape == (2, 2)
    for bad, message in [
        (good.exclude(("next", "done")), r"next\.done: missing"),
        (TensorDict(good.to_dict()), "batch_size of rank 1"),
        (lazy_stack(good.unbind(0)), "lazy stack"),
    ]:
        with pytest.raises(AssertionError, match=message):
            lowered(bad)
    for unknown in (schema.replace(strict=True), Schema({"obs": "batch 3", "pair.0": "batch"})):
        with pytest.raises(SpecError, match=r"trace with fx_passes\.trace"):
            fx_passes.lower_guards(stock(Policy(unknown)))


@pytest.mark.parametrize("lowered", [False, True])
def test_export(lowered):
    model = fx_passes.lower_guards(stock(Policy()), "export") if lowered else Policy()
    program = torch.export.export(model, (step(),)).module()
    assert program(step()).shape == (4, 2)
    with pytest.raises((GuardError, RuntimeError), match="obs: expected finite"):
        program(BAD[0])
    with pytest.raises(RuntimeError, match="dtype"):
        program(BAD[2])
