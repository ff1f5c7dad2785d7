"""`Spec`: an immutable statement about one tensor, and its canonical text."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, NoReturn, Protocol, SupportsFloat, SupportsIndex, TypeAlias, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import MAX_ALTERNATIVES, MAX_NESTING, quoted, require_small_options
from tensorlike._base.stored import stored_in
from tensorlike._base.symbolic import is_jit_size, specialized
from tensorlike._base.torch_private import compile_time
from tensorlike._spec.arrays import device_fits
from tensorlike._spec.bounds import read_flag, whole_number
from tensorlike._spec.dtypes import FAMILIES, admits, parse_dtypes, torch_dtypes
from tensorlike._spec.rules import Rules
from tensorlike._spec.shapes import (
    SIZE,
    Axis,
    Shape,
    parse_shape,
    require_few_alternatives,
    require_few_axes,
    shape_text,
)


class _Array(Protocol):
    """An array or a scalar of NumPy, or of another library."""

    def tolist(self) -> object: ...


SizeLike: TypeAlias = SupportsIndex | torch.SymInt  # NumPy's integers are no ints
ShapeLike: TypeAlias = "str | Sequence[SizeLike | str | EllipsisType | None]"
BoundLike: TypeAlias = "float | _Array | Sequence[BoundLike]"
_Option = TypeVar("_Option")

_NO_RULES = Rules()
_METADATA = ("dtype", "device", "library", "optional", "detached", "requires_grad")
_IMPLIED_DTYPES = {"index": "integer", "mask": "bool"}


class ParsedSpec(NamedTuple):
    """What a Spec says, in the form that the matcher and the passes read."""

    text: str
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    device: str | None
    library: str | None
    optional: bool
    rules: Rules | None
    requires_grad: bool | None = None  # False stands for `detached`

    @staticmethod
    def from_options(options: Mapping[str, object]) -> "ParsedSpec":
        """For the keyword arguments of `Spec`, among which `rank` may stand for the shape."""
        given: dict[str, Any] = dict(options)
        if "rank" in given:
            given["shape"] = _ranks_shape(given.pop("rank"))
        return parsed_spec(str(Spec(**given)))

    def says_shape(self) -> bool:
        """It asks the text, since the dynamo of torch 2.9 cannot compare `shapes`."""
        return "[...]" not in self.text

    def torch_dtypes(self) -> frozenset[torch.dtype]:
        """Those that `dtypes` names, so none if it says nothing."""
        return torch_dtypes(self.dtypes)

    def admits_device(self, device: str) -> bool:
        return self.device is None or device_fits(device, self.device)

    def index_axis(self) -> Axis | None:
        """The size for the rule `index`, if it is made of names."""
        return None if self.rules is None else self.rules.index_axis()

    def names(self) -> list[str]:
        """The names of sizes that it mentions."""
        axes = [*(axis for shape in self.shapes for axis in shape.axes()), self.index_axis()]
        return list(dict.fromkeys(name for axis in axes if axis is not None for name in axis.names()))

    def settled_names(self) -> set[str]:
        """The names that are bound for good once any value has passed."""
        axes = self.shapes[0].axes() if len(self.shapes) == 1 and not self.optional else ()
        return {name for axis in axes if axis.kind != SIZE and not axis.broadcasts for name in axis.names()}

    def braced_names(self) -> list[str]:
        """The sizes that must be given from outside, such as `{self.width}`."""
        return [name for name in self.names() if name.startswith("{")]

    def options(self) -> dict[str, Any]:
        """The keyword arguments of `Spec` that say the same, without those at their default."""
        rules = () if self.rules is None else zip(Rules._fields, self.rules, _NO_RULES, strict=True)
        gradient = (self.requires_grad is False, self.requires_grad)
        others = zip(
            _METADATA, (self.dtypes, self.device, self.library, self.optional, *gradient), strict=True
        )
        return {
            "shape": shape_text(self.shapes),
            **{name: value for name, value in others if value},
            **{name: value for name, value, default in rules if value != default},
        }


@stored_in("tensorlike")
class Spec:
    """An immutable statement about one tensor. Whatever is left out is not checked.

    `shape` is shape text or a tuple; `dtype` a dtype, a family or several; `device` a type such as
    `"cuda"` or one device; `library` the only array library to accept. `optional` lets None through.
    `detached` and `requires_grad` say what `assert_detached` and `assert_requires_grad` check, and
    `requires_grad=False` means `detached`.

    The rest are rules about values. `low` and `high` include their ends, and `above` and `below` exclude
    theirs; each may be a nested sequence with a bound per element. `index` admits integers from 0 to below
    a size, which may be text such as `"actions"`. `one_hot`, `probabilities`, `log_probabilities` and `mask`
    look along `dim`. `atol` is the tolerance of the first three, and of `low` and `high`.

    >>> actions = tl.Spec("batch 2", dtype=torch.float32, low=-1, high=1)
    >>> str(actions)
    'f32[batch 2] low=-1 high=1'
    >>> tl.assert_matches(torch.zeros(1, 2), actions)
    tensor([[0., 0.]])
    """

    __slots__ = ("_sizes", "_text")
    _text: str  # pyre-ignore[13]: set through object.__setattr__, as is the next
    # The traced sizes in a tuple shape, which the text names {0}, {1} and so on.
    _sizes: dict[str, object]  # pyre-ignore[13]

    def __init__(
        self,
        shape: "ShapeLike | None" = None,
        *,
        dtype: object = None,
        device: str | torch.device | None = None,
        library: str | None = None,
        optional: bool = False,
        detached: bool = False,
        requires_grad: bool | None = None,
        finite: bool = False,
        low: "BoundLike | None" = None,
        high: "BoundLike | None" = None,
        above: "BoundLike | None" = None,
        below: "BoundLike | None" = None,
        one_of: "Iterable[float | _Array] | None" = None,
        none_of: "Iterable[float | _Array] | None" = None,
        one_hot: bool = False,
        probabilities: bool = False,
        log_probabilities: bool = False,
        mask: bool = False,
        index: "SizeLike | str | None" = None,
        dim: SupportsIndex = -1,
        atol: SupportsFloat | None = None,
    ) -> None:
        text, sizes = split_shape("..." if shape is None else shape)
        if _is_traced_size(index):
            index = _placeholder(index, sizes)
        ends, rows = (low, high, above, below), (one_hot, probabilities, log_probabilities, mask)
        rules: tuple[object, ...] = (finite, *ends, one_of, none_of, *rows, index, dim, atol)
        if is_dynamo_compiling():
            rules = tuple([specialized(rule) for rule in rules])
        metadata = (dtype, device, library, optional, detached, requires_grad)
        object.__setattr__(self, "_text", _canonical(text, metadata, rules))
        object.__setattr__(self, "_sizes", sizes)

    @staticmethod
    @stored_in("tensorlike._spec")
    def parse(text: str) -> "Spec":
        """The Spec whose `str` is `text`, such as `"f32[batch 4] low=0 optional"`.

        >>> tl.Spec.parse("f32[n] finite") == tl.Spec("n", dtype=torch.float32, finite=True)
        True
        """
        return Spec(**_options_in(text))

    def replace(self, **changes: Any) -> "Spec":
        """A copy with some of the constructor's arguments changed.

        >>> tl.Spec("n", low=0).replace(shape="n 2", optional=True)
        Spec.parse('[n 2] optional low=0')
        """
        options = parsed_spec(self._text).options()
        if self._sizes:  # the traced sizes take the places of their names again
            options = {**options, **_with_traced_sizes(options, self._sizes)}
        if "detached" in changes or "requires_grad" in changes:  # two spellings of one option
            options = {name: options[name] for name in options if name not in ("detached", "requires_grad")}
        return Spec(**{**options, **changes})

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's arguments in canonical form, without those at their default.

        >>> tl.Spec(("n", 4), dtype=torch.int64).options
        {'shape': 'n 4', 'dtype': ('i64',)}
        """
        return parsed_spec(self._text).options()

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Spec.parse({self._text!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec):
            return NotImplemented
        return self is other or (self._text == other._text and not self._sizes and not other._sizes)

    def __hash__(self) -> int:
        return hash(self._text)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Spec is immutable; use replace()")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Spec is immutable; use replace()")

    def __reduce__(self) -> tuple[Callable[[str], "Spec"], tuple[str]]:
        return Spec.parse, (self._text,)


