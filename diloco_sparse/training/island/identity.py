"""Keeps a run's claim on its store when the run starts again without a checkpoint.

A store belongs to the id of the run that first published there. That id is in the checkpoints, so
islands that were all killed before their first agree on a new one, which the store would refuse.
So an island also saves its first id in `identity.json`, in its folder.
"""

import msgspec

from diloco_sparse.patches.sync.publications import Store
from diloco_sparse.training.records.run_dir import read_versioned, write_whole
from diloco_sparse.training.runtime.job import Job

VERSION = 1
_FILE = "identity.json"


class _Identity(msgspec.Struct):
    version: int
    run_id: str = ""


def remember_run(job: Job, run_id: str | None) -> None:
    """Save the run's id, unless the island has saved one before."""
    path = job.folder / _FILE
    if job.rank == 0 and run_id is not None and not path.exists():
        write_whole(path, msgspec.json.encode(_Identity(VERSION, run_id)).decode())


def earlier_claim(job: Job, store: str) -> str | None:
    """The saved id, if an earlier start of this run claimed the store with it."""
    saved = read_versioned(job.folder / _FILE, _Identity, VERSION)
    if saved is None or Store(store, job.key, None).owner() != saved.run_id:
        return None
    return saved.run_id
