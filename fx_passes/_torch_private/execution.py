"""How torch runs an operation: its operators, modes, regions, transforms and symbolic numbers."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator, nullcontext
from typing import Any, TypeAlias

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from tensorlike._internal import compile_time

# The classes of ATen's and custom operators have no public name.
Operator: TypeAlias = torch._ops.OpOverload
OPERATOR_TYPES: tuple[type[object], ...] = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
# The assertions that survive saving. TorchScript drops `_assert_async`, and export cannot read a tensor
# for `_assert` or keep a condition on sizes without `_assert_scalar`. None has a public name.
ASSERT: Callable[..., None] = torch._assert
ASSERT_SCALAR: Callable[..., None] = torch.ops.aten._assert_scalar.default
ASSERT_TENSOR: Callable[..., None] = torch.ops.aten._assert_async.msg
# How `checkpoint(use_reentrant=False)` sets up recomputation. Users bind `checkpoint` itself at import.
CHECKPOINT_STEPS = ("_checkpoint_without_reentrant_generator", "_checkpoint_without_reentrant_generator_impl")
# `torch.from_numpy` and the legacy constructors show only as these operators.
LIFT_FRESH: object = torch.ops.aten.lift_fresh.default
UNSEEN_CONSTRUCTORS: tuple[object, ...] = (torch.ops.aten.empty.memory_format, torch.ops.aten.detach.default)
# The context managers that change what operations do, and the arguments that make one again.
REGIONS: dict[type[object], Callable[[Any], tuple[object, ...]]] = {
    torch.no_grad: lambda manager: (),
    torch.enable_grad: lambda manager: (),
    torch.set_grad_enabled: lambda manager: (manager.mode,),
    torch.inference_mode: lambda manager: (manager.mode,),
    torch.autocast: lambda m: (m.device, m.fast_dtype, m._enabled, m._cache_enabled),
    torch.autograd.graph.saved_tensors_hooks: lambda manager: (manager.pack_hook, manager.unpack_hook),
}
_in_inference_mode: Callable[[], bool] = torch.is_inference_mode_enabled  # the tracer patches that name
# No mode sees `vmap` or `grad` as one call. They open a level with these, and move tensors in and out of it.
TRANSFORM_LEVELS = ("vmap_increment_nesting", "grad_increment_nesting", "enable_inplace_requires_grad")
TRANSFORM_WRAPPERS = ("_add_batch_dim", "_remove_batch_dim", "_wrap_for_grad", "_unwrap_for_grad")
# The public `is_autocast_enabled` asks about one type of device at a time. This one leaves out only "mps".
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
# How many dispatch modes see each operator. No public function tells.
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
# Hides operators from those modes.
undispatched: Callable[[], ContextDecorator] = _disable_current_modes
_Block: TypeAlias = "Callable[[], AbstractContextManager[object, bool | None]]"
# The same without its cost, for ordinary tensors only, since it also hides operators from subclasses.
without_dispatch_modes: _Block = torch._C._DisableTorchDispatch
# Hides the tracer's own use of tensors from every torch function mode.
unobserved: _Block = torch._C.DisableTorchFunction
_is_grad_enabled: Callable[[], bool] = torch.is_grad_enabled  # the tracer patches that name


def is_faking() -> bool:
    """Whether operations give fake tensors, as under export and `FakeTensorProp`."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_view(tensor: torch.Tensor) -> bool:
    """Whether a tensor keeps a base alive. There is no public way to ask."""
    return tensor._is_view()


def is_fake(value: object) -> bool:
    return isinstance(value, torch.Tensor) and torch._subclasses.fake_tensor.is_fake(value)


class EagerDispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]  # as torch's class is
    """The only way to see which operators write or draw. By default it imports dynamo, which is slow."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def without_compiling() -> "AbstractContextManager[object, bool | None]":
    """Runs compiled code as it is written. The public switch would import dynamo, which is slow."""
    is_loaded = "torch._dynamo" in sys.modules and not torch.compiler.is_compiling()
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def operator_arguments(operator: Operator) -> list[tuple[str, bool]]:
    """The name of each argument of an ATen operator, and whether the operator writes to it."""
    return [(argument.name, argument.is_write) for argument in operator._schema.arguments]


def with_gradients() -> "AbstractContextManager[object, bool | None]":
    """As `torch.enable_grad`, which is slow while a trace has patched it."""
    return nullcontext() if _is_grad_enabled() else torch.enable_grad()


def function_modes() -> list[object]:
    """The modes that see torch's functions. No public function lists them."""
    return [*map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))]


def gradient_modes() -> tuple[bool, bool] | None:
    """Whether gradients are on, and inference mode. None under autocast, or with forward-mode gradients."""
    is_special = is_any_autocast_enabled() or torch.autograd.forward_ad._current_level >= 0
    return None if is_special else (_is_grad_enabled(), _in_inference_mode())


def version_restorer(tensor: torch.Tensor) -> Callable[[], object]:
    """A function that undoes the count of in-place changes, without which a pending `backward` would fail."""
    if tensor.is_inference():
        return lambda: None
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor).__exit__


def inside_autograd_function() -> bool:
    """Whether a custom function's `forward` runs, the one place where forward-mode gradients are off."""
    return not torch._C._is_fwd_grad_enabled() and not _in_inference_mode()


def python_source_of(script: object) -> Callable[..., object] | None:
    """The function that `torch.jit.script` compiled, which it keeps for dynamo."""
    return getattr(script, "_torchdynamo_inline", None)


class SymNodeOf:
    """The `node` that torch expects on a symbolic number. Asking it for the value calls `pin`."""

    shape_env: None = None

    def __init__(self, example: object, pin: Callable[[], object]) -> None:
        self._kind: str = f"is_{type(example).__name__}"
        self._pin = pin

    def __getattr__(self, name: str) -> object:
        if name in ("expr", "hint"):
            return self._pin()
        if name.startswith("is_"):
            return lambda: name in (self._kind, "is_constant")
        if name.startswith(("guard_", "expect_", "statically_", "constant_", "maybe_as_", "int_", "bool_")):
            return lambda *place: self._pin()
        raise AttributeError(f"torch asked a traced number for {name}")


@compile_time()
def compiles_regions() -> bool:
    """Whether dynamo has `fullgraph=True`, or a backend that is known to end a region after an error."""
    tracer = sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()
    backend = getattr(tracer.output.compiler_fn, "compiler_name", None)
    return bool(tracer.one_graph) or backend in ("inductor", "aot_eager")
