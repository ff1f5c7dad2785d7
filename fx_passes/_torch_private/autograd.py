"""Which node of autograd is at work. Only anomaly mode tells that in public, and only in a warning."""

import torch
from torch.autograd.graph import Node


def running_node() -> Node | None:
    """The node whose backward formula is running."""
    return torch._C._current_autograd_node()


def node_number(node: Node) -> int:
    """Autograd numbers the nodes of a thread as it makes them."""
    return node._sequence_nr()


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()
