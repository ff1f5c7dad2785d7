"""The adapter for torch. Every method also takes Proxies, so code written against the interface traces."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.fx.proxy import TraceError

from tensorlike.adapters._base import TensorAdapter

# torch cannot mask these, so it masks their bits.
_SIGNED: dict[torch.dtype, torch.dtype] = {
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
}


class TorchTensorAdapter(TensorAdapter[Tensor]):
    """Operates on torch tensors and FX Proxies.

    >>> tl.adapters.TorchTensorAdapter().apply_mask(torch.ones(2), torch.tensor([True, False]), -torch.inf)
    tensor([-inf, 1.])
    """

    library_name: str = "torch"

    def shape(self, tensor: Tensor) -> list[int]:
        """The size of each axis; for a Proxy whose rank no guard has fixed, the traced shape."""
        sizes = tensor.shape
        try:
            return [*sizes]
        except TraceError:
            return cast("list[int]", sizes)

    def unsqueeze(self, tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(0)

    def squeeze(self, tensor: Tensor) -> Tensor:
        return tensor.squeeze(0)

    def to_list(self, tensor: Tensor) -> list[Any]:
        return tensor.tolist()

    def to_scalar(self, tensor: Tensor) -> Any:
        return tensor.item()

    def full_like(self, tensor: Tensor, fill_value: Any) -> Tensor:
        return torch.full_like(tensor, fill_value)

    def concatenate(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat(cast("list[Tensor]", tensors if isinstance(tensors, Proxy) else [*tensors]))

    def get_device(self, tensor: Tensor) -> str:
        """The device's name; for a Proxy, the traced device."""
        device: object = tensor.device
        return str(device) if isinstance(device, torch.device) else cast(str, device)

    def to_device(self, tensor: Tensor, device: str) -> Tensor:
        return tensor.to(device)

    def boolean_ones_like(self, tensor: Tensor) -> Tensor:
        return torch.ones_like(tensor, dtype=torch.bool)

    def apply_mask(self, tensor: Tensor, mask: Tensor, value: Any) -> Tensor:
        if tensor.dtype in _SIGNED:
            signed, filled = _SIGNED[tensor.dtype], torch.full_like(tensor, value)
            return torch.where(mask.bool(), filled.view(signed), tensor.view(signed)).view(tensor.dtype)
        return torch.masked_fill(tensor, mask.bool(), value)

    def argsort_descending(self, tensor: Tensor) -> Tensor:
        return torch.argsort(tensor, dim=-1, descending=True, stable=True)

    def to_torch(self, tensor: Tensor) -> Tensor:
        return tensor
