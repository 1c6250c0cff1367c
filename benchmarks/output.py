"""Results as Markdown tables and as a chart."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.speed import OURS, Table

_COLOURS = {OURS: "#0072b2", "Opacus ghost": "#e69f00", "Opacus hooks": "#999999"}


def markdown(title: str, table: Table) -> str:
    columns = list(dict.fromkeys(column for row in table.values() for column in row))
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    for name, row in table.items():
        lines.append([name, *(_figure(row[column]) if column in row else "" for column in columns)])
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _figure(value: float) -> str:
    return f"{value:.2f}" if abs(value) < 10 else f"{value:.0f}"


def chart(table: Table, hardware: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    contenders = [contender for contender in _COLOURS if all(contender in row for row in table.values())]
    width = 0.8 / len(contenders)
    for index, contender in enumerate(contenders):
        ratios = [row[contender] for row in table.values()]
        places = [place - 0.4 + width * (index + 0.5) for place in range(len(table))]
        bars = axes.bar(places, [ratio - 1 for ratio in ratios], width, 1, label=contender, color=_COLOURS[contender])
        axes.bar_label(bars, [f"{_figure(ratio)}" for ratio in ratios], padding=2, fontsize=8)
    axes.set_yscale("log")
    axes.margins(y=0.1)
    ticks = [tick for tick in (1, 2, 5, 10, 20, 50, 100) if tick < axes.get_ylim()[1]]
    axes.set_yticks(ticks, map(str, ticks))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_xticks(range(len(table)), table)
    axes.set_ylabel("private step / ordinary step")
    axes.set_title(f"The time of a private step; lower is better ({hardware})", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=150)