def split_shape(shape: object) -> tuple[str, dict[str, object]]:
    """Shape text for either form of shape, and the traced sizes to which that text refers."""
    if isinstance(shape, str):
        return shape, {}
    if isinstance(shape, Proxy):
        return "*{0}", {"{0}": shape}
    if isinstance(shape, Spec):
        raise SpecError(f"expected a shape, got {quoted(shape)}; assert_matches takes a whole Spec")
    if not isinstance(shape, (tuple, list)):
        raise SpecError(
            f"a shape is text such as 'batch 4' or a tuple such as ('batch', 4), got {quoted(shape)}"
        )
    require_few_axes(len(shape))
    tokens: list[str] = []
    sizes: dict[str, object] = {}
    for size in shape:
        if size is None or size is Ellipsis:
            tokens.append("_" if size is None else "...")
        elif isinstance(size, str):
            if len(size.split()) != 1 or "|" in size:
                raise SpecError(f"each entry of a tuple shape is one axis, got {quoted(size)}")
            tokens.append(size)
        elif _is_traced_size(size):
            tokens.append(_placeholder(size, sizes))
        else:
            tokens.append(str(whole_number(size, "a size")))
    return " ".join(tokens), sizes


def _is_traced_size(size: object) -> bool:
    """Dynamo shows symbolic sizes as ints."""
    traced = (Proxy, torch.SymInt, int) if is_dynamo_compiling() else (Proxy, torch.SymInt)
    return isinstance(size, traced) or is_jit_size(size)


