"""A chart of stored results."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness.results import Record
from benchmarks.harness.tables import duration, speedup

_COLOURS = {
    "eager": "#999999",
    "float32": "#000000",
    "cublas": "#999999",
    "inductor": "#0072b2",
    "inductor-max-autotune": "#56b4e9",
    "inductor-by-hand": "#332288",
    "coda-no-masks": "#cc79a7",
    "coda-no-flash-4": "#8c6bb1",
    "liger": "#009e73",
    "quack": "#009e73",
    "unsloth": "#44aa99",
    "coda": "#d55e00",
    "coda-low-memory": "#e69f00",
    "coda-prepare": "#661100",
    "coda-epilogue": "#661100",
    "coda-portable": "#ddcc77",
    "scaled-mm": "#999999",
    "scaled-mm-fast": "#000000",
    "grouped-mm": "#999999",
    "coda-gather": "#661100",
    "coda-fp8": "#882255",
    "coda-fp8-forward": "#aa4499",
    "coda-fp8-preactivations": "#cc79a7",
    "torchao-rowwise": "#117733",
    "torchao-tensorwise": "#44aa99",
}


def draw_chart(record: Record, path: Path) -> None:
    charts = {"finetune": _draw_losses, "fp8_training": _draw_losses, "fp8_error": _draw_errors}
    charts.get(record["benchmark"], _draw_bars)(record, path)


def _draw_errors(record: Record, path: Path) -> None:
    ((case, row),) = record["cases"].items()
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, entry in row.items():
        axes.plot(entry.get("errors", []), "o", color=_COLOURS[name], label=name)
    axes.set(xlabel="Batch", ylabel="Gradient's error against float32", title=case, ylim=0)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def _draw_losses(record: Record, path: Path) -> None:
    cases = record["cases"]
    baseline = "inductor" if record["benchmark"] == "fp8_training" else "eager"
    figure = Figure(figsize=(3 + 3 * len(cases), 6), layout="constrained")
    grid = figure.subplots(2, len(cases), squeeze=False, sharex=True, sharey="row")
    for (top, bottom), (case, row) in zip(grid.T, cases.items()):
        curves = {name: np.array(entry["losses"]) for name, entry in row.items() if entry.get("losses")}
        for name, losses in curves.items():
            steps, window = np.arange(1, len(losses) + 1), max(len(losses) // 20, 1)
            top.plot(steps, losses, color=_COLOURS[name], label=name, linewidth=1)
            if baseline in curves:
                gaps = np.convolve(100 * (losses / curves[baseline] - 1), np.ones(window) / window, "valid")
                bottom.plot(steps[window - 1 :], gaps, color=_COLOURS[name], linewidth=1)
        top.set(ylabel="Loss", title=f"{case}, on {record['environment']['device']}")
        top.legend(frameon=False)
        bottom.set(xlabel="Optimizer step", ylabel=f"Percent above {baseline}, running mean")
    figure.savefig(path, dpi=130)


def _draw_bars(record: Record, path: Path) -> None:
    """Speed over a baseline, and beside it peak memory where that was measured."""
    cases = record["cases"]
    rows = list(cases.values())
    contenders = [name for name in rows[0] if any(duration(row[name]) for row in rows)]
    baseline = next((name for name in ("cublas", "inductor", *contenders) if name in contenders), "inductor")
    panels = {
        f"Speed over {baseline} (higher is better)": {
            name: [speedup(row, name, baseline) for row in rows] for name in contenders
        }
    }
    peaks = {name: [row[name].get("peak_gib") for row in rows] for name in contenders}
    if any(any(values) for values in peaks.values()):
        panels["Peak memory, GiB (lower is better)"] = peaks

    height = 1.8 + 0.17 * len(rows) * (len(contenders) + 1)
    figure = Figure(figsize=(4 + 4.5 * len(panels), height), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    thickness = 1 / (len(contenders) + 1)
    for axes, (label, series) in zip(all_axes, panels.items(), strict=True):
        for slot, (name, values) in enumerate(series.items()):
            positions = [index + (slot - (len(series) - 1) / 2) * thickness for index in range(len(rows))]
            bars = axes.barh(positions, [v or 0 for v in values], thickness, color=_COLOURS[name], label=name)
            axes.bar_label(bars, [f"{v:.2f}" if v else "" for v in values], padding=2, fontsize=8)
        axes.set_xlabel(label)
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    speed_axes = all_axes[0]
    speed_axes.axvline(1, color="black", linewidth=0.6, zorder=0)
    speed_axes.set_yticks(range(len(rows)), list(cases))
    speed_axes.set_ylim(len(rows) - 0.5, -0.5)
    if contenders:
        handles, names = speed_axes.get_legend_handles_labels()
        figure.legend(handles, names, loc="outside lower center", ncols=len(names), frameon=False)
    mode = ", cold start" if record["settings"].get("cold_start") else ""
    figure.suptitle(f"benchmarks.{record['benchmark']}{mode} on {record['environment']['device']}")
    figure.savefig(path, dpi=130)
