"""One island's training loop, as each of its ranks runs it."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from diloco_recipes import loop as ending
from diloco_recipes.checkpoints import (
    TrainProgress,
    TrainState,
    load_checkpoint,
    save_checkpoint_elsewhere,
    save_making_room,
)
from diloco_recipes.errors import describe
from diloco_recipes.island import (
    Weight,
    build_diloco,
    build_inner,
    connect,
    form_groups,
    weight_to_agree_on,
)
from diloco_recipes.job import Event, Finished, Halt, Job, Stepped, Stopped
from diloco_recipes.logger import RunLogger, open_run_logger
from diloco_recipes.model import (
    build_model,
    distribute_model,
    pick_device,
)
from diloco_recipes.outputs import export_model, publishing, remember_run, weights_digest
from diloco_recipes.rl import Grpo
from diloco_recipes.schema import Config, Pooled
from diloco_recipes.sites import SiteData
from diloco_recipes.task import NextToken, StepResult, Task
from diloco_recipes.tokens import Cursor, Stream
from diloco_sparse import (
    DiLoCoError,
    RoundReport,
    SparseDiLoCo,
    StoreError,
    WaitTimeoutError,
    shards,
)
from diloco_sparse.ranks import RankGroup

_AGREEMENT_SECONDS = 20
"""How long a rank waits, after an unexpected error, for the other ranks to reach the same point."""

logger = logging.getLogger(__name__)


def attempt(stage: Callable[[], object], halt: Halt, ranks: RankGroup) -> bool:
    """Run a stage, record any error in `halt`, and return whether it passed on every rank."""

    def on_all_ranks(passed: bool) -> bool:
        # No other gather carries a list of booleans, so a rank that is in a different gather cannot
        # mistake this for its own message.
        return all(map(all, ranks.all_gather([passed], list[bool])))

    try:
        stage()
    except DiLoCoError as error:  # All ranks raise these together, or at a stage's end.
        halt.note(error)
        return on_all_ranks(False)
    except Exception as error:
        halt.note(error)
        # The other ranks may be in a collective that only this process's exit will end.
        agreed = ThreadPoolExecutor().submit(on_all_ranks, False)
        if not wait([agreed], _AGREEMENT_SECONDS).done or agreed.exception():
            raise
        return False
    return on_all_ranks(True)


def save_and_end(
    job: Job, halt: Halt, state: TrainState, finished: dict[str, Any] | None = None
) -> Stopped:
    """Save a checkpoint. Then raise if something failed, or else report a stop by signal.

    `finished` is the state after the last round, if the run has come that far.
    """
    final = finished is not None
    signalled, failure, only_waited = halt.reasons()
    # A signal interrupts a wait for other islands with an error, which is not a failure.
    causes = [failure] if final or not signalled else []
    try:
        whereabouts = _save_anywhere(job, finished or state.state_dict(), state.ranks, final=final)
    except Exception as error:
        # Log it too, because the command's final error names only one island.
        unsaved = f"no checkpoint could be saved: {describe(error)}"
        logger.warning("%s", unsaved)
        raise DiLoCoError("; ".join([*causes, unsaved])) from error
    notes = [whereabouts] if whereabouts else []
    logger.warning("%s", "; ".join([f"saved a checkpoint at step {state.progress.step}", *notes]))
    if causes:
        kind = WaitTimeoutError if only_waited and not notes else DiLoCoError
        raise kind("; ".join(causes + notes))
    return Stopped()


def _save_anywhere(job: Job, state: dict[str, Any], ranks: RankGroup, *, final: bool) -> str:
    """Saves a checkpoint in the run's folder, or else in the temporary one. Every rank calls this.

    Returns a note for the user on where it is, or an empty string if it is in the run's folder.
    """
    try:
        save_making_room(job.checkpoints, state, ranks, final=final)
    except StoreError as error:
        if job.spans_machines:  # Each machine has its own temporary folder.
            raise
        try:
            saved, linked = save_checkpoint_elsewhere(job.checkpoints, state, ranks, final=final)
        except StoreError as second:
            raise StoreError(f"{error}, and {second}") from second
        logger.warning("%s", error)
        if linked:
            return f"the checkpoint is in {saved}, where a resume will find it"
        return f"the checkpoint is in {saved}; to resume, move that folder into {job.checkpoints}"
    return ""


logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Loop:
    """The parts of the training loop that are not saved in a checkpoint."""

    job: Job
    task: Task
    run_logger: RunLogger
    emit: Callable[[Event], None]
    halt: Halt
    weight: Weight


def train_island(job: Job, emit: Callable[[Event], None]) -> Finished | Stopped:
    """Trains from the last checkpoint to the last round, or until SIGTERM."""
    config, device = job.config, pick_device(job.config, job.slot)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    groups = form_groups(job, device)
    model = build_model(config).train()
    forward = distribute_model(model, config, device, groups.compute)
    inner = build_inner(model, config.inner)
    progress, halt = TrainProgress(), Halt(groups.ranks)
    site_data = SiteData(job, groups.ranks)
    weight = Weight(job, site_data, progress)
    if device.type == "cpu":  # Compile now, or it would count as the first round's sync time.
        SparseDiLoCo.warm_up(config.rule(config.compressor))

    def on_round(report: RoundReport) -> None:
        if report.committed:
            with halt.deferring():
                remember_run(job, diloco.run_id)
        run_logger.on_round(report)

    with (
        connect(job, groups) as peers,
        open_run_logger(job, groups.ranks, site_data, halt, peers) as run_logger,
        build_diloco(
            job,
            peers,
            forward,
            inner.values(),
            backup_device=device if config.backup_device == "cuda" else None,
            on_round=on_round,
            weight=1.0 if config.weight == "equal" else weight,
        ) as diloco,
        ExitStack() as stack,
    ):
        diloco.require_same(weight_to_agree_on(job))
        train, readers = job.corpus.train, len(config.pool) if isinstance(config, Pooled) else 1
        cursors = [Cursor(train) for _ in range(readers)] if isinstance(train, Stream) else []
        state = TrainState(model, inner, diloco, progress, groups.ranks, cursors)
        site_data.post(peers)
        final = _resume(job, state)
        # Publishing catches up, so it must follow the settings, the post and the checkpoint.
        publisher = stack.enter_context(publishing(job, diloco, model, halt))
        if config.site.bucket is not None and not final:
            diloco.catch_up()
        run_logger.record_settings({**diloco.settings, "compressor": config.arm})
        run_logger.continue_from(diloco.round)
        halt.catch_sigterm(diloco.interrupt)
        task: Task
        if config.rl.reward is None:
            task = NextToken(job, groups.ranks, site_data, device, model, forward, cursors)
        else:
            assert publisher is not None
            grpo = Grpo(job, site_data, model, diloco, publisher, run_logger, halt.requested)
            task = stack.enter_context(grpo.running())
        # After a final checkpoint, other sites have exited, so skip to the export. Local islands
        # all restart, and may need this one in order to catch up.
        finished = final and config.between_sites
        loop = _Loop(job, task, run_logger, emit, halt, weight)
        return _train_or_save(loop, state, finished=finished)


def learning_rate(config: Config, step: int, steps_per_round: int) -> float:
    warmup = config.inner.warmup_rounds * steps_per_round
    if step < warmup:
        return config.inner.lr * (step + 1) / warmup
    if config.inner.schedule == "constant":
        return config.inner.lr
    done = min((step - warmup) / max(config.rounds * steps_per_round - warmup, 1), 1)
    return config.inner.lr * (1 + math.cos(math.pi * done)) / 2


def _train_or_save(loop: _Loop, state: TrainState, *, finished: bool) -> Finished | Stopped:
    """Train and export. On an early end, save a checkpoint, and raise if a failure caused it."""
    job, diloco, halt = loop.job, state.diloco, loop.halt

    attempt = partial(ending.attempt, halt=halt, ranks=state.ranks)

    if not finished and attempt(lambda: _train(loop, state)):
        stopped = halt.reasons().signalled
        finished = diloco.round >= job.config.last_round and not stopped and attempt(diloco.finish)
    if not finished:
        return ending.save_and_end(job, halt, state)

    # The model is exported even if a record, an upload or the last evaluation has failed.
    attempt(lambda: _evaluate(loop, state))
    saved = state.state_dict()
    digests: list[str] = []  # After `finish`, the model holds the shared weights.
    attempt(lambda: digests.append(weights_digest(state.model)))
    if job.exports:
        attempt(lambda: export_model(job, state.model, job.run_folder / "model"))
    if job.config.keep_checkpoint and not halt.reasons().failure:  # More rounds can follow from it.
        attempt(lambda: save_making_room(job.checkpoints, saved, state.ranks, final=True))
    if halt.reasons().failure:
        return ending.save_and_end(job, halt, state, saved)
    return Finished(*digests)


def _train(loop: _Loop, state: TrainState) -> None:
    config, diloco, progress = loop.job.config, state.diloco, state.progress
    last_round, period = config.last_round, loop.job.period
    if diloco.inner_steps == 0:  # A finished run's checkpoint still has its last round's tokens.
        progress.tokens *= progress.in_round
    if progress.step == 0:
        _evaluate(loop, state)

    # The run ends by round, not by step: an island that catches up skips the rounds it missed.
    while diloco.round < last_round:
        # A schedule follows the run's steps, of which a slow or late island takes only some.
        progress.step = max(progress.step, diloco.round * period + diloco.inner_steps)
        # Peers may commit a fragment that is in flight, so a stop waits until its round ends.
        in_flight = period - config.fragment_sync_delay <= diloco.inner_steps < period
        if loop.halt.requested() and not in_flight:
            return
        before = diloco.round
        if progress.in_round:
            progress.in_round = False
            _step(state)  # There are no gradients, so this only counts the step.
        elif not diloco.retry_round():
            result = _backward(loop, state)
            loop.run_logger.on_step(result.metrics, result.tokens)
            loop.emit(Stepped(progress.step, result.metrics.get(f"train_{config.metric}")))
            _step(state)
        state.model.zero_grad()
        if diloco.round == before:
            continue

        if diloco.round < last_round:  # After the last, `finish` needs a weight for what is left.
            progress.tokens = loop.weight.steps = 0
            if _crossed(before, diloco.round, config.eval_every * config.fragments):
                _evaluate(loop, state)
            if _crossed(before, diloco.round, config.checkpoint_every * config.fragments):
                save_making_room(loop.job.checkpoints, state.state_dict(), state.ranks, final=False)


def _step(state: TrainState) -> None:
    for optimizer in state.inner.values():
        optimizer.step()


def _crossed(before: int, after: int, period: int) -> bool:
    """Whether the round counter has passed a multiple of `period`."""
    return after // period > before // period


def _backward(loop: _Loop, state: TrainState) -> StepResult:
    """Compute the gradients and set the learning rate for the next step."""
    job, config, progress = loop.job, loop.job.config, state.progress
    torch.manual_seed(job.seed(progress.step * config.ranks + job.rank))
    result = loop.task.backward(progress.step)
    gradients = [p.grad for p in state.model.parameters() if p.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients)
    if config.inner.clip is not None:
        torch.nn.utils.clip_grads_with_norm_(state.model.parameters(), config.inner.clip, norm)
    rate = learning_rate(config, progress.step, job.steps_per_round)
    for group in (group for inner in state.inner.values() for group in inner.param_groups):
        group["lr"] = rate
    progress.step += 1
    loop.weight.steps += 1
    progress.tokens += result.tokens
    result.metrics.update(learning_rate=rate, gradient_norm=float(shards.whole(norm)))
    return result


@torch.no_grad()
def _evaluate(loop: _Loop, state: TrainState) -> None:
    """Evaluate the shared weights in FP32.

    BF16 would round away a dense run's small updates, and so favour a sparse run.
    """
    job, diloco = loop.job, state.diloco
    state.model.eval()
    with diloco.shared_weights():
        held_out = loop.task.evaluate()
    state.model.train()
    step = min(diloco.round, job.config.last_round) * job.period
    loop.run_logger.on_evaluation(diloco.round, step, held_out)


def _resume(job: Job, state: TrainState) -> bool:
    """Loads the newest checkpoint, if there is one, and says whether the run has ended there."""
    job.checkpoints.mkdir(exist_ok=True, parents=True)  # Create it before the disk can fill.
    saved = load_checkpoint(job.checkpoints, state.ranks, state.state_dict)
    if saved is None:
        return False
    state.load_state_dict(saved)
    logger.warning("resuming from the checkpoint at step %d", state.progress.step)
    return bool(saved["final"]) and state.diloco.round >= job.config.last_round
