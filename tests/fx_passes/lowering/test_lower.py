import dataclasses
import pickle
from typing import Annotated

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.fx import symbolic_trace

import fx_passes
import tensorlike as tl
from fx_passes import lower_guards
from fx_passes._graph import guard_nodes
from tensorlike import GuardError, Spec, SpecError
from tensorlike._base.targets import NODE_TARGETS, NodeTarget
from tensorlike.storage import assert_can_mut, assert_no_alias
from tests.fx_passes.lowering.forms import (
    REJECTED,
    quiet_torchscript,
    scripted,
)

pytestmark = quiet_torchscript

NAN, INF = float("nan"), float("inf")


def deployed(traced):
    """Each form in which a lowered module runs, but for export, which needs an example."""
    lowered = lower_guards(traced)
    lowered.graph.eliminate_dead_code()
    lowered.recompile()
    return {
        "fx": lowered,
        "pickled": pickle.loads(pickle.dumps(lowered)),
        "script": scripted(traced),
        "for export": lower_guards(traced, "export"),
    }


def outcome(module, arguments):
    """The result, or "rejected" if an assertion that names the guard's line failed."""
    try:
        with torch.jit.optimized_execution(False):
            result = module(*arguments)
    except REJECTED as error:
        assert "test_lower.py:" in str(error)
        return "rejected"
    return result.tolist() if isinstance(result, Tensor) else result


def assert_agree(function, cases, forms=None):
    traced = function if isinstance(function, torch.fx.GraphModule) else symbolic_trace(function)
    verdicts = [outcome(traced, arguments) for arguments in cases]
    for name, module in deployed(traced).items():
        if forms is None or name in forms:
            assert [outcome(module, arguments) for arguments in cases] == verdicts, name
    return verdicts


def test_large_integers_are_exact_beside_a_traced_bound():
    pairs = [(2**24 + 1, 2.0**24), (2**24, 2.0**24), (2**60 + 1, 2**60)]
    cases = [(torch.tensor([value]), torch.tensor(bound)) for value, bound in pairs]
    verdicts = assert_agree(lambda x, y: tl.assert_in_range(x, high=y), cases)
    assert verdicts == ["rejected", [2**24], "rejected"]


AXES = [
    "a",
    "b",
    "#a",
    "#b",
    "_",
    "0",
    "1",
    "2",
    "#2",
    "k+1",
    "k*k",
    "4//k",
    "max(k,1)",
    "#k%2",
    "2**k",
    "k/2",
]


@st.composite
def shape_texts(draw):
    axes = draw(st.lists(st.sampled_from(AXES), max_size=2))
    if draw(st.booleans()):
        axes.insert(draw(st.integers(0, len(axes))), draw(st.sampled_from(["...", "*v", "*#v", "*#v"])))
    return " ".join(axes)


SPECS = st.builds(
    Spec, st.lists(shape_texts(), min_size=1, max_size=2).map(" | ".join), optional=st.booleans()
)
TENSORS = st.lists(st.integers(0, 2), max_size=3).map(torch.zeros)


@settings(max_examples=18)
@given(st.lists(SPECS, min_size=3, max_size=3), st.randoms(use_true_random=True))
def test_shapes_and_shared_names_agree_with_the_matcher(specs, random):
    def function(k: Tensor, x: Tensor | None, y: Tensor | None, z: Tensor | None):
        dims = tl.Dims()
        dims.check(k, "k")
        for value, spec in zip((x, y, z), specs, strict=True):
            dims.check(value, spec)
        return dims["k"]

    def tensor():
        return random.choice(
            [None, *[torch.zeros(random.choices((0, 1, 1, 2, 2), k=random.randint(0, 3)))] * 9]
        )

    # Random inputs seldom pass, so each case grows from one whose earlier arguments did.
    cases = []
    for _ in range(12):
        case = [torch.zeros(random.randint(0, 2))]
        for _ in specs:
            for _ in range(25):
                candidate, dims = tensor(), tl.Dims(k=len(case[0]))
                try:
                    for value, spec in zip([*case[1:], candidate], specs, strict=False):
                        dims.check(value, spec)
                    break
                except GuardError:
                    if len(case) == 3:
                        cases.append([*case, candidate])
            case.append(candidate)
        cases.append(case)
    assert_agree(function, cases[::-1][:80])


