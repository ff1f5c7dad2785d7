import collections
import copy
import dataclasses
import functools
import gc
import pickle
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import LazyStackedTensorDict, TensorDict, tensorclass
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree

import fx_passes
from tensorlike import GuardError, SpecError, TensorVisitorPlan


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(4))
        self.final = nn.Linear(2, 1)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.final(x)


class Pair(NamedTuple):
    x: Tensor
    y: Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: Tensor
    y: Tensor
    note: str = "kept"


@tensorclass
class Rows:
    x: Tensor
    y: Tensor
    note: str = "kept"


class Box:
    def __init__(self, **items):
        self.items = items


pytree.register_pytree_node(
    Box,
    lambda box: (list(box.items.values()), list(box.items)),
    lambda values, names: Box(**dict(zip(names, values, strict=True))),
)

CONTAINERS = {
    "dict": lambda x, y: {"x": x, "note": "kept", "y": y},
    "OrderedDict": lambda x, y: collections.OrderedDict(x=x, y=y),
    "defaultdict": lambda x, y: collections.defaultdict(list, x=x, y=y),
    "list": lambda x, y: [x, None, y],
    "tuple": lambda x, y: (x, y),
    "deque": lambda x, y: collections.deque([x, y]),
    "namedtuple": Pair,
    "dataclass": Record,
    "TensorDict": lambda x, y: TensorDict({"x": x, "next": {"y": y}, "note": "kept"}, batch_size=[3]),
    "tensorclass": lambda x, y: Rows(x, y, batch_size=[3]),
    "lazy stack": lambda x, y: LazyStackedTensorDict(TensorDict(x=x), TensorDict(x=y)),
    "pytree": lambda x, y: Box(x=x, y=y),
}
every_container = pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)


def same(left, right):
    return len(left) == len(right) and all(a is b for a, b in zip(left, right, strict=True))


def warm(tree):
    """A plan whose generated reader is in use."""
    plan = TensorVisitorPlan(tree)
    plan.all_tensors(tree)
    assert plan._readers[type(tree)](tree) is not None
    return plan


def test_paths_indices_and_masks():
    plan = TensorVisitorPlan(Net())
    assert plan.all_tensor_key_paths == [name for name, _ in Net().named_parameters()]
    starts = [
        plan.first_index(p) for p in ("layers.0.bias", ("layers", 2, "weight"), "layers.4", "final", "")
    ]
    assert starts == [1, 4, 8, 8, 0]
    assert plan.all_keys_between("layers.1", "layers.3") == [False] * 2 + [True] * 4 + [False] * 4
    assert plan.all_keys_between("layers.3", "layers.4") == [False] * 6 + [True] * 2 + [False] * 2
    assert plan.keys_ending("bias") == [False, True] * 5
    assert plan.keys_ending(("final", "bias")) == [False] * 9 + [True]
    assert not any(plan.keys_ending("ias"))


@pytest.mark.parametrize("prefix", ["layers.5", "layer", "final.2", "layers.4.weight", "layers.-1"])
def test_an_unknown_prefix_raises(prefix):
    with pytest.raises(SpecError, match="no path that starts with"):
        TensorVisitorPlan(Net()).first_index(prefix)


def test_a_reversed_range_raises():
    with pytest.raises(SpecError, match="comes after"):
        TensorVisitorPlan(Net()).all_keys_between("final", "layers.1")


def test_owner_and_layers_without_tensors():
    plan = TensorVisitorPlan(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.LayerNorm(2)))
    assert plan.keys_ending("weight", owner=nn.Linear) == [True, False, False, False]
    assert [plan.first_index(n) for n in range(4)] == [0, 2, 2, 4]


def test_keys_with_dots():
    plan = TensorVisitorPlan(Net().state_dict())
    assert plan.keys_ending("bias") == [False, True] * 5
    assert plan.first_index("layers.2") == plan.first_index(("layers.2.weight",)) == 4


@every_container
def test_every_container(make):
    plan = warm(make(torch.zeros(3), torch.zeros(3, 2)))
    x, y = torch.ones(3), torch.full((3, 2), 2.0)
    tree = make(x, y)
    assert same(plan.all_tensors(tree), [x, y])

    doubled = plan.map(tree, torch.add, tree)
    assert type(doubled) is type(tree)
    assert [t.mean().item() for t in plan.all_tensors(doubled) + plan.all_tensors(tree)] == [2, 4, 1, 2]
    assert ("kept" in repr(doubled)) == ("kept" in repr(tree))

    assert plan.map_tensors(tree, doubled, lambda a, b, index: a + b if index else None) == 2
    assert [x.mean().item(), y.mean().item()] == [1, 6]


