"""The figures of a run and of a sweep."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_persample._files import replacing
from lightning_persample.tracking import _keys as keys
from lightning_persample.tracking._history import read_history

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

Series = Mapping[int, Any]

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, RED = COLOURS[:2]
MARKERS = "osD^v<>"
STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 3,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "axes.axisbelow": True,
}
PAGE_WIDTH = 7.0  # inches, across both columns of a paper
_ROWS = (("norms",), ("clipped", "scale", "quality"), ("loss", "accuracy"))


def plot_run(folder: str | os.PathLike[str], metric: str = "val/accuracy", title: str | None = None) -> Path | None:
    """Draws `folder/report.png` from the folder's history, with the panels for which there is data, if any."""
    history = read_history(folder)
    prefix = "" if keys.HISTOGRAM in history else keys.NOT_PRIVATE
    private = keys.EPSILON in history
    source = "" if not private else " (exact, not private)" if prefix else " (noisy estimate)"
    available = {
        "norms": prefix + keys.HISTOGRAM,
        "clipped": prefix + keys.CLIPPED_FRACTION,
        "scale": keys.NOISE_SCALE,
        "quality": metric,
        "loss": keys.TRAIN_LOSS,
        "accuracy": keys.TRAIN_ACCURACY,
    }
    data = {panel: history[key] for panel, key in available.items() if key in history}
    if not data:
        return None
    rows = [[panel for panel in row if panel in data] for row in _ROWS if not data.keys().isdisjoint(row)]
    columns = math.lcm(*map(len, rows))
    mosaic = [[panel for panel in row for _ in range(columns // len(row))] for row in rows]
    path = Path(folder) / "report.png"
    with _figure(path, PAGE_WIDTH if "norms" in data or columns > 1 else PAGE_WIDTH / 2, 2.4 * len(mosaic)) as fig:
        axes = fig.subplot_mosaic(mosaic)  # type: ignore[arg-type]
        titles = {}
        if "norms" in data:
            median = history.get(prefix + keys.quantile_key(0.5), {})
            _norms(axes["norms"], data["norms"], median, history.get(keys.MAX_GRAD_NORM, {}))
            titles["norms"] = "Per-sample gradient norms" + source
        if "clipped" in data:
            _over_steps(axes["clipped"], data["clipped"], ylabel="Fraction of samples", ylim=(-0.02, 1.02))
            titles["clipped"] = "Clipped fraction" + source
        if "scale" in data:
            _over_steps(axes["scale"], data["scale"], ylabel="Samples")
            if _needs_log_axis(scales := list(data["scale"].values())):
                axes["scale"].set_yscale("log")
                _plain_log_ticks(axes["scale"].yaxis, scales)
            titles["scale"] = "Gradient noise scale"
        if "quality" in data:
            titles["quality"] = _quality(axes["quality"], data["quality"], history.get(keys.EPSILON, {}), metric)
        for panel in "loss", "accuracy":
            if panel in data:
                _over_steps(axes[panel], data[panel], ylabel=f"Training {panel}")
                titles[panel] = f"Training {panel}" + _window_note(history.get(keys.WINDOW + available[panel]))
        for letter, (panel, text) in zip("abcdef", titles.items(), strict=False):
            axes[panel].set_title(f"({letter}) {text}" if len(titles) > 1 else text)
        if title:
            fig.suptitle(_literal(title))
    return path


def plot_sweep(
    jobs: Sequence[Mapping[str, Any]],
    path: str | os.PathLike[str],
    metric: str = "val/accuracy",
    composed_epsilon: float | None = None,
    against: str | None = None,
) -> Path | None:
    """Draws each job's `metric` against its `"epsilon"`, if any job has the metric.

    Jobs with the same `"label"` share a line. A job with no finite epsilon is a reference line. With `against`, the
    name of what was swept, each job is drawn at its `"setting"` instead, which is a number or a text.
    """
    scored = [job for job in jobs if _is_finite(job.get(metric))]
    if not scored:
        return None
    private = [job for job in scored if _is_finite(job.get("epsilon"))]
    placed = private if against is None else scored
    places = [job["epsilon" if against is None else "setting"] for job in placed]
    names = []
    if not all(map(_is_finite, places)):
        names = list(dict.fromkeys(places))
        places = [names.index(place) for place in places]
    groups: dict[str, list[tuple[float, float]]] = {}
    for job, place in zip(placed, places, strict=True):
        groups.setdefault(job.get("label") or "", []).append((place, job[metric]))
    if len(groups) > len(COLOURS):  # as from a random search: too many to name, and no two to join
        groups = {"": [point for points in groups.values() for point in points]}
        joined = False
    else:
        joined = not names
    with _figure(Path(path), 4.2, 3.0 + 0.15 * len(groups)) as figure:
        axes = figure.subplots()
        lines = {}
        for (label, points), colour, marker in zip(groups.items(), COLOURS, MARKERS, strict=False):
            (lines[label],) = axes.plot(*zip(*points, strict=True), marker, color=colour, markersize=4.5)
            if joined:
                axes.plot(*_means(points), color=colour)
        for job in scored:
            if job not in placed:
                lines["not private"] = axes.axhline(job[metric], color="0.35", linestyle="--", linewidth=1)
        _sweep_axis(axes, against or _epsilon_label({job.get("delta") for job in private}), places, names)
        axes.set_ylabel(_metric_name(metric))
        axes.grid(True)
        if composed_epsilon is not None:
            spent = f"ε = {composed_epsilon:g}" if math.isfinite(composed_epsilon) else "no privacy guarantee"
            axes.set_title(
                f"{'All' if private == scored or math.isinf(composed_epsilon) else 'Private'} jobs together: {spent}"
            )
        lines.pop("", None)
        if lines:
            figure.legend(lines.values(), map(_literal, lines), loc="outside lower center")
    return Path(path)


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    # Without pyplot, so that no window opens and the user's backend stays as it is.
    from matplotlib import style
    from matplotlib.figure import Figure

    with style.context(["default", STYLE]):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        with replacing(path) as file:
            figure.savefig(file, dpi=300, format=path.suffix.lstrip("."))


def _norms(axes: Axes, histograms: Series, median: Series, bound: Series) -> None:
    """One column a histogram, over the steps since the one before. Columns may differ in their bins."""
    from matplotlib.colors import LinearSegmentedColormap, PowerNorm
    from matplotlib.patheffects import withStroke

    columns = []
    for histogram in histograms.values():
        edges, counts = np.array(histogram["edges"]), np.array(histogram["counts"])
        columns.append((edges, counts / (counts.sum() or 1)))
    densities = [shares / np.diff(edges) for edges, shares in columns]
    # Set by a typical column: at the start all norms are alike, and that peak would leave the rest pale.
    # The square root keeps a small share visible.
    scale = PowerNorm(0.5, 0, 1.5 * np.median([density.max() for density in densities]) or 1)
    colours = LinearSegmentedColormap.from_list("density", ["white", "#A6CEE8", "#3D8FC6", "#0B4A85"])
    ends = [step + 1 for step in histograms]
    starts = [max(2 * ends[0] - ends[1], 0) if len(ends) > 1 else 0, *ends[:-1]]
    for start, end, (edges, _), density in zip(starts, ends, columns, densities, strict=True):
        mesh = axes.pcolormesh([start, end], 10**edges, density[:, None], cmap=colours, norm=scale)
    middles = dict(zip(histograms, np.add(starts, ends) / 2, strict=True))
    if median:
        steps, outline = [middles[step] for step in median], [withStroke(linewidth=2.2, foreground="white")]
        marker = "o" if len(steps) == 1 else None
        axes.plot(steps, list(median.values()), color="black", marker=marker, path_effects=outline, label="Median")
    if bound:
        values = list(bound.values())
        corners = [starts[0], *(step + 1 for step in bound)]
        axes.step(corners, [values[0], *values], color=RED, linestyle="--", label="Clipping bound")
    axes.set(xlabel="Step", ylabel="Gradient norm", yscale="log", xlim=(starts[0], ends[-1]))
    axes.set_ylim(_norm_range(columns, [*median.values(), *bound.values()]))
    axes.locator_params(axis="x", integer=True)
    if median or bound:
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0.1)
    bar = axes.figure.colorbar(mesh, ax=axes, pad=0.015, aspect=18, extend="max", label="Share of samples per decade")
    bar.outline.set_linewidth(0.6)


def _norm_range(columns: Sequence[tuple[np.ndarray, np.ndarray]], lines: Sequence[float]) -> tuple[float, float]:
    """Holds the lines and every bin with mass. A rare class has few samples, and norms far from all the others."""
    shown = [math.log10(value) for value in lines if value > 0]
    for edges, shares in columns:
        shown += [*edges[:-1][shares > 0], *edges[1:][shares > 0]]
    return 10 ** (min(shown, default=0) - 0.2), 10 ** (max(shown, default=0) + 0.2)


def _needs_log_axis(values: Sequence[float]) -> bool:
    return 0 < 3 * min(values) < max(values)


def _plain_log_ticks(axis: Axis, values: Sequence[float]) -> None:
    from matplotlib.ticker import LogLocator, NullFormatter

    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(values) < 1e3 * min(values) else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def _over_steps(axes: Axes, series: Series, **settings: Any) -> None:
    marker = "o" if len(series) <= 40 else None
    axes.plot([step + 1 for step in series], list(series.values()), color=BLUE, marker=marker)
    axes.set(xlabel="Step", **settings)
    axes.set_xlim(left=0)
    axes.locator_params(axis="x", integer=True)
    axes.grid(True)


def _window_note(windows: Series | None) -> str:
    """A noisy mean lags behind training by about half its window."""
    return f" (noisy mean of up to {max(windows.values()):g} steps)" if windows else ""


def _quality(axes: Axes, values: Series, epsilons: Series, metric: str) -> str:
    """Draws the metric against epsilon, or against the step where there is none. Returns the panel's title."""
    name = _metric_name(metric)
    # The logged epsilon is an upper bound that rises in jumps. It is tightest for the last validation that shares it.
    points = {epsilons[step]: value for step, value in values.items() if _is_finite(epsilons.get(step))}
    if not points:
        _over_steps(axes, values, ylabel=name)
        return "Quality"
    axes.plot(list(points), list(points.values()), color=BLUE, marker="o" if len(points) <= 40 else None)
    axes.set(xlabel="Privacy spent, ε", ylabel=name)
    axes.set_xlim(left=0)
    axes.grid(True)
    return "Quality against privacy spent"


def _epsilon_label(deltas: set[float | None]) -> str:
    delta = next(iter(deltas)) if len(deltas) == 1 else None
    return "Privacy spent, ε" + (f" (δ = {delta:g})" if delta else "")


def _sweep_axis(axes: Axes, label: str, places: Sequence[float], names: Sequence[Any]) -> None:
    axes.set_xlabel(_literal(label))
    if names:
        axes.set_xticks(range(len(names)), [_literal(name if isinstance(name, str) else f"{name:g}") for name in names])
        axes.set_xlim(-0.5, len(names) - 0.5)
    elif not places:
        axes.set_xticks([])
    elif _needs_log_axis(places):
        axes.set_xscale("log")
        axes.set_xlim(min(places) / 1.3, max(places) * 1.3)
        _plain_log_ticks(axes.xaxis, places)


def _means(points: Sequence[tuple[float, float]]) -> tuple[list[float], list[float]]:
    """Repeats of one setting, such as seeds, are at the same place: the line goes through their mean."""
    places = sorted({place for place, _ in points})
    return places, [float(np.mean([value for at, value in points if at == place])) for place in places]


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _metric_name(metric: str) -> str:
    group, _, name = metric.partition("/")
    return _literal(f"Validation {name}" if group == "val" and name else metric)


def _literal(text: str) -> str:
    """matplotlib reads what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")
