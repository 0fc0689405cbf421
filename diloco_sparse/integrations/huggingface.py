"""Makes a Hugging Face `Trainer`, or one of TRL's, an island.

bucket = Bucket("s3://bucket/run", min_islands=2)
Trainer(..., callbacks=[SparseDiLoCoCallback(bucket, sync_every=8, name="paris")]).train()
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer

try:
    from accelerate.data_loader import SeedableRandomSampler
    from accelerate.utils import gather_object
    from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
except ModuleNotFoundError as error:
    message = "the Trainer callback needs two packages: pip install transformers accelerate"
    raise ModuleNotFoundError(message, name=error.name) from error

from diloco_sparse import Bucket, MismatchError, RoundReport, SparseDiLoCo, naming, shards
from diloco_sparse.atomic import replacing

if TYPE_CHECKING:
    from torchft import Manager

    from diloco_sparse.integrations.wandb import WandbCallback

__all__ = ["SparseDiLoCoCallback"]

_VERSION = 1


class SparseDiLoCoCallback(TrainerCallback):
    """Runs `SparseDiLoCo` for the length of `trainer.train()`.

    Whatever the Trainer evaluates or saves holds the shared weights. Islands that have planned
    different numbers of steps spread them over the same rounds, so all data counts until the end.

    Args:
        manager: A `Bucket`, a torchft `Manager`, or a process group with one rank for each island.
        sync_every: The most optimizer steps from one round to the next.
        outer_optimizer: Builds the outer optimizer from the trainable parameters. By default the
            library takes its own outer step.
        **options: Any other keyword of `SparseDiLoCo`, except `balance_steps`.
    """

    diloco: SparseDiLoCo
    """The optimizer wrapper, which exists once training has begun."""

    def __init__(
        self,
        manager: "Bucket | Manager | dist.ProcessGroup",
        *,
        sync_every: int,
        outer_optimizer: Callable[[list[nn.Parameter]], Optimizer] | None = None,
        **options: Any,
    ) -> None:
        if outer_optimizer is not None and not callable(outer_optimizer):
            raise ValueError("outer_optimizer must be a function from parameters to an optimizer")
        # Refuse an unknown keyword now, and not once training begins.
        inspect.signature(SparseDiLoCo).bind(manager, [], None, None, sync_every, **options)
        if options.get("balance_steps"):
            raise ValueError(
                "balance_steps needs a loop that ends by round, and a Trainer ends by step: give a "
                "slow island a smaller sync_every and max_steps"
            )
        self._manager, self._sync_every, self._outer = manager, sync_every, outer_optimizer
        self._on_round, self._options = options.pop("on_round", None), options
        self._attached, self._showing_shared = ExitStack(), ExitStack()
        self._training = False
        self._wandb: WandbCallback | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        # The Trainer hides its DDP wrapper, so `SparseDiLoCo` cannot make this check itself.
        if isinstance(self._manager, dist.ProcessGroup):
            _require_one_island(1, args)
        self._showing_shared.close()  # An earlier call of train() may have ended in an error.
        self._attached.close()
        model = parts["model"]
        trainable = [p for p in model.parameters() if p.requires_grad]
        self.diloco = SparseDiLoCo(
            self._manager,
            [model],
            parts["optimizer"],
            self._outer(trainable) if self._outer else None,
            self._sync_every,
            on_round=self._report,
            **self._options,
        )
        _require_one_island(self.diloco.ranks, args)
        self._wandb = _join_wandb(self._sync_every) if state.is_world_process_zero else None
        if self._wandb is not None:
            self._wandb.record_settings(self.diloco.settings)
        if state.global_step:
            self._resume(_state_file(args, _resumed_from() or _checkpoint(args, state)), model)
        _reseed_sampler(parts["train_dataloader"], self.diloco.name)
        self._attached.enter_context(self.diloco)
        self._plan(args, state)
        self.diloco.catch_up()
        self._training = True
        if args.eval_on_start:
            self._show_shared()

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        # Restore the local weights here, as `on_evaluate` runs once for each evaluation set.
        self._showing_shared.close()
        self._plan(args, state)  # A step that overflowed is used up, though no hook has seen it.

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if state.global_step >= state.max_steps:
            # Finish now, so that the last evaluation and checkpoint include every step.
            self._finish()
        elif control.should_evaluate or control.should_save:
            self._show_shared()

    on_epoch_end = on_step_end

    def on_evaluate(self, *_: Any, **parts: Any) -> None:
        if self._wandb is not None:
            self._wandb.log({k: v for k, v in parts["metrics"].items() if k.endswith("_loss")})

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        if args.save_only_model:
            return
        self._showing_shared.close()
        saved = {
            "version": _VERSION,
            "diloco": self.diloco.state_dict(),
            "local": _changing_tensors(parts["model"]),
            "wandb": self._wandb and self._wandb.state_dict(),
        }
        path = _state_file(args, _checkpoint(args, state))
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            torch.save(saved, temporary)

    def on_log(self, *_: Any, **parts: Any) -> None:
        if isinstance(self._manager, Bucket) and "loss" in parts["logs"]:
            self._manager.note(loss=float(parts["logs"]["loss"]))
        # After an early stop, the summary is the last event before the best model is loaded.
        if "train_runtime" in parts["logs"]:
            self._finish()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._finish()
        if self._wandb is not None:
            self._wandb.flush()
            self._wandb = None

    def _plan(self, args: TrainingArguments, state: TrainerState) -> None:
        on_a_rank = state.train_batch_size or args.train_batch_size
        batch_size = on_a_rank * args.gradient_accumulation_steps * args.world_size
        self.diloco.plan(max(state.max_steps - state.global_step, 0), batch_size)

    def _report(self, report: RoundReport) -> None:
        for listener in (self._wandb, self._on_round):
            if listener is not None:
                listener(report)

    def _show_shared(self) -> None:
        self._showing_shared.enter_context(self.diloco.shared_weights())

    def _finish(self) -> None:
        if self._training:
            self._training = False
            self._showing_shared.close()
            with self._attached:
                self.diloco.finish()

    def _resume(self, path: Path, model: nn.Module) -> None:
        if not all(gather_object([path.exists()])):
            warnings.warn(
                f"{path.parent} lacks the state of a SparseDiLoCoCallback with this many ranks, so "
                "this island starts as a newcomer, from the checkpoint's weights",
                stacklevel=2,
            )
            return
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if saved.get("version") != _VERSION:
            raise MismatchError(f"{path} has version {saved.get('version')!r}, not {_VERSION}")
        if not self.diloco.load_state_dict(saved["diloco"]):
            return  # The checkpoint is another island's, and only it may send its local progress.
        for name, tensor in _changing_tensors(model).items():
            tensor.copy_(saved["local"][name])
        if self._wandb is not None and saved["wandb"]:
            self._wandb.load_state_dict(saved["wandb"])


def _checkpoint(args: TrainingArguments, state: TrainerState) -> Path:
    return Path(args.output_dir or "", f"checkpoint-{state.global_step}")


def _state_file(args: TrainingArguments, checkpoint: Path) -> Path:
    return checkpoint / f"diloco_sparse-{args.process_index}-of-{args.world_size}.pt"


def _require_one_island(ranks: int, args: TrainingArguments) -> None:
    """Refuse a Manager that spans fewer ranks than the Trainer averages its gradients over."""
    if ranks < (size := args.world_size):
        raise ValueError(
            f"{size} ranks train this model together, so they are one island: give each a torchft "
            f"Manager with its rank, world_size={size} and the island's replica_id, as "
            "build_manager does when it is given island_group, or give the Bucket an island_group"
        )


def _resumed_from() -> Path | None:
    """The checkpoint that `train()` resumed from. Callbacks are not told, so search the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(given := frame.f_locals.get("resume_from_checkpoint"), str | Path):
            return Path(given)
        frame = frame.f_back
    return None


