"""Proves that a tensor is detached, or that it requires grad, for every mode in which a graph may be called.

The caller's gradient mode and what is frozen may differ from call to call, so no proof rests on them.
"""

from collections.abc import Mapping

import torch
from torch.fx import Graph, Node

from fx_passes._graph.blocks import is_control
from fx_passes._graph.calls import TorchCall
from fx_passes._graph.effects import Effect
from fx_passes._graph.operations import Result
from fx_passes._torch_private.execution import REGIONS


def changes_mode(node: Node) -> bool:
    """Whether the node may make, enter or leave a context manager. `set_grad_enabled` acts when made."""
    is_region = any(node.target is region for region in REGIONS)
    return is_region or node.target in ("__enter__", "__exit__") or is_control(node)


class Gradients:
    """What holds of gradients at each node of one graph."""

    def __init__(
        self, graph: Graph, calls: Mapping[Node, TorchCall | None], effects: Mapping[Node, Effect]
    ) -> None:
        self._calls = calls
        self._writes: dict[Node, int] = {}  # how many nodes up to it may have attached or detached a tensor
        self._switches: dict[Node, int] = {}  # and how many may have changed the mode
        self._without_gradients: set[Node] = set()
        self._passed: set[tuple[object, ...]] = set()
        writes = switches = 0
        is_off = False
        for node in graph.nodes:
            writes += effects[node] is not Effect.NONE or is_control(node)
            if changes_mode(node) or effects[node] >= Effect.UNKNOWN:
                switches += 1
                is_off = node.target == "__enter__" and node.all_input_nodes[0].target is torch.no_grad
            self._writes[node], self._switches[node] = writes, switches
            if is_off:
                self._without_gradients.add(node)

    def holds(self, guard: Node, value: Node, requires_grad: bool) -> bool:
        """Whether the guard cannot fail on an array. If it can, later ones may count on its having passed."""
        claim = (value, requires_grad, self._writes[guard], self._switches[guard] if requires_grad else None)
        if claim in self._passed:
            return True
        self._passed.add(claim)
        if requires_grad:
            return guard in self._without_gradients
        return self._writes.get(value) == self._writes[guard] and self._is_made_detached(value)

    def _is_made_detached(self, node: Node) -> bool:
        """Under `no_grad` a view of a parameter still requires grad, so only a new tensor counts there."""
        call = self._calls[node]
        if call is None or "requires_grad" in call.kwargs:
            return False
        is_new = call.traits.result is Result.NEW_TENSOR and not call.writes
        return call.name == "detach" or (is_new and node in self._without_gradients)
