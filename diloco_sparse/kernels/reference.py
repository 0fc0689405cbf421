"""The kernels that read or write a model's tensors, in plain torch, which is their specification.

They also serve the tensors that compiled ones cannot reach, such as FP64 or transposed ones.
State is flat FP32, cut to the table's span. A result may be read after `device.fetch`.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from diloco_sparse import rule
from diloco_sparse.kernels import device
from diloco_sparse.kernels import table as tables
from diloco_sparse.kernels.table import Row, Shaping, Table, Tensors


def take(table: Table, weights: Tensors, positions: Tensor, out: Tensor) -> None:
    """Pick weights. Each chunk's positions lie where its matrix's rows would."""
    for row, part, _ in _parts(table, weights):
        own = slice(row.row, row.row + row.height)
        out[own] = part[positions[own].to(part.device)]


def sample(table: Table, anchor: Tensor, weights: Tensors, residual: Tensor | None) -> Tensor:
    """For the matrix of each row, sums over its anchor `a`, movement `m` and residual `r`.

    They are those of `a a`, `m m`, `a m`, `r r` and `r m`, and then of every `FOLDS`-th `m`.
    """
    sums = torch.zeros(len(table.rows), tables.PRODUCTS + tables.FOLDS, dtype=torch.float64)
    for row, a, m in sampled(table, anchor, weights):
        r = 0 * a if residual is None else _matrix(_of(residual, row), row).flatten().cpu()
        a, m, r = a.double(), m.double(), r.double()
        folds = m[: len(m) - len(m) % tables.FOLDS].view(-1, tables.FOLDS).sum(0)
        sums[row.number] = torch.cat([torch.stack([a @ a, m @ m, a @ m, r @ r, r @ m]), folds])
    return sums


def sampled(table: Table, anchor: Tensor, weights: Tensors) -> Iterator[tuple[Row, Tensor, Tensor]]:
    """The anchor and the movement at each row's matrix, on the host."""
    for row, part, dtype in _parts(table, weights):
        start, end = (_matrix(each, row).flatten().cpu() for each in (_of(anchor, row), part))
        yield row, start, _moved(start, end, dtype)


def row_means(table: Table, tensors: Tensors, out: Tensor) -> None:
    for row, part, _ in _parts(table, tensors):
        out[row.row :][: row.height].copy_(_matrix(part, row).mean(1, dtype=torch.float32))


def surplus(table: Table, anchor: Tensor, residual: Any, shaping: Shaping, out: Tensor) -> Tensor:
    """Write `update + residual`. Returns each chunk's largest movement and surplus, or infinity.

    The residual may be None, or `out` itself.
    """
    peaks = []
    for row, part, dtype in _parts(table, shaping.weights):
        stretch, decay = shaping.stretches[row.tensor].tolist()
        start = _of(anchor, row)
        update = (learned := _moved(start, part, dtype) - decay * start).clone()
        if stretch:
            blocks = rule.as_blocks(_matrix(learned, row).contiguous())
            with torch.autocast(blocks.device.type, enabled=False):
                mixers = rule.mixers(blocks, stretch, shaping.row_weights[row.row :][: row.height])
                _matrix(update, row).copy_((mixers @ blocks).flatten(0, 1)[: row.height])
        kept = 0 if residual is None else _of(residual, row) * shaping.keep
        values = _of(out, row).copy_((update + decay * start) * shaping.scale + kept)
        peaks.append(torch.stack([learned.abs().max(), values.abs().max()]))
    return torch.stack(peaks).nan_to_num(torch.inf, torch.inf)


def land(table: Table, anchor: Tensor, weights: Tensors, snapshot: Any, alpha: float) -> None:
    """Give the model the anchor, plus how far it has moved since the snapshot if there is one.

    It keeps the share `alpha` of its own weights. A snapshot on another device is used up.
    """
    for row, live, _ in _parts(table, weights, writing=True):
        target = _of(anchor, row)
        if snapshot is not None and target.device != live.device:  # Only the change crosses.
            change = torch.sub(target, _of(snapshot, row), out=_of(snapshot, row))
            target = live.float() + device.upload(change, live.device)
        elif snapshot is not None:
            target = target + (live.float() - _of(snapshot, row))
        target = device.upload(target, live.device)
        live.copy_(live.float() - (live.float() - target) * (1 - alpha) if alpha else target)


def _parts(table: Table, tensors: Tensors, *, writing: bool = False) -> Iterator[tuple[Any, ...]]:
    """Each chunk whose tensor is there, with its part of that, and its parameter's dtype."""
    for number, rows in groupby(table.rows, lambda row: row.tensor):
        if (tensor := tensors.tensors[number]) is not None:
            # torchao keeps an optimizer's state quantized, in a subclass.
            tensor = tensor.detach() if type(tensor) in tables.PLAIN else tensor.dequantize()
            flat = tensor.contiguous().view(-1)
            for row in rows:
                yield row, flat[row.begin :][: row.size], tensors.dtypes[number]
            if writing and not tensor.is_contiguous():
                tensor.copy_(flat.view(tensor.shape))


def _of(flat: Tensor, row: Row) -> Tensor:
    return flat[row.offset :][: row.size]


def _matrix(part: Tensor, row: Row) -> Tensor:
    return part.as_strided((row.height, row.width), (row.down, row.across))


def _moved(anchor: Tensor, local: Tensor, dtype: torch.dtype) -> Tensor:
    """A 16-bit parameter set out from the rounded anchor, and that rounding is not movement."""
    return anchor.to(dtype).float() - local.float()