def guarded_by(spec):
    return lambda x: tl.assert_matches(x, spec).dim()


NUMBERS = [0, 1, -1, 0.1, 0.5, 2.5, 255, 300, 1e6, -1e6, 2**24 + 1, 2**53 + 1]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8, torch.int64, torch.bool]
NUMBER = st.sampled_from(NUMBERS)
RULES = st.one_of(
    st.just({"finite": True}),
    *(st.fixed_dictionaries({name: NUMBER}) for name in ("above", "below")),
    *(
        st.fixed_dictionaries({name: NUMBER | st.tuples(NUMBER, NUMBER)}, optional={"atol": st.just(0.5)})
        for name in ("low", "high")
    ),
    *(st.fixed_dictionaries({name: st.lists(NUMBER, max_size=3)}) for name in ("one_of", "none_of")),
)


@settings(max_examples=10)
@given(RULES)
@example({"high": 2**24 + 1, "above": 0.1})
@example({"low": (0.1, -INF), "high": (1e300, 5e-324)})
@example({"one_of": [0.1, 2**53 + 1]})
def test_limits_agree_with_the_matcher_in_every_dtype(rules):
    cases = [[torch.zeros(0, 2)]]
    for dtype in DTYPES:
        for number in NUMBERS + [NAN, INF, -INF] * dtype.is_floating_point:
            exact = torch.float64 if isinstance(number, float) else torch.int64
            cases.append([torch.tensor([number] * 2, dtype=exact).to(dtype)])
    assert_agree(guarded_by(Spec(**rules)), cases)
    for dtype in DTYPES[:4]:  # whose bounds are rounded in advance
        spec = Spec(dtype=dtype, **rules)
        fitting = [case for case in cases if case[0].dtype == dtype]
        assert_agree(guarded_by(spec), fitting)


STEPS = [
    lambda x, y: x + y.sum(),
    lambda x, y: x.squeeze(),
    lambda x, y: x.clone().unsqueeze_(0),
    lambda x, y: x.double(),
    lambda x, y: x.log(),
    lambda x, y: x.reshape(-1)[1:],
    lambda x, y: tl.assert_finite(x),
    lambda x, y: tl.assert_in_range(x, -3, 3),
    lambda x, y: tl.assert_rank(x, (1, 2)),
    lambda x, y: tl.assert_shape(x, "... #2"),
    lambda x, y: tl.assert_dtype(x, y.dtype),
    lambda x, y: tl.assert_broadcastable(x, y) or x * y,
    lambda x, y: tl.check(x.numel() >= y.numel()) or x,
]
DECISIONS = [
    lambda x, y: x[None] if x.dim() == 1 else x,
    lambda x, y: x * 2 if x.numel() > y.numel() else x,
    lambda x, y: -x if x.sum() > 0 else x,
    lambda x, y: x.float() if x.dtype == torch.float64 else x,
    lambda x, y: x / 2 if not x.numel() else x,
]


@pytest.mark.filterwarnings("ignore:tracing pins")
@settings(max_examples=18)
@given(st.lists(st.sampled_from(STEPS + DECISIONS), min_size=2, max_size=6), st.booleans())
def test_generated_graphs_of_both_tracers_keep_results_and_rejections(steps, by_example):
    def function(x, y):
        for step in steps:
            x = step(x, y)
        return x.nan_to_num()

    shapes = [(2,), (), (0,), (1,), (1, 2), (2, 2), (2, 1), (0, 2)]
    cases = [(torch.rand(first) + 1, torch.randn(second)) for first in shapes for second in shapes[:5]]
    cases += [(-x, y) for x, y in cases[::3]] + [(x.double(), y) for x, y in cases[::7]]
    if by_example or any(step in DECISIONS for step in steps):
        accepted = next((case for case in cases if outcome(function, case) != "rejected"), None)
        assume(accepted is not None)
        function = fx_passes.trace(function, accepted)
    assert_agree(function, cases)


