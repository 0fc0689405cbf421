"""`SparseDiLoCo`: when rounds happen, and all that a user calls."""

import logging
import math
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from diloco_sparse import compress, shards
from diloco_sparse.compress.rule import require_number
from diloco_sparse.errors import WaitTimeoutError
from diloco_sparse.optimizer import arguments, checkpoint, movement
from diloco_sparse.optimizer.advice import Advice
from diloco_sparse.optimizer.checkpoint import Progress
from diloco_sparse.optimizer.focus import refocus
from diloco_sparse.optimizer.inner import Inner
from diloco_sparse.optimizer.meeting import Stage, fixed_terms
from diloco_sparse.optimizer.model import build_fragments
from diloco_sparse.optimizer.ranks import Ranks
from diloco_sparse.optimizer.report import RoundReport
from diloco_sparse.optimizer.round import Island, Round
from diloco_sparse.optimizer.showing import shared_in_model
from diloco_sparse.optimizer.state import State
from diloco_sparse.optimizer.storage import Storage
from diloco_sparse.optimizer.watch import Watch
from diloco_sparse.optimizer.weight import samples
from diloco_sparse.patches.publisher import Publisher
from diloco_sparse.wire.keys import KeySource, load_key

if TYPE_CHECKING:
    from torchft import Manager

logger = logging.getLogger("diloco_sparse")

_SCRUB_ROUNDS = 32
"""In this many rounds, all of the inner optimizer's state is checked once."""


