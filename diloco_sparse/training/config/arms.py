"""The arms of a comparison: pooled training, dense DiLoCo, and each sparse rule."""

from dataclasses import dataclass, field, replace

from diloco_sparse.training.config.schema import Compressor, Config, OuterConfig


@dataclass
class Pooled(Config):
    """The settings of one optimizer that trains on the batches of all islands.

    It is a lone island with no compression, so its rounds leave its weights as they are.
    """

    pool: list[int] = field(default_factory=list)
    """The steps in a round of each island whose batches it takes."""

    @property
    def arm(self) -> str:
        return "pooled"

    @classmethod
    def of(cls, config: Config) -> "Pooled":
        pool = [config.steps_per_round(index) for index in range(len(config.island_names))]
        return replace(
            cls(**vars(config), pool=pool),
            islands=1,
            sync_every=pool[0],
            compressor="dense",
            outer=OuterConfig(),
            weight="equal",
            balance_steps=False,
            fragments=1,
            fragment_sync_delay=0,
            fragment_update_alpha=0.0,
        )


def arms_of(config: Config) -> list[Config]:
    """The settings of each arm, in the order of training. Each seed begins with pooled."""
    sparse: list[Compressor] = [name for name in config.compressors if name != "dense"]
    sparse = sparse or [config.compressor]
    arms: list[Config] = []
    for seed in config.seeds or [config.seed]:
        common = replace(config, seed=seed, compressors=sparse, keep_checkpoint=False, publish=None)
        dense = replace(common, compressor="dense", outer=replace(config.outer, optimizer="sgd"))
        arms += [Pooled.of(common), dense, *(replace(common, compressor=name) for name in sparse)]
    arms[-1].publish = config.publish  # A store belongs to one run.
    return arms
