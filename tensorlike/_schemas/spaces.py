"""Gymnasium's spaces: their outlines, and reading a sample as their `contains` does."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Proxy

from tensorlike._base.errors import GuardError, SpecError
from tensorlike._base.limits import MAX_NESTING, plain_parts, require_within
from tensorlike._base.origin import Origin
from tensorlike._base.torch_private import compile_time
from tensorlike._match.matcher import value_text
from tensorlike._nodes.targets import require
from tensorlike._schemas.entries import Stack, entries, text_key
from tensorlike._schemas.failures import Failure, label_of
from tensorlike._schemas.outline import ARRAY_SPACES, CONTAINER_SPACES, Keys, Outline, make_outline, path_text
from tensorlike._spec.arrays import as_tensor, describe
from tensorlike._spec.dtypes import TORCH_DTYPES
from tensorlike._spec.extremes import without_repeats
from tensorlike._spec.spec import Spec, parsed_spec
from tensorlike.adapters._convert import to_numpy

if TYPE_CHECKING:
    from numpy import dtype as NumpyDtype


OBSERVATION, ACTION = "obs", "action"


def spaces_of_environment(env: Any) -> dict[str, object] | None:
    """Those of one environment, of a vector environment's member, or of a dict; else None."""
    if type(env) is dict and OBSERVATION in env:
        return dict(env)
    for prefix in ("single_", ""):
        if hasattr(env, prefix + "observation_space") and hasattr(env, prefix + "action_space"):
            return {
                OBSERVATION: getattr(env, prefix + "observation_space"),
                ACTION: getattr(env, prefix + "action_space"),
            }
    return None


def from_space(space: Any, batch: str, box_dtype: object, at: Keys = (), is_inside: bool = False) -> Outline:
    """The outline of samples of a space, or of a dict of spaces, with the axes `batch` in front."""
    if not at:
        require_within(space, _inner_spaces, "the space", MAX_NESTING)
    kind = _kind_of(space, path_text(at) or "space")
    if kind not in ARRAY_SPACES:
        parts = list(enumerate(space.spaces) if kind == "Tuple" else space.items())
        if not all(isinstance(key, (str, int)) for key, _ in parts):
            raise SpecError(f"{path_text(at) or 'space'}: a schema's keys must be text or integers")
        placed = [
            ((str(key),), from_space(part, batch, box_dtype, (*at, str(key)), is_inside or kind is not None))
            for key, part in parts
        ]
        return make_outline(placed, space=kind, strict=kind is not None and not is_inside)
    if kind == "Box":
        low, high = space.low, space.high
    elif kind == "Discrete":
        low, high = int(space.start), int(space.start) + int(space.n) - 1
    elif kind == "MultiDiscrete":
        low, high = space.start, space.start + (space.nvec - 1)
    else:
        low, high = 0, 1
    shape = " ".join([batch, *map(str, space.shape or ())])
    dtype = box_dtype if kind == "Box" and box_dtype is not None else space.dtype
    return make_outline(Spec(shape, dtype=dtype, low=_compact(low), high=_compact(high)), space=kind)


def _inner_spaces(space: object) -> Collection[object]:
    return plain_parts(getattr(space, "spaces", space))


def _kind_of(space: object, where: str) -> str | None:
    """The name of the class that decides what a space contains; None for a plain dict of spaces."""
    try:
        from gymnasium import spaces
    except ImportError as error:
        raise ImportError("from_gymnasium needs Gymnasium: pip install gymnasium") from error
    name = type(space).__name__
    for kind in (*ARRAY_SPACES, *CONTAINER_SPACES):
        if isinstance(space, base := getattr(spaces, kind)):
            if getattr(type(space), "contains", None) is not base.contains:
                raise SpecError(
                    f"{where}: {name} has a contains method of its own, which a schema cannot follow; "
                    f"describe a plain {kind}, and add checks for the rest"
                )
            return kind
    if not isinstance(space, Mapping):
        raise SpecError(
            f"{where}: {name} has no fixed arrays to describe; "
            "Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple have\n"
            "  to leave it out of a Dict, give a plain dict of the other spaces"
        )
    return None


def _compact(bound: Any) -> Any:
    """The bound without the axes along which it repeats: one for each channel, say, or one number."""
    if getattr(bound, "ndim", 0) == 0:
        return bound
    if bound.size == 0:
        return None
    compact = without_repeats(torch.tensor(bound.copy()))
    while compact.ndim and len(compact) == 1:
        compact = compact[0]
    return compact