class SparseDiLoCo:
    """DiLoCo that sends only what the forward pass can see, and keeps the rest as error feedback.

    A drop-in for `torchft.local_sgd.DiLoCo`. Inside the `with` block, rounds run within
    `inner_optimizer.step()`. With a Manager, a round that fails is tried again there, and an
    island that is behind catches up there.

    Args:
        manager: A torchft `Manager` with `use_async_quorum=False`, or a process group with one
            rank for each island. A process group has no fault tolerance.
        model_fragments: The modules to sync. Each round syncs one, in turn.
        inner_optimizer: Whose steps are counted; or a list of those that step together.
        outer_optimizer: One for all fragments, or a list with one for each. It steps the shared
            weights, in FP32.
        sync_every: Inner steps in which every fragment is synced once. Islands may differ.
        backup_device: Where the anchor, the residual and the outer state lie. None is the host.
        pin_memory: Whether to pin them on the host, if the model is on a GPU.
        use_bucketization: No effect: there is no dense all-reduce to tune.
        bucket_cap_mb: No effect.
        should_quantize: No effect.
        fragment_sync_delay: How many steps early a fragment is sent, so that coding and the
            exchange run behind training.
        fragment_update_alpha: The share of the local weights that is kept after a round.
        compressor: "visible", "pulse", "dense", "topk", or an instance of their classes.
        name: The island's lasting name. By default the Manager's `replica_id`, or the rank.
        on_round: Called on the training thread after each attempt at a round.
        weight: Of this island's update in the mean; or a function that is asked once a round.
        key: The shared key, as 32 bytes or the path of a key file. By default it is read from
            `$DILOCO_SPARSE_KEY` or `$DILOCO_SPARSE_KEY_FILE`. Without one, nothing is sealed.
        max_wait: Seconds after which a round stops waiting and raises `WaitTimeoutError`.
        reject_outliers: Whether an update that is far larger than both its peers' and the island's
            own past ones sits the round out. All islands must choose alike.
    """

    def __init__(
        self,
        manager: "Manager | dist.ProcessGroup",
        model_fragments: Sequence[nn.Module],
        inner_optimizer: Optimizer | Sequence[Optimizer],
        outer_optimizer: Optimizer | Sequence[Optimizer],
        sync_every: int,
        backup_device: torch.device | str | None = None,
        pin_memory: bool = True,
        use_bucketization: bool = False,
        bucket_cap_mb: int | None = None,
        should_quantize: bool = False,
        fragment_sync_delay: int = 0,
        fragment_update_alpha: float = 0.0,
        *,
        compressor: str | compress.Compressor = "visible",
        name: str | None = None,
        on_round: Callable[[RoundReport], object] | None = None,
        weight: float | Callable[[], float] = 1.0,
        key: KeySource = None,
        max_wait: float = 3600.0,
        reject_outliers: bool = True,
    ) -> None:
        modules = arguments.modules(model_fragments)
        self._period = arguments.period(sync_every, len(modules), fragment_sync_delay)
        require_number("fragment_update_alpha", fragment_update_alpha, 0, 1)
        require_number("max_wait", max_wait, 0)
        self._delay, self._alpha = fragment_sync_delay, float(fragment_update_alpha)
        self._weight = weight if callable(weight) else arguments.weight(weight)
        inners = arguments.optimizers("inner_optimizer", inner_optimizer)
        outers = arguments.outer_optimizers(outer_optimizer, len(modules), inners)
        rule, secret = compress.resolve(compressor), load_key(key)
        if on_round is not None and not callable(on_round):
            raise ValueError(f"on_round must be a function or None, not {on_round!r}")
        device = arguments.backup_device(backup_device)
        storage = Storage.for_model(modules, device, pin=pin_memory)

        shards.reshard(modules)
        link = arguments.link(manager, modules, fragment_sync_delay)
        self._ranks = ranks = Ranks(link.team, modules)
        parts = build_fragments(modules, outers, rule, storage, ranks)
        arguments.warn_of_traps(manager, modules, inners, fragment_sync_delay)
        self._anonymous = name is None and link.name is None
        name = arguments.name(link.name or uuid.uuid4().hex[:12] if name is None else name)
        self._state = state = State(link.team.gather(name, str)[0], *parts)
        self._inner = Inner(inners, self._before_step, self._after_step)
        self._watch = Watch(modules)
        terms = fixed_terms(state, rule, link.team.size)
        self._island = Island(
            state=state,
            link=link,
            ranks=ranks,
            key=secret,
            terms=terms | {"setting reject_outliers": str(bool(reject_outliers))},
            max_wait=max_wait,
            sync_every=int(sync_every),
            reject_outliers=reject_outliers,
            inner=self._inner,
            advice=Advice(),
            report=on_round or (lambda _: None),
            recover=self._recover,
            publish=self._publish,
            restarted=self._restarted,
        )
        self._progress = Progress()
        self._modules = modules
        self._publishers: list[tuple[Publisher, nn.Module]] = []
        self._round: Round | None = None
        """The round under way. Between steps there is one only with overlap."""
        self._entered = self._showing_shared = self._checked_rounding = self._interrupted = False
        self._resumed: Literal["with its model", "alone"] | None = None
        """How a state has been loaded since the last step, if one has."""

    def __enter__(self) -> Self:
        self._inner.attach()
        self._entered = True
        return self

    def __exit__(self, *_: object) -> None:
        """Stop counting steps. This starts no communication; `finish` does."""
        self._inner.detach()
        if self._round is not None:
            self._round.pause()

    @property
    def round(self) -> int:
        """How many rounds the shared weights have taken."""
        return self._state.round

    @property
    def run_id(self) -> str | None:
        """The run's random id, which islands agree on when they first meet. None until then."""
        return self._state.run.hex() or None

    def require_same(self, settings: Mapping[str, str]) -> None:
        """Add settings of your own, by label, to those that islands compare when they meet.

        An island that differs is refused, as it is for another compressor.
        """
        self._island.terms.update({str(label): str(text) for label, text in settings.items()})

    def finish(self) -> None:
        """Sync what has been trained since the last round. Call it on every island.

        It returns when all islands in the quorum have finished, each with the same weights. Until
        then this one keeps answering rounds without contributing, so that nobody waits for it.
        """
        if not self._entered and not self._progress.begun:
            raise RuntimeError("no step was counted: train inside `with SparseDiLoCo(...)`")
        self._before_step()
        progress = self._progress
        if self._round is not None:
            self._complete(self._alpha)
        while True:
            sends = self._state.fragment_index in progress.unsent
            self._open(Stage.FINISHING if progress.unsent else Stage.DONE, sends=sends)
            if not self._complete(alpha=0.0):
                break
        progress.steps = 0
        self._state.restart()
        self._ranks.refresh()
        self._restarted()
        self._watch.mark()
        for publisher, _ in self._publishers:
            publisher.flush()

    def publish_to(self, publisher: Publisher, model: nn.Module | None = None) -> None:
        """Publish the shared weights after each committed round, with the round as the step.

        Call it on every island. Of a round's members the one with the lowest name publishes, so
        another takes over if it dies. With several fragments, `model` must hold them all.
        """
        if model is None and len(self._modules) > 1:
            raise ValueError("with several fragments, publish_to needs the whole model")
        self._publishers.append((publisher, self._modules[0] if model is None else model))

    def interrupt(self) -> None:
        """End the present wait for islands, or else the next one, with `WaitTimeoutError`.

        It is safe to call from a signal handler or another thread.
        """
        self._interrupted = True
        if (current := self._round) is not None:
            current.patience.interrupted = True

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """Within this block the model holds the shared weights, for evaluation or export.

        In the middle of a round, a copy of the local weights waits on the host meanwhile. All
        ranks of an island enter it together.
        """
        if not self._progress.begun or self._showing_shared:
            yield
            return
        self._showing_shared = self._watch.paused = True
        try:
            guarded = self._inner.rewrites_weights
            with self._inner.evaluating(), shared_in_model(self._state, self._ranks, guarded):
                yield
        finally:
            self._showing_shared = self._watch.paused = False
            self._watch.note_versions()

    def state_dict(self) -> dict[str, Any]:
        """This island's state, at any step. As with a module, its tensors are not copies.

        Save the model, the inner optimizer and the Manager beside it.
        """
        current, in_flight = self._round, None
        if current is not None and current.healing:
            return {}  # The user registered this with the Manager, but no residual may travel.
        if not self._progress.begun:
            self._state.capture(self._island.link.first_round())
        if current is not None and current.source is not None and current.in_flight:
            in_flight = current.source, current.weight
        return checkpoint.nest(
            checkpoint.save(self._state, self._progress, in_flight), self._ranks.team
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `state_dict` returned, or raise and change nothing. The model is not touched.

        From another island's state, the residual is left out: only its owner may send it.
        """
        if self._round is not None:
            if self._round.healing:
                return  # See `state_dict`.
            self._round.pause()
        state_dict = checkpoint.unnest(state_dict, self._ranks.team)
        owner = state_dict.get("name")
        own = self._anonymous or owner == self._state.name
        self._progress, in_flight = checkpoint.load(self._state, state_dict, own=own)
        self._resumed = None
        if self._progress.begun:
            self._state.start()
            self._watch.follow_loads()
            exact = not self._alpha and self._model_fits_state()
            self._resumed = "with its model" if exact else "alone"
        self._watch.unmark()
        if own:
            self._state.name = str(owner)
        self._round = in_flight and Round(self._island, *in_flight, Stage.TRAINING)

    def _before_step(self) -> None:
        if self._showing_shared:
            raise RuntimeError("training cannot go on inside `with diloco.shared_weights()`")
        # The start is taken late, so that weights loaded after the wrapper was built count.
        if not self._progress.begun:
            self._watch.require_same_parameters()
            self._state.capture(self._island.link.first_round())
            self._progress.begun = True
            self._state.start()
            self._watch.follow_loads()
        else:
            if self._resumed:
                self._check_resumed_model()
            if loaded := self._watch.changed():
                self._start_from_loaded(loaded)
        self._watch.unmark()

    def _start_from_loaded(self, loaded: Mapping[Tensor, str]) -> None:
        """Take loaded weights as a new start. Sent as movement, they would be amplified."""
        if self._progress.unsent or self._round is not None:
            raise RuntimeError(
                f"parameter {next(iter(loaded.values()))!r} was loaded in the middle of training. "
                "Call finish() on every island before you load new weights, or load the state of "
                "SparseDiLoCo that was saved with them"
            )
        self._watch.require_same_parameters()
        differing = {
            weight.parameter
            for weight in self._state.weights.values()
            if weight.parameter in loaded
            and not torch.equal(weight.local, weight.anchor.to(weight.local))
        }
        if differing:
            with self._state.changing():
                self._state.recapture(differing)
            self._inner.rebase()
            logger.warning("%r starts again from weights that were loaded", self._state.name)

    def _model_fits_state(self) -> bool:
        """Whether the model can be the one that was saved with the state, judged by a sample."""
        sampled = samples({weight: weight.local for weight in self._state.weights.values()})
        if self._progress.unsent or self._alpha:
            moved = movement.measure([(s, w.anchor.numel()) for w, s in sampled.items()], [])
            return movement.tolerance(moved, math.hypot(*self._state.usual)) == math.inf
        # Right after a round it holds the anchor, which may have been saved in 16 bits.
        return all(
            (abs(sample.movement) <= 2**-7 * abs(sample.anchor) + 2**-24).all()
            for sample in sampled.values()
        )

    def _check_resumed_model(self) -> None:
        """Give the model the shared weights if it was not loaded along with the state."""
        # A load that follows a whole resume is a new start, and no part of the resume.
        whole = self._resumed == "with its model" and not self._progress.unsent
        self._resumed = None
        if not whole:
            self._watch.unmark()
        if not all(self._ranks.team.gather(whole or self._model_fits_state(), bool)):
            warnings.warn(
                "the model does not hold the weights that were saved with the loaded state of "
                "SparseDiLoCo, and is given the shared weights. To train on from other weights, "
                "call finish() and then load them",
                stacklevel=2,
            )
            self._state.restart()
            self._ranks.refresh()
            self._restarted()

    def _after_step(self, steps: int) -> None:
        try:
            self._count(steps)
        finally:
            self._watch.note_versions()

    def _count(self, steps: int) -> None:
        progress = self._progress
        progress.steps += steps
        progress.unsent.update(range(len(self._state.fragments)))
        if not steps or progress.steps < self._period - self._delay:
            return
        if self._round is None:
            self._open(Stage.TRAINING, sends=True, snapshot=progress.steps < self._period)
        assert self._round is not None
        if progress.steps >= self._period:
            self._complete(self._alpha)
        else:
            self._round.launch()

    def _open(self, stage: Stage, *, sends: bool, snapshot: bool = False) -> None:
        self._watch.require_same_parameters()
        weight = self._weight if sends else 0.0
        weight = arguments.weight(weight()) if callable(weight) else weight
        if sends and not self._checked_rounding:
            self._checked_rounding = True
            self._warn_if_steps_round_away()
        # A second moment can overflow and freeze its weights, which then stay finite.
        if self._inner.scrub(self.round % _SCRUB_ROUNDS, _SCRUB_ROUNDS):
            logger.warning("%r reset inner optimizer state that was not finite", self._state.name)
        if weight:
            refocus(self._state.fragment.weights, self._state.turn, self._inner.squared_gradient)
        source = self._state.fragment.source(snapshot=snapshot) if weight else None
        self._round = Round(self._island, source, weight, stage)

    def _complete(self, alpha: float) -> bool:
        def committed() -> None:
            self._round = None
            self._progress.steps %= self._period
            self._progress.unsent.discard((self.round - 1) % len(self._state.fragments))

        assert self._round is not None
        self._round.patience.interrupted |= self._interrupted
        try:
            return self._round.complete(alpha, committed)
        except WaitTimeoutError:
            self._interrupted = False
            raise
        finally:
            if (unfinished := self._round) is not None:
                unfinished.pause()
                # Without a snapshot it is made anew, from the weights as they will be by then.
                self._round = unfinished if unfinished.in_flight else None

    def _publish(self) -> None:
        for publisher, model in self._publishers:
            with self.shared_weights():
                try:
                    if self._ranks.team.rank == 0 or not self._ranks.replicas:
                        publisher.publish(model, self.round, run=self.run_id)
                finally:
                    # The other ranks wait here, on Gloo, where no NCCL watchdog runs out.
                    self._ranks.team.gather(None, None)

    def _restarted(self) -> None:
        """Note that the model has been given the shared weights."""
        self._progress.unsent.clear()
        self._inner.rebase()
        self._watch.unmark()

    def _recover(self) -> None:
        self._inner.scrub()
        for buffer in self._state.buffers.values():
            if buffer.live.is_floating_point() and buffer.change() is not None:
                buffer.live.nan_to_num_(0.0, 0.0, 0.0)  # It may have no agreed value yet.
        self._state.restart()

    def _warn_if_steps_round_away(self) -> None:
        narrow = [w for w in self._state.fragment.weights if w.parameter.element_size() < 4]
        sampled = samples({weight: weight.local for weight in narrow}).values()
        moved = np.concatenate([[], *(sample.movement != 0 for sample in sampled)])
        if len(moved) and moved.mean() < 0.5:
            warnings.warn(
                f"only {moved.mean():.0%} of the {narrow[0].parameter.dtype} weights moved in a "
                "round: the inner steps round away. Keep the parameters in FP32 and use autocast.",
                stacklevel=2,
            )
