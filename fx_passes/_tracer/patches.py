"""What a torch function mode cannot see. On any thread but the tracer's, a patch passes straight through."""

import contextlib
import copy
import functools
import inspect
import random
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fx_passes import _torch_private
from fx_passes._live import facts
from fx_passes._live.places import MISSING
from fx_passes._tracer import outside, randomness
from fx_passes._tracer.findings import DRAW_WITH_TORCH
from fx_passes._tracer.interrupts import is_alone
from fx_passes._tracer.recorder import Handle, Recorder
from fx_passes._tracer.runs import thread
from fx_passes._tracer.scalars import stand_in
from fx_passes._tracer.sites import is_users
from fx_passes._tracer.structures import Intake
from fx_passes._tracer.subject import Subject
from fx_passes._tracer.tape import Role, Step
from fx_passes._tracer.turns import turns

Patch = tuple[Any, Any, Any]  # the owner of an attribute, its name, and its replacement

# torch's global settings. A region of the graph changes the first, and nothing in a graph the others.
_MODES = (
    "get_autocast_dtype",
    "get_rng_state",
    "is_autocast_enabled",
    "is_grad_enabled",
    "is_inference_mode_enabled",
)
_SETTINGS = (
    "are_deterministic_algorithms_enabled",
    "get_default_device",
    "get_default_dtype",
    "get_float32_matmul_precision",
)
_SETTERS = (
    "set_autocast_dtype",
    "set_autocast_enabled",
    "set_default_device",
    "set_default_tensor_type",
    "set_float32_matmul_precision",
    "set_flush_denormal",
    "use_deterministic_algorithms",
)
_WAITS: tuple[tuple[Any, str], ...] = (
    (threading.Thread, "start"),
    (threading.Thread, "join"),
    (threading.Condition, "wait"),
    (time, "sleep"),
)


@contextlib.contextmanager
def applied(patches: list[Patch]) -> Iterator[None]:
    """The owner of a patch is an object, or else a dict."""
    tables = [owner if isinstance(owner, dict) else vars(owner) for owner, _, _ in patches]
    before = [table.get(name, MISSING) for table, (_, name, _) in zip(tables, patches, strict=True)]
    try:
        for patch in patches:
            _set(*patch)
        yield
    finally:
        for (owner, name, replacement), table, original in zip(patches, tables, before, strict=True):
            if table.get(name) is replacement:
                _set(owner, name, original)


def originals(patches: list[Patch]) -> dict[int, Any]:
    """The patches of modules' functions, by the id of the function."""
    return {id(new.__wrapped__): new for owner, _, new in patches if isinstance(owner, types.ModuleType)}


def _set(owner: Any, name: Any, value: Any) -> None:
    if isinstance(owner, dict):
        owner[name] = value
    elif value is MISSING:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def recorder() -> Recorder | None:
    """Who is recording this thread's operations just now."""
    run = thread.run
    return run if isinstance(run, Recorder) and not run.paused else None


def _while_recording(owner: Any, name: str, handler: Callable[..., Any]) -> Patch:
    """Sends calls to `handler(recorder, original, *args, **kwargs)`."""
    original: Any = owner[name] if isinstance(owner, dict) else getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        active = recorder()
        return original(*args, **kwargs) if active is None else handler(active, original, *args, **kwargs)

    return owner, name, patched


def _static(patch: Patch) -> Patch:
    return patch[0], patch[1], staticmethod(patch[2])


# For every run


class _TrainingFlag:
    def __get__(self, module: nn.Module | None, owner: type[Any] | None = None) -> bool:
        if module is None or "training" not in vars(module):
            raise AttributeError("training")
        actual: bool = vars(module)["training"]
        return actual if thread.run is None else thread.run.read_flag(module, actual)

    def __set__(self, module: nn.Module, value: bool) -> None:
        if thread.run is not None and id(module) in thread.run.subject.paths:
            thread.run.write_flag(module, value)
        else:
            vars(module)["training"] = value


