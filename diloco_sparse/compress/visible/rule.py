"""`Visible`, the default compressor: its settings, and how its blocks are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from diloco_sparse.compress.base import Encoder
from diloco_sparse.compress.chunks import Chunk, Param
from diloco_sparse.compress.delta import Delta
from diloco_sparse.compress.settings import PrecisionAware, require_number
from diloco_sparse.compress.visible import quantizer
from diloco_sparse.compress.visible.adaptive import AdaptiveEncoder
from diloco_sparse.compress.visible.encoder import VisibleEncoder
from diloco_sparse.kernels.scales import MAX_HALVINGS
from diloco_sparse.wire.payload import Block


@dataclass(frozen=True)
class Visible(PrecisionAware):
    """Dithered quantization with error feedback: send `floor(surplus / step + dither) * step`.

    The dither, in [0, 1), is fixed for each weight and island, which makes the rounding unbiased
    from the first round. The step size is a power of two for each tensor, near

        max(spacings * spacing(RMS(anchor)), displacements * RMS(anchor - local))

    and for a single weight never below its own spacing. Larger values send fewer bytes and more
    noise. In the few rows and columns with outsized gradients, the step is halved up to four times.

    Attributes:
        precision: The format that the forward pass reads: "bf16", "fp16", "fp8" or "fp32".
        precision_by_name: Other precisions by glob pattern; the first that matches wins.
        spacings: The step in spacings of a typical weight. In fine-tuning this term is the larger.
        displacements: The step in typical movements of a round. In pre-training this one is.
        max_bytes: The most that an island sends in a round, to all its peers together. Steps are
            made larger as far as that takes.
        adaptive: Whether to follow dense's loss more closely in pre-training, on about twice the
            bytes. Steps then start at 3/16 of `displacements`, and follow each tensor's gradients.
    """

    spacings: float = 8.0
    displacements: float = 24.0
    max_bytes: int | None = None
    adaptive: bool = False
    relayed_from: ClassVar[float] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("spacings", "displacements"):
            require_number(name, getattr(self, name), 0)
            object.__setattr__(self, name, float(getattr(self, name)))
        if not isinstance(self.adaptive, bool):
            raise ValueError(f"adaptive must be True or False, not {self.adaptive!r}")
        if self.max_bytes is not None:
            require_number("max_bytes", self.max_bytes, 1)
            object.__setattr__(self, "max_bytes", int(self.max_bytes))

    @property
    def byte_limit(self) -> int | None:
        return self.max_bytes

    def settings(self) -> dict[str, Any]:
        """Without `adaptive`, these are the settings that islands which do not know of it send."""
        return {k: value for k, value in super().settings().items() if k != "adaptive" or value}

    def encoder(self, params: Sequence[Param]) -> Encoder:
        kind = AdaptiveEncoder if self.adaptive else VisibleEncoder
        return kind(params, self.spacings, self.displacements)

    def accepts(self, chunk: Chunk, block: Block) -> bool:
        halvings = block.levels[self.count(chunk, block) :].tolist()
        return len(block.floats) == 0 and all(0 < count <= MAX_HALVINGS for count in halvings)

    def decode(self, chunk: Chunk, block: Block, slot: int) -> Delta:
        return quantizer.decode(chunk, block, slot)

    def key_limit(self, chunk: Chunk) -> int:
        return chunk.size + quantizer.scale_count(chunk)

    def count(self, chunk: Chunk, block: Block) -> int:
        return int(block.keys.searchsorted(np.int32(chunk.size)))
