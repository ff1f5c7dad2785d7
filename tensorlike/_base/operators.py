"""Defines the torch operators through which guards run inside captured graphs.

Exported programs store the operators' names and arguments, so both are a stored format.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx.node import has_side_effect

from tensorlike._base.symbolic import is_jit_size, specialized
from tensorlike._base.torch_private import compile_time, keep_under_inductor

_library: Any = cast(Any, torch.library).Library("tensorlike", "DEF")


def define(name: str, kernel: Callable[..., None], reads_values: bool) -> None:
    """Makes `call(name, values, constants)` run `kernel(values, *constants)` when the graph runs.

    Under vmap a kernel that reads values sees each tensor's batch axis in front; another sees one sample.
    """

    def run(tensors: list[Tensor], sizes: list[int], text: str) -> None:
        layout, constants = json.loads(text)
        kernel(_unpacked(tensors, sizes, layout), *constants)

    def batched(_: object, axes: tuple[Any, ...], tensors: list[Tensor], *rest: Any) -> tuple[None, None]:
        unbatched = torch.movedim if reads_values else torch.select
        pairs = zip(tensors, axes[0], strict=True)
        operator = getattr(torch.ops.tensorlike, name)
        operator([tensor if axis is None else unbatched(tensor, axis, 0) for tensor, axis in pairs], *rest)
        return None, None

    _library.define(
        f"{name}(Tensor[] tensors, SymInt[] sizes, str text) -> ()",
        "CONSERVATIVE",  # or TorchScript would drop a call that has no result
        tags=(torch.Tag.cudagraph_unsafe,),
    )
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, lambda *_: None, "Meta")
    torch.library.register_vmap(f"tensorlike::{name}", batched, lib=_library)
    packet = getattr(torch.ops.tensorlike, name)
    has_side_effect(packet)
    has_side_effect(packet.default)
    if reads_values:  # under torch.compile, metadata is checked while compiling
        keep_under_inductor(packet.default)


def call(name: str, values: Sequence[Any], constants: tuple[Any, ...]) -> None:
    """Tensors and sizes among the `values` become operands; the rest travels as text."""
    tensors: list[Tensor] = []
    sizes: list[Any] = []
    layout: list[tuple[str, Any]] = []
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
    getattr(torch.ops.tensorlike, name)(tensors, sizes, _encoded(tuple(layout), constants))


def call_on_node(name: str, tensor: Any, constants: tuple[Any, ...]) -> Any:
    """`call`, for a tensor that is known only as a Proxy of the graph of operators."""
    operator = getattr(torch.ops.tensorlike, name).default
    text = _encoded((("tensor", None),), constants)
    return tensor.tracer.create_proxy("call_function", operator, ([tensor], [], text), {})


@compile_time()
def _encoded(*parts: object) -> str:
    return json.dumps(parts)


def _unpacked(tensors: list[Tensor], sizes: list[int], layout: list[tuple[str, Any]]) -> list[Any]:
    next_tensor, next_size = iter(tensors).__next__, iter(sizes).__next__
    readers: dict[str, Callable[[Any], object]] = {
        "tensor": lambda _: next_tensor(),
        "size": lambda _: next_size(),
        "shape": lambda rank: torch.Size(next_size() for _ in range(rank)),
        "stacked shape": lambda _: torch.Size(next_tensor().tolist()),
        "constant": lambda constant: constant,
    }
    return [readers[kind](detail) for kind, detail in layout]
