"""Runs torchtitan 0.4's torchft DiLoCo recipes with `SparseDiLoCo`.

Give this module as `--module`, or return `sparse(config)` from a recipe of your own.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

import torch
from torchtitan.experiments.torchft.trainer import FaultTolerantTrainer
from torchtitan_recipes.torchft import llama3 as _recipes

from diloco_sparse import RoundReport, SparseDiLoCo
from diloco_sparse.errors import logger


def sparse(
    config: FaultTolerantTrainer.Config,
    *,
    outer_optimizer: Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer] | None = None,
    **options: Any,
) -> FaultTolerantTrainer.Config:
    """The same recipe with `SparseDiLoCo` in place of torchft's `DiLoCo`.

    `outer_optimizer` builds one from a fragment's trainable parameters, in place of the library's
    own outer step. `options` are keywords of `SparseDiLoCo` that the recipe has no field for.
    """
    settings = getattr(config, "fault_tolerance", None)
    if not (settings and settings.enable and str(settings.semi_sync_method).lower() == "diloco"):
        raise ValueError('sparse() needs fault_tolerance enabled, with semi_sync_method="diloco"')
    if outer_optimizer is not None and not callable(outer_optimizer):
        raise ValueError("outer_optimizer must be a function from parameters to an optimizer")
    given = {each.name: getattr(config, each.name) for each in fields(config) if each.init}
    # Updates are coded on the host, and on NCCL an overlapped round could deadlock with FSDP.
    given["fault_tolerance"] = replace(settings, process_group="gloo")
    given["diloco_sparse"] = _Options(options, outer_optimizer=outer_optimizer)
    return _Trainer.Config(**given)


def __getattr__(name: str) -> Callable[[], FaultTolerantTrainer.Config]:
    """Look up any of torchtitan's own torchft recipes for `--config`, and make it sparse."""
    if not name.startswith("llama3_") or not hasattr(_recipes, name):
        raise AttributeError(f"torchtitan has no torchft recipe {name!r}")
    return lambda: sparse(getattr(_recipes, name)())


class _Options(dict[str, Any]):
    def to_dict(self) -> dict[str, str]:
        """The options as torchtitan logs them and sends them to wandb, without the secret key."""
        return {name: repr(value) for name, value in self.items() if name != "key"}

    def __repr__(self) -> str:
        return repr(self.to_dict())


class _Trainer(FaultTolerantTrainer):  # type: ignore[misc]
    @dataclass(kw_only=True, slots=True)
    class Config(FaultTolerantTrainer.Config):  # type: ignore[misc]
        diloco_sparse: _Options = field(default_factory=_Options)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        engine, settings = self.engine, config.fault_tolerance
        fragments = engine.model_parts
        if split := getattr(engine.model_cls, "_fragment", None):
            fragments = split(fragments[0], settings, len(engine.model_config.layers))
        options = {"on_round": _log, **config.diloco_sparse}
        outer = options.pop("outer_optimizer", None)
        trainable = ([p for p in part.parameters() if p.requires_grad] for part in fragments)
        self.diloco: Any = SparseDiLoCo(
            engine.ft_manager.manager,
            fragments,
            engine.optim.optimizers,
            list(map(outer, trainable)) if outer else None,
            settings.sync_steps,
            fragment_sync_delay=settings.fragment_sync_delay,
            fragment_update_alpha=settings.fragment_update_alpha,
            **options,
        )
        # The Manager is now set up for DiLoCo. Keep the loop from also starting torchft's own.
        config.fault_tolerance = replace(settings, semi_sync_method=None)
        if config.checkpointer is not None:
            engine.checkpointer.states["diloco_sparse"] = self.diloco
            engine.checkpointer._is_checkpoint_owner = lambda: True
            engine.checkpointer.load = partial(self._load, engine.checkpointer.load)
        if config.validator is not None:
            self.validator.validate = self.diloco.shared_weights()(self.validator.validate)

    def train(self) -> None:
        with self.diloco:
            super().train()
            if self.should_continue_training():  # The data has run out before the last step.
                self.diloco.finish()

    def train_step(self, data_iterator: Iterator[Any]) -> None:
        # Plan at each step, as a heal may have moved the count.
        self.diloco.plan(self.config.training.steps - self.engine.num_completed_steps)
        super().train_step(data_iterator)
        if not self.should_continue_training():
            self.diloco.finish()  # Finish here, so that the last checkpoint includes every step.

    def _load(self, load: Callable[..., bool], step: int) -> bool:
        """Each replica has a folder of its own. One with no checkpoint starts from replica 0's."""
        checkpointer, replica = self.engine.checkpointer, self.config.fault_tolerance.replica_id
        own = f"{checkpointer.folder}/replica-{replica}" if replica else checkpointer.folder
        self.diloco.load_state_dict = partial(self.diloco.load_state_dict, as_newcomer=True)
        if checkpointer._find_load_step(own) != -1:
            checkpointer.folder = own
        loaded, checkpointer.folder = load(step=step), own
        return loaded


def _log(report: RoundReport) -> None:
    if report.committed:
        moved = report.bytes_sent + report.bytes_received
        logger.info("round %d: %d bytes, against %d dense", report.round, moved, report.dense_bytes)
