"""The cost of the training guards beside the same checks by hand, and of an image's bounds by channel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from timing import heading, race, report
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal
from torch.overrides import TorchFunctionMode

import tensorlike as tl


def index_by_hand(x: Tensor, size: int) -> Tensor:
    if x.dtype != torch.int64 or x.min() < 0 or x.max() >= size:
        raise ValueError(f"expected indices below {size}")
    return x


def mask_by_hand(x: Tensor) -> Tensor:
    if x.dtype != torch.bool or not x.any(-1).all():
        raise ValueError("a row has no legal action")
    return x


def log_probabilities_by_hand(x: Tensor) -> Tensor:
    if not ((x.exp().sum(-1) - 1).abs() <= 1e-4).all():
        raise ValueError("a row does not sum to 1")
    return x


def detached_by_hand(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or x.requires_grad:
        raise ValueError("expected a detached tensor")
    return x


def detached_under_vmap_too(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or torch.func.debug_unwrap(x).requires_grad:
        raise ValueError("expected a detached tensor")
    return x


def requires_grad_by_hand(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or (torch.is_grad_enabled() and not x.requires_grad):
        raise ValueError("expected a tensor that requires grad")
    return x


def distribution_by_hand(d: Distribution, actions: int) -> Distribution:
    if not isinstance(d, Distribution) or len(d.batch_shape) != 1 or d.event_shape != (actions,):
        raise ValueError(f"got the shapes {d.batch_shape} and {d.event_shape}")
    return d


class BroadcastingByHand(TorchFunctionMode):
    """The least that can watch a block: any two tensors of one call must have one rank or fit each other."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [each for each in args if isinstance(each, Tensor)]
        if len({each.ndim for each in tensors}) > 1 and all(
            each.numel() < result.numel() for each in tensors
        ):
            raise ValueError(f"{func} expands both operands")
        return result


class Idle(TorchFunctionMode):
    """The floor of whatever watches a block: it only passes each call on."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return func(*args, **kwargs) if kwargs else func(*args)


def loss(q: Tensor, reward: Tensor, value: Tensor) -> Tensor:
    return (q - (reward + 0.99 * value)).square().mean()


def loss_with_asserts(q: Tensor, reward: Tensor, value: Tensor) -> Tensor:
    assert q.shape == reward.shape == value.shape
    return loss(q, reward, value)


def guards() -> None:
    scores = torch.randn(256, 6, requires_grad=True)
    names = {
        **globals(),
        "action": torch.randint(6, (256,)),
        "legal": torch.ones(256, 6, dtype=torch.bool),
        "log_p": scores.log_softmax(-1),
        "q": scores.sum(-1),
        "target": torch.zeros(256),
        "policy": Independent(Normal(scores, 1.0), 1),
    }
    block = "with {}(): loss(q, target, target)"
    rows = [
        ("`assert_index`", "tl.assert_index(action, 6)", "by hand", "index_by_hand(action, 6)"),
        ("`assert_mask`", "tl.assert_mask(legal)", "by hand", "mask_by_hand(legal)"),
        (
            "`assert_log_probabilities`",
            "tl.assert_log_probabilities(log_p)",
            "by hand",
            "log_probabilities_by_hand(log_p)",
        ),
        ("`assert_detached`", "tl.assert_detached(target)", "by hand", "detached_under_vmap_too(target)"),
        ("the same", "tl.assert_detached(target)", "by hand, blind under vmap", "detached_by_hand(target)"),
        ("`assert_requires_grad`", "tl.assert_requires_grad(q)", "by hand", "requires_grad_by_hand(q)"),
        (
            "`assert_distribution`",
            "tl.assert_distribution(policy, 'batch', '6')",
            "by hand",
            "distribution_by_hand(policy, 6)",
        ),
        (
            "a TD loss in `strict_broadcasting`",
            block.format("tl.strict_broadcasting"),
            "a function mode by hand",
            block.format("BroadcastingByHand"),
        ),
        (
            "the same",
            block.format("tl.strict_broadcasting"),
            "the loss after one assert",
            "loss_with_asserts(q, target, target)",
        ),
        (
            "the loss in a mode that does nothing",
            block.format("Idle"),
            "the same",
            "loss_with_asserts(q, target, target)",
        ),
    ]
    for what, ours, peer_name, peer in rows:
        times = race({"ours": ours, "peer": peer}, names)
        report(what, times["ours"], peer_name, times["peer"])


def image_bounds(dtype: type[np.generic], shape: tuple[int, ...]) -> None:
    highs = np.array([255, 200, 100]).reshape([3 if size == 3 else 1 for size in shape])
    box = gymnasium.spaces.Box(0, np.broadcast_to(highs, shape).astype(dtype), shape, dtype)
    images = torch.as_tensor(np.stack([box.sample() for _ in range(32)]))
    schema, plain = map(tl.Schema.from_gymnasium, (box, gymnasium.spaces.Box(0, 255, shape, dtype)))
    listed, tensor = highs.tolist(), torch.tensor(highs, dtype=images.dtype)
    pairs = {
        "a `Box`": (lambda: schema.validate(images), lambda: plain.validate(images)),
        "`assert_in_range` with a list": (
            lambda: tl.assert_in_range(images, 0, listed),
            lambda: tl.assert_in_range(images, 0, 255),
        ),
        "`assert_in_range` with a tensor": (
            lambda: tl.assert_in_range(images, 0, tensor),
            lambda: tl.assert_in_range(images, 0, 255),
        ),
        "`assert_in_range` with its arrays": (
            lambda: tl.assert_in_range(images, box.low, box.high),
            lambda: tl.assert_in_range(images, 0, 255),
        ),
    }
    for what, (ours, peer) in pairs.items():
        times = race({"ours": ours, "peer": peer})
        report(
            f"{what}, 32 images of {np.dtype(dtype)}{list(shape)}", times["ours"], "one bound", times["peer"]
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    heading()
    guards()
    for kind in (np.uint8, np.float32):
        for sizes in ((3, 84, 84), (84, 84, 3)):
            image_bounds(kind, sizes)
