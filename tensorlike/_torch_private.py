"""Every use of a private torch API in this package, so that a new torch release changes one file."""

from typing import Any

import torch

# A module's children in declaration order. The public iterators drop repeats and None, and cannot be written.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def module_tables(module: torch.nn.Module) -> list[Any]:
    return [getattr(module, name) for name in MODULE_TABLES]


def pytree_node(cls: type) -> Any:
    """How `cls` was registered as a pytree node, or None. torch 2.9 has no public pytree module."""
    return torch.utils._pytree.SUPPORTED_NODES.get(cls)
