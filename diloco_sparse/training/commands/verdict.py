"""Says in words how a sparse run did beside dense, and what to try if it is behind."""

import math

from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.records.comparison import Gap, Group, gap
from diloco_sparse.training.records.summary import Arm

_LOSS_MARGIN, _GAIN_KEPT = 0.01, 0.98
"""To hold dense's result, a run must end within this margin and keep this share of its gain.

The first is the stricter test in pre-training, and the second in fine-tuning.
"""


def verdict(dense: Group, sparse: Group, config: Config) -> str:
    """A few sentences for the end of `compare` and `report`."""
    name, metric = sparse.label, config.metric
    if (found := gap(sparse, dense)) is None:
        return (
            f"{name} and {dense.label} differ in their start or their steps, and are not compared"
        )
    if found.kept is None:
        return f"dense's {metric} did not improve, so this says nothing of {name}. Check inner.lr"
    if not math.isfinite(found.kept):
        return f"{name} has diverged: its {metric} is not finite. Check inner.lr"
    over = "with this seed" if found.seeds == 1 else f"over {found.seeds} seeds"
    excess = 0.0 if sparse.first.rl else found.excess
    if found.kept >= _GAIN_KEPT and excess <= _LOSS_MARGIN:
        holds = f"{name} holds dense's {metric} {over}, on {sparse.saving} fewer bytes"
        return holds + _seeds_say(found, metric)
    size = f"it keeps {found.kept:.1%} of dense's gain"
    if excess > _LOSS_MARGIN:
        size = f"its loss is {excess:.1%} higher"
    remedy = _remedy(config, sparse.first)
    if found.margin is not None and not found.is_significant:
        remedy = f"more seeds, or {remedy}"
    return f"{name} is behind dense {over}: {size}{_seeds_say(found, metric)}. Try {remedy}"


def _seeds_say(found: Gap, metric: str) -> str:
    if found.margin is None:
        return ""
    tell = "tell" if found.is_significant else "do not tell"
    interval = f"{found.excess:+z.2%} ± {found.margin:.2%}"
    return f". The seeds {tell} them apart: its {metric} differs by {interval} (95% interval)"


def _remedy(config: Config, arm: Arm) -> str:
    visible = config.visible
    if arm.compressor != "visible":
        return "compressor=visible"
    sent = arm.bytes_moved / 2 / (config.rounds * config.fragments)
    # Rate control keeps updates near their limit, so a budget that is far off is not the cause.
    if visible.max_bytes is not None and sent > visible.max_bytes / 4:
        return f"visible.max_bytes={2 * visible.max_bytes:.0f}"
    if (visible.spacings, visible.displacements) != (None, None):
        return "the default rule, without visible.spacings and visible.displacements"
    return f"visible.step_scale={visible.step_scale / 2:g}"
