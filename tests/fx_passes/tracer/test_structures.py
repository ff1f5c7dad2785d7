import collections
import dataclasses
import enum
import functools
import inspect
import types
from typing import NamedTuple

import pytest
import torch
from tensordict import TensorDict, tensorclass
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

from fx_passes import trace
from tensorlike import GuardError, SpecError
from tests.fx_passes.tracer.support import Net, agrees, each, sequences


def rows(batch=4):
    return torch.randn(batch, 6)


class Pair(NamedTuple):
    left: Tensor
    right: Tensor | None = None


@dataclasses.dataclass(frozen=True, slots=True)
class Step:
    obs: Tensor
    discount: float = 0.9


@dataclasses.dataclass
class Doubled:
    value: Tensor

    def __post_init__(self):
        self.value = self.value * 2


@tensorclass
class Batch:
    obs: Tensor


class Reduction(enum.Enum):
    SUM = 1
    MEAN = 2


def everything(x, /, mask=None, *rest, scale=2.0, shape=(1, 2), **named):
    total = x * scale if mask is None else x * mask
    return sum([total, *rest, *named.values()]) * shape[1]


def test_the_signature_is_kept():
    traced = trace(everything, (rows(), None, rows()), {"extra": rows()})
    assert inspect.signature(traced.forward) == inspect.signature(everything)
    x, y, z = rows(2), rows(2), rows(2)
    torch.testing.assert_close(
        traced(x, None, y, extra=z, scale=3.5), everything(x, None, y, extra=z, scale=3.5)
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda f: f(rows(), rows()),
        lambda f: f(rows(), None, rows()),
        lambda f: f(rows(), extra=rows()),
        lambda f: f(rows(), shape=(1, 2, 3)),
    ],
)
def test_arguments_that_the_example_lacked_are_not_ignored(call):
    with pytest.raises(GuardError):
        call(trace(everything, (rows(),)))


def test_an_optional_argument_that_the_example_had():
    with pytest.raises(GuardError, match="mask: expected a tensor, got None"):
        trace(everything, (rows(), rows()))(rows())


@pytest.mark.parametrize(("given", "other"), [(True, False), ("a", "b"), (Reduction.SUM, Reduction.MEAN)])
def test_flags_are_assumed(given, other):
    def function(x, how):
        return x.sum() if how == given else x.mean()

    agrees(function, (rows(), given), (rows(2), given))
    with pytest.raises(GuardError, match="how"):
        trace(function, (rows(), given))(rows(), other)


def test_an_attribute_of_a_tensor_is_an_input_too():
    x, other = rows(), rows()
    x.scale, other.scale = 2.0, 3.0
    torch.testing.assert_close(trace(lambda x: x * getattr(x, "scale", 1), (x,))(other), other * 3)


def test_numbers_stay_inputs():
    agrees(lambda x, k, t: x.topk(k).values / t, (rows(), 2, 0.5), (rows(3), 4, 1.5))


@pytest.mark.parametrize(
    ("make", "function"),
    [
        (lambda x: {"a": x, "b": {"c": x + 1}}, lambda d: d["a"] * d["b"].get("c", 0) + d.get("z", 1)),
        (lambda x: {1: x, (2, 3): x + 1}, lambda d: torch.cat(list(d.values()))),
        (lambda x: collections.OrderedDict(a=x), lambda d: {k: -v for k, v in d.items()}),
        (lambda x: collections.defaultdict(int, a=x), lambda d: d["a"] + d["b"]),
        (lambda x: collections.UserDict(a=x), lambda d: d["a"] + 1),
        (lambda x: [x, (x + 1, [x + 2])], lambda s: s[0] + s[1][1][-1]),
        (Pair, lambda p: p._replace(right=p.left * 2)),
        (Step, lambda s: dataclasses.replace(s, obs=s.obs * s.discount)),
        (Doubled, lambda d: Doubled(d.value + 1)),
        (lambda x: types.SimpleNamespace(x=x, n=len(x)), lambda s: s.x / s.n),
        (lambda x: [x], lambda s: s.append(s[0] * 2)),
        (lambda x: {"a": x, "b": x + 1}, lambda d: d.update(c=d.pop("a") * 2)),
        (Doubled, lambda d: setattr(d, "value", d.value + 1)),
        (lambda x: TensorDict(a=x, batch_size=[len(x)]), lambda td: td.set(("next", "a"), td["a"] + 1)),
        (lambda x: TensorDict(a=x, batch_size=[len(x)]), lambda td: td[0].apply(torch.sin)),
        (lambda x: TensorDict(a=x, batch_size=[len(x)]), lambda td: td.unsqueeze(1).clone()),
        (lambda x: TensorDict(a=x, batch_size=[len(x)]), lambda td: torch.cat([td, td])),
        (lambda x: TensorDict(a=x, batch_size=[len(x)]), lambda td: td["a"] / len(td)),
        (lambda x: TensorDict(a=x, batch_size=[len(x)]).lock_(), lambda td: td.select("a")),
        (lambda x: Batch(x, batch_size=[len(x)]), lambda b: b.obs * 2),
        (lambda x: torch.distributions.Normal(x, 1.0), lambda d: d.log_prob(d.mean + 1)),
    ],
)
def test_structured_inputs(make, function):
    agrees(function, (make(rows()),), (make(rows(7)),))


