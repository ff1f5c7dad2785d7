"""Runs one call on fake tensors. A call is plain data, so that equal calls are worked out once."""

import dataclasses
import functools
import re
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from fx_passes._analysis.sizes.expressions import (
    PYTHON,
    Condition,
    InexpressibleError,
    Size,
    fold,
    is_symbolic,
)
from fx_passes._analysis.sizes.facts import SomeFloat, mapped
from fx_passes._analysis.sizes.torch_private import Stage
from fx_passes._torch_private import EagerDispatchMode

Example: TypeAlias = tuple[tuple[Any, int], ...]  # a size for each symbol

# Unlike any size that a model is likely to hold, so that nothing fits by chance.
EXAMPLES = (37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83)
ABSENT = "None"  # in a layout

# An error is the model's fault if it has one of the first words, and none that marks a limit of fake tensors.
_MISFITS: re.Pattern[str] = re.compile(
    r"size|shape|dim|length|channel|rank|range|bound|element|feature|expected|\b\d-?d\b|must",
    re.IGNORECASE,
)
_LIMITS: re.Pattern[str] = re.compile(
    r"fake|\bmeta\b|symbolic|symint|symfloat|subclass|data.dependent|data pointer|storage|device|cuda"
    r"|not implemented|not (yet )?supported|unsupported|unbacked|\bz?uf?\d+\b|grad",
    re.IGNORECASE,
)
_DTYPES: re.Pattern[str] = re.compile(
    r"float|\b(half|double|long|bool|complex|u?int\d+|d?type)s?\b", re.IGNORECASE
)
_FAULTS = (RuntimeError, IndexError, ValueError, AssertionError)
# Their fake kernels accept a mix of dtypes, which the real ones reject at every size.
_PRODUCTS: frozenset[str] = frozenset(["mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot"])
MIXED_PRODUCT = "the operands must have one dtype"


@dataclasses.dataclass(frozen=True)
class Operand:
    """A tensor whose dtype is that of a numbered variable. With no shape, that dtype itself."""

    variable: int
    shape: tuple[Size, ...] | None


@dataclasses.dataclass(frozen=True)
class _Weight:
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class LayerSkeleton:
    """One of torch's layers without its data, from which a twin with fake weights is built."""

    kind: type[nn.Module]
    attributes: dict[str, Any]

    @staticmethod
    def of(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return LayerSkeleton(type(value), LayerSkeleton.of(vars(value)))
        if isinstance(value, Tensor):
            return _Weight(tuple(value.shape), value.dtype)
        if isinstance(value, weakref.ref):  # with which a recurrent layer notices new weights
            return None
        if isinstance(value, dict):
            return {key: LayerSkeleton.of(part) for key, part in value.items()}
        return type(value)(map(LayerSkeleton.of, value)) if type(value) in (list, tuple) else value


def _built(value: Any, weight: Callable[[_Weight], Tensor]) -> Any:
    if isinstance(value, LayerSkeleton):
        layer = object.__new__(value.kind)
        vars(layer).update(_built(value.attributes, weight))
        return layer
    if isinstance(value, dict):
        return {key: _built(part, weight) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_built(part, weight) for part in value)
    return weight(value) if isinstance(value, _Weight) else value


class FakeCall:
    """A function, a layer or the name of a method, and arguments whose sizes are written in `symbols`."""

    def __init__(self, target: Any, args: Any, kwargs: Any, symbols: tuple[Any, ...]) -> None:
        self.target: Any = target
        self.args: Any = args
        self.kwargs: Any = kwargs
        self.symbols = symbols
        function = None if isinstance(target, LayerSkeleton) else target
        self._key: object = (function, repr((target, args, kwargs)), torch.get_default_dtype())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FakeCall) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Setting(NamedTuple):
    dtypes: tuple[torch.dtype, ...]  # of each variable
    weights: torch.dtype | None = None  # what a layer's floating-point weights are cast to
    device: str = "cpu"


class Output(NamedTuple):
    shape: tuple[Size | None, ...]  # None for a size that depends on data
    dtype: torch.dtype
    device: str


class FakeResult(NamedTuple):
    """`layout` nests `(field names, parts)` as the result does, with an index into `outputs` for a tensor."""

    branches: tuple[Condition, ...] = ()
    layout: Any = None
    outputs: tuple[Output, ...] = ()
    problem: str | None = None  # why the arguments do not fit
    is_opaque: bool = False  # fake tensors cannot tell


class _MixedDtypesError(RuntimeError):
    pass


def _is_a_misfit(error: BaseException) -> bool:
    """Fake kernels reject some dtypes that the real ones take, so only our own word on dtypes counts."""
    text = str(error)
    is_about_shapes = _MISFITS.search(text) and not _LIMITS.search(text) and not _DTYPES.search(text)
    return isinstance(error, _MixedDtypesError) or (type(error) in _FAULTS and bool(is_about_shapes))


