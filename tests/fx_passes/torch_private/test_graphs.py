"""What this package takes for granted of the code that FX generates, and of where it keeps it."""

import traceback

import pytest
import torch
from torch import fx, nn

from fx_passes._torch_private.graphs import GRAPH, drop_call_wrapper, generated_code
from tensorlike._internal import GeneratedForward

X = torch.tensor([-1.0, 2.0])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.ReLU())
        self.scale = nn.Parameter(torch.tensor(2.0))


def test_generated_code_has_all_that_a_recompilation_changes():
    module = fx.symbolic_trace(lambda x: x + 1)
    before, code = dict(vars(module)), generated_code(module)
    module.graph = fx.symbolic_trace(lambda x: (x * 2).sum()).graph
    assert {name for name, value in vars(module).items() if value is not before[name]} <= {GRAPH, *code}
    vars(module).update(code)
    assert "x + 1" in module.code


def edited(lookups, prefixes):
    graph = fx.Graph()
    x = graph.call_module("layers.0", (graph.placeholder("x"),))
    graph.output((x, graph.get_attr("scale"), graph.call_function(len, (x,))))
    module = fx.GraphModule(Model(), graph)
    GeneratedForward(module).edit(lookups, prefixes, negate=torch.neg)
    return module


def test_an_edit_finds_the_lines_of_lookups_and_calls_and_stays_out_of_the_code():
    module = edited({"layers_0": "negate", "scale": "5"}, {"len_1": "10 + "})
    result, *numbers = module(X)
    assert result.tolist() == [1.0, -2.0] and numbers == [5, 12]
    assert "negate" not in module.code


def test_a_traceback_shows_the_line_that_fx_generated():
    with pytest.raises(ZeroDivisionError) as caught:
        edited({"scale": "1 / 0"}, {}).forward(X)
    assert traceback.extract_tb(caught.tb)[-1].line == "scale = self.scale"


def test_the_call_wrapper_belongs_to_one_module():
    first, second = fx.symbolic_trace(nn.ReLU()), fx.symbolic_trace(nn.ReLU())
    drop_call_wrapper(first)
    assert type(first).__call__ is nn.Module.__call__ is not type(second).__call__