def _placeholder(size: object, sizes: dict[str, object]) -> str:
    """Adds a traced size to `sizes`, and returns its name there."""
    name = "{" + str(len(sizes)) + "}"
    sizes[name] = size
    return name


def _with_traced_sizes(options: dict[str, Any], sizes: dict[str, object]) -> dict[str, object]:
    shape, index = options["shape"], options.get("index")
    if "{0}" in shape:
        shape = sizes["{0}"] if shape == "*{0}" else [sizes.get(axis, axis) for axis in shape.split()]
    return {"shape": shape, "index": sizes.get(index, index) if isinstance(index, str) else index}


def _ranks_shape(ranks: object) -> str:
    """Shape text for one rank or a collection of them."""
    ranks = specialized(ranks) if is_dynamo_compiling() else ranks
    several = ranks if isinstance(ranks, (tuple, list, set, frozenset, range)) else (ranks,)
    require_few_alternatives(len(several[: MAX_ALTERNATIVES + 1] if isinstance(several, range) else several))
    counts = sorted([whole_number(rank, "a rank") for rank in several])
    if not counts or counts[0] < 0:
        raise SpecError(f"expected one or more ranks of at least 0, got {quoted(ranks)}")
    require_few_axes(counts[-1])
    return " | ".join([" ".join(["_"] * count) for count in counts])


def spec_parts(spec: "Spec | ShapeLike") -> tuple[str, dict[str, object]]:
    """The text of a Spec or of a shape, and the traced sizes to which it refers."""
    spec = spec if isinstance(spec, Spec) else Spec(required(spec, "a shape or a Spec"))
    return spec._text, spec._sizes


def required(option: _Option | None, what: str) -> _Option:
    if option is None:
        raise SpecError(f"expected {what}, got None, which would check nothing")
    return option


@compile_time(cache=4096)
def parsed_spec(text: str) -> ParsedSpec:
    """The meaning of a Spec's text."""
    options = _options_in(text)
    shape, metadata = options.pop("shape"), tuple(options.pop(name, None) for name in _METADATA)
    return _normalized(shape, metadata, options)


@compile_time()
def _canonical(shape: str, metadata: tuple[object, ...], rules: tuple[object, ...]) -> str:
    return _normalized(shape, metadata, dict(zip(Rules._fields, rules, strict=True))).text


