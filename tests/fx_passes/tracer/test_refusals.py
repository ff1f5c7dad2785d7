import collections
import inspect
import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.proxy import TraceError

from fx_passes import trace
from fx_passes.testing import assert_traceable
from tensorlike import GuardError
from tests.fx_passes.tracer.support import Net, agrees, each, sequences


def counts(self, x):
    self.steps += 1  # here
    return x * (2 if self.steps % 2 else 3)


def remembers(self, x):
    self.history.append(x)  # here
    return x * len(self.history)


def shortens(self, x):
    self.window.pop()  # here
    return x


def toggles(self, x):
    self.flag = not self.flag  # here
    return x


def initialises(self, x):
    if self.scale is None:
        self.scale = x.std()  # here
    return x / self.scale


def accumulates(self, x):
    if self.scale is None:
        self.scale = torch.zeros(2)  # here
    self.scale[0] += x.sum()
    return x * self.scale[0]


def counts_in_numpy(self, x):
    self.visits[0] += 1  # here
    return x


def catches(self, x):
    try:
        return x.view(7, -1)  # here
    except RuntimeError:
        return x


def build(body):
    return Net(
        body,
        steps=0,
        settings={"rate": 1.0},
        history=[],
        window=collections.deque([torch.zeros(())] * 2, maxlen=2),
        flag=False,
        scale=None,
        visits=np.zeros(2),
        drop=nn.Dropout(),
        own=random.Random(0),
        numpy=np.random.default_rng(0),
        ticket=itertools.count(),
    )


STATEFUL = each(counts, remembers, shortens, toggles, initialises, accumulates)


@STATEFUL
def test_a_flat_graph_refuses_state_that_changes_its_path(function):
    with pytest.raises(TraceError, match=r"test_refusals\.py:\d+ .*\n.*# here\n.*leaves="):
        trace(build(function), sequences()[0], paths="flat")


@STATEFUL
def test_any_other_follows_that_state(function):
    assert_traceable(build(function), sequences()[0], tracer=trace)


INEXPRESSIBLE = each(
    counts_in_numpy,
    catches,
    lambda self, x: x * (np.random.default_rng().random() < 2),  # here
    lambda self, x: x * (next(self.ticket) > 100),  # here
    lambda self, x: torch.from_numpy(x.detach().numpy() * 2),  # here
    lambda self, x: x * float(np.asarray(x.detach()).sum()),  # here
    lambda self, x: x * len(str(x)),  # here
)


@INEXPRESSIBLE
def test_a_refusal_names_the_line_and_a_remedy(function):
    with pytest.raises(TraceError, match=r"test_refusals\.py:\d+ .*\n.*# here\n.*leaves="):
        trace(build(function), sequences()[0])


@pytest.mark.parametrize("function", [counts, remembers, catches, lambda self, x: x + random.random()])
def test_the_remedy_works(function):
    model = nn.Sequential(build(function), nn.Tanh())
    assert_traceable(model, *sequences(), tracer=lambda model, args: trace(model, args, leaves=[Net]))


def halved_if_large(x):
    return x / 2 if x.size(0) > 5 else x


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_traced_from_its_source_or_refused():
    scripted = torch.jit.script(halved_if_large)
    with pytest.raises(GuardError, match=r"x\.size\(0\) > 5"):
        trace(lambda x: scripted(x), sequences()[0])(*sequences()[1])
    compiled = torch.jit.CompilationUnit(inspect.getsource(halved_if_large)).halved_if_large
    with pytest.raises(TraceError, match="TorchScript"):
        trace(lambda x: compiled(x), sequences()[0])
    layer = torch.jit.script(nn.Linear(6, 2))
    torch.testing.assert_close(
        trace(nn.Sequential(layer), sequences()[0])(torch.ones(6)), layer(torch.ones(6))
    )


def test_operators_that_compiled_code_calls_are_refused():
    run = torch.jit.CompilationUnit(
        inspect.getsource(halved_if_large)
    ).halved_if_large.__call__  # bound early
    with pytest.raises(TraceError, match="an extension"):
        trace(lambda x: run(x), sequences()[1])


@pytest.mark.parametrize("name", ['a"b', "a\\b", "a\nb"])
def test_a_name_is_never_taken_for_code(name):
    with pytest.raises(TraceError, match="Rename it"):
        trace(nn.Sequential(collections.OrderedDict({name: nn.Tanh()})), sequences()[0])


def test_what_differs_between_two_runs_is_refused():
    with pytest.raises(TraceError, match="clock"):
        trace(lambda x: torch.tensor(time.perf_counter_ns()), sequences()[0])


def test_a_first_call_initialisation_traces_once_it_is_done():
    model = build(initialises)
    model(*sequences()[0])
    agrees(model, *sequences())


def test_a_cache_of_constants_is_no_state():
    def body(self, x):
        if self.scale is None:
            self.scale = torch.zeros(6)
            self.scale[::2] = 2
        return x * self.scale + self.settings.setdefault("table", torch.arange(6.0).sin())

    model, (x,) = build(body), sequences()[1]
    torch.testing.assert_close(trace(model, sequences()[0])(x), model(x))


@each(lambda self: torch.rand(6), lambda self: self.fc.bias.detach().clone())
def test_what_would_come_out_otherwise_later_is_no_cache(function):
    def body(self, x):
        self.scale = function(self) if self.scale is None else self.scale
        return x * self.scale

    with pytest.raises(TraceError, match=r"changes self\.scale(.|\n)*call the model once"):
        trace(build(body), sequences()[0], paths="flat")
    assert_traceable(build(body), *sequences(), tracer=trace)


def test_what_is_overwritten_before_it_is_read_is_no_state():
    def body(self, x):
        self.settings = {"policy": torch.distributions.Normal(x, 1.0)}
        return self.settings["policy"].entropy()

    agrees(build(body), *sequences())


def test_a_changed_input_is_no_state():
    def body(self, x):
        self.total = x.add_(1).detach().mean()
        return -x if x.sum() < 3 else x

    agrees(build(body), (torch.zeros(2),))


def test_printing_is_no_reason_to_refuse_or_to_pin(capsys):
    def function(x):
        print(f"{x.shape} {x.mean():.2f}", x)
        return x + 1

    agrees(function, *sequences())
