"""The user's model: what a round does to it beside the commit, and what else may change it."""

import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from statistics import median

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from diloco_sparse import naming, shards
from diloco_sparse.compress.chunks import Param
from diloco_sparse.compress.surplus import Samples
from diloco_sparse.errors import MismatchError, logger
from diloco_sparse.kernels.device import upload
from diloco_sparse.kernels.reference import sampled
from diloco_sparse.kernels.table import Tensors
from diloco_sparse.optimizer.buffers import OnLoad
from diloco_sparse.optimizer.inner import Inner, decay_rates
from diloco_sparse.optimizer.propose import Movement
from diloco_sparse.optimizer.state import Guard, PrivateState, SharedState
from diloco_sparse.ranks import Ownership
from diloco_sparse.wire.primitives import digest, tensor_bytes


class Watch:
    """Compares the model with what was wrapped, and its weights with what training left."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules = modules
        named = (item for module in modules for item in naming.parameters(module).items())
        self._names: dict[Tensor, str] = {parameter: names[0] for parameter, names in named}
        self._trainable = {p: p.shape for p in self._names if p.requires_grad}
        self._marked: dict[Tensor, bytes] | None = None
        self._versions: list[int] = []
        self.showing_shared = False
        """Meanwhile loads are ignored, because the model will be given its weights back."""
        self._hooks: ExitStack | None = None

    def require_same_parameters(self) -> None:
        """Refuse a trainable parameter that is not the one that was wrapped."""
        shards.reshard(self._modules)
        for module in self._modules:
            for name, parameter in module.named_parameters():
                if parameter.requires_grad and self._trainable.get(parameter) != parameter.shape:
                    change = "unfrozen" if parameter in self._names else "added or replaced"
                    change = "resized" if parameter in self._trainable else change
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
        if self._hooks is None:
            self._hooks = ExitStack()
            weakref.finalize(self, self._hooks.close)
            owners = {m for module in self._modules for m in module.modules() if m._parameters}
            hook = OnLoad(self.before_load)
            for owner in (m for m in owners if not isinstance(m, torch.jit.ScriptModule)):
                self._hooks.enter_context(owner.register_load_state_dict_pre_hook(hook))

    def mark(self) -> None:
        """Remember the weights as they are, unless they have been marked already."""
        if self._marked is None:
            self._marked = self._digests()

    def note_versions(self) -> None:
        """Note how often each parameter has been written to, once training has had its turn."""
        plain, own = nn.Parameter, self._trainable  # The usual case is spared a call.
        self._versions = [p._version if type(p) is plain else shards.version(p) for p in own]

    def before_load(self) -> None:
        """Mark the weights. Those that have been written to already count as loaded.

        torch.distributed.checkpoint writes into a `state_dict`, and so into the parameters, before
        that is passed to `load_state_dict`.
        """
        if self._marked is None and not self.showing_shared:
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

    def _digests(self) -> dict[Tensor, bytes]:
        return {p: digest(tensor_bytes(shards.local(p))) for p in self._trainable}


class LiveModel:
    """The weights that the inner optimizers train, on all ranks of the island."""

    def __init__(
        self, inner: Inner, ownership: Ownership, shared: SharedState, private: PrivateState
    ) -> None:
        self.inner, self.ownership, self.shared, self.private = inner, ownership, shared, private
        self.watch = Watch(ownership.modules)
        self._names = {param.parameter: name for name, param in shared.params.items()}
        self._rising_from: float | None = None
        """The last rate seen in a warm-up, while 16-bit steps are still to be checked."""

    def note_decay(self, optimizer: Optimizer) -> None:
        """Add a step's weight decay to that of the steps which no round has taken."""
        progress = self.private.progress
        for index, fragment in enumerate(self.shared.fragments):
            for param in () if index in progress.unsent else fragment.params:
                progress.decays.pop(param.name, None)
        for parameter, rate in decay_rates(optimizer):
            if name := self._names.get(parameter):
                so_far = progress.decays.get(name, 0.0)
                progress.decays[name] = so_far + (1 - so_far) * rate

    def note_first_step(self) -> None:
        """A resumed island has passed `require_visible_steps`, and its rate may have decayed."""
        if self.private.name not in self.shared.ledger and not self.inner.keeps_small_steps():
            self._rising_from = self.inner.top_rate()

    def require_visible_steps(self) -> None:
        """Refuse 16-bit matrices whose steps round away, once the rate has stopped rising."""
        if self._rising_from is None:
            return
        if (rate := self.inner.top_rate()) > self._rising_from or not rate:
            self._rising_from = rate
            return
        live = (layout := self.shared.fragment.layout).live()
        narrow = [each if each.ndim > 1 and each.itemsize < 4 else None for each in live.tensors]
        samples = sampled(layout.samples, layout.anchor, Tensors(narrow, live.dtypes))
        own = [float((movement != 0).float().mean()) for *_, movement in samples]
        moved = list(filter(None, chain(*self.ownership.ranks.all_gather(own, list[float]))))
        if moved and (share := median(moved)) < 0.5:
            raise ValueError(
                f"only {share:.0%} of the 16-bit weights moved in a round: the inner steps round "
                "away. Keep the parameters in FP32, and use autocast"
            )
        self._rising_from = None

    def restart(self, *, frozen: bool = False) -> None:
        """Give the model the shared weights, on all ranks together.

        With `frozen`, the frozen parameters have changed too.
        """
        for fragment in self.shared.fragments:
            fragment.restart()
        self.ownership.refresh(frozen=frozen)
        self.inner.store(frozen=frozen)
        self.shared.hash_frozen(always=frozen)
        self.private.progress.unsent.clear()
        self.inner.rebase()
        self.note_restart(self.shared.params.values())
        self.watch.unmark()

    def note_restart(self, params: Iterable[Param]) -> None:
        """These equal their anchors now. If no fragment has unsent steps, so do borrowed ones."""
        borrowed = () if self.private.progress.unsent else self.shared.borrowed.values()
        parameters = (*borrowed, *(param.parameter for param in params))
        self.private.progress.untouched = {p: shards.version(p) for p in parameters}

    def recover(self) -> None:
        """Rid the model and the inner optimizers of non-finite values, and `restart`."""
        self.inner.scrub()
        for buffer in self.shared.buffers.values():
            if buffer.live.is_floating_point() and buffer.change() is not None:
                buffer.live.nan_to_num_(0.0, 0.0, 0.0)  # It may have no agreed value yet.
        self.restart(frozen=True)

    @contextmanager
    def committing(self, fragment: int | None) -> Iterator[None]:
        """Pass what a commit in this block writes on to every other copy of those weights.

        A `fragment` of None stands for all.
        """
        with self.inner.following():
            yield
            self.ownership.refresh(fragment)
        self.inner.store()

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Give the model the shared weights. Those that they replace wait beside the state."""
        if not self.private.progress.begun or self.watch.showing_shared:
            yield
            return
        params, buffers = self.shared.params.values(), self.shared.buffers.values()
        shown = {b.live: upload(b.shared, b.live.device) for b in buffers if b.shared is not None}
        shown |= {p.parameter: p.anchor for p in params if self._may_differ(p.parameter, p.anchor)}
        parts = map(shards.local, (*shown, *filter(self._may_differ, self.ownership.borrowed())))
        stash = [(live, live.to(self.shared.fragment.storage.device, copy=True)) for live in parts]
        self.watch.showing_shared = True
        try:
            for tensor, shared in shown.items():
                shards.local(tensor).copy_(shared)
            self.ownership.refresh()
            with self.inner.evaluating():
                yield
        finally:
            self.watch.showing_shared = False
            for live, local in stash:
                live.copy_(local)
            shards.reshard(self.ownership.modules)
            self.watch.note_versions()

    def _may_differ(self, tensor: Tensor, anchor: Tensor | None = None) -> bool:
        """A comparison also sees writes through `.data`, but on a GPU it would have to wait."""
        same = self.private.progress.untouched.get(tensor) == shards.version(tensor)
        if anchor is not None and (live := shards.local(tensor)).is_cpu:
            same = torch.equal(live, anchor.to(live))
        return self.inner.rewrites_weights or not same


class Loads:
    """Keeps weights that were loaded from passing for training, which the outer step amplifies."""

    def __init__(self, model: LiveModel, guard: Guard) -> None:
        self._model, self._watch, self._guard = model, model.watch, guard
        self._shared, self._private = model.shared, model.private
        self._alpha = model.private.loop.alpha
        self._resumed = self._with_its_model = False
        """Whether a state was loaded since the last inner step, and whether after its model."""
        self._untrained, self._as_newcomer = b"", False

    def begin(self, first_round: int) -> None:
        """Take the model as the start. This waits for the first step, so that late loads count."""
        self._watch.require_same_parameters()
        self._model.inner.fetch()
        self._shared.capture(first_round)
        self._private.progress.begun = True
        self._model.note_restart(self._shared.params.values())
        self._follow_loads()
        self._watch.unmark()

    def note_resume(self, untrained: bytes, as_newcomer: bool) -> None:
        """Learn that a state was loaded, whose model had this `untrained_digest`."""
        self._untrained, self._as_newcomer = untrained, as_newcomer
        self._resumed = self._private.progress.begun
        if self._resumed:
            self._follow_loads()
            self._with_its_model = not self._alpha and self._model_fits_state()
        self._watch.unmark()

    def check(self, *, in_round: bool) -> None:
        """Before an inner step, deal with whatever has been loaded since the last one."""
        if self._resumed:
            self._check_resumed_model()
        if loaded := self._watch.changed():
            if self._private.progress.unsent or in_round:
                raise RuntimeError(
                    f"parameter {next(iter(loaded.values()))!r} was loaded in the middle of "
                    "training. Call finish() on every island before you load new weights, or load "
                    "the state of SparseDiLoCo that was saved with them"
                )
            self._start_from(loaded)
        self._watch.unmark()

    def _follow_loads(self) -> None:
        for buffer in self._shared.buffers.values():
            buffer.start()
        self._watch.follow_loads()

    def _start_from(self, loaded: Mapping[Tensor, str]) -> None:
        """Take loaded parameters as a new start, without the old one's residual and momentum."""
        self._watch.require_same_parameters()
        params = (param for param in self._shared.params.values() if param.parameter in loaded)
        differing = {p for p in params if not torch.equal(p.local, p.anchor.to(p.local))}
        if not differing:
            return
        with self._guard.changing():
            self._shared.recapture(differing)
            self._private.reset({param.name for param in differing})
            self._private.usual = [0.0] * len(self._private.usual)
        self._model.inner.rebase()
        logger.warning("%r starts again from weights that were loaded", self._private.name)

    def _check_resumed_model(self) -> None:
        """Refuse a model that was not saved with the state. A newcomer takes the shared weights."""
        # After a resume that was complete, another load is a new start and no part of the resume.
        complete = self._with_its_model and not self._private.progress.unsent
        self._shared.hash_frozen(always=True)
        fitted = complete or (self._with_its_model and not self._watch.changed())
        flaw = "" if fitted or self._model_fits_state() else "trained"
        if self._shared.frozen and self._untrained not in (b"", self._shared.untrained_digest()):
            flaw = "frozen"
        flaws = set(self._model.ownership.ranks.all_gather(flaw, str)) - {""}
        if "frozen" in flaws:
            raise MismatchError(
                "the model's frozen parameters are not those with which the state of SparseDiLoCo "
                "was saved. Load the same base model, in the same dtype"
            )
        if flaws and not self._as_newcomer:
            raise MismatchError(
                "the model does not hold the weights that were saved with the state of "
                "SparseDiLoCo. Load them too, or load the state with as_newcomer=True, which gives "
                "the model the shared weights"
            )
        self._resumed = False
        if not complete:
            self._watch.unmark()
        if flaws:
            self._model.restart()

    def _model_fits_state(self) -> bool:
        """Whether the model can be the one that was saved with the state, judged by a sample."""
        layouts = self._shared.layouts
        if self._private.progress.unsent or self._alpha:
            moved = Movement.of_ranks([Movement.of(Samples.of(e, e.live(), None)) for e in layouts])
            return moved.tolerance(math.hypot(*self._private.usual)) == math.inf
        # Right after a round the model holds the anchor, though it may have been saved in 16 bits.
        samples = chain(*(sampled(each.samples, each.anchor, each.live()) for each in layouts))
        return all((m.abs() <= 2**-7 * a.abs() + 2**-24).all() for _, a, m in samples)
