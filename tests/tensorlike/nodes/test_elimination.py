"""Guards under torch's passes that drop nodes."""

import copy
import pickle
from typing import Annotated

import pytest
import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.const_fold import split_const_subgraphs
from torch.fx.passes.dialect.common.cse_pass import CSEPass
from torch.fx.passes.split_module import split_module
from torch.fx.passes.split_utils import split_by_tags

import fx_passes
import tensorlike as tl

GOOD, BAD = torch.ones(2, 3), torch.ones(2, 1)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.ones(3))

    def forward(self, x):
        tl.assert_shape(x, "batch 3")
        tl.assert_finite(self.shift)
        return x + self.shift * 2


def eliminated(module):
    for part in reversed(list(module.modules())):
        if isinstance(part, fx.GraphModule):
            part.graph.eliminate_dead_code()
            part.recompile()
    return module


def split(module):
    order = {node: index for index, node in enumerate(module.graph.nodes)}
    return split_module(module, module, order.get, keep_original_order=True)


def tagged(module):
    for node in module.graph.nodes:
        node.tag = "guards" if node.is_impure() else "rest"
    return split_by_tags(module, ["guards", "rest"])


PASSES = {
    "split": split,
    "split twice": lambda module: split(split(module)),
    "split by tags": tagged,
    "split and copied": lambda module: copy.deepcopy(split(module)),
    "split and pickled": lambda module: pickle.loads(pickle.dumps(split(module))),
    "split and transformed": lambda module: fx.Transformer(split(module)).transform(),
    "lowered and split": lambda module: split(fx_passes.lower_guards(module)),
    "constants folded": split_const_subgraphs,
    "common subexpressions": lambda module: CSEPass()(module).graph_module,
}


@pytest.mark.parametrize("name", PASSES)
def test_guards_survive_a_pass_and_then_elimination(name):
    module = eliminated(PASSES[name](fx.symbolic_trace(Shifted())))
    assert torch.equal(module(GOOD), GOOD + 2)
    with pytest.raises(AssertionError, match="batch, 3"):
        module(BAD)
    with torch.no_grad():
        next(module.parameters()).fill_(torch.nan)
    with pytest.raises(AssertionError, match="finite"):
        module(GOOD)


class Annotates(nn.Module):
    @tl.checked
    def forward(self, x: Annotated[Tensor, tl.Spec("batch 3")]):
        pass


class KeepsLayers(fx.Tracer):
    def is_leaf_module(self, module, name):
        return True


class Discards(nn.Sequential):
    def forward(self, x):
        self[0](x)
        return x


@pytest.mark.parametrize("layer", [Shifted(), Annotates(), nn.Sequential(Annotates())])
def test_a_layer_with_guards_is_called_though_its_result_is_unused(layer):
    model = Discards(layer)
    with pytest.raises(tl.GuardError):
        eliminated(fx.GraphModule(model, KeepsLayers().trace(model)))(BAD)


@pytest.mark.parametrize("layer", [nn.ReLU(), fx.symbolic_trace(lambda x: x + 1)])
def test_a_layer_without_guards_is_still_dropped(layer):
    model = Discards(layer)
    assert len(eliminated(fx.GraphModule(model, KeepsLayers().trace(model))).graph.nodes) == 2
