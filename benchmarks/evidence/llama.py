"""Builds the models that are trained from nothing."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from benchmarks.evidence.plan import Llama


def write_llama(shape: Llama, folder: Path) -> None:
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<eos>"]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    config = LlamaConfig(
        vocab_size=len(tokens),
        hidden_size=shape.width,
        intermediate_size=shape.width * 5 // 2,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.width // 32,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=len(tokens) - 1,
    )
    partial = folder.with_suffix(".partial")
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(partial)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(partial)
    partial.rename(folder)
