import copy

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from fx_passes import trace
from tests.fx_passes.tracer.support import Net, agrees, each, sequences


def discards_the_result(self, x):
    y = self.fc(x)
    y.clamp_(min=0)
    F.relu(y[0], inplace=True)
    return y


def updates_a_view(self, x):
    y = self.fc(x)
    view = y[..., :2]
    view *= 3
    return y


def assigns_items(self, x):
    y = torch.zeros(len(x), 6)
    y[:, 1:] = self.fc(x)[:, 0, 1:]
    y[y > 0] += 1
    y[len(x) - 1, 0] = x.shape[1]
    return y


def changes_its_input(self, x):
    x -= 1
    x.T[0].zero_() if x.dim() == 2 else x[0].zero_()


def writes_to_out(self, x):
    y = torch.empty(0)
    torch.add(x.detach(), 1, out=y)
    return y


def fills_a_constant(self, x):
    y = torch.tensor([1.0, 2.0])
    y += x.mean()
    return y


def keeps_the_old_value(self, x):
    before = self.total
    self.total = self.total + x.detach().mean((0, 1))
    return x + before - 2 * self.total


def updates_a_buffer_in_place(self, x):
    self.total += 1
    self.total[0] = x.detach().sum()
    self.total.data.mul_(0.5)
    return x * self.total


def rebinds_the_data(self, x):
    self.total.data = self.total.data + 1
    return x * self.total


def updates_an_attribute(self, x):
    self.memory = 0.5 * self.memory + x.detach().mean()
    return x * self.memory


def updates_a_parameter(self, x):
    with torch.no_grad():
        self.fc.weight.mul_(0.9)
    return self.fc(x)


def draws_and_discards(self, x):
    torch.rand(3)
    return x + torch.randn(6) + torch.empty(6).uniform_() + F.dropout(x, 0.5)


def stops_gradients(self, x):
    with torch.no_grad():
        target = self.fc(x)
        with torch.enable_grad():
            inner = self.fc(x * 2)
    with torch.set_grad_enabled(self.training):
        return target, inner, self.fc(x) * target


@torch.no_grad()
def decorated(self, x):
    return self.fc(x)


def infers(self, x):
    with torch.inference_mode():
        y = self.fc(x)
    return y.clone() + self.fc(x)


