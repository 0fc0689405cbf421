"""Compares, hashes and patches the chunks that lie on a GPU, so that only changes cross the bus.

A CUDA stream belongs to a thread, so all of this runs on the caller's thread and never in a pool.
"""

import importlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from diloco_sparse.kernels import device
from diloco_sparse.patches.format import Edit, UlpDeltas, coder_for
from diloco_sparse.patches.tensors import Chunk, TorchBytes, Weights

T = TypeVar("T")
Devices = dict[Chunk, torch.device]
Buffers = dict[torch.device, Tensor]
Rows = dict[Chunk, list[int]]
Diff = tuple[tuple[bytes, bytes], int, Any]
"""A chunk's old and new hashes, its base exponent, and its changes for `unpack_entries`."""

_LAUNCH = 64
"""How many chunks one launch takes. It bounds the copies and tables on the GPU."""
_SHORT = 240
"""XXH3 has other algorithms for inputs of up to this many bytes."""
_MAX_TRANSFER = 2**27
"""How many bytes come to the host at once. A section's old and new bytes must fit."""
_SPARSE, _USUAL = 10, 128
"""Bytes for each changed word: the fewest at which coding pays, and the guess before a scan."""
_kernels = partial(importlib.import_module, "diloco_sparse.kernels.patch_gpu")
"""The kernels are imported when they are first used, since that loads Triton."""


def devices_for(weights: Weights, chunks: Iterable[Chunk]) -> Devices:
    """Those of the chunks that the kernels can work on, with their GPUs."""
    gpus = {n: w.gpu for n, w in weights.items() if w.gpu and coder_for(w.layout.dtype).bits == 16}
    in_words = (chunk for chunk in chunks if chunk.size > _SHORT and chunk.size % 2 == 0)
    return {chunk: gpus[chunk.name] for chunk in in_words if chunk.name in gpus}


