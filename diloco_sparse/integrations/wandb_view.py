"""A saved wandb view that puts sparse runs beside pooled and dense ones."""

import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

_STEP, _BYTES = "diloco/step", "diloco/bytes"
_SECTIONS = {
    "Result": [
        ("by_step/{metric}_above_pooled", _STEP),
        ("by_step/held_out_{metric}", _STEP),
        ("by_bytes/held_out_{metric}", _BYTES),
        ("by_step/train_{metric}", _STEP),
    ],
    "Cost": [(_BYTES, _STEP), ("diloco/sync_share", _STEP), ("by_step/tokens_per_second", _STEP)],
    "Compression": [
        ("diloco/density", _STEP),
        ("diloco/error_to_movement", _STEP),
        ("diloco/error_to_weights", _STEP),
    ],
}


def comparison_view(entity: str, project: str, metric: str = "loss") -> workspaces.Workspace:
    """The view, with one line for each arm: the mean over its islands and seeds."""

    def plot(name: str, axis: str) -> panels.LinePlot:
        name = name.format(metric=metric)
        return panels.LinePlot(
            title=name, x=axis, y=[name], log_x=axis == _BYTES, log_y=name == _BYTES
        )

    sections = [
        workspaces.Section(name=name, panels=[plot(*pair) for pair in plots], is_open=True)
        for name, plots in _SECTIONS.items()
    ]
    grouping = workspaces.RunsetSettings(groupby=[workspaces.Config("diloco.compressor")])
    return workspaces.Workspace(
        entity=entity,
        project=project,
        name="Sparse against pooled and dense",
        sections=sections,
        runset_settings=grouping,
    )