def casts(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        low = self.fc(x)
        with torch.autocast("cpu", enabled=False):
            return low, self.fc(x)


def differentiates(self, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(self.fc(x).square().sum(), x, create_graph=True)[0]


def hooks_a_tensor(self, x):
    y = self.fc(x)
    y.register_hook(torch.neg)
    return y * 2


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.scale * gradient, None


class Both(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return torch.from_numpy(x.detach().numpy() * 2), x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, first, second):
        return first * ctx.saved_tensors[0] + second


class Unchanged(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def profiles(self, x):
    with torch.profiler.record_function("part"):
        return self.fc(x)


reverse = Reverse.apply


@each(
    discards_the_result,
    updates_a_view,
    assigns_items,
    changes_its_input,
    writes_to_out,
    fills_a_constant,
    keeps_the_old_value,
    updates_a_buffer_in_place,
    rebinds_the_data,
    updates_an_attribute,
    updates_a_parameter,
    draws_and_discards,
    stops_gradients,
    decorated,
    infers,
    casts,
    differentiates,
    hooks_a_tensor,
    profiles,
    lambda self, x: Unchanged.apply(y := self.fc(x)) * y,
    lambda self, x: torch.autograd.Variable(x) + torch.FloatTensor(6).fill_(1) + x.new(len(x), 1, 1).zero_(),
    lambda self, x: x + torch.randn(6, generator=self.generator),
    lambda self, x: Reverse.apply(self.fc(x), 0.5),
    lambda self, x: reverse(self.fc(x), len(x)) * 2,
    lambda self, x: Both.apply(self.fc(x)),
    lambda self, x: checkpoint(self.fc, x, use_reentrant=False),
    lambda self, x: (
        checkpoint(lambda y: F.dropout(y).sin(), self.fc(x), use_reentrant=True).detach() * self.fc(x)
    ),
    lambda self, x: nn.Sequential(nn.Softmax(-1), nn.Dropout(0.5))(self.fc(x)),
    lambda self, x: nn.Linear(6, 2)(x).detach(),
    lambda self, x: functional_call(self.fc, {"weight": self.fc.weight * 2}, x) + self.fc(x),
    lambda self, x: self.fc.forward(x) + F.linear(x, self.fc.weight),
    lambda self, x: copy.deepcopy(x.detach()).add_(1),
    lambda self, x: torch.vmap(self.fc)(x),
    lambda self, x: torch.vmap(torch.vmap(torch.dot), (0, None), 1)(x, x[0]),
    lambda self, x: torch.vmap(lambda w: functional_call(self.fc, {"bias": w}, x))(x[0]),
    lambda self, x: torch.func.grad(lambda y: self.fc(y).sin().sum())(x),
    lambda self, x: torch.vmap(torch.func.grad(lambda y: self.fc(y).sum()))(x),
    lambda self, x: torch.ops.aten.add.Tensor(x, 1) + torch.ops.aten.relu(x),
    lambda self, x: torch.fft.irfft(torch.fft.rfft(x) * 1j) + torch.special.erf(x) + torch.linalg.norm(x),
    lambda self, x: (
        1 - x,
        2 / x,
        2**x,
        -x % 3,
        7 // x,
        x != 0,
        ~(x > 0) ^ (x > 1),
        abs(x),
        (-2) ** x.round(),
    ),
    lambda self, x: x.masked_fill(x > 0, float("-inf")).nan_to_num(neginf=float("nan")),
)
def test_the_graph_means_what_the_model_means(function):
    agrees(Net(function, memory=torch.ones(()), generator=torch.Generator()), *sequences())


@each(
    lambda y: distributions.Normal(y, y.exp()),
    lambda y: distributions.Independent(distributions.Normal(y, 1.0), 1),
    lambda y: distributions.Categorical(logits=y),
    lambda y: distributions.OneHotCategorical(y.softmax(-1)),
    lambda y: distributions.Bernoulli(logits=y),
    lambda y: distributions.Beta(y.exp(), 2.0),
    lambda y: distributions.Dirichlet(y.exp()),
    lambda y: distributions.MultivariateNormal(y, scale_tril=y.exp().diag_embed()),
    lambda y: distributions.TransformedDistribution(
        distributions.Normal(y, 1), distributions.TanhTransform(1)
    ),
    lambda y: distributions.MixtureSameFamily(
        distributions.Categorical(logits=y), distributions.Normal(y, 1)
    ),
)
def test_distributions(function, monkeypatch):
    monkeypatch.setattr(distributions.Distribution, "_validate_args", True)  # torch.compile turns it off

    def body(self, x):
        distribution = function(self.fc(x))
        drawn = distribution.rsample((2,)) if distribution.has_rsample else distribution.sample((2,))
        return drawn, distribution.log_prob(drawn)

    agrees(Net(body), *sequences()[:2], rejects=[(torch.full((4, 5, 6), torch.nan),)])


@pytest.mark.parametrize("example", [1, 4])
def test_log_prob_takes_every_batch_that_broadcasts(example):
    def log_probs(mean, action):
        normal = distributions.Normal(mean, 1.0, validate_args=True)
        categorical = distributions.Categorical(logits=mean, validate_args=True)
        return normal.log_prob(action), categorical.log_prob(action.argmax(-1))

    traced = trace(log_probs, (torch.randn(example, 2), torch.randn(example, 2)))
    for means, actions in [(1, 1), (5, 5), (1, 5), (5, 1)]:
        inputs = torch.randn(means, 2), torch.randn(actions, 2)
        torch.testing.assert_close(traced(*inputs), log_probs(*inputs))
    with pytest.raises(AssertionError, match="holds only if"):
        traced(torch.randn(3, 2), torch.randn(5, 2))


def test_a_region_is_left_when_the_graph_raises():
    traced = trace(Net(decorated), sequences()[0])
    with pytest.raises(RuntimeError):
        traced(torch.ones(2))
    assert torch.is_grad_enabled()


def test_tracing_without_gradients_does_not_turn_them_off():
    with torch.no_grad():
        traced = trace(Net(discards_the_result), sequences()[0])
    assert traced(*sequences()[0]).requires_grad


def nested():
    return Net(lambda self, x: self.inner(x) + 1, inner=Net(lambda self, x: self.fc(x).sin()))


@pytest.mark.parametrize("path", ["", "inner", "inner.fc"])
def test_hooks_that_change_values(path):
    model = nested()
    model.get_submodule(path).register_forward_pre_hook(lambda module, args: (args[0] * 2,))
    model.get_submodule(path).register_forward_hook(lambda module, args, result: result / len(result))
    agrees(model, *sequences())


SEEN = []


@pytest.mark.parametrize("path", ["", "inner", "inner.fc"])
@pytest.mark.parametrize("is_global", [False, True])
def test_hooks_that_watch_see_each_call_and_no_trace(path, is_global):
    model, own = nested(), []
    hooks = (lambda m, args, y: own.append(y.mean().item()), lambda m, args, y: SEEN.append(y.mean().item()))
    model.get_submodule(path).register_forward_hook(hooks[is_global])
    SEEN.clear()
    traced = trace(model, sequences()[0])
    assert SEEN + own == []
    (x,) = sequences()[1]
    model(x), traced(x)
    eagerly, when_traced = SEEN + own
    assert eagerly == when_traced


@pytest.mark.parametrize("path", ["inner", "inner.fc"])
def test_backward_hooks(path):
    model = nested()
    model.get_submodule(path).register_full_backward_pre_hook(lambda module, gradients: (gradients[0] * 3,))
    agrees(model, *sequences())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("is_root", [False, True])
@each(
    lambda layer: nn.utils.weight_norm(layer),
    lambda layer: nn.utils.spectral_norm(layer),
    lambda layer: nn.utils.parametrizations.spectral_norm(layer),
    lambda layer: nn.utils.parametrizations.orthogonal(layer),
)
def test_reparametrised_layers(function, is_root):
    layer = function(nn.Linear(6, 6))
    agrees(layer if is_root else nn.Sequential(layer), *sequences()[:2])
