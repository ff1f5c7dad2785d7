"""The node targets that check, read and change the model's state. Their arguments are a stored format.

`anchor` is any input of the graph: it shows when the graph is being traced again.
"""

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.fx import Proxy

from fx_passes._live.places import ATTRIBUTE, MISSING, put, put_buffer
from fx_passes._live.watch import Reader, Watch, quicken_for_dynamo
from fx_passes._torch_private.execution import is_fake, is_faking
from fx_passes._torch_private.modules import BUFFERS
from tensorlike._internal import (
    NodeTarget,
    Origin,
    StoredOrigin,
    compile_time,
    is_enforced,
    recorded,
    slow_path_reasons,
)

# Besides the steps of a place, a graph can add to a list, refill one, or register a buffer.
EXTEND, REFILL, BUFFER, UNSAVED_BUFFER = "extend", "refill", "buffer", "unsaved buffer"
SET = "set"  # by `Module.__setattr__`, for a layer or the `training` flag
_OF_ANY_CLASS: set[str] = {*dir(object), "__module__", "__dict__", "__weakref__", "__annotations__"}
_OF_ANY_CLASS |= {"__firstlineno__", "__static_attributes__"}  # since Python 3.13


@NodeTarget("metadata")
def unchanged(
    watch: Watch,
    anchor: object,
    words: str,
    origin: StoredOrigin,
    assumed: bool = False,
    inputs: tuple[object, ...] = (),
) -> None:
    """Raises `words`, filled with the fact, unless the facts of `watch` hold. `origin` has the advice.

    It also raises if one of `inputs` is a tensor whose operations may not be torch's.
    """
    if is_dynamo_compiling():
        quicken_for_dynamo(watch.key)
    elif slow_path_reasons or isinstance(anchor, Proxy):
        keywords = {"assumed": assumed, "inputs": inputs} if inputs else {"assumed": assumed}
        if recorded(unchanged, (watch, anchor, words, origin), kwargs=keywords, deciding=(anchor,)):
            return
    for value in inputs:
        if type(value) is not Tensor and _has_own_operations(type(value)) and is_enforced(assumed):
            problem = f"tensors compute as torch's do, but {type(value).__name__} has operations of its own"
            raise Origin.of(origin).failure(words.format(problem), assumed)
    if watch.surely():
        return
    fact = watch.broken()
    if fact is not None and is_enforced(assumed):
        where = Origin.of(origin)
        if fact.where[0]:
            where = where._replace(file=fact.where[0], line=fact.where[1], function=fact.where[2])
        raise where.failure(words.format(watch.problem(fact)), assumed)


@compile_time(cache=256)
def _has_own_operations(kind: type[object]) -> bool:
    """Whether a class overrides anything of Tensor. torch's own subclasses keep to its rules for shapes."""
    bases = kind.__mro__[: kind.__mro__.index(Tensor)] if issubclass(kind, Tensor) else ()  # mixins too
    names = {name for base in bases if not base.__module__.startswith("torch") for name in vars(base)}
    return any(hasattr(Tensor, name) for name in names - _OF_ANY_CLASS)


@NodeTarget(only_reads=True, inlined=True)
def current_values(reader: Reader, anchor: object) -> object:
    """The numbers, tensors and objects of the model that the graph uses, by name."""
    if is_dynamo_compiling():
        quicken_for_dynamo(reader.key)
    elif slow_path_reasons or isinstance(anchor, Proxy):
        call = recorded(current_values, (reader, anchor))
        if call is not None:
            return call.result
    return reader.surely() or reader.read()


@NodeTarget(has_effect=True, inlined=True)
def store(holder: Any, how: str, key: Any, *value: Any) -> None:
    """Does to a module or another object what `forward` did. Without a value, it deletes."""
    may_be_traced = isinstance(holder, Proxy) or (not is_dynamo_compiling() and slow_path_reasons)
    if may_be_traced and recorded(store, (holder, how, key, *value), deciding=(holder,)):
        return
    if is_fake_run():
        if value and _is_lent_buffer(holder, how, key):
            setattr(holder, key, value[0])  # which is how export learns of it
    elif how in (EXTEND, REFILL):
        if how == REFILL:
            holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(*value)
    elif how == SET:
        nn.Module.__setattr__(holder, key, *value)
    elif how in (BUFFER, UNSAVED_BUFFER):
        put_buffer(holder, key, value[0], how == BUFFER)
    else:
        put(holder, how, key, value[0] if value else MISSING)


def is_fake_run() -> bool:
    """Whether a tool runs the graph on fake tensors, which is no call of the model."""
    return _is_exporting() if is_dynamo_compiling() else is_faking()


@compile_time()
def _is_exporting() -> bool:
    """Up to torch 2.9, dynamo answers a direct `is_exporting()` with yes under `torch.compile` too."""
    return is_exporting()


def _is_lent_buffer(holder: object, how: str, key: str) -> bool:
    """Whether the tool has put its own tensor there, as export does. It will take that back."""
    is_buffer = how in (ATTRIBUTE, BUFFER, UNSAVED_BUFFER) and key in getattr(holder, BUFFERS, ())
    return is_buffer and (is_dynamo_compiling() or is_fake(getattr(holder, key)))