def test_map_fits_a_tensordicts_batch_size_and_device_to_the_results():
    td = TensorDict(x=torch.ones(3, 2), batch_size=[3], device="cpu", names=["time"]).lock_()
    plan = TensorVisitorPlan(td)
    assert plan.map(td, torch.neg).names == ["time"]
    assert plan.map(td, torch.sum).batch_size == ()
    assert plan.map(td, lambda t: t.to("meta"))["x"].is_meta


def test_map_keeps_a_dataclasss_other_attributes_but_not_its_cached_results():
    @dataclasses.dataclass
    class Scaled:
        x: Tensor

        def __post_init__(self):
            self.x, self.unit = self.x * 2, "m"

        @functools.cached_property
        def total(self):
            return self.x.sum()

    before = Scaled(torch.ones(1))
    assert before.total == 2
    after = TensorVisitorPlan(before).map(before, torch.neg)
    assert (after.x, after.unit, after.total) == (-2, "m", -2)


def test_map_builds_a_working_module_and_keeps_gradients():
    net = nn.LSTM(2, 2)
    plan, x = TensorVisitorPlan(net), torch.randn(3, 2)
    before = net(x)[0]
    assert plan.map(net, torch.zeros_like)(x)[0].abs().sum() == 0
    assert torch.equal(net(x)[0], before)
    plan.map(net, lambda t: t * 2)(x)[0].sum().backward()
    assert net.weight_ih_l0.grad.abs().sum() > 0


def test_parameters_keep_their_identity_and_buffers_are_visited():
    online, target = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    online(torch.randn(4, 2))
    weight = target.weight
    assert TensorVisitorPlan(online).map_tensors(target, online, lambda _, new, __: new) == 5
    assert target.weight is weight and weight.is_leaf
    assert torch.equal(target.running_mean, online.running_mean) and target.num_batches_tracked == 1


def test_a_model_and_its_trace_share_a_plan():
    net = Net()
    assert same(TensorVisitorPlan(net).all_tensors(fx.symbolic_trace(net)), list(net.parameters()))


def tied():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    net[1].weight = net[0].weight
    return net


def test_tied_weights_count_once_and_stay_tied():
    net = tied()
    plan = warm(net)
    assert plan.all_tensor_key_paths == ["0.weight", "0.bias", "1.bias"]
    before = net[0].weight.clone()
    plan.map_tensors(net, net, lambda t, *_: t.add_(1))
    assert torch.equal(net[1].weight, before + 1)
    mapped = plan.map(net, torch.clone)
    assert mapped[0].weight is mapped[1].weight is not net[0].weight
    with pytest.raises(GuardError, match=r"tree\.1\.weight: expected a weight tied"):
        plan.all_tensors(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))


def test_an_update_is_never_applied_twice():
    state = tied().state_dict()
    with pytest.raises(SpecError, match=r"a\.1\.weight is the same memory as a\.0\.weight"):
        TensorVisitorPlan(state).map_tensors(state, state, lambda t, *_: t.add_(1))


def test_an_update_is_never_lost_in_a_copy():
    rows = TensorDict(x=torch.zeros(4), batch_size=[4])._get_sub_tensordict(torch.tensor([0, 2]))
    with pytest.raises(SpecError, match="hands out copies"):
        TensorVisitorPlan(rows).map_tensors(rows, rows, lambda t, *_: t + 1)


T = torch.zeros(1)
OTHER_STRUCTURES = [
    ({"a": T, "b": [T], "c": None}, r"b\.b\.1: missing"),
    ({"a": T, "b": [T, T, T], "c": None}, r"b\.b\.2: unexpected tensor"),
    ({"a": T, "b": (T, T), "c": None}, r"b\.b: expected list, got tuple"),
    ({"a": T, "b": T, "c": None}, r"b\.b: expected list, got Tensor"),
    ({"a": [T], "b": [T, T], "c": None}, r"b\.a: expected a tensor, got list"),
    ({"a": None, "b": [T, T], "c": None}, r"b\.a: expected a tensor, got None"),
    ({"a": T, "b": [T, T], "c": {"d": T}}, r"b\.c\.d: unexpected tensor"),
    ({"z": T, "b": [T, T], "c": None}, r"b\.a: missing; b has 'z', 'b', 'c'"),
    (collections.defaultdict(lambda: T, b=[T, T]), r"b\.a: missing"),
]


