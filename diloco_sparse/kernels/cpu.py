"""The kernels, compiled by numba for FP32 tensors on the host. See `reference` for some of them.

They release the GIL, so callers run one table on each core, and keep it small enough for the cache.
Indices are cast to unsigned types in hot loops, which spares numba's test for negative ones.
"""

import threading
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import carray, types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic
from numpy import float32, float64, int32, uint32, uint64
from torch import Tensor

from diloco_sparse.kernels import table as tables
from diloco_sparse.kernels.device import Floats, Ints, kernel, parallel_ranges
from diloco_sparse.kernels.patch_cpu import differing, splat
from diloco_sparse.kernels.table import FOLDS, GROUP, Deltas, Sgd, Shaping, Table, Tensors, Terms
from diloco_sparse.rule import BLOCK, DAMPING, MAX_GAIN

_DITHER_STRIDES = (np.arange(GROUP) * tables.STRIDE << 24).astype(int32)
_ROWS, _COLUMNS = 4, 16
"""The part of a matrix product that is held in registers."""
_INFINITY, _NO_FLAGS = 0x7F800000, np.zeros(GROUP, np.uint8)
_threads = threading.local()


def take(table: Table, weights: Tensors, positions: Tensor, out: Tensor) -> None:
    for row in table.rows:
        own = slice(row.row, row.row + row.height)
        out.numpy()[own] = weights.tensors[row.tensor].data.numpy().ravel()[positions.numpy()[own]]


def sample(table: Table, anchor: Tensor, weights: Tensors, residual: Tensor | None) -> Tensor:
    return torch.from_numpy(_sample(table.records, *_arrays(anchor, weights, residual)))


def row_means(table: Table, tensors: Tensors, out: Tensor) -> None:
    _row_means(table.records, *_arrays(tensors, out))


def surplus(table: Table, anchor: Tensor, residual: Any, shaping: Shaping, out: Tensor) -> Tensor:
    arrays = *_arrays(anchor, shaping.weights, residual, out), _scratch("learned", table.size)
    factors = float32(shaping.scale), float32(shaping.keep)
    return torch.from_numpy(_surplus(table.records, arrays, _arrays(*shaping[1:3]), *factors))


def quantize(table: Table, values: Tensor, inverses: Tensor, shift: int) -> list[Tensor]:
    """Each chunk's count, keys and levels where `floor(value * inverse + dither)` is not zero."""
    scratch = _scratch("entries", 3 * table.size).view(int32)
    found = _quantize(table.records, values.numpy(), inverses.numpy(), shift, scratch)
    return list(map(torch.from_numpy, found))


def stage(table: Table, deltas: Deltas, _: torch.device) -> Deltas:
    """Make the deltas of a whole fragment ready for `add` and `step`."""
    (keys, offsets), rows = deltas.positions, table.records
    deltas.staged = keys if deltas.shift < 0 else np.empty_like(keys), offsets
    if deltas.shift >= 0:
        operands = keys, offsets, deltas.shift, deltas.staged[0]
        parallel_ranges(lambda chunks: to_positions(rows[chunks], *operands), offsets)
    return deltas


def add(table: Table, target: Tensor, terms: Terms) -> None:
    for deltas, weight in terms:
        parts = deltas.staged, tuple(deltas.values), deltas.scales
        _add(table.records, target.numpy(), *parts, float32(weight))


def step(table: Table, anchor: Tensor, terms: Terms, sgd: Sgd, *model: Any) -> Tensor:
    """Take the outer step on the terms' sum, `land` it on any model, and return its `checksum`."""
    total = torch.from_numpy(_scratch("zeros", table.size))
    try:
        add(table, total, terms)
        arrays = *_arrays(anchor, total, sgd.momenta, sgd.settings), float32(sgd.divisor)
        weights, snapshot = (e if len(e) else None for e in _arrays(*model, None, None)[:2])
        return torch.from_numpy(_step(table.records, arrays, weights, snapshot))
    except BaseException:
        total.zero_()  # Otherwise the kernel has cleared what it read.
        raise


def checksum(table: Table, anchor: Tensor) -> Tensor:
    """Each chunk's sum of a one-to-one hash of bits and position. Any order gives the same."""
    return torch.from_numpy(_checksums(table.records, anchor.numpy()))


def land(table: Table, anchor: Tensor, weights: Tensors, snapshot: Any, alpha: float) -> None:
    _land(table.records, float32(1 - alpha), *_arrays(anchor, weights, snapshot))


