"""Every use of a private torch API in this package, so that a new torch release changes one file."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook, its own or a global one, sees the inputs or outputs. torch lists them nowhere."""
    shared = torch.nn.modules.module
    tables = (shared._global_forward_hooks, shared._global_forward_pre_hooks)
    return any((module._forward_hooks, module._forward_pre_hooks, *tables))


# The assertions that survive saving. TorchScript drops `_assert_async`, and export cannot read a tensor
# for `_assert` or keep a condition on sizes without `_assert_scalar`. None has a public name.
ASSERT: Callable[..., None] = torch._assert
ASSERT_SCALAR: Any = torch.ops.aten._assert_scalar.default
ASSERT_TENSOR: Any = torch.ops.aten._assert_async.msg


def spare_from_elimination(module: torch.nn.Module) -> None:
    """Makes dead-code elimination keep the calls of `module`. `has_side_effect` takes only functions."""
    vars(module)["_is_impure"] = True


def forget_tracer(module: torch.fx.GraphModule) -> None:
    """A saved module names the class that traced it, and loading imports that class."""
    module.graph._tracer_cls = module._tracer_cls = None


# The tables in which a module keeps what it holds. Reading `__dict__` is the only way to see, copy and put
# back their exact contents without running a subclass's code.
BUFFERS = "_buffers"
MEMBER_TABLES: tuple[str, str, str] = ("_parameters", BUFFERS, "_modules")
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
HOOK_TABLES: frozenset[str] = frozenset(
    name for name in vars(torch.nn.Module()) if "_hooks" in name or name == UNSAVED_BUFFERS
)
# What `Module.__call__` ends in, hooks included. The stock tracer patches `__call__` itself.
MODULE_CALL = "_call_impl"
# Where a distribution checks a sample, and the attribute behind its read-only `batch_shape`.
VALIDATE_SAMPLE, BATCH_SHAPE = "_validate_sample", "_batch_shape"
# Where a GraphModule keeps its graph. The public setter generates the code again.
GRAPH = "_graph"
# How `checkpoint(use_reentrant=False)` sets up recomputation. Users bind `checkpoint` itself at import.
CHECKPOINT_STEPS = ("_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl")
# `torch.from_numpy` and the legacy constructors show only as these operators.
LIFT_FRESH: object = torch.ops.aten.lift_fresh.default
UNSEEN_CONSTRUCTORS: tuple[object, ...] = (torch.ops.aten.empty.memory_format, torch.ops.aten.detach.default)
# The context managers that change what operations do, and the arguments that make one again.
REGIONS: dict[type[Any], Callable[[Any], tuple[Any, ...]]] = {
    torch.no_grad: lambda manager: (),
    torch.enable_grad: lambda manager: (),
    torch.set_grad_enabled: lambda manager: (manager.mode,),
    torch.inference_mode: lambda manager: (manager.mode,),
    torch.autocast: lambda m: (m.device, m.fast_dtype, m._enabled, m._cache_enabled),
    torch.autograd.graph.saved_tensors_hooks: lambda manager: (manager.pack_hook, manager.unpack_hook),
}


def forward_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """A module's own hooks, before and after `forward`."""
    return module._forward_pre_hooks, module._forward_hooks


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


class EagerDispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]  # as torch's class is
    """The only way to see which operators write or draw. By default it imports dynamo, which is slow."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def operator_arguments(operator: Any) -> list[tuple[str, bool]]:
    """The name of each argument of an ATen operator, and whether the operator writes to it."""
    return [(argument.name, argument.is_write) for argument in operator._schema.arguments]


def unobserved() -> "AbstractContextManager[object, Any]":
    """Hides the tracer's own use of tensors from every torch function mode."""
    return torch._C.DisableTorchFunction()


def version_restorer(tensor: torch.Tensor) -> Callable[[], object]:
    """Undoing an in-place change must undo its count too, or a pending `backward` would fail."""
    if tensor.is_inference():
        return lambda: None
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor).__exit__


_in_inference_mode: Callable[[], bool] = torch.is_inference_mode_enabled  # the tracer patches that name


def inside_autograd_function() -> bool:
    """Its `forward` is the one place where torch turns forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled() and not _in_inference_mode()


def qualified_name(target: Callable[..., Any]) -> str:
    """The name under which generated code calls a node's target."""
    return torch.fx.node._get_qualified_name(target)


def python_source_of(script: object) -> Callable[..., Any] | None:
    """The function that `torch.jit.script` compiled, which it keeps for dynamo."""
    source: Callable[..., Any] | None = getattr(script, "_torchdynamo_inline", None)
    return source


def stock_wrapped_functions() -> list[object]:
    """Those that `torch.fx.wrap` has been called on. torch lists them nowhere."""
    places = torch.fx._symbolic_trace._wrapped_fns_to_patch
    return [namespace.get(name) for (_, name), namespace in places.items()]


# No mode sees `vmap` or `grad` as one call. They open a level with these, and move tensors in and out of it.
TRANSFORM_LEVELS = ("vmap_increment_nesting", "grad_increment_nesting", "enable_inplace_requires_grad")
TRANSFORM_WRAPPERS = ("_add_batch_dim", "_remove_batch_dim", "_wrap_for_grad", "_unwrap_for_grad")


class SymNodeOf:
    """The `node` that torch expects on a symbolic number. Asking it for the value calls `pin`."""

    shape_env: None = None

    def __init__(self, example: object, pin: Callable[[], object]) -> None:
        self._kind: str = f"is_{type(example).__name__}"
        self._pin = pin

    def __getattr__(self, name: str) -> Any:
        if name in ("expr", "hint"):
            return self._pin()
        if name.startswith("is_"):
            return lambda: name in (self._kind, "is_constant")
        if name.startswith(("guard_", "expect_", "statically_", "constant_", "maybe_as_", "int_", "bool_")):
            return lambda *place: self._pin()
        raise AttributeError(f"torch asked a traced number for {name}")


# The classes of ATen's and custom operators have no public name.
OPERATOR_TYPES: tuple[type[Any], ...] = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def definition_site(graph: torch.fx.Graph) -> tuple[str, int, str]:
    """Where the traced function starts, which the stock tracer notes only for its generated code."""
    fields = graph._co_fields
    return fields.get("co_filename", ""), fields.get("co_firstlineno", 0), fields.get("co_name", "")


# The public `is_autocast_enabled` asks about one type of device at a time. This one leaves out only "mps".
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
