"""A loop whose length comes from the input serves every length."""

import dataclasses
import random

import torch
from torch import nn

import tensorlike as tl
from tests.fx_passes.tracer.paths import Forms, assert_follows, batches, noise, sequences

FORMS = Forms()


def any_length(**options):
    return FORMS.add(*sequences(4, 0, 1, 2, 3, 9), **options)


@any_length()
def rows(x):
    t = x.new_zeros(x.shape[1:])
    for r in x:
        t = t * 0.5 + r
    return t


@any_length()
def enumerated(x):
    t = x.new_zeros(x.shape[1:])
    for i, r in enumerate(x):
        t = t + r * 0.9**i
    return t


@any_length()
def reversed_rows(x):
    o = []
    g = 0
    for r in reversed(x):
        g = r + 0.9 * g
        o.insert(0, g)
    return o


@any_length()
def falling_range(x):
    o = []
    g = torch.zeros(x.shape[1:])
    for t in range(x.size(0) - 1, -1, -1):
        g = x[t] + 0.9 * g
        o.append(g)
    return torch.stack(o[::-1])


@any_length()
def sliced_range(x):
    o = []
    g = torch.zeros(x.shape[1:])
    for t in range(len(x))[::-1]:
        g = x[t] + 0.9 * g
        o.append(g)
    o.reverse()
    return torch.stack(o)


@any_length()
def list_grown_at_the_front(x):
    o = []
    g = torch.zeros(x.shape[1:])
    for r in x.flip(0):
        g = r + 0.9 * g
        o = [g] + o
    return torch.stack(list(reversed(o)))


@any_length()
def reversed_enumerate(x):
    g = 0
    for i, r in reversed(list(enumerate(x))):
        g = r * i + 0.9 * g
    return g


@any_length()
def reversed_zip(x):
    g = 0
    for a, b in reversed(list(zip(x, x * 2))):
        g = a * b + 0.9 * g
    return g


@any_length()
def zip_of_reversed(x):
    g = 0
    for a, b in zip(reversed(x), reversed(x * 2)):
        g = a * b + 0.9 * g
    return g


@any_length()
def unbind_method(x):
    return torch.stack([r.relu() for r in x.unbind(0)], 1)


@any_length()
def unbind_function(x):
    return torch.stack([r.relu() for r in torch.unbind(x, dim=0)], 1)


@any_length()
def split_method(x):
    return torch.cat([c.softmax(0) for c in x.split(2)])


@any_length()
def split_function(x):
    return torch.cat([c.softmax(0) for c in torch.split(x, 2, dim=0)])


@any_length()
def chunks_by_size(x):
    return torch.cat([c.softmax(0) for c in x.chunk(len(x))])


@any_length()
def stepped(x):
    return torch.cat([x[i : i + 2].softmax(0) for i in range(0, len(x), 2)])


@any_length()
def sum_of_generator(x):
    return sum(r * r for r in x)


@any_length()
def tuple_of_generator(x):
    return torch.stack(tuple(r * r for r in x))


@any_length()
def any_of_generator(x):
    return x + 1 if any(r.sum() > 100 for r in x) else x


@any_length()
def max_of_generator(x):
    return max(r.sum() for r in x)


@any_length()
def filtered_comprehension(x):
    return [r for r in x if r.sum() > 0]


@any_length()
def nested(x):
    o = torch.zeros_like(x)
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            o[i, j] = x[i, j] * (i + j)
    return o


@any_length()
def triangle(x):
    o = torch.zeros_like(x)
    for i in range(x.shape[0]):
        for j in range(i):
            o[i] += x[j]
    return o


@any_length()
def nested_comprehensions(x):
    return torch.stack([torch.stack([a @ b.T for b in x]) for a in x])


@any_length()
def while_size(x):
    while x.shape[0] > 1:
        x = x[::2] * 2
    return x


@any_length()
def while_with_counter(x):
    i, t = (0, 0.0)
    while i < len(x):
        t = t + x[i]
        i += 1
    return t


@FORMS.add(*batches(scale=30))
def while_true(x):
    n = 0
    while True:
        x = x / 2
        n += 1
        if x.abs().max() < 1:
            break
    return (x, n)


@FORMS.add(*batches(scale=30))
def for_break(x):
    for i in range(100):
        x = x / 2
        if x.abs().max() < 1:
            break
    return (x, i)


@FORMS.add(*batches(scale=30))
def for_return(x):
    for i in range(100):
        x = x / 2
        if x.abs().max() < 1:
            return (x, i)
    return (x, -1)


@FORMS.add(*batches(scale=30))
def while_return(x):
    while True:
        x = x / 2
        if x.abs().max() < 1:
            return x


