import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tensorlike as tl
from fx_passes import trace
from fx_passes.testing import assert_traceable
from tests.fx_passes.tracer import test_meaning as bodies
from tests.fx_passes.tracer.support import Net, sequences

EXAMPLES = sequences()[:2]


def guarded(self, x):
    dims = tl.Dims()
    dims.check(tl.assert_is_tensor_like(x), "batch length 6")
    return self.norm(self.fc(x).view(dims["batch"] * dims["length"], 6))


@pytest.mark.parametrize("tracer", [torch.fx.symbolic_trace, torch.fx.Tracer, torch.fx.Tracer(), trace])
def test_a_sound_model_passes_and_is_left_alone(tracer):
    model = Net(guarded, norm=nn.BatchNorm1d(6)).eval()
    state, random_state = (
        copy.deepcopy(model.state_dict()),
        (torch.get_rng_state().tolist(), random.getstate()),
    )
    assert_traceable(model, *EXAMPLES, rejects=[(torch.ones(4, 6),), ([1.0],)], tracer=tracer)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert (torch.get_rng_state().tolist(), random.getstate()) == random_state
    assert not model.norm.training and model.fc.weight.grad is None


def counts(self, x):
    self.total += 1
    return self.fc(x)


def writes_and_discards(self, x):
    y = self.fc(x)
    y.clamp_(min=0)
    return y


def uses_a_frozen_target(self, x):
    with torch.no_grad():
        target = self.fc(x * 2)
    return self.fc(x) * target


@pytest.mark.parametrize(
    ("body", "explanation"),
    [
        (
            lambda self, x: x * 2 if isinstance(x, Tensor) else x,
            r"Net differs .* on call 1 \(example 1\), result",
        ),
        (lambda self, x: F.dropout(x, 0.5, self.training), r"Net in eval\(\) differs .* result"),
        (lambda self, x: x + torch.rand(6), "result differs"),
        (lambda self, x: x + random.random(), "result differs"),
        (lambda self, x: bodies.reverse(self.fc(x), 2.0), "the gradient of fc.weight differs"),
        (lambda self, x: bodies.reverse(x, 2.0), r"the gradient of args\[0\] differs"),
        (uses_a_frozen_target, "the gradient of fc.weight differs"),
        (bodies.casts, "has dtype torch.bfloat16 eagerly and torch.float32 when traced"),
        (bodies.updates_a_view, "result differs"),
        (writes_and_discards, "after dead-code elimination differs"),
        (counts, "self.total differs"),
        (lambda self, x: x.mul_(2) if isinstance(x, Tensor) else x * 2, r"args\[0\] differs"),
        (lambda self, x: x / len(x), r"Net cannot be traced: RuntimeError: 'len'"),
    ],
)
def test_the_stock_tracers_faults_are_caught_and_explained(body, explanation):
    with pytest.raises(AssertionError, match=explanation):
        assert_traceable(Net(body), *EXAMPLES)


def test_a_none_test_is_caught():
    def function(x, mask=None):
        return x if mask is None else x * mask

    with pytest.raises(AssertionError, match="raises where the model does not: TypeError"):
        assert_traceable(function, EXAMPLES[0])


def test_a_fault_that_only_pickling_brings_is_caught():
    def tracer(model, args):
        traced = trace(model, args)
        return torch.fx.GraphModule(traced, traced.graph)  # which is saved as code

    with pytest.raises(AssertionError, match="after pickling differs"):
        assert_traceable(Net(uses_a_frozen_target), *EXAMPLES, tracer=tracer)


def test_a_check_that_tracing_drops_is_caught():
    def function(x):
        assert not isinstance(x, Tensor) or x.dim() == 3
        return x

    with pytest.raises(AssertionError, match=r"traced function accepts rejects\[0\]"):
        assert_traceable(function, *EXAMPLES, rejects=[(torch.ones(2),)])
    with pytest.raises(AssertionError, match=r"rejects\[0\] is accepted by the model itself"):
        assert_traceable(function, *EXAMPLES, rejects=EXAMPLES)


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        (EXAMPLES[0], {}, "each example must be a tuple"),
        (EXAMPLES, {"rejects": EXAMPLES[0]}, "each of rejects must be a tuple"),
        ((), {}, "pass example inputs"),
        (EXAMPLES, {"tracer": "stock"}, "tracer must be"),
        (EXAMPLES, {"tracer": torch.fx.Tracer().trace}, "must return a GraphModule"),
    ],
)
def test_misuse(examples, options, message):
    with pytest.raises(tl.SpecError, match=message):
        assert_traceable(nn.Tanh(), *examples, **options)


def test_an_example_keeps_the_attributes_of_its_tensors():
    x = torch.ones(2)
    x.offset = torch.full((2,), 3.0)
    assert_traceable(lambda x: x + x.offset, (x,))
