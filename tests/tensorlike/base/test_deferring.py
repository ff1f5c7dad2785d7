"""Inside `defer_value_checks` no guard reads the device, and no failure is lost."""

import contextvars
import threading

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fx_passes
import tensorlike as tl

GOOD, BAD = torch.tensor([[0.25, 0.75]]), torch.tensor([[0.25, torch.inf]])
GUARDS = {
    "finite": tl.assert_finite,
    "range": lambda x: tl.assert_in_range(x, 0, 1),
    "channels": lambda x: tl.assert_in_range(x, high=[0.5, 1.0]),
    "traced bounds": lambda x: tl.assert_in_range(x, high=GOOD),
    "probabilities": tl.assert_probabilities,
    "mask": lambda x: tl.assert_mask(x.sum(-1, keepdim=True) < 2),
    "index": lambda x: tl.assert_index(x.clamp(max=9).long(), 4),
    "check": lambda x: tl.check(x < 1),
    "template": lambda x: tl.check(x < 1, "too large: {}", x),
    "tree": lambda x: tl.assert_all_finite({"x": x}),
    "traced": torch.fx.symbolic_trace(lambda x: tl.assert_finite(x)),
    "compiled": torch.compile(lambda x: tl.assert_finite(x) + 1, fullgraph=True, backend="eager"),
}


class Reads(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("item", "tolist", "__bool__", "equal", "cpu", "nonzero")
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", GUARDS)
def test_a_failure_is_raised_at_the_end_of_the_block(name):
    with tl.defer_value_checks():
        GUARDS[name](GOOD)
    reached = []
    with pytest.raises(tl.GuardError, match=r"deferred, and 1 more"), tl.defer_value_checks():
        GUARDS[name](BAD)
        reached.append(GUARDS[name](GOOD))
    assert len(reached) == 1


@pytest.mark.parametrize("name", [name for name in GUARDS if name != "compiled"])
def test_no_guard_reads_and_the_block_reads_once(name):
    GUARDS[name](GOOD)  # which rounds its bounds, on the CPU
    with Reads() as reads, tl.defer_value_checks():
        for _ in range(5):
            GUARDS[name](GOOD)
        assert reads.count == 0
    assert reads.count == 1


def test_the_error_has_the_line_and_the_range_of_that_moment():
    x = BAD.clone()
    words = r"(?s)^x: .*from 0.25 to inf.*test_deferring.py"
    with pytest.raises(tl.GuardError, match=words), tl.defer_value_checks():
        tl.assert_finite(x).zero_()


def test_a_long_block_reads_after_every_few_guards():
    steps = []
    with pytest.raises(tl.GuardError), tl.defer_value_checks(every=3):
        for step in range(100):
            steps.append(tl.assert_finite(BAD if step == 4 else GOOD))
    assert len(steps) == 5


def test_another_exception_does_not_hide_a_failure():
    with pytest.raises(tl.GuardError) as caught, tl.defer_value_checks():
        tl.assert_finite(BAD)
        raise KeyError
    assert isinstance(caught.value.__context__, KeyError)


def test_what_others_rely_on_is_decided_at_once():
    traced = fx_passes.trace(lambda x: x if x.sum() < 2 else -x, (GOOD,))
    with tl.defer_value_checks():
        with pytest.raises(tl.GuardError, match="holds only if"):
            traced(BAD)
        with pytest.raises(tl.GuardError, match="1 of 2 bad values"):
            tl.Schema({"x": tl.Spec(finite=True)}).validate({"x": BAD})
        for guard in (
            lambda: tl.assert_finite(BAD, error=KeyError),
            lambda: tl.check(BAD < 1, error=KeyError),
        ):
            with pytest.raises(KeyError):
                guard()


def test_a_thread_or_a_task_outside_the_block_does_not_wait():
    errors = []

    def fail():
        with pytest.raises(tl.GuardError) as caught:
            tl.assert_finite(BAD)
        errors.append(caught.value)

    with tl.defer_value_checks():
        (thread := threading.Thread(target=fail)).start()
        thread.join()
        late = contextvars.copy_context()
    late.run(fail)
    assert len(errors) == 2


@pytest.mark.parametrize("every", [0, -1, 2.5, True, None])
def test_every_must_be_a_count(every):
    with pytest.raises(tl.SpecError, match="every must be"):
        tl.defer_value_checks(every)