@FORMS.add(*batches(scale=30))
def for_else(x):
    for i in range(100):
        x = x / 2
        if x.abs().max() < 1:
            break
    else:
        x = x * 0
    return x


@any_length(paths="all")
def continue_on_value(x):
    t = torch.zeros(x.shape[1:])
    for r in x:
        if r.sum() < 0:
            continue
        t = t + r
    return t


@any_length()
def continue_on_index(x):
    t = torch.zeros(x.shape[1:])
    for i in range(len(x)):
        if i % 2:
            continue
        t = t + x[i]
    return t


@any_length()
def carried_from_none(x):
    h = None
    for r in x:
        h = r if h is None else h * r
    return h


@any_length()
def first_round_apart(x):
    o = []
    for t in range(len(x)):
        if t == 0:
            h = x[0]
        else:
            h = h + x[t]
        o.append(h)
    return torch.stack(o)


@any_length()
def last_item(x):
    o = [x.new_zeros(x.shape[1:])]
    for r in x:
        o.append(o[-1] + r)
    return torch.stack(o[1:])


@any_length()
def growing_tensor(x):
    o = x[:0]
    for r in x:
        o = torch.cat([o, r[None]])
    return o


@any_length()
def dict_lists(x):
    o = {"a": [], "b": []}
    for r in x:
        o["a"].append(r)
        o["b"].append(r * 2)
    return {k: torch.stack(v) for k, v in o.items()}


@any_length()
def tuples_unzip(x):
    o = []
    for r in x:
        o.append((r, r * 2))
    a, b = zip(*o)
    return (torch.stack(a), torch.stack(b))


@any_length()
def dicts_in_list(x):
    o = []
    for r in x:
        o.append({"a": r, "b": r * 2})
    return torch.stack([d["b"] for d in o])


@any_length()
def list_plus_equals(x):
    o = []
    for r in x:
        o += [r * 2]
    return torch.stack(o)


@any_length()
def tuple_plus(x):
    o = ()
    for r in x:
        o = o + (r * 2,)
    return torch.stack(o)


@any_length()
def preallocated_list(x):
    o = [None] * len(x)
    for t in range(len(x)):
        o[t] = x[t] * 2
    return torch.stack(o)


@any_length()
def pairs(x):
    t = 0
    for a, b in zip(x[:-1], x[1:]):
        t = t + (a - b).abs()
    return t


@any_length()
def zip_range(x):
    t = 0
    for i, b in zip(range(100), x):
        t = t + i * b
    return t


@any_length()
def stored_range(x):
    steps = range(len(x))
    t = 0
    for i in steps:
        t = t + x[i]
    return t


@any_length()
def mapped(x):
    return torch.stack(list(map(torch.relu, x)))


@any_length()
def item_in_round(x):
    t = 0.0
    for r in x:
        t += r.sum().item()
    return t


@any_length()
def tolist(x):
    t = 0.0
    for v in x[:, 0, 0].tolist():
        t = t * 0.5 + v
    return x * t


@any_length()
def inside_no_grad(x):
    t = x.new_zeros(x.shape[1:])
    with torch.no_grad():
        for r in x:
            t = t + r
    return t


@any_length()
def no_grad_in_round(x):
    t = x.new_zeros(x.shape[1:])
    for r in x:
        with torch.no_grad():
            t = t + r
    return t


@any_length()
def guards_in_round(x):
    t = 0
    for r in x:
        t = t + tl.assert_shape(tl.assert_finite(r), "b 3")
    return t


@any_length()
def draws_in_round(x):
    return [r + torch.randn_like(r) + random.random() for r in x]


@FORMS.add(([noise(3), noise(3)],), ([noise(3)],), ([noise(3), noise(3), noise(3)],), ([],))
def list_input(xs):
    t = 0
    for x in xs:
        t = t + x
    return t


@FORMS.add((noise(3), 3), (noise(3), 0), (noise(3), 7))
def int_input(x, n):
    for _ in range(n):
        x = x.sin()
    return x


@FORMS.add((noise(3), torch.tensor(3)), (noise(3), torch.tensor(0)), (noise(3), torch.tensor(7)))
def tensor_count(x, n):
    for _ in range(n):
        x = x.sin()
    return x


@FORMS.add((noise(3, 5), torch.tensor([3, 1, 2])), (noise(2, 6), torch.tensor([6, 1])))
def rows_of_own_length(x, n):
    return torch.stack([x[i, :k].mean() for i, k in enumerate(n)])


@FORMS.add((noise(3, 5), torch.tensor([3, 1, 2])), (noise(2, 6), torch.tensor([6, 1])))
def up_to_longest(x, n):
    o = x.new_zeros(len(x))
    for t in range(int(n.max())):
        o = o + x[:, t] * (t < n)
    return o


