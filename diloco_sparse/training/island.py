"""One island's training loop, as each of its ranks runs it."""

import logging
import math
import signal
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from diloco_sparse import DiLoCoError, SparseDiLoCo
from diloco_sparse.exchange.team import Team
from diloco_sparse.optimizer.rehearsal import rehearse
from diloco_sparse.training.checkpoints import load_checkpoint, save_checkpoint
from diloco_sparse.training.config import Config
from diloco_sparse.training.errors import one_line
from diloco_sparse.training.export import export_model, publishing, weights_digest
from diloco_sparse.training.job import Event, Finished, Job, Stepped, Stopped
from diloco_sparse.training.journal import Journal, open_journal
from diloco_sparse.training.meeting import connect, form_groups
from diloco_sparse.training.model import (
    build_model,
    pick_device,
    split_model,
    spread_model,
    trainable,
)
from diloco_sparse.training.rl.task import Grpo
from diloco_sparse.training.state import Position, State, build_adamw
from diloco_sparse.training.task import Lesson, NextToken, Task

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rank:
    """What the loop works with, beside its state."""

    job: Job
    task: Task
    journal: Journal
    emit: Callable[[Event], None]
    stop_requested: Callable[[], bool]


def train_island(job: Job, emit: Callable[[Event], None]) -> Finished | Stopped:
    """Trains from the last checkpoint to the last round, or until SIGTERM."""
    config, device = job.config, pick_device(job.config, job.slot)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    groups = form_groups(job, device)
    model = build_model(config).train()
    forward = spread_model(model, config, device, groups.compute)
    fragments = split_model(forward, config.fragments)
    inner = build_adamw(trainable(model), config.inner)
    outer = [torch.optim.SGD(trainable(part), **config.outer_settings()) for part in fragments]
    position = Position()
    if device.type == "cpu":  # Or compiling would count as the first round's sync.
        rehearse(type(config.rule(config.compressor)), config.outer_settings()["momentum"])

    with (
        open_journal(job, groups.team) as journal,
        connect(job, groups) as peers,
        SparseDiLoCo(
            peers,
            fragments,
            inner,
            outer,
            job.steps_per_round,
            backup_device=device if config.backup_device == "cuda" else None,
            fragment_sync_delay=config.fragment_sync_delay,
            fragment_update_alpha=config.fragment_update_alpha,
            compressor=config.rule(config.compressor),
            name=job.name,
            on_round=journal.on_round,
            weight=(lambda: position.tokens) if config.weight == "tokens" else 1.0,
            key=job.key,
            max_wait=config.max_wait,
        ) as diloco,
        publishing(job, diloco, model) as publisher,
        ExitStack() as stack,
    ):
        state = State(model, inner, diloco, position, groups.team)
        _resume(job, state)
        journal.continue_from(diloco.round)
        stop_requested = _catch_sigterm(diloco, groups.team)
        task: Task
        if config.rl.reward is None:
            task = NextToken(job, groups.team, device, model, forward)
        else:
            assert publisher is not None
            grpo = Grpo(job, model, diloco, publisher, journal, stop_requested)
            task = stack.enter_context(grpo.running())
        rank = Rank(job, task, journal, emit, stop_requested)
        if not _train_or_save(rank, state):
            return Stopped()
        digest = weights_digest(model)  # After `finish`, the model holds the shared weights.
        if job.exports:
            export_model(job, model)
        return Finished(digest)


def learning_rate(config: Config, step: int, steps_per_round: int) -> float:
    warmup = config.inner.warmup_rounds * steps_per_round
    if step < warmup:
        return config.inner.lr * (step + 1) / warmup
    if config.inner.schedule == "constant":
        return config.inner.lr
    done = min((step - warmup) / max(config.rounds * steps_per_round - warmup, 1), 1)
    return config.inner.lr * (1 + math.cos(math.pi * done)) / 2


def _train_or_save(rank: Rank, state: State) -> bool:
    """True if training ended. After a stop it is False, and after a failure it raises."""
    failure = ""
    # One at a time: an upload fails on one rank alone, and all must go on or save together.
    for stage in (_train, _finish, _evaluate):
        try:
            stage(rank, state)
        except DiLoCoError as error:  # These come between commits, so the state is whole.
            traceback.print_exc()
            failure = one_line(error)
        failure = max(state.team.gather(failure, str), key=bool)
        if failure or (stage is _train and rank.stop_requested()):
            break
    else:
        return True
    _save(rank, state)
    logger.warning("saved a checkpoint at step %d", state.position.step)
    if rank.stop_requested():
        return False
    raise DiLoCoError(failure)


def _finish(_: Rank, state: State) -> None:
    state.diloco.finish()


def _train(rank: Rank, state: State) -> None:
    config, diloco, position = rank.job.config, state.diloco, state.position
    last_round, period = config.last_round, rank.job.period
    if position.step == 0:
        _evaluate(rank, state)

    # The run ends by round, not by step: an island that catches up skips the rounds it missed.
    while diloco.round < last_round:
        # Peers may commit a fragment that is in flight, so a stop waits the few steps for it.
        in_flight = position.step % period >= period - config.fragment_sync_delay
        if rank.stop_requested() and not in_flight:
            return
        if not position.in_round:
            figures = _backward(rank, state).figures
            rank.journal.on_step(figures)
            rank.emit(Stepped(position.step, figures.get(f"train_{config.figure}")))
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
                _evaluate(rank, state)
            if _crossed(before, diloco.round, config.checkpoint_every * config.fragments):
                _save(rank, state)


def _crossed(before: int, after: int, period: int) -> bool:
    return after // period > before // period


def _backward(rank: Rank, state: State) -> Lesson:
    """Readies the gradients and the learning rate for the next step."""
    job, config, position = rank.job, rank.job.config, state.position
    draw = position.step * config.ranks + job.rank
    torch.manual_seed(job.seed(draw))
    lesson = rank.task.backward(draw)
    if config.inner.clip is not None:
        torch.nn.utils.clip_grad_norm_(state.model.parameters(), config.inner.clip)
    for group in state.inner.param_groups:
        group["lr"] = learning_rate(config, position.step, job.steps_per_round)
    position.step += 1
    position.tokens += lesson.tokens
    return lesson


@torch.no_grad()
def _evaluate(rank: Rank, state: State) -> None:
    """In FP32: BF16 would round away a dense run's small updates, and flatter a sparse one."""
    job, diloco = rank.job, state.diloco
    state.model.eval()
    with diloco.shared_weights():
        figure = rank.task.evaluate()
    state.model.train()
    step = min(diloco.round, job.config.last_round) * job.period
    rank.journal.on_evaluation(diloco.round, step, figure)


def _catch_sigterm(diloco: SparseDiLoCo, team: Team) -> Callable[[], bool]:
    """The handler only takes note: an exception at an arbitrary moment could tear a commit.

    The ranks call the result together, and learn whether any of them has had the signal.
    """
    caught: list[int] = []

    def take_note(number: int, _: object) -> None:
        caught.append(number)
        diloco.interrupt()

    signal.signal(signal.SIGTERM, take_note)
    return lambda: any(team.gather(bool(caught), bool))


def _resume(job: Job, state: State) -> None:
    saved = load_checkpoint(job.folder / "checkpoints", state.team, state.state_dict)
    if saved is not None:
        state.load_state_dict(saved)
        logger.warning("resuming from the checkpoint at step %d", state.position.step)


def _save(rank: Rank, state: State) -> None:
    save_checkpoint(rank.job.folder / "checkpoints", state.state_dict(), state.team)
