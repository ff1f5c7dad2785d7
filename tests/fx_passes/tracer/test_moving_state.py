"""Draws, and what a model changes on itself, behave as in eager over many calls."""

import collections
import logging
import math
import random
from random import random as uniform

import numpy as np
import torch
from torch import nn

from tests.fx_passes.tracer.paths import Forms, assert_follows, batches, noise

FORMS = Forms()


def many_calls(**options):
    return FORMS.add(*batches(20), **options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = nn.Linear(3, 3)

    def forward(self, x):
        if self.training and random.random() < 0.3:
            return x
        return x + self.f(x)


@many_calls()
class DroppedByReturn(nn.Module):
    def __init__(self):
        super().__init__()
        self.b = nn.Sequential(*[Block() for _ in range(6)])

    def forward(self, x):
        return self.b(x)


@many_calls()
class DroppedByContinue(nn.Module):
    def __init__(self):
        super().__init__()
        self.b = nn.ModuleList([nn.Linear(3, 3) for _ in range(6)])

    def forward(self, x):
        for b in self.b:
            if torch.rand([]) < 0.3:
                continue
            x = b(x)
        return x


@many_calls()
class EpsilonGreedy(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = nn.Linear(3, 4)
        self.eps = 0.6

    def forward(self, x):
        self.eps = max(0.1, self.eps * 0.97)
        if np.random.rand() < self.eps:
            return random.randrange(4)
        with torch.no_grad():
            return self.f(x).argmax().item()


@many_calls()
class OwnGenerators(nn.Module):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)
        self.r = random.Random(1)

    def forward(self, x):
        if self.rng.random() < 0.5:
            return x + self.r.gauss(0, 1)
        return x + torch.from_numpy(self.rng.normal(size=x.shape)).float()


@many_calls()
class OrnsteinUhlenbeck(nn.Module):
    def __init__(self):
        super().__init__()
        self.n = np.zeros(3)

    def forward(self, x):
        self.n = self.n * 0.8 + 0.2 * np.random.randn(3)
        return x + torch.as_tensor(self.n, dtype=torch.float32)


def mixup(x):
    lam = np.random.beta(1, 1)
    p = np.random.permutation(len(x))
    return lam * x + (1 - lam) * x[p]


@many_calls()
def crop(x):
    i = random.randint(0, x.shape[0] - 2)
    return x[i : i + 2]


@many_calls()
def chosen_function(x):
    return random.choice([torch.sin, torch.cos, torch.relu])(x)


@many_calls()
def random_loops(x):
    for _ in range(random.randint(0, 4)):
        x = x.sin()
    return x


def sample(x):
    return x[random.sample(range(4), 2)]


@many_calls()
def imported(x):
    return x if uniform() < 0.5 else -x


@many_calls()
class EveryFifth(nn.Module):
    def __init__(self):
        super().__init__()
        self.n = 0
        self.a = nn.Linear(3, 3)
        self.b = nn.Linear(3, 3)

    def forward(self, x):
        self.n += 1
        if self.n % 5 == 0:
            with torch.no_grad():
                self.b.weight.copy_(self.a.weight + self.n)
        return self.b(x)


@many_calls()
class WarmUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.n = 0

    def forward(self, x):
        self.n += 1
        if self.n < 10:
            return x * 0
        if self.n == 15:
            self.n = 0
        return x


@many_calls()
class CounterInBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("n", torch.tensor(0))

    def forward(self, x):
        self.n += 1
        return x * 0 if self.n < 10 else x


@many_calls()
class Toggle(nn.Module):
    def __init__(self):
        super().__init__()
        self.on = False

    def forward(self, x):
        self.on = not self.on
        return x * 2 if self.on else x


@many_calls()
class FirstCall(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = True
        self.register_buffer("m", torch.zeros(3))

    def forward(self, x):
        if self.first:
            self.m.copy_(x.mean(0))
            self.first = False
        return x - self.m


@many_calls()
class Frames(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = collections.deque(maxlen=4)

    def forward(self, x):
        self.q.append(x)
        while len(self.q) < 4:
            self.q.append(x)
        return torch.cat(list(self.q))


@many_calls()
class Window(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = []

    def forward(self, x):
        self.q.append(x)
        if len(self.q) > 3:
            self.q.pop(0)
        return torch.stack(self.q).mean(0)


@many_calls()
class SlicedWindow(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = []

    def forward(self, x):
        self.q = self.q[-2:] + [x]
        return sum(self.q) / len(self.q)


@many_calls()
class Flush(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = []

    def forward(self, x):
        self.q.append(x)
        if len(self.q) == 5:
            x = torch.stack(self.q).sum(0)
            self.q = []
        return x


@many_calls()
class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.k = None

    def forward(self, x):
        self.k = x if self.k is None else torch.cat([self.k, x])
        return x @ self.k.T


@many_calls()
class Caches(nn.Module):
    def __init__(self):
        super().__init__()
        self.l = nn.ModuleList(Cache() for _ in range(6))

    def forward(self, x):
        return [chosen(x) for chosen in self.l]


@many_calls()
class CacheInDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = {}

    def forward(self, x):
        self.c["k"] = torch.cat([self.c["k"], x]) if "k" in self.c else x
        return x @ self.c["k"].T


@many_calls()
class Stats(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = {}
        self.d = collections.defaultdict(int)
        self.e = collections.Counter()

    def forward(self, x):
        self.c["n"] = self.c.get("n", 0) + 1
        self.d["n"] += len(x)
        self.e["a"] += 1
        return x * self.c["n"] + self.d["n"]


@many_calls()
class Logs(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = {}

    def forward(self, x):
        self.c.setdefault("n", []).append(x.mean().item())
        return x * len(self.c["n"])


@many_calls()
class ByStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = {}
        self.n = 0

    def forward(self, x):
        self.c[self.n] = x
        self.n += 1
        return x


@many_calls()
class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = [torch.zeros(4, 3)] * 3
        self.n = 0

    def forward(self, x):
        old = self.c[self.n % 3]
        self.c[self.n % 3] = x
        self.n += 1
        return old


@many_calls()
class MissingAttribute(nn.Module):
    def forward(self, x):
        if not hasattr(self, "h"):
            self.h = torch.zeros_like(x)
        self.h = self.h + x
        return self.h


@many_calls()
class Best(nn.Module):
    def __init__(self):
        super().__init__()
        self.best = -math.inf

    def forward(self, x):
        v = x.sum().item()
        if v > self.best:
            self.best = v
        return x - self.best


@FORMS.add(*[(noise(n, 3),) for n in (2, 2, 3, 3, 1, 2)])
class Resize(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = None

    def forward(self, x):
        if self.h is None or self.h.shape[0] != x.shape[0]:
            self.h = torch.zeros_like(x)
        self.h = self.h + x
        return self.h


@FORMS.add(*[(noise(n, 3),) for n in (2, 2, 5, 3, 9, 2)])
class GrowingTable(nn.Module):
    def __init__(self):
        super().__init__()
        self.t = None
        self.n = 0

    def forward(self, x):
        if len(x) > self.n:
            self.n = len(x)
            self.t = torch.arange(self.n).cos()
        return x * self.t[: len(x), None]


@FORMS.add(
    (noise(2, 3), torch.tensor([False, False])),
    *[(noise(2, 3), noise(2) > 0.5) for _ in range(12)],
    also=[(noise(2, 3), torch.tensor([True, False]))],
)
class Done(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = None
        self.c = nn.GRUCell(3, 3)
        self.eps = 0

    def forward(self, x, done):
        if self.h is not None and done.any():
            self.h = self.h * ~done[:, None]
            self.eps += int(done.sum())
        self.h = self.c(x, self.h).detach()
        return self.h


@many_calls()
class Phase(nn.Module):
    def __init__(self):
        super().__init__()
        self.n = 0
        self.phase = "warm"

    def forward(self, x):
        self.n += 1
        if self.n == 6:
            self.phase = "main"
        return x * 2 if self.phase == "warm" else x


@many_calls()
class Reset(nn.Module):
    def __init__(self):
        super().__init__()
        self.n = 0
        self.h = None

    def forward(self, x):
        self.n += 1
        self.h = x if self.h is None else self.h + x
        out = self.h
        if self.n % 4 == 0:
            self.h = None
        return out


@many_calls()
class Sticky(nn.Module):
    def __init__(self):
        super().__init__()
        self.last = None

    def forward(self, x):
        if self.last is None or random.random() > 0.5:
            self.last = x.argmax()
        return self.last


@many_calls()
class Replay(nn.Module):
    def __init__(self):
        super().__init__()
        self.b = []

    def forward(self, x):
        self.b.append(x)
        if len(self.b) < 3:
            return x
        return torch.stack(random.sample(self.b, 2)).mean(0)


@FORMS.add((noise(5, 2, 3),), *[(noise(n, 2, 3),) for n in (1, 2, 7, 0, 3)])
class TeacherForcing(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = nn.GRUCell(3, 3)

    def forward(self, x):
        h = x.new_zeros(2, 3)
        o = []
        for t in range(len(x)):
            h = self.c(x[t] if random.random() < 0.5 else h, h)
            o.append(h)
        return torch.stack(o)


@many_calls()
class Visits(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = collections.defaultdict(int)
        self.d = {}

    def forward(self, x):
        a = int(x.argmax())
        self.c[a] += 1
        if a not in self.d:
            self.d[a] = x
        return self.d[a] / self.c[a]


@many_calls()
class Buffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.b = [None] * 100
        self.p = 0

    def forward(self, x):
        self.b[self.p] = x
        self.p = (self.p + 1) % 100
        return self.b[0]


@many_calls()
class Returns(nn.Module):
    def __init__(self):
        super().__init__()
        self.r = []

    def forward(self, x):
        self.r.append(x.sum().item())
        g = 0.0
        for r in reversed(self.r):
            g = r + 0.9 * g
        return x * g + np.mean(self.r[-3:])


@many_calls()
class Prints(nn.Module):
    def __init__(self):
        super().__init__()
        self.n = 0

    def forward(self, x):
        self.n += 1
        if self.n % 10 == 0:
            logging.getLogger("x").debug(f"step {self.n} {x.mean().item()}")
        return x


if torch.__version__ >= "2.10":  # before, the length of a drawn index is pinned
    many_calls()(mixup), many_calls()(sample)


@FORMS.each()
def test_a_module_follows_draws_and_state(form, calls, options):
    assert_follows(form, calls, options)
