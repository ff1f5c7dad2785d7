"""What an `nn.Module` keeps to itself: its tables of members and hooks, and the methods behind a call."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

Hook = Callable[..., object]
_Model = TypeVar("_Model")
_CONTAINERS: tuple[type[nn.Module], ...] = (
    nn.Sequential,
    nn.ModuleList,
    nn.ModuleDict,
    nn.ParameterList,
    nn.ParameterDict,
    nn.DataParallel,
)
# The tables in which a module keeps what it holds. Reading `__dict__` is the only way to see, copy and put
# back their exact contents without running a subclass's code.
PARAMETERS, BUFFERS, MODULES = "_parameters", "_buffers", "_modules"
MEMBER_TABLES: tuple[str, str, str] = (PARAMETERS, BUFFERS, MODULES)
UNSAVED_BUFFERS = "_non_persistent_buffers_set"
HOOK_TABLES: frozenset[str] = frozenset(
    name for name in vars(nn.Module()) if "_hooks" in name or name == UNSAVED_BUFFERS
)
# The hooks that a call of a module runs, and where torch keeps those that it runs for every module.
CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
GLOBAL_HOOKS: dict[str, dict[int, Hook]] = {
    name: getattr(nn.modules.module, f"_global{name}") for name in CALL_HOOKS
}
GLOBAL_FORWARD_HOOKS: tuple[dict[int, Hook], ...] = tuple(GLOBAL_HOOKS[name] for name in CALL_HOOKS[:2])
FULL_BACKWARD = "_is_full_backward_hook"  # one flag for all of a module's backward hooks
APPLY = "_apply"  # what a parent casts and moves its submodules with
# What `Module.__call__` ends in, hooks included. The stock tracer patches `__call__` itself.
MODULE_CALL = "_call_impl"
# What `Module.compile` leaves on a module, and no copy of it may have.
COMPILED_CALL = "_compiled_call_impl"
# What else `Module.__call__` reads from a module.
MODULE_MACHINERY: tuple[str, ...] = (MODULE_CALL, COMPILED_CALL, "_wrapped_call_impl", FULL_BACKWARD)


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Hook], dict[int, Hook]]:
    """A module's own hooks, before and after `forward`."""
    return module._forward_pre_hooks, module._forward_hooks


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a hook, its own or a global one, sees the inputs or outputs. torch lists them nowhere."""
    return any(forward_hook_tables(module)) or any(GLOBAL_FORWARD_HOOKS)


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def is_torchs_own(module: nn.Module) -> bool:
    """Whether it is a layer of torch's, which a graph calls as it is."""
    return (
        parametrize.type_before_parametrizations(module).__module__.startswith(("torch.nn.", "torch.ao.nn."))
        and type(module) is not nn.Module
        and not isinstance(module, _CONTAINERS)
        and "forward" not in vars(module)
    )


def give_parametrized_class(module: nn.Module) -> None:
    """The step of `register_parametrization` that gives a module a class of its own for the properties."""
    parametrize._inject_new_class(module)


def refresh_recurrent_layers(model: nn.Module) -> bool:
    """Has each recurrent layer list its weights again, as its next call would. Says if any had changed."""
    layers: list[Any] = [module for module in model.modules() if isinstance(module, nn.RNNBase)]
    stale = [layer for layer in layers if layer._weights_have_changed()]
    for layer in stale:
        layer._init_flat_weights()
    return bool(stale)


def uncompiled(model: _Model) -> _Model:
    """The module under the wrapper that `torch.compile` has made. Nothing public gives it."""
    wrapper = getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ())
    while isinstance(model, wrapper):
        model = model._orig_mod
    return model