def _arrays(*operands: Tensor | Tensors | None) -> tuple[Any, ...]:
    """An operand that is None becomes an empty array."""
    tensors = (each.addresses() if isinstance(each, Tensors) else each for each in operands)
    return tuple(np.empty(0, float32) if each is None else each.numpy() for each in tensors)


def _scratch(purpose: str, size: int) -> Floats:
    """Memory that this thread uses again, as new pages are slow. It is zero at first."""
    if len(kept := getattr(_threads, purpose, ())) < size:
        setattr(_threads, purpose, kept := np.zeros(size, float32))
    return kept[:size]  # type: ignore[return-value]


@kernel
def _of(flat: Floats, row: Any) -> Floats:
    return flat[row.offset : row.offset + row.size]


@partial(kernel, locals={"start": types.voidptr})
def _part(addresses: Any, row: Any) -> Any:
    """A chunk's part of its tensor. It is empty if there is no tensor."""
    start = uint64(addresses[row.tensor, 0] + 4 * row.begin)
    return carray(start, row.size if addresses[row.tensor, 0] else 0, float32)


@kernel
def _start(anchor: Floats, dropped: int) -> Floats:
    """The anchor as a parameter holds it. Subnormals of FP16 are spaced as FP32 is around 0.75."""
    if not dropped:
        return anchor
    bits = anchor.view(int32)
    bits = bits + int32((1 << dropped - 1) - 1) + (bits >> int32(dropped) & int32(1))
    normal = (bits & int32(-1 << dropped)).astype(int32).view(float32)
    is_subnormal = np.abs(anchor) < 2.0**-14 * (dropped == 13)
    return np.where(is_subnormal, anchor + float32(0.75) - float32(0.75), normal)


@kernel
def _sample(rows: Any, anchors: Floats, addresses: Any, residuals: Floats) -> Any:
    sums = np.zeros((len(rows), tables.PRODUCTS + FOLDS))
    for row in rows:
        anchor, local, residual = _of(anchors, row), _part(addresses, row), _of(residuals, row)
        count, own = row.height * row.width, sums[row.number]
        aa = mm = am = rr = rm = 0.0
        picked = np.zeros((3, count), float32)  # A loop that only loads has many misses under way.
        for run in range(row.height):
            for column in range(row.width):
                i, at = uint64(run * row.down + column), uint64(run * row.width + column)
                picked[0, at], picked[1, at] = anchor[i], local[i]
                picked[2, at] = residual[i] if len(residual) else 0
        for nth, start in enumerate(_start(picked[0], addresses[row.tensor, 2])):
            a, r = float64(picked[0, nth]), float64(picked[2, nth])
            m = float64(start - picked[1, nth])
            aa, mm, am, rr, rm = aa + a * a, mm + m * m, am + a * m, rr + r * r, rm + r * m
            own[tables.PRODUCTS + nth % FOLDS] += m if nth < count & -FOLDS else 0
        own[0], own[1], own[2], own[3], own[4] = aa, mm, am, rr, rm
    return sums


@partial(kernel, fastmath={"reassoc"})
def _row_means(rows: Any, addresses: Any, out: Floats) -> None:
    for row in rows:
        values = _part(addresses, row)
        for r in range(row.height if len(values) else 0):
            total, line = float32(0), values[r * row.down :]
            for c in range(row.width):
                total += line[uint64(c)] if row.across == 1 else line[uint64(c * row.across)]
            out[row.row + r] = total / row.width


