"""A tokenized corpus on disk: shuffled, cut into sequences, cached, and mapped when it is used."""

import hashlib
import json
import os
import tempfile
from array import array
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
import xxhash
from filelock import FileLock
from huggingface_hub import cached_assets_path
from numpy.typing import NDArray
from tqdm import tqdm

from diloco_sparse.atomic import replacing
from diloco_sparse.training.config.errors import InputError
from diloco_sparse.training.config.schema import DataConfig
from diloco_sparse.training.inputs.formats import python_reference, read_examples
from diloco_sparse.training.inputs.sources import Source
from diloco_sparse.training.inputs.template import stop_tokens
from diloco_sparse.training.inputs.tokens import Sequences, cut, in_groups, tokenize, with_labels

_VERSION = 2
"""It is part of each file's name. Raise it when the same data would give other tokens."""
_AT_ONCE, _TOKEN_BYTES = 2**22, 4


@dataclass(frozen=True)
class Packed:
    """The sequences of a file of int32 tokens, from `skipped` on. It is indexed like an array."""

    path: Path
    length: int
    skipped: int = 0

    def __len__(self) -> int:
        return max(self.path.stat().st_size // (_TOKEN_BYTES * self.length) - self.skipped, 0)

    def __getitem__(self, index: Any) -> Sequences:
        # The mapping is not kept, so the pages that a long run has read do not stay in its memory.
        rows = np.memmap(self.path, np.int32, "r").reshape(-1, self.length)
        return with_labels(np.asarray(rows[self.skipped :][index]))

    def checksum(self) -> str:
        """The SHA-256 of the sequences as one array. It is kept beside them."""
        kept = self.path.with_suffix(f".{self.skipped}.sha256")
        if not kept.exists():
            digest, step = hashlib.sha256(), max(_AT_ONCE // self.length, 1)
            for start in range(0, len(self), step):
                digest.update(self[start : start + step].tobytes())
            with replacing(kept, sole_writer=False) as partial:
                partial.write_text(digest.hexdigest())
        return kept.read_text()


def pack(source: Source | None, config: DataConfig, tokenizer: Any) -> Packed:
    """A source's sequences, shuffled so that the first few are a fair sample of it."""
    data = source.fingerprint() if source else python_reference().text
    settings = _VERSION, config.seq_len, config.mask_prompts, config.columns
    tokenizer("")  # The first call sets the backend's padding and truncation.
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    chat = tokenizer.chat_template and (tokenizer.chat_template, stop_tokens(tokenizer))
    causes = data, settings, type(tokenizer).__name__, rules, chat, tokenizer.special_tokens_map
    key = xxhash.xxh3_128_hexdigest(json.dumps(causes).encode())
    try:
        path = cached_assets_path("diloco_sparse") / f"{key}.tokens"
        with FileLock(path.with_suffix(".lock")):  # Sites on one machine may start together.
            if not path.exists():
                with replacing(path) as partial, partial.open("wb") as file:
                    _write(source, config, tokenizer, file)
    except OSError as error:
        raise InputError(
            f"cannot keep the tokenized data ({error}). "
            "Set HF_ASSETS_CACHE to another folder, or use data.streaming=true"
        ) from None
    return Packed(path, config.seq_len)


@lru_cache(maxsize=4)
def shuffled(count: int, *seeds: int) -> NDArray[np.int64]:
    # RandomState's stream is frozen, so sites with different NumPy versions cut the same shards.
    return np.random.RandomState([0, *seeds]).permutation(count)


def _write(source: Source | None, config: DataConfig, tokenizer: Any, out: IO[bytes]) -> None:
    label, parts = (source.label, source.parts) if source else ("the default text", ())
    read = (e for part in parts for e in read_examples(part, tokenizer, config.columns))
    examples, length = read if source else [python_reference()], config.seq_len
    with tempfile.TemporaryFile(dir=Path(out.name).parent) as spool:
        ends = array("q", [0])  # Where each row's tokens end in the spool, in bytes.
        for group in tqdm(in_groups(examples), "tokenize", unit=" batches", delay=3):
            tokenized = tokenize(group, tokenizer, config.mask_prompts)
            for example, tokens in zip(group, tokenized, strict=True):
                spool.write(tokens.data)
                ends.extend([spool.tell()] * example.last)
        if not (size := spool.tell()):
            raise InputError(f"{label}: holds no text")
        if len(ends) == 2:  # One long text is shuffled by sequence.
            ends = array("q", range(0, size + 1, _TOKEN_BYTES * length))
        spool.flush()
        # Rows are shuffled before packing, so that a held-out row is held out whole.
        left = np.empty(0, np.int32)
        for row in tqdm(shuffled(len(ends) - 1), "shuffle", unit_scale=True, delay=3):
            for start in range(ends[row], end := ends[row + 1], _AT_ONCE):
                piece = os.pread(spool.fileno(), min(end - start, _AT_ONCE), start)
                rows, left = cut(np.concatenate([left, np.frombuffer(piece, np.int32)]), length)
                out.write(rows.data)
    if not out.tell():
        raise InputError(
            f"{label}: too short; its {size // _TOKEN_BYTES} tokens fill no sequence "
            f"of data.seq_len={length} that has something to predict"
        )
