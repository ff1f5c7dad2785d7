"""The node targets that check, read and change the model's state. Their arguments are a stored format.

`anchor` is any input of the graph: it shows when the graph is being traced again.
"""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.fx.node import has_side_effect

from fx_passes._live.places import MISSING, put, put_buffer
from fx_passes._live.state import Tie
from fx_passes._live.watch import Reader, Watch, quicken_for_dynamo
from tensorlike._compilers import guard
from tensorlike._level import OFF, current_level, detours
from tensorlike._nodes import guard_target
from tensorlike._origin import Origin, failure
from tensorlike._recording import ProxyRecorder, recorder_for

# Besides the steps of a place, a graph can add to a list, refill one, or register a buffer.
EXTEND, REFILL, BUFFER, UNSAVED_BUFFER = "extend", "refill", "buffer", "unsaved buffer"


@guard_target("metadata")
def unchanged(watch: Watch, anchor: Any, words: str, origin: tuple[Any, ...], assumed: bool = False) -> None:
    """Raises `words`, filled with the fact, unless the facts of `watch` hold. `origin` has the advice."""
    if is_dynamo_compiling():
        quicken_for_dynamo(watch.key)
    elif (detours or isinstance(anchor, Proxy)) and _recorded(
        unchanged, (watch, anchor, words, origin), {"assumed": assumed}
    )[0]:
        return
    if watch.surely():
        return
    fact = watch.broken()
    if fact is not None and (assumed or current_level() != OFF):
        where = Origin(*origin)
        if fact.where[0]:
            where = where._replace(file=fact.where[0], line=fact.where[1], function=fact.where[2])
        raise failure(where, words.format(watch.problem(fact)), assumed)


@guard
def current_values(reader: Reader, anchor: Any) -> Any:
    """The numbers, tensors and objects of the model that the graph uses, by name."""
    if is_dynamo_compiling():
        quicken_for_dynamo(reader.key)
    elif detours or isinstance(anchor, Proxy):
        is_recorded, result = _recorded(current_values, (reader, anchor), {})
        if is_recorded:
            return result
    return reader.surely() or reader.read()


@has_side_effect
@guard
def store(holder: Any, how: str, key: Any, *value: Any) -> None:
    """Does to a module or another object what `forward` did. Without a value, it deletes."""
    may_be_traced = isinstance(holder, Proxy) or (not is_dynamo_compiling() and detours)
    if may_be_traced and _recorded(store, (holder, how, key, *value), {})[0]:
        return
    if how in (EXTEND, REFILL):
        if how == REFILL:
            holder.clear()
        holder.extend(*value)
    elif how in (BUFFER, UNSAVED_BUFFER):
        put_buffer(holder, key, value[0], how == BUFFER)
    else:
        put(holder, how, key, value[0] if value else MISSING)


def _recorded(target: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bool, Any]:
    recorder = recorder_for(args[:2])
    if recorder is None:
        return False, None
    if isinstance(recorder, ProxyRecorder) and isinstance(args[0], Tie):
        args = (_attribute(recorder.tracer, args[0]), *args[1:])
    return True, recorder.record(target, args, kwargs)


def _attribute(tracer: Any, tie: Tie) -> Proxy:
    """The stock tracer makes a node of no attribute but a tensor."""
    modules = tracer.root.named_modules()
    path = next(
        f"{at}.{name}" for at, module in modules for name, part in vars(module).items() if part is tie
    )
    proxy: Proxy = tracer.create_proxy("get_attr", path.lstrip("."), (), {})
    return proxy


# For the passes.
vars(current_values)["only_reads"] = True
