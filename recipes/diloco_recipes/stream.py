"""A corpus that is read and tokenized as it is trained on, and so may be larger than the disk.

Each rank reads files of its own, or if there are too few, every n-th row of each. It shuffles
within a window of about two million characters. Its place is the start of that window, and a count.
"""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from diloco_recipes.errors import InputError
from diloco_recipes.rows import (
    CHARACTERS_AT_ONCE,
    Example,
    Sequences,
    cut,
    read_examples,
    shuffled,
    tokenize,
    with_labels,
)
from diloco_recipes.schema import DataConfig
from diloco_recipes.sources import Source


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
