"""Warns of mistakes that let a run go on, but waste it."""

import logging

from diloco_sparse.optimizer import movement
from diloco_sparse.optimizer.meeting import Meeting, Stage
from diloco_sparse.optimizer.state import State

logger = logging.getLogger("diloco_sparse")


class Advice:
    """Looks at each committed round, and gives each of its warnings once."""

    def __init__(self) -> None:
        self._twins: set[str] = set()
        """The islands that moved as this one did in the last round."""
        self._rounds_alone = 0
        self._given: set[str] = set()

    def consider(self, state: State, meeting: Meeting) -> None:
        self._check_batches(state, meeting)
        self._check_schedule(state, meeting)

    def _check_batches(self, state: State, meeting: Meeting) -> None:
        claims = {member.name: member.claim for member in meeting.contributors}
        twins = movement.twins(state.name, claims) if state.name in claims else set()
        if again := twins & self._twins:
            self._warn(
                "%r and %s make the same updates, so they seem to train on identical batches. "
                "Give each island its own shard of the data, or its own seed for shuffling it",
                state.name,
                ", ".join(map(repr, sorted(again))),
            )
        self._twins = twins

    def _check_schedule(self, state: State, meeting: Meeting) -> None:
        """An island that missed rounds, and counts only its own steps, outlasts the others."""
        others = [member for member in meeting.members if member.name != state.name]
        finished = [member for member in others if member.greeting.stage is Stage.DONE]
        alone = bool(finished) and all(m.greeting.missed for m in others if m not in finished)
        self._rounds_alone = self._rounds_alone + 1 if alone else 0
        if state.missed and self._rounds_alone > len(state.fragments):
            self._warn(
                "%r trains on alone: the others have finished, but it missed %d rounds and its "
                "schedule did not skip them. Count progress by `diloco.round`, and register the "
                "learning-rate scheduler with the Manager or resume from a checkpoint",
                state.name,
                state.missed,
            )

    def _warn(self, message: str, *values: object) -> None:
        if message not in self._given:
            self._given.add(message)
            logger.warning(message, *values)
