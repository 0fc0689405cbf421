"""A patch and its base -> the result."""

import threading
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from torch import Tensor

from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.kernels import parallel_map, words
from diloco_sparse.patches import section, slabs
from diloco_sparse.patches.container import Patch
from diloco_sparse.patches.section import Change
from diloco_sparse.patches.slabs import Chunk, Hashes, Slabs
from diloco_sparse.wire.buffers import Bytes, digest
from diloco_sparse.wire.keys import KeySource, load_key

_KEPT_BYTES = 2**25
"""How much `apply_patch` holds between its passes. It decodes the rest a second time."""

Edit = tuple[Chunk, Change | Bytes]
"""Some new words of a chunk, or all of its new bytes."""


def apply_patch(tensors: Mapping[str, Tensor], patch: bytes, *, key: KeySource = None) -> None:
    """Turn the patch's base into its result, in place.

    Nothing is written until both digests have been verified, so an error leaves the tensors as
    they were: `MismatchError` if they are not the base, `FormatError` if the patch is damaged.
    `key` is the followers' or the islands'; with one, a patch that is not sealed is refused.
    """
    opened = Patch(patch, None if key is None else load_key(key))
    Plan(opened, slabs.of_tensors(tensors), budget=_KEPT_BYTES).write()


class Plan:
    """A patch that has been decoded and verified against its target, which is still untouched."""

    def __init__(self, patch: Patch, target: Slabs, budget: float) -> None:
        self._patch, self._target = patch, target
        self._kept: dict[int, list[Edit]] = {}
        self._ties = slabs.ties(target)
        lock = threading.Lock()

        def keep(index: int, edits: list[Edit]) -> None:
            nonlocal budget
            edits = [edit for edit in edits if edit[0].name not in self._ties]
            size = sum(6 * len(e.values) if isinstance(e, Change) else len(e) for _, e in edits)
            with lock:
                if size <= budget:
                    self._kept[index], budget = edits, budget - size

        slabs.require_tied(target, rebuild(patch, target, None, keep))

    def _edits(self, index: int) -> list[Edit]:
        """Those of one section. Unless they were kept, they must be read before it is written."""
        edits = self._kept.get(index)
        if edits is None:
            decoded = _decode(self._patch, index, self._target, skip=self._ties)
            edits = [(chunk, edit) for chunk, _, edit in decoded if edit is not None]
        return edits

    def all_edits(self) -> Iterator[Edit]:
        return (edit for index in range(len(self._patch.sections)) for edit in self._edits(index))

    def write(self) -> None:
        def write(index: int) -> None:
            for chunk, edit in self._edits(index):
                if isinstance(edit, Change):
                    self._target[chunk.name].scatter(chunk, *edit)
                else:
                    self._target[chunk.name].write(chunk.start, edit)

        parallel_map(write, range(len(self._patch.sections)))


def rebuild(
    patch: Patch,
    base: Slabs | None,
    output: Slabs | None,
    keep: Callable[[int, list[Edit]], None] = lambda *_: None,
) -> Hashes:
    """Compute the result chunk by chunk, verify it, and return the hashes of its chunks.

    The chunks go to `output`, which may be `base` itself, and is rubbish after an error.
    """
    if patch.base is not None or base is not None:
        slabs.require_same(slabs.table_of(base or {}), patch.table, "these weights", "the patch")

    before, after = Hashes(), Hashes()

    def work(index: int) -> None:
        edits = []
        scratch = np.empty(slabs.CHUNK, np.uint8)
        for chunk, old, edit in _decode(patch, index, base):
            before[chunk] = b"" if old is None else digest(old)
            new = old if edit is None else edit
            if isinstance(new, Change):
                assert old is not None
                change, new = new, scratch[: len(old)]
                new[:] = old
                words.scatter(words.of(new), *change)
            assert new is not None
            after[chunk] = before[chunk] if edit is None else digest(new)
            if edit is not None:
                edits.append((chunk, edit))
            if output is not None and (edit is not None or output is not base):
                output[chunk.name].write(chunk.start, new)
        keep(index, edits)

    try:
        parallel_map(work, range(len(patch.sections)))
    except FormatError:
        # Against other weights, sound changes may not fit either.
        if base is not None and base is not output:
            _require_base(patch, slabs.digest_of(base))
        raise
    _require_base(patch, slabs.combine(patch.table, before))
    if slabs.combine(patch.table, after) != patch.result:
        raise FormatError("the patch does not give the result that it names")
    return after


def _decode(
    patch: Patch, index: int, base: Slabs | None, skip: Mapping[str, str] | None = None
) -> Iterator[tuple[Chunk, Bytes | None, Change | Bytes | None]]:
    """Each chunk of a section with its old bytes, unless this is a snapshot, and its edit."""
    chunks = patch.sections[index]
    for chunk, coded in zip(chunks, section.decode(patch.body(index), chunks), strict=True):
        if skip and chunk.name in skip:
            continue
        old = base[chunk.name].read(*chunk[1:]) if base and patch.base is not None else None
        if coded.row is True:
            yield chunk, old, coded.plain
        elif old is None:
            raise FormatError(f"the snapshot lacks a part of {chunk.name!r}")
        elif coded.row is False:
            yield chunk, old, None
        else:
            yield chunk, old, section.resolve(coded, old, patch.table[chunk.name].dtype)


def _require_base(patch: Patch, found: bytes) -> None:
    if patch.base is None or found == patch.base:
        return
    if found == patch.result:
        raise MismatchError("wrong base: the patch has already been applied to these weights")
    raise MismatchError(f"wrong base: the patch is for {patch.base.hex()}, not {found.hex()}")
