"""Keeps a run's claim on its store when the run starts again without a checkpoint.

A store belongs to the id of the run that first published there. That id is in the checkpoints, so
islands that were all killed before their first agree on a new one, which the store would refuse.
So an island also notes its first id in `identity.json`, in its folder.
"""

import msgspec

from diloco_sparse import MismatchError
from diloco_sparse.patches.sync.publications import Store
from diloco_sparse.training.records.run_dir import write_whole
from diloco_sparse.training.runtime.job import Job

VERSION = 1
_FILE = "identity.json"


class _Identity(msgspec.Struct):
    version: int
    run_id: str = ""


def remember_run(job: Job, run_id: str | None) -> None:
    """Notes the id, unless the island has noted one before."""
    path = job.folder / _FILE
    if job.rank == 0 and run_id is not None and not path.exists():
        write_whole(path, msgspec.json.encode(_Identity(VERSION, run_id)).decode())


def earlier_claim(job: Job, store: str) -> str | None:
    """The id under which this same run owns the store from an earlier start, if it does."""
    path = job.folder / _FILE
    try:
        noted = msgspec.json.decode(path.read_bytes(), type=_Identity)
    except (OSError, msgspec.DecodeError):
        return None
    if noted.version != VERSION:
        raise MismatchError(f"{path} has format {noted.version}; this release reads {VERSION}")
    return noted.run_id if Store(store, job.key, None).owner() == noted.run_id else None
