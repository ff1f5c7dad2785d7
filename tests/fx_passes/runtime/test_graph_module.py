import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.fx.passes.shape_prop import ShapeProp
from torch.fx.passes.split_module import split_module

from fx_passes import list_guards, trace
from tensorlike import GuardError, SpecError, assert_finite
from tests.support import saved_and_loaded


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)
        self.gain = nn.Parameter(torch.rand(2, 1, 1))

    def forward(self, x):
        return self.norm(self.conv(x)) * self.gain


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.unused = nn.Linear(1, 1)
        self.tied = self.blocks[0].gain
        self.register_buffer("table", torch.arange(16.0))
        self.register_buffer("scratch", torch.ones(1), persistent=False)

    def forward(self, x, scale=2.0):
        assert x.dim() == 4
        y = self.blocks(x).flatten(1)
        y[:, 0] = 0
        with torch.no_grad():
            offset = y.mean() + torch.zeros(len(x), 1)
        y += self.table[: len(x), None]
        return (y - offset).relu() * scale if not self.training else y


def images(batch):
    return torch.randn(batch, 2, 3, 3)


@pytest.fixture
def model():
    return Model().eval()


@pytest.fixture
def traced(model):
    return trace(model, (images(4),))


def test_names_state_and_leaves_are_the_models(model, traced):
    called = [node.target for node in traced.graph.find_nodes(op="call_module", target="blocks.1.conv")]
    assert called == ["blocks.1.conv"] and isinstance(traced, torch.fx.GraphModule)
    assert list(traced.state_dict()) == list(model.state_dict())
    assert traced.get_submodule("blocks.0.norm") is model.blocks[0].norm
    assert all(ours is theirs for ours, theirs in zip(traced.parameters(), model.parameters(), strict=True))
    other, x = Model().eval(), images(3)
    traced.load_state_dict(other.state_dict())
    torch.testing.assert_close(traced(x), other(x))


class Versioned(nn.Tanh):
    def get_extra_state(self):
        return 3


def test_extra_state_is_kept():
    assert trace(nn.Sequential(Versioned()), (images(1),)).state_dict() == {"0._extra_state": 3}


def test_each_node_has_its_line(traced):
    assert all(__file__ in node.stack_trace for node in traced.graph.nodes)
    (node,) = traced.graph.find_nodes(op="call_module", target="blocks.1.conv")
    assert "return self.norm(self.conv(x)) * self.gain" in node.stack_trace
    assert list(node.meta["nn_module_stack"]) == ["blocks", "blocks.1", "blocks.1.conv"]


@pytest.mark.parametrize("choose", [lambda m: [Block], lambda m: ["blocks.0", m.blocks[1]]])
def test_leaves(model, choose):
    traced, x = trace(model, (images(4),), leaves=choose(model)), images(3)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == [
        "blocks.0",
        "blocks.1",
    ]
    torch.testing.assert_close(traced(x), model(x))


@pytest.mark.parametrize("leaf", ["blocks.7", nn.GRU, Block(), 3])
def test_a_leaf_that_is_not_there_is_not_ignored(model, leaf):
    with pytest.raises(SpecError, match="leaves="):
        trace(model, (images(4),), leaves=[leaf])


def without_dead_code(traced):
    traced.graph.eliminate_dead_code()
    traced.delete_all_unused_submodules()
    traced.recompile()
    return traced


def split(traced):
    order = {node: position for position, node in enumerate(traced.graph.nodes)}
    return split_module(traced, traced, lambda node: order[node] * 3 // len(order))


@pytest.mark.parametrize(
    "tool",
    [
        copy.copy,
        copy.deepcopy,
        saved_and_loaded,
        without_dead_code,
        fuse,
        split,
        torch.fx.symbolic_trace,
        lambda traced: pickle.loads(pickle.dumps(copy.deepcopy(traced))),
        lambda traced: torch.fx.symbolic_trace(nn.Sequential(traced)),
        lambda traced: torch.fx.GraphModule(traced, copy.deepcopy(traced.graph)),
        lambda traced: torch.fx.Transformer(traced).transform(),
        lambda traced: torch.fx.Interpreter(traced).run,
        lambda traced: trace(traced, (images(2),)),
        lambda traced: trace(nn.Sequential(traced), (images(2),)),
    ],
)
def test_tools_keep_the_meaning_and_the_assumptions(model, traced, tool):
    result, x = tool(traced), images(7)
    torch.testing.assert_close(result(x), model(x))
    with pytest.raises(GuardError, match=r"assert x\.dim\(\) == 4"):
        result(x[0])


def test_a_leaf_can_be_replaced_without_recompiling(model, traced):
    x = images(3)
    traced.get_submodule("blocks.0").norm = model.blocks[0].norm = nn.Tanh()
    torch.testing.assert_close(traced(x), model(x))


def test_compiling_it_leaves_its_regions_intact(model, traced):
    x = images(3)
    torch.testing.assert_close(torch.compile(traced, backend="eager")(x), model(x))
    assert torch.is_grad_enabled()


def acting(x):
    with torch.no_grad(), torch.autocast("cpu"):
        action = assert_finite(x) * 2
    return action, x * 2


@pytest.mark.parametrize(("backend", "fullgraph"), [("aot_eager", True), ("eager", False)])
def test_a_region_is_compiled_whole_and_ends_after_an_error(backend, fullgraph):
    x = torch.ones(2, requires_grad=True)
    compiled = torch.compile(trace(acting, (x,)), backend=backend, fullgraph=fullgraph)
    assert [each.requires_grad for each in compiled(x)] == [False, True]
    with pytest.raises(GuardError, match="finite"):
        compiled(x * torch.nan)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_regions_that_do_not_nest_end_after_an_error_too():
    traced = trace(acting, (torch.ones(2),))
    inner, outer = traced.graph.find_nodes(op="call_method", target="__exit__")
    inner.prepend(outer)
    traced.recompile()
    with pytest.raises(GuardError, match="finite"):
        traced(torch.full((2,), torch.nan))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_fuse_finds_its_pattern(traced):
    assert not [node for node in fuse(traced).graph.nodes if str(node.target).endswith("norm")]


def test_shape_prop(traced):
    ShapeProp(traced).propagate(images(5))
    assert traced.graph.output_node().meta["tensor_meta"].shape == (5, 18)


def test_a_deep_copy_is_independent(model, traced):
    twin, x = copy.deepcopy(traced), images(3)
    expected = model(x)
    twin.train().tied.data.zero_()
    assert twin.tied is twin.get_submodule("blocks.0").gain
    torch.testing.assert_close(traced(x), expected)


def test_to(model, traced):
    x = images(3).double()
    torch.testing.assert_close(copy.deepcopy(traced).double()(x), model.double()(x))


def test_it_loads_in_a_process_that_lacks_the_model(model, traced, tmp_path):
    x = images(7)
    guards = [str(guard) for guard in list_guards(traced)]
    torch.save((traced, x, guards, model(x), copy.deepcopy(model).train()(x)), tmp_path / "saved.pt")
    script = """if True:
        import sys, torch
        traced, x, guards, in_eval, in_train = torch.load(sys.argv[1], weights_only=False)
        import fx_passes
        assert guards == [str(guard) for guard in fx_passes.list_guards(traced)]
        torch.testing.assert_close((traced(x), traced.train()(x)), (in_eval, in_train))
        assert not [name for name in sys.modules if name.startswith("tests")]
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "saved.pt"], check=True)
