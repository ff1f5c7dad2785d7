"""A list that keeps its length, as that of each layer's state does, passes through a loop item by item."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fx_passes import trace
from tests.fx_passes.lowering.forms import quiet_torchscript, saved_program, saved_script
from tests.fx_passes.tracer.paths import Forms, assert_follows, sequences

FORMS, CALLS = Forms(), sequences(4, 1, 2, 9)
any_length = FORMS.add(*CALLS)


@any_length
class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.LSTMCell(3, 3), nn.LSTMCell(3, 3)])

    def forward(self, x):
        states, outputs = [None, None], []
        for hidden in x:
            for layer, cell in enumerate(self.cells):
                states[layer] = cell(hidden, states[layer])
                hidden = states[layer][0]
            outputs.append(hidden)
        return torch.stack(outputs)


@any_length
def frames_longer_than_the_example(x):
    frames, ones = [torch.zeros(2, 3)] * 6, [0] * 6
    for row in x:
        frames.pop(0), frames.append(row)
        ones.pop(0), ones.append(1)
    return torch.stack(frames) * sum(ones)


@any_length
def an_index_from_the_data(x):
    sums = [torch.zeros(2, 3)] * 3
    for row in x:
        sums[0] = sums[0] + row + sums[int(row[0].argmax())]
    return sums


@any_length
def it_grows_after_all(x):
    sums = [torch.zeros(2, 3)]
    for t, row in enumerate(x):
        sums[0] = sums[0] + row
        if t == 5:
            sums.append(row)
    return sums


@any_length
def it_shrinks_after_all(x):
    sums = [torch.zeros(2, 3), torch.ones(2, 3)]
    for t, row in enumerate(x):
        sums[-1] = sums[-1] + row
        if t == 5:
            sums.pop()
    return sums


@any_length
def an_earlier_loop_fills_it(x):
    sums = [x[0]]
    for row in x:
        sums.append(row * 2)
    for row in x:
        sums[0] = sums[0] * 0.5 + row
    return sums


@any_length
def counts_by_branch(x):
    counts = [0, 0]
    for row in x:
        counts[0] += 1
        for value in row:
            if counts[0] % 2:
                counts[1] = counts[1] + value.sum()
    return counts


@FORMS.add(*[(x, [x[0], x[0] + 1]) for (x,) in CALLS])
def it_is_an_argument(x, states):
    for row in x:
        states[0] = states[0] * 0.5 + row
        states[1] = states[1] - states[0]
    return states[1]


@FORMS.each()
def test_it_serves_every_length(form, calls, options):
    assert_follows(form, calls, options)


@quiet_torchscript
@pytest.mark.parametrize("target", ["script", "export"])
@torch.no_grad()
def test_a_compiler_keeps_the_loop(target):
    model = TwoLayers().eval()
    traced = trace(model, CALLS[0])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*pins")
        saved = saved_script(traced) if target == "script" else saved_program(traced, *CALLS[0])
    for call in CALLS:
        assert_close(saved(*call), model(*call))
