"""Opt-in casts to a Spec's dtype, device and library, which never change what a value means.

Traced graphs call `coerce`, so its name and arguments are a stored format.
"""

import sys
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Proxy

from tensorlike._base.errors import GuardError, SpecError
from tensorlike._base.origin import Origin, StoredOrigin
from tensorlike._base.recording import recorder_for
from tensorlike._base.targets import NodeTarget, recorded
from tensorlike._base.torch_private import compile_time
from tensorlike._nodes.targets import require
from tensorlike._schemas.entries import text_key
from tensorlike._schemas.failures import Failure, origin_of
from tensorlike._schemas.outline import Keys, TensorEntry
from tensorlike._spec.arrays import as_tensor, describe
from tensorlike._spec.dtypes import TORCH_DTYPES, TORCH_NAMES, admits
from tensorlike._spec.spec import ParsedSpec, Spec, parsed_spec
from tensorlike._trees.containers import LAZY_STACK, kind_of

# The text of a Spec for a tensor, or ((key, casts), ...) for a container.
Casts: TypeAlias = "str | tuple[tuple[str, Casts], ...]"

_NUMBERS: dict[type[object], torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}
_PREFERRED = ("f32", "i64", "u8", "c64")


def casts_of(tensors: list[TensorEntry], depth: int = 0) -> Casts:
    if tensors and len(tensors[0].path) == depth:
        spec = parsed_spec(tensors[0].spec)
        return str(Spec(dtype=spec.dtypes or None, device=spec.device, library=spec.library))
    groups: dict[str, list[TensorEntry]] = {}
    for entry in tensors:
        groups.setdefault(entry.path[depth], []).append(entry)
    return tuple((key, casts_of(group, depth + 1)) for key, group in groups.items())


@compile_time(cache=256)
def preferred_dtype(allowed: tuple[str, ...]) -> torch.dtype:
    """The usual one among the `allowed` dtypes and families."""
    for name in (*_PREFERRED, *TORCH_DTYPES):
        if not allowed or admits(allowed, name):
            return TORCH_DTYPES[name]
    raise SpecError(f"torch has no dtype {' or '.join(allowed)}")


@NodeTarget()
def coerce(
    node: object, casts: Casts, path: Keys, origin: StoredOrigin, failures: list[Failure] | None = None
) -> Any:
    """`node` itself if nothing needs a cast, else a new tree. A refusal raises, or goes to `failures`."""
    if isinstance(node, Proxy) and (call := recorded(coerce, (node, casts, path, tuple(origin)))):
        return call.result
    if isinstance(casts, str):
        if failures is None:
            return _cast(node, parsed_spec(casts), origin_of(path, Origin.of(origin)))
        try:
            return _cast(node, parsed_spec(casts), origin_of(path, Origin()))
        except GuardError as error:
            failures.append(Failure(path, "coercion", str(error)))
            return node
    kind = kind_of(node)
    if kind is None:
        return node
    wanted, changed, is_stack = dict(casts), {}, kind is LAZY_STACK
    for key, child in kind.children(node).items():
        if is_stack:
            new = coerce(child, casts, path, origin, failures)
        elif isinstance(name := text_key(key), str) and name in wanted:
            new = coerce(child, wanted[name], (*path, name), origin, failures)
        else:
            continue
        if new is not child:
            changed[key] = new
    return kind.rebuild(node, changed) if changed else node


def _cast(value: object, spec: ParsedSpec, origin: Origin) -> object:
    if type(value) in _NUMBERS and (type(value) is not int or abs(value) < 2**63):
        value = torch.tensor(value, dtype=_NUMBERS[type(value)])
    found = describe(value)
    if found is None or found.dtype not in TORCH_DTYPES or not _is_dense(value):
        return value  # the Spec will refuse it if it needed a cast
    if spec.library == "torch" and found.library != "torch":
        value = as_tensor(value).clone()
    if spec.dtypes and not admits(spec.dtypes, found.dtype):
        source, dtype = as_tensor(value), preferred_dtype(spec.dtypes)
        result = (source.real if source.is_complex() and not dtype.is_complex else source).to(dtype)
        # An assumption, like the cast itself, holds at every level and is not stripped.
        problem = "casting " + found.dtype + " to " + TORCH_NAMES[dtype] + " would change a value"
        require(_survives(source.detach(), result.detach()), problem, (), origin, assumed=True)
        value = result if isinstance(value, Tensor) else _cast_natively(value, found.library, dtype)
    elif spec.dtypes and isinstance(value, Tensor) and recorder_for() is not None:
        is_same = value.dtype == TORCH_DTYPES[found.dtype]
        require(is_same, "traced without a cast from {}", (value.dtype,), origin, assumed=True)
    if spec.device and isinstance(value, Tensor) and not spec.admits_device(str(value.device)):
        value = value.to(spec.device)
    return value


def _is_dense(value: object) -> bool:
    if not isinstance(value, Tensor):
        return True
    return value.layout == torch.strided and not value.is_nested and not value.is_quantized


def _cast_natively(array: Any, library: str, dtype: torch.dtype) -> object:
    name = str(dtype).removeprefix("torch.")
    if library == "mlx":
        return array.astype(getattr(sys.modules["mlx.core"], name.replace("bool", "bool_")))
    return array.astype(name)


def _survives(source: Tensor, result: Tensor) -> Tensor:
    """Where the cast keeps the value. Only from one floating dtype to another may it round."""
    if source.is_complex() and result.is_complex():
        return _survives(source.real, result.real) & _survives(source.imag, result.imag)
    if source.is_complex():
        return (source.imag == 0) & _survives(source.real, result)
    result = result.real if result.is_complex() else result
    if source.is_floating_point() and result.is_floating_point():
        before, after, limits = _wide(source), _wide(result), torch.finfo(result.dtype)
        # Some 8-bit dtypes stop at their largest number instead of overflowing.
        in_range = after.isfinite() & (before.abs() <= min(limits.max * (1 + limits.eps), sys.float_info.max))
        return torch.where(before.isfinite(), in_range, (before == after) | (before.isnan() & after.isnan()))
    if source.is_floating_point():
        return _is_whole_in(_wide(source), result.dtype)
    returns = result.to(source.dtype) == source
    if result.is_floating_point():
        return returns & _is_whole_in(_wide(result), source.dtype)
    if source.dtype.is_signed != result.dtype.is_signed:  # -1 comes back from 255
        return returns & ((source if source.dtype.is_signed else result) >= 0)
    return returns


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def _is_whole_in(values: Tensor, dtype: torch.dtype) -> Tensor:
    least, most = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    # Both ends are zero or powers of two, so they are exact as floats.
    return (values == values.trunc()) & (values >= float(least)) & (values < float(most + 1))
