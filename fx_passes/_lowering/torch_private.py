"""The private torch APIs that only lowering uses."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.fx.node import has_side_effect
from torch.utils import _pytree
from torch.utils._contextlib import context_decorator

# The keys, indices and field names that lead to a tensor in a container.
Path: TypeAlias = tuple[object, ...]

# What `set_grad_enabled` calls when it is used as a decorator, which a graph then holds.
SET_GRAD_MODE: object = torch._C._set_grad_enabled
# `within(manager, function)` runs `function` in `with manager`. No public function does, and a saved module
# can call nothing of ours.
within: Callable[..., object] = context_decorator
_CHECK_ERRORS: Callable[..., None] = has_side_effect(
    torch.ops.aten._linalg_check_errors.default
)  # for torch 2.9


def _no_errors() -> torch.Tensor:
    return torch.zeros(0, dtype=torch.int32, device="cpu")


_NO_ERRORS: torch.Tensor = _no_errors()


def bar_onnx_exporter(words: str) -> None:
    """Does nothing. But export keeps it, ONNX lacks it, and the exporter's error shows its text."""
    # The strict export of torch 2.9 refuses a global tensor. A new one is one more step on each call.
    is_strict = torch.compiler.is_dynamo_compiling()
    _CHECK_ERRORS(_no_errors() if is_strict else _NO_ERRORS, words, is_matrix=False)


def assert_requires_grad_in_program(tensor: torch.Tensor, message: str) -> None:
    """Export would answer both questions once, so they go into its graph as TorchScript's operators."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot  # which loads sympy

    mode: Any = get_proxy_mode()
    tracer: Any = mode.tracer

    def add(function: object, *args: object, example: bool | None = True) -> object:
        proxy = tracer.create_proxy("call_function", function, args, {})
        proxy.node.meta["val"] = example
        return proxy

    slot: Any = get_proxy_slot(tensor.view_as(tensor), tracer)  # a constant has none of its own
    attached = add(torch.ops.prim.requires_grad.default, slot.proxy)
    holds = add(operator.le, add(torch.ops.aten.is_grad_enabled.default), attached)
    add(torch.ops.aten._assert_scalar.default, holds, message, example=None)


def hide_from_dynamo(function: Callable[..., object]) -> None:
    """`torch.compiler.disable` would give a wrapper, whose globals TorchScript takes for the function's."""
    from torch._dynamo.decorators import skip  # dynamo takes seconds to load

    skip(function)


# Export takes containers apart as pytrees, for which torch 2.9 has no public module.


def map_tensors(change: Callable[[torch.Tensor], object], tree: object) -> Any:
    return _pytree.tree_map_only(torch.Tensor, change, tree)


def map_leaves(change: Callable[[Path, object], object], tree: object) -> Any:
    return _pytree.tree_map_with_path(lambda keys, leaf: change(_path(keys), leaf), tree)


def tensors_by_path(tree: object) -> dict[Path, torch.Tensor]:
    """In the order of an exported file's inputs or outputs."""
    leaves = _pytree.tree_leaves_with_path(tree)
    return {_path(keys): leaf for keys, leaf in leaves if isinstance(leaf, torch.Tensor)}


def _path(keys: tuple[Any, ...]) -> Path:
    return tuple(getattr(key, dataclasses.fields(key)[0].name) for key in keys)


def is_fixed(size: int | torch.SymInt) -> bool:
    """Whether export has settled on one value. The public test would count a range of one value too."""
    return not isinstance(size, torch.SymInt) or bool(size.node.expr.is_number)
