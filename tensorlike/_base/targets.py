"""The registry of the functions that our nodes call, and how such a function records itself."""

from collections.abc import Callable, Mapping
from typing import Generic, Literal, TypeVar, cast

from torch.fx.node import has_side_effect

from tensorlike._base.compilers import guard
from tensorlike._base.origin import StoredOrigin
from tensorlike._base.recording import ProxyRecorder, recorder_for, stored_origin
from tensorlike._base.torch_private import Function

_Result = TypeVar("_Result")


class NodeTarget:  # as a dataclass, it would add a millisecond to importing the package
    """What the passes may assume of a function that nodes call. As a decorator, it registers the function."""

    def __init__(
        self,
        kind: Literal["type", "metadata", "value", "storage", "varies"] | None = None,
        only_reads: bool = False,
        has_effect: bool = False,
        inlined: bool = False,
    ) -> None:
        # A guard has a kind, and takes `assumed`, and `origin` or `clauses`. Its arguments decide "varies".
        self.kind = kind
        self.only_reads = only_reads  # so a pass may erase an unused node
        self.has_effect = has_effect  # so dead-code elimination must keep the node, as it must a guard's
        self.inlined = inlined  # so dynamo and TorchScript treat the function as they do a guard

    def __call__(self, target: Function) -> Function:
        NODE_TARGETS[target] = self
        if self.is_guard or self.has_effect:
            has_side_effect(target)
        return guard(target) if self.is_guard or self.inlined else target

    @property
    def is_guard(self) -> bool:
        return self.kind is not None

    @staticmethod
    def of(target: object) -> "NodeTarget":
        """The entry for a node's target; a blank one if that is not ours."""
        return NODE_TARGETS.get(target, _FOREIGN)


NODE_TARGETS: dict[object, NodeTarget] = {}
_FOREIGN = NodeTarget()


class Recorded(Generic[_Result]):
    def __init__(self, result: _Result) -> None:
        self.result = result  # as the tracer hands it out, usually a Proxy


def recorded(
    target: Callable[..., _Result],
    args: tuple[object, ...],
    origin: StoredOrigin | None = None,
    assumed: bool = False,
    *,
    kwargs: Mapping[str, object] | None = None,
    deciding: tuple[object, ...] | None = None,
    proxies_only: bool = False,
) -> Recorded[_Result] | None:
    """Records a call of `target` if a tracer is at work. None tells the target to run instead.

    A guard's `origin` becomes the last argument. The tracer is that of a Proxy among the `deciding` values,
    by default all the arguments; or else, unless `proxies_only`, the one that records real tensors.
    """
    recorder = recorder_for(args, kwargs) if deciding is None else recorder_for(deciding)
    if recorder is None or (proxies_only and not isinstance(recorder, ProxyRecorder)):
        return None
    if origin is not None:
        args = (*args, stored_origin(recorder, origin))
    keywords = {**(kwargs or {}), **({"assumed": assumed} if assumed else {})}
    return Recorded(cast(_Result, recorder.record(target, args, keywords)))
