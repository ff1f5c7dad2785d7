"""`export`: the example, the dynamic sizes, the comparison with the module, and what is left on a failure."""

import io
import os
import pickle
from typing import Annotated

import onnxruntime
import pytest
import torch
from torch import Tensor, nn
from torch.fx import symbolic_trace
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import export, lower_guards, trace


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.nets = nn.ModuleDict({"actor": nn.Linear(5, 2), "critic": nn.Linear(300, 300)})
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.register_buffer("mean", torch.rand(3))

    def act(self, obs, greedy=False):
        tl.assert_matches(obs["position"], tl.Spec("envs width", low=0, high=1))
        features = torch.cat([obs["position"] - self.mean, obs["memory"][0]], -1)
        mean = self.nets["actor"](features)
        return {"action": mean if greedy else mean + torch.randn_like(mean), "mean": mean}


def observation(batch):
    return {"position": torch.rand(batch, 3), "memory": torch.rand(1, batch, 2)}


def test_an_onnx_file_from_what_the_trace_saw(tmp_path):
    agent, path = Agent(), tmp_path / "actor.onnx"
    traced = trace(agent.act, (observation(1),))
    state = torch.get_rng_state()
    export(traced, path)
    assert torch.equal(state, torch.get_rng_state())
    assert path.stat().st_size < 20_000 and os.listdir(tmp_path) == ["actor.onnx"]
    session = onnxruntime.InferenceSession(path)
    assert [(each.name, each.shape) for each in session.get_inputs() + session.get_outputs()] == [
        ("obs_position", ["envs", 3]),
        ("obs_memory", [1, "envs", 2]),
        ("action", ["envs", 2]),
        ("mean", ["envs", 2]),
    ]
    obs = observation(6)
    _, mean = session.run(None, {f"obs_{key}": value.numpy() for key, value in obs.items()})
    assert_close(torch.as_tensor(mean), agent.act(obs)["mean"])


def test_a_program_holds_neither_unused_weights_nor_the_example(tmp_path):
    agent, path, obs = Agent(), tmp_path / "actor.PT2", observation(4)
    export(trace(agent.act, (obs, True)), path, (obs,), {"greedy": True})
    program = torch.export.load(io.BytesIO(path.read_bytes()))
    assert sorted(program.state_dict) == ["mean", "nets.actor.bias", "nets.actor.weight"]
    assert not program.example_inputs[0][0]["position"].any()
    assert_close(program.module()(obs := observation(7), True), agent.act(obs, True))
    with pytest.raises(RuntimeError, match="expected values of at most 1"):
        program.module()({**obs, "position": obs["position"] + 1}, True)
    assert len(agent.state_dict()) == 6


@pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript)")
def test_no_lowered_form_holds_the_critic():
    def act(x):
        return agent.nets["actor"](x)

    agent, x = Agent(), torch.rand(2, 5)
    agent.forward = act
    traced = trace(agent, (x,))
    forms = [
        pickle.loads(pickle.dumps(lower_guards(traced))),
        torch.jit.script(lower_guards(traced, "script")),
        torch.export.export(lower_guards(traced, "export"), (x,)).module(),
    ]
    for form in forms:
        assert_close(form(x), act(x))
        assert not [name for name in form.state_dict() if "critic" in name]


class Normalizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    @tl.checked
    def forward(self, x: Annotated[Tensor, tl.Spec("*batch 3")]):
        with torch.no_grad():
            self.total.add_(x.sum(0))
            tl.assert_finite(self.total)
        return x - self.total


def test_state_goes_into_a_program_and_is_refused_for_onnx(tmp_path):
    model = Normalizer()
    traced = trace(model)
    export(traced, tmp_path / "model.pt2")
    assert not model.total.any()
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    for x in (torch.rand(4, 3), torch.rand(1, 3)):
        assert_close(loaded(x), model(x))
    with pytest.raises(tl.SpecError, match="changes total, and an ONNX file has no state"):
        export(traced, tmp_path / "model.onnx")


