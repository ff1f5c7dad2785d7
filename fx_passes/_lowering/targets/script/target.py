"""Lowering for `torch.jit.script`."""

import math
import operator
import typing
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.graph import PythonCode
from torch.fx.node import Argument, map_aggregate

from fx_passes._graph.calls import torch_call
from fx_passes._graph.guard_nodes import HasEntries, HasType, view
from fx_passes._graph.nodes import expression_text, replace_uses
from fx_passes._graph.operations import Result
from fx_passes._live.facts import is_number
from fx_passes._live.state_nodes import PLACE
from fx_passes._lowering.containers import draws
from fx_passes._lowering.emitter import NotLowerableError
from fx_passes._lowering.proxy import Condition, Number, Operand, Proxy, Sizes, as_argument
from fx_passes._lowering.targets.compiler import SCRIPTABLE, CompilerTarget, value_of
from fx_passes._lowering.targets.number_types import DECLARED
from fx_passes._lowering.targets.script import source
from fx_passes._lowering.targets.script.arithmetic import REFLECTED, ScriptArithmetic
from fx_passes._lowering.targets.script.inlining import TypedInliner
from fx_passes._lowering.targets.script.kinds import annotation_of
from fx_passes._lowering.targets.script.sequences import ends_of_range, whole_numbers
from fx_passes._lowering.targets.script.statements import drawn_here, required
from fx_passes._runtime.targets import numpy_number
from tensorlike._internal import stored_in, values_at

# Methods of a tensor that TorchScript knows only under another spelling.
_METHODS: dict[object, Callable[..., object]] = {
    "__invert__": lambda x: x.bitwise_not(),
    "__rsub__": lambda x, other: other - x,
    "__rdiv__": REFLECTED[operator.truediv],
    "__rtruediv__": REFLECTED[operator.truediv],
    "__rpow__": REFLECTED[pow],
    "__rmod__": REFLECTED[operator.mod],
    torch.ops.aten.detach.default: lambda x: x.detach(),
    "bool": lambda x: x.to(torch.bool),
}
_ONLY_FUNCTIONS = ("norm", "unique", "unique_consecutive")  # as methods, it lacks them or their keywords