ROWS = [torch.eye(3), torch.eye(3)[:2], torch.ones(3) / 3, torch.tensor([1.5, -0.5]), torch.tensor(1.0)]
ROWS += [torch.zeros(0, 3), torch.tensor([1.0, 1e-3]), torch.tensor([NAN, 1.0]), torch.ones(2, 1)]
PAIRS = [
    (torch.zeros(2, 3), torch.zeros(2, 3)),
    (torch.zeros(2, 3), torch.ones(3)),
    (torch.ones(2, 3), torch.zeros(1, 3, dtype=torch.float64)),
    (torch.ones(3, 3, dtype=torch.int32), torch.ones(3, 3, dtype=torch.int32)),
    (torch.ones(3, 0), torch.ones(3, 1)),
]
GUARDS = {
    "one hot": (lambda x, y: tl.assert_one_hot(x), None),
    "one hot columns": (lambda x, y: tl.assert_one_hot(x, dim=1, atol=0.01), None),
    "probabilities": (lambda x, y: tl.assert_probabilities(x, dim=0), None),
    "family": (lambda x, y: tl.assert_dtype(x, ("integer", "f16")), None),
    "floating": (lambda x, y: tl.assert_dtype(x, "floating"), None),
    "same shape": (lambda x, y: tl.assert_same_shape(x, y), PAIRS),
    "broadcastable": (lambda x, y: tl.assert_broadcastable(x, y, y[..., :2].sum(-1)), PAIRS),
    "traced shape": (lambda x, y: tl.assert_shape(x, y.shape), PAIRS),
    "traced size": (lambda x, y: tl.assert_shape(x, (y.shape[0], None)), PAIRS),
    "traced rank": (lambda x, y: tl.assert_rank(x, (y.dim(), 5)), PAIRS),
    "traced dtype": (lambda x, y: tl.assert_dtype(x, (y.dtype, "integer")), PAIRS),
    "traced bound": (lambda x, y: tl.assert_in_range(x, 0, y.max(), atol=0.5), PAIRS),
    "size as bound": (lambda x, y: tl.assert_in_range(x, high=y.shape[0] - 2), PAIRS),
    "check sizes": (lambda x, y: tl.check(x.dim() == y.dim(), "{} and {}", x.shape, y.shape), PAIRS),
    "check a number": (lambda x, y: tl.check(x.numel()), PAIRS),
    "check a tensor": (lambda x, y: tl.check(x > 0, "not positive"), PAIRS),
    "check an item": (lambda x, y: tl.check(x.sum().item() > 0), PAIRS),
}


@pytest.mark.parametrize("name", GUARDS)
def test_each_guard_accepts_and_rejects_the_same(name):
    guard, cases = GUARDS[name]

    def function(x, y):
        guard(x, y)
        return x.dim()

    verdicts = assert_agree(function, cases or [(x.to(dtype), x) for x in ROWS for dtype in DTYPES])
    assert "rejected" in verdicts and len(set(verdicts)) > 1


@pytest.mark.parametrize("device", ["cpu", "cpu:0", "cpu:1", "meta", None])
def test_devices(device):
    cases = [(torch.ones(1, device=first), torch.ones(1)) for first in ("cpu", "meta")]
    assert "rejected" in assert_agree(lambda x, y: tl.assert_device(x, device or y.device).dim(), cases)


def test_types_and_none():
    def function(x, y, z):
        tl.assert_is_tensor_like(x)
        tl.assert_not_none(y)
        tl.assert_finite(z, optional=True)
        return x.dim()

    one = torch.ones(1)
    cases = [
        (one, 0, None),
        (one, one, one),
        ([1], 0, None),
        (one, None, None),
        (one, 0, one / 0),
        (one, 0, 3),
    ]
    assert assert_agree(function, cases, ("fx", "pickled", "for export")) == [1, 1] + ["rejected"] * 4


