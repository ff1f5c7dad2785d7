"""Which of torch's operations a node calls, however it is spelt."""

import inspect
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument

from fx_passes._graph.operations import Traits, traits_of
from fx_passes._runtime.in_place import FORMS, NAMESPACES
from fx_passes._torch_private.execution import OPERATOR_TYPES
from fx_passes._torch_private.modules import has_forward_hooks
from tensorlike._internal import signature_of

_OTHER_NAMESPACES: tuple[object, ...] = (torch.fft, torch.linalg, torch.special)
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
    """A call of one of torch's functions, methods, operators or layers, or of Python's `operator`."""

    space: str  # a key of NAMESPACES, "nn" for a layer, or "other", as for `torch.fft` and custom operators
    name: str
    args: tuple[Argument, ...]
    kwargs: Mapping[str, Argument]
    layer: nn.Module | None = None

    @property
    def traits(self) -> Traits:
        return traits_of(self.name, self.space == "nn")

    @property
    def form(self) -> str | None:
        """Its key in `FORMS`, if it is elementwise and can write into an operand."""
        return form if (form := f"{self.space}.{self.name}") in FORMS else None

    @property
    def writes(self) -> bool:
        """Whether an option asks for the result in an argument's memory."""
        in_place = self.kwargs.get("inplace") or getattr(self.layer, "inplace", False)
        return bool(in_place) or self.kwargs.get("out") is not None

    def as_function(self) -> "TorchCall":
        """For an activation layer, the call that its `forward` makes. Any other call stays as it is."""
        if self.layer is None or type(self.layer) not in _ACTIVATIONS:
            return self
        function, *options = _ACTIVATIONS[type(self.layer)]
        space, name = function.split(".")
        settings = {option: getattr(self.layer, option) for option in options}
        return TorchCall(space, name, self.args, {**self.kwargs, **settings})


def torch_call(node: fx.Node, root: nn.Module) -> TorchCall | None:
    """The operation that `node` calls; None if it calls none, or may run anyone else's code."""
    target, args, kwargs = node.target, node.args, dict(node.kwargs)
    if node.op == "call_module":
        layer = root.get_submodule(str(target))
        is_stock = all(map(_runs_only_torch, layer.modules()))
        return TorchCall("nn", type(layer).__name__.lower(), args, kwargs, layer) if is_stock else None
    if node.op == "call_method":
        return TorchCall("Tensor", str(target), args, kwargs) if hasattr(Tensor, str(target)) else None
    if node.op != "call_function":
        return None
    if target is getattr:
        name = str(args[1])
        return TorchCall("Tensor", name, args[:1], {}) if len(args) == 2 and hasattr(Tensor, name) else None
    target = getattr(target, "overloadpacket", target)
    name = getattr(target, "__name__", "")
    space = next((key for key, space in NAMESPACES.items() if getattr(space, name, None) is target), None)
    if space is None:
        short = re.sub(r"^(fft|linalg|special)_", "", name)
        is_torchs = any(vars(other).get(short) is target for other in _OTHER_NAMESPACES)
        is_known = is_torchs or isinstance(target, OPERATOR_TYPES)
        return TorchCall("other", name, args, kwargs) if is_known else None
    if len(args) > 1 and inspect.isfunction(target):
        parameters = list(signature_of(target).parameters)
        if "inplace" in parameters:  # which may have been given by position
            args, kwargs = args[:1], kwargs | dict(zip(parameters[1:], args[1:], strict=False))
    return TorchCall(space, name, args, kwargs)


def _runs_only_torch(layer: nn.Module) -> bool:
    """Whether calling it runs none of the user's code: a hook, a subclass or a function that it holds."""
    homes = [f"{getattr(value, '__module__', '')}." for value in vars(layer).values() if callable(value)]
    return (
        type(layer).__module__.startswith("torch.nn.modules.")
        and not has_forward_hooks(layer)
        and "forward" not in vars(layer)
        and all(home.startswith("torch.") for home in homes)
    )