def test_the_example_meets_a_schema_and_names_are_not_shared_by_chance(tmp_path):
    schema = tl.Schema({"choice": "i64[n] low=2 high=3", "inner": {"weights": "[n 4] probabilities"}})

    def pick(batch, other):
        tl.assert_shape(other, "n")
        tl.check((other > 0).all())
        return schema.validate(batch)["inner"]["weights"].gather(1, batch["choice"][:, None]) * other.sum()

    export(symbolic_trace(pick), tmp_path / "pick.pt2")
    batch, other = schema.example(n=5), torch.ones(2)
    assert_close(torch.export.load(tmp_path / "pick.pt2").module()(batch, other), pick(batch, other))


class Moody(nn.Module):
    def forward(self, x):
        return x + torch.compiler.is_exporting()


class Lax(nn.Module):
    def forward(self, x):
        return x if torch.compiler.is_exporting() else tl.assert_rank(x, 1)[: tl.assert_shape(x, "2").numel()]


@pytest.mark.parametrize(
    ("leaf", "problem"), [(Moody, "differs from the module on x=f32"), (Lax, "accepts x=")]
)
def test_a_file_that_differs_replaces_nothing(tmp_path, leaf, problem):
    layer, path = leaf(), tmp_path / "model.pt2"
    path.write_bytes(b"the last release")
    traced = trace(lambda x: layer(tl.assert_shape(x, "n")), (torch.ones(2),), leaves=[leaf])
    with pytest.raises(tl.SpecError, match=problem):
        export(traced, path)
    assert path.read_bytes() == b"the last release" and os.listdir(tmp_path) == ["model.pt2"]


GUARDED = symbolic_trace(lambda x: tl.assert_shape(x, "n 2") * 2)


@pytest.mark.parametrize(
    ("module", "name", "options", "problem"),
    [
        (nn.ReLU(), "a.onnx", {}, "trace it first"),
        (lower_guards(GUARDED), "a.onnx", {}, "lowers the guards itself"),
        (GUARDED, "a.pt", {}, r"must end in \.onnx or \.pt2, got '.*a.pt'"),
        (GUARDED, "a.pt2", {"args": torch.ones(1, 2)}, "must be a tuple"),
        (GUARDED, "a.pt2", {"kwargs": {"y": 1}}, "does not fit"),
        (GUARDED, "a.pt2", {"tolerance": -1}, "tolerance must be"),
        (symbolic_trace(lambda x: x * 2), "a.pt2", {}, "no guard gives the shape of the input 'x'"),
        (symbolic_trace(lambda *xs: xs[0]), "a.pt2", {}, r"unlike \*xs"),
        (symbolic_trace(lambda x: tl.check(tl.assert_shape(x, "n") > 9)), "a.pt2", {}, "pass an example"),
        (symbolic_trace(lambda x: tl.assert_shape(x, "n").size(0)), "a.onnx", {}, "only tensors.* int"),
    ],
)
def test_misuse(tmp_path, module, name, options, problem):
    with pytest.raises(tl.SpecError, match=problem):
        export(module, tmp_path / name, **options)
    assert os.listdir(tmp_path) == []


def test_a_size_of_which_no_guard_speaks_is_open_unless_the_file_fails_at_another(tmp_path):
    def pooled(x, weights):
        return (x * weights[..., None]).sum(1).squeeze(-1)

    export(trace(pooled, (torch.ones(2, 3, 4), torch.ones(2, 3))), path := tmp_path / "pooled.pt2")
    args = torch.rand(5, 7, 4), torch.rand(5, 7)
    assert_close(torch.export.load(path).module()(*args), pooled(*args))


def doubling(x):
    for _ in range(len(x)):
        x = torch.cat([x, x])
    return x


def rounded(x):
    return x * round(x.sum().item(), 1)


@pytest.mark.parametrize(
    ("model", "problem"),
    [
        (doubling, r"cannot export the loop at .*test_export.py:\d+: the shape of a value changes"),
        (rounded, r'(?s)test_export.py", line \d+, in rounded.*with other operations'),
    ],
)
def test_a_refusal_has_the_line(tmp_path, model, problem):
    with pytest.raises(tl.SpecError, match=problem):
        export(trace(model, (torch.ones(2),)), tmp_path / "model.pt2")


def test_an_argument_that_holds_itself_is_refused(tmp_path):
    (items := []).append(items)
    with pytest.raises(tl.SpecError, match=r"args\[0\] holds itself"):
        export(GUARDED, tmp_path / "model.pt2", (items,))
