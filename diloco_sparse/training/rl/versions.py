"""The store as an island sees it: which rounds can be followed, and what they cost."""

import threading
import time
from collections.abc import Callable

from diloco_sparse import Publication, WaitTimeoutError
from diloco_sparse.patches.sync.publications import Manifest, Store


class Versions:
    """A version is the number of the round whose shared weights it holds."""

    def __init__(self, url: str, key: bytes | None) -> None:
        self._store, self._lock = Store(url, key, None), threading.Lock()

    def lineage(self) -> list[Manifest]:
        """By rising version, without those that a trainer has since gone back on."""
        with self._lock:
            listed = self._store.manifests().values()
        found: list[Manifest] = []
        for manifest in reversed(listed):
            if isinstance(manifest, Manifest) and (not found or manifest.step < found[-1].step):
                found.append(manifest)
        return found[::-1]

    def first_of(
        self, allowed: range, seconds: float, give_up: Callable[[], bool]
    ) -> Publication | None:
        """Waits for one of these versions. None if the store has gone past them all."""
        deadline, pause = time.monotonic() + seconds, 0.02
        while not (later := [m for m in self.lineage() if m.step >= allowed.start]):
            if give_up() or time.monotonic() > deadline:
                raise WaitTimeoutError(
                    f"round {allowed.start} was not published to {self._store.name} within "
                    f"rl.timeout={seconds:g} s; all islands must publish to the same store"
                )
            time.sleep(pause := min(pause * 1.2, 1))
        return later[0].publication if later[0].step in allowed else None
