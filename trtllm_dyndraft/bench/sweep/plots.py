"""Plots the results of a sweep."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from operator import attrgetter
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from trtllm_dyndraft.bench.result_file import ResultFile
from trtllm_dyndraft.bench.sweep.ratios import estimate_speedup
from trtllm_dyndraft.bench.sweep.results import (
    Cell,
    LoadPoint,
    SweepResults,
    find_baseline,
    group_by,
)

type Styles = Mapping[str, dict[str, Any]]
type CellsByLoad = Mapping[LoadPoint, list[Cell]]

_AUTO_COLORS = ("#d62728", "#ff7f0e", "#9467bd", "#f4b400", "#800020")
_OTHER_COLORS = ("#2ca02c", "#bcbd22", "#17becf", "#000000", "#8c564b", "#e377c2", "#006d5b")
_RC_PARAMS: Any = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "text.parse_math": False,
}
MAX_COLUMNS = 3


def plot_sweep(results: SweepResults, output_directory: Path) -> list[Path]:
    """Write each plot that the results allow, and return the files.

    The plots of a partial result are labelled so, and replace no existing file.
    """
    styles = _assign_styles(results.cells)
    cells = [cell for cell in results.cells if cell.load.concurrency and not cell.load.trace]
    workloads = {
        name: group_by(sorted(group, key=attrgetter("load.concurrency")), attrgetter("load"))
        for name, group in group_by(cells, attrgetter("load.workload")).items()
    }
    figures = {}
    with matplotlib.rc_context(_RC_PARAMS):
        if with_baseline := {
            name: loads
            for name, loads in workloads.items()
            if any(map(find_baseline, loads.values()))
        }:
            figures["speedup"] = _create_panels(with_baseline, styles, _draw_speedup)
        if workloads:
            figures["frontier"] = _create_panels(workloads, styles, _draw_frontier)
        for index, arms in enumerate(results.group_by_trace().values(), 1):
            if any(cell.timeline for phases in arms.values() for cell in phases):
                figures[f"trace{index if index > 1 else ''}"] = _create_trace_figure(arms, styles)

        paths = []
        for name, figure in figures.items():
            lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
            plotted_arms = [arm for arm in styles if arm in lines]
            figure.legend(
                [lines[arm] for arm in plotted_arms], plotted_arms, loc="outside right center"
            )
            figure.supxlabel(str(results.setup), fontsize="x-small", color="dimgray")
            if results.partial_reason:
                figure.suptitle(f"Partial result: {results.partial_reason}", fontsize="small")
            file = ResultFile(output_directory / f"{name}.png")
            with file.publish(is_partial=bool(results.partial_reason)) as temporary_path:
                figure.savefig(temporary_path, format="png", dpi=130)
            paths.append(file.latest_path)
    return paths


def _assign_styles(cells: Sequence[Cell]) -> Styles:
    """Return each arm's line style. Fixed lengths get shades of blue."""
    lengths = {cell.arm: cell.fixed_len for cell in cells}
    max_len = max((length or 1 for length in lengths.values()), default=1)
    auto_colors, other_colors = cycle(_AUTO_COLORS), cycle(_OTHER_COLORS)
    styles: dict[str, dict[str, Any]] = {}
    for arm, length in lengths.items():
        if arm.startswith("auto"):
            style = {"color": next(auto_colors), "linewidth": 2.2, "zorder": 4}
        elif length is None:
            style = {"color": next(other_colors), "linestyle": "--", "zorder": 3}
        else:
            blue = matplotlib.colormaps["Blues"](0.3 + 0.7 * length / max_len)
            style = {"color": blue if length else "gray", "linewidth": 1.1}
        styles[arm] = {**style, "label": arm}
    return styles


def _create_panels(
    workloads: Mapping[str, CellsByLoad],
    styles: Styles,
    draw: Callable[[Axes, CellsByLoad, Styles], None],
) -> Figure:
    column_count = min(len(workloads), MAX_COLUMNS)
    row_count = math.ceil(len(workloads) / column_count)
    figure = Figure(figsize=(4 * column_count + 3.5, 3.8 * row_count + 0.3), layout="constrained")
    for index, (name, loads) in enumerate(workloads.items(), 1):
        draw(figure.add_subplot(row_count, column_count, index, title=name), loads, styles)
    return figure


def _draw_speedup(axes: Axes, loads: CellsByLoad, styles: Styles) -> None:
    """Draw 95% confidence intervals as bars, and inconclusive ratios as hollow markers."""
    for arm, style in styles.items():
        points = []
        for load, cells in loads.items():
            baseline = find_baseline(cells)
            cell = next((cell for cell in cells if cell.arm == arm), None)
            estimate = baseline and cell and estimate_speedup(cell, [baseline], load.metric)
            if not estimate:
                continue
            concurrency, color = load.concurrency or 1, style["color"]
            points.append((concurrency, estimate.value))
            fill_color = color if estimate.is_conclusive or cell is baseline else "white"
            axes.plot(concurrency, estimate.value, "o", color=color, mfc=fill_color, ms=4, zorder=5)
            if estimate.interval:
                axes.vlines(concurrency, *estimate.interval, color=color, alpha=0.35)
        if points:
            axes.plot(*zip(*points, strict=True), **style)
    ticks = [load.concurrency or 1 for load in loads]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(
        xlabel="Concurrency (bars: 95% intervals; hollow: inconclusive)",
        ylabel="Speed-up over no speculation",
    )


def _draw_frontier(axes: Axes, loads: CellsByLoad, styles: Styles) -> None:
    for arm, style in styles.items():
        totals = [cell.total for cells in loads.values() for cell in cells if cell.arm == arm]
        if totals and all(total.user_tokens_per_s for total in totals):
            points = [(total.user_tokens_per_s, total.output_tokens_per_s or 0) for total in totals]
            axes.plot(*zip(*points, strict=True), marker="o", markersize=3, **style)
    axes.set(xlabel="Tokens/s per user", ylabel="Output tokens/s", xlim=(0, None), ylim=(0, None))


def _create_trace_figure(arms: Mapping[str, list[Cell]], styles: Styles) -> Figure:
    """Draw one column per phase, so that all arms start each phase at time 0."""
    dynamic_arms = {
        arm: cells for arm, cells in arms.items() if arm != "plain" and cells[0].fixed_len is None
    } or arms
    phases = max(dynamic_arms.values(), key=len)
    figure = Figure(figsize=(max(1.9 * len(phases), 4) + 3.5, 4.4), layout="constrained")
    grid = figure.subplots(
        2, len(phases), sharex="col", sharey="row", height_ratios=(2, 1), squeeze=False
    )
    for arm, cells in dynamic_arms.items():
        for (top, bottom), cell in zip(grid.T, cells, strict=False):
            if steps := cell.timeline:
                style = {**styles[arm], "linewidth": 1.4, "drawstyle": "steps-pre"}
                top.plot(steps.seconds, steps.draft_len, **style)
                bottom.plot(steps.seconds, steps.batch_size, **style)
    for (top, bottom), cell in zip(grid.T, phases, strict=True):
        top.set_title(f"{cell.load.concurrency} x {cell.load.workload.split(',')[0]}")
        bottom.set(xlabel="Seconds", xlim=(0, None))
        bottom.xaxis.set_major_locator(MaxNLocator(3, prune="upper"))
    for axes, label in zip(grid[:, 0], ("Draft length", "Batch size"), strict=True):
        axes.set_ylabel(label)
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    return figure
