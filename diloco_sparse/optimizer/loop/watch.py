"""Notices when something other than training changes the model."""

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from diloco_sparse import naming, shards
from diloco_sparse.wire.byte_arrays import digest, tensor_bytes


class Watch:
    """Compares the model with what was wrapped, and its weights with what training left."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        self._names: dict[Tensor, str] = {
            p: names[0] for module in modules for p, names in naming.parameters(module).items()
        }
        self._shapes = {parameter: parameter.shape for parameter in self._names}
        self._frozen = {parameter for parameter in self._names if not parameter.requires_grad}
        self._sharded = {name for p, name in self._names.items() if shards.is_sharded(p)}
        self._marked: dict[Tensor, bytes] | None = None
        self._versions: list[int] = []
        self._trainable = [parameter for parameter in self._names if parameter.requires_grad]
        self.paused = False
        """Whether loads are ignored, because the model will be given its weights back."""
        self._hooks: list[RemovableHandle] = []
        weakref.finalize(self, _remove, self._hooks)

    def require_same_parameters(self) -> None:
        """Refuse a trainable parameter that is not the one that was wrapped."""
        for module in self._modules:
            for parameter, (name, *_) in naming.parameters(module).items():
                if parameter.requires_grad and (change := self._change(parameter, name)):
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

    def _change(self, parameter: nn.Parameter, name: str) -> str | None:
        if parameter not in self._names:
            # After an evaluation, FSDP2 may leave whole parameters in place of the sharded ones.
            stands_in = name in self._sharded and not shards.is_sharded(parameter)
            return None if stands_in else "added or replaced"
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
