"""Writes straight-line code into a graph, in the dialect of one target.

A graph has no `if`, so conditions are combined and values chosen. Whatever is known already is folded.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_aggregate, map_arg
from torch.fx.proxy import GraphAppendingTracer

from fx_passes._lowering import scriptable
from fx_passes._lowering.regions import opens_level
from fx_passes._torch_private import ASSERT, ASSERT_SCALAR, ASSERT_TENSOR
from tensorlike._internal import Origin, assert_metadata, failure, location

TARGETS = ("fx", "script", "export")


class NotLowerableError(Exception):
    """Says why plain operations cannot do what a node does."""

    def __init__(self, cause: str, node: Node | None = None) -> None:
        super().__init__(cause)
        self.node = node


def replace_uses(node: Node, value: Any) -> None:
    """Unlike `replace_all_uses_with`, it also takes a constant or a tuple of nodes."""
    for user in list(node.users):
        user.args = map_arg(user.args, lambda source: value if source is node else source)
        user.kwargs = map_arg(user.kwargs, lambda source: value if source is node else source)


class Emitter:
    """Takes and returns Proxies, or plain values where the graph need not compute them."""

    def __init__(self, graph: Graph, target: str) -> None:
        self.graph: Graph = graph
        self.target: str = target
        self.lost_errors: dict[str, None] = {}
        self._tracer = GraphAppendingTracer(graph)
        self._original: set[Node] = set(graph.nodes)
        self._effects: set[Node] = set()
        self._tensors: set[Node] = set()
        self._has_levels: bool = any(map(opens_level, graph.nodes))

    def proxy(self, node: Node) -> Any:
        return Proxy(node, self._tracer)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._tracer.create_proxy("call_function", function, args, kwargs)

    def disown(self, node: Node) -> None:
        """Lets `erase_unused` take a node that the graph came with."""
        self._original.discard(node)

    def erase_unused(self) -> None:
        for node in reversed(list(self.graph.nodes)):
            if not (node.users or node in self._original or node in self._effects):
                self.graph.erase_node(node)

    def all_of(self, *conditions: Any) -> Any:
        return self._combined(operator.and_, conditions, neutral=True)

    def any_of(self, *conditions: Any) -> Any:
        return self._combined(operator.or_, conditions, neutral=False)

    def _combined(self, combine: Callable[[Any, Any], Any], conditions: Any, neutral: bool) -> Any:
        if any(condition is (not neutral) for condition in conditions):
            return not neutral
        open_ones = [condition for condition in conditions if condition is not neutral]
        return functools.reduce(combine, open_ones) if open_ones else neutral

    def negated(self, condition: Any) -> Any:
        if not isinstance(condition, Proxy):
            return not condition
        # `not` has no node that both TorchScript and unpickling can read.
        if self.target == "export":
            return self.call(scriptable.negation, condition)
        return self.call(operator.eq, condition, False)

    def truth(self, value: Any) -> Any:
        """`bool(value)`. Python's own `assert` needs no conversion."""
        if self.target == "fx":
            return value
        return self.call(bool if self.target == "script" else scriptable.truth, value)

    def choose(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        if not isinstance(condition, Proxy) or if_true is if_false:
            return if_false if condition is False else if_true
        index = condition if self.target == "fx" else self.call(int, condition)
        return self.call(operator.getitem, [if_false, if_true], index)

    def constant(self, data: Any, dtype: torch.dtype) -> Any:
        """A tensor made at run time: a buffer would enter the `state_dict`, and `.half()` would round it."""
        if self.target == "script" and dtype == torch.float64:
            # TorchScript's `tensor` takes floats through float32, and integers exactly.
            pairs = self.constant(map_aggregate(data, _binary), torch.int64).double()
            return pairs.select(-1, 0) * pairs.select(-1, 1).exp2()
        return self.call(torch.tensor, data, dtype=dtype, device="cpu")

    def is_none(self, value: Any) -> Any:
        if not isinstance(value, Proxy) or value.node in self._tensors:
            return value is None
        if self.target == "script":
            return self.call(scriptable.is_none, value)
        return self.call(operator.is_, value, None)

    def is_autocasting(self, state: Sequence[Any]) -> Any:
        """Only Python can ask torch, so a compiled program looks at a product on the module's device."""
        if self.target == "fx":
            kinds = ("cpu", "cuda", "mps", "xpu")
            return self.any_of(*(self.call(torch.is_autocast_enabled, kind) for kind in kinds))
        empty = self.call(
            torch.empty, [0, 0], dtype=torch.float32, device=state[0].device if state else "cpu"
        )
        product = empty.mm(empty)
        self.pin(product, dtype=True)
        return product.dtype != torch.float32

    def tensor(self, value: Proxy, optional: bool, message: str) -> tuple[Any, Any]:
        """Asserts that `value` is a tensor. Returns one that is safe to read, and whether `value` is None."""
        if value.node in self._tensors:
            return value, False
        tensor, absent = value, False
        if optional or (self.target == "script" and value.node.type not in (None, Tensor)):
            absent = self.is_none(value)
            blank = self.call(torch.zeros, [1] * 8)  # of a rank that any row rule can read
            if self.target == "script":
                tensor = self.call(scriptable.or_else, value, blank)
            else:
                tensor = self.choose(absent, blank, value)
            if not optional:
                self.require(self.negated(absent), message)
        if self.target != "script":  # whose compiler knows the types
            self.require(self.call(torch.is_tensor, tensor), message)
        if tensor is value:
            self._tensors.add(value.node)
        return tensor, absent if optional else False

    def sizes(self, sizes: Any, like: Any) -> Any:
        """A sequence of sizes as the type that `like.shape` has, so that the two can be compared."""
        if isinstance(sizes, Proxy) and self.target != "script":
            sizes = self.call(tuple, sizes)
        return like.shape[:0] + sizes

    def same_sizes(self, first: Any, second: Any) -> Any:
        if self.target == "export":  # comparing tuples would fix what is symbolic
            return self.call(scriptable.same_sizes, first, second)
        return first == second

    def broadcast(self, first: Any, second: Any) -> tuple[Any, Any]:
        """Whether two shapes broadcast, and the shape that they give if so."""
        if self.target != "fx":
            both = self.call(scriptable.broadcast, first, second)
            return both[0], both[1]
        # Without a loop, the axes go side by side in tensors. `torch.broadcast_shapes` would raise.
        extra = self.call(len, first) - self.call(len, second)
        left = self.constant((1,) * -extra + self.call(tuple, first), torch.int64)
        right = self.constant((1,) * extra + self.call(tuple, second), torch.int64)
        merged = right.where(left == 1, left)
        return ((right == 1) | (right == merged)).all().item(), self.call(torch.Size, merged.tolist())

    def message(self, origin: Origin, problem: str, assumed: bool) -> str:
        text = str(failure(origin._replace(error=None), problem, assumed))
        if origin.error is None:
            return text
        self.lost_errors[location(origin.file, origin.line, origin.function)] = None
        return f"{origin.error.partition(':')[2].partition('#')[0]}: {text}"

    def require(self, condition: Any, message: str) -> None:
        """Asserts a bool."""
        if condition is not True:
            self._assert(ASSERT_SCALAR if self.target == "export" else ASSERT, condition, self._text(message))

    def require_all(self, mask: Any, message: str, unless: Any = False) -> None:
        """Asserts that a tensor is true everywhere."""
        verdict = mask.all()
        if self._has_levels:  # under `vmap` that is a verdict for each sample, which nothing can assert
            verdict = self.call(torch.func.debug_unwrap, verdict).all()
        if unless is not False:
            verdict = verdict | self.constant(unless, torch.bool)
        self._assert(ASSERT_TENSOR if self.target == "export" else ASSERT, verdict, self._text(message))

    def pin(self, tensor: Any, rank: bool = False, dtype: bool = False, device: bool = False) -> None:
        """Export decides such conditions once, for its example, and its program then checks none of them."""
        if self.target == "export" and (rank or dtype or device):
            self._assert(assert_metadata, tensor, rank, dtype, device)

    def _text(self, message: str) -> str:
        """C++ ends a message at a NUL, and takes only UTF-8."""
        if self.target == "fx":
            return message
        return message.replace("\0", "\\x00").encode(errors="backslashreplace").decode()

    def _assert(self, assertion: Callable[..., Any], *args: Any) -> None:
        self._effects.add(self.call(assertion, *args).node)


def _binary(number: Any) -> list[int]:
    """The integers for which `number == digits * 2**exponent`."""
    if math.isinf(number):
        return [int(math.copysign(1, number)), 2000]
    exponent = max(math.frexp(number)[1] - 53, -1074)
    return [int(math.ldexp(number, -exponent)), exponent]
