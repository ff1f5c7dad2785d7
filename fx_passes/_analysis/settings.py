"""The numbers that a graph reads from its model on each call."""

import math
import operator
import re
from collections.abc import Collection, Mapping

from torch.fx import Node

from fx_passes._analysis.sizes.facts import leaves
from fx_passes._graph.calls import TorchCall
from fx_passes._graph.guards import arguments_of
from fx_passes._live.nodes import store
from fx_passes._live.state_nodes import reads_number
from fx_passes._runtime.in_place import FORMS
from tensorlike._internal import Rules, _nodes

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ELEMENTWISE: frozenset[str] = frozenset(
    {*_COMPARISONS, "add", "sub", "mul", "div", "truediv", "pow", "dropout", "full_like", "fill"}
)


def used_as_sizes(calls: Mapping[Node, TorchCall | None], metadata: Collection[Node]) -> set[Node]:
    """The reads that may decide a shape. The others, such as a counter, can change under a proof."""
    shaping: set[Node] = set()
    for node in reversed(list(calls)):
        if node in metadata and any(
            _shapes(user, calls[user], metadata, shaping) and not _is_only_a_limit(node, user)
            for user in node.users
        ):
            shaping.add(node)
    return set(filter(reads_number, shaping))


def _shapes(
    user: Node, call: TorchCall | None, metadata: Collection[Node], shaping: Collection[Node]
) -> bool:
    if user in metadata:
        is_arithmetic = getattr(user.target, "__module__", "") in (
            operator.add.__module__,
            math.__name__,
            "builtins",
        )
        meets_a_size = is_arithmetic and not all(map(_is_from_reads, user.all_input_nodes))
        return user in shaping or (meets_a_size and getattr(user.target, "__name__", "") in _COMPARISONS)
    if user.op == "output" or user.target in (store, _nodes.require):
        return False
    return call is None or not (
        f"{call.space}.{call.name}" in FORMS or re.sub("^__r?|_+$", "", call.name) in _ELEMENTWISE
    )


def _is_only_a_limit(node: Node, user: Node) -> bool:
    """A bound on values, from which no proof learns anything."""
    if user.target is not _nodes.match_options:
        return False
    options = arguments_of(user)["options"]
    return node not in leaves({name: option for name, option in options.items() if name not in Rules._fields})


def _is_from_reads(node: Node) -> bool:
    return reads_number(node) or (
        bool(node.all_input_nodes) and all(map(_is_from_reads, node.all_input_nodes))
    )
