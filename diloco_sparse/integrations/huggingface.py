"""Makes a Hugging Face `Trainer`, or one of TRL's, an island.

bucket = Bucket("s3://bucket/run", min_islands=2)
Trainer(..., callbacks=[SparseDiLoCoCallback(bucket, sync_every=8, name="paris")]).train()
"""

import inspect
import math
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

try:
    from accelerate.utils import gather_object
    from transformers import DefaultFlowCallback, TrainerCallback, TrainerState, TrainingArguments
except ModuleNotFoundError as error:
    message = "the Trainer callback needs two packages: pip install transformers accelerate"
    raise ModuleNotFoundError(message, name=error.name) from error

from diloco_sparse import Bucket, MismatchError, Pulse, SparseDiLoCo, Visible, naming, shards
from diloco_sparse.atomic import replacing

if TYPE_CHECKING:
    from torchft import Manager

    from diloco_sparse import RoundReport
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
        as_newcomer: Whether a checkpoint may be resumed that lacks this island's own state.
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
        as_newcomer: bool = False,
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
        self._as_newcomer, self._training, self._islands = as_newcomer, False, 1
        self._compared = False
        self._wandb: WandbCallback | None = None

    def on_train_begin(self, args: TrainingArguments, *_: Any, **parts: Any) -> None:
        self._detach()  # An earlier call of train() may have ended in an error.
        self._trainer, checkpoint = _running_train()
        if checkpoint or not hasattr(self, "diloco"):
            self.diloco = self._build(self._manager, on_round=self._report)
            self._require_same_judge(args)
            self._optimizer = parts["optimizer"]
        elif parts["optimizer"] is not self._optimizer:
            raise ValueError(
                "this callback has trained with another optimizer: resume its run from a "
                "checkpoint, or start a new one with a new callback and, for a Bucket, a new path"
            )
        # The Trainer hides its DDP wrapper, so `SparseDiLoCo` cannot make this check itself.
        shards.require_one_island(self.diloco.ranks, args.world_size)
        if args.process_index == 0 and getattr(sys.modules.get("wandb"), "run", None) is not None:
            from diloco_sparse.integrations.wandb import WandbCallback

            self._wandb = WandbCallback(steps_per_round=self._sync_every)
            self._wandb.record_settings(self.diloco.settings)
        self._file = f"diloco_sparse-{args.process_index}-of-{args.world_size}.pt"
        if checkpoint:
            self._resume(Path(checkpoint, self._file))
        self._has_own_batches = _reseed_sampler(parts["train_dataloader"], self.diloco.name)
        self._attached.enter_context(self.diloco)
        self.on_step_begin()
        self.diloco.catch_up()
        self._training = True
        self._hook_into_trainer()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._showing_shared.close()
        # Plan at each step, as one that overflowed is used up, though no hook has seen it.
        args, state = self._trainer.args, self._trainer.state
        on_a_rank = state.train_batch_size or args.train_batch_size
        batch_size = on_a_rank * args.gradient_accumulation_steps * args.world_size
        self.diloco.plan(max(state.max_steps - state.global_step, 0), batch_size)

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            # Finish now, so that the last evaluation and checkpoint include every step.
            self._finish()
        elif control.should_evaluate or control.should_save:
            self._show_shared()

    def _show_shared(self, *_: Any, **__: Any) -> None:
        self._showing_shared.enter_context(self.diloco.shared_weights())

    on_epoch_end = on_save = _show_shared

    def on_evaluate(self, *_: Any, **parts: Any) -> None:
        if self._wandb is not None:
            self._wandb.log({k: v for k, v in parts["metrics"].items() if k.endswith("_loss")})

    def on_log(self, *_: Any, **parts: Any) -> None:
        if isinstance(self._manager, Bucket) and "loss" in parts["logs"]:
            self._manager.note(loss=float(parts["logs"]["loss"]))
        # After an early stop, the summary is the last event before the best model is loaded.
        if "train_runtime" in parts["logs"]:
            self._finish()

    def on_train_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        self._detach()
        if args.load_best_model_at_end:
            self._agree_on_best_model()
        if self._wandb is not None:
            self._wandb.flush()
            self._wandb = None

    def _build(self, peers: Any, **overrides: Any) -> SparseDiLoCo:
        args, model, options = self._trainer.args, self._trainer.model, self._options | overrides
        rule = options.get("compressor", "visible")
        rule = {"visible": Visible(), "pulse": Pulse()}.get(str(rule), rule)
        if args.fp16 and getattr(rule, "precision", None) == "bf16":
            options["compressor"] = replace(rule, precision="fp16")
        trainable = [p for p in model.parameters() if p.requires_grad]
        inner, outer = self._trainer.optimizer, self._outer(trainable) if self._outer else None
        return SparseDiLoCo(peers, [model], inner, outer, self._sync_every, **options)

    def _require_same_judge(self, args: TrainingArguments) -> None:
        """No metric crosses the wire, so islands decide alike only if they measure alike."""
        data: Any = (args.metric_for_best_model and self._trainer.eval_dataset) or ()
        read = partial(DataLoader, batch_size=None, collate_fn=_digest, generator=torch.Generator())
        sets = data.values() if isinstance(data, dict) else [data]
        rows = _digest([list(islice(read(each), 256)) for each in sets])
        judged = args.metric_for_best_model, rows, args.load_best_model_at_end
        label = f"{naming.SETTING}of metric_for_best_model, eval_dataset or load_best_model_at_end"
        self.diloco.require_same({label: f"{judged}, which all islands must share"})

    def _hook_into_trainer(self) -> None:
        """Go before the other callbacks, and wrap what they can ask of the Trainer at any time."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        ahead = [each for each in handler.callbacks if isinstance(each, DefaultFlowCallback)]
        handler.callbacks = list(dict.fromkeys([*ahead, self, *handler.callbacks]))
        wrapped = {
            "_evaluate": partial(self._evaluate_once, trainer._evaluate),
            "_save_checkpoint": partial(self._save, trainer._save_checkpoint),
            "get_batch_samples": partial(self._draw, trainer.get_batch_samples),
        }
        for name in ("evaluate", "predict", "save_model"):
            wrapped[name] = self.diloco.shared_weights()(getattr(trainer, name))
        for name, method in wrapped.items():
            self._attached.callback(setattr, trainer, name, getattr(trainer, name))
            setattr(trainer, name, method)

    def _evaluate_once(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Evaluate a round once, as a repeat would pass for a plateau. Save what may be best."""
        trainer, history = self._trainer, self._trainer.state.log_history
        metrics = {key: value for row in history for key, value in row.items()}
        if metrics.get("diloco_round") != self.diloco.round:
            metrics = evaluate(*args, **kwargs)
            history[-1]["diloco_round"] = self.diloco.round
            trainer.control.should_save |= trainer.args.load_best_model_at_end
        return metrics

    def _save(self, save_checkpoint: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Write this rank's file first, as the Trainer goes on to delete older checkpoints."""
        if not (trainer := self._trainer).args.save_only_model:
            self._showing_shared.close()
            saved = {
                "version": _VERSION,
                "diloco": self.diloco.state_dict(),
                "local": _changing_tensors(trainer.model),
                "wandb": self._wandb and self._wandb.state_dict(),
            }
            folder = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / self._file) as temporary:
                torch.save(saved, temporary)
        save_checkpoint(*args, **kwargs)

    def _draw(self, get_batch_samples: Callable[..., Any], *args: Any) -> Any:
        drawn = get_batch_samples(*args)
        if not self._has_own_batches:
            self.diloco.introduce(_digest(drawn[0]))
            self._has_own_batches = True
        return drawn

    def _agree_on_best_model(self) -> None:
        """Islands may have evaluated other rounds. Fresh ones take the lowest name's weights."""
        state, sign = self._trainer.state, -1 if self._trainer.args.greater_is_better else 1
        loss = sign * state.best_metric if state.best_model_checkpoint else math.inf
        name = f"{2 + math.atan(loss):.16f}-{_digest(self.diloco.name)}"  # It sorts as the loss.
        if isinstance(peers := self._manager, Bucket):
            url = f"{str(peers.url).rstrip('/')}/best-{self.diloco.round}"
            peers = replace(peers, url=url, min_islands=self._islands)
        with self._build(peers, name=name, compressor="dense", pin_memory=False) as vote:
            vote._shared.carry_buffers(like=self.diloco._shared)
            vote.finish()

    def _report(self, report: "RoundReport") -> None:
        self._islands, others = report.islands, dict(report.introductions)
        own = others.pop(self.diloco.name, None)
        if not self._compared and (twins := [name for name in others if others[name] == own]):
            raise MismatchError(
                f"{self.diloco.name!r} and {twins[0]!r} draw the same batches: give each its own "
                "shard of the data, or shuffle with a seed of its own"
            )
        self._compared |= own is not None  # A twin that comes later is the one to leave.
        for listener in (self._wandb, self._on_round):
            if listener is not None:
                listener(report)

    def _finish(self) -> None:
        self._showing_shared.close()
        if self._training:
            self._training = False
            self.diloco.finish()

    def _detach(self) -> None:
        """Leave as if by an error, since a clean exit from `SparseDiLoCo` would take a round."""
        self._showing_shared.close()
        self._attached.__exit__(GeneratorExit, GeneratorExit(), None)

    def _resume(self, path: Path) -> None:
        if not all(gather_object([path.exists()])):
            if self._as_newcomer:
                return
            raise MismatchError(
                f"{path.parent} lacks the state of a SparseDiLoCoCallback with this many ranks. "
                "Resume from another checkpoint, or pass as_newcomer=True to take only its weights"
            )
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        if saved.get("version") != _VERSION:
            raise MismatchError(f"{path} has version {saved.get('version')!r}, not {_VERSION}")
        if not self.diloco.load_state_dict(saved["diloco"], as_newcomer=self._as_newcomer):
            return  # The checkpoint is another island's, and only it may send its local progress.
        for name, tensor in _changing_tensors(self._trainer.model).items():
            tensor.copy_(saved["local"][name])
        if self._wandb is not None and saved["wandb"]:
            self._wandb.load_state_dict(saved["wandb"])


