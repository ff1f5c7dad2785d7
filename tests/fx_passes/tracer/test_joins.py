"""Where paths join or rounds repeat, whatever Python could tell apart is followed, or else assumed."""

import collections
import dataclasses
import functools
import itertools
import random

import numpy as np
import torch
from torch import nn

import tensorlike as tl
from tests.fx_passes.tracer.paths import Forms, assert_follows, batches, sequences

FORMS = Forms()


def any_length(**options):
    return FORMS.add(*sequences(4, 1, 2, 3, 9, 13), **options)


POSITIVE = torch.ones(4, 3)


every_side = FORMS.add((POSITIVE,), *batches(24), paths="all")


@every_side
def alias_lists(x):
    a, b = ([], [])
    chosen = a if x[0, 0] > 0 else b
    if x[0, 1] > 0:
        chosen.append(x)
    return (len(a), len(b))


@every_side
def list_or_new_one(x):
    p = []
    chosen = p
    if x[0, 0] > 0:
        chosen = []
    if x[0, 1] < 0:
        chosen.append(x)
    return len(p)


@every_side
def alias_dict(x):
    a, b = ({"v": x}, {"v": x})
    d = a if x[0, 0] > 0 else b
    if x[0, 1] < 0:
        d["v"] = x * 2
    return a["v"] + 3 * b["v"]


@every_side
def identity(x):
    y = x
    if x[0, 0] > 0:
        y = x + 1
    return y * 2 if y is x else y


@every_side
def identity_on_a_side(x):
    y = x + 1
    if x[0, 0] < 0:
        y = x
    if x[0, 1] < 0:
        return y * 2 if y is x else y
    return y


@every_side
def int_or_float(x):
    k = 1 if x[0, 0] > 0 else 1.0
    if x[0, 1] < 0:
        return x * 2 if isinstance(k, int) else x
    return x


@every_side
def flag_is_true(x):
    k = True if x[0, 0] > 0 else False
    if x[0, 1] < 0:
        return x * 2 if k is True else x
    return x


@every_side
def flag_is_true_in_callee(x):
    k = False
    if x[0, 0] > 0:
        k = True
    return helper(x, k)


@every_side
def flag_is_true_on_a_side(x):
    k = False
    if x[0, 0] > 0:
        k = True
    if x[0, 1] < 0:
        return helper(x, k)
    return x


@every_side
def flag_set_on_a_side(x):
    k = False
    if x[0, 0] < 0:
        k = True
    return helper(x, k)


def helper(x, k):
    return x * 2 if k is True else x


@every_side
def nones(x):
    k = None
    if x[0, 0] > 0:
        k = 3
    if x[0, 1] < 0:
        return x if k is None else x * k
    return -x


@every_side
def closure(x):
    k = 1

    def f():
        return x * k

    if x[0, 0] > 0:
        k = 2
    return f()


@every_side
def nonlocal_counter(x):
    k = 1

    def bump():
        nonlocal k
        k += 1

    if x[0, 0] > 0:
        bump()
    if x[0, 1] < 0:
        bump()
    return x * k


@every_side
def lambdas(x):
    f = (lambda v: v + 1) if x[0, 0] > 0 else lambda v: v * 2
    return f(x) if x[0, 1] < 0 else x


@every_side
def sets(x):
    s = set()
    if x[0, 0] > 0:
        s.add(1)
    return x * len(s) if x[0, 1] < 0 else x


@every_side
def iters(x):
    it = iter([1, 2, 3])
    if x[0, 0] > 0:
        next(it)
    return x * next(it) if x[0, 1] < 0 else x


@every_side
def tensor_attribute(x):
    y = x + 1
    y.tag = 1
    if x[0, 0] > 0:
        y.tag = 2
    return y * y.tag if x[0, 1] < 0 else y


@every_side
def reshaped(x):
    y = x.clone()
    if x[0, 0] > 0:
        y.unsqueeze_(0)
    return y * y.dim() if x[0, 1] < 0 else y


@every_side
def gradmode(x):
    y = x.clone().requires_grad_()
    if x[0, 0] > 0:
        torch.set_grad_enabled(False)
    z = y * 2
    torch.set_grad_enabled(True)
    return z.requires_grad


@every_side
def array_on_a_side(x):
    a = np.zeros(3, "f")
    if x[0, 0] > 0:
        a[0] = 1
    return x + torch.from_numpy(a) if x[0, 1] < 0 else x


@every_side
def tries(x):
    try:
        if x[0, 0] > 0:
            raise KeyError
        y = x + 1
    except KeyError:
        y = x * 2
    return y.sin() if x[0, 1] < 0 else y


@every_side
def deleted(x):
    if x[0, 0] > 0:
        y = x
    try:
        return y + 1
    except UnboundLocalError:
        return x


@every_side
class Flags(nn.Module):
    def __init__(self):
        super().__init__()
        self.d = nn.Dropout(0.5)

    def forward(self, x):
        if x[0, 0] > 0:
            self.d.eval()
        else:
            self.d.train()
        return self.d(x) if x[0, 1] < 0 else x


@every_side
class SameValue(nn.Module):
    def __init__(self):
        super().__init__()
        self.k = 0

    def forward(self, x):
        if x[0, 0] > 0:
            self.k = 0
        else:
            self.k += 1
        return x * self.k