Vector = Annotated[Tensor, Spec("n")]


@dataclasses.dataclass
class Batch:
    reward: Vector


def test_containers_of_a_fixed_layout():
    @tl.checked
    def function(pair: tuple[Vector, Vector], either: Vector | Annotated[Tensor, Spec("n n", dtype="i64")]):
        return tl.Dims.current()["n"]

    two, square = torch.ones(2), torch.ones(2, 2)
    cases = [((two, two), two), ([two, two], square.long()), ((two, two), square), ((two,), two)]
    cases += [((two, torch.ones(3)), two), (square, two)]
    assert assert_agree(function, cases, ("fx", "pickled")) == [2, 2] + ["rejected"] * 4


def test_a_size_is_read_before_a_change_in_place():
    def function(x):
        dims = tl.Dims()
        dims.check(x, "n ...")
        x.unsqueeze_(0)
        return dims["n"]

    for module in deployed(symbolic_trace(function)).values():
        assert module(torch.ones(3)) == 3


@tl.checked
def takes_a_list(items: list[Vector]):
    return items[0]


@pytest.mark.parametrize("target", ["fx", "script", "export"])
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (takes_a_list, "cannot loop"),
        (lambda x, y: assert_no_alias(x, y), "kind='storage'"),
        (lambda x: assert_can_mut(x), "kind='storage'"),
        (lambda x: tl.assert_matches(x, Spec(library="numpy")), "only check torch's"),
    ],
)
def test_what_cannot_be_lowered_is_refused_with_its_line(function, words, target):
    with pytest.raises(SpecError, match=rf"(?s)test_lower.py:\d+.*{words}"):
        lower_guards(symbolic_trace(function), target)


def test_a_guard_of_an_unknown_target_is_refused(monkeypatch):
    def later(value, origin, assumed=False):
        raise NotImplementedError

    @dataclasses.dataclass(frozen=True)
    class Later(guard_nodes._View):
        name, usual_kind = "later", "value"
        value: object

    monkeypatch.setitem(NODE_TARGETS, later, NodeTarget("value"))
    monkeypatch.setitem(guard_nodes.VIEWS, "later", Later)
    graph = torch.fx.Graph()
    graph.output(graph.call_function(later, (graph.placeholder("x"), ("x", "model.py", 7, "forward"))))
    with pytest.raises(SpecError, match=r"model\.py:7"):
        lower_guards(torch.fx.GraphModule(nn.Module(), graph))


def test_misuse():
    with pytest.raises(SpecError, match="target must be"):
        lower_guards(symbolic_trace(nn.ReLU()), "tflite")
    with pytest.raises(SpecError, match="trace it first"):
        lower_guards(nn.ReLU())


def test_another_error_class_is_named_and_warned_of():
    traced = symbolic_trace(lambda x: tl.assert_rank(x, 1, message='it\'s "{flat}"\n', error=ValueError))
    with pytest.warns(UserWarning, match=r"error= .*test_lower.py"):
        modules = deployed(traced)
    for module in modules.values():
        with pytest.raises(Exception, match=r"(?s)ValueError: x: expected.*it's \"\{flat\}\""):
            module(torch.ones(1, 1))


def test_a_traced_submodule_is_lowered_too():
    class KeepsGraphs(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, torch.fx.GraphModule)

    inner = symbolic_trace(lambda x: tl.assert_rank(x, 1))
    model = nn.Sequential(nn.Sequential(inner))
    traced = torch.fx.GraphModule(model, KeepsGraphs().trace(model))
    lowered = lower_guards(traced)
    assert traced.get_submodule("0.0") is inner
    assert b"tensorlike" not in pickle.dumps(lowered).replace(__file__.encode(), b"")
    assert outcome(lowered, [torch.ones(1, 1)]) == "rejected"