def _running_train() -> tuple[Any, str | None]:
    """The Trainer and the checkpoint that it resumes. Callbacks are not told, so ask the stack."""
    scopes = (call.frame.f_locals for call in inspect.stack(0))
    scope = next(each for each in scopes if "resume_from_checkpoint" in each)
    return scope["self"], scope["resume_from_checkpoint"]


def _changing_tensors(model: nn.Module) -> Mapping[str, Tensor]:
    """This rank's shards of the trainable parameters and the buffers. They are not copies."""
    shards.reshard([model])
    return {
        name: shards.local(tensor)
        for name, tensor in naming.tensors(model).items()
        if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
    }


def _reseed_sampler(loader: Any, island: str) -> bool:
    """Mix the island's name into the sampler's seed, and return whether it has one."""
    batches = getattr(loader, "batch_sampler", None)  # With several ranks, it wraps another.
    sampler: Any = getattr(getattr(batches, "batch_sampler", batches), "sampler", None)
    if not isinstance(generator := getattr(sampler, "generator", False), torch.Generator | None):
        return False
    seed = getattr(sampler, "initial_seed", (generator or torch.default_generator).initial_seed())
    sampler.initial_seed = int(_digest([seed, island]), 16)  # Accelerate's seeds each epoch by it.
    sampler.generator = torch.Generator().manual_seed(sampler.initial_seed)
    return True


def _digest(data: Any) -> str:
    """A digest of plain values and arrays. Other objects, such as images, count by their type."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(data, enc_hook=plain))[:8]
