"""Loops that stand in no `for` of the model's own: in builtins, stars, lambdas and generators."""

import itertools
import random
from itertools import count, product
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import tensorlike as tl
from fx_passes import trace
from tests.fx_passes.tracer.paths import Forms, assert_follows, sequences

FORMS, UNROLLED = Forms(), Forms()
CALLS = sequences(6, 1, 2, 3, 9)
any_length, unrolled = FORMS.add(*CALLS), UNROLLED.add(*CALLS)


@any_length
def builtins_take_all(x):
    discounted = 0
    for row in reversed(list(x)):
        discounted = row + 0.9 * discounted
    return discounted, torch.cat(tuple(x), -1), sum(x.unbind(0)), sum((row * row for row in x), x[0])


@any_length
def a_builtins_name_means_something_else(x):
    list = torch.sum  # noqa: A001  # the form
    return list(x) + torch.stack([row * 2 for row in x])


@any_length
def stars(x):
    rows = [row * 2 for row in x]
    *leading, last = rows
    first, *middle, final = [x[0], *rows, x[-1]]
    return torch.stack((last, *leading, first, *middle, final)), (*x.shape[1:], 1), leading


@any_length
def a_star_makes_a_new_list(x):
    rows = [row * 2 for row in x]
    longer = [*rows]
    longer.append(x[0])
    return len(rows), len(longer)


@any_length
def too_few_for_a_star(x):
    first, second, *rest = [row * 2 for row in x]
    return first + second, rest


@any_length
def extended_by_what_reads_it(x):
    rows = [x[0]]
    rows.extend(rows[-1] * 0.5 + row for row in x)
    return torch.stack(rows)


@any_length
def stacked_by_key(x):
    steps = [{"once": row, "twice": row * 2} for row in x]
    return {key: torch.stack([step[key] for step in steps]) for key in steps[0]}


@any_length
def keyed_by_data(x):
    route = x[:, 0].argmax(-1)
    sums = {int(expert): x[route == expert].sum(0) for expert in route.unique()}
    return sum(value * (expert + 1) for expert, value in sums.items()), sums


@any_length
def through_a_drawn_array(x):
    total = 0
    for index in np.random.permutation(len(x)):
        total = total * 0.5 + x[index]
    return total


@any_length
def fewer_chunks_than_asked(x):
    return torch.cat([chunk.softmax(0) for chunk in x.chunk(4)])


@any_length
def drawn_by_odds_from_torch(x):
    odds = x[:, 0].softmax(-1).numpy()
    return [np.random.choice(len(row), p=row / row.sum()) for row in odds], float(odds.max())


@any_length
def one_entry_of_each_row(x):
    q = x[:, 0].clone()
    action = q.argmax(-1)
    q[range(len(q)), action] = q[np.arange(q.shape[0]), action - 1]
    return q


@any_length
def strict_columns(x):
    once, twice = zip(*[(row, row * 2) for row in x], strict=True)
    return torch.stack(once) + torch.stack(twice)


@any_length
def inner_lambda(x):
    return next(map(lambda rows: torch.stack([row * 2 for row in rows]), [x]))  # noqa: C417  # the form


@pytest.mark.parametrize("position", [0, 1])
def test_a_lambda_is_a_model_even_if_its_line_has_another(position):
    step = 3
    models = lambda x: torch.stack([row * step for row in x]), lambda x, by=2: sum(row - by for row in x)
    traced = trace(models[position], CALLS[0])
    torch.testing.assert_close(traced(*CALLS[-1]), models[position](*CALLS[-1]))


def test_lambdas_that_cannot_be_told_apart_are_unrolled():
    step = 3
    for model in (lambda x: sum(row - step for row in x), lambda x: sum(step - row for row in x)):
        with pytest.warns(UserWarning, match="tracing pins"):
            torch.testing.assert_close(trace(model, CALLS[0])(*CALLS[0]), model(*CALLS[0]))


def minibatches(x):
    yield x[:1] * 5
    for start in range(0, len(x), 2):
        yield x[start : start + 2]
    yield x[-1:] * 7


def twice(batches):
    for batch in batches:
        yield batch
        yield batch * 2


def until_large(x):
    for row in x:
        if row.sum() > 0:
            return
        yield row


def halves(x):
    while x.norm() > 0.1:
        x = x / 2
        yield x


@any_length
def counted_generator(x):
    sums = []
    for number, batch in enumerate(minibatches(x), 1):
        sums.append(batch.sum(0) * number)
    return torch.stack(sums), number, batch


@any_length
def generator_of_a_generator(x):
    total = 0
    for batch in twice(minibatches(x)):
        total = total * 0.5 + batch.mean(0)
    return total


@any_length
def generators_that_end_by_a_test(x):
    return sum(until_large(x), x[0]), torch.stack(tuple(halves(x)))


@any_length
def generator_expressions(x):
    rows = (row * 2 for row in x)
    first, second = (torch.stack(column) for column in zip(*[(row, row + 1) for row in x]))  # noqa: B905  # the form
    return sum(rows), first, second


@any_length
def generator_and_body_take_turns(x):
    x = x.clone()

    def sums():
        for _ in range(len(x)):
            yield x.sum(0) + torch.rand(1)

    for total in sums():
        x.mul_(0.5).add_(total * torch.rand(1) * 0.1)
    return x


