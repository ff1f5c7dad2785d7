"""Makes a tensor that meets a Spec."""

import contextlib
import functools
import math
import operator
import re
import types
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from fx_passes._check.inputs.choices import CannotBuild, Choices, UnfitSizes
from tensorlike import GuardError, Schema, Spec, assert_matches
from tensorlike._internal import TORCH_NAMES, Axis, ParsedSpec, Shape
from tensorlike.adapters import adapter_for

_MOST_ELEMENTS: int = 2**24
_DTYPES: dict[str, torch.dtype] = {name: dtype for dtype, name in TORCH_NAMES.items()}
_COMMON: tuple[torch.dtype, ...] = (torch.int64, torch.bool, torch.complex64, torch.uint8)
_RANKS = ("1", "2", "0")
_GUESSED_RANKS = ("2", "1", "3", "4", "0")


def _identity(shape: list[int]) -> Tensor:
    return torch.eye(*shape[-2:]).expand(shape).clone() if len(shape) > 1 else torch.ones(shape)


def _counting(shape: list[int]) -> Tensor:
    return torch.arange(shape[-1]).expand(shape).clone() if shape else torch.zeros(())


def _mixed(shape: list[int]) -> Tensor:
    """Zeros and ones, with a one at the start of each row, as a mask needs."""
    return (torch.rand(shape) < 0.5) | (_counting(shape) == 0)


# The values to try. The first of each kind are within the domain of most operations.
_FLOATS: dict[str, Callable[[list[int]], Tensor]] = {
    "between 0 and 1": lambda shape: torch.rand(shape) * 0.9 + 0.05,
    "probabilities": lambda shape: torch.rand(shape).softmax(-1),
    "of either sign": torch.randn,
    "increasing": lambda shape: torch.rand(shape).sort().values,
    "identity": _identity,
    "zeros": torch.zeros,
    "ones": torch.ones,
}
_FLAGS: dict[str, Callable[[list[int]], Tensor]] = {"mixed": _mixed, "ones": torch.ones, "zeros": torch.zeros}
_INTEGERS: dict[str, Callable[[list[int]], Tensor]] = {**_FLAGS, "counting": _counting}


def make_tensor(spec: ParsedSpec, path: str, choices: Choices, scope: Mapping[str, object]) -> object:
    """A tensor for the argument at `path`. `scope` holds the values that braces may name."""
    if not spec.admits_device("cpu"):
        raise CannotBuild(
            f"{path} must be on {spec.device}, and checks run on the CPU", "Mark it `# tensorlike: skip`."
        )
    sizes = _Sizes(path, choices, scope)
    shape = sizes.of_spec(spec)
    if math.prod(shape) > _MOST_ELEMENTS:
        raise CannotBuild(f"{path} would have {math.prod(shape):,} elements")
    choices.shapes[path] = shape
    choices.work += math.prod(shape)
    dtype = _dtype(spec, path, choices)
    if spec.rules is None and spec.library in (None, "torch") and not spec.requires_grad:
        return _values(shape, dtype, path, choices).to(dtype)
    options = {**spec.options(), "shape": tuple(shape), "dtype": dtype, "optional": False}
    if (index := spec.index_axis()) is not None:
        options["index"] = sizes.of_axis(index, 0)
    is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    if is_integer and options.keys() & {"index", "high", "below", "one_of"}:
        choices.has_stated_indices = True
    else:  # our usual values serve if they meet the rules
        with contextlib.suppress(GuardError):
            values = _values(shape, dtype, path, choices).to(dtype)
            values.requires_grad_(bool(spec.requires_grad) and dtype.is_floating_point)
            assert_matches(values, Spec(**options).replace(library=None))
            if spec.library in (None, "torch"):
                return values
            adapter = adapter_for(spec.library)
            return adapter.squeeze(adapter.concatenate([values[None]]))
    return _schema(Spec(**options)).example(len(choices.shapes))["tensor"]


@functools.lru_cache(maxsize=256)
def _schema(spec: Spec) -> Schema:
    return Schema({"tensor": spec})


def _dtype(spec: ParsedSpec, path: str, choices: Choices) -> torch.dtype:
    """Each dtype that is listed is a promise. Of a family, one member that works is enough."""
    if spec.dtypes and all(name in _DTYPES for name in spec.dtypes):
        listed = sorted(spec.dtypes, key=lambda name: name not in ("f32", "i64"))
        return _DTYPES[listed[choices.pick(f"dtype of {path}", listed, "option")]]
    usual = [torch.get_default_dtype(), *_COMMON]
    admitted = [dtype for dtype in usual if not spec.dtypes or dtype in spec.torch_dtypes()]
    admitted = admitted or sorted(spec.torch_dtypes(), key=str)[:1]
    if not admitted:
        raise CannotBuild(f"torch has no dtype for {path}: {spec.text}")
    return admitted[choices.pick(f"dtype of {path}", [TORCH_NAMES[each] for each in admitted], "guess")]


