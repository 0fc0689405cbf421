"""`Visible`, the default compressor: its settings, and how its blocks are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from diloco_sparse.compress.base import Encoder, InnerLoop
from diloco_sparse.compress.chunks import Chunk, Param
from diloco_sparse.compress.delta import Delta
from diloco_sparse.compress.settings import PrecisionAware, require_number
from diloco_sparse.compress.visible import quantizer
from diloco_sparse.compress.visible.encoder import VisibleEncoder
from diloco_sparse.compress.visible.policy import Policy, adaptive
from diloco_sparse.kernels.scales import MAX_HALVINGS
from diloco_sparse.wire.payload import Block


class _Unset(float):
    """A default value. Unlike the same number from a caller, it leaves the rule adaptive."""


@dataclass(frozen=True)
class Visible(PrecisionAware):
    """Dithered quantization with error feedback: send `floor(surplus / step + dither) * step`.

    The dither, in [0, 1), is fixed for each weight and island, which makes the rounding unbiased
    from the first round. A larger step size sends fewer bytes and more noise.

    By default the rule is adaptive: it suits its step sizes to the length of a round, so as to hold
    dense's loss.
    Giving `spacings` or `displacements` selects the fixed rule, whose step size is near

        max(spacings * spacing(RMS(anchor)), displacements * RMS(anchor - local))

    Attributes:
        precision: The format that the forward pass reads: "bf16", "fp16", "fp8" or "fp32".
        precision_by_name: Other precisions by glob pattern; the first that matches wins.
        spacings: The fixed rule's step in spacings of a typical weight. It decides in fine-tuning.
        displacements: Its step in typical movements of a round. This decides in pre-training.
        max_bytes: The most that an island sends in a round, to all its peers together. Steps are
            made larger as far as that takes.
        step_scale: A factor on the matrices' step sizes. Halve it if the loss is behind dense.
        adaptive: Which rule was selected. The constructor sets it, and copies carry it.
    """

    spacings: float = _Unset(8)
    displacements: float = _Unset(24)
    max_bytes: int | None = None
    step_scale: float = 1.0
    adaptive: bool | None = None
    relayed_from: ClassVar[float] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        unset = isinstance(self.spacings, _Unset) and isinstance(self.displacements, _Unset)
        for name in ("spacings", "displacements"):
            require_number(name, getattr(self, name), 0)
        require_number("step_scale", self.step_scale, 0.001, 1000)
        for name in ("spacings", "displacements", "step_scale"):
            object.__setattr__(self, name, float(getattr(self, name)))
        # A copy passes every field. It is adaptive as its original was, unless a step was changed.
        unchanged = (self.spacings, self.displacements) == (Visible.spacings, Visible.displacements)
        object.__setattr__(
            self, "adaptive", unset if self.adaptive is None else bool(self.adaptive) and unchanged
        )
        if self.max_bytes is not None:
            require_number("max_bytes", self.max_bytes, 1)
            object.__setattr__(self, "max_bytes", int(self.max_bytes))

    @property
    def byte_limit(self) -> int | None:
        return self.max_bytes

    def encoder(self, params: Sequence[Param], loop: InnerLoop) -> Encoder:
        def policy(param: Param, turn: int) -> Policy:
            if not self.adaptive:
                return Policy(self.spacings, self.displacements).scaled(self.step_scale)
            chosen = adaptive(self.spacings, loop.sync_every, turn).scaled(self.step_scale)
            if "lora_" in param.name.lower():
                return chosen.for_adapter()
            return chosen.under_muon() if param.parameter in loop.muon else chosen

        return VisibleEncoder(params, policy, shrinks=bool(self.adaptive))

    def accepts(self, chunk: Chunk, block: Block) -> bool:
        halvings = block.levels[self.count(chunk, block) :].tolist()
        return len(block.floats) == 0 and all(0 < count <= MAX_HALVINGS for count in halvings)

    def decode(self, chunk: Chunk, block: Block, slot: int) -> Delta:
        return quantizer.decode(chunk, block, slot)

    def key_limit(self, chunk: Chunk) -> int:
        return chunk.size + quantizer.scale_count(chunk)

    def count(self, chunk: Chunk, block: Block) -> int:
        return int(block.keys.searchsorted(np.int32(chunk.size)))
