"""Reads, hashes and patches the chunks that are on a GPU.

A CUDA stream belongs to a thread, so all of this runs on the caller's thread and never in a pool.
The kernels are imported where they are used, since that loads Triton.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor

from diloco_sparse.kernels import device
from diloco_sparse.patches import narrow, section
from diloco_sparse.patches.schema import Chunk
from diloco_sparse.patches.section import UlpDeltas
from diloco_sparse.patches.tensor_bytes import TensorBytes, TorchBytes, Weights
from diloco_sparse.wire.primitives import Bytes

T = TypeVar("T")

_BATCH = 64
"""How many chunks one launch takes. It bounds the copies and tables on the GPU."""
_SHORT = 240
"""XXH3 has other algorithms for inputs of up to this many bytes."""


class HostReader:
    """Reads chunks on the host. Those of `chunks` that are on a GPU come in one transfer."""

    def __init__(self, weights: Weights, chunks: Iterable[Chunk] = ()) -> None:
        self._weights = weights
        on_gpu = {c: weight for c in chunks if is_on_gpu(weight := weights[c.name])}
        parts = {c: weight.part(c.start, c.stop) for c, weight in on_gpu.items()}
        fetched = device.fetch(list(parts.values()))
        self._fetched = {chunk: part.numpy() for chunk, part in zip(parts, fetched, strict=True)}

    def __call__(self, chunk: Chunk) -> Bytes:
        if chunk in self._fetched:
            return self._fetched[chunk]
        return self._weights[chunk.name].read(chunk.start, chunk.stop)


def is_on_gpu(weight: TensorBytes) -> TypeGuard[TorchBytes]:
    return isinstance(weight, TorchBytes) and device.has_gpu_kernels(weight.tensor)


def kernels_accept(weights: Weights, chunk: Chunk) -> bool:
    """Whether the GPU kernels can work on this chunk."""
    weight = weights[chunk.name]
    in_words = chunk.size % 2 == 0 and weight.layout.dtype not in narrow.FORMATS
    return is_on_gpu(weight) and chunk.size > _SHORT and in_words


def hash_chunks(
    weights: Weights, work: Iterable[tuple[Chunk, UlpDeltas | None]]
) -> Iterator[tuple[Chunk, bytes, bytes]]:
    """Yield each chunk with its hash before and after its deltas. It waits for the GPU once."""
    chunks: list[Chunk] = []

    def launch(where: torch.device, batch: list[tuple[Chunk, UlpDeltas | None]]) -> Tensor:
        from diloco_sparse.kernels import xxh3

        olds = {chunk: words_on(weights, chunk, where) for chunk, _ in batch}
        edits = [(chunk, deltas) for chunk, deltas in batch if deltas is not None]
        news = olds | _add_deltas(weights, edits, [olds[chunk].clone() for chunk, _ in edits])
        chunks.extend(olds)
        return torch.hstack(xxh3.accumulate([*olds.values(), *news.values()]).chunk(2))

    results = [launch(*batch) for batch in batches(work, lambda item: device_of(weights, item[0]))]
    for chunk, sums in zip(chunks, fetch_rows(results), strict=True):
        yield chunk, *merge_hashes(chunk, sums)


def merge_hashes(chunk: Chunk, sums: Sequence[int]) -> tuple[bytes, bytes]:
    """A chunk's old and new hashes, from the accumulators of both."""
    from diloco_sparse.kernels import xxh3

    return xxh3.merge(sums[:8], chunk.size), xxh3.merge(sums[8:], chunk.size)


def apply_deltas(weights: Weights, work: Iterable[tuple[Chunk, UlpDeltas]]) -> None:
    """Patch chunks in place, without waiting."""
    for where, batch in batches(work, lambda item: device_of(weights, item[0])):
        runs = _add_deltas(weights, batch, [words_on(weights, chunk, where) for chunk, _ in batch])
        for chunk, words in runs.items():
            weight = weights[chunk.name]
            assert is_on_gpu(weight)
            weight.put(chunk.start, words.view(torch.uint8))  # Torch skips this for a view.


def wait_for_writes(weights: Weights) -> None:
    """Wait for the writes, after which any stream may read them."""
    device.wait(weight.tensor.device for weight in weights.values() if is_on_gpu(weight))


def _add_deltas(
    weights: Weights, edits: Sequence[tuple[Chunk, UlpDeltas]], runs: list[Tensor]
) -> dict[Chunk, Tensor]:
    """Apply each chunk's deltas to its run of words in place, and return the runs by chunk."""
    from diloco_sparse.kernels import patch_gpu as gpu

    if edits:
        shifts = [section.shift(weights[chunk.name].layout.dtype) for chunk, _ in edits]
        bases, keys, ulps = zip(*(deltas for _, deltas in edits), strict=True)
        gpu.add_deltas(runs, shifts, bases, keys, ulps)
    return dict(zip((chunk for chunk, _ in edits), runs, strict=True))


def batches(
    items: Iterable[T], key: Callable[[T], torch.device]
) -> Iterator[tuple[torch.device, list[T]]]:
    """Group consecutive items on the same GPU into batches for one launch each."""
    for where, neighbours in itertools.groupby(items, key):
        while batch := list(itertools.islice(neighbours, _BATCH)):
            yield where, batch


def device_of(weights: Weights, chunk: Chunk) -> torch.device:
    weight = weights[chunk.name]
    assert is_on_gpu(weight)
    return weight.tensor.device


def words_on(weights: Weights, chunk: Chunk, where: torch.device) -> Tensor:
    """A chunk's words on this GPU: a view if they are contiguous there, and otherwise a copy."""
    weight, span = weights[chunk.name], chunk[1:]
    part = weight.part(*span) if is_on_gpu(weight) else torch.from_numpy(weight.read(*span))
    if not is_on_gpu(weight) or part.device != where:
        part = device.upload(part, where)
    return part.view(torch.int16)


def fetch_rows(results: list[Tensor]) -> list[list[int]]:
    """Fetch the rows of these matrices to the host, with one wait."""
    return [row for result in device.fetch(results) for row in result.tolist()]
