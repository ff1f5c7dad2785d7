"""Keeps `torch.onnx.export`, which removes assertions, from dropping a guard without a word."""

import sys

import torch

from tensorlike._base.errors import SpecError
from tensorlike._base.torch_private import compile_time

_REMEDY = (
    "Trace the model, and use fx_passes.export or lower_guards(traced, target='onnx'). "
    "To do without the checks, export under set_level('off')"
)


@compile_time()  # to traced code, dynamo denies that the exporter is running
def refuse_onnx_export(guard: str) -> None:
    """For a guard that is left to run time. The signature of a file holds all the others."""
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        raise SpecError(f"ONNX would drop {guard}\n{_REMEDY}")
