import concurrent.futures
import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.distributions import Categorical, Normal
from torch.utils.checkpoint import checkpoint

import tensorlike as tl
from fx_passes import find_nonfinite, trace

INF = math.inf


def x():
    return tensor([[0.0, 2.0, 3.0], [-1.0, 1.0, 4.0]], requires_grad=True)


def masked(x):
    return x.masked_fill(x > 2, -INF)


def overwritten(x):
    y = x.detach().log()
    y[:, 0] = 0
    y.t()[1].sub_(5).sqrt_()
    return y


def stored(x):
    table = x * 1
    table[0].sqrt_()
    return table


class Faulty(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: gradient / 0)


@pytest.mark.parametrize(
    ("model", "operation", "in_backward", "reaches"),
    [
        (lambda x: (x.log() + 1).tanh().sum(), "log", False, "the result"),
        (lambda x: (masked(x) + (x - 1).sqrt()).softmax(-1), "sqrt", False, "the result"),
        (lambda x: (x.detach().log() + (3.5 - x).sqrt())[:, 1:], "sqrt", False, "the result"),
        (lambda x: torch.cat([x.detach().log(), (x * 99).exp()])[2:].sum(), "exp", False, "the result"),
        (lambda x: {"masked": masked(x), "root": x.sqrt()}, "sqrt", False, "result['root']"),
        (lambda x: (1 / x, x.sqrt()), "reciprocal", False, "result[0]"),
        (lambda x: masked(x).sum(), "masked_fill", False, "the result"),
        (lambda x: masked(x + 3).softmax(-1), "softmax", False, "the result"),
        (lambda x: (p := masked(x).log_softmax(-1)).exp() * p, "mul", False, "the result"),
        (lambda x: x.abs().log() * 0, "log", False, "the result"),
        (lambda x: (x * 1e5).half() + 1, "to_copy", False, "the result"),
        (lambda x: x[:1].std(0), "std", False, "the result"),
        (lambda x: x * x.sqrt().sum().item(), "sqrt", False, "the result"),
        (lambda x: x.sqrt().sum().item(), "sqrt", False, "the result"),
        (lambda x: x.detach().sqrt().numpy() * 2, "sqrt", False, "the result"),
        (lambda x: x.sqrt()[1].tolist(), "sqrt", False, "result[0]"),
        (lambda x: (masked(x).tolist(), x.masked_fill(x < 9, -INF).sum() * 0)[1], "mul", False, "the result"),
        (lambda x: F.dropout(x.sqrt().repeat(9, 9)), "sqrt", False, "the result"),
        (lambda x: Normal(x.sqrt(), 1, validate_args=False), "sqrt", False, "result.loc"),
        (lambda x: torch.vmap(torch.sqrt)(x), "sqrt", False, "the result"),
        (overwritten, "sqrt", False, "the result"),
        (lambda x: x.abs().sqrt(), "sqrt", True, "the gradient of x"),
        (lambda x: (x / 4).acos().sum(), "acos", True, "the gradient of x"),
        (lambda x: torch.where(x > 0, x.sqrt(), 0)[1], "sqrt", False, "the gradient of x"),
        (lambda x: torch.where(x > 0, x.abs().log(), 0), "log", True, "the gradient of x"),
        (lambda x: (x**2).pow(0.25).sum().backward(), "pow", True, "the gradient of x"),
        (lambda x: checkpoint(lambda y: y.abs().sqrt(), x, use_reentrant=False),
         "sqrt", True, "the gradient of x"),
        (lambda x: checkpoint(lambda y: y.abs().sqrt(), x, use_reentrant=True),
         "sqrt", True, "the gradient of x"),
        (stored, "sqrt", True, "the gradient of x"),
        (lambda x: Faulty.apply(x), "div", True, "the gradient of x"),
    ],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:std")
def test_the_cause_is_the_first_that_gets_through(model, operation, in_backward, reaches):
    found = find_nonfinite(model, (x(),))
    assert (found.operation, found.in_backward, found.reaches) == (operation, in_backward, reaches)
    assert found.file == __file__


@pytest.mark.parametrize(
    "model",
    [
        lambda x: masked(x).softmax(-1),
        lambda x: (x + torch.full((3, 3), -INF).triu(1)[:2]).logsumexp(-1),
        lambda x: Categorical(logits=masked(x)).entropy(),
        lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=torch.eye(2).log()),
        lambda x: x.detach().log().nan_to_num(0, 0, 0) + x,
        lambda x: torch.empty(999).fill_(1) * x.sum(),
        lambda x: x.detach().abs().sqrt(),
        lambda x: x.clamp(-INF, INF).argmax(),
    ],
)
def test_what_is_absorbed_is_passed_over(model):
    assert find_nonfinite(model, (x(),)) is None


class Head(nn.Module):
    def forward(self, hidden):
        return (hidden - hidden).pow(2).sum(-1).sqrt()


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
        self.head, self.steps = Head(), 0
        self.optimizer = torch.optim.Adam(self.parameters())

    def forward(self, obs):
        self.steps += random.randint(1, 2)
        return self.head(self.body(obs.mul_(2)))

    def update(self, obs):
        self.optimizer.zero_grad()
        self(obs).sum().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def test_the_report_has_the_line_the_module_and_the_inputs():
    found = find_nonfinite(Agent(), (), {"obs": torch.rand(4, 3)})
    line = Head.forward.__code__.co_firstlineno + 1
    assert (found.line, found.module, found.inputs) == (line, "head", ("input 1: f32[4], here 0",))
    assert str(found).startswith(
        "the backward pass of sqrt made inf in 4 of 4 elements (first at [0]), which"
    )
    assert f".py:{line} in " in str(found) and ".sum(-1).sqrt()\n  in the module head" in str(found)


