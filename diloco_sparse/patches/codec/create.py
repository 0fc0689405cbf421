"""Creates the patch between two sets of tensors."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from diloco_sparse.kernels.patch import cpu
from diloco_sparse.kernels.threads import parallel_stream
from diloco_sparse.patches.codec import section
from diloco_sparse.patches.codec.container import Files, Tail, Writer, followers_key
from diloco_sparse.patches.codec.gpu_diff import Comparison, Diff, compare
from diloco_sparse.patches.codec.section import CodedChunk
from diloco_sparse.patches.tensors.schema import (
    Chunk,
    Hashes,
    combine_hashes,
    require_same,
    sections_of,
)
from diloco_sparse.patches.tensors.tensor_bytes import Weights, schema_of, wrap_tensors
from diloco_sparse.wire.byte_arrays import Bytes, digest
from diloco_sparse.wire.headers import pack
from diloco_sparse.wire.keys import KeySource, load_key


def create_patch(
    old: Mapping[str, Tensor], new: Mapping[str, Tensor], *, key: KeySource = None
) -> bytes:
    """Make the patch that turns `old` into `new`, bit for bit.

    Both must have the same names, dtypes and shapes, on any device. With the islands' `key`, the
    patch is sealed for their followers; the environment is not consulted.
    """
    frames: list[memoryview] = []
    secret = None if key is None else load_key(key)
    sealing = secret and followers_key(secret)
    write(wrap_tensors(old), wrap_tensors(new), frames.append, key=sealing)
    return b"".join(frames)


def write(
    old: Weights | None,
    new: Weights,
    emit: Callable[[memoryview], object],
    *,
    key: bytes | None = None,
    files: Files | None = None,
    mirror: Weights | None = None,
) -> Tail:
    """Emit a patch, or without `old` a snapshot, with only a few sections in memory at a time.

    `mirror` is updated to equal `new` along the way. If both are given, it must be `old` itself.
    """
    schema = schema_of(new)
    if old is not None:
        require_same(schema_of(old), schema, "the old weights", "the new")
    writer, sections = Writer(schema, files or {}, key), sections_of(schema)
    before, after = Hashes(), Hashes()

    def code_on_host(comparison: Comparison, chunk: Chunk) -> tuple[CodedChunk, int]:
        data = comparison.new(chunk)
        after[chunk] = digest(data)
        coded, count = section.whole(data), (len(data) + 1) // 2
        if comparison.old is not None:
            previous = comparison.old(chunk)
            before[chunk] = digest(previous)
            coded, count = section.code(previous, data, schema[chunk.name].dtype)
        if mirror is not None and count:
            mirror[chunk.name].write(chunk.start, data)
        return coded, count

    def code_gpu_diff(diff: Diff, chunk: Chunk) -> tuple[CodedChunk, int]:
        before[chunk], after[chunk] = diff.before, diff.after
        if mirror is not None and len(diff.positions):
            previous = cpu.as_words(mirror[chunk.name].read(chunk.start, chunk.stop))
            values = cpu.add_deltas(previous, diff.positions, diff.deltas.ulps)
            mirror[chunk.name].scatter(chunk, diff.positions, values)
        coded = section.code_deltas(diff.deltas, diff.counts, chunk.size)
        return coded, len(diff.positions)

    def frame(comparison: Comparison, index: int) -> tuple[Bytes, int]:
        done = [
            code_gpu_diff(comparison.diffs[chunk], chunk)
            if chunk in comparison.diffs
            else code_on_host(comparison, chunk)
            for chunk in sections[index]
        ]
        body = section.encode([coded for coded, _ in done])
        return writer.part(index, body), sum(count for _, count in done)

    emit(writer.start().data)
    total = 0
    for comparison in compare(old, new, sections):
        for data, changed in parallel_stream(partial(frame, comparison), comparison.indices):
            emit(data.data)
            total += changed
    base = None if old is None else combine_hashes(schema, before)
    tail = Tail(base, combine_hashes(schema, after), total)
    emit(writer.part(len(sections), pack(tail)).data)
    return tail
