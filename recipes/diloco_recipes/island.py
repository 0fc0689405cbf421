"""An island's optimizers and training loop, as each of its ranks runs them."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from diloco_recipes import models, outputs, runs
from diloco_recipes.corpus import Batch, Cursor, Stream, batched
from diloco_recipes.errors import StoppedError, describe
from diloco_recipes.grpo import Grpo
from diloco_recipes.launch import Halt, Job, OnStep
from diloco_recipes.network import connect, form_groups, local_ranks
from diloco_recipes.records import RunLogger, start_wandb
from diloco_recipes.schema import Config, InnerConfig, Pooled
from diloco_recipes.sites import DataShare, SiteData
from diloco_sparse import SparseDiLoCo, naming, shards
from diloco_sparse.errors import DiLoCoError, FormatError, StoreError, WaitTimeoutError
from diloco_sparse.keys import NO_KEY
from diloco_sparse.ranks import RankGroup

_PASSED_ON = ["fragment_update_alpha", "balance_steps"]
_PASSED_ON += ["max_wait", "max_staleness", "reject_outliers"]

logger = logging.getLogger(__name__)


@dataclass
class _Position:
    """Learning rates, dropout and batches are functions of this, unless the data is streamed."""

    step: int = 0
    tokens: int = 0  # Those trained on since the last round.
    in_round: bool = False  # Release 1 set this if it had not counted the step that began a round.


def train_island(job: Job, on_step: OnStep) -> str:
    """Train to the last round and return the weights' digest, or save a checkpoint and raise."""
    with ExitStack() as stack:
        return _Island(job, on_step, stack).run()


