"""Models of transformers: small ones with random weights, and one that is pretrained."""

import importlib
from typing import Any

import torch
from torch import nn
from zoo_cases import Builder, Maker, case

_WORDS = 120
# A configuration takes those of these that it knows.
_SMALL = {
    **dict.fromkeys(("hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 48),
    **dict.fromkeys(("num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("head_dim", "d_kv", "patch_size"), 8),
    "num_key_value_heads": 2,
    "vocab_size": _WORDS,
    "pad_token_id": 1,
    "image_size": 32,
}


def tokens(batch: int, length: int) -> dict[str, Any]:
    """The last row is padded."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, -2:] = 0
    return {"input_ids": torch.randint(4, _WORDS, (batch, length)), "attention_mask": mask}


def _unmasked(batch: int, length: int) -> dict[str, Any]:
    return {"input_ids": tokens(batch, length)["input_ids"]}


def _labelled(batch: int, length: int) -> dict[str, Any]:
    return {**tokens(batch, length), "labels": torch.randint(4, _WORDS, (batch, length))}


def _pairs(batch: int, length: int) -> dict[str, Any]:
    return {**tokens(batch, length), "decoder_input_ids": torch.randint(4, _WORDS, (batch, length - 2))}


def _pixels(batch: int, length: int) -> dict[str, Any]:
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def small(kind: str, make: Maker = tokens, head: str = "AutoModel", **options: Any) -> Builder:
    def construct() -> nn.Module:
        transformers = importlib.import_module("transformers")
        default = transformers.AutoConfig.for_model(kind)
        fields = vars(default).keys() | default.attribute_map.keys()
        sizes = {name: size for name, size in _SMALL.items() if name in fields}
        config = transformers.AutoConfig.for_model(kind, **{**sizes, **options})
        return getattr(transformers, head).from_config(config)

    return case(construct, make)


_ENCODERS = "bert roberta distilbert albert electra deberta-v2 mpnet convbert roformer"
_DECODERS = "gpt2 gpt_neox opt bloom llama mistral qwen2 gemma2 phi olmo2 starcoder2"

CASES: dict[str, Builder] = {
    **{f"transformers/{kind}": small(kind) for kind in f"{_ENCODERS} {_DECODERS}".split()},
    **{f"transformers/{kind}": small(kind, _pairs) for kind in ("t5", "bart", "pegasus")},
    **{f"transformers/{kind}": small(kind, _pixels) for kind in ("vit", "deit", "beit", "clip_vision_model")},
    "transformers/bert_with_loss": small("bert", _labelled, "AutoModelForMaskedLM"),
    "transformers/llama_with_loss": small("llama", _labelled, "AutoModelForCausalLM"),
    "transformers/qwen3_without_mask": small("qwen3", _unmasked),
    "transformers/mixtral": small("mixtral", num_local_experts=2),
    "transformers/pretrained_minilm": case(
        lambda: importlib.import_module("transformers").AutoModel.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2"
        ),
        tokens,
    ),
}
