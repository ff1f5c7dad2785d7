"""What a user's checker makes of guards. It must flag the lines marked as errors, and no others.

The missing methods are numbered because pyre reports an attribute only once in a function.
"""

import dataclasses
from typing import Annotated

import torch
from torch import Tensor, nn

import fx_passes
import tensorlike as tl
from tensorlike import Spec


def narrows(x: object, mask: Tensor | None) -> Tensor:
    x.sum()  # error
    mask.sum()  # error
    tl.assert_is_tensor_like(x).missing_1()  # error
    tl.assert_is_tensor_like(x, optional=True).mean()  # error
    return tl.assert_is_tensor_like(x) * tl.assert_not_none(mask).float()


def narrows_both_branches(x: Tensor | list[float]) -> Tensor:
    if tl.is_tensor_like(x):
        x.append(1.0)  # error
        return x
    x.append(1.0)
    return x  # error


def keeps_types(x: Tensor, weight: nn.Parameter, mask: Tensor | None, dims: tl.Dims) -> nn.Parameter:
    tl.assert_shape(mask, "n", optional=True).sum()  # error
    tl.assert_shape(x, ("n", x.shape[1], None, ...)).missing_2()  # error
    tl.assert_shape(x, weight.shape).sum()
    tl.assert_rank(x, (1, 2)).missing_3()  # error
    tl.assert_dtype(x, torch.float32).missing_4()  # error
    tl.assert_device(x, weight.device).missing_5()  # error
    tl.assert_matches(x, Spec("n", low=[0, 0.5])).missing_6()  # error
    tl.assert_in_range(x, 0, weight).missing_7()  # error
    tl.assert_one_hot(tl.assert_probabilities(x)).missing_8()  # error
    dims.check(x, "n").missing_9()  # error
    tl.check(x.shape[0] > 1, "got {}", x.shape, error=ValueError)
    return tl.assert_finite(weight)


def misuses(x: Tensor) -> None:
    tl.assert_shape(x, 3)  # error
    tl.assert_matches(x, "n")  # error
    tl.assert_finite(x, error="ValueError")  # error
    tl.set_level("on")  # error
    with tl.set_level("off"):
        x.sum()


class QNetwork(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body: nn.Module = nn.Linear(4, 1)

    @tl.checked
    def forward(
        self, state: Annotated[Tensor, Spec("batch 4", dtype=torch.float32)], *, scale: float = 1.0
    ) -> Annotated[Tensor, Spec("batch")]:
        q = tl.assert_is_tensor_like(self.body(state))
        q.missing_10()  # error
        state.missing_11()  # error
        return tl.assert_finite(q).squeeze(-1) * scale


@tl.checked
@dataclasses.dataclass
class Transition:
    reward: Annotated[Tensor, Spec("batch")]


def keeps_signatures(network: QNetwork, x: Tensor) -> Tensor:
    network.forward("state")  # error
    network.forward(x, scales=2.0)  # error
    network.forward(x).missing_12()  # error
    Transition(reward=1.0)  # error
    return network.forward(Transition(x).reward, scale=2.0)


def passes(network: QNetwork, x: Tensor) -> torch.fx.GraphModule:
    fx_passes.strip_guards(network)  # error
    fx_passes.list_guards(torch.fx.symbolic_trace(network))[0].missing_13()  # error
    return fx_passes.strip_guards(fx_passes.trace(network, (x,)))
