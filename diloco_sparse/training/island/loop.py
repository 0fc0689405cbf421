"""One island's training loop, as each of its ranks runs it."""

import logging
import math
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch

from diloco_sparse import DiLoCoError, RoundReport, SparseDiLoCo
from diloco_sparse.exchange.rank_group import RankGroup
from diloco_sparse.training.config.errors import describe
from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.model import (
    build_model,
    pick_device,
    split_model,
    spread_model,
    trainable,
)
from diloco_sparse.training.island.checkpoints import load_checkpoint, newest_is_final
from diloco_sparse.training.island.export import export_model, publishing, weights_digest
from diloco_sparse.training.island.identity import remember_run
from diloco_sparse.training.island.rendezvous import connect, form_groups
from diloco_sparse.training.island.rescue import save_anywhere, save_making_room
from diloco_sparse.training.island.train_state import Position, State, build_adamw
from diloco_sparse.training.records.census import Census
from diloco_sparse.training.records.logger import Journal, open_journal
from diloco_sparse.training.rl.task import Grpo
from diloco_sparse.training.runtime.halt import Halt
from diloco_sparse.training.runtime.job import Event, Finished, Job, Stepped, Stopped
from diloco_sparse.training.task import Lesson, NextToken, Task

_AGREEMENT_SECONDS = 20
"""How long a rank that met an unforeseen error waits for the others to leave the step too."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rank:
    """What the loop works with, beside its state."""

    job: Job
    task: Task
    journal: Journal
    emit: Callable[[Event], None]
    halt: Halt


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
    position, halt, census = Position(), Halt(groups.team, job.folder), Census(job, groups.team)
    if device.type == "cpu":  # Or compiling would count as the first round's sync.
        SparseDiLoCo.warm_up(config.rule(config.compressor))

    def on_round(report: RoundReport) -> None:
        if report.committed:
            with halt.deferring():
                remember_run(job, diloco.run_id)
        journal.on_round(report)

    with (
        open_journal(job, groups.team, census, halt) as journal,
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
            on_round=on_round,
            weight=(lambda: position.tokens) if config.weight == "tokens" else 1.0,
            key=job.key,
            max_wait=config.max_wait,
            reject_outliers=config.reject_outliers,
        ) as diloco,
        publishing(job, diloco, model, halt) as publisher,
        ExitStack() as stack,
    ):
        state = State(model, inner, diloco, position, groups.team)
        diloco.require_same({"run's name": str(config.name)})
        census.post(peers)
        final = _resume(job, state)
        journal.continue_from(diloco.round)
        halt.catch_sigterm(diloco.interrupt)
        task: Task
        if config.rl.reward is None:
            task = NextToken(job, groups.team, census, device, model, forward)
            # It may have been the last upload that failed.
            if final and publisher is not None and (job.rank == 0 or config.parallel == "fsdp"):
                publisher.publish(model, diloco.round)
                publisher.flush()
        else:
            assert publisher is not None
            grpo = Grpo(job, census, model, diloco, publisher, journal, halt.requested)
            task = stack.enter_context(grpo.running())
        # Other sites have ended by now. Local islands all come back, and must catch up from this.
        alone = final and config.site.lighthouse is not None
        return _train_or_save(Rank(job, task, journal, emit, halt), state, finished=alone)


def learning_rate(config: Config, step: int, steps_per_round: int) -> float:
    warmup = config.inner.warmup_rounds * steps_per_round
    if step < warmup:
        return config.inner.lr * (step + 1) / warmup
    if config.inner.schedule == "constant":
        return config.inner.lr
    done = min((step - warmup) / max(config.rounds * steps_per_round - warmup, 1), 1)
    return config.inner.lr * (1 + math.cos(math.pi * done)) / 2


def _train_or_save(rank: Rank, state: State, *, finished: bool) -> Finished | Stopped:
    """Whatever ends the run early, a checkpoint is saved. After a failure this then raises."""
    job, diloco, halt = rank.job, state.diloco, rank.halt

    def attempt(stage: Callable[[], object]) -> bool:
        return _attempt(stage, halt, state.team)

    if not finished and attempt(lambda: _train(rank, state)):
        stopped = halt.reasons().signalled
        finished = diloco.round >= job.config.last_round and not stopped and attempt(diloco.finish)
    if not finished:
        return _save_and_end(rank, state, state.state_dict, final=False)

    # The model is exported even if a record, an upload or the last evaluation has failed.
    attempt(lambda: _evaluate(rank, state))
    digest = weights_digest(state.model)  # After `finish`, the model holds the shared weights.
    saved = state.state_dict()  # The export takes LoRA's adapters out of the model.
    if job.exports:
        attempt(lambda: export_model(job, state.model))
    if not halt.reasons().failure:
        return Finished(digest)
    return _save_and_end(rank, state, lambda: saved, final=True)


def _attempt(stage: Callable[[], object], halt: Halt, team: RankGroup) -> bool:
    """Whether the stage ran through on every rank. A failure is noted in `halt`."""

    def on_all_ranks(passed: bool) -> bool:
        # No other gather takes a list of booleans, so a rank that is in one cannot misread this.
        return all(map(all, team.all_gather([passed], list[bool])))

    try:
        stage()
    except DiLoCoError as error:  # An island's ranks raise these together, or at a stage's end.
        halt.note(error)
        return on_all_ranks(False)
    except Exception as error:
        halt.note(error)
        # The other ranks may be in a collective that only this process's exit will end.
        if not _returns_within(_AGREEMENT_SECONDS, lambda: on_all_ranks(False)):
            raise
        return False
    return on_all_ranks(True)


def _returns_within(seconds: float, action: Callable[[], object]) -> bool:
    returned = threading.Event()

    def run() -> None:
        with suppress(DiLoCoError):
            action()
            returned.set()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(seconds)
    return returned.is_set()


def _save_and_end(
    rank: Rank, state: State, state_dict: Callable[[], dict[str, Any]], *, final: bool
) -> Stopped:
    signalled, failure = rank.halt.reasons()
    # A signal ends a wait for other islands with an error, which is no failure of the run.
    causes = [failure] if final or not signalled else []
    try:
        whereabouts = save_anywhere(rank.job, state_dict(), state.team, final=final)
    except Exception as error:
        # The command's last line is about one island alone.
        logger.warning("%s", loss := f"no checkpoint could be saved: {describe(error)}")
        raise DiLoCoError("; ".join([*causes, loss])) from error
    notes = [whereabouts] if whereabouts else []
    logger.warning("%s", "; ".join([f"saved a checkpoint at step {state.position.step}", *notes]))
    if causes:
        raise DiLoCoError("; ".join(causes + notes))
    return Stopped()


def _train(rank: Rank, state: State) -> None:
    config, diloco, position = rank.job.config, state.diloco, state.position
    last_round, period = config.last_round, rank.job.period
    if position.step == 0:
        _evaluate(rank, state)

    # The run ends by round, not by step: an island that catches up skips the rounds it missed.
    while diloco.round < last_round:
        # Peers may commit a fragment that is in flight, so a stop waits the few steps for it.
        in_flight = position.step % period >= period - config.fragment_sync_delay
        if rank.halt.requested() and not in_flight:
            return
        before = diloco.round
        if position.in_round:
            position.in_round = False
            state.inner.step()  # There are no gradients, so this only counts the step.
        elif not diloco.retry_round():
            figures = _backward(rank, state).figures
            rank.journal.on_step(figures)
            rank.emit(Stepped(position.step, figures.get(f"train_{config.figure}")))
            state.inner.step()
        state.inner.zero_grad()
        if diloco.round == before:
            continue

        position.tokens = 0
        position.step = max(position.step, diloco.round * period)
        if diloco.round < last_round:
            if _crossed(before, diloco.round, config.eval_every * config.fragments):
                _evaluate(rank, state)
            if _crossed(before, diloco.round, config.checkpoint_every * config.fragments):
                save_making_room(rank.job.checkpoints, state.state_dict(), state.team, final=False)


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


def _resume(job: Job, state: State) -> bool:
    """Loads the newest checkpoint, if there is one, and says whether it was saved as final."""
    job.checkpoints.mkdir(exist_ok=True, parents=True)  # A full disk may have no room for it later.
    saved = load_checkpoint(job.checkpoints, state.team, state.state_dict)
    if saved is not None:
        state.load_state_dict(saved)
        logger.warning("resuming from the checkpoint at step %d", state.position.step)
    return newest_is_final(job.checkpoints, state.team)