@pytest.mark.parametrize(("other", "message"), OTHER_STRUCTURES)
def test_another_structure_raises_before_any_change(other, message):
    tree = {"a": torch.zeros(1), "b": [torch.zeros(1), torch.zeros(1)], "c": None}
    with pytest.raises(GuardError, match=message):
        warm(tree).map_tensors(tree, other, lambda t, *_: t.add_(1))
    assert tree["a"] == 0


def test_other_classes_and_contexts_are_other_structures():
    with pytest.raises(GuardError, match=r"tree\.0: expected Linear, got LayerNorm"):
        warm(nn.Sequential(nn.Linear(2, 2))).all_tensors(nn.Sequential(nn.LayerNorm(2)))
    with pytest.raises(GuardError, match=r"tree\.bias: unexpected tensor"):
        warm(nn.Linear(2, 2, bias=False)).all_tensors(nn.Linear(2, 2))
    with pytest.raises(GuardError, match="expected Box"):
        warm(Box(x=T, y=T)).all_tensors(Box(y=T, x=T))


def test_the_order_of_a_dicts_keys_does_not_matter():
    x, y = torch.zeros(1), torch.ones(1)
    assert same(warm({"x": T, "y": T}).all_tensors({"y": y, "x": x}), [x, y])


@pytest.mark.parametrize(
    ("result", "error"), [(torch.ones(1), GuardError), (torch.ones(2), GuardError), (1, SpecError)]
)
def test_a_result_that_does_not_fit_changes_nothing(result, error):
    tree = [torch.zeros(2), torch.zeros(2, dtype=torch.int64)]
    with pytest.raises(error, match=r"a\.1"):
        TensorVisitorPlan(tree).map_tensors(tree, tree, lambda t, _, index: result if index else t + 1)
    assert tree[0].sum() == 0


def test_cycles_and_opaque_roots_raise():
    tree = {"a": [T]}
    plan = warm(tree)
    tree["a"].append(tree["a"])
    for call in (TensorVisitorPlan, plan.all_tensors):
        with pytest.raises(SpecError, match=r"cycle: .*a\.1.* leads back to"):
            call(tree)
    with pytest.raises(SpecError, match="cannot look inside set"):
        TensorVisitorPlan({T})


def test_keys_stay_data():
    keys = ["']); raise SystemExit #", '"""', "a\nb", "{0}", "\0", 1.5, ("a", 1), None]
    tree = {key: torch.zeros(1) for key in keys}
    assert same(warm(tree).all_tensors(tree), list(tree.values()))


def test_numpy_leaves():
    tree = {"x": np.zeros(2), "y": [np.zeros(2)]}
    warm(tree).map_tensors(tree, tree, lambda t, _, index: t + index + 1)
    assert tree["x"].tolist() + tree["y"][0].tolist() == [1, 1, 2, 2]


def test_a_plan_pickles_and_keeps_no_tensor_alive():
    net = Net()
    plan, weight = warm(net), weakref.ref(net.final.weight)
    assert same(pickle.loads(pickle.dumps(plan)).all_tensors(net), list(net.parameters()))
    del net
    gc.collect()
    assert weight() is None


trees = st.recursive(
    st.sampled_from(["tensor", "tensor", None, 1]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from("abc"), inner, max_size=3)
    ),
    max_leaves=6,
).map(lambda tree: pytree.tree_map_only(str, lambda _: torch.zeros(1), [tree]))


@given(trees, trees)
def test_generated_and_general_readers_agree_with_torchs_paths(first, second):
    def tensors(tree):
        found = pytree.tree_leaves_with_path(tree)
        return {path: leaf for path, leaf in found if isinstance(leaf, Tensor)}

    def outcome(plan):
        try:
            return [id(tensor) for tensor in plan.all_tensors(second)]
        except GuardError:
            return None

    assert same(warm(first).all_tensors(first), list(tensors(first).values()))
    assert outcome(warm(first)) == outcome(TensorVisitorPlan(first))
    if outcome(warm(first)) is not None:
        assert tensors(first).keys() == tensors(second).keys()
        assert outcome(warm(first)) == [id(tensors(second)[path]) for path in tensors(first)]


