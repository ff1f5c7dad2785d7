"""Every use of a private torch API in this package, so that a new torch release changes one file."""

import torch


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook, the module's own or a global one, sees its inputs or outputs. torch lists them nowhere."""
    shared = torch.nn.modules.module
    tables = (shared._global_forward_hooks, shared._global_forward_pre_hooks)
    return any((module._forward_hooks, module._forward_pre_hooks, *tables))