@any_length
class YieldsAndCounts(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.count, self.log = nn.GRUCell(3, 3), 0, []

    def steps(self, x):
        hidden = None
        for row in x:
            hidden = self.cell(row, hidden)
            self.count += 1
            yield hidden

    def forward(self, x):
        for hidden in self.steps(x):
            self.log.append(hidden.sum().item())
        return hidden


@FORMS.add(*sequences(*[2] * 8))
class SamplesItsMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = []

    def forward(self, x):
        self.memory.append((x, x.sum().item()))
        states, rewards = zip(*random.sample(self.memory, min(len(self.memory), 4)))  # noqa: B905  # the form
        return torch.stack(states).mean(0) * sorted(rewards)[len(rewards) // 2]


@FORMS.add((torch.ones(4, 2, 3),), (-torch.ones(4, 2, 3),), *CALLS)
def every_round_of_the_example_returns(x):
    for row in x:
        if row.sum() > 0:
            return row
    return x.sum(0)


@any_length
@tl.checked
def names_from_before_the_loop(x: Annotated[Tensor, tl.Spec("time batch n")]):
    dims = tl.Dims.current()
    return torch.stack([dims.check(x[t], "batch n") * dims["n"] for t in range(dims["time"])])


def test_a_check_in_a_loop_knows_the_names_from_before_it():
    def total(x, y):
        dims = tl.Dims()
        dims.check(x, "time batch n")
        return sum(dims.check(row, "batch n") for row in y)

    traced = trace(total, (*CALLS[0], *CALLS[0]))
    torch.testing.assert_close(traced(*CALLS[1], *CALLS[-1]), CALLS[-1][0].sum(0))
    with pytest.raises(tl.GuardError, match="batch is 2"):
        traced(*CALLS[0], torch.zeros(9, 5, 3))


@any_length
def products(x):
    total = torch.zeros(2)
    for (i, row), j, k in product(enumerate(x), range(len(x) - 2), range(2)):
        total = total * 0.9 + row[:, k] * (i - j)
    return total, sum(1 for _ in product(range(len(x) - 4), range(len(x) - 3)))


@any_length
def pairs_and_slices(x):
    steps = sum(((b - a) ** 2 for a, b in itertools.pairwise(x)), x[0])
    some = sum((row * t for t, row in itertools.islice(enumerate(x), 1, len(x) - 2, 2)), x[0])
    return steps, some, [row * t for t, row in zip(count(5, 2), x)]


@FORMS.add((torch.full((3,), 9.0),), (torch.zeros(3),), (torch.full((3,), 1e6),))
def counts_without_end(x):
    for halvings in itertools.count():
        if x.sum() < 1:
            return x + halvings
        x = x / 2
    return None


def in_pairs(x):
    return x.split(2)


def positions(x):
    return range(1, len(x))


@any_length
def a_helper_returns_the_items(x):
    total = x[0] * 0
    for pair in in_pairs(x):
        total = total * 0.5 + pair.sum(0)
    return total + sum(x[t] * t for t in positions(x))


@any_length
def either_direction(x, backwards=True):
    total = x[0] * 0
    for t in reversed(range(len(x))) if backwards else range(len(x)):
        total = total * 0.5 + x[t]
    return total


@any_length
def a_function_that_only_has_such_a_name(x):
    product = torch.mul
    return torch.stack([row + 1 for row in product(x, x)])


@unrolled
def a_product_keeps_the_items_that_it_began_with(x):
    rows, total = [row * 2 for row in x], x[0] * 0
    for row, _ in product(rows, range(2)):
        total = total + row
        rows[-1] = total
    return total


@unrolled
def positions_in_an_array(x):
    return x * np.ones((9, 2))[range(len(x)), 0].sum() * np.ones((9, 2))[np.arange(len(x)), 0].sum()


@unrolled
def the_taker_breaks(x):
    total = x[0] * 0
    for batch in minibatches(x):
        total = total * 0.5 + batch.mean(0)
        if total.sum() > 4:
            break
    return total


@unrolled
def the_body_takes_items_too(x):
    rows, total = (row for row in torch.cat([x, x])), 0
    for row in rows:
        total = total * 0.5 + row * next(rows)
    return total


@unrolled
def a_name_is_bound_in_the_loop(x):
    dims = tl.Dims()
    return dims.check(sum(dims.check(row, "batch n") for row in x), "batch n")


@FORMS.each()
def test_a_hidden_loop_serves_every_length(form, calls, options):
    assert_follows(form, calls, options)


@UNROLLED.each()
def test_a_loop_that_stays_unrolled_is_never_wrong(form, calls, options):
    assert_follows(form, calls, options, may_reject=True)


def test_a_name_that_a_loop_binds_is_blamed_whatever_dims_has_seen_before():
    for size in range(2, 6):
        tl.Dims().check(torch.ones(size, size + 1), "batch n")
    with pytest.warns(UserWarning, match="it binds a name of a Dims"):
        traced = trace(a_name_is_bound_in_the_loop, CALLS[0], also=[(CALLS[0][0].double(),)])
    torch.testing.assert_close(traced(*CALLS[0]), CALLS[0][0].sum(0))


class Ring:
    def __init__(self, total):
        self.total, self.next = total, self


def test_a_loop_that_carries_a_cycle_is_unrolled():
    def total(x):
        ring = Ring(x[0])
        for row in x:
            ring = Ring(ring.total + row)
        return ring.total

    with pytest.warns(UserWarning, match="ring contains itself"):
        traced = trace(total, CALLS[0], also=CALLS[2:3])
    torch.testing.assert_close(traced(*CALLS[2]), total(*CALLS[2]))
