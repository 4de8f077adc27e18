"""Markdown tables of stored results."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence

from benchmarks.harness.profiling import KINDS
from benchmarks.harness.results import Cases, Entry, Record


def duration(entry: Entry) -> float | None:
    """The figure by which contenders are compared. A wrong result has none."""
    return None if entry.get("mismatch") else entry.get("ms", entry.get("first_step_s"))


def speedup(row: Mapping[str, Entry], contender: str, baseline: str) -> float | None:
    ours, theirs = duration(row.get(contender, {})), duration(row.get(baseline, {}))
    return theirs / ours if ours and theirs else None


def _memory_share(entry: Entry, baseline: Entry) -> float | None:
    return (
        entry["peak_gib"] / baseline["peak_gib"] if "peak_gib" in entry and "peak_gib" in baseline else None
    )


def _cell(value: float | None, template: str) -> str:
    return "" if value is None else template.format(value)


def _note(entry: Entry) -> str:
    if "skipped" in entry:
        return f"skipped: {entry['skipped']}"
    if "failure" in entry:
        lines = entry["failure"].strip().splitlines()
        # torch appends advice to its errors, so the last line is not always the error.
        error = next((line for line in reversed(lines) if line.split(":")[0].endswith("Error")), lines[-1])
        return "FAILED: " + error[:120].replace("|", "/")
    if entry.get("mismatch"):
        return "MISMATCH"
    if "unchecked" in entry:
        return f"not checked: {entry['unchecked']}"
    return "" if duration(entry) else "not run"


def _markdown(rows: Sequence[Mapping[str, str]]) -> str:
    """Columns that are empty throughout are left out."""
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row[column] for column in columns] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _training_table(cases: Cases) -> str:
    rows = []
    for case, row in cases.items():
        for contender, entry in row.items():
            totals = (entry.get("profile") or {}).get("totals_ms", {})
            rows.append(
                {
                    "Workload": case,
                    "Contender": contender,
                    "Step ms": _cell(entry.get("ms"), "{:.2f}"),
                    "Cold first step s": _cell(entry.get("first_step_s"), "{:.1f}"),
                    "First steps s, cold / warm": " / ".join(
                        f"{entry[key]:.1f}" for key in ("cold_start_s", "warm_start_s") if key in entry
                    ),
                    "Graphs": _cell(entry.get("graphs"), "{}"),
                    "Speed over eager": _cell(speedup(row, contender, "eager"), "{:.3f}x"),
                    "Speed over Inductor": _cell(speedup(row, contender, "inductor"), "{:.3f}x"),
                    "Gain from masks": _cell(
                        speedup(row, contender, "coda-no-masks") if contender == "coda" else None, "{:.3f}x"
                    ),
                    "Peak GiB": _cell(entry.get("peak_gib"), "{:.2f}"),
                    "Of Inductor's": _cell(_memory_share(entry, row.get("inductor", {})), "{:.2f}"),
                    "GEMM / attention / other / idle ms": " / ".join(
                        f"{totals[kind]:.1f}" for kind in KINDS if totals
                    ),
                    "Checked against": entry.get("checked_against", ""),
                    "Output error": _cell(entry.get("output_error"), "{:.1e}"),
                    "Worst gradient error": _cell(entry.get("gradient_error"), "{:.1e}"),
                    "FP8 yardstick's": _cell(entry.get("yardstick_error"), "{:.1e}"),
                    "Note": _note(entry),
                }
            )
    return _markdown(rows)


def _kernel_table(cases: Cases) -> str:
    rows = [
        {
            "GEMM + epilogue (width, MLP)": case,
            **{f"{name} ms": _cell(entry.get("ms"), "{:.3f}") for name, entry in row.items()},
            "coda over QuACK": _cell(speedup(row, "coda", "quack"), "{:.3f}x"),
            "QuACK's tile": row.get("quack", {}).get("tile", ""),
            "Note": "; ".join(f"{name} {_note(entry)}" for name, entry in row.items() if _note(entry)),
        }
        for case, row in cases.items()
    ]
    table = _markdown(rows)
    if ratios := [ratio for row in cases.values() if (ratio := speedup(row, "coda", "quack"))]:
        mean = statistics.geometric_mean(ratios)
        table += f"\ncoda over QuACK, {len(ratios)} kernels: geometric mean {mean:.3f}x, "
        table += f"worst {min(ratios):.3f}x.\n"
    return table


def _busy_table(cases: Cases) -> str:
    idle, held = cases
    rows = []
    for contender in cases[idle]:
        entries = {case: row[contender] for case, row in cases.items()}
        rows.append(
            {
                "Contender": contender,
                **{f"ms, {case}": _cell(entry.get("ms"), "{:.3f}") for case, entry in entries.items()},
                "Held over idle": _cell(speedup(entries, idle, held), "{:.3f}x"),
                "Note": _note(entries[idle]) or _note(entries[held]),
            }
        )
    return _markdown(rows)


def _loss_table(cases: Cases) -> str:
    ((case, row),) = cases.items()
    curves = {contender: entry["losses"] for contender, entry in row.items() if "losses" in entry}
    if not curves:
        return f"{case}: not run.\n"
    rows = [
        {"Step": str(step), **{contender: f"{loss:.4f}" for contender, loss in zip(curves, losses)}}
        for step, losses in enumerate(zip(*curves.values()), start=1)
    ]
    gaps = {name: [abs(a - b) for a, b in zip(losses, curves["eager"])] for name, losses in curves.items()}
    for label, summary in ("Mean distance from eager", statistics.fmean), ("Largest", max):
        rows.append({"Step": label, **{name: f"{summary(values):.4f}" for name, values in gaps.items()}})
    wrong = "".join(f"\n{name}: MISMATCH\n" for name, entry in row.items() if entry.get("mismatch"))
    return f"Losses of {case}.\n\n{_markdown(rows)}{wrong}"


def _error_table(cases: Cases) -> str:
    ((case, row),) = cases.items()
    means = {name: statistics.fmean(entry["errors"]) for name, entry in row.items() if "errors" in entry}
    peer = means.get("torchao-rowwise")
    rows = [
        {
            "Contender": name,
            "Mean": _cell(means.get(name), "{:.3f}"),
            "Worst": _cell(max(entry.get("errors", ()), default=None), "{:.3f}"),
            "Of torchao rowwise's": _cell(means[name] / peer if peer and name in means else None, "{:.2f}"),
            "Note": "" if name in means else _note(entry),
        }
        for name, entry in row.items()
    ]
    return f"The gradient's relative error against float32, for {case}.\n\n{_markdown(rows)}"


def gaps_to_bfloat16(cases: Cases, contender: str) -> list[float]:
    """For each seed, the share by which the final loss is above Inductor's."""
    return [_final_loss(row[contender]) / _final_loss(row["inductor"]) - 1 for row in cases.values()]


