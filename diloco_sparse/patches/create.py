"""Two sets of tensors -> a patch."""

from collections.abc import Callable, Mapping

from torch import Tensor

from diloco_sparse.kernels import parallel_stream
from diloco_sparse.patches import section, slabs
from diloco_sparse.patches.container import Files, Tail, Writer, followers_key
from diloco_sparse.patches.slabs import Hashes, Slabs
from diloco_sparse.wire.buffers import Bytes, digest, pack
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

    `new` is copied to `mirror` on the way, which may be `old` itself.
    """
    table = slabs.table_of(new)
    if old is not None:
        slabs.require_same(slabs.table_of(old), table, "the old weights", "the new")
    writer, sections = Writer(table, files or {}, key), slabs.sections(table)
    before, after = Hashes(), Hashes()

    def code(index: int) -> tuple[Bytes, int]:
        parts, changed = [], 0
        for chunk in sections[index]:
            name, start, stop = chunk
            data = new[name].read(start, stop)
            after[chunk] = digest(data)
            coded, count = section.whole(data), (stop - start + 1) // 2
            if old is not None:
                previous = old[name].read(start, stop)
                before[chunk] = digest(previous)
                coded, count = section.code(previous, data, table[name].dtype)
            if mirror is not None and count:
                mirror[name].write(start, data)
            parts.append(coded)
            changed += count
        return writer.part(index, section.encode(parts)), changed

    emit(writer.start().data)
    total = 0
    for frame, changed in parallel_stream(code, range(len(sections))):
        emit(frame.data)
        total += changed
    base = None if old is None else slabs.combine(table, before)
    tail = Tail(base, slabs.combine(table, after), total)
    emit(writer.part(len(sections), pack(tail)).data)
    return tail
