"""Every use of a private torch API in this package, so that a new torch release changes one file."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.utils import parametrize
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils._python_dispatch import TorchDispatchMode

from tensorlike._internal import inline_only

Hook = Callable[..., object]
_Model = TypeVar("_Model")
_CONTAINERS: tuple[type[torch.nn.Module], ...] = (
    torch.nn.Sequential,
    torch.nn.ModuleList,
    torch.nn.ModuleDict,
    torch.nn.ParameterList,
    torch.nn.ParameterDict,
    torch.nn.DataParallel,
)


def has_forward_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook, its own or a global one, sees the inputs or outputs. torch lists them nowhere."""
    shared = torch.nn.modules.module
    tables = (shared._global_forward_hooks, shared._global_forward_pre_hooks)
    return any((module._forward_hooks, module._forward_pre_hooks, *tables))


# The assertions that survive saving. TorchScript drops `_assert_async`, and export cannot read a tensor
# for `_assert` or keep a condition on sizes without `_assert_scalar`. None has a public name.
ASSERT: Callable[..., None] = torch._assert
ASSERT_SCALAR: Callable[..., None] = torch.ops.aten._assert_scalar.default
ASSERT_TENSOR: Callable[..., None] = torch.ops.aten._assert_async.msg


def spare_from_elimination(module: torch.nn.Module) -> None:
    """Makes dead-code elimination keep the calls of `module`. `has_side_effect` takes only functions."""
    vars(module)["_is_impure"] = True


def forget_tracer(module: torch.fx.GraphModule) -> None:
    """A saved module names the class that traced it, and loading imports that class."""
    module.graph._tracer_cls = module._tracer_cls = None


# The tables in which a module keeps what it holds. Reading `__dict__` is the only way to see, copy and put
# back their exact contents without running a subclass's code.
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
MEMBER_TABLES: tuple[str, str, str] = (PARAMETERS, BUFFERS, MODULES)
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
HOOK_TABLES: frozenset[str] = frozenset(
    name for name in vars(torch.nn.Module()) if "_hooks" in name or name == UNSAVED_BUFFERS
)
# What `Module.__call__` ends in, hooks included. The stock tracer patches `__call__` itself.
MODULE_CALL = "_call_impl"
# What `Module.compile` leaves on a module, and no copy of it may have.
COMPILED_CALL = "_compiled_call_impl"
# What else `Module.__call__` reads from a module.
MODULE_MACHINERY: tuple[str, ...] = (
    MODULE_CALL,
    "_compiled_call_impl",
    "_wrapped_call_impl",
    "_is_full_backward_hook",
)
# Where a distribution checks a sample, and the attribute behind its read-only `batch_shape`.
VALIDATE_SAMPLE, BATCH_SHAPE = "_validate_sample", "_batch_shape"
# The hooks that a call of a module runs, and where torch keeps those that it runs for every module.
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS: dict[str, dict[int, Hook]] = {
    name: getattr(torch.nn.modules.module, f"_global{name}") for name in CALL_HOOKS
}
# Where a GraphModule keeps its graph, whose public setter generates the code again, and that code.
GRAPH = "_graph"
GENERATED = ("_code", "_lineno_map", "_prologue_start")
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


def forward_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Hook], dict[int, Hook]]:
    """A module's own hooks, before and after `forward`."""
    return module._forward_pre_hooks, module._forward_hooks


def is_torchs_own(module: torch.nn.Module) -> bool:
    """Whether it is a layer of torch's, which a graph calls as it is."""
    return (
        type_before_parametrizations(module).__module__.startswith(("torch.nn.", "torch.ao.nn."))
        and type(module) is not torch.nn.Module
        and not isinstance(module, _CONTAINERS)
        and "forward" not in vars(module)
    )


_Module: Any = torch.nn.Module
_STOCK_CALL: object = _Module._call_impl
_ANY_GLOBAL_HOOKS: tuple[dict[int, Hook], ...] = tuple(GLOBAL_HOOKS.values())
_is_jit_tracing: Callable[[], object] = torch._C._get_tracing_state
FULL_BACKWARD = "_is_full_backward_hook"  # one flag for all of a module's backward hooks
APPLY = "_apply"  # what a parent casts and moves its submodules with