def _final_loss(entry: Entry) -> float:
    return statistics.fmean(entry["final_losses"])


def _final_loss_table(cases: Cases) -> str:
    names = [name for name, entry in next(iter(cases.values())).items() if "final_losses" in entry]
    rows = [{"": case, **{x: f"{_final_loss(row[x]):.4f}" for x in names}} for case, row in cases.items()]
    gaps = {name: gaps_to_bfloat16(cases, name) for name in names}
    summaries: dict[str, Callable[[list[float]], float]] = {"above bfloat16's": statistics.fmean}
    if len(cases) > 1:
        summaries["its standard error"] = lambda values: statistics.stdev(values) / len(values) ** 0.5
        summaries["worst seed"] = max
    for label, summary in summaries.items():
        rows.append({"": label, **{name: f"{summary(values):.2%}" for name, values in gaps.items()}})
    return f"The mean loss of the last twentieth of the steps, over all repeats.\n\n{_markdown(rows)}"


def render_table(record: Record) -> str:
    environment = record["environment"]
    versions = ", ".join(f"{library} {version}" for library, version in environment["versions"].items())
    tables = {
        "kernels": _kernel_table,
        "busy": _busy_table,
        "expert_kernels": _kernel_table,
        "finetune": _loss_table,
        "fp8_error": _error_table,
        "fp8_kernels": _kernel_table,
        "fp8_training": _final_loss_table,
    }
    table = tables.get(record["benchmark"], _training_table)
    return f"{environment['device']}, bf16; {versions}.\n\n{table(record['cases'])}"
