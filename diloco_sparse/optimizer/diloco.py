"""`SparseDiLoCo`: when rounds happen, and all that a user calls."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from diloco_sparse import compress, naming, shards
from diloco_sparse.compress.surplus import InnerLoop
from diloco_sparse.errors import WaitTimeoutError, logger, require_count, require_number
from diloco_sparse.kernels.device import Storage
from diloco_sparse.keys import KeySource
from diloco_sparse.optimizer import arguments, checkpoint, heal
from diloco_sparse.optimizer.inner import Inner, Schedules
from diloco_sparse.optimizer.island import Island, Options
from diloco_sparse.optimizer.live_model import LiveModel, Loads
from diloco_sparse.optimizer.pace import Balance, StepPlan
from diloco_sparse.optimizer.publishing import Publishing
from diloco_sparse.optimizer.report import RoundReport
from diloco_sparse.optimizer.round import Advice, Round, local_weights
from diloco_sparse.optimizer.state import PrivateState
from diloco_sparse.patches.models import files_beside
from diloco_sparse.ranks import Ownership
from diloco_sparse.transport.base import Alone, Behind, Deadline, Ended, Outcome, Transport
from diloco_sparse.transport.bucket import Bucket
from diloco_sparse.transport.quorum import MAX_INTRO, MAX_STEPS, MAX_WEIGHT, MIN_WEIGHT, Stage

if TYPE_CHECKING:
    from torchft import Manager

    from diloco_sparse.patches import Publisher

_SCRUB_ROUNDS = 32
"""In this many rounds, all of the inner optimizer's state is checked once."""


