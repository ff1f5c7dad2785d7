"""Compiled code decides the rules about values itself, and calls the matcher only for what may be wrong."""

import math

import pytest
import torch
from torch.profiler import profile

import tensorlike as tl
from tensorlike._match.fused import surely_fits

SPECS = [
    "[...] finite",
    "[...] low=0.1 high=0.7",
    "[...] low=0.1 atol=0.05",
    "[...] above=0 below=1",
    "[...] low=-1e300 high=70000",
    "[...] low=[0,0.1,0] high=[[1,1,2],[1,1,2]]",
    "[...] one_hot",
    "[...] one_hot dim=-2",
    "[...] probabilities",
    "[...] probabilities atol=0.001",
    "[...] log_probabilities",
    "integer[...] index=2",
    "bool[...] mask",
]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.int64, torch.bool]
EDGES = [
    0,
    1,
    2,
    -1,
    0.1,
    0.05,
    0.0499,
    0.7,
    0.7001,
    1e-45,
    1e-8,
    1 - 1e-8,
    7e4,
    math.inf,
    -math.inf,
    math.nan,
]


def candidates(dtype):
    rows = torch.tensor([[0.2, 0.3, 0.5], [0.5, 0.25, 0.25]], dtype=torch.float64)
    starts = [rows, rows.log(), torch.eye(3)[:2], torch.eye(2)[:, [0, 1, 1]], torch.ones(2, 3), rows * 0]
    for start in starts:
        yield start.to(dtype)
        for value in [*EDGES, *(start[0, 1].item() + off for off in (9e-6, 2e-5, 4e-4, 2e-3))]:
            yield (
                start.double().index_put((torch.tensor(0), torch.tensor(1)), rows.new_tensor(value)).to(dtype)
            )


def passes(x, spec):
    try:
        return tl.assert_matches(x, spec) is x
    except tl.GuardError:
        return False


@pytest.mark.parametrize("text", SPECS)
def test_a_verdict_never_admits_what_the_matcher_rejects(text):
    spec, admitted = tl.Spec.parse(text), 0
    for dtype in DTYPES:
        if passes(torch.zeros(1, dtype=dtype), tl.Spec(dtype=spec.options.get("dtype"))):
            for x in list(candidates(dtype))[:: 1 if dtype == torch.float32 else 3]:
                if surely_fits(str(spec), spec.options.get("dim", -1), x):
                    assert passes(x, spec), x
                    admitted += 1
    assert admitted


def guarded(x, index):
    dims = tl.Dims()
    dims.check(x, tl.Spec("batch actions", finite=True))
    dims.check(index, tl.Spec("batch", index="actions"))
    tl.check(x < 5, "too large")
    return x + 1


def test_only_a_failure_reaches_an_operator():
    compiled = torch.compile(guarded, fullgraph=True, dynamic=True, backend="eager")
    x, index = torch.zeros(2, 3), torch.tensor([0, 2])
    compiled(x, index)
    with profile() as recording:
        compiled(x, index)
    assert [event.name for event in recording.events() if "tensorlike" in event.name] == []
    for args, words in (
        ((x / 0, index), "6 of 6 bad"),
        ((x, index + 1), r"\[1\] = 3"),
        ((x + 5, index), "too large"),
    ):
        with pytest.raises(tl.GuardError, match=words):
            compiled(*args)


def test_a_dynamic_size_that_an_earlier_guard_has_fixed():
    def twice(x):
        return tl.assert_finite(tl.assert_shape(tl.assert_shape(x, "3"), "3")) + 1

    assert torch.compile(twice, fullgraph=True, dynamic=True, backend="eager")(torch.ones(3)).sum() == 6
