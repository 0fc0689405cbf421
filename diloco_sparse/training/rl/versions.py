"""Finds the published rounds that rollout workers can sample from."""

import time
from collections.abc import Callable

from diloco_sparse import Publication, WaitTimeoutError
from diloco_sparse.patches.sync.publications import Manifest, Store, readable


class Versions:
    """The versions in a store. A version is the round whose shared weights it holds."""

    def __init__(self, url: str, key: bytes | None) -> None:
        self._store = Store(url, key, None)

    def lineage(self) -> list[Manifest]:
        """The manifests by rising version, without those that a resumed trainer has superseded."""
        found: list[Manifest] = []
        for manifest in reversed(readable(self._store.manifests())):
            if not found or manifest.step < found[-1].step:
                found.append(manifest)
        return found[::-1]

    def first_of(
        self, allowed: range, seconds: float, give_up: Callable[[], bool]
    ) -> Publication | None:
        """Wait for the earliest allowed version. Returns None if the store is past them all."""
        deadline, pause = time.monotonic() + seconds, 0.02
        while not (later := [m for m in self.lineage() if m.step >= allowed.start]):
            if give_up() or time.monotonic() > deadline:
                raise WaitTimeoutError(
                    f"round {allowed.start} was not published to {self._store.name} within "
                    f"rl.timeout={seconds:g} s; all islands must publish to the same store"
                )
            pause = min(pause * 1.2, 1)
            time.sleep(pause)
        return later[0].publication if later[0].step in allowed else None
