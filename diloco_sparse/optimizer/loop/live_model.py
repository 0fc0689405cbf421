"""The user's model: what a round does to it beside the commit, and what else may change it."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from diloco_sparse import naming, shards
from diloco_sparse.optimizer.fragment.ownership import Ownership
from diloco_sparse.optimizer.loop.inner import Inner
from diloco_sparse.optimizer.state.private import PrivateState
from diloco_sparse.optimizer.state.shared import SharedState
from diloco_sparse.wire.primitives import digest, tensor_bytes


class Watch:
    """Compares the model with what was wrapped, and its weights with what training left."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._names: dict[Tensor, str] = {
            p: names[0] for module in modules for p, names in naming.parameters(module).items()
        }
        self._shapes = {parameter: parameter.shape for parameter in self._names}
        self._frozen = {parameter for parameter in self._names if not parameter.requires_grad}
        self._marked: dict[Tensor, bytes] | None = None
        self._versions: list[int] = []
        self._trainable = [parameter for parameter in self._names if parameter.requires_grad]
        self.paused = False
        """Whether loads are ignored, because the model will be given its weights back."""
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks)

    def require_same_parameters(self) -> None:
        """Refuse a trainable parameter that is not the one that was wrapped."""
        shards.reshard(self._modules)
        for module in self._modules:
            for parameter, (name, *_) in naming.parameters(module).items():
                if parameter.requires_grad and (change := self._change(parameter)):
                    raise ValueError(
                        f"parameter {name!r} was {change} after SparseDiLoCo was built, and "
                        "cannot be synced; change the model first, or build a new SparseDiLoCo"
                    )

    def require_synced(self, trained: Iterable[Tensor]) -> None:
        """Refuse an inner optimizer that steps tensors which no round would reach."""
        if strays := [p for p in trained if p not in self._names]:
            raise ValueError(
                f"the inner optimizer steps {len(strays)} tensors that are in no fragment, such as "
                f"one of shape {list(strays[0].shape)}, so the islands would end with different "
                "models. Put all that is trained in model_fragments, and use no master copy of it"
            )

    def follow_loads(self) -> None:
        """From now on, `mark` the weights before any module loads a state."""
        if not self._hooks:
            owners = {m for module in self._modules for m in module.modules() if m._parameters}
            owners = {m for m in owners if not isinstance(m, torch.jit.ScriptModule)}  # No hooks.
            hook = _BeforeLoad(self)
            self._hooks += [owner.register_load_state_dict_pre_hook(hook) for owner in owners]

    def mark(self) -> None:
        """Remember the weights as they are, unless they have been marked already."""
        if self._marked is None:
            self._marked = self._digests()

    def note_versions(self) -> None:
        """Note how often each parameter has been written to, once training has had its turn."""
        self._versions = list(map(shards.version, self._trainable))

    def before_load(self) -> None:
        """Mark the weights. Those that have been written to already count as loaded.

        torch.distributed.checkpoint writes into a `state_dict`, and so into the parameters, before
        that is passed to `load_state_dict`.
        """
        if self._marked is None and not self.paused:
            self._marked = self._digests()
            for parameter, version in zip(self._trainable, self._versions, strict=False):
                if shards.version(parameter) != version:
                    self._marked[parameter] = b""

    def unmark(self) -> None:
        self._marked = None
        self.note_versions()

    def changed(self) -> dict[Tensor, str]:
        """The trainable parameters whose values differ from the marked ones, with their names."""
        if (marked := self._marked) is None:
            return {}
        return {p: self._names[p] for p, now in self._digests().items() if now != marked[p]}

    def _change(self, parameter: nn.Parameter) -> str | None:
        if parameter not in self._names:
            return "added or replaced"
        if parameter in self._frozen:
            return "unfrozen"
        return "resized" if parameter.shape != self._shapes[parameter] else None

    def _digests(self) -> dict[Tensor, bytes]:
        return {p: digest(tensor_bytes(shards.local(p))) for p in self._trainable}


class _BeforeLoad:
    """A module's hook, which does not keep its `Watch` alive."""

    def __init__(self, watch: Watch) -> None:
        self._watch = weakref.ref(watch)

    def __call__(self, *_: object) -> None:
        if (watch := self._watch()) is not None:
            watch.before_load()

    def __reduce__(self) -> tuple[object, tuple[str, str]]:
        """A copy or a pickle of the model gets a built-in that ignores its arguments."""
        return getattr, ("", "format")


def _remove(hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()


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
        self._modules, self._shared, self._private = modules, shared, private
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
            shards.reshard(self._modules)