def _normalized(shape: str, metadata: tuple[object, ...], given: dict[str, object]) -> ParsedSpec:
    dtype, device, library, optional, detached, requires_grad = metadata
    if any(isinstance(option, Proxy) for option in (dtype, device, *given.values())):
        raise SpecError(
            "only the sizes of a Spec can be traced values; "
            "assert_dtype, assert_device and assert_in_range take traced arguments"
        )
    if library is not None and not (isinstance(library, str) and re.fullmatch(r"[\w.-]+", library)):
        raise SpecError(f"library must be a name such as 'torch' or 'numpy', got {quoted(library)}")
    require_small_options({"dtype": dtype, "device": device, **given})
    rules = Rules.read(given)
    rules.require_consistent()
    draft = ParsedSpec(
        text="",
        shapes=tuple(dict.fromkeys(parse_shape(shape))),
        dtypes=_with_implied(() if dtype is None else parse_dtypes(dtype), rules),
        device=None if device is None else _device_name(device),
        library=library,
        optional=read_flag(optional or False, "optional"),
        rules=None if rules == _NO_RULES else rules,
        requires_grad=_gradient(detached, requires_grad),
    )
    options = draft.options()
    words = [f"{'|'.join(options.pop('dtype', ()))}[{options.pop('shape')}]"]
    for name, value in options.items():
        written = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        words.append(name if value is True else f"{name}={written}")
    return draft._replace(text=" ".join(words))


def _with_implied(dtypes: tuple[str, ...], rules: Rules) -> tuple[str, ...]:
    """An index is an integer and a mask is boolean. As a dtype, that is checked at level "metadata" too."""
    for rule, implied in _IMPLIED_DTYPES.items():
        if getattr(rules, rule) is not getattr(_NO_RULES, rule):
            dtypes = dtypes or (implied,)
            if not all(admits((implied,), name) or name in FAMILIES.get(implied, ()) for name in dtypes):
                raise SpecError(f"{rule} needs the dtype {implied}, got {' or '.join(dtypes)}")
    return dtypes


def _gradient(detached: object, requires_grad: object) -> bool | None:
    wanted = None if requires_grad is None else read_flag(requires_grad, "requires_grad")
    if detached is None or not read_flag(detached, "detached"):
        return wanted
    if wanted:
        raise SpecError("a tensor cannot be detached and require grad")
    return False


def _options_in(text: str) -> dict[str, Any]:
    form = r"\s*([\w|.]*)\[([^\[\]]*)\](.*)"
    parts = re.fullmatch(form, text, re.DOTALL) if isinstance(text, str) else None
    if parts is None:
        raise SpecError(f"expected a Spec such as 'f32[batch 4] finite', got {quoted(text)}")
    steps = (1 if bracket[0] == "[" else -1 for bracket in re.finditer(r"[\[\]]", parts[3]))
    depths = itertools.accumulate(steps, lambda depth, step: max(depth + step, 0))
    if any(depth > MAX_NESTING for depth in depths):
        raise SpecError(f"a Spec can nest at most {MAX_NESTING} brackets deep")
    options: dict[str, object] = {"dtype": parts[1] or None, "shape": parts[2]}
    for word in re.findall(r"(?:\[[^a-df-z]*\]|\S)+", parts[3].replace("Infinity", "1E999")):
        name, assigned, written = word.partition("=")
        if name not in (*_METADATA, *Rules._fields) or name in options:
            raise SpecError(
                f"{'repeated' if name in options else 'unknown'} option {quoted(word)} in {quoted(text)}"
            )
        try:
            is_text = name in ("device", "library") or (name == "index" and bool(assigned))
            options[name] = written if is_text else json.loads(written) if assigned else True
        except (ValueError, RecursionError):
            raise SpecError(f"cannot read the value of {quoted(word)} in {quoted(text)}") from None
    return options


def _device_name(device: object) -> str:
    try:
        return str(torch.device(str(device)))
    except RuntimeError:
        raise SpecError(
            f"unknown device {quoted(device)}; give one such as 'cpu', 'cuda' or 'cuda:1'"
        ) from None
