"""Builds a model, or copies the one that an earlier call built from the same choices."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from fx_passes._check.inputs.choices import Choices, UnfitSizes
from fx_passes._sandbox.arguments import CallArguments

_LARGE: int = 2**17  # weights, from which copying a model is quicker than building it again
_WEIGHTS_OF_A_LAYER: int = 2**13  # which take as long to make as the layer itself


class KeptModels:
    """Holds large models from one call of a function to the next."""

    def __init__(self) -> None:
        self._kept: dict[object, nn.Module] = {}

    def build(
        self, make: Callable[..., object], call: CallArguments, choices: Choices, is_part: bool
    ) -> object:
        key = (make, tuple(choices.values().items()), tuple(choices.picks.items()))
        built = self._kept[key] if key in self._kept else make(*call.args, **call.kwargs)
        if not isinstance(built, nn.Module):
            return built
        weights = [each for each in built.parameters() if not nn.parameter.is_lazy(each)]
        if not choices.has_zero_default and any(each.ndim > 1 and 0 in each.shape for each in weights):
            raise UnfitSizes("a layer has no weights at these sizes")  # as when `dim // heads` is 0
        count = sum(each.numel() for each in weights)
        choices.work += 0 if key in self._kept else count
        if is_part or count + _WEIGHTS_OF_A_LAYER * len([*built.modules()]) < _LARGE:
            return built
        try:
            duplicate = _copy_with_same_weights(built, weights)
        except Exception:  # noqa: BLE001  # it holds a lock, say, or a weight that `weight_norm` computed
            return built
        for stale in [each for each in self._kept if each != key][1:]:  # the first is what most calls use
            del self._kept[stale]
        self._kept[key] = built
        return duplicate


def _copy_with_same_weights(model: nn.Module, weights: Sequence[Tensor]) -> nn.Module:
    """Each layer has a dozen empty tables of hooks, on which `deepcopy` would spend most of its time."""
    parts = (part for layer in model.modules() for part in vars(layer).values())
    empty = {id(part): part.copy() for part in parts if type(part) in (dict, OrderedDict, set) and not part}
    return copy.deepcopy(model, {**empty, **{id(each): each for each in weights}})
