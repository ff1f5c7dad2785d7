"""The patches that record what a torch function mode cannot see."""

import contextlib
import functools
import inspect
import random
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, cast

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fx_passes._sandbox.code.diagnostics import DRAW_WITH_TORCH
from fx_passes._sandbox.code.sites import is_users_module
from fx_passes._sandbox.code.usage import Usage
from fx_passes._torch_private.execution import (
    CHECKPOINT_STEPS,
    REGIONS,
    TRANSFORM_LEVELS,
    TRANSFORM_WRAPPERS,
    python_source_of,
)
from fx_passes._torch_private.modules import Hook, forward_hook_tables
from fx_passes._tracer.recording import distributions, outside, settings
from fx_passes._tracer.recording.bookkeeping import Handle
from fx_passes._tracer.recording.patching import (
    Handler,
    Patch,
    as_step,
    lasting,
    originals,
    recorder,
    static,
    while_recording,
)
from fx_passes._tracer.recording.recorder import Recorder
from fx_passes._tracer.values.events import Event
from fx_passes._tracer.values.scalars import stand_in
from fx_passes._tracer.values.steps import Role, Step
from fx_passes._tracer.values.structures import InputUnpacker


def _open_region(active: Recorder, manager: object, kind: object, arguments: tuple[object, ...]) -> Step:
    if id(manager) not in active.objects:
        step = active.log.call(kind, *active.split_call(arguments, {})[1][0], role=Role.EFFECT)
        active.objects[id(manager)] = (manager, step)
    return active.objects[id(manager)][1]


def _region(kind: type[object]) -> dict[str, Handler]:
    """Makes the graph enter and leave a context manager where the model does."""

    @lasting
    def enter(active: Recorder, original: Callable[..., object], manager: object) -> object:
        if kind is not torch.enable_grad:  # which usually changes nothing
            active.notify(Event.REGION)
        active.log.call(
            "__enter__", _open_region(active, manager, kind, REGIONS[kind](manager)), role=Role.EFFECT
        )
        return _paused(active, original, manager)

    @lasting
    def leave(active: Recorder, original: Callable[..., object], manager: object, *error: object) -> object:
        if id(manager) in active.objects:
            active.log.call(
                "__exit__", active.objects.pop(id(manager))[1], None, None, None, role=Role.EFFECT
            )
        return _paused(active, original, manager, *error)

    return {"__enter__": enter, "__exit__": leave}


def _autocast(
    active: Recorder, original: Callable[..., object], manager: object, *args: object, **kwargs: object
) -> None:
    """Records only the arguments as given: autocast takes the rest from the region around it."""
    given = inspect.signature(original).bind(manager, *args, **kwargs)
    given.apply_defaults()
    _open_region(active, manager, torch.autocast, given.args[1:])
    active.unrecorded(functools.partial(original, manager), *args, **kwargs)


def _set_grad_enabled(
    active: Recorder, original: Callable[..., object], manager: object, mode: object
) -> None:
    """`set_grad_enabled` acts when it is made, and need never be entered."""
    active.notify(Event.REGION)
    _open_region(active, manager, torch.set_grad_enabled, (mode,))
    active.unrecorded(functools.partial(original, manager), mode)


@contextlib.contextmanager
def _transform_level(active: Recorder, original: Callable[..., object], *args: object) -> Iterator[object]:
    active.notify(Event.VMAP)
    manager, step, _ = active.call("call_function", original, original, args, {})
    with cast("contextlib.AbstractContextManager[object, None]", manager) as level:
        entered = active.log.call("__enter__", step, role=Role.EFFECT)
        yield None if level is None else stand_in(active, level, entered)
    active.log.call("__exit__", step, None, None, None, role=Role.EFFECT)


def _new_parameter(
    active: Recorder, original: Callable[..., object], kind: type[object], *args: object, **kwargs: object
) -> object:
    return active.operation(kind, functools.partial(original, kind), *args, **kwargs)


