"""Lends the shared weights to the model for a while."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from diloco_sparse.optimizer.ranks import Ranks
from diloco_sparse.optimizer.state import State


@contextmanager
def shared_in_model(state: State, ranks: Ranks, guard_all: bool) -> Iterator[None]:
    """Only what differs, or what another rank will overwrite, is set aside on the host.

    With `guard_all` everything is, because an optimizer may rewrite the weights meanwhile.
    """
    pairs = [(weight.local, weight.anchor) for weight in state.weights.values()]
    pairs += [(b.live.detach(), b.shared) for b in state.buffers.values() if b.shared is not None]
    stash = [(tensor, tensor.to("cpu", copy=True)) for tensor in ranks.borrowed()]
    try:
        for live, shared in pairs:
            if guard_all or not torch.equal(live, shared.to(live)):
                stash.append((live, live.to("cpu", copy=True)))
                live.copy_(shared)
        ranks.refresh()
        yield
    finally:
        for live, local in stash:
            live.copy_(local)
        ranks.reshard()
