"""Spares the later runs of a trace the arithmetic of the costly layers, which the plain run has done.

Such a layer is a function of its settings, its weights and its input. Where all are as they were, so is the
result. The plain run itself always computes.
"""

import collections
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fx_passes._sandbox.layers import classes_named
from fx_passes._sandbox.state.objects import module_dict
from fx_passes._sandbox.state.undo_log import UndoLog, address_of
from fx_passes._torch_private.execution import gradient_modes
from fx_passes._torch_private.modules import PARAMETERS

COSTLY: frozenset[type[object]] = frozenset(classes_named("Linear Conv?d ConvTranspose?d"))
_MOST_BYTES = 1 << 28
# Below these, a copy is no quicker: the products for one element of the result, and for a whole linear layer.
_LEAST_FAN_IN, _LEAST_PRODUCTS = 32, 1 << 20
# Unlike floats, these tell the two zeros apart, and find a NaN equal to itself.
_BITS: dict[torch.dtype, torch.dtype] = {
    **dict.fromkeys((torch.float16, torch.bfloat16), torch.int16),
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}


class _Call(NamedTuple):
    circumstances: list[object]  # all that the result depends on, but for the values of the input
    bits: Tensor  # of the input
    result: Tensor
    held: object  # which keeps the ids and the addresses among the circumstances in use


Results = dict[tuple[int, int], _Call]  # by the id of the layer, and how often the run has called it


class Reuse:
    """One run's use of the results. If it `is_plain` it adds to them, and otherwise it takes from them."""

    def __init__(self, results: Results, undo_log: UndoLog, is_plain: bool) -> None:
        self._results = results
        self._undo_log = undo_log
        self._is_plain = is_plain
        self._counts: collections.Counter[int] = collections.Counter()
        self._bytes = 0

    def forward(self, settings: list[object], layer: nn.Module, x: Tensor) -> Tensor:
        """For a costly layer that only computes, with no mode looking on."""
        self._counts[id(layer)] += 1
        key = id(layer), self._counts[id(layer)]
        if (
            (known := self._results.get(key)) is not None
            and self._circumstances(settings, layer, x) == known.circumstances
            and torch.equal(x.view(known.bits.dtype), known.bits)
        ):
            return known.result.clone()
        result: Tensor = type(layer).forward(layer, x)
        is_wanted = self._is_plain and _is_worth_it(layer, result)
        if is_wanted and (circumstances := self._circumstances(settings, layer, x)):
            self._bytes += x.nbytes + result.nbytes
            if self._bytes <= _MOST_BYTES:
                copy = result.detach().clone().requires_grad_(result.requires_grad)
                held = settings, [weight.untyped_storage() for weight in _weights(layer)]
                self._results[key] = _Call(circumstances, x.view(_BITS[x.dtype]).clone(), copy, held)
        return result

    def _circumstances(self, settings: list[object], layer: nn.Module, x: Tensor) -> list[object]:
        """Empty unless all is ordinary, and the run has not written to the weights."""
        weights, modes = _weights(layer), gradient_modes()
        operands = [x, *weights]
        if modes is None or not all(map(address_of, operands)) or x.dtype not in _BITS:
            return []
        if (
            x.is_nested
            or x.is_neg()
            or (self._undo_log.wrote and any(map(self._undo_log.has_saved, weights)))
        ):
            return []
        layouts = [(each.shape, each.stride(), each.dtype, each.requires_grad) for each in operands]
        return [modes, x.device, layouts, *map(id, settings), *map(Tensor.data_ptr, weights)]


def _weights(layer: nn.Module) -> list[Tensor]:
    return [weight for weight in module_dict(layer)[PARAMETERS].values() if weight is not None]


def _is_worth_it(layer: nn.Module, result: Tensor) -> bool:
    parameters = module_dict(layer)[PARAMETERS]
    if parameters.keys() != {"weight", "bias"}:  # a frozen one may be a buffer, of which we would not know
        return False
    fan_in = parameters["weight"].shape[1:].numel()
    is_large = type(layer) is not nn.Linear or fan_in * result.numel() >= _LEAST_PRODUCTS
    return bool(fan_in >= _LEAST_FAN_IN and is_large)