@kernel
def _surplus(rows: Any, arrays: Any, shaping: Any, scale: float32, keep: float32) -> Any:
    (anchors, addresses, residuals, outs, learned), (stretches, row_weights) = arrays, shaping
    if not len(residuals):
        residuals, keep = anchors, float32(0)
    peaks, work = np.zeros((len(rows), 2), int32), np.zeros((3, BLOCK, BLOCK), float32)
    for nth, row in enumerate(rows):
        stretch, decay = stretches[row.tensor]
        raw = float32(stretch == 0)
        for top in range(0, row.height, BLOCK):  # Each block lies in one piece.
            block = slice(top * row.width, min(top + BLOCK, row.height) * row.width)
            anchor, local = _of(anchors, row)[block], _part(addresses, row)[block]
            residual, out = _of(residuals, row)[block], _of(outs, row)[block]
            start, furthest, largest = _start(anchor, addresses[row.tensor, 2]), int32(0), int32(0)
            for i in range(len(out)):
                learned[i] = moved = (start[i] - local[i]) - decay * anchor[i]
                out[i] = value = (moved * raw + decay * anchor[i]) * scale + residual[i] * keep
                furthest, largest = _larger(furthest, moved), _larger(largest, value)
            if stretch:
                weights = row_weights[row.row + top :][: len(out) // row.width]
                _flatten(learned, out, row, stretch, weights * scale, work)
                largest = int32(0)
                for i in range(len(out)):
                    largest = _larger(largest, out[i])
            peaks[nth, 0], peaks[nth, 1] = max(peaks[nth, 0], furthest), max(peaks[nth, 1], largest)
    return np.minimum(peaks, int32(_INFINITY)).view(float32)


@kernel
def _larger(largest: int32, value: float32) -> int32:
    """As integers, the bits of magnitudes have their order, with NaN above infinity."""
    return max(largest, int32(float32(value).view(int32) & 0x7FFFFFFF))


@kernel
def _flatten(learned: Floats, out: Floats, row: Any, stretch: Any, factors: Any, work: Any) -> None:
    """Add a block's `rule.mixers` times the block to `out`, a square panel at a time."""
    height, panel, other, mixer = len(factors), work[0], work[1], work[2]
    mixer[:height] = 0
    for left in range(0, row.width, BLOCK):
        width = _fill(panel, learned, row, height, left, False)
        for c in range(width):
            for r in range(height):
                other[c, r] = panel[r, c]
        for top in range(0, height, _ROWS):  # The lower half of the Gram matrix is enough.
            for column in range(0, top + 1, _COLUMNS):
                _add_product(mixer, panel, other, top, column, width)
    _to_mixer(mixer, stretch, factors, panel, other)
    for left in range(0, row.width, BLOCK):
        width = _fill(panel, learned, row, height, left, False)
        _fill(other, out, row, height, left, False)
        _multiply(other, mixer, panel, height, width, height)
        _fill(other, out, row, height, left, True)


@kernel
def _multiply(c: Any, a: Any, b: Any, height: int, width: int, depth: int) -> None:
    for column in range(0, width, _COLUMNS):
        for top in range(0, height, _ROWS):
            _add_product(c, a, b, top, column, depth)


@kernel
def _fill(panel: Any, block: Floats, row: Any, height: int, left: int, back: bool) -> int:
    """Copy the columns from `left` on to a panel, or `back`, and return how many there are."""
    width, across = min(BLOCK, row.width - left), uint64(row.across)
    for r in range(height):
        start = uint64(r * row.down + left * row.across)
        for c in range(uint64(width)):
            if back:
                block[start + c * across] = panel[r, c]
            else:
                panel[r, c] = block[start + c * across]
    return int(width)


@partial(kernel, fastmath={"reassoc", "contract"})
def _to_mixer(matrix: Any, stretch: float32, factors: Floats, left: Any, right: Any) -> None:
    """Turn the lower half of a Gram matrix into `rule.mixers`. See `gpu._mixer` for the method."""
    size, trace, energy = len(factors), float32(0), float32(0)
    for r in range(size):
        trace += matrix[r, r]
    damping = float32(BLOCK / DAMPING / max(float(trace), 1e-35))
    for r in range(size):
        for c in range(r + 1):
            matrix[r, c] = matrix[c, r] = matrix[r, c] * damping + (r == c)
    for k in range(size):
        inverse, matrix[k, k] = float32(-1) / matrix[k, k], matrix[k, k] - 1
        for c in range(size):
            left[c, 0], right[0, c] = matrix[k, c] * inverse, matrix[k, c]
        matrix[k, k] += 1
        _multiply(matrix, left, right, size, size, 1)
    for r in range(size):
        matrix[r, r] -= 2
        energy -= matrix[r, r]
        for c in range(size):
            energy -= matrix[r, c] * matrix[r, c]
    flatness = max(float(energy) * DAMPING / BLOCK, MAX_GAIN**-2)
    gain = np.sqrt(max(float(stretch) ** 2 - 1, 0) / flatness)
    for r in range(size):
        for c in range(size):
            matrix[r, c] *= -float32(gain * factors[r])
        matrix[r, r] += factors[r] / np.sqrt(stretch)


@kernel
def _phases(row: Any, shift: int) -> Ints:
    """The dither of each group's first weight in 2^-32: MurmurHash3's finaliser, plus `shift`."""
    phases = np.empty((row.lead + row.size + GROUP - 1) // GROUP, int32)
    for group in range(len(phases)):
        x = uint32(row.seed + group)
        x = uint32((x ^ x >> 16) * 0x85EBCA6B)
        x = uint32((x ^ x >> 13) * 0xC2B2AE35)
        phases[group] = (x ^ x >> 16) + shift
    return phases


@kernel
def _quantize(rows: Any, values: Floats, inverses: Floats, shift: int, scratch: Ints) -> Any:
    """Find the senders by position, and then counting-sort them by the top byte of their dither."""
    counts, end, third = np.zeros(len(rows), int32), 0, len(scratch) // 3
    found, keys, levels = scratch[:third], scratch[third:], scratch[2 * third :]
    for nth, row in enumerate(rows):
        inverse = inverses[row.number]
        if not inverse:
            continue
        chunk, phases = _of(values, row), _phases(row, shift)
        count, cursors = _senders(chunk, row.lead, phases, inverse, found), np.zeros(GROUP, uint32)
        for entry in range(count):
            place = uint32(found[entry] + row.lead)
            cursors[np.uint8((phases[place // GROUP] >> 24) + place * tables.STRIDE)] += 1
        for band in range(GROUP):
            cursors[band], end = end, end + cursors[band]
        for entry in range(count):
            group, lane = divmod(uint32(found[entry] + row.lead), uint32(GROUP))
            fraction = uint32(phases[group] + _DITHER_STRIDES[lane])
            level = np.floor(chunk[uint32(found[entry])] * inverse + _dither(fraction))
            at = cursors[fraction >> 24]
            keys[at] = int32(fraction >> 24) * len(phases) + group
            levels[at] = min(max(level, -tables.MAX_LEVEL), tables.MAX_LEVEL)
            cursors[fraction >> 24] = at + 1
        counts[nth] = count
    return counts, keys[:end].copy(), levels[:end].copy()


@kernel
def _senders(chunk: Floats, lead: int, phases: Ints, inverse: float32, found: Ints) -> int:
    """A branch-free loop, which vectorises, flags a group's levels. They are read 64 at a time."""
    flags, count = np.zeros(GROUP, np.uint8), 0
    for group in range(len(phases)):
        start, phase = group * GROUP - lead, phases[group]
        first, last = max(-start, 0), min(len(chunk) - start, GROUP)
        if last - first < GROUP:
            flags[:] = 0
        for k in range(last - first):
            lane = uint64(first + k)
            steps = chunk[uint64(start + first + k)] * inverse
            steps += _dither(phase + _DITHER_STRIDES[lane])
            flags[lane] = not (steps >= 0) & (steps < 1)
        for block in range(GROUP // 64):
            mask = differing(flags, _NO_FLAGS, 64 * block)
            while mask:
                found[uint64(count)] = start + 64 * block + trailing_zeros(mask)
                count, mask = count + 1, mask & mask - 1
    return count


@kernel
def _dither(fraction: Any) -> float32:
    return float32(int32(uint32(fraction) >> 8)) * float32(2.0**-24)


@kernel
def to_positions(rows: Any, keys: Ints, offsets: Any, shift: int, positions: Ints) -> None:
    """Write the position that each key stands for. A damaged key's may lie outside its chunk."""
    for row in rows:
        entries = slice(offsets[row.number], offsets[row.number + 1])
        own, out, band, first = keys[entries], positions[entries], 0, 0
        phases = _phases(row, shift) if len(own) else own
        for entry in range(len(own)):
            while own[entry] - first >= len(phases):  # Keys rise, which spares a division.
                band, first = band + 1, first + len(phases)
            group = uint64(own[entry] - first)
            lane = (band - (phases[group] >> 24)) * tables.INVERSE_STRIDE & GROUP - 1
            out[entry] = int32(group) * GROUP + lane - row.lead


@kernel
def pack(positions: Ints, levels: Ints, bits: int, words: Ints) -> bool:
    """Put each level in the low bits of its position, and return whether all fit."""
    fits = True
    for i in range(len(levels)):
        words[i] = positions[i] << bits | levels[i] & (1 << bits) - 1
        fits &= abs(levels[i]) < 1 << bits - 1
        fits &= -GROUP < positions[i] < (1 << 32 - bits) - GROUP
    return fits


@kernel
def _add(rows: Any, targets: Floats, places: Any, parts: Any, scales: Floats, weight: Any) -> None:
    for row in rows:
        target, scale, n = _of(targets, row), scales[row.number], row.number
        positions = places[0][places[1][n] : places[1][n + 1]]
        values = parts[0][parts[1][n] : parts[1][n + 1]]
        if not len(positions):
            for i in range(min(len(values), len(target))):
                target[i] += float32(values[i]) * scale * weight
        for i in range(min(len(positions), len(values))):
            if 0 <= positions[i] < len(target):
                target[uint32(positions[i])] += float32(values[i]) * scale * weight


@kernel
def _step(rows: Any, arrays: Any, weights: Any, snapshots: Any) -> Ints:
    """numba compiles one version for each choice of None, with no test of that in the loop."""
    (anchors, totals, addresses, settings, divisor), sums = arrays, np.empty(len(rows), int32)
    for nth, row in enumerate(rows):
        anchor, total, buffer = _of(anchors, row), _of(totals, row), _part(addresses, row)
        (lr, momentum, nesterov), has_buffer, summed = settings[row.tensor], len(buffer), int32(0)
        live = anchor if weights is None else _part(weights, row)
        snapshot = anchor if snapshots is None else _of(snapshots, row)
        for i in range(len(anchor)):
            direction, total[i] = total[i] / divisor, 0
            if has_buffer:
                buffer[i] = velocity = buffer[i] * momentum + direction
                direction = direction + velocity * momentum if nesterov else velocity
            anchor[i] = new = anchor[i] - direction * lr
            summed = _add_to_checksum(summed, new, i)
            if weights is not None:
                live[i] = new if snapshots is None else new + (live[i] - snapshot[i])
        sums[nth] = summed
    return sums


@kernel
def _add_to_checksum(total: int32, weight: float32, position: int) -> int32:
    x = int32(float32(weight).view(int32) + position * tables.MIXERS[0])
    x = int32(int32(x ^ uint32(x) >> 16) * tables.MIXERS[1])
    x = int32(int32(x ^ uint32(x) >> 15) * tables.MIXERS[0])
    return int32(total + (x ^ uint32(x) >> 16))


@kernel
def _checksums(rows: Any, anchors: Floats) -> Ints:
    sums = np.empty(len(rows), int32)
    for nth, row in enumerate(rows):
        anchor, summed = _of(anchors, row), int32(0)
        for i in range(len(anchor)):
            summed = _add_to_checksum(summed, anchor[i], row.first + i)
        sums[nth] = summed
    return sums


@kernel
def _land(rows: Any, share: float32, anchors: Floats, addresses: Any, snapshots: Floats) -> None:
    for row in rows:
        anchor, live, snapshot = _of(anchors, row), _part(addresses, row), _of(snapshots, row)
        for i in range(len(live)):
            target = anchor[i] + (live[i] - snapshot[i]) if len(snapshot) else anchor[i]
            live[i] = target if share == 1 else live[i] - (live[i] - target) * share


@intrinsic
def _add_product(_typing: Any, c: Any, a: Any, b: Any, _top: Any, _left: Any, _depth: Any) -> Any:
    """`c += a[:, :depth] @ b[:depth]` for square panels, in the tile of `c` at (top, left).

    numba has no matrix product of its own, and BLAS would be called for every tensor from Python.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector, (*_, top, left, depth) = ir.VectorType(ir.FloatType(), _COLUMNS), args
        name, kind = f"llvm.fmuladd.v{_COLUMNS}f32", ir.FunctionType(vector, 3 * [vector])
        multiply_add = cgutils.get_or_insert_function(builder.module, kind, name)

        def at(panel: int, row: Any, column: Any, element: Any = vector) -> Any:
            data = context.make_array(signature.args[panel])(context, builder, args[panel]).data
            offset = builder.add(builder.mul(row, row.type(BLOCK)), column)
            return builder.bitcast(builder.gep(data, [offset]), element.as_pointer())

        rows = [builder.add(top, top.type(r)) for r in range(_ROWS)]
        tile = [builder.load(at(0, row, left), typ=vector, align=4) for row in rows]
        sums = [cgutils.alloca_once_value(builder, line) for line in tile]
        with cgutils.for_range(builder, depth) as loop:
            line = builder.load(at(2, loop.index, left), typ=vector, align=4)
            for row, total in zip(rows, sums, strict=True):
                factor = builder.load(at(1, row, loop.index, vector.element), typ=vector.element)
                operands = splat(builder, factor, vector), line, builder.load(total)
                builder.store(builder.call(multiply_add, operands), total)
        for row, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), at(0, row, left), align=4)
        return context.get_dummy_value()

    return types.none(c, a, b, *3 * [types.int64]), emit
