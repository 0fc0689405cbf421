"""Saves an island's state even if the run's disk is full."""

import logging
from pathlib import Path
from typing import Any

from diloco_sparse import StoreError
from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.training.config.errors import DiskFullError
from diloco_sparse.training.island.checkpoints import (
    drop_older_checkpoints,
    save_checkpoint,
    save_checkpoint_elsewhere,
)
from diloco_sparse.training.runtime.job import Job

logger = logging.getLogger(__name__)


def save_making_room(folder: Path, state: dict[str, Any], ranks: RankGroup, *, final: bool) -> None:
    """Saves a checkpoint, if need be in place of all but the newest. Every rank calls this."""
    try:
        save_checkpoint(folder, state, ranks, final=final)
    except DiskFullError as error:
        if not drop_older_checkpoints(folder, ranks):
            raise
        logger.warning("%s; trying again without the older checkpoint", error)
        save_checkpoint(folder, state, ranks, final=final)


def save_anywhere(job: Job, state: dict[str, Any], ranks: RankGroup, *, final: bool) -> str:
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
