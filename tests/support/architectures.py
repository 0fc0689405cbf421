"""Tiny models whose checkpoints differ from their modules in the ways that real ones do."""

import copy

import torch
import transformers

from tests.support.islands import seeded

_SIZES = {"hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 320, "initializer_range": 0.1}
_ATTENTION = _SIZES | {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
_EXPERTS = _ATTENTION | {"num_experts_per_tok": 2}
CONFIGS = {
    "llama": _ATTENTION | {"tie_word_embeddings": True},
    "mixtral": _EXPERTS | {"num_local_experts": 3},
    "qwen3_moe": _EXPERTS | {"num_experts": 3, "moe_intermediate_size": 32},
    "mamba2": _SIZES
    | {"num_heads": 4, "head_dim": 32, "state_size": 8, "n_groups": 1, "chunk_size": 8},
    "gpt_neox": _SIZES | {"intermediate_size": 64, "num_attention_heads": 2},
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 8}
_MORE = {
    "gpt2": _SIZES | {"num_attention_heads": 2},
    "mamba": _SIZES,
    "qwen2": CONFIGS["llama"],
    "granitemoe": CONFIGS["mixtral"],
    "jetmoe": _SIZES | {"intermediate_size": 32, "num_key_value_heads": 2, "kv_channels": 16},
    "gemma3": {
        "text_config": _ATTENTION | {"head_dim": 32},
        "vision_config": _VISION
        | {"image_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
        "mm_tokens_per_image": 4,
    },
    "jamba": _EXPERTS | {"num_hidden_layers": 2, "attn_layer_offset": 1, "num_experts": 2},
    "qwen3_5_text": _ATTENTION
    | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "head_dim": 32},
    "llama4_text": _EXPERTS | {"num_local_experts": 3, "head_dim": 32},
    "qwen3_5": {
        "text_config": _ATTENTION | {"head_dim": 32, "layer_types": ["full_attention"]},
        "vision_config": _VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 64},
    },
}
_MORE["llava"] = _MORE["paligemma"] = {
    "text_config": _ATTENTION,
    "vision_config": _MORE["gemma3"]["vision_config"],
}


def build(kind, seed=0, **more):
    config = transformers.AutoConfig.for_model(
        kind, **copy.deepcopy((CONFIGS | _MORE)[kind]) | more
    )
    auto = "ImageTextToText" if "vision_config" in config.sub_configs else "CausalLM"
    from_config = getattr(transformers, f"AutoModelFor{auto}").from_config
    return seeded(lambda: from_config(config), seed).eval()


def load_whole(folder, dtype=torch.bfloat16):
    """A folder's model, in the class that its config names. It has every tensor and no other."""
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, name).from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(torch.arange(16)[None]).logits.float()
