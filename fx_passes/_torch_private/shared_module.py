"""`SharesState`: the private methods through which torch calls, saves and loads a traced module."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from fx_passes._torch_private.modules import CALL_HOOKS, FULL_BACKWARD, GLOBAL_HOOKS, HOOK_TABLES, Hook
from tensorlike._internal import inline_only

_Module: Any = torch.nn.Module
_STOCK_CALL: object = _Module._call_impl
_ANY_GLOBAL_HOOKS: tuple[dict[int, Hook], ...] = tuple(GLOBAL_HOOKS.values())
_is_jit_tracing: Callable[[], object] = torch._C._get_tracing_state


class _HookRunner(torch.nn.Module):
    """Runs a model's hooks around another `forward`, and hands them the model."""

    def __init__(self, model: torch.nn.Module, forward: Callable[..., object]) -> None:
        super().__init__()
        own = vars(self)
        own.update({name: getattr(model, name) for name in (*sorted(HOOK_TABLES), FULL_BACKWARD)})
        own.update(model=model, forward=forward)
        for name in CALL_HOOKS:
            own[name] = {key: functools.partial(self._relay, hook) for key, hook in own[name].items()}

    def _relay(self, hook: Hook, _: object, *args: object) -> object:
        return hook(self.model, *args)


class SharesState(torch.fx.GraphModule):
    """The base of the modules that run on a model's state. It passes on what the model may override."""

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
    def __call__(self, *args: object, **kwargs: object) -> Any:
        """Goes straight to `forward` if there is no hook and no tracer, which pays for asking."""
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

    def _save_to_state_dict(self, *args: object, **kwargs: object) -> None:
        for module in (source_of(self), self._additions()):
            module._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: object, **kwargs: object) -> None:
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
