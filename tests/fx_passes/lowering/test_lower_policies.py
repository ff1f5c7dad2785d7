"""Loops and inputs as policies have them: experts, minibatches, caches, logs, and containers of tensors."""

import numpy
import onnxruntime
import pytest
import torch
from torch import nn, randn
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import export, lower_guards, trace
from tests.fx_passes.lowering.forms import REJECTED, quiet_torchscript, reloaded, saved_program, saved_script

pytestmark = [quiet_torchscript, pytest.mark.filterwarnings("error:.*pins")]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Tanh(), nn.Linear(2, 2)])

    def forward(self, x):
        route, out = x.argmax(-1), torch.zeros_like(x)
        for expert in route.unique():
            out[route == expert] = self.experts[expert](x[route == expert])
        return out


def minibatches(x):
    return torch.cat([piece - piece.mean() for piece in x.split(2)])


def listed(x):
    total = x.new_zeros(())
    for value in x[:, 0].tolist():
        total = total / 2 + value
    return total


def decoder(x):
    cache, outputs = x[:1] * 0, []
    for t in range(len(x)):
        cache = torch.cat([cache, x[t : t + 1]])
        outputs += [cache.mean(0)]
    return torch.stack(outputs[::-1]), cache


def positive_rows(x):
    rows = [x.sum(0)]
    for row in x:
        if row.sum() > 0:
            rows.append(row)
    return torch.stack(rows), rows[-1]


def halvings(x):
    steps = [x]
    while x.abs().sum() > 1:
        x = x / 2
        steps.append(x)
    return torch.stack(steps)


def returns_of(x):
    returns, ahead = torch.zeros_like(x), 0.0
    for t in reversed(range(len(x))):
        returns[t] = ahead = x[t] + ahead / 2
    return returns


class Logged(nn.Module):
    def __init__(self):
        super().__init__()
        self.log = []

    def forward(self, x):
        steps = []
        for row in x:
            steps.append((row * 2, row.sum()))
            self.log.append(row.max())
        doubled, sums = zip(*steps, strict=True)
        return torch.stack(doubled), torch.stack(sums)


EXAMPLE = torch.tensor([[1.0, -2], [0, 3], [2, 1]])
newer_torch = pytest.mark.skipif(torch.__version__ < "2.10", reason="its exporter cannot take this loop")
MODELS = [listed, decoder, positive_rows, returns_of, Logged()]
MODELS += [pytest.param(model, marks=newer_torch) for model in (minibatches, halvings)]


def agree_at_any_length(module, model):
    for x in (EXAMPLE[:0], EXAMPLE[:1], EXAMPLE[1:2] / 9, randn(6, 2)):
        try:
            expected = model(x)
        except (RuntimeError, ValueError):
            with pytest.raises((*REJECTED, IndexError)):
                module(x)
        else:
            assert_close(module(x), expected, equal_nan=True)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: getattr(model, "__name__", "logged"))
def test_a_script_and_a_program_serve_any_length(model, tmp_path):
    traced = trace(model, (EXAMPLE,))
    agree_at_any_length(saved_script(traced), model)
    export(traced, path := tmp_path / "model.pt2", (EXAMPLE,))
    agree_at_any_length(torch.export.load(path).module(), model)


@newer_torch
def test_the_experts_that_were_hit_in_a_script_and_in_onnxruntime(tmp_path):
    traced = trace(model := Experts(), (EXAMPLE,))
    agree_at_any_length(saved_script(traced), model)
    export(traced, path := tmp_path / "experts.onnx", (EXAMPLE,))
    session = onnxruntime.InferenceSession(path)
    agree_at_any_length(lambda x: torch.as_tensor(session.run(None, {"x": x.numpy()})[0]), model)


@pytest.mark.parametrize("target", ["fx", "script", "export"])
def test_a_loop_adds_to_the_models_list_until_it_is_saved(target):
    traced = trace(model := Logged(), (EXAMPLE,))
    lower_guards(traced, target)(x := randn(5, 2))
    reloaded(traced)(x)
    assert_close(torch.stack(model.log), x.amax(1))


def test_pieces_that_are_also_used_whole_pin_their_loop_with_a_warning():
    def both_ways(x):
        pieces = x.split(2)
        return sum(piece.sum() for piece in pieces) + torch.cat(pieces[::-1])

    with pytest.warns(UserWarning, match="pins this loop.*result of split") as caught:
        saved_program(trace(both_ways, (EXAMPLE,)), EXAMPLE)
    assert {each.filename for each in caught if "pins" in str(each.message)} == {__file__}


def test_a_guard_on_a_size_in_one_side_says_nothing_of_the_other():
    def triples(x):
        return tl.assert_shape(x, "3 2") + 1 if x.sum() > 0 else x * 2

    program = saved_program(trace(triples, (EXAMPLE,), paths="all"), EXAMPLE)
    assert_close(program(x := -torch.ones(5, 2)), triples(x))
    with pytest.raises(REJECTED, match=r"expected \[3, 2\]"):
        program(-x)


def test_torchscript_takes_a_dict_of_observations_and_an_optional_state():
    def step(obs, state=None):
        hidden, cell = (obs["image"] * 0, obs["speed"] * 0) if state is None else state
        return hidden + obs["image"], cell + obs["speed"]

    obs, state = {"image": randn(2), "speed": randn(2)}, (randn(2), randn(2))
    for first, second in [((obs,), (obs, state)), ((obs, state), (obs,))]:
        script = saved_script(trace(step, first, also=[second]))
        assert_close((script(obs), script(obs, state)), (step(obs), step(obs, state)))
    with pytest.raises(REJECTED, match="holds only if list"):
        script({"image": randn(2)})
    with pytest.raises(tl.SpecError, match="TorchScript has no type for obs"):
        lower_guards(trace(lambda obs: obs["x"] * obs["n"], ({"x": randn(2), "n": 2},)), "script")


def test_torchscript_takes_a_range_or_an_array_as_an_index():
    def taken(q, action):
        return q[range(3), action] + q[numpy.arange(3), action]

    args = EXAMPLE, torch.tensor([1, 0, 1])
    assert_close(saved_script(trace(taken, args))(*args), taken(*args))
