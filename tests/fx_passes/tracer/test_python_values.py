"""A traced module follows the Python values that its model reads, or says which of them has changed."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import math
import multiprocessing
import pickle
import sys
import threading
import types
import weakref

import numpy as np
import pydantic
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import list_guards, optimize, strip_guards, trace
from tests.fx_passes.tracer.support import Net, each

X = torch.linspace(-2, 2, 24).reshape(4, 6)
RATE, SETTINGS, SHIFT, GREEDY = 0.5, {"rate": 0.5, "name": "first"}, torch.ones(6), False
THIS = sys.modules[__name__]


class Mode(enum.Enum):
    SOFT, HARD = 1, 2


@dataclasses.dataclass
class Config:
    rate: float = 0.5
    name: str = "first"
    shared = 0.5

    @property
    def doubled(self):
        return self.rate * 2

    def decayed(self, steps):
        return self.rate * math.exp(-steps / 10)


class Slotted:
    __slots__ = ("rate",)

    def __init__(self):
        self.rate = 0.5


class Dotted(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def build(body):
    return Net(
        body,
        rate=0.5,
        steps=3,
        greedy=False,
        mode=Mode.SOFT,
        name="first",
        limit=None,
        act=torch.tanh,
        config=Config(),
        slotted=Slotted(),
        space=types.SimpleNamespace(rate=0.5, name="first", inner=types.SimpleNamespace(rate=0.5)),
        options=argparse.Namespace(rate=0.5),
        table={"rate": 0.5, "name": "first"},
        dotted=Dotted(rate=0.5),
        counts=collections.defaultdict(float, rate=0.5),
        rates=[0.25, 0.5],
        bounds=(-1.0, 1.0),
        mean=np.ones(6, np.float32),
        numpy_rate=np.float64(0.5),
        offset=torch.ones(6),
        inner=Net(lambda self, x: x * self.rate, rate=0.5),
        drop=nn.Dropout(0.0),
    )


def assign(path, value):
    def change(model):
        exec(f"model.{path} = value", {"model": model, "value": value})

    return change


def aliased(self, x):
    space, table = self.space, self.table
    return x * space.rate + table["rate"]


FOLLOWED = [
    (lambda self, x: x * self.rate, "rate", 0.1),
    (lambda self, x: x / self.rate, "rate", 3),
    (lambda self, x: self.rate * x + (1 - self.rate), "rate", np.float64(0.1)),
    (lambda self, x: x * self.steps, "steps", 2.5),
    (lambda self, x: x * int(self.steps), "steps", 2.5),
    (lambda self, x: x * max(0.05, 1 - self.steps / 10), "steps", 20),
    (lambda self, x: x * math.exp(-self.steps / 5), "steps", 7),
    (lambda self, x: x * np.exp(-self.steps / 5), "steps", 7),
    (lambda self, x: x * self.rate if self.rate > 0 else x, "rate", 0.1),
    (lambda self, x: x * self.rate if isinstance(self.rate, float) else x, "rate", np.float64(0.1)),
    (lambda self, x: x * getattr(self, "rate"), "rate", 0.1),  # noqa: B009
    (lambda self, x: x * vars(self)["rate"], "rate", 0.1),
    (lambda self, x: x[:, : self.steps], "steps", 5),
    (lambda self, x: x.view(len(x), self.steps, -1), "steps", 2),
    (lambda self, x: x + torch.full((6,), self.rate) + torch.tensor(self.rate), "rate", 0.1),
    (lambda self, x: F.leaky_relu(x, self.rate), "rate", 0.1),
    (lambda self, x: torch.distributions.Normal(x, self.rate).entropy(), "rate", 2),
    (lambda self, x: x * self.numpy_rate, "numpy_rate", 0.1),
    (lambda self, x: x * self.config.rate, "config.rate", 0.1),
    (lambda self, x: x * self.config.rate, "config", Config(0.1)),
    (lambda self, x: x * self.config.doubled, "config.rate", 0.1),
    (lambda self, x: x * self.config.decayed(self.steps), "config.rate", 0.1),
    (lambda self, x: x * self.config.shared, "config.shared", 0.1),
    (lambda self, x: x * self.slotted.rate, "slotted.rate", 0.1),
    (lambda self, x: x * self.space.inner.rate, "space.inner.rate", 0.1),
    (lambda self, x: x * self.options.rate, "options.rate", 0.1),
    (aliased, "space.rate", 0.1),
    (aliased, "table['rate']", 0.1),
    (lambda self, x: x * self.table["rate"], "table", {"rate": 0.1}),
    (lambda self, x: x * self.table.get("rate", 1), "table['rate']", 0.1),
    (lambda self, x: x * sum(v for v in self.counts.values()), "counts['rate']", 0.1),
    (lambda self, x: x * self.dotted.rate, "dotted['rate']", 0.1),
    (lambda self, x: x * self.rates[-1], "rates", [1.0, 2.0, 3.0]),
    (lambda self, x: x * sum(self.rates), "rates[0]", 2.0),
    (lambda self, x: x.clamp(*self.bounds), "bounds", (0.0, 0.5)),
    (lambda self, x: x - torch.as_tensor(self.mean), "mean", np.arange(6, dtype=np.float32)),
    (lambda self, x: x - torch.from_numpy(self.mean), "mean[2]", 7),
    (lambda self, x: x + self.offset, "offset", torch.arange(6.0)),
    (lambda self, x: self.inner(x), "inner.rate", 0.1),
    (lambda self, x: x * self.drop.p, "drop.p", 0.1),
    (lambda self, x: tl.assert_in_range(x * 0, -self.rate, self.rate), "rate", 0.1),
    # What the model does not read may change.
    (lambda self, x: x * self.rate, "name", "second"),
    (lambda self, x: x * self.config.rate, "config.name", "second"),
    (lambda self, x: x * self.space.rate, "space.name", "second"),
    (lambda self, x: x * self.table["rate"], "table['other']", None),
]


@pytest.mark.parametrize(("body", "path", "value"), FOLLOWED)
def test_a_number_is_read_on_every_call(body, path, value):
    model = build(body)
    traced = trace(model, (X,))
    for _ in range(3):  # the third runs generated code
        assert_close(traced(X), model(X))
    assign(path, copy.deepcopy(value))(model)
    for module in (traced, copy.deepcopy(traced), pickle.loads(pickle.dumps(traced))):
        assert_close(module(X), model(X))


DECIDING = [
    (lambda self, x: x if self.greedy else -x, "greedy", True),
    (lambda self, x: x if self.limit is None else x.clamp(max=self.limit), "limit", 0.5),
    (lambda self, x: x if self.rate is None else -x, "rate", None),
    (lambda self, x: x if self.offset is None else -x, "offset", None),
    (lambda self, x: x if self.name == "first" else -x, "name", "second"),
    (lambda self, x: x if self.mode is Mode.SOFT else -x, "mode", Mode.HARD),
    (lambda self, x: x if self.rate > 0.25 else -x, "rate", 0.1),
    (lambda self, x: x if 2 < self.steps < 4 and self.steps == 3 else -x, "steps", 3.5),
    (lambda self, x: x if isinstance(self.steps, int) else -x, "steps", 3.0),
    (lambda self, x: x if type(self.rate) is float else -x, "rate", 1),
    (lambda self, x: sum(x * n for n in range(self.steps)), "steps", 4),
    (lambda self, x: x * len(f"{self.steps}"), "steps", 10),
    (lambda self, x: self.act(x), "act", torch.relu),
    (lambda self, x: x * getattr(self, "bonus", 1), "bonus", 2),
    (lambda self, x: x if hasattr(self.config, "bonus") else -x, "config.bonus", 2),
    (lambda self, x: x * getattr(self.space, "bonus", 1), "space.bonus", 2),
    (lambda self, x: x * self.table.get("bonus", 1), "table['bonus']", 2),
    (lambda self, x: x if "bonus" in self.table else -x, "table['bonus']", 2),
    (lambda self, x: x if self.config.name == "first" else -x, "config.name", "second"),
    (lambda self, x: x * sum(self.rates), "rates", [1.0]),
    (lambda self, x: x * float(np.sqrt(self.mean).sum()), "mean[0]", 9),
    (lambda self, x: x if isinstance(self.drop, nn.Dropout) else -x, "drop", nn.Identity()),
    (lambda self, x: x * self.fc.weight.shape[0], "fc", nn.Linear(6, 2)),
    (lambda self, x: self.inner(x), "inner.forward", torch.neg),
]


@pytest.mark.parametrize(("body", "path", "value"), DECIDING)
@pytest.mark.parametrize("calls", [0, 3])
def test_what_decides_is_assumed(body, path, value, calls):
    model = build(body)
    traced = trace(model, (X,))
    for _ in range(calls):
        assert_close(traced(X), model(X))
    assign(path, value)(model)
    name = path.partition("[")[0].rpartition(".")[2].replace("bonus", "bonus|space")
    for module in (traced, copy.deepcopy(traced), torch.fx.Interpreter(traced).run):
        with pytest.raises(tl.GuardError, match=rf"(?s)({name}).*assumed at .*\.py:\d+"):
            module(X)


def test_an_assumption_holds_again_and_is_listed_and_can_be_stripped():
    model = build(lambda self, x: x if self.greedy else -x)
    traced = trace(model, (X,))
    assert "self.greedy is False" in [guard.description for guard in list_guards(traced) if guard.assumed]
    traced.greedy = True
    with pytest.raises(tl.GuardError, match=r"self\.greedy is False, but it is True\n.*trace it again"):
        strip_guards(traced)(X)
    assert_close(strip_guards(traced, assumptions=True)(X), -X)
    model.greedy = False
    assert_close(traced(X), -X)


def helper(x):
    return x * RATE


def imports(x):
    from tests.fx_passes.tracer.test_python_values import RATE

    return x * RATE


@each(
    helper,
    imports,
    lambda x: helper(x) + 1,
    lambda x: x * THIS.RATE,
    lambda x: x * globals()["RATE"],
    lambda x: x * SETTINGS["rate"],
    lambda x: x + SHIFT,
    lambda x: x * Config.shared,
    lambda x: x * Config().shared,
    lambda x: x * helper.gain,
)
def test_globals_and_classes(function, monkeypatch):
    monkeypatch.setitem(sys.modules, "tests.fx_passes.tracer.test_python_values", THIS)
    monkeypatch.setattr(helper, "gain", 0.5, raising=False)
    traced = trace(lambda x: function(x), (X,))
    saved, before = pickle.dumps(traced), function(X)
    monkeypatch.setattr(THIS, "RATE", 3)
    monkeypatch.setattr(THIS, "SHIFT", torch.zeros(6))
    monkeypatch.setitem(SETTINGS, "rate", 3)
    monkeypatch.setitem(SETTINGS, "name", "second")
    monkeypatch.setattr(Config, "shared", 3)
    helper.gain = 3
    assert not function(X).equal(before)
    assert_close((traced(X), copy.deepcopy(traced)(X)), (function(X), function(X)))
    assert_close(pickle.loads(saved)(X), before)


@pytest.mark.parametrize(("name", "value"), [("GREEDY", True), ("helper", torch.neg)])
def test_a_global_that_decides_or_is_defined_anew(name, value, monkeypatch):
    traced = trace(lambda x: x if GREEDY else helper(x), (X,))
    monkeypatch.setattr(THIS, name, value)
    with pytest.raises(tl.GuardError, match=name):
        traced(X)


def test_a_method_that_is_defined_anew(monkeypatch):
    traced = trace(build(lambda self, x: x * self.config.decayed(1)), (X,))
    monkeypatch.setattr(Config, "decayed", lambda self, steps: 0)
    with pytest.raises(tl.GuardError, match=r"Config\.decayed"):
        traced(X)


def test_a_global_that_is_only_printed_may_change(monkeypatch):
    def function(x):
        print(SETTINGS["name"])
        if GREEDY:
            return x * len(SETTINGS["name"])
        return x

    traced = trace(function, (X,))
    monkeypatch.setitem(SETTINGS, "name", "second")
    assert_close(traced(X), X)


@pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.no_grad(), tl.checked, functools.partial, functools.singledispatch]
)
def test_a_closure(wrap):
    rate, greedy = 0.5, False

    def scale(x):
        return x if greedy else x * rate

    wrapped = wrap(scale)
    traced = trace(Net(lambda self, x: wrapped(x)), (X,))
    rate = 0.1
    assert_close(traced(X), X * 0.1)
    greedy = True
    with pytest.raises(tl.GuardError, match="greedy"):
        traced(X)


class Agent:
    def __init__(self):
        self.net, self.epsilon = nn.Linear(6, 2), 0.5

    def act(self, x):
        return self.net(x) * self.epsilon


def test_a_method_of_an_object_that_is_no_module():
    agent = Agent()
    traced = trace(agent.act, (X,))
    agent.epsilon, agent.net = 0.1, nn.Linear(6, 3)
    assert_close(traced(X), agent.act(X))
    twin, loaded, expected = copy.deepcopy(traced), pickle.loads(pickle.dumps(traced)), agent.act(X)
    traced.epsilon, traced.net = 0.2, nn.Linear(6, 4)
    assert agent.epsilon == 0.2 and agent.net is traced.net
    assert_close((traced(X), twin(X), loaded(X)), (agent.act(X), expected, expected))


def test_values_that_the_standard_library_holds():
    shared, local, variable = multiprocessing.Value("d", 0.5), threading.local(), contextvars.ContextVar("v")
    local.rate = 0.5
    variable.set(0.5)
    traced = trace(lambda x: x * local.rate * variable.get() * shared.value, (X,))
    local.rate = 2.0
    assert_close(traced(X), X * 0.5)
    variable.set(1.0)
    with pytest.raises(tl.GuardError, match="variable"):
        traced(X)
    variable.set(0.5)
    shared.value = 1.0
    with pytest.raises(tl.GuardError, match="shared"):
        traced(X)


def test_one_tensor_in_two_places_may_become_two():
    model = build(lambda self, x: x * self.offset + self.other)
    model.other = model.offset
    traced = trace(model, (X,))
    model.other = torch.zeros(6)
    assert_close(traced(X), model(X))


def test_a_saved_module_has_values_of_its_own_that_can_be_set():
    model = build(lambda self, x: self.inner(x) * self.config.rate if not self.greedy else x)
    for module in (
        pickle.loads(pickle.dumps(optimize(trace(model, (X,))))),
        copy.deepcopy(trace(model, (X,))),
    ):
        module.inner.rate, module.config.rate = 2.0, 3.0
        assert_close((module(X), model(X)), (X * 6, X / 4))
        module.greedy = True
        with pytest.raises(tl.GuardError, match="greedy"):
            module(X)


def test_a_model_that_cannot_be_copied_still_gives_a_copy():
    model = build(lambda self, x: x * self.rate)
    model.lock = threading.Lock()
    twin = copy.deepcopy(trace(model, (X,)))
    model.rate = 2.0
    assert_close(twin(X), X / 2)


def test_compiled_code_follows_too():
    model = build(lambda self, x: x * self.config.rate * RATE if not self.greedy else x)
    compiled = torch.compile(trace(model, (X,)), backend="eager", fullgraph=True)
    for rate in (0.5, 0.25):
        model.config.rate = rate
        assert_close(compiled(X), model(X))
    model.greedy = True
    with pytest.raises(Exception, match="greedy"):
        compiled(X)


class Scaler:
    def __init__(self):
        self.rate = 0.5

    def __call__(self, module, args, result):
        return result * self.rate


def test_what_hooks_read():
    model, scaler, shift = build(lambda self, x: self.inner(x)), Scaler(), 1.0
    model.inner.register_forward_hook(scaler)
    model.inner.register_forward_hook(lambda module, args, result: result + shift * module.rate)
    traced = trace(model, (X,))
    scaler.rate, shift, model.inner.rate = 3.0, 2.0, 4.0
    assert_close(traced(X), model(X))


def test_the_same_code_in_two_modules_follows_the_globals_of_each():
    first, second = {"RATE": 2.0}, {"RATE": 3.0}
    for namespace in (first, second):
        exec("def scaled(x): return x * RATE", namespace)
    one, other = first["scaled"], second["scaled"]
    traced = trace(lambda x: one(x) + other(x), (X,))
    second["RATE"] = 7.0
    assert_close(traced(X), X * 9)


def assert_noticed(function, change):
    traced = trace(function, (X,))
    traced(X)
    change()
    with pytest.raises(tl.GuardError, match="holds only if"):
        traced(X)


def test_a_subclass_that_gains_what_it_inherited_is_noticed():
    base = type("Base", (), {"rate": 2.0, "scaled": lambda self, x: x * self.rate})
    for name, value in (("rate", 3.0), ("scaled", lambda self, x: x)):
        heir = type("Heir", (base,), {})
        one = heir()
        assert_noticed(lambda x: one.scaled(x) * heir.rate, lambda: setattr(heir, name, value))  # noqa: B023


@pytest.mark.parametrize("config", [type("Config", (), {}), types.ModuleType("config"), lambda: None])
def test_a_name_that_getattr_did_not_find_is_noticed(config):
    assert_noticed(lambda x: x * getattr(config, "bonus", 1), lambda: setattr(config, "bonus", 2))


def test_a_global_that_was_absent_a_default_and_an_unregistered_mode_are_noticed(monkeypatch):
    def scaled(x, rate=2.0):
        return x * rate

    held = [nn.Dropout(0.0)]
    assert_noticed(lambda x: x * globals().get("TIP", 1), lambda: monkeypatch.setitem(globals(), "TIP", 2))
    assert_noticed(lambda x: scaled(x), lambda: setattr(scaled, "__defaults__", (3.0,)))
    assert_noticed(Net(lambda self, x: self.held[0](x), held=held), held[0].eval)


class Schedule:
    def __init__(self, rate):
        self.rate = rate

    def now(self):
        return self.rate


@functools.cache
def the_schedule():
    return Schedule(0.5)


@functools.cache
def schedule_for(name):
    return Schedule(0.5)


@each(
    lambda self, x: x * the_schedule().rate,
    lambda self, x: x * schedule_for("actor").now(),
    lambda self, x: x * sys.modules[__name__].RATE,
    lambda self, x: self.squash(x),
    lambda self, x: x * self.view["rate"],
    lambda self, x: x * self.proxy.rate,
    lambda self, x: x[:, self.window] * self.schedule.now(),
)
def test_a_number_is_followed_through_caches_proxies_and_replaced_objects(function, monkeypatch):
    settings, kept = {"rate": 0.5}, Schedule(0.5)
    model = Net(function, view=types.MappingProxyType(settings), proxy=weakref.proxy(kept), window=slice(2))
    model.schedule, model.squash = Schedule(0.5), torch.distributions.AffineTransform(0.0, 0.5)
    traced, before = trace(model, (X,)), model(X)
    for holder in (the_schedule(), schedule_for("actor"), kept):
        monkeypatch.setattr(holder, "rate", 3.0)
    monkeypatch.setattr(THIS, "RATE", 3.0)
    settings["rate"], model.squash.scale, model.schedule = 3.0, 3.0, Schedule(3.0)
    assert_close((traced(X), model(X)), (before * 6, before * 6))


def test_a_pydantic_config_is_followed():
    class Options(pydantic.BaseModel):
        rate: float = 0.5

    model = Net(lambda self, x: x * self.options.rate, options=Options())
    traced = trace(model, (X,))
    model.options.rate = 3.0
    assert_close(traced(X), X * 3)


@each(
    lambda self, x: x - torch.as_tensor(self.stats["mean"]),
    lambda self, x: x - torch.from_numpy(self.space.mean),
)
def test_an_array_in_a_dict_or_a_namespace_is_followed(function):
    model = Net(function, stats={"mean": np.zeros(6)}, space=types.SimpleNamespace(mean=np.zeros(6)))
    traced = trace(model, (X,))
    model.stats["mean"] = model.space.mean = np.arange(6.0)
    assert_close(traced(X), model(X))


def test_an_array_in_a_dict_that_python_also_looks_into_is_assumed():
    stats = {"mean": np.zeros(6)}
    model = Net(
        lambda self, x: x - torch.as_tensor(self.stats["mean"]) + self.stats["mean"].sum(), stats=stats
    )
    assert_noticed(model, lambda: stats.update(mean=np.ones(6)))
