"""What other threads do during a trace stays done, and what they compute for the model is refused."""

import contextlib
import importlib.abc
import importlib.util
import operator
import queue
import random
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.proxy import TraceError
from torch.testing import assert_close

from fx_passes import trace
from tests.fx_passes.tracer.support import Net, each

X = torch.ones(4, 6)
EPISODES = 0


@contextlib.contextmanager
def meanwhile(work):
    """Gives a module that, on each call, lets a running thread do `work`. The list counts how often."""
    turns = []

    def counted():
        work()
        turns.append(None)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield Net(lambda self, x: pool.submit(counted).result() or x), turns


def busy(self, x):
    self.total += 1
    y = self.drop(self.pause(x)) * self.settings["rate"] + torch.randn(6) + torch.randint(5, (6,))
    return self.attention(y, y, y)[0]


def test_their_draws_are_not_rewound_and_ours_do_not_show():
    drawn = []
    with meanwhile(lambda: drawn.append((torch.rand(()).item(), random.random(), np.random.rand()))) as (
        pause,
        _,
    ):
        model = Net(
            busy,
            pause=pause,
            drop=nn.Dropout(),
            settings={"rate": 1.0},
            attention=nn.MultiheadAttention(6, 2, 0.5),
        )
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        trace(model, (X,))
    torch.manual_seed(1), random.seed(1), np.random.seed(1)
    assert len(drawn) > 1 and drawn == [
        (torch.rand(()).item(), random.random(), np.random.rand()) for _ in drawn
    ]


def test_their_writes_are_not_undone():
    def work():
        global EPISODES
        EPISODES += 1
        model.episodes += 1
        model.replay.append(None)
        model.stats["returns"] += 1
        model.space.steps += 1
        model.visits[0] += 1
        model.idle.weight.sum().backward()

    def body(self, x):
        self.seen = self.pause(x) * self.space.rate
        return self.seen

    with meanwhile(work) as (pause, turns):
        model = Net(body, pause=pause, episodes=0, replay=[], stats={"returns": 0}, visits=np.zeros(1))
        model.space, model.idle, before = types.SimpleNamespace(steps=0, rate=1.0), nn.Linear(1, 1), EPISODES
        trace(model, (X,))
    counts = [model.episodes, len(model.replay), model.stats["returns"], model.space.steps, model.visits[0]]
    assert [*counts, model.idle.weight.grad.item(), EPISODES - before] == [len(turns)] * 7
    assert not hasattr(model, "seen")


def test_they_see_plain_numbers_and_real_tensors():
    seen = set()

    def work():
        y = model.fc(X)
        seen.add((type(model.settings["rate"] * 2), type(model.rate), type(y.shape), model.training))

    with meanwhile(work) as (pause, _):
        model = Net(
            lambda self, x: self.pause(x * self.settings["rate"] * self.rate),
            pause=pause,
            settings={"rate": 1.0},
            rate=1.0,
        )
        assert_close(trace(model, (X,))(X), X)
    assert seen == {(float, float, torch.Size, True)}


@contextlib.contextmanager
def always(work):
    """A thread that does `work` whenever it can. The list counts how often."""
    turns, stop, interval = [], threading.Event(), sys.getswitchinterval()

    def loop():
        while not stop.is_set():
            work()
            turns.append(None)
            time.sleep(0)

    thread = threading.Thread(target=loop)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield turns
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)


def test_a_busy_thread_loses_nothing_and_meets_no_stand_in():
    seen, drawn, direct = set(), [], random.Random(0).random

    def work():
        global EPISODES
        EPISODES += 1
        model.stats["frames"] += 1
        model.visits[0] += 1
        seen.update((type(model.stats["rate"]), type(model.calls)))
        drawn.extend((model.rng.random(), random.random(), direct()))

    def body(self, x):
        self.calls += 1
        parts = {}
        parts["y"] = x * self.stats["rate"] + torch.rand(6)
        return parts

    model = Net(body, stats={"rate": 1.0, "frames": 0}, calls=0, visits=np.zeros(1))
    model.rng, before = np.random.default_rng(0), EPISODES
    with always(work) as turns:
        for _ in range(3):
            traced = trace(model, (X,))
    assert [EPISODES - before, model.stats["frames"], model.visits[0]] == [len(turns)] * 3
    assert (seen, len(set(drawn)), model.calls) == ({float, int}, len(drawn), 0)
    model.stats["rate"] = 5.0
    assert traced(X)["y"].min() >= 5


def by_a_lock(done):
    done["lock"].acquire()


def by_a_simple_queue(done):
    done["queue"].get()


def by_polling(done):
    while done["queue"].empty():
        pass
    done["queue"].get()


@each(by_a_lock, by_a_simple_queue, by_polling)
def test_they_get_a_turn_however_the_model_waits(function):
    asked, done, seen = queue.SimpleQueue(), {"lock": threading.Lock(), "queue": queue.SimpleQueue()}, []

    def serve():
        while asked.get():
            model.stats["frames"] += 1
            seen.append(type(model.stats["rate"]))
            done["lock"].release() if function is by_a_lock else done["queue"].put(None)

    class Pause(nn.Module):
        def forward(self, x):
            asked.put(True)
            function(done)
            return x

    def body(self, x):
        self.stats["calls"] += 1
        return self.pause(x) * self.stats["rate"]

    model, server = (
        Net(body, pause=Pause(), stats={"rate": 1.0, "frames": 0, "calls": 0}),
        threading.Thread(target=serve),
    )
    done["lock"].acquire()
    server.start()
    try:
        trace(model, (X,), leaves=[Pause])
    finally:
        asked.put(False)
        server.join()
    assert model.stats == {"rate": 1.0, "frames": len(seen), "calls": 0} and set(seen) == {float}


