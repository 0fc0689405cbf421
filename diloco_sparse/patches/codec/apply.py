"""A patch and its base -> the result."""

import os
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from itertools import chain

import numpy as np
from torch import Tensor

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.kernels.patch import cpu as words
from diloco_sparse.kernels.threads import parallel_stream
from diloco_sparse.patches.codec import gpu, section
from diloco_sparse.patches.codec.container import Patch
from diloco_sparse.patches.codec.section import Change, Moves
from diloco_sparse.patches.tensors import tensor_bytes as slabs
from diloco_sparse.patches.tensors.tensor_bytes import Chunk, Hashes, Slabs
from diloco_sparse.wire.byte_arrays import Bytes, digest
from diloco_sparse.wire.keys import KeySource, load_key

_KEPT_BYTES = 2**25
"""How much `apply_patch` holds between its passes. It decodes the rest a second time."""

Edit = Change | Moves | Bytes
"""Some new words of a chunk, which on a GPU are still to be found; or all of its new bytes."""


def apply_patch(tensors: Mapping[str, Tensor], patch: bytes, *, key: KeySource = None) -> None:
    """Turn the patch's base into its result, in place.

    Nothing is written until both digests have been verified, so an error leaves the tensors as
    they were: `MismatchError` if they are not the base, `FormatError` if the patch is damaged.
    `key` is the followers' or the islands'; with one, a patch that is not sealed is refused.
    """
    if isinstance(patch, str | os.PathLike):
        raise ValueError("patch must be the patch's bytes, not its path")
    opened = Patch(patch, None if key is None else load_key(key))
    Verified(opened, slabs.of_tensors(tensors), budget=_KEPT_BYTES).write()


class Verified:
    """A patch that has been decoded and verified against its target, which is still untouched."""

    def __init__(self, patch: Patch, target: Slabs, budget: float) -> None:
        self._patch, self._target = patch, target
        self._kept: dict[int, dict[Chunk, Edit]] = {}
        # Moves are relative, so where another name may write first they are resolved now, and kept.
        shared = slabs.overlapping(target)
        self._ties, self._base = slabs.ties(target), _Base(target, through_host=shared)
        lock = threading.Lock()

        def keep(index: int, edits: dict[Chunk, Edit]) -> None:
            nonlocal budget
            edits = {chunk: edit for chunk, edit in edits.items() if chunk.name not in self._ties}
            size = sum(8 * len(e[1]) if isinstance(e, tuple) else len(e) for e in edits.values())
            with lock:
                if size <= budget or any(chunk.name in shared for chunk in edits):
                    self._kept[index], budget = edits, budget - size

        slabs.require_tied(target, _verify(patch, self._base, None, keep))

    def _edits(self, index: int) -> dict[Chunk, Edit]:
        """Those of one section. Unless they were kept, they must be read before it is written."""
        if index in self._kept:
            return self._kept[index]
        decoded = _decode(self._patch, index, self._base, skip=self._ties)
        return {chunk: edit for chunk, _, edit in decoded if edit is not None}

    def all_edits(self) -> Iterator[tuple[Chunk, Edit]]:
        for index in range(len(self._patch.sections)):
            yield from self._edits(index).items()

    def write(self) -> None:
        target = self._target

        def write(chunk: Chunk, edit: Change | Bytes) -> None:
            if isinstance(edit, Change):
                target[chunk.name].scatter(chunk, *edit)
            else:
                target[chunk.name].write(chunk.start, edit)

        def on_host(index: int) -> list[tuple[Chunk, Edit]]:
            """Returns the edits that are for a GPU, and so for the caller's thread."""
            left: list[tuple[Chunk, Edit]] = []
            for chunk, edit in self._edits(index).items():
                if isinstance(edit, Moves) or gpu.holds(target[chunk.name]):
                    left.append((chunk, edit))
                else:
                    write(chunk, edit)
            return left

        def moves() -> Iterator[tuple[Chunk, Moves]]:
            left = parallel_stream(on_host, range(len(self._patch.sections)))
            for chunk, edit in chain.from_iterable(left):
                if isinstance(edit, Moves):
                    yield chunk, edit
                else:
                    write(chunk, edit)

        gpu.move(target, moves())
        gpu.settle(target)


