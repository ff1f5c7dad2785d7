"""Export simplifies sizes as if none were 0 or 1. On such inputs its program is right or raises."""

import contextlib

import onnxruntime
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import fx_passes


def in_pieces(cut):
    def count(x):
        total = torch.zeros(3)
        for piece in cut(x):
            total = total + piece.sum(0) + 1
        return total

    return count


def from_the_second(x):
    total = torch.zeros(3)
    for t in range(1, len(x)):
        total = total + x[t] + 1
    return total


# With the shortest length that must be served.
FORMS = {
    "max": (lambda x: x.sum(0) + max(len(x), 1), 1),
    "max of a float": (lambda x: x.sum(0) + max(len(x), 0.5), 1),
    "max that export keeps": (lambda x: x.sum(0) + max(len(x), 2), 0),
    "min": (lambda x: x.sum(0) + min(len(x), 1), 1),
    "abs": (lambda x: x.sum(0) + abs(len(x) - 1), 1),
    "a counted test": (lambda x: x.sum(0) + int(len(x) > 0), 1),
    "a slice's length": (lambda x: x.sum(0) + len(x[:2] * 2), 2),
    "a slice that fits": (lambda x: x.sum(0) + x[-1:].numel(), 1),
    "split": (in_pieces(lambda x: x.split(2)), 0),
    "chunk": (in_pieces(lambda x: x.chunk(2)), 0),
    "a range": (from_the_second, 0),
}


def assert_right_or_raises(run, function, shortest):
    for length in (0, 1, 2, 5):
        x, result = torch.randn(length, 3), None
        with contextlib.suppress(Exception) if length < shortest else contextlib.nullcontext():
            result = run(x)
        if result is not None:
            assert_close(result, function(x))


@pytest.mark.parametrize("name", FORMS)
def test_an_exported_program(name):
    if name in ("split", "chunk") and torch.__version__ < "2.10":
        pytest.skip("its exporter cannot take this loop")
    (function, shortest), example = FORMS[name], (torch.randn(4, 3),)
    lowered = fx_passes.lower_guards(fx_passes.trace(function, example), "export")
    program = torch.export.export(lowered, example, dynamic_shapes=({0: Dim.DYNAMIC},))
    assert_right_or_raises(program.module(), function, shortest)


def test_an_onnx_file(tmp_path):
    def mean_of_the_rest(x):
        return x.sum(0) + len(x[1:]) + 10 * max(len(x), 1)

    fx_passes.export(fx_passes.trace(mean_of_the_rest, (torch.randn(4, 3),)), tmp_path / "file.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "file.onnx")
    assert_right_or_raises(
        lambda x: torch.as_tensor(session.run(None, {"x": x.numpy()})[0]), mean_of_the_rest, 1
    )