class ScriptTarget(CompilerTarget):
    """TorchScript compiles the module's source, in which each value must have one static type."""

    name = "script"
    inliner = TypedInliner
    lost_regions = (torch.autocast, torch.inference_mode, torch.enable_grad, torch.set_grad_enabled)

    def refusal(self, node: Node) -> str | None:
        if node.op == "placeholder":
            return f"TorchScript has no {node.target}" if str(node.target).startswith("*") else None
        if node.op == "call_method" and node.target == "tolist":
            return "TorchScript cannot be told what tolist() gives; index the tensor"
        if node.target is values_at or isinstance(view(node), HasEntries):
            return (
                "TorchScript cannot be told what a container holds; trace with fx_passes.trace, which sees it"
            )
        if node.target is numpy_number:
            return f"TorchScript cannot call numpy.{node.args[0]}; compute it with math"
        return super().refusal(node)

    def prepare(self) -> None:
        """TorchScript must be told each input's type, which a graph from `trace` states as an assumption."""
        for node in self.graph.find_nodes(op="placeholder"):
            if any(user.target is type for user in node.users):
                node.type = _assumed_type(node)
            for user in list(node.users):
                guard = view(user)
                if node.type is not None:
                    continue
                if user.target is operator.is_ and isinstance(user.args[1], bool | None):
                    node.type = Tensor | None if user.args[1] is None else bool
                elif isinstance(guard, HasType) and guard.wants_tensor and not guard.admits_none:
                    node.args = ()  # a default is no tensor, so it would be rejected

    def respell(self, nodes: list[Node]) -> None:
        source.require_nested_regions(self.graph)
        for node in [node for node in nodes if draws(node, self.module)]:
            with self.graph.inserting_after(node):
                self.statement(drawn_here, node)
        super().respell(nodes)
        source.keep_regions_apart(self, self.types)
        source.keep_text_loadable(self)

    def _respelt(self, node: Node) -> Operand:
        args = [self.operand(argument) for argument in node.args]
        if node.target in _METHODS and not node.kwargs:
            return as_argument(_METHODS[node.target](*args))
        if node.target is range:
            return self.call(whole_numbers, *ends_of_range(node.args))
        is_copied_index = node.target == "copy" and all(_is_index(node, user) for user in node.users)
        if is_copied_index and hasattr(array := value_of(node.all_input_nodes[0]), "__array_interface__"):
            self.disown(node.all_input_nodes[0])
            return self.constant((index := torch.as_tensor(array)).tolist(), index.dtype)
        if node.op == "call_method" and node.target in _ONLY_FUNCTIONS and len(args) == 1:
            return self.call(getattr(torch, node.target), *args, **node.kwargs)
        if node.target is operator.add and () in node.args:  # TorchScript cannot type an empty shape
            return node.args[node.args[0] == ()]
        indexed, is_all = (
            args[0] if args else None,
            any(each is Ellipsis for each in list[object](node.args[1:2])),
        )
        # TorchScript takes the dots only beside another index.
        if is_all and node.target is operator.getitem and isinstance(indexed, Proxy):
            return as_argument(indexed.view_as(indexed))
        if is_all and node.target is operator.setitem:
            node.update_arg(1, (None, cast(Argument, ...)))
        if node.target not in (operator.is_, operator.is_not):
            return super()._respelt(node)
        if args[1] is None:
            same = self.is_none(args[0])
        elif self._are_apart(node.all_input_nodes):  # which TorchScript would merge if they are equal
            return node.target is operator.is_not
        else:
            same = self.call(operator.eq if isinstance(args[1], bool) else is_same, *args)
        return same if node.target is operator.is_ else self.negated(same)

    def _are_apart(self, values: list[Node]) -> bool:
        """Whether there are two, of which the later is a new tensor."""
        call = torch_call(max(values), self.module) if len(values) == 2 else None
        return call is not None and call.traits.result is Result.NEW_TENSOR and not call.writes

    def _respelt_arithmetic(self, node: Node) -> Operand:
        return ScriptArithmetic(self, self.types).respelt(node)

    @staticmethod
    def fault_in(module: GraphModule) -> str | None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # TorchScript is deprecated
            try:
                torch.jit.script(module)
            except Exception as error:  # noqa: BLE001  # its compiler raises many classes
                return "TorchScript says: " + str(error).strip().partition("\n")[0].rstrip(":.")
        return None

    @staticmethod
    def recompile(module: GraphModule, generate: Callable[[], PythonCode]) -> PythonCode:
        return source.recompile(module, generate)

    @classmethod
    def saved(cls, module: GraphModule) -> GraphModule:
        _freeze_settings(module)
        return super().saved(module)

    def truth(self, value: Operand) -> Proxy:
        return self.call(bool, value)

    def _is_none(self, value: Proxy) -> Proxy:
        return self.call(is_none, value)

    def constant(self, data: object, dtype: torch.dtype) -> Proxy:
        if dtype != torch.float64:
            return super().constant(data, dtype)
        # TorchScript's `tensor` takes floats through float32, and integers exactly.
        pairs = super().constant(map_aggregate(as_argument(data), _binary), torch.int64).double()
        return pairs.select(-1, 0) * pairs.select(-1, 1).exp2()

    def as_tensor(self, operand: Number) -> Proxy:
        return self.call(scripted_tensor, operand)

    def tensor_or_scalar(self, value: Proxy) -> Proxy:
        return self.as_tensor(value)

    def tensor(self, value: Proxy, optional: bool, message: str) -> tuple[Proxy, Condition]:
        if optional or value.node.type in (None, Tensor):
            return super().tensor(value, optional, message)
        tensor, absent = super().tensor(value, True, message)  # which gives it the type Tensor
        self.require(self.negated(absent), message)
        return tensor, False

    def any_tensor(self, value: Proxy) -> tuple[Proxy, Condition]:
        return value, True  # the inliner has decided the tests of any other value

    def _or_else(self, value: Proxy, is_none: Condition, other: Proxy) -> Proxy:
        return self.call(or_else, value, other)

    def sizes(self, sizes: Sizes, like: Proxy) -> Proxy:
        return like.shape[:0] + sizes

    def _assert(self, verdict: Condition, message: str, is_tensor: bool) -> None:
        self.statement(required, self.call(torch.is_nonzero, verdict) if is_tensor else verdict, message)

    def require_type(self, condition: Condition, message: str) -> None:
        """The compiler checks the types."""

    def require_true(self, value: Proxy, message: str) -> None:
        self.require_all(self.call(torch.as_tensor, value), message)


