"""What `forward` stores, the graph stores too. What reaches it from outside is followed or refused."""

import collections
import copy
import datetime
import functools
import itertools
import os
import pathlib
import pickle
import queue
import sys
import time
import types
from time import monotonic

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.fx.proxy import TraceError
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import lower_guards, optimize, trace
from fx_passes._sandbox.differences import first_difference, flattened
from tests.fx_passes.tracer.support import Net, each

THIS = sys.modules[__name__]
CALLS, LATEST, LOG, TABLES, IS_REGISTERED, REGISTRY = 0, None, [], {}, False, []


class Head:
    def __init__(self):
        self.distribution = None

    def given(self, logits):
        self.distribution = Categorical(logits=logits)
        return self


def keeps_a_distribution(self, x):
    self.latest = Normal(self.fc(x), 1.0)
    return self.latest.mean


def keeps_it_in_a_helper(self, x):
    return self.head.given(self.fc(x)).distribution.probs


def keeps_numbers(self, x):
    self.stats["mean"], self.space.rows, self.shape = x.mean().item(), len(x), x.shape
    return x


def counts(self, x):
    self.steps += 1
    self.stats["calls"] += 1
    return x * self.steps


def anneals(self, x):
    self.rate = max(0.2, self.rate * 0.5)
    return x * self.rate


def resets(self, x):
    self.flag, self.steps, self.latest = False, 0, None
    return x if self.flag else x + self.steps


def remembers(self, x):
    self.history.append(x.detach().mean())
    return x


def slides_a_window(self, x):
    self.window.append(x.detach().mean())
    return x + sum(self.window)


def refills(self, x):
    self.history.clear()
    self.history.append(x.detach())
    return x


def carries_a_pair(self, x):
    first, second = self.pair
    self.pair = second, (first + x.mean()).detach()
    return x * second


def retunes_a_leaf(self, x):
    self.drop.p = self.rate * 0
    return self.drop(x)


def registers(self, x):
    self.register_buffer("seen", x.detach().mean(0))
    return x


def forgets(self, x):
    self.scratch = x + 1
    y = self.scratch
    del self.scratch
    return y


def starts_once(self, x):
    if not self.flag:
        self.flag = True
    return x


def build(body):
    torch.manual_seed(0)
    return Net(
        body,
        latest=None,
        head=Head(),
        stats={"calls": 0},
        space=types.SimpleNamespace(),
        steps=0,
        rate=1.0,
        flag=False,
        history=[],
        window=collections.deque([torch.zeros(())] * 2, maxlen=2),
        pair=(torch.zeros(()), torch.ones(())),
        drop=nn.Dropout(0.0),
    )


def state_of(model):
    own = {name: value for name, value in vars(model).items() if not name.startswith("_")}
    return flattened({**own, "buffers": dict(model.state_dict()), "p": model.drop.p}, "self")


STORING = each(
    keeps_a_distribution,
    keeps_it_in_a_helper,
    keeps_numbers,
    counts,
    anneals,
    resets,
    remembers,
    slides_a_window,
    refills,
    carries_a_pair,
    retunes_a_leaf,
    registers,
    forgets,
    starts_once,
)


@STORING
@pytest.mark.parametrize("then", [lambda traced: traced, optimize])
def test_the_model_ends_up_as_its_twin_does(function, then):
    model, twin = build(function), build(function)
    traced = then(trace(model, (torch.ones(4, 6),)))
    assert first_difference(state_of(twin), state_of(model)) is None
    loaded = pickle.loads(pickle.dumps(traced))
    for rows in (3, 5, 2, 4):
        x = torch.randn(rows, 6)
        expected = twin(x)
        assert_close((traced(x), loaded(x)), (expected, expected))
        assert first_difference(state_of(twin), state_of(model)) is None


def test_a_store_of_the_value_that_was_there_is_no_read():
    model = build(resets)
    traced = trace(model, (torch.ones(6),))
    model.flag, model.steps, model.latest = True, 7, "stale"
    assert_close(traced(torch.ones(6)), torch.ones(6))
    assert (model.flag, model.steps, model.latest) == (False, 0, None)


