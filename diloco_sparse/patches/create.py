"""Creates the patch between two sets of tensors."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor

from diloco_sparse.kernels import patch_cpu as cpu
from diloco_sparse.kernels.device import parallel_stream
from diloco_sparse.keys import KeySource, load_key
from diloco_sparse.patches import section
from diloco_sparse.patches.container import Files, Tail, Writer, followers_key
from diloco_sparse.patches.gpu_diff import Comparison, Diff, compare
from diloco_sparse.patches.schema import (
    Chunk,
    Hashes,
    combine_hashes,
    require_same,
    sections_of,
)
from diloco_sparse.patches.section import Change
from diloco_sparse.patches.tensor_bytes import Weights, schema_of, wrap_tensors
from diloco_sparse.wire.primitives import Bytes, digest, pack


class Mirror(NamedTuple):
    """A copy of the weights that only `write` changes, so that its chunks' hashes stay known."""

    weights: Weights
    hashes: Hashes


def create_patch(
    old: Mapping[str, Tensor], new: Mapping[str, Tensor], *, key: KeySource = None
) -> bytes:
    """Make the patch that turns `old` into `new`, bit for bit.

    Both must have the same names, dtypes and shapes, on any device. With the islands' `key`, the
    patch is sealed for their followers. It is found as for `SparseDiLoCo`.
    """
    frames: list[memoryview] = []
    sealing = (secret := load_key(key)) and followers_key(secret)
    write(wrap_tensors(old), wrap_tensors(new), frames.append, key=sealing)
    return b"".join(frames)


def write(
    old: Weights | None,
    new: Weights,
    emit: Callable[[memoryview], object],
    *,
    key: bytes | None = None,
    files: Files | None = None,
    mirror: Mirror | None = None,
) -> Tail:
    """Emit a patch, or without `old` a snapshot, with only a few sections in memory at a time.

    `mirror` is updated to equal `new` along the way. If there is an `old`, it must be the mirror's.
    """
    schema = schema_of(new)
    if old is not None:
        require_same(schema_of(old), schema, "the old weights", "the new")
    writer, sections = Writer(schema, files or {}, key), sections_of(schema)
    before, after = Hashes(), Hashes()

    def code_on_host(comparison: Comparison, chunk: Chunk) -> Change:
        data = comparison.new(chunk)
        change = Change(section.whole(data), (len(data) + 1) // 2)
        if comparison.old is not None:
            previous = comparison.old(chunk)
            change = section.code(previous, data, schema[chunk.name].dtype)
            before[chunk] = digest(previous) if mirror is None else mirror.hashes[chunk]
        after[chunk] = digest(data) if change.changed else before[chunk]
        if mirror is not None and change.positions is not None:
            values = cpu.as_words(data)[change.positions]
            mirror.weights[chunk.name].scatter(chunk, change.positions, values)
        elif mirror is not None and change.changed:
            mirror.weights[chunk.name].write(chunk.start, data)
        return change

    def code_gpu_diff(diff: Diff, chunk: Chunk) -> Change:
        before[chunk], after[chunk] = diff.before, diff.after
        if mirror is not None and len(diff.positions):
            copy = mirror.weights[chunk.name]
            previous = cpu.as_words(copy.read(chunk.start, chunk.stop))
            values = cpu.add_deltas(previous, diff.positions, diff.deltas.ulps)
            copy.scatter(chunk, diff.positions, values)
        coded = section.code_deltas(diff.deltas, diff.counts, chunk.size)
        return Change(coded, len(diff.positions))

    def frame(comparison: Comparison, index: int) -> tuple[Bytes, int]:
        done = [
            code_gpu_diff(comparison.diffs[chunk], chunk)
            if chunk in comparison.diffs
            else code_on_host(comparison, chunk)
            for chunk in sections[index]
        ]
        body = section.encode([change.coded for change in done])
        return writer.part(index, body), sum(change.changed for change in done)

    emit(writer.start().data)
    total = 0
    for comparison in compare(old, new, sections):
        for data, changed in parallel_stream(partial(frame, comparison), comparison.indices):
            emit(data.data)
            total += changed
    if mirror is not None:
        mirror.hashes.update(after)
    base = None if old is None else combine_hashes(schema, before)
    tail = Tail(base, combine_hashes(schema, after), total)
    emit(writer.part(len(sections), pack(tail)).data)
    return tail
