"""Which of torch's operations a node calls, however it is spelt."""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fx_passes._runtime.in_place import NAMESPACES
from fx_passes._torch_private import has_forward_hooks

# The function that an activation module calls, and the attributes that it passes.
_ACTIVATIONS: dict[type[nn.Module], tuple[str, ...]] = {
    nn.CELU: ("F.celu", "alpha", "inplace"),
    nn.ELU: ("F.elu", "alpha", "inplace"),
    nn.GELU: ("F.gelu", "approximate"),
    nn.Hardsigmoid: ("F.hardsigmoid", "inplace"),
    nn.Hardswish: ("F.hardswish", "inplace"),
    nn.Hardtanh: ("F.hardtanh", "min_val", "max_val", "inplace"),
    nn.LeakyReLU: ("F.leaky_relu", "negative_slope", "inplace"),
    nn.Mish: ("F.mish", "inplace"),
    nn.ReLU: ("F.relu", "inplace"),
    nn.ReLU6: ("F.hardtanh", "min_val", "max_val", "inplace"),
    nn.SELU: ("F.selu", "inplace"),
    nn.Sigmoid: ("torch.sigmoid",),
    nn.SiLU: ("F.silu", "inplace"),
    nn.Softplus: ("F.softplus", "beta", "threshold"),
    nn.Tanh: ("torch.tanh",),
    nn.Threshold: ("F.threshold", "threshold", "value", "inplace"),
}


class TorchCall(NamedTuple):
    space: str  # a key of NAMESPACES, or "nn" for a layer
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def writes(self) -> bool:
        """Whether an option asks for the result in an argument's memory."""
        return bool(self.kwargs.get("inplace")) or self.kwargs.get("out") is not None


def call_of(node: fx.Node, root: nn.Module) -> TorchCall | None:
    """The operation of torch or Python's `operator` that `node` calls; None if it runs anyone else's code."""
    target: Any = node.target
    args, kwargs = node.args, dict(node.kwargs)
    if node.op == "call_method":
        return TorchCall("Tensor", target, args, kwargs) if hasattr(Tensor, target) else None
    if node.op == "call_module":
        return _layer_call(root.get_submodule(target), args, kwargs)
    if node.op != "call_function":
        return None
    if target is getattr:
        name = str(args[1])
        return TorchCall("Tensor", name, args[:1], {}) if len(args) == 2 and hasattr(Tensor, name) else None
    target = getattr(target, "overloadpacket", target)
    name = getattr(target, "__name__", "")
    space = next((key for key, space in NAMESPACES.items() if getattr(space, name, None) is target), None)
    if space is None:
        return None
    if len(args) > 1 and inspect.isfunction(target):
        parameters = list(inspect.signature(target).parameters)
        if "inplace" in parameters:  # which may have been given by position
            args, kwargs = args[:1], kwargs | dict(zip(parameters[1:], args[1:], strict=False))
    return TorchCall(space, name, args, kwargs)


def _layer_call(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchCall | None:
    kind = type(layer)
    if getattr(nn, kind.__name__, None) is not kind or "forward" in vars(layer) or has_forward_hooks(layer):
        return None
    if kind in _ACTIVATIONS:
        function, *options = _ACTIVATIONS[kind]
        space, name = function.split(".")
        return TorchCall(space, name, args, kwargs | {option: getattr(layer, option) for option in options})
    if next(layer.children(), None) is not None:  # which may be anyone's
        return None
    return TorchCall(
        "nn", kind.__name__.lower(), args, kwargs | {"inplace": getattr(layer, "inplace", False)}
    )
