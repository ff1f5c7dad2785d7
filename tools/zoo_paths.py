"""Models whose loops, branches and caches depend on their inputs."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn
from zoo_cases import Builder, case
from zoo_text import small, tokens


def _detector() -> nn.Module:
    detection = importlib.import_module("torchvision.models.detection")
    return detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=3, min_size=64, max_size=96, rpn_score_thresh=0.0
    )


def _images(batch: int, length: int) -> tuple[Any, ...]:
    """Two pictures, whose sizes differ from each other and from call to call."""
    return ([torch.rand(3, 8 * length, 9 * length + batch), torch.rand(3, 7 * length + batch, 10 * length)],)


class _Stepping(nn.Module):
    """Reads the first three tokens at once, and then one at a time, with the decoder's cache."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.decoder = small(kind, head="AutoModelForCausalLM")()[0]

    def forward(self, input_ids: Tensor) -> Tensor:
        output = self.decoder(input_ids[:, :3], use_cache=True)
        cache, logits = output.past_key_values, [output.logits]
        for position in range(3, input_ids.shape[1]):
            token = input_ids[:, position : position + 1]
            logits.append(self.decoder(token, past_key_values=cache, use_cache=True).logits)
        return torch.cat(logits, 1)


def _next_token(batch: int, length: int) -> dict[str, Any]:
    """One step of the caller's loop: the decoder adds to the cache that it is given."""
    cache = importlib.import_module("transformers").DynamicCache()
    for layer in range(2):
        cache.update(*torch.randn(2, batch, 2, length, 8), layer)
    return {"input_ids": tokens(batch, 3)["input_ids"][:, :1], "past_key_values": cache, "use_cache": True}


def _recurrent_policy() -> nn.Module:
    spaces = importlib.import_module("gymnasium.spaces")
    kind = importlib.import_module("sb3_contrib.ppo_recurrent").MlpLstmPolicy
    return kind(spaces.Box(-1, 1, (7,)), spaces.Discrete(4), lambda _: 1e-3, lstm_hidden_size=6)


def _sequences(batch: int, length: int) -> tuple[Any, ...]:
    """Some episodes start in the middle, so the policy goes through the steps one by one."""
    states = importlib.import_module("sb3_contrib.common.recurrent.type_aliases").RNNStates
    starts = (torch.arange(batch * length) % 5 == 0).float()
    hidden = states(*(tuple(torch.randn(2, 1, batch, 6)) for _ in range(2)))
    return torch.randn(batch * length, 7), hidden, starts


def _ids(batch: int, length: int) -> tuple[Any, ...]:
    return (tokens(batch, length)["input_ids"],)


CASES: dict[str, Builder] = {
    "paths/faster_rcnn": case(_detector, _images),
    "paths/mixtral_by_expert": small("mixtral", num_local_experts=32, experts_implementation="eager"),
    "paths/qwen3_moe_by_expert": small(
        "qwen3_moe",
        num_experts=32,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
        experts_implementation="eager",
    ),
    "paths/gpt2_with_cache": case(lambda: _Stepping("gpt2"), _ids),
    "paths/llama_with_cache": case(lambda: _Stepping("llama"), _ids),
    "paths/llama_given_its_cache": small("llama", _next_token, "AutoModelForCausalLM"),
    "paths/sb3_recurrent": case(_recurrent_policy, _sequences),
}
