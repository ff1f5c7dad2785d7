"""As the root, a layer of torch's is no leaf, and its own checks and branches are traced."""

import pytest
import torch
from torch import nn

from tests.fx_passes.tracer.support import agrees


@pytest.mark.parametrize(
    ("layer", "arguments"),
    [
        (nn.BatchNorm1d(6, momentum=None), 1),
        (nn.InstanceNorm1d(6, track_running_stats=True), 1),
        (nn.ConvTranspose1d(6, 2, 3), 1),
        (nn.Conv1d(6, 2, 3, padding="same", padding_mode="circular"), 1),
        (nn.LocalResponseNorm(2), 1),
        (nn.RNN(5, 3, 2, dropout=0.5, bidirectional=True), 1),
        (nn.LSTM(5, 3, proj_size=2, batch_first=True), 1),
        (nn.MultiheadAttention(5, 1, dropout=0.5, add_bias_kv=True), 3),
        (nn.Transformer(5, 1, 1, 1, 4, batch_first=True), 2),
        (nn.TripletMarginWithDistanceLoss(), 3),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_layer_as_the_root(layer, arguments):
    agrees(layer, *[tuple(torch.randn(batch, 6, 5) for _ in range(arguments)) for batch in (4, 7)])