class SampleReader:
    """Shows each entry of a batch to the checks as its space sees it. The batch itself is left alone."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._spaces: dict[Keys, tuple[str, tuple[str, ...]]] = dict(_spaces_in(outline, ()))
        self.has_spaces: bool = bool(self._spaces)
        self._has_containers: bool = any(kind in CONTAINER_SPACES for kind, _ in self._spaces.values())

    def has_plain_containers(self, batch: object) -> bool:
        """For a batch that has the right keys: whether `read` is sure to find no fault with a container."""
        return not self._has_containers or _is_plain(batch, self._outline)

    def read(self, node: Any, path: Keys, strict: bool, failures: list[Failure]) -> object:
        if path not in self._spaces or node is None or isinstance(node, Proxy):
            return node
        kind, detail = self._spaces[path]
        if kind in CONTAINER_SPACES:
            failures += _container_failures(node, kind, detail if strict else None, path)
            found = describe(node) if kind == "Tuple" else None
            return tuple(node) if found is not None and found.library == "numpy" and found.shape else node
        if type(node) is Stack:
            members = [self.read(member, path, strict, failures) for member in node.members]
            return Stack(tuple(members), node.dim)
        try:
            return _as_array(node, kind, detail[0], path)
        except GuardError as error:
            failures.append(Failure(path, "values", str(error)))
            return node


def _spaces_in(outline: Outline, at: Keys) -> Iterator[tuple[Keys, tuple[str, tuple[str, ...]]]]:
    """The kind of each space, with the one dtype of an array or the keys of a container."""
    if outline.space is not None:
        detail = tuple(outline.keys) if outline.spec is None else parsed_spec(str(outline.spec)).dtypes
        yield at, (outline.space, detail)
    for key, child in outline.keys.items():
        yield from _spaces_in(child, (*at, key))


def _is_plain(node: object, outline: Outline) -> bool:
    if outline.space is not None and isinstance(node, (dict, tuple, list)):
        is_right_kind = isinstance(node, dict) == (outline.space == "Dict")
        if not is_right_kind or len(node) != len(outline.keys):
            return False
    inner = [(key, child) for key, child in outline.keys.items() if child.spec is None]
    children = (entries(node) or {}) if inner else {}
    return all(_is_plain(children.get(key), child) for key, child in inner)


def _container_failures(node: object, kind: str, only_keys: Keys | None, path: Keys) -> list[Failure]:
    """The faults of a dict, tuple or list. Other containers, such as a TensorDict, stand for either kind."""
    if not (isinstance(node, dict) or type(node) is tuple or type(node) is list):
        return []
    if isinstance(node, dict) != (kind == "Dict"):
        return [Failure(path, "type", f"{label_of(path)}: expected a {kind.lower()}, got {value_text(node)}")]
    pairs = node.items() if isinstance(node, dict) else enumerate(node)
    empty = [(*path, str(text_key(key))) for key, value in pairs if value is None]
    return [
        Failure(extra, "unexpected", f"{label_of(extra)}: not in the space")
        for extra in empty
        if only_keys is not None and extra[-1] not in only_keys
    ]


def _as_array(value: object, kind: str, dtype: str, path: Keys) -> object:
    """`value` in the space's dtype if the space takes it for that; else the Spec will refuse it."""
    if dtype not in TORCH_DTYPES:
        return value
    found = describe(value)
    if found is None or (kind == "Box" and found.library == "numpy" and type(value).__name__ != "ndarray"):
        value = _from_python(value, kind, TORCH_DTYPES[dtype])
        found = describe(value)
    if found is None or found.dtype == dtype or found.dtype not in TORCH_DTYPES:
        return value
    if kind == "MultiBinary":
        tensor = as_tensor(value)
        ones = tensor == 1
        require(ones | (tensor == 0), "expected only zeros and ones", (), Origin(label_of(path)))
        return ones.to(TORCH_DTYPES[dtype])
    is_taken = _casts_safely(found.dtype, dtype) and (kind, found.dtype) != ("Discrete", "bool")
    return as_tensor(value).to(TORCH_DTYPES[dtype]) if is_taken else value


def _from_python(value: object, kind: str, dtype: torch.dtype) -> object:
    """The array that a space makes of a number or a list."""
    import numpy as np

    if kind == "Box":
        is_taken = isinstance(value, (int, float, Sequence, np.generic))
    else:
        is_taken = isinstance(value, int if kind == "Discrete" else Sequence)
    if is_taken:
        with contextlib.suppress(ValueError, TypeError, OverflowError), np.errstate(all="ignore"):
            return np.asarray(value, _numpy_dtype(dtype) if kind in ("Box", "Discrete") else None)
    return value


@compile_time(cache=256)
def _casts_safely(source: str, target: str) -> bool:
    import numpy as np

    try:
        return bool(np.can_cast(_numpy_dtype(TORCH_DTYPES[source]), _numpy_dtype(TORCH_DTYPES[target])))
    except (TypeError, RuntimeError):  # a dtype such as qint8, which has no likeness in NumPy
        return False


def _numpy_dtype(dtype: torch.dtype) -> "NumpyDtype":
    return to_numpy(torch.empty(0, dtype=dtype, device="cpu")).dtype
