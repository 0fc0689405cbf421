"""The layouts that other projects send BF16 patches in, built on this package's parts.

They get the same diff kernel, chunks, threads and digests as ours. Like our publisher, they bring a
copy up to date as they go and hash only the new weights. They patch in place and check the digest
afterwards, which is faster than ours but cannot be undone.
"""

from itertools import chain

import numpy as np
import zstandard

from diloco_sparse.kernels import patch_cpu as cpu
from diloco_sparse.kernels.device import kernel, parallel_map
from diloco_sparse.patches.tensors import Weights, combine_hashes, sections_of
from diloco_sparse.wire.primitives import concatenate, digest


@kernel
def to_gaps(positions, old, new, xor):
    """A gap past 16 bits is bridged by entries that change nothing."""
    room = len(positions) + len(old) // 0xFFFF + 1
    gaps, values = np.empty(room, np.uint16), np.empty(room, np.uint16)
    count = at = 0
    for position in positions:
        while True:
            gap = min(position - at, 0xFFFF)
            at += gap
            gaps[count], values[count] = gap, old[at] ^ new[at] if xor else new[at]
            count += 1
            if at == position:
                break
    return gaps[:count], values[:count]


@kernel
def from_gaps(gaps, values, target, xor):
    at = 0
    for entry in range(len(gaps)):
        at += gaps[entry]
        target[at] = target[at] ^ values[entry] if xor else values[entry]


class Layout:
    def __init__(self, streams, restore, compressed):
        self.streams, self.restore, self.compressed = streams, restore, compressed

    def publish(self, mirror, new):
        old, new = mirror, Weights.of(new)
        schema = new.schema()

        def section(chunks):
            hashes, parts = [], []
            for chunk in chunks:
                pair = [side[chunk.name].read(chunk).view(np.uint16) for side in (old, new)]
                parts.append(self.streams(*pair))
                hashes.append(digest(pair[1]))
                self.restore(pair[0], *parts[-1])
            streams = [concatenate(stream).data for stream in zip(*parts, strict=True)]
            if self.compressed:
                streams = [zstandard.compress(stream, 1) for stream in streams]
            return [[part.nbytes for part in pair] for pair in parts], streams, hashes

        done = parallel_map(section, sections_of(schema))
        return [entry[:2] for entry in done], combine(schema, [entry[2] for entry in done])

    def follow(self, tensors, patch):
        target = Weights.of(tensors)
        schema = target.schema()

        def section(work):
            chunks, (lengths, streams) = work
            if self.compressed:
                streams = map(zstandard.decompress, streams)
            streams, hashes = [np.frombuffer(stream, np.uint8) for stream in streams], []
            for chunk, sizes in zip(chunks, lengths, strict=True):
                data = target[chunk.name].read(chunk).view(np.uint16)
                self.restore(data, *(s[:n] for s, n in zip(streams, sizes, strict=True)))
                streams = [s[n:] for s, n in zip(streams, sizes, strict=True)]
                hashes.append(digest(data))
            return hashes

        hashes = parallel_map(section, list(zip(sections_of(schema), patch[0], strict=True)))
        assert combine(schema, hashes) == patch[1]

    def size(self, patch):
        """Without names, counts or framing, which ours includes."""
        return sum(len(stream) for _, streams in patch[0] for stream in streams)


def combine(schema, hashes):
    chunks = chain(*sections_of(schema))
    return combine_hashes(schema, dict(zip(chunks, chain(*hashes), strict=True)))


def gap_layout(xor):
    return Layout(
        lambda old, new: to_gaps(cpu.diff(old, new), old, new, xor),
        lambda data, gaps, values: from_gaps(
            gaps.view(np.uint16), values.view(np.uint16), data, xor
        ),
        compressed=True,
    )


PEERS = {
    "gaps + XOR, zstd-1": gap_layout(xor=True),
    "gaps + values, zstd-1": gap_layout(xor=False),
    "whole XOR, zstd-1": Layout(
        lambda old, new: [old ^ new],
        lambda data, xor: np.bitwise_xor(data, xor.view(np.uint16), out=data),
        compressed=True,
    ),
    "int32 index + value": Layout(
        lambda old, new: [positions := cpu.diff(old, new), new[positions]],
        lambda data, at, values: cpu.scatter(data, at.view(np.int32), values.view(np.uint16)),
        compressed=False,
    ),
}
