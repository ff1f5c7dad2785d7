"""Draws the picture in the README: `python tools/draw_example.py`."""

from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor, fx, nn

import fx_passes
import tensorlike as tl


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = nn.Linear(8, 64), nn.Linear(64, 1)

    @tl.checked
    def forward(self, state: Annotated[Tensor, tl.Spec("batch 8", dtype=torch.float32)]) -> Tensor:
        hidden = tl.assert_shape(self.body(state), "batch 64")
        features = tl.assert_finite(hidden.relu())
        value = self.head(features)
        return tl.assert_shape(value, "batch")  # the bug: it lacks `.squeeze(-1)`


if __name__ == "__main__":
    fx_passes.draw(fx.symbolic_trace(Critic()), Path(__file__).parents[1] / "docs/graph.svg")