class SparseDiLoCo:
    """DiLoCo that sends only what the forward pass can see, and keeps the rest as error feedback.

    A drop-in for `torchft.local_sgd.DiLoCo`. Inside the `with` block, rounds run within
    `inner_optimizer.step()`. With a Bucket or a Manager, a round that fails is tried again there,
    and an island that is behind catches up there.

    Args:
        manager: A `Bucket`, a torchft `Manager` with `use_async_quorum=False`, or a process group
            with one rank for each island. A process group has no fault tolerance.
        model_fragments: The modules to sync. Each round syncs one, in turn.
        inner_optimizer: The optimizer whose steps are counted, or a list that steps together.
        outer_optimizer: None for the library's own outer step, which aims at the result of one
            optimizer on all islands' batches. Otherwise one for all fragments, or a list with one
            for each. It steps the shared weights in FP32, by the plain mean of the updates.
        sync_every: Inner steps in which every fragment is synced once. Islands may differ.
        backup_device: Where the anchor, the residual and the outer state lie. By default that is
            the model's GPU if they fit there, and otherwise the host.
        pin_memory: Whether to pin what crosses the bus, if they lie on the host.
        use_bucketization: Like the next two it has no effect, as there is no dense all-reduce.
        fragment_sync_delay: How many steps early a fragment is sent, so that coding and the
            exchange run behind training. Set the attribute `overlapping` to False for a run's last
            round, or `finish` needs one more for those steps.
        fragment_update_alpha: The share of the local weights that is kept after a round.
        compressor: "visible", "pulse", "dense", "topk", or an instance of a compressor.
        name: The island's lasting name. By default the Manager's `replica_id`, or the rank.
            A `Bucket` needs one.
        on_round: Called on the training thread after each attempt at a round. If it has a method
            `record_settings`, that is first given `settings`.
        weight: This island's weight in the mean, or a function that gives it once a round.
        key: The shared key, as 32 bytes or the path of a key file. By default it is read from
            `$DILOCO_SPARSE_KEY` or `$DILOCO_SPARSE_KEY_FILE`. A remote bucket needs one, or the
            word "none" to be written without.
        max_wait: Seconds after which a round stops waiting and raises `WaitTimeoutError`.
        reject_outliers: Whether an update that is far larger than both its peers' and the island's
            own past ones sits the round out. All islands must choose alike.
        balance_steps: Whether a slow island takes fewer inner steps, so that it reaches each round
            with the fastest. A `weight` that is a number is scaled to the steps taken. All islands
            must choose alike.
        max_staleness: How many syncs of the whole model an island's steps may miss and still
            count. By default they always count, as do those of an overlap, but for steps from
            before the island met the run, which may miss 4. With 0 all are dropped, as in torchft.
    """

    def __init__(
        self,
        manager: "Bucket | Manager | dist.ProcessGroup | Transport",
        model_fragments: Sequence[nn.Module],
        inner_optimizer: Optimizer | Sequence[Optimizer],
        outer_optimizer: Optimizer | Sequence[Optimizer] | None = None,
        sync_every: int = 8,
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
        balance_steps: bool = False,
        max_staleness: int | None = None,
    ) -> None:
        modules = arguments.modules(model_fragments)
        self._period = arguments.period(sync_every, len(modules), fragment_sync_delay)
        self._alpha = require_number("fragment_update_alpha", fragment_update_alpha, 0, 1)
        require_number("max_wait", max_wait, 0)
        self._delay, self.overlapping = fragment_sync_delay, True
        self._weight = weight if callable(weight) else _checked_weight(weight)
        inner = inner_optimizer if isinstance(inner_optimizer, Inner) else Inner(inner_optimizer)
        outers = arguments.outer_optimizers(outer_optimizer, len(modules), inner.given)
        rule, secret = compress.resolve(compressor), arguments.key(key, manager)
        if on_round is not None and not callable(on_round):
            raise ValueError(f"on_round must be a function or None, not {on_round!r}")
        device = arguments.backup_device(backup_device)

        if isinstance(manager, Bucket) and name is None:
            raise ValueError("with a Bucket, give each island a lasting name, as in name='paris'")

        shards.reshard(modules)
        self._transport = transport = arguments.transport(manager, modules, fragment_sync_delay)
        if max_staleness is not None:
            max_staleness = require_count("max_staleness", max_staleness, 0, MAX_STEPS)
        self._ranks = ranks = transport.ranks
        ownership = Ownership(ranks, modules)
        nbytes = 8 + 4 * bool(outers) + 4 * bool(fragment_sync_delay)
        storage_for = partial(Storage, each=nbytes, device=device, pin=pin_memory)
        self._shared = arguments.shared_state(ownership, outers, rule, storage_for)
        self._storage, layouts = self._shared.fragment.storage, self._shared.layouts
        if fragment_sync_delay or any(e.params and not e.reaches(e.live()) for e in layouts):
            self._storage.snapshot(max(each.length for each in layouts))
        self._anonymous = name is None and transport.name is None
        if name is None:
            name = transport.name or uuid.uuid4().hex[:12]
        first_ranks_name = ranks.all_gather(arguments.name(name), str)[0]
        loop = InnerLoop(sync_every, inner.muon_parameters(), self._alpha)
        self._private = PrivateState(first_ranks_name, self._shared, loop)
        self._model = LiveModel(inner, ownership, self._shared, self._private)
        self._private.proposed_run = ranks.all_gather(self._private.proposed_run, bytes)[0]
        self._model.watch.require_synced(inner.trained())
        options = Options(secret, max_wait, bool(reject_outliers), max_staleness)
        self._balance = Balance(balance_steps, self._period, self._delay)
        self._island = island = Island(self._model, transport, self._balance, options)
        for index, module in enumerate(modules):
            self.require_same(naming.settings(module, f"{index}/" if len(modules) > 1 else ""))
        if len(modules) == 1:
            self.describe(modules[0])
        self._loads, self._advice = Loads(self._model, island.guard), Advice(island)
        self._modules, self._on_round = modules, on_round
        self._publishing = Publishing(island)
        self._round: Round | None = None
        """The round under way. Between steps there is one only with overlap."""
        self._entered = self._interrupted = self._inside = self._caught_up = False
        self._has_stepped = self._unfinished = False
        """The latter is whether steps have been taken since the last `finish`, save or error."""
        self._deadline: Deadline | None = None
        self._settings = {
            "compressor": type(rule).__name__.lower(),
            "compressor_settings": rule.settings(),
            "sync_every": sync_every,
            "fragments": len(modules),
            "fragment_sync_delay": fragment_sync_delay,
            "fragment_update_alpha": self._alpha,
            "balance_steps": balance_steps,
            "max_staleness": max_staleness,
        }
        if callable(record := getattr(on_round, "record_settings", None)):
            record(self.settings)

    def __enter__(self) -> Self:
        self._model.inner.attach(self._before_step, self._after_step)
        self._entered = self._inside = True
        if self._publishing.publishers:  # The first step may wait for a worker that needs weights.
            self.catch_up()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Call `finish`, unless there was an error, or the state was saved after the last step."""
        try:
            if self._unfinished and error_type is None:
                self.finish()
        finally:
            self._model.inner.detach()
            if self._round is not None:
                self._round.pause()
            self._inside = self._caught_up = self._unfinished = False
            self._transport.leave()
            wait(self._island.guard.readers)  # Their threads would not hold up an exit.

    @property
    def settings(self) -> Mapping[str, object]:
        """The compressor, the schedule and the outer step, as plain values for a logger."""
        return self._settings | {"outer": self._shared.outers[0].describe()}

    @property
    def name(self) -> str:
        """The island's name."""
        return self._private.name

    @property
    def ranks(self) -> int:
        """How many ranks the island has."""
        return self._ranks.size

    @property
    def round(self) -> int:
        """How many rounds the shared weights have taken."""
        return self._shared.round

    @property
    def inner_steps(self) -> int:
        """The inner steps since the last round. Under `balance_steps` or `plan`, as counted."""
        return self._private.progress.steps

    @property
    def run_id(self) -> str | None:
        """The run's random id, which islands agree on when they first meet. None until then."""
        return self._private.run.hex() or None

    @staticmethod
    def warm_up(compressor: str | compress.Compressor = "visible") -> None:
        """Compile the CPU kernels now, so that no island has to wait for that in a round."""
        model = nn.ParameterList([torch.ones(64, 64), torch.ones(64)])
        rule = compress.resolve(compressor)
        inner = torch.optim.SGD(model.parameters())
        outer = torch.optim.SGD([{"params": model[0], "momentum": 0.9}, {"params": model[1]}])
        with SparseDiLoCo(Alone(), [model], inner, outer, 1, compressor=type(rule)(), key="none"):
            for parameter in model:
                parameter.grad = torch.ones_like(parameter)
            inner.step()

    def require_same(self, settings: Mapping[str, str]) -> None:
        """Add settings of your own, by label, to those that islands compare when they meet.

        An island that differs is refused, as it is for another compressor. Call this before the
        first step and before `catch_up`, as a bucket compares settings only once.
        """
        self._island.fixed.update({str(k): str(text) for k, text in settings.items()})

    def describe(self, model: nn.Module, tokenizer: Any = None) -> None:
        """Have the bucket keep a transformers or peft model's config and tokenizer, for `export`.

        A lone fragment needs no call, if its tokenizer lies where it was loaded from.
        """
        if self._transport.has_log and self._ranks.rank == 0:
            self._island.files = files_beside(model, tokenizer)

    def introduce(self, text: str) -> None:
        """Give the other islands a short text, which their reports have from the next round on.

        All ranks call this together, and the first one's text counts.
        """
        if len(text) > MAX_INTRO:
            raise ValueError(f"text has {len(text)} characters, and at most {MAX_INTRO} fit")
        self._private.introduction = self._ranks.all_gather(text, str)[0]

    def plan(self, steps: int, batch_size: int = 1) -> None:
        """Say how many inner steps this island has still to take, so that all end together.

        The island whose plan needs the most rounds takes `sync_every` steps for each sync, and the
        others spread their steps over as many rounds. Within a round every sample counts equally.
        Call it on every island, after any `load_state_dict`. The first step, or `catch_up`, then
        waits for as many islands as a round needs.

        Args:
            steps: The steps from now until `finish`. A later call replaces the number.
            batch_size: The samples or tokens in one step, over all ranks of the island.
        """
        if self._balance.enabled:
            raise ValueError("with balance_steps, speed decides an island's steps, and no plan can")
        plan = self._balance.plan
        plan.batch_size = require_count("batch_size", batch_size, 1, MAX_STEPS)
        plan.left = require_count("steps", steps, 0, MAX_STEPS)

    def finish(self) -> None:
        """Sync what has been trained since the last round. Call it on every island.

        It returns when all islands in the quorum have finished, each with the same weights. Until
        then this one keeps answering rounds without contributing, so that nobody waits for it.
        """
        if not self._entered and not self._private.progress.begun:
            raise RuntimeError("no step was counted: train inside `with SparseDiLoCo(...)`")
        self._balance.plan.left, self._unfinished = 0, False
        self._before_step()
        self._shared.hash_frozen(always=True)
        progress = self._private.progress
        if self._round is not None:
            self._complete(self._alpha)
        while True:
            self._open(Stage.FINISHING if progress.unsent else Stage.DONE)
            if isinstance(self._complete(alpha=0.0), Ended):
                break
        progress.steps, self._balance.plan = 0, StepPlan()
        self._model.restart()
        self._model.watch.mark()
        self._publishing.finish(self.round, self.run_id)
        with self._waiting() as deadline:
            self._transport.flush(deadline)
        if not self._inside:
            self._transport.leave()

    def catch_up(self) -> None:
        """Take the rounds that a bucket holds beyond this island's, and give the model the result.

        The first inner step does so too. Call this to have `round` and the weights before that.
        It also meets the other islands, after a first `plan`. While a round is due or under way,
        it does nothing.
        """
        self._caught_up = False
        self._before_step()

    def retry_round(self) -> bool:
        """Run the round that is due, if an error cut it short, and return whether there was one.

        The next inner step would take it up too, but would add its own movement to the update.
        """
        if self._private.progress.steps < self._period:
            return False
        self._before_step()
        self._advance()
        return True

    def publish_to(self, publisher: "Publisher", model: nn.Module | None = None) -> None:
        """Publish the starting weights and each committed round, with the round as the step.

        Call it on every island. Of a round's members the one with the lowest name publishes, so
        another takes over if it dies. `finish` returns once the store has the last round. With
        several fragments, `model` must hold them all. Its frozen weights must not be written to.
        """
        if model is None and len(self._modules) > 1:
            raise ValueError("with several fragments, publish_to needs the whole model")
        self._publishing.add(publisher, self._modules[0] if model is None else model)
        if self._inside:
            self.catch_up()

    def interrupt(self) -> None:
        """End the present wait for islands, or else the next one, with `WaitTimeoutError`.

        It is safe to call from a signal handler or another thread.
        """
        self._interrupted = True
        current = self._round
        if (deadline := current.deadline if current else self._deadline) is not None:
            deadline.interrupted = True

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        """A block within which the model holds the shared weights, for evaluation or export.

        Where the local weights differ, a copy of them waits beside the state meanwhile. All
        ranks of an island enter it together.
        """
        self._storage.wait()
        (inner := self._model.inner).fetch()
        with self._model.shared_weights():
            inner.store()
            yield
        inner.store()  # It takes all ranks, so after an error on one it would hang.

    def state_dict(self) -> dict[str, Any]:
        """This island's state, at any step. As with a module, its tensors are not copies.

        Save the model and the inner optimizer beside it.
        """
        current = self._round
        if self._transport.healing:
            return {}  # The user registered this with the Manager, but no residual may travel.
        if not self._private.progress.begun:
            self._shared.capture(self._transport.first_round())
        in_flight = current.own if current is not None and current.own.in_flight else None
        self._unfinished = False
        self._shared.hash_frozen()
        return checkpoint.nest(checkpoint.save(self._island, in_flight), self._ranks)

    def load_state_dict(self, state_dict: Mapping[str, Any], *, as_newcomer: bool = False) -> bool:
        """Load what `state_dict` returned, or raise and change nothing. The model is not touched.

        The state must be this island's own, and the model that was saved with it must be loaded
        before the next step. With `as_newcomer` neither need hold: the model is given the shared
        weights, and another island's residual is left out. Returns whether the state is its own.
        Another number of ranks takes the states of all the earlier ones, merged by `|`.

        If the bucket holds a fork, another run's state counts as no state. The next step, or
        `catch_up`, then resets the inner optimizer and takes torch's schedulers to the fork.
        """
        if self._transport.healing:
            return False  # See `state_dict`.
        if self._round is not None:
            self._round.pause()
        state_dict = checkpoint.unnest(state_dict, self._island)
        own = self._anonymous or state_dict.get("name") == self.name
        in_flight, untrained = checkpoint.load(
            self._island, state_dict, own=own, as_newcomer=as_newcomer
        )
        if self._private.rewind is not None:
            logger.warning("%r leaves its checkpoint's run, and goes on at the fork", self.name)
            own, as_newcomer = False, True
        self._loads.note_resume(untrained, as_newcomer)
        if own:
            self._private.name = str(state_dict.get("name"))
        self._round = Round(self._island, Stage.TRAINING, *in_flight) if in_flight else None
        self._caught_up = False
        return own

    def _before_step(self) -> None:
        if self._model.watch.showing_shared:
            raise RuntimeError("training cannot go on inside `with diloco.shared_weights()`")
        self._storage.wait()
        if self._private.progress.begun:
            self._loads.check(in_round=self._round is not None)
        else:
            self._loads.begin(self._transport.first_round())
        if (share := self._private.rewind) is not None:  # By now all that was saved is loaded.
            self._private.rewind = None
            self._model.inner.reset()
            self._model.inner.schedules.rewind(share)
            Schedules([outer.optimizer for outer in self._shared.outers]).rewind(share)
        plan = self._balance.plan
        # Steps that lie behind have a round coming, which tells the plans too.
        meets = plan.left and not (plan.met or self._private.progress.unsent or self._round)
        if meets:
            plan.announce(0, self._period)
        # An update that is due comes first: the round may have taken it before a restart.
        if not self._caught_up and self._round is None and self.inner_steps < self._period:
            with self._waiting() as deadline:
                self._island.catch_up(None, deadline)
            self._caught_up = True
            self._balance.resume()
        if meets:
            self._meet()
        # An attempt in the background uses the ranks' group too.
        if self._publishing.publishers and (self._round is None or self._round.background is None):
            self._publishing.begin(self.round, self.run_id)

    def _meet(self) -> None:
        """Hear the others' plans. That takes no round, unless they are training already."""
        with self._waiting() as deadline:
            outlooks = self._transport.read_plans(self._island, deadline)
        if outlooks is not None:
            self._island.follow_plans(outlooks)
        while outlooks is None:
            self._round = Round(self._island, Stage.MEETING)
            if not isinstance(self._complete(alpha=0.0), Behind):
                break
        self._model.watch.note_versions()
        self._balance.resume()

    @contextmanager
    def _waiting(self, deadline: Deadline | None = None) -> Iterator[Deadline]:
        """A wait that `max_wait` or `interrupt` ends, even an `interrupt` from before it."""
        self._model.inner.fetch()  # What is waited for may move the weights on from where they are.
        deadline = deadline or Deadline(self.name, self.round + 1, self._island.options.max_wait)
        deadline.start()
        self._deadline = deadline
        deadline.interrupted |= self._interrupted
        try:
            yield deadline
        except WaitTimeoutError:
            self._interrupted = False
            raise

    def _after_step(self, steps: int, optimizer: Optimizer) -> None:
        progress, balance = self._private.progress, self._balance
        self._unfinished, progress.untouched = False, {}
        if not self._has_stepped:
            heal.flatten_user_state(self._transport)  # Refuse now what no heal could carry.
            self._model.note_first_step()
            self._has_stepped = True
        if steps and not (balance.plan.met or balance.enabled):
            position = self.round * self._period + progress.steps + steps
            self._model.inner.schedules.follow(self._private.missed * self._period, position)
        if self._island.stretches:
            self._model.note_decay(optimizer)
        self._transport.note_step()
        progress.steps += balance.count(steps, self.round, progress.steps)
        progress.unsent.update(range(len(self._shared.fragments)))
        self._model.watch.note_versions()
        if steps and progress.steps >= self._period - self._delay * self.overlapping:
            self._advance()
        # Under a plan, one step may count for more than is left of its round.
        while steps and (owed := balance.owed(self.round, progress.steps)):
            progress.steps += owed
            if progress.steps >= self._period:
                self._advance()
        balance.resume()
        self._unfinished = True

    def _advance(self) -> None:
        """Run the round if it is due. With overlap, start it in the background before that."""
        progress = self._private.progress
        due = progress.steps >= self._period
        try:
            current = self._round or self._open(Stage.TRAINING, snapshot=not due)
            if not due:
                current.start_in_background()
            # An island that has caught up comes again if it has kept its steps, or is waited for.
            while due and isinstance(self._complete(self._alpha), Behind):
                if due := bool(progress.unsent) or not self._transport.has_log:
                    self._open(Stage.TRAINING, weight=current.own.weight or None)
        finally:
            self._model.watch.note_versions()

    def _open(self, stage: Stage, *, snapshot: bool = False, weight: float | None = None) -> Round:
        """Begin a round with the weights as they are now."""
        (inner := self._model.inner).fetch()
        self._model.watch.require_same_parameters()
        self._model.watch.require_synced(inner.trained())
        self._shared.hash_frozen(always=self.round.bit_count() == 1)
        if self._shared.fragment_index not in self._private.progress.unsent:
            weight = 0.0
        else:
            weight = self._next_weight() if weight is None else weight
            self._model.require_visible_steps()
        # A second moment can overflow and freeze its weights, which then stay finite.
        if inner.scrub(self.round % _SCRUB_ROUNDS, _SCRUB_ROUNDS):
            logger.warning("%r reset inner optimizer state that was not finite", self.name)
        local = local_weights(self._island, weight, snapshot=snapshot)
        until_round = self._period - self._private.progress.steps
        self._balance.plan.announce(until_round * (stage is Stage.TRAINING), self._period)
        self._round = Round(self._island, stage, local, weight)
        return self._round

    def _next_weight(self) -> float:
        """The island's weight in the mean. A function is taken to measure the work itself."""
        balance = self._balance
        if callable(self._weight):
            weight = _checked_weight(self._weight())
        else:
            weight = self._weight * balance.share * balance.plan.batch_share
        if not self._island.stretches:  # A raw movement is in proportion to its steps.
            weight /= balance.plan.share
        return weight and min(max(weight, MIN_WEIGHT), MAX_WEIGHT)

    def _complete(self, alpha: float) -> Outcome | None:
        """Run the open round to its end."""
        current = self._round
        assert current is not None
        try:
            with self._waiting(current.deadline):
                for error in current.attempts(alpha):
                    if error is None:  # Before the announcement: `on_round` may save the state.
                        self._round = None
                    self._announce(current, error)
        finally:
            if (unfinished := self._round) is not None:
                unfinished.pause()
                # A round without a snapshot is dropped, and opened again from newer weights.
                self._round = unfinished if unfinished.own.in_flight else None
        return current.outcome

    def _announce(self, round: Round, error: Exception | None) -> None:
        """Publish a committed round, and report any attempt."""
        try:
            if error is None and self._publishing.publishers:
                leads = round.own.quorum.members[0].name == self.name
                self._publishing.after_round(self.round, self.run_id, leads=leads)
        finally:  # The round stands even if it cannot be published.
            report = round.report(error)
            if error is None:
                self._advice.consider(round.own.quorum, report)
            if self._on_round is not None:
                self._on_round(report)


def _checked_weight(given: Any) -> float:
    value = given.item() if hasattr(given, "item") else given
    if value != 0:
        require_number("weight, unless it is 0,", value, MIN_WEIGHT, MAX_WEIGHT)
    return float(value)
