import copy
import io
import operator

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import fx, nn
from torch.utils._python_dispatch import TorchDispatchMode

import fx_passes
import tensorlike as tl
from fx_passes import _aliases, _calls
from fx_passes._in_place import FORMS, in_place
from tensorlike.storage import assert_can_mut, assert_no_alias, shares_storage


class Writes(TorchDispatchMode):
    """Notes each operator that writes into a tensor, and which of its operands that was."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op._schema.is_mutable:
            position = next((i for i, arg in enumerate(args) if arg is result), None)
            self.seen.append((op.overloadpacket.__name__.removesuffix("_"), position))
        return result


def bits(value):
    if isinstance(value, torch.Tensor):
        data = value.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
        return value.dtype, value.shape, value.stride(), data.view(torch.uint8).tolist()
    return [bits(part) for part in value] if isinstance(value, (list, tuple)) else value


@torch.no_grad()
def writes_of(traced, *inputs):
    """The writes that the pass adds, having checked that nothing else changes."""
    reusing = fx_passes.reuse_storage(traced)
    before = bits([inputs, list(traced.state_dict().values())])
    with Writes() as original:
        expected = bits(traced(*inputs))
    assert bits(reusing(*inputs)) == expected
    with Writes() as rewritten:
        reusing(*inputs)
    assert bits([inputs, list(traced.state_dict().values())]) == before
    for write in original.seen:
        rewritten.seen.remove(write)
    return rewritten.seen


def writes(function, *inputs):
    return writes_of(fx.symbolic_trace(function), *inputs)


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


SAME_STORAGE = [
    lambda t: t.contiguous(),
    lambda t: t.to(torch.float32),
    lambda t: t.float(),
    lambda t: t.cpu(),
    lambda t: t.reshape(2, 3),
    lambda t: t.flatten(),
    lambda t: t.type_as(t),
    lambda t: t.conj(),
    lambda t: t.conj_physical(),
    lambda t: t.dequantize(),
    lambda t: t.to_dense(),
    lambda t: t.sum_to_size(2, 3),
    lambda t: t.real,
    lambda t: t.data,
    lambda t: t.T,
    lambda t: +t,
    lambda t: t[...],
    lambda t: t.chunk(1)[0],
    lambda t: (t.chunk(1) * 2)[1],
    lambda t: (t.chunk(1) + t.split(2))[0],
    lambda t: torch.einsum("ij->ij", t),
    lambda t: torch.atleast_2d(t),
    lambda t: torch.broadcast_tensors(t, t * 0)[0],
    lambda t: torch.ops.aten._unsafe_view.default(t, [6]),
    lambda t: F.dropout(t, training=False),
    lambda t: F.hardtanh(t, -99.0, 99.0, True),
    lambda t: t.mul_(1),
    lambda t: torch.mul(t, 1, out=t),
    nn.Identity(),
    nn.Dropout().eval(),
    nn.Flatten(),
    nn.Hardtanh(-99, 99, inplace=True),
]


class Through(nn.Module):
    def __init__(self, alias):
        super().__init__()
        self.alias = alias
        self.weight = nn.Parameter(torch.randn(2, 3))

    def forward(self, x):
        first, second = torch.exp(x), torch.exp(x)
        view = self.alias(second)
        return (
            torch.neg(self.alias(x)),
            torch.neg(self.alias(self.weight)),
            torch.neg(self.alias(first)) + 0 * first.sum(),
            torch.neg(second),
            view,
        )


@pytest.mark.parametrize("alias", SAME_STORAGE)
def test_what_may_return_its_input_never_exposes_it(alias):
    x = torch.randn(2, 3)
    assert shares_storage(alias(x), x)
    assert "neg" not in dict(writes(Through(alias), x))


def test_operands_that_overlap_each_other():
    x = torch.randn(3, 3)
    assert writes(lambda x: (y := torch.exp(x)) + y.t(), x) == []
    assert writes(lambda x: (y := torch.exp(x)) - y[0], x) == []
    assert writes(lambda x: (y := torch.exp(x)) * y, x) == [("mul", 0)]


def test_inputs_that_are_containers():
    x = torch.randn(2)
    assert writes(lambda a, b: torch.neg((a + b)[0]), [x], [x]) == []
    fx_passes.reuse_storage(fx.symbolic_trace(lambda a, b: torch.neg((a | b)["x"])))({"x": x}, {})
    tensordict = pytest.importorskip("tensordict").TensorDict({"x": torch.ones(2)})
    fx_passes.reuse_storage(fx.symbolic_trace(lambda td: torch.neg(td.select("x").clone(False)["x"])))(
        tensordict
    )
    assert tensordict["x"].tolist() == [1, 1]


KEPT = []


@fx.wrap
def keep(x):
    KEPT.append(x)
    return KEPT[0]


def test_what_unknown_code_has_seen_or_returned():
    assert writes(lambda x: (torch.neg(keep(y := torch.exp(x))), torch.neg(y)), torch.randn(2)) == []
    for hooked in (0, 1):
        model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        model[hooked].register_forward_hook(lambda *_: None)
        assert writes(model, torch.randn(2)) == []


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


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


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


def arguments_for(form, dtype):
    """Operands long enough for the vectorised loop and its scalar tail."""
    x, y, z = ((torch.randn(3, 37) * 3).to(dtype) for _ in range(3))
    name = form.partition(".")[2]
    special = {
        "where": (x > 0, y, z),
        "masked_fill": (x, y > 0, 2),
        "threshold": (x, 1, 2),
        **dict.fromkeys(["lerp", "addcmul", "addcdiv"], (x, y, z)),
        **dict.fromkeys(["clamp", "clip", "clamp_min", "clamp_max"], (x, 1)),
    }
    if name in special:
        return [special[name]]
    if FORMS[form].operands == 1 or name in ("abs", "neg", "invert"):
        return [(x,)]
    return [(x, y.abs() + 1), (x, y[0].abs() + 1), (x, 3), (x, 0.3), (3, x.abs() + 1), (0.3, x)]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_bits(form):
    space, name = form.split(".")
    reused = 0
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.int32):
        for args in arguments_for(form, dtype):
            try:
                expected = getattr(_calls.NAMESPACES[space], name)(*args)
            except (RuntimeError, TypeError):
                continue
            assert not any(shares_storage(expected, arg) for arg in args if isinstance(arg, torch.Tensor))
            for position in range(min(FORMS[form].operands, len(args))):
                copies = copy.deepcopy(args)
                result = in_place(form, (position,), *copies)
                assert bits(result) == bits(expected)
                reused += result is copies[position]
    assert reused


@pytest.mark.parametrize("kind", _calls._ACTIVATIONS)
def test_every_activation_module(kind):
    options = {
        nn.Threshold: (0.1, 5.0),
        nn.Softplus: (2, 1),
        nn.Hardtanh: (-0.2, 0.3),
        nn.ELU: (2.0,),
        nn.CELU: (2.0,),
    }
    model = nn.Sequential(nn.Linear(4, 37), kind(*options.get(kind, ())))
    assert len(writes(model, torch.randn(3, 4) * 9)) == 1


def test_the_listed_operations_exist():
    spaces = (torch, torch.Tensor, F)
    for name in _aliases._ALLOCATES:
        assert any(hasattr(space, name + suffix) for space in (*spaces, operator) for suffix in ("", "2d"))


@pytest.mark.parametrize(
    "idle",
    [
        lambda x: torch.cat([x]),
        lambda x: torch.stack([x])[0],
        lambda x: F.pad(x, (0, 0)),
        lambda x: F.interpolate(x, scale_factor=1),
        lambda x: F.adaptive_avg_pool2d(x, 2),
        lambda x: F.avg_pool2d(x, 1),
        lambda x: F.max_pool2d(x, 1),
        lambda x: x.flip(()),
        lambda x: x.roll(0),
        lambda x: x.repeat(1, 1, 1, 1),
        lambda x: x.sum(0, keepdim=True),
        lambda x: x.amax(0, keepdim=True),
        lambda x: x.max(0, keepdim=True)[0],
        lambda x: x.cumsum(0),
        lambda x: x.triu(-9),
        lambda x: x**1,
    ],
)
def test_an_allocating_operation_allocates_even_with_nothing_to_do(idle):
    x = torch.randn(1, 1, 2, 2)
    assert torch.equal(idle(x), x)
    assert writes(lambda x: torch.neg(idle(tl.assert_rank(x, 4))), x) == [("neg", 0)]


@st.composite
def tensors(draw, shape):
    """Any dtype, order of axes, gaps, and broadcasting against `shape`."""
    sizes = [
        draw(st.sampled_from([size, size, size, 1]))
        for size in shape[draw(st.sampled_from([0, 0, 0, 1, 4])) :]
    ]
    order = draw(st.permutations(range(len(sizes))) | st.just(range(len(sizes))))
    step = draw(st.sampled_from([1, 1, 1, 2]))
    dtype = draw(st.sampled_from([torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.int64]))
    x = (torch.randn([sizes[axis] * step for axis in order]) * 3).to(dtype)
    x = x[(slice(None, None, step),) * x.ndim].permute([list(order).index(axis) for axis in range(x.ndim)])
    return x.expand(shape) if draw(st.integers(0, 9)) == 0 else x


SHAPES = st.lists(st.sampled_from([3, 1, 2, 5, 3, 2, 1, 0]), min_size=1, max_size=4)


@given(
    SHAPES.flatmap(lambda shape: st.tuples(tensors(shape), tensors(shape))),
    st.sampled_from([(0,), (1,), (0, 1)]),
)
@example((torch.randn(2, 1, 1, 3).permute(0, 3, 1, 2), torch.randn(())), (0,))
@settings(max_examples=500)
def test_the_result_has_exactly_the_strides_of_a_new_one(pair, dead):
    x, y = pair
    assert bits(in_place("Tensor.mul", dead, *copy.deepcopy(pair))) == bits(x * y)
    assert bits(in_place("torch.relu", (0,), copy.deepcopy(x))) == bits(x.relu())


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


def test_generated_graphs_keep_their_bits_their_errors_and_their_inputs():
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
    @settings(max_examples=250)
    def run(steps, kept, calls):
        def model(x, y):
            values = [tl.assert_is_tensor_like(x), y]
            for step, i, j in steps:
                values.append(step(values[-min(i, len(values))], values[-min(j, len(values))]))
            return [values[-min(k, len(values))] for k in (1, *kept)]

        traced = fx.symbolic_trace(model)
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