def _refusing_draws(library: types.ModuleType, name: str) -> Patch:
    original: Any = getattr(library, name)

    def draw(*args: Any, **kwargs: Any) -> Any:
        if (active := recorder()) is not None:
            active.refuse(
                f"{library.__name__}.{name}() would be drawn once and for all",
                DRAW_WITH_TORCH,
                "Python random",
            )
        draws = None if thread.run is None else thread.run.effects.draws
        return (original if draws is None else getattr(draws.generator_of(library), name))(*args, **kwargs)

    draw.__self__ = original.__self__  # type: ignore[attr-defined]  # so that a nested trace finds it too
    return library, name, draw


def _refusing_setter(name: str) -> Patch:
    """The model's own call has no effect, since it could not be undone."""
    original: Any = getattr(torch, name)

    @functools.wraps(original)
    def setter(*args: Any, **kwargs: Any) -> Any:
        run = thread.run
        if run is None or run.inside_leaf is not None or not is_users(sys._getframe(1).f_code.co_filename):
            return original(*args, **kwargs)
        return run.refuse(f"a graph cannot call torch.{name}", "Call it around the model.")

    return torch, name, setter


def _giving_a_turn(owner: Any, name: str) -> Patch:
    original: Any = getattr(owner, name)

    @functools.wraps(original)
    def wait(*args: Any, **kwargs: Any) -> Any:
        with contextlib.nullcontext() if name != "start" and is_alone() else turns.given():
            return original(*args, **kwargs)

    return owner, name, wait


def for_every_run() -> list[Patch]:
    call: Any = getattr(nn.Module, _torch_private.MODULE_CALL)

    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if thread.run is None:
            return call(module, *args, **kwargs)
        return thread.run.call_module(module, functools.partial(call, module), args, kwargs)

    return [
        (nn.Module, _torch_private.MODULE_CALL, call_module),
        (nn.Module, "training", _TrainingFlag()),
        *map(_refusing_setter, _SETTERS),
        *(_giving_a_turn(*each) for each in _WAITS),
        *(
            _refusing_draws(library, name)
            for library in randomness.libraries()
            for name in randomness.drawing_functions(library)
        ),
    ]


# For the recorded run


def _open_region(active: Recorder, manager: object, kind: Any, arguments: tuple[Any, ...]) -> Step:
    if id(manager) not in active.objects:
        step = active.tape.call(kind, *active.split(arguments)[1], role=Role.EFFECT)
        active.objects[id(manager)] = (manager, step)
    return active.objects[id(manager)][1]


def _region(kind: type[Any], arguments_of: Callable[[Any], tuple[Any, ...]]) -> list[Patch]:
    """Makes the graph enter and leave a context manager where the model does."""

    def enter(active: Recorder, original: Callable[..., Any], manager: object) -> Any:
        if kind is not torch.enable_grad:  # which usually changes nothing
            active.note("grad or autocast region")
        active.tape.call(
            "__enter__", _open_region(active, manager, kind, arguments_of(manager)), role=Role.EFFECT
        )
        with active.pause():
            return original(manager)

    def leave(active: Recorder, original: Callable[..., Any], manager: object, *error: Any) -> Any:
        if id(manager) in active.objects:
            active.tape.call(
                "__exit__", active.objects.pop(id(manager))[1], None, None, None, role=Role.EFFECT
            )
        with active.pause():
            return original(manager, *error)

    return [_while_recording(kind, "__enter__", enter), _while_recording(kind, "__exit__", leave)]


def _autocast(
    active: Recorder, original: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any
) -> None:
    """What it is not given, it takes from the region around it, which may be the caller's."""
    given = inspect.signature(original).bind(manager, *args, **kwargs)
    given.apply_defaults()
    _open_region(active, manager, torch.autocast, given.args[1:])
    args, kwargs = active.split((args, kwargs))[0]
    with active.pause():
        original(manager, *args, **kwargs)


def _set_grad_enabled(active: Recorder, original: Callable[..., Any], manager: Any, mode: Any) -> None:
    """This one acts when it is made, and need never be entered."""
    active.note("grad or autocast region")
    _open_region(active, manager, torch.set_grad_enabled, (mode,))
    mode = active.split(mode)[0]
    with active.pause():
        original(manager, mode)


