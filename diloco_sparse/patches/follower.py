"""`Follower`, which keeps an inference worker's weights current from a store."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import lru_cache, partial
from pathlib import Path

from torch import nn

from diloco_sparse.errors import FormatError, MismatchError, StoreError, WaitTimeoutError, logger
from diloco_sparse.keys import KeySource, load_key
from diloco_sparse.patches import publications, targets
from diloco_sparse.patches.files import Files
from diloco_sparse.patches.publications import Item, Listing, Manifest, Publication, Store, furthest
from diloco_sparse.patches.targets import Changed, ItemError, Step, blaming
from diloco_sparse.patches.tensors import Model
from diloco_sparse.store import Location, Options, SetupError

_MAX_ROUTES = 16
"""How many routes one update tries, when objects turn out to be damaged or missing."""
Served = Model | Location | Callable[[list[Changed]], object]


class Follower:
    """Brings weights to the newest publication, by the route with the fewest bytes.

    Args:
        url: Where a `Publisher` writes.
        target: A module or named tensors, patched in place, with the published names and dtypes.
            Or the path of a Hugging Face folder. Or a function that loads a list of `(name, tensor,
            flat indices that changed or None)` into an engine, from a copy kept on the host.
        key: The followers' key or the islands', given as for `SparseDiLoCo`. With one, whatever
            is not sealed is refused.
        store_options: Passed to `obstore.store.from_url`.
    """

    def __init__(
        self,
        url: Location,
        target: Served,
        *,
        key: KeySource = None,
        store_options: Options = None,
    ) -> None:
        self._store = Store(url, load_key(key), store_options)
        self._download_files = lru_cache(1)(self._store.download_files)
        if isinstance(target, nn.Module | Mapping):
            self._target: targets.Target = targets.TensorTarget(target)
            if not len(target.state_dict() if isinstance(target, nn.Module) else target):
                raise ValueError("the target has no tensors to keep current")
        elif isinstance(target, str | os.PathLike):
            self._target = targets.FolderTarget(Path(target).expanduser())
        elif callable(target):
            self._target = targets.EngineTarget(target)
        else:
            raise ValueError(f"a Follower cannot keep a {type(target).__name__} current")

    @property
    def publication(self) -> Publication | None:
        """What the target holds. None before the first update, and after a failed `verify`."""
        return self._target.publication

    def hold(self) -> AbstractContextManager[Publication | None]:
        """Block updates, and yield the current publication. Many threads may hold at once."""
        return self._target.reading()

    def update(self, to: int | None = None) -> Publication | None:
        """Move to the newest publication, or to the one numbered `to`, which may be older.

        Patches are downloaded, decoded and verified first, so `hold` waits only for the final
        writes. Damaged or missing objects are avoided by another route. If none reaches the goal,
        it gets as near as it can and raises `FormatError`. It returns None until something is
        published. It changes nothing and raises `MismatchError` if the store has passed to another
        run, or `StoreError` if the store has lost its newest publications.
        """
        with self._target.updating():
            return self._update(to)

    def wait_for(self, step: int, timeout: float = float("inf")) -> Publication:
        """Update until the target holds this step or a later one. An island's step is its round.

        Raises `WaitTimeoutError` after `timeout` seconds, and `StoreError` if the run ends first.
        """
        deadline, pause = time.monotonic() + timeout, 0.05
        while True:
            try:
                if (held := self.update()) and held.step >= step:
                    return held
                status = self.status()
            except StoreError as error:
                if isinstance(error, SetupError):
                    raise
                status = None
                logger.warning("%s; still waiting for step %d", error, step)
            if status and status.ended and status.newest.step < step:
                raise StoreError(f"the run ended at step {status.newest.step}, before step {step}")
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(f"step {step} was not published within {timeout:g} s")
            time.sleep(pause := min(pause * 1.2, 1))

    def status(self) -> publications.Status | None:
        """The `newest` publication, if any, its `age` in seconds, and whether the run `ended`."""
        return self._store.status()

    def verify(self) -> None:
        """Read the target, and raise `MismatchError` unless it still holds its publication.

        After that error, the next `update` repairs it. For an engine, only the host's copy is read.
        """
        with self.hold() as expected:
            if expected is None:
                raise MismatchError("the weights are not those of any known publication")
            if self._target.digest() != bytes.fromhex(expected.digest):
                self._target.publication = None
                raise MismatchError(f"the weights have changed since publication {expected.number}")

    def resync(self) -> Publication | None:
        """Forget what the target is believed to hold, and update. An engine is loaded anew."""
        with self._target.updating():
            self._target.publication = None
            return self._update(None)

    def _update(self, to: int | None) -> Publication | None:
        target, fetched = self._target, dict[Item, Step]()
        faults: dict[object, str] = {}
        digest = bytes.fromhex(target.publication.digest) if target.publication else target.digest()
        for _ in range(_MAX_ROUTES):
            listed = self._store.manifests()
            if max(listed, default=0) < target.last.number:  # It may have been pruned meanwhile.
                listed = self._store.manifests()
            goal = max(listed, default=0) if to is None else to
            if to is not None and to not in listed:
                raise StoreError(f"{self._store.name} has no publication {to}")
            self._require_progress(listed, may_go_back=to is not None)
            if not listed:
                return None
            oldest = min(target.last.number, goal) if to is None else to
            faults |= {n: str(m) for n, m in listed.items() if isinstance(m, FormatError)}
            best = furthest(listed, goal, digest, faults)
            if best is None or best[0].number < oldest:
                break
            end, route = best
            try:
                steps = [self._fetch(*pair, fetched) for pair in route]
                target.follow(steps, end.publication, partial(self._files, end, steps))
                if target.publication != end.publication:  # The same weights, published again.
                    with target.moving_to(end.publication):
                        pass
            except ItemError as error:
                item, cause = error.args
                if target.publication is not None:  # The route's earlier steps may have worked.
                    digest = bytes.fromhex(target.publication.digest)
                believed, digest = digest, target.digest() if item in fetched else digest
                if digest != believed:
                    target.publication = None
                    logger.warning("the weights changed behind the follower's back; resyncing")
                else:
                    faults[item] = cause
                    logger.warning("%s; looking for another route", cause)
            else:
                if end.number == goal:
                    return target.publication
                break
        cause = next(reversed(faults.values()), "a patch that leads to it is missing")
        raise FormatError(f"publication {goal} cannot be reached until the next snapshot: {cause}")

    def _require_progress(self, listed: Listing, *, may_go_back: bool) -> None:
        target, owner = self._target, self._store.owner(listed)
        if target.last.number and owner is not None and target.run not in (None, owner):
            raise MismatchError(
                f"{self._store.name} has passed to another run: these weights followed run "
                f"{target.run}, and it now belongs to run {owner}. To follow that, start a new "
                "follower, and if it keeps a folder give it an empty one"
            )
        target.run = owner or target.run
        # Lower numbers are accepted from a later step: a new publisher found the store expired.
        newest = listed.get(number := max(listed, default=0))
        is_later = isinstance(newest, Manifest) and newest.step > target.last.step
        if number < target.last.number and not (is_later or may_go_back):
            raise StoreError(
                f"{self._store.name} has lost publication {target.last.number}, of step "
                f"{target.last.step}, and has no later step. Its objects may have expired. "
                "Wait for the next publication, or ask for an older one by its number"
            )

    def _fetch(self, item: Item, manifest: Manifest, fetched: dict[Item, Step]) -> Step:
        if item not in fetched:
            with blaming(item):
                patch = self._store.download(item)
                if (patch.base, patch.result) != (item.base, manifest.digest):
                    raise FormatError("it is not the patch that its manifest names")
            fetched[item] = Step(patch, manifest.publication, item)
        return fetched[item]

    def _files(self, manifest: Manifest, steps: list[Step]) -> Files:
        if manifest.files is None:  # In a store of version 1, they are in the snapshots.
            attached = steps[0].patch.files if steps else {}
            return {name: data for name, data in attached.items() if isinstance(data, bytes)}
        with blaming(manifest.files):
            return self._download_files(manifest.files)
