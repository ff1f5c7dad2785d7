"""Policies that use `torch.distributions`: their guards, and each way of deploying them."""

import io
import pickle

import pytest
import torch
from torch import distributions as dist
from torch import nn
from torch.testing import assert_close

import tensorlike as tl
from fx_passes import list_guards, lower_guards, trace
from tests.fx_passes.lowering.forms import quiet_torchscript


@pytest.fixture(autouse=True)
def _validating(monkeypatch):
    monkeypatch.setattr(dist.Distribution, "_validate_args", True)  # torch.compile turns it off


def squashed(h):
    steps = [dist.TanhTransform(cache_size=1), dist.AffineTransform(h[0, :2], 2.0, cache_size=1)]
    return dist.Independent(dist.TransformedDistribution(dist.Normal(h[:, :2], h[:, 2:].exp()), steps), 1)


HEADS = {
    "Categorical": lambda h: dist.Categorical(logits=h),
    "Normal": lambda h: dist.Normal(h, torch.ones_like(h)),
    "squashed": squashed,
    "Bernoulli": lambda h: dist.Bernoulli(logits=h),
    "Beta": lambda h: dist.Beta(h[:, :2].exp() + 1, h[:, 2:].exp() + 1),
    "MultivariateNormal": lambda h: dist.MultivariateNormal(h[:, :2], scale_tril=h[:, 2:].exp().diag_embed()),
    "OneHotCategorical": lambda h: dist.OneHotCategorical(h.softmax(-1)),
}


class Policy(nn.Module):
    def __init__(self, *heads):
        super().__init__()
        self.body, self.heads = nn.Linear(3, 4), heads

    def forward(self, obs):
        policies = [head(self.body(obs)) for head in self.heads]
        actions = [policy.sample() for policy in policies]
        return actions, [policy.log_prob(action) for policy, action in zip(policies, actions, strict=True)]


def drawn(policy, obs, weight=None):
    torch.manual_seed(1)
    actions, log_probs = policy(obs)
    assert not any(action.requires_grad for action in actions)
    gradient = weight is not None and torch.autograd.grad(sum(each.sum() for each in log_probs), weight)
    return actions, log_probs, gradient


