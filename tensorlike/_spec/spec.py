"""`Spec`: an immutable statement about one tensor, and its canonical text."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import torch
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from tensorlike._base.errors import SpecError
from tensorlike._base.stored import stored_in
from tensorlike._base.symbolic import is_jit_size, specialized
from tensorlike._base.torch_private import compile_time
from tensorlike._spec.arrays import device_fits
from tensorlike._spec.bounds import read_flag, whole_number
from tensorlike._spec.dtypes import parse_dtypes, torch_dtypes
from tensorlike._spec.rules import Rules
from tensorlike._spec.shapes import Shape, parse_shape, shape_text

ShapeLike: TypeAlias = "str | Sequence[int | str | torch.SymInt | EllipsisType | None]"
BoundLike: TypeAlias = "float | Sequence[BoundLike]"
_Option = TypeVar("_Option")

_NO_RULES = Rules()
_METADATA = ("dtype", "device", "library", "optional")


class ParsedSpec(NamedTuple):
    """What a Spec says, in the form that the matcher and the passes read."""

    text: str
    shapes: tuple[Shape, ...]
    dtypes: tuple[str, ...]
    device: str | None
    library: str | None
    optional: bool
    rules: Rules | None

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

    def braced_names(self) -> list[str]:
        """The sizes that must be given from outside, such as `{self.width}`."""
        names = (name for shape in self.shapes for axis in shape.axes() for name in axis.names())
        return list(dict.fromkeys(name for name in names if name.startswith("{")))

    def options(self) -> dict[str, Any]:
        """The keyword arguments of `Spec` that say the same, without those at their default."""
        rules = () if self.rules is None else zip(Rules._fields, self.rules, _NO_RULES, strict=True)
        others = zip(_METADATA, (self.dtypes, self.device, self.library, self.optional), strict=True)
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

    The rest are rules about values. `low` and `high` include their ends, and `above` and `below` exclude
    theirs; each may be a nested sequence with a bound per element. `one_hot` and `probabilities` look along
    `dim`. `atol` is the tolerance of those two, and of `low` and `high`.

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
        finite: bool = False,
        low: "BoundLike | None" = None,
        high: "BoundLike | None" = None,
        above: "BoundLike | None" = None,
        below: "BoundLike | None" = None,
        one_of: Sequence[float] | None = None,
        none_of: Sequence[float] | None = None,
        one_hot: bool = False,
        probabilities: bool = False,
        dim: int = -1,
        atol: float | None = None,
    ) -> None:
        text, sizes = split_shape("..." if shape is None else shape)
        ends = (low, high, above, below)
        rules: tuple[object, ...] = (finite, *ends, one_of, none_of, one_hot, probabilities, dim, atol)
        if is_dynamo_compiling():
            rules = tuple([specialized(rule) for rule in rules])
        object.__setattr__(self, "_text", _canonical(text, dtype, device, library, optional, rules))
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
        spec = Spec(**{**parsed_spec(self._text).options(), **changes})
        if "shape" not in changes:
            object.__setattr__(spec, "_sizes", self._sizes)
        return spec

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
        raise SpecError(f"expected a shape, got {shape!r}; assert_matches takes a whole Spec")
    if not isinstance(shape, (tuple, list)):
        raise SpecError(f"a shape is text such as 'batch 4' or a tuple such as ('batch', 4), got {shape!r}")
    # Dynamo shows symbolic sizes as ints.
    traced = (Proxy, torch.SymInt, int) if is_dynamo_compiling() else (Proxy, torch.SymInt)
    tokens: list[str] = []
    sizes: dict[str, object] = {}
    for size in shape:
        if size is None or size is Ellipsis:
            tokens.append("_" if size is None else "...")
        elif isinstance(size, str):
            if len(size.split()) != 1 or "|" in size:
                raise SpecError(f"each entry of a tuple shape is one axis, got {size!r}")
            tokens.append(size)
        elif isinstance(size, traced) or is_jit_size(size):
            tokens.append("{" + str(len(sizes)) + "}")
            sizes[tokens[-1]] = size
        else:
            tokens.append(str(whole_number(size, "a size")))
    return " ".join(tokens), sizes


def _ranks_shape(ranks: object) -> str:
    """Shape text for one rank or a collection of them."""
    ranks = specialized(ranks) if is_dynamo_compiling() else ranks
    several = ranks if isinstance(ranks, (tuple, list, set, frozenset, range)) else (ranks,)
    counts = sorted([whole_number(rank, "a rank") for rank in several])
    if not counts or counts[0] < 0:
        raise SpecError(f"expected one or more ranks of at least 0, got {ranks!r}")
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
    shape = options.pop("shape")
    dtype, device, library, optional = (options.pop(name, None) for name in _METADATA)
    return _normalized(shape, dtype, device, library, optional, options)


@compile_time()
def _canonical(
    shape: str, dtype: object, device: object, library: object, optional: object, rules: tuple[object, ...]
) -> str:
    given = dict(zip(Rules._fields, rules, strict=True))
    return _normalized(shape, dtype, device, library, optional, given).text


def _normalized(
    shape: str, dtype: object, device: object, library: object, optional: object, given: dict[str, object]
) -> ParsedSpec:
    if any(isinstance(option, Proxy) for option in (dtype, device, *given.values())):
        raise SpecError(
            "only the sizes of a Spec can be traced values; "
            "assert_dtype, assert_device and assert_in_range take traced arguments"
        )
    if library is not None and not (isinstance(library, str) and re.fullmatch(r"[\w.-]+", library)):
        raise SpecError(f"library must be a name such as 'torch' or 'numpy', got {library!r}")
    rules = Rules.read(given)
    rules.require_consistent()
    draft = ParsedSpec(
        text="",
        shapes=tuple(dict.fromkeys(parse_shape(shape))),
        dtypes=() if dtype is None else parse_dtypes(dtype),
        device=None if device is None else _device_name(device),
        library=library,
        optional=read_flag(optional or False, "optional"),
        rules=None if rules == _NO_RULES else rules,
    )
    options = draft.options()
    words = [f"{'|'.join(options.pop('dtype', ()))}[{options.pop('shape')}]"]
    for name, value in options.items():
        written = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        words.append(name if value is True else f"{name}={written}")
    return draft._replace(text=" ".join(words))


def _options_in(text: str) -> dict[str, Any]:
    form = r"\s*([\w|.]*)\[([^\[\]]*)\](.*)"
    parts = re.fullmatch(form, text, re.DOTALL) if isinstance(text, str) else None
    if parts is None:
        raise SpecError(f"expected a Spec such as 'f32[batch 4] finite', got {text!r}")
    options: dict[str, object] = {"dtype": parts[1] or None, "shape": parts[2]}
    for word in re.findall(r"(?:\[[^a-df-z]*\]|\S)+", parts[3].replace("Infinity", "1E999")):
        name, assigned, written = word.partition("=")
        if name not in ("device", "library", "optional", *Rules._fields) or name in options:
            raise SpecError(f"{'repeated' if name in options else 'unknown'} option {word!r} in {text!r}")
        try:
            is_text = name in ("device", "library")
            options[name] = written if is_text else json.loads(written) if assigned else True
        except json.JSONDecodeError:
            raise SpecError(f"cannot read the value of {word!r} in {text!r}") from None
    return options


def _device_name(device: object) -> str:
    try:
        return str(torch.device(str(device)))
    except RuntimeError:
        raise SpecError(f"unknown device {device!r}; give one such as 'cpu', 'cuda' or 'cuda:1'") from None