def _is_index(value: Node, user: Node) -> bool:
    return user.target in (operator.getitem, operator.setitem) and value not in (user.args[0], *user.args[2:])


def _assumed_type(value: Node) -> Any:
    """Also decides the tests of its type and of its parts' types, which the compiler takes over."""
    tests = [user for user in value.users if user.target is type]
    if (annotation := annotation_of(value)) is None:
        raise NotLowerableError(
            f"TorchScript has no type for {expression_text(value)}; pass tensors and numbers, "
            "or tuples of them, or lists or dicts whose items have one type",
            tests[0] if tests else value,
        )
    container = typing.get_origin(annotation)
    for user in list(value.users):
        if user in tests:
            for name in list(user.users):
                replace_uses(name, (container or annotation).__name__)
                value.graph.erase_node(name)
            value.graph.erase_node(user)
        elif container is dict and user.target is list:
            user.op, user.target = "call_method", "keys"
            with value.graph.inserting_after(user):
                user.replace_all_uses_with(keys := value.graph.call_function(list, ((),)))
            keys.args = (user,)
        elif container and user.target is operator.getitem and any(x.target is type for x in user.users):
            user.meta.update(
                {DECLARED: frozenset({part})} if (part := _assumed_type(user)) in (bool, int, float) else {}
            )
    return annotation


def _freeze_settings(module: GraphModule) -> None:
    """TorchScript can hold a number or a tensor, but no config object."""
    graph, values = module.graph, dict[Node, object]()
    for node in graph.nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif PLACE in node.meta:
            values[node] = node.target(values[node.args[0]], node.args[1])
    for node, value in reversed(values.items()):
        is_settable = node.op == "get_attr" and type(value) in (int, float)  # so it stays an attribute
        if is_number(value) and not is_settable:
            replace_uses(node, getattr(value, "item", lambda value=value: value)())
        elif isinstance(value, Tensor) and node.op != "get_attr":
            module.register_buffer(name := f"_{node.name}", value, persistent=False)
            with graph.inserting_before(node):
                node.replace_all_uses_with(graph.get_attr(name))
        if not node.users:
            graph.erase_node(node)


def _binary(number: Argument) -> list[int]:
    """The integers for which `number == digits * 2**exponent`."""
    assert isinstance(number, (int, float))
    if math.isinf(number):
        return [int(math.copysign(1, number)), 2000]
    exponent = max(math.frexp(number)[1] - 53, -1074)
    return [int(math.ldexp(number, -exponent)), exponent]


@stored_in(SCRIPTABLE)
def is_none(value: Tensor | None) -> bool:
    return value is None


@stored_in(SCRIPTABLE)
def is_same(first: Tensor, second: Tensor) -> bool:
    return first is second


@stored_in(SCRIPTABLE)
def or_else(value: Tensor | None, other: Tensor) -> Tensor:
    return other if value is None else value


@stored_in("fx_passes._lowering.elements")
def scripted_tensor(operand: Any) -> Tensor:  # TorchScript knows `Any`, and not `object`
    if isinstance(operand, Tensor):
        return operand
    if isinstance(operand, float):
        return torch.full([], operand, dtype=torch.float64)
    if isinstance(operand, int):
        return torch.full([], operand, dtype=torch.int64)
    raise TypeError("a bound must be a tensor, a float or an int")
