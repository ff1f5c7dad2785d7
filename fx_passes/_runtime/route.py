"""The route that the example took through a graph's blocks, to which a loop can be pinned later."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

from torch.fx import GraphModule

from fx_passes._runtime.control_flow import block_names, loop

# How often a block ran, by the indices of the loops around its branch or loop. A stored format.
Route: TypeAlias = dict[tuple[int, ...], int]
_ROUTE = "route"  # in the `meta` of a block


def route_of(block: GraphModule) -> Route:
    route: Route = block.meta.get(_ROUTE, {})
    return route


@contextlib.contextmanager
def noting_route(module: GraphModule) -> Iterator[None]:
    """Has each block of the module note its runs meanwhile."""
    indices: list[int] = []
    blocks = dict(_blocks_in(module))
    for block, is_body in blocks.items():
        block.meta[_ROUTE] = {}
        vars(block)["forward"] = _noting(block, is_body, indices)
    try:
        yield
    finally:
        for block in blocks:
            del vars(block)["forward"]


def _blocks_in(module: GraphModule) -> Iterator[tuple[GraphModule, bool]]:
    for node in module.graph.nodes:
        for name in block_names(node):
            block = getattr(module, name)
            yield block, node.target is loop
            yield from _blocks_in(block)


def _noting(block: GraphModule, is_body: bool, indices: list[int]) -> Callable[..., object]:
    route: Route = route_of(block)
    forward: Callable[..., object] = block.forward

    def run(*inputs: object) -> object:
        key = tuple(indices)
        route[key] = route.get(key, 0) + 1
        indices.extend([route[key] - 1] * is_body)
        try:
            return forward(*inputs)
        finally:
            del indices[len(key) :]

    return run
