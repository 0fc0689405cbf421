"""`doctor`'s checks of a bucket: rights, create-only puts, speed, and the run that it holds."""

import os
import secrets
import time
from collections.abc import Iterator

from diloco_sparse import DiLoCoError
from diloco_sparse.bucket.objects import RunObjects
from diloco_sparse.bucket.roster import read_seats
from diloco_sparse.store.objects import ObjectStore
from diloco_sparse.training.commands.finding import Finding
from diloco_sparse.training.commands.status import is_beating

_TRIAL_BYTES = 2**22


def check_bucket(url: str, island: str, key: bytes | None) -> Iterator[Finding]:
    try:
        objects = RunObjects(url, key)
        objects.require_create_only_puts()
        yield Finding("ok", "bucket", f"{objects.store.name} honours create-only puts")
        yield _check_transfers(objects.store)
    except (DiLoCoError, FileNotFoundError) as error:
        cure = "check site.bucket, and that this site may get, put, list and delete under it"
        yield Finding("FAIL", "bucket", str(error), cure)
        return
    try:
        yield _check_run(objects, island)
    except DiLoCoError as error:
        yield Finding("FAIL", "run", str(error), "use the run's key, or a new path for a new run")


def _check_transfers(store: ObjectStore) -> Finding:
    """Make every kind of request that a run does, and time them."""
    path, data, times = f"doctor/{secrets.token_hex(8)}", os.urandom(_TRIAL_BYTES), []
    try:
        for request in (
            lambda: store.upload(path, memoryview(data)),
            lambda: store.fetch(path, len(data)),
            lambda: store.listing("doctor"),
        ):
            started = time.perf_counter()
            request()
            times.append(time.perf_counter() - started)
    finally:
        store.delete(path)
    up, down = (8e-6 * len(data) / seconds for seconds in times[:2])
    text = f"{up:,.0f} Mbit/s up, {down:,.0f} down, and {1000 * times[2]:.0f} ms for a request"
    return Finding("ok", "link", text)


def _check_run(objects: RunObjects, island: str) -> Finding:
    if objects.manifest() is None:
        return Finding("ok", "run", "none yet; the first site starts it")
    seats = list(filter(None, read_seats(objects)))
    running = sorted(seat.name for seat in seats if is_beating(seat))
    if island in running:
        return Finding("FAIL", "run", f"{island} is running", "give each site its own site.island")
    round = max((seat.round for seat in seats), default=0)
    return Finding("ok", "run", f"at round {round}, with {len(running)} sites running")
