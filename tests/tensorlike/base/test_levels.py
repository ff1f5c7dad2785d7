"""The level switch."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorlike as tl
from tensorlike import GuardError, SpecError
from tensorlike._base.level import slow_path_reasons

NAN = torch.tensor([float("nan")])
FAILING = {
    "type": lambda x: tl.assert_not_none(x.grad),
    "metadata": lambda x: tl.assert_shape(x, "2"),
    "size check": lambda x: tl.check(x.shape[0] == 2),
    "value": lambda x: tl.assert_finite(x),
    "value check": lambda x: tl.check(x > 0),
}
ACTIVE = {"off": ["type"], "metadata": ["type", "metadata", "size check"], "values": list(FAILING)}


@pytest.fixture(autouse=True)
def _restore():
    yield
    tl.set_level("values")
    assert not slow_path_reasons


def active(guards=FAILING):
    names = []
    for name, guard in guards.items():
        try:
            guard(NAN)
        except GuardError:
            names.append(name)
    return names


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize("level", ACTIVE)
def test_a_call_sets_the_level_of_the_process(level):
    tl.set_level(level)
    assert active() == in_another_thread(active) == ACTIVE[level]


@pytest.mark.parametrize("level", ACTIVE)
def test_a_block_sets_the_level_of_its_thread(level):
    with tl.set_level(level):
        assert in_another_thread(active) == ACTIVE["values"]
        with tl.set_level("metadata"):
            assert active() == ACTIVE["metadata"]
        assert active() == ACTIVE[level]
    assert active() == ACTIVE["values"]


def test_a_block_entered_by_hand():
    with contextlib.ExitStack() as stack:
        stack.enter_context(tl.set_level("off"))
        assert (active(), in_another_thread(active)) == (ACTIVE["off"], ACTIVE["values"])
    assert active() == ACTIVE["values"]


@pytest.mark.parametrize("level", ACTIVE)
def test_a_graph_records_at_every_level_and_obeys_the_level_at_which_it_runs(level):
    with tl.set_level("off"):
        traced = {name: torch.fx.symbolic_trace(guard) for name, guard in FAILING.items()}
    with tl.set_level(level):
        assert active(traced) == ACTIVE[level]


def test_names_still_bind_when_checks_are_off():
    with tl.set_level("off"):
        dims = tl.Dims()
        dims.check(torch.ones(5, 3), "n 4")
        assert dims["n"] == 5


def test_threads_that_switch_levels_do_not_disturb_each_other():
    def work(level):
        for _ in range(100):
            with tl.set_level(level):
                assert active() == ACTIVE[level]
            assert active() == ACTIVE["values"]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, ACTIVE))
    finally:
        sys.setswitchinterval(interval)


def test_an_unknown_level():
    with pytest.raises(SpecError, match="'off', 'metadata' or 'values'"):
        tl.set_level("on")


@pytest.mark.parametrize(("value", "said"), [(" Off ", "passed"), ("0", "TENSORLIKE_LEVEL must be")])
def test_the_environment_variable(value, said):
    program = "import tensorlike; tensorlike.check(False); print('passed')"
    environment = {**os.environ, "TENSORLIKE_LEVEL": value}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert said in result.stdout + result.stderr
