"""Warns of mistakes that let a run go on, but waste it."""

import logging
from collections import Counter

from diloco_sparse.optimizer.fragment import movement
from diloco_sparse.optimizer.protocol.island import Island
from diloco_sparse.optimizer.protocol.quorum import Quorum
from diloco_sparse.optimizer.report import RoundReport

logger = logging.getLogger("diloco_sparse")

_ERROR_TO_WEIGHTS, _NOISY_ROUNDS = 0.2, 5


class Advice:
    """Looks at each committed round, and gives each of its warnings once."""

    def __init__(self) -> None:
        self._twins: set[str] = set()
        """The islands that moved as this one did in the last round."""
        self._noisy_rounds: Counter[int] = Counter()
        """For each fragment, in how many rounds in a row the error was large."""
        self._given: set[str] = set()

    def consider(self, island: Island, quorum: Quorum, report: RoundReport) -> None:
        self._check_batches(island, quorum)
        self._check_error(island, report)

    def _check_batches(self, island: Island, quorum: Quorum) -> None:
        claims = {member.name: member.claim for member in quorum.contributors}
        twins = movement.twins(island.name, claims) if island.name in claims else set()
        if again := twins & self._twins:
            self._warn(
                "%r and %s make the same updates, so they seem to train on identical batches. "
                "Give each island its own shard of the data, or its own seed for shuffling it",
                island.name,
                ", ".join(map(repr, sorted(again))),
            )
        self._twins = twins

    def _check_error(self, island: Island, report: RoundReport) -> None:
        """Warn of rounding that the user's settings have made large beside the weights."""
        if island.name not in report.contributors:
            return
        coarseness = island.private.encoder.coarseness
        noisy = coarseness >= 2 and report.error_to_weights > _ERROR_TO_WEIGHTS
        streak = self._noisy_rounds[report.fragment] + 1 if noisy else 0
        self._noisy_rounds[report.fragment] = streak
        if streak == _NOISY_ROUNDS:
            self._warn(
                "%r rounds its updates %.0f times more coarsely than the default, and the error is "
                "%.0f%% of the weights' size. Expect a higher loss, or raise max_bytes and lower "
                "step_scale",
                island.name,
                coarseness,
                100 * report.error_to_weights,
            )

    def _warn(self, message: str, *values: object) -> None:
        if message not in self._given:
            self._given.add(message)
            logger.warning(message, *values)