@pytest.mark.parametrize(
    "other", [{"b": rows(), "a": rows()}, {"a": rows()}, dict.fromkeys("abc", rows()), [rows(), rows()]]
)
def test_another_layout_is_rejected(other):
    traced = trace(lambda d: torch.cat(list(d.values())), ({"a": rows(), "b": rows()},))
    with pytest.raises(GuardError):
        traced(other)


@each(
    lambda x: None,
    lambda x: [x, {"a": (x + 1, None, "text", 2)}],
    lambda x: Pair(x + 1),
    lambda x: Step(x + 1, len(x) / 2),
    lambda x: x.max(1),
    lambda x: collections.deque([x, x + 1], 3),
    lambda x: collections.OrderedDict(b=x + 1, a=x),
    lambda x: types.SimpleNamespace(value=x + 1, how=Reduction.SUM),
    lambda x: TensorDict(a=x + 1, batch_size=x.shape[:2]),
    lambda x: torch.distributions.Categorical(logits=x),
    lambda x: nn.utils.rnn.pack_padded_sequence(x, torch.full((len(x),), 2), batch_first=True),
)
def test_structured_outputs(function):
    agrees(function, *sequences())


def test_outputs_are_ordinary_and_fresh():
    traced = trace(lambda x: {"parts": [x], "ones": torch.tensor([1.0])}, (rows(),))
    first = traced(rows())
    first["parts"].append(None)
    first["ones"] += 1
    assert type(first) is dict and len(traced(rows())["parts"]) == 1 and traced(rows())["ones"] == 1


def test_tensordict_modules():
    model = TensorDictSequential(
        TensorDictModule(nn.Linear(6, 3), ["obs"], ["hidden"]),
        TensorDictModule(nn.Tanh(), ["hidden"], ["action"]),
    )
    agrees(model, *[(TensorDict(obs=rows(batch), batch_size=[batch]),) for batch in (4, 7)])


def test_a_tensordict_is_accepted_wherever_it_comes_from():
    batch = TensorDict(a=rows(), batch_size=[4])
    agrees(
        lambda td: td["a"] * 2, (batch,), (batch[1:],), (batch.to(torch.float64),), (torch.cat([batch] * 2),)
    )


class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = TensorDict.from_modules(
            nn.Sequential(nn.Linear(6, 2)), nn.Sequential(nn.Linear(6, 2)), as_module=True
        )
        vars(self)["shell"] = nn.Sequential(nn.Linear(6, 2, device="meta"))

    def member(self, weights, x):
        with weights.to_module(self.shell):
            return self.shell(x)

    def forward(self, x):
        return torch.vmap(self.member, (0, None))(self.weights, x)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_parameters_in_a_tensordict():
    model = Ensemble()
    model(rows())  # which fills TensorDict's cache
    agrees(model, (rows(),), (rows(7),))
    assert list(trace(model, (rows(),)).state_dict()) == list(model.state_dict())


def test_a_transformers_output():
    outputs = pytest.importorskip("transformers.modeling_outputs")
    result = trace(lambda x: outputs.BaseModelOutput(x + 1), (rows(),))(torch.zeros(2))
    assert result[0] is result.last_hidden_state is result["last_hidden_state"]
    assert result.to_tuple()[0].tolist() == [1, 1] and result.attentions is None


class Agent(Net):
    def q_values(self, x, action):
        return self.fc(x).gather(1, action)


def test_a_bound_method():
    agent = Agent(None)
    examples = [(rows(batch), torch.zeros(batch, 1, dtype=torch.long)) for batch in (4, 7)]
    agrees(agent.q_values, *examples)
    assert trace(agent.q_values, examples[0]).fc is agent.fc


def test_a_function_that_uses_modules():
    layer = nn.Linear(6, 2)
    for function in (lambda x: layer(x).relu(), functools.partial(lambda net, x: net(x), layer)):
        agrees(function, (rows(),), (rows(7),))
        assert list(trace(function, (rows(),)).parameters()) == list(layer.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.Tanh(), rows()), "args must be a tuple"),
        ((nn.Tanh(), (rows(),), [1]), "kwargs must be a dict"),
        ((nn.Tanh(), (rows(), rows())), "does not fit Tanh.*too many"),
        ((nn.Tanh, (rows(),)), "takes a module"),
        ((nn.LazyLinear(2), (rows(),)), "call the lazy module once"),
    ],
)
def test_misuse(arguments, message):
    with pytest.raises(SpecError, match=message):
        trace(*arguments)


def test_an_example_that_the_model_rejects_gets_the_models_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        trace(nn.Linear(2, 2), (rows(),))
