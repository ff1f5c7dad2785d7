"""Every way to run a guarded function of two tensors, for guards that must give one verdict in all."""

import pytest
import torch

import fx_passes
from tests.fx_passes.lowering.forms import REJECTED, reloaded, scripted
from tests.fx_passes.passes.support import model
from tests.support import saved_and_loaded


def _compiled(module, example):
    torch.compiler.reset()
    return torch.compile(module, backend="eager", fullgraph=True)


def _lowered_and_exported(module, example):
    lowered = fx_passes.lower_guards(fx_passes.trace(module, example), "export")
    return torch.export.export(lowered, example).module()


WAYS = {
    "eager": lambda module, example: module,
    "stock": lambda module, example: saved_and_loaded(fx_passes.optimize(torch.fx.symbolic_trace(module))),
    "ours": lambda module, example: fx_passes.optimize(fx_passes.trace(module, example)),
    "fx": lambda module, example: reloaded(fx_passes.trace(module, example)),
    "script": lambda module, example: scripted(fx_passes.trace(module, example)),
    "compiled": _compiled,
    "exported": lambda module, example: torch.export.export(module, example).module(),
    "lowered and exported": _lowered_and_exported,
}


def check_way(way, function, good, bad, words):
    """An exported program words a wrong shape in torch's way."""
    run = WAYS[way](model(lambda self, x, y: function(x, y)), good)
    torch.testing.assert_close(run(*good), function(*good))
    is_alike = all(a.shape == b.shape for a, b in zip(good, bad, strict=True))
    with pytest.raises(REJECTED, match=words if is_alike or "exported" not in way else "dimensions|Guard"):
        run(*bad)
