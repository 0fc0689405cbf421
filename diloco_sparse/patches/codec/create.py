"""Two sets of tensors -> a patch."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from diloco_sparse.kernels.patch import cpu as words
from diloco_sparse.kernels.threads import parallel_stream
from diloco_sparse.patches.codec import section
from diloco_sparse.patches.codec.container import Files, Tail, Writer, followers_key
from diloco_sparse.patches.codec.gpu_diff import Comparison, Diff, compare
from diloco_sparse.patches.codec.section import Coded
from diloco_sparse.patches.tensors import tensor_bytes as slabs
from diloco_sparse.patches.tensors.tensor_bytes import Chunk, Hashes, Slabs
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
    write(slabs.of_tensors(old), slabs.of_tensors(new), frames.append, key=sealing)
    return b"".join(frames)


def write(
    old: Slabs | None,
    new: Slabs,
    emit: Callable[[memoryview], object],
    *,
    key: bytes | None = None,
    files: Files | None = None,
    mirror: Slabs | None = None,
) -> Tail:
    """Emit a patch, or without `old` a snapshot, holding a few sections at a time.

    `mirror` is made equal to `new` on the way. If there is an `old`, it is that itself.
    """
    table = slabs.table_of(new)
    if old is not None:
        slabs.require_same(slabs.table_of(old), table, "the old weights", "the new")
    writer, sections = Writer(table, files or {}, key), slabs.sections(table)
    before, after = Hashes(), Hashes()

    def from_bytes(found: Comparison, chunk: Chunk) -> tuple[Coded, int]:
        data = found.new(chunk)
        after[chunk] = digest(data)
        coded, count = section.whole(data), (len(data) + 1) // 2
        if found.old is not None:
            previous = found.old(chunk)
            before[chunk] = digest(previous)
            coded, count = section.code(previous, data, table[chunk.name].dtype)
        if mirror is not None and count:
            mirror[chunk.name].write(chunk.start, data)
        return coded, count

    def from_diff(diff: Diff, chunk: Chunk) -> tuple[Coded, int]:
        before[chunk], after[chunk] = diff.before, diff.after
        if mirror is not None and len(diff.positions):
            previous = words.of(mirror[chunk.name].read(chunk.start, chunk.stop))
            values = words.moved(previous, diff.positions, diff.moves.distances)
            mirror[chunk.name].scatter(chunk, diff.positions, values)
        coded = section.code_moves(diff.moves, diff.counts, chunk.size)
        return coded, len(diff.positions)

    def frame(found: Comparison, index: int) -> tuple[Bytes, int]:
        done = [
            from_diff(found.diffs[chunk], chunk)
            if chunk in found.diffs
            else from_bytes(found, chunk)
            for chunk in sections[index]
        ]
        body = section.encode([coded for coded, _ in done])
        return writer.part(index, body), sum(count for _, count in done)

    emit(writer.start().data)
    total = 0
    for found in compare(old, new, sections):
        for data, changed in parallel_stream(partial(frame, found), found.indices):
            emit(data.data)
            total += changed
    base = None if old is None else slabs.combine(table, before)
    tail = Tail(base, slabs.combine(table, after), total)
    emit(writer.part(len(sections), pack(tail)).data)
    return tail