def _changing_tensors(model: nn.Module) -> Mapping[str, Tensor]:
    """This rank's shards of the trainable parameters and the buffers. They are not copies."""
    shards.reshard([model])
    return {
        name: shards.local(tensor)
        for name, tensor in naming.tensors(model).items()
        if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
    }


def _reseed_sampler(loader: Any, island: str) -> None:
    """Mix the island's name into the sampler's seed, or all islands would draw the same batches."""
    sampler = loader.get_sampler() if hasattr(loader, "get_sampler") else None
    if isinstance(sampler, SeedableRandomSampler):
        mixed = xxhash.xxh3_128_digest(msgspec.msgpack.encode([sampler.initial_seed, island]))
        sampler.initial_seed = int.from_bytes(mixed[:4])
    else:
        warnings.warn(
            "SparseDiLoCoCallback cannot reshuffle this training data. Give each island its own "
            "shard or order of it: otherwise they all train on the same batches.",
            stacklevel=2,
        )


def _join_wandb(sync_every: int) -> "WandbCallback | None":
    """A callback on the Trainer's wandb run, if `report_to="wandb"` has opened one."""
    if getattr(sys.modules.get("wandb"), "run", None) is None:
        return None
    from diloco_sparse.integrations.wandb import WandbCallback

    return WandbCallback(steps_per_round=sync_every)