@every_container
def test_a_proxy_that_stands_for_a_whole_tree(make):
    plan = TensorVisitorPlan(make(torch.zeros(3), torch.zeros(3)))
    traced = fx.symbolic_trace(lambda tree: plan.map(tree, torch.neg))
    traced.graph.eliminate_dead_code()
    traced.recompile()
    for module in (traced, pickle.loads(pickle.dumps(traced))):
        assert plan.all_tensors(module(make(torch.ones(3), torch.ones(3))))[1].sum() == -3
        with pytest.raises(GuardError, match="tree"):
            module({"other": T})


def test_a_traced_update_of_parameters():
    net, other = Net(), Net()
    plan = TensorVisitorPlan(net)
    traced = fx.symbolic_trace(lambda a, b: plan.map_tensors(a, b, lambda _, new, __: new))
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert traced(net, other) == 10
    assert torch.equal(net.final.weight, other.final.weight) and net.final.weight.is_leaf


def test_a_modules_own_parameters_are_not_frozen_into_its_trace():
    class Penalised(Net):
        def forward(self, x):
            return x + sum(t.sum() for t in plan.all_tensors(self))

    net = Penalised()
    plan = warm(net)
    traced = fx.symbolic_trace(net)
    nn.init.constant_(net.final.bias, 100)
    assert traced(T) == net(T)


@pytest.mark.parametrize("name", ["dict", "list", "namedtuple", "dataclass", "TensorDict", "tensorclass"])
def test_compiles_without_a_graph_break(name):
    make = CONTAINERS[name]
    tree = make(torch.ones(3), torch.ones(3))
    plan = warm(tree)

    def step(a, b):
        plan.map_tensors(a, b, lambda x, y, index: x + y * index)
        return plan.map(a, torch.neg)

    torch.compiler.reset()
    result = torch.compile(step, fullgraph=True, backend="aot_eager")(tree, copy.deepcopy(tree))
    assert [t[0].item() for t in plan.all_tensors(tree) + plan.all_tensors(result)] == [1, 2, -1, -2]


def test_a_target_update_compiles():
    online, target = tied(), tied()
    plan = TensorVisitorPlan(online)
    expected = target[0].weight.lerp(online[0].weight, 0.1)

    def update(a, b):
        return plan.map_tensors(a, b, lambda old, new, _: old.lerp(new, 0.1))

    assert torch.compile(update, fullgraph=True, backend="aot_eager")(target, online) == 3
    torch.testing.assert_close(target[1].weight, expected)


@pytest.mark.parametrize("capture", ["stock", "ours", "compile"])
def test_a_captured_update_refuses_one_tensor_twice(capture):
    def pair():
        return [torch.zeros(2), torch.zeros(2)]

    plan = TensorVisitorPlan(pair())

    def update(a, b):
        plan.map_tensors(a, b, lambda old, new, _: old + 1)

    captured = {
        "stock": lambda: torch.fx.symbolic_trace(update),
        "ours": lambda: fx_passes.trace(update, (pair(), pair())),
        "compile": lambda: torch.compile(update, backend="eager"),
    }[capture]()
    captured(distinct := pair(), pair())
    assert torch.stack(distinct).eq(1).all()
    with pytest.raises(SpecError, match="updated twice"):
        captured([distinct[0], distinct[0]], pair())


@pytest.mark.parametrize("kind", [dict, lambda table: list(table.values())])
def test_a_long_table_of_tensors_is_read_at_once_and_as_strictly(kind):
    table = {f"k{index}": torch.tensor(index + 1) for index in range(40)}
    plan = TensorVisitorPlan([torch.tensor(0), kind(table), torch.tensor(41)])

    def read(changed):
        return plan.all_tensors([torch.tensor(0), kind(changed), torch.tensor(41)])

    for _ in range(2):
        assert read(dict(reversed(table.items())) if kind is dict else table) == list(range(42))
    assert read({**table, "k7": nn.Parameter(torch.tensor(8.0))}) == list(range(42))
    for changed, problem in (
        ({**table, "k7": 8}, "expected a tensor"),
        ({**table, "more": table["k0"]}, "unexpected"),
    ):
        with pytest.raises(GuardError, match=problem):
            read(changed)
