"""A run's data as tokens: in memory, in a file, or as a stream that may outgrow the disk.

A token that is left out of the loss is stored as its bitwise complement, which is negative.
"""

import hashlib
import itertools
import json
import math
import os
import tempfile
from array import array
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import eq
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
import xxhash
from filelock import FileLock
from huggingface_hub import cached_assets_path
from numpy.typing import NDArray
from tqdm import tqdm

from diloco_recipes.errors import InputError
from diloco_recipes.models import build_tokenizer, stop_tokens
from diloco_recipes.rows import BLOCKS, Example, python_reference, read_examples, read_prompts
from diloco_recipes.schema import Config, DataConfig
from diloco_recipes.sources import Source, find_source, format_of
from diloco_sparse.store import replacing

HELD_OUT = 8  # Sequences or prompts that a run holds out by default.
ENOUGH_TOKENS = 8000  # A verdict needs this many held out. In the demo they give a gap to 0.5%.
ENOUGH_PROMPTS = 400  # Or this many prompts, so that one answer is a quarter of a percent.
IGNORED = -100  # The label that Hugging Face models leave out of the loss.
CHARACTERS_AT_ONCE = 2**21  # A fast tokenizer spreads them over all cores.
_VERSION = 2  # It is part of each file's name. Raise it when the same data would give other tokens.
_AT_ONCE, _TOKEN_BYTES, _NO_TOKENS = 2**22, 4, np.empty(0, np.int32)
Tokens = NDArray[np.int32]
Sequences = NDArray[np.int32]  # Shape (sequences, 2, seq_len): the tokens of each, then its labels.


class Batch(NamedTuple):
    input_ids: torch.Tensor
    labels: torch.Tensor

    @classmethod
    def of(cls, sequences: Sequences) -> "Batch":
        return cls(*torch.from_numpy(sequences).long().transpose(0, 1).contiguous())

    @property
    def targets(self) -> int:
        """How many tokens the loss is a mean over."""
        return int((self.labels[:, 1:] != IGNORED).sum())


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    row: dict[str, Any]  # As the user wrote it, for the reward function.


class Checksums(NamedTuple):
    train: str
    held_out: str


@dataclass(frozen=True)
class Corpus:
    """`train` is `Packed`, or a `Stream` for a `Cursor`. In RL both parts are lists of `Prompt`."""

    train: Any
    held_out: Any

    @property
    def count(self) -> int | None:
        return None if isinstance(self.train, Stream) else len(self.train)

    @property
    def held_out_size(self) -> int:
        """How many terms the held-out metric is a mean over."""
        is_rl = isinstance(self.train, list)
        return len(self.held_out) if is_rl else Batch.of(self.held_out).targets

    def checksums(self) -> Checksums:
        if not isinstance(self.train, list):
            return Checksums(self.train.checksum()[:16], checksum(self.held_out.tobytes()))
        texts = (json.dumps(p, sort_keys=True, default=str) for p in (self.train, self.held_out))
        return Checksums(*(checksum(text.encode()) for text in texts))


def load_data(config: Config, *, for_verdict: bool = False) -> Corpus:
    """Read, tokenize and split the data. The held-out part does not depend on the seed."""
    load = load_prompts if config.rl.reward else load_corpus
    corpus = load(config.data, build_tokenizer(config), for_verdict=for_verdict)
    if corpus.count is not None and corpus.count < (islands := len(config.island_names)):
        items, key = ("prompts", "") if config.rl.reward else ("sequences", "data.seq_len or ")
        left = f"{corpus.count} {items} are left to train {islands} islands on"
        cure = f"Add data, or lower {key}data.held_out_sequences"
        raise InputError(f"{config.data.train or 'the default text'}: {left}. {cure}")
    return corpus