def test_both_write_to_one_list_and_only_theirs_stays():
    def body(self, x):
        self.log.append("ours")
        self.pause(x)
        self.log.append("ours")
        return x

    with meanwhile(lambda: model.log.append("theirs")) as (pause, turns):
        model = Net(body, pause=pause, log=["old"])
        with contextlib.suppress(TraceError):
            trace(model, (X,))
    assert model.log == ["old"] + ["theirs"] * len(turns)


@each(
    lambda self, x: operator.iadd(self.log, [1]),
    lambda self, x: np.add(self.visits, 1, out=self.visits),
    lambda self, x: list(map(self.log.append, [1])),
)
def test_an_idle_thread_is_blamed_for_nothing(function):
    model = Net(lambda self, x: (function(self, x), x)[1], log=[], visits=np.zeros(1))
    with meanwhile(None), contextlib.suppress(TraceError):
        trace(model, (X,))
    assert (model.log, model.visits[0]) == ([], 0)


def test_they_may_be_halfway_through_an_import(monkeypatch):
    begun, may_end = threading.Event(), threading.Event()

    class Slow(importlib.abc.MetaPathFinder, importlib.abc.Loader):
        def find_spec(self, name, path, target=None):
            return importlib.util.spec_from_loader(name, self) if name == "numpy.random" else None

        def exec_module(self, module):
            begun.set()
            may_end.wait()

    monkeypatch.setattr(np, "random", np.random)
    monkeypatch.delitem(sys.modules, "numpy.random")
    monkeypatch.setattr(sys, "meta_path", [Slow(), *sys.meta_path])
    thread = threading.Thread(target=importlib.import_module, args=("numpy.random",))
    thread.start()
    begun.wait()
    try:
        assert_close(trace(nn.ReLU(), (X,))(X), X)
    finally:
        may_end.set()
        thread.join()


def test_a_thread_keeps_its_trace_function():
    def watch(frame, event, argument):
        return None

    before = threading.gettrace()
    threading.settrace(watch)
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()
            trace(nn.ReLU(), (X,))
            assert pool.submit(sys.gettrace).result() is watch
    finally:
        threading.settrace(before)


def test_an_entry_of_a_list_that_they_grow_for_the_model_is_refused():
    with meanwhile(lambda: model.returns.append(2.0)) as (pause, _):
        model = Net(
            lambda self, x: self.returns[-1] * self.pause(x) * self.returns[-1], pause=pause, returns=[2.0]
        )
        with pytest.raises(TraceError, match=r"another thread, which sets self\.returns"):
            trace(model, (X,))


def through_a_future(self, x):
    with ThreadPoolExecutor(1) as pool:
        return x * pool.submit(float, x.sum()).result()


def through_a_list(self, x):
    found = []
    thread = threading.Thread(target=lambda: found.append(self.rate * 2))
    thread.start()
    thread.join()
    return x * found[0]


def through_a_queue(self, x):
    answers = queue.Queue()
    threading.Thread(target=answers.put, args=(2.0,)).start()
    return x * answers.get()


def through_the_model(self, x):
    thread = threading.Thread(target=self.refresh)
    thread.start()
    thread.join()
    return x * self.rate


class Refreshed(Net):
    def refresh(self):
        self.rate = float(self.total.sum())


@each(through_a_future, through_a_list, through_a_queue, through_the_model)
def test_what_a_worker_computes_is_refused(function):
    with pytest.raises(TraceError, match="thread"):
        trace(Refreshed(function, rate=1.0), (X,))


@pytest.mark.parametrize("make", [lambda: nn.LazyLinear(2), nn.LazyBatchNorm1d])
@pytest.mark.parametrize("is_root", [False, True])
def test_a_lazy_layer_with_loaded_weights_is_whole_afterwards(make, is_root):
    trained, layer = make(), make()
    trained(X)
    layer.load_state_dict(trained.state_dict())
    kind, model = type(layer), layer if is_root else nn.Sequential(layer)
    with contextlib.suppress(TraceError):
        trace(model, (X,))
    assert type(layer) is kind
    assert_close(model(X), trained(X))


def test_a_lazy_layer_out_of_sight_is_whole_afterwards():
    layers = [nn.LazyLinear(2)]
    with pytest.raises(TraceError):
        trace(Net(lambda self, x: layers[0](x)), (X,))
    assert layers[0].has_uninitialized_params() and layers[0](torch.ones(3)).shape == (2,)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="there, a trace function costs only its own thread")
def test_a_thread_that_slept_through_a_trace_is_left_without_a_trace_function():
    done = threading.Event()
    sleeper = threading.Thread(target=done.wait)
    sleeper.start()
    try:
        trace(lambda x: x + 1, (torch.ones(2),))
        assert sys._current_frames()[sleeper.ident].f_trace is None
    finally:
        done.set()
        sleeper.join()
