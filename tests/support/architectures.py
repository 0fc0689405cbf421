"""Tiny models whose checkpoints differ from their modules in the ways that real ones do."""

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


def build(kind, seed=0):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    return seeded(lambda: transformers.AutoModelForCausalLM.from_config(config), seed).eval()


def load_whole(folder):
    """A folder's model in BF16, which must have every tensor and no other."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(torch.arange(16)[None]).logits.float()
