"""The kernels of `cpu` in Triton, for FP32 and BF16 tensors. Only `quantize` waits.

Each is one launch for a whole table. The grid has a row of programs for each chunk, as long as the
largest needs. Those beyond their chunk's end touch no weight.
"""

from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from diloco_sparse import rule
from diloco_sparse.kernels import cpu, device, reference
from diloco_sparse.kernels import table as tables
from diloco_sparse.kernels.table import Deltas, Row, Sgd, Shaping, Table, Tensors, Terms

Value: TypeAlias = tl.tensor
"""In a kernel: a number, a pointer, a block of either, or a tuple of those."""

_FIELDS = tl.constexpr(len(Row._fields))
_NUMBER, _TENSOR, _BEGIN, _OFFSET, _SIZE, _LEAD = map(tl.constexpr, range(6))
_SEED, _ROW, _HEIGHT, _WIDTH, _DOWN, _ACROSS, _FIRST = map(tl.constexpr, range(6, 13))
_RUN, _GROUPS, _BLOCK = map(tl.constexpr, (2048, 32, rule.BLOCK))
"""What one program takes: a run of weights, some groups of the dither, or a block of rows."""
_LEVEL_BITS = tl.constexpr(9)
"""A level of so many bits crosses the bus in one word with its position."""
_PINNED_INTS: dict[str, Any] = {"dtype": torch.int32, "device": "cpu", "pin_memory": True}
_GROUP, _INVERSE_STRIDE = map(tl.constexpr, (tables.GROUP, tables.INVERSE_STRIDE))
_MAX_LEVEL, _PRODUCTS, _FOLDS = map(tl.constexpr, (tables.MAX_LEVEL, tables.PRODUCTS, tables.FOLDS))
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, tables.MIXERS)
_DAMPING, _MAX_GAIN = map(tl.constexpr, (rule.BLOCK / rule.DAMPING, rule.MAX_GAIN))


def read(table: Table, weights: Tensors, out: Tensor) -> None:
    _launch(_read, table, _runs(table), weights.addresses(), out)


def take(table: Table, weights: Tensors, positions: Tensor, out: Tensor) -> None:
    _launch(_take, table, _blocks(table), weights.addresses(), positions, out)


def sample(table: Table, anchor: Tensor, weights: Tensors, residual: Tensor | None) -> Tensor:
    sums = anchor.new_empty((len(table.rows), tables.PRODUCTS + tables.FOLDS), dtype=torch.float64)
    _launch(_sample, table, 1, anchor, weights.addresses(), residual, sums)
    return sums


def row_means(table: Table, tensors: Tensors, out: Tensor) -> None:
    _launch(_row_means, table, _blocks(table), tensors.addresses(), out)


def surplus(table: Table, anchor: Tensor, residual: Any, shaping: Shaping, out: Tensor) -> Tensor:
    peaks = anchor.new_zeros((len(table.rows), 2), dtype=torch.int32)
    state, factors = (anchor, residual, out, peaks), (float(shaping.scale), float(shaping.keep))
    addresses = shaping.weights.addresses()
    _launch(_surplus, table, _blocks(table), addresses, state, shaping[1:3], factors)
    return peaks.view(torch.float32)


