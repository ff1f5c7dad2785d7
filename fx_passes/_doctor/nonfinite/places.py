"""Tells for which of the user's operations an operator runs, in the backward pass too."""

import re
import sys
import traceback
from collections.abc import Mapping
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import Graph

from fx_passes._sandbox.code.sites import enter_model, is_users
from fx_passes._sandbox.state.undo_log import address_of
from fx_passes._torch_private.autograd import next_node_number, node_number, running_node
from fx_passes._torch_private.execution import Operator
from tensorlike._internal import Site, author_of

_ENTRY: CodeType = cast(FunctionType, enter_model).__code__


class Operation(NamedTuple):
    name: str
    site: Site
    module: str  # the qualified name of the submodule that was running
    operands: tuple[object, ...]
    is_elementwise: bool
    in_backward: bool = False
    is_derivative: bool = False  # autograd runs it for `name`; else the user's own code does


class Names:
    """The names of the arguments and of the model's state."""

    def __init__(self, named: Mapping[str, object]) -> None:
        self._named: list[tuple[str, Tensor]] = [
            (name, part) for name, part in named.items() if isinstance(part, Tensor)
        ]

    def of(self, tensor: object) -> str | None:
        return next((name for name, part in self._named if part is tensor), None)

    def owners(self, tensor: Tensor) -> list[tuple[str, Tensor]]:
        """Those that share its memory, as a weight does with its transpose."""
        return [(name, part) for name, part in self._named if address_of(part) == address_of(tensor) != 0]


class Places:
    def __init__(self, paths: Mapping[int, str]) -> None:
        self._paths = paths  # of the submodules, by id
        self._by_node: dict[int, Operation] = {}
        self._next_number: int = next_node_number()
        self._latest: Operation | None = None

    def operation(self, operator: Operator, operands: tuple[object, ...]) -> Operation:
        """Call it for each operator, before that runs."""
        name, is_elementwise = (
            operator.overloadpacket.__name__.strip("_"),
            torch.Tag.pointwise in operator.tags,
        )
        here = Operation(name, *self._where(), operands, is_elementwise)
        node = running_node()
        # The user's lines run in the backward pass too: as a `backward`, a hook or a checkpoint.
        if node is None or here.site.file:
            self._number(here)
            return here._replace(in_backward=node is not None)
        node_name = re.sub(r"Backward\d*$|.*::", "", node.name())
        unknown = Operation(node_name, Site(), "", (), is_elementwise=False)
        return self._by_node.get(node_number(node), unknown)._replace(in_backward=True, is_derivative=True)

    def _number(self, operation: Operation) -> None:
        """Autograd makes an operator's node just before it runs, and a few more afterwards for a view."""
        numbers = range(self._next_number, next_node_number())
        self._next_number = numbers.stop
        self._by_node.update(dict.fromkeys(numbers, self._latest or operation))
        has_node = any(
            isinstance(operand, Tensor) and operand.requires_grad for operand in operation.operands
        )
        if numbers and has_node:
            self._by_node[numbers[-1]] = operation
        self._latest = operation

    def _where(self) -> tuple[Site, str]:
        """The user's innermost line and submodule, since the call or the backward pass began."""
        site, module = None, None
        for frame, line in traceback.walk_stack(sys._getframe(1)):
            code = frame.f_code
            if code is _ENTRY or frame.f_globals is vars(torch.autograd):
                break
            if site is None and is_users(code.co_filename):
                site = _written_at(frame, Site.of_code(code, line))
            if module is None and code.co_name == "forward":
                module = self._paths.get(id(frame.f_locals.get("self")))
        return site or Site(), module or ""


def raised_at(error: Exception) -> Site:
    """The user's innermost line in the error's traceback."""
    trail = [
        place for place in traceback.walk_tb(error.__traceback__) if is_users(place[0].f_code.co_filename)
    ]
    return _written_at(trail[-1][0], Site.of_frame(*trail[-1])) if trail else Site()


def _written_at(frame: FrameType, site: Site) -> Site:
    """A line of a traced module's code starts with the name of its node, which knows the user's line."""
    graph = getattr(frame.f_locals.get("self"), "graph", None) if author_of(site.file) == "graph" else None
    name = re.split(r"\W", site.source)[0] if isinstance(graph, Graph) else ""
    sites = (Site.of_node(node) for node in getattr(graph, "nodes", ()) if node.name == name)
    return next(sites, None) or site