class _Island:
    def __init__(self, job: Job, on_step: OnStep, stack: ExitStack) -> None:
        """Build everything, and resume. `stack` closes what is opened here."""
        config, device = job.config, models.pick_device(job.config, job.slot)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        else:  # Compile now, or it would count as the first round's sync time.
            SparseDiLoCo.warm_up(config.rule(config.compressor))
        groups = form_groups(job, device)
        self.job, self.config, self.on_step, self.ranks = job, config, on_step, groups.ranks
        self.halt, self.sites = Halt(self.ranks), SiteData(job)
        self.checkpoints = outputs.Checkpoints(job.folder / "checkpoints", self.ranks)
        self.position, self.steps_since_round = _Position(), 0
        model, wrapped = models.place_model(config, device, groups)
        self.model, self.inner = model.train(), build_inner(model, config.inner)
        # Pooled training reads each island's part of a stream.
        train, readers = job.corpus.train, len(config.pool) if isinstance(config, Pooled) else 1
        cursors = [Cursor(train, config.seed) for _ in range(readers) if isinstance(train, Stream)]

        peers = connect(job, groups, stack)
        self.log = RunLogger(job, self.ranks, self.sites, self.halt, start_wandb(job, stack))
        backup = {"auto": None, "cpu": "cpu", "cuda": device}[config.backup_device]
        weight = 1.0 if config.weight == "equal" else self._weight
        options = {"backup_device": backup, "weight": weight, "on_round": self.log.on_round}
        self.diloco = diloco = build_diloco(job, peers, wrapped, [*self.inner.values()], **options)
        self.parts: dict[str, Any] = {**self.inner, "diloco": stack.enter_context(diloco)}
        # Of the values that ranks save under one key, a distributed checkpoint keeps one.
        for index, cursor in enumerate(cursors):
            self.parts[f"stream of rank {index * config.ranks + job.rank}"] = cursor
        self.has_ended = self._resume()
        self.sites.introduce(diloco)
        if config.site.bucket is not None:
            diloco.describe(model, models.build_tokenizer(config))
        if job.store is not None:  # Publishing catches up, so it must follow the two calls above.
            publisher = stack.enter_context(outputs.IslandPublisher(job, diloco, self.halt))
            diloco.publish_to(publisher, model)
        if config.site.bucket is not None and not self.has_ended:
            diloco.catch_up()
        self.log.begin(diloco, peers)
        self.halt.catch_sigterm(diloco.interrupt)
        self.task: NextToken | Grpo
        if config.rl.reward is None:
            self.task = NextToken(job, self.ranks, self.sites, model, wrapped, cursors)
        else:
            grpo = Grpo(job, self.sites, model, diloco, publisher, self.log, self.halt.requested)
            self.task = stack.enter_context(grpo.running())

    def run(self) -> str:
        job, halt, attempt = self.job, self.halt, self.halt.attempt
        # After a final checkpoint, other sites have exited, so skip to the export. Local islands
        # all restart, and may need this one in order to catch up.
        finished = self.has_ended and self.config.between_sites
        if not finished and attempt(self._train) and not halt.reasons().signalled:
            finished = self.diloco.round >= self.config.last_round and attempt(self.diloco.finish)
        if not finished:
            self._save_and_raise(None)

        # The model is exported even if a record, an upload or the last evaluation has failed.
        attempt(self._evaluate)
        final, digests = self._state(), list[str]()
        attempt(lambda: digests.append(outputs.weights_digest(self.model)))
        if job.leads:
            attempt(lambda: outputs.export_model(job, self.model, job.run_folder / "model"))
        if self.config.keep_checkpoint and not halt.reasons().failure:
            attempt(lambda: self.checkpoints.save(final, final=True))
        if halt.reasons().failure:
            self._save_and_raise(final)
        return digests[0]

    def _train(self) -> None:
        config, diloco, position, period = self.config, self.diloco, self.position, self.job.period
        if diloco.inner_steps == 0 and not position.in_round:
            position.tokens = 0  # A finished run's checkpoint still has its last round's.
        if position.step == 0:
            self._evaluate()
        # The run ends by round, not by step: an island that catches up skips the rounds it missed.
        while (before := diloco.round) < config.last_round:
            # A schedule follows the run's steps, of which a slow or late island takes only some.
            position.step = max(position.step, diloco.round * period + diloco.inner_steps)
            # Peers may commit a fragment that is in flight, so a stop waits until its round ends.
            in_flight = period - config.delay <= diloco.inner_steps < period
            if self.halt.requested() and not in_flight:
                return
            diloco.overlapping = before + 1 < config.last_round
            if position.in_round:
                position.in_round = False
                self._step()  # There are no gradients, so this only counts the step.
            elif not diloco.retry_round():
                self._backward()
                self._step()
            if before != diloco.round:
                with self.halt.deferring():
                    outputs.remember_run(self.job, diloco.run_id)
            # After the last round, `finish` still needs a weight for what is left.
            if before != diloco.round < config.last_round:
                position.tokens = self.steps_since_round = 0
                if self._has_passed(config.eval_every, before):
                    self._evaluate()
                if self._has_passed(config.checkpoint_every, before):
                    self.checkpoints.save(self._state())

    def _has_passed(self, rounds: int, before: int) -> bool:
        """Whether the run has passed a multiple of `rounds` since the sync numbered `before`."""
        syncs = rounds * self.config.fragments
        return self.diloco.round // syncs > before // syncs

    def _backward(self) -> None:
        """Compute the gradients and set the learning rate for the next step."""
        job, config, position = self.job, self.config, self.position
        torch.manual_seed(job.seed(position.step * config.ranks + job.rank))
        tokens, metrics = self.task.backward(position.step)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        if config.inner.clip is not None:
            torch.nn.utils.clip_grads_with_norm_(self.model.parameters(), config.inner.clip, norm)
        rate = learning_rate(config, position.step, job.steps_per_round)
        for optimizer in self.inner.values():
            optimizer.param_groups[0]["lr"] = rate
        position.step += 1
        position.tokens += tokens
        self.steps_since_round += 1
        metrics.update(learning_rate=rate, gradient_norm=float(shards.whole(norm)))
        self.log.on_step(metrics, tokens)
        self.on_step(position.step, metrics.get(f"train_{config.metric}"))

    def _step(self) -> None:
        for optimizer in self.inner.values():
            optimizer.step()
        self.model.zero_grad()

    @torch.no_grad()
    def _evaluate(self) -> None:
        """Evaluate the shared weights in FP32, as BF16 would hide a dense run's small updates.

        FSDP2 gathers weights in one precision only, so a sharded model evaluates as it trains.
        """
        self.model.eval()
        context = models.precision(self.config, self.model.device, fp32=not self.config.is_sharded)
        with self.diloco.shared_weights(), context:
            held_out = self.task.evaluate()
        self.model.train()
        self.log.on_evaluation(self.diloco.round, held_out)

    def _weight(self) -> float:
        by_tokens = self.config.weight == "tokens"
        return self.position.tokens if by_tokens else self.sites.weight(self.steps_since_round)

    def _state(self) -> dict[str, Any]:
        """What a checkpoint holds. Frozen weights are left out."""
        parameters = self.model.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in parameters if not parameter.requires_grad}
        model = {name: t for name, t in self.model.state_dict().items() if name not in frozen}
        parts = {key: part.state_dict() for key, part in self.parts.items()}
        return {"model": model, "position": asdict(self.position), **parts}

    def _resume(self) -> bool:
        """Load the newest checkpoint, if there is one, and return whether the run ended there."""
        (self.job.folder / "checkpoints").mkdir(exist_ok=True)  # Make it before the disk can fill.
        if (saved := self.checkpoints.load(self._state)) is None:
            return False
        self.model.load_state_dict(self.model.state_dict() | saved["model"])
        for optimizer in self.inner.values():
            optimizer.state.clear()  # Or a GPU would hold it beside the loaded one.
        for key, part in self.parts.items():
            part.load_state_dict(saved[key])
        for optimizer in self.inner.values() if self.ranks.size == 1 else ():
            for state in optimizer.state.values():  # A lone rank's is still mapped from the file.
                state.update({name: tensor.clone() for name, tensor in state.items()})
        self.position = _Position(**saved["position"])
        logger.warning("resuming from the checkpoint at step %d", self.position.step)
        return bool(saved["final"]) and self.diloco.round >= self.config.last_round

    def _save_and_raise(self, final: dict[str, Any] | None) -> NoReturn:
        """Save a checkpoint, and raise why. `final` is the state after the last round, if any."""
        signalled, failure, only_waited = self.halt.reasons()
        # A signal interrupts a wait for other islands with an error, which is not a failure.
        causes = [failure] if final or not signalled else []
        try:
            notes = self._save_anywhere(final or self._state(), final is not None)
        except Exception as error:
            unsaved = f"no checkpoint could be saved: {describe(error)}"
            logger.warning("%s", unsaved)  # The command's last line names only one island.
            raise DiLoCoError("; ".join([*causes, unsaved])) from error
        logger.warning("; ".join([f"saved a checkpoint at step {self.position.step}", *notes]))
        if not causes:
            raise StoppedError
        kind = WaitTimeoutError if only_waited and not notes else DiLoCoError
        raise kind("; ".join(causes + notes))

    def _save_anywhere(self, state: dict[str, Any], final: bool) -> list[str]:
        """Save in the run's folder, or else in the temporary one, with a note that says so."""
        try:
            self.checkpoints.save(state, final=final)
        except (FormatError, StoreError) as error:
            if local_ranks(self.config) < self.config.ranks:  # Each machine has its own $TMPDIR.
                raise
            logger.warning("%s", error)
            return [self.checkpoints.save_elsewhere(state, final=final)]
        return []


