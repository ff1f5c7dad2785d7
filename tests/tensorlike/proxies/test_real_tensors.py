"""Guards on buffers and other tensors that the stock tracer does not turn into Proxies."""

import math
import threading
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.fx import symbolic_trace

import fx_passes
import tensorlike as tl
from tensorlike import GuardError, Spec, storage
from tensorlike._base.level import slow_path_reasons
from tests.support import reloaded

X = torch.ones(2, 3)
POSITIVE = tl.Schema({"std": Spec("3", low=0)})


@tl.checked
def positive(std: Annotated[Tensor, Spec("n", low=0)]):
    return std


class Scaled(nn.Module):
    def __init__(self, guard, as_buffer=True):
        super().__init__()
        self.guard = guard
        if as_buffer:
            self.register_buffer("std", torch.ones(3))
        else:
            self.std = torch.ones(3)

    def forward(self, x):
        self.guard(self, x)
        return x * self.std


def in_place(m, x):
    total = m.std.clone()
    total += 0.5
    tl.assert_in_range(total, 0, None)


def through_a_variable(m, x):
    least = m.std.min().item()
    tl.check(least > 0)


def is_positive(std):
    return torch.equal(std, std.abs())


def through_a_helper(m, x):
    is_fine = is_positive(m.std)
    tl.check(is_fine)


def through_an_array(m, x):
    array = m.std.numpy()
    tl.assert_in_range(array, 0, None)


GUARDS = {
    "value": lambda m, x: tl.assert_in_range(m.std, 0, None),
    "Spec": lambda m, x: tl.assert_matches(m.std, Spec("3", low=0)),
    "Dims": lambda m, x: tl.Dims().check(m.std, Spec("n", low=0)),
    "checked": lambda m, x: positive(m.std),
    "schema": lambda m, x: POSITIVE.validate({"std": m.std}),
    "tree": lambda m, x: tl.assert_all_finite({"root": m.std.sqrt()}),
    "bound": lambda m, x: tl.assert_in_range(x, None, m.std),
    "computed": lambda m, x: tl.assert_finite(torch.log(m.std * 2)),
    "computed bound": lambda m, x: tl.assert_in_range(x, -m.std[None].T[0], 2 / m.std),
    "check": lambda m, x: tl.check(m.std.min() > 0, "least is {}", m.std.min()),
    "tuple result": lambda m, x: tl.check(m.std.max(0).values > 0),
    "in place": in_place,
    "item": lambda m, x: tl.check(m.std.min().item() > 0),
    "item as bound": lambda m, x: tl.assert_in_range(x, None, m.std[0].item()),
    "and": lambda m, x: tl.check(m.std.min() > 0 and m.std.max() < 9),
    "allclose": lambda m, x: tl.check(torch.allclose(m.std, m.std.abs())),
    "equal": lambda m, x: tl.check(torch.equal(torch.ones(3), m.std.sign())),
    "method": lambda m, x: tl.check(m.std.sign().equal(torch.ones(3))),
    "math": lambda m, x: tl.check(math.isfinite(m.std.log().sum())),
    "in": lambda m, x: tl.check(-1 not in m.std),
    "len": lambda m, x: tl.check(len(m.std[m.std > 0]) == 3),
    "helper": lambda m, x: tl.check(is_positive(m.std)),
    "helper and variable": through_a_helper,
    "generator": lambda m, x: tl.check(all(each > 0 for each in m.std)),
    "not": lambda m, x: tl.check(not (m.std < 0).any()),
}


@pytest.mark.parametrize("as_buffer", [True, False])
@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_sees_the_present_values(guard, as_buffer):
    traced = symbolic_trace(nn.Sequential(Scaled(GUARDS[guard], as_buffer)))
    for module in (reloaded(traced), traced):
        holder = module.get_submodule("0")
        holder.std.fill_(2)
        assert torch.equal(module(X), X * 2) and holder.std.tolist() == [2, 2, 2]
        holder.std = torch.full((3,), -1.0)
        with pytest.raises(GuardError, match="test_real_tensors"):
            module(X)


@pytest.mark.parametrize(
    ("guard", "other"),
    [
        (lambda m, x: tl.assert_shape(m.std, "3"), torch.ones(1)),
        (lambda m, x: tl.assert_dtype(m.std, "f32"), torch.ones(3).double()),
        (lambda m, x: tl.assert_same_shape(x[0], m.std), torch.ones(1)),
        (lambda m, x: tl.assert_same_structure([m.std], [torch.ones(3)]), torch.ones(1)),
        (lambda m, x: tl.assert_shape(x[0], m.std.shape), torch.ones(1)),
        (lambda m, x: range(tl.assert_shape(x, ("b", m.std.size(0))).shape[1]), torch.ones(1)),
        (lambda m, x: tl.assert_shape(x, ("b", *m.std.shape)), torch.ones(1)),
        (lambda m, x: tl.assert_dtype(x, m.std.dtype), torch.ones(3).double()),
        (lambda m, x: tl.check(m.std.ndim == 1), torch.ones(1, 3)),
        (lambda m, x: tl.check(len(m.std.shape) == 1), torch.ones(1, 3)),
        (lambda m, x: tl.assert_is_tensor_like(m.std), None),
        (lambda m, x: tl.assert_not_none(m.std), None),
        (lambda m, x: tl.assert_all_finite(m), torch.ones(3) / 0),
    ],
)
def test_a_guard_sees_another_tensor_in_the_buffers_place(guard, other):
    with tl.set_level("off"):
        traced = symbolic_trace(Scaled(guard))
    for module in (reloaded(traced), traced):
        assert torch.equal(module(X), X)
        module.std = other
        with pytest.raises(GuardError):
            module(X)


