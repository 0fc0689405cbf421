"""Creates the patch between two sets of tensors, and verifies and applies it."""

import os
from collections import deque
from collections.abc import Container, Generator, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Self

import numpy as np
from torch import Tensor

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.kernels import patch_cpu
from diloco_sparse.kernels.device import parallel_stream
from diloco_sparse.keys import KeySource, followers_key, load_key, require_key
from diloco_sparse.patches import format, gpu, tensors
from diloco_sparse.patches.format import Attached, Coded, Edit, Patch, Tail, UlpDeltas, coder_for
from diloco_sparse.patches.tensors import Chunk, Hashes, SparseWrite, Weights, combine_hashes
from diloco_sparse.wire.primitives import Bytes, digest, pack

_KEPT_BYTES = 2**25
"""How many bytes of edits `apply_patch` keeps from verifying. The rest is decoded again."""


def create_patch(
    old: Mapping[str, Tensor], new: Mapping[str, Tensor], *, key: KeySource = None
) -> bytes:
    """Make the patch that turns `old` into `new`, bit for bit.

    Both must have the same names, dtypes and shapes, on any device. With the islands' `key`, the
    patch is sealed for their followers. It is found as for `SparseDiLoCo`.
    """
    sealing = (secret := require_key(key)) and followers_key(secret)
    return b"".join(Encoder(Weights.of(old), Weights.of(new)).frames(sealing))


def apply_patch(tensors: Mapping[str, Tensor], patch: bytes, *, key: KeySource = None) -> None:
    """Turn the patch's base into its result, in place.

    Nothing is written until both digests have been verified, so an error leaves the tensors as
    they were: `MismatchError` if they are not the base, `FormatError` if the patch is damaged.
    `key` is the followers' or the islands'; with one, a patch that is not sealed is refused.
    """
    if isinstance(patch, str | os.PathLike):
        raise ValueError("patch must be the patch's bytes, not its path")
    Decoder(Patch(patch, load_key(key)), Weights.of(tensors)).verify(_KEPT_BYTES).write()


def digest_of(weights: Weights) -> bytes:
    sections = tensors.sections_of(weights.schema())
    on_gpu = gpu.devices_for(weights, chain(*sections))
    read = weights.reader(chunk for chunk in chain(*sections) if chunk not in on_gpu)
    pairs = gpu.hash_chunks(weights, dict.fromkeys(on_gpu).items())
    hashes = {chunk: found for chunk, (found, _) in pairs.items()}

    def hash_on_host(chunks: list[Chunk]) -> Hashes:
        return {chunk: digest(read(chunk)) for chunk in chunks if chunk not in on_gpu}

    for found in parallel_stream(hash_on_host, sections):
        hashes |= found
    return combine_hashes(weights.schema(), hashes)


class Encoder:
    """Makes a patch, or without `old` a snapshot. A `mirror` is made equal to `new` on the way."""

    def __init__(self, old: Weights | None, new: Weights, mirror: Weights | None = None) -> None:
        self._schema, self._is_snapshot = new.schema(), old is None
        if old is not None:
            tensors.require_same(old.schema(), self._schema, "the old weights", "the new")
        self._old, self._new, self._mirror = old or Weights(), new, mirror or Weights()
        self._before, self._after = Hashes(self._old.hashes or {}), Hashes()
        self._mirror.hashes = None  # Until the last frame, it is half old and half new.

    def frames(self, key: bytes | None, files: Attached | None = None) -> Generator[memoryview]:
        """Yield the patch, with only a few sections in memory at a time. It sets `tail` last."""
        writer, total = format.Writer(self._schema, files or {}, key), 0
        sections = tensors.sections_of(self._schema)

        def frame(index: int) -> tuple[Bytes, int]:
            coded, changed = zip(*map(self._encode, sections[index]), strict=True)
            return writer.frame(index, format.encode_section(coded)), sum(changed)

        yield writer.start.data
        for batch, diffs in gpu.compare(self._old, self._new, sections):
            rest = [chunk for index in batch for chunk in sections[index] if chunk not in diffs]
            self._read_old = self._old.reader(() if self._is_snapshot else rest)
            self._read_new, self._diffs = self._new.reader(rest), diffs
            for data, changed in parallel_stream(frame, batch):
                yield data.data
                total += changed
        self._mirror.hashes = self._after
        base = None if self._is_snapshot else combine_hashes(self._schema, self._before)
        self.tail = Tail(base, combine_hashes(self._schema, self._after), total)
        yield writer.frame(len(sections), pack(self.tail)).data

    def _encode(self, chunk: Chunk) -> tuple[Coded, int]:
        """Code a chunk, and count its changes."""
        coder = coder_for(self._schema[chunk.name].dtype)
        mirror = self._mirror.get(chunk.name)
        if chunk in self._diffs:
            (self._before[chunk], self._after[chunk]), base, entries = self._diffs[chunk]
            keys, places, ulps, counts = patch_cpu.unpack_entries(entries)
            if mirror and len(keys):
                ours = patch_cpu.as_words(mirror.read(chunk))
                mirror.write(chunk, SparseWrite(places, patch_cpu.add_deltas(ours, places, ulps)))
            return coder.encode_deltas(base, keys, ulps, counts, chunk.size), len(keys)
        new = self._read_new(chunk)
        coded, changed, words = Coded(True, new), (len(new) + 1) // 2, None
        if not self._is_snapshot:
            coded, changed, words = coder.encode(old := self._read_old(chunk), new)
            self._before[chunk] = self._before.get(chunk) or digest(old)
        self._after[chunk] = digest(new) if changed else self._before[chunk]
        if mirror and words is not None:
            mirror.write(chunk, SparseWrite(words, patch_cpu.as_words(new)[words]))
        elif mirror and changed:
            mirror.write(chunk, new)
        return coded, changed


class Decoder:
    """Decodes a patch against its base: either `verify` and then `write` it, or `rebuild` it."""

    def __init__(self, patch: Patch, base: Weights) -> None:
        tensors.require_same(base.schema(), patch.schema, "these weights", "the patch")
        self._patch, self._base, self.indices = patch, base, range(len(patch.sections))
        self._ties = base.ties()
        self._on_gpu: Container[Chunk] = ()
        self._kept: dict[int, dict[Chunk, Edit]] = {}
        self._before, self._after = Hashes(), Hashes()

    def rebuild(self, output: Weights) -> Hashes:
        """Compute the result on the host, verify it, and return the hashes of its chunks.

        It is written to `output`, which may be the base itself, and is undefined after an error.
        """
        self._read = self._base.reader(chain(*self._patch.sections))
        deque(parallel_stream(partial(self._hash, True, output), self.indices), maxlen=0)
        self._require_digests(check_base=True)
        return self._after

    def verify(self, budget: float = float("inf"), *, check_base: bool = True) -> Self:
        """Check the digests without a write, and keep up to `budget` bytes of edits for `write`.

        With `check_base` off, only the result is hashed. That proves as much, but a wrong base is
        then reported as a `FormatError`.
        """
        base, sections = self._base, self._patch.sections
        # Deltas are relative to the old values, which a write to an overlapping tensor would
        # change. So those tensors' deltas are resolved on the host now, and always kept.
        overlapping = base.overlaps()
        apart = [c for c in chain(*sections) if self._patch.base and c.name not in overlapping]
        self._on_gpu = gpu.devices_for(base, apart)
        self._read = base.reader(chunk for chunk in apart if chunk not in self._on_gpu)

        def for_gpu(room: float) -> Iterator[tuple[Chunk, Edit | None]]:
            hashed = parallel_stream(partial(self._hash, check_base, None), self.indices)
            for index, edits in enumerate(hashed):
                sizes = (8 * len(e[-1]) if isinstance(e, tuple) else len(e) for e in edits.values())
                if (size := sum(sizes)) <= room or overlapping & {chunk.name for chunk in edits}:
                    self._kept[index], room = edits, room - size
                yield from ((c, edits.get(c)) for c in sections[index] if c in self._on_gpu)

        for chunk, (old, new) in gpu.hash_chunks(base, for_gpu(budget)).items():
            self._before[chunk] = old
            self._after.setdefault(chunk, new)  # A chunk that is sent whole was hashed on the host.
        self._require_digests(check_base)
        base.require_tied(self._after)
        return self

    def edits(self, index: int) -> dict[Chunk, Edit]:
        """What `write` will do to a section. Of tied tensors it writes only the first."""
        if (edits := self._kept.get(index)) is None:
            edits = {chunk: edit for chunk, _, edit in self._decode(index) if edit is not None}
        return {chunk: edit for chunk, edit in edits.items() if chunk.name not in self._ties}

    def write(self) -> None:
        def write_on_host(index: int) -> list[tuple[Chunk, Edit]]:
            """Return the edits that are for a GPU."""
            edits = self.edits(index).items()
            for chunk, edit in edits:
                if not (isinstance(edit, UlpDeltas) or self._base[chunk.name].gpu):
                    self._base[chunk.name].write(chunk, edit)
            return [(chunk, edit) for chunk, edit in edits if self._base[chunk.name].gpu]

        gpu.write(self._base, chain.from_iterable(parallel_stream(write_on_host, self.indices)))

    def _hash(self, check_base: bool, output: Weights | None, index: int) -> dict[Chunk, Edit]:
        """Hash those chunks of a section that are on the host, and return all of its edits."""
        edits, scratch = dict[Chunk, Edit](), np.empty(tensors.CHUNK, np.uint8)
        for chunk, old, edit in self._decode(index):
            if old is not None and (check_base or edit is None):
                self._before[chunk] = digest(old)
            if edit is not None:
                edits[chunk] = edit
            new = old if edit is None else edit
            if isinstance(edit, SparseWrite) and old is not None:
                scratch[: chunk.size] = old
                new = edit.into(scratch[: chunk.size])
            if isinstance(new, np.ndarray):
                self._after[chunk] = self._before[chunk] if edit is None else digest(new)
                if output is not None and (edit is not None or output is not self._base):
                    output[chunk.name].write(chunk, new)
        return edits

    def _decode(self, index: int) -> Iterator[tuple[Chunk, Bytes | None, Edit | None]]:
        """Yield each chunk of a section, its old bytes if they are on the host, and its edit."""
        patch = self._patch
        for chunk, coded in format.decode_section(patch.body(index), patch.sections[index]):
            if patch.base is None and coded.row is not True:
                raise FormatError(f"the snapshot lacks a part of {chunk.name!r}")
            old = None if patch.base is None or chunk in self._on_gpu else self._read(chunk)
            coder = coder_for(patch.schema[chunk.name].dtype, patch.version)
            yield chunk, old, coder.decode(coded, old, chunk.size)

    def _require_digests(self, check_base: bool) -> None:
        schema, base, result = self._patch.schema, self._patch.base, self._patch.result
        if check_base and base and (found := combine_hashes(schema, self._before)) != base:
            if found == result:
                raise MismatchError("wrong base: the patch has already been applied")
            raise MismatchError(f"wrong base: the patch is for {base.hex()}, not {found.hex()}")
        if combine_hashes(schema, self._after) != result:
            raise FormatError("the patch does not give the result that it names")
