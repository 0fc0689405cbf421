"""One island's training loop."""

import logging
import math
import shutil
import signal
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
import xxhash
from transformers import PreTrainedModel

from diloco_sparse import DiLoCoError, SparseDiLoCo
from diloco_sparse.training.checkpoints import load_checkpoint, save_checkpoint
from diloco_sparse.training.config import Config
from diloco_sparse.training.data import Batch
from diloco_sparse.training.history import Evaluation
from diloco_sparse.training.job import Event, Finished, Job, Stepped, Stopped
from diloco_sparse.training.journal import Journal, open_journal
from diloco_sparse.training.meeting import connect
from diloco_sparse.training.model import (
    load_model,
    load_tokenizer,
    pick_device,
    split_model,
    uses_bf16,
)

logger = logging.getLogger(__name__)


@dataclass
class Position:
    """Where the loop stands."""

    step: int = 0
    """The index of the next batch."""
    tokens: int = 0
    """Trained on since the last round."""
    in_round: bool = False
    """The last inner step was taken, but the round that it began has not ended."""


@dataclass(frozen=True)
class State:
    """All that a checkpoint holds. Batches, rates and dropout follow from the position."""

    model: PreTrainedModel
    inner: torch.optim.Optimizer
    diloco: SparseDiLoCo
    position: Position

    def state_dict(self) -> dict[str, Any]:
        diloco = self.diloco.state_dict()
        # The loop takes such a round up again with an empty step, which must not count twice.
        diloco["inner_steps"] -= self.position.in_round
        return {
            "model": self.model.state_dict(),
            "inner": self.inner.state_dict(),
            "diloco": diloco,
            "position": asdict(self.position),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.model.load_state_dict(saved["model"])
        self.inner.load_state_dict(saved["inner"])
        self.diloco.load_state_dict(saved["diloco"])
        vars(self.position).update(saved["position"])


def train_island(job: Job, emit: Callable[[Event], None]) -> Finished | Stopped:
    """Trains from the last checkpoint to the last round, or until SIGTERM."""
    config = job.config
    model = load_model(config.model)
    model.to(pick_device(config, job.slot)).train()
    fragments = split_model(model, config.fragments)
    inner = torch.optim.AdamW(
        model.parameters(), config.inner.lr, weight_decay=config.inner.weight_decay, fused=True
    )
    outer = [torch.optim.SGD(part.parameters(), **config.outer_settings()) for part in fragments]
    position = Position()

    with (
        open_journal(job) as journal,
        connect(job) as peers,
        SparseDiLoCo(
            peers,
            fragments,
            inner,
            outer,
            job.steps_per_round,
            fragment_sync_delay=config.fragment_sync_delay,
            fragment_update_alpha=config.fragment_update_alpha,
            compressor=config.rule(config.compressor),
            name=job.name,
            on_round=journal.on_round,
            weight=(lambda: position.tokens) if config.weight == "tokens" else 1.0,
            key=job.key,
            max_wait=config.max_wait,
        ) as diloco,
    ):
        state = State(model, inner, diloco, position)
        _resume(job, state)
        journal.continue_from(diloco.round)
        stop_requested = _catch_sigterm(diloco)
        try:
            _train(job, state, journal, emit, stop_requested)
            if stop_requested():
                return _stop(job, state)
            diloco.finish()
        except DiLoCoError:  # The round did not commit, so the state is whole.
            stopped = _stop(job, state)
            if stop_requested():
                return stopped
            raise
        journal.on_evaluation(_evaluate(job, state))
        with diloco.shared_weights():
            if job.slot == 0:
                _export(job, model)
            return Finished(_digest(model))


def learning_rate(config: Config, step: int, steps_per_round: int) -> float:
    warmup = config.inner.warmup_rounds * steps_per_round
    if step < warmup:
        return config.inner.lr * (step + 1) / warmup
    if config.inner.schedule == "constant":
        return config.inner.lr
    done = min((step - warmup) / max(config.rounds * steps_per_round - warmup, 1), 1)
    return config.inner.lr * (1 + math.cos(math.pi * done)) / 2


def _train(
    job: Job,
    state: State,
    journal: Journal,
    emit: Callable[[Event], None],
    stop_requested: Callable[[], bool],
) -> None:
    config, diloco, position = job.config, state.diloco, state.position
    last_round, period = config.rounds * config.fragments, job.steps_per_round // config.fragments
    if position.step == 0:
        journal.on_evaluation(_evaluate(job, state))

    # The run ends by round, not by step: an island that catches up skips the rounds it missed.
    while diloco.round < last_round:
        # Peers may commit a fragment that is in flight, so a stop waits the few steps for it.
        in_flight = position.step % period >= period - config.fragment_sync_delay
        if stop_requested() and not in_flight:
            return
        if not position.in_round:
            loss = _backward(job, state)
            journal.on_step(loss)
            emit(Stepped(position.step, loss))
        before = diloco.round
        # After a stop inside a round there are no gradients, so this only takes the round up again.
        position.in_round = True
        state.inner.step()
        position.in_round = False
        state.inner.zero_grad()
        if diloco.round == before:
            continue

        position.tokens = 0
        position.step = max(position.step, diloco.round * period)
        if diloco.round < last_round:
            if _crossed(before, diloco.round, config.eval_every * config.fragments):
                journal.on_evaluation(_evaluate(job, state))
            if _crossed(before, diloco.round, config.checkpoint_every * config.fragments):
                save_checkpoint(job.folder / "checkpoints", state.state_dict())


def _crossed(before: int, after: int, period: int) -> bool:
    return after // period > before // period


def _backward(job: Job, state: State) -> float:
    """Readies the gradients and the learning rate for the next batch, and returns its loss."""
    config, position = job.config, state.position
    batch = job.corpus.batch(job.index, len(config.island_names), position.step)
    torch.manual_seed(
        xxhash.xxh3_64_intdigest(f"{config.seed}/{job.index}/{position.step}".encode())
    )
    loss = _loss(state.model, batch, bf16=uses_bf16(config, state.model.device))
    loss.backward()
    if config.inner.clip is not None:
        torch.nn.utils.clip_grad_norm_(state.model.parameters(), config.inner.clip)
    for group in state.inner.param_groups:
        group["lr"] = learning_rate(config, position.step, job.steps_per_round)
    position.step += 1
    position.tokens += batch.targets
    return loss.item()


def _loss(model: PreTrainedModel, batch: Batch, *, bf16: bool) -> torch.Tensor:
    input_ids, labels = (tensor.to(model.device) for tensor in batch)
    with torch.autocast(model.device.type, torch.bfloat16, bf16):
        loss: torch.Tensor = model(input_ids=input_ids, labels=labels, use_cache=False).loss
    return loss


@torch.no_grad()
def _evaluate(job: Job, state: State) -> Evaluation:
    """Every island measures the whole held-out set, so the loss does not move when one leaves."""
    total = targets = 0.0
    state.model.eval()
    with state.diloco.shared_weights():
        for batch in job.corpus.held_out_batches():
            # BF16 would round away a dense run's small updates, and flatter a sparse one.
            total += _loss(state.model, batch, bf16=False).item() * batch.targets
            targets += batch.targets
    state.model.train()
    rounds = min(state.diloco.round, job.config.rounds * job.config.fragments)
    step = rounds * job.steps_per_round // job.config.fragments
    return Evaluation(state.diloco.round, step, total / targets)


def _catch_sigterm(diloco: SparseDiLoCo) -> Callable[[], bool]:
    """The handler only takes note: an exception at an arbitrary moment could tear a commit."""
    caught: list[int] = []

    def take_note(number: int, _: object) -> None:
        caught.append(number)
        diloco.interrupt()

    signal.signal(signal.SIGTERM, take_note)
    return lambda: bool(caught)


def _resume(job: Job, state: State) -> None:
    if (saved := load_checkpoint(job.folder / "checkpoints")) is not None:
        state.load_state_dict(saved)
        logger.warning("resuming from the checkpoint at step %d", state.position.step)


def _stop(job: Job, state: State) -> Stopped:
    save_checkpoint(job.folder / "checkpoints", state.state_dict())
    logger.warning("saved a checkpoint at step %d", state.position.step)
    return Stopped()


def _export(job: Job, model: PreTrainedModel) -> None:
    partial, final = job.run_folder / "model.partial", job.run_folder / "model"
    model.save_pretrained(partial)
    load_tokenizer(job.config.model).save_pretrained(partial)
    # One can be there if this same run was killed after it had exported.
    shutil.rmtree(final, ignore_errors=True)
    partial.rename(final)


def _digest(model: PreTrainedModel) -> str:
    digest = xxhash.xxh3_64()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()
