"""`lower_guards(target="onnx")` with `torch.onnx.export`, run in onnxruntime."""

import io
import pickle
from typing import Annotated

import onnxruntime
import pytest
import torch
from torch import Tensor, nn
from torch.fx import symbolic_trace
from torch.fx.passes.split_module import split_module
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import lower_guards, trace

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore:.*axis name"
)
LEVELS = list(onnxruntime.GraphOptimizationLevel.__members__.values())


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(3, 4)

    @tl.checked
    def forward(
        self,
        obs: Annotated[Tensor, tl.Spec("batch width", low=-5)],
        action: Annotated[Tensor, tl.Spec("batch", dtype=torch.int64)],
        scale: Annotated[Tensor, tl.Spec("#batch", dtype=torch.int64, one_of=[1, 2])],
    ):
        tl.check((obs.dim() == 1) | (obs.shape[0] < 9), "a small batch")
        tl.assert_index(action, 4)
        q = tl.assert_finite(self.body(obs).relu_())
        return q.gather(1, action[:, None])[:, 0] * scale, obs * 2


def inputs(batch=2, **changes):
    ones = torch.ones(batch, dtype=torch.int64)
    return {"obs": torch.rand(batch, 3), "action": ones * 3, "scale": ones * 2, **changes}


def exported(module, example, shapes=None):
    program = torch.onnx.export(module.eval(), tuple(example), dynamic_shapes=shapes, verbose=False)
    return program.model_proto.SerializeToString()


def runner(data, level=LEVELS[-1]):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = level, 4
    session = onnxruntime.InferenceSession(data, options)

    def run(outputs=None, **tensors):
        arrays = session.run(outputs, {name: tensor.numpy() for name, tensor in tensors.items()})
        return tuple(map(torch.as_tensor, arrays))

    return run, session


@pytest.fixture(scope="module")
def critic():
    model = Critic()
    lowered = lower_guards(symbolic_trace(model), "onnx")
    shapes = lowered.meta["dynamic_shapes"]
    assert shapes == {"obs": {0: "batch"}, "action": {0: "batch"}, "scale": {0: "batch"}}
    return model, exported(pickle.loads(pickle.dumps(lowered)), inputs().values(), shapes)


REJECTED = {
    r"action: expected \[batch\]": inputs(action=torch.zeros(1, dtype=torch.int64)),
    r"scale: expected \[#batch\]": inputs(scale=torch.ones(3, dtype=torch.int64)),
    r"scale: expected values among \[1, 2\]": inputs(scale=torch.tensor([1, 3])),
    "obs: expected values of at least -5": inputs(obs=torch.full((2, 3), -6.0)),
    "a small batch": inputs(9),
    r"action: expected .*; guard at .*test_lower_onnx.py:\d+ in .*forward": inputs(
        action=torch.tensor([0, 4])  # on which `gather` would fail too, with an error of its own
    ),
    r"relu_\(\): expected finite": inputs(obs=torch.full((2, 3), torch.inf)),
}


@pytest.mark.parametrize("level", LEVELS, ids=lambda level: level.name)
def test_onnxruntime_agrees_and_names_the_guard_that_rejects(critic, level):
    model, data = critic
    run, session = runner(data, level)
    assert session.get_inputs()[0].shape == ["batch", 3]
    for good in (inputs(0), inputs(1), inputs(8)):
        assert_close(run(**good), model(**good))
    for words, bad in REJECTED.items():
        with pytest.raises(tl.GuardError):
            model(**bad)
        with pytest.raises(Exception, match=words):
            run([session.get_outputs()[1].name], **bad)  # which itself needs none of the guards


def test_the_module_also_runs_in_python():
    model = Critic()
    lowered, good = lower_guards(trace(model, (), inputs()), "onnx"), inputs(5)
    assert_close(lowered(**good), model(**good))
    for words, bad in REJECTED.items():
        with pytest.raises(AssertionError, match=words):
            lowered(**bad)


def test_a_partition_of_guards_and_sizes_that_export_equates():
    def shift(x, y):
        tl.assert_finite(x)
        return (x + y) / y.shape[0]

    parts = split_module(symbolic_trace(shift), nn.Module(), lambda node: int(node.name != "match"))
    data = exported(lower_guards(parts, "onnx"), (torch.ones(2), torch.ones(2)), ({0: "n"}, {0: "n"}))
    run, _ = runner(data)
    assert_close(run(x=torch.ones(4), y=torch.ones(4))[0], torch.full((4,), 0.5))
    with pytest.raises(Exception, match="x: expected finite"):
        run(x=torch.ones(4) / 0, y=torch.ones(4))
    with pytest.raises(Exception, match=r"holds only if y.shape\[0\] == x.shape\[0\]"):
        run(x=torch.ones(4), y=torch.ones(1))  # it would divide by the size of x


class Plain(nn.Module):
    def __init__(self, guard):
        super().__init__()
        self.guard = guard

    def forward(self, x, y):
        self.guard(x, y)
        return x + y.sum()


@pytest.mark.parametrize(
    "module",
    [
        Plain(lambda x, y: tl.assert_finite(x)),
        symbolic_trace(Plain(tl.assert_same_shape)),
        lower_guards(symbolic_trace(Plain(lambda x, y: tl.assert_finite(x))), "export"),
    ],
    ids=["values", "sizes", "another target"],
)
def test_guards_that_onnx_would_drop_stop_the_export(module):
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"(?s)ONNX would drop.*target='onnx'"):
        exported(module, (torch.ones(2), torch.ones(2)), ({0: "n"}, {0: "n"}))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", [None, "fx", "onnx"])
def test_the_exporter_that_uses_torchscript_is_stopped_too(target):
    model = Plain(lambda x, y: tl.assert_finite(x))
    module = model if target is None else lower_guards(symbolic_trace(model), target)
    with pytest.raises(tl.SpecError, match="would drop"):
        torch.onnx.export(module, (torch.ones(2), torch.ones(2)), io.BytesIO(), dynamo=False)