@quiet_torchscript
@pytest.mark.filterwarnings("error:torch's assertions")
def test_every_head_scripts_exports_and_compiles_whole():
    policy, example = Policy(*HEADS.values()).eval(), torch.rand(4, 3)
    traced, weight = trace(policy, (example,)), policy.body.weight
    stream = io.BytesIO()
    program = torch.export.export(
        lower_guards(traced, "export"), (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
    )
    torch.export.save(program, stream)
    forms = [
        (traced, weight),
        (torch.jit.script(lower_guards(traced, "script")), weight),
        (torch.export.load(stream).module(), None),
    ]
    for form, wanted in forms:
        for obs in (torch.rand(1, 3), torch.rand(6, 3)):
            assert_close(drawn(form, obs, wanted), drawn(policy, obs, wanted))
        with pytest.raises(Exception, match="NaN in `logits`"):
            form(example * torch.nan)
    compiled = torch.compile(traced, backend="eager", fullgraph=True)
    assert_close(drawn(compiled, example, weight), drawn(policy, example, weight))
    with pytest.raises(ValueError, match="NaN in `logits`"):
        compiled(example * torch.nan)


@pytest.mark.parametrize("name", HEADS)
def test_a_diverged_policy_raises_as_eager_does_at_every_level(name):
    policy, obs = Policy(HEADS[name]), torch.rand(4, 3)
    traced = trace(policy, (obs,))
    assert "_is_all_true" not in traced.code
    policy.body.weight.data.fill_(torch.nan)
    with pytest.raises(ValueError, match=r"Expected parameter \w+") as eager:
        policy(obs)
    words = " ".join(str(eager.value).split()[:3])
    with (
        tl.set_level("off"),
        pytest.raises(ValueError, match=f"(?s){words} .*invalid values: NaN.*{__name__[-18:]}"),
    ):
        traced(obs)


def taken(logits, action):
    return dist.Categorical(logits=logits).log_prob(action)


def test_a_message_gives_the_bounds_of_this_call_and_the_elements():
    traced = pickle.loads(pickle.dumps(trace(taken, (torch.rand(2, 3), torch.tensor([0, 2])))))
    words = r"(?s)Categorical.value: .*IntegerInterval\(lower_bound=0, upper_bound=4\).*first at \[1\]"
    with pytest.raises(tl.GuardError, match=words) as caught:
        traced(torch.rand(2, 5), torch.tensor([4, 5]))
    assert isinstance(caught.value, ValueError)
    with pytest.raises(ValueError, match=r"fits batch_shape \(2,\) and event_shape \(\), got \(3,\)"):
        traced(torch.rand(2, 5), torch.tensor([0, 1, 2]))


def squashed_mean(mean):
    return dist.Normal(mean, torch.ones_like(mean)).log_prob(mean.tanh())


def own_sample(logits):
    policy = dist.Categorical(logits=logits)
    return policy.log_prob(policy.sample())


@pytest.mark.parametrize(
    ("function", "kept"),
    [(squashed_mean, ["Normal.loc", "Normal.value"]), (own_sample, ["Categorical.logits"])],
)
def test_what_always_holds_is_not_checked(function, kept):
    traced = trace(function, (torch.rand(4, 3),))
    assert [guard.description.partition(":")[0] for guard in list_guards(traced)[1:]] == kept
    for shape in [(3,), (1, 2), (2, 5, 4)]:
        assert traced(torch.rand(shape)).shape == function(torch.rand(shape)).shape


def overwritten_scale(x):
    scale = torch.ones_like(x)
    scale[0] = x[0]
    return dist.Normal(x, scale).mean


def shifted_sample(x):
    policy = dist.Categorical(logits=x)
    return policy.log_prob(policy.sample().add_((x[0] < 0) * 9))


@pytest.mark.parametrize("function", [overwritten_scale, shifted_sample])
def test_a_write_brings_the_check_back(function):
    with pytest.raises(ValueError, match="invalid values"):
        trace(function, (torch.ones(2),))(-torch.ones(2))


def test_a_scalar_is_no_categorical():
    with pytest.raises(IndexError):
        trace(lambda x: dist.Categorical(logits=x).probs, (torch.ones(2),))(torch.tensor(1.0))


def test_a_lazy_property_keeps_its_gradient_when_first_read_without_gradients():
    def entropy(logits):
        policy = dist.Categorical(logits=logits)
        with torch.no_grad():
            policy.sample()
        return policy.entropy().sum()

    logits = torch.rand(2, 3, requires_grad=True)
    traced = trace(entropy, (torch.rand(2, 3),))
    assert_close(torch.autograd.grad(traced(logits), logits), torch.autograd.grad(entropy(logits), logits))


def test_validation_that_is_turned_off_leaves_no_guard():
    traced = trace(lambda x: dist.Normal(x, x, validate_args=False).log_prob(x), (torch.ones(2),))
    assert traced(-torch.ones(2)).isnan().all()


def test_shapes_broadcast_whichever_size_is_1():
    traced = trace(
        lambda x, y: x.new_ones(torch.broadcast_shapes(x.shape, (1,), y.shape)),
        (torch.ones(2, 3), torch.ones(3)),
    )
    for x, y in [((1, 1), (4,)), ((5, 4), (1,)), ((1, 0), (0,))]:
        assert traced(torch.ones(x), torch.ones(y)).shape == torch.broadcast_shapes(x, y)
    with pytest.raises(tl.GuardError):
        traced(torch.ones(2, 3), torch.ones(2))


ANY_RANK = {
    "Independent": lambda h: dist.Independent(dist.Normal(h, h.exp()), 1),
    "tanh": lambda h: dist.TransformedDistribution(
        dist.Independent(dist.Normal(h / 9, h.sigmoid()), 1),
        [dist.TanhTransform(), dist.AffineTransform(1, 2)],
    ),
    "Beta": lambda h: dist.Beta(h.exp() + 1, h.sigmoid() + 1),
    "OneHotCategorical": lambda h: dist.OneHotCategorical(logits=h),
}


@pytest.mark.parametrize("name", ANY_RANK)
def test_a_distribution_that_holds_another_assumes_nothing_of_its_own_samples_shape(name):
    policy = Policy(ANY_RANK[name])
    traced = trace(policy, (torch.rand(4, 3),))
    assert "batch_shape" not in traced.code
    for obs in (torch.rand(3), torch.rand(1, 3), torch.rand(2, 5, 3)):
        assert_close(drawn(traced, obs), drawn(policy, obs))


def test_a_multivariate_normal_samples_at_any_rank():
    def sample(mean):
        return [dist.MultivariateNormal(mean, torch.eye(3) * 2).sample()], []

    traced = trace(sample, (torch.rand(4, 3),))
    for mean in (torch.rand(3), torch.rand(2, 1, 3)):
        assert_close(drawn(traced, mean), drawn(sample, mean))


def test_independent_still_rejects_too_few_axes_and_a_value_that_does_not_fit():
    def log_prob(mean, value):
        return dist.TransformedDistribution(ANY_RANK["Independent"](mean), dist.ExpTransform()).log_prob(
            value
        )

    traced = trace(log_prob, (torch.rand(2, 3), torch.rand(2, 3)))
    with pytest.raises(ValueError, match="fits batch_shape"):
        traced(torch.rand(2, 3), torch.rand(2, 1))
    with pytest.raises(IndexError):
        traced(torch.rand(()), torch.rand(()))
