"""A corpus that is read and tokenized as it is trained on, and so may be larger than the disk.

Each rank reads files of its own, or if there are too few, every n-th row of each. It shuffles
within a window of about two million characters. Its place is the start of that window, and a count.
"""

import hashlib
import itertools
import json
import os
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash
from filelock import FileLock
from huggingface_hub import cached_assets_path
from numpy.typing import NDArray
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from diloco_recipes.errors import InputError
from diloco_recipes.rows import BLOCKS, Example, python_reference, read_examples
from diloco_recipes.schema import DataConfig
from diloco_recipes.sources import Source
from diloco_recipes.template import stop_tokens
from diloco_sparse.atomic import replacing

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


@lru_cache(maxsize=4)
def shuffled(count: int, *seeds: int) -> NDArray[np.int64]:
    # RandomState's stream is frozen, so sites with different NumPy versions cut the same shards.
    return np.random.RandomState([0, *seeds]).permutation(count)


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


class Position(NamedTuple):
    epoch: int = 0
    part: int = 0
    """An index into the epoch's order of parts."""
    row: int = 0


class Reader(NamedTuple):
    """One of the processes that divide a stream."""

    number: int
    among: int


@dataclass(frozen=True)
class Stream:
    source: Source
    config: DataConfig
    tokenizer: PreTrainedTokenizerBase
    seed: int
    held_out_until: tuple[int, int] = (0, 0)
    """The part and the row at which the training data begins."""

    def head(self, count: int) -> tuple[Sequences, tuple[int, int]]:
        """The first sequences, and the part and the row that follow them."""
        found, rows, left, end = 0, [], np.empty(0, np.int32), (0, 0)
        examples = map(self._examples, range(len(self.source.parts)))
        for end, example in itertools.chain.from_iterable(examples):  # noqa: B007
            (tokens,) = tokenize([example], self.tokenizer, self.config.mask_prompts)
            new, left = cut(np.concatenate([left, tokens]), self.config.seq_len)
            rows.append(new)
            # The texts of one chat stay together, as the later ones repeat the earlier.
            if (found := found + len(new)) >= count and (example.last or not example.templated):
                break
        if not found:
            raise InputError(f"{self.source.label}: too short for one sequence to hold out")
        return with_labels(np.concatenate(rows)[:count]), (end[0], end[1] + 1)

    def checksum(self) -> str:
        """A stream is known by its number of parts and its first sequences."""
        parts = b"%d" % len(self.source.parts)
        return hashlib.sha256(parts + self.head(64)[0].tobytes()).hexdigest()

    def windows(self, start: Position, reader: Reader) -> Iterator[tuple[Sequences, Position]]:
        """Each window's sequences, and where the next window starts. It has no end."""
        for epoch in itertools.count(start.epoch):
            start = max(start, Position(epoch))
            any_whole, group, size = start[1:] != (0, 0), list[Example](), 0
            for following, example in self._own_examples(start, reader):
                group.append(example)
                if (size := size + len(example.text)) >= CHARACTERS_AT_ONCE:
                    yield self._sequences(group, start), following
                    any_whole, group, size, start = True, [], 0, following
            sequences = self._sequences(group, start)
            if not any_whole and not len(sequences):
                raise InputError(
                    f"{self.source.label}: too short to stream to {reader.among} ranks; "
                    "set data.streaming=false"
                )
            yield sequences, Position(epoch + 1)

    def _examples(self, part: int) -> Iterator[tuple[tuple[int, int], Example]]:
        examples = read_examples(self.source.parts[part], self.tokenizer, self.config.columns)
        return (((part, row), example) for row, example in enumerate(examples))

    def _own_examples(self, start: Position, reader: Reader) -> Iterator[tuple[Position, Example]]:
        """The reader's examples in the rest of an epoch, each with the position after it."""
        parts = range(self.held_out_until[0], len(self.source.parts))
        by_part = len(parts) >= 4 * reader.among  # With fewer, the shares could be very unequal.
        for index, chosen in enumerate(shuffled(len(parts), self.seed, start.epoch)):
            if index < start.part or (by_part and index % reader.among != reader.number):
                continue
            for (part, row), example in self._examples(parts[chosen]):
                unread = (index, row) >= start[1:] and (part, row) >= self.held_out_until
                if unread and (by_part or (index + row) % reader.among == reader.number):
                    yield Position(start.epoch, index, row + 1), example

    def _sequences(self, group: list[Example], start: Position) -> Sequences:
        group = [group[index] for index in shuffled(len(group), self.seed, *start)]
        tokens = tokenize(group, self.tokenizer, self.config.mask_prompts)
        rows, _ = cut(np.concatenate([np.empty(0, np.int32), *tokens]), self.config.seq_len)
        return with_labels(rows[shuffled(len(rows), self.seed, *start)])


class Cursor:
    """One rank's place in a stream."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._start, self._used = stream, Position(), 0
        self._reader: Reader | None = None
        self._windows: Iterator[tuple[Sequences, Position]] = iter(())
        self._window: tuple[Sequences, Position] | None = None

    def take(self, count: int, reader: Reader) -> Sequences:
        """The next sequences. If the stream is divided anew, the present window is read again."""
        if self._window is None or reader != self._reader:
            self._reader, self._windows = reader, self._stream.windows(self._start, reader)
            self._window = next(self._windows)
        taken = []
        while True:
            sequences, following = self._window
            taken.append(sequences[self._used : self._used + count])
            self._used, count = self._used + len(taken[-1]), count - len(taken[-1])
            if not count:
                return np.concatenate(taken)
            self._start, self._used, self._window = following, 0, next(self._windows)

    def state_dict(self) -> dict[str, int]:
        return self._start._asdict() | {"used": self._used}

    def load_state_dict(self, saved: dict[str, int]) -> None:
        self._start = Position(*(saved[field] for field in Position._fields))
        self._used, self._window = saved["used"], None
