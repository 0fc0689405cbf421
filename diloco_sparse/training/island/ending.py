"""How an island's ranks end together after a failure or a signal, and save even on a full disk."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from diloco_sparse import DiLoCoError, StoreError, WaitTimeoutError
from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.training.config.errors import describe
from diloco_sparse.training.island.checkpoints import save_checkpoint_elsewhere, save_making_room
from diloco_sparse.training.island.train_state import TrainState
from diloco_sparse.training.runtime.halt import Halt
from diloco_sparse.training.runtime.job import Job, Stopped

_AGREEMENT_SECONDS = 20
"""How long a rank waits, after an unexpected error, for the other ranks to reach the same point."""

logger = logging.getLogger(__name__)


def attempt(stage: Callable[[], object], halt: Halt, ranks: RankGroup) -> bool:
    """Run a stage, record any error in `halt`, and return whether it passed on every rank."""

    def on_all_ranks(passed: bool) -> bool:
        # No other gather carries a list of booleans, so a rank that is in a different gather cannot
        # mistake this for its own message.
        return all(map(all, ranks.all_gather([passed], list[bool])))

    try:
        stage()
    except DiLoCoError as error:  # All ranks raise these together, or at a stage's end.
        halt.note(error)
        return on_all_ranks(False)
    except Exception as error:
        halt.note(error)
        # The other ranks may be in a collective that only this process's exit will end.
        agreed = ThreadPoolExecutor().submit(on_all_ranks, False)
        if not wait([agreed], _AGREEMENT_SECONDS).done or agreed.exception():
            raise
        return False
    return on_all_ranks(True)


def save_and_end(
    job: Job, halt: Halt, state: TrainState, finished: dict[str, Any] | None = None
) -> Stopped:
    """Save a checkpoint. Then raise if something failed, or else report a stop by signal.

    `finished` is the state after the last round, if the run has come that far.
    """
    final = finished is not None
    signalled, failure, only_waited = halt.reasons()
    # A signal interrupts a wait for other islands with an error, which is not a failure.
    causes = [failure] if final or not signalled else []
    try:
        whereabouts = _save_anywhere(job, finished or state.state_dict(), state.ranks, final=final)
    except Exception as error:
        # Log it too, because the command's final error names only one island.
        unsaved = f"no checkpoint could be saved: {describe(error)}"
        logger.warning("%s", unsaved)
        raise DiLoCoError("; ".join([*causes, unsaved])) from error
    notes = [whereabouts] if whereabouts else []
    logger.warning("%s", "; ".join([f"saved a checkpoint at step {state.progress.step}", *notes]))
    if causes:
        kind = WaitTimeoutError if only_waited and not notes else DiLoCoError
        raise kind("; ".join(causes + notes))
    return Stopped()


def _save_anywhere(job: Job, state: dict[str, Any], ranks: RankGroup, *, final: bool) -> str:
    """Saves a checkpoint in the run's folder, or else in the temporary one. Every rank calls this.

    Returns a note for the user on where it is, or an empty string if it is in the run's folder.
    """
    try:
        save_making_room(job.checkpoints, state, ranks, final=final)
    except StoreError as error:
        if job.spans_machines:  # Each machine has its own temporary folder.
            raise
        try:
            saved, linked = save_checkpoint_elsewhere(job.checkpoints, state, ranks, final=final)
        except StoreError as second:
            raise StoreError(f"{error}, and {second}") from second
        logger.warning("%s", error)
        if linked:
            return f"the checkpoint is in {saved}, where a resume will find it"
        return f"the checkpoint is in {saved}; to resume, move that folder into {job.checkpoints}"
    return ""
