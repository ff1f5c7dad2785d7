import copy
import pickle
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import fx, nn
from torch.autograd import forward_ad

import fx_passes
import tensorlike as tl
from tensorlike.storage import assert_can_mut, assert_no_alias, can_mut, shares_storage
from tests.support import saved_and_loaded


def test_a_tensor_of_ones_own_can_be_overwritten():
    for x in (torch.ones(2, 3), torch.ones(()), torch.ones(0), torch.ones(2, 3).t().clone()):
        assert can_mut(x)
        assert assert_can_mut(x) is x


def as_grad(x):
    parameter = nn.Parameter(torch.ones(4))
    parameter.grad = x
    return parameter


@pytest.mark.parametrize(
    "hold",
    [
        lambda x: x[1:],
        lambda x: x.view(2, 2),
        lambda x: x.detach(),
        lambda x: x.data,
        lambda x: nn.Parameter(x),
        lambda x: torch.empty(0).set_(x),
        lambda x: x * torch.ones(4, requires_grad=True),
        lambda x: torch.utils.dlpack.to_dlpack(x),
        lambda x: torch.from_dlpack(x),
        lambda x: torch.sparse_coo_tensor(torch.arange(4)[None], x, check_invariants=False),
        as_grad,
    ],
)
def test_not_while_something_else_holds_it(hold):
    x = torch.ones(4)
    holder = hold(x)
    assert not can_mut(x)
    del holder
    assert can_mut(x)


def made_in_inference_mode():
    with torch.inference_mode():
        return torch.ones(2)


def seen_by_numpy():
    x = torch.ones(2)
    x.numpy()
    return x


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: torch.ones(4)[1:], "its base"),
        (lambda: torch.ones(1).expand(3).detach(), "several of its elements"),
        (lambda: torch.ones(5).unfold(0, 3, 1).detach(), "several of its elements"),
        (lambda: torch.from_numpy(np.ones(2)), "NumPy"),
        (lambda: torch.frombuffer(bytearray(8), dtype=torch.float32), "buffer"),
        (seen_by_numpy, "NumPy"),
        (lambda: torch.ones(2).share_memory_(), "shared memory"),
        (lambda: nn.Parameter(torch.ones(2)), "autograd"),
        (lambda: torch.ones(2, requires_grad=True).exp(), "autograd"),
        (made_in_inference_mode, "inference"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged), "nested"),
        (lambda: torch.ones(2).as_subclass(type("Mine", (torch.Tensor,), {})), "subclass"),
    ],
)
def test_the_guard_says_why_not(make, reason):
    x = make()
    assert not can_mut(x)
    with pytest.raises(tl.GuardError, match=f"x: .* cannot be overwritten: .*{reason}"):
        assert_can_mut(x)


def test_not_under_transforms():
    answers = []

    def ask(x):
        answers.append(can_mut(x * 2))
        return x.sum()

    torch.vmap(ask)(torch.ones(2, 2))
    torch.func.grad(ask)(torch.ones(2))
    torch.func.functionalize(ask)(torch.ones(2))
    with forward_ad.dual_level():
        ask(forward_ad.make_dual(torch.ones(2), torch.ones(2)))
    torch.compile(ask, fullgraph=True, backend="eager")(torch.ones(2))
    fx.symbolic_trace(ask)
    assert answers == [False] * 6


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 7)), max_size=3))
def test_never_when_elements_overlap(axes):
    sizes, strides = [size for size, _ in axes], [stride for _, stride in axes]
    x = torch.arange(64).as_strided(sizes, strides).detach()
    assert not can_mut(x) or len(set(np.ravel(x.tolist()))) == x.numel()


def test_shares_storage():
    x, array = torch.ones(4), np.ones(6)
    sparse = torch.sparse_coo_tensor(torch.arange(4)[None], x, check_invariants=False)
    meta = torch.ones(4, device="meta")
    jagged = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 1, 4]))
    for a, b in [
        (x, x),
        (x[:2], x[2:]),
        (x, x.view(torch.int32)),
        (x, x.numpy()),
        (torch.from_numpy(array), torch.from_numpy(array[3:])),
        (array[::-1][:3], torch.from_numpy(array[:4])),
        (x, sparse),
        (x, jagged),
        (meta, meta[1:]),
    ]:
        assert shares_storage(a, b)
        assert shares_storage(b, a)
    for a, b in [
        (x, x.clone()),
        (torch.ones(0), torch.ones(0)),
        (array[::-1][:3], torch.from_numpy(array[:3])),
        (sparse, sparse.clone()),
        (meta, meta.clone()),
        (array[0], array),
    ]:
        assert not shares_storage(a, b)
    torch.vmap(lambda row: tl.check(shares_storage(row, x) and not shares_storage(row + 1, x)) or row)(x)


def test_misuse():
    with pytest.raises(tl.SpecError, match="takes a tensor"):
        can_mut(np.ones(1))
    with pytest.raises(tl.SpecError, match="got list"):
        shares_storage(torch.ones(1), [1.0])
    with pytest.raises(tl.SpecError, match="use assert_no_alias"):
        fx.symbolic_trace(lambda a, b: shares_storage(a, b))
    with pytest.raises(tl.SpecError, match="cannot look inside object"):
        assert_no_alias(object(), torch.ones(1))


def network():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))


def test_a_target_network_that_shares_memory():
    online = network()
    target = copy.deepcopy(online)
    assert_no_alias(online, target)
    target[2].weight.data = online[2].weight.data
    with pytest.raises(
        tl.GuardError, match=r"^online\.2\.weight shares storage with target\.2\.weight\n  guard at"
    ):
        assert_no_alias(online, target)
    target[1].running_var = online[1].running_var
    with pytest.raises(
        tl.GuardError, match=r"online\.1\.running_var is the same object as target\.1\.running_var"
    ):
        assert_no_alias(online, target)


