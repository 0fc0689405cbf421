"""Resumes a Hugging Face `Trainer` where it cannot itself: at a fork, or under other sharding."""

import ctypes
import inspect
import sys
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch

FILES = "diloco_sparse-*.pt"


def layout(trainer: Any) -> str:
    """What a Trainer must have in common with a checkpoint to load it."""
    if not trainer.is_deepspeed_enabled:
        return "FSDP2" if trainer.is_fsdp_enabled else "no sharding"
    stage = trainer.accelerator.state.deepspeed_plugin.zero_stage
    return f"ZeRO-{stage} on {trainer.args.world_size} ranks"


def is_foreign(trainer: Any, checkpoint: str | Path) -> bool:
    """Whether a checkpoint has another layout, so that only the callback's files can be read."""
    plugin = trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin
    file = next(Path(checkpoint).glob(FILES), None)
    if file is None or (plugin and plugin.hf_ds_config.is_true("checkpoint.load_universal")):
        return False
    saved = torch.load(file, "cpu", weights_only=True, mmap=True)
    return saved.get("layout") not in (None, layout(trainer))


def rewind(trainer: Any, share: float, *, forget_best: bool = False) -> int:
    """Go to a share of the steps taken, which is returned. Call this from `on_train_begin`."""
    state, args = trainer.state, trainer.args
    step: int = min(round(share * state.global_step), state.max_steps)
    state.global_step = trainer._globalstep_last_logged = trainer._initial_global_step = step
    state.log_history = [row for row in state.log_history if row["step"] <= step]
    if forget_best or (state.best_global_step or 0) > step:
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
    scheduler: Any = getattr(trainer.model_wrapped, "lr_scheduler", None)
    if hasattr(scheduler, "last_batch_iteration"):  # DeepSpeed's own are not torch's.
        scheduler.step(step - 1)
    # By now the Trainer has its place in the data in local variables, so set them as debuggers do.
    frame = next(call.frame for call in inspect.stack(0) if "epochs_trained" in call.frame.f_locals)
    epochs, steps = divmod(step, frame.f_locals["num_update_steps_per_epoch"])
    batches = 0 if args.ignore_data_skip else steps * args.gradient_accumulation_steps
    frame.f_locals.update(epochs_trained=epochs, steps_trained_in_current_epoch=batches)
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    return step


def set_aside(trainer: Any, step: int) -> None:
    """Move the checkpoints from after a step, as a resume would take them for the newest."""
    output = Path(trainer.args.output_dir)
    saved = output.glob("checkpoint-*") if trainer.args.should_save else ()
    later = [path for path in saved if path.name[11:].isdecimal() and int(path.name[11:]) > step]
    aside = later and mkdtemp(prefix="before-fork-", dir=output)
    for path in later:
        path.rename(f"{aside}/{path.name}")
    trainer.accelerator.wait_for_everyone()