class _Base:
    """The weights that a patch is read against. Those on a GPU stay there, unless named."""

    def __init__(self, weights: Slabs, *, through_host: Container[str] = ()) -> None:
        self.weights, self.table = weights, slabs.table_of(weights)
        chunks = [c for c in chain(*slabs.sections(self.table)) if c.name not in through_host]
        self._staying = {chunk for chunk in chunks if gpu.takes(weights, chunk)}
        self._read = gpu.Reader(weights, (chunk for chunk in chunks if chunk not in self._staying))

    def read(self, chunk: Chunk) -> Bytes | None:
        return None if chunk in self._staying else self._read(chunk)


def digest_of(weights: Slabs) -> bytes:
    base, hashes = _Base(weights), Hashes()

    def on_host(chunks: list[Chunk]) -> list[tuple[Chunk, None]]:
        for chunk in chunks:
            if (data := base.read(chunk)) is not None:
                hashes[chunk] = digest(data)
        return [(chunk, None) for chunk in chunks if chunk not in hashes]

    left = chain.from_iterable(parallel_stream(on_host, slabs.sections(base.table)))
    for chunk, found, _ in gpu.hashes(weights, left):
        hashes[chunk] = found
    return slabs.combine(base.table, hashes)


def rebuild(patch: Patch, base: Slabs | None, output: Slabs) -> Hashes:
    """Compute the result on the host, verify it, and return the hashes of its chunks.

    The chunks go to `output`, which may be `base` itself, and is rubbish after an error.
    """
    weights = {} if base is None else base
    return _verify(patch, _Base(weights, through_host=weights), output, lambda *_: None)


def _verify(
    patch: Patch,
    base: _Base,
    output: Slabs | None,
    keep: Callable[[int, dict[Chunk, Edit]], None],
) -> Hashes:
    """Check both digests. Each section's edits go to `keep`, and its new chunks to `output`."""
    if patch.base is not None or output is None:
        slabs.require_same(base.table, patch.table, "these weights", "the patch")
    before, after = Hashes(), Hashes()

    def on_host(index: int) -> list[tuple[Chunk, Moves | None]]:
        """Returns what a GPU is to hash."""
        edits: dict[Chunk, Edit] = {}
        left, scratch = [], np.empty(slabs.CHUNK, np.uint8)
        for chunk, old, edit in _decode(patch, index, base):
            if old is not None:
                before[chunk] = digest(old)
            elif patch.base is not None:
                left.append((chunk, edit if isinstance(edit, Moves) else None))
            if edit is not None:
                edits[chunk] = edit
            new = old if edit is None else edit
            if isinstance(new, Change):
                assert old is not None
                change, new = new, scratch[: len(old)]
                new[:] = old
                words.scatter(words.of(new), *change)
            if isinstance(new, np.ndarray):
                after[chunk] = before[chunk] if edit is None else digest(new)
                if output is not None and (edit is not None or output is not base.weights):
                    output[chunk.name].write(chunk.start, new)
        keep(index, edits)
        return left

    left = chain.from_iterable(parallel_stream(on_host, range(len(patch.sections))))
    for chunk, old, new in gpu.hashes(base.weights, left):
        before[chunk] = old
        after.setdefault(chunk, new)  # One that is sent whole was hashed on the host.
    _require_base(patch, slabs.combine(patch.table, before))
    if slabs.combine(patch.table, after) != patch.result:
        raise FormatError("the patch does not give the result that it names")
    return after


def _decode(
    patch: Patch, index: int, base: _Base, skip: Container[str] = ()
) -> Iterator[tuple[Chunk, Bytes | None, Edit | None]]:
    """Each chunk of a section, its old bytes unless none are needed on the host, and its edit."""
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
        else:
            moves = section.decode_moves(coded, chunk.size)
            dtype = patch.table[chunk.name].dtype
            yield chunk, old, moves if old is None else section.resolve(moves, old, dtype)


def _require_base(patch: Patch, found: bytes) -> None:
    if patch.base is None or found == patch.base:
        return
    if found == patch.result:
        raise MismatchError("wrong base: the patch has already been applied to these weights")
    raise MismatchError(f"wrong base: the patch is for {patch.base.hex()}, not {found.hex()}")