def quantize(table: Table, values: Tensor, inverses: Tensor, shift: int) -> list[Tensor]:
    """Count the entries in each band of each program, sum the counts, and write. Nothing sorts."""
    programs = -(-(table.records["lead"] + table.records["size"]) // (_GROUPS * _GROUP).value)
    firsts = device.put(np.cumsum([0, *programs]) * tables.GROUP, values.device)
    cells = values.new_zeros(1 + programs.sum() * tables.GROUP, dtype=torch.int32)
    operands = table, int(programs.max()), values, shift | 2**32, (inverses, firsts, cells)
    _launch(_quantize, *operands, None)
    (ends,) = device.fetch([cells.cumsum_(0)[firsts]])
    keys, levels = cells.new_empty((2, int(ends[-1]) + 1))  # An empty tensor has no address.
    _launch(_quantize, *operands, (keys, levels))
    return [ends.diff(), keys[:-1], levels[:-1]]


def stage(_: Table, deltas: Deltas, where: torch.device) -> Deltas:
    """Upload deltas ahead of `add` and `step`, which then need no memory for them."""
    (positions, places), (values, offsets) = deltas.positions, deltas.values
    is_levels = values.dtype == np.int32 and np.array_equal(places, offsets)
    words = torch.empty(len(values) * is_levels + 1, **_PINNED_INTS)

    def pack(chunks: slice) -> bool:
        part = slice(offsets[chunks.start], offsets[chunks.stop])
        return cpu.pack(positions[part], values[part], _LEVEL_BITS.value, words.numpy()[part])

    if is_levels and all(device.parallel_ranges(pack, offsets)):
        entries = [device.upload(words, where)]
    else:
        arrays = np.resize(positions, len(positions) or 1), np.resize(values, len(values) or 1)
        entries = [device.put(arrays[0], where), device.put(arrays[1].astype(np.float32), where)]
    bounds = device.put(np.stack([places, offsets], 1), where)
    deltas.staged = bounds, device.put(deltas.scales, where), *entries
    return deltas


def add(table: Table, target: Tensor, terms: Terms) -> None:
    for deltas, weight in terms:
        shift = deltas.shift | 2**32 if deltas.shift >= 0 else None
        programs = _programs(deltas.values.sizes[table.records["number"]], _RUN.value)
        _launch(_add, table, programs, target, deltas.staged, shift, float(weight))


def step(table: Table, anchor: Tensor, terms: Terms, sgd: Sgd, *model: Any) -> Tensor:
    add(table, total := torch.zeros_like(anchor), terms)
    momenta = device.upload(sgd.momenta.addresses(), anchor.device)  # All may be absent.
    _launch(_step, table, _runs(table), anchor, total, momenta, (sgd.settings, float(sgd.divisor)))
    if model:
        land(table, anchor, model[0], model[1], 0.0)
    return checksum(table, anchor)


def checksum(table: Table, anchor: Tensor) -> Tensor:
    sums = anchor.new_zeros(len(table.rows), dtype=torch.int64)
    _launch(_checksum, table, _runs(table), anchor, sums)
    return sums.int()


def land(table: Table, anchor: Tensor, weights: Tensors, snapshot: Any, alpha: float) -> None:
    _launch(_land, table, _runs(table), weights.addresses(), anchor, snapshot, 1.0 - alpha)


def try_out(where: torch.device) -> None:
    """Raise unless a round's kernels compile for a GPU, and the hardest computes what it should."""
    table, results = Table([Row(0, 0, 0, 0, 7000, height=70, width=100, down=100)]), []
    host = torch.arange(21000, dtype=torch.float32, device="cpu").square().sin().view(3, -1)
    for run, (anchor, local, out) in (reference.surplus, host.clone()), (surplus, host.to(where)):
        shaping = Shaping(Tensors([local]), anchor.new_tensor([[1.4, 0.1]]), anchor.abs(), 1.0, 1.0)
        run(table, anchor, out, shaping, out)
        results.append(out.cpu())
    torch.testing.assert_close(*results, rtol=0.02, atol=0.02)
    step(table, anchor, [], Sgd(out, Tensors([None]), 1.0), shaping.weights, out)


def _launch(kernel: Any, table: Table, programs: int, first: Tensor, *others: object) -> None:
    if table.rows:
        with torch.cuda.device_of(first):
            launch = kernel[len(table.rows), programs]
            launch(table.on(first.device), first, *others, num_warps=8, enable_fp_fusion=False)


def _programs(sizes: Any, each: int) -> int:
    return -(-int(sizes.max(initial=1)) // each)


def _runs(table: Table) -> int:
    return _programs(table.records["size"], _RUN.value)


def _blocks(table: Table) -> int:
    return _programs(table.records["height"], rule.BLOCK)


@triton.jit
def _field(table: Value, field: tl.constexpr) -> Value:
    return tl.load(table + tl.program_id(0) * _FIELDS + field)


@triton.jit
def _run(table: Value) -> Value:
    """This program's weights: where they lie in the chunk and the state, and which exist."""
    i = tl.program_id(1) * _RUN + tl.arange(0, _RUN)
    return i, _field(table, _OFFSET) + i, i < _field(table, _SIZE)


@triton.jit
def _panel(table: Value, rows: Value, left: Value) -> Value:
    """Where a square panel of the chunk's matrix lies in the chunk, and which elements exist."""
    rows, columns = rows[:, None], left + tl.arange(0, _BLOCK)[None, :]
    inside = (rows < _field(table, _HEIGHT)) & (columns < _field(table, _WIDTH))
    i = rows * _field(table, _DOWN) + columns * _field(table, _ACROSS)
    # This only lays a warp along the rows. Without a known alignment, no access is vectorised.
    return tl.max_contiguous(i, [1, _BLOCK]), inside


@triton.jit
def _weights(table: Value, addresses: Value, i: Value, inside: Value) -> Value:
    """Load from the chunk's part of its tensor, as FP32."""
    entry, i = addresses + 3 * _field(table, _TENSOR), i + _field(table, _BEGIN)
    if tl.load(entry + 1) != 0:
        bits = tl.load(tl.load(entry).to(tl.pointer_type(tl.int16)) + i, inside, 0)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        values = tl.load(tl.load(entry).to(tl.pointer_type(tl.float32)) + i, inside, 0.0)
    return values


@triton.jit
def _to_bf16(values: Value) -> Value:
    """Round to nearest, ties to even, on the bits: a compiler may drop a cast there and back."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)


@triton.jit
def _moved(table: Value, addresses: Value, anchor: Value, i: Value, inside: Value) -> Value:
    """The anchor and the movement. Both are zero outside the chunk."""
    old = tl.load(anchor + _field(table, _OFFSET) + i, inside, 0.0)
    start, dropped = old, tl.load(addresses + 3 * _field(table, _TENSOR) + 2)
    if dropped == 16:
        start = (_to_bf16(old) << 16).to(tl.float32, bitcast=True)
    if dropped == 13:
        start = old.to(tl.float16).to(tl.float32)
    return old, start - _weights(table, addresses, i, inside)


@triton.jit
def _read(table: Value, addresses: Value, out: Value) -> None:
    i, at, inside = _run(table)
    tl.store(out + at, _weights(table, addresses, i, inside), inside)


@triton.jit
def _take(table: Value, addresses: Value, positions: Value, out: Value) -> None:
    nth = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    at, inside = _field(table, _ROW) + nth, nth < _field(table, _HEIGHT)
    tl.store(out + at, _weights(table, addresses, tl.load(positions + at, inside), inside), inside)


@triton.jit
def _sample(table: Value, anchor: Value, addresses: Value, residual: Value, sums: Value) -> None:
    width, count = _field(table, _WIDTH), _field(table, _HEIGHT) * _field(table, _WIDTH)
    lanes, places, done = tl.arange(0, _FOLDS), tl.arange(0, _RUN // _FOLDS), 0 * count
    products, folds = tl.zeros([_FOLDS], tl.float64), tl.zeros([_FOLDS], tl.float64)
    while done < count:
        nth = done + places[:, None] * _FOLDS + lanes[None, :]
        i = nth // width * _field(table, _DOWN) + nth % width
        a, m = _moved(table, addresses, anchor, i, nth < count)
        r = 0 * a
        if residual is not None:
            r = tl.load(residual + _field(table, _OFFSET) + i, nth < count, 0.0)
        a, m, r = a.to(tl.float64), m.to(tl.float64), r.to(tl.float64)
        terms = a * a, m * m, a * m, r * r, r * m
        for k in tl.static_range(_PRODUCTS):
            products += tl.where(lanes == k, tl.sum(terms[k]), 0.0)
        folds += tl.sum(tl.where(nth < count - count % _FOLDS, m, 0.0), 0)
        done += _RUN
    sums += tl.program_id(0) * (_PRODUCTS + _FOLDS)
    tl.store(sums + lanes, products, lanes < _PRODUCTS)
    tl.store(sums + _PRODUCTS + lanes, folds)


@triton.jit
def _row_means(table: Value, addresses: Value, out: Value) -> None:
    top, height, width = tl.program_id(1) * _BLOCK, _field(table, _HEIGHT), _field(table, _WIDTH)
    if (top >= height) | (tl.load(addresses + 3 * _field(table, _TENSOR)) == 0):
        return
    rows, sums, left = top + tl.arange(0, _BLOCK), tl.zeros([_BLOCK, _BLOCK], tl.float32), 0 * width
    while left < width:
        i, inside = _panel(table, rows, left)
        sums += _weights(table, addresses, i, inside)
        left += _BLOCK
    tl.store(out + _field(table, _ROW) + rows, tl.sum(sums, 1) / width, rows < height)


@triton.jit
def _mixer(gram: Value, rows: Value, stretch: Value) -> Value:
    """`rule.mixers` without the rows' weights.

    Sweeping out each pivot in turn leaves `2 - flat`. It needs no pivoting, as the damped matrix is
    well conditioned. And `flat @ gram` is `(1 - flat) / _DAMPING`, which spares a product.
    """
    lanes = tl.arange(0, _BLOCK)
    identity = (lanes[:, None] == lanes[None, :]).to(tl.float32)
    matrix = identity + gram / tl.maximum(tl.sum(gram * identity), 1e-37) * _DAMPING
    while rows > 0:
        rows -= 1
        line, unit = tl.sum(tl.where(lanes[:, None] == rows, matrix, 0.0), 0), lanes == rows
        pivot = line - unit.to(tl.float32)
        matrix -= pivot[:, None] * (pivot / tl.sum(tl.where(unit, line, 0.0)))[None, :]
    flat = 2 * identity - matrix
    energy = tl.maximum(tl.sum(flat * (identity - flat)) / _DAMPING, _MAX_GAIN**-2)
    return identity / tl.sqrt(stretch) + flat * tl.sqrt((stretch * stretch - 1) / energy)


@triton.jit
def _magnitude(values: Value) -> Value:
    """As integers, the bits of floats have their order. NaN becomes infinity."""
    return tl.minimum(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0x7F800000)


@triton.jit
def _surplus(table: Value, addresses: Value, state: Value, shaping: Value, factors: Value) -> None:
    top, height, width = tl.program_id(1) * _BLOCK, _field(table, _HEIGHT), _field(table, _WIDTH)
    if top >= height:
        return
    rows, own = top + tl.arange(0, _BLOCK), shaping[0] + 2 * _field(table, _TENSOR)
    stretch, decay, mixer = tl.load(own), tl.load(own + 1), tl.zeros([_BLOCK, _BLOCK], tl.float32)
    if stretch > 0:
        left = 0 * width
        while left < width:
            i, inside = _panel(table, rows, left)
            old, moved = _moved(table, addresses, state[0], i, inside)
            mixer += tl.dot(moved - decay * old, tl.trans(moved - decay * old))
            left += _BLOCK
        weights = tl.load(shaping[1] + _field(table, _ROW) + rows, rows < height, 0.0)
        mixer = _mixer(mixer, tl.minimum(height - top, _BLOCK), stretch) * weights[:, None]
    left, furthest, largest = 0 * width, 0 * _magnitude(mixer), 0 * _magnitude(mixer)
    while left < width:
        i, inside = _panel(table, rows, left)
        old, learned = _moved(table, addresses, state[0], i, inside)
        learned -= decay * old
        furthest = tl.maximum(furthest, _magnitude(learned))
        if stretch > 0:
            learned = tl.dot(mixer, learned)
        at, values = _field(table, _OFFSET) + i, (learned + decay * old) * factors[0]
        if state[1] is not None:
            values += tl.load(state[1] + at, inside, 0.0) * factors[1]
        largest = tl.maximum(largest, _magnitude(values))
        tl.store(state[2] + at, values, inside)
        left += _BLOCK
    tl.atomic_max(state[3] + 2 * tl.program_id(0), tl.max(furthest), sem="relaxed")
    tl.atomic_max(state[3] + 2 * tl.program_id(0) + 1, tl.max(largest), sem="relaxed")


@triton.jit
def _dither(table: Value, groups: Value, bands: Value, shift: Value) -> Value:
    """Each group's weight in each band: its position in the chunk, and its dither."""
    x = _field(table, _SEED) + groups & 0xFFFFFFFF
    x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    phases = (((x ^ x >> 16) + shift & 0xFFFFFFFF) >> 8).to(tl.int32)
    i = groups * _GROUP + ((bands - (phases >> 16)) * _INVERSE_STRIDE & _GROUP - 1)
    return i - _field(table, _LEAD), (bands << 16 | phases & 0xFFFF).to(tl.float32) * 2.0**-24


@triton.jit(do_not_specialize=["shift"])
def _quantize(table: Value, values: Value, shift: Value, arrays: Value, entries: Value) -> None:
    """A tile has a row for each group, and a column for each band: the top byte of the dither."""
    inverses, firsts, cells = arrays
    size, bands = _field(table, _SIZE), tl.arange(0, _GROUP)
    count = tl.cdiv(_field(table, _LEAD) + size, _GROUP)
    if tl.program_id(1) * _GROUPS >= count:
        return
    groups = tl.program_id(1) * _GROUPS + tl.arange(0, _GROUPS)[:, None]
    i, dither = _dither(table, groups, bands[None, :], shift)
    steps = tl.load(values + _field(table, _OFFSET) + i, (i >= 0) & (i < size), 0.0)
    steps = steps * tl.load(inverses + _field(table, _NUMBER)) + dither
    steps = tl.minimum(tl.maximum(steps, -_MAX_LEVEL), _MAX_LEVEL)
    levels = steps.to(tl.int32)  # tl.floor would flush a negative subnormal to zero.
    levels -= (levels.to(tl.float32) > steps).to(tl.int32)
    chosen = (levels != 0).to(tl.int32)
    cells += tl.load(firsts + tl.program_id(0)) + tl.program_id(1)
    if entries is None:
        tl.store(cells + bands * tl.cdiv(count, _GROUPS) + 1, tl.sum(chosen, 0))
    else:
        at = tl.load(cells + bands * tl.cdiv(count, _GROUPS))[None, :] + tl.cumsum(chosen, 0) - 1
        tl.store(entries[0] + at, (bands[None, :] * count + groups).to(tl.int32), levels != 0)
        tl.store(entries[1] + at, levels, levels != 0)


@triton.jit(do_not_specialize=["shift"])
def _add(table: Value, target: Value, staged: Value, shift: Value, weight: Value) -> None:
    nth, offsets = _run(table)[0], staged[0] + 2 * _field(table, _NUMBER)
    inside = nth < tl.load(offsets + 3) - tl.load(offsets + 1)
    listed = nth < tl.load(offsets + 2) - tl.load(offsets)
    i = tl.load(staged[2] + tl.load(offsets) + nth, listed, 0)
    if len(staged) == 3:
        values = (i << 32 - _LEVEL_BITS >> 32 - _LEVEL_BITS).to(tl.float32)
        i = (i.to(tl.uint32) >> _LEVEL_BITS).to(tl.int32)
    else:
        values = tl.load(staged[3] + tl.load(offsets + 1) + nth, inside, 0.0)
        i = tl.where(listed, i, nth)
    if shift is not None:
        count = tl.cdiv(_field(table, _LEAD) + _field(table, _SIZE), _GROUP).to(tl.int32)
        i = _dither(table, i % count, i // count, shift)[0]
    inside &= (i >= 0) & (i < _field(table, _SIZE))
    at, scale = target + _field(table, _OFFSET) + i, tl.load(staged[1] + _field(table, _NUMBER))
    tl.store(at, tl.load(at, inside) + values * scale * weight, inside)


@triton.jit
def _step(table: Value, anchor: Value, total: Value, momenta: Value, sgd: Value) -> None:
    i, at, inside = _run(table)
    tensor = _field(table, _TENSOR)
    # Triton's `/` is approximate in FP32. Rounding FP64's quotient again gives a CPU's bits.
    exact = tl.load(total + at, inside).to(tl.float64) / tl.cast(sgd[1], tl.float32).to(tl.float64)
    direction, own = exact.to(tl.float32), sgd[0] + 3 * tensor
    if tl.load(momenta + 3 * tensor) != 0:
        buffer = tl.load(momenta + 3 * tensor).to(tl.pointer_type(tl.float32))
        velocity = _weights(table, momenta, i, inside) * tl.load(own + 1) + direction
        tl.store(buffer + _field(table, _BEGIN) + i, velocity, inside)
        ahead = direction + velocity * tl.load(own + 1)
        direction = tl.where(tl.load(own + 2) != 0, ahead, velocity)
    tl.store(anchor + at, tl.load(anchor + at, inside) - direction * tl.load(own), inside)


@triton.jit
def _checksum(table: Value, anchor: Value, sums: Value) -> None:
    i, at, inside = _run(table)
    i += _field(table, _FIRST).to(tl.int32)
    x = tl.load(anchor + at, inside).to(tl.int32, bitcast=True) + i * _FIRST_MIXER
    x = (x ^ ((x >> 16) & 0xFFFF)) * _SECOND_MIXER
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _FIRST_MIXER
    x ^= (x >> 16) & 0xFFFF
    total = tl.sum(x.to(tl.int64) * inside)
    tl.atomic_add(sums + tl.program_id(0), total, total != 0, sem="relaxed")


@triton.jit
def _land(table: Value, addresses: Value, anchor: Value, snapshot: Value, share: Value) -> None:
    i, at, inside = _run(table)
    target, entry = tl.load(anchor + at, inside), addresses + 3 * _field(table, _TENSOR)
    if snapshot is not None:
        target += _weights(table, addresses, i, inside) - tl.load(snapshot + at, inside)
    if share != 1:
        live = _weights(table, addresses, i, inside)
        target = live - (live - target) * share
    i += _field(table, _BEGIN)
    if tl.load(entry + 1) != 0:
        halves = tl.load(entry).to(tl.pointer_type(tl.int16))
        tl.store(halves + i, _to_bf16(target).to(tl.int16), inside)
    else:
        tl.store(tl.load(entry).to(tl.pointer_type(tl.float32)) + i, target, inside)