@pytest.mark.parametrize("method", ["__call__", "update"])
def test_it_leaves_no_mark(method):
    agent, obs, gradient = Agent(), torch.rand(4, 3), torch.ones(3)
    agent.body[0].bias.grad = gradient
    state, drawn = copy.deepcopy(agent.state_dict()), (obs.clone(), torch.get_rng_state(), random.getstate())
    with concurrent.futures.ThreadPoolExecutor(1) as idle:
        idle.submit(int).result()
        assert find_nonfinite(getattr(agent, method), (obs,)).operation == "sqrt"
    torch.testing.assert_close((agent.state_dict(), obs, torch.get_rng_state()), (state, *drawn[:2]))
    assert (agent.steps, random.getstate(), len(agent.optimizer.state)) == (0, drawn[2], 0)
    assert [each.grad for each in agent.parameters() if each.grad is not None] == [gradient]
    assert gradient.tolist() == [1, 1, 1]


LAYER = nn.Linear(2, 1)
OPTIMIZER, GENERATOR, LOSSES = torch.optim.Adam(LAYER.parameters(), eps=0), np.random.default_rng(0), []


def step_of_a_script(obs):
    LOSSES.append(LAYER(obs).sum() * GENERATOR.uniform(1, 2))
    LOSSES[-1].backward()
    OPTIMIZER.step()


def test_an_optimiser_that_spoils_a_parameter_is_named_and_globals_keep_no_mark():
    drawn = GENERATOR.bit_generator.state
    found = find_nonfinite(step_of_a_script, (torch.zeros(1, 2),))
    assert (found.operation, found.reaches) == ("addcdiv", "the parameter LAYER.weight")
    assert (len(OPTIMIZER.state), LOSSES, GENERATOR.bit_generator.state) == (0, [], drawn)
    assert LAYER.weight.isfinite().all() and "tolist" not in vars(torch.Tensor)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Faulty.apply, "div, in backward, made inf"),
        (lambda x: (x * 1e5).half(), "a cast to f16 made"),
        (lambda x: x + torch.as_tensor(np.full(3, np.nan)), "values from Python or NumPy came with NaN"),
        (lambda x: np.full(3, np.nan, np.float32), "Python or NumPy made NaN"),
    ],
)
def test_how_a_report_begins(model, words):
    assert str(find_nonfinite(model, (x(),))).startswith(words)


def test_a_traced_module_names_the_line_of_its_model():
    found = find_nonfinite(trace(Head(), (x(),)), (x(),))
    assert (found.file, found.line) == (__file__, Head.forward.__code__.co_firstlineno + 1)


def test_a_value_that_came_from_outside_is_named():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    assert str(find_nonfinite(model, (tensor([1, math.nan]),))).startswith("input came with NaN in 1 of 2")
    assert str(find_nonfinite(lambda y: y * 0, (tensor(INF),))).startswith("y came with inf")
    with torch.no_grad():
        model[1].weight[0, 1] = math.nan
    found = find_nonfinite(model, (torch.ones(3, 2),))
    assert (found.operation, found.module) == ("", "1")
    assert str(found).startswith("1.weight came with NaN in 1 of 4 elements (first at [0, 1])")


def test_both_ends_of_a_chain_are_shown():
    text = str(find_nonfinite(lambda x: masked(x + 3).softmax(-1), (x(),)))
    assert "softmax made NaN" in text and "before that, masked_fill made -inf" in text
    assert "from that, mul made NaN" in str(find_nonfinite(lambda x: x.abs().log() * 0, (x(),)))


def by_hand(y):
    if y.isnan().any():
        raise RuntimeError("diverged")


@pytest.mark.parametrize(
    "reject",
    [
        by_hand,
        tl.assert_finite,
        lambda y: Normal(y, 1, validate_args=True),
        lambda y: torch.multinomial(y, 1),
    ],
)
def test_a_value_that_gets_rejected_on_its_way_is_reported(reject):
    found = find_nonfinite(lambda x: reject(x.sqrt()), (x(),))
    assert found.operation == "sqrt" and " raises " in found.reaches


@pytest.mark.parametrize("reject", [tl.assert_finite, lambda y: Normal(y, 1, validate_args=True).mean])
def test_a_traced_module_that_rejects_a_value_is_explained_too(reject):
    def rows(x):
        roots = [row.sqrt() for row in x]
        return [reject(root) for root in roots]

    found = find_nonfinite(trace(rows, (torch.ones(2, 3),)), (x(),))
    assert (found.operation, found.line) == ("sqrt", rows.__code__.co_firstlineno + 1)
    assert "test_find_nonfinite.py" in found.reaches and " raises " in found.reaches


def test_other_errors_are_the_models_own():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        find_nonfinite(lambda x: masked(x).softmax(-1) @ x, (x(),))
    with pytest.raises(tl.SpecError, match="args must be a tuple"):
        find_nonfinite(masked, x())
    with pytest.raises(tl.SpecError, match="find_nonfinite takes"):
        find_nonfinite(Agent, (x(),))
