"""One vocabulary of dtypes for every array library: short names such as `f32`, and families."""

import functools
import re
from collections.abc import Iterable

import torch

from tensorlike._base.errors import SpecError
from tensorlike._base.limits import MAX_ALTERNATIVES, quoted
from tensorlike._base.torch_private import compile_time

_PREFIXES = {"float": "f", "bfloat": "bf", "int": "i", "uint": "u", "complex": "c"}
_BASIC_FAMILIES = {
    "floating": r"b?f\d+|float\d_\w+",
    "signed": r"i\d+",
    "unsigned": r"u\d+",
    "complex": r"c\d+",
    "quantized": r"qu?int\w+",
}
FAMILIES: dict[str, tuple[str, ...]] = {
    **{family: (family,) for family in _BASIC_FAMILIES},
    "integer": ("signed", "unsigned"),
    "inexact": ("floating", "complex"),
    "real": ("floating", "signed", "unsigned"),
    "numeric": ("floating", "signed", "unsigned", "complex"),
}
# torch means one width by these, Python another, and jaxtyping a whole family.
_AMBIGUOUS = {"float": "'floating' or 'float32'", "int": "'integer' or 'int64'"}


def short_name(dtype: object) -> str:
    """`f32` for any library's float32, or for that word. Other dtypes keep the name that they have."""
    name = str(getattr(dtype, "__name__", None) or getattr(dtype, "name", dtype))
    name = name.rpartition(".")[2].removesuffix("_")
    stem = name.rstrip("0123456789")
    return _PREFIXES[stem] + name[len(stem) :] if stem in _PREFIXES and stem != name else name


TORCH_NAMES: dict[torch.dtype, str] = {
    dtype: short_name(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)
}
TORCH_DTYPES: dict[str, torch.dtype] = {name: dtype for dtype, name in TORCH_NAMES.items()}


@compile_time(cache=4096)
def admits(allowed: tuple[str, ...], name: str) -> bool:
    """Whether the dtype called `name` is among the `allowed` dtypes and families."""
    families = [basic for entry in allowed for basic in FAMILIES.get(entry, ())]
    return name in allowed or any(re.fullmatch(_BASIC_FAMILIES[family], name) for family in families)


@functools.lru_cache(maxsize=256)
def torch_dtypes(allowed: tuple[str, ...]) -> frozenset[torch.dtype]:
    return frozenset(dtype for dtype, name in TORCH_NAMES.items() if admits(allowed, name))


def parse_dtypes(dtypes: object) -> tuple[str, ...]:
    """The canonical names of a dtype, a family, `"f32|f64"` or a collection of these."""
    if isinstance(dtypes, str):
        dtypes = dtypes.split("|")
    entries: Iterable[object] = dtypes if isinstance(dtypes, (tuple, list, set, frozenset)) else (dtypes,)
    names = {_parse_one(entry) for entry in entries}
    if not names:
        raise SpecError("an empty collection of dtypes admits nothing")
    if len(names) > MAX_ALTERNATIVES:
        raise SpecError(f"a Spec can name at most {MAX_ALTERNATIVES} dtypes")
    return tuple(sorted(name for name in names if not admits(tuple(names - {name}), name)))


def _parse_one(entry: object) -> str:
    name = short_name(entry).strip()
    if name in _AMBIGUOUS:
        raise SpecError(f"the dtype {entry!r} is ambiguous; write {_AMBIGUOUS[name]}")
    if name in FAMILIES or name in TORCH_DTYPES:
        return name
    if isinstance(entry, str) and isinstance(alias := vars(torch).get(name), torch.dtype):
        return TORCH_NAMES[alias]
    if re.fullmatch(r"f128|c256|float[468]_e\dm\d\w*|prng_key", name):  # NumPy's and JAX's, which torch lacks
        return name
    raise SpecError(
        f"unknown dtype {quoted(entry)}; give a dtype, a name such as 'float32' or 'f32', "
        f"or one of the families {', '.join(FAMILIES)}"
    )