def test_what_is_stored_keeps_its_gradient_and_compiles():
    model, x = build(keeps_a_distribution), torch.randn(3, 6)
    torch.compile(trace(model, (torch.ones(4, 6),)), backend="eager")(x)
    model.latest.log_prob(x).sum().backward()
    assert model.fc.weight.grad is not None


@pytest.mark.parametrize("function", [keeps_a_distribution, remembers])
def test_a_lowered_module_stores_until_it_is_saved(function, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
    model, twin, x = build(function), build(function), torch.randn(3, 6)
    traced = trace(model, (x,))
    lowered = {target: lower_guards(traced, target) for target in ("fx", "script", "export")}
    for module in lowered.values():
        assert_close(module(x), twin(x))
        assert first_difference(state_of(twin), state_of(model)) is None
    saved = pickle.loads(pickle.dumps(lowered["fx"])), torch.jit.script(lowered["script"])
    exported = torch.export.export(lowered["export"], (x,)).module()
    assert first_difference(state_of(twin), state_of(model)) is None
    assert_close([module(x) for module in (*saved, exported)], [twin(x)] * 3)


@pytest.mark.parametrize("function", [counts, carries_a_pair, slides_a_window])
def test_lowering_refuses_a_store_that_the_next_call_reads(function):
    with pytest.raises(tl.SpecError, match="would lose the assignment"):
        lower_guards(trace(build(function), (torch.ones(6),)))


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask, self.width, self.rate = None, 6, 2.0

    @functools.cached_property
    def scale(self):
        return self.width**-0.5

    def forward(self, x):
        if self.mask is None:
            self.mask = torch.arange(self.width) % 2
        return x * self.mask * self.scale * self.rate


def test_a_cache_may_be_filled_but_not_with_something_else():
    model, x = Cached(), torch.ones(6)
    traced = trace(model, (x,))
    for model.rate in (2.0, 3.0, 4.0):
        assert_close(traced(x), model(x))
    model.mask[0] = 5
    with pytest.raises(tl.GuardError, match=r"self\.mask"):
        traced(x)


def counts_globally(x):
    global CALLS, LATEST
    CALLS += 1
    LATEST = x * 2
    LOG.append(len(x))
    return x * CALLS


def test_globals_are_stored_and_tracing_leaves_them_alone(monkeypatch):
    for name, value in {"CALLS": 0, "LATEST": None, "LOG": []}.items():
        monkeypatch.setattr(THIS, name, value)
    traced = trace(counts_globally, (torch.ones(2),))
    assert (CALLS, LATEST, LOG) == (0, None, [])
    assert [traced(torch.ones(rows)).sum() for rows in (1, 3)] == [1, 6]
    assert (CALLS, LATEST.tolist(), LOG) == (2, [2, 2, 2], [1, 3])


def test_a_cell_is_stored():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * calls

    traced = trace(function, (torch.ones(1),))
    assert [traced(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3] and calls == 3


def sets_up_once(x):
    global IS_REGISTERED
    if not IS_REGISTERED:
        IS_REGISTERED = True
        os.mkdir(REGISTRY[0])
    if "ramp" not in TABLES:
        TABLES["ramp"] = torch.arange(6.0)
    return x + TABLES["ramp"]


def test_what_is_set_up_once_is_not_set_up_again(monkeypatch, tmp_path):
    for name, value in {"IS_REGISTERED": False, "TABLES": {}, "REGISTRY": [str(tmp_path / "made")]}.items():
        monkeypatch.setattr(THIS, name, value)
    assert_close(trace(sets_up_once, (torch.ones(6),))(torch.zeros(6)), sets_up_once(torch.zeros(6)))


CYCLE = itertools.cycle([1.0])


@each(
    lambda x: x * (time.time() > 0),  # here
    lambda x: x if monotonic() > 0 else -x,  # here
    lambda x: x * (datetime.datetime.now().year > 0),  # here
    lambda x: x * len(pathlib.Path(__file__).read_text()),  # here
    lambda x: x * os.path.exists(__file__),  # here
    lambda x: x * next(CYCLE),  # here
)
def test_what_comes_from_outside_is_refused_with_its_line(function):
    with pytest.raises(TraceError, match=r"# here\n.*as an argument"):
        trace(function, (torch.ones(2),))


def test_timing_a_call_is_no_reason_to_refuse():
    def function(x):
        start = time.perf_counter()
        y = x + 1
        print(f"took {time.perf_counter() - start:.3f} s")
        return y

    assert_close(trace(function, (torch.ones(2),))(torch.zeros(3)), torch.ones(3))


def test_the_environment_is_assumed(monkeypatch):
    traced = trace(lambda x: x * float(os.environ.get("TL_TEST_GAIN", "2")), (torch.ones(2),))
    monkeypatch.setenv("TL_TEST_OTHER", "1")
    assert traced(torch.ones(1)).item() == 2
    monkeypatch.setenv("TL_TEST_GAIN", "3")
    with pytest.raises(tl.GuardError, match="TL_TEST_GAIN"):
        traced(torch.ones(1))


def test_a_closure_over_the_call_is_refused():
    def body(self, x):
        self.latest = lambda: x
        return x

    for function in (body, lambda self, x: functools.partial(torch.add, x)):
        with pytest.raises(TraceError, match=r"self\.latest|second call"):
            trace(build(function), (torch.ones(6),))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x


def test_what_a_leaf_stores_is_read_after_its_call():
    model = Net(lambda self, x: self.counter(x) * self.counter.calls, counter=Counting())
    traced = trace(model, (torch.ones(1),), leaves=[Counting])
    twin = copy.deepcopy(traced)
    assert [module(torch.ones(1)).item() for module in (traced, traced, twin)] == [1, 2, 1]


@pytest.mark.parametrize("counts", [collections.Counter(), collections.defaultdict(int)])
def test_a_counter_that_starts_absent_is_followed(counts):
    def body(self, x):
        self.counts["calls"] += 1
        return x

    model, x = Net(body, counts=counts), torch.ones(6)
    traced = trace(model, (x,))
    traced(x), traced(x), traced(x)
    assert counts == {"calls": 3}


def test_a_cache_that_was_filled_from_a_number_holds_only_for_that_number():
    def body(self, x):
        if self.table is None:
            self.table = torch.ones(6) * self.scale
        return x * self.table

    model = Net(body, table=None, scale=2.0)
    traced = trace(model, (torch.ones(6),))
    assert_close(traced(torch.ones(6)), torch.full((6,), 2.0))
    model.scale = 3.0
    with pytest.raises(tl.GuardError, match=r"self\.scale is 2\.0"):
        traced(torch.ones(6))


def test_flags_layers_sets_and_windows_are_stored_too():
    def body(self, x):
        self.frozen.eval()
        self.chosen = self.fc
        self.warned.add("once")
        self.recent.append(x.sum().item())
        return self.chosen(self.frozen(x))

    members = {"chosen": None, "warned": set(), "recent": collections.deque(maxlen=100)}
    model, x = Net(body, frozen=nn.Sequential(nn.Dropout()), **members), torch.ones(6)
    twin, traced = copy.deepcopy(model), trace(model, (x,))
    for scale in (1, 2):
        assert_close(traced(x * scale), twin(x * scale))
    assert [module.training for module in model.modules()] == [module.training for module in twin.modules()]
    assert model.chosen is model.fc and list(model.state_dict()) == list(twin.state_dict())
    assert (model.warned, model.recent) == (twin.warned, twin.recent)


def test_a_queue_is_refused_and_left_empty():
    model = Net(lambda self, x: (self.outbox.put(1), x)[1], outbox=queue.Queue())
    with pytest.raises(TraceError, match=r"self\.outbox, a Queue"):
        trace(model, (torch.ones(6),))
    assert model.outbox.empty()