def _autograd_function(kind: type[torch.autograd.Function]) -> list[Patch]:
    """Patches `forward`: users bind `apply` at import, but torch looks `forward` up at each call."""
    takes_context: bool = kind.setup_context is torch.autograd.Function.setup_context

    def forward(active: Recorder, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        active.notify(Event.AUTOGRAD_FUNCTION)
        context, given = args[:takes_context], args[takes_context:]
        result, step, effects = active.call(
            "call_method",
            "apply",
            lambda _, *a, **k: original(*context, *a, **k),
            (kind, *given),
            kwargs,
            runs_user_code=True,
        )
        if isinstance(result, torch.Tensor):
            return active.adopt(result, step, effects)
        return InputUnpacker(active, effects).adopt(result, step)

    def setup_context(
        active: Recorder, original: Callable[..., object], context: object, *args: object
    ) -> object:
        return active.unrecorded(functools.partial(original, context), *args)

    patches = [static(while_recording(kind, "forward", forward))]
    return (
        patches
        if takes_context
        else [*patches, static(while_recording(kind, "setup_context", setup_context))]
    )


def _functions_that_ran(executed: Collection[types.CodeType]) -> set[type[torch.autograd.Function]]:
    kinds = torch.autograd.Function.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
    first_lines = {code.co_firstlineno for code in executed}  # torch has hundreds, and hashing code is slow
    codes = {kind: getattr(kind.forward, "__code__", None) for kind in kinds}
    return {
        kind
        for kind, code in codes.items()
        if code and code.co_firstlineno in first_lines and code in executed
    }


def _without_checkpoint(
    active: Recorder, original: object, function: Callable[..., object], _: bool, *args: object
) -> object:
    return function(*args)


def _nothing_to_recompute(
    active: Recorder, original: object, *args: object, **kwargs: object
) -> Iterator[None]:
    yield


def _fresh_entropy(active: Recorder, original: Callable[..., object], *args: object) -> object:
    active.refuse(
        "a generator without a seed would be drawn from once and for all", DRAW_WITH_TORCH, "Python random"
    )
    return original(*args)


def _seed(
    active: Recorder, original: Callable[..., object], generator: object, a: object = None, version: int = 2
) -> object:
    return _fresh_entropy(active, original, generator) if a is None else original(generator, a, version)


def _remove_hook(active: Recorder, original: Callable[..., object], handle: RemovableHandle) -> None:
    if id(handle) in active.objects:
        active.log.call("remove", active.objects[id(handle)][1], role=Role.EFFECT)
    original(handle)


def _scripted(
    active: Recorder, original: Callable[..., object], script: object, /, *args: object, **kwargs: object
) -> object:
    """No mode sees what TorchScript decides, so this traces the function that it was compiled from."""
    source = python_source_of(script)
    if source is not None:
        return source(*args, **kwargs)
    active.refuse("this calls TorchScript, whose decisions no tracer can see")
    return active.unrecorded(functools.partial(original, script), *args, **kwargs)


def _as_subclass(active: Recorder, original: Callable[..., object], *args: object) -> object:
    return active.operation("as_subclass", original, *args)


def _paused(active: Recorder, original: Callable[..., object], *args: object) -> object:
    with active.pause():
        return original(*args)


def _stateful_hook(table: dict[int, Hook], key: int) -> Patch:
    """Makes the graph call a hook, since tracing through it would lose what it keeps."""
    hook: Hook = table[key]

    def recorded(*args: object) -> object:
        active = recorder()
        if active is None:
            return hook(*args)
        args = (Handle(hook, active.constant(hook)), *args)
        result, step, effects = active.call(
            "call_method", "__call__", lambda f, *a: f(*a), args, {}, runs_user_code=True
        )
        return InputUnpacker(active, effects).adopt(result, step)

    return Patch(table, key, recorded)


def _under_other_names(usage: Usage, twins: dict[int, Any]) -> list[Patch]:
    """Patches a library's other names for patched functions, such as `timeit.default_timer`."""
    found = {}
    for code in usage.lines:
        named = [namespace.get(name) for namespace in usage.globals_of(code) for name in code.co_names]
        for module in [*named, *usage.imports(code)]:
            if type(module) is types.ModuleType and not is_users_module(module):
                for name in code.co_names:
                    twin = twins.get(id(vars(module).get(name)))
                    if twin is not None and (twin.__module__, twin.__name__) != (module.__name__, name):
                        found[module, name] = Patch(module, name, twin)
    return list(found.values())


_OF_REGIONS: list[tuple[object, str, Handler]] = [
    (kind, name, handler) for kind in REGIONS for name, handler in _region(kind).items()
]
_OF_TRANSFORMS: dict[str, Handler] = {
    **dict.fromkeys(TRANSFORM_LEVELS, _transform_level),
    **dict.fromkeys(TRANSFORM_WRAPPERS, as_step(Role.OPERATION)),
}


def for_recording(active: Recorder) -> list[Patch]:
    info, follows_state, hooks = active.info, active.follows_state, active.strategy.stateful_hooks
    executed = info.usage.executed
    patches = [
        while_recording(torch.autocast, "__init__", _autocast),
        while_recording(torch.set_grad_enabled, "__init__", _set_grad_enabled),
        static(while_recording(nn.Parameter, "__new__", _new_parameter)),
        while_recording(RemovableHandle, "remove", _remove_hook),
        while_recording(random.Random, "seed", _seed),
        *(
            while_recording(kind, "__call__", _scripted)
            for kind in (torch.jit.ScriptFunction, torch.ScriptMethod)
        ),
        *(
            while_recording(torch.profiler.record_function, name, _paused)
            for name in ("__enter__", "__exit__")
        ),
    ]
    if hasattr(random, "_urandom"):  # where SystemRandom, and so NumPy, gets its entropy
        patches.append(while_recording(random, "_urandom", _fresh_entropy))
    for module in info.modules.values() if hooks else ():
        for table in () if info.is_leaf(module) else forward_hook_tables(module):
            patches += [_stateful_hook(table, key) for key, hook in table.items() if id(hook) in hooks]
    patches += [while_recording(*each) for each in _OF_REGIONS]
    patches += settings.patches(info.usage, follows_state)
    if follows_state:
        patches += distributions.patches(executed)
        patches += [while_recording(*each) for each in outside.HANDLERS]
        patches.append(while_recording(torch, "from_numpy", as_step(Role.OPERATION)))
        patches.append(while_recording(torch.Tensor, "as_subclass", _as_subclass))
    for owner in (torch, torch.random):
        patches += [
            while_recording(owner, name, as_step(Role.EFFECT)) for name in ("manual_seed", "set_rng_state")
        ]
    for namespace in {id(namespace): namespace for namespace in executed.values()}.values():
        for name in namespace.keys() & _OF_TRANSFORMS.keys():
            patches.append(while_recording(namespace, name, _OF_TRANSFORMS[name]))
    checkpoint = sys.modules.get("torch.utils.checkpoint")
    if checkpoint is not None:  # a graph keeps its activations, and its gradients are the same
        patches.append(static(while_recording(checkpoint.CheckpointFunction, "apply", _without_checkpoint)))
        for name in vars(checkpoint).keys() & CHECKPOINT_STEPS:
            patches.append(while_recording(checkpoint, name, _nothing_to_recompute))
    for function in _functions_that_ran(executed):
        patches += _autograd_function(function)
    return patches + _under_other_names(info.usage, originals(patches))