@dataclass
class NextToken:
    """The language-modelling objective. All ranks of an island call its methods together."""

    job: Job
    ranks: RankGroup
    sites: SiteData
    model: Any
    wrapped: Any  # The model inside its DDP wrapper, if any.
    cursors: Sequence[Cursor]

    def backward(self, step: int) -> tuple[int, dict[str, float]]:
        """Compute a step's gradients, and return the tokens of all ranks, and the metrics."""
        count, parts = self.job.config.data.accumulate, self.sites.batches_at(step)
        batches = [self._batch(share, at, index) for share, at in parts for index in range(count)]
        targets, mean = sum(batch.targets for batch in batches), 0.0
        # DDP need only average the sum. FSDP2 would hold whole gradients until then.
        is_ddp = isinstance(self.wrapped, torch.nn.parallel.DistributedDataParallel)
        for batch in batches:
            with self.wrapped.no_sync() if is_ddp and batch is not batches[-1] else nullcontext():
                with models.precision(self.job.config, self.model.device):
                    loss, plain = self._forward(self.wrapped, batch)
                (loss * (batch.targets / targets)).backward()  # As in one large batch.
            mean += (plain * (batch.targets / targets)).item()
        gathered = self.ranks.all_gather((mean, targets), tuple[float, int])
        return sum(n for _, n in gathered), {"train_loss": fmean(loss for loss, _ in gathered)}

    def evaluate(self) -> float:
        """The loss on the whole held-out set, so that it does not change when an island leaves."""
        size = 2 * self.job.config.data.batch_size  # With no activations to keep, more fit.
        batches, ranks, total = batched(self.job.corpus.held_out, size), self.ranks, 0.0
        for first in range(0, len(batches), ranks.size):
            # FSDP2 gathers weights in each pass, so a rank with no batch left must still make one.
            batch = Batch.of(batches[min(first + ranks.rank, len(batches) - 1)])
            loss = self._forward(self.model, batch)[1].item()
            total += loss * batch.targets if first + ranks.rank < len(batches) else 0
        return sum(ranks.all_gather(total, float)) / self.job.corpus.held_out_size

    def _batch(self, share: DataShare, step: int, index: int) -> Batch:
        train, config, ranks = self.job.corpus.train, self.job.config, self.ranks
        size, place = config.data.batch_size, share.sharers.index(share.island)
        if not self.cursors:
            number = (step * ranks.size + ranks.rank) * config.data.accumulate + index
            return Batch.of(train[share.indices(len(train), number, size, config.seed)])
        reader, readers = place * ranks.size + ranks.rank, len(share.sharers) * ranks.size
        cursor = self.cursors[place if len(self.cursors) > 1 else 0]
        return Batch.of(cursor.take(size, reader, readers))

    def _forward(self, model: torch.nn.Module, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss to train on, and the same without a mixture's balancing loss."""
        input_ids, labels = (tensor.to(self.model.device) for tensor in batch)
        weight = models.router_weight(self.model)
        routing = {"output_router_logits": True} if weight else {}
        output = model(input_ids=input_ids, labels=labels, use_cache=False, **routing)
        plain = output.loss - weight * output.get("aux_loss", 0)
        balancing = weight * models.balancing_loss(self.model, output) if weight else 0
        return plain + balancing, plain


def learning_rate(config: Config, step: int, steps_per_round: int) -> float:
    warmup = config.inner.warmup_rounds * steps_per_round
    if step < warmup:
        return config.inner.lr * (step + 1) / warmup
    if config.inner.schedule == "constant":
        return config.inner.lr
    done = min((step - warmup) / max(config.rounds * steps_per_round - warmup, 1), 1)
    return config.inner.lr * (1 + math.cos(math.pi * done)) / 2


def build_inner(model: nn.Module, config: InnerConfig) -> dict[str, Optimizer]:
    """The optimizers that share a model's weights, by their keys in a checkpoint.

    Their state is allocated at once, because a distributed checkpoint loads only in place.
    """
    matrices = _hidden_matrices(model) if config.optimizer == "muon" else []
    taken, optimizers = set(matrices), dict[str, Optimizer]()
    common: Any = {"lr": config.lr, "weight_decay": config.weight_decay}
    if others := [parameter for parameter in models.trainable(model) if parameter not in taken]:
        first, second = config.betas
        optimizers["inner"] = torch.optim.AdamW(others, betas=(first, second), fused=True, **common)
        for parameter in others:
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            step = torch.zeros((), device=parameter.device)
            optimizers["inner"].state[parameter] = {"step": step, **moments}
    if matrices:  # Muon's steps are scaled to AdamW's, so that one learning rate suits both.
        optimizers["muon"] = torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw", **common)
        for matrix in matrices:
            optimizers["muon"].state[matrix] = {"momentum_buffer": torch.zeros_like(matrix)}
    return optimizers


def _hidden_matrices(model: Any) -> list[nn.Parameter]:
    """What Muon is meant for: every matrix but the embeddings and the head."""
    ends = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    ends.append(model.get_output_embeddings())
    excluded = {parameter for module in ends if module for parameter in module.parameters()}
    inner = [parameter for parameter in models.trainable(model) if parameter not in excluded]
    # A single row or column is a vector, and torch's Muon fails on one that is sharded.
    return [p for p in inner if p.ndim == 2 and min(p.shape) > 1]


def build_diloco(job: Job, peers: Any, model: Any, inner: Any, **options: Any) -> SparseDiLoCo:
    """`model` is inside its DDP wrapper, if it has one. `options` go to `SparseDiLoCo`."""
    config = job.config
    fragments, sgd = models.split_model(model, config.fragments), config.outer_settings()
    outer = sgd and [torch.optim.SGD(models.trainable(fragment), **sgd) for fragment in fragments]
    options |= {name: getattr(config, name) for name in _PASSED_ON}
    options["fragment_sync_delay"] = config.delay
    options |= {"name": job.name, "compressor": config.rule(config.compressor)}
    options["key"] = job.key or NO_KEY  # The command has settled it, so the library must not look.
    diloco = SparseDiLoCo(peers, fragments, inner, outer or None, job.steps_per_round, **options)
    diloco.require_same({runs.NAME: str(config.name)} | naming.settings(model))
    if any(map(models.is_narrow, model.parameters())):
        diloco.require_same({runs.BASE: "false"})
    return diloco
