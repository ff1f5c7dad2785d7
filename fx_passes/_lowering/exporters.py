"""Keeps `torch.onnx.export`, which removes assertions, from guards that are lowered for another target."""

import sys

import torch

from fx_passes._live.nodes import is_fake_run
from fx_passes._lowering.torch_private import bar_onnx_exporter
from tensorlike import SpecError
from tensorlike._internal import stored_in

BARS_ONNX = "_bars_onnx"  # an attribute of a saved module that has such guards
_WORDS = "ONNX would drop guards that are lowered for another target; use target='onnx'"


def refuse_onnx_exporter(has_guards: bool) -> None:
    if has_guards and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        raise SpecError(_WORDS)


@stored_in("fx_passes._lowering.exported_flow")
def mark_program(*verdicts: bool | torch.SymBool) -> None:
    """Gives an exported program a step that stops the ONNX exporter, unless export has decided all verdicts.

    Without any, the program has assertions that export never decides.
    """
    if not (is_fake_run() and torch.compiler.is_exporting()):
        return
    # Dynamo shows a symbolic verdict as a bool.
    is_open = torch.compiler.is_dynamo_compiling() or any(isinstance(x, torch.SymBool) for x in verdicts)
    if is_open or not verdicts:
        bar_onnx_exporter(_WORDS)