def test_a_name_that_a_buffer_binds_is_shared_and_is_still_an_int():
    def shares(m, x):
        dims = tl.Dims()
        dims.check(m.std, "n")
        dims.check(x, "b n")
        return dims

    traced = symbolic_trace(Scaled(shares))
    traced.std = torch.ones(1)
    assert traced(X[:, :1]).shape == (2, 1)
    with pytest.raises(GuardError, match="n is 1"):
        traced(X)
    traced = symbolic_trace(Scaled(lambda m, x: torch.zeros(shares(m, x)["n"], 2)))
    traced.std = torch.ones(1)
    with pytest.raises(GuardError, match="traced for 3"):
        traced(X[:, :1])


def test_storage_guards_see_the_present_buffer():
    traced = symbolic_trace(
        Scaled(lambda m, x: storage.assert_no_alias(storage.assert_can_mut(m.std * 2), m.std))
    )
    assert [guard.kind for guard in fx_passes.list_guards(traced)] == ["storage", "storage"]
    traced = symbolic_trace(Scaled(lambda m, x: storage.assert_no_alias(m.std, X)))
    assert torch.equal(traced(X), X)
    traced.std = X[0]
    with pytest.raises(GuardError):
        traced(X)


@pytest.mark.parametrize("guard", [lambda m, x: tl.check(0 < float(m.std.min()) < 9), through_a_variable])
def test_a_number_that_python_took_for_a_guard_must_not_change(guard):
    traced = symbolic_trace(Scaled(guard))
    assert torch.equal(traced(X), X)
    traced.std.fill_(-1)
    with pytest.raises(GuardError, match=r"fixed what Python made of it at 1\.0"):
        traced(X)


@pytest.mark.parametrize(
    "guard",
    [
        lambda m, x: tl.assert_finite(m.std.numpy()),
        lambda m, x: tl.assert_finite(np.log(np.asarray(m.std))),
        lambda m, x: tl.check(min(m.std.tolist()) > 0),
        through_an_array,
    ],
)
@pytest.mark.parametrize("other", [-torch.ones(3), torch.ones(1)])
def test_values_that_left_torch_for_a_guard_must_not_change(guard, other):
    traced = symbolic_trace(Scaled(guard))
    for module in (reloaded(traced), traced):
        assert torch.equal(module(X), X)
        module.std = other
        with pytest.raises(GuardError, match="the stock tracer fixed"):
            module(X)


def test_questions_that_serve_no_guard_leave_no_nodes():
    def asks(m, x):
        return is_positive(m.std), m.std.numpy(), math.isnan(m.std.sum()), len(m.std), m.std.tolist()

    assert symbolic_trace(Scaled(asks)).code == symbolic_trace(Scaled(lambda m, x: 0)).code


def test_a_tensor_from_a_closure_is_followed_and_a_constant_is_checked_at_once():
    limit = torch.ones(3)
    traced = symbolic_trace(lambda x: x + tl.assert_finite(limit) + tl.assert_finite(torch.ones(3)))
    assert len(fx_passes.list_guards(traced)) == 1
    limit.fill_(torch.nan)
    with pytest.raises(GuardError):
        traced(X)
    with pytest.raises(GuardError):
        symbolic_trace(lambda x: tl.assert_finite(torch.ones(1) / 0))
    assert not slow_path_reasons


def test_the_models_own_nodes_are_as_without_guards():
    def draws(m, x):
        tl.assert_finite(torch.randn_like(m.std))
        tl.check(m.std.min().item() > 0)

    traced = symbolic_trace(Scaled(draws))
    assert "randn_like" not in traced.code
    assert fx_passes.strip_guards(traced).code.split() == symbolic_trace(Scaled(lambda m, x: 0)).code.split()


def test_another_threads_guards_are_checked_and_not_recorded():
    failures = []

    def elsewhere():
        with pytest.raises(GuardError) as caught:
            tl.assert_shape(X, "5")
        failures.append(caught.value)

    def waits(m, x):
        thread = threading.Thread(target=elsewhere)
        thread.start()
        thread.join()

    assert fx_passes.list_guards(symbolic_trace(Scaled(waits))) == [] and len(failures) == 1


def test_a_size_that_a_guard_fixed_still_slices_a_buffer():
    traced = symbolic_trace(Scaled(lambda m, x: m.std[None][:, : tl.assert_shape(x, "b 3").shape[1]]))
    assert torch.equal(traced(X), X)