@every_side
class SameDict(nn.Module):
    def __init__(self):
        super().__init__()
        self.d = {"k": 0}

    def forward(self, x):
        if x[0, 0] > 0:
            self.d["k"] = 0
        else:
            self.d["k"] += 1
        return x * self.d["k"]


@every_side
def same_value_in_dict(x):
    d = {"k": 0}
    if x[0, 1] < 0:
        d["k"] = 5
    if x[0, 0] > 0:
        d["k"] = 0
    return x * d["k"]


@every_side
def same_value_in_record(x):
    o = Setting(0)
    if x[0, 1] < 0:
        o.k = 5
    if x[0, 0] > 0:
        o.k = 0
    return x * o.k


@dataclasses.dataclass
class Setting:
    k: int


@any_length()
def late_round(x):
    k = 1
    t = 0
    for i, r in enumerate(x):
        if i == 7:
            k = 5
        t = t + r * k
    return t


@any_length()
def late_change(x):
    a, b, c, d = (0, 0, 0, 0)
    for r in x:
        a, b, c, d = (b, c, d, 1)
    return x * a


@any_length()
def late_change_in_list(x):
    q = [0] * 6
    for r in x:
        q = q[1:] + [1]
    return x * q[0]


@any_length()
def late_str(x):
    s = ""
    for r in x:
        s += "a"
    return x * len(s)


@any_length()
def late_set(x):
    s = set()
    for r in x:
        s.add(len(s))
    return x * len(s)


@any_length()
def rank_grows(x):
    y = x.sum()
    for r in x:
        y = y[None]
    return y.dim()


@any_length()
def dtype_changes(x):
    y = torch.zeros((), dtype=torch.long)
    for r in x:
        y = y + (r.sum() if y.dtype != torch.long else 0.5)
    return y


@any_length()
def grows_while_iter(x):
    o = [r for r in x]
    n = 0
    for r in o:
        n += 1
        if n == 1:
            o.append(r)
    return n


@any_length()
def pops_while_iter(x):
    o = [r for r in x]
    n = 0
    for r in o:
        n += 1
        o.pop()
    return n


@any_length()
def writes_ahead(x):
    x = x.clone()
    t = 0
    for i, r in enumerate(x):
        x[-1] += 1
        t = t + r
    return t


@any_length()
def closures_in_loop(x):
    fs = []
    for r in x:
        fs.append(lambda: r)
    return [f() for f in fs]


@any_length()
def var_after(x):
    for i, r in enumerate(x):
        pass
    return r * i


@any_length()
def const_in_loop(x):
    o = []
    for r in x:
        z = torch.tensor([1.0, 2.0, 3.0])
        z += r[0]
        o.append(z)
    return o


@any_length()
def list_in_list(x):
    o = []
    for r in x:
        row = []
        o.append(row)
        row.append(r)
    return o


@any_length()
def same_list(x):
    o = []
    row = []
    for r in x:
        o.append(row)
    row.append(x)
    return o


@any_length()
def reseed(x):
    o = []
    for r in x:
        torch.manual_seed(3)
        o.append(torch.rand(1))
    return o


@any_length()
def own_rng(x):
    g = random.Random(0)
    o = []
    for r in x:
        o.append(r * g.random())
    return o


@any_length()
def array_in_place(x):
    a = np.zeros(1)
    for r in x:
        a += 1
    return x * a[0]


@any_length()
def outer_iterator(x):
    g = (i for i in itertools.count())
    t = 0
    for r in x:
        t = t + r * next(g)
    return t


@any_length()
def lazy_sum(x):
    t = torch.zeros(2, 3)
    return sum(t.add_(r) for r in x)


@any_length()
def dims_in_round(x):
    d = tl.Dims()
    d.check(x, "t b n")
    t = 0
    for r in x:
        t = t + d.check(r, "b n")
    return t


@any_length()
def strict_zip(x):
    return [a + b for a, b in zip(x, x[:4], strict=True)]


@any_length()
def lists_by_default(x):
    o = collections.defaultdict(list)
    for r in x:
        o["a"].append(r)
        o["b"].append(r * 2)
    return {k: torch.stack(v) for k, v in o.items()}


@any_length()
class HookInLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = nn.Linear(3, 3)
        self.n = 0
        self.f.register_forward_hook(self.count)

    def count(self, *a):
        self.n += 1

    def forward(self, x):
        return [self.f(r) * self.n for r in x]


class Leaf(nn.Module):
    def __init__(self):
        super().__init__()
        self.n = 0

    def forward(self, x):
        self.n += 1
        return x * self.n


@FORMS.add(*sequences(4, 1, 2, 3, 9), leaves=[Leaf])
class LeafInLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.f = Leaf()

    def forward(self, x):
        return [self.f(r) + self.f.n for r in x]


@any_length()
def chunk3(x):
    return torch.cat([c.softmax(0) for c in x.chunk(3)])


@any_length()
def dictcomp(x):
    return {i: r for i, r in enumerate(x)}


@any_length()
def zip_count(x):
    t = 0
    for i, b in zip(itertools.count(), x):
        t = t + i * b
    return t


@any_length()
def listed(x):
    return torch.stack(list(x)[::-1])


@any_length()
def reduced(x):
    return functools.reduce(torch.add, x)


@FORMS.each()
def test_a_module_is_right_or_rejects(form, calls, options):
    assert_follows(form, calls, options, may_reject=True)
