"""What a schema says, as a tree of immutable records, and the paths by which users name its parts."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import MAX_NESTING, quoted
from tensorlike._spec.dtypes import FAMILIES, TORCH_DTYPES
from tensorlike._spec.shapes import parse_shape, shape_text
from tensorlike._spec.spec import ShapeLike, Spec, parsed_spec, split_shape

Batch = TypeVar("Batch")
Keys = tuple[str, ...]
CustomCheck = Callable[[Any], object]

ARRAY_SPACES = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
CONTAINER_SPACES = ("Dict", "Tuple")


class Outline(NamedTuple):
    """One tensor if it has a `spec`, else a container. `device`, `strict` and `coerce` reach all below."""

    spec: Spec | None = None
    keys: Mapping[str, "Outline"] = {}
    batch_size: str | None = None
    device: str | None = None
    strict: bool = False
    coerce: bool = False
    optional: bool = False
    checks: tuple[CustomCheck, ...] = ()
    name: str | None = None
    title: str | None = None
    description: str | None = None
    metadata: Mapping[str, object] | None = None
    space: str | None = None  # the kind of Gymnasium space whose way of reading a sample applies

    def options(self) -> dict[str, object]:
        """The options that are not at their default."""
        pairs = list(zip(self._fields, self, Outline(), strict=True))[2:]
        return {name: value for name, value, default in pairs if value != default}

    def may_be_absent(self) -> bool:
        if self.spec is not None:
            return parsed_spec(str(self.spec)).optional
        return self.optional or (bool(self.keys) and all(key.may_be_absent() for key in self.keys.values()))


class TensorEntry(NamedTuple):
    """A tensor of an outline, with what the containers above it add."""

    path: Keys = ()
    spec: str = ""
    leading: tuple[tuple[Keys, str], ...] = ()  # each container with a batch size, and that as "[batch ...]"
    coerce: bool = False
    optional: bool = False


def tensor_entries(
    outline: Outline, above: TensorEntry | None = None, device: str | None = None
) -> Iterator[TensorEntry]:
    """Each tensor of `outline`, depth first. `above` and `device` are what its containers hand down."""
    path, _, inherited, coerce, optional = above or TensorEntry()
    leading = list(inherited)
    device, coerce = outline.device or device, outline.coerce or coerce
    optional = optional or outline.may_be_absent()
    if outline.batch_size:
        leading.append((path, f"[{_named_batch_axes(outline.batch_size, path)} ...]"))
    if outline.spec is not None:
        spec = outline.spec.replace(optional=True) if optional else outline.spec
        spec = spec.replace(device=spec.options.get("device", device)) if device else spec
        clauses = tuple((owner, shape + " optional" * optional) for owner, shape in leading)
        yield TensorEntry(path, str(spec), clauses, coerce, optional)
    for key, child in outline.keys.items():
        inner = TensorEntry((*path, key), "", tuple(leading), coerce, optional)
        yield from tensor_entries(child, inner, device)


def _named_batch_axes(batch_size: str, at: Keys) -> str:
    """Gives each free axis a name of its own: whatever its size, the entries must agree on it."""
    suffix = "".join("_" + key for key in at)
    if len(suffix) > 100 or not all(key.isascii() and key.isalnum() for key in at):
        suffix = "__" + hashlib.sha256(repr(at).encode()).hexdigest()[:12]
    axes = enumerate(batch_size.split())
    return " ".join(f"batch_size{n}{suffix}" if axis == "_" else axis for n, axis in axes)


def make_outline(contents: Spec | Iterable[tuple[Keys, Outline]], **options: Any) -> Outline:
    """The checked, canonical outline of one tensor, or of a container with outlines at some paths."""
    for option, value in options.items():
        wanted = _OPTION_TYPES.get(option)
        if wanted is not None and not isinstance(value, wanted[0]):
            raise SpecError(f"{option} must be {wanted[1]}, got {quoted(value)}")
    draft = Outline(**options)
    checks = (draft.checks,) if callable(draft.checks) else draft.checks
    if not isinstance(checks, (list, tuple)) or not all(callable(check) for check in checks):
        raise SpecError(f"checks must be a function or a list of functions, got {quoted(checks)}")
    draft = draft._replace(
        batch_size=None if draft.batch_size is None else _batch_text(draft.batch_size),
        device=None if draft.device is None else Spec(device=draft.device).options["device"],
        checks=tuple(checks),
    )
    _require_fitting_space(draft.space, contents if isinstance(contents, Spec) else None)
    if isinstance(contents, Spec):
        return _tensor_outline(draft, contents)
    outline = draft._replace(keys=_nested(list(contents), ()))
    require_shallow(_depth(outline))
    return outline


_OPTION_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("strict", "coerce", "optional"), (bool, "true or false")),
    **dict.fromkeys(("name", "title", "description"), ((str, type(None)), "text")),
    "metadata": ((Mapping, type(None)), "a mapping"),
}


def _require_fitting_space(space: object, spec: Spec | None) -> None:
    kinds = CONTAINER_SPACES if spec is None else ARRAY_SPACES
    if space not in (None, *kinds):
        what = "container" if spec is None else "tensor"
        raise SpecError(f"the space of a {what} must be one of {', '.join(kinds)}, got {quoted(space)}")
    dtypes = () if spec is None else parsed_spec(str(spec)).dtypes
    if space is not None and spec is not None and (len(dtypes) != 1 or dtypes[0] in FAMILIES):
        raise SpecError(f"a {space} space needs a Spec with one dtype, got {spec}")


def _tensor_outline(draft: Outline, spec: Spec) -> Outline:
    if draft.batch_size == "" or draft.strict:
        raise SpecError(
            "strict and an empty batch_size apply to containers, and this schema is of one tensor"
        )
    braced = parsed_spec(str(spec)).braced_names()
    if braced:
        raise SpecError(f"a schema has no arguments to read {braced[0]} from; use a plain name or a number")
    return draft._replace(spec=spec.replace(optional=True) if draft.optional else spec, optional=False)


def _batch_text(batch_size: object) -> str:
    text = split_shape(batch_size if isinstance(batch_size, (str, tuple, list)) else [batch_size])[0]
    shapes = parse_shape(text)
    if not all(axis.isidentifier() or axis.isdecimal() for axis in shape_text(shapes).split()):
        raise SpecError(
            f"batch_size must be a fixed number of sizes or names, got {quoted(batch_size)}; "
            "for any number of axes, start each shape with '*batch'"
        )
    return shape_text(shapes)


def _nested(placed: list[tuple[Keys, Outline]], at: Keys) -> dict[str, Outline]:
    groups: dict[str, list[tuple[Keys, Outline]]] = {}
    for path, outline in placed:
        if not path:
            raise SpecError("a path needs at least one key")
        require_shallow(len(path))
        groups.setdefault(path[0], []).append((path[1:], outline))
    keys = {}
    for key, group in groups.items():
        whole = [outline for path, outline in group if not path]
        inner = [(path, outline) for path, outline in group if path]
        if len(whole) > 1 or (inner and whole and whole[0].spec is not None):
            raise SpecError(f"{path_text((*at, key))} is described twice")
        base = whole[0] if whole else Outline()
        stated = [((name,), child) for name, child in base.keys.items()]
        keys[key] = base._replace(keys=_nested(stated + inner, (*at, key))) if inner else base
    return keys


def require_shallow(depth: int) -> None:
    if depth > MAX_NESTING:
        raise SpecError(f"a schema can nest at most {MAX_NESTING} keys deep")


def _depth(outline: Outline) -> int:
    return max((1 + _depth(child) for child in outline.keys.values()), default=0)


def parse_path(path: object) -> Keys:
    """The keys of a path. Text is split at each dot without a backslash; a tuple lists keys as they are."""
    if isinstance(path, str):
        keys = [""]
        for token in re.findall(r"\\[\\.]|\.|[^\\.]+|\\", path):
            if token == ".":
                keys.append("")
            else:
                keys[-1] += token[1] if token in ("\\.", "\\\\") else token
        return tuple(keys)
    parts = path if isinstance(path, tuple) else (path,)
    if not all(isinstance(part, (str, int)) for part in parts):
        raise SpecError(f"a path is text such as 'next.obs' or a tuple of keys, got {quoted(path)}")
    return tuple(str(part) for part in parts)


def path_text(path: Keys) -> str:
    return ".".join([key.replace("\\", "\\\\").replace(".", "\\.") for key in path])


def as_spec(given: "Spec | ShapeLike") -> Spec:
    """A Spec as it is, or one made from its text or from a bare shape."""
    if isinstance(given, Spec):
        return given
    return Spec.parse(given) if isinstance(given, str) and "[" in given else Spec(given)


def parse_spec(text: str) -> Spec:
    """`as_spec` for the text in a schema, which may come from a file or be meant as a dtype."""
    if text in TORCH_DTYPES or isinstance(vars(torch).get(text), torch.dtype):
        raise SpecError(f"{text!r} would be the name of an axis; for the dtype, write '{text}[...]'")
    return as_spec(text)
