"""Defines the torch operators through which guards run inside captured graphs.

Exported programs store the operators' names and arguments, so both are a stored format.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.fx.node import has_side_effect

from tensorlike._base.onnx import refuse_onnx_export
from tensorlike._base.symbolic import is_jit_size, specialized
from tensorlike._base.torch_private import (
    below_autograd,
    compile_time,
    is_functional,
    is_recording_operators,
    is_transformed,
    keep_under_inductor,
    replace_call,
    tracer_of,
)
from tensorlike._base.types import Size

_Shortcut: TypeAlias = Callable[[Callable[..., None]], Callable[..., None]]
_library: Any = cast(Any, torch.library).Library("tensorlike", "DEF")


def declare(
    schema: str, kernel: Callable[..., object], fake: Callable[..., object], batched: Callable[..., object]
) -> None:
    """Adds an operator, with its kernel, its form for tensors without data, and its rule for vmap."""
    name = schema.partition("(")[0]
    analysis = "CONSERVATIVE" if schema.endswith("()") else ""  # TorchScript drops a call without a result
    _library.define(schema, analysis, tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    if analysis:
        _library.impl(name, fake, "Meta")
    else:
        torch.library.register_fake(f"tensorlike::{name}", fake, lib=_library)
    torch.library.register_vmap(f"tensorlike::{name}", batched, lib=_library)


def define_above_autograd(schema: str, check: Callable[..., None]) -> None:
    """Adds an operator that runs `check(tensor, text)` where the tensor still shows its place in autograd."""
    name: str = schema.partition("(")[0]

    def with_autograd(tensor: Tensor, text: str) -> None:
        check(tensor, text)
        # AOTAutograd compiles the gradients in, so that nothing of them is left to check in its graph.
        if is_recording_operators() and not is_functional(tensor) and not is_transformed():
            below_autograd(getattr(torch.ops.tensorlike, name), tensor, text)

    def batched(_: object, __: object, tensor: Tensor, text: str) -> tuple[None, None]:
        getattr(torch.ops.tensorlike, name)(tensor, text)
        return None, None

    declare(schema, check, lambda *_: None, batched)
    _library.impl(name, with_autograd, "Autograd")
    _keep_calls_of(name)


def _keep_calls_of(name: str) -> None:
    packet = getattr(torch.ops.tensorlike, name)
    has_side_effect(packet)
    has_side_effect(packet.default)


def define(
    name: str, kernel: Callable[..., None], reads_values: bool, shortcut: _Shortcut | None = None
) -> None:
    """Makes `call(name, values, constants)` run `kernel(values, *constants)` when the graph runs.

    Under vmap a kernel that reads values sees each tensor's batch axis in front; another sees one sample.
    A `shortcut` is given the operator's own call, and returns what Python is to call in its place.
    """

    def run(tensors: list[Tensor], sizes: list[int], text: str) -> None:
        layout, constants = _decoded(text)
        kernel(tensors if layout is None else _unpacked(tensors, sizes, layout), *constants)

    def batched(
        _: object, axes: tuple[list[int | None], ...], tensors: list[Tensor], *rest: object
    ) -> tuple[None, None]:
        unbatched = torch.movedim if reads_values else torch.select
        pairs = zip(tensors, axes[0], strict=True)
        operator = getattr(torch.ops.tensorlike, name)
        operator([tensor if axis is None else unbatched(tensor, axis, 0) for tensor, axis in pairs], *rest)
        return None, None

    declare(f"{name}(Tensor[] tensors, SymInt[] sizes, str text) -> ()", run, lambda *_: None, batched)
    if shortcut is not None:
        replace_call(getattr(torch.ops.tensorlike, name).default, shortcut)
    _keep_calls_of(name)
    if reads_values:  # under torch.compile, metadata is checked while compiling
        keep_under_inductor(getattr(torch.ops.tensorlike, name).default)


def call(name: str, values: Sequence[object], constants: tuple[object, ...]) -> None:
    """Tensors and sizes among the `values` become operands; the rest travels as text."""
    refuse_onnx_export("the guards of this model")
    tensors: list[Tensor] = []
    sizes: list[Size] = []
    layout: list[tuple[str, object]] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value.detach())
            layout.append(("tensor", None))
        elif isinstance(value, tuple) and any([is_jit_size(size) for size in value]):
            tensors.append(torch.stack([torch.scalar_tensor(0).long() + size for size in value]))
            layout.append(("stacked shape", None))
        elif isinstance(value, torch.Size):
            sizes.extend(value)
            layout.append(("shape", len(value)))
        elif isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
            sizes.append(value)
            layout.append(("size", None))
        else:
            layout.append(("constant", specialized(value) if isinstance(value, float) else f"{value}"))
    getattr(torch.ops.tensorlike, name).default(tensors, sizes, encoded(tuple(layout), constants))


def call_on_node(name: str, tensor: Proxy, constants: tuple[object, ...]) -> Proxy:
    """`call`, for a tensor that is known only as a Proxy of the graph of operators."""
    operator = getattr(torch.ops.tensorlike, name).default
    text = encoded((("tensor", None),), constants)
    return tracer_of(tensor).create_proxy("call_function", operator, ([tensor], [], text), {})


@compile_time()
def encoded(*parts: object) -> str:
    return json.dumps(parts)


@functools.lru_cache(maxsize=4096)
def _decoded(text: str) -> tuple[Any, Any]:
    """The layout, or None if there are only tensors, and the constants."""
    layout, constants = json.loads(text)
    return None if all(kind == "tensor" for kind, _ in layout) else layout, constants


def _unpacked(tensors: list[Tensor], sizes: list[int], layout: list[tuple[str, Any]]) -> list[object]:
    next_tensor, next_size = iter(tensors).__next__, iter(sizes).__next__
    readers: dict[str, Callable[[int], object]] = {
        "tensor": lambda _: next_tensor(),
        "size": lambda _: next_size(),
        "shape": lambda rank: torch.Size(next_size() for _ in range(rank)),
        "stacked shape": lambda _: torch.Size(next_tensor().tolist()),
        "constant": lambda constant: constant,
    }
    return [readers[kind](detail) for kind, detail in layout]
