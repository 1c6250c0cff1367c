"""A saved W&B view with the panels for private runs, observed runs and sweeps."""

from __future__ import annotations

import re
from typing import Any

from lightning_persample.tracking import _keys as keys


def create_workspace(
    entity: str, project: str, *, name: str = "Per-sample gradients", metric: str = "val/accuracy"
) -> str:
    """Saves a new workspace in the W&B project `entity/project`, and returns its URL.

    `metric` is the logged key that measures quality. The training panels show `train/loss` and `train/accuracy`.
    Needs a W&B login and the `workspace` extra.
    """
    for argument, value in {"entity": entity, "project": project, "name": name, "metric": metric}.items():
        if not isinstance(value, str) or not value.strip():
            raise ValueError(f"{argument} must be a non-empty string; found {value!r}.")
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as views
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "create_workspace needs wandb-workspaces: pip install '.[workspace]' in the clone"
        ) from error

    def over_steps(title: str, *y: str, log_y: bool = False, pattern: str | None = None) -> panels.LinePlot:
        return panels.LinePlot(title=title, x=keys.STEP, y=list(y), log_y=log_y, metric_regex=pattern)

    final_epsilon, final_metric = panels.SummaryMetric(keys.EPSILON), panels.SummaryMetric(metric)
    settings = [panels.Config(key) for key in (keys.MAX_GRAD_NORM, keys.NOISE_MULTIPLIER)]
    quantiles = [keys.quantile_key(quantile) for quantile in keys.QUANTILES]
    columns: list[Any] = [*settings, final_epsilon, final_metric]
    sections: dict[str, list[Any]] = {
        "Privacy": [
            panels.LinePlot(title="Quality against epsilon", x=keys.EPSILON, y=[metric]),
            over_steps("Epsilon", keys.EPSILON),
            over_steps("Noise multiplier", keys.NOISE_MULTIPLIER),
        ],
        "Training": [
            over_steps("Training loss", keys.TRAIN_LOSS),
            over_steps("Training accuracy", keys.TRAIN_ACCURACY),
            over_steps("Steps behind each noisy mean", pattern=f"^{re.escape(keys.WINDOW)}"),
        ],
        "Gradient norms": [
            # W&B draws a line plot of a histogram as a heat map.
            over_steps("Histogram of log10(norm)", keys.HISTOGRAM),
            over_steps("Quantiles and the clipping bound", *quantiles, keys.MAX_GRAD_NORM, log_y=True),
            over_steps("Clipped fraction", keys.CLIPPED_FRACTION),
        ],
        "Observer": [
            over_steps("Mean norm by layer", log_y=True, pattern=f"^{re.escape(keys.LAYER)}"),
            over_steps("Gradient noise scale", keys.NOISE_SCALE, log_y=True),
            panels.WeavePanelSummaryTable(table_name=keys.LARGEST),
        ],
        "Sweep": [
            panels.ScatterPlot(title="Final quality against epsilon", x=final_epsilon, y=final_metric, log_x=True),
            panels.ParallelCoordinatesPlot(
                title="Settings and results",
                columns=[panels.ParallelCoordinatesPlotColumn(metric=column) for column in columns],
            ),
        ],
    }
    workspace = views.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[views.Section(name=title, panels=content, is_open=True) for title, content in sections.items()],
    )
    return str(workspace.save().url)
