"""A graph may use a part of a layer that it never calls."""

import pytest
import torch
from torch import nn

from fx_passes import trace
from tests.fx_passes.lowering.forms import quiet_torchscript, reloaded, saved_script

pytestmark = quiet_torchscript


class Borrower(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.fc = use, nn.Linear(4, 4)
        self.block = nn.TransformerEncoderLayer(4, 1, dim_feedforward=4)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))

    def forward(self, x):
        return self.use(self, x)


@pytest.mark.parametrize("saved", [saved_script, reloaded])
@pytest.mark.parametrize(
    ("use", "weights"),
    [
        (lambda self, x: x @ self.fc.weight, ["fc.weight"]),
        (lambda self, x: self.block.linear1(x), ["block.linear1.weight", "block.linear1.bias"]),
        (lambda self, x: x + self.block.linear2.bias, ["block.linear2.bias"]),
    ],
)
def test_the_saved_module_runs_and_has_only_that_part(saved, use, weights):
    model, x = Borrower(use), torch.randn(3, 4)
    loaded = saved(trace(model, (torch.randn(2, 4),)))
    assert torch.equal(loaded(x), model(x))
    assert list(loaded.state_dict()) == weights


def test_a_parametrized_weight_is_still_computed():
    model, x = Borrower(lambda self, x: x @ self.normed.weight), torch.randn(3, 4)
    assert torch.equal(saved_script(trace(model, (x,)))(x), model(x))
