"""A tiny Llama in training, for the tests of serving."""

import torch
import transformers

from tests.support.islands import seeded


def llama(seed=0, vocab_size=256, tie_word_embeddings=True):
    config = transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        tie_word_embeddings=tie_word_embeddings,
    )
    return seeded(lambda: transformers.LlamaForCausalLM(config), seed)


def train(model, steps):
    """Yields after each AdamW step."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    tokens = torch.arange(32).view(2, 16)
    for _ in range(steps):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield
