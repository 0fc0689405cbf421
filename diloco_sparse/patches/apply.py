"""Applies a patch to its base, and verifies the digests of the base and of the result."""

import os
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from itertools import chain

import numpy as np
from torch import Tensor

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.kernels import patch_cpu as cpu
from diloco_sparse.kernels.device import parallel_stream
from diloco_sparse.keys import KeySource, load_key
from diloco_sparse.patches import gpu_chunks, narrow, section
from diloco_sparse.patches.container import Patch
from diloco_sparse.patches.schema import (
    CHUNK,
    Chunk,
    Hashes,
    combine_hashes,
    require_same,
    sections_of,
)
from diloco_sparse.patches.section import SparseWrite, UlpDeltas
from diloco_sparse.patches.tensor_bytes import (
    Weights,
    find_overlaps,
    find_ties,
    require_tied,
    schema_of,
    wrap_tensors,
)
from diloco_sparse.wire.primitives import Bytes, digest

_KEPT_BYTES = 2**25
"""How many bytes of edits are kept between verifying and writing. The rest is decoded again."""

ChunkEdit = SparseWrite | UlpDeltas | Bytes
"""What a patch does to a chunk: new words, deltas for a GPU to resolve, or all its new bytes."""


def apply_patch(tensors: Mapping[str, Tensor], patch: bytes, *, key: KeySource = None) -> None:
    """Turn the patch's base into its result, in place.

    Nothing is written until both digests have been verified, so an error leaves the tensors as
    they were: `MismatchError` if they are not the base, `FormatError` if the patch is damaged.
    `key` is the followers' or the islands'; with one, a patch that is not sealed is refused.
    """
    if isinstance(patch, str | os.PathLike):
        raise ValueError("patch must be the patch's bytes, not its path")
    VerifiedPatch(Patch(patch, load_key(key)), wrap_tensors(tensors), budget=_KEPT_BYTES).write()


class VerifiedPatch:
    """A patch that has been decoded and verified against its target, which is still untouched.

    With `check_base` off, only the result is hashed. That proves as much, but a wrong base is then
    reported as a `FormatError`.
    """

    def __init__(
        self, patch: Patch, target: Weights, budget: float, *, check_base: bool = True
    ) -> None:
        self._patch, self._target = patch, target
        self._kept: dict[int, dict[Chunk, ChunkEdit]] = {}
        # Deltas are relative to the old values, which a write to an overlapping tensor would
        # change. So those tensors' deltas are resolved on the host now, and always kept.
        shared = find_overlaps(target)
        self._ties, self._base = find_ties(target), _Base(target, through_host=shared)
        lock = threading.Lock()

        def keep(index: int, edits: dict[Chunk, ChunkEdit]) -> None:
            nonlocal budget
            edits = {chunk: edit for chunk, edit in edits.items() if chunk.name not in self._ties}
            size = sum(map(_nbytes, edits.values()))
            with lock:
                if size <= budget or any(chunk.name in shared for chunk in edits):
                    self._kept[index], budget = edits, budget - size

        require_tied(target, _verify(patch, self._base, None, keep, check_base))

    def _edits(self, index: int) -> dict[Chunk, ChunkEdit]:
        """The edits of one section. Call this before the section is written."""
        if index in self._kept:
            return self._kept[index]
        decoded = _decode(self._patch, index, self._base, skip=self._ties)
        return {chunk: edit for chunk, _, edit in decoded if edit is not None}

    def all_edits(self) -> Iterator[tuple[Chunk, ChunkEdit]]:
        for index in range(len(self._patch.sections)):
            yield from self._edits(index).items()

    def write(self) -> None:
        target = self._target

        def write(chunk: Chunk, edit: SparseWrite | Bytes) -> None:
            if isinstance(edit, SparseWrite):
                target[chunk.name].scatter(chunk, *edit)
            else:
                target[chunk.name].write(chunk.start, edit)

        def on_host(index: int) -> list[tuple[Chunk, ChunkEdit]]:
            """Write a section's chunks on the host, and return the edits that are for a GPU."""
            for_gpu: list[tuple[Chunk, ChunkEdit]] = []
            for chunk, edit in self._edits(index).items():
                if isinstance(edit, UlpDeltas) or gpu_chunks.is_on_gpu(target[chunk.name]):
                    for_gpu.append((chunk, edit))
                else:
                    write(chunk, edit)
            return for_gpu

        def deltas() -> Iterator[tuple[Chunk, UlpDeltas]]:
            for_gpu = parallel_stream(on_host, range(len(self._patch.sections)))
            for chunk, edit in chain.from_iterable(for_gpu):
                if isinstance(edit, UlpDeltas):
                    yield chunk, edit
                else:
                    write(chunk, edit)

        gpu_chunks.apply_deltas(target, deltas())
        gpu_chunks.wait_for_writes(target)


def _nbytes(edit: ChunkEdit) -> int:
    """About how much memory an edit takes: two int32 for each entry of a sparse one."""
    return 8 * len(edit[1]) if isinstance(edit, tuple) else len(edit)


class _Base:
    """The weights that a patch is decoded against.

    Chunks on a GPU stay there, except those of the tensors named in `through_host`.
    """

    def __init__(self, weights: Weights, *, through_host: Container[str] = ()) -> None:
        self.weights, self.schema = weights, schema_of(weights)
        chunks = [c for c in chain(*sections_of(self.schema)) if c.name not in through_host]
        self._on_gpu = {chunk for chunk in chunks if gpu_chunks.kernels_accept(weights, chunk)}
        self._read = gpu_chunks.HostReader(weights, (c for c in chunks if c not in self._on_gpu))

    def read(self, chunk: Chunk) -> Bytes | None:
        return None if chunk in self._on_gpu else self._read(chunk)


def digest_of(weights: Weights) -> bytes:
    base, hashes = _Base(weights), Hashes()

    def on_host(chunks: list[Chunk]) -> list[tuple[Chunk, None]]:
        for chunk in chunks:
            if (data := base.read(chunk)) is not None:
                hashes[chunk] = digest(data)
        return [(chunk, None) for chunk in chunks if chunk not in hashes]

    for_gpu = chain.from_iterable(parallel_stream(on_host, sections_of(base.schema)))
    for chunk, found, _ in gpu_chunks.hash_chunks(weights, for_gpu):
        hashes[chunk] = found
    return combine_hashes(base.schema, hashes)


def rebuild(patch: Patch, base: Weights | None, output: Weights) -> Hashes:
    """Compute the result on the host, verify it, and return the hashes of its chunks.

    The result is written to `output`, which may be `base` itself. It is undefined after an error.
    """
    weights = {} if base is None else base
    return _verify(patch, _Base(weights, through_host=weights), output, lambda *_: None)


def _verify(
    patch: Patch,
    base: _Base,
    output: Weights | None,
    keep: Callable[[int, dict[Chunk, ChunkEdit]], None],
    check_base: bool = True,
) -> Hashes:
    """Check the digests. Each section's edits go to `keep`, and its new chunks to `output`."""
    if patch.base is not None or output is None:
        require_same(base.schema, patch.schema, "these weights", "the patch")
    before, after = Hashes(), Hashes()

    def on_host(index: int) -> list[tuple[Chunk, UlpDeltas | None]]:
        """Verify a section's chunks on the host, and return those that a GPU must hash."""
        edits: dict[Chunk, ChunkEdit] = {}
        for_gpu, scratch = [], np.empty(CHUNK, np.uint8)
        for chunk, old, edit in _decode(patch, index, base):
            if old is not None and (check_base or edit is None):
                before[chunk] = digest(old)
            if old is None and patch.base is not None:
                for_gpu.append((chunk, edit if isinstance(edit, UlpDeltas) else None))
            if edit is not None:
                edits[chunk] = edit
            new = old if edit is None else edit
            if isinstance(new, SparseWrite):
                assert old is not None
                sparse, new = new, scratch[: len(old)]
                new[:] = old
                cpu.scatter(cpu.as_words(new), *sparse)
            if isinstance(new, np.ndarray):
                after[chunk] = before[chunk] if edit is None else digest(new)
                if output is not None and (edit is not None or output is not base.weights):
                    output[chunk.name].write(chunk.start, new)
        keep(index, edits)
        return for_gpu

    for_gpu = chain.from_iterable(parallel_stream(on_host, range(len(patch.sections))))
    for chunk, old, new in gpu_chunks.hash_chunks(base.weights, for_gpu):
        before[chunk] = old
        after.setdefault(chunk, new)  # A chunk that is sent whole was hashed on the host.
    if check_base:
        _require_base(patch, combine_hashes(patch.schema, before))
    if combine_hashes(patch.schema, after) != patch.result:
        raise FormatError("the patch does not give the result that it names")
    return after


def _decode(
    patch: Patch, index: int, base: _Base, skip: Container[str] = ()
) -> Iterator[tuple[Chunk, Bytes | None, ChunkEdit | None]]:
    """Yield each chunk of a section, its old bytes if they are on the host, and its edit."""
    chunks = patch.sections[index]
    for chunk, coded in zip(chunks, section.decode(patch.body(index), chunks), strict=True):
        if chunk.name in skip:
            continue
        old = None if patch.base is None else base.read(chunk)
        if coded.row is True:
            yield chunk, old, coded.plain
        elif patch.base is None:
            raise FormatError(f"the snapshot lacks a part of {chunk.name!r}")
        elif coded.row is False:
            yield chunk, old, None
        elif (dtype := patch.schema[chunk.name].dtype) in narrow.FORMATS and patch.version > 1:
            assert old is not None  # The GPU's kernels take no narrow values.
            yield chunk, old, section.resolve_narrow(coded, old, narrow.FORMATS[dtype])
        else:
            deltas = section.decode_deltas(coded, chunk.size)
            yield chunk, old, deltas if old is None else section.resolve(deltas, old, dtype)


def _require_base(patch: Patch, found: bytes) -> None:
    if patch.base is None or found == patch.base:
        return
    if found == patch.result:
        raise MismatchError("wrong base: the patch has already been applied to these weights")
    raise MismatchError(f"wrong base: the patch is for {patch.base.hex()}, not {found.hex()}")