def compare(
    old: Weights, new: Weights, sections: list[list[Chunk]]
) -> Iterator[tuple[range, dict[Chunk, Diff]]]:
    """Yield batches of sections, with the diffs of those chunks that a GPU finds sparse.

    The diffs and the other chunks of a batch take at most `_MAX_TRANSFER` to the host. That is an
    estimate until it is scanned, and a section that then does not fit is scanned again later.
    """
    compared = [*itertools.chain(*sections)] if old else []
    devices = devices_for(old, compared) | devices_for(new, compared)
    changes = {chunk: chunk.size // _USUAL for chunk in devices}

    def is_sparse(chunk: Chunk) -> bool:
        return chunk in changes and changes[chunk] <= chunk.size // _SPARSE

    def cost(chunk: Chunk) -> int:
        on_gpus = sum(side[chunk.name].gpu is not None for side in (old, new) if side)
        return 8 * changes[chunk] if is_sparse(chunk) else on_gpus * chunk.size

    def fitting(batch: range) -> tuple[range, list[Chunk]]:
        totals = itertools.accumulate(sum(map(cost, sections[index])) for index in batch)
        batch = batch[: len([*itertools.takewhile(lambda total: total <= _MAX_TRANSFER, totals)])]
        return batch, [chunk for index in batch for chunk in sections[index] if chunk in devices]

    batch = range(0)
    while batch.stop < len(sections):
        batch, chunks = fitting(range(batch.stop, len(sections)))
        rows, entries = _scan(old, new, {chunk: devices[chunk] for chunk in chunks})
        changes |= {chunk: count for chunk, (_, count, *_) in rows.items()}
        batch, chunks = fitting(batch)
        yield batch, _collect({c: devices[c] for c in chunks if is_sparse(c)}, rows, entries)


def _scan(old: Weights, new: Weights, devices: Devices) -> tuple[Rows, Buffers]:
    """Fetch each chunk's base, count and sums. As many changes as fit stay on each GPU."""
    capacity = min(_MAX_TRANSFER // 8, sum(chunk.size // _SPARSE for chunk in devices))
    entries = {d: torch.empty(capacity, dtype=torch.int64, device=d) for d in {*devices.values()}}
    cursors, results = {where: each.new_zeros(()) for where, each in entries.items()}, []
    for where, batch in _launches(devices.items(), devices.__getitem__):
        olds, news = ([_words(side, chunk, where) for chunk in batch] for side in (old, new))
        shifts = [coder_for(new[chunk.name].layout.dtype).shift for chunk in batch]
        limits = [chunk.size // _SPARSE for chunk in batch]
        found = _kernels().diff(olds, news, shifts, limits, entries[where], cursors[where])
        results.append(torch.column_stack([*found, _kernels().accumulate(olds, news)]))
    return _fetch_rows(devices, results), entries


def _collect(devices: Devices, rows: Rows, entries: Buffers) -> dict[Chunk, Diff]:
    """Fetch the changes of a scan's first sparse chunks, and free its buffers."""
    used = {d: sum(rows[chunk][1] for chunk in devices if devices[chunk] == d) for d in entries}
    fetched = device.fetch([entries.pop(where)[:count] for where, count in used.items()])
    left, diffs = {where: each.numpy() for where, each in zip(used, fetched, strict=True)}, {}
    for chunk, where in devices.items():
        base, count, *sums = rows[chunk]
        own, left[where] = left[where][:count], left[where][count:]
        diffs[chunk] = _kernels().merge(sums, chunk.size), base, own
    return diffs


def hash_chunks(
    weights: Weights, edits: Iterable[tuple[Chunk, Edit | None]]
) -> dict[Chunk, tuple[bytes, bytes]]:
    """Each chunk's hash before and after its deltas, if it has any. It waits for the GPU once."""
    chunks, results = list[Chunk](), []
    for where, batch in _launches(edits, lambda chunk: weights[chunk.name].gpu):
        olds = {chunk: _words(weights, chunk, where) for chunk in batch}
        news = olds | _add_deltas(batch, lambda chunk, olds=olds: olds[chunk].clone())
        chunks += batch
        results.append(_kernels().accumulate([*olds.values()], [*news.values()]))
    return {c: _kernels().merge(sums, c.size) for c, sums in _fetch_rows(chunks, results).items()}


def write(weights: Weights, edits: Iterable[tuple[Chunk, Edit]]) -> None:
    """Patch chunks in place, and wait for that."""
    for where, batch in _launches(edits, lambda chunk: weights[chunk.name].gpu):
        runs = _add_deltas(batch, partial(_words, weights, where=where))
        for chunk, edit in batch.items():
            if isinstance(edit, UlpDeltas):  # Torch skips the copy if the run is a view.
                cast(TorchBytes, weights[chunk.name]).put(chunk, runs[chunk])
            else:
                weights[chunk.name].write(chunk, edit)
    weights.wait()


def _add_deltas(edits: dict[Chunk, Any], words_of: Callable[..., Tensor]) -> dict[Chunk, Tensor]:
    """Add the deltas among these edits to their chunks' words in place, and return those."""
    runs = {chunk: words_of(chunk) for chunk, edit in edits.items() if isinstance(edit, UlpDeltas)}
    if runs:
        _kernels().add_deltas([*runs.values()], [edits[chunk] for chunk in runs])
    return runs


def _launches(
    items: Iterable[tuple[Chunk, T]], gpu_of: Callable[[Chunk], Any]
) -> Iterator[tuple[torch.device, dict[Chunk, T]]]:
    """Group consecutive chunks on the same GPU into batches for one launch each."""
    for where, neighbours in itertools.groupby(items, lambda item: gpu_of(item[0])):
        while batch := dict(itertools.islice(neighbours, _LAUNCH)):
            yield where, batch


def _words(weights: Weights, chunk: Chunk, where: torch.device) -> Tensor:
    """A chunk's words on this GPU: a view if they are contiguous there, and otherwise a copy."""
    words = cast(TorchBytes, weights[chunk.name]).part(chunk).view(torch.int16)
    return words if weights[chunk.name].gpu == where else device.upload(words, where)


def _fetch_rows(chunks: Iterable[Chunk], results: list[Tensor]) -> Rows:
    rows = (row for result in device.fetch(results) for row in result.tolist())
    return dict(zip(chunks, rows, strict=True))
