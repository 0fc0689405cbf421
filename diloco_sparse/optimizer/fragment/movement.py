"""How far each island moved in a round, and what the islands conclude from comparing that.

Every island reports its movement in the handshake, so all of them reach the same verdicts:
which updates are outliers, and which islands seem to train on the same batches.
"""

import math
import statistics
import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from diloco_sparse.compress.chunks import Param
from diloco_sparse.compress.sampling import Sample
from diloco_sparse.kernels import cpu

OUTLIER_FACTOR = 20.0
"""An outlier is this many times larger than what is usual.

However large a spike in the gradient is, it lengthens a step of Adam about 14 times at most.
"""
_HARMLESS = 2.0**-6
"""A movement below this share of the weights' norm, two BF16 spacings, is never an outlier."""
_DRASTIC, _DRASTIC_FACTOR = 0.5, 4.0
"""A movement over this share of the weights' norm is an outlier from this smaller factor on."""
_MEMORY = 0.98
"""What is usual is the largest past movement, and it fades by this factor in each round."""
_DIRECTION_BITS = 32
_CLAIM = struct.Struct("<fffII")
CLAIM_SIZE = _CLAIM.size


class Movement(NamedTuple):
    """Estimates of `anchor - local` over a fragment, or over one rank's part of it."""

    norm: float = 0.0
    weights_norm: float = 0.0
    """The norm of the anchor itself."""
    learned: bool = False
    """Whether gradients caused it. Weight decay alone says nothing of how far training moves."""
    direction: int = 0
    """The signs of some sums over the movement. Movements that are nearly parallel share them."""


class Claim(NamedTuple):
    """What an island tells the others of its movement."""

    norm: float = 0.0
    tolerance: float = math.inf
    """The multiple of its peers' norm that makes it an outlier; infinite if it is like its past."""
    typical: float = 0.0
    """The norm that peers may take as normal: this round's or the usual one, if that is larger."""
    steps: int = 1
    """The inner steps in which the island syncs every fragment once."""
    direction: int = 0
    """`Movement.direction`, or 0 if gradients did not cause the movement."""

    def pack(self) -> bytes:
        """The claim in few bytes, so that a sealed hello still needs only one trip."""
        return _CLAIM.pack(*self._replace(steps=min(self.steps, 2**32 - 1)))

    @classmethod
    def unpack(cls, packed: bytes) -> "Claim":
        return cls(*_CLAIM.unpack(packed))


def measure(samples: Mapping[Param, Sample], peaks: Iterable[float] = ()) -> Movement:
    """Estimate a movement from each parameter's sample.

    A sample would miss a single corrupted weight, so `peaks` adds the movement of the weight that
    sends the most in each chunk.
    """
    moved = sum(peak**2 for peak in peaks)
    weights = decayed = 0.0
    sums = np.zeros(_DIRECTION_BITS)
    for param, sample in samples.items():
        size = param.anchor.numel()
        moved += size * sample.movement_rms**2
        weights += size * sample.anchor_rms**2
        if sample.anchor_rms:  # Weight decay moves a tensor along itself.
            decayed += size * (sample.mean_product / sample.anchor_rms) ** 2
        cpu.fold(sample.movement, sums)
    direction = int.from_bytes(np.packbits(sums > 0).tobytes())
    return Movement(math.sqrt(moved), math.sqrt(weights), bool(decayed < 0.75 * moved), direction)


def combine(parts: Sequence[Movement]) -> Movement:
    """The movement of a whole island, from those of its ranks."""
    return Movement(
        norm=math.hypot(*(part.norm for part in parts)),
        weights_norm=math.hypot(*(part.weights_norm for part in parts)),
        learned=any(part.learned for part in parts),
        direction=max(parts, key=lambda part: part.norm).direction,
    )


def tolerance(movement: Movement, usual: float) -> float:
    """The factor by which a movement exceeds its own past, if that marks an outlier; else infinity.

    `usual` is 0 until one of the island's updates has been accepted.
    """
    if not movement.weights_norm or movement.norm <= _HARMLESS * movement.weights_norm:
        return math.inf
    drastic = movement.norm > _DRASTIC * movement.weights_norm
    if not usual and not drastic:
        return math.inf
    factor = _DRASTIC_FACTOR if drastic else OUTLIER_FACTOR
    return factor if movement.norm > factor * usual else math.inf


def claim(movement: Movement, usual: float, steps: int) -> Claim:
    """What an island with this movement and this past tells the others."""
    factor = tolerance(movement, usual)
    is_evidence = movement.learned or factor < math.inf
    return Claim(
        norm=movement.norm,
        tolerance=factor,
        typical=max(usual, movement.norm if is_evidence else 0.0),
        steps=steps,
        direction=movement.direction if movement.learned else 0,
    )


def remember(usual: float, accepted: Movement) -> float:
    """What is usual for an island after the shared weights have taken this movement."""
    return max(_MEMORY * usual, accepted.norm) if accepted.learned else usual


def outliers(claims: Mapping[str, Claim]) -> dict[str, float]:
    """The islands that are far outside both their own past and their peers, with the ratio."""
    found = {}
    for name, own in claims.items():
        peers = [
            peer.typical * max(own.steps / max(peer.steps, 1), 1)
            for other, peer in claims.items()
            if other != name and peer.typical
        ]
        # The low median lets one healthy peer outvote a second corrupted one.
        if peers and (ratio := own.norm / statistics.median_low(peers)) > own.tolerance:
            found[name] = ratio
    return found


def twins(name: str, claims: Mapping[str, Claim]) -> set[str]:
    """The other islands whose movement is all but equal to this one's."""
    own = claims[name]
    return {
        other
        for other, peer in claims.items()
        if other != name
        and own.direction
        and peer.direction == own.direction
        and math.isclose(peer.norm, own.norm, rel_tol=1e-3)
    }
