"""AdamW for any tree of tensors, with weight decay only where a mask says so.

Run it to train a small network beside `torch.optim.AdamW` and compare the two.
"""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tensorlike import TensorVisitorPlan, assert_all_finite


class TreeAdamW:
    """Updates a Module, a dict, a dataclass or a TensorDict in place; it never learns which."""

    def __init__(
        self,
        plan: TensorVisitorPlan,
        weights: object,
        decayed: Sequence[bool],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        self.plan, self.weights = plan, weights
        self.lr, self.betas, self.eps = lr, betas, eps
        self.decay: list[float] = [weight_decay * flag for flag in decayed]
        self.means: list[Tensor] = [torch.zeros_like(t) for t in plan.all_tensors(weights)]
        self.squares: list[Tensor] = [torch.zeros_like(t) for t in plan.all_tensors(weights)]
        self.steps: list[int] = [0] * len(plan)

    def step(self) -> None:
        """Applies the gradients, if all of them are finite, and clears them."""
        tensors = self.plan.all_tensors(self.weights)
        gradients = dict(zip(self.plan.all_tensor_key_paths, (t.grad for t in tensors), strict=True))
        assert_all_finite(gradients)
        self.plan.map_tensors(self.weights, self.weights, self._updated)
        for tensor in tensors:
            tensor.grad = None

    def _updated(self, weight: Tensor, _: Tensor, index: int) -> Tensor | None:
        gradient = weight.grad
        if gradient is None:  # a buffer, or a weight that is frozen or unused
            return None
        self.steps[index] += 1
        mean = self.means[index].lerp_(gradient, 1 - self.betas[0])
        square = self.squares[index].lerp_(gradient.square(), 1 - self.betas[1])
        mean_scale, square_scale = (1 - math.pow(beta, self.steps[index]) for beta in self.betas)
        direction = (mean / mean_scale) / ((square / square_scale).sqrt() + self.eps)
        return weight - self.lr * (direction + self.decay[index] * weight)


def compare(steps: int = 100) -> float:
    """The largest difference between the weights that the two optimizers reach."""
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.BatchNorm1d(16), nn.Linear(16, 1)).double()
    theirs = copy.deepcopy(ours)

    plan = TensorVisitorPlan(ours)
    tree_adamw = TreeAdamW(plan, ours, plan.keys_ending("weight", owner=nn.Linear), lr=0.01, weight_decay=0.1)
    matrices = [p for p in theirs.parameters() if p.ndim == 2]
    others = [p for p in theirs.parameters() if p.ndim != 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    torch_adamw = torch.optim.AdamW(groups, lr=0.01)

    for _ in range(steps):
        x = torch.randn(32, 8, dtype=torch.float64)
        for model in (ours, theirs):
            nn.functional.mse_loss(model(x), x.sum(-1, keepdim=True)).backward()
        tree_adamw.step()
        torch_adamw.step()
        torch_adamw.zero_grad()
    differences = plan.all_tensors(plan.map(ours, torch.sub, theirs))
    return max(float(difference.detach().abs().max()) for difference in differences)


if __name__ == "__main__":
    print(f"After 100 steps the weights differ from torch.optim.AdamW's by at most {compare():.1e}")
