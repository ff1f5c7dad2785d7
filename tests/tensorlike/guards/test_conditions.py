"""What a `check` without a template says, and other messages that must lead to the cause."""

import copy
import dataclasses
import io
from typing import Annotated

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.fx import symbolic_trace

import fx_passes
import tensorlike as tl
from tests.support import reloaded, saved_and_loaded

GOOD, BAD = torch.ones(4, 6), torch.ones(4, 5)
SHAPE = " (x is f32[4, 5])"


class Net(nn.Module):
    width, reads = 6, 0

    @property
    def counted(self):
        self.reads += 1
        return 6

    def forward(self, x):
        tl.check((x.shape[-1] == self.width) | (x.dim() == 3))
        return x


def failure(function, *arguments, error=tl.GuardError):
    with pytest.raises(error) as caught:
        function(*arguments)
    return str(caught.value).partition("\n  guard at")[0]


def test_the_condition_and_its_values_are_shown_in_every_form():
    net, heading = Net(), "check failed: (x.shape[-1] == self.width) | (x.dim() == 3)"
    expected = f"{heading}\n  x.shape[-1] is 5\n  self.width is 6\n  x.dim() is 2"
    assert failure(net, BAD).replace(SHAPE, "") == expected
    for traced in (symbolic_trace(net), fx_passes.trace(net, (GOOD,))):
        lowered = fx_passes.lower_guards(traced)
        for form in (
            traced,
            reloaded(traced),
            fx_passes.optimize(traced),
            lowered,
            saved_and_loaded(lowered),
        ):
            assert form(GOOD) is GOOD
            assert failure(form, BAD, error=AssertionError) == expected
    script = torch.jit.script(fx_passes.lower_guards(symbolic_trace(net), target="script"))
    assert failure(script, BAD, error=torch.jit.Error).endswith(f"{heading}\n  self.width is 6")


def test_showing_values_makes_no_compiled_graph_depend_on_them():
    graphs = []
    lowered = fx_passes.lower_guards(symbolic_trace(lambda x: (tl.check(x.shape[0] > 1), x + 1)[1]))
    compiled = torch.compile(
        lowered, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=True, fullgraph=True
    )
    assert [len(compiled(torch.ones(n))) for n in (2, 3, 4)] == [2, 3, 4]
    assert len(graphs) == 1
    assert torch.compile(Net(), backend="eager", fullgraph=True)(GOOD) is GOOD


@pytest.mark.parametrize(
    ("function", "lines"),
    [
        (lambda x: tl.check((x > 1).all()), ["x is f32[4, 5], from 1 to 1"]),
        (lambda x, row=BAD[0, :2]: tl.check(row.sum() < 0), ["row is f32[2] = [1, 1]"]),
        (lambda x, y=np.ones(1): tl.check(y < 0), ["y is f64[1] = [1]"]),  # noqa: B008
        (lambda x: tl.check(x.dtype == torch.int64), ["x.dtype is torch.float32"]),
        (lambda x: tl.check(len(x) in {1, 2}, message="rows"), ["len(x) is 4", "rows"]),
        (lambda x: tl.check(x.ndim == 1 or x.shape[:1] == (9,)),
         ["x.ndim is 2", "x.shape[:1] is torch.Size([4])"]),
        (lambda x: tl.check(x.ndim > 2 and x.shape[2] == 1),
         ["x.ndim is 2", "x.shape is torch.Size([4, 5])"]),
        (lambda x, d={"a": "{b}"}: tl.check(condition=d["a"] == ""), ["d['a'] is '{b}'"]),
        (lambda x, ok=False: tl.check(ok), []),
    ],
)  # fmt: skip
def test_values_of_each_kind(function, lines):
    heading, *rest = failure(function, BAD).split("\n  ")
    assert heading.startswith("check failed: ") and "{{" not in heading
    assert rest == [line + SHAPE * line.startswith(("x.", "len(x")) for line in lines]


def test_a_graph_shows_the_tensor_that_it_was_given():
    def positive(x):
        tl.check(x > 0, error=ValueError)

    for form in (positive, symbolic_trace(positive), fx_passes.trace(positive, (GOOD,))):
        assert "x > 0\n  x is f32[2] = [1, -2]" in failure(form, torch.tensor([1.0, -2]), error=ValueError)


def test_nothing_is_evaluated_that_might_have_an_effect_or_raise():
    net = Net()
    assert "counted is" not in failure(lambda: tl.check(net.counted == 5))
    assert net.reads == 1
    lazily = lambda x, n=1: tl.check(n == 1 or x.shape[5] == 1)  # noqa: E731
    assert fx_passes.trace(lazily, (GOOD,))(BAD) is None


class Encoder(nn.Module):
    obs_shape, width = (3, 5), 5

    @tl.checked
    def single(self, obs: Annotated[Tensor, tl.Spec("batch {self.obs_shape}")]): ...

    @tl.checked
    def several(self, obs: Annotated[Tensor, tl.Spec("batch *{self.width}")]): ...


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 15), ()])
def test_a_tuple_as_one_size_is_misuse_and_so_is_the_reverse(shape):
    obs = torch.ones(shape)
    assert "is (3, 5), which is several sizes; write *{self.obs_shape}" in failure(
        Encoder().single, obs, error=tl.SpecError
    )
    assert "write {self.width} in place of *{self.width}" in failure(
        Encoder().several, obs, error=tl.SpecError
    )
    assert "write *{frame}" in failure(tl.Dims(frame=(3, 5)).check, obs, "batch {frame}", error=tl.SpecError)


class Batch(tl.SchemaModel):
    reward: Annotated[Tensor, tl.Spec("batch")]


def test_a_record_that_a_library_rebuilds_blames_the_caller():
    with pytest.raises(tl.GuardError, match=r"test_conditions\.py:\d+ in test_a_record"):
        dataclasses.replace(Batch(reward=torch.ones(4)), reward=GOOD)


@pytest.mark.parametrize("note", ["replay", {"episode": 1}, torch.ones(2), io.StringIO(), lambda: 0, Net()])
def test_an_attribute_of_the_example_that_is_never_read_does_not_matter(note):
    example, net = torch.ones(4, 6), nn.Sequential(nn.Linear(6, 2))
    example.note = note
    torch._dynamo.mark_dynamic(example, 0)
    traced, nested = (
        fx_passes.trace(net, (example,)),
        fx_passes.trace(lambda d: net(d["x"]), ({"x": example},)),
    )
    other = torch.rand(7, 6)
    for form in (
        traced,
        reloaded(traced),
        copy.deepcopy(traced),
        fx_passes.lower_guards(traced, target="export"),
    ):
        torch.testing.assert_close(form(other), net(other))
    torch.testing.assert_close(nested({"x": other}), net(other))
