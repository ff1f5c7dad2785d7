"""Makes dead-code elimination keep the call of a submodule that holds a guard, as after `split_module`."""

from types import FunctionType, ModuleType

from torch import nn
from torch.fx import GraphModule, Node

from tensorlike._base.bytecode import names_in
from tensorlike._base.targets import NodeTarget
from tensorlike._base.torch_private import ASSERT, answer_for_purity, is_impure

_PACKAGE = "tensorlike"


def holds_a_guard(module: nn.Module) -> bool:
    """Whether calling the module may run a guard. A wrong yes only keeps a call whose result is unused."""
    if isinstance(module, GraphModule):
        return any(_is_guard(node, module) for node in module.graph.nodes)
    return _uses_guards(getattr(type(module), "forward", None)) or any(map(is_impure, module.children()))


def _is_guard(node: Node, owner: GraphModule) -> bool:
    if node.op == "call_module":
        return is_impure(owner.get_submodule(str(node.target)))
    is_operator = getattr(node.target, "namespace", None) == _PACKAGE
    return node.op == "call_function" and (
        NodeTarget.of(node.target).is_guard or node.target is ASSERT or is_operator
    )


def _uses_guards(forward: object) -> bool:
    """For a layer that was kept as one call: whether its `forward` is `@checked`, or names this library."""
    if not isinstance(forward, FunctionType):
        return False
    named = [forward.__globals__.get(name) for name in names_in(forward.__code__)]
    return hasattr(forward, "_tensorlike_contract") or any(map(_is_ours, named))


def _is_ours(value: object) -> bool:
    owner = value if isinstance(value, (FunctionType, type)) else type(value)
    home = value.__name__ if isinstance(value, ModuleType) else owner.__module__
    return str(home).partition(".")[0] == _PACKAGE


answer_for_purity(holds_a_guard)
