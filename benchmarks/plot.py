"""Plots results as bars: rows of panels for each comparison, and a panel for each workload."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from msgspec.structs import replace
from results import STOKER, Results, WorkloadResults

ACCENT, PEER, INK, FAINT = "#c8471a", "#6f7c8a", "#1f2933", "#616e7c"
PANELS_PER_ROW = 3
STYLE = {
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,
    "svg.hashsalt": "stoker",  # A fixed salt makes the same results give the same file.
}


def plot_results(comparisons: Sequence[Results], path: Path) -> None:
    parts = [part for results in comparisons for part in split_into_rows(results)]
    heights = [1.35 + 0.34 * len(servers_of(results)) for results in parts]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(11, sum(heights)), layout="constrained")
        rows = figure.subfigures(len(parts), squeeze=False, height_ratios=heights, hspace=0.1)
        for row, results in zip(rows.flat, parts, strict=True):
            row.suptitle(results.title, x=0.005, ha="left", size=12, weight="bold")
            caption = f"{results.machine}. Percentages are of the limit."
            row.supxlabel(caption, x=0.005, ha="left", size=8.5, color=FAINT, wrap=True)
            panels = row.subplots(1, len(results.workloads), squeeze=False, sharey=True)
            for axes, (name, result) in zip(panels.flat, results.workloads.items(), strict=True):
                plot_panel(axes, name, result, servers_of(results))
        figure.savefig(path, metadata={"Date": None})


def split_into_rows(results: Results) -> list[Results]:
    workloads = list(results.workloads.items())
    return [
        replace(results, workloads=dict(workloads[first : first + PANELS_PER_ROW]))
        for first in range(0, len(workloads), PANELS_PER_ROW)
    ]


def servers_of(results: Results) -> list[str]:
    """The servers that ran any workload. A row's panels share one axis of their names."""
    names = (name for result in results.workloads.values() for name in result.by_server)
    return list(dict.fromkeys(names))


def plot_panel(axes: Axes, name: str, result: WorkloadResults, servers: list[str]) -> None:
    limit = result.limit
    by_server = result.by_server
    lengths = [
        measurement.rate or measurement.rate_bound or 0 for measurement in by_server.values()
    ]
    for (server, measurement), length in zip(by_server.items(), lengths, strict=True):
        position = servers.index(server)
        colour = ACCENT if server == STOKER else PEER
        if measurement.rate:
            axes.barh(position, length, height=0.68, color=colour)
            label = f"{format_rate(length)} ({length / limit:.0%})"
        elif measurement.rate_bound:
            axes.barh(position, length, height=0.68, fill=False, edgecolor=colour, hatch="////")
            label = f"≤ {format_rate(length)}, timed out"
        else:
            label = "failed"
        # Past a long bar, the label would cross the limit's line.
        inside = bool(measurement.rate) and length > max(limit, *lengths) / 2
        axes.annotate(
            label,
            (0 if inside else length, position),
            (5, 0),
            textcoords="offset points",
            va="center",
            size=9,
            color="white" if inside else INK,
        )
    axes.axvline(limit, color=FAINT, linestyle="--", linewidth=1)
    axes.text(limit, -0.75, f" limit {format_rate(limit)}", va="center", size=9, color=FAINT)
    axes.set_title(f"{name}: {result.workload.counted}/s", loc="left", size=10)
    axes.set(xlim=(0, 1.3 * max(limit, *lengths)), ylim=(len(servers) - 0.5, -1.05), xticks=[])
    axes.set_yticks(range(len(servers)), servers)
    axes.tick_params(length=0, labelcolor=INK)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color(PEER)


def format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"