@contextlib.contextmanager
def _transform_level(active: Recorder, original: Callable[..., Any], *args: Any) -> Iterator[Any]:
    active.note("vmap")
    manager, step, _ = active.call("call_function", original, original, args, {})
    with manager as level:
        entered = active.tape.call("__enter__", step, role=Role.EFFECT)
        yield None if level is None else stand_in(active, level, entered)
    active.tape.call("__exit__", step, None, None, None, role=Role.EFFECT)


def _recorded(role: Role) -> Callable[..., Any]:
    def handler(active: Recorder, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result, step, conduct = active.call("call_function", original, original, args, kwargs)
        step.role = role
        return result if isinstance(result, torch.Generator) else active.adopt(result, step, conduct)

    return handler


def _new_parameter(
    active: Recorder, original: Callable[..., Any], kind: type[Any], *args: Any, **kwargs: Any
) -> Any:
    result, step, conduct = active.call(
        "call_function", kind, functools.partial(original, kind), args, kwargs
    )
    return active.adopt(result, step, conduct)


def _autograd_function(kind: Any) -> list[Patch]:
    """Users bind `apply` at import, but torch looks `forward` up at each call."""
    takes_context: bool = kind.setup_context is torch.autograd.Function.setup_context

    def forward(active: Recorder, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        active.note("autograd.Function")
        context, given = args[:takes_context], args[takes_context:]
        result, step, conduct = active.call(
            "call_method",
            "apply",
            lambda _, *a, **k: original(*context, *a, **k),
            (kind, *given),
            kwargs,
            foreign=True,
        )
        if isinstance(result, torch.Tensor):
            return active.adopt(result, step, conduct)
        return Intake(active, conduct).adopt(result, step)

    def setup_context(active: Recorder, original: Callable[..., Any], context: Any, *args: Any) -> Any:
        args = active.split(args)[0]
        with active.pause():
            return original(context, *args)

    patches = [_static(_while_recording(kind, "forward", forward))]
    return (
        patches
        if takes_context
        else [*patches, _static(_while_recording(kind, "setup_context", setup_context))]
    )


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _without_checkpoint(
    active: Recorder, original: Any, function: Callable[..., Any], _: bool, *args: Any
) -> Any:
    return function(*args)


def _nothing_to_recompute(active: Recorder, original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    yield


def _validate_sample(active: Recorder, original: Callable[..., Any], distribution: Any, value: Any) -> None:
    """torch tests an axis in three steps, and assuming the example's way would reject batch 1."""
    if isinstance(value, torch.Tensor):
        expected = distribution.batch_shape + distribution.event_shape
        pairs = zip(reversed(value.size()), reversed(expected), strict=False)
        if all((size == other) | (size == 1) | (other == 1) for size, other in pairs):
            distribution = copy.copy(distribution)
            setattr(distribution, _torch_private.BATCH_SHAPE, torch.Size())
    original(distribution, value)


def _fresh_entropy(active: Recorder, original: Callable[..., Any], *args: Any) -> Any:
    active.refuse(
        "a generator without a seed would be drawn from once and for all", DRAW_WITH_TORCH, "Python random"
    )
    return original(*args)


def _seed(
    active: Recorder, original: Callable[..., Any], generator: Any, a: Any = None, version: int = 2
) -> Any:
    return _fresh_entropy(active, original, generator) if a is None else original(generator, a, version)


def _remove_hook(active: Recorder, original: Callable[..., Any], handle: RemovableHandle) -> None:
    if id(handle) in active.objects:
        active.tape.call("remove", active.objects[id(handle)][1], role=Role.EFFECT)
    original(handle)


def _scripted(
    active: Recorder, original: Callable[..., Any], script: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """No mode sees what TorchScript decides, so this traces the function that it was compiled from."""
    source = _torch_private.python_source_of(script)
    if source is not None:
        return source(*args, **kwargs)
    active.refuse("this calls TorchScript, whose decisions no tracer can see")
    args, kwargs = active.split((args, kwargs))[0]
    with active.pause():
        return original(script, *args, **kwargs)


def _setting(active: Recorder, original: Callable[..., Any]) -> Any:
    if active.subject.sets_default_dtype:
        return _recorded(Role.LOOKUP)(active, original)
    place = active.known.outside(original, f"torch.{original.__name__}()").target()
    with active.pause():
        active.known.assume(place, facts.EQUALS, value := original())
    return value


def _as_subclass(active: Recorder, original: Callable[..., Any], *args: Any) -> Any:
    result, step, conduct = active.call("call_method", "as_subclass", original, args, {})
    return active.adopt(result, step, conduct)


def _unrecorded(active: Recorder, original: Callable[..., Any], *args: Any) -> Any:
    with active.pause():
        return original(*args)


def _watcher(table: dict[int, Any], key: int) -> Patch:
    """Makes the graph call a hook, since tracing through it would lose what it keeps."""
    hook: Any = table[key]

    def recorded(*args: Any) -> Any:
        active = recorder()
        if active is None:
            return hook(*args)
        args = (Handle(hook, active.constant(hook)), *args)
        result, step, conduct = active.call(
            "call_method", "__call__", lambda f, *a: f(*a), args, {}, foreign=True
        )
        return Intake(active, conduct).adopt(result, step)

    return table, key, recorded


def for_recording(subject: Subject, follows_state: bool) -> list[Patch]:
    executed = subject.usage.executed
    patches = [
        _while_recording(torch.autocast, "__init__", _autocast),
        _while_recording(torch.set_grad_enabled, "__init__", _set_grad_enabled),
        _static(_while_recording(nn.Parameter, "__new__", _new_parameter)),
        _while_recording(RemovableHandle, "remove", _remove_hook),
        _while_recording(random.Random, "seed", _seed),
        _while_recording(torch.distributions.Distribution, _torch_private.VALIDATE_SAMPLE, _validate_sample),
        *(
            _while_recording(kind, "__call__", _scripted)
            for kind in (torch.jit.ScriptFunction, torch.ScriptMethod)
        ),
        *(
            _while_recording(torch.profiler.record_function, name, _unrecorded)
            for name in ("__enter__", "__exit__")
        ),
    ]
    if hasattr(random, "_urandom"):  # where SystemRandom, and so NumPy, gets its entropy
        patches.append(_while_recording(random, "_urandom", _fresh_entropy))
    for module in subject.modules.values() if subject.watchers else ():
        for table in () if subject.is_leaf(module) else _torch_private.forward_hook_tables(module):
            patches += [_watcher(table, key) for key, hook in table.items() if id(hook) in subject.watchers]
    for kind, arguments_of in _torch_private.REGIONS.items():
        patches += _region(kind, arguments_of)
    patches += [_while_recording(torch, name, _recorded(Role.LOOKUP)) for name in _MODES]
    if follows_state:
        patches += [_while_recording(*each) for each in outside.HANDLERS]
        patches.append(_while_recording(torch, "from_numpy", _recorded(Role.OPERATION)))
        patches.append(_while_recording(torch, "set_default_dtype", _recorded(Role.EFFECT)))
        patches += [_while_recording(torch, name, _setting) for name in _SETTINGS]
        patches.append(_while_recording(torch.Tensor, "as_subclass", _as_subclass))
    for owner in (torch, torch.random):
        patches += [
            _while_recording(owner, name, _recorded(Role.EFFECT)) for name in ("manual_seed", "set_rng_state")
        ]
    for namespace in {id(namespace): namespace for namespace in executed.values()}.values():
        for names, handler in (
            (_torch_private.TRANSFORM_LEVELS, _transform_level),
            (_torch_private.TRANSFORM_WRAPPERS, _recorded(Role.OPERATION)),
        ):
            patches += [_while_recording(namespace, name, handler) for name in names if name in namespace]
    checkpoint = sys.modules.get("torch.utils.checkpoint")
    if checkpoint is not None:  # a graph keeps its activations, and its gradients are the same
        patches.append(_static(_while_recording(checkpoint.CheckpointFunction, "apply", _without_checkpoint)))
        for name in vars(checkpoint).keys() & _torch_private.CHECKPOINT_STEPS:
            patches.append(_while_recording(checkpoint, name, _nothing_to_recompute))
    for kind in set(_subclasses(torch.autograd.Function)):
        if getattr(kind.forward, "__code__", None) in executed:
            patches += _autograd_function(kind)
    return patches