class _Supervisor(EagerDispatchMode):  # type: ignore[no-untyped-call]  # torch leaves it unannotated
    def __init__(self, stage: Stage, is_pinned: Callable[[], bool]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]  # likewise
        self._stage = stage
        self._is_pinned = is_pinned

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_pinned():  # the run says nothing of other sizes, and may be a long loop over this one
            raise InexpressibleError
        name = func.overloadpacket.__name__
        dtypes = sorted({str(part.dtype) for part in args if isinstance(part, Tensor)})
        if len(dtypes) > 1 and (name in _PRODUCTS or name == "convolution"):
            rule = MIXED_PRODUCT if name in _PRODUCTS else "the input must have the dtype of the weights"
            raise _MixedDtypesError(f"{rule}, but got {' and '.join(dtypes)}")
        run = functools.partial(func, *args, **(kwargs or {}))
        return self._stage.convolve(run) if name == "convolution" else run()


def run_fake(question: FakeCall, setting: Setting, sizes: Mapping[Any, int], symbolic: bool) -> FakeResult:
    """Runs the call at `sizes`. If `symbolic`, those from 2 up stand for all that take the same branches."""
    stage: Stage = Stage()
    values: dict[Any, Any] = {
        name: stage.size(name.name, n) if symbolic and n > 1 else n for name, n in sizes.items()
    }
    ours: dict[Any, Any] = {
        stage.expression(value): name for name, value in values.items() if not isinstance(value, int)
    }

    def is_pinned() -> bool:
        return any(stage.expression(values[name]) == sizes[name] in EXAMPLES for name in ours.values())

    def translated(expression: Any) -> Any:
        if not expression.free_symbols <= ours.keys():
            raise InexpressibleError
        return fold(expression, ours.__getitem__)

    try:
        try:
            with warnings.catch_warnings(), stage.entered(), _Supervisor(stage, is_pinned):
                warnings.simplefilter("ignore")
                result = _call(question, setting, values, stage)
        except _FAULTS as error:
            if not _is_a_misfit(error):
                return FakeResult(is_opaque=True)
            names = {str(theirs): name.name for theirs, name in ours.items()}
            problem = re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), str(error))
            return FakeResult(
                tuple(map(translated, stage.branches())), problem=problem.strip().partition("\n")[0]
            )
        if is_pinned():
            raise InexpressibleError
        tensors: list[Tensor] = []
        layout = _layout(result, tensors)
        outputs = tuple(_output(tensor, lambda n: translated(stage.expression(n))) for tensor in tensors)
        return FakeResult(tuple(map(translated, stage.branches())), layout, outputs)
    except Exception:  # noqa: BLE001  # a fake kernel may raise anything, and it only means "unknown"
        return FakeResult(is_opaque=True)


@functools.lru_cache(maxsize=4096)
def plain_run(question: FakeCall, setting: Setting, example: Example) -> FakeResult:
    return run_fake(question, setting, dict(example), symbolic=False)


def _call(question: FakeCall, setting: Setting, values: Mapping[Any, Any], stage: Stage) -> Any:
    def real(value: Any) -> Any:
        if isinstance(value, Operand):
            dtype = setting.dtypes[value.variable]
            if value.shape is None:
                return dtype
            return torch.empty([real(size) for size in value.shape], dtype=dtype, device=setting.device)
        if isinstance(value, SomeFloat):
            return 1 if value.is_whole else stage.some_float()
        return fold(value, values.__getitem__, PYTHON) if is_symbolic(value) else value

    def weight(stored: _Weight) -> Tensor:
        dtype = setting.weights if setting.weights and stored.dtype.is_floating_point else stored.dtype
        return torch.empty(stored.shape, dtype=dtype, device=setting.device)

    args, kwargs = mapped((question.args, question.kwargs), real)
    if isinstance(question.target, str):
        return getattr(args[0], question.target)(*args[1:], **kwargs)
    if isinstance(question.target, LayerSkeleton):
        return _built(question.target, weight).forward(*args, **kwargs)
    return question.target(*args, **kwargs)


def _layout(result: object, tensors: list[Tensor]) -> Any:
    if isinstance(result, Tensor) and result.layout is torch.strided and not result.is_nested:
        tensors.append(result)
        return len(tensors) - 1
    if isinstance(result, (tuple, list)):
        parts = tuple(ABSENT if part is None else _layout(part, tensors) for part in result)
        return getattr(result, "__match_args__", ()), parts
    return None


def _output(tensor: Tensor, translated: Callable[[Any], Size]) -> Output:
    def size(value: Any) -> Size | None:
        try:
            return translated(value)
        except InexpressibleError:
            return None

    return Output(tuple(map(size, tensor.shape)), tensor.dtype, tensor.device.type)
