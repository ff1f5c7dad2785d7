import copy
import operator

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx, nn

import fx_passes
import tensorlike as tl
from tensorlike.storage import assert_can_mut, assert_no_alias
from tests.fx_passes.writes import SHAPES, Writes, bits, tensors, writes, writes_of
from tests.support import saved_and_loaded


def test_functions_methods_operators_and_modules():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.activation = nn.Linear(3, 3), nn.LeakyReLU(0.3)

        def forward(self, x):
            return 1 - F.silu(torch.tanh(self.activation(self.linear(x))).clamp(min=-0.1) * 2)

    traced = fx.symbolic_trace(Model())
    code = traced.code
    names = [name for name, _ in writes_of(traced, torch.randn(5, 3))]
    assert names == ["leaky_relu", "tanh", "clamp", "mul", "silu", "sub"]
    assert traced.code == code
    reusing = fx_passes.reuse_storage(traced)
    assert reusing.linear.weight is traced.linear.weight
    assert list(reusing.meta["reuse_storage"].rewritten) == [
        "activation",
        "tanh",
        "clamp",
        "mul",
        "silu",
        "sub",
    ]


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        (torch.randn(2, 3), torch.randn(2, 3), [0]),
        (torch.randn(1, 3), torch.randn(1, 3), [0]),
        (torch.randn(2, 3), torch.randn(3), [0]),
        (torch.randn(1, 3), torch.randn(2, 3), [1]),
        (torch.randn(2, 3), torch.randn(2, 3).double(), [1]),
        (torch.randn(2, 3), torch.randn(()).double(), [0]),
        (torch.randn(3, 2).t(), torch.randn(2, 3), [0]),
        (torch.randn(3, 2).t(), torch.randn(2, 3).double(), []),
        (torch.randn(2, 1), torch.randn(1, 3), []),
        (torch.ones(3).long(), torch.ones(3).long(), []),
        (torch.randn(0, 3), torch.randn(0, 3), []),
    ],
)
def test_left_then_right_as_each_call_allows(x, y, expected):
    assert writes(lambda x, y: torch.neg(x) / torch.neg(y), x, y) == [("div", side) for side in expected]


def test_the_right_operand_when_the_left_is_alive():
    assert writes(lambda x: torch.sub(x, torch.exp(x), alpha=3), torch.randn(4)) == [("sub", 1)]


def test_a_guard_says_that_an_input_is_a_tensor_and_does_not_keep_a_value_alive():
    def model(x):
        return tl.assert_finite(x.exp()).neg()

    assert writes(model, torch.randn(3)) == []
    assert writes(lambda x: model(tl.assert_shape(x, "n")), torch.randn(3)) == [("neg", 0)]


def test_a_whole_view_is_reused_and_a_slice_is_not():
    assert writes(lambda x: torch.exp(x).view(x.size(0), 1, -1).relu(), torch.randn(2, 3)) == [("relu", 0)]
    assert writes(lambda x: torch.exp(x)[:1].relu(), torch.randn(2, 3)) == []


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, x):
        y = self.linear(x if x.dim() == 2 else x[None])
        y += 1
        if self.training:
            self.mean = centre = y.mean(0)
            return y - centre.neg()
        return y.tanh() - self.mean


@torch.no_grad()
def test_a_graph_from_trace_keeps_both_modes_and_what_it_stores():
    model, x = Normalised(), torch.randn(3, 2)
    traced = fx_passes.trace(copy.deepcopy(model), (x,))
    reusing = fx_passes.reuse_storage(traced)
    for mode in (True, False):
        assert bits(reusing.train(mode)(x)) == bits(model.train(mode)(x))
        assert bits(reusing.mean) == bits(model.mean)
    assert writes_of(traced.eval(), x) == [("tanh", 0), ("sub", 0)]


def test_a_result_of_inference_mode_is_not_overwritten_outside_it():
    def model(x):
        with torch.inference_mode():
            y = x.exp()
        return y.neg()

    x = torch.randn(2)
    assert writes_of(fx_passes.trace(model, (x,)), x) == []


def test_storage_guards_give_the_same_verdict():
    def model(x):
        y = assert_can_mut(torch.exp(x).view(-1).neg())
        assert_no_alias(y, z := y.neg())
        return z

    assert writes(model, torch.randn(2, 2)) == [("neg", 0)]


def test_gradients_are_refused_before_anything_runs():
    model = nn.Sequential(nn.BatchNorm1d(2, affine=False), nn.ReLU(), nn.Linear(2, 2))
    reusing, x = fx_passes.reuse_storage(fx.symbolic_trace(model)), torch.randn(3, 2)
    reusing = fx_passes.strip_guards(reusing)
    with tl.set_level("off"), pytest.raises(tl.GuardError, match=r"2\.weight needs gradients.*no_grad"):
        reusing(x)
    assert model[0].num_batches_tracked == 0
    with torch.inference_mode():
        assert torch.equal(reusing(x), model(x))
    model.requires_grad_(False)
    reusing(x)
    with pytest.raises(tl.GuardError, match="input needs gradients"):
        reusing(x.requires_grad_())


