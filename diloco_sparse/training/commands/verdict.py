"""Says in words how a sparse run did beside its reference, and what to try if it is behind."""

import math
from statistics import fmean

from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.inputs.corpus import ENOUGH_TOKENS
from diloco_sparse.training.inputs.prompts import ENOUGH_PROMPTS
from diloco_sparse.training.records.comparison import Gap, Group, gap
from diloco_sparse.training.records.summary import Arm

_MARGIN = 0.01
"""By which share of the reference's result an arm may be worse, and still hold that result."""


def verdict(reference: Group, sparse: Group, config: Config) -> str:
    """A few sentences for the end of `compare` and `report`."""
    name, theirs = sparse.label, f"{reference.first.compressor}'s {config.metric}"
    if (found := gap(sparse, reference)) is None:
        return f"{name} and {reference.label} differ in their start or steps, and are not compared"
    gain = fmean(arm.gain for arm in reference.arms.values())
    # Otherwise the untrained model would hold the result too.
    if not gain > _MARGIN * abs(fmean(reference.ends)):
        return (
            f"{theirs} did not improve by {_MARGIN:.0%}, so this says nothing of {name}. "
            "Check inner.lr, or raise rounds"
        )
    if not math.isfinite(found.excess):
        return f"{name} has diverged: its {config.metric} is not finite. Check inner.lr"
    behind = (-found.excess if sparse.first.rl else found.excess) > _MARGIN
    over = "with this seed" if found.seeds == 1 else f"over {found.seeds} seeds"
    sentences = [
        f"{name} {'misses' if behind else 'holds'} {theirs} {over}: it ends "
        f"{abs(found.excess):.2%} {'above' if found.excess > 0 else 'below'}, "
        f"on {sparse.saving} fewer bytes than dense DiLoCo",
        _seeds_say(found),
        held_out_shortage(sparse.first.held_out_size, config),
    ]
    if behind:
        seeds = "more seeds, or " * (found.margin is not None and not found.is_significant)
        sentences.append(f"Try {seeds}{_remedy(config, sparse.first)}")
    return ". ".join(filter(None, sentences))


def held_out_shortage(size: int | None, config: Config) -> str | None:
    """A sentence, if this many held-out tokens or prompts are too few for a verdict."""
    enough, items = (ENOUGH_PROMPTS, "prompts") if config.rl.reward else (ENOUGH_TOKENS, "tokens")
    if size is None or size >= enough:
        return None
    return (
        f"Only {size:,} {items} are held out, and a {_MARGIN:.0%} verdict needs {enough:,}: "
        "add data, or raise data.held_out_sequences"
    )


def _seeds_say(found: Gap) -> str | None:
    if found.margin is None:
        return None
    tell = "tell" if found.is_significant else "do not tell"
    return f"The seeds {tell} them apart: {found.excess:+z.2%} ± {found.margin:.2%} (95% interval)"


def _remedy(config: Config, arm: Arm) -> str:
    visible = config.visible
    if config.outer_settings() is not None:
        return "a new run without the outer settings"
    if arm.compressor != "visible":
        return "compressor=visible"
    sent = arm.bytes_moved / 2 / (config.rounds * config.fragments)
    # Rate control keeps updates near their limit, so a budget that is far off is not the cause.
    if visible.max_bytes is not None and sent > visible.max_bytes / 4:
        return f"visible.max_bytes={2 * visible.max_bytes:.0f}"
    return f"visible.step_scale={visible.step_scale / 2:g}"
