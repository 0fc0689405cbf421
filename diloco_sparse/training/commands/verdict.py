"""Says in words how a sparse run did beside dense, and what to try if it is behind."""

from diloco_sparse.training.config.schema import Config
from diloco_sparse.training.records.summary import Arm

_LOSS_MARGIN, _GAIN_KEPT = 0.01, 0.98
"""To hold dense's result, a run must end within this margin and keep this share of its gain.

The first is the stricter test in pre-training, and the second in fine-tuning.
"""


def verdict(dense: Arm, sparse: Arm, config: Config) -> str:
    """One or two sentences for the end of `compare`."""
    name, metric = sparse.compressor, config.metric
    if dense.gain <= 0:
        return f"dense's {metric} did not improve, so this says nothing of {name}. Check inner.lr"
    kept = sparse.gain / dense.gain
    excess = 0.0 if sparse.rl else sparse.curve[-1].held_out / dense.curve[-1].held_out - 1
    if kept >= _GAIN_KEPT and excess <= _LOSS_MARGIN:
        return f"{name} holds dense's {metric} with this seed, on {sparse.saving} fewer bytes"
    gap = f"it keeps {kept:.1%} of dense's gain"
    if excess > _LOSS_MARGIN:
        gap = f"its loss is {excess:.1%} higher"
    return f"{name} is behind dense with this seed: {gap}. Try {_remedy(config)}"


def _remedy(config: Config) -> str:
    visible = config.visible
    if config.compressor != "visible":
        return "compressor=visible"
    if visible.max_bytes is not None:
        return f"visible.max_bytes={2 * visible.max_bytes:.0f}"
    if (visible.spacings, visible.displacements) != (None, None):
        return "the default rule, without visible.spacings and visible.displacements"
    return f"visible.step_scale={visible.step_scale / 2:g}"
