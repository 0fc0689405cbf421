"""Makes the ranks of an island act as one, before and after each attempt at a round.

Each rank exchanges its part of the model with the same rank of every other island. They must all
send or all sit out, and all commit or all fail.
"""

import math
from typing import NamedTuple

from diloco_sparse.errors import ExchangeError, MismatchError
from diloco_sparse.optimizer.fragment import movement
from diloco_sparse.optimizer.fragment.movement import Claim, Movement
from diloco_sparse.optimizer.protocol.island import Island, OwnUpdate
from diloco_sparse.optimizer.protocol.quorum import Hello, Stage
from diloco_sparse.optimizer.protocol.transport import Attempt
from diloco_sparse.wire.primitives import digest


class _Status(NamedTuple):
    """What one rank tells the rest of its island before an attempt."""

    round: int
    digest: bytes
    weight: float
    nonfinite_tensor: str
    movement: Movement
    run: bytes
    proposed_run: bytes
    reloaded: bool
    pace: float


class _Outcome(NamedTuple):
    """The result of an attempt, as one rank reports it to the rest of its island."""

    error: str
    is_mismatch: bool
    all_done: bool
    model_was_reset: bool
    outlier_cause: str


def agree_on_hello(island: Island, own: OwnUpdate, stage: Stage, overlapping: bool) -> Hello:
    """The island's hello. If one rank has non-finite values, all withdraw their updates."""
    shared, private = island.shared, island.private
    status = _Status(
        round=shared.round,
        digest=shared.digest(),
        weight=own.weight if own.proposal else 0.0,
        nonfinite_tensor=own.nonfinite_tensor,
        movement=own.proposal.movement if own.proposal else Movement(),
        run=private.run,
        proposed_run=private.proposed_run,
        reloaded=shared.reloaded,
        pace=own.pace,
    )
    ranks = island.ranks.all_gather(status, _Status)
    if tensor := max(rank.nonfinite_tensor for rank in ranks):
        own.withdraw(nonfinite_tensor=tensor)
    sends = all(rank.weight for rank in ranks)
    own.movement = movement.combine([rank.movement for rank in ranks]) if sends else Movement()
    state_of_ranks = min(r.round for r in ranks), digest(*(r.digest for r in ranks))[:8]
    run = max(rank.run for rank in ranks)
    return Hello(
        weight=sum(rank.weight for rank in ranks) / len(ranks) if sends else 0.0,
        stage=stage,
        overlapping=overlapping,
        nonfinite_tensor=tensor,
        missed=private.missed,
        constants_digest=shared.frozen_digest(),
        state_of_ranks=state_of_ranks if len(ranks) > 1 else None,
        run=run or ranks[0].proposed_run,
        joined=bool(run),
        reloaded=any(rank.reloaded for rank in ranks),
        claim=_claim(island, own.movement).pack(),
        pace=max(rank.pace for rank in ranks) if sends else 0.0,
        outlook=island.balance.plan.outlook,
        batches=private.batches,
    )


def agree_on_outcome(island: Island, own: OwnUpdate, attempt: Attempt) -> None:
    """Make an attempt that failed on one rank fail on all, and finish any reset of the model."""
    own.reset_model_if_bad()
    error, is_mismatch = attempt.error, isinstance(attempt.error, MismatchError)
    outcome = _Outcome(
        str(error or ""), is_mismatch, attempt.all_done, own.model_was_reset, own.outlier_cause
    )
    ranks = island.ranks.all_gather(outcome, _Outcome)
    if cause := max(rank.outlier_cause for rank in ranks):  # A rank may have missed the handshake.
        own.withdraw(outlier_cause=cause)
        own.reset_model_if_bad()
    own.model_was_reset = False
    if any(rank.model_was_reset for rank in ranks):
        island.model.finish_restart(frozen=True)

    attempt.all_done = all(rank.all_done for rank in ranks)
    worst = max(ranks, key=lambda rank: (rank.is_mismatch, bool(rank.error)))
    if worst.is_mismatch and not is_mismatch:
        attempt.error = MismatchError(f"on another rank: {worst.error}")
    elif worst.error and error is None:
        attempt.error = ExchangeError(f"on another rank: {worst.error}")


def _claim(island: Island, moved: Movement) -> Claim:
    shared = island.shared
    steps = round(island.balance.steps * len(shared.fragments))
    claim = movement.claim(moved, island.private.usual[shared.fragment_index], steps)
    return claim if island.reject_outliers else claim._replace(tolerance=math.inf)