def test_a_replay_buffer_that_holds_a_view_of_the_observation():
    observation = np.zeros(4, np.float32)
    replay = [{"state": torch.tensor(observation), "done": False}, {"state": torch.as_tensor(observation)}]
    assert_no_alias(replay[:1], observation)
    with pytest.raises(tl.GuardError, match=r"replay\.1\.state shares storage with observation"):
        assert_no_alias(replay, observation)


def test_sharing_within_one_side_is_allowed_and_lazy_or_meta_modules_are_compared():
    x = torch.ones(2)
    assert_no_alias([x, x], [x.clone()])
    for make in (lambda: nn.LazyLinear(2), lambda: nn.Linear(2, 2, device="meta")):
        layer = make()
        assert_no_alias(layer, make())
        with pytest.raises(tl.GuardError):
            assert_no_alias(layer, [layer])


@given(*[st.lists(st.tuples(st.integers(0, 12), st.integers(0, 4)), max_size=5)] * 2)
def test_the_sweep_agrees_with_comparing_every_pair(left, right):
    memory = np.zeros(16)
    a, b = ([memory[start : start + length] for start, length in side] for side in (left, right))
    pairs = [
        f"a.{i} shares storage with b.{j}"
        for i, x in enumerate(a)
        for j, y in enumerate(b)
        if np.shares_memory(x, y)
    ]
    if pairs:
        with pytest.raises(tl.GuardError) as caught:
            assert_no_alias(a, b)
        assert str(caught.value).splitlines()[0] in pairs
    else:
        assert_no_alias(a, b)


def test_the_options_of_every_guard():
    x = torch.ones(2)
    for guard in (
        lambda v, **options: assert_can_mut(v, **options),
        lambda v, **options: assert_no_alias(v, x, **options),
    ):
        guard(None, optional=True)
        with pytest.raises(tl.GuardError, match="got None"):
            guard(None)
        with pytest.raises(KeyError, match="my words"):
            guard(x[:1], message="my words", error=KeyError)
        with tl.set_level("off"):
            guard(x[:1])
        with tl.set_level("metadata"), pytest.raises(tl.GuardError):
            guard(x[:1])


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.online, self.target = network().eval(), network().eval()

    def forward(self, x, y):
        assert_no_alias(self.online, self.target)
        assert_no_alias({"state": x}, [y])
        return self.online(assert_can_mut(x)) - self.target(y)


@pytest.mark.parametrize("reload", [lambda m: m, copy.deepcopy, saved_and_loaded, fx.symbolic_trace])
@pytest.mark.parametrize(
    "trace",
    [fx.symbolic_trace, lambda m: fx_passes.trace(m, (torch.ones(3, 2), torch.ones(3, 2)))],
    ids=["stock", "ours"],
)
def test_the_guards_stay_in_the_graph(trace, reload):
    with tl.set_level("off"):
        traced = trace(Agent())
    traced.graph.eliminate_dead_code()
    traced.recompile()
    traced = reload(traced)
    assert [guard.kind for guard in fx_passes.list_guards(traced)].count("storage") == 3
    x = torch.ones(3, 2)
    traced(x, x.clone())
    with pytest.raises(
        tl.GuardError, match=r"state is the same object as .*\n.*test_storage.py:\d+ in .*forward"
    ):
        traced(x, x)
    with pytest.raises(tl.GuardError, match="cannot be overwritten"):
        traced(x[:], x.clone())
    traced.get_submodule("target.0").bias.data = traced.get_submodule("online.2").bias.data
    with pytest.raises(
        tl.GuardError, match=r"self\.online\.2\.bias shares storage with self\.target\.0\.bias"
    ):
        traced(torch.ones(3, 2), torch.ones(3, 2))
    fx_passes.strip_guards(traced)(x, x)


def test_a_traced_argument_may_be_a_tree():
    traced = pickle.loads(pickle.dumps(fx.symbolic_trace(lambda batch, x: assert_no_alias(batch, x))))
    x = torch.ones(2)
    traced({"state": x.clone()}, x)
    with pytest.raises(tl.GuardError, match=r"batch\.state shares storage with x"):
        traced({"state": x[1:]}, x)


def test_a_graph_frees_a_view_sooner_than_python_does():
    def model(x):
        y = x + 1
        row = y[0]
        return row.sum() + assert_can_mut(y)

    with pytest.raises(tl.GuardError):
        model(torch.ones(2))
    assert fx.symbolic_trace(model)(torch.ones(2)).tolist() == [4, 4]
    with tl.set_level("off"):  # `trace` also runs the model eagerly
        traced = fx_passes.trace(model, (torch.ones(2),))
    assert traced(torch.ones(2)).tolist() == [4, 4]


class Sum(nn.Module):
    def forward(self, a, b):
        assert_no_alias(a, b)
        return assert_can_mut(a + b) * 2


def test_compile_runs_them_outside_its_graph_and_export_refuses():
    x = torch.ones(2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled = torch.compile(Sum(), backend="aot_eager")
        assert compiled(x, x.clone()).tolist() == [4, 4]
        with pytest.raises(tl.GuardError, match="shares storage"):
            compiled(x, x[:])
    with pytest.raises(tl.SpecError, match="cannot keep assert_no_alias"):
        torch.export.export(Sum(), (x, x.clone()), strict=False)
    with tl.set_level("off"):
        torch.export.export(Sum(), (x, x.clone()), strict=False)
