"""Calls that a scripted module makes only for their effect on TorchScript and on its ONNX exporter."""

from typing import Any

import torch

from fx_passes._lowering.targets.compiler import SCRIPTABLE
from tensorlike._internal import stored_in


def _worded(message: str, holds: bool) -> str:
    """The ONNX exporter removes each `raise`. Before that it stops at this index, and prints the graph."""
    return (message, "ONNX would drop this guard; lower for target='onnx'")[int(holds)]


@stored_in(SCRIPTABLE)
def required(holds: bool, message: str) -> None:
    torch.is_grad_enabled()  # TorchScript moves nothing across this, and so keeps the order of the guards
    if not holds:
        raise AssertionError(_worded(message, holds))


@stored_in(SCRIPTABLE)
def drawn_here(value: Any) -> None:  # TorchScript knows `Any`, and not `object`
    """Keeps a draw, and its place. TorchScript cannot decide this test, and moves nothing across it."""
    if torch.is_grad_enabled() != torch.is_grad_enabled():
        print(value)