@any_length()
class LSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = nn.LSTMCell(3, 4)
        self.d = nn.Dropout(0.3)

    def forward(self, x, state=None):
        o = []
        for t in range(x.size(0)):
            state = self.c(x[t], state)
            o.append(self.d(state[0]))
        return (torch.stack(o), state)


@any_length()
class StackedCells(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = nn.ModuleList(nn.GRUCell(3, 3) for _ in range(2))

    def forward(self, x):
        hs = [x.new_zeros(x.shape[1], 3) for _ in self.c]
        o = []
        for r in x:
            for i, c in enumerate(self.c):
                r = hs[i] = c(r, hs[i])
            o.append(r)
        return (torch.stack(o), hs)


@any_length()
class LayerByLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.c = nn.ModuleList(nn.GRUCell(3, 3) for _ in range(2))

    def forward(self, x):
        for c in self.c:
            h = x.new_zeros(x.shape[1], 3)
            o = []
            for r in x:
                h = c(r, h)
                o.append(h)
            x = torch.stack(o)
        return x


@dataclasses.dataclass
class Carried:
    h: torch.Tensor
    n: int


@any_length()
def record_replaced(x):
    s = Carried(x.new_zeros(x.shape[1:]), 0)
    for r in x:
        s = Carried(s.h + r, s.n + 1)
    return (s.h, s.n)


@any_length()
def record_changed(x):
    s = Carried(x.new_zeros(x.shape[1:]), 0)
    for r in x:
        s.h = s.h + r
        s.n += 1
    return (s.h, s.n)


@any_length()
class Sampling(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = nn.Linear(3, 3)

    def forward(self, x):
        o = []
        for r in x:
            d = torch.distributions.Categorical(logits=self.f(r))
            a = d.sample()
            o.append(d.log_prob(a))
        return torch.stack(o)


@any_length()
class SelfState(nn.Module):
    def __init__(self):
        super().__init__()
        self.n = 0
        self.h = torch.zeros(2, 3)
        self.log = []

    def forward(self, x):
        for r in x:
            self.n += 1
            self.h = self.h + r
            self.log.append(r)
        return self.h * self.n


@any_length()
class Normalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.b = nn.BatchNorm1d(3)

    def forward(self, x):
        return ([self.b(r) for r in x], self.b.running_mean.clone())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.g = nn.Linear(3, 5)
        self.e = nn.ModuleList(nn.Linear(3, 3) for _ in range(5))


any_routing = FORMS.add((noise(2, 3),), *[(noise(n, 3) * 5,) for n in (1, 9, 30, 2, 0)])


@any_routing
class ExpertsByTensor(Experts):
    def forward(self, x):
        r = self.g(x).argmax(-1)
        o = torch.zeros_like(x)
        for e in r.unique():
            o[r == e] = self.e[e](x[r == e])
        return o


@any_routing
class ExpertsByList(Experts):
    def forward(self, x):
        r = self.g(x).argmax(-1)
        o = torch.zeros_like(x)
        for e in r.unique().tolist():
            o[r == e] = self.e[e](x[r == e])
        return o


@FORMS.add((noise(2, 3),), *[(noise(n, 3) * 5,) for n in (1, 9, 30, 2, 0)], paths="all")
class ExpertsSkipped(Experts):
    def forward(self, x):
        r = self.g(x).argmax(-1)
        o = torch.zeros_like(x)
        for i, e in enumerate(self.e):
            m = r == i
            if not m.any():
                continue
            o[m] = e(x[m])
        return o


@FORMS.add(
    (torch.tensor([[1]]),), (torch.tensor([[2, 3]]),), (torch.tensor([[4], [0]]),), (torch.tensor([[3]]),)
)
class Decode(nn.Module):
    def __init__(self):
        super().__init__()
        self.e = nn.Embedding(6, 4)
        self.f = nn.Linear(4, 6)

    def forward(self, ids):
        for _ in range(12):
            n = torch.multinomial(self.f(self.e(ids).mean(1)).softmax(-1), 1)
            ids = torch.cat([ids, n], 1)
            if (n == 0).all():
                break
        return ids


@FORMS.add(([1.0, 2.0],), ([1.0],), ([1.0, 2.0, 5.0],), ([],), ([1, 2.5],))
def rewards(rs):
    g, o = (0.0, [])
    for r in rs[::-1]:
        g = r + 0.9 * g
        o.insert(0, g)
    return torch.tensor(o)


@FORMS.each()
def test_a_loop_serves_every_length(form, calls, options):
    assert_follows(form, calls, options)
