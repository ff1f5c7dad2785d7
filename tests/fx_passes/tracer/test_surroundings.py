"""Clocks, files, torch's settings and its compiler: each is followed or refused."""

import time
import timeit

import numpy as np
import pytest
import torch
from torch import nn
from torch.backends import cudnn
from torch.fx.proxy import TraceError
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import trace
from tests.fx_passes.tracer.support import Net, agrees, each

X = torch.ones(4, 6)


def imports_a_clock(x):
    from timeit import default_timer

    return x + default_timer() // 1000


def with_a_default_clock(x, clock=time.time):
    return x + clock() // 1000


@each(
    lambda x: x + timeit.default_timer() // 1000,
    lambda x: x + time.clock_gettime(time.CLOCK_MONOTONIC) // 1000,
    lambda x: x + np.datetime64("today").astype(int),
    lambda x: with_a_default_clock(x),
    imports_a_clock,
)
def test_a_clock_is_refused_under_any_name(function):
    with pytest.raises(TraceError, match="once and for all"):
        trace(function, (X,))
    assert timeit.default_timer is time.perf_counter


@pytest.mark.parametrize("mode", ["r+", "w+", "a+"])
def test_a_file_that_can_also_be_written(tmp_path, mode):
    with (tmp_path / "rate").open(mode.replace("r", "w")) as file:
        file.write("2")
    with (tmp_path / "rate").open(mode) as file:
        file.write("2")
        with pytest.raises(TraceError, match=r"self\.file"):
            trace(Net(lambda self, x: x * float((self.file.seek(0), self.file.read())[1]), file=file), (X,))
        assert_close(trace(Net(lambda self, x: (self.file.write("."), x)[1], file=file), (X,))(X), X)


@pytest.mark.parametrize(
    ("function", "owner", "name"),
    [
        (lambda x: x * (1 + torch.backends.cudnn.deterministic), cudnn, "deterministic"),
        (lambda x: x * (1 + cudnn.benchmark), cudnn, "benchmark"),
        (lambda x: x * (1 + torch.backends.mkldnn.enabled), torch.backends.mkldnn, "enabled"),
        (
            lambda x: x * (1 + torch.backends.cuda.matmul.allow_fp16_accumulation),
            torch.backends.cuda.matmul,
            "allow_fp16_accumulation",
        ),
    ],
)
def test_a_flag_of_a_backend_is_assumed(function, owner, name):
    agrees(function, (X,))
    traced, before = trace(function, (X,)), getattr(owner, name)
    setattr(owner, name, not before)
    try:
        with pytest.raises(tl.GuardError, match=name):
            traced(X)
    finally:
        setattr(owner, name, before)


def test_a_setting_behind_a_function_is_assumed():
    traced = trace(
        lambda x: x * (1 + torch.is_anomaly_enabled() + torch.backends.cuda.math_sdp_enabled()), (X,)
    )
    assert_close(traced(X), X * 2)
    with torch.autograd.set_detect_anomaly(True), pytest.raises(tl.GuardError, match="is_anomaly_enabled"):
        traced(X)
    flash = nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION)
    with flash, pytest.raises(tl.GuardError, match="math_sdp_enabled"):
        traced(X)


def test_the_seed_is_followed():
    def function(x):
        return x * (torch.initial_seed() % 7 + torch.get_num_threads())

    torch.manual_seed(1)
    agrees(function, (X,))
    traced = trace(function, (X,))
    torch.manual_seed(3)
    assert_close(traced(X), function(X))


@each(lambda x: torch.Tensor([0.1]) + x.long(), lambda x: torch.Tensor(4, 6).fill_(0.1))
def test_a_legacy_constructor_assumes_the_default_dtype(function):
    traced = trace(function, (X,))
    assert_close(traced(X), function(X))
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(tl.GuardError, match="get_default_dtype"):
            traced(X)
    finally:
        torch.set_default_dtype(torch.float32)


def never(graph, inputs):
    raise AssertionError("tracing has compiled something")


def in_place(model):
    model.compile(backend=never)
    return model


@each(
    lambda model: torch.compile(model, backend=never),
    lambda model: torch.compile(model.forward, backend=never),
    lambda model: nn.Sequential(torch.compile(model, backend=never)),
    in_place,
)
def test_compiled_code_is_traced_as_it_is_written(function):
    model = Net(lambda self, x: self.fc(x) * self.rate, rate=2.0)
    traced = trace(function(model), (X,))
    model.rate = 3.0
    assert_close(traced(X), model.fc(X) * 3)
