"""Decides whether a publisher may write to a store, so that two runs are never mixed there."""

from collections.abc import Sequence
from itertools import pairwise

from diloco_sparse.errors import MismatchError
from diloco_sparse.patches.sync.publications import Manifest, Publication, Store


def require_owner(store: Store, run: str | None) -> None:
    """Raise unless the store belongs to this run. A store with no owner is claimed for it."""
    owner = store.owner()
    if owner is None and run is not None:
        owner = store.claim_for(run)
    if owner == run:
        return
    advice = "Give each run a folder or a prefix of its own, or empty this one"
    if run is None:
        raise MismatchError(
            f"{store.name} belongs to run {owner}, and these weights name no run. {advice}. "
            f"If they do continue that run, call publish(..., run={owner!r})"
        )
    raise MismatchError(
        f"{store.name} belongs to another run: {owner}, and these weights are of run {run}. "
        f"{advice}"
    )


def require_one_history(
    store: Store, manifests: Sequence[Manifest], own: Publication, step: int
) -> None:
    """Raise if a publisher that names no run shares the store with a trainer of another history.

    `own` is this publisher's last publication, and `step` the one that it would publish now.
    Publishers of one run may take turns, but then the steps keep rising. If they do not, the other
    is a restarted or unrelated trainer. It keeps the store, as followers have its weights already.
    """
    earlier = {manifest.digest for manifest in manifests if manifest.number <= own.number}
    others = [m for m in manifests if m.number > own.number and m.digest not in earlier]
    steps = [own.step, *(manifest.step for manifest in others), step]
    if others and any(before >= after for before, after in pairwise(steps)):
        raise MismatchError(
            f"another run has taken over {store.name}: it published step {others[-1].step} after "
            f"this publisher's step {own.step}, so step {step} is refused. Give each run a folder "
            "or a prefix of its own, or if both are one run, give both publish(..., run=NAME)"
        )
