"""The user's model, and all that a round does to it apart from the commit itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from diloco_sparse.optimizer.fragment.ownership import Ownership
from diloco_sparse.optimizer.loop.inner import Inner
from diloco_sparse.optimizer.loop.watch import Watch
from diloco_sparse.optimizer.state.private import PrivateState
from diloco_sparse.optimizer.state.shared import SharedState


class LiveModel:
    """The weights that the inner optimizers train, on all ranks of the island."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        inner: Inner,
        ownership: Ownership,
        shared: SharedState,
        private: PrivateState,
    ) -> None:
        self.inner, self.ownership, self.watch = inner, ownership, Watch(modules)
        self._shared, self._private = shared, private
        self.showing_shared = False

    def copy_anchors(self) -> None:
        """Overwrite this rank's weights and buffers with the shared ones."""
        for fragment in self._shared.fragments:
            fragment.restart()

    def finish_restart(self, *, frozen: bool = False) -> None:
        """After `copy_anchors`, bring the other ranks' copies and the inner loop into line.

        All ranks call this together. With `frozen`, the frozen parameters are broadcast too.
        """
        self.ownership.refresh(frozen=frozen)
        self._shared.hash_frozen(always=frozen)
        self._private.progress.unsent.clear()
        self.inner.rebase()
        self.watch.unmark()

    def restart(self) -> None:
        """Give the model the shared weights, on all ranks together."""
        self.copy_anchors()
        self.finish_restart()

    def recover(self) -> None:
        """Rid the model and the inner optimizers of non-finite values, and `copy_anchors`."""
        self.inner.scrub()
        for buffer in self._shared.buffers.values():
            if buffer.live.is_floating_point() and buffer.change() is not None:
                buffer.live.nan_to_num_(0.0, 0.0, 0.0)  # It may have no agreed value yet.
        self.copy_anchors()

    @contextmanager
    def committing(self, fragment: int | None) -> Iterator[None]:
        """Pass what a commit in this block writes on to every other copy of those weights.

        A `fragment` of None stands for all.
        """
        with self.inner.following():
            yield
            self.ownership.refresh(fragment)

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Within this block the model holds the shared weights."""
        if not self._private.progress.begun or self.showing_shared:
            yield
            return
        self.showing_shared = self.watch.paused = True
        try:
            with self.inner.evaluating(), self._swapped():
                yield
        finally:
            self.showing_shared = self.watch.paused = False
            self.watch.note_versions()

    @contextmanager
    def _swapped(self) -> Iterator[None]:
        """Set aside on the host the local weights that this block could overwrite."""
        buffers = self._shared.buffers.values()
        pairs = [(param.local, param.anchor) for param in self._shared.params.values()]
        pairs += [(b.live.detach(), b.shared) for b in buffers if b.shared is not None]
        stash = [(tensor, tensor.to("cpu", copy=True)) for tensor in self.ownership.borrowed()]
        try:
            for live, shared in pairs:
                if self.inner.rewrites_weights or not torch.equal(live, shared.to(live)):
                    stash.append((live, live.to("cpu", copy=True)))
                    live.copy_(shared)
            self.ownership.refresh()
            yield
        finally:
            for live, local in stash:
                live.copy_(local)
            self.ownership.reshard()