class _HookRunner(torch.nn.Module):
    """Runs a model's hooks around another `forward`, and hands them the model."""

    def __init__(self, model: torch.nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        own = vars(self)
        own.update({name: getattr(model, name) for name in (*sorted(HOOK_TABLES), FULL_BACKWARD)})
        own.update(model=model, forward=forward)
        for name in CALL_HOOKS:
            own[name] = {key: functools.partial(self._relay, hook) for key, hook in own[name].items()}

    def _relay(self, hook: Callable[..., Any], _: object, *args: Any) -> Any:
        return hook(self.model, *args)


class SharesState(torch.fx.GraphModule):
    """torch calls, saves and loads a module through private methods, which a model may override."""

    _shares_hooks: bool = True  # false if the model's hooks are in the graph, or do not apply to it

    @property
    def _followed_model(self) -> torch.nn.Module | None:
        """The module whose state this one runs on."""
        raise NotImplementedError

    def _additions(self) -> torch.nn.Module:
        """A module with what has been added for the graph."""
        raise NotImplementedError

    def _is_held_by_model(self) -> bool:
        raise NotImplementedError

    # As a frame of its own, all traced modules would share its limit of recompilations.
    @functools.partial(inline_only, callees_too=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Without hooks or a tracer it goes straight to `forward`, which pays for the look at the hooks."""
        own, is_compiling = self.__dict__, is_dynamo_compiling()
        if is_compiling or (
            _Module.__call__ is _Module._wrapped_call_impl and _Module._call_impl is _STOCK_CALL
        ):
            if (
                own["_forward_hooks"]
                or own["_forward_pre_hooks"]
                or own["_backward_hooks"]
                or own["_backward_pre_hooks"]
            ):
                if self._shares_hooks:
                    return _HookRunner(source_of(self), self.forward)(*args, **kwargs)
                if own["_backward_hooks"]:
                    own[FULL_BACKWARD] = getattr(own["_backward_hooks"], FULL_BACKWARD, own[FULL_BACKWARD])
            elif not (
                is_compiling or any(_ANY_GLOBAL_HOOKS) or "_compiled_call_impl" in own or _is_jit_tracing()
            ):
                return self.forward(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def _set_kind_of_backward_hooks(self, are_full: bool) -> None:
        """The flag must be wherever the table is, which is the model's or that of a pass's input."""
        vars(self)[FULL_BACKWARD] = are_full
        vars(source_of(self) if self._shares_hooks else self._backward_hooks)[FULL_BACKWARD] = are_full

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        for module in (source_of(self), self._additions()):
            module._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        """For a parent's `load_state_dict`. The model would take what has been added for unexpected."""
        self._is_held_by_model()  # before torch walks the submodules
        loader: Any = super() if self._additions().state_dict() else self._followed_model
        loader._load_from_state_dict(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> Any:
        """A replica gets other tensors, which must not go into the model's tables."""
        return _Module._replicate_for_data_parallel(self)


def source_of(module: torch.nn.Module) -> torch.nn.Module:
    """The module that holds the state and the `training` flag, which for a traced one is its model."""
    while isinstance(module, SharesState) and module._followed_model is not None:
        module = module._followed_model
    return module


def give_parametrized_class(module: torch.nn.Module) -> None:
    """The step of `register_parametrization` that gives a module a class of its own for the properties."""
    parametrize._inject_new_class(module)


def refresh_recurrent_layers(model: torch.nn.Module) -> bool:
    """A call of one begins by listing its weights again if any was replaced. Says whether any was."""
    layers: list[Any] = [module for module in model.modules() if isinstance(module, torch.nn.RNNBase)]
    stale = [layer for layer in layers if layer._weights_have_changed()]
    for layer in stale:
        layer._init_flat_weights()
    return bool(stale)


def is_faking() -> bool:
    """Whether operations give fake tensors, as under export and `FakeTensorProp`."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def is_fake(value: object) -> bool:
    return isinstance(value, torch.Tensor) and torch._subclasses.fake_tensor.is_fake(value)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


class EagerDispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]  # as torch's class is
    """The only way to see which operators write or draw. By default it imports dynamo, which is slow."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def uncompiled(model: _Model) -> _Model:
    """The module under the wrapper that `torch.compile` has made. Nothing public gives it."""
    wrapper = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    while isinstance(model, wrapper):
        model = model._orig_mod
    return model


def without_compiling() -> "AbstractContextManager[object, bool | None]":
    """Compiled code runs as it is written. The public switch would import dynamo, which is slow."""
    is_loaded = "torch._dynamo" in sys.modules and not torch.compiler.is_compiling()
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def operator_arguments(operator: Any) -> list[tuple[str, bool]]:
    """The name of each argument of an ATen operator, and whether the operator writes to it."""
    return [(argument.name, argument.is_write) for argument in operator._schema.arguments]


def unobserved() -> "AbstractContextManager[object, None]":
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


def qualified_name(target: Callable[..., object]) -> str:
    """The name under which generated code calls a node's target."""
    return torch.fx.node._get_qualified_name(target)


def python_source_of(script: object) -> Callable[..., object] | None:
    """The function that `torch.jit.script` compiled, which it keeps for dynamo."""
    return getattr(script, "_torchdynamo_inline", None)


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

    def __getattr__(self, name: str) -> object:
        if name in ("expr", "hint"):
            return self._pin()
        if name.startswith("is_"):
            return lambda: name in (self._kind, "is_constant")
        if name.startswith(("guard_", "expect_", "statically_", "constant_", "maybe_as_", "int_", "bool_")):
            return lambda *place: self._pin()
        raise AttributeError(f"torch asked a traced number for {name}")


# The classes of ATen's and custom operators have no public name.
Operator: TypeAlias = torch._ops.OpOverload
OPERATOR_TYPES: tuple[type[object], ...] = (Operator, torch._ops.OpOverloadPacket)


def definition_site(graph: torch.fx.Graph) -> tuple[str, int, str]:
    """Where the traced function starts, which the stock tracer notes only for its generated code."""
    fields = graph._co_fields
    return fields.get("co_filename", ""), fields.get("co_firstlineno", 0), fields.get("co_name", "")


# The public `is_autocast_enabled` asks about one type of device at a time. This one leaves out only "mps".
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
