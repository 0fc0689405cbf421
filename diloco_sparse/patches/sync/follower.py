"""`Follower`, which keeps an inference worker's weights current from a store."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from diloco_sparse.errors import FormatError, MismatchError, StoreError
from diloco_sparse.patches.sync.folder import FolderTarget
from diloco_sparse.patches.sync.live import Changed, EngineTarget, TensorTarget
from diloco_sparse.patches.sync.publications import Item, Manifest, Publication, Store
from diloco_sparse.patches.sync.targets import PatchStep, StepError, Target
from diloco_sparse.wire.keys import KeySource, load_key

logger = logging.getLogger("diloco_sparse")

_MAX_ROUTES = 16
"""How many routes one update tries, when objects turn out to be damaged or missing."""


class _Route(NamedTuple):
    """The patches and snapshots that lead to a publication, and their total size in bytes."""

    size: int
    items: tuple[tuple[Item, Manifest], ...]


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
        url: str | os.PathLike[str],
        target: nn.Module
        | Mapping[str, Tensor]
        | str
        | os.PathLike[str]
        | Callable[[list[Changed]], object],
        *,
        key: KeySource = None,
        store_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._store = Store(url, load_key(key), store_options)
        self._updating = threading.Lock()
        self._warned_at: int | None = None
        self._target: Target
        if isinstance(target, nn.Module | Mapping):
            self._target = TensorTarget(target)
            if not len(target.state_dict() if isinstance(target, nn.Module) else target):
                raise ValueError("the target has no tensors to keep current")
        elif isinstance(target, str | os.PathLike):
            self._target = FolderTarget(Path(target).expanduser())
        elif callable(target):
            self._target = EngineTarget(target)
        else:
            raise ValueError(f"a Follower cannot keep a {type(target).__name__} current")

    @property
    def publication(self) -> Publication | None:
        """What the target holds. None before the first update, and after a failed `verify`."""
        return self._target.publication

    @contextmanager
    def hold(self) -> Iterator[Publication | None]:
        """Block updates, and yield the current publication. Many threads may hold at once."""
        with self._target.lock.reading():
            yield self._target.publication

    def update(self, to: int | None = None) -> Publication | None:
        """Move to the newest publication, or to the one numbered `to`, which may be older.

        Patches are downloaded, decoded and verified first, so `hold` waits only for the final
        writes. Damaged or missing objects are avoided by another route. If none reaches the goal,
        it gets as near as it can and raises `FormatError`. It returns None if the store is empty.
        If the store has passed to another run, it raises `MismatchError` and changes nothing.
        """
        self._target.lock.require_not_reading()
        with self._updating:
            return self._update(to)

    def verify(self) -> None:
        """Read the target, and raise `MismatchError` unless it still holds its publication.

        After that error, the next `update` repairs it. For an engine, only the host's copy is read.
        """
        with self.hold() as expected:
            if expected is None:
                raise MismatchError("the weights are not those of any known publication")
            if self._target.digest() != bytes.fromhex(expected.digest):
                self._target.publication = None
                raise MismatchError(
                    f"the weights are no longer those of publication {expected.number}"
                )

    def resync(self) -> Publication | None:
        """Forget what the target is believed to hold, and update. An engine is loaded anew."""
        self._target.lock.require_not_reading()
        with self._updating:
            self._target.publication = None
            return self._update(None)

    def _update(self, to: int | None) -> Publication | None:
        target, fetched = self._target, dict[Item, PatchStep]()
        faults: dict[object, str] = {}
        digest = bytes.fromhex(target.publication.digest) if target.publication else target.digest()
        for _ in range(_MAX_ROUTES):
            listed = self._store.manifests()
            goal = max(listed, default=0) if to is None else to
            if to is not None and to not in listed:
                raise StoreError(f"{self._store.name} has no publication {to}")
            if listed:
                self._require_same_run(listed[goal])
            oldest = target.last_number if to is None else to
            if goal < oldest and target.publication is None:
                raise MismatchError(
                    f"{self._store.name} ends at publication {goal}, but these weights have been "
                    f"at {oldest}; ask for an older one by its number"
                )
            if goal < oldest and self._warned_at != goal:
                self._warned_at = goal
                logger.warning("%s has gone back to publication %d", self._store.name, goal)
            if not listed or goal < oldest:
                return target.publication
            faults |= {n: str(m) for n, m in listed.items() if isinstance(m, FormatError)}
            usable = [m for n, m in listed.items() if isinstance(m, Manifest) and n <= goal]
            best = _furthest(usable, digest, faults)
            if best is None or best[0].number < oldest:
                break
            end, route = best
            try:
                if route.items:
                    target.follow([self._fetch(*pair, fetched) for pair in route.items])
                if target.publication != end.publication:  # The same weights, published again.
                    with target.lock.writing():
                        target.mark(end.publication)
            except _Unavailable as error:
                faults[error.item] = str(error)
                logger.warning("%s; looking for another route", error)
            except StepError as error:
                if target.publication is not None:  # The route's earlier steps may have worked.
                    digest = bytes.fromhex(target.publication.digest)
                believed, digest = digest, target.digest()
                if digest != believed:
                    target.publication = None
                    logger.warning("the weights changed behind the follower's back; resyncing")
                else:
                    item = next(item for item, step in fetched.items() if step is error.step)
                    faults[item] = f"{item.path}: {error}"
                    logger.warning("%s; looking for another route", faults[item])
            else:
                if end.number == goal:
                    return target.publication
                break
        cause = next(reversed(faults.values()), "a patch that leads to it is missing")
        raise FormatError(f"publication {goal} cannot be reached until the next snapshot: {cause}")

    def _require_same_run(self, goal: Manifest | FormatError) -> None:
        """Check the store's owner. Call it after listing, as a run writes its owner first."""
        target = self._target
        if isinstance(goal, Manifest) and goal.publication == target.publication:
            return  # So that a poll that finds nothing new makes no further request.
        owner = self._store.owner()
        if target.last_number and target.run not in (None, owner):
            now = "a publisher that names no run" if owner is None else f"run {owner}"
            raise MismatchError(
                f"{self._store.name} has passed to another run: these weights followed run "
                f"{target.run}, and it now belongs to {now}. To follow that, start a new "
                "follower, and if it keeps a folder give it an empty one"
            )
        target.run = owner

    def _fetch(self, item: Item, manifest: Manifest, fetched: dict[Item, PatchStep]) -> PatchStep:
        if item not in fetched:
            try:
                patch = self._store.download(item)
                if (patch.base, patch.result) != (item.base, manifest.digest):
                    raise FormatError("it is not the patch that its manifest names")
            except FileNotFoundError:
                raise _Unavailable(item, "it is missing") from None
            except (FormatError, MismatchError) as error:
                raise _Unavailable(item, str(error)) from None
            fetched[item] = PatchStep(patch, manifest.publication)
        return fetched[item]


class _Unavailable(Exception):
    def __init__(self, item: Item, cause: str) -> None:
        super().__init__(f"{item.path}: {cause}")
        self.item = item


def _furthest(
    manifests: list[Manifest], start: bytes | None, faults: Mapping[object, str]
) -> tuple[Manifest, _Route] | None:
    """The last of the manifests that can be reached from `start`, and the cheapest way there."""
    routes = {None: _Route(0, ()), start: _Route(0, ())}
    furthest = None
    for manifest in manifests:
        options = [routes[manifest.digest]] if manifest.digest in routes else []
        for item in manifest.items:
            if item not in faults and (before := routes.get(item.base)) is not None:
                options.append(_Route(before.size + item.size, (*before.items, (item, manifest))))
        if options:
            routes[manifest.digest] = min(options, key=lambda route: route.size)
            furthest = manifest, routes[manifest.digest]
    return furthest