def load_corpus(config: DataConfig, tokenizer: Any, *, for_verdict: bool = False) -> Corpus:
    source, other = find_source(config), find_source(config, held_out=True)
    enough = math.ceil(ENOUGH_TOKENS / (config.seq_len - 1))
    count = config.held_out_sequences or (enough if for_verdict else HELD_OUT)
    if source and config.streaming:
        held_out, end = Stream(other or source, config, tokenizer).head(count)
        return Corpus(Stream(source, config, tokenizer, (0, 0) if other else end), held_out)
    train = pack(source, config, tokenizer)
    supply = pack(other, config, tokenizer) if other else train
    if for_verdict and config.held_out_sequences is None:
        limit = len(supply) if other else max(len(train) // 5, HELD_OUT)
        # Masked prompts are no part of the loss.
        while count < limit and (found := Batch.of(supply[:count]).targets) < ENOUGH_TOKENS:
            count = math.ceil(count * ENOUGH_TOKENS / found)
        count = min(count, limit)
    return Corpus(train if other else replace(train, skipped=count), supply[:count])


def load_prompts(config: DataConfig, tokenizer: Any, *, for_verdict: bool = False) -> Corpus:
    """No copy of a held-out prompt is trained on."""
    train = supply = _shuffled_prompts(config, tokenizer, held_out=False)
    enough = min(ENOUGH_PROMPTS, max(len(train) // 5, HELD_OUT))
    if config.held_out or config.held_out_split:
        supply, enough = _shuffled_prompts(config, tokenizer, held_out=True), ENOUGH_PROMPTS
    held_out = supply[: config.held_out_sequences or (enough if for_verdict else HELD_OUT)]
    taken = {prompt.tokens for prompt in held_out}
    return Corpus([prompt for prompt in train if prompt.tokens not in taken], held_out)


def _shuffled_prompts(config: DataConfig, tokenizer: Any, *, held_out: bool) -> list[Prompt]:
    """A source's prompts, shuffled so that the first few are a fair sample of it."""

    def encode(text: str, templated: bool) -> tuple[int, ...]:
        if not (tokens := tokenizer(text, add_special_tokens=False, verbose=False).input_ids):
            raise ValueError("the prompt is empty")
        tokens = tokens if templated or tokens[:1] == start else start + tokens
        if len(tokens) > (limit := config.seq_len):
            raise ValueError(f"the prompt has {len(tokens)} tokens, more than data.seq_len={limit}")
        return tuple(tokens)

    start = first_tokens(tokenizer)
    prompts = read_prompts(config, tokenizer, encode, held_out)
    return [Prompt(*prompts[place]) for place in shuffled(len(prompts))]


def batched(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def tokenize(examples: Collection[Example], tokenizer: Any, mask_prompts: bool) -> Iterator[Tokens]:
    """Each example's tokens, with the start and the end token unless it has them already."""

    def encode(texts: list[list[str]]) -> Iterator[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        blocks = [block for text in texts for block in text]
        encoded = iter(tokenizer(blocks, **options).input_ids if blocks else ())
        return ([*itertools.chain(*itertools.islice(encoded, len(text)))] for text in texts)

    start, eos = first_tokens(tokenizer), tokenizer.eos_token_id
    # A block that `BLOCKS` has cut off with its line break would be cut again.
    texts = [BLOCKS.findall(e.text) if e.last or e.templated else [e.text] for e in examples]
    prompts = [BLOCKS.findall(e.text[: e.prompt_length * mask_prompts]) for e in examples]
    for example, tokens, prompt in zip(examples, encode(texts), encode(prompts), strict=True):
        # The completion starts at the first token that differs from the prompt's own tokens.
        hidden = len(list(itertools.takewhile(bool, map(eq, prompt, tokens))))
        if example.first and not example.templated:
            missing = start if tokens[:1] != start else []
            tokens, hidden = missing + tokens, max(hidden + len(missing), len(start))
        ended = example.templated or example.text.rstrip().endswith(str(tokenizer.eos_token))
        if example.last and eos is not None and not ended:
            tokens.append(eos)
        marked = np.array(tokens, np.int32)
        marked[:hidden] = ~marked[:hidden]
        yield marked


def first_tokens(tokenizer: Any) -> list[int]:
    """The BOS token, if the tokenizer puts one before any text."""
    return [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]


@lru_cache(maxsize=4)
def shuffled(count: int, *seeds: int) -> NDArray[np.int64]:
    # RandomState's stream is frozen, so sites with different NumPy versions cut the same shards.
    return np.random.RandomState([0, *seeds]).permutation(count)


def _groups(examples: Iterable[tuple[Any, Example]]) -> Iterator[dict[Any, Example]]:
    """Runs of `CHARACTERS_AT_ONCE` characters, with each example under its place."""
    group, size = {}, 0
    for place, example in examples:
        group[place] = example
        if (size := size + len(example.text)) >= CHARACTERS_AT_ONCE:
            yield group
            group, size = {}, 0
    yield group


def _cut(pieces: Iterable[Tokens], length: int) -> tuple[Tokens, Tokens]:
    """The sequences that have something to predict, as rows, and the tokens that are left over."""
    tokens = np.concatenate([_NO_TOKENS, *pieces])
    rows = tokens[: len(tokens) // length * length].reshape(-1, length)
    return rows[(rows[:, 1:] >= 0).any(axis=1)], tokens[rows.size :]


def _with_labels(rows: Tokens) -> Sequences:
    return np.stack([np.where(rows < 0, ~rows, rows), np.where(rows < 0, IGNORED, rows)], axis=-2)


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
        return _with_labels(np.asarray(rows[self.skipped :][index]))

    def checksum(self) -> str:
        """The SHA-256 of the sequences as one array. It is kept beside them."""
        if not (kept := self.path.with_suffix(f".{self.skipped}.sha256")).exists():
            digest, step = hashlib.sha256(), max(_AT_ONCE // self.length, 1)
            for start in range(0, len(self), step):
                digest.update(self[start : start + step].tobytes())
            with replacing(kept, sole_writer=False) as partial:
                partial.write_text(digest.hexdigest())
        return kept.read_text()


def pack(source: Source | None, config: DataConfig, tokenizer: Any) -> Packed:
    """A source's sequences, shuffled so that the first few are a fair sample of it."""
    data = list(map(_stamp, source.parts)) if source else python_reference().text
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
        cure = "Set HF_ASSETS_CACHE to another folder, or use data.streaming=true"
        raise InputError(f"cannot keep the tokenized data ({error}). {cure}") from None
    return Packed(path, config.seq_len)


def _stamp(part: Any) -> object:
    """It changes whenever the rows do. Two quick writes may have one time, so it has a hash too."""
    if not isinstance(part, Path):
        return part._fingerprint
    with part.open("rb") as file:
        start, status = xxhash.xxh3_64_hexdigest(file.read(2**20)), part.stat()
    return format_of(part), status.st_size, status.st_mtime_ns, start


def _write(source: Source | None, config: DataConfig, tokenizer: Any, out: IO[bytes]) -> None:
    label, parts = source or ("the default text", [])
    read = (example for part in parts for example in read_examples(part, tokenizer, config.columns))
    examples, length = read if source else [python_reference()], config.seq_len
    with tempfile.TemporaryFile(dir=Path(out.name).parent) as spool:
        ends = array("q", [0])  # Where each row's tokens end in the spool, in bytes.
        for group in tqdm(_groups(enumerate(examples)), "tokenize", unit=" batches", delay=3):
            tokenized = tokenize(group.values(), tokenizer, config.mask_prompts)
            for example, tokens in zip(group.values(), tokenized, strict=True):
                spool.write(tokens.data)
                ends.extend([spool.tell()] * example.last)
        if not (size := spool.tell()):
            raise InputError(f"{label}: holds no text")
        if len(ends) == 2:  # One long text is shuffled by sequence.
            ends = array("q", range(0, size + 1, _TOKEN_BYTES * length))
        spool.flush()
        left = _NO_TOKENS  # Rows are shuffled before packing, so that one is held out whole.
        for row in tqdm(shuffled(len(ends) - 1), "shuffle", unit_scale=True, delay=3):
            for start in range(ends[row], end := ends[row + 1], _AT_ONCE):
                piece = os.pread(spool.fileno(), min(end - start, _AT_ONCE), start)
                rows, left = _cut([left, np.frombuffer(piece, np.int32)], length)
                out.write(rows.data)
    if not out.tell():
        lacks = f"fill no sequence of data.seq_len={length} that has something to predict"
        raise InputError(f"{label}: too short; its {size // _TOKEN_BYTES} tokens {lacks}")


class Position(NamedTuple):
    """A place in a stream: where a window starts, and how many of its sequences are used."""

    epoch: int = 0
    part: int = 0  # An index into the epoch's order of parts.
    row: int = 0
    used: int = 0


@dataclass(frozen=True)
class Stream:
    """Sequences that are tokenized as they are read."""

    source: Source
    config: DataConfig
    tokenizer: Any
    held_out_until: tuple[int, int] = (0, 0)  # The part and the row at which training data begins.

    def head(self, count: int) -> tuple[Sequences, tuple[int, int]]:
        """The first sequences, and the part and the row that follow them."""
        found, rows, left = 0, [], _NO_TOKENS
        examples = map(self.examples, range(len(self.source.parts)))
        for part, row, example in itertools.chain.from_iterable(examples):  # noqa: B007
            tokens = tokenize([example], self.tokenizer, self.config.mask_prompts)
            new, left = _cut([left, *tokens], self.config.seq_len)
            rows.append(new)
            # The texts of one chat stay together, as the later ones repeat the earlier.
            if (found := found + len(new)) >= count and (example.last or not example.templated):
                break
        if not found:
            raise InputError(f"{self.source.label}: too short for one sequence to hold out")
        return _with_labels(np.concatenate(rows)[:count]), (part, row + 1)

    def checksum(self) -> str:
        """A stream is known by its number of parts and its first sequences."""
        parts = b"%d" % len(self.source.parts)
        return hashlib.sha256(parts + self.head(64)[0].tobytes()).hexdigest()

    def examples(self, part: int) -> Iterator[tuple[int, int, Example]]:
        examples = read_examples(self.source.parts[part], self.tokenizer, self.config.columns)
        return ((part, row, example) for row, example in enumerate(examples))


class Cursor:
    """One rank's place in a stream, which it shuffles by file and within a window of text."""

    def __init__(self, stream: Stream, seed: int) -> None:
        self._stream, self._seed, self._position, self._share = stream, seed, Position(), (0, 0)

    def take(self, count: int, reader: int, readers: int) -> Sequences:
        """The next sequences. If the stream is divided anew, the present window is read again."""
        if self._share != (reader, readers):
            self._share, self._rest = (reader, readers), self._read(reader, readers)
        rows, positions = zip(*itertools.islice(self._rest, count), strict=True)
        self._position = positions[-1]
        return _with_labels(np.stack(rows))

    def state_dict(self) -> dict[str, int]:
        return self._position._asdict()

    def load_state_dict(self, saved: dict[str, int]) -> None:
        self._position, self._share = Position(**saved), (0, 0)

    def _read(self, reader: int, readers: int) -> Iterator[tuple[Tokens, Position]]:
        """The reader's sequences without end, each with the position that follows it."""
        stream, start = self._stream, self._position
        for epoch in itertools.count(start.epoch):
            start = max(start, Position(epoch))
            is_empty = start.part == start.row == 0
            for window in _groups(self._own(start, reader, readers)):
                places, seeds = list(window), (self._seed, *start[:3])
                examples = [window[places[index]] for index in shuffled(len(window), *seeds)]
                tokens = tokenize(examples, stream.tokenizer, stream.config.mask_prompts)
                rows, _ = _cut(tokens, stream.config.seq_len)
                for index in shuffled(len(rows), *seeds)[start.used :]:
                    yield rows[index], (start := start._replace(used=start.used + 1))
                is_empty, start = is_empty and not len(rows), max(places, default=start)
            if is_empty:
                problem = f"too short to stream to {readers} ranks; set data.streaming=false"
                raise InputError(f"{stream.source.label}: {problem}")

    def _own(self, start: Position, reader: int, readers: int) -> Iterator[tuple[Any, Example]]:
        """The rest of an epoch: the reader's files, or if there are few, every n-th row of each."""
        parts = range(self._stream.held_out_until[0], len(self._stream.source.parts))
        by_part = len(parts) >= 4 * readers  # With fewer, the shares could be very unequal.
        for index, chosen in enumerate(shuffled(len(parts), self._seed, start.epoch)):
            if index < start.part or (by_part and index % readers != reader):
                continue
            for part, row, example in self._stream.examples(parts[chosen]):
                unread = (index, row) >= start[1:3] and (part, row) >= self._stream.held_out_until
                if unread and (by_part or (index + row) % readers == reader):
                    yield Position(start.epoch, index, row + 1), example
