"""Makes a Hugging Face `Trainer`, or one of TRL's, an island."""

import inspect
import json
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from functools import partial, wraps
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import msgspec
import torch
import torch.distributed as dist
import transformers.trainer
import xxhash
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainingArguments

from diloco_sparse import Bucket, MismatchError, RoundReport, SparseDiLoCo, compress, naming, shards
from diloco_sparse.errors import logger
from diloco_sparse.integrations import RECORDS, byte_totals, resuming
from diloco_sparse.optimizer.checkpoint import nest, recut
from diloco_sparse.optimizer.inner import Inner
from diloco_sparse.patches import Publisher, models
from diloco_sparse.store import Location, replacing

_VERSION = 1
_COMPUTE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_EVENTS = [name for name in vars(TrainerCallback) if name.startswith("on_")]
_STOCK = "transformers.", "axolotl.telemetry.", "axolotl.utils.", "llamafactory.", __name__
"""Hooks from these modules use no weights between steps."""


class SparseDiLoCoCallback(TrainerCallback):
    """Runs a `SparseDiLoCo`, its attribute `diloco`, for the length of `trainer.train()`.

    Evaluations, saved models and, between steps, other callbacks get the shared weights.

    Args:
        manager: A `Bucket`, a torchft `Manager`, or a process group with one rank for each island.
        sync_every: The most optimizer steps between rounds. An island with less data takes fewer.
        outer_optimizer: Builds one from the trainable parameters. None is the library's own step.
        as_newcomer: Whether a checkpoint may be resumed that lacks this island's own state.
        publish: A store's URL or a `Publisher`, to which each round goes as by `publish_to`.
        **options: Any other keyword of `SparseDiLoCo`, except `balance_steps`. Under the own outer
            step, `fragment_sync_delay` is 1 by default.
    """

    def __init__(
        self,
        manager: Any,
        *,
        sync_every: int,
        outer_optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] | None = None,
        as_newcomer: bool = False,
        publish: Location | Publisher | None = None,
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
        overlaps = sync_every != 1 and not outer_optimizer and options.get("max_staleness") != 0
        options.setdefault("fragment_sync_delay", int(overlaps))
        self._manager, self._sync_every, self._outer = manager, sync_every, outer_optimizer
        self._on_round, self._options = options.pop("on_round", None), options
        self._as_newcomer, self._attached = as_newcomer, ExitStack()
        self._publisher = publish
        self._wandb: Any = None  # A Trainer may evaluate before it trains.

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any] | None) -> Self:
        """Build it from a YAML file's section `diloco_sparse`, once the ranks have their group.

        `bucket` is a URL, and `visible` has keywords of `Visible`. The rest are keywords of
        `Bucket` and of this class.
        """
        if not isinstance(settings, Mapping) or not settings.keys() >= {"bucket", "name"}:
            raise ValueError("the YAML needs a section diloco_sparse, with a bucket and a name")
        options = {"sync_every": 8, **settings}
        url, visible = options.pop("bucket"), options.pop("visible", None)
        if visible and options.get("compressor", "visible") == "visible":
            options["compressor"] = compress.Visible(**visible)
        of_bucket = {f.name: options.pop(f.name) for f in fields(Bucket) if f.name in options}
        return cls(Bucket(url, island_group=dist.group.WORLD, **of_bucket), **options)

    def on_train_begin(self, args: TrainingArguments, state: Any, *_: Any, **parts: Any) -> None:
        self._detach()  # An earlier call of train() may have ended in an error.
        self._trainer, checkpoint = _running_train()
        self._is_sharded = self._trainer.is_deepspeed_enabled or self._trainer.is_fsdp_enabled
        if checkpoint or not hasattr(self, "diloco"):
            self._model, self._inner = _what_is_synced(self._trainer)
            dtype = _COMPUTE_DTYPES.get(self._trainer.accelerator.mixed_precision)
            if dtype and self._is_sharded and not checkpoint:
                models.unround(self._model, dtype)
                self._inner.store()
            self.diloco = self._build(self._manager, on_round=self._report)
            self.diloco.describe(self._model, self._trainer.processing_class)
            self.diloco.require_same(_how_it_judges(self._trainer))
            held = {str(p.dtype) for p in self._model.parameters() if not p.requires_grad}
            self.diloco.require_same({f"{naming.SETTING}of frozen dtypes": str(sorted(held))})
            self._optimizer = parts["optimizer"]
        elif parts["optimizer"] is not self._optimizer:
            raise ValueError(
                "this callback has trained with another optimizer: resume its run from a "
                "checkpoint, or start a new one with a new callback and, for a Bucket, a new path"
            )
        # The Trainer hides its DDP wrapper, so `SparseDiLoCo` cannot make this check itself.
        shards.require_one_island(self.diloco.ranks, args.world_size)
        self._publisher = self._as_publisher(self._publisher) if self._publisher else None
        if args.process_index == 0 and getattr(sys.modules.get("wandb"), "run", None) is not None:
            from diloco_sparse.integrations.wandb import WandbCallback

            self._wandb = WandbCallback(steps_per_round=self._sync_every)
            self._wandb.record_settings(self.diloco.settings)
            self._wandb.publisher = self._publisher
        self._file = f"diloco_sparse-{args.process_index}-of-{args.world_size}.pt"
        self._batch_size = self._trainer.get_total_train_batch_size(args)
        if checkpoint:
            self._resume(Path(checkpoint, self._file))
        self._must_introduce = not _reseed_sampler(parts["train_dataloader"], self.diloco.name)
        share = self.diloco._private.rewind
        self._forked_at = None if share is None else resuming.rewind(self._trainer, share)
        self._attached.enter_context(self.diloco)
        self.on_step_begin(args, state)
        self.diloco.catch_up()
        if self._publisher is not None:
            self.diloco.publish_to(self._publisher)
        own = {"name": self.diloco.name, "model": getattr(parts["model"], "name_or_path", "")}
        own |= {"learning_rate": args.learning_rate, "max_steps": state.max_steps}
        self._record("start", settings=own | dict(self.diloco.settings))
        self._in_step = self._finished = False
        self._wrap_trainer()

    def on_step_begin(self, args: TrainingArguments, state: Any, *_: Any, **__: Any) -> None:
        # Plan at each step, as one that overflowed is used up, though no hook has seen it.
        self.diloco.plan(left := max(state.max_steps - state.global_step, 0), self._batch_size)
        self.diloco.overlapping = left > self._options["fragment_sync_delay"] + 1

    def on_log(self, args: TrainingArguments, state: Any, *_: Any, **parts: Any) -> None:
        logs = {key: value for key, value in parts["logs"].items() if value is not None}
        held_out = _held_out(self._trainer, logs) if hasattr(self, "diloco") else {}
        if isinstance(self._manager, Bucket):
            notes = {key: logs[key] for key in logs.keys() & {"loss", "reward"}}
            self._manager.note(**notes, **dict(zip(["held_out"], held_out.values(), strict=False)))
        if self._wandb is not None:
            reward = {"train_reward": logs["reward"]} if "reward" in logs else {}
            losses = {k: v for k, v in logs.items() if k.endswith("_loss") and k != "train_loss"}
            self._wandb.log(reward | losses | held_out)
        if held_out:
            self._record("evaluation", round=self.diloco.round, step=state.global_step, **held_out)

    def on_train_end(self, args: TrainingArguments, state: Any, *_: Any, **__: Any) -> None:
        self._detach()
        if args.load_best_model_at_end:
            self._agree_on_best_model(args, state)
        self._record("end")
        if self._wandb is not None:
            self._wandb.flush()
            self._wandb = None

    def _build(self, peers: Any, **overrides: Any) -> SparseDiLoCo:
        trainer, options = self._trainer, self._options | overrides
        rule: Any = compress.resolve(options.get("compressor", "visible"))
        if trainer.args.fp16 and getattr(rule, "precision", None) == "bf16":
            options["compressor"] = replace(rule, precision="fp16")
        trainable = [p for p in self._model.parameters() if p.requires_grad]
        outer = self._outer(trainable) if self._outer else None
        return SparseDiLoCo(peers, [self._model], self._inner, outer, self._sync_every, **options)

    def _as_publisher(self, store: Location | Publisher) -> Publisher:
        """A URL gets the islands' key and the Trainer's tokenizer, which may have been changed."""
        if isinstance(store, Publisher):
            return store
        with TemporaryDirectory() as files:
            if self._trainer.processing_class is not None:
                self._trainer.processing_class.save_pretrained(files)
            return Publisher(store, files=files, key=self._options.get("key"))

    def _wrap_trainer(self) -> None:
        """Go before the other callbacks, and wrap the methods for which the Trainer has no hook."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)
        # All ranks swap the weights for a hook, even if only one of them has it.
        self._hooked = set(gather_object([each for each in _EVENTS if _is_hooked(handler, each)]))
        wrap = partial(_wrap, self._attached)
        wrap(handler, "call_event", self._call_event)
        wrap(trainer, "get_batch_samples", self._draw)
        wrap(trainer, "_evaluate", self._evaluate_once)
        wrap(trainer, "_save_checkpoint", self._save)
        for name in ("evaluate", "predict", "save_model"):
            wrap(trainer, name, self._shared_weights()(operator.call))

    def _call_event(self, call_event: Any, event: str, *args: Any, **parts: Any) -> Any:
        """Run all callbacks' hooks for an event, with the shared weights if they use the model."""
        if event in ("on_step_begin", "on_step_end"):
            self._in_step = event == "on_step_begin"
        # The last round precedes the last evaluation and checkpoint. After an early stop it comes
        # as the summary is logged, which is the last event before the best model is loaded.
        state, handler = self._trainer.state, self._trainer.callback_handler
        is_last_step = event == "on_step_end" and state.global_step >= state.max_steps
        if not self._finished and (is_last_step or "train_runtime" in parts.get("logs", ())):
            self._finished = True
            self.diloco.finish()
            if self._wandb is not None:
                self._wandb.count_patches()
        is_hooked = event in self._hooked or _is_hooked(handler, event)
        with ExitStack() as stack:
            if is_hooked and not (self._in_step or self._finished):
                show = partial(stack.enter_context, self._shared_weights())
                if self._is_sharded or self.diloco.ranks > 1:
                    show()  # The swap takes all ranks, and a hook may use the model on only one.
                else:
                    stack.enter_context(_OnFirstUse(self._trainer.model, show))
            return call_event(event, *args, **parts)

    @contextmanager
    def _shared_weights(self) -> Iterator[None]:
        """Show the shared weights, and refuse a change to them, as the local ones would undo it."""
        shards.reshard([self._model])
        # This is a use of the model, so a hook that gets here keeps the shared weights to its end.
        trainable = [p for p in self._trainer.model.parameters() if p.requires_grad]
        with self.diloco.shared_weights():
            before = _checksum(trainable)
            yield
            if _checksum(trainable) != before:
                raise RuntimeError(
                    "a callback changed the model between steps, where it holds the shared "
                    "weights. Change this island's own in on_optimizer_step"
                )

    def _evaluate_once(self, evaluate: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluate a round once, as a repeat would pass for a plateau. Save what may be best."""
        trainer, history = self._trainer, self._trainer.state.log_history
        latest = {key: value for row in history for key, value in row.items()}
        if latest.get("diloco_round") == self.diloco.round:
            return latest
        metrics = evaluate(*args, **kwargs)
        history[-1]["diloco_round"] = self.diloco.round
        trainer.control.should_save |= trainer.args.load_best_model_at_end
        return metrics

    def _draw(self, get_batch_samples: Any, *args: Any) -> Any:
        """Tell the other islands which batches this one began with, and in which round."""
        batches, items = get_batch_samples(*args)
        if self._must_introduce:
            self.diloco.introduce(f"{_digest(batches)} {self.diloco.round:012}")
            self._must_introduce = False
        return batches, items

    def _report(self, report: RoundReport) -> None:
        self._islands, others = report.islands, dict(report.introductions)
        own = others.pop(self.diloco.name, "")
        for name, theirs in others.items():
            if theirs[:8] == own[:8] and theirs <= own:  # Of twins, the later leaves, or both.
                raise MismatchError(
                    f"{self.diloco.name!r} and {name!r} draw the same batches: give each its own "
                    "shard of the data, or shuffle with a seed of its own"
                )
        totals = byte_totals(gather_object([report]))
        moved = {kind: totals[kind] for kind in ("bytes", "dense_bytes")}
        self._record("round", islands=report.islands, seconds=report.blocked_seconds, **moved)
        for listener in (self._wandb, self._on_round):
            if listener is not None:
                listener(report)

    def _record(self, kind: str, **values: object) -> None:
        """Add a line for `diloco-sparse report`. A folder may have served other runs before."""
        if self._trainer.is_world_process_zero():
            line = {"version": 1, "run": self.diloco.run_id, "kind": kind, **values}
            with Path(self._trainer.args.output_dir, RECORDS).open("a") as file:
                print(json.dumps(line), file=file)

    def _agree_on_best_model(self, args: TrainingArguments, state: Any) -> None:
        """Islands may differ on the best round, so they begin a new run, which makes them equal."""
        # The weights that most islands hold win, or else those of the lowest name.
        sign = -1 if args.greater_is_better else 1
        loss = sign * state.best_metric if state.best_model_checkpoint else math.inf
        name = f"{2 + math.atan(loss):.16f}-{_digest(self.diloco.name)}"  # It sorts as the loss.
        if isinstance(peers := self._manager, Bucket):
            url = f"{str(peers.url).rstrip('/')}/best-{self.diloco.round}"
            peers = replace(peers, url=url, min_islands=self._islands)
        with self._build(peers, name=name, compressor="dense", pin_memory=False) as vote:
            vote._shared.carry_buffers(like=self.diloco._shared)
            vote.finish()

    def _detach(self) -> None:
        """Leave as if by an error, since a clean exit from `SparseDiLoCo` would take a round."""
        self._attached.__exit__(GeneratorExit, GeneratorExit(), None)

    def _save(self, save_checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        """Write this rank's file first, as the Trainer goes on to delete older checkpoints."""
        if self._forked_at is not None:
            resuming.set_aside(self._trainer, self._forked_at)
            self._forked_at = None
        if not (trainer := self._trainer).args.save_only_model:
            self._inner.fetch()
            saved = {
                "version": _VERSION,
                "diloco": self.diloco.state_dict(),
                "local": {n: shards.local(t) for n, t in _changing_tensors(self._model).items()},
                "wandb": self._wandb and self._wandb.state_dict(),
                "batch_size": self._batch_size,
                "layout": resuming.layout(trainer),
            }
            folder = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            with replacing(folder / self._file) as temporary:
                torch.save(saved, temporary)
            current = folder.glob(f"*-of-{self.diloco.ranks}.pt")
            for stale in {*folder.glob(resuming.FILES)} - {*current}:
                stale.unlink(missing_ok=True)  # Another number of ranks has saved this step before.
        with ExitStack() as stack:  # The best model is loaded from what these two save.
            shared = self._shared_weights()(operator.call)
            _wrap(stack, transformers.trainer, "save_fsdp_model", shared)
            if trainer.is_deepspeed_enabled:
                _wrap(stack, trainer.model_wrapped, "save_checkpoint", shared)
            save_checkpoint(*args, **kwargs)

    def _resume(self, path: Path) -> None:
        paths, trainer = [path], self._trainer
        if is_foreign := any(gather_object([resuming.is_foreign(trainer, path.parent)])):
            if trainer.args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
                raise MismatchError("a schedule that follows a metric needs the same sharding")
            logger.warning("%s has other sharding, so the inner optimizer starts anew", path.parent)
            self._inner.schedules.rewind(1, taken=resuming.rewind(trainer, 1, forget_best=True))
        if is_foreign or not all(gather_object([path.exists()])):  # Each rank needs all files.
            count = len([*path.parent.glob(resuming.FILES)]) or 1
            paths = [path.with_name(f"diloco_sparse-{rank}-of-{count}.pt") for rank in range(count)]
        if not all(gather_object([all(map(Path.exists, paths))])):
            if self._as_newcomer and not is_foreign:
                return
            raise MismatchError(
                f"{path.parent} lacks the state of a SparseDiLoCoCallback, or of some ranks. "
                "Resume another, or take its weights under its own sharding by as_newcomer=True"
            )
        files = [torch.load(each, "cpu", weights_only=True, mmap=True) for each in paths]
        if (saved := files[0]).get("version") != _VERSION:
            raise MismatchError(f"{path} has version {saved.get('version')!r}, not {_VERSION}")
        state = {key: value for each in files for key, value in each["diloco"].items()}
        if is_foreign:
            state = nest(recut(state, self.diloco._island), self.diloco._ranks)
        if not self.diloco.load_state_dict(state, as_newcomer=self._as_newcomer):
            if is_foreign:  # The Trainer has loaded no weights.
                self.diloco._model.restart()
            return  # The checkpoint is another island's, and only it may send its local progress.
        size = saved.get("batch_size", self._batch_size)
        if paths != [path] and trainer.args.max_steps < 0 and size != self._batch_size:
            raise MismatchError(
                f"a step had {size} rows and now has {self._batch_size}, which would move the "
                "epochs' end. Keep its size, as by gradient_accumulation_steps, or set max_steps"
            )
        for name, tensor in _changing_tensors(self._model).items():
            parts = [each["local"][name] for each in files]
            shards.local(tensor).copy_(parts[0] if paths == [path] else shards.cut(parts, tensor))
        self._inner.store()
        if self._wandb is not None and saved["wandb"]:
            self._wandb.load_state_dict(saved["wandb"])


class _OnFirstUse(torch.overrides.TorchFunctionMode):
    """Within this block, runs `action` before the first operation on a tensor of the model."""

    def __init__(self, model: nn.Module, action: Callable[[], object]) -> None:
        self._watched = {tensor.data_ptr() for tensor in naming.tensors(model).values()}
        self._action = action

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = tree_leaves((args, kwargs)) if self._watched else ()
        dense = (x for x in operands if isinstance(x, Tensor) and x.layout == torch.strided)
        if any(tensor.data_ptr() in self._watched for tensor in dense):
            self._watched.clear()
            self._action()
        return func(*args, **kwargs or {})


@wraps(transformers.Trainer.train)
def _train(trainer: Any, *args: Any, _own: Any = transformers.Trainer.train, **kwargs: Any) -> Any:
    """Keep `train()` from loading a checkpoint of other sharding, which the callback reads."""

    def load(method: Any, *args: Any, **kwargs: Any) -> None:
        folders = (each for each in args if isinstance(each, str | Path))
        if not any(resuming.is_foreign(trainer, folder) for folder in folders):
            method(*args, **kwargs)

    with ExitStack() as stack:
        if any(isinstance(c, SparseDiLoCoCallback) for c in trainer.callback_handler.callbacks):
            for name in ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_scaler"):
                _wrap(stack, trainer, name, load)
            if trainer.is_deepspeed_enabled:
                _wrap(stack, transformers.trainer, "deepspeed_load_checkpoint", load)
        return _own(trainer, *args, **kwargs)


# A callback that `add_callback` has added is first called after the checkpoint has been loaded.
transformers.Trainer.train = _train  # type: ignore[method-assign, assignment]


def _wrap(until: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    until.callback(setattr, owner, name, method := getattr(owner, name))
    setattr(owner, name, wraps(method)(partial(wrapper, method)))


def _is_hooked(handler: Any, event: str) -> bool:
    return not all(getattr(each, event).__module__.startswith(_STOCK) for each in handler.callbacks)


def _running_train() -> tuple[Any, str | None]:
    """The Trainer and the checkpoint that it resumes. Callbacks are not told, so ask the stack."""
    scopes = (call.frame.f_locals for call in inspect.stack(0))
    scope = next(each for each in scopes if "resume_from_checkpoint" in each)
    return scope["self"], scope["resume_from_checkpoint"]


def _what_is_synced(trainer: Any) -> tuple[nn.Module, Any]:
    """The model whose weights rounds read and write, and its `Inner` optimizer."""
    if not trainer.is_deepspeed_enabled:
        return trainer.model, Inner([trainer.optimizer])
    transformers.utils.versions.require_version("deepspeed>=0.18.6")
    from diloco_sparse.integrations.deepspeed import Masters

    return (masters := Masters(trainer.model_wrapped)).model, masters


def _how_it_judges(trainer: Any) -> dict[str, str]:
    """No metric crosses the wire, so islands decide alike only if these settings are the same."""
    metric, loads_best = trainer.args.metric_for_best_model, trainer.args.load_best_model_at_end
    data: Any = (metric and trainer.eval_dataset) or ()
    read = partial(DataLoader, batch_size=None, collate_fn=_digest, generator=torch.Generator())
    datasets = data.values() if isinstance(data, dict) else [data]
    rows = _digest([list(islice(read(dataset), 256)) for dataset in datasets])
    label = f"{naming.SETTING}of metric_for_best_model, eval_dataset or load_best_model_at_end"
    return {label: f"{metric, rows, loads_best}, which all islands must share"}


def _held_out(trainer: Any, logs: Mapping[str, Any]) -> dict[str, float]:
    """The reward, or else the loss, if these are the logs of the first `eval_dataset`."""
    data = trainer.eval_dataset
    prefix = f"eval_{next(iter(data))}" if isinstance(data, dict) else "eval"
    metric = "reward" if f"{prefix}_reward" in logs else "loss"
    value = logs.get(f"{prefix}_{metric}")
    return {} if value is None else {f"held_out_{metric}": float(value)}


def _changing_tensors(model: nn.Module) -> Mapping[str, Tensor]:
    """The trainable parameters and the buffers."""
    shards.reshard([model])
    tensors = naming.tensors(model).items()
    return {name: t for name, t in tensors if t.requires_grad or not isinstance(t, nn.Parameter)}


def _reseed_sampler(loader: Any, island: str) -> bool:
    """Mix the island's name into the sampler's seed, and return whether it has one."""
    batches: Any = getattr(loader, "batch_sampler", None)  # With several ranks, it wraps another.
    batches = getattr(batches, "batch_sampler", batches)
    sampler: Any = getattr(batches, "sampler", None)
    if not isinstance(generator := getattr(sampler, "generator", False), torch.Generator | None):
        return False
    seed = getattr(sampler, "initial_seed", (generator or torch.default_generator).initial_seed())
    sampler.initial_seed = int(_digest([seed, island]), 16)  # Accelerate's seeds each epoch by it.
    sampler.generator = torch.Generator().manual_seed(sampler.initial_seed)
    if hasattr(batches, "generate_batches"):  # axolotl has packed its batches by the old seed.
        batches.set_epoch(0)
        batches.generate_batches()
    return True


def _checksum(tensors: list[Tensor]) -> str:
    parts = (getattr(tensor, "ds_tensor", tensor) for tensor in tensors)  # ZeRO-3 has it there.
    return _digest([shards.local(part).sum(dtype=torch.float32) for part in parts])


def _digest(data: Any) -> str:
    """Eight hex digits for plain values and arrays. Others, such as images, count by type."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    return xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(data, enc_hook=plain))[:8]
