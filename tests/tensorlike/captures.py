"""The ways to run and save a model that guards have to survive."""

import torch

import fx_passes
from tensorlike import GuardError

CAPTURES = ["stock", "ours", "compiled"]


def captured(how, model, example):
    """What runs the model, and the error that a failed check raises there."""
    if how == "compiled":
        torch.compiler.reset()
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        return compiled, torch._dynamo.exc.TorchDynamoException
    return (torch.fx.symbolic_trace(model) if how == "stock" else fx_passes.trace(model, example)), GuardError
