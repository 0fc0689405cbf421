"""Tokenizes examples, many at a time, which a fast tokenizer spreads over all cores.

A token that is left out of the loss is stored as its bitwise complement, which is negative.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from diloco_sparse.training.inputs.formats import BLOCKS, Example

IGNORED = -100
"""The label that Hugging Face models leave out of the loss."""
CHARACTERS_AT_ONCE = 2**21

Tokens = NDArray[np.int32]
Sequences = NDArray[np.int32]
"""Shape (sequences, 2, seq_len): the tokens of each, then its labels."""


def in_groups(examples: Iterable[Example]) -> Iterator[list[Example]]:
    group, size = [], 0
    for example in examples:
        group.append(example)
        if (size := size + len(example.text)) >= CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
    if group:
        yield group


def tokenize(
    examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase, mask_prompts: bool
) -> list[Tokens]:
    """Each example's tokens, with the start and the end token unless it has them already."""
    start, eos = first_tokens(tokenizer), tokenizer.eos_token_id
    # A block that `BLOCKS` has cut off with its line break would be cut again.
    texts = [BLOCKS.findall(e.text) if e.last or e.templated else [e.text] for e in examples]
    prompts = [BLOCKS.findall(e.text[: e.prompt_length * mask_prompts]) for e in examples]
    encoded = zip(examples, _encode(texts, tokenizer), _encode(prompts, tokenizer), strict=True)
    results = []
    for example, tokens, prompt in encoded:
        # The completion starts at the first token that differs from the prompt's own tokens.
        pairs = zip(prompt, tokens, strict=False)
        hidden = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        if not example.templated:
            if example.first and tokens[:1] == start:
                hidden = max(hidden, len(start))
            elif example.first:
                tokens, hidden = start + tokens, hidden + len(start)
            ended = example.text.rstrip().endswith(str(tokenizer.eos_token))
            if example.last and eos is not None and not ended:
                tokens.append(eos)
        results.append(marked := np.array(tokens, np.int32))
        marked[:hidden] = ~marked[:hidden]
    return results


def first_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The BOS token, if the tokenizer puts one before any text."""
    return [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]


def cut(tokens: Tokens, length: int) -> tuple[Tokens, Tokens]:
    """The sequences that have something to predict, as rows, and the tokens that are left over."""
    whole = len(tokens) // length * length
    rows = tokens[:whole].reshape(-1, length)
    return rows[(rows[:, 1:] >= 0).any(axis=1)], tokens[whole:]


def with_labels(rows: Tokens) -> Sequences:
    hidden = rows < 0
    return np.stack([np.where(hidden, ~rows, rows), np.where(hidden, IGNORED, rows)], axis=-2)


def _encode(texts: list[list[str]], tokenizer: PreTrainedTokenizerBase) -> Iterator[list[int]]:
    """The tokens of each text, which is given as its blocks."""
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    blocks = [block for text in texts for block in text]
    encoded = iter(tokenizer(blocks, **options).input_ids if blocks else ())
    for text in texts:
        yield list(itertools.chain.from_iterable(itertools.islice(encoded, len(text))))
