"""`Inferred`: what `infer_shapes` says of one node."""

import dataclasses

import torch

from tensorlike._internal import TORCH_NAMES


@dataclasses.dataclass(frozen=True)
class Inferred:
    """What `infer_shapes` knows of one node's value.

    A tensor has `dtype` and `shape`, each None if unknown. A size is an int, or text such as `"2*hidden"`.
    A tuple, list or dict has `items`. `value` is the text of anything else, such as a size; it is empty
    for a guard and for None.

    >>> traced = fx_passes.infer_shapes(torch.fx.symbolic_trace(lambda x: x.flatten()), ["f32[n 4]"])
    >>> traced.graph.output_node().meta["inferred"]
    Inferred(dtype=torch.float32, shape=('4*n',), items=None, value=None)
    """

    dtype: torch.dtype | None = None
    shape: tuple[int | str, ...] | None = None
    items: "tuple[Inferred, ...] | None" = None
    value: str | None = None

    @property
    def known(self) -> bool:
        """Whether the shape, or the value, is known."""
        if self.items is not None:
            return all(item.known for item in self.items)
        return self.shape is not None or self.value is not None

    def __str__(self) -> str:
        if self.items is not None:
            return f"({', '.join(str(item) or 'None' for item in self.items)})"
        if self.value is not None:
            return self.value
        dtype = "" if self.dtype is None else TORCH_NAMES[self.dtype]
        if self.shape is None:
            return dtype + "[...]" if dtype else "unknown"
        return f"{dtype}[{', '.join(map(str, self.shape))}]"
