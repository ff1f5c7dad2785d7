"""The calls of torch's layers that neither write nor draw, and so need no watching."""

from collections.abc import Callable
from typing import Any

from torch import nn

from fx_passes._sandbox.state.objects import module_dict
from fx_passes._sandbox.state.structures import ORDINARY
from fx_passes._torch_private.modules import BUFFERS, CALL_HOOKS, GLOBAL_HOOKS, PARAMETERS

_Settings = dict[str, Any]  # the attributes of a layer


def classes_named(names: str) -> list[type[object]]:
    """A `?` stands for each number of dimensions."""
    return [getattr(nn, name.replace("?", digit)) for name in names.split() for digit in "123"]


# For each class, whether a layer with these settings only computes.
_ALLOCATING: dict[type[object], Callable[[_Settings], object]] = {
    **dict.fromkeys(
        classes_named(
            "Linear Conv?d ConvTranspose?d LayerNorm GroupNorm RNNCell GRUCell LSTMCell MaxPool?d AvgPool?d "
            "AdaptiveAvgPool?d GELU Tanh Sigmoid Softplus Softmax LogSoftmax"
        ),
        lambda _: True,
    ),
    **dict.fromkeys(
        classes_named("ReLU ReLU6 LeakyReLU ELU SiLU Mish Hardswish"), lambda it: not it["inplace"]
    ),
    **dict.fromkeys(classes_named("BatchNorm?d"), lambda it: not it["training"]),
    nn.Embedding: lambda it: it["max_norm"] is None,
}
_PURE: dict[type[object], Callable[[_Settings], object]] = {
    **_ALLOCATING,
    **dict.fromkeys(classes_named("Identity Flatten"), lambda _: True),
    nn.Dropout: lambda it: not it["inplace"] and not (it["training"] and it["p"]),
}
_OPERANDS: frozenset[type[object]] = ORDINARY | {type(None)}


def only_computes(layer: nn.Module, args: tuple[object, ...]) -> bool:
    """Whether calling it runs nothing but such a `forward` of torch's own, on ordinary tensors."""
    kind, own = type(layer), module_dict(layer)
    if kind not in _PURE or "forward" in own or not kind.forward.__module__.startswith("torch.nn."):
        return False
    if any(map(own.__getitem__, CALL_HOOKS)) or any(GLOBAL_HOOKS.values()) or not _PURE[kind](own):
        return False
    operands = [*own[PARAMETERS].values(), *own[BUFFERS].values()]
    for arg in args:
        operands += arg if type(arg) is tuple else (arg,)
    return {type(operand) for operand in operands} <= _OPERANDS


def allocates(layer: nn.Module) -> bool:
    """Whether the result of such a call has memory of its own."""
    return type(layer) in _ALLOCATING
