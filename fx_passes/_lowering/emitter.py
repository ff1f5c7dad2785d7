"""Writes straight-line code into a graph.

A graph has no `if`, so conditions are combined and values chosen. Whatever is known already is folded.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar, cast

import torch
from torch import fx
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument, map_arg

from fx_passes._lowering.flow import markers
from fx_passes._lowering.proxy import Condition, Number, Operand, Proxy, Sizes, as_argument
from fx_passes._lowering.regions import opens_level
from fx_passes._runtime.errors import VALIDATION_ERROR
from fx_passes._runtime.targets import keep
from fx_passes._torch_private.execution import ASSERT
from tensorlike._internal import Origin

_IfTrue = TypeVar("_IfTrue")
_IfFalse = TypeVar("_IfFalse")
Template: TypeAlias = tuple[str, list[Operand]]  # text for `str.format`, and its values


class NotLowerableError(Exception):
    """Says why plain operations cannot do what a node does."""

    def __init__(self, cause: str, node: Node | None = None) -> None:
        super().__init__(cause)
        self.node = node


class Emitter:
    """Adds nodes at a graph's insertion point, as plain Python. A target overrides what it cannot run."""

    def __init__(self, graph: Graph) -> None:
        self.graph: Graph = graph
        self.lost_errors: dict[str, None] = {}  # the places of the guards that have an `error=`
        # A fuller message for the guard that is being lowered, for a target that can make text at run time.
        self.template: Template | None = None
        self._tracer = fx.proxy.GraphAppendingTracer(graph)
        self._kept: set[Node] = set(graph.nodes)
        self._tensors: set[Node] = set()
        self._outer_tensors: list[set[Node]] = []
        self._has_levels: bool = any(map(opens_level, graph.nodes))

    @property
    def module(self) -> GraphModule:
        assert self.graph.owning_module is not None
        return self.graph.owning_module

    def pass_marker(self, node: Node) -> None:
        """What a guard in a block has shown does not hold after that block."""
        if node.target in (markers.otherwise, markers.end):
            self._tensors = self._outer_tensors.pop()
        if node.target in (markers.when, markers.otherwise, markers.repeat):
            self._outer_tensors.append(set(self._tensors))

    # Nodes

    def proxy(self, node: Node) -> Proxy:
        return cast(Proxy, fx.Proxy(node, self._tracer))

    def operand(self, argument: Argument) -> Operand:
        """`argument`, with each node in it replaced by a Proxy."""
        return map_arg(argument, cast(Callable[[Node], Argument], self.proxy))

    def call(self, function: Callable[..., object], *args: object, **kwargs: object) -> Proxy:
        """The arguments may hold nodes as well as Proxies."""
        keywords = {name: as_argument(value) for name, value in kwargs.items()}
        return self.proxy(self.graph.call_function(function, tuple(map(as_argument, args)), keywords))

    def disown(self, node: Node) -> None:
        """Lets `erase_unused` take a node that the graph came with."""
        self._kept.discard(node)

    def erase_unused(self) -> None:
        for node in reversed(list(self.graph.nodes)):
            if not (node.users or node in self._kept or node.target is keep):
                self.graph.erase_node(node)

    # Conditions

    def all_of(self, *conditions: Condition) -> Condition:
        return _combined(operator.and_, conditions, neutral=True)

    def any_of(self, *conditions: Condition) -> Condition:
        return _combined(operator.or_, conditions, neutral=False)

    def negated(self, condition: Condition) -> Condition:
        return self._not(condition) if isinstance(condition, Proxy) else not condition

    def _not(self, condition: Proxy) -> Proxy:
        return self.call(operator.eq, condition, False)  # TorchScript and unpickling cannot both read `not`

    def truth(self, value: Condition) -> Condition:
        """`bool(value)`. Python's own `assert` needs no conversion."""
        return value

    def counted(self, condition: Proxy) -> Proxy:
        """A bool as the number 0 or 1."""
        return condition

    def choose(
        self, condition: Condition, if_true: _IfTrue, if_false: _IfFalse
    ) -> Proxy | _IfTrue | _IfFalse:
        if not isinstance(condition, Proxy) or if_true is if_false:
            return if_false if condition is False else if_true
        return self.call(operator.getitem, [if_false, if_true], self.counted(condition))

    def is_none(self, value: object) -> Condition:
        if not isinstance(value, Proxy) or value.node in self._tensors:
            return value is None
        return self._is_none(value)

    def _is_none(self, value: Proxy) -> Proxy:
        return self.call(operator.is_, value, None)

    def is_autocasting(self, state: Sequence[Proxy]) -> Condition:
        """`state` holds tensors of the module."""
        kinds = ("cpu", "cuda", "mps", "xpu")
        return self.any_of(*(self.call(torch.is_autocast_enabled, kind) for kind in kinds))

    # Tensors

    def constant(self, data: object, dtype: torch.dtype) -> Proxy:
        """A tensor made at run time: a buffer would enter the `state_dict`, and `.half()` would round it."""
        return self.call(torch.tensor, data, dtype=dtype, device="cpu")

    def as_tensor(self, operand: Number) -> Proxy:
        """A tensor as it is, and a Python number as a tensor that holds it exactly."""
        plain = self.call(torch.as_tensor, operand)
        is_float = self.all_of(self.negated(self.call(torch.is_tensor, operand)), plain.is_floating_point())
        return self.call(torch.as_tensor, operand, dtype=self.choose(is_float, torch.float64, None))

    def dequantized(self, tensor: Proxy) -> Proxy:
        """A tensor that is not quantized stays as it is."""
        quantized = tensor.is_quantized
        unpacked = self.choose(quantized, tensor, self.constant(0.0, torch.float32)).dequantize()
        return self.choose(quantized, unpacked, tensor)

    def tensor_or_scalar(self, value: Proxy) -> Proxy:
        """A tensor as it is, and a tensor without axes for anything else."""
        return self.choose(self.call(torch.is_tensor, value), value, self.call(torch.zeros, []))

    def tensor(self, value: Proxy, optional: bool, message: str) -> tuple[Proxy, Condition]:
        """Asserts that `value` is a tensor. Returns one that is safe to read, and whether `value` is None."""
        if value.node in self._tensors:
            return value, False
        absent = optional and self.is_none(value)
        if optional:  # the stand-in has a rank that any row rule can read
            value = self._or_else(value, absent, self.call(torch.zeros, [1] * 8))
        else:
            self._tensors.add(value.node)
        self.require_type(self.call(torch.is_tensor, value), message)
        return value, absent

    def any_tensor(self, value: Proxy) -> tuple[Proxy, Condition]:
        """`value` if it is a tensor, and else one that is safe to read; and whether it is one."""
        if value.node in self._tensors:
            return value, True
        is_tensor = self.call(torch.is_tensor, value)
        return self.choose(is_tensor, value, self.call(torch.zeros, [1])), is_tensor

    def _or_else(self, value: Proxy, is_none: Condition, other: Proxy) -> Proxy:
        return self.choose(is_none, other, value)

    # Shapes

    def sizes(self, sizes: Sizes, like: Proxy) -> Proxy:
        """A sequence of sizes as the type that `like.shape` has, so that the two can be compared."""
        as_tuple = self.call(tuple, sizes) if isinstance(sizes, Proxy) else sizes
        return self.call(operator.add, like.shape[:0], as_tuple)

    def same_sizes(self, first: Proxy, second: Proxy) -> Proxy:
        return first == second

    def broadcast(self, first: Proxy, second: Proxy) -> tuple[Proxy, Proxy]:
        """Whether two shapes broadcast, and the shape that they give if so."""
        # Without a loop, the axes go side by side in tensors. `torch.broadcast_shapes` would raise.
        extra = self.call(len, first) - self.call(len, second)
        left = self.constant((1,) * -extra + self.call(tuple, first), torch.int64)
        right = self.constant((1,) * extra + self.call(tuple, second), torch.int64)
        merged = right.where(left == 1, left)
        return ((right == 1) | (right == merged)).all().item(), self.call(torch.Size, merged.tolist())

    # Assertions

    def message(self, origin: Origin, problem: str, assumed: bool) -> str:
        text = str(origin._replace(error=None).failure(problem, assumed))
        if origin.error is None or origin.error == VALIDATION_ERROR:  # which the user has not asked for
            return text
        self.lost_errors[origin.site.location] = None
        return f"{origin.error.partition(':')[2].partition('#')[0]}: {text}"

    def require(self, condition: Condition, message: str) -> None:
        """Asserts a bool."""
        if condition is not True:
            self._assert(condition, message, is_tensor=False)

    def require_type(self, condition: Condition, message: str) -> None:
        """Asserts a bool that tests the class of a value."""
        self.require(condition, message)

    def require_all(self, mask: Proxy, message: str, unless: Condition = False) -> None:
        """Asserts that a tensor is true everywhere."""
        verdict = mask.all()
        if self._has_levels:  # under `vmap` that is a verdict for each sample, which nothing can assert
            verdict = self.call(torch.func.debug_unwrap, verdict).all()
        if unless is not False:
            verdict = verdict | self.constant(unless, torch.bool)
        self._assert(verdict, message, is_tensor=True)

    def require_equal(self, first: Proxy, second: Proxy, message: str, unless: Condition) -> None:
        """Asserts that two tensors of one shape are equal."""
        if self._has_levels:
            self.require_all(first == second, message, unless)
        else:
            self.require(self.any_of(unless, first.equal(second)), message)

    def require_true(self, value: Proxy, message: str) -> None:
        """Asserts a value of unknown type: a tensor everywhere, and any other object by its truth."""
        is_tensor = self.call(torch.is_tensor, value)
        self.require(self.truth(self.choose(is_tensor, True, value)), message)
        self.require_all(self.choose(is_tensor, value, self.constant(True, torch.bool)), message)

    def require_gradient(self, tensor: Proxy, requires_grad: bool, message: str, unless: Condition) -> None:
        """Asserts that a tensor is detached, or that it requires grad wherever gradients are on."""
        attached: Condition = self.call(getattr, tensor, "requires_grad")
        if self._has_levels:  # vmap's tensors deny it
            attached = self.any_of(attached, self.call(torch.func.debug_unwrap, tensor).requires_grad)
        is_off = self.negated(self.call(torch.is_grad_enabled))
        holds = self.any_of(attached, is_off) if requires_grad else self.negated(attached)
        self.require(self.any_of(unless, holds), message)

    def pin(self, tensor: Proxy, rank: bool = False, dtype: bool = False, device: bool = False) -> None:
        """Announces a condition on these properties of a tensor, for a target that decides it only once."""

    def _assert(self, verdict: Condition, message: str, is_tensor: bool) -> None:
        self.statement(ASSERT, verdict, message)

    def statement(self, function: Callable[..., object], *args: object) -> Node:
        """A call that stays although nothing uses its result."""
        self._kept.add(node := self.call(function, *args).node)
        return node


def _combined(
    combine: Callable[[Condition, Condition], Condition], conditions: Sequence[Condition], neutral: bool
) -> Condition:
    if any(condition is (not neutral) for condition in conditions):
        return not neutral
    open_ones = [condition for condition in conditions if condition is not neutral]
    return functools.reduce(combine, open_ones) if open_ones else neutral
