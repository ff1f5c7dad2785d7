"""Every use of a private torch API in this package, so that a new torch release changes one file."""

import functools
import importlib
import sys
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any, Protocol, TypeVar, cast

import torch
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import _symbolic_trace
from torch.fx.proxy import Attribute

Function = TypeVar("Function", bound=Callable[..., Any])


class Decorator(Protocol):
    def __call__(self, function: Function, /) -> Function: ...


# A module's children in declaration order. The public iterators drop repeats and None, and cannot be written.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def module_tables(module: torch.nn.Module) -> list[Any]:
    return [getattr(module, name) for name in MODULE_TABLES]


def pytree_node(cls: type[Any]) -> Any:
    """How `cls` was registered as a pytree node, or None. torch 2.9 has no public pytree module."""
    return torch.utils._pytree.SUPPORTED_NODES.get(cls)


def other_storage_users(tensor: torch.Tensor) -> int:
    """How many tensors besides `tensor` use its storage. Only torch's own reference count knows."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 2  # `tensor` and `storage` hold one each


def is_held_by_torch(tensor: Any) -> bool:
    """Whether torch's C++ side refers to this very tensor: as a `.grad`, or saved for backward."""
    return bool(tensor._use_count() > 1)


def is_view(tensor: torch.Tensor) -> bool:
    """Whether `tensor` keeps a base alive. There is no public way to ask."""
    return tensor._is_view()


def storage_identity(tensor: torch.Tensor) -> int:
    """Tells storages apart where they have no address, as for meta and fake tensors."""
    return int(tensor.untyped_storage()._cdata)


def inner_tensors(tensor: Any) -> list[torch.Tensor] | None:
    """The dense tensors that hold a sparse tensor's or a wrapper subclass's data; None for other tensors."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for part in inner if isinstance(part, torch.Tensor)]
    if tensor.layout == torch.sparse_coo:
        return [tensor._values(), tensor._indices()]  # the public methods refuse uncoalesced tensors
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]
    return None


def compile_time(cache: int = 0) -> Decorator:
    """Makes dynamo run a function and take its result as a constant. `cache` bounds a cache of results.

    This is `torch.compiler.assume_constant_result`, which would take a second to import dynamo.
    """

    def decorate(function: Function) -> Function:
        marked: Any = function
        if cache:
            cached = functools.lru_cache(cache)(function)
            marked = functools.wraps(function)(lambda *args: cached(*args))
            del marked.__wrapped__
        marked._dynamo_marked_constant = True
        return cast(Function, marked)

    return decorate


def inline_only(function: Function, callees_too: bool = True) -> Function:
    """Stops dynamo from compiling `function` as a frame of its own after a graph break; it still inlines it.

    One function serves every guard, so it would soon hit the recompile limit. `torch.compiler.disable`
    would forbid inlining as well.
    """
    action = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(action.SKIP, action.SKIP if callees_too else action.DEFAULT)
    eval_frame.set_code_exec_strategy(cast(FunctionType, function).__code__, strategy)
    return function


def dynamo_stack() -> traceback.StackSummary:
    """The frames that dynamo is tracing, which are not on Python's stack."""
    stack: traceback.StackSummary = torch._guards.TracingContext.extract_stack()
    return stack


def is_stock_tracing() -> bool:
    """Whether an FX tracer is running. The public `is_fx_tracing` warns, and is true under export too."""
    return _symbolic_trace.is_fx_symbolic_tracing() and not is_intercepted()


def is_intercepted() -> bool:
    """Whether a dispatch mode (fake tensors, make_fx) or a torch.func transform hides the data."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._are_functorch_transforms_active()


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_recording_operators() -> bool:
    """Whether make_fx, export or AOTAutograd is recording ATen operators."""
    proxy_tensor = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxy_tensor is not None and proxy_tensor.get_proxy_mode() is not None


def keep_under_inductor(operator: Any) -> None:
    """Inductor used to drop an operator that has no result, unless it was among torch's ordered effects."""
    if not hasattr(torch._library.utils, "is_impure"):  # through which it now honours `has_side_effect`
        effects: Any = importlib.import_module("torch._higher_order_ops.effects")
        effects._register_effectful_op(operator, effects._EffectType.ORDERED)


def assert_symbolic(condition: Any, message: str) -> None:
    """Keeps a condition on sizes in a captured graph. Export needs the operator, and inductor the check."""
    torch.ops.aten._assert_scalar.default(condition, message)
    cast(Any, torch)._check(condition)


def assert_metadata(tensor: torch.Tensor, rank: bool, dtype: bool, device: bool) -> None:
    """Makes a graph of ATen operators reject what differs from `tensor`, which it otherwise would not."""
    torch.ops.aten._assert_tensor_metadata.default(
        tensor.permute(list(range(tensor.ndim)))
        if rank
        else tensor,  # its `size=` cannot take symbolic sizes
        dtype=tensor.dtype if dtype else None,
        device=tensor.device if device else None,
    )


def with_all_arguments_positional(function: Any, count: int) -> Callable[..., Any]:
    """What the stock tracer does to a root function, so that one Proxy can stand for `*args`."""
    return _symbolic_trace._patch_function(function, count)


def has_no_node_yet(value: object) -> bool:
    """Whether `value` is an attribute Proxy whose node will be created on first use."""
    return isinstance(value, Attribute) and value._node is None