@pytest.mark.parametrize(
    "again", [copy.deepcopy, saved_and_loaded, fx.symbolic_trace, fx_passes.reuse_storage]
)
def test_the_result_survives(again):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.GELU("tanh"), nn.Linear(2, 2)), torch.randn(3, 2)
    reusing = again(fx_passes.reuse_storage(fx.symbolic_trace(model)))
    reusing.graph.eliminate_dead_code()
    reusing.recompile()
    with torch.no_grad():
        assert torch.equal(reusing(x), model(x))
        with Writes() as mode:
            reusing(x)
    assert mode.seen == [("gelu", 0)]
    with pytest.raises(tl.GuardError, match="needs gradients"):
        reusing(x)


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: torch.vmap(m)(x),
        lambda m, x: torch.compile(m, fullgraph=True, backend="aot_eager")(x),
        lambda m, x: torch.export.export(m, (x,)).module()(x),
        lambda m, x: torch.autocast("cpu")(m)(x),
        lambda m, x: m(x.as_subclass(type("Mine", (torch.Tensor,), {}))),
        lambda m, x: fx_passes.trace(m, (x,))(x[:2]),
    ],
    ids=["vmap", "compile", "export", "autocast", "subclass", "trace"],
)
@torch.no_grad()
def test_other_ways_to_run_it(run):
    traced, x = fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2), nn.Tanh())), torch.randn(3, 2)
    assert bits(run(fx_passes.reuse_storage(traced), x)) == bits(run(traced, x))


STEPS = [
    *(
        lambda a, b, f=f: f(a, b)
        for f in (operator.add, operator.sub, operator.mul, operator.truediv, torch.maximum)
    ),
    *(lambda a, b, f=f: f(a) for f in (torch.sigmoid, F.relu, operator.neg, abs, torch.tanh, torch.clone)),
    lambda a, b: a.add(b, alpha=2),
    lambda a, b: torch.where(a > b, a, b),
    lambda a, b: 2 - a,
    lambda a, b: 1.5 / a,
    lambda a, b: a * 0.3,
    lambda a, b: a.double(),
    lambda a, b: a.float(),
    lambda a, b: a.type_as(b),
    lambda a, b: a.contiguous(),
    lambda a, b: a.transpose(0, -1).sin().transpose(0, -1),
    lambda a, b: a.transpose(0, -1),
    lambda a, b: a.reshape(-1).reshape(a.shape),
    lambda a, b: a.unsqueeze(0),
    lambda a, b: a.squeeze(),
    lambda a, b: a[None][..., :1],
    lambda a, b: a.sum(-1, keepdim=True).expand_as(a),
    lambda a, b: torch.broadcast_tensors(a, b)[1],
    lambda a, b: (a[None, None].float() @ a[None, None].float().mT).sum(),
    lambda a, b: (a + 1).mul_(2),
    lambda a, b: tl.assert_dtype(a, "real"),
    lambda a, b: tl.assert_broadcastable(a, b) or a,
    lambda a, b: tl.check(b.sum() != 3, "the sum of {}", b) or a,
]


@pytest.mark.filterwarnings("ignore:tracing pins")
@pytest.mark.parametrize(("by_example", "count"), [(False, 100), (True, 30)], ids=["stock", "ours"])
def test_generated_graphs_keep_their_bits_their_errors_and_their_inputs(by_example, count):
    reused = []

    @given(
        st.lists(
            st.tuples(st.sampled_from(STEPS), st.integers(1, 3), st.integers(1, 4)), min_size=3, max_size=12
        ),
        st.lists(st.integers(1, 6), max_size=2),
        st.lists(
            SHAPES.flatmap(lambda shape: st.tuples(tensors(shape), tensors(shape))), min_size=2, max_size=2
        ),
    )
    @settings(max_examples=count)
    def run(steps, kept, calls):
        def model(x, y):
            values = [tl.assert_is_tensor_like(x), y]
            for step, i, j in steps:
                values.append(step(values[-min(i, len(values))], values[-min(j, len(values))]))
            return [values[-min(k, len(values))] for k in (1, *kept)]

        traced = fx.symbolic_trace(model)
        if by_example:
            try:
                traced(*calls[0])
            except (RuntimeError, tl.GuardError):
                return
            traced = fx_passes.trace(model, calls[0])
        for inputs in calls:
            try:
                traced(*inputs)
            except (RuntimeError, tl.GuardError) as error:
                with pytest.raises(type(error)):
                    fx_passes.reuse_storage(traced)(*inputs)
            else:
                reused.append(bool(writes_of(traced, *inputs)))

    run()
    assert sum(reused) > len(reused) / 4


@torch.no_grad()
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("again", [copy.copy, saved_and_loaded, fx.symbolic_trace])
def test_a_batch_norm_overwrites_a_large_operand_in_eval_mode(layout, again):
    model = nn.Sequential(nn.Conv2d(2, 9, 1), nn.BatchNorm2d(9)).to(memory_format=layout)
    x, twin = torch.randn(2, 2, 45, 47).to(memory_format=layout), copy.deepcopy(model)
    reusing = again(fx_passes.reuse_storage(fx.symbolic_trace(model)))
    for is_training in (True, False):
        with Writes() as written:
            result = reusing.train(is_training)(x)
        assert bits(result) == bits(twin.train(is_training)(x))
        assert (("native_batch_norm", None) in written.seen) != is_training


@torch.no_grad()
def test_only_a_large_operand_is_worth_overwriting():
    reusing = fx_passes.reuse_storage(fx.symbolic_trace(lambda x: 1 - torch.exp(x).neg()))
    assert [reusing(torch.ones(size))._version for size in (8, 2**15)] == [0, 2]


@torch.no_grad()
def test_small_operands_cost_no_call_of_ours_and_a_large_result_of_theirs_is_overwritten(monkeypatch):
    def model(x, y):
        return ((1 - torch.exp(x)).clamp(max=torch.inf) * y).neg()

    reusing, column = fx_passes.reuse_storage(fx.symbolic_trace(model)), torch.ones(200, 1)
    assert reusing(column, column.t())._version == 1
    monkeypatch.delitem(type(reusing).forward.__globals__, "fx_passes__in_place_in_place")
    assert bits(reusing(column, column)) == bits(model(column, column))