def _values(shape: list[int], dtype: torch.dtype, path: str, choices: Choices) -> Tensor:
    kinds = _FLOATS if dtype.is_floating_point or dtype.is_complex else _FLAGS
    if kinds is _FLAGS and dtype != torch.bool:  # integers may be lengths
        sizes = {**choices.primes.given, **choices.plan.sizes, **choices.values()}
        kinds = _INTEGERS | {
            f"all {name}": functools.partial(torch.full, fill_value=sizes[name]) for name in sizes
        }
    return [*kinds.values()][choices.pick(f"values of {path}", [*kinds], "values")](shape)


class _Sizes:
    """Works out the shape of one tensor."""

    def __init__(self, path: str, choices: Choices, scope: Mapping[str, object]) -> None:
        self._path = path
        self._choices = choices
        self._scope = scope

    def of_spec(self, spec: ParsedSpec) -> list[int]:
        if not spec.says_shape():
            return self._guessed()
        texts = [shape.text(lambda axis: axis.text) for shape in spec.shapes]
        shape: Shape = spec.shapes[self._choices.pick(f"shape of {self._path}", texts, "option")]
        self._choices.note_sides(
            [name for axis in shape.axes() if axis.kind == "name" for name in axis.names()]
        )
        head = [self.of_axis(axis, index) for index, axis in enumerate(shape.head)]
        middle = (
            [] if shape.variadic is None else self._variadic(shape.variadic, is_all=len(shape.axes()) == 1)
        )
        return (
            head
            + middle
            + [self.of_axis(axis, index) for index, axis in enumerate(shape.tail, -len(shape.tail))]
        )

    def _guessed(self) -> list[int]:
        """The leading or the trailing sizes of the other inputs, or else sizes of its own."""
        choices, path = self._choices, self._path
        choices.doubts.append(f"nothing gives the shape of {path}")
        rank = int(_GUESSED_RANKS[choices.pick(f"rank of {path}", _GUESSED_RANKS, "guess")])
        axes = [size.value for size in choices.sizes.values() if size.tensors]
        shared = [*axes, *(choices.size(f"_{index}", "unnamed") for index in range(rank - len(axes)))]
        firsts = (
            shared[len(shared) - rank :]
            if choices.pick(f"axes of {path}", ("first", "last"), "guess")
            else shared
        )
        return [choices.size(f"{path}.shape[{index}]", "unnamed", firsts[index]) for index in range(rank)]

    def _variadic(self, axis: Axis, is_all: bool) -> list[int]:
        name = str(axis.value) or "..."
        if name.startswith("{"):
            given = self._braced(name)
            return [operator.index(size) for size in given] if isinstance(given, (tuple, list)) else []
        choices = self._choices
        # Batches of different names must mostly broadcast, which no annotation can say.
        name = choices.batch_name = choices.batch_name or name
        if axis.broadcasts and choices.pick(f"{axis.text} of {self._path}", ("in full", "absent"), "option"):
            return []
        # A bare `*shape` says that shapes agree, and hardly that a scalar will do.
        ranks = (
            choices.picks[key].labels if (key := f"rank of {name}") in choices.picks else _RANKS[: 3 - is_all]
        )
        rank = int(ranks[choices.pick(key, ranks, "option")])
        choices.batched.add(self._path)
        if name == "...":
            return [choices.size(f"...[{index}]", "unnamed") for index in range(rank)]
        return [choices.axis(f"{name}[{index}]", self._path) for index in range(rank)]

    def of_axis(self, axis: Axis, index: int) -> int:
        if axis.kind == "any":
            earlier = (
                shape[index] for shape in self._choices.shapes.values() if -len(shape) <= index < len(shape)
            )
            like = next((size for size in earlier if size > 1), None)
            return self._choices.size(f"{self._path}.shape[{index}]", "unnamed", like)
        try:
            size: float = axis.evaluate(self._named, None)
        except ArithmeticError:
            size = 0
        if size != int(size) or (size < 1 and axis.names()):
            raise UnfitSizes(f"{self._path} has no size for {axis.text}")
        is_one = axis.broadcasts and self._choices.pick(
            f"{axis.text} of {self._path}", ("in full", "1"), "option"
        )
        return 1 if is_one else int(size)

    def _named(self, name: str) -> int:
        if not name.startswith("{"):
            return self._choices.axis(name, self._path)
        size = self._braced(name)
        if not isinstance(size, int):
            raise CannotBuild(f"{name} is {size!r}, which is no size")
        for each in self._choices.sizes.values():
            if each.value == size and each.origin != "axis":
                each.tensors.add(self._path)
        return size

    def _braced(self, name: str) -> object:
        try:
            return operator.attrgetter(re.sub("[{}]", "", name))(types.SimpleNamespace(**self._scope))
        except AttributeError as error:
            raise CannotBuild(f"cannot read {name}: {error}", "Correct the annotation.") from None
