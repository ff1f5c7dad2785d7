import builtins
import contextlib
import copy
import functools
import gc
import random
import sys
import threading
import weakref

import einops
import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.proxy import TraceError

from fx_passes import trace
from fx_passes._doctor.diagnose import diagnose
from tests.fx_passes.tracer.support import Net, sequences


def busy(self, x):
    x.mul_(2)
    self.total += 1
    self.last = x.mean()
    return self.norm(self.fc(x).mT) + torch.rand(1) * len(x)


def refused(self, x):
    self.notes.append(random.random() + np.random.rand())
    return busy(self, x)


def broken(self, x):
    torch.set_grad_enabled(False)
    raise KeyError(refused(self, x))


def namespaces():
    owners = (builtins, torch, random, np.random, nn.Module, nn.Parameter, torch.no_grad, torch.autocast)
    return (
        [dict(vars(owner)) for owner in owners],
        busy.__code__,
        sys.gettrace(),
        gc.isenabled(),
        torch.is_grad_enabled(),
    )


def draws():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.parametrize("tool", [trace, diagnose])
@pytest.mark.parametrize("body", [busy, refused, broken])
def test_everything_is_as_before(tool, body):
    model, (x,) = Net(body, norm=nn.BatchNorm1d(6), notes=[]), sequences()[0]
    tool(Net(lambda self, x: x), (x,))  # whatever is imported on first use
    state, attributes, values = copy.deepcopy(model.state_dict()), dict(vars(model)), x.clone()
    before = namespaces(), draws()
    with contextlib.suppress(TraceError, KeyError):
        tool(model, (x,))
    assert (namespaces(), draws()) == before
    torch.testing.assert_close((model.state_dict(), x), (state, values), rtol=0, atol=0)
    assert vars(model) == attributes and model.notes == []


def test_structured_examples_are_as_before():
    example = {"x": [torch.ones(2)], "n": 3}
    trace(lambda d: d.update(y=d["x"].pop().add_(d["n"])), (example,))
    assert list(example) == ["x", "n"] and example["x"][0].tolist() == [1, 1] and type(example["n"]) is int


def test_a_pending_backward_still_works():
    model = Net(lambda self, x: x * self.total.add_(1))
    x = torch.ones(6, requires_grad=True)
    loss = model(x).sum()
    trace(model, (x,))
    loss.backward()
    assert x.grad.tolist() == [1] * 6


@pytest.mark.filterwarnings("ignore:tracing pins")
def test_caches_hold_nothing_of_a_trace():
    @functools.lru_cache
    def layout(length):
        return length, torch.arange(length)

    def function(x):
        return einops.rearrange(x, "b t d -> b d t") + layout(x.shape[1])[1]

    (x,) = sequences()[0]
    for _ in range(2):
        torch.testing.assert_close(trace(function, (x,))(x), x.mT + torch.arange(5))
    assert type(layout(5)[0]) is int
    torch.testing.assert_close(function(x), x.mT + torch.arange(5))


def test_the_result_holds_the_model_but_not_the_example():
    model, (x,) = Net(lambda self, x: self.fc(x) / len(x)), sequences()[0]
    traced, references = trace(model, (x,)), [weakref.ref(model), weakref.ref(x)]
    del model, x
    gc.collect()
    assert references[1]() is None
    assert traced(torch.ones(2, 6)).shape == (2, 6)
    del traced
    gc.collect()
    assert references[0]() is None


def test_other_threads_run_eagerly_meanwhile():
    seen = []

    def elsewhere():
        with torch.no_grad():
            y = model.inner(torch.ones(3, 6))
        seen.append((type(len(y)), type(y.shape), y.requires_grad, model.inner.training, random.random() < 1))

    def body(self, x):
        if threading.current_thread() is threading.main_thread():
            thread = threading.Thread(target=OUTSIDE[0])
            thread.start()
            thread.join()
        return self.inner(x)

    model = Net(body, inner=Net(lambda self, x: self.fc(x) / len(x) * self.training))
    OUTSIDE[:] = [elsewhere]
    traced = trace(model, sequences()[0])
    assert set(seen) == {(int, torch.Size, False, True, True)}
    assert sum(node.op == "call_module" for node in traced.graph.nodes) == 1


OUTSIDE = []  # out of the model's reach, so that the tracer does not undo what the other thread notes
